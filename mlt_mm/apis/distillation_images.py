"""Selects the images of `--pretrained distill`: the training set, and --unlabeled without val and test."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log
from mmengine.registry import DATASETS
from mmengine.runner import Runner

from ..data.files import list_files
from ..data.labels import get_metainfo
from ..data.unlabelled import exclude_identical_files, exclude_related_images, list_image_paths
from ..data.validation.problems import collect_problems
from ..engine.hooks.result_files import iterate_samples
from ..tasks import get_task
from ..utils.config_tree import list_dataset_configs
from ..utils.errors import UsageError, format_count
from .config import load_config
from .options import StrPath, TrainOptions, expand_path
from .templates import resolve_template

_EVALUATION_DIRECTORY = re.compile(
    r"(?<![a-z])(val|valid|validation|test|testing)(?![a-z]).*/", re.IGNORECASE
)


def list_training_images(dataset: Any) -> list[str]:
    """Return the distinct image paths of the built training `dataset`."""
    paths = sorted(set(_iterate_paths(dataset, "img_path")))
    if not paths:
        raise UsageError("--pretrained distill reads each sample's `img_path`, which this dataset lacks.")
    return paths


def list_evaluation_configs(options: TrainOptions, train_dataset: Any) -> list[dict[str, Any]]:
    """Return the configs of the whole val and test sets, even with --no-validate. Every rank calls it."""
    # A template resolves as when it tests this run's checkpoint, so an automatic split is the same.
    meta = {"dataset_meta": get_metainfo(train_dataset)}
    datasets = []
    for loader_key, split in (("val_dataloader", None), ("test_dataloader", "test")):
        cfg, _ = load_config(options)
        with _ignore_missing_split():
            if "data_template" in cfg:
                resolve_template(
                    cfg, ["val"], None, None, eval_split=split, checkpoint="This run", checkpoint_meta=meta
                )
            datasets += list_dataset_configs(get_task(cfg).override_components(cfg, cfg.get(loader_key)))
    return [{**dataset, "pipeline": [], "indices": None} for dataset in datasets]


def select_unlabeled_images(
    directory: StrPath, runner: Runner, evaluation_configs: list[dict[str, Any]]
) -> list[str]:
    """Return the images under `directory` that are not in the dataset, nor related to a val or test image."""
    training_files = set(_iterate_paths(runner.train_dataloader.dataset, "_path"))  # including masks
    evaluation_files = set(_iterate_evaluation_directories(runner.cfg)) - training_files
    if runner.val_loop is not None:
        evaluation_files.update(_iterate_paths(runner.val_dataloader.dataset, "_path"))
    for dataset_config in evaluation_configs:
        with _ignore_missing_split():
            evaluation_files.update(_iterate_paths(DATASETS.build(dataset_config), "_path"))
    paths = list_image_paths(expand_path(directory).absolute(), "--unlabeled")
    unrelated_paths = exclude_related_images(paths, evaluation_files)
    new_paths = exclude_identical_files(unrelated_paths, training_files)
    print_log(
        f"--unlabeled {directory} adds {format_count(len(new_paths), 'image')}. Excluded: "
        f"{len(paths) - len(unrelated_paths)} that match a validation or test file by content or name, and "
        f"{len(unrelated_paths) - len(new_paths)} that the training set has.",
        "current",
    )
    return new_paths


@contextmanager
def _ignore_missing_split() -> Iterator[None]:
    """Skip a split that is not on disk. Only the file names are needed, so invalid labels are accepted."""
    with suppress(UsageError, FileNotFoundError), collect_problems(), redirect_stdout(io.StringIO()):
        yield


def _iterate_evaluation_directories(cfg: Config) -> Iterator[str]:
    """Yield the images in directories such as test/ or val2017/. Without labels, no dataset lists them."""
    roots = {dataset.get("data_root") for dataset in list_dataset_configs(cfg.train_dataloader)}
    for root in filter(None, roots):
        path = Path(root).absolute()
        directory = path.parent if path.is_file() else path  # --data-root can be a data.yaml
        yield from (
            f"{directory}/{file}" for file in list_files(directory) if _EVALUATION_DIRECTORY.search(file)
        )


def _iterate_paths(dataset: Any, key_suffix: str) -> Iterator[str]:
    for _, _, info in iterate_samples(dataset):
        for key, path in info.items():
            if key.endswith(key_suffix) and isinstance(path, str | Path):
                yield str(path) if "://" in str(path) else str(Path(path).absolute())
