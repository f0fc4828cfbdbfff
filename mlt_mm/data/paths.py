"""Listing the data paths of a config, and moving them to another data root."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..utils.config_tree import DATALOADER_KEYS, list_dataset_configs, walk_dicts
from ..utils.errors import UsageError

EVALUATOR_OUTPUTS = ("outfile_prefix", "output_dir", "out_file_path")


def move_data_root(cfg: Config, new_root: str) -> None:
    """Move every data path of `cfg` to `new_root`, for --data-root.

    Setting `data_root` is not enough, because a config concatenates it into other strings when it is parsed.
    """
    new_root = str(Path(new_root).expanduser()) if "://" not in new_root else new_root.rstrip("/")
    datasets = [dataset for name in DATALOADER_KEYS for dataset in list_dataset_configs(cfg.get(name))]
    roots = {Path(root) for dataset in datasets if (root := dataset.get("data_root") or cfg.get("data_root"))}
    if not roots:
        raise UsageError("--data-root moves the datasets' `data_root`, and this config sets none.")
    old_root = min(roots, key=lambda root: len(root.parts))
    if not all(root.is_relative_to(old_root) for root in roots):
        raise UsageError(
            f"--data-root moves one directory, and this config reads several: {sorted(map(str, roots))}. "
            "Set each dataset's data_root with --cfg-options."
        )

    def move_path(node: dict[str, Any], key: str, only_if_absolute: bool = False) -> None:
        path = Path(node[key]) if isinstance(node.get(key), str) and node[key] else None
        if path and path.is_relative_to(old_root) and (path.is_absolute() or not only_if_absolute):
            node[key] = "/".join([new_root, *path.relative_to(old_root).parts])

    # val and test may share one dict, which must be moved only once.
    for dataset in {id(dataset): dataset for dataset in datasets}.values():
        for node, key in _iterate_path_entries(dataset):
            # Relative paths follow the dataset's data_root, if it has one.
            move_path(node, key, only_if_absolute=bool(dataset.get("data_root")))
        move_path(dataset, "data_root")
    metrics = walk_dicts([cfg.get("val_evaluator"), cfg.get("test_evaluator")])
    for metric in {id(metric): metric for metric in metrics}.values():
        for key in metric:
            if key.endswith(("_file", "_prefix", "_path", "_root", "_dir")) and key not in EVALUATOR_OUTPUTS:
                move_path(metric, key)
    if "data_root" in cfg:
        cfg.data_root = new_root


def list_data_paths(cfg: Config) -> list[Path]:
    """Return the annotation files and directories of every split in `cfg`, even those that a job skips."""
    return [
        path
        for name in DATALOADER_KEYS
        for dataset in list_dataset_configs(cfg.get(name))
        for path in list_dataset_paths(dataset)
    ]


def list_dataset_directories(cfg: Config) -> list[Path]:
    """Return the image and mask directories of `cfg`.

    The root of a dataset with an annotation file is excluded, because it may contain unrelated files.
    """
    return [
        path
        for name in DATALOADER_KEYS
        for dataset in list_dataset_configs(cfg.get(name))
        for path in list_dataset_paths(dataset)
        if path.is_dir() and not (dataset.get("ann_file") and path == Path(dataset.get("data_root") or ""))
    ]


def list_dataset_paths(dataset: dict[str, Any]) -> list[Path]:
    """Return the local annotation file and directories that the config `dataset` reads."""
    root = dataset.get("data_root") or ""
    if "://" in str(root) or dataset.get("backend_args"):
        return []
    entries = [node[key] for node, key in _iterate_path_entries(dataset)]
    if str(dataset.get("type")).endswith("ImageNet") and not dataset.get("data_prefix"):
        entries.append(dataset.get("split", ""))
    return [Path(root, entry) for entry in entries or [""] if "://" not in entry and (root or entry)]


def _iterate_path_entries(dataset: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    prefixes = dataset.get("data_prefix")
    entries = [(dataset, "ann_file"), (dataset, "data_prefix")]
    entries += [(prefixes, key) for key in prefixes] if isinstance(prefixes, dict) else []
    return ((node, key) for node, key in entries if isinstance(node.get(key), str) and node[key])
