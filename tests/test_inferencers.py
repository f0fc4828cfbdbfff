"""The toolboxes' inferencers give the same results as `Predictor`."""

from pathlib import Path

import numpy as np
import pytest
from mmdet.apis import DetInferencer
from mmpretrain import ImageClassificationInferencer
from mmseg.apis import MMSegInferencer

from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.predict import Predictor

from .released.runs import RUNS, generate_sample, save_image

pytestmark = pytest.mark.slow


def run_inferencer_and_predictor(name, inferencer_class, **options):
    """Return the results of the inferencer and of `Predictor` for the released checkpoint `name`."""
    checkpoint = str(RUNS[name].checkpoint)
    Path("config.py").write_text(read_checkpoint(checkpoint)["meta"]["cfg"])
    save_image("image.png", generate_sample(0)[0])
    (expected,) = Predictor(checkpoint, device="cpu").predict(["image.png"])
    return inferencer_class("config.py", checkpoint, device="cpu")("image.png", **options), expected


def test_classification_inferencer_matches_predictor():
    (actual,), expected = run_inferencer_and_predictor(
        "classification", ImageClassificationInferencer, show_dir="out"
    )
    np.testing.assert_allclose(actual["pred_scores"], expected.scores, atol=1e-4)
    assert actual["pred_class"] == expected.classes[expected.labels[0]]
    assert Path("out/image.png").is_file()


def test_detection_inferencer_matches_predictor():
    results, expected = run_inferencer_and_predictor("instance_segmentation", DetInferencer, out_dir="out")
    (actual,), count = results["predictions"], len(expected.scores)
    assert count
    np.testing.assert_allclose(actual["scores"][:count], expected.scores, atol=1e-4)
    np.testing.assert_allclose(actual["bboxes"][0], expected.boxes[0], atol=0.01)
    assert actual["labels"][0] == expected.labels[0]
    assert Path("out/vis/image.png").is_file()


def test_segmentation_inferencer_matches_predictor():
    results, expected = run_inferencer_and_predictor("semantic_segmentation", MMSegInferencer, out_dir="out")
    assert len(np.unique(expected.labels)) > 1
    assert (results["predictions"] == expected.labels).mean() > 0.999
    assert Path("out/vis/image.png").is_file()
