import functools
import gc
import os
import random

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this on import, and the toolboxes import it
    os.environ["TRITON_INTERPRET"] = "1"

from filelock import FileLock
from hypothesis import settings
from mmengine.config import config as config_module
from mmengine.config import utils as config_utils

from mlt_mm.data.synthetic.datasets import write_datasets

from .helpers import DEMOS, ON_CPU, find_free_port, get_last_checkpoint_path, reset_mmengine_state, run_train

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# These take over half of a short run: each base config reloads pkg_resources and its toolbox's model index,
# and yapf formats the config for each log and checkpoint. Subprocesses are not affected.
config_utils.load = functools.cache(config_utils.load)
config_module.is_installed = functools.cache(config_module.is_installed)
config_module.get_installed_path = functools.cache(config_module.get_installed_path)
config_module.FormatCode = lambda text, **style: (text, False)

# For deterministic mode. cuBLAS reads it once.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already use all cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    """mmengine collects garbage for each dataset, which would scan all the imported modules every time."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if "trained" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reset_mmengine_state()
    random.seed(0)
    np.random.seed(0)  # mmengine draws a run's seed from it if the config sets none
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The data roots by dataset name. Five validation images cannot be split evenly over two ranks."""
    return write_datasets(tmp_path_factory.mktemp("data"), train=32, val=5)


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A function from a dataset name to the work directory of a demo model trained to above chance."""
    lengths = {"imagenet": "max_epochs=40", "coco": "max_epochs=16"}
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the trained models
        base_directory = base_directory.parent

    def get_work_dir(name):
        work_dir = base_directory / name
        with FileLock(base_directory / f"{name}.lock"):
            if not (work_dir / "last_checkpoint").exists():
                run_training(name, work_dir)
        return work_dir

    def run_training(name, work_dir):
        weights = (
            [] if name == "imagenet" else ["--pretrained", get_last_checkpoint_path(get_work_dir("imagenet"))]
        )
        options = [f"train_cfg.{lengths.get(name, 'max_iters=80')}", "train_cfg.val_interval=1000"]
        run_train(
            DEMOS[name],
            "--data-root",
            data[name],
            "--work-dir",
            work_dir,
            *weights,
            "--cfg-options",
            *options,
        )

    return get_work_dir


# Records its options, then starts --ntasks copies of the command, as Slurm would on one node.
SRUN = """#!/usr/bin/env bash
while [[ $1 == -* ]]; do
    echo "$1" >> srun-options
    if [[ $1 == --ntasks=* ]]; then tasks=${1#*=}; fi
    shift
done
for ((i = 0; i < tasks; i++)); do
    SLURM_PROCID=$i SLURM_LOCALID=$i SLURM_NTASKS=$tasks SLURM_NODELIST=node "$@" &
    pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid"; echo $? >> srun-statuses; done
exit "$(sort -n srun-statuses | tail -1)"
"""


@pytest.fixture
def slurm(tmp_path):
    """Environment variables with which the slurm_* scripts run mocks of srun and scontrol."""
    for name, script in dict(srun=SRUN, scontrol="#!/bin/sh\necho 127.0.0.1\n").items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    return dict(PATH=f"{tmp_path}:{os.environ['PATH']}", GPUS="2", PORT=find_free_port(), **ON_CPU)
