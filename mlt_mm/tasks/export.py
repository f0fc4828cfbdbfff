"""The interface between a task and the ONNX exporter. It does not import onnx."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..utils.errors import UsageError
from .trained_model import TrainedModel

DynamicAxes = Mapping[str, Mapping[int, str]]  # by output name, the names of its variable-size axes

IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}
BACKBONE_ADVICE = "Pass --backbone to export only the backbone."
TOLERANCE = 1e-3  # the largest relative error of an exported graph


class OutputMismatchError(Exception):
    """The graph fails or computes a wrong result."""


class PreprocessorSettings(NamedTuple):
    """The settings that each toolbox's data preprocessor stores under different attribute names."""

    is_rgb: bool
    pad_size_divisor: int | None
    pad_value: float


class ExportNetwork(nn.Module):
    """Maps normalized images to a tuple of tensors. The defaults treat these as feature maps."""

    task: str  # the `task` entry of the file's metadata
    partial_export_advice = BACKBONE_ADVICE  # the remedy if this network cannot be exported
    pads_input = False  # whether `forward` includes the padding of the data preprocessor
    max_verification_attempts = 1  # above 1 if rounding can change a discrete output for a rare input
    # The graph is verified once for each entry, with these values in place of the buffers of their names.
    verification_constants: ClassVar[Sequence[Mapping[str, float]]] = ({},)

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @property
    def agreement_name(self) -> str:
        """The name of the measure that `list_agreements` returns."""
        return "cosine similarity"

    def get_output_axes(self, output_count: int) -> DynamicAxes:
        """Return the name and the dynamic axes of each of the `output_count` outputs."""
        return get_feature_map_axes(output_count)

    def get_metadata(self, trained: TrainedModel) -> dict[str, Any]:
        """Return the metadata entries that are needed to interpret the outputs."""
        return {}

    def get_exportable_module(self, module: nn.Module) -> nn.Module | None:
        """Return an equivalent of the submodule `module` if that cannot be traced for all input sizes."""
        return None

    def list_float_weights(self) -> list[str]:
        """Return the names of the weights whose layers stay in float32 in an int8 graph."""
        return []

    def compute_reference(self, images: Tensor, constants: Mapping[str, float]) -> Sequence[Tensor]:
        """Return the outputs that the graph must reproduce, for an entry of `verification_constants`."""
        return self(images)

    def compute_error(
        self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], image_side: int
    ) -> float | None:
        """Return the relative error of the outputs `actual`, or None if there is nothing to compare.

        Raise `OutputMismatchError` above `TOLERANCE`. `image_side` is the longer side of the input.
        """
        errors = []
        for output, reference in zip(actual, expected, strict=True):
            if output.shape != reference.shape:
                raise OutputMismatchError(f"an output has shape {output.shape} instead of {reference.shape}")
            errors.append(float(np.abs(output - reference).max() / (np.abs(reference).max() or 1)))
            if not errors[-1] <= TOLERANCE:
                raise OutputMismatchError(f"it differs from torch by {errors[-1]:.1%}")
        return max(errors)

    def list_agreements(
        self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
    ) -> Sequence[float]:
        """Return the values whose mean is the agreement of one image's int8 and float32 outputs."""
        return [self.compute_agreement(*pair) for pair in zip(actual, expected, strict=True)]

    def compute_agreement(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Return how well the int8 output `actual` agrees with the float32 output `expected`, up to 1."""
        return torch.cosine_similarity(torch.tensor(actual), torch.tensor(expected)).mean().item()


def get_feature_map_axes(map_count: int) -> DynamicAxes:
    """Return the dynamic axes of `map_count` outputs named map0, map1 and so on."""
    return {f"map{i}": {0: "batch", 2: f"height{i}", 3: f"width{i}"} for i in range(map_count)}


def create_unsupported_model_error(model: Any, source: str) -> UsageError:
    return UsageError(
        f"{source} contains a {type(model).__name__}, which cannot be exported whole. {BACKBONE_ADVICE}"
    )
