"""Pins the `hf-hub:` weights of a config to commits, which all ranks load and the run records."""

from functools import partial

from mmengine.config import Config

from ..checkpoint.hub import is_hub_source, pin_revision
from ..checkpoint.pretrained_sources import PRETRAINED_SOURCE_KEYS
from ..utils.config_tree import walk_dicts
from ..utils.dist import run_on_rank_zero


def pin_hub_sources(cfg: Config) -> None:
    """Download the `hf-hub:` weights in `load_from` and `model` on rank 0, and write their commits to `cfg`.

    A rank that shares the cache of rank 0 then makes no request. A resumed run needs no initial weights.
    """
    if cfg.get("resume"):
        return
    entries = [(node, key) for node in walk_dicts(cfg.model) for key in PRETRAINED_SOURCE_KEYS]
    pinned_sources: dict[str, str] = {}
    for node, key in [(cfg, "load_from"), *entries]:
        if is_hub_source(node.get(key)):
            source = str(node[key])
            if source not in pinned_sources:
                pinned_sources[source] = run_on_rank_zero(partial(pin_revision, source))
            node[key] = pinned_sources[source]
