"""What a task needs to rebuild a model from an exported file. It does not import onnxruntime."""

import json
import reprlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..utils.errors import UsageError

Run = Callable[[np.ndarray], list[np.ndarray]]
Validator = Callable[[Any], bool]


def is_number(low: float, high: float) -> Validator:
    return lambda value: type(value) in (int, float) and low <= value <= high


def is_integer(low: int, high: int) -> Validator:
    return lambda value: type(value) is int and low <= value <= high


def is_one_of(*choices: Any) -> Validator:
    return lambda value: value in choices


def is_list_of(is_valid: Validator, length: int | None = None) -> Validator:
    return lambda value: type(value) is list and length in (None, len(value)) and all(map(is_valid, value))


def is_optional(is_valid: Validator) -> Validator:
    return lambda value: value is None or is_valid(value)


@dataclass(frozen=True)
class Metadata:
    """The metadata of the ONNX file `source`. It is untrusted, so each value is validated as it is read."""

    source: str
    entries: Mapping[str, str]  # each value is JSON

    def get(self, key_path: str, is_valid: Validator) -> Any:
        """Return the value at the dotted `key_path`. A missing value is None."""
        key, *nested_keys = key_path.split(".")
        try:
            value = json.loads(self.entries.get(key, "null"))
        except (ValueError, RecursionError) as error:
            raise self.create_error(f"{key} is not JSON") from error
        for nested_key in nested_keys:
            value = value.get(nested_key) if isinstance(value, dict) else None
        if not is_valid(value):
            raise self.create_error(f"{key_path} is {'missing' if value is None else reprlib.repr(value)}")
        return value

    def get_or_assume(self, key: str, is_valid: Validator, default: Any, assumption: str) -> Any:
        """Return the value of `key`, which version 0.3.0 did not write. Warn if `default` replaces it."""
        if key in self.entries:
            return self.get(key, is_valid)
        warnings.warn(
            f"The metadata of {self.source} has no {key}, so {assumption}. Export the checkpoint again to "
            "record it.",
            stacklevel=1,
        )
        return default

    def create_error(self, problem: str) -> UsageError:
        return UsageError(f"The metadata of {self.source} is invalid: {problem}. Export the model again.")


class ExportedGraph(nn.Module):
    """An ONNX graph as a module, which maps normalized images to a tuple of tensors."""

    def __init__(self, run: Run, output_shapes: Mapping[str, list[Any]], metadata: Metadata) -> None:
        super().__init__()
        self.run, self.output_shapes, self.metadata = run, output_shapes, metadata

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, self.run(images.contiguous().numpy())))

    def check_outputs(self, **ranks: int) -> None:
        """Raise unless the outputs have the names of `ranks`, in order, and those numbers of axes."""
        if [(name, len(shape)) for name, shape in self.output_shapes.items()] != list(ranks.items()):
            raise self.metadata.create_error(
                f"its task needs the outputs {list(ranks)}, but the graph has "
                f"{reprlib.repr(self.output_shapes)}"
            )

    def count_logits(self, rank: int, class_count: int) -> int:
        """Return the channel count of `logits`, the only output, which has `rank` axes."""
        self.check_outputs(logits=rank)
        channel_count = self.output_shapes["logits"][1]
        if not (is_integer(1, class_count)(channel_count)):
            raise self.metadata.create_error(f"it names {class_count} classes for {channel_count!r} logits")
        return channel_count


@dataclass(frozen=True)
class Normalization:
    """The settings of a data preprocessor."""

    mean: list[float]
    std: list[float]
    is_rgb: bool
    pad_size_divisor: int
    pad_value: float
