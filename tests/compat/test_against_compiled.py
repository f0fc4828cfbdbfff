"""Compares the fallback extension with compiled mmcv, both called through mmcv's Python layers."""

from importlib import import_module
from unittest.mock import patch

import pytest
import torch
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

from mlt_mm.compat.mmcv_ext import FallbackExtension

from .test_cuda_branches import SHAPES, STARTS, compute_output_and_gradients
from .test_deform_conv import apply_deform_conv, generate_operands
from .test_mmcv_ext import IS_COMPILED

pytestmark = [pytest.mark.every_stack, pytest.mark.skipif(not IS_COMPILED, reason="mmcv is not compiled")]


def assert_fallback_matches_compiled(module, run, **tolerance):
    expected = run()
    with patch.object(import_module(f"mmcv.ops.{module}"), "ext_module", FallbackExtension()):
        torch.testing.assert_close(run(), expected, **tolerance)


@pytest.mark.parametrize("offset", [0, 1])
def test_nms_matches_compiled(offset):
    corners = torch.rand(400, 2) * 60
    boxes, scores = torch.cat([corners, corners + torch.rand(400, 2) * 30], dim=1), torch.randperm(400) / 400
    assert_fallback_matches_compiled("nms", lambda: ops.nms(boxes, scores, 0.4, offset), rtol=0, atol=0)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_matches_compiled(aligned, sampling_ratio):
    features, corners = torch.randn(2, 3, 12, 15, requires_grad=True), torch.rand(30, 2) * 30 - 5
    rois = torch.cat([torch.randint(2, (30, 1)), corners, corners + torch.rand(30, 2) * 20], dim=1)
    layer = ops.RoIAlign((3, 4), 0.5, sampling_ratio, aligned=aligned)
    assert_fallback_matches_compiled(
        "roi_align", lambda: compute_output_and_gradients(layer(features, rois), features)
    )


@pytest.mark.parametrize("offset_scale", [0, 2], ids=["zero offsets", "random offsets"])
@pytest.mark.parametrize("module", ["deform_conv", "modulated_deform_conv"])
def test_deform_conv_matches_compiled(module, offset_scale):
    tensors = generate_operands(modulated=module != "deform_conv")
    tensors[1].data *= offset_scale
    assert_fallback_matches_compiled(
        module,
        lambda: compute_output_and_gradients(apply_deform_conv(*tensors), *tensors),
        rtol=0,
        atol=1e-12,
    )


@pytest.mark.gpu
def test_focal_loss_matches_compiled():
    logits, labels = torch.randn(40, 5).cuda().requires_grad_(), torch.randint(6, (40,)).cuda()
    assert_fallback_matches_compiled(
        "focal_loss", lambda: compute_output_and_gradients(ops.sigmoid_focal_loss(logits, labels), logits)
    )


@pytest.mark.gpu
def test_deformable_attention_matches_compiled():
    shapes = (2, 49, 3, 4), (2, 6, 3, 3, 5, 2), (2, 6, 3, 3, 5)
    value, *others = (torch.rand(shape).double().cuda().requires_grad_() for shape in shapes)

    def run():
        output = MultiScaleDeformableAttnFunction.apply(value, SHAPES.cuda(), STARTS.cuda(), *others, 64)
        return compute_output_and_gradients(output, value, *others)

    assert_fallback_matches_compiled("multi_scale_deform_attn", run)
