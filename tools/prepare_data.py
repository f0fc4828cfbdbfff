#!/usr/bin/env python
from mlt_mm.cli.prepare_data import main

if __name__ == "__main__":
    main()
