import mmengine
import pytest
import torch
from mmengine.registry import MODELS
from mmpretrain.models import ImageClassifier

from mlt_mm.checkpoint.layouts import select_by_prefix
from mlt_mm.checkpoint.reading import read_checkpoint

from ..helpers import (
    DEMOS,
    ROOT,
    TINY,
    get_last_checkpoint_path,
    read_last_checkpoint,
    run_test,
    run_train,
    write_config,
)

CHECKPOINT = ROOT / "tests/released/format_0.pth"
NO_UPDATE_OPTIONS = ["--cfg-options", "optim_wrapper.optimizer.lr=0.0", "model.backbone.norm_eval=True"]


@MODELS.register_module()
class ReinitializingClassifier(ImageClassifier):
    def init_weights(self):
        super().init_weights()
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.02)


def assert_backbone_equals(work_dir, file):
    actual, expected = (
        select_by_prefix("backbone.", c["state_dict"])
        for c in (read_last_checkpoint(work_dir), read_checkpoint(file))
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def run_smoke_test(data):
    def run(config, *flags, name="imagenet"):
        run_train(
            config, "--data-root", data[name], "--work-dir", ".", "--smoke-test", *flags, *NO_UPDATE_OPTIONS
        )

    return run


def test_pretrained_weights_survive_model_reinitialization(run_smoke_test):
    run_smoke_test(
        write_config(TINY, model=dict(type="ReinitializingClassifier")), "--pretrained", CHECKPOINT
    )
    assert_backbone_equals("smoke-test", CHECKPOINT)


def test_segmentor_loads_backbone_from_detector_checkpoint(run_smoke_test, trained):
    run_smoke_test(DEMOS["ade20k"], "--pretrained", get_last_checkpoint_path(trained("coco")), name="ade20k")
    assert_backbone_equals("smoke-test", get_last_checkpoint_path(trained("coco")))


def test_model_init_cfg_loads_complete_backbone_or_raises(run_smoke_test):
    init_cfg = dict(type="Pretrained", checkpoint=str(CHECKPOINT))
    run_smoke_test(write_config(TINY, model=dict(init_cfg=[init_cfg])))
    assert_backbone_equals("smoke-test", CHECKPOINT)
    with pytest.raises(SystemExit, match="do not match"):
        run_smoke_test(write_config(TINY, model=dict(init_cfg=[init_cfg], backbone=dict(ffn="mlp"))))


def test_load_from_logs_tensor_count_and_rejects_zero_matches(run_smoke_test, capsys):
    state = read_checkpoint(CHECKPOINT)["state_dict"]
    torch.save({key: value for key, value in state.items() if "head" not in key}, "headless.pth")
    run_smoke_test(write_config(TINY, load_from="headless.pth"))
    assert (
        f"Loaded {len(state) - 2} of the model's {len(state)} tensors from headless"
        in capsys.readouterr().out
    )
    torch.save(select_by_prefix("backbone.", state), "backbone.pth")
    with pytest.raises(SystemExit, match=r"backbone\.pth do not match.*--pretrained"):
        run_smoke_test(write_config(TINY, load_from="backbone.pth"))


def test_third_party_checkpoint_is_tested_with_ema_weights(data):
    state = read_checkpoint(CHECKPOINT)["state_dict"]
    zeros = {key: torch.zeros_like(value) for key, value in state.items()}
    torch.save(
        {"model": zeros, "model_ema": {f"module.{key}": value for key, value in state.items()}}, "w.pth"
    )
    for name, file in dict(expected=CHECKPOINT, actual="w.pth").items():
        run_test(TINY, file, "--data-root", data["imagenet"], "--work-dir", name, "--out", f"{name}.pkl")
    expected, actual = (
        [s["pred_score"] for s in mmengine.load(f"{name}.pkl")] for name in ("expected", "actual")
    )
    torch.testing.assert_close(expected, actual, rtol=0, atol=0)
