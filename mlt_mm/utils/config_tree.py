"""Traversal of a config's nested dicts and lists."""

from collections.abc import Iterator, Mapping
from typing import Any

DATALOADER_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader")


def as_list(value: Any) -> list[Any]:
    """Return `value` as a list, for config keys that accept one dict, a list of dicts or None."""
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def get_type_name(node: Mapping[str, Any]) -> str:
    """Return the class name in the `type` of a config `node`, without its scope or module."""
    component_type = node.get("type", "")
    return str(getattr(component_type, "__name__", component_type)).rpartition(".")[2]


def walk_dicts(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from walk_dicts(child)


def list_dataset_configs(loader: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the leaf datasets of `loader`, inside any wrappers such as RepeatDataset and ConcatDataset."""
    if not loader:
        return []
    children = as_list(loader.get("datasets") or loader.get("dataset"))
    return [leaf for dataset in children for leaf in list_dataset_configs(dataset)] or [loader]


def drop_execution_settings(node: dict[str, Any]) -> None:
    """If `node` configures an MLT, remove the arguments that only select an execution path."""
    if get_type_name(node) == "MLT":
        node.pop("backend", None)
        node.pop("cuda_graphs", None)


def get_preprocessor_config(cfg: Any) -> dict[str, Any]:
    """Return the config of the data preprocessor. As in the Runner, the model's own takes precedence."""
    return cfg["model"].get("data_preprocessor") or cfg.get("data_preprocessor") or {}
