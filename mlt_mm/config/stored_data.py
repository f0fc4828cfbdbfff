"""The allow-list for the test dataset and metrics of a config stored in a checkpoint, which is untrusted.

Datasets unpickle annotation files and fetch URLs, and metrics write files. So only the listed types and
arguments are kept, and they can only read local images and JSON or text annotations.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..utils.config_tree import as_list
from ..utils.errors import UsageError

_TYPE_PREFIX = r"(mm(pretrain|det|seg)\.|mlt_mm\.(data|metrics)\.\w+\.)?"
_DATASET_TYPES = re.compile(
    _TYPE_PREFIX + r"((Custom|MultiLabel|Coco|BaseSeg|ADE20K|Cityscapes)Dataset|ImageNet)"
)
_METRIC_TYPES = re.compile(
    _TYPE_PREFIX + r"(Accuracy|AveragePrecision|(SingleLabel|MultiLabel|Coco|IoU)Metric)"
)
# They select the storage or the outputs, or are derived again. None of them changes a score.
DROPPED_KEYS = (
    *("_scope_", "backend_args", "file_client_args", "pipeline", "readers", "lazy_init", "serialize_data"),
    *("outfile_prefix", "output_dir", "collect_dir", "collect_device"),
)


def is_local_path(value: Any) -> bool:
    """Return whether `value` is a string that mmengine opens as a local path, and not as a URL."""
    return isinstance(value, str) and "://" not in value and "\0" not in value


def _is_annotation_path(value: Any) -> bool:
    return is_local_path(value) and (not value or value.lower().endswith((".json", ".txt")))


def _is_data_prefix(value: Any) -> bool:
    return all(map(is_local_path, value.values() if isinstance(value, dict) else [value]))


def _is_list(value: Any) -> bool:
    """A dataset reads a string in place of a list as the path of a file."""
    return isinstance(value, list | tuple)


def _is_metainfo(value: Any) -> bool:
    return isinstance(value, dict) and not any(isinstance(entry, str) for entry in value.values())


def _is_plain_setting(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain_setting, value.values() if isinstance(value, dict) else value))
    return bool(re.fullmatch(r"[\w.-]*", value)) if isinstance(value, str) else True


_SETTING_KEYS = (
    *(
        "split",
        "test_mode",
        "indices",
        "filter_cfg",
        "extensions",
        "with_label",
        "img_suffix",
        "seg_map_suffix",
    ),
    *("reduce_zero_label", "ignore_index", "void_label", "finds_images", "iscrowd", "return_classes"),
    *(
        "topk",
        "thr",
        "thrs",
        "items",
        "average",
        "num_classes",
        "prefix",
        "metric",
        "metric_items",
        "classwise",
    ),
    *("proposal_nums", "iou_thrs", "sort_categories", "iou_metrics", "nan_to_num", "beta"),
)
_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_SETTING_KEYS, _is_plain_setting),
    "data_root": is_local_path,
    "data_prefix": _is_data_prefix,
    "ann_file": _is_annotation_path,
    "classes": _is_list,
    "metainfo": _is_metainfo,
    "format_only": lambda value: value is False,
}


def extract_dataset(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the test dataset in the stored `config` of the checkpoint `source`, without its pipeline."""
    return _filter_component(config["test_dataloader"].get("dataset"), _DATASET_TYPES, source)


def extract_metrics(config: Mapping[str, Any], source: str) -> list[dict[str, Any]]:
    """Return the test metrics in the stored `config` of the checkpoint `source`."""
    metrics = as_list(config.get("test_evaluator")) or [None]
    return [_filter_component(metric, _METRIC_TYPES, source) for metric in metrics]


def _filter_component(node: Any, allowed_types: re.Pattern[str], source: str) -> dict[str, Any]:
    component_type = node.get("type") if isinstance(node, dict) else None
    if not allowed_types.fullmatch(str(component_type)):
        raise create_untrusted_entry_error(source, "type", component_type)
    arguments = {key: value for key, value in node.items() if key not in DROPPED_KEYS}
    for key, value in arguments.items():
        if key != "type":
            check_setting(key, value, source)
    return arguments


def check_setting(key: str, value: Any, source: str) -> None:
    """Raise unless the allow-list has `key`, an argument of a dataset or a metric, and admits `value`."""
    if value is not None and not (key in _VALIDATORS and _VALIDATORS[key](value)):
        raise create_untrusted_entry_error(source, key, value)


def create_untrusted_entry_error(source: str, key: str, value: Any) -> UsageError:
    return UsageError(
        f"The config stored in {source} tests with {key}={value!r}, which is not on the allow-list for "
        "untrusted configs. Pass a config file that you trust with --config."
    )
