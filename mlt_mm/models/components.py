"""Finds the classes that configs name in the OpenMMLab registries."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from mmengine.config.lazy import LazyAttr, LazyObject
from mmengine.registry import MODELS


def find_registered_class(cfg: Mapping[str, Any], default_scope: str | None = None) -> Any:
    """Return the class that the `type` of `cfg` names, or None. The scopes are those of `MODELS.build`."""
    if not isinstance(name := cfg.get("type"), str):
        return name
    with MODELS.switch_scope_and_registry(cfg.get("_scope_") or default_scope) as registry:
        return registry.get(name)


def resolve_module_choice(name: str, choice: Any) -> Any:
    """Convert the configs in `choice`, the argument `attention` or `ffn`, to what `stage_specs` takes."""
    if isinstance(choice, list | tuple):
        return [resolve_module_choice(name, stage_choice) for stage_choice in choice]
    if isinstance(choice, Mapping):
        return create_module_factory(name, choice)
    if isinstance(choice, LazyAttr | LazyObject):  # a pure-Python config leaves those in a list unresolved
        return choice.build()
    # mmengine writes a class of a pure-Python config as its import path.
    if isinstance(choice, str) and "." in choice:
        return create_module_factory(name, {"type": choice})
    return choice


def create_module_factory(name: str, cfg: Any) -> Any:
    """Return the class of `cfg`, the value of the argument `name`, with its other keys bound as arguments."""
    if not (isinstance(cfg, Mapping) and callable(module_class := find_registered_class(cfg))):
        raise ValueError(
            f"{name} must be a dict whose type is a class or a name in the MODELS registry; got {cfg!r}. "
            "To register a class of your own, add its module to custom_imports."
        )
    arguments = {key: value for key, value in cfg.items() if key not in ("type", "_scope_")}
    return partial(module_class, **arguments) if arguments else module_class
