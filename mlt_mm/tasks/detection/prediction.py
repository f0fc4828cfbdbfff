"""The result of a detector for one image, with or without instance masks."""

from dataclasses import dataclass, field
from typing import Any

import hotcoco
import numpy as np
from mmengine.structures import InstanceData
from PIL import Image

from ...metrics.rle import RLE, encode_mask, to_json_rle
from ...utils.lazy_tensor import get_lazy_source
from ..prediction import MIN_SCORE, Prediction
from ..tiling import TileGrid, TileLoader
from ..trained_model import TrainedModel
from .box_masks import BoxMaskList
from .cropped_masks import CroppedMask
from .drawing import draw_instances
from .tile_merging import merge_detections

_TILED_FONT_SIZE = 12  # a size relative to the image would hide the objects, which are at the scale of a tile


@dataclass(eq=False, kw_only=True)
class Detections(Prediction):
    """The detected instances, sorted by descending score."""

    task = "detection"
    supports_tiles = True

    boxes: np.ndarray  # (N, 4): left, top, right, bottom
    scores: np.ndarray
    labels: np.ndarray
    masks: list[RLE] | None = field(repr=False)  # the bitmaps of one photo could take a gigabyte
    is_tiled: bool = False
    cropped_masks: list[CroppedMask] | None = field(default=None, repr=False)  # `masks` of a tiled image

    @staticmethod
    def infer(trained: TrainedModel, batch: dict[str, Any]) -> list[dict[str, Any]]:
        from .instance_masks import defer_mask_pasting  # importing this module must not import mmdet

        defer_mask_pasting(trained.model, always_binary=True)
        predictions = [sample.pred_instances for sample in trained.model.test_step(batch)]
        for instances in predictions:
            if box_masks := get_lazy_source(instances.get("masks")):
                instances.masks = box_masks
        return [{"instances": instances.numpy()} for instances in predictions]

    @staticmethod
    def infer_tiles(trained: TrainedModel, grid: TileGrid, load_tiles: TileLoader) -> dict[str, Any]:
        batches = load_tiles(range(len(grid.boxes)))
        outputs = (output for batch in batches for output in Detections.infer(trained, batch))
        instances = merge_detections(grid, (_convert_masks(output["instances"]) for output in outputs))
        return {"instances": instances, "is_tiled": True}

    @classmethod
    def from_outputs(cls, **fields: Any) -> Prediction:
        instances = _convert_masks(fields.pop("instances"))
        order = np.argsort(-instances.scores, kind="stable")
        for key in ("masks", "cropped_masks"):
            fields[key] = [instances.get(key)[index] for index in order] if key in instances else None
        return cls(
            boxes=instances.bboxes[order],
            scores=instances.scores[order],
            labels=instances.labels[order],
            **fields,
        )

    def mask(self, index: int) -> np.ndarray:
        """Return the mask of the detection at `index`, as an (H, W) bool array."""
        if self.masks is None:
            raise ValueError("This detector predicts no masks.")
        return hotcoco.mask.decode(self.masks[index]).view(bool)

    def to_json(self) -> dict[str, Any]:
        detections = [
            self._describe_label(label)
            | {"score": float(self.scores[index]), "box": self.boxes[index].tolist()}
            | ({"mask": self.masks[index]} if self.masks else {})
            for index, label in enumerate(self.labels)
        ]
        return super().to_json() | {"detections": detections}

    def draw(self, min_score: float = MIN_SCORE) -> Image.Image:
        indices = np.flatnonzero(self.scores >= min_score)[::-1]  # the highest score is drawn on top
        masks = self.cropped_masks or [CroppedMask((0, 0), rle) for rle in self.masks or ()]
        masks = [masks[index] for index in indices] if masks else []
        return draw_instances(
            self.image,
            self.boxes[indices].tolist(),
            [f"{self.classes[self.labels[index]]} {self.scores[index]:.2f}" for index in indices],
            [self.palette[label] for label in self.labels[indices]],
            (mask.decode() for mask in masks),
            mask_origins=[mask.origin for mask in masks],
            font_size=_TILED_FONT_SIZE if self.is_tiled else None,
        )


def _convert_masks(instances: InstanceData) -> InstanceData:
    if "masks" in instances:
        masks = instances.masks.rles if isinstance(instances.masks, BoxMaskList) else instances.masks
        instances.masks = list(map(_convert_mask, masks))
    return instances


def _convert_mask(mask: np.ndarray | RLE) -> RLE:
    """Return a mask head's output `mask` as a JSON-serializable RLE."""
    if isinstance(mask, np.ndarray):
        # With a negative `mask_thr_binary`, mmdet returns probabilities from 0 to 255.
        mask = encode_mask(mask if mask.dtype == bool else mask > 127)
    return to_json_rle(mask)
