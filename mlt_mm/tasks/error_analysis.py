"""The base class that counts the errors of one validation or test, for its report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ..utils.drawing import Color

WORST_SAMPLE_COUNT = 12
THUMBNAIL_SIZE = 480  # the longer side, in pixels

# By (label, predicted label). The label `len(classes)` stands for no class, such as a detector's background.
PairCounts = Counter[tuple[int, int]]
ScoreColumns = dict[str, list[float]]  # by title, one score for each class. It is NaN where undefined.


@dataclass
class SampleError:
    """An image with a wrong prediction."""

    error: float  # orders the images of one evaluation
    image_path: str
    label_text: str
    prediction_text: str
    content: Any = None  # what `ErrorAnalysis.draw` needs


@dataclass
class ClassScores:
    """The scores of each class, in the units of the log. The first column is the main score."""

    columns: ScoreColumns
    maximum: float  # the perfect score: 1 or 100
    description: str
    no_class_name: str | None = None  # the title of the confusion matrix's extra row and column, if any
    palette: Sequence[Color] = ()  # the colors that `ErrorAnalysis.draw` uses


class ErrorAnalysis:
    """Running counts and the worst samples of one evaluation. The memory does not grow with the dataset.

    Each rank calls `add_samples`. Rank 0 then calls `merge` for each other rank, and `compute_scores`.
    """

    ranking_description = ""  # how `SampleError.error` is computed

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self.pair_counts: PairCounts = Counter()
        self.worst_samples: list[SampleError] = []

    def add_samples(self, samples: Sequence[Any]) -> None:
        """Count the errors in the model's outputs `samples`. Those without labels are skipped."""

    def compute_scores(self, dataset: Any) -> ClassScores | None:
        """Return the scores of each class of `dataset`, or None if no sample had labels."""
        raise NotImplementedError

    def draw(self, image: np.ndarray, sample: SampleError) -> list[Image.Image]:
        """Return the RGB thumbnail `image` with the labels and with the prediction, or just `image`."""
        return [Image.fromarray(image)]

    def merge(self, pair_counts: Mapping[tuple[int, int], int], samples: Sequence[SampleError]) -> None:
        """Add `pair_counts`, and keep those of `samples` that are among the worst."""
        self.pair_counts.update(pair_counts)
        if samples:
            ranked = sorted([*self.worst_samples, *samples], key=lambda item: (-item.error, item.image_path))
            self.worst_samples = ranked[:WORST_SAMPLE_COUNT]

    def is_among_worst(self, error: float, image_path: str) -> bool:
        """Return whether `merge` would keep a sample with `error`. Paths break ties on every rank alike."""
        if len(self.worst_samples) < WORST_SAMPLE_COUNT:
            return error > 0
        last = self.worst_samples[-1]
        return (-error, image_path) < (-last.error, last.image_path)

    def count_by_class(self) -> np.ndarray:
        """Return the (3, classes) counts of the correct predictions, the labels and the predictions."""
        counts = np.zeros((3, len(self.classes) + 1))
        for (label, predicted_label), count in self.pair_counts.items():
            counts[0, label] += count * (label == predicted_label)
            counts[1, label] += count
            counts[2, predicted_label] += count
        return counts[:, :-1]


def compute_ratios(numerators: np.ndarray, denominators: np.ndarray, maximum: float = 100) -> list[float]:
    """Return the ratios from 0 to `maximum`, rounded as in the log. 0/0 gives NaN."""
    with np.errstate(invalid="ignore"):
        return np.round(maximum * numerators / denominators, 2 if maximum == 100 else 3).tolist()
