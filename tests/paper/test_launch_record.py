"""The launch.json files that real runs write."""

import json
from pathlib import Path

import pytest

from mlt_mm.engine.hooks.launch_record import LAUNCH_RECORD_PATH, LaunchRecordHook
from mlt_mm.engine.runner import MLTRunner, build_runner

from ..helpers import TINY, build_training_config, run_test
from .conftest import CLASSIFIER, TRAIN_SIZE, VAL_SIZE, list_log_dirs


def read_records(work_dir):
    return [json.loads((log_dir / LAUNCH_RECORD_PATH).read_text()) for log_dir in list_log_dirs(work_dir)]


def test_launch_record_of_crashed_and_resumed_training(original_runs):
    work_dir = original_runs[0] / "imagenet"
    crashed, resumed = read_records(work_dir)
    assert crashed == {
        "is_training": True,
        "seed": 7,
        "world_size": 1,
        "start_iteration": 0,
        "checkpoint_epoch": 1,
        "checkpoint_iteration": 2,
        "loaded_checkpoint": None,
        "pretrained_weights": [],
        "dataset_sizes": {"train": TRAIN_SIZE, "val": VAL_SIZE},
        "batch_counts": {"train": 2, "val": 1},
    }
    assert resumed == crashed | {
        "start_iteration": 2,
        "checkpoint_epoch": 3,
        "checkpoint_iteration": 6,
        "loaded_checkpoint": str(work_dir / "epoch_1.pth"),
    }


def test_launch_record_of_fine_tuning_and_test(original_runs):
    directory = original_runs[0]
    training, test = read_records(directory / "cityscapes")
    assert training["pretrained_weights"] == [str(directory / "imagenet/epoch_3.pth")]
    assert training["dataset_sizes"] == {"train": TRAIN_SIZE}
    assert (test["is_training"], test["dataset_sizes"]) == (False, {"test": VAL_SIZE})
    assert test["loaded_checkpoint"] == str(directory / "cityscapes/iter_2.pth")


def test_launch_record_of_test_does_not_build_training_loop(original_runs, monkeypatch):
    root = original_runs[0].parent
    monkeypatch.setattr(MLTRunner, "build_train_loop", lambda *_: pytest.fail("built the training loop"))
    checkpoint = root / "runs/imagenet/epoch_3.pth"
    run_test(
        root / f"{CLASSIFIER}.py", checkpoint, "--data-root", root / "data/imagenet", "--work-dir", "test"
    )
    assert [record["is_training"] for record in read_records(Path("test"))] == [False]


def test_launch_record_of_training_survives_test_on_same_runner(data):
    options = ["--work-dir", "run", "--cfg-options", "train_cfg.max_epochs=1", "param_scheduler=[]"]
    runner = build_runner(build_training_config(TINY, "--data-root", data["imagenet"], *options))
    runner.train()
    runner.test()
    assert [record["is_training"] for record in read_records(Path("run"))] == [True]


def test_launch_record_is_written_only_on_rank_zero(monkeypatch):
    monkeypatch.setattr("mmengine.dist.utils.is_main_process", lambda *_: False)
    hook, runner = LaunchRecordHook(), None  # any access to the runner raises
    hook.before_train(runner)
    hook.before_save_checkpoint(runner, {"meta": {"epoch": 1, "iter": 2}})
    hook.before_test(runner)
