"""Checks that MLTRunner applies to each dataset that it builds."""

from typing import Any

from mmengine.config import Config
from mmengine.dist import get_rank

from ..data.labels import get_metainfo
from ..data.validation.duplicates import check_duplicates
from ..data.validation.labels import check_num_classes, check_same_labels
from ..data.validation.samples import check_random_samples
from ..utils.config_tree import as_list


def check_training_dataset(cfg: Config, dataset: Any, *, is_resuming: bool) -> None:
    """Check the classes and a sample of `dataset`, and its duplicates unless validation will do that."""
    check_num_classes(cfg, dataset)
    check_random_samples(dataset, True, seed=get_rank())
    if not (is_resuming or cfg.get("val_dataloader")):  # a resumed run's split can no longer change
        check_duplicates(cfg, dataset, None, seed=get_rank())


def check_evaluation_dataset(cfg: Config, dataset: Any, train_dataset: Any, *, is_resuming: bool) -> None:
    """Check a validation `dataset` and compare it with `train_dataset`, which is None for a test set."""
    is_validation = train_dataset is not None
    check_num_classes(cfg, dataset)
    if is_validation:
        check_same_labels(get_metainfo(train_dataset), get_metainfo(dataset), ("train", "val"))
    evaluator = cfg.get("val_evaluator" if is_validation else "test_evaluator")
    check_random_samples(dataset, False, seed=get_rank(), is_scored=_has_scoring_metric(evaluator))
    if is_validation and not is_resuming:
        check_duplicates(cfg, train_dataset, dataset, seed=get_rank())


def _has_scoring_metric(evaluator: Any) -> bool:
    """Return whether a metric of `evaluator` needs the labels, rather than only writing predictions."""
    return any(
        not (metric.get("format_only") or "Dump" in str(metric.get("type"))) for metric in as_list(evaluator)
    )
