"""Verifies the outputs of an exported graph."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
import torch

from ..tasks.export import ExportNetwork, OutputMismatchError
from ..tasks.exported import Run
from .graph import open_session, replace_constants

Shape = tuple[int, ...]

# Batch size, height and width. None of these is the traced shape. The first gives 1×1 feature maps, and the
# others odd-sized ones.
SHAPES = ((1, 5, 7), (3, 33, 97), (2, 128, 64), (1, 515, 641))
_MAX_STRIDE = 32  # some backbones cannot run on a side that is shorter than their stride


def verify_graph(
    graph: onnx.ModelProto, network: ExportNetwork, channel_count: int = 3
) -> tuple[float, list[Shape]]:
    """Return the largest relative error of `graph` against `network`, and the shapes that were compared.

    Raise `OutputMismatchError`, which names the input shape, for a wrong graph or an empty comparison.
    """
    shapes = [(batch_size, channel_count, *size) for batch_size, *size in SHAPES]
    errors: dict[Shape, float] = {}
    for constants in network.verification_constants:
        session = open_session(replace_constants(graph, constants).SerializeToString())
        for shape in shapes:
            if (error := _verify_shape(session, network, shape, constants)) is not None:
                errors[shape] = max(error, errors.get(shape, 0))
    if empty_shapes := [shape for shape in shapes if shape not in errors and not _is_tiny(shape)]:
        raise OutputMismatchError(f"at {format_shape(empty_shapes[0])} it has no output to verify")
    return max(errors.values()), [shape for shape in shapes if shape in errors]


def check_output_shapes(
    session: Run, reference_session: Run, network: ExportNetwork, shapes: Iterable[Shape]
) -> None:
    """Check only shapes and finiteness. An int8 graph is not calibrated for these random inputs."""
    for shape in shapes:
        images = _generate_images(shape, seed=0)
        outputs = _run_graph(session, images)
        axes_by_output = network.get_output_axes(len(outputs)).values()
        for actual, expected, axes in zip(outputs, reference_session(images), axes_by_output, strict=True):
            start = int(axes[0] != "batch")  # any other first axis depends on the data
            if actual.shape[start:] != expected.shape[start:]:
                raise OutputMismatchError(
                    f"at {format_shape(shape)} an output has shape {actual.shape} instead of {expected.shape}"
                )


def compute_mean_agreement(
    session: Run, reference_session: Run, batches: Iterable[np.ndarray], network: ExportNetwork
) -> float | None:
    """Return the mean of `network.list_agreements` over `batches`, or None if it has no values."""
    scores = [
        score
        for images in batches
        for score in network.list_agreements(session(images), reference_session(images))
    ]
    return float(np.mean(scores)) if scores else None


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def _verify_shape(
    session: Run, network: ExportNetwork, shape: Shape, constants: Mapping[str, float]
) -> float | None:
    """A near-tie affects one input and a wrong graph affects all, so a mismatch is retried on a new input."""
    for seed in range(network.max_verification_attempts):
        images = _generate_images(shape, seed)
        try:
            with torch.no_grad():
                expected = network.compute_reference(torch.from_numpy(images), constants)
        except Exception as error:  # layers can raise any exception type
            if _is_tiny(shape):
                return None
            cause = str(error).strip().partition("\n")[0]
            raise OutputMismatchError(f"at {format_shape(shape)} the torch model fails ({cause})") from error
        actual = _run_graph(session, images)
        try:
            return network.compute_error(actual, [output.numpy() for output in expected], max(shape[2:]))
        except OutputMismatchError as error:
            mismatch = error
    raise OutputMismatchError(f"at {format_shape(shape)} {mismatch}")


def _is_tiny(shape: Shape) -> bool:
    return min(shape[2:]) < _MAX_STRIDE


def _generate_images(shape: Shape, seed: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    # Pure noise has the same mean in every pooling bin, and would hide a pooling error.
    ramp = np.linspace(-1, 1, shape[2])[:, None] + np.linspace(-1, 1, shape[3])
    slopes = generator.normal(size=(*shape[:2], 1, 1))
    return (generator.normal(size=shape) + slopes * ramp).astype(np.float32)


def _run_graph(session: Run, images: np.ndarray) -> list[np.ndarray]:
    prefix = f"at {format_shape(images.shape)}"
    try:
        outputs = session(images)
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise OutputMismatchError(f"{prefix} ONNX Runtime fails: {str(error).strip()}") from error
    if not all(np.isfinite(output).all() for output in outputs):
        raise OutputMismatchError(f"{prefix} an output is not finite")
    return outputs
