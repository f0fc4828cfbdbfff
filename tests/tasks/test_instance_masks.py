from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.evaluation import DumpDetResults
from mmdet.models import FCNMaskHead
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask
from mmdet.structures import DetDataSample
from mmdet.structures.mask import encode_mask_results
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData

from mlt_mm.metrics.rle import encode_sample_masks
from mlt_mm.tasks.detection import box_masks, instance_masks
from mlt_mm.tasks.detection.task import TASK, MLTDumpDetections, MLTInstanceTTA
from mlt_mm.utils.lazy_tensor import get_lazy_source

from .test_detection import UnusedModel

pytestmark = pytest.mark.every_stack

# The whole image, beyond it, without a width, and with edges on pixel centers.
SPECIAL_BOXES = [
    [0, 0, 90, 60],
    [-9, -7, 120, 80],
    [20.5, 5, 20.5, 30],
    [7, 7, 7, 7],
    [10.5, 4.5, 70.5, 44.5],
]


@pytest.fixture(autouse=True, scope="module")
def use_small_strips():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(box_masks, "_STRIP_PIXELS", 2000)
        yield


def predict_adapted_and_stock(
    logit_scale=3, threshold=0.5, mask_size=28, class_agnostic=False, dtype=torch.float32, direction=None
):
    corners = (torch.rand(8, 2, 2) * torch.tensor([90, 60])).sort(1).values.flatten(1)
    boxes = torch.cat([torch.tensor(SPECIAL_BOXES), corners]) * torch.tensor([2, 0.5, 2, 0.5])
    instances = InstanceData(
        bboxes=boxes, labels=torch.randint(3, (len(boxes),)), scores=torch.rand(len(boxes))
    )
    logits = logit_scale * torch.randn(len(boxes), 1 if class_agnostic else 3, mask_size, mask_size)
    meta, samples = dict(ori_shape=(60, 90), scale_factor=(2, 0.5), flip_direction=direction), []
    for is_adapted in (True, False):
        head = FCNMaskHead(
            0, in_channels=1, conv_out_channels=1, num_classes=3, class_agnostic=class_agnostic
        )
        if is_adapted:
            TASK.adapt_model(head)
        (result,) = head.predict_by_feat(
            [logits.to(dtype)], [deepcopy(instances)], [meta], ConfigDict(mask_thr_binary=threshold), True
        )
        samples.append(DetDataSample(metainfo=meta, pred_instances=result))
    return samples


def assert_samples_are_equal(sample, expected):
    """Compare the RLEs, which must not compute the bitmaps, and then all tensors."""
    rles = encode_sample_masks(sample.to_dict())["pred_instances"]["masks"]
    assert rles == encode_mask_results(expected.pred_instances.masks.numpy())
    assert get_lazy_source(sample.pred_instances.masks)
    torch.testing.assert_close(
        sample.pred_instances.cpu().to_dict(), expected.pred_instances.to_dict(), rtol=0, atol=0
    )


@given(
    seed=st.integers(0, 99),
    logit_scale=st.sampled_from([0, 1e-6, 3, 1000]),  # all but 3 put many values at a threshold
    threshold=st.sampled_from([0.5, 0.5, 0.1, 1.0]),
    mask_size=st.sampled_from([28, 4, 112]),
    class_agnostic=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_masks_equal_mmdets(seed, dtype, **options):
    torch.manual_seed(seed)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        assert_samples_are_equal(*predict_adapted_and_stock(dtype=dtype, **options))


def test_large_masks_of_a_gpu_are_pasted_beyond_their_boxes(monkeypatch):
    class DeviceTensor(torch.Tensor):
        is_cpu = False

    monkeypatch.setattr(instance_masks, "_MAX_GPU_PIXELS", 0)
    head = FCNMaskHead(0, in_channels=1, conv_out_channels=1, class_agnostic=True)
    TASK.adapt_model(head)
    logits, boxes = torch.randn(2, 1, 4, 4) + 3, torch.tensor([[20.0, 20, 70, 45], [30, 10, 40, 50]])
    meta, test_cfg = dict(ori_shape=(60, 90), scale_factor=(1, 1)), ConfigDict(mask_thr_binary=0.01)
    masks = head._predict_by_feat_single(logits, boxes.as_subclass(DeviceTensor), None, meta, test_cfg, True)
    assert torch.equal(masks, _do_paste_mask(logits.sigmoid(), boxes, 60, 90, skip_empty=False)[0] >= 0.01)


def test_negative_threshold_returns_probabilities():
    sample, expected = predict_adapted_and_stock(threshold=-1)
    assert len(sample.pred_instances.masks.unique()) > 100
    assert torch.equal(sample.pred_instances.masks, expected.pred_instances.masks)


def test_metric_encodes_modified_masks():
    sample, _ = predict_adapted_and_stock()
    sample.pred_instances.masks[0] = True
    rles = encode_sample_masks(sample.to_dict())["pred_instances"]["masks"]
    assert rles[:1] == encode_mask_results(np.ones((1, 60, 90), bool))


def test_tta_flips_and_selects_lazy_masks():
    views = [
        predict_adapted_and_stock(direction=name) for name in (None, "horizontal", "vertical", "diagonal")
    ]
    model = MLTInstanceTTA(module=UnusedModel(), max_per_img=30)
    assert_samples_are_equal(*model.merge_preds(list(zip(*views, strict=True))))


def test_dump_equals_mmdets():
    samples, metrics = predict_adapted_and_stock(), (MLTDumpDetections("a.pkl"), DumpDetResults("b.pkl"))
    for sample, metric in zip(samples, metrics, strict=True):
        metric.process(None, [sample.to_dict()])
    assert get_lazy_source(samples[0].pred_instances.masks)
    np.testing.assert_equal(*(metric.results[0]["pred_instances"].pop("masks") for metric in metrics))
    torch.testing.assert_close(*(metric.results[0]["pred_instances"] for metric in metrics))
