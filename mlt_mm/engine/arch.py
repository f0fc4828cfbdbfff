"""The --arch option, and the input channels of the modules that follow the backbone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import torch
from mmengine.config import Config
from mmengine.logging import print_log
from mmengine.registry import MODELS, DefaultScope
from torch import Tensor

from ..checkpoint.settings import get_image_channel_count
from ..checkpoint.stored_config import parse_config_leniently
from ..models.backbone import MLT, normalize_out_indices
from ..models.components import find_registered_class
from ..nn.spec import ARCHS, NUM_STAGES, get_arch_sizes
from ..utils.choices import TOOLBOXES
from ..utils.config_tree import as_list, get_preprocessor_config, get_type_name
from ..utils.errors import UsageError

_HEAD_KEYS = ("head", "decode_head", "auxiliary_head", "panoptic_head", "rpn_head", "bbox_head")
_CHANNEL_PRESERVING_NECKS = ("MLTClsNeck", "GlobalAveragePooling", "GeneralizedMeanPooling")
_PROBE_SIZE = 64


def has_mlt_backbone(cfg: Config) -> bool:
    """Return whether `model.backbone` is MLT or a subclass of it."""
    backbone = _get_backbone_config(cfg)
    if get_type_name(backbone) == MLT.__name__:  # the lookup would import the toolbox's models
        return True
    backbone_class = find_registered_class(backbone, cfg.get("default_scope"))
    return isinstance(backbone_class, type) and issubclass(backbone_class, MLT)


def set_arch(cfg: Config, arch: str) -> None:
    """Apply `--arch arch` to the backbone. `adapt_to_mlt_channels` completes it."""
    if not has_mlt_backbone(cfg):
        name = get_type_name(_get_backbone_config(cfg)) or "not set"
        raise UsageError(f"--arch selects a size of MLT, and this config's backbone is {name}. Omit it.")
    cfg.model.backbone.arch = arch


def inherit_arch(cfg: Config, meta: Mapping[str, Any]) -> None:
    """Give an MLT without `arch` the named size of the checkpoint whose metadata is `meta`."""
    arch = _get_backbone_config(parse_config_leniently(str(meta.get("cfg") or ""))).get("arch")
    is_named = isinstance(arch, str) and arch in ARCHS
    if is_named and "arch" not in _get_backbone_config(cfg) and has_mlt_backbone(cfg):
        cfg.model.backbone.arch = arch
        print_log(f"The backbone has the size of the checkpoint: --arch {arch}.")


def check_image_channels(cfg: Config) -> None:
    """Raise if the data preprocessor normalizes another number of channels than MLT's `in_channels`."""
    backbone = _get_backbone_config(cfg)
    if get_type_name(backbone) != MLT.__name__ or (in_channels := get_image_channel_count(cfg)) == 3:
        return
    preprocessor = get_preprocessor_config(cfg)
    channel_count = len(preprocessor.get("mean") or ())
    if channel_count > 1 and channel_count != in_channels:  # a single mean is broadcast
        if _is_custom_class(cfg.model, cfg) or _is_custom_class(preprocessor, cfg):
            return
        raise UsageError(
            f"model.backbone.in_channels is {in_channels}, and data_preprocessor.mean has {channel_count} "
            f"values. Set `mean`, `std` and the image loader of each pipeline for {in_channels}-channel "
            "images, or omit in_channels: the default loader converts every image to three channels."
        )


def adapt_to_mlt_channels(cfg: Config) -> None:
    """Set the input channels of the modules that follow the backbone, if that is an MLT."""
    if has_mlt_backbone(cfg):
        # Building the model reports an invalid argument. A subclass that cannot run on a CPU is skipped.
        with suppress(Exception):
            _adapt_to_feature_maps(cfg, _create_feature_maps(cfg))


def set_input_channels(cfg: Config, channels: list[int]) -> None:
    """Set `in_channels` of each module that reads the backbone's outputs, whose widths are `channels`."""
    _adapt_to_feature_maps(cfg, _create_pyramid(channels, range(len(channels))))


def _adapt_to_feature_maps(cfg: Config, feature_maps: tuple[Tensor, ...]) -> None:
    necks = as_list(cfg.model.get("neck"))
    heads = [head for key in _HEAD_KEYS for head in as_list(cfg.model.get(key))]
    for index, module in enumerate(necks):
        _adapt_module(cfg, module, necks[:index], feature_maps)
        if get_type_name(module) not in _CHANNEL_PRESERVING_NECKS:
            return
    for module in heads:
        _adapt_module(cfg, module, necks, feature_maps)


def _adapt_module(
    cfg: Config, module: dict[str, Any], necks: list[dict[str, Any]], feature_maps: tuple[Tensor, ...]
) -> None:
    """Update the input channels of `module`, which receives `feature_maps` through `necks`."""
    settings = _derive_channel_settings(module, [feature_map.shape[1] for feature_map in feature_maps])
    if "in_channels" not in module or (settings and settings.items() <= dict(module).items()):
        return  # before the class lookups, which import the toolbox's models
    if _is_custom_class(cfg.model, cfg):  # it may combine the feature maps before it passes them on
        return
    if not _is_custom_class(module, cfg):
        module.update(settings)
        return
    # Only a forward pass shows which feature maps a custom module reads. The stated value has priority.
    for candidate in ({}, *_translate_base_widths(cfg, module, feature_maps), settings):
        if _accepts_feature_maps(cfg, [*necks, {**module, **candidate}], feature_maps):
            module.update(candidate)
            return


def _derive_channel_settings(module: dict[str, Any], channels: list[int]) -> dict[str, Any]:
    """Return the input channels of `module` according to the conventions of the toolboxes."""
    stated, index, name = module.get("in_channels"), module.get("in_index"), get_type_name(module)
    settings: dict[str, Any] = {}
    if isinstance(stated, list | tuple):
        selected = [channels[level] for level in index] if isinstance(index, list | tuple) else channels
        if len(selected) == len(stated):
            settings["in_channels"] = type(stated)(selected[::-1] if name == "YOLOV3Neck" else selected)
    elif isinstance(stated, int) and (name != "LinearNeck" or module.get("gap_dim")):  # else it flattens
        settings["in_channels"] = channels[index if isinstance(index, int) else -1]
    if module.get("c1_in_channels"):  # the skip connection of DeepLabV3+
        settings["c1_in_channels"] = channels[0]
    return settings


def _translate_base_widths(
    cfg: Config, module: dict[str, Any], feature_maps: tuple[Tensor, ...]
) -> list[dict[str, Any]]:
    """Return `in_channels` for the same stages, if `module` states widths of the default size."""
    stages = normalize_out_indices(_get_backbone_config(cfg).get("out_indices", range(NUM_STAGES)))
    base_widths = [ARCHS["base"]["widths"][stage] for stage in stages]
    widths = dict(zip(base_widths, (feature_map.shape[1] for feature_map in feature_maps), strict=False))
    stated = module.get("in_channels")
    if isinstance(stated, list | tuple) and all(width in base_widths for width in stated):
        return [{"in_channels": type(stated)(map(widths.get, stated))}]
    return [{"in_channels": widths[stated]}] if isinstance(stated, int) and stated in widths else []


def _accepts_feature_maps(cfg: Config, modules: list[dict[str, Any]], inputs: Any) -> bool:
    """Return whether the sequence of `modules` can be built and run on `inputs`."""
    with suppress(Exception), _use_inference_context(cfg):  # a custom module can raise any exception type
        for module in modules:
            inputs = MODELS.build(deepcopy(module)).eval()(inputs)
        return True
    return False


def _create_feature_maps(cfg: Config) -> tuple[Tensor, ...]:
    """Return tensors with the shapes of the backbone's outputs."""
    backbone_cfg = _get_backbone_config(cfg)
    if get_type_name(backbone_cfg) == MLT.__name__:
        widths = get_arch_sizes(backbone_cfg.get("arch", "base"))["widths"]
        stages = normalize_out_indices(backbone_cfg.get("out_indices", range(NUM_STAGES)))
        return _create_pyramid([widths[stage] for stage in stages], stages)
    # A subclass may have other defaults, or change the outputs.
    with _use_inference_context(cfg):
        backbone = MODELS.build(backbone_cfg)
        backbone.eval()
        backbone.execution.backend, backbone.execution.cuda_graphs = "torch", False
        backbone.execution.log = lambda level, message: None
        outputs = backbone(torch.zeros(1, backbone.in_channels, _PROBE_SIZE, _PROBE_SIZE))
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _create_pyramid(channels: Sequence[int], stages: Sequence[int]) -> tuple[Tensor, ...]:
    sizes = [_PROBE_SIZE // (4 << stage) for stage in stages]
    return tuple(torch.zeros(1, width, size, size) for width, size in zip(channels, sizes, strict=True))


@contextmanager
def _use_inference_context(cfg: Config) -> Iterator[None]:
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")), torch.no_grad():
        yield


def _is_custom_class(component: Mapping[str, Any], cfg: Config) -> bool:
    """Return whether the `type` of `component` is defined outside this package and the toolboxes."""
    component_class = find_registered_class(component, cfg.get("default_scope"))
    package = getattr(component_class, "__module__", "mlt_mm").partition(".")[0]
    return package not in ("mlt_mm", *TOOLBOXES)


def _get_backbone_config(cfg: Any) -> dict[str, Any]:
    return (cfg.get("model") or {}).get("backbone") or {}
