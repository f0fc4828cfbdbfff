"""Checks that a resumed run continues the run that wrote the checkpoint."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmengine.hooks import EMAHook
from mmengine.logging import print_log
from mmengine.runner import EpochBasedTrainLoop, Runner

from ..checkpoint.format import get_meta
from ..checkpoint.layouts import has_mmengine_ema
from ..checkpoint.stored_config import read_stored_config
from ..config.diff import Difference
from ..utils.errors import UsageError
from .config_changes import find_training_changes, find_validation_changes, format_change, parse_config_text
from .hooks.early_stopping import HISTORY_PREFIX
from .smoke_test import restore_reduced_settings

_NEW_RUN_ADVICE = "start a new run from it with --cfg-options load_from=FILE"
_MAX_LISTED_CHANGES = 10


def check_resumable(
    runner: Runner, checkpoint: Any, source: str, total_batch: int, original_config: str | None = None
) -> None:
    """Check the training state, the total batch size and the stored config of `checkpoint`.

    A smoke test passes `original_config`, the text of its config before it was reduced.
    """
    if not (get_meta(checkpoint) and "message_hub" in checkpoint and "optimizer" in checkpoint):
        raise UsageError(
            f"{source} contains weights but no training state, so it cannot be resumed. Resume from the "
            f"run's last checkpoint, or {_NEW_RUN_ADVICE}."
        )
    if has_mmengine_ema(checkpoint) and not any(isinstance(hook, EMAHook) for hook in runner.hooks):
        raise UsageError(
            f"{source} was trained with an EMAHook, and this run has none. Add it, or {_NEW_RUN_ADVICE}."
        )
    _check_total_batch(runner, checkpoint, source, total_batch)
    # After the model is built, because constructors modify its config and the checkpoint stores the result.
    current = parse_config_text(runner.cfg.pretty_text)
    stored = parse_config_text(get_meta(checkpoint).get("cfg") or "")
    if original_config:
        current = restore_reduced_settings(current, parse_config_text(original_config))
    if "model" not in stored:  # such as a Runner that was built without a config
        return
    _check_config_is_unchanged(stored, current, get_meta(checkpoint)["seed"], total_batch, source)
    if changes := find_validation_changes(stored, current):
        _reset_validation_history(checkpoint)
        runner.logger.info(
            f"Validation has changed ({changes[0].key}), so the best score and early stopping are reset. "
            "The previous best checkpoint is kept."
        )


def _check_config_is_unchanged(
    stored: dict[str, Any], current: dict[str, Any], seed: int, total_batch: int, source: str
) -> None:
    """Raise if a training setting differs between the `stored` and `current` configs.

    The checkpoint would override some changes, such as the optimizer's, and others would apply mid-run.
    """
    changes = find_training_changes(stored, current)
    if (current_seed := (current.get("randomness") or {}).get("seed")) not in (None, seed):
        changes.append(Difference("randomness.seed", seed, current_seed))
    scales = [_get_lr_scale(config, total_batch) for config in (stored, current)]
    if scales[0] != scales[1]:
        changes.append(Difference("auto_scale_lr (factor of the learning rate)", *scales))
    if changes:
        lines = [f"  {format_change(change)}" for change in changes[:_MAX_LISTED_CHANGES]]
        if len(changes) > _MAX_LISTED_CHANGES:
            lines.append(f"  and {len(changes) - _MAX_LISTED_CHANGES} more")
        raise UsageError(
            "\n".join(
                [
                    f"{source} was trained with other settings, so this run cannot continue it:",
                    *lines,
                    f"Resume with the checkpoint's values, or {_NEW_RUN_ADVICE} in another --work-dir.",
                ]
            )
        )


def _get_lr_scale(config: Mapping[str, Any], total_batch: int) -> float:
    scaling = config.get("auto_scale_lr") or {}
    return total_batch / scaling["base_batch_size"] if scaling.get("enable") else 1.0


def _reset_validation_history(checkpoint: dict[str, Any]) -> None:
    state = checkpoint["message_hub"]["runtime_info"]
    for key in [key for key in state if key.startswith(("best_score", "best_ckpt", HISTORY_PREFIX))]:
        del state[key]


def _check_total_batch(runner: Runner, checkpoint: Any, source: str, total_batch: int) -> None:
    meta = get_meta(checkpoint)
    stored_total_batch = meta.get("total_batch") or _infer_total_batch(checkpoint, source)
    if stored_total_batch is None:
        print_log(
            f"{source} does not record its total batch size. Check that it was {total_batch}.",
            "current",
            level=logging.WARNING,
        )
    elif stored_total_batch != total_batch:
        raise UsageError(
            f"{source} was trained with a total batch size of {stored_total_batch}, and this run's is "
            f"{total_batch}, so the schedule and the learning rate would differ. Make ranks × "
            f"train_dataloader.batch_size × --accumulate equal {stored_total_batch}, or {_NEW_RUN_ADVICE}."
        )
    accumulative_counts = runner.cfg.optim_wrapper.get("accumulative_counts", 1)
    if meta.get("accumulative_counts", accumulative_counts) != accumulative_counts:
        raise UsageError(
            f"{source} was trained with accumulative_counts={meta['accumulative_counts']}, and this run has "
            f"{accumulative_counts}. Resume with the same optim_wrapper.accumulative_counts."
        )


def _infer_total_batch(checkpoint: Any, source: str) -> int | None:
    """Infer the total batch size of a format 0 checkpoint, which stores the config but no world size."""
    with suppress(UsageError, KeyError):
        config = read_stored_config(checkpoint, source)
        if config["launcher"] == "none":
            return config["train_dataloader"]["batch_size"] * config["optim_wrapper"].get(
                "accumulative_counts", 1
            )
    return None


def check_epoch_is_unchanged(runner: Runner, meta: Mapping[str, Any], source: str) -> None:
    """Raise if the number of iterations per epoch differs from that in the checkpoint's `meta`."""
    if not isinstance(runner.train_loop, EpochBasedTrainLoop):
        return
    epoch_length = len(runner.train_dataloader)
    # Format 0 stores no `epoch_length`, so only this weaker check is possible.
    is_within_epoch = 0 <= meta["iter"] - meta["epoch"] * epoch_length <= epoch_length
    if not (meta["epoch_length"] == epoch_length if "epoch_length" in meta else is_within_epoch):
        raise UsageError(
            f"{source} is at iteration {meta['iter']} after {meta['epoch']} epochs, which does not match "
            f"this run's epochs of {epoch_length} steps. Resume with the same training set and total batch "
            f"size, or {_NEW_RUN_ADVICE}."
        )
