#!/usr/bin/env python
from _command import run_command

if __name__ == "__main__":
    run_command("run")
