"""Checks of the learning rate schedule against the run's length and against a resumed checkpoint."""

import logging
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log

from ...utils.config_tree import as_list, get_type_name
from ...utils.errors import UsageError


def check_schedule_length(cfg: Config) -> None:
    """Raise if a scheduler begins at or after its `end`, which defaults to the length of the run."""
    for index, scheduler in enumerate(as_list(cfg.get("param_scheduler"))):
        if "end" in scheduler and (begin := scheduler.get("begin", 0)) >= scheduler["end"]:
            raise UsageError(
                f"param_scheduler.{index} has begin={begin} and end={scheduler['end']}. Set `end` above "
                "`begin`, or remove the scheduler."
            )
        limit = "max_epochs" if scheduler.get("by_epoch", True) else "max_iters"
        length = cfg.train_cfg.get(limit)
        if length and "end" not in scheduler and scheduler.get("begin", 0) >= length:
            raise UsageError(
                f"train_cfg.{limit} is {length}, and {scheduler['type']} begins at {scheduler['begin']}. "
                f"Shorten the warm-up too: set param_scheduler.{index}.begin, and the `end` before it."
            )


def drop_unreached_schedulers(schedulers: Any, max_epochs: int, max_iters: int) -> list[Any]:
    """Return `schedulers` without those that begin after the run, which mmengine cannot build.

    `check_schedule_length` cannot find them all: `max_iters` of an epoch-based run depends on the dataset.
    """
    reached = []
    for scheduler in as_list(schedulers):
        if isinstance(scheduler, dict) and "end" not in scheduler:
            unit, length = (
                ("epoch", max_epochs) if scheduler.get("by_epoch", True) else ("iteration", max_iters)
            )
            if scheduler.get("begin", 0) >= length:
                print_log(
                    f"The run ends at {unit} {length}, so it never reaches {get_type_name(scheduler)}, which "
                    f"begins at {unit} {scheduler['begin']}. Train for longer, or lower that `begin` in "
                    "param_scheduler and the `end` before it.",
                    "current",
                    logging.WARNING,
                )
                continue
        reached.append(scheduler)
    return reached


def check_schedule_is_unchanged(schedulers: Any, checkpoint: dict[str, Any], source: str) -> None:
    """Raise if the `begin` or `end` of a scheduler differs from that in `checkpoint`.

    Resuming restores each stored `end`, so a longer run would stay at the final learning rate.
    """
    states = checkpoint.get("param_schedulers")
    if not (isinstance(schedulers, list) and isinstance(states, list)):
        return
    stored, current = (
        [(state["begin"], state["end"]) for state in states],
        [(s.begin, s.end) for s in schedulers],
    )
    if stored != current:
        raise UsageError(
            f"{source} was trained with schedule phases {stored}, and this run's are {current}. Resume with "
            "the same length and total batch size, or start a new run from it with --cfg-options "
            "load_from=FILE."
        )
