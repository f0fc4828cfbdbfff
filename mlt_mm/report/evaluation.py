"""Follows one validation or test on every rank, and describes it as JSON values on rank 0."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from io import BytesIO
from numbers import Real
from typing import Any

import numpy as np
import torch
from mmengine.runner import Runner
from PIL import Image

from ..data.labels import get_metainfo
from ..engine.hooks.result_files import iterate_samples, load_rgb
from ..tasks import get_task
from ..tasks.error_analysis import THUMBNAIL_SIZE, ErrorAnalysis
from ..weights import unwrap_model


@contextmanager
def log_failure(runner: Runner, consequence: str) -> Iterator[None]:
    """Log an exception as a warning. A report must never end the job that it describes."""
    try:
        yield
    except Exception as error:
        runner.logger.warning(f"{consequence}: {type(error).__name__}: {error}")


class EvaluationRecorder:
    """Passes the outputs of the validation or test `loop` to the task's ErrorAnalysis."""

    def __init__(self, runner: Runner, loop: Any) -> None:
        self.runner = runner
        self.analysis: ErrorAnalysis | None = None
        with self._log_analysis_failure():
            self.dataset = loop.dataloader.dataset
            # A sampler pads the ranks to equal lengths. As in the metrics, the padding is not counted.
            self.remaining_count = len(range(runner.rank, len(self.dataset), runner.world_size))
            if create_analysis := get_task(runner.cfg).create_error_analysis:
                classes = list(map(str, get_metainfo(self.dataset).get("classes") or ()))
                self.analysis = create_analysis(classes, unwrap_model(runner.model), loop.evaluator.metrics)

    def add_outputs(self, outputs: Sequence[Any]) -> None:
        if analysis := self.analysis:
            self.analysis = None  # stays None after a failure, because partial counts would be wrong
            with self._log_analysis_failure():
                if samples := outputs[: self.remaining_count]:
                    self.remaining_count -= len(samples)
                    analysis.add_samples(samples)
                self.analysis = analysis

    def gather(self) -> None:
        """Merge the counts of all ranks on rank 0. Every rank must call it."""
        if self.runner.world_size == 1:
            return
        parts: list[Any] = [None] * self.runner.world_size
        part = self.analysis and (self.analysis.pair_counts, self.analysis.worst_samples)
        torch.distributed.gather_object(part, parts if self.runner.rank == 0 else None)
        if self.analysis and all(parts):
            for pair_counts, worst_samples in parts[1:]:
                self.analysis.merge(pair_counts, worst_samples)
        else:
            self.analysis = None

    def describe(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Return the scores, the confusion matrix and the worst images. Call it on rank 0, after `gather`."""
        description = {"image_count": len(self.dataset), "metrics": _select_numbers(metrics)}
        if metrics and self.analysis:  # a test set without labels may have placeholders, but no metrics
            with self._log_analysis_failure():
                description |= self._describe_errors(self.analysis)
        return description

    def _describe_errors(self, analysis: ErrorAnalysis) -> dict[str, Any]:
        if (scores := analysis.compute_scores(self.dataset)) is None:
            return {}
        label_counts = analysis.count_by_class()[1]
        classes = [
            {
                "name": name,
                "count": int(label_counts[label]),
                "scores": {title: values[label] for title, values in scores.columns.items()},
            }
            for label, name in enumerate(analysis.classes)
        ]
        worst_images = [
            {
                "path": sample.image_path,
                "error": sample.error,
                "labels": sample.label_text,
                "prediction": sample.prediction_text,
            }
            for sample in analysis.worst_samples
        ]
        return {
            "classes": classes,
            "confusion_matrix": {
                "names": [*analysis.classes, *filter(None, [scores.no_class_name])],
                "entries": sorted([*pair, count] for pair, count in analysis.pair_counts.items()),
            },
            "worst_images": worst_images,
            "display": {
                "score_maximum": scores.maximum,
                "score_description": scores.description,
                "ranking_description": analysis.ranking_description,
                "palette": scores.palette,
                "thumbnails": self._draw_worst_samples(analysis),
            },
        }

    def _draw_worst_samples(self, analysis: ErrorAnalysis) -> list[list[str]]:
        """Return the base64 JPEGs of each worst sample. One without an image file has none."""
        paths = {sample.image_path for sample in analysis.worst_samples} - {""}
        sources = {
            path: (leaf, index)
            for leaf, index, info in (iterate_samples(self.dataset) if paths else ())
            if (path := str(info.get("img_path"))) in paths
        }
        thumbnails: list[list[str]] = []
        for sample in analysis.worst_samples:
            thumbnails.append([])
            if source := sources.get(sample.image_path):
                with log_failure(self.runner, f"The report lacks the image {sample.image_path!r}"):
                    image = _create_thumbnail(load_rgb(*source))
                    thumbnails[-1] += map(_encode_jpeg, analysis.draw(image, sample))
        return thumbnails

    def _log_analysis_failure(self) -> AbstractContextManager[None]:
        return log_failure(self.runner, "The report lacks the scores of each class")


def _select_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the scalar `metrics` as floats. Others, such as a matrix, have no bounded size."""
    values = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()}
    return {name: float(value) for name, value in values.items() if isinstance(value, Real)}


def _create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    scale = THUMBNAIL_SIZE / max(height, width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, reducing_gap=2))


def _encode_jpeg(image: Image.Image) -> str:
    image.save(content := BytesIO(), "JPEG", quality=80)
    return base64.b64encode(content.getvalue()).decode()
