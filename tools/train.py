#!/usr/bin/env python
from mlt_mm.cli.train import main

if __name__ == "__main__":
    main()
