#!/usr/bin/env python
from mlt_mm.cli.export import main

if __name__ == "__main__":
    main()
