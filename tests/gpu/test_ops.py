"""The branches that mmcv, mmdet and torch take only for CUDA tensors."""

from copy import deepcopy

import pytest
import torch
from mmcv.ops import (
    DeformConv2dPack,
    ModulatedDeformConv2dPack,
    MultiScaleDeformableAttention,
    batched_nms,
    roi_align,
)
from mmdet.models.losses import FocalLoss
from mmseg.models.losses import FocalLoss as SegFocalLoss

from mlt_mm import MLT

from ..compat.test_cuda_branches import SHAPES, STARTS, compute_output_and_gradients
from ..compat.test_mmcv_ext import fallback_only
from ..helpers import SMALL
from ..reference import randomize_parameters

pytestmark = pytest.mark.gpu
# Compiled mmcv has no bfloat16 kernels.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=fallback_only)]


def generate_boxes(count):
    corners = torch.rand(count, 2) * 1200
    return torch.cat([corners, corners + 8 + torch.rand(count, 2) * 200], dim=1)


@pytest.mark.parametrize("count", [500, 12_000])  # from 10,000 boxes, mmcv runs NMS per class
def test_nms_matches_cpu(count):
    inputs = generate_boxes(count).round(), torch.randperm(count) / count, torch.randint(3, (count,))
    settings = dict(type="nms", iou_threshold=0.5003)  # no pair of integer boxes has this IoU
    _, indices = batched_nms(*(tensor.cuda() for tensor in inputs), settings)
    assert indices.tolist() == batched_nms(*inputs, settings)[1].tolist()


def test_roi_align_matches_cpu():
    feature_maps, rois = (
        torch.randn(2, 8, 90, 90),
        torch.cat([torch.randint(2, (50, 1)), generate_boxes(50)], dim=1),
    )

    def run(device):
        leaf = feature_maps.to(device, copy=True).requires_grad_()
        pooled = roi_align(leaf, rois.to(device), (7, 7), 1 / 16)
        return pooled, *torch.autograd.grad(pooled.square().sum(), leaf)

    torch.testing.assert_close(run("cuda"), run("cpu"), check_device=False, atol=1e-3, rtol=1e-3)


def assert_cuda_matches_cpu(layer, dtype, x, **extra_inputs):
    """Compare the output and all gradients of `layer` under CUDA autocast with float32 on a CPU."""

    def run(layer, device, enabled):
        leaf = x.to(device, copy=True).requires_grad_()
        with torch.autocast("cuda", dtype if enabled else torch.float16, enabled=enabled):
            output = layer(leaf, **{name: tensor.to(device) for name, tensor in extra_inputs.items()})
        return compute_output_and_gradients(output.float(), leaf, *layer.parameters())

    results = run(deepcopy(layer).cuda(), "cuda", dtype != torch.float32)
    tolerance = 8 * max(torch.finfo(dtype).eps, 2**-10)  # cuDNN may use TF32
    for result, expected in zip(results, run(layer, "cpu", False), strict=True):
        assert (result.cpu() - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_mmdet_focal_loss_matches_cpu(dtype):
    class Scorer(torch.nn.Linear):
        def forward(self, x, labels):
            return FocalLoss(reduction="none")(super().forward(x), labels)

    assert_cuda_matches_cpu(Scorer(8, 5), dtype, torch.randn(40, 8), labels=torch.randint(6, (40,)))


def test_mmseg_focal_loss_matches_cpu():
    logits, labels = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randint(3, (2, 4, 5))
    result = SegFocalLoss()(logits.cuda(), labels.cuda()).cpu()
    # Its CPU branch mishandles class indices, so it gets one-hot labels.
    expected = SegFocalLoss()(logits, torch.eye(3)[labels].movedim(-1, 1))
    torch.testing.assert_close(
        compute_output_and_gradients(result, logits), compute_output_and_gradients(expected, logits)
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_deformable_attention_matches_cpu(dtype):
    layer = MultiScaleDeformableAttention(16, num_heads=2, num_levels=3, dropout=0.0, batch_first=True)
    torch.nn.init.zeros_(layer.sampling_offsets.bias)
    # These points are exact in half precision, and the interpolation is differentiable there.
    points = torch.tensor([0.25, 0.4375, 0.75])[torch.randint(3, (2, 49, 3, 2))]
    points[:, :, 2] = 0.375
    extra_inputs = dict(reference_points=points, spatial_shapes=SHAPES, level_start_index=STARTS)
    assert_cuda_matches_cpu(layer, dtype, torch.randn(2, 49, 16), identity=torch.zeros(()), **extra_inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer_class", [DeformConv2dPack, ModulatedDeformConv2dPack])
def test_deformable_convolution_matches_cpu(layer_class, dtype):
    layer = layer_class(4, 6, 3, padding=1, groups=2, deform_groups=2, bias=False)
    torch.nn.init.uniform_(layer.conv_offset.bias, 0.2, 0.8)
    assert_cuda_matches_cpu(layer, dtype, torch.randn(2, 4, 7, 6))


def compute_outputs_and_gradients(model, forward, image):
    feature_maps = forward(image)
    loss = sum((stage * stage.detach().roll(1, 1)).mean() for stage in feature_maps)
    return feature_maps, torch.autograd.grad(loss, list(model.parameters()))


def test_fullgraph_compiled_backbone_matches_eager(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, image = randomize_parameters(MLT(**SMALL)).cuda(), torch.randn(2, 3, 70, 45).cuda()
    compiled = compute_outputs_and_gradients(model, torch.compile(model, fullgraph=True), image)
    torch.testing.assert_close(
        compiled, compute_outputs_and_gradients(model, model, image), atol=2e-3, rtol=2e-2
    )


def test_backbone_gradients_are_reproducible_in_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    model, image = MLT().cuda(), torch.randn(2, 3, 197, 131).cuda()
    first, second = (compute_outputs_and_gradients(model, model, image) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
