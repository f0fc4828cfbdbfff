"""A new task is one subpackage of `mlt_mm.tasks`, with no change to any other module."""

import json
import sys
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS
from PIL import Image

from mlt_mm import tasks
from mlt_mm.apis.submission import set_submission
from mlt_mm.apis.templates import resolve_template
from mlt_mm.export import MIN_TORCH_VERSION
from mlt_mm.predict import Predictor

from ..helpers import SMALL, run_program
from ..predict.common import generate_noise_image, run_predict


@pytest.fixture
def cfg(monkeypatch):
    """The toy task's config, which is also in config.py. Its weights are in model.pth."""
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(Path(__file__).with_name("extra_tasks"))])
    pipeline = [dict(type=name) for name in ("LoadImageFromFile", "LoadAnnotations", "PackBrightnessInputs")]
    dataloader = dict(dataset=dict(type="BaseDataset", data_root="dataset", pipeline=pipeline))
    entries = dict(
        default_scope="mmengine",
        model=dict(type="BrightnessRegressor", backbone=SMALL),
        **{f"{split}_dataloader": dataloader for split in ("train", "val", "test")},
    )
    Path("config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in entries.items()))
    tasks.get_task(entries)
    torch.save(dict(state_dict=MODELS.build(entries["model"]).state_dict(), meta={}), "model.pth")
    Image.fromarray(generate_noise_image(40, 56)).save("photo.png")
    return Config(entries)


def test_new_task_predicts(cfg):
    run_predict("model.pth", "photo.png", "--config", "config.py", "--attention", 5, 5)
    result = json.loads(Path("predictions/photo.png.json").read_text())
    assert result["task"] == "brightness"
    assert result["value"] == pytest.approx(Predictor("model.pth", cfg)("photo.png").value)
    assert all(Path("predictions", result[key]).is_file() for key in ("overlay", "attention_picture"))


@pytest.mark.skipif(torch.__version__ < MIN_TORCH_VERSION, reason="too old to export")
def test_new_task_exports(cfg, monkeypatch):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    from mlt_mm.export import checks, writing

    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:2])
    writing.export_onnx("model.pth", Path("model.onnx"), config=cfg)
    model = onnx.load("model.onnx")
    assert [output.name for output in model.graph.output] == ["value"]
    assert {entry.key: entry.value for entry in model.metadata_props}["task"] == '"brightness"'


def test_new_task_resolves_template(cfg):
    cfg.update(data_template={}, train_cfg=dict(max_epochs=2), crop_size="auto:crop", pixel_range=(0, 255))
    resolve_template(cfg, ["train"], None, None)
    assert cfg.crop_size == 64


def test_new_task_configures_submission(cfg):
    assert set_submission(cfg, Path("out")) == [Path("out/brightness.zip")]
    assert cfg.test_dataloader.dataset.ann_file == "test.json"
    assert cfg.test_evaluator.type == "mlt_mm.tasks.brightness.task.BrightnessSubmission"


@pytest.mark.slow
def test_task_discovery_and_result_classes_need_no_toolbox():
    program = """import sys
sys.modules.update(mmpretrain=None, mmdet=None, mmseg=None, pycocotools=None)
from mlt_mm.predict import Classification, Detections, Failure, Prediction, Predictor, Segmentation
from mlt_mm.tasks import find_task_packages
print(*find_task_packages())
"""
    assert run_program(sys.executable, "-c", program).stdout.endswith("mmpretrain mmdet mmseg\n")
