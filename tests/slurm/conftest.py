"""A real one-node Slurm from Debian's packages. Its tests are skipped where it cannot start."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from ..helpers import ON_CPU, build_environment

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=localhost CPUs=2 Gres=gpu:2
PartitionName=low Nodes=localhost PriorityTier=1 GraceTime=300
PartitionName=high Nodes=localhost PriorityTier=2
"""
GRES_CONF = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"
# getaddrinfo with AI_ADDRCONFIG needs an address other than 127.0.0.1.
START_DAEMONS = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mungekey --create --keyfile munge.key
munged --force --key-file "$PWD/munge.key" --socket "$PWD/munge.socket" --pid-file "$PWD/munged.pid" \\
    --log-file "$PWD/munged.log" --seed-file "$PWD/munged.seed"
slurmctld -D &
slurmd -D -N localhost &
touch started
wait -n
"""


def wait_until(condition, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after {timeout} s")
        time.sleep(0.1)


class Cluster:
    """Runs commands in the daemons' network namespace."""

    def __init__(self, directory, pid):
        self.prefix = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        variables = build_environment(SLURM_CONF=str(directory / "slurm.conf"), OMP_NUM_THREADS="1", **ON_CPU)
        self.env = {**variables, "GPUS": "2", "CPUS_PER_TASK": "1"}

    @contextmanager
    def start_command(self, *command, **variables):
        """Start `command` as a terminal would: in its own process group, with no signal ignored."""
        command = [*self.prefix, "env", "--default-signal", *map(str, command)]
        with subprocess.Popen(command, env=self.env | variables, start_new_session=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def run_command(self, *command, **options):
        command = [*self.prefix, *map(str, command)]
        return subprocess.check_output(command, env=self.env, text=True, timeout=200, **options).strip()

    def submit_job(self, script, *options):
        return self.run_command("sbatch", "--parsable", *options, input=script)

    def get_job_field(self, job_id, field):
        return self.run_command("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "-O", field)

    def wait_for_job(self, job_id):
        """Wait until the job `job_id` ends, and return its final state."""
        wait_until(lambda: self.get_job_field(job_id, "State") not in ("PENDING", "RUNNING", "COMPLETING"))
        return self.get_job_field(job_id, "State")

    def preempt_jobs(self):
        assert (
            self.wait_for_job(self.submit_job("#!/bin/sh\n", "--partition=high", "--ntasks=2")) == "COMPLETED"
        )

    def wait_until_idle(self, timeout=200):
        wait_until(lambda: self.run_command("sinfo", "--noheader", "--format=%T") == "idle", timeout)


@pytest.fixture(scope="session")
def running_cluster():
    programs = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")
    if os.geteuid() or not all(map(shutil.which, programs)):
        pytest.skip(f"needs root and {', '.join(programs)}")
    # Not under pytest's base directory, which may exceed the length limit of a socket path.
    with tempfile.TemporaryDirectory() as name, Path(name, "daemons.log").open("w") as log:
        directory = Path(name)
        (directory / "slurm.conf").write_text(SLURM_CONF.format(directory=directory))
        (directory / "gres.conf").write_text(GRES_CONF)
        # The daemons listen on every address, so they get a network namespace with only loopback.
        # The PID namespace ends them and their jobs when `unshare` is killed.
        namespaces = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        env = {**os.environ, "SLURM_CONF": str(directory / "slurm.conf")}
        command = [*namespaces, "bash", "-ec", START_DAEMONS]
        with subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log) as daemons:
            cluster = Cluster(directory, daemons.pid)
            try:
                try:
                    wait_until(lambda: (directory / "started").exists() or daemons.poll() is not None, 30)
                    if daemons.poll() is not None:
                        raise subprocess.CalledProcessError(daemons.returncode, "unshare")
                    cluster.wait_until_idle(30)
                except (TimeoutError, subprocess.SubprocessError) as error:
                    pytest.skip(f"Slurm did not start: {error}\n{Path(log.name).read_text()[-2000:]}")
                yield cluster
            finally:
                daemons.kill()


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.run_command("scancel", "--user=root")
    running_cluster.wait_until_idle()
