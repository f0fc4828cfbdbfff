"""The attention weights that a prediction can carry, and their visualization."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw

from ..utils.drawing import draw_caption

_PANEL_LONG_SIDE = 320
_PANEL_GAP = 4


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """One level of a stage's pyramid: p × p regions, which overlap if p does not divide the feature map."""

    weights: np.ndarray  # (blocks, p, p); the weights of one block sum to 1 over all levels
    rows: np.ndarray  # (p, 2): the start and end of each row of regions, in image pixels
    columns: np.ndarray


@dataclass(frozen=True, eq=False)
class Attention:
    """The attention weights of the token at `point`, for each stage and pyramid level."""

    point: tuple[float, float]
    stages: list[list[PyramidLevel]] = field(repr=False)
    image: np.ndarray = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        stages = [
            [{key: array.tolist() for key, array in vars(level).items()} for level in levels]
            for levels in self.stages
        ]
        return {"point": list(self.point), "stages": stages}

    def draw(self) -> Image.Image:
        """Return heatmaps with a row for each stage (the mean of its blocks) and a column for each level."""
        scale = _PANEL_LONG_SIDE / max(self.image.shape[:2])
        height, width = (max(round(side * scale), 1) for side in self.image.shape[:2])
        gray = np.asarray(Image.fromarray(self.image).resize((width, height)).convert("L").convert("RGB"))
        panel_width = max(width, _PANEL_LONG_SIDE // 2)  # wide enough for the caption
        x_step, y_step = panel_width + _PANEL_GAP, height + _PANEL_GAP
        grid = Image.new("RGB", (max(map(len, self.stages)) * x_step, len(self.stages) * y_step), "white")
        x, y = ((coordinate + 0.5) * scale for coordinate in self.point)
        for row, levels in enumerate(self.stages):
            for column, level in enumerate(levels):
                panel = Image.new("RGB", (panel_width, height), "white")
                panel.paste(Image.fromarray(_draw_heatmap(gray, level, scale)))
                ImageDraw.Draw(panel).ellipse((x - 4, y - 4, x + 4, y + 4), "cyan", "black")
                size, total_weight = len(level.rows), level.weights.mean(0).sum()
                draw_caption(panel, f"stage {row + 1}, {size}×{size}: {total_weight:.1%}", 0, 0, (0, 0, 0))
                grid.paste(panel, (column * x_step, row * y_step))
        return grid


def _draw_heatmap(gray: np.ndarray, level: PyramidLevel, scale: float) -> np.ndarray:
    """Color each region by its weight, averaged in overlaps. Pixels outside the model's input stay gray."""
    heatmap, overlap_counts = np.zeros((2, *gray.shape[:2]))
    weights = level.weights.mean(0)
    for (i, rows), (j, columns) in product(enumerate(level.rows), enumerate(level.columns)):
        region = tuple(slice(*(span * scale).round().astype(int)) for span in (rows, columns))
        heatmap[region] += weights[i, j]
        overlap_counts[region] += 1
    heatmap /= np.maximum(overlap_counts, 1)
    colors = cv2.applyColorMap((heatmap / (heatmap.max() or 1) * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)
    blended = cv2.addWeighted(gray, 0.4, cv2.cvtColor(colors, cv2.COLOR_BGR2RGB), 0.6, 0)
    return np.where(overlap_counts[..., None] > 0, blended, gray)
