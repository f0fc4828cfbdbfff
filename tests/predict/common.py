"""Helpers for the prediction and export tests."""

import json
from pathlib import Path

import mmengine
import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco_masks

from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import format_config, read_stored_config
from mlt_mm.cli import predict

from ..helpers import ROOT, get_last_checkpoint_path, run_test

TINY_CLASSIFIER = ROOT / "tests/released/format_1.pth"
RELEASED_CHECKPOINTS = {
    task: ROOT / f"tests/released/219a5f3_{task}.pth"
    for task in ("classification", "instance_segmentation", "semantic_segmentation")
}


def run_predict(*args):
    predict.main([str(arg) for arg in args])


def generate_noise_image(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def read_result_json(path):
    return json.loads(Path(f"{path}.json").read_text())


def write_edited_checkpoint(source, edit=None):
    """Apply `edit(config, state_dict)` to a checkpoint or work directory. Return the new config and file."""
    checkpoint = read_checkpoint(get_last_checkpoint_path(source) if source.is_dir() else source)
    config, state = read_stored_config(checkpoint, ""), checkpoint["state_dict"]
    if edit:
        edit(config, state)
    Path("variant.py").write_text(text := format_config(config))
    torch.save({"state_dict": state, "meta": {**checkpoint["meta"], "cfg": text}}, "variant.pth")
    return "variant.py", "variant.pth"


def get_test_pipeline(config):
    return config["test_dataloader"]["dataset"]["pipeline"]


def assert_predict_matches_test_command(config, checkpoint, atol=1e-5):
    """Compare predict with test on the test images, mixed with an image of another shape."""
    is_segmentor = "EncoderDecoder" in Path(config).read_text()
    run_test(config, checkpoint, "--work-dir", "test", "--out", "maps" if is_segmentor else "all.pkl")
    if is_segmentor:
        dataset = mmengine.Config.fromfile(config).test_dataloader.dataset
        image_directory = Path(dataset.data_root, dataset.data_prefix.img_path)
        samples = [dict(img_path=file) for file in sorted(image_directory.rglob("*.*g"))]
    else:
        samples = mmengine.load("all.pkl")
    names = [f"{index}{Path(sample['img_path']).suffix}" for index, sample in enumerate(samples)]
    Path("in").mkdir()
    for name, sample in zip(names, samples, strict=True):
        Path("in", name).symlink_to(Path(sample["img_path"]).resolve())
    Image.fromarray(generate_noise_image(150, 70)).save("in/2 tall.png")

    run_predict(checkpoint, "in", "--batch-size", 3)

    assert len(samples) == 5
    for name, sample in zip(names, samples, strict=True):
        actual = read_result_json(f"predictions/{name}")
        assert (actual["width"], actual["height"]) == Image.open(sample["img_path"]).size
        if is_segmentor:
            _assert_same_label_map(
                actual, Path("maps", sample["img_path"].relative_to(image_directory).with_suffix(".png"))
            )
        elif "pred_score" in sample:
            scores, labels = sample["pred_score"].sort(descending=True, stable=True)
            assert [entry["label"] for entry in actual["top"]] == labels.tolist()
            np.testing.assert_allclose([entry["score"] for entry in actual["top"]], scores, atol=atol)
        else:
            _assert_same_detections(actual["detections"], sample["pred_instances"], atol)


def _assert_same_label_map(actual, file):
    expected, values = (
        np.asarray(Image.open(file)),
        np.asarray(Image.open(f"predictions/{actual['label_map']}")),
    )
    assert len(np.unique(expected)) > 1
    assert (values != expected).mean() < 1e-3  # a batch rounds differently, which may flip a tie
    counts = {entry["value"]: entry["pixels"] for entry in actual["classes"]}
    assert counts == dict(zip(*np.unique(values, return_counts=True), strict=True))


def _assert_same_detections(actual, expected, atol):
    assert len(actual) == len(expected["scores"]) > 0
    assert [detection["label"] for detection in actual] == expected["labels"].tolist()
    np.testing.assert_allclose([detection["score"] for detection in actual], expected["scores"], atol=atol)
    np.testing.assert_allclose(
        [detection["box"] for detection in actual], expected["bboxes"], atol=100 * atol
    )
    assert all(("mask" in detection) == ("masks" in expected) for detection in actual)
    if "masks" in expected:
        masks = coco_masks.decode([detection["mask"] for detection in actual])
        assert masks.any()
        assert (masks != coco_masks.decode(expected["masks"])).sum() <= 2
