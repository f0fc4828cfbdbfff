import numpy as np
import pytest
import torch
from PIL import Image

from mlt_mm.benchmark.literal import SHSA
from mlt_mm.predict import Predictor
from mlt_mm.tasks.attention import Attention, PyramidLevel
from mlt_mm.utils.errors import UsageError

from ..reference import build_reference_model, randomize_parameters
from .common import TINY_CLASSIFIER, generate_noise_image, get_test_pipeline, write_edited_checkpoint


def compute_reference_weights(predictor, inputs, pixel):
    """Return each block's row of Eq. 6 for `pixel`, from the queries and keys of the paper's algorithm."""
    settings = {
        key: predictor.trained.cfg.model.backbone[key] for key in ("arch", "pool_sizes", "compression_ratios")
    }
    reference_model, _ = build_reference_model(predictor.trained.model.backbone, **settings)
    outputs = []
    for shsa in (module for module in reference_model.modules() if isinstance(module, SHSA)):
        for layer in (shsa.compress, shsa.q, shsa.k):
            layer.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    with torch.no_grad():
        reference_model(inputs)
    rows = []
    for stride, tokens, queries, keys in zip((4, 8, 16, 32), *(outputs[i::3] for i in range(3)), strict=True):
        query = queries[pixel[1] // stride * tokens.shape[2] + pixel[0] // stride]
        rows.append((keys @ query / len(query) ** 0.5).softmax(0).numpy())
    return rows


def add_center_crop(config, _):
    get_test_pipeline(config)[1:-1] = [
        dict(type="ResizeEdge", scale=80),
        dict(type="CenterCrop", crop_size=70),
    ]


def resize_to_need_padding(config, _):
    get_test_pipeline(config)[1]["scale"] = (120, 80)


def enable_sliding_windows(config, _):
    config["model"]["test_cfg"] = dict(mode="slide", crop_size=(96, 128), stride=(48, 64))


@pytest.mark.parametrize(
    ("name", "edit", "window", "expected_extent"),
    [
        # Halved to 120×80 and cut to 70×70, whose map of 18 tokens spans 72.
        ("imagenet", add_center_crop, 0, [(50, 194), (10, 154)]),
        ("coco", resize_to_need_padding, 0, [(0, 256), (0, 192)]),
        # Of the windows at x = 0, 64, 112 and y = 0, 48, 64.
        ("cityscapes", enable_sliding_windows, 4, [(64, 192), (48, 144)]),
    ],
)
def test_attention_weights_match_reference(name, edit, window, expected_extent, trained):
    predictor = Predictor(write_edited_checkpoint(trained(name), edit)[1], device="cpu")
    backbone = randomize_parameters(predictor.trained.model.backbone)
    backbone.stages[2].blocks[0].attention.folds_into_regions = False  # so that both groupings run
    image, (x, y) = generate_noise_image(160, 240) // 4, (141, 101)
    image[y - 1 : y + 1, x - 1 : x + 1] = image[y, x] = (
        255  # a marker to locate the point in the model's input
    )
    image[y - 1, x - 1 : x + 1] = image[y, x - 1] = 254
    inputs = []
    backbone.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))

    attention = predictor(image, channels="rgb", attention=(x, y)).attention

    brightest = np.unravel_index(int(inputs[window][0, 0].argmax()), inputs[window].shape[2:])[::-1]
    for levels, expected in zip(
        attention.stages, compute_reference_weights(predictor, inputs[window], brightest), strict=True
    ):
        assert expected.max() > 1.2 * expected.min()
        np.testing.assert_allclose(
            np.concatenate([level.weights[0].ravel() for level in levels]), expected, atol=1e-4
        )
    global_level = attention.stages[0][0]
    np.testing.assert_allclose([global_level.columns[0], global_level.rows[0]], expected_extent)


def test_attention_rejects_unmappable_point():
    predictor = Predictor(write_edited_checkpoint(TINY_CLASSIFIER, add_center_crop)[1], device="cpu")
    image = Image.fromarray(generate_noise_image(160, 240))
    for corner in ((50, 10), (189, 149)):
        assert predictor(image, attention=corner).attention.point == corner
    for point in ((49, 10), (189, 150), (np.nan, 50)):
        with pytest.raises(UsageError, match="sees x from 50 to 189 and y from 10 to 149 of image 0"):
            predictor(image, attention=point)

    flip_checkpoint = write_edited_checkpoint(
        TINY_CLASSIFIER,
        lambda config, _: get_test_pipeline(config).insert(1, dict(type="RandomFlip", prob=1.0)),
    )
    with pytest.raises(UsageError, match="cannot map a point through RandomFlip"):
        Predictor(flip_checkpoint[1]).predict([], attention=(1, 1))


def test_heatmap_is_brightest_at_largest_weight():
    halves = np.array([[0, 40], [40, 80]])
    level = PyramidLevel(np.array([[[0.1, 0.7], [0.1, 0.1]]]), rows=halves, columns=halves + 80)
    brightness = np.asarray(Attention((5, 70), [[level]], np.zeros((80, 160, 3), np.uint8)).draw()).sum(2)
    assert brightness[40, 280] > 3 * brightness[40, 200]
    assert brightness[40, 200] == brightness[120, 200] == brightness[120, 280] > brightness[120, 80] == 0
