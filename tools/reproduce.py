#!/usr/bin/env python
from mlt_mm.cli.reproduce import main

if __name__ == "__main__":
    main()
