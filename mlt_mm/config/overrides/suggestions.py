"""The "Did you mean" suggestions for a rejected option."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from .key_paths import DELETE_KEY, MISSING, KeyPath, get_value, iterate_entries
from .schema import FIXED_KEYS

_SYNONYMS = {"learning_rate": "lr", "epochs": "max_epochs", "iters": "max_iters", "workers": "num_workers"}
_FLAG_NAMES = ("amp", "backend", "classes", "ignore_index", "pretrained", "teacher", "tta")
_MAX_SUGGESTIONS = 4


def find_similar_keys(
    config: dict[str, Any],
    top_level_keys: Iterable[str],
    path: KeyPath,
    depth: int,
    valid_keys: Iterable[str],
) -> list[str]:
    """Return keys to suggest when `path[depth]` is not in `valid_keys`. `config` is before the options."""
    parent, name, rest = path[:depth], path[depth], path[depth + 1 :]
    if len(path) == 1 and name in _FLAG_NAMES and name not in config:
        return [f"--{name.replace('_', '-')}"]
    used_config = {key: config[key] for key in top_level_keys if key in config}
    entries = dict(sorted(iterate_entries(used_config), key=lambda entry: (len(entry[0]), entry[0])))
    known_paths = [*entries, *((*fixed, key) for fixed, keys in FIXED_KEYS.items() for key in keys)]

    def find_by_name(names: Iterable[str]) -> list[KeyPath]:
        matches = [(*other, *rest) for key in names for other in known_paths if other[-1] == key]
        return [other for other in matches if other[:depth] == parent] or matches

    def find_siblings(cutoff: float) -> list[KeyPath]:
        return [(*parent, key, *rest) for key in get_close_matches(name, sorted(valid_keys), 1, cutoff)]

    same_name = find_by_name([_SYNONYMS.get(name, name)])
    copies = _find_copies(entries, get_value(config, path[:1])) if not depth else []
    candidates = (
        [other for other in same_name if other[: len(other) - len(rest)] in copies]
        or [(*copy, *rest) for copy in copies if isinstance(entries[copy], dict | list | tuple)]
        or [other for other in same_name if other[:depth] == parent]
        or find_siblings(0.7)
        or same_name
        or find_by_name(get_close_matches(name, sorted({other[-1] for other in known_paths}), 1, 0.8))
        or [(*copy, *rest) for copy in copies]
        or find_siblings(0.6)
    )
    return list(dict.fromkeys(".".join(other) for other in candidates if other != path))[:_MAX_SUGGESTIONS]


def _find_copies(entries: dict[KeyPath, Any], value: Any) -> list[KeyPath]:
    """Return the entries that a file's variable with `value` was probably copied to."""
    if value is MISSING or value is None:
        return []
    summary = _summarize_value(value)
    return [path for path, other in entries.items() if _summarize_value(other) == summary]


def _summarize_value(value: Any) -> Any:
    """Drop what may differ in a copy of `value`: the scopes, and the arguments of a pipeline's transforms."""
    if isinstance(value, list | tuple):
        return [item.get("type") if isinstance(item, dict) else item for item in value]
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if key not in ("_scope_", DELETE_KEY)}
    return value
