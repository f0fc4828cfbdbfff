#!/usr/bin/env python
from mlt_mm.cli.check_data import main

if __name__ == "__main__":
    main()
