"""The --backbone option, which replaces the MLT of a template with a timm model."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import MODELS

from ..config.allowlist import check_plain_values
from ..models.timm_features import MODEL_ADVICE, STRIDES, MLTTimmBackbone, check_architecture
from ..utils.config_tree import get_preprocessor_config, get_type_name
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError
from .arch import set_input_channels
from .config_changes import parse_config_text

_PROBE_SIZE = (96, 160)  # no model has this as its fixed input size


def is_timm_backbone(backbone: Mapping[str, Any]) -> bool:
    return get_type_name(backbone) == MLTTimmBackbone.__name__


def set_timm_backbone(cfg: Config, name: str) -> None:
    """Apply `--backbone name` to the backbone and the input normalization. `adapt_channels` completes it."""
    if "data_template" not in cfg:
        raise UsageError("--backbone is for the templates in configs/custom. Set model.backbone instead.")
    name = name.removeprefix("timm/")
    architecture = name.partition(".")[0]
    check_architecture(architecture)
    import timm

    try:
        weights: Any = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        names = ", ".join(timm.list_pretrained(f"{architecture}.*")) or architecture
        raise UsageError(f"--backbone {name} has an unknown pretrained tag. Use one of: {names}.") from None
    mean, std = ([round(255 * value, 4) for value in values] for values in (weights.mean, weights.std))
    _replace_backbone(cfg, architecture, mean, std)
    cfg.model.backbone.pretrained = f"{architecture}.{weights.tag}" if weights.tag else architecture


def adapt_channels(cfg: Config) -> None:
    """Check the timm backbone of `cfg` and its weights, and set the channels of the modules that follow."""
    set_input_channels(cfg, run_on_rank_zero(lambda: _probe_backbone(cfg.model.backbone)))


def apply_stored_backbone(cfg: Config, meta: Mapping[str, Any]) -> None:
    """Give the template `cfg` the timm backbone of the checkpoint whose metadata is `meta`, if it has one."""
    text = str(meta.get("cfg") or "")
    if MLTTimmBackbone.__name__ not in text or is_timm_backbone(cfg.model.backbone):
        return
    stored = parse_config_text(text)
    if is_timm_backbone(backbone := stored["model"]["backbone"]):
        preprocessor = get_preprocessor_config(stored)
        settings = [backbone["architecture"], preprocessor["mean"], preprocessor["std"]]
        check_plain_values(settings, "the checkpoint")
        _replace_backbone(cfg, *settings)
        adapt_channels(cfg)


def _replace_backbone(cfg: Config, architecture: str, mean: list[float], std: list[float]) -> None:
    settings = {
        key: value for key, value in cfg.model.backbone.items() if key in ("out_indices", "norm_eval")
    }
    cfg.model.backbone = {"type": MLTTimmBackbone.__name__, "architecture": architecture, **settings}
    get_preprocessor_config(cfg).update(mean=mean, std=std)


def _probe_backbone(backbone_cfg: dict[str, Any]) -> list[int]:
    """Build and run the backbone, download its weights, and return the channels of its outputs."""
    backbone = MODELS.build(backbone_cfg).eval()
    height, width = _PROBE_SIZE
    expected_shapes = [
        (1, channels, height // STRIDES[index], width // STRIDES[index])
        for index, channels in zip(backbone.out_indices, backbone.out_channels, strict=True)
    ]
    try:
        with torch.no_grad():
            shapes = [tuple(output.shape) for output in backbone(torch.zeros(1, 3, height, width))]
        cause = "" if shapes == expected_shapes else f"the shapes are {shapes}, not {expected_shapes}"
    except Exception as error:  # each model family raises its own type
        cause = f"{type(error).__name__}: {error}"
    if cause:
        raise UsageError(
            f"{backbone.architecture} does not return NCHW feature maps for any input size. For a "
            f"{width}×{height} image, {cause.rstrip('.')}. {MODEL_ADVICE}"
        )
    backbone.init_weights()
    return backbone.out_channels
