"""Extracting the state dict from a checkpoint, regardless of its nesting, key prefixes and EMA copies."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from ..utils.errors import UsageError

WeightsVariant = Literal["ema", "raw"]

_STATE_DICT_KEYS: dict[WeightsVariant, tuple[str, ...]] = {
    "ema": ("state_dict_ema", "ema_state_dict", "model_ema", "ema"),
    "raw": ("state_dict", "model", "model_state_dict", "model_state", "net", "module"),
}
# The prefixes that DDP, averaged models and torch.compile add to parameter names.
_WRAPPER_PREFIXES = re.compile(r"^(?:module\.|_orig_mod\.)+|_orig_mod\.")


@dataclass(frozen=True)
class Weights:
    state: dict[str, Tensor]
    variant: WeightsVariant
    origin: str  # for the log: the file, and the key in it


def extract_weights(checkpoint: Any, source: str, variant: WeightsVariant | None = None) -> Weights:
    """Return the weights of `checkpoint`, which was read from `source`.

    The default is the EMA weights if the file has them, because validation uses those.
    """
    if not isinstance(checkpoint, Mapping):
        raise UsageError(
            f"{source} is neither a checkpoint nor a state dict. Pass a .pth file from training."
        )
    state_dict_keys = _find_state_dict_keys(checkpoint)
    if variant and variant not in (state_dict_keys or ["raw"]):
        raise UsageError(
            f"{source} has no {variant} weights. Omit the choice to use the weights that it has."
        )
    if not state_dict_keys:
        return Weights(_flatten_state_dict(checkpoint), "raw", source)
    variant = variant or next(iter(state_dict_keys))
    state = _flatten_state_dict(checkpoint[state_dict_keys[variant]])
    for counter in ("steps", "n_averaged"):  # of mmengine's and torch's averaged models
        state.pop(counter, None)
    # A single `state_dict` may be raw or EMA: a published file contains the EMA weights.
    label = f"{variant} weights, " if "ema" in state_dict_keys else ""
    return Weights(state, variant, f"{source} ({label}under {state_dict_keys[variant]!r})")


def has_mmengine_ema(checkpoint: Any) -> bool:
    return "state_dict" in checkpoint and "steps" in (checkpoint.get("ema_state_dict") or ())


def select_by_prefix(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries of `state` whose keys start with `prefix`, without that prefix."""
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _find_state_dict_keys(checkpoint: Mapping[str, Any]) -> dict[WeightsVariant, str]:
    if has_mmengine_ema(checkpoint):  # EMAHook swaps the two entries when it saves
        return {"ema": "state_dict", "raw": "ema_state_dict"}
    candidate_keys = {
        variant: [
            name
            for name in names
            if isinstance(checkpoint.get(name), Mapping) and _flatten_state_dict(checkpoint[name])
        ]
        for variant, names in _STATE_DICT_KEYS.items()
    }
    return {variant: names[0] for variant, names in candidate_keys.items() if names}


def _flatten_state_dict(node: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Return the tensors of `node` under dotted keys, omitting wrapper keys such as `state_dict`."""
    state = {}
    for key, value in node.items():
        if isinstance(value, Tensor):
            state[str(key)] = value
        elif isinstance(value, Mapping):
            prefix = "" if key in _STATE_DICT_KEYS["raw"] else f"{key}."
            state.update({prefix + name: tensor for name, tensor in _flatten_state_dict(value).items()})
    return {_WRAPPER_PREFIXES.sub("", key): tensor for key, tensor in state.items()}
