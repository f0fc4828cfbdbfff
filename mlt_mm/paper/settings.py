"""Comparing the settings that affect the score between a run's config and a table row's config."""

import re
import reprlib
from collections.abc import Sequence
from inspect import signature
from pathlib import PurePosixPath
from typing import Any

from ..benchmark.recipes import get_stock_type
from ..config.diff import find_differences
from ..models.backbone import MLT
from ..utils.config_tree import as_list, drop_execution_settings
from .launches import Launch

Settings = dict[str, Any]

# These affect only paths, speed, memory use or output files. Pretrained weights are checked separately.
_IGNORED_KEYS = {
    *("_scope_", "data_root", "backend_args", "with_cp", "pretrained", "readers"),
    *("val_interval", "val_begin", "dynamic_intervals", "loss_scale", "dtype", "fused", "foreach"),
    *("outfile_prefix", "output_dir", "keep_results", "classwise", "collect_device", "collect_dir"),
}
# These optimizer wrappers differ only in precision.
_EQUIVALENT_WRAPPERS = ("OptimWrapper", "AmpOptimWrapper", "MLTBFloat16OptimWrapper")
# Initializers, hooks and metrics that do not affect the comparison.
_IGNORED_TYPES = re.compile(r"Pretrained|.*Float32\w+Hook|Dump(Det)?Results|MLTDump(LabelMaps|Results)")


def _get_training_settings(cfg: Settings) -> Settings:
    """Return the training settings of `cfg`, except the batch size, which depends on the world size."""
    dataloader = cfg.get("train_dataloader") or {}
    return {
        "model": {**(cfg.get("model") or {}), "test_cfg": None},
        "train_dataloader": {key: dataloader.get(key) for key in ("dataset", "sampler", "drop_last")},
        **{
            key: cfg.get(key)
            for key in ("data_preprocessor", "train_cfg", "optim_wrapper", "param_scheduler")
        },
        "custom_hooks": cfg.get("custom_hooks"),
        "default_hooks": {"param_scheduler": (cfg.get("default_hooks") or {}).get("param_scheduler")},
    }


def _get_evaluation_settings(cfg: Settings, split: str) -> Settings:
    """Return the settings of `cfg` for `split`, "val" or "test". They are equal in a row's config."""
    return {
        "model": cfg.get("model"),
        "data_preprocessor": cfg.get("data_preprocessor"),
        f"{split}_dataloader": {"dataset": (cfg.get(f"{split}_dataloader") or {}).get("dataset")},
        f"{split}_evaluator": as_list(cfg.get(f"{split}_evaluator")),
    }


def compare_training_settings(run_cfg: Settings, row_cfg: Settings) -> list[str]:
    """Return one message for each training setting that differs."""
    return _describe_differences(_get_training_settings(run_cfg), _get_training_settings(row_cfg))


def compare_evaluation_settings(run_cfg: Settings, row_cfg: Settings, split: str) -> list[str]:
    """Return one message for each evaluation setting of `split` that differs."""
    return _describe_differences(
        _get_evaluation_settings(run_cfg, split), _get_evaluation_settings(row_cfg, split)
    )


def list_different_keys(
    training_launches: Sequence[Launch], evaluation: Launch | None, row_cfg: Settings
) -> list[str]:
    """Return the keys in which a run's training, or its `evaluation`, differs from `row_cfg`."""
    messages = [
        text for launch in training_launches for text in compare_training_settings(launch.cfg, row_cfg)
    ]
    if evaluation:
        messages += compare_evaluation_settings(evaluation.cfg, row_cfg, evaluation.evaluation_split)
    keys = [message.partition(" ")[0] for message in messages]
    if any(launch.total_batch_size != row_cfg["total_batch"]["size"] for launch in training_launches):
        keys.append("total_batch.size")
    return list(dict.fromkeys(keys))


def _describe_differences(actual: Settings, expected: Settings) -> list[str]:
    return [
        f"{key} is {reprlib.repr(actual_value)}, but the row uses {reprlib.repr(expected_value)}"
        for key, actual_value, expected_value in find_differences(_normalize(actual), _normalize(expected))
    ]


def _normalize(node: Any) -> Any:
    """Return a canonical form of the config `node`, in which anything absent, empty or ignored is None."""
    if isinstance(node, list | tuple):
        return [item for item in map(_normalize, node) if item is not None] or None
    if not isinstance(node, dict):
        return node
    if _IGNORED_TYPES.fullmatch(str(node.get("type"))):
        return None
    entries = {key: _normalize(value) for key, value in node.items() if key not in _IGNORED_KEYS}
    drop_execution_settings(entries)
    component_type = entries.pop("type", None)
    if component_type == MLT.__name__:  # such as the `arch` that `--arch base` sets
        for name, parameter in signature(MLT).parameters.items():
            if entries.get(name) == _normalize(parameter.default):
                entries.pop(name, None)
    if component_type and component_type not in _EQUIVALENT_WRAPPERS:
        entries["type"] = get_stock_type(str(component_type))
    if isinstance(entries.get("ann_file"), str):
        entries["ann_file"] = PurePosixPath(entries["ann_file"]).name
    if "init_cfg" in entries:
        entries["init_cfg"] = as_list(entries["init_cfg"]) or None
    return {key: value for key, value in entries.items() if value is not None} or None
