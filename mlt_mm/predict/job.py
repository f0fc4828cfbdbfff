"""Predicts a list of files, writes their results, and shows the progress."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

from ..tasks.prediction import Failure, Prediction
from .outputs import InputFiles, ResultWriter
from .predictor import Point, Predictor
from .threads import THREAD_COUNT, map_in_threads
from .video import read_video_properties

T = TypeVar("T")


@dataclass
class PredictionJob:
    predictor: Predictor
    writer: ResultWriter
    attention: Point | None
    batch_size: int | None
    failure_counts: Counter[str] = field(default_factory=Counter)  # by "image" and "video"
    large_sources: dict[str, None] = field(default_factory=dict)  # an ordered set: the files that need tiles

    def run(self, files: InputFiles) -> Iterator[Failure]:
        """Write the results for the images, and then for the videos. Yield each failure as it occurs."""
        for kind, failures in (
            ("image", self._write_images(files.images) if files.images else ()),
            ("video", (self._write_video(name, path) for name, path in files.videos.items())),
        ):
            for failure in filter(None, failures):
                self.failure_counts[kind] += 1
                yield failure

    def _write_images(self, images: dict[str, str]) -> Iterable[Failure | None]:
        # `zip` would keep the previous result, and so a whole image, alive during the next forward pass.
        named_results = map(lambda name, result: (name, result), images, self._predict(images.values()))
        failures = map_in_threads(
            lambda pair: self.writer.write(*pair),
            named_results,
            THREAD_COUNT,
            yield_early=True,
            count_pixels=lambda pair: pair[1].pixel_count,
            max_pixels=self.predictor.max_pixels_in_flight,
        )
        return _wrap_with_progress_bar(failures, "Images", len(images))

    def _write_video(self, name: str, path: str) -> Failure | None:
        results: Iterable[Prediction | Failure] = self._predict([path])
        with suppress(Exception):  # `results` reports a file that cannot be opened
            results = _wrap_with_progress_bar(results, escape(name), read_video_properties(path).frame_count)
        return self.writer.write_video(name, path, results)

    def _predict(self, paths: Iterable[str]) -> Iterator[Prediction | Failure]:
        results = self.predictor.predict(paths, attention=self.attention, batch_size=self.batch_size)
        return map(self._record_size, results)

    def _record_size(self, result: Prediction | Failure) -> Prediction | Failure:
        if self.predictor.needs_tiles(result):
            self.large_sources[result.source] = None
        return result


def _wrap_with_progress_bar(items: Iterable[T], description: str, total: int | None) -> Iterable[T]:
    return track(items, description, total, console=Console(stderr=True, soft_wrap=True))
