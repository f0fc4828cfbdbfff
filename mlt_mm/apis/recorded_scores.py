"""The validation scores that a training run recorded for the weights of one of its checkpoints."""

import math
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from ..checkpoint.format import get_meta
from ..engine.work_dir import LAST_VALIDATION_FILENAME
from ..report.history import list_launches, read_curves
from ..utils.config_tree import walk_dicts


def read_recorded_scores(checkpoint: Any, source: str, config: Mapping[str, Any]) -> dict[str, float]:
    """Return the scores at the iteration of `checkpoint`, which was read from `source` and stores `config`.

    The result is empty if that iteration was not validated, or only on a subset, as in a smoke test.
    """
    loader = config.get("val_dataloader")
    if not loader or any(node.get("indices") is not None for node in walk_dicts(loader)):
        return {}
    metrics = _read_stored_metrics(checkpoint) or _read_logged_metrics(get_meta(checkpoint), source, config)
    return {name: float(value) for name, value in metrics.items() if _is_overall_score(name, value)}


def _read_stored_metrics(checkpoint: Any) -> dict[str, Any]:
    """Return the metrics in a checkpoint that was saved after its validation, as the best one is."""
    match checkpoint:
        case {"message_hub": {"runtime_info": state, "log_scalars": scalars}, "meta": {"iter": iteration}}:
            if state.get(LAST_VALIDATION_FILENAME) == iteration:
                return {
                    key[4:]: values.current() for key, values in scalars.items() if key.startswith("val/")
                }
    return {}


def _read_logged_metrics(meta: Mapping[str, Any], source: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics in the log of the launch that saved the checkpoint, if that log is beside it."""
    timestamp = "_".join(str(meta.get("experiment_name")).split("_")[-2:])
    logger = (config.get("default_hooks") or {}).get("logger") or {}
    are_metrics_by_epoch = logger.get("log_metric_by_epoch", True)
    if are_metrics_by_epoch and not meta.get("epoch"):  # the log has no exact iteration for a validation
        return {}
    launch = list_launches(Path(source).expanduser().parent / timestamp)[-1]
    validations = read_curves([launch], are_metrics_by_epoch=are_metrics_by_epoch)["validation"]
    return next((entry["metrics"] for entry in validations if entry["iteration"] == meta.get("iter")), {})


def _is_overall_score(name: str, value: Any) -> bool:
    """COCO metrics are -1 where they are undefined, and `CLASS_precision` is the score of one class."""
    is_score = name not in ("time", "data_time") and not name.endswith("_precision")
    return is_score and isinstance(value, Real) and 0 <= float(value) < math.inf
