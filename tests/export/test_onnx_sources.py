"""Export from a work directory, and of models with a timm backbone."""

from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS

from mlt_mm.cli import export
from mlt_mm.export import MIN_TORCH_VERSION
from mlt_mm.models.timm_features import MLTTimmBackbone
from mlt_mm.predict import Predictor

from ..predict.common import RELEASED_CHECKPOINTS, generate_noise_image, write_edited_checkpoint

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("timm")
pytestmark = pytest.mark.skipif(torch.__version__ < MIN_TORCH_VERSION, reason="too old to export")


def write_work_directory(architecture, out_index):
    """Write a work directory with one checkpoint, of a classifier on the timm model `architecture`."""

    def edit(config, state):
        arguments = dict(architecture=architecture, out_indices=(out_index,))
        config["model"]["backbone"] = dict(type="MLTTimmBackbone", **arguments)
        config["model"]["neck"] = dict(type="GlobalAveragePooling")
        config["model"]["head"]["in_channels"] = MLTTimmBackbone(**arguments).out_channels[0]
        state.clear()
        state.update(MODELS.build(Config(config).model).state_dict())

    Path("work").mkdir()
    _, checkpoint = write_edited_checkpoint(RELEASED_CHECKPOINTS["classification"], edit)
    return Path(checkpoint).rename("work/epoch_1.pth")


def test_timm_classifier_exports_from_work_directory():
    checkpoint = write_work_directory("test_resnet", 3)
    export.main(["work", "model.onnx"])
    image = generate_noise_image(50, 70)
    actual, expected = (
        Predictor(path, device="cpu")(image, channels="rgb") for path in ("model.onnx", checkpoint)
    )
    assert np.ptp(expected.scores) > 1e-3
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-6)
    assert actual.palette == expected.palette


@pytest.mark.parametrize(
    ("architecture", "out_index", "options", "message"),
    [
        ("test_vit", 2, [], "only if it runs at dynamic image sizes"),
        ("test_resnet", 3, ["--backbone-and-neck"], "neck does not output feature maps.*--backbone"),
    ],
)
def test_export_rejects_unsupported_network(architecture, out_index, options, message):
    write_work_directory(architecture, out_index)
    with pytest.raises(SystemExit, match=message):
        export.main(["work", "model.onnx", *options])
    assert not Path("model.onnx").exists()
