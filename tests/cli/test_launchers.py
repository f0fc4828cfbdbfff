"""The launcher scripts, with real processes that communicate over gloo on the loopback interface."""

import re
import shutil
from pathlib import Path

import mmengine
import pytest
import torch

from ..helpers import (
    DEMOS,
    ON_CPU,
    ROOT,
    TINY,
    TOOLS,
    find_free_port,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_concurrently,
    run_program,
    write_config,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("imagenet", ["model.backbone.with_cp=True", "model.backbone.frozen_stages=1"]),
        ("coco", ["model.backbone.with_cp=False"]),
        ("ade20k", ["model.backbone.drop_path_rate=0.5"]),
    ],
)
def test_dist_train_runs_on_two_ranks(name, options, data, trained):
    job = ["--data-root", data[name], "--work-dir", "my run", "--smoke-test"]
    job += ["--pretrained", get_last_checkpoint_path(trained(name)) if name == "imagenet" else "none"]
    result = run_program(TOOLS / "dist_train.sh", DEMOS[name], 2, *job, "--cfg-options", *options, **ON_CPU)
    assert "= 2 ranks" in result.stdout
    assert "Smoke test passed" in result.stdout
    assert torch.load(get_last_checkpoint_path(Path("my run/smoke-test")))["meta"]["iter"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["coco", "cityscapes"])
def test_dist_test_without_shared_disk_matches_single_process(name, data, trained):
    """Five images on two ranks. Only node 0 has the checkpoint."""
    Path("node0").mkdir()
    shutil.copy(get_last_checkpoint_path(trained(name)), "node0/weights.pth")
    job = [DEMOS[name], "weights.pth", 1, "--data-root", data[name], "--work-dir", "test", "--out", "out.pkl"]
    env = dict(NNODES="2", PORT=find_free_port(), OMP_NUM_THREADS=str(torch.get_num_threads()), **ON_CPU)
    nodes = [(f"node{rank}", [TOOLS / "dist_test.sh", *job], dict(NODE_RANK=rank, **env)) for rank in "01"]
    statuses, outputs = run_concurrently(*nodes)
    assert statuses == [0, 0], outputs

    result = read_test_metrics(Path("node0/test"))
    assert len(result) >= 3
    assert result == {metric: read_logged_values(trained(name), metric)[-1] for metric in result}
    images = [sample["img_path"] for sample in mmengine.load("node0/out.pkl")]
    assert (len(images), images) == (5, sorted(set(images)))


@pytest.mark.slow
def test_concurrent_jobs_on_one_node_select_free_ports(data):
    job = [TOOLS / "dist_train.sh", TINY, 1, "--data-root", data["imagenet"]]
    statuses, outputs = run_concurrently(("first", job, ON_CPU), ("second", job, ON_CPU))
    assert statuses == [0, 0], outputs
    assert [
        read_last_checkpoint(f"{directory}/work_dirs/tiny")["meta"]["iter"]
        for directory in ("first", "second")
    ] == [12, 12]


@pytest.mark.slow
def test_rank_failure_ends_job_with_its_error(data):
    fault = dict(type="Fault", kind="raise", step=2, rank=1)
    config = write_config(TINY, custom_hooks=[fault], train_dataloader=dict(num_workers=1))
    job = [TOOLS / "dist_train.sh", config, 2, "--data-root", data["imagenet"]]
    result = run_program(*job, check=False, **ON_CPU)
    assert result.returncode == 1
    assert re.search(r"(?s)error on rank 1 .*ValueError: a planted fault", result.stderr)
    assert "a planted fault" in result.stderr.partition("ChildFailedError")[2]


@pytest.mark.slow
def test_slurm_scripts_train_and_test(slurm, data):
    data_root = ["--data-root", data["imagenet"]]
    job = ["gpu", "my job", TINY]
    env = dict(CPUS_PER_TASK="3", SRUN_ARGS="--qos=high --time=5", **slurm)
    result = run_program(TOOLS / "slurm_train.sh", *job, "run", *data_root, "--smoke-test", **env)
    assert "= 2 ranks" in result.stdout
    assert Path("srun-options").read_text().splitlines() == [
        "--disable-status",
        "--partition=gpu",
        "--job-name=my job",
        "--ntasks=2",
        "--ntasks-per-node=2",
        "--gres=gpu:2",
        "--cpus-per-task=3",
        "--kill-on-bad-exit=1",
        "--qos=high",
        "--time=5",
    ]
    checkpoint = get_last_checkpoint_path(Path("run/smoke-test"))
    run_program(TOOLS / "slurm_test.sh", *job, checkpoint, *data_root, "--work-dir", "test", "--tta", **slurm)
    assert list(read_test_metrics(Path("test"))) == ["accuracy/top1"]


def test_slurm_train_accepts_mmseg_arguments_without_work_dir(slurm):
    env = {**slurm, "GPUS": "1", "PYTHON": shutil.which("echo")}
    result = run_program(TOOLS / "slurm_train.sh", "gpu", "job", "config.py", "--amp", **env)
    assert result.stdout == f"-u {TOOLS}/train.py config.py --amp --launcher slurm\n"


def test_dist_train_passes_node_variables_to_torchrun():
    env = dict(NNODES="4", NODE_RANK="3", MASTER_ADDR="head", PORT="1234", PYTHON=shutil.which("echo"))
    result = run_program(TOOLS / "dist_train.sh", "config.py", 8, **env)
    assert (
        "--nnodes=4 --nproc_per_node=8 --node_rank=3 --master_addr=head --master_port=1234" in result.stdout
    )


def test_dist_train_derives_port_from_slurm_job_id():
    def get_port(job, node):
        env = dict(NNODES="2", NODE_RANK=node, SLURM_JOB_ID=job, PYTHON=shutil.which("echo"))
        output = run_program(TOOLS / "dist_train.sh", "config.py", 8, **env).stdout
        return re.search(r"--master_port=(\d+)", output)[1]

    assert get_port("4711", "0") == get_port("4711", "1") != get_port("4712", "0")


@pytest.mark.parametrize("script", ["dist_train.sh", "dist_test.sh", "slurm_train.sh", "slurm_test.sh"])
def test_scripts_print_usage_for_missing_arguments(script):
    result = run_program(TOOLS / script, "config.py", check=False)
    assert (result.returncode, result.stderr[:6]) == (2, "usage:")


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's thread names")
@pytest.mark.parametrize("tool", ["train", "test"])
def test_gloo_threads_stop_before_interpreter_exit(tool, data):
    """A thread that is still busy at exit sometimes aborts the rank, which fails a finished job."""
    Path("tool.py").write_text(f"""
from pathlib import Path
from mlt_mm.cli.{tool} import main
main()
assert not [f for f in Path("/proc/self/task").glob("*/comm") if "gloo" in f.read_text()], "threads left"
""")
    arguments = ["--smoke-test"] if tool == "train" else [ROOT / "tests/released/format_1.pth"]
    job = ["tool.py", TINY, *arguments, "--data-root", data["imagenet"], "--verbose"]  # no --launcher
    torchrun = 'exec "$PYTHON" -m torch.distributed.run --nproc_per_node=2 --master_port="$PORT" "$@"'
    assert (
        "GPU number: 2"
        in run_program("bash", "-c", torchrun, "-", *job, PORT=find_free_port(), **ON_CPU).stdout
    )
