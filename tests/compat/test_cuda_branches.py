"""The ops that the toolboxes call only for CUDA tensors, run on a CPU. Compiled mmcv has no CPU version."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from mmcv import ops
from mmcv.ops import focal_loss, multi_scale_deform_attn
from mmdet.models.losses import FocalLoss
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from mmseg.models.losses import FocalLoss as SegFocalLoss

from mlt_mm.compat.mmcv_ext import FallbackExtension

SHAPES = torch.tensor([[5, 7], [3, 4], [1, 2]])
STARTS = torch.tensor([0, 35, 47])


def use_fallback_extension(monkeypatch):
    for module in (focal_loss, multi_scale_deform_attn):
        monkeypatch.setattr(module, "ext_module", FallbackExtension())


@pytest.fixture(autouse=True)
def fallback_extension(monkeypatch):
    use_fallback_extension(monkeypatch)


@contextmanager
def simulate_cuda():
    with (
        patch.object(torch.Tensor, "is_cuda", True),
        patch.object(torch.cuda, "is_available", lambda: True),
        patch.object(multi_scale_deform_attn, "IS_CUDA_AVAILABLE", True),
    ):
        yield


def compute_output_and_gradients(output, *leaves):
    direction = torch.arange(output.numel()).cos().view_as(output).to(output)
    return output, *torch.autograd.grad(output, leaves, direction)


def collect_graph_nodes(tensor):
    visited, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return visited


def collect_graph_node_names(tensor):
    return {node.name() for node in collect_graph_nodes(tensor)}


@pytest.mark.parametrize(("gamma", "alpha"), [(2.0, 0.25), (0.0, 0.5), (1.5, 0.9)])
def test_mmdet_focal_loss_matches_cpu_branch(gamma, alpha):
    logits = (torch.randn(40, 5, dtype=torch.float64) * 4).requires_grad_()
    arguments = logits, torch.arange(40) % 6, torch.rand(40)
    loss = FocalLoss(gamma=gamma, alpha=alpha, reduction="none")
    with simulate_cuda():
        result = loss(*arguments)
    assert "SigmoidFocalLossFunctionBackward" in collect_graph_node_names(result)
    torch.testing.assert_close(
        compute_output_and_gradients(result, logits), compute_output_and_gradients(loss(*arguments), logits)
    )


def test_mmseg_focal_loss_matches_reference():
    logits, labels = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randint(3, (2, 4, 5))
    labels[0, 0] = 255
    with simulate_cuda():
        result = SegFocalLoss(alpha=0.3)(logits, labels)
    one_hot, is_valid = labels.view(-1, 1) == torch.arange(3), labels.flatten() != 255
    expected = py_sigmoid_focal_loss(logits.movedim(1, -1).reshape(-1, 3), one_hot, is_valid, alpha=0.3)
    torch.testing.assert_close(
        compute_output_and_gradients(result, logits), compute_output_and_gradients(expected, logits)
    )


def test_focal_loss_weights_rows_by_label():
    logits, labels, weight = torch.randn(9, 3, requires_grad=True), torch.arange(9) % 3, torch.rand(3)
    result = ops.SigmoidFocalLoss(2.0, 0.25, weight, "sum")(logits, labels)
    expected = py_sigmoid_focal_loss(logits, torch.eye(3)[labels], weight[labels], reduction="sum")
    torch.testing.assert_close(
        compute_output_and_gradients(result, logits), compute_output_and_gradients(expected, logits)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_focal_loss_handles_saturated_logits(dtype):
    logits = torch.tensor([[200.0, -200.0], [200.0, -200.0]], dtype=dtype, requires_grad=True)
    loss = ops.sigmoid_focal_loss(logits, torch.tensor([0, 1]), 0.5, 0.25, None, "none")
    assert loss.dtype == dtype
    assert loss.tolist() == [[0, 0], [150, 50]]
    assert torch.autograd.grad(loss.sum(), logits)[0].tolist() == [[0, 0], [0.75, -0.25]]


@pytest.mark.parametrize(
    ("label", "weight", "message"),
    [(4, None, "got label 4. Make num_classes"), (3, torch.ones(3), "no entry for the background")],
)
def test_focal_loss_rejects_invalid_label(label, weight, message):
    with pytest.raises(ValueError, match=message):
        ops.SigmoidFocalLoss(2.0, 0.25, weight)(torch.zeros(1, 3), torch.tensor([label]))


def test_deformable_attention_matches_mmcv_torch_implementation():
    value = torch.randn(2, 49, 3, 4, dtype=torch.float64, requires_grad=True)
    locations = (torch.rand(2, 6, 3, 3, 5, 2, dtype=torch.float64) * 1.6 - 0.3).requires_grad_()
    weights = torch.rand(2, 6, 3, 3, 5, dtype=torch.float64, requires_grad=True)
    function = multi_scale_deform_attn.MultiScaleDeformableAttnFunction
    result = function.apply(value, SHAPES, STARTS, locations, weights, 64)
    expected = multi_scale_deform_attn.multi_scale_deformable_attn_pytorch(value, SHAPES, locations, weights)
    leaves = value, locations, weights
    torch.testing.assert_close(
        compute_output_and_gradients(result, *leaves), compute_output_and_gradients(expected, *leaves)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_deformable_attention_layer_matches_cpu_branch(dtype):
    if dtype == torch.float16 and torch.__version__ < (2, 2):
        pytest.skip("no float16 autocast on a CPU")
    layer = ops.MultiScaleDeformableAttention(16, num_heads=2, num_levels=3, dropout=0.0, batch_first=True)
    torch.nn.init.zeros_(layer.sampling_offsets.bias)
    tokens = torch.randn(2, 49, 16, requires_grad=True)
    # Exact in half precision, and away from the points where the interpolation is not differentiable.
    points = torch.tensor([0.25, 0.4375, 0.75])[torch.randint(3, (2, 49, 3, 2))]
    points[:, :, 2] = 0.375
    settings = dict(identity=0, reference_points=points, spatial_shapes=SHAPES, level_start_index=STARTS)
    autocast = (
        torch.autocast("cpu", dtype) if dtype != torch.float32 else torch.autocast("cpu", enabled=False)
    )
    with autocast, simulate_cuda():
        output = layer(tokens, **settings)
    assert output.dtype == dtype
    if dtype != torch.bfloat16:  # the onedl fork does not call the op in bfloat16
        assert "MultiScaleDeformableAttnFunctionBackward" in collect_graph_node_names(output)
    leaves = tokens, *layer.parameters()
    pairs = (
        compute_output_and_gradients(output, *leaves),
        compute_output_and_gradients(layer(tokens, **settings), *leaves),
    )
    for result, expected in zip(*pairs, strict=True):
        assert (result - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()
