"""The confusion matrix of the label maps that a segmentor's test has saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmseg.registry import DATASETS
from torch import Tensor

from ..data.images import format_size
from ..data.mask_files import read_mask
from ..data.masks import encode_labels
from ..engine.hooks.result_files import ImageRecord, build_image_index
from ..metrics.segmentation import compute_confusion_matrix
from ..utils.errors import UsageError

_REMEDY = "Write the label maps with `mlt-mm test CONFIG CHECKPOINT --out DIR`, using IoUMetric."


def compute_saved_confusion_matrix(cfg: Config, directory: Path) -> tuple[np.ndarray, Sequence[str]]:
    """Return the test set's pixel counts, by label (row) and by prediction (column), and its classes."""
    dataset = DATASETS.build(cfg.test_dataloader.dataset)
    classes, images = dataset.metainfo["classes"], build_image_index(dataset)
    matrix = torch.zeros(len(classes), len(classes), dtype=torch.int64)
    for path, image in zip(_find_label_maps(directory, images), images.values(), strict=True):
        labels = image.dataset[image.index]["data_samples"].gt_sem_seg.data[0]
        predicted = _read_predictions(path, image.dataset, len(classes))
        if predicted.shape != labels.shape:
            raise UsageError(
                f"{path} is {format_size(predicted.shape)}, but its mask is {format_size(labels.shape)}. "
                f"{_REMEDY}"
            )
        counts = compute_confusion_matrix(predicted, labels, len(classes), image.dataset.ignore_index)
        matrix += counts[:-1, :-1]
    return matrix.numpy(), classes


def _find_label_maps(directory: Path, images: dict[str, ImageRecord]) -> list[Path]:
    """Return each image's file. `mlt-mm test` keeps subdirectories, and mmseg's metrics do not."""
    paths = [directory / image.output_name for image in images.values()]
    flat_paths = [directory / f"{Path(path).stem}.png" for path in images]
    if len(set(flat_paths)) == len(images) and not any(path.is_file() for path in paths):
        paths = flat_paths
    if missing_paths := [path for path in paths if not path.is_file()]:
        raise UsageError(f"{missing_paths[0]} does not exist. {_REMEDY}")
    return paths


def _read_predictions(path: Path, dataset: Any, class_count: int) -> Tensor:
    class_values = encode_labels(np.arange(class_count), dataset)
    label_table = np.full(max(256, int(class_values.max()) + 1), -1, np.int16)  # by mask value
    label_table[class_values] = np.arange(class_count)
    values = read_mask(str(path))
    labels = label_table[values]
    if labels.min() < 0:
        raise UsageError(
            f"{path} contains {values[labels < 0][0]}, which is not the mask value of any of the "
            f"{class_count} classes. {_REMEDY}"
        )
    return torch.from_numpy(labels)
