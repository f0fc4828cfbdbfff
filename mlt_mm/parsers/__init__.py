"""The argument parsers of the commands. Module NAME defines `parse_args(argv)` for `mlt_mm.cli.NAME`.

tools/_command.py runs a parser without running `mlt_mm/__init__.py`, so that --help and usage errors do not
wait for torch. These modules therefore use relative imports, and no third-party package, even indirectly.
"""
