"""The training jobs that a selection of rows needs, in dependency order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ...apis.config import apply_cfg_options
from ...config.shipped import config_path
from ...data.paths import move_data_root
from ...engine.work_dir import SMOKE_TEST_DIRECTORY
from ...utils.config_tree import list_dataset_configs
from ...utils.errors import UsageError
from .. import Row, Table
from ..runs import get_final_checkpoint_name
from ..shipped import load_shipped_config


@dataclass(frozen=True)
class ReproduceOptions:
    """The options of all jobs. Paths are absolute, and the first three mappings are keyed by dataset."""

    work_dir_root: Path
    data_roots: Mapping[str, Path] = field(default_factory=dict)
    gpu_counts: Mapping[str, int] = field(default_factory=dict)
    accumulation_steps: Mapping[str, int] = field(default_factory=dict)
    max_gpu_count: int | None = None  # for the datasets that are not in `gpu_counts`
    pretrained: Path | None = None  # existing weights that replace the ImageNet job
    smoke_test: bool = False
    allow_deviations: bool = False  # --trial: the runs need not be valid reproductions
    train_arguments: Sequence[str] = ()  # appended to every train command
    cfg_options: Mapping[str, Any] = field(default_factory=dict)  # parsed from `train_arguments`


@dataclass(eq=False)
class Job:
    name: str  # the config name
    dataset: str
    cfg: Config  # as the train command will resolve it, except for the batch size and pretrained weights
    options: ReproduceOptions
    data_root: Path
    row_labels: list[str] = field(default_factory=list)  # the table rows that get its scores
    pretraining_job: "Job | None" = None
    user_weights: Path | None = None  # --pretrained
    is_finished: bool = False

    @property
    def work_dir(self) -> Path:
        return self.options.work_dir_root / self.name

    @property
    def output_dir(self) -> Path:
        """The directory that this launch writes to."""
        return self.work_dir / SMOKE_TEST_DIRECTORY if self.options.smoke_test else self.work_dir

    @property
    def gpu_count(self) -> int:
        if self.dataset in self.options.gpu_counts:
            return self.options.gpu_counts[self.dataset]
        recipe_count = self.cfg.total_batch.gpus
        return max(self.list_valid_gpu_counts(min(recipe_count, self.options.max_gpu_count or recipe_count)))

    @property
    def pending_dependency(self) -> "Job | None":
        job = self.pretraining_job
        return None if job is None or job.is_finished else job

    @property
    def pretrained_weights(self) -> Path | None:
        if self.pretraining_job is None:
            return self.user_weights
        if self.options.smoke_test and self.pending_dependency:
            return self.pretraining_job.output_dir / "epoch_1.pth"
        return self.pretraining_job.final_checkpoint

    @property
    def final_checkpoint(self) -> Path:
        """A file that does not exist until training has finished."""
        return self.work_dir / get_final_checkpoint_name(self.cfg)

    @property
    def train_arguments(self) -> list[str]:
        """The train command's arguments after the config. With --resume, they are valid for every launch."""
        arguments = ["--work-dir", self.work_dir, "--data-root", self.data_root, "--resume"]
        if self.pretrained_weights:
            arguments += ["--pretrained", self.pretrained_weights]
        if self.dataset in self.options.accumulation_steps:
            arguments += ["--accumulate", str(self.options.accumulation_steps[self.dataset])]
        if self.options.smoke_test:
            arguments.append("--smoke-test")
        return [*map(str, arguments), *self.options.train_arguments]

    def list_valid_gpu_counts(self, max_count: int) -> list[int]:
        """Return the GPU counts up to `max_count` that divide the total batch size."""
        return [count for count in range(1, max_count + 1) if self.cfg.total_batch.size % count == 0]


def plan_jobs(rows: Sequence[tuple[Table, Row]], options: ReproduceOptions) -> list[Job]:
    """Return one job for each config that `rows` need, with the pretraining jobs first."""
    jobs: dict[str, Job] = {}

    def get_job(name: str, dataset: str) -> Job:
        if name not in jobs:
            jobs[name] = _create_job(name, dataset, options)
        return jobs[name]

    for table, row in rows:
        job = get_job(str(row.config), table.dataset)
        job.row_labels.append(f"Table {table.name}, {row.label}")
        if row.pretraining_config and options.pretrained:
            job.user_weights = options.pretrained
        elif row.pretraining_config:
            job.pretraining_job = get_job(row.pretraining_config, "imagenet")
    if options.pretrained and not any(job.user_weights for job in jobs.values()):
        raise UsageError("None of the selected rows uses MLT's ImageNet weights. Remove --pretrained.")
    pretraining_jobs = {job.pretraining_job for job in jobs.values()}
    return sorted(jobs.values(), key=lambda job: job not in pretraining_jobs)


def _create_job(name: str, dataset: str, options: ReproduceOptions) -> Job:
    cfg = Config(load_shipped_config(name), filename=config_path(name))
    apply_cfg_options(cfg, options.cfg_options)
    default_data_root = Path(list_dataset_configs(cfg.train_dataloader)[0]["data_root"]).absolute()
    job = Job(name, dataset, cfg, options, options.data_roots.get(dataset, default_data_root))
    move_data_root(cfg, str(job.data_root))
    cfg.work_dir = str(job.work_dir)
    return job
