"""mmcv's layers return correct values, with the fallback extension or compiled mmcv."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmcv import ops
from mmcv.utils import collect_env

from mlt_mm.compat import mmcv_ext
from mlt_mm.compat.compiled import has_compiled_ops

pytestmark = pytest.mark.every_stack

IS_COMPILED = "__file__" in vars(sys.modules["mmcv._ext"])
fallback_only = pytest.mark.skipif(IS_COMPILED, reason="mmcv is compiled")


def run_greedy_nms(boxes, scores, threshold, offset):
    def compute_area(low, high):
        return (high - low + offset).clamp(min=0).prod()

    def compute_iou(a, b):
        intersection = compute_area(torch.maximum(a[:2], b[:2]), torch.minimum(a[2:], b[2:]))
        return intersection / (compute_area(a[:2], a[2:]) + compute_area(b[:2], b[2:]) - intersection)

    keep_indices = []
    for i in scores.argsort(descending=True).tolist():
        if all(compute_iou(boxes[i], boxes[j]) <= threshold for j in keep_indices):
            keep_indices.append(i)
    return keep_indices


@given(count=st.integers(0, 30), threshold=st.floats(0.1, 0.7), offset=st.integers(0, 1))
def test_nms_matches_greedy_reference(count, threshold, offset):
    torch.manual_seed(count)
    corners = torch.rand(count, 2) * 6
    boxes, scores = torch.cat([corners, corners + 1 + torch.rand(count, 2) * 5], dim=1), torch.rand(count)
    assert ops.nms(boxes, scores, threshold, offset)[1].tolist() == run_greedy_nms(
        boxes, scores, threshold, offset
    )


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=fallback_only)])
def test_roi_align_of_ramp_returns_bin_centers(aligned, dtype):
    ramps = torch.stack(torch.meshgrid(torch.arange(16.0), torch.arange(20.0), indexing="ij"))
    features = torch.stack([torch.zeros_like(ramps), ramps]).to(dtype)
    rois = torch.tensor([[1, 4, 8, 28, 24]], dtype=dtype)
    pooled = ops.RoIAlign((2, 3), spatial_scale=0.5, aligned=aligned)(features, rois)
    centers = torch.stack(torch.meshgrid(torch.tensor([6, 10]), torch.tensor([4, 8, 12]), indexing="ij"))
    torch.testing.assert_close(pooled[0], (centers - 0.5 * aligned).to(dtype))


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_passes_gradcheck(sampling_ratio):
    features = torch.randn(2, 2, 6, 7, dtype=torch.float64, requires_grad=True)
    rois = torch.tensor([[0, 1.3, 0.2, 9, 7.7], [1, -2, 3, 16, 11]], dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: ops.RoIAlign((2, 3), 0.5, sampling_ratio)(x, rois), features)


@fallback_only
def test_unsupported_ops_require_compiled_mmcv():
    with pytest.raises(NotImplementedError, match="softnms needs compiled mmcv"):
        ops.soft_nms(torch.rand(2, 4), torch.rand(2))
    with pytest.raises(NotImplementedError, match="pool_mode='max' needs compiled mmcv"):
        ops.RoIAlign(2, pool_mode="max")(torch.rand(1, 1, 4, 4), torch.rand(1, 5))


def test_has_compiled_ops_matches_extension():
    assert has_compiled_ops() == IS_COMPILED
    assert ("torchvision" in collect_env()["MMCV Compiler"]) != IS_COMPILED


def test_install_keeps_existing_extension(tmp_path, monkeypatch):
    (tmp_path / "_ext.py").touch()
    monkeypatch.setattr(sys.modules["mmcv"], "__path__", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "mmcv._ext")
    mmcv_ext.install()
    assert "mmcv._ext" not in sys.modules
