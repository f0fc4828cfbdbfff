"""Removal of private paths and credentials from a config and its dataset metadata."""

import posixpath
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import Any

from mmengine.config import Config

from ..checkpoint.pretrained_sources import drop_pretrained_sources
from ..data.paths import move_data_root
from ..utils.config_tree import DATALOADER_KEYS, list_dataset_configs, walk_dicts
from ..utils.errors import UsageError

DATA_ROOT = "data"
PRIVATE_TEACHER = "PRIVATE_TEACHER"

_RUN_KEYS = ("work_dir", "load_from", "resume", "launcher", "experiment_name", "verbose")
_CREDENTIAL_KEYS = ("vis_backends", "backend_args", "file_client_args", "out_dir")
# A slash is not a path separator in class names, metric names ("coco/segm_mAP") and Hugging Face names.
_NAME_LIST_KEY = re.compile(r"class|categor|label_names|^(save_best|greater_keys|less_keys)$")
_METRIC_NAME_KEYS = ("save_best", "monitor", "prefix")
_HUB_NAME = re.compile(r"hf[-_]hub:.+|(facebook|google|microsoft|openai|timm)/[\w.@-]+")
# Marks the paths under the data root. "data" itself could also begin a path outside it.
_ROOT_MARKER = "<data_root>"


def sanitize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy in which only the paths under the data root, now `DATA_ROOT`, keep their directories."""
    cfg = Config({k: v for k, v in config.items() if k not in _RUN_KEYS and not k.startswith("rehearse_")})
    with suppress(UsageError):  # it has no single data root
        move_data_root(cfg, _ROOT_MARKER)
    config = cfg.to_dict()
    for node in walk_dicts(config):
        drop_pretrained_sources(node)
        node.pop("partial_load", None)  # it would also apply to the weights of whoever reuses the config
        for key in _CREDENTIAL_KEYS:
            node.pop(key, None)
        if isinstance(node.get("teacher"), dict) and "name" in node["teacher"]:
            _sanitize_teacher(node["teacher"])
    dataset_ids = {
        id(dataset) for name in DATALOADER_KEYS for dataset in list_dataset_configs(config.get(name))
    }
    return _sanitize_node(config, "", dataset_ids, None)


def sanitize_paths(node: Any) -> Any:
    """Return a copy with each path in `node` reduced to its last component."""
    return _sanitize_node(node, "", set(), None)


def _sanitize_node(node: Any, key: str, dataset_ids: set[int], dataset_root: str | None) -> Any:
    """Return a redacted copy of `node`. `dataset_root` is the marked base of its relative paths."""
    if isinstance(node, dict):
        if id(node) in dataset_ids:
            root = str(node.get("data_root"))
            dataset_root = root if _is_under_data_root(root) else None
        return {
            name: _sanitize_node(value, str(name), dataset_ids, dataset_root) for name, value in node.items()
        }
    if isinstance(node, list | tuple):
        if _NAME_LIST_KEY.search(key) and all(isinstance(item, str) for item in node):
            return node
        return type(node)(_sanitize_node(item, key, dataset_ids, dataset_root) for item in node)
    return _sanitize_string(node, key, dataset_root) if isinstance(node, str) else node


def _sanitize_string(value: str, key: str, dataset_root: str | None) -> str:
    if key in _METRIC_NAME_KEYS or (key.endswith("name") and _HUB_NAME.fullmatch(value)):
        return value
    # The keys that mmengine's datasets join with their `data_root`.
    is_joined_with_root = key in ("ann_file", "data_prefix", "img", "seg") or key.endswith("_path")
    if dataset_root and is_joined_with_root:
        if _is_under_data_root(value):
            return posixpath.relpath(value, dataset_root)
        if _is_under_data_root(posixpath.join(dataset_root, value)) and not re.search("^~|://", value):
            return value
    if _is_under_data_root(value):
        return DATA_ROOT + value.removeprefix(_ROOT_MARKER)
    return PurePosixPath(value).name.partition("?")[0] if "/" in value else value


def _is_under_data_root(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return parts[:1] == (_ROOT_MARKER,) and ".." not in parts


def _sanitize_teacher(teacher: dict[str, Any]) -> None:
    """Replace the name of `teacher` unless it is a known public model: a directory can have any name."""
    name = str(teacher["name"])
    if teacher.pop("weights", None) or not (_HUB_NAME.fullmatch(name) or _is_timm_model(name)):
        teacher["name"] = PRIVATE_TEACHER


def _is_timm_model(name: str) -> bool:
    if "/" in name or find_spec("timm") is None:
        return False
    import timm

    return timm.is_model(name)
