"""Formatting the job plan for the terminal."""

import shlex
from collections.abc import Mapping

import torch
from tabulate import tabulate

from ...utils.errors import format_count
from ..formats import escape_unprintable
from . import local
from .checks import list_remote_weights
from .jobs import Job
from .slurm import Cluster
from .status import JobStatus

_HEADER = ("Job", "Config", "Status", "Devices", "Total batch size", "Waits for")


def format_plan(statuses: Mapping[Job, JobStatus], cluster: Cluster | None, include_commands: bool) -> str:
    """Return a table of all jobs, followed by the details of each."""
    job_numbers = {job: str(number) for number, job in enumerate(statuses, start=1)}
    device_name = "GPU" if cluster or torch.cuda.device_count() else "CPU rank"
    rows, details = [], []
    for job, status in statuses.items():
        rows.append([job_numbers[job], job.name, escape_unprintable(status.description), "", "", ""])
        details.append(f"Job {job_numbers[job]}: {'; '.join(job.row_labels) or 'pretraining for other jobs'}")
        if not status.should_start:
            continue
        dependency = f"job {job_numbers[job.pending_dependency]}" if job.pending_dependency else ""
        rows[-1][3:] = [format_count(job.gpu_count, device_name), str(job.cfg.total_batch.size), dependency]
        details.append(f"  work directory: {escape_unprintable(str(job.output_dir))}")
        for source in [job.pretrained_weights] if job.pretrained_weights else list_remote_weights(job):
            details.append(f"  pretrained weights: {escape_unprintable(str(source))}")
        if include_commands:
            details.append(f"  {shlex.join((cluster or local).build_command(job))}")
    return "\n".join([tabulate(rows, _HEADER, disable_numparse=True), "", *details])
