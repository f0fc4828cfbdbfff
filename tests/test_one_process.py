"""Models of the three toolboxes in one process, used through the toolboxes' own inference functions."""

from itertools import permutations

import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmpretrain import ImageClassificationInferencer
from mmseg.apis import MMSegInferencer, inference_model, init_model

from mlt_mm.config.shipped import config_path, list_config_names

from .helpers import DEMOS, reset_mmengine_state
from .more import create_narrow_config

IMAGE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)


def build_classifier():
    inferencer = ImageClassificationInferencer(str(DEMOS["imagenet"]), pretrained=False, device="cpu")
    return lambda: inferencer(IMAGE)[0]["pred_scores"]


def build_detector():
    model = init_detector(create_narrow_config("retinanet"), device="cpu")
    return lambda: inference_detector(model, IMAGE).pred_instances.to_dict()


def build_segmentor():
    model = init_model(create_narrow_config("mask2former"), device="cpu")
    return lambda: inference_model(model, IMAGE).seg_logits.data


def build_detection_inferencer():
    inferencer = DetInferencer(create_narrow_config("cascade-mask-rcnn"), device="cpu", show_progress=False)
    return lambda: inferencer(IMAGE, return_datasamples=True)["predictions"][0].pred_instances.to_dict()


def build_segmentation_inferencer():
    inferencer = MMSegInferencer(create_narrow_config("segformer"), device="cpu")
    inferencer.show_progress = False
    return lambda: inferencer(IMAGE, return_datasamples=True).seg_logits.data


@pytest.mark.parametrize(
    "builders",
    [
        (build_classifier, build_detector, build_segmentor),
        pytest.param(
            (build_segmentation_inferencer, build_detection_inferencer, build_classifier),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["functions", "inferencers"],
)
def test_predictions_do_not_depend_on_other_loaded_toolboxes(builders):
    def build_with_seed(build):
        torch.manual_seed(0)
        return build()

    expected = []
    for build in builders:
        reset_mmengine_state()
        expected.append(build_with_seed(build)())
    predictors = list(map(build_with_seed, builders))
    # Each toolbox in turn is the default scope.
    for scope, order in zip(["mmpretrain", "mmdet", "mmseg"] * 2, permutations(range(3)), strict=True):
        init_default_scope(scope)
        for index in order:
            torch.testing.assert_close(predictors[index](), expected[index], rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", [name for name in list_config_names() if "distill" not in name]
)  # distillation configs have no test pipeline
def test_config_pipeline_steps_name_their_scope(name):
    cfg = Config.fromfile(config_path(name))
    # The pipeline that each toolbox's inference functions read.
    steps = cfg.test_pipeline if cfg.default_scope == "mmseg" else cfg.test_dataloader.dataset.pipeline

    assert {step.get("_scope_") for step in steps} == {cfg.default_scope}
