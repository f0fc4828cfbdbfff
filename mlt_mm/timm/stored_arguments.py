"""Converts the untrusted model arguments of a checkpoint or a repository's config.json for `MLTClassifier`.

No value is imported, looked up in a registry or called. Layers come from `torch.nn` by name.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from ..checkpoint.settings import ARCHITECTURE_ARGUMENTS, is_custom_module
from ..utils.errors import UsageError

_CLASSIFIER_ARGUMENTS = (
    *("in_chans", "num_classes", "global_pool", "output_stride"),
    *("drop_rate", "drop_path_rate", "act_layer"),
)
_EXECUTION_ARGUMENTS = ("backend", "cuda_graphs", "device", "dtype")  # only the caller selects these
_LAYER_ARGUMENTS = {"norm_cfg": "norm_layer", "act_cfg": "act_layer"}
_ACTIVATIONS = set(nn.modules.activation.__all__) - {"MultiheadAttention"}


def split_arguments(kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `model_args` of a config.json, which timm has merged into `kwargs`, and the caller's."""
    model_args = kwargs.get("pretrained_model_args") or {}
    caller_arguments = {
        name: value
        for name, value in kwargs.items()
        if name not in model_args or value is not model_args[name]
    }
    stored_arguments = {name: value for name, value in model_args.items() if name not in _EXECUTION_ARGUMENTS}
    if unknown_names := stored_arguments.keys() - {*ARCHITECTURE_ARGUMENTS, *_CLASSIFIER_ARGUMENTS}:
        raise UsageError(
            f"The model_args of this config.json have {min(unknown_names)!r}, which is not an argument of "
            "MLT's architecture. Remove it from a local copy of the repository."
        )
    return stored_arguments, caller_arguments


def drop_overridden_arguments(stored: Mapping[str, Any], caller: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if _get_timm_name(name) not in caller}


def convert_arguments(stored: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the arguments `stored` in `source` with the names and the types of `MLTClassifier`."""
    renamed = {_get_timm_name(name): value for name, value in stored.items()}
    return {name: _convert_argument(name, value, source) for name, value in renamed.items()}


def _get_timm_name(name: str) -> str:
    return _LAYER_ARGUMENTS.get(name, name)


def _convert_argument(name: str, value: Any, source: str) -> Any:
    match name, value:
        case "norm_layer", {"type": "GN", "num_groups": group_count}:
            return _bind_norm_options(partial(nn.GroupNorm, group_count), value)
        case "norm_layer", {"type": "BN" | "BN2d" | "SyncBN"}:
            return _bind_norm_options(nn.BatchNorm2d, value)
        case "act_layer", str():  # a key of timm's table of activations
            return value
        case "act_layer", {"type": str(type_name)} if type_name in _ACTIVATIONS:
            options = {key: option for key, option in value.items() if key not in ("type", "_scope_")}
            return partial(getattr(nn, type_name), **options) if options else getattr(nn, type_name)
    if name in _LAYER_ARGUMENTS.values() or is_custom_module(name, value):
        raise UsageError(
            f"{source} has the custom module {value!r}, which a file cannot build. Pass its class to "
            f"`timm.create_model` as `{name}`."
        )
    return value


def _bind_norm_options(layer: Callable[..., nn.Module], norm_cfg: Mapping[str, Any]) -> Any:
    options = {name: norm_cfg[name] for name in ("eps", "affine") if name in norm_cfg}
    return partial(layer, **options) if options else layer
