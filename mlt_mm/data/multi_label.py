"""mmpretrain's MultiLabelDataset, with validation of its labels and scores."""

from typing import Any

import numpy as np
from mmpretrain import datasets

from ..utils.errors import format_count
from .deferred_decoding import DeferredDecodingMixin
from .labels import get_class_labels
from .readers import ReaderOverrides
from .validation.labels import check_same_labels
from .validation.non_empty import NonEmptyMixin
from .validation.problems import format_list, report_problems
from .validation.size_limit import check_annotation_size

_TARGET_KEYS = ("gt_label", "gt_score")
_IGNORED_SCORE = -1  # mmpretrain's AveragePrecision skips it


class MultiLabelDataset(ReaderOverrides, DeferredDecodingMixin, NonEmptyMixin, datasets.MultiLabelDataset):
    def load_data_list(self) -> list[dict[str, Any]]:
        check_annotation_size(self.ann_file)
        loaded_samples = self._load_and_check_class_order()
        # mmpretrain reads from every sample of a batch the keys that its first sample has.
        required_keys = [key for key in _TARGET_KEYS if any(key in sample for sample in loaded_samples)]
        samples, problems = [], []
        self.min_num_classes = 0
        for sample in loaded_samples:
            cause = _find_key_error(sample, required_keys)
            if cause := cause or self._find_score_error(sample) or self._find_label_error(sample):
                problems.append(f"{self.ann_file}: {sample.get('img_path')} {cause}")
            else:
                samples.append(sample)
                self.min_num_classes = max(
                    self.min_num_classes, max(get_class_labels(sample) or (), default=-1) + 1
                )
        self.score_lengths = {len(sample["gt_score"]) for sample in samples if "gt_score" in sample}
        report_problems(problems)
        return samples

    def describe_missing_targets(self, samples: list[dict[str, Any]]) -> str | None:
        if any(get_class_labels(sample) or max(sample.get("gt_score", [0])) > 0 for sample in samples):
            return None
        return (
            f"{self.ann_file} has {format_count(len(samples), 'image')} and no positive label, so there is "
            "nothing to train on or to evaluate. List the indices of each image's classes in gt_label."
        )

    def _load_and_check_class_order(self) -> list[dict[str, Any]]:
        """Load the samples. mmengine replaces the file's classes by the config's, without renumbering."""
        config_metainfo = {"classes": self._metainfo.pop("classes")} if "classes" in self._metainfo else {}
        samples = super().load_data_list()
        remedy = "List the classes in one order in both, and number the file's labels in that order."
        check_same_labels(config_metainfo, self._metainfo, ("The config", self.ann_file), remedy)
        self._metainfo.update(config_metainfo)
        return samples

    def _find_score_error(self, sample: dict[str, Any]) -> str | None:
        if "gt_score" not in sample:
            return None
        scores = sample["gt_score"]
        scores = scores.tolist() if hasattr(scores, "tolist") else scores  # from a pickle file
        if (
            isinstance(scores, list | tuple)
            and 0 < len(scores) == len(self.CLASSES or scores)
            and all(
                isinstance(score, int | float | np.number) and (0 <= score <= 1 or score == _IGNORED_SCORE)
                for score in scores
            )
        ):
            return None
        class_description = f"of the {len(self.CLASSES)} classes" if self.CLASSES else "class"
        return (
            f"has gt_score={scores!r:.200}. Give one score from 0 to 1 for each {class_description}; class "
            "indices belong in gt_label."
        )

    def _find_label_error(self, sample: dict[str, Any]) -> str | None:
        if "gt_label" not in sample:
            return None
        labels, class_count = get_class_labels(sample), len(self.CLASSES or ()) or float("inf")
        # mmpretrain sums one-hot vectors, so a repeated index would give a target of 2.
        if (
            labels is not None
            and len(set(labels)) == len(labels)
            and all(0 <= label < class_count for label in labels)
        ):
            return None
        upper_bound = f" to {class_count - 1}" if self.CLASSES else ""
        return (
            f"has gt_label={sample['gt_label']!r}. List the index of each positive class once, from "
            f"0{upper_bound}; a vector of 0s and 1s belongs in gt_score."
        )


def _find_key_error(sample: dict[str, Any], required_keys: list[str]) -> str | None:
    """Describe a missing target key. A file may be unlabeled, but a key like gt_labels is a misspelling."""
    if not required_keys and any("label" in key.lower() or "score" in key.lower() for key in sample):
        required_keys = ["gt_label"]
    if missing := [key for key in required_keys if key not in sample]:
        return (
            f"has no {missing[0]}; its keys are {format_list(sample)}. "
            "Give every image gt_label ([] if it has no class), or every image gt_score."
        )
    return None
