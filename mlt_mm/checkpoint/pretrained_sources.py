"""Functions that find and remove the pretrained weights that a model config names."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..utils.config_tree import as_list

# `init_cfg` entries name their file in `checkpoint`. `pretrained` is the toolboxes' deprecated argument.
PRETRAINED_SOURCE_KEYS = ("checkpoint", "pretrained")


def is_pretrained(init_entry: Mapping[str, Any]) -> bool:
    """Return whether `init_entry`, one entry of an `init_cfg`, loads a checkpoint."""
    from mmengine.model import PretrainedInit  # imported late, as `mlt_mm.weights` works without mmengine

    return init_entry.get("type") in ("Pretrained", PretrainedInit)


def list_pretrained_inits(init_cfg: Any) -> list[dict[str, Any]]:
    """Return the `Pretrained` entries of `init_cfg`, which is a dict, a list of dicts or None."""
    return list(filter(is_pretrained, as_list(init_cfg)))


def list_backbone_configs(model_cfg: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the configs that can give the backbone its weights: `model_cfg` and its `backbone`."""
    return [model_cfg, model_cfg.get("backbone") or {}]


def list_pretrained_sources(module_cfgs: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the distinct paths and URLs that `module_cfgs` name in `init_cfg` or `pretrained`."""
    nodes = [node for cfg in module_cfgs for node in (*as_list(cfg.get("init_cfg")), cfg)]
    sources = [node.get(key) for key in PRETRAINED_SOURCE_KEYS for node in nodes]
    return list(dict.fromkeys(str(source) for source in sources if source))


def drop_pretrained_inits(module_cfg: dict[str, Any]) -> None:
    """Remove the `Pretrained` entries from the `init_cfg` of `module_cfg`."""
    if entries := as_list(module_cfg.get("init_cfg")):
        module_cfg["init_cfg"] = [entry for entry in entries if not is_pretrained(entry)] or None


def drop_pretrained_sources(module_cfg: dict[str, Any]) -> None:
    """Remove the pretrained weights from both `init_cfg` and `pretrained` of `module_cfg`."""
    drop_pretrained_inits(module_cfg)
    if isinstance(module_cfg.get("pretrained"), str):
        module_cfg["pretrained"] = None
