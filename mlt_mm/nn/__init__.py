"""The MLT network in plain torch. Imports no mm package.

Where to find the equations of Zhou et al. 2023:

    Eq. 1       block.py        Block.forward
    Eq. 2 to 7  attention.py    SHSA, whose docstring lists them
    Eq. 3       pooling.py      pool_pyramid (the first line, PP)
    Eq. 8       attention.py    SHSA's docstring: it is a cost, not a computation
    Eq. 9, 10   feedforward.py  CIM.forward

`trunk.py` assembles the stages (Fig. 2), with the settings in `spec.py` (Table 1). `ops/` has the faster
implementations of a block, and `execution/` selects one.

Between a stage's embedding and its output, feature maps are (B, H, W, C): LayerNorm then needs no copy, and
a 1×1 convolution is a `Linear`.
"""

from .attention import MHSA, SHSA
from .feedforward import CIM, MLP
from .spec import StageSpec, stage_specs
from .trunk import Trunk

__all__ = ["CIM", "MHSA", "MLP", "SHSA", "StageSpec", "Trunk", "stage_specs"]
