"""Rebuilds a detector from an exported file."""

from typing import Any

from mmdet.models import DetDataPreprocessor, FCNMaskHead
from mmdet.structures.bbox import scale_boxes
from mmengine.config import ConfigDict
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torch import Tensor

from ..exported import ExportedGraph, Normalization, is_number


class ExportedDetector(BaseModel):
    """Maps the graph's detections to the original images, and pastes their masks."""

    def __init__(self, graph: ExportedGraph, preprocessor: DetDataPreprocessor, class_count: int) -> None:
        super().__init__(preprocessor)
        self.graph, self.class_count, self.mask_head = graph, class_count, None
        mask_ranks = {"masks": 3} if "masks" in graph.output_shapes else {}
        graph.check_outputs(boxes=2, scores=1, labels=1, batch_indices=1, **mask_ranks)
        if mask_ranks:
            self.mask_cfg = ConfigDict(mask_thr_binary=graph.metadata.get("mask_threshold", is_number(0, 1)))
            # Only its pasting is used.
            self.mask_head = FCNMaskHead(0, in_channels=1, conv_out_channels=1, class_agnostic=True)

    def forward(self, inputs: Tensor, data_samples: list[Any], mode: str = "predict") -> list[Any]:
        boxes, scores, labels, batch_indices, *masks = self.graph(inputs)
        if ((labels < 0) | (labels >= self.class_count)).any():
            raise self.graph.metadata.create_error(f"a label is not among its {self.class_count} classes")
        for index, sample in enumerate(data_samples):
            rows, meta = batch_indices == index, {"scale_factor": (1, 1), **sample.metainfo}
            instances = InstanceData(bboxes=boxes[rows], scores=scores[rows], labels=labels[rows])
            if self.mask_head is None:
                instances.bboxes = scale_boxes(
                    instances.bboxes, [1 / scale for scale in meta["scale_factor"]]
                )
            else:  # this rescales the boxes too
                probabilities = masks[0][rows, None].numpy()
                (instances,) = self.mask_head.predict_by_feat(
                    [probabilities], [instances], [meta], self.mask_cfg, rescale=True, activate_map=True
                )
            sample.pred_instances = instances
        return data_samples


def build_exported_model(
    graph: ExportedGraph, normalization: Normalization, class_count: int
) -> tuple[Any, dict[str, Any]]:
    preprocessor = DetDataPreprocessor(
        normalization.mean,
        normalization.std,
        normalization.pad_size_divisor,
        normalization.pad_value,
        bgr_to_rgb=normalization.is_rgb,
    )
    return ExportedDetector(graph, preprocessor, class_count), {}
