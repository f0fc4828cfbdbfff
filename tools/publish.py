#!/usr/bin/env python
from mlt_mm.cli.publish import main

if __name__ == "__main__":
    main()
