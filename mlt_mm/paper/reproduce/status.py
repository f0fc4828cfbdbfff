"""The status of each job, which determines whether to start it."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...checkpoint.format import get_meta
from ...checkpoint.reading import read_checkpoint
from ...engine.work_dir import LAST_VALIDATION_FILENAME, LOCK_FILENAME, find_last_checkpoint
from ...utils.errors import UsageError
from ...utils.locks import find_lock_owner
from ..runs import judge
from . import slurm
from .jobs import Job


@dataclass(frozen=True)
class JobStatus:
    description: str
    should_start: bool = False
    slurm_id: str | None = None  # with `should_start`, a queued job that can never run and must be canceled


def get_job_statuses(jobs: Sequence[Job], on_slurm: bool) -> dict[Job, JobStatus]:
    """Return the status of `jobs`, omitting a pretraining job whose weights are no longer needed.

    Updates each job's `is_finished`, `pretraining_job` and `user_weights`.
    """
    was_submitted = shutil.which("squeue") and any(
        (job.output_dir / slurm.SCRIPT_FILENAME).exists() for job in jobs
    )
    # Query the queue first. Otherwise a job that ends between the reads seems unfinished and not queued.
    queue = slurm.query_queue(jobs) if on_slurm or was_submitted else {}
    statuses = {}
    for job in jobs:
        is_reproduction = not judge(job.work_dir, job.name).reasons
        job.is_finished = is_reproduction or (job.options.allow_deviations and _has_final_validation(job))
        if find_last_checkpoint(job.cfg):  # a resumed job needs no pretrained weights
            job.pretraining_job = job.user_weights = None
        if job.is_finished:
            statuses[job] = JobStatus("finished" if is_reproduction else "finished (--trial)")
        else:
            statuses[job] = _get_unfinished_status(job, queue)
    dependencies = {job.pretraining_job for job, status in statuses.items() if status.should_start}
    return {
        job: status
        for job, status in statuses.items()
        if job.row_labels or job in dependencies or not status.should_start
    }


def _has_final_validation(job: Job) -> bool:
    """Return whether the last iteration is saved and validated, even if the run deviates from the paper."""
    validation_file = job.work_dir / LAST_VALIDATION_FILENAME
    if not (validation_file.is_file() and job.final_checkpoint.is_file()):
        return False
    with suppress(UsageError):  # `check_jobs` reports a corrupt checkpoint
        return validation_file.read_text() == str(get_meta(read_checkpoint(job.final_checkpoint)).get("iter"))
    return False


def _get_unfinished_status(job: Job, queue: dict[Job, slurm.QueueEntry]) -> JobStatus:
    entry = queue.get(job)
    if entry and not _has_failed_dependency(job, queue):
        return JobStatus(f"{entry.state.lower()} as Slurm job {entry.job_id}", slurm_id=entry.job_id)
    if lock_owner := find_lock_owner(job.output_dir / LOCK_FILENAME):
        return JobStatus(f"running elsewhere ({lock_owner})")
    checkpoint = find_last_checkpoint(job.cfg)
    description = f"to resume from {Path(checkpoint).name}" if checkpoint else "to start"
    if job.options.smoke_test:
        description = "to smoke-test"
    return JobStatus(description, should_start=True, slurm_id=entry.job_id if entry else None)


def _has_failed_dependency(job: Job, queue: dict[Job, slurm.QueueEntry]) -> bool:
    """Detect a job that Slurm will cancel, which it does only in its next scheduling cycle."""
    reason = queue[job].reason
    is_dependency_missing = job.pending_dependency is not None and job.pending_dependency not in queue
    return reason == "DependencyNeverSatisfied" or (reason == "Dependency" and is_dependency_missing)
