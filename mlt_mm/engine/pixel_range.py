"""Resolution of `pixel_range`: explicit, stored in a checkpoint, or measured on the training set."""

import io
import logging
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout, suppress
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.logging import print_log
from mmengine.registry import DATASETS, DefaultScope

from ..checkpoint.format import get_meta
from ..checkpoint.stored_config import parse_config_leniently
from ..data.files import IMAGE_EXTENSIONS, is_system_file, read_bytes
from ..data.images import LoadImageFromFile, decode_high_bit_depth, has_high_bit_depth
from ..data.scaling import (
    EIGHT_BIT,
    RANGE_REMEDY,
    PixelRange,
    ValueSummary,
    derive_min_level_count,
    describe_contrast_loss,
    measure_pixel_range,
    parse_pixel_range,
    summarize_values,
)
from ..data.validation.problems import collect_problems, report_problems
from ..tasks import get_task
from ..utils.config_tree import list_dataset_configs, walk_dicts
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError

# The config entry with the fewest levels that an image may span after scaling, derived from the training set.
MIN_LEVELS_KEY = "pixel_range_min_levels"

_LOADER_TYPE = f"{LoadImageFromFile.__module__}.{LoadImageFromFile.__name__}"
_HIGH_BIT_DEPTH_EXTENSIONS = (".png", ".tif", ".tiff", ".pgm", ".ppm")
_MAX_PROBED_FILES = 2000
_MAX_PROBED_FILES_PER_DIRECTORY = 200
_MAX_MEASURED_IMAGES = 200
_MAX_MEASURED_VALUES = 1_000_000_000
_MAX_CONTRAST_LOSS_FRACTION = 0.25  # of a dataset's images

# An image's path, its loader's range, and its statistics.
_ImageSummary = tuple[str, tuple[float, float], ValueSummary]


def resolve_pixel_range(cfg: Config, checkpoint: Any) -> None:
    """Set the explicit range, else that of the `checkpoint` to test or resume, else the measured one.

    Then report the datasets that lose contrast with that range.
    """
    explicit_range = get_explicit_pixel_range(cfg)
    if not find_image_loaders(cfg):
        if explicit_range:
            raise UsageError(
                "pixel_range is applied by LoadImageFromFile when it converts to 8 bits, and no pipeline of "
                "this config has such a step. Remove pixel_range."
            )
    elif checkpoint is not None:
        _apply_checkpoint_range(cfg, checkpoint)
        _check_split(cfg, "val" if cfg.get("resume") else "test")
    else:
        set_pixel_range(cfg, explicit_range or run_on_rank_zero(lambda: measure_training_images(cfg)))
        cfg.pop(MIN_LEVELS_KEY, None)
        if images := run_on_rank_zero(lambda: _summarize_split(cfg, "train")):
            level_counts = [summary.count_levels(pixel_range) for _, pixel_range, summary in images]
            cfg[MIN_LEVELS_KEY] = derive_min_level_count(level_counts)
            _report_contrast_loss(cfg, "train", images)
        _check_split(cfg, "val")


def get_explicit_pixel_range(config: Mapping[str, Any] | Config) -> PixelRange:
    """Return the (low, high) that the top-level key or else a loader sets, or None."""
    nodes: list[Any] = [config, *find_image_loaders(config)]
    ranges = (parse_pixel_range(node.get("pixel_range")) for node in nodes)
    return next((value for value in ranges if isinstance(value, tuple)), None)


def merge_stored_pixel_range(config: dict[str, Any], checkpoint: Any) -> dict[str, Any]:
    """Return a copy of `config` with the checkpoint's pixel_range, unless `config` sets one."""
    config = deepcopy(config)
    _apply_checkpoint_range(config, checkpoint)
    return config


def set_pixel_range(config: dict[str, Any] | Config, pixel_range: PixelRange) -> None:
    """Write a range into the loaders too, so that the toolboxes' own tools apply it to the dumped config."""
    if pixel_range is None:
        config.pop("pixel_range", None)
        return
    config["pixel_range"] = pixel_range
    if isinstance(pixel_range, tuple):
        loaders = find_image_loaders(config)
        # Ranges that differ between loaders, as for two sensors, are deliberate.
        are_distinct = (
            len({parse_pixel_range(loader.get("pixel_range")) for loader in loaders} - {None, EIGHT_BIT}) > 1
        )
        for loader in loaders:
            # A pure-Python config contains classes, and is dumped with their dotted names.
            loader["type"] = _LOADER_TYPE if isinstance(loader["type"], str) else LoadImageFromFile
            loader["pixel_range"] = (are_distinct and loader.get("pixel_range")) or pixel_range


def find_image_loaders(config: Mapping[str, Any] | Config) -> list[dict[str, Any]]:
    """Return the configs of the LoadImageFromFile steps, mmcv's or this package's, that convert to 8 bits."""
    return [
        node
        for node in walk_dicts([value for _, value in config.items()])
        if _is_image_loader(node.get("type"))
        and node.get("color_type") != "unchanged"
        and node.get("imdecode_backend") != "tifffile"
    ]


def measure_training_images(cfg: Config) -> PixelRange:
    """Return the range of a seeded sample of the training images, or EIGHT_BIT if all of it has 8 bits."""
    samples: list[tuple[str, Any]] = []
    for dataset in list_dataset_configs(cfg.get("train_dataloader")):
        if _can_have_high_bit_depth(dataset):
            samples += _sample_image_paths(cfg, dataset)
    random.Random(0).shuffle(samples)
    pixel_range = measure_pixel_range(
        pixels for _, pixels in islice(_decode_samples(samples), _MAX_MEASURED_IMAGES)
    )
    if pixel_range:
        print_log(
            f"The training images have more than 8 bits. pixel_range=({pixel_range[0]:g}, "
            f"{pixel_range[1]:g}) is measured on them, and scaled to 0 to 255."
        )
    return pixel_range or EIGHT_BIT


def _apply_checkpoint_range(config: dict[str, Any] | Config, checkpoint: Any) -> None:
    """Apply the checkpoint's range and its level threshold, which is invalid for any other range."""
    explicit_range = get_explicit_pixel_range(config)
    stored_range = parse_pixel_range(_read_stored_entry(checkpoint, "pixel_range"))
    min_level_count = _read_stored_entry(checkpoint, MIN_LEVELS_KEY)
    set_pixel_range(config, explicit_range or stored_range)
    if explicit_range not in (None, stored_range):
        config.pop(MIN_LEVELS_KEY, None)
    elif min_level_count is not None and (not explicit_range or config.get("resume")):
        config[MIN_LEVELS_KEY] = min_level_count


def _read_stored_entry(checkpoint: Any, key: str) -> Any:
    """Return the top-level entry `key` of the config in `checkpoint`, or None if it is unreadable."""
    with suppress(SyntaxError, TypeError, ValueError):
        return parse_config_leniently(get_meta(checkpoint).get("cfg", "")).get(key)
    return None


def _check_split(cfg: Config, split: str) -> None:
    if isinstance(cfg.get("pixel_range"), tuple):
        _report_contrast_loss(cfg, split, run_on_rank_zero(lambda: _summarize_split(cfg, split)))


def _summarize_split(cfg: Config, split: str) -> list[_ImageSummary]:
    """Summarize a seeded sample of the images that a (low, high) range scales."""
    images = []
    datasets = list_dataset_configs(cfg.get(f"{split}_dataloader"))
    for dataset in datasets:
        pixel_range = get_explicit_pixel_range(dataset)
        if isinstance(pixel_range, tuple) and _can_have_high_bit_depth(dataset):
            decoded = _decode_samples(_sample_image_paths(cfg, dataset))
            for path, pixels in islice(decoded, _MAX_MEASURED_IMAGES // len(datasets) + 1):
                if summary := summarize_values(pixels):
                    images.append((path, pixel_range, summary))
    return images


def _report_contrast_loss(cfg: Config, split: str, images: list[_ImageSummary]) -> None:
    """Report `images` that lose contrast. A few are only logged: valid data has dark or flat frames."""
    messages = [
        message
        for path, pixel_range, summary in images
        if (message := describe_contrast_loss(summary, pixel_range, cfg.get(MIN_LEVELS_KEY, 0), path))
    ]
    if not messages:
        return
    message = f"Contrast is lost in {len(messages)} of {len(images)} sampled {split} images. {messages[0]}"
    max_outlier_count = max(_MAX_CONTRAST_LOSS_FRACTION * len(images), min(len(images) - 1, 1))
    if len(messages) > max_outlier_count and cfg.get("check_data", True):
        report_problems([f"{message} {RANGE_REMEDY}"])
    else:
        print_log(f"{message} Such images are scaled and clipped like the others.", level=logging.WARNING)


def _is_image_loader(loader_type: Any) -> bool:
    if isinstance(loader_type, type):
        return loader_type.__name__ == "LoadImageFromFile" and issubclass(LoadImageFromFile, loader_type)
    package, _, name = str(loader_type).rpartition(".")
    known_packages = ("", "mmengine", "mmcv", "mmpretrain", "mmdet", "mmseg", "mlt_mm")
    return name == "LoadImageFromFile" and package.partition(".")[0] in known_packages


def _can_have_high_bit_depth(dataset: Mapping[str, Any]) -> bool:
    """Probe headers in the image directory, so that a large 8-bit dataset is not built a second time."""
    prefix = dataset.get("data_prefix") or ""
    if isinstance(prefix, Mapping):
        prefix = prefix.get("img_path") or prefix.get("img") or ""
    directory = os.path.join(dataset.get("data_root") or "", prefix)  # noqa: PTH118  (keeps "" empty)
    paths = list(islice(_iterate_image_paths(directory), _MAX_PROBED_FILES))
    for path in paths:
        if path.suffix.lower() in _HIGH_BIT_DEPTH_EXTENSIONS:
            with suppress(Exception), path.open("rb") as file:  # the data checks report a corrupt file
                if has_high_bit_depth(file):
                    return True
    return not paths


def _iterate_image_paths(directory: str) -> Iterator[Path]:
    visited_directories = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not is_system_file(name))
        names = sorted(name for name in names if name.lower().endswith(IMAGE_EXTENSIONS))
        stride = len(names) // _MAX_PROBED_FILES_PER_DIRECTORY + 1
        yield from (Path(parent, name) for name in names[::stride])


def _sample_image_paths(cfg: Config, dataset_config: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return (path, backend_args) pairs. A dataset that fails to build is reported by the job's own build."""
    backend_args = next((loader.get("backend_args") for loader in find_image_loaders(dataset_config)), None)
    with (
        suppress(Exception),
        collect_problems(),
        redirect_stdout(io.StringIO()),  # pycocotools' progress
        DefaultScope.overwrite_default_scope(cfg.get("default_scope")),
    ):
        dataset = DATASETS.build(get_task(cfg).override_components(cfg, {**dataset_config, "pipeline": []}))
        indices = random.Random(0).sample(range(len(dataset)), min(len(dataset), _MAX_PROBED_FILES))
        return [(str(dataset.get_data_info(index)["img_path"]), backend_args) for index in indices]
    return []


def _decode_samples(samples: list[tuple[str, Any]]) -> Iterator[tuple[str, np.ndarray]]:
    value_count = 0
    for path, backend_args in samples:
        if value_count < _MAX_MEASURED_VALUES and not path.lower().endswith((".jpg", ".jpeg")):
            with suppress(UsageError):  # the data checks report a corrupt file
                if (pixels := decode_high_bit_depth(read_bytes(path, backend_args), path)) is not None:
                    value_count += pixels.size
                    yield path, pixels
