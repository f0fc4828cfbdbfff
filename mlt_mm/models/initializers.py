"""The weight initialization of the segmentation heads (section 4.3 of the paper)."""

from mmcv.cnn import ConvModule
from mmengine.model import XavierInit
from mmengine.registry import WEIGHT_INITIALIZERS
from torch import nn


@WEIGHT_INITIALIZERS.register_module(name="MLTHeadXavier")
class HeadXavierInit(XavierInit):
    """Applies Xavier initialization to every convolution of a head.

    After a plain `Xavier` init_cfg, the head's ConvModules would reinitialize themselves with Kaiming.
    """

    def __init__(self) -> None:
        super().__init__(layer="Conv2d", distribution="uniform")

    def __call__(self, head: nn.Module) -> None:
        super().__call__(head)
        for module in head.modules():
            if isinstance(module, ConvModule):
                module.is_init = True
