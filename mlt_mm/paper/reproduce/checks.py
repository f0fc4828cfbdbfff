"""Preflight checks, which find startup errors before a job waits in a queue."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

import torch
from mmengine.registry import MODELS, init_default_scope

from ...apis.check_data import build_checked_dataset
from ...apis.train import validate_batch_size
from ...checkpoint.format import get_meta
from ...checkpoint.pretrained_sources import list_pretrained_sources
from ...checkpoint.reading import is_remote, read_checkpoint
from ...data.validation.paths import check_data_paths
from ...data.validation.samples import check_random_samples
from ...engine.batch_size import set_batch_size
from ...engine.optim.schedule import check_schedule_length
from ...engine.work_dir import find_last_checkpoint
from ...utils.config_tree import walk_dicts
from ...utils.errors import UsageError, format_count
from ...weights import load_backbone
from ..launches import read_launches
from ..runs import UNFINISHED_PREFIX, UNSCORED_PREFIX, get_final_checkpoint_name, judge
from ..settings import compare_evaluation_settings, compare_training_settings
from ..shipped import load_shipped_config, suppress_output
from ..table_specs import DATASETS, find_row
from .jobs import Job
from .slurm import Cluster

# Raises UsageError for an error, and returns any deviations.
Check = Callable[[Job], Iterable[str] | None]


@dataclass
class CheckResult:
    errors: list[str] = field(default_factory=list)  # a job would fail
    deviations: list[str] = field(default_factory=list)  # the tables command would exclude a run


def check_jobs(jobs: Sequence[Job], cluster: Cluster | None, *, download_weights: bool) -> CheckResult:
    """Run all checks on `jobs`, also after an error, because reading the datasets can take minutes."""
    result = CheckResult()

    def run_check(check: Check, job: Job, subject: str) -> None:
        try:
            with suppress_output():
                result.deviations += [f"{subject}: {deviation}" for deviation in check(job) or ()]
        except UsageError as error:
            result.errors.append(f"{subject}: {error}")

    on_gpus = bool(cluster or torch.cuda.device_count())
    for job in jobs:
        checks: list[Check] = [_check_work_dir, partial(_check_batch_size, on_gpus=on_gpus), _check_settings]
        if find_last_checkpoint(job.cfg):  # it contains all the weights that the job needs
            checks.append(_check_existing_run)
        else:
            checks.append(_check_pretrained_weights)
            if download_weights:
                checks.append(_download_weights)
        for check in checks:
            run_check(check, job, job.name)
    for dataset, job in {job.dataset: job for job in jobs}.items():
        run_check(_check_data, job, f"--data-root {dataset}={job.data_root}")
    result.errors += cluster.check_jobs(jobs) if cluster else _check_local_gpus(jobs)
    return result


def list_remote_weights(job: Job) -> list[str]:
    return list(filter(is_remote, list_pretrained_sources(walk_dicts(job.cfg.model))))


def _check_local_gpus(jobs: Sequence[Job]) -> list[str]:
    visible_count = torch.cuda.device_count()
    if not visible_count and any(not (job.options.gpu_counts or job.options.smoke_test) for job in jobs):
        return ["No GPU is visible. Pass --slurm PARTITION, or --gpus 1 to train on the CPU."]
    if visible_count and any(job.gpu_count > visible_count for job in jobs):
        return [f"This machine has only {format_count(visible_count, 'GPU')}. Lower --gpus, or pass --slurm."]
    return []


def _check_work_dir(job: Job) -> None:
    ancestor = next(path for path in (job.output_dir, *job.output_dir.parents) if path.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise UsageError(f"{ancestor} is not a writable directory. Pass another --work-dir.")


def _check_batch_size(job: Job, on_gpus: bool) -> None:
    total_batch_size = job.cfg.total_batch.size
    if total_batch_size % job.gpu_count:
        valid_counts = ", ".join(map(str, job.list_valid_gpu_counts(min(total_batch_size, job.gpu_count))))
        raise UsageError(
            f"the total batch size {total_batch_size} is not divisible by {job.gpu_count} GPUs. "
            f"Pass --gpus {job.dataset}=N, where N is one of {valid_counts}."
        )
    cfg = deepcopy(job.cfg)
    set_batch_size(cfg, job.gpu_count, job.options.accumulation_steps.get(job.dataset), False)
    validate_batch_size(cfg, job.gpu_count, on_gpus=on_gpus)


def _check_settings(job: Job) -> list[str]:
    check_schedule_length(job.cfg)
    cfg, row_cfg = job.cfg.to_dict(), load_shipped_config(job.name)
    return [*compare_training_settings(cfg, row_cfg), *compare_evaluation_settings(cfg, row_cfg, "val")]


def _check_existing_run(job: Job) -> Iterator[str]:
    checkpoint_path, expected = str(find_last_checkpoint(job.cfg)), job.cfg.total_batch.size
    actual = get_meta(read_checkpoint(checkpoint_path)).get("total_batch", expected)
    if actual != expected:
        raise UsageError(
            f"{checkpoint_path} has a total batch size of {actual} instead of {expected}, so it cannot be "
            "resumed. Move its directory elsewhere."
        )
    reasons = judge(job.work_dir, job.name).reasons
    if reasons := tuple(
        text for text in reasons if not text.startswith((UNFINISHED_PREFIX, UNSCORED_PREFIX))
    ):
        yield f"{job.work_dir} contains a different run ({reasons[0]}), so pass another --work-dir"


def _check_pretrained_weights(job: Job) -> Iterator[str]:
    if job.pretrained_weights and not job.pending_dependency:
        load_backbone(MODELS.build(job.cfg.model.backbone), str(job.pretrained_weights))
    path = job.user_weights
    # The origin of a file can be checked only if its directory has training logs.
    if path and any(launch.has_trained for launch in read_launches(path.parent)):
        config = str(find_row(job.name)[1].pretraining_config)
        reasons = [
            text for text in judge(path.parent, config).reasons if not text.startswith(UNSCORED_PREFIX)
        ]
        if path.name != (expected_name := get_final_checkpoint_name(load_shipped_config(config))):
            reasons.append(f"expected {expected_name}")
        if reasons:
            yield f"{path} is not the final checkpoint of {config}: {reasons[0]}"


def _download_weights(job: Job) -> None:
    """Download the weights into torch's cache now, because compute nodes may have no network access."""
    init_default_scope(job.cfg.default_scope)
    for url in list_remote_weights(job):
        try:
            read_checkpoint(url)
        except OSError as error:
            raise UsageError(
                f"{url} could not be downloaded ({error}). Run this command with network access, or copy "
                "the file into $TORCH_HOME/hub/checkpoints (by default ~/.cache/torch/hub/checkpoints)."
            ) from error


def _check_data(job: Job) -> Iterator[str]:
    """Run the train command's dataset checks, and compare the split sizes with the official ones."""
    check_data_paths(job.cfg, "train", "val")  # reports all missing paths before the slow dataset builds
    print(f"Checking {job.data_root}", flush=True)
    for split, expected_size in DATASETS[job.dataset].image_counts.items():
        dataset = build_checked_dataset(job.cfg, split)
        check_random_samples(dataset, split == "train", seed=0)
        if len(dataset) != expected_size:
            yield f"the {split} set has {len(dataset):,} images, but the official set has {expected_size:,}"
