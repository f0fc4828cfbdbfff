"""Starts the commands, for the scripts of this directory and for `mlt-mm NAME ...`.

It is outside `mlt_mm`, whose import takes seconds and fails without torch. Neither --help, a usage error nor
`mlt-mm doctor` needs that import.
"""

import argparse
import atexit
import gc
import os
import runpy
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NoReturn

_TOOLS = Path(__file__).resolve().parent


def run_command(name: str) -> None:
    if name == "doctor":
        runpy.run_path(str(_TOOLS.parent / "mlt_mm/cli/doctor.py"))["main"]()
        return
    check_arguments(name)
    has_succeeded = False
    if name == "predict":  # it is often run for one image, and it closes every file that it writes
        atexit.register(lambda: has_succeeded and _exit_without_teardown())  # registered first, so run last
    # The imports create objects that live until exit. Once frozen, they are skipped by every collection,
    # including those of interpreter shutdown.
    gc.disable()
    command = import_module(f"mlt_mm.cli.{name}")
    gc.freeze()
    gc.enable()
    command.main()
    has_succeeded = True


def _exit_without_teardown() -> NoReturn:
    """Exit with status 0, without the 0.2 s in which Python and torch free their objects."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(0)


def check_arguments(name: str) -> None:
    """Parse `sys.argv` for the command `name`, which exits on --help or a usage error."""
    spec = find_spec("mlt_mm")
    if not (spec and spec.submodule_search_locations):
        sys.exit(f"error: {sys.executable} cannot find mlt_mm. In the checkout, run `pip install -e .`.")
    # An empty package on the same directory imports the submodules without running mlt_mm/__init__.py.
    package = sys.modules["_mlt_mm_uninitialized"] = ModuleType("_mlt_mm_uninitialized")
    package.__path__ = spec.submodule_search_locations
    import_module(f"{package.__name__}.parsers.{name}").parse_args(sys.argv[1:])


def main() -> None:
    from importlib.metadata import version  # slow, and unused by the scripts

    scripts = {file.stem: file for file in sorted(_TOOLS.glob("[!_]*")) if file.suffix in (".py", ".sh")}
    parser = argparse.ArgumentParser(
        prog="mlt-mm",
        usage="%(prog)s COMMAND [ARG ...]",
        description="The MLT backbone for OpenMMLab. `mlt-mm COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=version("mlt-mm"))
    parser.add_argument("command", choices=scripts, metavar="COMMAND", help=", ".join(scripts))
    script = scripts[parser.parse_args(sys.argv[1:2] or ["--help"]).command]
    name = f"mlt-mm {script.stem}"  # for its usage line
    if script.suffix == ".sh":
        os.environ.update(PYTHON=os.environ.get("PYTHON", sys.executable), MLT_COMMAND=name)
        os.execvp("bash", ["bash", str(script), *sys.argv[2:]])
    sys.argv[:2] = [name]
    run_command(script.stem)


if __name__ == "__main__":  # for launch.bash: `_command.py NAME.py ARG ...` only checks the arguments
    del sys.argv[0]
    check_arguments(Path(sys.argv[0]).stem)
