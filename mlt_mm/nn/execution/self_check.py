"""Compares a fast path with the torch operators, on the device, before its first use in a process."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.backends import cudnn

from ..embedding import PatchEmbedding, Stem
from ..spec import StageSpec
from .graph_cache import GraphCache
from .path import ExecutionPath, run_eagerly, run_graphed
from .settings import ExecutionSettings
from .structure import StageStructure, describe_layout

_IN_WIDTH = 8


@cache
def find_self_check_failure(
    spec: StageSpec, is_stem: bool, uses_batch_statistics: bool, device: torch.device, path: ExecutionPath
) -> str | None:
    """Run one block of `spec` on `path`, and return the failure or None. This also compiles the kernels."""
    # A new thread has none of the caller's autocast, inference mode or saved-tensor hooks.
    was_benchmarking, cudnn.benchmark = cudnn.benchmark, False  # it would only lengthen the start-up
    try:
        with ThreadPoolExecutor(1) as executor:
            error = executor.submit(
                _compare_paths, spec, is_stem, uses_batch_statistics, device, path
            ).exception()
    finally:
        cudnn.benchmark = was_benchmarking
    if error is None:
        return None
    subject = "CUDA graphs" if path.uses_graphs else "Triton kernels"
    return f"the self-check of the {subject} failed ({type(error).__name__}: {str(error).strip()[-300:]})"


def _compare_paths(
    spec: StageSpec, is_stem: bool, uses_batch_statistics: bool, device: torch.device, path: ExecutionPath
) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        stage, inputs, scales = _create_test_stage(spec, is_stem, device)
    dtype = torch.promote_types(path.dtype, torch.float32)
    stage.to(device, dtype).train(uses_batch_statistics)
    inputs, scales = inputs.to(device, dtype), scales.to(device, dtype)
    structure, graphs = StageStructure(stage, describe_layout(stage)), GraphCache()

    def evaluate(x: Tensor, path: ExecutionPath) -> dict[str, Tensor]:
        x = x.detach().requires_grad_()
        with torch.autocast(device.type, path.dtype) if path.dtype != dtype else nullcontext():
            if path.uses_graphs:
                output = run_graphed(
                    stage, x, scales, path, structure, graphs, _raise_error, limits_memory=False
                )
            else:
                output = run_eagerly(stage, x, scales, path)
        results = {"the output": output.detach()}
        if path.needs_gradient:
            sources = {"the input": x, **dict(stage.named_parameters())}
            direction = torch.arange(output.numel(), device=device).sin().view(output.shape).to(output.dtype)
            gradients = torch.autograd.grad(output, list(sources.values()), direction)
            results |= {
                f"the gradient of {name}": gradient for name, gradient in zip(sources, gradients, strict=True)
            }
        return results

    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        torch.set_grad_enabled(path.needs_gradient),
        torch.autograd.set_multithreading_enabled(False),  # the caller may be blocking autograd's thread
    ):
        for x in inputs[1:] if path.uses_graphs else ():  # the use that is counted, and the capture
            evaluate(x, path)
        paths = (
            path,
            ExecutionPath(path.dtype, path.needs_gradient),
            ExecutionPath(dtype, path.needs_gradient),
        )
        actual, baseline, expected = (evaluate(inputs[0], compared_path) for compared_path in paths)
        _check_errors(actual, baseline, expected, max(torch.finfo(path.dtype).eps, 1e-4))


def _create_test_stage(spec: StageSpec, is_stem: bool, device: torch.device) -> tuple[Any, Tensor, Tensor]:
    """Return a stage, three batches and drop-path scales. Biases are random: zeros would hide errors."""
    from ..trunk import Stage  # it imports this package

    embedding = (Stem if is_stem else PatchEmbedding)(_IN_WIDTH, spec.width, nn.BatchNorm2d)
    stage = Stage(embedding, replace(spec, depth=1), [0.0], ExecutionSettings())
    for name, parameter in stage.named_parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
        else:
            nn.init.normal_(parameter, mean=float(name.endswith("weight")), std=0.3)
    # Odd sizes, with enough tokens on a GPU for the kernels to split their reductions.
    size = [side * (4 if is_stem else 2) - 1 for side in ((23, 25) if device.type == "cuda" else (3, 5))]
    return stage, torch.randn(3, 2, _IN_WIDTH, *size), torch.tensor([[[1.25, 0.0], [0.5, 1.25]]])


def _check_errors(
    actual: dict[str, Tensor], baseline: dict[str, Tensor], expected: dict[str, Tensor], eps: float
) -> None:
    """Raise unless `actual` is about as close to `expected` as `baseline`, the torch path in its dtype."""
    measured = torch.stack(
        [
            torch.stack([tensor.norm() for tensor in (value, actual[name] - value, baseline[name] - value)])
            for name, value in expected.items()
        ]
    ).cpu()
    min_norm = 0.25 * measured[:, 0].median().item()  # some gradients are zero except for rounding errors
    for name, (norm, error, baseline_error) in zip(expected, measured.tolist(), strict=True):
        tolerance = 3 * baseline_error + 4 * eps * max(norm, min_norm)
        if not error <= tolerance:
            raise ArithmeticError(
                f"{name} differs from the torch path's by {error:.3g}; the tolerance is {tolerance:.3g}"
            )


def _raise_error(error: Exception) -> NoReturn:
    raise error
