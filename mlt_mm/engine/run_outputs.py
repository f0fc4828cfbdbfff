"""The output policy, applied to the files that a config reads and writes."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier

from ..checkpoint.pretrained_sources import PRETRAINED_SOURCE_KEYS
from ..data.paths import list_data_paths, list_dataset_directories
from ..utils.config_tree import walk_dicts
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError
from ..utils.output_policy import check_outputs, check_outside_datasets
from .hooks.result_files import iterate_samples

_FILE_KEYS = ("load_from", *PRETRAINED_SOURCE_KEYS, "weights", "ann_file")
# What mmdet's COCO metrics append to `outfile_prefix`.
_RESULT_SUFFIXES = (".bbox.json", ".segm.json", ".gt.json", ".panoptic.json")


def list_config_files(cfg: Config) -> list[Path]:
    """Return the config file and its base configs, whose absolute paths are lines of `cfg.text`."""
    paths = [line for line in cfg.text.splitlines() if line.startswith("/")]
    return [Path(path) for path in (cfg.filename, *paths) if path]


def list_input_files(cfg: Config) -> list[Path]:
    """Return the config, weight and annotation files that `cfg` reads, without the sample files."""
    values = [node.get(key) for node in walk_dicts(dict(cfg.items())) for key in _FILE_KEYS]
    configured_paths = [Path(value) for value in values if value and isinstance(value, str | Path)]
    return [*list_config_files(cfg), *configured_paths, *list_data_paths(cfg)]


def check_image_outputs(cfg: Config, dataset: Any, outputs: Sequence[Path], overwrite: bool) -> None:
    """Apply the output policy to `outputs`, which every rank writes.

    It ends with a barrier, so that no rank writes before all have checked.
    """
    check_outside_datasets(outputs, list_dataset_directories(cfg))
    check_outputs(outputs, chain(list_input_files(cfg), _iterate_sample_files(dataset)), overwrite)
    barrier()


def check_validation_outputs(cfg: Config, dataset: Any, overwrite: bool) -> None:
    """Apply the output policy to the files that `val_evaluator` writes for `dataset`."""
    evaluator = cfg.get("val_evaluator")
    files = list_evaluator_files(evaluator)
    run_on_rank_zero(lambda: check_outputs(files, list_input_files(cfg), overwrite))
    check_image_outputs(cfg, dataset, list_evaluator_images(evaluator, dataset), overwrite)


def list_evaluator_files(evaluator: Any) -> list[Path]:
    """Return the result files that the metrics in the `evaluator` config write."""
    files = []
    for metric in walk_dicts(evaluator):
        if prefix := metric.get("outfile_prefix"):
            files += [Path(f"{prefix}{suffix}") for suffix in _RESULT_SUFFIXES]
        if path := metric.get("out_file_path"):
            files.append(Path(path))
    return files


def list_evaluator_images(evaluator: Any, dataset: Any) -> list[Path]:
    """Return the label maps that mmseg's metrics write directly into their `output_dir`."""
    directories = [Path(metric["output_dir"]) for metric in walk_dicts(evaluator) if metric.get("output_dir")]
    paths_by_stem: dict[str, str] = {}
    for _, _, info in iterate_samples(dataset) if directories else ():
        path = info.get("img_path", "")
        if (other_path := paths_by_stem.setdefault(Path(path).stem, path)) != path:
            raise UsageError(
                f"The evaluator's output_dir would store the predictions for {other_path} and {path} in one "
                "file. Remove output_dir from the config, and run tools/test.py with --out DIR."
            )
    return [directory / f"{stem}.png" for directory in directories for stem in paths_by_stem]


def _iterate_sample_files(dataset: Any) -> Iterator[str]:
    for _, _, info in iterate_samples(dataset):
        yield from (value for key, value in info.items() if key.endswith("_path") and isinstance(value, str))
