"""Dataset validation: read every sample of a config's datasets, and report all problems together."""

import io
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS, init_default_scope
from rich.console import Console
from rich.progress import Progress

from ..config.overrides.verification import verify_options
from ..data.labels import get_metainfo, list_leaf_datasets
from ..data.paths import list_dataset_directories
from ..data.readers import list_readers
from ..data.validation.duplicates import check_duplicates
from ..data.validation.labels import check_num_classes, check_same_labels
from ..data.validation.non_empty import check_has_targets
from ..data.validation.paths import check_data_paths
from ..data.validation.problems import collect_problems, report_problems
from ..data.validation.samples import InspectionResult, find_label_problems, inspect_in_parallel
from ..engine.batch_size import get_batch_sizes
from ..engine.hooks.result_files import iterate_samples
from ..engine.repeated_warnings import share_warnings
from ..engine.run_outputs import list_input_files
from ..tasks import get_task
from ..tasks.base import Task
from ..utils.errors import UsageError
from ..utils.output_policy import (
    check_outputs,
    check_outside_datasets,
    is_tracked_output,
    write_tracked_output,
)
from ..utils.resources import count_cores
from .config import load_config
from .dataset_report import draw_sample_grid, format_class_distribution
from .options import CheckDataOptions, ConfigSource, StrPath, convert_path
from .process_state import isolate_process_state
from .templates import resolve_template


class DatasetError(UsageError):
    """A template cannot be resolved from the data. `problems` lists the findings that may be the cause."""

    def __init__(self, message: str, problems: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)


@dataclass(frozen=True)
class DatasetReport:
    problems: list[str]  # empty if the data is valid
    classes: tuple[str, ...]
    class_counts: dict[str, Counter[int]]  # by split, then by label index; unreadable splits are absent
    count_unit: str  # what `class_counts` counts: "images", "objects" or "pixels"
    has_image_level_labels: bool  # if so, class frequencies are relative to `image_counts`
    image_counts: dict[str, int]  # by split
    samples_path: Path | None  # a grid of augmented training samples; None if there are problems

    @property
    def missing_classes(self) -> list[str]:
        """The classes that have no training example."""
        if "train" not in self.class_counts:
            return []
        return [name for label, name in enumerate(self.classes) if not self.class_counts["train"][label]]

    def format_class_counts(self) -> str:
        """Return `class_counts` as a text table."""
        # A multi-label image counts for several classes, so the sum of the counts is not the image count.
        totals = self.image_counts if self.has_image_level_labels else None
        return format_class_distribution(self.classes, self.class_counts, totals)


def check_dataset(
    config: ConfigSource,
    *,
    work_dir: StrPath | None = None,
    data_root: StrPath | None = None,
    classes: Sequence[str] | StrPath | None = None,
    ignore_index: int | None = None,
    exif: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> DatasetReport:
    """Read the whole training and validation sets, as `mlt-mm check_data` does, and report their problems.

    The arguments that are not listed here are those of `train_model`.

    Args:
        work_dir: The directory for samples.jpg, which is written if there are no problems.
        overwrite: Replace a samples.jpg that this function did not write.
        workers: The number of processes that read the files. The default is one per CPU core.

    Raises:
        UsageError: An argument or the config is invalid.
        DatasetError: The data is so incomplete that a template cannot be resolved from it.
    """
    options = CheckDataOptions(**locals())
    with isolate_process_state():
        share_warnings(MMLogger.get_current_instance())
        return _create_report(options)


def build_checked_dataset(cfg: Config, split: str) -> Any:
    """Build the dataset of `split` with the validating components, and check its paths and class count."""
    check_data_paths(cfg, split)
    init_default_scope(cfg.get("default_scope", "mmengine"))
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        dataset = DATASETS.build(get_task(cfg).override_components(cfg, cfg[f"{split}_dataloader"].dataset))
    check_num_classes(cfg, dataset)
    return dataset


def _create_report(options: CheckDataOptions) -> DatasetReport:
    worker_count = count_cores() if options.workers is None else max(options.workers, 0)
    datasets, class_counts = {}, {}
    with collect_problems() as problems:
        cfg = _resolve_config(options, problems)
        task = get_task(cfg)
        for split in _list_splits(cfg):
            with _report_errors_as_problems():
                dataset = build_checked_dataset(cfg, split)
                check_has_targets(dataset)
                datasets[split] = dataset
        samples_path = Path(cfg.work_dir, "samples.jpg")
        _check_samples_path(cfg, samples_path, datasets.values(), options.overwrite)
        for split, dataset in datasets.items():
            with _report_errors_as_problems():
                class_counts[split] = _inspect_dataset(dataset, split, task, worker_count)
        if len(datasets) == 2:
            check_same_labels(
                get_metainfo(datasets["train"]), get_metainfo(datasets["val"]), ("train", "val")
            )
        check_duplicates(cfg, datasets.get("train"), datasets.get("val"), is_exhaustive=True)

    classes = next((get_metainfo(dataset).get("classes") for dataset in datasets.values()), None) or ()
    if not problems:
        write_tracked_output(samples_path, draw_sample_grid(datasets["train"], classes, task))
    return DatasetReport(
        problems=list(dict.fromkeys(problems)),
        classes=tuple(classes),
        class_counts=class_counts,
        count_unit=task.count_unit.lower(),
        has_image_level_labels=task.has_image_level_labels,
        image_counts={split: sum(map(len, list_leaf_datasets(datasets[split]))) for split in class_counts},
        samples_path=None if problems else samples_path,
    )


def _resolve_config(options: CheckDataOptions, problems: Sequence[str]) -> Config:
    """Load the config and resolve its template, which appends to `problems`."""
    cfg, _ = load_config(options)
    cfg.check_data = True  # the verification below therefore rejects check_data=False
    verify_options(dict(cfg.items()), options.overrides, convert_path(options.data_root))
    init_default_scope(cfg.get("default_scope", "mmengine"))
    if not cfg.get("train_dataloader"):
        raise UsageError(
            f"{options.config_name} has no train_dataloader. Pass the config that you will train."
        )
    total_batch_size = get_batch_sizes(cfg, 1).total
    try:
        resolve_template(
            cfg,
            _list_splits(cfg),
            options.class_arguments,
            options.ignore_index,
            total_batch=total_batch_size,
        )
    except UsageError as error:
        raise DatasetError(str(error), problems) from error
    return cfg


def _list_splits(cfg: Config) -> list[str]:
    return [split for split in ("train", "val") if cfg.get(f"{split}_dataloader")]


@contextmanager
def _report_errors_as_problems() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        report_problems([str(error)])


def _check_samples_path(cfg: Config, path: Path, datasets: Iterable[Any], overwrite: bool) -> None:
    check_outside_datasets([path], list_dataset_directories(cfg))
    # An unmodified output of an earlier run cannot be a dataset image, so no `stat` of each is needed.
    samples = () if is_tracked_output(path) else chain.from_iterable(map(iterate_samples, datasets))
    image_paths = (info.get("img_path", "") for _, _, info in samples)
    check_outputs([path], chain(list_input_files(cfg), image_paths), overwrite)


def _inspect_dataset(dataset: Any, split: str, task: Task, worker_count: int) -> Counter[int]:
    """Read every sample of `dataset`, report its problems, and return the count of each label."""
    label_counts: Counter[int] = Counter()
    for leaf in list_leaf_datasets(dataset):
        if not list_readers(leaf):
            raise UsageError(
                f"The {split} pipeline has no LoadImageFromFile, so its files cannot be checked."
            )
        result = InspectionResult()
        # No refresh thread, because the workers are about to fork.
        with Progress(console=Console(file=sys.stderr), auto_refresh=False) as progress:
            task_id = progress.add_task(f"{split}: {len(leaf):,} images", total=len(leaf))
            for chunk in inspect_in_parallel(leaf, worker_count, task.count_labels):
                result.add(chunk)
                progress.update(task_id, advance=chunk.image_count, refresh=True)
        report_problems(result.problems + find_label_problems(leaf, result, split == "train"))
        label_counts.update(result.label_counts)
    return label_counts
