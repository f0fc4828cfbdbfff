"""The check that a config's data paths exist, which runs before any dataset is built."""

import os
from pathlib import Path

from mmengine.config import Config

from ...utils.config_tree import list_dataset_configs, walk_dicts
from ...utils.errors import UsageError
from ..paths import list_dataset_paths
from .size_limit import check_annotation_size


def check_data_paths(cfg: Config, *splits: str) -> None:
    """Raise UsageError that lists every missing or empty directory and annotation file of `splits`."""
    datasets = [
        dataset for split in splits for dataset in list_dataset_configs(cfg.get(f"{split}_dataloader"))
    ]
    paths = [path for dataset in datasets for path in list_dataset_paths(dataset)]
    if missing := [f"  {path}" for path in dict.fromkeys(paths) if not _is_non_empty(path)]:
        remedy = "Set --data-root to the dataset's directory. docs/training.md shows each layout."
        raise UsageError(
            "\n".join(["The config reads files or directories that are missing or empty:", *missing, remedy])
        )
    metrics = walk_dicts([cfg.get(f"{split}_evaluator") for split in splits])
    for path in (*paths, *(metric["ann_file"] for metric in metrics if metric.get("ann_file"))):
        check_annotation_size(path)


def _is_non_empty(path: Path) -> bool:
    if not path.is_dir():
        return path.is_file() and path.stat().st_size > 0
    with os.scandir(path) as entries:  # lazy, so it does not list all of COCO's 118,000 images
        return any(entries)
