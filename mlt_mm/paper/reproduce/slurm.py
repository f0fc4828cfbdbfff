"""Submitting jobs with sbatch. Their state is read from the queue only, so no state file can be stale."""

import os
import shlex
import subprocess
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...config.shipped import TOOLS
from ...utils.errors import UsageError
from .jobs import Job

SCRIPT_FILENAME = "slurm.sh"
_TIME_LIMIT_WARNING_SECONDS = 120
_MAX_RESTARTS = 100  # a time limit shorter than one iteration must not requeue a job forever
_RESERVED_OPTIONS = (
    *("--job-name", "-J", "--dependency", "-d", "--array", "-a", "--clusters", "-M"),
    *("--wrap", "--wait", "-W", "--test-only", "--nodes", "-N", "--ntasks", "-n", "--ntasks-per-node"),
)
_TERMINAL_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
)

# Slurm requeues a preempted job, but not one that reaches its time limit. A requeued job keeps its ID, so
# the dependent jobs keep waiting. This shell must not exit before the ranks have saved on SIGTERM.
BATCH_SCRIPT_TEMPLATE = """#!/usr/bin/env bash
cd {directory} || exit
export {variables}
trap '((${{SLURM_RESTART_COUNT:-0}} < {restarts})) && scontrol requeue "$SLURM_JOB_ID"' USR1
trap : TERM
{command} &
job=$!
until wait $job; status=$?; ! kill -0 $job 2>/dev/null; do :; done
exit $status
"""


class QueueEntry(NamedTuple):
    job_id: str
    state: str
    reason: str


@dataclass(frozen=True)
class Cluster:
    partition: str
    gpus_per_node: int
    cpus_per_task: int
    sbatch_options: Sequence[str]  # from --sbatch

    def __post_init__(self) -> None:
        for option in self.sbatch_options:
            if (option.partition("=")[0] if option.startswith("--") else option[:2]) in _RESERVED_OPTIONS:
                raise UsageError(
                    f"{option} conflicts with how this command submits jobs. Remove it from --sbatch."
                )

    def build_command(self, job: Job) -> list[str]:
        script = str(TOOLS / "slurm_train.sh")
        return ["bash", script, self.partition, job.name, job.cfg.filename, *job.train_arguments]

    def check_jobs(self, jobs: Sequence[Job]) -> list[str]:
        """Return the errors of `sbatch --test-only` for `jobs`, so that a plan is not partly submitted."""
        errors = []
        for job in jobs:
            try:
                if job.gpu_count % self._get_gpus_per_node(job):
                    raise UsageError(
                        f"--gpus ({job.gpu_count}) must be a multiple of "
                        f"--gpus-per-node ({self.gpus_per_node})."
                    )
                _run_command(
                    "sbatch", "--test-only", *self._build_options(job), script=self._build_script(job)
                )
            except UsageError as error:
                errors.append(str(error))
        return list(dict.fromkeys(errors))

    def submit_job(self, job: Job, dependency_id: str | None) -> str:
        """Submit `job` to run after the Slurm job `dependency_id` succeeds, and return its Slurm ID."""
        script = self._build_script(job)
        (job.output_dir / SCRIPT_FILENAME).write_text(script)
        # `singleton` prevents duplicate jobs even on a file system without locks.
        dependency = f"afterok:{dependency_id},singleton" if dependency_id else "singleton"
        output = _run_command(
            "sbatch", *self._build_options(job), f"--dependency={dependency}", script=script
        )
        # A site's sbatch wrapper may print extra lines, and a federation appends ";CLUSTER".
        job_id = output.strip().rpartition("\n")[2].partition(";")[0]
        if not job_id.isdecimal():
            raise UsageError(f"sbatch --parsable printed {output!r} instead of a job ID. Check squeue.")
        return job_id

    def _get_gpus_per_node(self, job: Job) -> int:
        return min(job.gpu_count, self.gpus_per_node)

    def _build_options(self, job: Job) -> list[str]:
        return [
            "--parsable",
            f"--job-name={_get_slurm_job_name(job)}",
            f"--partition={self.partition}",
            f"--nodes={job.gpu_count // self._get_gpus_per_node(job)}",
            f"--ntasks={job.gpu_count}",
            f"--ntasks-per-node={self._get_gpus_per_node(job)}",
            f"--gres=gpu:{self._get_gpus_per_node(job)}",
            f"--cpus-per-task={self.cpus_per_task}",
            f"--chdir={job.output_dir}",
            "--output=slurm-%j.out",  # relative, because Slurm would also expand a % in the directory
            "--open-mode=append",
            "--export=ALL",
            "--kill-on-invalid-dep=yes",
            "--requeue",
            *([] if job.options.smoke_test else [f"--signal=B:USR1@{_TIME_LIMIT_WARNING_SECONDS}"]),
            *self.sbatch_options,
        ]

    def _build_script(self, job: Job) -> str:
        variables = {
            "PYTHON": sys.executable,
            "GPUS": job.gpu_count,
            "GPUS_PER_NODE": self._get_gpus_per_node(job),
            "CPUS_PER_TASK": self.cpus_per_task,
        }
        return BATCH_SCRIPT_TEMPLATE.format(
            directory=shlex.quote(str(Path.cwd())),
            variables=" ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items()),
            restarts=_MAX_RESTARTS,
            command=shlex.join(self.build_command(job)),
        )


def _get_slurm_job_name(job: Job) -> str:
    """Return a name that is unique to the output directory of `job`, and the same for every user."""
    return f"{job.name}.{zlib.crc32(os.fsencode(job.output_dir.resolve())):08x}"


def query_queue(jobs: Sequence[Job]) -> dict[Job, QueueEntry]:
    jobs_by_name = {_get_slurm_job_name(job): job for job in jobs}
    if not jobs_by_name:
        return {}
    options = [
        "--all",
        "--noheader",
        "--states=all",
        f"--name={','.join(jobs_by_name)}",
        "--format=%j|%A|%T|%r",
    ]
    lines = [line.strip().split("|", 3) for line in _run_command("squeue", *options).splitlines()]
    return {
        jobs_by_name[name]: QueueEntry(*columns)
        for name, *columns in lines
        if name in jobs_by_name and columns[1] not in _TERMINAL_STATES
    }


def cancel_job(job_id: str) -> None:
    _run_command("scancel", job_id)


def _run_command(*command: str, script: str = "") -> str:
    # The user's SQUEUE_* defaults could filter out a job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        result = subprocess.run(command, input=script, env=env, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise UsageError(f"{command[0]} was not found. Run this command on a Slurm login node.") from None
    if result.returncode:
        raise UsageError(f"{command[0]} failed: {result.stderr.strip() or result.stdout.strip()}")
    return result.stdout
