#!/usr/bin/env python
import runpy
from pathlib import Path

if __name__ == "__main__":
    # Run by path: importing the package would import torch and mmengine, which may be broken.
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "mlt_mm/cli/doctor.py"))["main"]()
