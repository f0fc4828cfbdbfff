"""The class of each label in a checkpoint that was trained on a toolbox's stock dataset.

Stock datasets ignore the order of `classes`. mmpretrain's CustomDataset numbers the sorted directories and
mmdet's CocoDataset the annotation file's categories, yet the checkpoint stores the config's order.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoint.stored_config import read_stored_config
from ..utils.config_tree import get_type_name, list_dataset_configs, walk_dicts
from ..utils.errors import UsageError
from .files import normalize_unicode
from .importers.coco_categories import read_category_names
from .readers import DATA_KEYS, REPLACED_TYPES
from .validation.problems import format_list

LABELS_BY_NAME_KEY = "labels_by_name"  # key in the metainfo of a dataset, which checkpoints store
_BY_NAME_MODULES = {
    "CustomDataset": "data.folders",
    "ImageNet": "data.folders",
    "CocoDataset": "data.coco",
    "CocoMetric": "metrics.detection",
}


def resolve_dataset_meta(
    dataset_meta: Mapping[str, Any],
    stored_config: Mapping[str, Any],
    user_config: Mapping[str, Any] | None,
    source: str,
) -> dict[str, Any]:
    """Return a checkpoint's `dataset_meta` with `classes` in label order, or raise if that order is unknown.

    Args:
        dataset_meta: As stored in the checkpoint.
        stored_config: The checkpoint's config; empty if it has none.
        user_config: The user's config, which may state the order or locate the training data.
        source: The checkpoint's path.
    """
    classes = list(dataset_meta.get("classes") or ())
    if not has_stock_numbering(dataset_meta, stored_config or user_config or {}):
        return dict(dataset_meta)
    user_classes = _get_config_classes(user_config or {})
    if sorted(user_classes) != sorted(classes):
        user_classes = []
    order: list[str] | None
    if user_config and user_config.get(LABELS_BY_NAME_KEY):
        order = user_classes or classes
    else:
        order = find_label_order(classes, stored_config) or find_label_order(classes, user_config or {})
    if order is None and user_classes not in ([], classes):  # the user has reordered them
        order = user_classes
    if order is None:
        raise UsageError(_describe_unknown_order(classes, stored_config or user_config or {}, source))
    return {**dataset_meta, "classes": tuple(order), LABELS_BY_NAME_KEY: True}


def read_plain_config(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config in a checkpoint's `meta`, or {} if it is absent or has non-literal values."""
    with suppress(UsageError):
        return read_stored_config({"meta": meta}, "")
    return {}


def has_stock_numbering(dataset_meta: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Return whether the labels may follow the training data's order instead of `dataset_meta['classes']`."""
    if dataset_meta.get(LABELS_BY_NAME_KEY) or len(dataset_meta.get("classes") or ()) < 2:
        return False
    dataset = _get_training_set(config)
    if get_type_name(dataset) in ("CustomDataset", "ImageNet"):
        return not dataset.get("ann_file") and bool(_get_config_classes(config))
    return get_type_name(dataset) == "CocoDataset"


def find_label_order(classes: list[str], config: Mapping[str, Any]) -> list[str] | None:
    """Return `classes` as the stock training set of `config` numbers them, or None if that is unknown."""
    dataset = _get_training_set(config)
    if config.get(LABELS_BY_NAME_KEY):
        return classes
    if get_type_name(dataset) == "CocoDataset":
        return _find_category_order(classes, _get_data_path(dataset))
    if not dataset:
        return None
    if classes == sorted(classes):
        return classes
    if get_type_name(dataset) != "ImageNet":
        return _find_directory_order(classes, _get_data_path(dataset))
    # ImageNet's directories are named by WordNet id. Given a `split`, it prefers meta/SPLIT.txt to them.
    with suppress(OSError):
        if Path(dataset.get("data_root") or "", "meta", f"{dataset.get('split')}.txt").exists():
            return classes
    return _find_directory_order(classes, _get_data_path(dataset)) or classes


def align_config_with_labels(config: dict[str, Any], dataset_meta: Mapping[str, Any]) -> None:
    """Modify `config` in place, so that each class has the same label as in the resolved `dataset_meta`.

    Unlike `Task.record_components`, it looks up no type, so it is safe to call on a stored config.
    """
    if not dataset_meta.get(LABELS_BY_NAME_KEY):
        return
    classes = list(map(str, dataset_meta.get("classes") or ()))
    for node in walk_dicts(config):
        if isinstance(names := node.get("classes"), list | tuple) and sorted(map(str, names)) == sorted(
            classes
        ):
            node["classes"] = type(names)(classes)
    for node in walk_dicts([config.get(key) for key in DATA_KEYS]) if config.get("check_data", True) else ():
        name = re.sub(r"^mm(pretrain|det)\.", "", str(node.get("type")))
        if name in _BY_NAME_MODULES:
            node["type"] = f"mlt_mm.{_BY_NAME_MODULES[name]}.{name}"
            config[REPLACED_TYPES] = sorted({*config.get(REPLACED_TYPES, ()), node["type"]})


def _find_directory_order(classes: list[str], parent: Path) -> list[str] | None:
    try:
        directories = sorted(path.name for path in parent.iterdir() if path.is_dir())
    except OSError:
        return None
    if len(directories) != len(classes):
        return None
    if set(directories) == set(classes):
        return directories
    names = {_normalize_name(name): name for name in classes}
    matches = [names.get(_normalize_name(directory)) for directory in directories]
    if all(match in (None, name) for match, name in zip(matches, classes, strict=True)):
        return classes  # with directories such as n01440764, `classes` names them in sorted order
    return [match or directory for match, directory in zip(matches, directories, strict=True)]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", normalize_unicode(str(name)).casefold())


def _find_category_order(classes: list[str], ann_file: Path) -> list[str] | None:
    if order := [name for name in read_category_names(ann_file) if name in classes]:
        return order + [name for name in classes if name not in order]
    from mmdet.datasets import CocoDataset  # only a detector needs mmdet

    coco_classes = CocoDataset.METAINFO["classes"]
    is_official_file = re.fullmatch(r"instances_\w+201[47]\.json", ann_file.name)
    is_in_coco_order = classes == [name for name in coco_classes if name in classes]
    return classes if is_in_coco_order and (is_official_file or len(classes) == len(coco_classes)) else None


def _get_training_set(config: Mapping[str, Any]) -> dict[str, Any]:
    return next(iter(list_dataset_configs(config.get("train_dataloader"))), {})


def _get_config_classes(config: Mapping[str, Any]) -> list[str]:
    """Return the training set's classes in `config`. If `classes` is a file path, that is the only name."""
    dataset = _get_training_set(config)
    metainfo = dataset.get("metainfo")
    classes = (metainfo.get("classes") if isinstance(metainfo, Mapping) else None) or dataset.get("classes")
    return [classes] if isinstance(classes, str) else list(classes or ())


def _get_data_path(dataset: Mapping[str, Any]) -> Path:
    """Return the annotation file, or the parent of the class directories."""
    prefix = dataset.get("ann_file") or dataset.get("data_prefix") or dataset.get("split")
    prefix = prefix.get("img_path") if isinstance(prefix, Mapping) else prefix
    return Path(str(dataset.get("data_root") or ""), str(prefix or ""))


def _describe_unknown_order(classes: list[str], config: Mapping[str, Any], source: str) -> str:
    dataset = _get_training_set(config)
    is_coco = get_type_name(dataset) == "CocoDataset"
    order = "the order of the categories in" if is_coco else "the sorted order of the directories in"
    return (
        f"{source} was trained on the stock {get_type_name(dataset)}, whose labels follow {order} "
        f"{_get_data_path(dataset)}, not the order of its classes, {format_list(classes)}. That data is "
        "missing or has changed, so the name of each label is unknown. Pass --config with a copy of the "
        "training config whose data_root has that data, or with one that lists `classes` in that order and "
        f"sets {LABELS_BY_NAME_KEY} = True."
    )
