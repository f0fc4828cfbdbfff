"""Checks that a dataset has samples, and targets to train on or to evaluate."""

from typing import Any

from mmengine.dataset import BaseDataset

from ...utils.errors import UsageError, format_count
from ..labels import list_leaf_datasets
from ..readers import list_readers
from .problems import report_problems


class NonEmptyMixin(BaseDataset):
    """Raises UsageError for an empty dataset, on which mmengine fails with an unspecific numpy error."""

    missing_targets: str | None = None  # the error message, if no sample has a target
    metric_checks_targets = False  # whether the metric itself rejects a test set without targets

    def describe_missing_targets(self, samples: list[dict[str, Any]]) -> str | None:
        """Return an error message if none of `samples` has a target. By default, the readers decide."""
        messages = (reader.describe_missing_targets(self, samples) for reader in list_readers(self))
        return next(filter(None, messages), None)

    def filter_data(self) -> list[dict[str, Any]]:
        if samples := super().filter_data():
            # Checked here, before `indices` reduces the dataset for a smoke test.
            self.missing_targets = self.describe_missing_targets(samples)
            return samples
        source = self.ann_file or next(iter(self.data_prefix.values()), self.data_root)
        if self.data_list:
            raise UsageError(
                f"{source} has {format_count(len(self.data_list), 'image')}, and "
                f"filter_cfg={self.filter_cfg} leaves none. Add images of that size with objects of the "
                "config's classes, or change filter_cfg."
            )
        raise UsageError(f"{source} gives no usable image. Add images, or fix the existing ones.")


def check_has_targets(dataset: Any) -> None:
    """Report a `dataset` without any target. One part of a concatenation may have only background images."""
    problems = [getattr(leaf, "missing_targets", None) for leaf in list_leaf_datasets(dataset)]
    if all(problems):
        report_problems(list(map(str, problems)))
