#!/usr/bin/env python
from mlt_mm.cli.tables import main

if __name__ == "__main__":
    main()
