"""Checkpoints from the middle of six runs of 219a5f3, against the values that 219a5f3 recorded for them."""

import json
import pkgutil
from pathlib import Path

import pytest
import torch
from mmengine import load

from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import read_stored_config
from mlt_mm.engine.optim import amp
from mlt_mm.utils.config_tree import walk_dicts

from ..helpers import read_last_checkpoint, read_test_metrics, run_test, run_train
from ..released.outputs import compute_outputs, read_logged_steps
from ..released.runs import RELEASED, RUNS

pytestmark = pytest.mark.every_stack

RECORDED = json.loads((RELEASED / "219a5f3.json").read_text())
INFERENCE_RUNS = [name for name in RUNS if name != "distillation"]
DOTTED_TYPES = {
    "data.coco.CocoDataset",
    "data.detection.LoadAnnotations",
    "data.folders.CustomDataset",
    "data.images.LoadImageFromFile",
    "data.masks.LoadAnnotations",
    "data.pairs.BaseSegDataset",
    "data.segmentation.PhotoMetricDistortion",
    "data.segmentation.RandomCrop",
    "data.unlabelled.UnlabelledImages",
    "distill.features.FeatureDistiller",
    "distill.soft_labels.SoftLabelHook",
    "metrics.detection.CocoMetric",
    "metrics.segmentation.IoUMetric",
    "tasks.float32.Float32OpsHook",
}


def has_recorded_random_stream():
    """Dropout's masks differ between builds of torch."""
    mask = torch.empty(8).bernoulli_(0.5, generator=torch.Generator().manual_seed(0))
    return mask.tolist() == [0, 0, 1, 0, 0, 0, 1, 1]


def test_checkpoints_open_with_training_state_and_stored_types_resolve():
    stored_types = set()
    for run in RUNS.values():
        checkpoint = read_checkpoint(run.checkpoint)
        assert checkpoint.keys() == {"meta", "state_dict", "message_hub", "optimizer", "param_schedulers"}
        assert checkpoint["optimizer"]["state"]
        stored_types |= {
            str(node.get("type")) for node in walk_dicts(read_stored_config(checkpoint, run.name))
        }
    dotted_types = {name for name in stored_types if name.startswith("mlt_mm.")}
    assert dotted_types == {f"mlt_mm.{name}" for name in DOTTED_TYPES}
    for name in dotted_types:
        assert isinstance(pkgutil.resolve_name(name), type)


def mark_slow_except_classification(names):
    return [pytest.param(name, marks=() if name == "classification" else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", INFERENCE_RUNS)
def test_load_trained_reproduces_recorded_outputs(name):
    outputs, expected = compute_outputs(RUNS[name].checkpoint), RECORDED[name]["outputs"]
    assert outputs["classes"] == expected["classes"]
    assert outputs["values"] == pytest.approx(expected["values"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    "name",
    mark_slow_except_classification(["classification", "instance_segmentation", "semantic_segmentation"]),
)
def test_template_checkpoint_reproduces_recorded_scores(name):
    run = RUNS[name]
    run.write_inputs()
    run_test(run.config, run.checkpoint, "--data-root", "data", "--work-dir", "test", "--out", "out.pkl")
    actual, expected = read_test_metrics(Path("test")), RECORDED[name]["scores"]
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=0.05, nan_ok=True)
    if "held_out_images" in RECORDED[name]:
        assert [Path(sample["img_path"]).name for sample in load("out.pkl")] == RECORDED[name][
            "held_out_images"
        ]


@pytest.mark.parametrize("name", mark_slow_except_classification(RUNS))
def test_resume_reproduces_remaining_steps(name, monkeypatch):
    """Equal losses need the same split, labels, preprocessing, teacher and optimizer state."""
    monkeypatch.setattr(amp, "has_bfloat16", lambda: True)  # as when recorded
    run, expected = RUNS[name], RECORDED[name]["remaining_steps"]
    run.write_inputs()
    run_train(*run.train_arguments, "--work-dir", "work", "--resume", run.checkpoint)
    steps = read_logged_steps("work")
    assert steps["lr"] == pytest.approx(expected["lr"], rel=1e-6)
    if has_recorded_random_stream():
        # bfloat16, and ties among a detector's proposals, vary by CPU.
        tolerance = dict(amp=5e-2, instance_segmentation=1e-2).get(name, 1e-3)
        assert steps["loss"] == pytest.approx(expected["loss"], rel=tolerance)
    assert read_last_checkpoint("work")["meta"]["iter"] == read_checkpoint(run.checkpoint)["meta"][
        "iter"
    ] + len(steps["lr"])
