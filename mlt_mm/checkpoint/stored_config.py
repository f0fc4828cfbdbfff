"""Parsing the config that mmengine stores in a checkpoint as Python source, without executing it."""

import ast
from collections.abc import Mapping
from functools import partial
from pprint import pformat
from typing import Any

from ..utils.errors import UsageError
from .format import get_meta


def read_stored_config(checkpoint: Any, source: str) -> dict[str, Any]:
    """Return the config stored in `checkpoint`, or an empty dict if it has none. Errors name `source`."""
    text = get_meta(checkpoint).get("cfg")
    if not isinstance(text, str):
        return {}
    return parse_config(text, f"The config stored in {source}", " Name its file with --config.")


def parse_config(text: str, subject: str, remedy: str = "") -> dict[str, Any]:
    """Parse `text`, which may only assign literals. An error starts with `subject` and ends with `remedy`."""
    try:
        return dict(map(_parse_assignment, ast.parse(text).body))
    except (SyntaxError, TypeError, ValueError) as error:
        raise UsageError(f"{subject} contains more than plain values, and is never run.{remedy}") from error


def parse_config_leniently(text: str) -> dict[str, Any]:
    """Parse the assignments in `text` without executing them. An expression such as `inf` stays a string."""
    return {
        statement.targets[0].id: _evaluate_literal(statement.value, is_strict=False)
        for statement in ast.parse(text).body
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
    }


def format_config(config: Mapping[str, Any]) -> str:
    """Return `config` as Python source that `parse_config` accepts."""
    return "".join(
        f"{key} = {pformat(value, width=100, sort_dicts=False)}\n" for key, value in config.items()
    )


def _parse_assignment(statement: ast.stmt) -> tuple[str, Any]:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return name, _evaluate_literal(value)
    raise ValueError(f"line {statement.lineno} is not an assignment")


def _evaluate_literal(node: ast.expr, *, is_strict: bool = True) -> Any:
    """Evaluate `node` like `ast.literal_eval`, and also accept the `dict(...)` calls that mmengine writes.

    Any other expression raises ValueError if `is_strict`, and is otherwise returned as source text.
    """
    evaluate = partial(_evaluate_literal, is_strict=is_strict)
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=mappings, keywords=keywords):
            entries = {str(keyword.arg): evaluate(keyword.value) for keyword in keywords}
            return dict(*map(evaluate, mappings), **entries)
        case ast.Dict(keys=keys, values=values):
            return {key and evaluate(key): evaluate(value) for key, value in zip(keys, values, strict=True)}
        case ast.List(elts=items):
            return list(map(evaluate, items))
        case ast.Tuple(elts=items):
            return tuple(map(evaluate, items))
    try:
        return ast.literal_eval(node)
    except ValueError:
        if is_strict:
            raise
        return ast.unparse(node)
