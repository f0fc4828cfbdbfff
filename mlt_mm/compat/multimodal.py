"""Disables mmpretrain's multimodal models, as mmpretrain does when transformers is not installed.

Needed by: mmpretrain 1.2 or earlier with transformers 4.52 or later. If pycocotools is also installed,
`mmpretrain.models` imports those models, which need names that transformers has removed.
"""

import sys
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from mmengine.utils import digit_version

_LAST_AFFECTED_MMPRETRAIN = "1.2.0"
_FIRST_INCOMPATIBLE_TRANSFORMERS = "4.52.0"


def install() -> None:
    try:
        # From the metadata, so that nothing is imported and forks of mmpretrain are not patched.
        mmpretrain, transformers = (digit_version(version(name)) for name in ("mmpretrain", "transformers"))
    except PackageNotFoundError:
        return
    if mmpretrain <= digit_version(_LAST_AFFECTED_MMPRETRAIN) and transformers >= digit_version(
        _FIRST_INCOMPATIBLE_TRANSFORMERS
    ):
        sys.meta_path.insert(0, _DisableMultimodalFinder())


class _DisableMultimodalFinder:
    """An import hook that finds no module. It defers the patch, so that other tasks never load mmpretrain."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "mmpretrain.models":
            from mmpretrain.utils import dependency

            dependency.WITH_MULTIMODAL = False
