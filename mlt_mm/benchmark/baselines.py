"""The baseline backbones, each in timm's and in OpenMMLab's implementation."""

from importlib import import_module
from typing import Any

from mmengine.registry import DefaultScope
from torch import nn

from ..utils.choices import SWIN
from ..utils.errors import UsageError

# The timm model name, the toolbox, and the toolbox's config. Drop path is disabled, as in `MLT()`.
BASELINES: dict[str, tuple[str, str, dict[str, Any]]] = {
    SWIN: ("swin_tiny_patch4_window7_224", "mmdet", {"type": "SwinTransformer", "drop_path_rate": 0.0}),
    "PVTv2-B1": (
        "pvt_v2_b1",
        "mmdet",
        {"type": "PyramidVisionTransformerV2", "num_layers": (2, 2, 2, 2), "drop_path_rate": 0.0},
    ),
    "ResNet-50": ("resnet50", "mmdet", {"type": "ResNet", "depth": 50, "norm_eval": False}),
    "ConvNeXt-T": (
        "convnext_tiny",
        "mmpretrain",
        {"type": "ConvNeXt", "arch": "tiny", "out_indices": (0, 1, 2, 3), "gap_before_final_norm": False},
    ),
}


def build_baseline(name: str, library: str, image_size: tuple[int, ...]) -> nn.Module:
    """Build a baseline that returns four feature maps. `library` is "timm" or "mm"."""
    timm_name, toolbox, config = BASELINES[name]
    if library == "mm":
        with DefaultScope.overwrite_default_scope(toolbox):
            return import_module(f"{toolbox}.registry").MODELS.build(config)
    try:
        import timm
    except ImportError as error:
        raise UsageError("The backbone benchmark needs timm for its baselines: pip install timm") from error
    # With `img_size`, timm's Swin builds its attention masks once instead of in every call.
    options: dict[str, Any] = {"img_size": image_size} if name == SWIN else {}
    return timm.create_model(
        timm_name, features_only=True, out_indices=(-4, -3, -2, -1), drop_path_rate=0.0, **options
    )
