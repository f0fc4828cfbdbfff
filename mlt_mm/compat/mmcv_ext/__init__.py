"""A fallback for `mmcv._ext`, implemented with torch and torchvision ops.

Needed by: mmcv-lite 2.1, and the onedl fork's mmcv without its compiled extension.

mmdet and mmseg import `mmcv.ops`, which imports the compiled extension. The functions here have the
extension's names and signatures, so mmcv's Python layers run unchanged on top of them. As in the extension,
most write their results into tensor arguments.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from . import boxes, deform_attention, deform_conv, focal_loss
from .common import raise_unsupported_op

_NAME = "mmcv._ext"
_OPS = (
    boxes.nms,
    boxes.roi_align_forward,
    boxes.roi_align_backward,
    focal_loss.sigmoid_focal_loss_forward,
    focal_loss.sigmoid_focal_loss_backward,
    deform_attention.ms_deform_attn_forward,
    deform_attention.ms_deform_attn_backward,
    deform_conv.deform_conv_forward,
    deform_conv.deform_conv_backward_input,
    deform_conv.deform_conv_backward_parameters,
    deform_conv.modulated_deform_conv_forward,
    deform_conv.modulated_deform_conv_backward,
)


def install() -> None:
    if find_spec(_NAME) is None:
        sys.modules[_NAME] = FallbackExtension()


class FallbackExtension(ModuleType):
    def __init__(self) -> None:
        super().__init__(_NAME)
        # Without a loader, mmengine 0.10.7's `mmcv_full_available()` still returns False.
        self.__spec__ = ModuleSpec(_NAME, loader=None)
        vars(self).update({op.__name__: op for op in _OPS})
        self.get_compiler_version = self.get_compiling_cuda_version = lambda: "n/a (torchvision's ops)"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return a stub that raises when it is called: mmcv checks at import that every op exists."""
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: raise_unsupported_op(f"The op {name}")
