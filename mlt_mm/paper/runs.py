"""Validating that a work directory reproduces a row of the paper's tables, and reading its scores."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from ..checkpoint.format import get_meta
from ..checkpoint.pretrained_sources import list_backbone_configs, list_pretrained_sources
from ..checkpoint.reading import read_checkpoint
from ..engine.work_dir import SMOKE_TEST_DIRECTORY
from ..utils.config_tree import get_type_name, list_dataset_configs
from ..utils.errors import UsageError
from .launches import Launch, find_work_dirs, read_launches
from .settings import Settings, compare_evaluation_settings, compare_training_settings
from .shipped import load_shipped_config
from .table_specs import DATASETS, PUBLISHED, SCRATCH, TABLES, find_row

# The prefixes of the two reasons that resuming resolves. Each is reported only if there is no other reason.
UNFINISHED_PREFIX = "training is unfinished"
UNSCORED_PREFIX = "there is no score"


@dataclass(frozen=True)
class RunValidationResult:
    """If `reasons` is not empty, the run is not a reproduction and the fields after it are empty."""

    work_dir: Path
    config: str | None
    reasons: tuple[str, ...]
    scores: dict[str, float] = field(default_factory=dict)  # in percent
    losses: dict[int, float] = field(default_factory=dict)  # by iteration
    epoch_length: int | None = None  # in iterations; None for an iteration-based run
    metadata: dict[str, str] = field(default_factory=dict)  # by column heading, such as "Seed"


def judge(work_dir: Path, config: str | None = None) -> RunValidationResult:
    """Validate `work_dir` as a finished run of the row with `config`, by default the most similar row."""
    if config:
        find_row(config)  # raises for an unknown name
    try:
        launches = read_launches(work_dir)
        if not (training_launches := select_last_run(launches)):
            return RunValidationResult(work_dir, config, ("there is no training log",))
        config = config or find_most_similar_config(training_launches[-1].cfg)
        return _RunValidator(work_dir, training_launches, config).validate(launches)
    except UsageError as error:  # an unreadable file
        return RunValidationResult(work_dir, config, (str(error),))


def validate_work_dirs(paths: Sequence[Path]) -> list[RunValidationResult]:
    """Validate every work directory in or below `paths`. A copy of an earlier run is invalid."""
    work_dirs = {work_dir.resolve(): work_dir for path in paths for work_dir in find_work_dirs(path)}
    results = []
    originals: dict[tuple, RunValidationResult] = {}
    for result in map(judge, work_dirs.values()):
        identity = (result.config, result.metadata.get("Seed"), *result.losses.items())
        if result.reasons or originals.setdefault(identity, result) is result:
            results.append(result)
        else:
            reason = f"the run is a copy of {originals[identity].work_dir}"
            results.append(RunValidationResult(result.work_dir, result.config, (reason,)))
    return results


def get_final_checkpoint_name(cfg: Settings) -> str:
    train_cfg = cfg["train_cfg"]
    if train_cfg.get("max_epochs"):
        return f"epoch_{train_cfg['max_epochs']}.pth"
    return f"iter_{train_cfg['max_iters']}.pth"


def select_last_run(launches: Sequence[Launch]) -> list[Launch]:
    """Return the last training launch that started at iteration 0, and the launches that resumed it."""
    training_launches = [launch for launch in launches if launch.has_trained]
    start_indices = [
        index for index, launch in enumerate(training_launches) if not launch.record.start_iteration
    ]
    return training_launches[max(start_indices, default=0) :]


def find_most_similar_config(cfg: Settings) -> str:
    def compute_distance(config: str) -> tuple[bool, bool, int]:
        row_cfg = load_shipped_config(config)
        is_other_dataset = _get_dataset_types(cfg) != _get_dataset_types(row_cfg)
        is_other_backbone = _get_backbone_type(cfg) != _get_backbone_type(row_cfg)
        return is_other_dataset, is_other_backbone, len(compare_training_settings(cfg, row_cfg))

    # Load only the configs of the run's toolbox, because the others may not be installed.
    datasets = [name for name, dataset in DATASETS.items() if dataset.scope == cfg.get("default_scope")]
    tables = [table for table in TABLES.values() if table.dataset in (datasets or ["imagenet"])]
    return min((row.config for table in tables for row in table.rows if row.config), key=compute_distance)


def is_checkpoint_from_run(launch: Launch, work_dir: Path) -> bool:
    """Compare with the paths at the time of `launch` too, because the work directory may have moved."""
    checkpoint = launch.record.loaded_checkpoint
    if not checkpoint:  # mmengine's own --resume loads the last checkpoint of the work directory
        return True
    original_work_dir = Path(os.path.normpath(launch.cfg.get("work_dir", "")))
    run_directories = [original_work_dir, work_dir.resolve()]
    if out_dir := ((launch.cfg.get("default_hooks") or {}).get("checkpoint") or {}).get("out_dir"):
        run_directories.append(Path(out_dir, original_work_dir.name))
    checkpoint_directory = Path(os.path.normpath(checkpoint)).parent
    return any(_can_be_same_path(checkpoint_directory, directory) for directory in run_directories)


def check_evaluation_set(launch: Launch, dataset_name: str) -> str | None:
    """Return a message if the batch count shows that `launch` did not evaluate the whole official set."""
    total_batch_size = max(launch.record.world_size, 1) * launch.get_batch_size(launch.evaluation_split)
    expected = math.ceil(DATASETS[dataset_name].image_counts["val"] / total_batch_size)
    if (actual := launch.record.batch_counts.get(launch.evaluation_split)) == expected:
        return None
    return f"the evaluation set has {actual} batches, but {dataset_name} val has {expected}"


def _get_dataset_types(cfg: Settings) -> set[str]:
    return set(map(get_type_name, list_dataset_configs(cfg.get("train_dataloader"))))


def _get_backbone_type(cfg: Settings) -> str | None:
    return ((cfg.get("model") or {}).get("backbone") or {}).get("type")


class _RunValidator:
    """Compares `launches`, the training launches of one run, with the row that uses `config`."""

    def __init__(self, work_dir: Path, launches: Sequence[Launch], config: str) -> None:
        self.work_dir, self.launches, self.config = work_dir, launches, config
        table, self.row = find_row(config)
        self.dataset_name, self.dataset = table.dataset, DATASETS[table.dataset]
        self.row_cfg = load_shipped_config(config)
        self.total_batch_size: int = self.row_cfg["total_batch"]["size"]
        self.final_checkpoint_name = get_final_checkpoint_name(self.row_cfg)
        self.max_epochs: int | None = self.row_cfg["train_cfg"].get("max_epochs")
        self.epoch_length: int | None = None
        if self.max_epochs:
            self.epoch_length = math.ceil(self.dataset.image_counts["train"] / self.total_batch_size)
            self.max_iterations = self.max_epochs * self.epoch_length
        else:
            self.max_iterations = self.row_cfg["train_cfg"]["max_iters"]

    def validate(self, all_launches: Sequence[Launch]) -> RunValidationResult:
        """Validate training, then find the final scores in `all_launches`, which include the tests."""
        if reasons := self.find_training_problems():
            return RunValidationResult(self.work_dir, self.config, reasons)
        # Scores from before the launch that ran the last iteration belong to other weights.
        final_launch = next(
            launch
            for launch in reversed(self.launches)
            if launch.record.start_iteration < self.max_iterations
        )
        for launch in all_launches[all_launches.index(final_launch) :]:
            scores = self._get_final_scores(launch)
            if scores and not (reasons := tuple(self._check_evaluation(launch))):
                losses, metadata = self._merge_losses(), self._get_metadata()
                return RunValidationResult(
                    self.work_dir, self.config, (), scores, losses, self.epoch_length, metadata
                )
        unscored_reason = (
            f"{UNSCORED_PREFIX} for {self.final_checkpoint_name}: "
            "run tools/test.py on that checkpoint with this --work-dir"
        )
        return RunValidationResult(self.work_dir, self.config, reasons or (unscored_reason,))

    def find_training_problems(self) -> tuple[str, ...]:
        """Return the messages of the first check that fails. Each check assumes that earlier ones passed."""
        if Path(self.launches[0].cfg.get("work_dir", "")).name == SMOKE_TEST_DIRECTORY:
            return ("the run is a smoke test",)
        for check in (
            self._check_settings,
            self._check_training_set,
            self._check_continuity,
            self._check_pretrained_weights,
            self._check_completion,  # last, because only its problem is resolved by resuming
        ):
            if problems := tuple(dict.fromkeys(check())):
                return problems
        return ()

    def _check_settings(self) -> Iterator[str]:
        for launch in self.launches:
            yield from compare_training_settings(launch.cfg, self.row_cfg)
            total_batch_size = launch.total_batch_size
            auto_scale_lr = launch.cfg.get("auto_scale_lr") or {}
            if not launch.record.world_size:
                yield f"the .log file in {launch.log_dir.name} is missing or truncated"
            elif total_batch_size != self.total_batch_size:
                yield f"the total batch size is {total_batch_size}, but the row uses {self.total_batch_size}"
            elif auto_scale_lr.get("enable") and auto_scale_lr.get("base_batch_size") != total_batch_size:
                yield "auto_scale_lr changed the learning rate"

    def _check_training_set(self) -> Iterator[str]:
        """Compare batch counts, because a config specifies only the path of the dataset."""
        batch_counts = [launch.record.batch_counts.get("train") for launch in self.launches]
        checkpoint_path = self.work_dir / self.final_checkpoint_name
        if self.max_epochs:
            if not any(batch_counts) and any(launch.losses for launch in self.launches):
                yield "the .log files do not show the length of an epoch"
        elif batch_counts[-1] is None and checkpoint_path.is_file():
            # The log text of an iteration-based run lacks the count, but its checkpoint has it.
            batch_counts[-1] = get_meta(read_checkpoint(checkpoint_path)).get("epoch_length")
        image_count = self.dataset.image_counts["train"]
        for launch, actual in zip(self.launches, batch_counts, strict=True):
            # The sampler of an iteration-based run has the length of the whole dataset on every rank.
            expected = self.epoch_length or math.ceil(image_count / launch.get_batch_size("train"))
            if actual not in (None, expected):
                yield f"the training set has {actual} batches, but {self.dataset_name} has {expected}"

    def _check_continuity(self) -> Iterator[str]:
        if first_start := self.launches[0].record.start_iteration:
            yield f"the logs of the first {first_start} iterations are missing from the work directory"
        for previous, launch in pairwise(self.launches):
            end, start = self._get_last_iteration(previous), launch.record.start_iteration
            # Up to one logging interval is not logged at the end of an epoch, and another before a job stops.
            if start >= end + 2 * previous.logger_cfg.get("interval", 10):
                yield f"the logs of iterations {end} to {start} are missing from the work directory"
            elif not is_checkpoint_from_run(launch, self.work_dir):
                yield f"training resumed from {launch.record.loaded_checkpoint}, which belongs to another run"

    def _check_completion(self) -> Iterator[str]:
        if (last_iteration := self._get_last_iteration(self.launches[-1])) < self.max_iterations:
            yield f"{UNFINISHED_PREFIX}, at iteration {last_iteration} of {self.max_iterations}"

    def _get_last_iteration(self, launch: Launch) -> int:
        record = launch.record
        saved = (
            record.checkpoint_epoch * self.epoch_length if self.epoch_length else record.checkpoint_iteration
        )
        return max([record.start_iteration, saved, *launch.losses])

    def _check_pretrained_weights(self) -> Iterator[str]:
        record = self.launches[0].record
        source = next(iter(record.pretrained_weights), None)
        if record.loaded_checkpoint:
            yield f"training started from the whole model in {record.loaded_checkpoint}"
        elif self.row.weights in (None, SCRATCH):
            if source:
                yield f"training started from {source}, but the row uses random weights"
        elif not source:
            yield "training started from random weights, but the row uses ImageNet weights"
        elif self.row.weights == PUBLISHED:
            (published,) = list_pretrained_sources(list_backbone_configs(self.row_cfg["model"]))
            # A downloaded copy has the same name, plus a hash in the case of "torchvision://resnet50".
            if Path(published).stem not in (stem := Path(source).stem, stem.rpartition("-")[0]):
                yield f"training started from {source}, but the row uses {published}"
        elif pretraining := self._find_pretraining_run():
            problems = pretraining.find_training_problems()
            if problems or Path(source).name != pretraining.final_checkpoint_name:
                cause = problems[0] if problems else f"expected {pretraining.final_checkpoint_name}"
                yield (
                    f"training started from {source}, which is not the final checkpoint of "
                    f"{self.row.weights}: {cause}"
                )

    def _find_pretraining_run(self) -> "_RunValidator | None":
        """Return the run that produced the pretrained weights, if its logs are in their directory."""
        launch = self.launches[0]
        weights_directory = Path(launch.record.pretrained_weights[0]).parent
        original_work_dir = Path(launch.cfg.get("work_dir", ""))
        candidates = [weights_directory]
        if weights_directory.is_absolute() == original_work_dir.is_absolute():  # both may have been moved
            relative_path = os.path.relpath(weights_directory, original_work_dir)
            candidates.insert(0, Path(os.path.normpath(self.work_dir.absolute() / relative_path)))
        for directory in candidates:
            if launches := select_last_run(read_launches(directory)):
                return _RunValidator(directory, launches, str(self.row.pretraining_config))
        return None

    def _get_final_scores(self, launch: Launch) -> dict[str, float]:
        """Return the scores of the final weights in `launch`, never those of the best checkpoint."""
        if not launch.has_trained:
            is_final_checkpoint = (
                Path(launch.record.loaded_checkpoint or "").name == self.final_checkpoint_name
            )
            if not (is_final_checkpoint and is_checkpoint_from_run(launch, self.work_dir)):
                return {}
        metrics = self.dataset.metrics
        final_steps = (self.max_epochs or self.max_iterations, self.max_iterations)
        for step, scores in reversed(launch.list_scores(metrics)):
            if (step in final_steps or not launch.has_trained) and scores.keys() == metrics.keys():
                return scores
        return {}

    def _check_evaluation(self, launch: Launch) -> Iterator[str]:
        differences = compare_evaluation_settings(launch.cfg, self.row_cfg, launch.evaluation_split)
        yield from (f"the test protocol differs: {difference}" for difference in differences)
        if not differences and (mismatch := check_evaluation_set(launch, self.dataset_name)):
            yield mismatch

    def _merge_losses(self) -> dict[int, float]:
        """Return the loss by iteration. For iterations that a resumed launch repeated, use its values."""
        losses: dict[int, float] = {}
        for launch in self.launches:
            losses = {step: loss for step, loss in losses.items() if step <= launch.record.start_iteration}
            losses |= launch.losses
        return losses

    def _get_metadata(self) -> dict[str, str]:
        record = self.launches[0].record
        wrapper_types = {launch.cfg["optim_wrapper"].get("type", "OptimWrapper") for launch in self.launches}
        weights = next(iter(record.pretrained_weights), "none")
        if self.row.pretraining_config and not self._find_pretraining_run():
            weights += " (origin unchecked: no logs in its directory)"
        protocol = f"single scale, {self.dataset.test_protocol}"
        return {
            "Seed": str(record.seed),
            "Total batch size": str(self.total_batch_size),
            "Precision": "float32" if wrapper_types == {"OptimWrapper"} else "mixed",
            "Pretrained weights": weights,
            "Test protocol": f"{self.final_checkpoint_name} on val, {protocol}",
        }


def _can_be_same_path(first: Path, second: Path) -> bool:
    """Match a relative path as a suffix of an absolute one, because the logs lack the current directory."""
    if first.is_absolute() == second.is_absolute():
        return first == second
    relative, absolute = (second, first) if first.is_absolute() else (first, second)
    suffix = tuple(part for part in relative.parts if part != "..")
    return absolute.parts[len(absolute.parts) - len(suffix) :] == suffix
