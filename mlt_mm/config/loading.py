"""Loading a config from a file, a shipped config's name or a `Config` object."""

import warnings
from copy import deepcopy
from pathlib import Path

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from ..compat.config_layers import Layers, read_with_layers
from ..utils.choices import CONFIG_SUFFIXES
from ..utils.errors import UsageError, format_install_advice
from .diff import find_differences
from .overrides.key_paths import unflatten_options
from .shipped import config_path


def read_config(path: str) -> tuple[Config, Layers]:
    """Return the config and its layers. `path` is a file or, if none exists, a shipped config's name."""
    if not Path(path).is_file():
        path = config_path(path)
    if Path(path).suffix not in CONFIG_SUFFIXES:
        raise UsageError(f"{path} is not a config. The config, a .py file, is the first argument.")
    # The warning recommends pinning setuptools, which this package already does.
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
    try:
        return read_with_layers(path)
    except ModuleNotFoundError as error:
        if error.name == "pkg_resources":
            raise UsageError(
                f"mmengine needs pkg_resources to find the bases of {path}: pip install 'setuptools<81'"
            ) from error
        if error.name is None:  # raised by mmengine: "mmdet is not installed, ..."
            raise UsageError(f"{path}: {format_install_advice(str(error).split()[0])}") from error
        raise


def copy_config(source: Config) -> tuple[Config, Layers]:
    """Return a deep copy of `source` and its layers, in which edits since loading count as a child config."""
    if source.get("custom_imports"):
        import_modules_from_strings(**source.custom_imports)
    if not (source.filename and Path(source.filename).is_file()):
        return deepcopy(source), [source.to_dict()]
    unedited, layers = read_config(source.filename)
    edits = {edit.key: edit.second for edit in find_differences(unedited.to_dict(), source.to_dict())}
    return deepcopy(source), [*layers, unflatten_options(edits)]
