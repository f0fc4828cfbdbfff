from pathlib import Path

import pytest
from mmengine import Config

from mlt_mm.engine.inference_settings import check_inference_settings
from mlt_mm.utils.errors import UsageError

from ..helpers import ROOT, TINY, read_test_metrics, run_test, write_config


def test_changed_preprocessing_needs_explicit_option(data):
    job = [ROOT / "tests/released/format_1.pth", "--data-root", data["imagenet"], "--work-dir", "test"]
    config = write_config(TINY, data_preprocessor=dict(to_rgb=False))
    with pytest.raises(SystemExit, match=r"\n  data_preprocessor\.to_rgb: True in the checkpoint, False now"):
        run_test(config, *job)
    run_test(config, *job, "--cfg-options", "data_preprocessor.to_rgb=False")
    assert "accuracy/top1" in read_test_metrics(Path("test"))


def test_absent_backbone_argument_equals_its_default():
    def create_config(**settings):
        return Config(dict(model=dict(backbone=dict(type="MLT", iie=False, **settings))))

    meta = dict(cfg=create_config().pretty_text)
    check_inference_settings(create_config(attention="shsa", drop_path_rate=0.1), meta, [], "a.pth")
    with pytest.raises(UsageError, match=r"model\.backbone\.pool_sizes: not set in the checkpoint"):
        check_inference_settings(create_config(pool_sizes=((1, 2),) * 4), meta, [], "a.pth")


@pytest.mark.parametrize(
    ("stored", "equivalent", "different"),
    [
        ({}, dict(act_cfg=dict(type="GELU")), dict(act_cfg=dict(type="ReLU"))),
        (*[dict(ffn=dict(type="Gate", scale=1))] * 2, dict(ffn=dict(type="Gate", scale=2))),
    ],
)
def test_changed_activation_or_custom_module_is_rejected(stored, equivalent, different):
    stored, equivalent, different = (
        Config(dict(model=dict(backbone=dict(type="MLT", **settings))))
        for settings in (stored, equivalent, different)
    )
    check_inference_settings(equivalent, dict(cfg=stored.pretty_text), [], "a.pth")
    with pytest.raises(UsageError, match=r"model\.backbone\.(act_cfg|ffn\.scale): "):
        check_inference_settings(different, dict(cfg=stored.pretty_text), [], "a.pth")
