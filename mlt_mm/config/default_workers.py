"""Distinguishes a `num_workers` that the user chose from a default, which the Runner may replace.

`default_num_workers` holds the defaults by dataloader key. It stays in the config, so that the copy in the
work directory adapts to another machine too, until its `num_workers` is edited.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..utils.config_tree import DATALOADER_KEYS

DEFAULT_WORKERS_KEY = "default_num_workers"


def record_default_workers(cfg: Config, layers: Sequence[dict[str, Any]]) -> None:
    """Set `default_num_workers` from `layers`: base configs first, and the command-line options last."""
    defaults: dict[str, Any] = {}
    for layer in layers:
        # The toolboxes install their configs in .mim. A user's file may be anywhere else, even in configs/.
        is_installed = ".mim" in Path(getattr(layer, "filename", "")).parts
        for key in DATALOADER_KEYS:
            if "num_workers" in (loader := layer.get(key) or {}):
                defaults[key] = loader["num_workers"] if is_installed else None
        defaults |= layer.get(DEFAULT_WORKERS_KEY) or {}
    cfg.pop(DEFAULT_WORKERS_KEY, None)
    if defaults := {key: count for key, count in defaults.items() if count}:
        cfg[DEFAULT_WORKERS_KEY] = defaults


def has_default_workers(cfg: Config, loader_key: str) -> bool:
    """Return whether the Runner chooses the worker count. A dataloader without workers never gets any."""
    count = (cfg.get(loader_key) or {}).get("num_workers")
    return bool(count) and count == (cfg.get(DEFAULT_WORKERS_KEY) or {}).get(loader_key)
