"""Finding the scripts that an installed toolbox ships, without importing the toolbox."""

from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from .errors import UsageError, format_install_advice


def find_script_directory(toolbox: str) -> Path:
    spec = find_spec(toolbox)
    if not (spec and spec.origin):
        raise UsageError(format_install_advice(toolbox))
    directory = Path(spec.origin).parent / ".mim/tools"
    if not directory.is_dir():
        raise UsageError(f"{directory} does not exist. Install {toolbox} with pip, which creates it.")
    return directory


def list_scripts(directory: Path) -> list[str]:
    """Return the relative paths of the scripts in `directory`, without the modules that they import."""
    return sorted(
        file.relative_to(directory).as_posix()
        for file in directory.rglob("*")
        if file.suffix == ".sh" or (file.suffix == ".py" and b"__main__" in file.read_bytes())
    )


def find_script(toolbox: str, name: str) -> Path:
    """Return the least nested script whose path ends with `name`, in which the file suffix is optional."""
    directory = find_script_directory(toolbox)
    scripts = list_scripts(directory)
    endings = tuple(f"/{PurePosixPath(name)}{suffix}" for suffix in ("", ".py", ".sh"))
    matches = [script for script in scripts if f"/tools/{script}".endswith(endings)]
    if not matches:
        suggestions = get_close_matches(Path(name).stem, [Path(script).stem for script in scripts], 1)
        hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
        raise UsageError(f"{toolbox} has no script {name!r}.{hint} `mlt-mm run {toolbox}` lists them all.")
    min_depth = min(script.count("/") for script in matches)
    matches = [script for script in matches if script.count("/") == min_depth]
    if len(matches) > 1:
        raise UsageError(f"{toolbox} has several scripts named {name!r}. Pass {' or '.join(matches)}.")
    return directory / matches[0]
