"""Reading the architecture and preprocessing settings of a stored config, without any OpenMMLab package."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ..nn.spec import BUILTIN_MODULES
from ..utils.config_tree import as_list, get_type_name, list_dataset_configs

# The arguments of `mlt_mm.MLT` that define its function. Tensor shapes do not determine the head count of
# MHSA, the pool sizes without IIE, the activation or a norm's eps.
ARCHITECTURE_ARGUMENTS = (
    *("arch", "attention", "ffn", "iie", "mlp_ratio", "pool_sizes", "compression_ratios"),
    *("act_cfg", "norm_cfg"),
)


def get_backbone_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return _get_model_config(config).get("backbone") or {}


def get_image_channel_count(config: Mapping[str, Any]) -> int:
    return get_backbone_config(config).get("in_channels", 3)


def get_architecture_arguments(config: Mapping[str, Any], *, has_mlt_weights: bool = False) -> dict[str, Any]:
    """Return the `ARCHITECTURE_ARGUMENTS` that `config` sets, if its backbone is MLT.

    A `type` name does not identify a subclass of MLT. Pass `has_mlt_weights` if the state dict does.
    """
    backbone = get_backbone_config(config)
    names = ARCHITECTURE_ARGUMENTS if has_mlt_weights or get_type_name(backbone) == "MLT" else ()
    return {name: backbone[name] for name in names if backbone.get(name) is not None}


def is_custom_module(name: str, value: Any) -> bool:
    """Return whether `value`, of the backbone argument `name`, selects a module that is not built in."""
    return name in BUILTIN_MODULES and any(choice not in BUILTIN_MODULES[name] for choice in as_list(value))


def has_custom_modules(config: Mapping[str, Any]) -> bool:
    """Return whether the backbone of `config` needs code that mlt-mm does not have."""
    backbone = get_backbone_config(config)
    is_subclass = get_type_name(backbone) not in ("MLT", "MLTTimmBackbone")
    return is_subclass or any(is_custom_module(name, value) for name, value in backbone.items())


def build_pretrained_cfg(
    config: Mapping[str, Any], class_names: Sequence[str], num_classes: int, in_channels: int, source: str
) -> dict[str, Any]:
    """Return the fields of timm's `pretrained_cfg` that describe the inputs and the classes of a model."""
    resize_size, crop_size = get_center_crop(config) or (256, 224)
    return {
        "num_classes": num_classes,
        "label_names": tuple(class_names) if 0 < num_classes == len(class_names) else None,
        "input_size": (in_channels, crop_size, crop_size),
        "pool_size": (-(-crop_size // 32),) * 2,
        "crop_pct": crop_size / resize_size,
        **get_normalization(config, source),
    }


def get_normalization(config: Mapping[str, Any], source: str) -> dict[str, tuple[float, ...]]:
    """Return `mean` and `std` for pixels from 0 to 1, or an empty dict if `config` has no preprocessor."""
    preprocessor = _get_model_config(config).get("data_preprocessor") or config.get("data_preprocessor")
    if not preprocessor:
        return {}
    mean, std = preprocessor.get("mean") or (0, 0, 0), preprocessor.get("std") or (1, 1, 1)
    if len(mean) == 3 and not any(map(preprocessor.get, ("to_rgb", "bgr_to_rgb", "rgb_to_bgr"))):
        warnings.warn(f"{source} was trained on BGR images. Flip the channels of RGB ones.", stacklevel=2)
    return {"mean": tuple(value / 255 for value in mean), "std": tuple(value / 255 for value in std)}


def get_center_crop(config: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the resized short side and the crop size, if the test pipeline of `config` has a square crop."""
    for dataset in list_dataset_configs(config.get("test_dataloader")):
        steps = {get_type_name(step): step for step in dataset.get("pipeline", ())}
        match steps:
            case {"ResizeEdge": {"scale": int(short_side)}, "CenterCrop": {"crop_size": int(crop_size)}}:
                return short_side, crop_size
    return None


def _get_model_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the model's entries, which are at the top level in the config of a published backbone."""
    return config.get("model", config)
