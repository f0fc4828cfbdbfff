"""Conversion of a checkpoint's containers to the built-in types that every loader accepts."""

from copy import copy
from pathlib import PurePath
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.hooks import Hook
from mmengine.runner import Runner


class PlainContainersHook(Hook):
    """Applies `to_plain_containers` to every checkpoint that the Runner saves."""

    priority = "LOWEST"  # after the hooks that add entries

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(to_plain_containers(checkpoint))


def to_plain_containers(node: Any) -> Any:
    """Return a copy with a dict for each ConfigDict and a str for each path. Tensors are shared."""
    if isinstance(node, Config | ConfigDict):
        node = node.to_dict()
    if isinstance(node, dict):
        converted = copy(node)  # keeps a state dict's `_metadata`, and a scheduler's Counter
        for key, value in node.items():
            converted[key] = to_plain_containers(value)
        return converted
    if type(node) in (list, tuple):
        return type(node)(map(to_plain_containers, node))
    return str(node) if isinstance(node, PurePath) else node
