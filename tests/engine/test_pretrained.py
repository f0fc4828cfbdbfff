import shutil
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.runner import Runner

from mlt_mm.data.paths import move_data_root
from mlt_mm.engine.pretrained import set_resume

from ..helpers import DEMOS, RECIPES, build_training_config, get_last_checkpoint_path, run_train
from .helpers import mark_slow_after_first

STATISTIC = "backbone.stages.0.embedding.norm1.running_mean"


def read_saved_state(work_dir):
    return torch.load(get_last_checkpoint_path(Path(work_dir)))["state_dict"]


@pytest.mark.parametrize("name", ["coco", "ade20k", "cityscapes"])
@pytest.mark.parametrize("flags", [[], ["--resume"], ["--smoke-test"]])
def test_downstream_recipes_fail_early_without_pretrained_weights(name, flags, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)none are published.*dist_train\.sh.*--pretrained none"):
        run_train(RECIPES[name], *flags)
    assert list(tmp_path.iterdir()) == []


def test_pretrained_hook_stops_plain_runner(data):
    cfg = Config.fromfile(DEMOS["cityscapes"])
    move_data_root(cfg, str(data["cityscapes"]))
    cfg.merge_from_dict({"work_dir": "w", "train_cfg.max_iters": 21})
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    with pytest.raises(ValueError, match="none are published"):
        Runner.from_cfg(cfg).train()


@pytest.mark.parametrize("flag", ["--pretrained", "--resume"])
def test_missing_checkpoint_fails_early(flag):
    with pytest.raises(SystemExit, match=r"no checkpoint file at typo\.pth"):
        run_train(RECIPES["coco"], flag, "typo.pth")


@pytest.mark.parametrize("name", mark_slow_after_first(["cityscapes", "coco", "ade20k"]))
@pytest.mark.parametrize("method", mark_slow_after_first(["flag", "init_cfg"]))
def test_training_loads_classifier_backbone(name, method, data, classifier_checkpoint):
    file = classifier_checkpoint
    init_cfg = ["model.backbone.init_cfg.type=Pretrained", f"model.backbone.init_cfg.checkpoint={file}"]
    weights = ["--pretrained", file] if method == "flag" else init_cfg
    no_update_options = ["--cfg-options", "optim_wrapper.optimizer.lr=0.0", "model.backbone.norm_eval=True"]
    run_train(
        DEMOS[name],
        "--data-root",
        data[name],
        "--work-dir",
        ".",
        "--smoke-test",
        *no_update_options,
        *weights,
    )

    def select_backbone(state):
        return {key: value for key, value in state.items() if key.startswith("backbone.")}

    torch.testing.assert_close(
        select_backbone(read_saved_state("smoke-test")),
        select_backbone(read_saved_state(classifier_checkpoint.parent)),
    )


@pytest.mark.slow
@pytest.mark.parametrize("from_scratch", [True, False])
def test_detector_batchnorm_trains_only_from_scratch_also_after_resume(
    from_scratch, data, classifier_checkpoint
):
    weights = Path("imagenet.pth")
    weights.write_bytes(classifier_checkpoint.read_bytes())
    job = [DEMOS["coco"], "--data-root", data["coco"], "--work-dir", ".", "--no-validate", "--cfg-options"]
    job += ["train_dataloader.dataset.indices=4", "param_scheduler.1.end=30"]
    start = torch.zeros(16) if from_scratch else read_saved_state(classifier_checkpoint.parent)[STATISTIC]

    run_train(*job, "train_cfg.max_epochs=1", "--pretrained", "none" if from_scratch else weights)
    first = read_saved_state(".")[STATISTIC]
    weights.unlink()
    run_train(*job, "train_cfg.max_epochs=2", "--resume")
    second = read_saved_state(".")[STATISTIC]
    assert [torch.equal(start, first), torch.equal(first, second)] == [not from_scratch] * 2


@pytest.mark.slow
def test_load_from_counts_as_pretrained_only_with_backbone(data, classifier_checkpoint):
    job = [DEMOS["coco"], "--data-root", data["coco"], "--work-dir", ".", "--smoke-test", "--cfg-options"]
    torch.save({"state_dict": {"backbone.conv1.weight": torch.ones(1)}}, "resnet.pth")
    with pytest.raises(SystemExit, match=r"resnet\.pth do not match"):
        run_train(*job, "load_from=resnet.pth")
    # With nothing to resume yet, --resume must not discard `load_from`.
    run_train(*job, f"load_from={classifier_checkpoint}", "--resume")
    assert torch.equal(
        read_saved_state("smoke-test")[STATISTIC], read_saved_state(classifier_checkpoint.parent)[STATISTIC]
    )


def test_resume_rejects_checkpoint_without_training_state(data, classifier_checkpoint):
    torch.save({"state_dict": read_saved_state(classifier_checkpoint.parent)}, "weights.pth")
    with pytest.raises(SystemExit, match=r"weights\.pth contains weights but no training state"):
        run_train(
            DEMOS["imagenet"], "--data-root", data["imagenet"], "--resume", "weights.pth", "--smoke-test"
        )


@pytest.mark.parametrize(("name", "flags"), [("imagenet", []), ("cityscapes", ["--pretrained", "none"])])
def test_load_from_rejects_partial_backbone(name, flags, data, classifier_checkpoint):
    options = [f"load_from={classifier_checkpoint}", "model.backbone.ffn=mlp"]
    with pytest.raises(SystemExit, match="do not match"):
        run_train(DEMOS[name], "--data-root", data[name], *flags, "--smoke-test", "--cfg-options", *options)


def test_copied_work_dir_resumes_from_local_checkpoint(classifier_checkpoint):
    shutil.copytree(classifier_checkpoint.parent, "copy")
    cfg = Config(dict(work_dir="copy"))
    set_resume(cfg, "auto")
    assert (cfg.resume, cfg.load_from) == (True, "copy/epoch_1.pth")


def test_config_resume_uses_checkpoint_of_copied_work_dir(data, classifier_checkpoint):
    shutil.copytree(classifier_checkpoint.parent, "copy")
    job = [DEMOS["imagenet"], "--data-root", data["imagenet"], "--work-dir", "copy"]
    cfg = build_training_config(*job, "--cfg-options", "resume=True")
    assert (cfg.resume, cfg.load_from) == (True, "copy/epoch_1.pth")
