"""Validation of a dataset's samples before training, by running the readers of its pipeline."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from ...utils.errors import UsageError
from ..labels import get_class_labels, list_leaf_datasets
from ..readers import list_readers
from .non_empty import NonEmptyMixin, check_has_targets
from .problems import report_problems

MAX_SAMPLE_COUNT = 500  # per dataset, before training
TIMEOUT_SECONDS = 3.0
_MIN_CONCLUSIVE_COUNT = 100  # in fewer images, a class may be absent by chance
_CHUNK_SIZE = 16

LabelCounter = Callable[[dict[str, Any]], Counter[int]]  # such as `Task.count_labels`


@dataclass
class InspectionResult:
    """The number of images that were read, their problems, and the count of each label."""

    image_count: int = 0
    problems: list[str] = field(default_factory=list)
    label_counts: Counter[int] = field(default_factory=Counter)  # of images, objects or pixels, by task

    def add(self, other: "InspectionResult") -> None:
        self.image_count += other.image_count
        self.problems += other.problems
        self.label_counts.update(other.label_counts)


def check_random_samples(dataset: Any, is_training_set: bool, seed: int, *, is_scored: bool = True) -> None:
    """Report the problems in a random subset of `dataset`. The readers check other files when they load them.

    Args:
        dataset: A dataset, or a wrapper of datasets.
        is_training_set: Whether the model is trained on `dataset`.
        seed: Selects the subset.
        is_scored: False if predictions are only saved, in which case a test set may be unlabeled.
    """
    leaves = list_leaf_datasets(dataset)
    metric_checks_targets = isinstance(leaves[0], NonEmptyMixin) and leaves[0].metric_checks_targets
    if is_training_set or (is_scored and not metric_checks_targets):
        check_has_targets(dataset)
    leaves = list(filter(list_readers, leaves))
    problems = []
    for leaf in leaves:
        result, deadline = InspectionResult(), time.monotonic() + TIMEOUT_SECONDS / len(leaves)
        sample_count = min(len(leaf), MAX_SAMPLE_COUNT)
        for index in np.random.default_rng(seed).choice(len(leaf), sample_count, replace=False):
            result.add(inspect_samples(leaf, [int(index)]))
            if time.monotonic() > deadline:
                break
        problems += result.problems + find_label_problems(leaf, result, is_training_set)
    report_problems(problems)


def inspect_in_parallel(
    leaf: Any, worker_count: int, count_labels: LabelCounter | None = None
) -> Iterator[InspectionResult]:
    """Inspect every sample of the dataset `leaf` in `worker_count` processes. Yield one result per chunk."""
    chunks = [range(start, min(start + _CHUNK_SIZE, len(leaf))) for start in range(0, len(leaf), _CHUNK_SIZE)]
    inspections: Any = _InspectionDataset(leaf, chunks, count_labels)
    yield from DataLoader(inspections, batch_size=None, num_workers=worker_count)


@dataclass
class _InspectionDataset:
    leaf: Any
    chunks: Sequence[range]
    count_labels: LabelCounter | None

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: int) -> InspectionResult:
        return inspect_samples(self.leaf, self.chunks[index], self.count_labels)


def inspect_samples(
    leaf: Any, indices: Iterable[int], count_labels: LabelCounter | None = None
) -> InspectionResult:
    """Run the readers of the dataset `leaf` on the samples at `indices`.

    The readers count the labels that they load, and `count_labels` counts those in a sample's data info.
    """
    result, readers = InspectionResult(), list_readers(leaf)
    class_count = len(getattr(leaf, "CLASSES", None) or ())  # mmpretrain's; `metainfo` makes a deep copy
    for index in indices:
        sample = leaf.get_data_info(index)
        for reader in readers:
            try:
                reader(sample)
            except UsageError as error:
                result.problems.append(str(error))
            else:
                result.label_counts.update(reader.count_labels(sample))
        labels = get_class_labels(sample) or ()
        if class_count and not all(0 <= label < class_count for label in labels):
            result.problems.append(
                f"{sample.get('img_path')} has the labels {labels}, but the {class_count} classes are 0 to "
                f"{class_count - 1}. Correct its labels, or the dataset's classes."
            )
        result.image_count += 1
        if count_labels:
            result.label_counts.update(count_labels(sample))
    return result


def find_label_problems(leaf: Any, result: InspectionResult, is_training_set: bool) -> list[str]:
    """Return the problems in the label distribution of `result`, if it covers enough of `leaf`."""
    is_complete = result.image_count == len(leaf) and getattr(leaf, "_indices", None) is None
    if result.image_count < _MIN_CONCLUSIVE_COUNT and not (is_complete and is_training_set):
        return []
    return [
        problem
        for reader in list_readers(leaf)
        for problem in reader.find_label_problems(leaf, result.label_counts, result.image_count)
    ]
