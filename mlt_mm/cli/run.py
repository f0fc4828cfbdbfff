"""The run command."""

import os
import re
import runpy
import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NoReturn

from ..compat.browse_dataset import patch_visualizer
from ..compat.confusion_script import run_confusion_script
from ..compat.cpu_ranks import allow_cpu_ranks
from ..compat.flop_counter import count_all_matmuls
from ..compat.spawned import import_before_main_module
from ..config.shipped import CONFIGS, TOOLS, config_path
from ..engine.launch import init_distributed, wrap_for_cpu
from ..parsers.run import parse_args
from ..utils.errors import UsageError
from ..utils.toolbox_scripts import find_script_directory
from .error_handling import handle_errors

# In a toolbox's shell script: the interpreter, and a Python script relative to $0 or to a checkout.
_INTERPRETER = re.compile(r"^[ \t]*python3?(?= )", re.MULTILINE)
_PYTHON_SCRIPT = re.compile(r'(?<=\s)(\$\(dirname "?\$0"?\)|tools)/([\w/-]+\.py)\b')


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if args.script.suffix == ".sh":
        _run_shell_script(args.toolbox, args.script, args.arguments)
    if args.arguments:
        args.arguments[0] = _resolve_first_argument(args.script, args.arguments[0])
    _run_python_script(args.toolbox, args.script, args.arguments)


def _resolve_first_argument(script: Path, argument: str) -> str:
    """Return the path of the shipped config named `argument`, or else `argument` itself."""
    path = argument
    if not Path(argument).exists():  # a work directory has its config's name, but may hold another model
        with suppress(UsageError):  # not every script takes a config
            path = config_path(argument)
    is_template = Path(path).suffix == ".py" and Path(path).resolve().parent == CONFIGS / "custom"
    if is_template and script.stem != "print_config":
        raise UsageError(
            f"{argument} is a template, whose 'auto:' values {script.name} cannot resolve. Pass the config "
            f"that `mlt-mm train` writes to the work directory, such as WORK_DIR/{Path(path).name}."
        )
    return path


def _run_python_script(toolbox: str, script: Path, arguments: Sequence[str]) -> None:
    sys.argv = [str(script), *arguments]
    # As in a checkout of the toolbox, a script imports its siblings directly or from the `tools` package.
    checkout_root = find_script_directory(toolbox).parent
    sys.path[:] = [str(script.parent), str(checkout_root), *(path for path in sys.path if path != str(TOOLS))]
    with (
        allow_cpu_ranks(init_distributed, wrap_for_cpu),
        count_all_matmuls(),
        patch_visualizer(toolbox) if script.stem == "browse_dataset" else nullcontext(),
        import_before_main_module(),
    ):
        if (toolbox, script.stem) == ("mmseg", "confusion_matrix"):
            from ..apis.saved_label_maps import compute_saved_confusion_matrix  # imports mmseg

            run_confusion_script(script, compute_saved_confusion_matrix)
        else:
            runpy.run_path(str(script), run_name="__main__")


def _run_shell_script(toolbox: str, script: Path, arguments: Sequence[str]) -> NoReturn:
    """Replace this process with `script`, edited so that it starts its Python scripts by this command."""
    directory = find_script_directory(toolbox)

    def format_command(match: re.Match[str]) -> str:
        python_script = (directory if match[1] == "tools" else script.parent) / match[2]
        return shlex.join([str(TOOLS / "run.py"), toolbox, python_script.relative_to(directory).as_posix()])

    text = _PYTHON_SCRIPT.sub(format_command, script.read_text())
    text = _INTERPRETER.sub(lambda _: shlex.quote(sys.executable), text)
    os.execvp("bash", ["bash", "-c", text, str(script), *arguments])
