import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import format_config, read_stored_config
from mlt_mm.export import MIN_TORCH_VERSION
from mlt_mm.predict import Predictor
from mlt_mm.tasks.classification.export import ClassifierNetwork
from mlt_mm.trained import load_trained

from .common import TINY_CLASSIFIER, generate_noise_image

LOGITS = [1.0, -2.0, 3.0, 0.0, 2.0, 0.5, 4.0, -1.0]
NAMES = [f"tag{label}" for label in range(len(LOGITS))]


def write_checkpoint(**head):
    """Write a multi-label classifier whose logits are `LOGITS` for any image."""
    checkpoint = read_checkpoint(TINY_CLASSIFIER)
    config, state = read_stored_config(checkpoint, ""), checkpoint["state_dict"]
    channel_count = state["head.fc.weight"].shape[1]
    head.update(type="MultiLabelLinearClsHead", num_classes=len(LOGITS), in_channels=channel_count)
    config["model"].update(head=head, train_cfg=None)
    state.update(
        {"head.fc.weight": torch.zeros(len(LOGITS), channel_count), "head.fc.bias": torch.tensor(LOGITS)}
    )
    meta = dict(cfg=format_config(config), dataset_meta=dict(classes=NAMES))
    torch.save(dict(state_dict=state, meta=meta), "model.pth")
    return "model.pth"


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ({}, [6, 2, 4, 0, 5, 3]),
        (dict(topk=2), [6, 2]),
        (dict(thr=0.8, topk=1), [6, 2, 4]),
        (dict(thr=0.99), []),
    ],
)
def test_predictor_reports_and_draws_head_labels(head, expected):
    result = Predictor(write_checkpoint(**head), device="cpu")(np.zeros((320, 320), np.uint8))
    assert result.labels.tolist() == expected
    assert [entry["name"] for entry in result.to_json()["labels"]] == [NAMES[label] for label in expected]
    np.testing.assert_allclose(result.scores, torch.tensor(LOGITS).sigmoid(), rtol=1e-6)
    first_column = dict.fromkeys(map(tuple, np.asarray(result.draw())[:, 0].tolist()))
    assert list(first_column) == [*(result.palette[label] for label in expected), (0, 0, 0)]


def test_single_label_classifier_reports_one_label():
    result = Predictor(TINY_CLASSIFIER, device="cpu")(generate_noise_image(32, 32), channels="rgb")
    assert result.labels.tolist() == [result.top(1)[0]["label"]]
    assert "labels" not in result.to_json()


@pytest.mark.skipif(torch.__version__ < MIN_TORCH_VERSION, reason="too old to export")
def test_exported_metadata_selects_head_labels(monkeypatch):
    onnx = pytest.importorskip("onnx")
    from mlt_mm.export import checks, writing

    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:1])
    writing.export_onnx(write_checkpoint(thr=0.8, topk=1), Path("model.onnx"))
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load("model.onnx").metadata_props}
    assert (metadata["multi_label"], metadata["threshold"], metadata["top_k"]) == (True, 0.8, None)
    Image.fromarray(generate_noise_image(32, 32)).save("photo.jpg")
    labels = Predictor("model.onnx")("photo.jpg").to_json()["labels"]
    assert [entry["name"] for entry in labels] == ["tag6", "tag2", "tag4"]


@pytest.mark.parametrize(
    ("head", "expected"), [(dict(thr=0.5), 1 / 2), (dict(topk=2), 1 / 3), (dict(thr=0.999), 1)]
)
def test_int8_agreement_compares_label_sets(head, expected):
    network = ClassifierNetwork(load_trained(write_checkpoint(**head), device="cpu").model)
    int8_logits, float_logits = np.array([[[3, 1, -1, -5]], [[3, -2, -1, -5]]], np.float32)
    assert network.compute_agreement(int8_logits, float_logits) == pytest.approx(expected)
    assert network.agreement_name == "overlap of labels"
