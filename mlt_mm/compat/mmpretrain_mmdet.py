"""Stops mmpretrain from importing mmdet, and with it scipy and pyplot, which takes about a second.

Needed by: mmpretrain 1.2 and its onedl fork, if mmdet is installed. They import it only to define
`ResLayerExtraNorm`, a RoI head for Mask R-CNN C4, and set that name to None where mmdet is missing.
"""

import sys
from types import ModuleType

_NAME = "mmpretrain.models.utils.res_layer_extra_norm"


def skip_mmdet_import() -> None:
    """For a process that builds only stored configs, whose allow-list rejects `ResLayerExtraNorm`."""
    module = ModuleType(_NAME)
    vars(module).update(ResLayerExtraNorm=None)
    sys.modules.setdefault(_NAME, module)
