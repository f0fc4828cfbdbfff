"""Distributed setup under torchrun, Slurm or MPI, on GPUs or CPUs."""

import os
import subprocess
from datetime import timedelta
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import init_dist, is_distributed
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from mmengine.utils.dl_utils import set_multi_processing
from torch import nn

from ..utils.errors import UsageError, format_count

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_LAUNCHER_VARIABLES = {
    "pytorch": _TORCHRUN_VARIABLES,
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}
_SLURM_PORTS = range(10_000, 29_000)  # below torch's default port and Linux's ephemeral ports


def init_distributed(launcher: str, env_cfg: dict[str, Any]) -> None:
    """Initialize the process group, unless `launcher` is "none" or a group already exists."""
    if launcher == "none" or is_distributed():
        return
    options = dict(env_cfg.get("dist_cfg", {}))
    on_cpu = get_device() == "cpu"
    if on_cpu:
        options["backend"] = "gloo"
    os.environ.update(
        get_rank_environment(launcher, options.get("backend", "nccl"), options.pop("port", None))
    )
    # This comes first, or `init_dist` would choose a start method other than the config's.
    set_multi_processing(**env_cfg.get("mp_cfg", {}), distributed=True)
    if on_cpu:
        _init_cpu_process_group(**options)
    else:
        init_dist("pytorch", **options)


def _init_cpu_process_group(
    timeout: float | None = None, init_backend: str = "torch", **options: Any
) -> None:
    """Do what mmengine's `init_dist` does, except select a GPU, which fails on a machine without one."""
    if init_backend != "torch":
        raise UsageError(f"env_cfg.dist_cfg.init_backend={init_backend!r} needs GPUs. Set it to 'torch'.")
    if timeout is not None:
        options["timeout"] = timedelta(seconds=timeout)
    torch.distributed.init_process_group(**options)


def wrap_for_cpu(model: nn.Module, wrapper_cfg: dict[str, Any] | None, cfg: Config) -> nn.Module:
    """Wrap `model` in DistributedDataParallel on a CPU.

    mmengine would pass `device_ids`, and torch's SyncBatchNorm has no CPU kernel.
    """
    find_unused = cfg.get("find_unused_parameters", False)
    wrapper_cfg = wrapper_cfg or {"broadcast_buffers": False, "find_unused_parameters": find_unused}
    defaults = {"type": "MMDistributedDataParallel", "module": revert_sync_batchnorm(model)}
    return MODEL_WRAPPERS.build(wrapper_cfg, default_args=defaults)


def get_rank_environment(launcher: str, backend: str, port: int | None = None) -> dict[str, str]:
    """Return the environment variables that torchrun would set for this process.

    mmengine uses LOCAL_RANK as the GPU index.
    """
    if missing := [name for name in _LAUNCHER_VARIABLES[launcher] if name not in os.environ]:
        raise UsageError(
            f"--launcher {launcher} needs {missing[0]}, which is not set. Start the job with "
            "tools/dist_*.sh or tools/slurm_*.sh, or remove the option to run one process."
        )
    env = {
        name: os.environ[launcher_name]
        for name, launcher_name in zip(_TORCHRUN_VARIABLES, _LAUNCHER_VARIABLES[launcher], strict=True)
    }
    if get_device() == "cuda":
        env["LOCAL_RANK"] = str(_get_gpu_index(int(env["LOCAL_RANK"]), launcher, backend))
    if launcher == "slurm":
        env["MASTER_ADDR"] = os.environ.get("MASTER_ADDR") or _get_first_slurm_node()
    env["MASTER_PORT"] = str(port or os.environ.get("MASTER_PORT") or _derive_default_port())
    return env


def _get_gpu_index(local_rank: int, launcher: str, backend: str) -> int:
    gpu_count = torch.cuda.device_count()
    # A scheduler that binds one GPU to each task exposes it as GPU 0. gloo lets ranks share one GPU.
    if gpu_count == 1 and (launcher != "pytorch" or backend == "gloo"):
        return 0
    if local_rank >= gpu_count:
        raise UsageError(
            f"This node runs at least {local_rank + 1} ranks, and they see {format_count(gpu_count, 'GPU')}. "
            "Ask for as many ranks as there are GPUs, or check CUDA_VISIBLE_DEVICES."
        )
    return local_rank


def _get_first_slurm_node() -> str:
    # A job step may use a subset of the job's nodes.
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_NODELIST"]
    return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]


def _derive_default_port() -> int:
    """Derive the port from the Slurm job and step IDs, which all ranks know before they can communicate."""
    if "SLURM_JOB_ID" not in os.environ:
        return 29500
    job_id, step_id = int(os.environ["SLURM_JOB_ID"]), int(os.environ.get("SLURM_STEP_ID", 0))
    # The prime stride separates the ports of a job's steps from those of jobs with adjacent IDs.
    return _SLURM_PORTS[(job_id + 7919 * step_id) % len(_SLURM_PORTS)]
