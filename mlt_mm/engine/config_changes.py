"""Comparison of a resumed run's config with the config stored in its checkpoint."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ..checkpoint.stored_config import parse_config_leniently
from ..config.diff import Difference, find_differences, is_list_of_dicts
from ..utils.config_tree import as_list

# The sections that the Runner reads and that determine the trained weights. The other top-level entries are
# logging, launch and test settings, or variables whose values the parser has copied into these.
_TRAINING_SECTIONS = (
    "default_scope|runner_type|model|data_preprocessor|sync_bn|exif|pixel_range|train_dataloader|train_cfg"
    "|optim_wrapper|param_scheduler|randomness|hooks"
)
_VALIDATION_KEYS = re.compile(
    r"(val_dataloader\.dataset|val_evaluator|val_cfg|model\.test_cfg|best_checkpoint)(\.|$)"
)
_TRAINING_KEYS = re.compile(rf"({_TRAINING_SECTIONS})(\.|$)")
# These may change. They select how the same run is computed, or another check covers them.
_IGNORED_KEYS = re.compile(
    r"""(
        (.*\.)?(_scope_|priority|backend_args|file_client_args|data_root|serialize_data|lazy_init)
      | (.*\.)?(imdecode_backend|max_refetch|outfile_prefix|output_dir|collect_device|collect_dir|classwise)
      | .*\.readers                                     # derived from the pipeline
      | .*\.metainfo                                    # check_checkpoint_labels
      | .*\.teacher\.(name|weights)                     # check_same_teacher
      | model\.(.*\.)?(init_cfg|pretrained|with_cp|backend|cuda_graphs|partial_load)
      | (model\.)?data_preprocessor\.non_blocking
      | train_dataloader\.(num_workers|persistent_workers|pin_memory|prefetch_factor|timeout)
      | train_dataloader\.(multiprocessing_context|batch_size)    # the total batch size is checked
      | train_cfg\.(val_interval|val_begin|dynamic_intervals)
      | train_cfg\.max_(epochs|iters)                   # check_schedule_is_unchanged
      | optim_wrapper\.(type|dtype|loss_scale|accumulative_counts|optimizer\.(fused|foreach|capturable))
      | randomness\.(deterministic|seed)                # the checkpoint's own seed is checked
    )(\.|$)""",
    re.VERBOSE,
)
_PATH_KEYS = re.compile(r"\.(ann_file|data_prefix(\.\w+)?|\w+_file)$")
# Other hooks, such as loggers, may be added, changed and removed.
_TRAINING_HOOKS = re.compile("EMA|SoftLabel|Switch|ParamScheduler|SamplerSeed|SyncNorm|PreciseBN|Freeze")


def format_change(change: Difference) -> str:
    """Return one line that names the changed key with its stored and its current value."""

    def format_value(value: Any) -> str:
        if is_list_of_dicts(value):  # such as a pipeline
            value = [item.get("type", item) for item in value]
        return "not set" if value is None else repr(value)

    return f"{change.key}: {format_value(change.first)} in the checkpoint, {format_value(change.second)} now"


def parse_config_text(text: str) -> dict[str, Any]:
    """Parse `Config.pretty_text` without running it, into a form in which equivalent configs are equal."""
    return _normalize_containers(parse_config_leniently(text))


def find_training_changes(stored: dict[str, Any], current: dict[str, Any]) -> list[Difference]:
    """Return the differences between the `stored` and `current` configs that would change the weights."""
    return [
        change
        for change in _find_changes(stored, current)
        if _TRAINING_KEYS.match(change.key) and not _VALIDATION_KEYS.match(change.key)
        # A job stops at the first EXIF-rotated image until --exif is set, and EMA can start at any step.
        if not (change.first is None and re.fullmatch(r"(.*\.)?exif|hooks\.\w*EMA\w*", change.key))
    ]


def find_validation_changes(stored: dict[str, Any], current: dict[str, Any]) -> list[Difference]:
    """Return the differences that make new validation scores incomparable with the stored ones."""
    if not (stored.get("val_dataloader") and current.get("val_dataloader")):  # --no-validate
        return []
    return [change for change in _find_changes(stored, current) if _VALIDATION_KEYS.match(change.key)]


def _find_changes(stored: dict[str, Any], current: dict[str, Any]) -> Iterator[Difference]:
    return find_differences(
        *(_normalize_value("", _normalize_sections(config)) for config in (stored, current))
    )


def _normalize_sections(config: dict[str, Any]) -> dict[str, Any]:
    """Extract the relevant hook settings. Hooks are keyed by type, as their order has no effect."""
    default_hooks = config.get("default_hooks") or {}
    hooks, counts = {}, Counter[str]()
    for hook in filter(None, [*default_hooks.values(), *as_list(config.get("custom_hooks"))]):
        name = _get_class_name(hook.get("type", "")) if isinstance(hook, dict) else ""
        if _TRAINING_HOOKS.search(name):
            hooks[f"{name}{counts[name] or ''}"] = hook
            counts[name] += 1
    checkpoint_hook = default_hooks.get("checkpoint") or {}
    best_checkpoint = {key: checkpoint_hook.get(key) for key in ("save_best", "rule")}
    randomness = {"diff_rank_seed": (config.get("randomness") or {}).get("diff_rank_seed") or None}
    return {**config, "hooks": hooks, "best_checkpoint": best_checkpoint, "randomness": randomness}


def _normalize_value(key: str, value: Any) -> Any:
    """Drop ignored keys, directories of data files and the packages of component types.

    Data may move, and a component may be replaced by this package's subclass of the same name.
    """
    if _IGNORED_KEYS.match(key):
        return None
    if isinstance(value, dict):
        entries = {name: _normalize_value(f"{key}.{name}".lstrip("."), item) for name, item in value.items()}
        return {name: item for name, item in entries.items() if item is not None}
    if isinstance(value, list):
        return [_normalize_value(f"{key}.{index}", item) for index, item in enumerate(value)] or None
    if isinstance(value, str) and key.endswith(".type"):
        return _get_class_name(value)
    return PurePath(value).name if isinstance(value, str) and _PATH_KEYS.search(key) else value


def _get_class_name(name: Any) -> str:
    return str(name).rpartition(".")[2]


def _normalize_containers(value: Any) -> Any:
    """Convert tuples to lists and keys to strings, as a JSON or YAML config has only those."""
    if isinstance(value, dict):
        return {str(key): _normalize_containers(item) for key, item in value.items()}
    return list(map(_normalize_containers, value)) if isinstance(value, list | tuple) else value
