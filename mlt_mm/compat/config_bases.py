"""A faster lookup of config bases in other packages, such as `mmdet::_base_/default_runtime.py`.

For each such base, mmengine 0.10 and its onedl fork parse the toolbox's whole model index, which takes about
one second. On a ValueError they fall back to the path in the toolbox's `.mim/configs` directory.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from mmengine.config import utils as config_utils


def skip_model_index() -> AbstractContextManager[Any]:
    """Return a context in which mmengine resolves `toolbox::path` bases by their path alone."""
    return patch.object(config_utils, "_get_cfg_metainfo", side_effect=ValueError)
