#!/usr/bin/env python
from mlt_mm.cli.list_configs import main

if __name__ == "__main__":
    main()
