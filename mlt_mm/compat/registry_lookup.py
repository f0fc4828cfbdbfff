"""Intercepts the lookups of all mmengine registries.

Needed by: every version of mmengine, including the onedl fork. `Registry.get` imports any dotted name that
it receives, and has no hook to restrict what it returns.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from mmengine.registry import Registry


@contextmanager
def patch_registry_lookups(
    check_component: Callable[[str, Any], None], resolve_import_path: Callable[[str], Any]
) -> Iterator[None]:
    """Call `check_component(name, component)` on each component that a registry finds.

    `resolve_import_path` replaces the registries' import of a dotted name. It returns None for no match.
    """
    original_get = Registry.get

    def get_checked_component(registry: Registry, name: str) -> Any:
        component = original_get(registry, name)
        if component is not None:
            check_component(name, component)
        return component

    with (
        patch.object(Registry, "get", get_checked_component),
        patch("mmengine.registry.registry.get_object_from_string", resolve_import_path),
    ):
        yield
