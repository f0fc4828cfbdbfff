"""The paths of the shipped configs and tools, and the lookup of a config by name."""

from difflib import get_close_matches
from pathlib import Path

from ..utils.errors import UsageError

_PACKAGE = Path(__file__).resolve().parents[1]
_IS_WHEEL = (_PACKAGE / ".mim").is_dir()  # setup.py installs the configs there, as OpenMMLab packages do
ROOT = _PACKAGE / ".mim" if _IS_WHEEL else _PACKAGE.parent
CONFIGS = ROOT / "configs"
TOOLS = _PACKAGE.parent / ("mlt_mm_tools" if _IS_WHEEL else "tools")


def list_config_names() -> list[str]:
    """Return the name of each shipped config, as DIRECTORY/NAME."""
    return sorted(f"{file.parent.name}/{file.stem}" for file in CONFIGS.glob("[!_]*/[!_]*.py"))


def config_path(name: str) -> str:
    """Return the path of a shipped config. `name` is NAME, DIRECTORY/NAME or configs/DIRECTORY/NAME.py."""
    full_names = list_config_names()
    # A bare "coco" must not silently select the demo's small model.
    aliases = {
        Path(full_name).name: full_name for full_name in full_names if not full_name.startswith("demo/")
    }
    aliases |= {full_name: full_name for full_name in full_names}
    query = Path(name).as_posix().removeprefix("configs/").removesuffix(".py")
    if query in aliases:
        return str(CONFIGS / f"{aliases[query]}.py")
    directory_matches = [match for match in full_names if match.startswith(f"{query}/") and "mlt" in match]
    suggestions = directory_matches[:3] or get_close_matches(query, aliases, 1)
    hint = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
    raise UsageError(
        f"There is no config file at {name}, and mlt-mm ships none of that name.{hint} "
        "`mlt-mm list_configs` shows them all."
    )
