"""Reading and writing a config's entries by dotted key."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from typing import Any

from mmengine.config import ConfigDict

from ...utils.errors import UsageError, format_count

KeyPath = tuple[str, ...]

DELETE_KEY = "_delete_"
MISSING: Any = object()


def get_children(node: Any) -> dict[str, Any]:
    if isinstance(node, list | tuple):
        return {str(index): child for index, child in enumerate(node)}
    return {str(key): child for key, child in node.items()} if isinstance(node, dict) else {}


def get_value(node: Any, path: Sequence[str]) -> Any:
    """Return the entry of `node` at `path`, or MISSING if there is none."""
    for key in path:
        node = get_children(node).get(key, MISSING)
    return node


def iterate_entries(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, child in get_children(node).items():
        yield (*path, key), child
        yield from iterate_entries(child, (*path, key))


def replace_value(node: Any, path: KeyPath, value: Any, depth: int = 0) -> Any:
    """Return `node` with `value` at `path`. Containers on the path are copied, as configs share them.

    A missing or None container is created, and the index after a list's last appends.
    """
    if depth == len(path):
        return value
    key, parent = path[depth], ".".join(path[:depth])
    if key == DELETE_KEY:
        return ConfigDict() if value else node
    if node is None:
        node = [] if key.isdecimal() else ConfigDict()
    if isinstance(node, dict) and (key in node or not key.isdecimal() or not depth):
        node = copy(node)
        node[key] = replace_value(node.get(key), path, value, depth + 1)
        return node
    if isinstance(node, list | tuple) and key.isdecimal() and int(key) <= len(node):
        index = int(key)
        item = replace_value(node[index] if index < len(node) else None, path, value, depth + 1)
        return type(node)([*node[:index], item, *node[index + 1 :]])
    if isinstance(node, list | tuple):
        items = [
            f"{i} ({item['type']})"
            for i, item in enumerate(node)
            if isinstance(item, dict) and "type" in item
        ]
        cause = f"is a list of {format_count(len(node), 'item')}, and {key} is not a valid index"
        cause += f". Its items are {', '.join(items)}" if items else ""
    else:
        cause = (
            "is not a list, so it takes no index" if isinstance(node, dict) else f"is {node!r}, not a dict"
        )
    raise UsageError(f"{parent} {cause}.")


def unflatten_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options as nested dicts, as in a config file, with list indices as keys."""
    root: dict[str, Any] = {}
    for key, value in options.items():
        *parents, name = key.split(".")
        node = root
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[name] = value
    return root
