"""Real runs of tiny configs, which replace the configs of three of the paper's rows."""

import re
import shutil
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from mmengine import Config
from mmengine.runner import EpochBasedTrainLoop

from mlt_mm.checkpoint.stored_config import format_config
from mlt_mm.data.synthetic.datasets import write_datasets
from mlt_mm.engine.hooks.launch_record import LAUNCH_RECORD_PATH
from mlt_mm.paper import runs
from mlt_mm.paper.shipped import load_shipped_config
from mlt_mm.paper.table_specs import DATASETS

from ..helpers import DEMOS, TINY, run_test, run_train

CLASSIFIER = "mlt_8xb16-200e_in1k"
DETECTOR = "mask-rcnn_mlt_fpn_8xb1-ms-1x_coco"
SEGMENTOR = "fpn_mlt_4xb2-80k_cityscapes-512x1024"
TRAIN_SIZE, VAL_SIZE = 8, 3

# The files in a log directory, as glob patterns. Without launch.json, the record is derived from the others.
CONFIG = ("vis_data/config.py",)
SCALARS = ("vis_data/scalars.json",)
RECORD = (LAUNCH_RECORD_PATH, "*.log", *CONFIG)
# A pattern and its replacement, for the config and for launch.json.
REMOVE_WEIGHTS = (r"""checkpoint=\s*'[^']*',?|(?<="pretrained_weights": \[)[^]]+""", "")


class SimulatedCrash(Exception):
    pass


def wait_for_next_second():
    """Give the next launch its own log directory, whose name is a timestamp in seconds."""
    time.sleep(1 - time.time() % 1)


def list_log_dirs(work_dir):
    return sorted(work_dir.glob("2*"))


def replace_in_launch(work_dir, launch_index, file_patterns, pattern, replacement):
    """Apply `re.sub` to launch.json if `file_patterns` find it, and otherwise to all the files they find."""
    log_dir = list_log_dirs(work_dir)[launch_index]
    paths = [path for file_pattern in file_patterns for path in log_dir.glob(file_pattern)]
    total_count = 0
    for path in paths[:1] if paths[0] == log_dir / LAUNCH_RECORD_PATH else paths:
        text, count = re.subn(pattern, replacement, path.read_text())
        path.write_text(text)
        total_count += count
    assert total_count


def set_image_counts(monkeypatch, name, train=TRAIN_SIZE, val=VAL_SIZE):
    monkeypatch.setitem(DATASETS, name, replace(DATASETS[name], image_counts=dict(train=train, val=val)))


def create_tiny_configs():
    classifier, detector, segmentor = map(Config.fromfile, (TINY, DEMOS["coco"], DEMOS["cityscapes"]))
    classifier.merge_from_dict(
        {"train_dataloader.batch_size": 4, "total_batch.size": 4, "val_evaluator.topk": (1, 5)}
        | {"test_evaluator.topk": (1, 5), "model.head.num_classes": 5, "check_data": False}
    )
    detector.merge_from_dict(
        {"train_cfg.max_epochs": 1, "param_scheduler": []}
        | {"model.test_cfg.rcnn.score_thr": 0.0, "model.test_cfg.rcnn.max_per_img": 3}
    )
    segmentor.merge_from_dict({"train_cfg.max_iters": 2, "param_scheduler": []})
    backbone = {key: classifier.model.backbone[key] for key in ("arch", "pool_sizes")}
    for cfg in (detector, segmentor):
        cfg.merge_from_dict(
            {"model.backbone": backbone, "model.neck.in_channels": list(backbone["arch"]["widths"])}
        )
    configs = {CLASSIFIER: classifier, DETECTOR: detector, SEGMENTOR: segmentor}
    for cfg in configs.values():
        cfg.default_hooks.logger.interval = 1
    return {name: cfg.to_dict() for name, cfg in configs.items()}


@pytest.fixture(scope="session")
def original_runs(tmp_path_factory):
    """The parent directory of the work directories, and the tiny configs by the name that they replace."""
    root = tmp_path_factory.mktemp("paper")
    data_roots = write_datasets(root / "data", train=TRAIN_SIZE, val=VAL_SIZE)
    configs = create_tiny_configs()
    for name, cfg in configs.items():
        (root / f"{name}.py").write_text(format_config(cfg))

    def build_arguments(name, dataset):
        return root / f"{name}.py", "--data-root", data_roots[dataset], "--work-dir", root / "runs" / dataset

    run_epoch = EpochBasedTrainLoop.run_epoch

    def run_first_epoch_only(loop):
        if loop.epoch == 1:
            raise SimulatedCrash
        run_epoch(loop)

    arguments = build_arguments(CLASSIFIER, "imagenet")
    with patch.object(EpochBasedTrainLoop, "run_epoch", run_first_epoch_only), pytest.raises(SimulatedCrash):
        run_train(*arguments, "--cfg-options", "randomness.seed=7")
    wait_for_next_second()
    run_train(*arguments, "--resume", "--accumulate", 2, "--cfg-options", "randomness.seed=None")
    pretrained = ["--pretrained", root / "runs/imagenet/epoch_3.pth"]
    config, *options = build_arguments(SEGMENTOR, "cityscapes")
    run_train(config, *options, *pretrained, "--no-validate")
    run_train(*build_arguments(DETECTOR, "coco"), *pretrained)
    wait_for_next_second()
    run_test(config, root / "runs/cityscapes/iter_2.pth", *options)
    return root / "runs", configs


@pytest.fixture
def copied_runs(original_runs, monkeypatch):
    """An editable copy of the runs, which also tests that a work directory can be moved."""
    directory, configs = original_runs
    monkeypatch.setattr(
        runs, "load_shipped_config", lambda name: configs.get(name) or load_shipped_config(name)
    )
    for name in DATASETS:
        set_image_counts(monkeypatch, name)
    return shutil.copytree(directory, Path("runs"))


def delete_files(directory, pattern):
    paths = list(directory.rglob(pattern))
    assert paths
    for path in paths:
        path.unlink()


@pytest.fixture(params=["launch_record", "log_text"])
def work_dirs(copied_runs, request):
    """The copied runs with only launch.json, or with only the log text, like those of version 0.3.0."""
    delete_files(copied_runs, "*.log" if request.param == "launch_record" else LAUNCH_RECORD_PATH)
    return copied_runs
