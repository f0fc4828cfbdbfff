"""Applying options to a config, and rejecting those that nothing would read."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from ...utils.config_tree import DATALOADER_KEYS
from ...utils.errors import UsageError
from .key_paths import DELETE_KEY, MISSING, KeyPath, get_children, get_value, iterate_entries, replace_value
from .schema import FIXED_KEYS, ConfigSchema, TaskSchema
from .suggestions import find_similar_keys

_TYPO_SIMILARITY = 0.85

_HEAD_SECTIONS = {"roi_head": ("rcnn",), "rpn_head": ("rpn",), "bbox_head": ()}


def apply_options(cfg: Config, options: Mapping[str, Any], task_schema: TaskSchema) -> None:
    """Set each dotted key of `options` in `cfg`, or raise a UsageError that lists all the invalid ones."""
    original = config = dict(cfg.items())
    errors = {}
    # As in mmengine, `_delete_` clears a dict before its other options apply.
    for key in sorted(options, key=lambda key: not key.endswith(f".{DELETE_KEY}")):
        try:
            config = replace_value(config, tuple(key.split(".")), options[key])
        except UsageError as error:
            errors[key] = str(error)
    for name in {key.partition(".")[0] for key in options if key not in errors}:
        cfg[name] = config[name]
    if "custom_imports.imports" in options:  # mmengine imports only those in the config file
        import_modules_from_strings(options["custom_imports.imports"])
    schema = ConfigSchema(config, task_schema)
    for key, value in options.items():
        path = tuple(key.split("."))
        # If the top-level key is unused, report that instead of an invalid index into it.
        message = (
            _find_key_error(schema, original, path, 1 if key in errors else len(path))
            or errors.get(key)
            or _find_context_error(original, config, path, value)
        )
        if message:
            errors[key] = message
    if errors:
        lines = [f"  {key}: {errors[key]}" for key in options if key in errors]
        raise UsageError("\n".join(["These --cfg-options would not take effect:", *lines]))


def _find_key_error(schema: ConfigSchema, original: dict[str, Any], path: KeyPath, length: int) -> str | None:
    """Check the first `length` keys of `path`. `original` is the config without the options."""
    if path[0] == "data_template" and path[0] not in original:
        return "this config is not a template of configs/custom. Set the length of the run in train_cfg."
    for depth, name in enumerate(path[:length]):
        parent = path[:depth]
        node, existing_keys = get_value(schema.config, parent), get_children(get_value(original, parent))
        if depth and (name in (DELETE_KEY, *existing_keys) or not isinstance(node, dict)):
            continue
        valid_keys = schema.get_valid_keys(parent)
        names = valid_keys.names.union(existing_keys if depth else ())
        if parent == ("default_hooks",):  # any name with a type; --teacher supplies the teacher's
            is_valid = name == "teacher" or get_value(node, (name, "type")) is not MISSING
        elif parent[-1:] == ("custom_keys",):  # parts of parameter names
            is_valid = True
        else:
            is_valid = name in names or not (valid_keys.is_complete or _is_misspelling(name, names))
        if is_valid:
            continue
        if depth:
            cause = f"{'.'.join(parent)} does not read the key {name}."
        elif name in existing_keys:
            cause = f"{name} is a variable of the config file, and was copied when the file was parsed."
        else:
            cause = f"nothing reads the key {name}."
        if suggestions := find_similar_keys(original, schema.get_valid_keys(()).names, path, depth, names):
            return f"{cause} Did you mean {' or '.join(suggestions)}?"
        if depth and ("type" in node or parent in FIXED_KEYS):
            return f"{cause} The valid keys are {', '.join(sorted(names - {'_scope_'}))}."
        return cause
    return None


def _is_misspelling(name: str, valid_names: frozenset[str]) -> bool:
    """Return whether `name` nearly equals or abbreviates one of `valid_names`, which may be incomplete."""
    is_abbreviation = "_" in name and any(valid_name.startswith(name) for valid_name in valid_names)
    return is_abbreviation or bool(get_close_matches(name, valid_names, 1, _TYPO_SIMILARITY))


def _find_context_error(
    original: dict[str, Any], config: dict[str, Any], path: KeyPath, value: Any
) -> str | None:
    """Check a valid key against the entries that would make it ineffective."""
    key, previous = ".".join(path), get_value(original, path)
    if isinstance(previous, bool) and isinstance(value, str) and value != "auto":
        return f"expected True or False; got {value!r}."
    if path[0] in DATALOADER_KEYS and path[1:] == ("shuffle",):
        return f"the sampler sets the order. Did you mean {path[0]}.sampler.shuffle?"
    # The Runner uses the top-level preprocessor only for a model that has none.
    if path[0] == "data_preprocessor" and get_value(config, ("model", path[0])) is not MISSING:
        return f"the model has its own data_preprocessor. Did you mean model.{key}?"
    if (
        path[:2] == ("model", "data_preprocessor")
        and original.get("data_preprocessor")
        and get_value(original, path[:2]) is get_value(config, (*path[:2], "type")) is MISSING
    ):
        return f"it would discard the top-level data_preprocessor. Did you mean {'.'.join(path[1:])}?"
    # mmdet's detectors overwrite these entries of their heads with the model's own.
    is_in_head = path[0] == "model" and len(path) > 2 and path[1] in _HEAD_SECTIONS
    if is_in_head and path[2] in ("train_cfg", "test_cfg"):
        replacement = ".".join(("model", path[2], *_HEAD_SECTIONS[path[1]], *path[3:]))
        return f"the detector replaces its head's {path[2]}. Did you mean {replacement}?"
    if path[:2] in (("model", "test_cfg"), ("model", "train_cfg")):
        parent = get_value(config, path[:-1])
        if path[-1] in ("crop_size", "stride") and get_value(parent, ["mode"]) == "whole":
            return "it is read only with model.test_cfg.mode=slide."
        nested = [p for p, _ in iterate_entries(parent, path[:-1]) if p[-1] == path[-1] and p != path]
        if previous is MISSING and nested:
            return f"it is read at a deeper level. Did you mean {' or '.join(map('.'.join, nested))}?"
    return None
