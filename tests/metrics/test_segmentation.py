import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmseg.evaluation import IoUMetric as StockIoUMetric

from mlt_mm.metrics.segmentation import IoUMetric
from mlt_mm.utils.errors import UsageError


@given(
    num_classes=st.integers(2, 150),
    ignore_index=st.sampled_from([255, 0, 11, -1]),
    run_length=st.sampled_from([1, 7]),
    dtype=st.sampled_from([torch.int64, torch.bfloat16]),
    seed=st.integers(0, 99),
)
def test_areas_match_mmseg(num_classes, ignore_index, run_length, dtype, seed):
    torch.manual_seed(seed)
    predicted, target = torch.randint(num_classes, (2, 40, 50))
    target = torch.where(torch.rand(40, 50) < 0.5, predicted, target)
    target[:3], target[3] = ignore_index, num_classes + 5
    predicted, target = (labels.repeat_interleave(run_length, 1).to(dtype) for labels in (predicted, target))
    predicted = predicted.roll(3, 1)
    arguments = predicted, target, num_classes, ignore_index
    actual, expected = (
        IoUMetric().intersect_and_union(*arguments),
        StockIoUMetric.intersect_and_union(*arguments),
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_metric_needs_one_labeled_pixel():
    def evaluate(mask):
        metric = IoUMetric()
        metric.dataset_meta = dict(classes=("a", "b"))
        metric.process(
            None, [dict(pred_sem_seg=dict(data=torch.zeros_like(mask)), gt_sem_seg=dict(data=mask))]
        )
        return metric.evaluate(1)

    mask = torch.full((1, 4, 4), 255)
    with pytest.raises(UsageError, match="nothing to score"):
        evaluate(mask)
    mask[0, 0, 0] = 1
    assert evaluate(mask)["mIoU"] == 0
