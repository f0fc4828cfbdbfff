"""Starting or submitting jobs. A failure blocks only the jobs that depend on the failed one."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from ...utils.errors import UsageError
from ...utils.locks import LockHeldError, lock_file
from . import local, slurm
from .jobs import Job
from .status import JobStatus, get_job_statuses

_RESERVATION_FILENAME = ".reserved"


def start_jobs(statuses: Mapping[Job, JobStatus], cluster: slurm.Cluster | None) -> dict[Job, str]:
    """Start the jobs with `should_start`. Return the cause for each job that is not finished or queued."""
    checked_jobs = [job for job, status in statuses.items() if status.should_start]
    failures: dict[Job, str] = {}
    slurm_ids: dict[Job | None, str | None] = {}
    with _lock_jobs(checked_jobs):
        # Read the statuses again, because the checks may have taken minutes.
        for job, status in get_job_statuses(list(statuses), on_slurm=cluster is not None).items():
            slurm_ids[job] = status.slurm_id
            if job.is_finished or (cluster and status.slurm_id and not status.should_start):
                continue
            if not (status.should_start and job in checked_jobs):
                failures[job] = "stopped during the checks" if status.should_start else status.description
            elif job.pending_dependency and job.pending_dependency in failures:
                failures[job] = f"not started, because it depends on {job.pending_dependency.name}"
            else:
                try:
                    if status.slurm_id:
                        slurm.cancel_job(status.slurm_id)
                    if cluster:
                        slurm_ids[job] = _submit_job(job, cluster, slurm_ids.get(job.pending_dependency))
                    else:
                        _run_job(job)
                except UsageError as error:
                    failures[job] = str(error)
    return failures


@contextmanager
def _lock_jobs(jobs: Sequence[Job]) -> Iterator[None]:
    """Keep a second reproduce command from starting `jobs`. Training takes its own lock only later."""
    with ExitStack() as stack:
        for job in jobs:
            try:  # the train command warns about a file system without locks
                stack.enter_context(
                    lock_file(job.output_dir / _RESERVATION_FILENAME, warn_if_unsupported=False)
                )
            except LockHeldError as error:
                raise UsageError(
                    f"Another reproduce.py ({error.owner}) uses {job.output_dir}. Wait for it or stop it."
                ) from None
        yield


def _submit_job(job: Job, cluster: slurm.Cluster, dependency_id: str | None) -> str:
    job_id = cluster.submit_job(job, dependency_id)
    print(
        f"Queued {job.name} as job {job_id}{f', after {dependency_id}' if dependency_id else ''}", flush=True
    )
    return job_id


def _run_job(job: Job) -> None:
    print(f"\nStarting {job.name}", flush=True)
    exit_code, stop_signal = local.run_command(local.build_command(job))
    if stop_signal:
        print(f"Stopped by {signal.Signals(stop_signal).name}. Run the same command to resume.")
        raise SystemExit(128 + stop_signal)
    if exit_code:
        raise UsageError(f"exited with code {exit_code}; see its output above")
