"""`train_model`, `test_model` and `check_dataset`, called repeatedly in one process."""

import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import cv2
import mmengine
import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer

from mlt_mm.apis import DatasetError, UsageError, check_data, check_dataset, test_model, train_model
from mlt_mm.apis.options import TrainOptions
from mlt_mm.apis.process_state import isolate_process_state, wait_for_unused_log_directory
from mlt_mm.apis.train import build_train_config
from mlt_mm.engine import loading

from ..helpers import TINY, read_logged_values
from ..released.runs import CLASSES, RUNS

pytestmark = pytest.mark.every_stack

CLASSIFIER, SEGMENTOR = RUNS["classification"], RUNS["amp"]
ONE_EPOCH = {"train_cfg.max_epochs": 1}


def capture_process_state():
    managers = (DefaultScope, MessageHub, MMLogger, Visualizer)
    return dict(
        instances=[dict(manager._instance_dict) for manager in managers],
        handlers=[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        random_states=(random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        torch_flags=(torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic),
        opencv_thread_count=cv2.getNumThreads(),
        start_method=multiprocessing.get_start_method(allow_none=True),
        open_files=[path for path in list_open_files() if path.is_relative_to(Path.cwd())],
    )


def list_open_files():
    return [Path(os.path.realpath(link)) for link in Path("/proc/self/fd").glob("*")]


def test_successive_tasks_get_their_own_logs_and_metrics(data):
    SEGMENTOR.write_inputs()
    jobs = {
        "accuracy/top1": dict(config=TINY, data_root=data["imagenet"], cfg_options=ONE_EPOCH),
        "mIoU": dict(config=SEGMENTOR.config, data_root="data"),
    }
    results = {metric: train_model(**job, pretrained="none") for metric, job in jobs.items()}
    for metric, result in results.items():
        assert result.work_dir == Path("work_dirs", jobs[metric]["config"].stem).absolute()
        assert result.checkpoint == (result.work_dir / "last_checkpoint").read_text()
        assert read_logged_values(result.work_dir, metric)[-1] == result.metrics[metric]

        metrics = test_model(checkpoint=result.checkpoint, **jobs[metric])
        assert metrics == result.metrics and type(metrics[metric]) is float
        train_log, test_log = (file.read_text() for file in sorted(result.work_dir.glob("*/*.log")))
        assert ("(train)" in train_log, "(test)" in train_log) == (True, False)
        assert ("(train)" in test_log, f"{metric}: " in test_log) == (False, True)


def test_train_model_restores_process_state_after_success_and_failure(data):
    DefaultScope.get_instance("caller", scope_name="mmdet")
    MMLogger.get_instance("caller")
    Visualizer.get_instance("visualizer")  # the name that the toolboxes' configs use
    expected = capture_process_state()
    job = dict(config=TINY, data_root=data["imagenet"], no_validate=True)
    with pytest.raises(TypeError):  # in the first iteration
        train_model(**job, cfg_options={"optim_wrapper.clip_grad.clip_value": 1})
    assert capture_process_state() == expected
    result = train_model(**job, cfg_options={**ONE_EPOCH, "randomness.deterministic": True})
    assert capture_process_state() == expected
    assert result.metrics == {}
    with pytest.raises(UsageError, match="--resume"):
        train_model(**job)


def test_train_model_runs_outside_main_thread_without_saving(data):
    cfg_options = {**ONE_EPOCH, "default_hooks.checkpoint": None}
    with ThreadPoolExecutor() as executor:
        future = executor.submit(train_model, TINY, data_root=data["imagenet"], cfg_options=cfg_options)
    assert (future.result().checkpoint, list(future.result().metrics)) == (None, ["accuracy/top1"])


def test_isolated_jobs_draw_different_default_seeds():
    seeds = set()
    for _ in range(2):
        with isolate_process_state():
            seeds.add(np.random.randint(2**31))
    assert len(seeds) == 2


def test_log_directory_of_same_second_is_not_reused():
    Path(time.strftime("%Y%m%d_%H%M%S")).mkdir()
    wait_for_unused_log_directory(".")
    assert not Path(time.strftime("%Y%m%d_%H%M%S")).exists()


@pytest.mark.parametrize("has_file", [True, False])
def test_train_model_does_not_modify_config_object(has_file, data):
    cfg = Config.fromfile(TINY) if has_file else Config(Config.fromfile(TINY).to_dict())
    cfg.train_cfg.max_epochs = 1
    expected = deepcopy(cfg.to_dict())
    result = train_model(cfg, data_root=data["imagenet"], cfg_options={"model.backbone.with_cp": True})
    assert cfg.to_dict() == expected
    assert (
        Path(result.checkpoint)
        == Path.cwd() / "work_dirs" / ("tiny" if has_file else "config") / "epoch_1.pth"
    )


@pytest.mark.parametrize(("key", "value"), [("train_dataloader.batch_size", 4), ("total_batch.size", 4)])
def test_batch_size_edit_of_config_object_takes_effect(key, value, data):
    cfg = Config.fromfile(TINY)
    cfg.merge_from_dict({key: value})
    resolved = build_train_config(TrainOptions(config=cfg, data_root=data["imagenet"]))
    assert resolved.train_dataloader.batch_size == value


def test_test_model_reads_checkpoint_once(monkeypatch):
    CLASSIFIER.write_inputs()
    sources, read_checkpoint = [], loading.read_checkpoint
    monkeypatch.setattr(
        loading, "read_checkpoint", lambda path: sources.append(path) or read_checkpoint(path)
    )
    assert "accuracy/top1" in test_model(CLASSIFIER.config, CLASSIFIER.checkpoint, data_root=Path("data"))
    assert sources == [str(CLASSIFIER.checkpoint)]


def test_check_dataset_returns_class_counts_and_problems(monkeypatch):
    monkeypatch.setattr(check_data, "draw_sample_grid", lambda *_: b"grid")
    CLASSIFIER.write_inputs()
    job = dict(config=CLASSIFIER.config, data_root="data", work_dir="report", classes=CLASSES, workers=0)
    report = check_dataset(**job)
    assert (report.problems, report.classes, report.missing_classes) == ([], CLASSES, [])
    assert report.class_counts == dict(train={0: 4, 1: 4, 2: 4}, val={0: 1, 1: 1, 2: 1})
    assert (report.count_unit, report.image_counts) == ("images", dict(train=12, val=3))
    assert report.samples_path.read_bytes() == b"grid"

    Path("data/train/slate/0.png").write_bytes(b"")
    report = check_dataset(**job)
    (problem,) = report.problems
    assert problem.startswith("data/train/slate/0.png") and report.samples_path is None


def test_check_dataset_raises_with_causes_for_unresolvable_template():
    run = RUNS["instance_segmentation"]
    run.write_inputs()
    content = mmengine.load("data/result.json")
    for annotation in content["annotations"]:
        annotation["bbox"][0] = "seven"
    mmengine.dump(content, "data/result.json")
    with pytest.raises(DatasetError) as error:
        check_dataset(run.config, data_root="data")
    assert sum("'seven'" in problem for problem in error.value.problems) == len(content["annotations"])
