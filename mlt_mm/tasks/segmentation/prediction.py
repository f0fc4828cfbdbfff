"""The result of a segmentor for one image."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...data.label_values import MASK_VALUES_KEY, to_mask_values
from ...metrics.rle import encode_mask, to_json_rle
from ...utils.config_tree import walk_dicts
from ..prediction import MIN_SCORE, Prediction
from ..tiling import TileGrid, TileLoader
from ..trained_model import TrainedModel
from .drawing import draw_label_map, list_row_strips
from .tile_merging import merge_logits


@dataclass(eq=False, kw_only=True)
class Segmentation(Prediction):
    task = "segmentation"
    supports_tiles = True

    labels: np.ndarray = field(repr=False)  # (H, W)
    mask_values: np.ndarray = field(repr=False)  # each label's value in the training masks

    @staticmethod
    def infer(trained: TrainedModel, batch: dict[str, Any]) -> list[dict[str, Any]]:
        from .inference import predict_label_maps  # importing this module must not import mmseg

        mask_values = list_mask_values(trained)
        return [
            {"labels": labels.cpu().numpy().astype(mask_values.dtype), "mask_values": mask_values}
            for labels in predict_label_maps(trained.model, batch)
        ]

    @staticmethod
    def infer_tiles(trained: TrainedModel, grid: TileGrid, load_tiles: TileLoader) -> dict[str, Any]:
        from .inference import predict_logits

        def compute_logits(indices: np.ndarray) -> Iterator[torch.Tensor]:
            for logits in (
                item for batch in load_tiles(indices) for item in predict_logits(trained.model, batch)
            ):
                if len(logits) == 1:  # a one-channel head returns the probability of label 1
                    logits = torch.cat([torch.full_like(logits, trained.model.decode_head.threshold), logits])
                yield logits

        mask_values = list_mask_values(trained)
        labels = merge_logits(grid, compute_logits, len(mask_values), mask_values.dtype)
        return {"labels": labels, "mask_values": mask_values}

    @property
    def first_value(self) -> int:
        """The value of label 0 in the training masks: 1 if their ignore index was 0."""
        return int(self.mask_values[0])

    def label_map(self) -> Image.Image:
        """Return the labels with the values of the training masks, as `tools/test.py --out` writes them."""
        label_map = Image.fromarray(self.mask_values[self.labels])
        if label_map.mode == "L":
            palette = np.zeros((256, 3), np.uint8)
            palette[self.mask_values] = self.palette
            label_map.putpalette(palette.tobytes())
        return label_map

    def to_json(self) -> dict[str, Any]:
        counts = np.zeros(len(self.mask_values), np.int64)
        for rows in list_row_strips(self.labels):
            counts += np.bincount(self.labels[rows].ravel(), minlength=len(counts))
        entries = [
            self._describe_label(label)
            | {"value": int(self.mask_values[label]), "pixels": int(counts[label])}
            # A frame has no label map file.
            | ({"mask": to_json_rle(encode_mask(self.labels == label))} if self.frame else {})
            for label in np.flatnonzero(counts)
        ]
        return super().to_json() | {"classes": entries}

    def draw(self, min_score: float = MIN_SCORE) -> Image.Image:
        return draw_label_map(self.image, self.labels, self.classes, self.palette)


def list_mask_values(trained: TrainedModel) -> np.ndarray:
    """Return each label's value in the training masks, which skip their ignore index."""
    if values := trained.dataset_meta.get(MASK_VALUES_KEY):
        return np.array(values, np.uint8 if max(values) <= 255 else np.uint16)
    nodes = [trained.dataset_meta, *walk_dicts([trained.cfg.get("test_dataloader"), trained.pipeline])]

    def get_setting(key: str, default: Any) -> Any:
        return next((node[key] for node in nodes if node.get(key) is not None), default)

    ignore_index = 0 if get_setting("reduce_zero_label", False) else get_setting("void_label", 255)
    return to_mask_values(np.arange(len(trained.classes)), ignore_index)
