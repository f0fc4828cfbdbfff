import math

import pytest
import torch

from mlt_mm.engine import smoke_test

from ..helpers import DEMOS, RECIPES, ROOT, get_last_checkpoint_path, read_logged_values, run_train

METRICS = dict(imagenet="accuracy/top1", coco="coco/segm_mAP", ade20k="mIoU", cityscapes="mIoU")
SLIDE = ROOT / "configs/cityscapes/fpn_mlt_4xb2-80k_cityscapes-512x1024-slide.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"), [*RECIPES.items(), ("cityscapes", SLIDE)], ids=[*RECIPES, "slide"]
)
def test_smoke_test_passes_on_unmodified_recipe(name, config, data, tmp_path, monkeypatch):
    monkeypatch.setattr(smoke_test, "LONGEST_SIDE", 256)
    run_train(config, "--data-root", data[name], "--pretrained", "none", "--smoke-test")
    work_dir = tmp_path / "work_dirs" / config.stem / "smoke-test"
    assert [math.isfinite(loss) for loss in read_logged_values(work_dir, "loss")] == [True] * 3
    assert len(read_logged_values(work_dir, METRICS[name])) == 1
    checkpoint = torch.load(get_last_checkpoint_path(work_dir))
    assert checkpoint["meta"]["iter"] == 3
    # Adam's first moment is zero only for parameters that never received a gradient.
    matrices = [s["exp_avg"] for s in checkpoint["optimizer"]["state"].values() if s["exp_avg"].ndim > 1]
    assert sum(bool(moment.any()) for moment in matrices) > 0.98 * len(matrices) > 200
    get_last_checkpoint_path(work_dir).unlink()  # hundreds of megabytes


@pytest.mark.slow
def test_smoke_test_passes_on_toolbox_config(data, tmp_path):
    config = tmp_path / "resnet.py"
    config.write_text("_base_ = 'mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py'")
    run_train(config, "--data-root", data["cityscapes"], "--pretrained", "none", "--smoke-test")
    assert len(read_logged_values(tmp_path / "work_dirs/resnet/smoke-test", "mIoU")) == 1


def test_smoke_test_does_not_modify_real_run(data, trained, tmp_path):
    real_checkpoint = tmp_path / "elsewhere" / tmp_path.name / "iter_80.pth"
    real_checkpoint.parent.mkdir(parents=True)
    real_checkpoint.symlink_to(get_last_checkpoint_path(trained("cityscapes")))
    (tmp_path / "last_checkpoint").write_text(str(real_checkpoint))
    job = [DEMOS["cityscapes"], "--data-root", data["cityscapes"], "--work-dir", ".", "--resume"]
    run_train(*job, "--smoke-test", "--cfg-options", "default_hooks.checkpoint.out_dir=elsewhere")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["elsewhere", "last_checkpoint", "smoke-test"]
    assert list(real_checkpoint.parent.iterdir()) == [real_checkpoint]
    assert get_last_checkpoint_path(tmp_path) == real_checkpoint
    assert len(read_logged_values(tmp_path / "smoke-test", "loss")) == 3


def test_smoke_test_rejects_incompatible_resume(data):
    job = [DEMOS["cityscapes"], "--data-root", data["cityscapes"], "--smoke-test"]
    with pytest.raises(SystemExit, match="do not match"):
        run_train(*job, "--resume", ROOT / "tests/released/format_1.pth")
