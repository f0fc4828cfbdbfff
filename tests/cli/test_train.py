"""The train command."""

import re
from pathlib import Path

import pytest

from ..helpers import DEMOS, RECIPES, ROOT, TINY, get_last_checkpoint_path, read_logged_values, run_train


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric", "min_score"),
    [
        ("imagenet", "accuracy/top1", 75),
        ("coco", "coco/bbox_mAP_50", 0.3),
        ("coco", "coco/segm_mAP_50", 0.3),
        ("ade20k", "mIoU", 40),
        ("cityscapes", "mIoU", 40),
    ],
)
def test_training_exceeds_minimum_score(name, metric, min_score, trained):
    assert read_logged_values(trained(name), metric)[-1] >= min_score


def test_auto_scale_lr_scales_with_batch_size(data):
    job = [TINY, "--data-root", data["imagenet"], "--smoke-test"]
    run_train(*job, "--work-dir", "unscaled")
    run_train(*job, "--work-dir", "scaled", "--auto-scale-lr")
    expected = [lr * 2 / 8 for lr in read_logged_values(Path("unscaled/smoke-test"), "lr")]
    assert read_logged_values(Path("scaled/smoke-test"), "lr") == pytest.approx(expected)


def test_train_warns_about_changed_total_batch_size(data, capsys):
    options = ["train_dataloader.batch_size=4", "train_cfg.max_epochs=1"]
    run_train(TINY, "--cfg-options", *options, f"data_root={data['imagenet']}")
    assert re.search(r"total batch size is 4, .*base_batch_size=8\.", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["typo.py"], "no config file at typo.py"),
        ([RECIPES["imagenet"]], "missing or empty:\n  data/imagenet/train\n  data/imagenet/val"),
        ([ROOT / "README.md"], "README.md is not a config"),
        ([RECIPES["imagenet"], "--cfg-options", "train_cfg.max_epochs=10"], "is 10.*begins at 20.*warm-up"),
        ([TINY, "--cfg-options", "param_scheduler.1.end=3"], "param_scheduler.1 has begin=3 and end=3"),
        (["yolo.py"], "yolo.py: mlt-mm needs mmyolo"),
    ],
)
def test_train_reports_invalid_config_with_remedy(args, message):
    Path("yolo.py").write_text("_base_ = 'mmyolo::yolov5/any.py'")
    with pytest.raises(SystemExit, match=message):
        run_train(*args)


@pytest.mark.parametrize("spelling", ["--local-rank=0", "--local_rank=0"])
def test_train_accepts_both_local_rank_spellings(spelling, data):
    run_train(TINY, spelling, "--data-root", data["imagenet"], "--smoke-test")
    assert get_last_checkpoint_path(Path("work_dirs/tiny/smoke-test")).name == "epoch_1.pth"


def test_train_rejects_option_without_value(capsys):
    with pytest.raises(SystemExit):
        run_train(TINY, "--cfg-options", "train_cfg.max_epochs", "2")
    assert "expected KEY=VALUE" in capsys.readouterr().err


@pytest.mark.slow
def test_resume_rejects_longer_schedule(data, trained):
    job = [DEMOS["cityscapes"], "--data-root", data["cityscapes"], "--cfg-options", "train_cfg.max_iters=90"]
    with pytest.raises(SystemExit, match=r"phases \[\(0, 20\), \(20, 80\)\].*\(20, 90\).*load_from"):
        run_train(*job, "--resume", get_last_checkpoint_path(trained("cityscapes")))
