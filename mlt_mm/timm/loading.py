"""Converts checkpoints of any task to the state dict and the `pretrained_cfg` that timm expects."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from timm.models import PretrainedCfg
from torch import Tensor

from ..checkpoint.format import get_meta
from ..checkpoint.hub import HUB_PREFIX, locate_weights
from ..checkpoint.layouts import extract_weights, select_by_prefix
from ..checkpoint.published import SAFETENSORS_SUFFIX
from ..checkpoint.reading import read_checkpoint, use_safe_loading
from ..checkpoint.settings import build_pretrained_cfg, get_architecture_arguments, get_backbone_config
from ..checkpoint.stored_config import read_stored_config
from ..nn.spec import NUM_STAGES
from ..utils.config_tree import get_type_name
from ..utils.errors import UsageError
from ..weights import FIRST_KEY, HEAD_KEYS, NECK_KEYS, extract_classifier_tensors, validate_state_dict
from .stored_arguments import convert_arguments, drop_overridden_arguments, split_arguments

FIRST_WEIGHT_KEY = f"backbone.{FIRST_KEY}"
PRETRAINED_FILE_ARGUMENTS = "pretrained=True, pretrained_cfg_overlay=dict(file=FILE)"
_REPOSITORY_SOURCES = ("hf-hub", "local-dir")
_DEFAULT_SOURCE_NAME = "the pretrained model"


class StoredModel(NamedTuple):
    cfg: PretrainedCfg
    arguments: dict[str, Any]  # for `build_model_with_cfg`
    model_args: dict[str, Any]  # the stored arguments as plain values, which timm writes to a config.json
    source: str  # for messages


@contextmanager
def enable_checkpoint_checks(checkpoint_path: str) -> Iterator[None]:
    """Apply the checks of `read_checkpoint` while timm reads `checkpoint_path`."""
    if Path(checkpoint_path).suffix == SAFETENSORS_SUFFIX:  # timm reads this format without `torch.load`
        read_checkpoint(checkpoint_path)
    with use_safe_loading():
        yield


def resolve_stored_model(
    cfg: PretrainedCfg,
    defaults: PretrainedCfg,
    overlay: Mapping[str, Any],
    pretrained: bool,
    kwargs: Mapping[str, Any],
) -> StoredModel:
    """Combine the arguments of a timm entry point with those in a config.json and in the weights file."""
    stored_arguments, caller_arguments = split_arguments(kwargs)
    source = _DEFAULT_SOURCE_NAME
    if pretrained:
        cfg, file_arguments, source = _read_pretrained_weights(
            cfg, defaults, overlay, kwargs.get("cache_dir")
        )
        stored_arguments = file_arguments | stored_arguments
    model_args = drop_overridden_arguments(stored_arguments, caller_arguments)
    return StoredModel(cfg, convert_arguments(model_args, source) | caller_arguments, model_args, source)


def _read_pretrained_weights(
    cfg: PretrainedCfg, defaults: PretrainedCfg, overlay: Mapping[str, Any], cache_directory: Any
) -> tuple[PretrainedCfg, dict[str, Any], str]:
    """Return `cfg` with its weights in `state_dict`, their architecture arguments, and a name for messages.

    The weights set the fields of `cfg` that still equal `defaults` and are not in `overlay`. For a URL, or a
    directory that timm saved as a pickle, `cfg` is unchanged and timm reads the file.
    """
    source = _DEFAULT_SOURCE_NAME
    if cfg.source in _REPOSITORY_SOURCES:
        # timm skips the tensors that config.json names in these fields.
        cfg = replace(cfg, first_conv=defaults.first_conv, classifier=defaults.classifier)
        source = f"{HUB_PREFIX}{cfg.hf_hub_id}" if cfg.source == "hf-hub" else str(cfg.file)
        if (file := locate_weights(source, cache_directory)).is_dir():
            return cfg, {}, source
        checkpoint = read_checkpoint(file)
    elif cfg.state_dict:
        checkpoint = cfg.state_dict
    elif cfg.file:
        source = str(cfg.file)
        checkpoint = read_checkpoint(source)
    else:
        return cfg, {}, source
    stored_cfg, arguments = _parse_checkpoint(checkpoint, source)
    keys = [key for key in stored_cfg if key not in overlay and getattr(cfg, key) == getattr(defaults, key)]
    fields = {key: stored_cfg[key] for key in ("state_dict", *keys)}
    return replace(cfg, source=None, **fields), arguments, source


def _parse_checkpoint(checkpoint: Any, source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `pretrained_cfg` fields and the architecture arguments that `checkpoint` implies.

    timm adapts the stem and the head according to those fields. `source` names the file in messages.
    """
    state = extract_classifier_tensors(extract_weights(checkpoint, source).state, source)
    try:
        config = read_stored_config(checkpoint, source)
    except UsageError:
        config = {}
        warnings.warn(
            f"The config stored in {source} contains more than literal values, and is never executed. "
            "Pass any settings and preprocessing that differ from the defaults.",
            stacklevel=2,
        )
    if (backbone_type := get_type_name(get_backbone_config(config))) not in ("", "MLT"):
        warnings.warn(
            f"{source} was trained with the backbone {backbone_type!r}, and timm builds a plain MLT. The "
            "outputs differ if that class changes the computation.",
            stacklevel=2,
        )
    class_names = (get_meta(checkpoint).get("dataset_meta") or {}).get("classes") or ()
    num_classes, in_channels = len(state.get("head.fc.bias", ())), state[FIRST_WEIGHT_KEY].shape[1]
    pretrained_cfg = build_pretrained_cfg(config, class_names, num_classes, in_channels, source)
    return {"state_dict": state, **pretrained_cfg}, get_architecture_arguments(config, has_mlt_weights=True)


def filter_pretrained_weights(checkpoint: Any, model: Any, source: str) -> dict[str, Tensor]:
    """Return the tensors of `checkpoint` for `model`, an `MLTClassifier`, after validating the backbone's.

    timm loads with `strict=False` whenever it replaces the head, and would not report a missing tensor.
    """
    state = extract_classifier_tensors(extract_weights(checkpoint, source).state, source)
    model_state, backbone = model.state_dict(), select_by_prefix("backbone.", state)
    if len(state[FIRST_WEIGHT_KEY]) == len(model_state[FIRST_WEIGHT_KEY]):  # timm adapts its input channels
        backbone[FIRST_KEY] = model_state[FIRST_WEIGHT_KEY]
    validate_state_dict(model.backbone, backbone, source)
    return {key: model_state[key] for key in NECK_KEYS} | state


def remap_state_dict(state: Mapping[str, Any], model: Any, prefix: str, strict: bool) -> Mapping[str, Any]:
    """Return `state` under `prefix` and the keys of `model`, an `MLTClassifier`, without its pruned parts."""
    model_state, source = model.state_dict(), "the state dict"
    if state.keys() == {prefix + key for key in model_state}:
        return state
    if not strict and (
        prefix + FIRST_WEIGHT_KEY in state or not any(key.endswith(FIRST_KEY) for key in state)
    ):
        return state
    pruned_prefixes = [f"backbone.stages.{index}." for index in range(len(model.backbone.stages), NUM_STAGES)]
    removed_prefixes = (*pruned_prefixes, *((NECK_KEYS | HEAD_KEYS) - model_state.keys()))
    state = {
        key: value
        for key, value in extract_classifier_tensors(state, source).items()
        if not key.startswith(removed_prefixes)
    }
    if strict:
        if model.num_classes and not state.keys() >= HEAD_KEYS:
            raise UsageError(
                "The state dict contains an MLT backbone without the classifier's neck and head. Pass "
                f"num_classes=0 or features_only=True, or to train a new head, {PRETRAINED_FILE_ARGUMENTS}."
            )
        state = {key: model_state[key] for key in NECK_KEYS & model_state.keys()} | state
        validate_state_dict(model, state, source)
    return {prefix + key: value for key, value in state.items()}
