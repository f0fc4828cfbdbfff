from datetime import timedelta

import pytest
import torch

from mlt_mm.engine import launch

from ..helpers import TINY, run_train


@pytest.fixture
def resolve_environment(monkeypatch, tmp_path):
    """A function that returns a rank's environment, given the launcher's variables and the GPU count."""
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$3" | tr , "\\n"\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(launch, "get_device", lambda: "cuda")

    def resolve(launcher="slurm", gpus=8, **variables):
        slurm = dict(SLURM_PROCID=11, SLURM_NTASKS=16, SLURM_LOCALID=3, SLURM_NODELIST="a,b,c")
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "device_count", lambda: gpus)
            for name, value in {**slurm, **variables}.items():
                patch.setenv(name, str(value))
            return launch.get_rank_environment(launcher, "nccl")

    return resolve


def test_slurm_task_uses_local_gpu_and_first_node_of_step(resolve_environment):
    expected = dict(RANK="11", WORLD_SIZE="16", LOCAL_RANK="3", MASTER_ADDR="b", MASTER_PORT="29500")
    assert resolve_environment(SLURM_STEP_NODELIST="b,c") == expected


def test_slurm_task_with_one_bound_gpu_uses_gpu_0(resolve_environment):
    assert resolve_environment(gpus=1)["LOCAL_RANK"] == "0"


def test_rank_environment_rejects_more_ranks_than_gpus(resolve_environment):
    with pytest.raises(ValueError, match="at least 4 ranks, and they see 2 GPUs"):
        resolve_environment(gpus=2)
    with pytest.raises(ValueError, match=r"at least 2 ranks, and they see 1 GPU\."):
        resolve_environment("pytorch", gpus=1, RANK=1, WORLD_SIZE=2, LOCAL_RANK=1)


def test_adjacent_slurm_jobs_and_steps_get_distinct_ports(resolve_environment):
    ports = [
        int(resolve_environment(SLURM_JOB_ID=job, SLURM_STEP_ID=step, MASTER_ADDR="a")["MASTER_PORT"])
        for job in range(18_900, 19_100)
        for step in range(8)
    ]
    assert len(set(ports)) == len(ports)
    assert 1024 < min(ports) < max(ports) < 29500
    assert resolve_environment(SLURM_JOB_ID=1, MASTER_PORT=1234)["MASTER_PORT"] == "1234"


def test_launcher_error_names_missing_variable():
    with pytest.raises(SystemExit, match="--launcher slurm needs SLURM_PROCID"):
        run_train(TINY, "--launcher", "slurm")


def test_cpu_process_group_uses_gloo_and_timeout_in_seconds(monkeypatch):
    calls = []
    monkeypatch.setattr(launch, "get_device", lambda: "cpu")
    monkeypatch.setattr(launch, "set_multi_processing", lambda **_: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda **options: calls.append(options))
    for name, value in dict(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", MASTER_PORT="1").items():
        monkeypatch.setenv(name, value)
    launch.init_distributed("pytorch", dict(dist_cfg=dict(backend="nccl", timeout=90)))
    assert calls == [dict(backend="gloo", timeout=timedelta(seconds=90))]
    with pytest.raises(ValueError, match="init_backend='deepspeed' needs GPUs"):
        launch.init_distributed("pytorch", dict(dist_cfg=dict(init_backend="deepspeed")))
