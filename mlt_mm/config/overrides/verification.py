"""Verification that no later step of a command replaced an option's value."""

from pathlib import Path
from typing import Any

from ...utils.errors import UsageError
from .key_paths import DELETE_KEY, MISSING, KeyPath, get_value

# The argument that sets an entry, by a key in the entry's path.
_SETTERS = {
    "accumulate": "--accumulate",
    "auto_scale_lr": "--auto-scale-lr",
    "compile": "--compile",
    "data_root": "--data-root",
    "exif": "--exif",
    "in_channels": "the backbone's width",
    "init_cfg": "--pretrained",
    "launcher": "--launcher",
    "load_from": "the checkpoint argument",
    "optim_wrapper": "--amp",
    "partial_load": "--partial-load",
    "persistent_workers": "num_workers=0",
    "pretrained": "--pretrained",
    "teacher": "--teacher",
    "total_batch": "train_dataloader.batch_size or --auto-scale-lr",
    "work_dir": "--work-dir",
}


def verify_options(config: dict[str, Any], options: dict[str, Any], data_root: str | None) -> None:
    """Raise a UsageError unless `config` has the value of each option. `data_root` is `--data-root`."""
    errors = []
    for key, expected in options.items():
        path = tuple(key.split("."))
        is_consumed = path[0] in ("data_root", "data_template") or path[-1] == DELETE_KEY
        is_resolved_later = isinstance(expected, str) and expected.startswith("auto")
        is_edited_by_option = any(other.startswith(f"{key}.") for other in options)
        if is_consumed or is_resolved_later or is_edited_by_option:
            continue
        actual = get_value(config, path)
        if not _has_expected_value(path, actual, expected, data_root or options.get("data_root")):
            setter = next((_SETTERS[name] for name in reversed(path) if name in _SETTERS), "another argument")
            outcome = "removes it" if actual is MISSING else f"sets it to {actual!r}"
            errors.append(f"  {key}={expected}: {setter} {outcome}. Pass only one of the two.")
    if errors:
        raise UsageError("\n".join(["These --cfg-options would not take effect:", *errors]))


def _has_expected_value(path: KeyPath, actual: Any, expected: Any, data_root: str | None) -> bool:
    if path == ("custom_hooks",):  # --amp appends hooks
        return True
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        return list(actual) == list(expected)
    if isinstance(expected, str) and isinstance(actual, str):
        actual_path, root = Path(actual).expanduser(), Path(str(data_root)).expanduser()
        is_moved = bool(data_root) and root in actual_path.parents  # --data-root keeps the relative part
        return is_moved or actual_path == Path(expected).expanduser()
    return (None if actual is MISSING else actual) == expected
