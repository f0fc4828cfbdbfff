"""Checks that MLTRunner applies to a checkpoint before it resumes or tests from it.

mmengine only logs a state dict that does not match the model. That suits fine-tuning from `load_from`,
and nothing else.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from mmengine.runner import Runner

from ..checkpoint.plain import to_plain_containers
from ..data.labels import get_metainfo
from ..data.validation.duplicates import check_no_training_copies
from ..data.validation.labels import check_checkpoint_labels
from ..weights import unwrap_model, validate_state_dict
from .distillation import check_same_teacher
from .optim.schedule import check_schedule_is_unchanged
from .resume import check_epoch_is_unchanged, check_resumable


def check_resumed_model(
    runner: Runner,
    checkpoint: dict[str, Any],
    source: str,
    total_batch: int,
    original_config: str | None = None,
) -> None:
    """Run the resume checks that need no dataset, and so can fail before the datasets load.

    A smoke test passes `original_config`, the text of its config before it was reduced.
    """
    check_same_teacher(runner, checkpoint["meta"], source)
    validate_state_dict(unwrap_model(runner.model), checkpoint["state_dict"], source)
    check_resumable(runner, checkpoint, source, total_batch, original_config)


def check_resumed_loop(runner: Runner, checkpoint: dict[str, Any], source: str) -> None:
    """Run the resume checks that need the training set and the parameter schedulers."""
    check_checkpoint_labels(runner.cfg, checkpoint["meta"], runner.train_dataloader.dataset, source)
    check_schedule_is_unchanged(runner.param_schedulers, checkpoint, source)
    check_epoch_is_unchanged(runner, checkpoint["meta"], source)


def reuse_equal_metainfo(meta: dict[str, Any], dataset: Any) -> None:
    """Put the metainfo of `dataset` in a checkpoint's `meta` if the stored values are equal.

    mmengine warns if their pickles differ, which also depends on container types and on shared strings.
    """
    metainfo = get_metainfo(dataset)
    with suppress(AssertionError, RuntimeError, ValueError):  # different, or not comparable
        np.testing.assert_equal(meta.get("dataset_meta"), to_plain_containers(metainfo))
        meta["dataset_meta"] = metainfo


def check_tested_checkpoint(runner: Runner, checkpoint: dict[str, Any], source: str, dataset: Any) -> None:
    """Check that `checkpoint` matches the model and the test `dataset`, which is None if not yet built."""
    validate_state_dict(unwrap_model(runner.model), checkpoint["state_dict"], source)
    if dataset is not None:
        check_checkpoint_labels(runner.cfg, checkpoint["meta"], dataset, source)
        if runner.cfg.get("check_data", True):
            check_no_training_copies(runner.cfg, dataset, checkpoint["meta"], source)
