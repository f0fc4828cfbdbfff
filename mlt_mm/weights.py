"""Loading of MLT weights, which is strict by default. Only `unwrap_model` imports mmengine."""

import math
import re
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from .checkpoint.layouts import extract_weights, select_by_prefix
from .checkpoint.reading import read_checkpoint
from .nn.spec import ARCHS, NUM_STAGES
from .utils.errors import UsageError

# Every variant has this tensor, so the text before it in a checkpoint's key is the backbone's prefix.
FIRST_KEY = "stages.0.embedding.conv1.weight"
NECK_KEYS = {"neck.norm.weight", "neck.norm.bias"}
HEAD_KEYS = {"head.fc.weight", "head.fc.bias"}
PARTIAL_LOAD_REMEDY = (
    "Use the model settings that the file was trained with, or another file. To load only the tensors that "
    "match, pass --partial-load (partial_load=True of MLT, or partial=True of load_backbone)."
)
_STRICT_REMEDY = "Use the model settings that the file was trained with, or another file."


def load_backbone(
    backbone: nn.Module, source: str, prefix: str | None = None, *, partial: bool = False
) -> str:
    """Load the MLT in `source`, a checkpoint of any task or a plain state dict. Return a log message.

    With `partial`, the layers that `source` lacks or has in another shape keep their weights, and the
    message lists them. A three-channel stem is then adapted to the input channels of `backbone`.
    """
    weights = extract_weights(read_checkpoint(source), str(source))
    prefix = find_backbone_prefix(weights.state, source, prefix)
    state = select_by_prefix(prefix, weights.state)
    origin = f"{weights.origin}, prefix {prefix!r}"
    if partial:
        return load_matching_tensors(backbone, state, origin)
    remedy = _STRICT_REMEDY if _has_only_other_widths(backbone, state) else PARTIAL_LOAD_REMEDY
    validate_state_dict(backbone, state, source, remedy)
    backbone.load_state_dict(state)
    return f"MLT: loaded all {len(state)} tensors from {origin}"


def load_matching_tensors(backbone: nn.Module, state: Mapping[str, Tensor], source: str) -> str:
    """Load the layers of `state` that match `backbone`, and return a message that lists the others."""
    model_state = backbone.state_dict()
    if _has_only_other_widths(backbone, state):
        validate_state_dict(backbone, state, source)  # raises, as only single tensors would match by chance
    notes, state = [], dict(state)
    if FIRST_KEY in state and FIRST_KEY in model_state:
        in_channels = model_state[FIRST_KEY].shape[1]
        if state[FIRST_KEY].shape[1] == 3 != in_channels:
            state[FIRST_KEY] = _adapt_input_channels(state[FIRST_KEY], in_channels)
            notes.append(f"Adapted from 3 to {in_channels} input channels: {FIRST_KEY}")
    # A bias or a running mean is meaningless without the weight that it was trained with.
    common_keys = model_state.keys() & state.keys()
    resized_layers = {
        _get_layer_name(key) for key in common_keys if state[key].shape != model_state[key].shape
    }
    loaded = {key: state[key] for key in common_keys if _get_layer_name(key) not in resized_layers}
    frozen_prefixes = getattr(backbone, "frozen_prefixes", ())
    if frozen := _list_unloaded_modules(
        [key for key in model_state if key.startswith(frozen_prefixes)], loaded
    ):
        raise UsageError(
            f"frozen_stages={backbone.frozen_stages} would keep {frozen[0]} at random weights, as "
            f"{source} has none that match. Freeze fewer stages."
        )
    backbone.load_state_dict(loaded, strict=False)
    for title, keys in (("Randomly initialized", model_state), ("Unused in the file", state)):
        if names := _list_unloaded_modules(keys, loaded):
            notes.append(f"{title}: {', '.join(names)}")
    return "\n  ".join([f"MLT: loaded {len(loaded)} of {len(model_state)} tensors from {source}", *notes])


def _has_only_other_widths(backbone: nn.Module, state: Mapping[str, Tensor]) -> bool:
    """Return whether each stage of `backbone` has another width in `state`."""
    file_widths, model_widths = (_infer_arch(tensors)["widths"] for tensors in (state, backbone.state_dict()))
    return bool(file_widths and model_widths) and not any(map(int.__eq__, file_widths, model_widths))


def _adapt_input_channels(weight: Tensor, in_channels: int) -> Tensor:
    """Adapt an RGB convolution as timm does: sum it for one channel, and otherwise repeat and rescale it."""
    if in_channels == 1:
        return weight.float().sum(1, keepdim=True)
    return weight.float().repeat(1, math.ceil(in_channels / 3), 1, 1)[:, :in_channels] * (3 / in_channels)


def _get_layer_name(key: str) -> str:
    return key.rpartition(".")[0]


def _list_unloaded_modules(keys: Collection[str], loaded_keys: Collection[str]) -> list[str]:
    """Return the names of the largest modules that contain some of `keys`, and none of `loaded_keys`."""

    def list_prefixes(key: str) -> list[str]:
        return list(accumulate(key.split("."), "{}.{}".format))

    loaded_prefixes = {prefix for key in loaded_keys for prefix in list_prefixes(key)}
    names = (
        next(prefix for prefix in list_prefixes(key) if prefix not in loaded_prefixes)
        for key in keys
        if key not in loaded_prefixes
    )
    return list(dict.fromkeys(names))


def find_backbone_prefix(state: Mapping[str, Tensor], source: str, prefix: str | None = None) -> str:
    prefixes = [key.removesuffix(FIRST_KEY) for key in state if key.endswith(FIRST_KEY)]
    if not prefixes:
        raise UsageError(f"{source} contains no MLT backbone. Pass a checkpoint of a model built on MLT.")
    matches = prefixes if prefix is None else [p for p in prefixes if p.rstrip(".") == prefix.rstrip(".")]
    if len(matches) != 1:
        raise UsageError(f"Set the prefix to one of the MLT backbones in {source}: {prefixes}.")
    return matches[0]


def extract_classifier_tensors(state: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """Return the backbone in `state` with the classifier's keys, and any MLT classifier's neck and head."""
    prefix = find_backbone_prefix(state, source)
    tensors = {f"backbone.{key}": value for key, value in select_by_prefix(prefix, state).items()}
    model = select_by_prefix(prefix.removesuffix("backbone."), state)
    neck_and_head = {key: value for key, value in model.items() if key.startswith(("neck.", "head."))}
    # A linear layer that was trained after another neck could have the same shape, but give wrong logits.
    return tensors | neck_and_head if neck_and_head.keys() in (NECK_KEYS, NECK_KEYS | HEAD_KEYS) else tensors


def unwrap_model(model: Any) -> Any:
    """Return `model` without its DDP and TTA wrappers, so that its keys match those of a checkpoint."""
    from mmengine.model import BaseTTAModel, is_model_wrapper

    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module
    return model


def validate_state_dict(
    model: nn.Module, state: Mapping[str, Tensor], source: str, remedy: str = _STRICT_REMEDY
) -> None:
    """Raise unless `state`, read from `source`, has exactly the keys and shapes of `model`."""
    model_state = model.state_dict()
    mismatches = {
        "missing": [key for key in model_state if key not in state],
        "unexpected": [key for key in state if key not in model_state],
        "with a different shape": [
            f"{key}: {tuple(state[key].shape)} in the file, {tuple(model_state[key].shape)} in the model"
            for key in model_state
            if key in state and state[key].shape != model_state[key].shape
        ],
    }
    report = [
        f"  {len(keys)} {description}, such as {keys[0]}" for description, keys in mismatches.items() if keys
    ]
    if report:
        lines = [*report, *_describe_arch_mismatch(state, model_state), remedy]
        raise UsageError("\n".join([f"The tensors in {source} do not match this model:", *lines]))


def _describe_arch_mismatch(state: Mapping[str, Tensor], model_state: Mapping[str, Tensor]) -> list[str]:
    archs = [_infer_arch(tensors) for tensors in (state, model_state)]
    if archs[0] == archs[1] or any(len(arch["widths"]) != NUM_STAGES for arch in archs):
        return []
    stored, current = (next((name for name in ARCHS if ARCHS[name] == arch), arch) for arch in archs)
    flag = f" (--arch {stored})" if isinstance(stored, str) else ""
    return [f"The file's MLT has arch={stored!r}{flag}, and this model has arch={current!r}."]


def _infer_arch(state: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Return the `widths` and `depths` of the MLT in `state`. Both are empty if it has none."""
    widths, depths = {}, dict[int, int]()
    for key, tensor in state.items():
        if match := re.search(r"\bstages\.(\d+)\.position\.conv\.weight$", key):
            widths[int(match[1])] = len(tensor)
        elif match := re.search(r"\bstages\.(\d+)\.blocks\.(\d+)\.", key):
            depths[int(match[1])] = max(depths.get(int(match[1]), 0), int(match[2]) + 1)
    stages = sorted(widths)
    return {
        "widths": tuple(map(widths.__getitem__, stages)),
        "depths": tuple(depths.get(i, 0) for i in stages),
    }
