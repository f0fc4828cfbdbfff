"""The output files of a test: --out and --show-dir."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mmengine
import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmengine.evaluator import DumpResults
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.registry import METRICS
from mmengine.runner import Runner

from ...compat.rank_drawing import enable_drawing_on_all_ranks
from ...data.files import normalize_unicode
from ...data.labels import list_leaf_datasets
from ...tasks import get_task
from ...utils.atomic import replace_atomically, write_atomically
from ...utils.errors import UsageError


@METRICS.register_module()
class MLTDumpResults(DumpResults):
    """Writes its file atomically. `collector` names the task's metric that selects what to store."""

    def __init__(self, out_file_path: str, collector: str) -> None:
        super().__init__(out_file_path)
        self.collector = METRICS.build({"type": collector, "out_file_path": out_file_path})
        self.collector.results = self.results

    def process(self, data_batch: Any, predictions: Sequence[dict]) -> None:
        self.collector.process(data_batch, predictions)

    def compute_metrics(self, results: list) -> dict:
        with (
            replace_atomically(Path(self.out_file_path)) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            mmengine.dump(results, file, file_format="pkl")
        print_log(f"Saved the predictions to {self.out_file_path}", "current")
        return {}


@dataclass(frozen=True)
class ImageRecord:
    """The position of one image in its dataset, and the name of its output file."""

    dataset: Any
    index: int
    output_name: str  # relative to the output directory


def build_image_index(dataset: Any) -> dict[str, ImageRecord]:
    """Map each `img_path` of `dataset` to a record with a unique PNG name that keeps its subdirectories."""
    sources = {str(info.get("img_path", "")): (leaf, index) for leaf, index, info in iterate_samples(dataset)}
    if not sources or "" in sources:
        raise UsageError("--show-dir and --out DIR name their files by `img_path`, which this dataset lacks.")
    paths = [Path(os.path.abspath(path)) for path in sources]  # noqa: PTH100 (`resolve` would follow links)
    directories = {path.parent for path in paths}
    directories.update(filter(None, map(_get_image_directory, list_leaf_datasets(dataset))))
    root = os.path.commonpath(list(directories))
    names = _get_unique_names([path.relative_to(root) for path in paths])
    return {path: ImageRecord(*sources[path], name) for path, name in zip(sources, names, strict=True)}


def iterate_samples(dataset: Any) -> Iterator[tuple[Any, int, dict[str, Any]]]:
    """Yield (leaf dataset, index, data info) for each sample of `dataset`."""
    for leaf in list_leaf_datasets(dataset):
        for index in range(len(leaf)) if hasattr(leaf, "get_data_info") else ():
            yield leaf, index, leaf.get_data_info(index)


def _get_image_directory(dataset: Any) -> Path | None:
    prefixes = getattr(dataset, "data_prefix", {})
    prefix = prefixes.get("img_path") or prefixes.get("img")
    return Path(os.path.abspath(prefix)) if prefix else None  # noqa: PTH100


def _get_unique_names(paths: Sequence[Path]) -> list[str]:
    """Return a PNG name per path: `a.png` for `a.jpg`, unless that collides, even if case is ignored."""

    def normalize(name: object) -> str:
        return normalize_unicode(str(name)).casefold()

    counts = Counter(normalize(path.with_suffix(".png")) for path in paths)
    used_names, names = set(counts), []
    for path in paths:
        name, number = str(path.with_suffix(".png")), 1
        if counts[normalize(name)] > 1:
            name = f"{path}.png"
            while normalize(name) in used_names:
                name, number = f"{path}.{number}.png", number + 1
            used_names.add(normalize(name))
        names.append(name)
    return names


class ImageWriterHook(Hook):
    """Writes one PNG for each test image. Each rank writes the images that it tests."""

    def __init__(self, output_directory: Path, images: dict[str, ImageRecord]) -> None:
        self.output_directory = output_directory
        self.images = images

    def list_outputs(self) -> list[Path]:
        return [self.output_directory / image.output_name for image in self.images.values()]

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Sequence[Any]
    ) -> None:
        for sample in outputs:
            image = self.images[str(sample.img_path)]
            content = self.encode_png(runner, image, sample)
            write_atomically(self.output_directory / image.output_name, content, fsync=False)

    def encode_png(self, runner: Runner, image: ImageRecord, sample: Any) -> bytes:
        raise NotImplementedError


class LabelMapHook(ImageWriterHook):
    """Writes a segmentor's predicted label maps, for --out DIR."""

    def encode_png(self, runner: Runner, image: ImageRecord, sample: Any) -> bytes:
        return get_task(runner.cfg).encode_label_map(sample, image.dataset)


class VisualizationHook(ImageWriterHook):
    """Draws the predictions on each image, for --show-dir."""

    def __init__(
        self, output_directory: Path, images: dict[str, ImageRecord], draw: Callable[..., None]
    ) -> None:
        super().__init__(output_directory, images)
        self.draw = draw

    def before_test(self, runner: Runner) -> None:
        self.dataset_meta = runner.test_dataloader.dataset.metainfo

    def encode_png(self, runner: Runner, image: ImageRecord, sample: Any) -> bytes:
        with tempfile.TemporaryDirectory() as directory, enable_drawing_on_all_ranks():
            runner.visualizer.dataset_meta = self.dataset_meta  # its setter is master-only too
            file = Path(directory, "visualization.png")
            self.draw(runner.visualizer, load_rgb(image.dataset, image.index), sample, str(file))
            return file.read_bytes()


def load_rgb(dataset: Any, index: int) -> np.ndarray:
    """Load an image with the pipeline's loader, so that orientation and scaling match the model's input."""
    steps = dataset.pipeline.transforms
    loader = next((step for step in steps if isinstance(step, LoadImageFromFile)), LoadImageFromFile())
    pixels = np.atleast_3d(loader(dataset.get_data_info(index))["img"])
    channels = [2, 1, 0] if pixels.shape[2] >= 3 else [0, 0, 0]
    return np.ascontiguousarray(pixels[..., channels].clip(0, 255), np.uint8)
