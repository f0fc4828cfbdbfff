"""The config keys that a class accepts, from its constructor and its source."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

_CONFIG_READ = re.compile(
    r"""(?:cfg|config)(?:\.get\(\s*['"]|\.pop\(\s*['"]|\[['"]|,\s*['"]|\.)(\w+)"""
    r"""|['"](\w+)['"] (?:not )?in [\w.]*(?:cfg|config)"""
)


class KeySet(NamedTuple):
    names: frozenset[str]
    is_complete: bool = True  # otherwise other keys may be valid too


class _KwargsUsage(NamedTuple):
    keys: set[str]  # of `kwargs.get("KEY")` and `kwargs.pop("KEY")`
    is_forwarded: bool  # to a base class
    has_other_use: bool


def get_constructor_keys(component_type: type) -> KeySet:
    """Return the keyword arguments of `component_type`, following `**kwargs` into the base classes."""
    names: set[str] = set()
    is_complete, is_forwarded = True, False
    for base in component_type.__mro__[:-1]:
        if not inspect.isfunction(constructor := vars(base).get("__init__")):
            continue
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        names |= {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        kwargs_name = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        if kwargs_name is None:
            if is_forwarded:  # `super(Base, self)` may skip this class
                continue
            break
        usage = _find_kwargs_usage(constructor, kwargs_name)
        names |= usage.keys
        is_forwarded = usage.is_forwarded
        is_complete &= not usage.has_other_use
        if not (usage.is_forwarded or usage.has_other_use):  # the constructor ignores unknown keys
            break
    return KeySet(frozenset(names), is_complete)


def find_config_reads(modules: Iterable[Any]) -> frozenset[str]:
    """Return each KEY that the modules' source reads as `cfg.KEY`, `cfg.get("KEY")` and the like."""
    matches = (match for module in set(modules) for match in _CONFIG_READ.finditer(_get_source(module)))
    return frozenset(match[1] or match[2] for match in matches) - {"get", "pop"}


def find_string_literals(modules: Iterable[Any]) -> frozenset[str]:
    """Return the identifiers that appear as string literals in the source of `modules`."""
    return frozenset(
        name for module in set(modules) for name in re.findall(r"""['"](\w+)['"]""", _get_source(module))
    )


def _find_kwargs_usage(constructor: Any, name: str) -> _KwargsUsage:
    """Classify the uses of the parameter `**name` in `constructor`."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))))
    except (OSError, SyntaxError):
        return _KwargsUsage(set(), is_forwarded=False, has_other_use=True)
    keys, forward_count = [], 0
    for node in nodes:
        match node:
            case ast.Call(func=ast.Attribute(attr="__init__"), keywords=keywords):
                forward_count += sum(k.arg is None and getattr(k.value, "id", None) == name for k in keywords)
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id=owner), attr="get" | "pop"),
                args=[ast.Constant(value=str(key)), *_],
            ) if owner == name:
                keys.append(key)
    use_count = sum(isinstance(node, ast.Name) and node.id == name for node in nodes)
    return _KwargsUsage(set(keys), forward_count > 0, use_count > forward_count + len(keys))


def _get_source(module: Any) -> str:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):  # a built-in module
        return ""
