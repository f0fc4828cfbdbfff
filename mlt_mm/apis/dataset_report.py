"""The class distribution table and the sample grid of tools/check_data.py."""

from collections import Counter
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tabulate import tabulate

from ..tasks.base import Task
from ..utils.drawing import draw_caption

_GRID_SIZE = 4  # rows and columns
_TILE_SIZE = (400, 320)  # width and height of one sample, in pixels
_TITLE_HEIGHT = 16
_GAP = 6


def format_class_distribution(
    classes: Sequence[str], counts: Mapping[str, Counter[int]], image_counts: Mapping[str, int] | None = None
) -> str:
    """Return a table of each class's count and frequency in each split of `counts`.

    Frequencies are relative to `image_counts` if it is given, and otherwise to the sum over `classes`.
    """
    labels = range(len(classes))
    columns = [["class", *classes]]
    for split, split_counts in counts.items():
        total = image_counts[split] if image_counts else sum(split_counts[label] for label in labels)
        columns.append([split, *(f"{split_counts[label]:,}" for label in labels)])
        columns.append(["", *(f"{split_counts[label] / max(total, 1):.1%}" for label in labels)])
    headers, *rows = zip(*columns, strict=True)
    alignments = ["left"] + ["right"] * (len(columns) - 1)
    return tabulate(rows, headers, tablefmt="plain", colalign=alignments, disable_numparse=True)


def draw_sample_grid(dataset: Any, classes: Sequence[str], task: Task) -> bytes:
    """Return a JPEG of random samples of `dataset` after its pipeline, with the labels that `task` draws."""
    cell_width, cell_height = _TILE_SIZE[0] + _GAP, _TITLE_HEIGHT + _TILE_SIZE[1] + _GAP
    grid = Image.new("RGB", (_GRID_SIZE * cell_width, _GRID_SIZE * cell_height), "white")
    np.random.seed(0)
    for position, index in enumerate(np.resize(np.random.permutation(len(dataset)), _GRID_SIZE**2)):
        row, column = divmod(position, _GRID_SIZE)
        grid.paste(_draw_sample(dataset[int(index)], classes, task), (column * cell_width, row * cell_height))
    grid.save(jpeg := BytesIO(), "JPEG", quality=90)
    return jpeg.getvalue()


def _draw_sample(item: Mapping[str, Any], classes: Sequence[str], task: Task) -> Image.Image:
    """Return the pipeline's output `item` at the tile size, below its file name."""
    pixels, sample = item["inputs"].permute(1, 2, 0).byte().numpy(), item["data_samples"]
    rgb = pixels[..., [2, 1, 0] if pixels.shape[2] >= 3 else [0, 0, 0]]
    scale = min(_TILE_SIZE[0] / rgb.shape[1], _TILE_SIZE[1] / rgb.shape[0])
    resized = Image.fromarray(rgb).resize(
        (max(round(rgb.shape[1] * scale), 1), max(round(rgb.shape[0] * scale), 1))
    )
    tile = Image.new("RGB", (_TILE_SIZE[0], _TITLE_HEIGHT + _TILE_SIZE[1]), "white")
    tile.paste(task.draw_ground_truth(np.asarray(resized), sample, classes, scale), (0, _TITLE_HEIGHT))
    draw_caption(tile, Path(sample.get("img_path", "")).name, 0, 0, (255, 255, 255))
    return tile
