#!/usr/bin/env python
from mlt_mm.cli.demo import main

if __name__ == "__main__":
    main()
