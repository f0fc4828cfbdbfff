"""Applies --epochs, --lr and --batch-size to a config."""

import re
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from mmengine.config import Config

from ..utils.config_tree import as_list, get_type_name
from ..utils.errors import UsageError

# By option, the patterns of the --cfg-options keys that set the same value.
_EQUIVALENT_KEYS = {
    "epochs": r"train_cfg\.max_(epochs|iters)|data_template\.(epochs|steps)",
    "lr": r"optim_wrapper\.optimizer\.lr",
    "batch_size": r"total_batch(\..*)?|train_dataloader\.batch_size",
    "image_size": r"(\w+_dataloader\..*pipeline|(model\.)?data_preprocessor)\b.*\.(scales?|crop_size|size)",
}
_WARMUP_TYPES = ("LinearLR", "ConstantLR", "QuadraticWarmupLR")
# The schedulers whose only lengths are `begin`, `end`, `T_max` and `milestones`.
_SCALABLE_TYPES = (*_WARMUP_TYPES, "CosineAnnealingLR", "MultiStepLR", "PolyLR")


def find_equivalent_key(option: str, keys: Iterable[str]) -> str | None:
    """Return the first of the --cfg-options `keys` that sets the same value as `option`."""
    return next((key for key in keys if re.fullmatch(_EQUIVALENT_KEYS[option], key)), None)


def set_epochs(cfg: Config, epochs: int) -> None:
    """Set the number of epochs, and move the boundaries of the schedule in proportion."""
    previous_epochs = cfg.train_cfg.get("max_epochs")
    if previous_epochs is None:
        raise UsageError(
            "--epochs does not apply, because this config counts iterations. Pass --cfg-options "
            "train_cfg.max_iters=N."
        )
    cfg.train_cfg.max_epochs = epochs
    if isinstance(previous_epochs, str) or previous_epochs == epochs:  # a template derives its schedule
        return
    if key := _find_unscalable_key(cfg):
        raise _create_schedule_error(key)
    schedulers = [
        _scale_scheduler(scheduler, previous_epochs, epochs) if scheduler.get("by_epoch", True) else scheduler
        for scheduler in as_list(cfg.get("param_scheduler"))
    ]
    if isinstance(cfg.get("param_scheduler"), dict):
        cfg.param_scheduler = schedulers[0]
    else:
        cfg.param_scheduler = list(filter(None, schedulers)) or None


def _find_unscalable_key(cfg: Config) -> str | None:
    """Return an entry that depends on the length of the run in a way that `set_epochs` cannot follow."""
    if cfg.train_cfg.get("dynamic_intervals") or cfg.train_cfg.get("val_begin", 1) > 1:
        return "train_cfg"
    for index, hook in enumerate(as_list(cfg.get("custom_hooks"))):
        if any("epoch" in key and type(value) is int and value for key, value in hook.items()):
            return f"custom_hooks.{index}"
    for index, scheduler in enumerate(as_list(cfg.get("param_scheduler"))):
        name = get_type_name(scheduler)
        # A warm-up keeps its iteration count. A decay must end with the run.
        has_fixed_iterations = not scheduler.get("by_epoch", True) and (
            name not in _WARMUP_TYPES and {"end", "T_max", "milestones"} & scheduler.keys()
        )
        if name not in _SCALABLE_TYPES or has_fixed_iterations:
            return f"param_scheduler.{index}"
    return None


def _scale_scheduler(scheduler: dict[str, Any], previous_epochs: int, epochs: int) -> dict[str, Any] | None:
    """Return the epoch-based `scheduler` for a run of `epochs`, or None if no epoch remains for it."""

    def scale_epoch(epoch: int) -> int:
        return max(round(epoch * epochs / previous_epochs), 1) if epoch else 0

    def scale_boundary(epoch: int) -> int:  # the first and the last phase keep an epoch if they can
        return min(scale_epoch(epoch), epochs - 1) if epoch < previous_epochs else scale_epoch(epoch)

    scaled = deepcopy(scheduler)
    scaled.update({key: scale_boundary(scheduler[key]) for key in ("begin", "end") if key in scheduler})
    begin = scaled.get("begin", 0)
    length = scaled.get("end", epochs) - begin
    if length < 1:
        return None
    # mmengine's warm-up needs a second step to reach the full learning rate.
    if length == 1 and get_type_name(scaled) == "LinearLR" and not scaled.get("convert_to_iter_based"):
        raise _create_schedule_error("the warm-up in param_scheduler")
    if scheduler.get("T_max"):
        scaled["T_max"] = max(scale_boundary(scheduler.get("begin", 0) + scheduler["T_max"]) - begin, 1)
    if "milestones" in scheduler:
        scaled["milestones"] = list(map(scale_epoch, scheduler["milestones"]))
    return scaled


def _create_schedule_error(subject: str) -> UsageError:
    return UsageError(
        f"--epochs cannot scale {subject} of this config. Pass --cfg-options train_cfg.max_epochs=N, and "
        f"adjust {subject} with it."
    )


def set_learning_rate(cfg: Config, lr: float) -> None:
    """Set the peak learning rate, and scale the final learning rates of the schedule with it."""
    optimizer = cfg.optim_wrapper.get("optimizer") or {}
    if not optimizer.get("lr"):
        raise UsageError(
            "--lr needs one optimizer with a learning rate. Pass --cfg-options "
            "optim_wrapper.NAME.optimizer.lr=VALUE for each optimizer NAME."
        )
    factor = lr / optimizer["lr"]
    for index, scheduler in enumerate(as_list(cfg.get("param_scheduler"))):
        if "eta_max" in scheduler:
            raise UsageError(
                f"--lr would not take effect, because {get_type_name(scheduler)} sets the learning rate. "
                f"Pass --cfg-options param_scheduler.{index}.eta_max=VALUE."
            )
        if scheduler.get("eta_min") and get_type_name(scheduler).endswith("LR"):
            scheduler["eta_min"] *= factor
    optimizer["lr"] = lr


def set_total_batch_size(cfg: Config, total: int, ranks: int) -> None:
    """Divide a batch of `total` images among `ranks` processes and the config's `accumulative_counts`."""
    if "batch_size" in (cfg.train_dataloader.get("batch_sampler") or {}):
        raise UsageError(
            "--batch-size does not apply, because this config's batch sampler has its own. Pass "
            "--cfg-options train_dataloader.batch_sampler.batch_size=N."
        )
    divisor = ranks * cfg.optim_wrapper.get("accumulative_counts", 1)
    if total % divisor:
        raise UsageError(
            f"--batch-size {total} is the total over all ranks and accumulative_counts, so it must be a "
            f"multiple of {divisor}."
        )
    cfg.train_dataloader.batch_size = total // divisor
    cfg.total_batch = {"size": total, "gpus": divisor}
