"""Workloads for everything that a test does between the network's output and the metric's results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.evaluation import CocoMetric as StockCocoMetric
from mmdet.models import FCNMaskHead
from mmengine.config import ConfigDict
from mmengine.device import get_device
from mmengine.structures import InstanceData, PixelData
from mmseg.evaluation import IoUMetric as StockIoUMetric
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from ..metrics.detection import CocoMetric
from ..metrics.segmentation import IoUMetric
from ..tasks.detection.instance_masks import defer_mask_pasting
from ..tasks.segmentation.inference import defer_logit_resizing

Size = tuple[int, int]  # height and width
Workloads = tuple[Callable[[], Any], Callable[[], Any]]  # this package's and the toolbox's
_HEAD_STRIDE = 4


class _ConstantHead(BaseDecodeHead):
    def __init__(self, logits: Tensor) -> None:
        super().__init__(in_channels=1, channels=1, num_classes=logits.shape[1])
        self.logits = logits

    def forward(self, inputs: Any) -> Tensor:
        return self.logits


def create_segmentation_workloads(
    class_count: int, input_size: Size, image_size: Size, **test_cfg: Any
) -> Workloads:
    """Each workload turns a head's logits into a label map, counts its pixels for mIoU, and returns it."""
    logit_size = [-(-side // _HEAD_STRIDE) for side in test_cfg.get("crop_size", input_size)]
    logits = _generate_logits(1, class_count, logit_size)
    inputs = logits.new_zeros(1, 3, *input_size)
    labels = F.interpolate(_generate_logits(1, class_count, logit_size).argmax(1)[None].float(), image_size)
    sample = SegDataSample(metainfo={"img_shape": input_size, "ori_shape": image_size})
    sample.gt_sem_seg = PixelData(data=labels[0].long())

    def create_workload(metric: Any, is_stock: bool) -> Callable[[], Tensor]:
        head = {"type": lambda: _ConstantHead(logits)}
        model = EncoderDecoder({"type": nn.Identity}, head, test_cfg=ConfigDict({"mode": "whole"} | test_cfg))
        if not is_stock:
            defer_logit_resizing(model)
        metric.dataset_meta = {"classes": range(class_count)}

        def run_workload() -> Tensor:
            (output,) = model.predict(inputs, [sample.clone()])
            metric.process(None, [output.to_dict()])
            return output.pred_sem_seg.data

        return run_workload

    return create_workload(IoUMetric(), False), create_workload(StockIoUMetric(), True)


def create_mask_workloads(image_size: Size, side_range: Size) -> Workloads:
    """Each workload turns a mask head's logits for 100 boxes into RLEs, and returns them."""
    rng, instance_count, class_count = np.random.default_rng(0), 100, 80
    box_sizes = np.exp(rng.uniform(np.log(side_range[0]), np.log(side_range[1]), (instance_count, 2)))
    corners = rng.random((instance_count, 2)) * (image_size[::-1] - box_sizes)
    logits = _generate_logits(instance_count, class_count, (28, 28))
    detections = InstanceData(
        bboxes=torch.tensor(np.hstack([corners, corners + box_sizes]), dtype=torch.float32),
        labels=torch.tensor(rng.integers(class_count, size=instance_count)),
        scores=torch.ones(instance_count),
    ).to(logits.device)
    meta = {"img_id": 0, "ori_shape": image_size, "scale_factor": (1, 1), "instances": []}

    def create_workload(metric: Any, is_stock: bool) -> Callable[[], list[Any]]:
        head, test_cfg = FCNMaskHead(0, num_classes=class_count), ConfigDict(mask_thr_binary=0.5)
        if not is_stock:
            defer_mask_pasting(head)

        def run_workload() -> list[Any]:
            (instances,) = head.predict_by_feat(
                [logits], [detections.clone()], [meta], test_cfg, rescale=True
            )
            metric.process(None, [{**meta, "pred_instances": instances.to_dict()}])
            return metric.results.pop()[1]["masks"]

        return run_workload

    return create_workload(CocoMetric(), False), create_workload(StockCocoMetric(), True)


def _generate_logits(batch_size: int, class_count: int, size: Sequence[int]) -> Tensor:
    """Return logits that form regions of about 12 cells, with noisy boundaries."""
    coarse = 4 * torch.randn(batch_size, class_count, *(side // 12 + 1 for side in size))
    logits = F.interpolate(coarse, tuple(size), mode="bilinear")
    return (logits + 0.2 * torch.randn_like(logits)).to(get_device())
