import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from mlt_mm.paper.reproduce import slurm

from ..helpers import TINY, TOOLS, read_last_checkpoint, write_config
from ..probes import read_records
from .conftest import wait_until

pytestmark = pytest.mark.slow

BATCH_OPTIONS = ("--partition=low", "--ntasks=2", "--gres=gpu:2", "--requeue", "--open-mode=append")
SLURM_TRAIN = (TOOLS / "slurm_train.sh", "low", "job")
# Replaces Python as the task. By default SIGTERM kills it, like a training process that is still importing.
STUB_TASK = """#!/bin/bash
if [[ $1 == */_command.py ]]; then exit; fi  # the argument check, before srun
if [[ -n $SLURM_RESTART_COUNT ]]; then exit "${RESTART_STATUS:-0}"; fi
trap 'trap "" INT TERM; sleep 1; touch saved.$SLURM_PROCID; sleep 0.5; exit 130' INT $HANDLED_SIGNAL
touch waiting.$SLURM_PROCID
while :; do sleep 0.1; done
"""


@pytest.fixture
def train_arguments(data):
    config = write_config(
        TINY,
        custom_imports=dict(imports=["mlt_mm", "tests.probes", "tests.slurm.probes"]),
        custom_hooks=[dict(type="Trace"), dict(type="WaitForSignalHook", iteration=5)],
        train_dataloader=dict(num_workers=1),
    )
    return [config, "--data-root", data["imagenet"], "--work-dir", "run", "--resume"]


@pytest.fixture
def stub_task():
    path = Path("stub").absolute()
    path.write_text(STUB_TASK)
    path.chmod(0o755)
    return str(path)


def format_script(*command):
    return f"#!/bin/bash\n{shlex.join(map(str, command))}\n"


def wait_for_tasks():
    wait_until(lambda: len(list(Path().glob("waiting.*"))) == 2)


def test_preempted_training_requeues_resumes_and_keeps_dependent_job(cluster, train_arguments):
    train = [sys.executable, TOOLS / "train.py", *train_arguments, "--launcher", "slurm"]
    job_id = cluster.submit_job(format_script("srun", "--kill-on-bad-exit=1", *train), *BATCH_OPTIONS)
    dependency = [f"--dependency=afterok:{job_id}", "--kill-on-invalid-dep=yes"]
    dependent_id = cluster.submit_job(format_script("true"), "--partition=low", *dependency)
    wait_for_tasks()
    cluster.preempt_jobs()

    state, log = cluster.wait_for_job(job_id), Path(f"slurm-{job_id}.out").read_text()
    assert (state, cluster.wait_for_job(dependent_id)) == ("COMPLETED", "COMPLETED"), log[-3000:]
    assert "Stopped by SIGTERM" in log
    assert [record["step"] for record in read_records("run/trace.1")] == list(range(12))


def test_sigterm_to_slurm_train_saves_a_checkpoint(cluster, train_arguments):
    with cluster.start_command(*SLURM_TRAIN, *train_arguments) as launcher:
        wait_for_tasks()
        os.killpg(launcher.pid, signal.SIGTERM)
        assert launcher.wait(60) == 143
    assert read_last_checkpoint("run")["meta"]["iter"] == 6


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
def test_slurm_train_forwards_a_terminal_signal_and_waits_for_the_tasks(signal_number, cluster, stub_task):
    with cluster.start_command(*SLURM_TRAIN, "config.py", PYTHON=stub_task) as launcher:
        wait_for_tasks()
        os.killpg(launcher.pid, signal_number)
        assert launcher.wait(60) == 128 + signal_number
    assert len(list(Path().glob("saved.*"))) == 2


def test_sigterm_to_slurm_train_cancels_a_pending_job(cluster):
    with cluster.start_command(*SLURM_TRAIN, "config.py", SRUN_ARGS="--begin=now+1hour") as launcher:
        wait_until(lambda: cluster.run_command("squeue", "--noheader", "--states=PENDING"))
        launcher.terminate()
        assert launcher.wait(60) == 143
    wait_until(lambda: not cluster.run_command("squeue", "--noheader"), timeout=10)


def test_preemption_during_startup_requeues_and_a_later_failure_does_not(cluster, stub_task):
    script = format_script("env", f"PYTHON={stub_task}", "RESTART_STATUS=1", *SLURM_TRAIN, "config.py")
    job_id = cluster.submit_job(script, *BATCH_OPTIONS)
    wait_for_tasks()
    cluster.preempt_jobs()
    assert (cluster.wait_for_job(job_id), cluster.get_job_field(job_id, "RestartCnt")) == ("FAILED", "1")


def test_preemption_respects_no_requeue_option(cluster, stub_task):
    script = format_script("env", f"PYTHON={stub_task}", *SLURM_TRAIN, "config.py")
    job_id = cluster.submit_job(script, *BATCH_OPTIONS, "--no-requeue")
    wait_for_tasks()
    cluster.preempt_jobs()
    assert cluster.wait_for_job(job_id) in ("FAILED", "PREEMPTED")


def test_preemption_requeues_one_task_of_an_array(cluster, stub_task):
    """The last task's SLURM_JOB_ID is also the id of the whole array."""
    script = "#!/bin/bash\n((SLURM_ARRAY_TASK_ID)) || { echo >> first-task; exit; }\n"
    script += format_script("env", f"PYTHON={stub_task}", *SLURM_TRAIN, "config.py")
    job_id = cluster.submit_job(script, *BATCH_OPTIONS, "--array=0-1")
    wait_for_tasks()
    cluster.preempt_jobs()
    assert cluster.wait_for_job(f"{job_id}_1") == "COMPLETED"
    assert Path("first-task").read_text() == "\n"


def test_reproduce_script_saves_and_requeues_before_the_time_limit(cluster, stub_task):
    script = slurm.BATCH_SCRIPT_TEMPLATE.format(
        directory=".",
        variables=f"PYTHON={stub_task} HANDLED_SIGNAL=TERM",
        restarts=1,
        command=shlex.join(map(str, [*SLURM_TRAIN, "config.py"])),
    )
    job_id = cluster.submit_job(script, *BATCH_OPTIONS)
    wait_for_tasks()
    cluster.run_command("scancel", "--batch", "--signal=USR1", job_id)
    assert (cluster.wait_for_job(job_id), len(list(Path().glob("saved.*")))) == ("COMPLETED", 2)
