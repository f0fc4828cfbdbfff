"""predict and Predictor on ONNX files: released files, untrusted metadata, and unsupported options."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mlt_mm.predict import Predictor
from mlt_mm.predict.training_size import get_training_size
from mlt_mm.utils.errors import UsageError

from ..helpers import ROOT
from ..predict.common import RELEASED_CHECKPOINTS, generate_noise_image, run_predict

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

PREPROCESSING = dict(
    pixel_range=None,
    resize=None,
    center_crop=None,
    channels="RGB",
    mean=[0, 0, 0],
    std=[1, 1, 1],
    pad_to_multiple=1,
    pad_value=0,
)
RESIZE = dict(within=[8, 16], interpolation="bilinear", library="opencv")


def write_segmentor(preprocessing=None, **changes):
    """Write a segmentor whose logits are its input, so each pixel's class is its strongest color."""
    images, logits = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 3, "height", "width"])
        for name in ("images", "logits")
    )
    node = onnx.helper.make_node("Identity", ["images"], ["logits"])
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "colors", [images], [logits]),
        ir_version=8,
        opset_imports=[onnx.helper.make_opsetid("", 17)],
    )
    metadata = {
        "mlt-mm": "0.3.0",
        "task": "segmentation",
        "preprocessing": PREPROCESSING | (preprocessing or {}),
        "classes": ["red", "green", "blue"],
        "mask_values": [0, 1, 2],
        "align_corners": False,
        **changes,
    }
    entries = {key: json.dumps(value) for key, value in metadata.items() if value is not None}
    onnx.helper.set_model_props(model, entries)
    onnx.save(model, "model.onnx")
    Image.fromarray(np.array([[[255, 0, 0], [0, 0, 255], [0, 0, 255]]], np.uint8)).save("photo.png")
    return "model.onnx"


@pytest.mark.every_stack
@pytest.mark.parametrize("task", ["classification", "semantic_segmentation"])
def test_released_onnx_file_predicts_like_its_checkpoint(task):
    content = gzip.decompress((ROOT / f"tests/released/219a5f3_{task}.onnx.gz").read_bytes())
    Path("old model.ONNX").write_bytes(content)
    image = Image.fromarray(generate_noise_image(4, 5)).resize((131, 75))
    with pytest.warns(UserWarning, match="has no (multi_label|mask_values)"):
        actual = Predictor("old model.ONNX")(image)
    expected = Predictor(RELEASED_CHECKPOINTS[task], device="cpu")(image)
    assert (type(actual), actual.classes) == (type(expected), expected.classes)
    np.testing.assert_array_equal(actual.draw(), expected.draw())
    if task == "classification":
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-6)
    else:
        assert len(np.unique(expected.labels)) > 1
        np.testing.assert_array_equal(actual.labels, expected.labels)
        assert (actual.first_value, expected.first_value) == (0, 1)  # as the warning says


@pytest.mark.parametrize("mask_values", [[1, 2, 3], [0, 128, 255], [1, 2, 300]])
def test_label_map_has_mask_values(mask_values):
    run_predict(write_segmentor(dict(pad_to_multiple=4), mask_values=mask_values), "photo.png")
    expected = [[mask_values[0], mask_values[2], mask_values[2]]]
    np.testing.assert_array_equal(Image.open("predictions/photo.png.labels.png"), expected)


def test_metadata_gives_pixel_range_channel_order_and_training_size():
    preprocessing = dict(pixel_range=[0, 1000], channels="BGR")
    predictor = Predictor(write_segmentor(preprocessing, training_images=dict(size=[40, 48])))
    result = predictor(np.array([[[900, 0, 0], [0, 200, 0]]], np.uint16), channels="rgb")
    assert result.labels.tolist() == [[2, 1]]
    assert result.image[0, 1].tolist() == [0, 51, 0]
    assert get_training_size(predictor.trained) == (40, 48)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mlt-mm": None}, "was not written by `mlt-mm export`"),
        (dict(task="backbone and neck"), "only the backbone and neck.*without --backbone"),
        (dict(task="os.system"), "task is 'os.system'"),
        (dict(task=["detection"]), r"task is \['detection'\]"),
        (dict(task="detection"), r"needs the outputs \['boxes'"),
        (dict(classes=None), "classes is missing"),
        (dict(classes=["red", "green"]), "2 classes for 3 logits"),
        (dict(mask_values=[0, 1]), r"mask_values is \[0, 1\]"),
        (dict(palette=[[0, 0, 256]]), "palette is"),
        (dict(training_images=dict(size=[0, 5])), "training_images.size is"),
        (dict(preprocessing=dict(std=[1, 0, 1])), "preprocessing.std is"),
        (dict(preprocessing=dict(mean=[0, float("nan"), 0])), "preprocessing.mean is"),
        (dict(preprocessing=dict(pad_to_multiple=10**6)), "pad_to_multiple is 1000000"),
        (dict(preprocessing=dict(resize=RESIZE | dict(within=[10**6, 10**6]))), "resize.within is"),
        (dict(preprocessing=dict(resize=RESIZE | dict(library={}))), "resize.library is"),
        (dict(preprocessing=dict(resize=dict(type="os.system"))), "resize.exactly is missing"),
    ],
)
def test_invalid_metadata_is_rejected(changes, message):
    with pytest.raises(UsageError, match=f"model.onnx.*{message}"):
        Predictor(write_segmentor(**changes))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (["--amp"], "--amp does not apply"),
        (["--backend", "torch"], "--backend does not apply"),
        (["--config", "photo.png"], "--config does not apply"),
        (["--device", "cuda"], "--device cuda does not apply"),
        (["--attention", 1, 0], "ONNX file.*Omit --attention"),
    ],
)
def test_checkpoint_options_are_rejected(option, message):
    with pytest.raises(SystemExit, match=message):
        run_predict(write_segmentor(), "photo.png", *option)


def test_unreadable_file_is_rejected(monkeypatch):
    with pytest.raises(UsageError, match=r"model\.onnx does not exist"):
        Predictor("model.onnx")
    Path("model.onnx").write_text("version https://git-lfs")
    with pytest.raises(UsageError, match=r"cannot load model\.onnx"):
        Predictor("model.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UsageError, match="pip install onnxruntime"):
        Predictor("model.onnx")
