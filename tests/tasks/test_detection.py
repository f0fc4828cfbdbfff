import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel
from mmengine.structures import InstanceData

from mlt_mm.tasks.detection.task import MLTInstanceTTA


class UnusedModel(BaseModel):
    def forward(self):
        raise AssertionError("merging needs no model")


def create_view(boxes, scores, direction=None):
    masks = torch.zeros(len(boxes), 10, 20, dtype=torch.bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = True
    sample = DetDataSample(metainfo=dict(ori_shape=(10, 20), flip=bool(direction), flip_direction=direction))
    sample.pred_instances = InstanceData(
        bboxes=torch.tensor(boxes).float().reshape(-1, 4),
        scores=torch.tensor(scores),
        labels=torch.zeros(len(boxes), dtype=torch.long),
        masks=masks,
    )
    return sample


@pytest.mark.parametrize(
    ("direction", "flipped_box"),
    [("horizontal", [15, 2, 19, 6]), ("vertical", [1, 4, 5, 8]), ("diagonal", [15, 4, 19, 8])],
)
def test_tta_keeps_best_detection_with_unflipped_mask(direction, flipped_box):
    views = [
        create_view([[1, 2, 5, 7], [9, 0, 12, 3]], [0.6, 0.5]),
        create_view([flipped_box], [0.9], direction),
        create_view([], []),
    ]
    (merged,) = MLTInstanceTTA(module=UnusedModel()).merge_preds([views])
    expected = create_view([[1, 2, 5, 6], [9, 0, 12, 3]], [0.9, 0.5])
    torch.testing.assert_close(merged.pred_instances.to_dict(), expected.pred_instances.to_dict())


def test_tta_merges_empty_views():
    (merged,) = MLTInstanceTTA(module=UnusedModel()).merge_preds(
        [[create_view([], []), create_view([], [], "horizontal")]]
    )
    assert len(merged.pred_instances) == 0
