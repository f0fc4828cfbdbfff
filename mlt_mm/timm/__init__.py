"""MLT as a timm model. Importing this package registers 'mlt', 'mlt_tiny', 'mlt_small' and 'mlt_large'.

The entry points stay in this file: timm reads `default_cfgs` and the models' module name from it.
"""

import warnings
from contextlib import nullcontext
from typing import Any

from timm.layers import is_scriptable
from timm.models import (
    PretrainedCfg,
    build_model_with_cfg,
    generate_default_cfgs,
    register_model,
    register_notrace_module,
    resolve_pretrained_cfg,
)
from torch import nn

from ..checkpoint.reading import use_safe_loading
from ..compat import timm_checkpoint_path
from ..compat.checkpoint_globals import register_safe_globals
from ..nn.spec import NUM_STAGES
from ..nn.trunk import Stage
from ..utils.errors import UsageError
from .classifier import MLTClassifier, MLTFeatures
from .loading import (
    FIRST_WEIGHT_KEY,
    PRETRAINED_FILE_ARGUMENTS,
    enable_checkpoint_checks,
    filter_pretrained_weights,
    resolve_stored_model,
)

__all__ = ["MLTClassifier", "MLTFeatures"]

# The preprocessing of configs/imagenet.
_IMAGENET_CFG = PretrainedCfg(
    input_size=(3, 224, 224),
    pool_size=(7, 7),
    crop_pct=224 / 256,
    interpolation="bicubic",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    num_classes=1000,
    first_conv=FIRST_WEIGHT_KEY.removesuffix(".weight"),
    classifier="head.fc",
    license="apache-2.0",
)
# `register_model` looks for this name.
default_cfgs = generate_default_cfgs(
    dict.fromkeys(("mlt", "mlt_tiny", "mlt_small", "mlt_large"), _IMAGENET_CFG)
)

register_notrace_module(Stage)  # it branches on the input size, which torch.fx cannot trace
register_safe_globals()  # for timm's `load_state_dict`, which has no model argument to check
timm_checkpoint_path.install(MLTClassifier, enable_checkpoint_checks)


@register_model
def mlt(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """The paper's size or, with a pretrained file, the size of that file."""
    return _create_mlt("mlt", pretrained, **kwargs)


@register_model
def mlt_tiny(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_mlt("mlt_tiny", pretrained, **{"arch": "tiny", **kwargs})


@register_model
def mlt_small(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_mlt("mlt_small", pretrained, **{"arch": "small", **kwargs})


@register_model
def mlt_large(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_mlt("mlt_large", pretrained, **{"arch": "large", **kwargs})


def _create_mlt(
    name: str,
    pretrained: bool,
    pretrained_cfg: Any = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    **kwargs: Any,
) -> nn.Module:
    """Build the model for `timm.create_model(name)`. `kwargs` go to timm and `MLTClassifier`."""
    if is_scriptable():
        raise ValueError("torch.jit.script cannot compile MLT. Remove `scriptable`, and use torch.jit.trace.")
    if kwargs.get("feature_cls") == "getter":
        del kwargs["feature_cls"]
    if kwargs.get("feature_cls") in ("list", "dict"):  # both flatten the model's top-level children
        raise ValueError(f"feature_cls must be 'getter', 'hook' or 'fx'; got {kwargs['feature_cls']!r}")
    overlay = pretrained_cfg_overlay or {}
    cfg = resolve_pretrained_cfg(name, pretrained_cfg, overlay)
    if pretrained and not (cfg.has_weights or cfg.state_dict):
        raise UsageError(
            "No pretrained weights are published for MLT. Train them with configs/imagenet and pass "
            f"{PRETRAINED_FILE_ARGUMENTS}, or start from random weights with pretrained=False. In "
            "segmentation_models.pytorch, `pretrained` is called encoder_weights, and takes True or None."
        )
    if overlay.get("file") and not pretrained:
        warnings.warn(f"{cfg.file} is not loaded without pretrained=True.", stacklevel=4)

    stored = resolve_stored_model(cfg, _IMAGENET_CFG, overlay, pretrained, kwargs)
    with use_safe_loading() if pretrained else nullcontext():  # for the URLs and pickles that timm reads
        model = build_model_with_cfg(
            MLTClassifier,
            name,
            pretrained,
            pretrained_cfg=vars(stored.cfg),
            pretrained_filter_fn=lambda checkpoint, model: filter_pretrained_weights(
                checkpoint, model, stored.source
            ),
            feature_cfg={"out_indices": tuple(range(NUM_STAGES)), "feature_cls": MLTFeatures},
            **stored.arguments,
        )
    for module in model.modules():
        getattr(module, "pretrained_cfg", {}).pop("state_dict", None)  # a second copy of the weights
    vars(model)["_model_args"] = stored.model_args  # timm writes these to a hub model's config.json
    return model
