"""Each Triton operator, and a whole model, against float64: interpreted on a CPU, and compiled on a GPU."""

import copy
import json
import math
import sys
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mlt_mm import MLT
from mlt_mm.nn import Trunk, stage_specs
from mlt_mm.nn.ops import TORCH_OPS

from ..helpers import run_program
from ..reference import build_reference_model, randomize_parameters

pytest.importorskip("triton", minversion="3.6")
from mlt_mm.nn.ops.fused import TritonOps

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the kernels are compiled")
NARROW = dict(arch=dict(widths=(8, 16, 24, 32), depths=(1, 1, 1, 1)), pool_sizes=((1, 3), (2, 1), (2,), (1,)))
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
OPERATORS = {
    "position": lambda ops, stage, x, y, scales: [ops.encode_position(stage.position, x)],
    "attention": lambda ops, stage, x, y, scales: ops.apply_attention(
        stage.blocks[0].attention, x, ops.compute_bins(stage.bins, x)
    ),
    "feed_forward": lambda ops, stage, x, y, scales: ops.apply_ffn(stage.blocks[0].ffn, x),
    "add_norm": lambda ops, stage, x, y, scales: [ops.add_norm(stage.blocks[0].norm1, x, y, None)],
    "drop_path": lambda ops, stage, x, y, scales: [ops.add_norm(stage.blocks[0].norm2, x, y, scales)],
}


def assert_near(actual, expected, tolerance):
    """Compare the relative error norm of each tensor. Some gradients are zero except for rounding errors."""
    pairs = [(a, e) for a, e in zip(actual, expected, strict=True) if a is not None or e is not None]
    min_norm = torch.stack([e.norm() for _, e in pairs]).median()
    errors = [((a.double() - e).norm() / torch.maximum(e.norm(), min_norm)).item() for a, e in pairs]
    assert all(error < tolerance for error in errors), errors


def assert_operator_matches(operator, stage, shape, dtype, device="cpu"):
    stage = randomize_parameters(stage).to(device)
    x, y, *directions = torch.randn(4, *shape, stage.position.conv.in_channels, device=device).to(dtype)
    scales = torch.arange(1, shape[0] + 1, device=device) % 3 * 0.75

    def evaluate(ops, stage, dtype):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, y)]
        outputs = OPERATORS[operator](ops, stage, *inputs, scales)
        weights = [tensor.to(dtype, copy=True) for tensor in directions[: len(outputs)]]
        gradients = torch.autograd.grad(outputs, [*inputs, *stage.parameters()], weights, allow_unused=True)
        with torch.no_grad():
            return [*outputs, *OPERATORS[operator](ops, stage, *inputs, scales)], gradients

    actual = evaluate(TritonOps(stage, dtype), stage, dtype)
    expected = evaluate(TORCH_OPS, copy.deepcopy(stage).double(), torch.float64)
    for actual_tensors, expected_tensors in zip(actual, expected, strict=True):
        assert_near(actual_tensors, expected_tensors, TOLERANCES[dtype])


def build_stage(width, ratio=1, pool_sizes=(1, 2, 4)):
    arch = dict(widths=(width,) * 4, depths=(1,) * 4)
    return Trunk(stage_specs(arch, compression_ratios=(ratio,) * 4, pool_sizes=(pool_sizes,) * 4)).stages[1]


@interpreted
@pytest.mark.parametrize("operator", OPERATORS)
def test_operator_matches_torch(operator):
    assert_operator_matches(operator, build_stage(12, 2, pool_sizes=(1, 2)), (2, 2, 3), torch.float32)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=5)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    width=st.sampled_from([12, 24, 72]),
    ratio=st.sampled_from([1, 2]),
    pool_sizes=st.lists(st.integers(1, 5), min_size=1, max_size=3, unique=True),
)
def test_operator_matches_torch_at_any_size(operator, shape, width, ratio, pool_sizes):
    torch.manual_seed(sum(shape))
    assert_operator_matches(operator, build_stage(width, ratio, pool_sizes), shape, torch.float32)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("operator", OPERATORS)
def test_operator_in_float16_with_split_reductions(operator):
    batch_size = 2 if operator == "attention" else 1
    assert_operator_matches(operator, build_stage(16, pool_sizes=(1, 9)), (batch_size, 25, 21), torch.float16)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("operator", ["attention", "feed_forward"])
def test_operator_with_several_tiles_of_channels(operator):
    assert_operator_matches(operator, build_stage(160, ratio=4), (1, 2, 3), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("index", range(4))
def test_default_model_operators_match_torch_on_gpu(index, dtype):
    stage = MLT().stages[index]
    for shape in [(1, 1, 1), (3, 5, 9), (130, 14, 14), (1, 200 >> index, 334 >> index)]:
        for operator in OPERATORS:
            assert_operator_matches(operator, stage, shape, dtype, "cuda")


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("relu", [True, False])
def test_batch_norm_with_a_large_mean(relu, is_training, device):
    norm = randomize_parameters(nn.BatchNorm2d(72, momentum=0.3)).to(device).train(is_training)
    norm.running_mean += 300
    reference, stage = copy.deepcopy(norm).double(), build_stage(8).to(device)
    x, direction = torch.randn(2, 2, 72, 17, 16).to(device)  # with this seed, no value rounds across zero

    def evaluate(ops, norm):
        leaf = (x + 300).to(norm.weight.dtype).requires_grad_()
        output = ops.normalize(norm, leaf, relu=relu)
        return output, *torch.autograd.grad(output, [leaf, *norm.parameters()], direction.to(leaf.dtype))

    assert_near(evaluate(TritonOps(stage, torch.float32), norm), evaluate(TORCH_OPS, reference), 1e-4)
    torch.testing.assert_close(
        norm.state_dict(), reference.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-5
    )


def evaluate_model(model, parameters, x, context):
    torch.manual_seed(1)
    with context:
        feature_maps = model(x)
    directions = [
        torch.arange(tensor.numel(), device=x.device).sin().view(tensor.shape).to(tensor.dtype)
        for tensor in feature_maps
    ]
    return feature_maps, [
        gradient.flatten() for gradient in torch.autograd.grad(feature_maps, parameters, directions)
    ]


@pytest.mark.slow
@interpreted
def test_narrow_model_matches_the_literal_reference():
    model, x = randomize_parameters(MLT(backend="triton", **NARROW)), torch.randn(2, 3, 19, 38)
    reference, pairs = build_reference_model(model, **NARROW)
    parameters, reference_parameters = zip(*pairs, strict=True)
    actual = evaluate_model(model, parameters, x, nullcontext())
    for tensors, expected in zip(
        actual,
        evaluate_model(reference.double(), reference_parameters, x.double(), nullcontext()),
        strict=True,
    ):
        assert_near(tensors, expected, 1e-3)
    assert type(model(x[:1, :, :4, :4])[0].grad_fn.next_functions[0][0]).__name__ == "AddNormBackward"


def assert_model_matches_torch(model, x, context, tolerance):
    reference = copy.deepcopy(model).double()
    reference.execution.backend, reference.execution.cuda_graphs = "torch", False
    for stage, reference_stage in zip(
        model.stages, reference.stages, strict=True
    ):  # the same scales in any dtype
        scales = stage.draw_drop_path_scales(x)
        stage.draw_drop_path_scales = reference_stage.draw_drop_path_scales = lambda x, scales=scales: scales
    actual, expected = (
        evaluate_model(module, [p for p in module.parameters() if p.requires_grad], *inputs)
        for module, inputs in [(model, (x, context)), (reference, (x.double(), nullcontext()))]
    )
    assert_near(actual[0], expected[0], tolerance)
    assert_near(actual[1], expected[1], 10 * tolerance)  # rounding moves the stem's ReLU thresholds


@pytest.mark.slow
@interpreted
def test_narrow_model_with_drop_path_and_checkpointing():
    model = randomize_parameters(
        MLT(backend="triton", drop_path_rate=0.9, with_cp=True, out_indices=1, **NARROW)
    )
    assert_model_matches_torch(model, torch.randn(5, 3, 9, 14), nullcontext(), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(4, 224, 224), (1, 421, 563), (3, 97, 61)], ids=str)
def test_default_model_matches_torch_on_gpu(shape, dtype):
    model = MLT(backend="triton", drop_path_rate=0.3, with_cp=shape[0] == 3).cuda()
    x = torch.randn(shape[0], 3, *shape[1:], device="cuda")
    assert_model_matches_torch(
        model, x, torch.autocast("cuda", dtype), 2 * math.sqrt(torch.finfo(dtype).eps) / 5
    )


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own tests compile the kernels")
@pytest.mark.parametrize(
    ("capability", "dtype", "max_shared_bytes"), [(80, "float16", 99 * 1024), (90, "bfloat16", 227 * 1024)]
)
def test_kernels_compile_once_for_all_shapes(capability, dtype, max_shared_bytes, tmp_path):
    """The limit for sm_80 is that of sm_86 and sm_89, which run the same code with less shared memory."""
    variables = dict(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    output = run_program(
        sys.executable, "-m", "tests.execution.compile_kernels", capability, dtype, **variables
    ).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len({kernel["name"] for kernel in kernels}) == 23
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > max_shared_bytes] == []
    assert [kernel for kernel in kernels if kernel["shape"] != kernels[0]["shape"]] == []
