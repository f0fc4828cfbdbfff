import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope, init_default_scope
from mmengine.structures import InstanceData
from mmengine.visualization import Visualizer
from PIL import Image

from mlt_mm.apis.publish import publish
from mlt_mm.predict import Classification, Detections, Failure, Predictor, Segmentation
from mlt_mm.tasks.segmentation.prediction import list_mask_values
from mlt_mm.utils.errors import UsageError

from ..helpers import create_exif, get_last_checkpoint_path, reset_mmengine_state, run_train
from ..templates.layouts import STUFF, write_image_mask_pairs
from ..templates.test_templates import write_narrow_template
from .common import (
    RELEASED_CHECKPOINTS,
    TINY_CLASSIFIER,
    assert_predict_matches_test_command,
    generate_noise_image,
    get_test_pipeline,
    write_edited_checkpoint,
)


def remove_mask_head(config, state):
    for key in [key for key in state if ".mask_head." in key]:
        del state[key]
    config["model"]["roi_head"].update(mask_head=None, mask_roi_extractor=None)
    config["test_evaluator"]["metric"] = "bbox"
    get_test_pipeline(config)[1]["scale"] = (150, 150)


def enable_padded_sliding_windows(config, _):
    config["model"]["test_cfg"] = dict(mode="slide", crop_size=(64, 96), stride=(48, 64))
    config["model"]["data_preprocessor"]["test_cfg"] = dict(size_divisor=32)
    get_test_pipeline(config).insert(1, dict(type="Resize", scale=(150, 150), keep_ratio=True))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("imagenet", None),
        ("coco", None),
        ("coco", remove_mask_head),
        ("ade20k", None),
        ("cityscapes", enable_padded_sliding_windows),
    ],
)
def test_predict_matches_test_command(name, edit, trained):
    assert_predict_matches_test_command(*write_edited_checkpoint(trained(name), edit))


def test_published_template_keeps_mask_values(data, trained):
    arguments = [
        write_narrow_template("ade20k"),
        "--data-root",
        write_image_mask_pairs(data, first=1).resolve(),
        "--work-dir",
        "run",
    ]
    load_option = f"load_from={get_last_checkpoint_path(trained('cityscapes'))}"
    options = ["--cfg-options", load_option, "train_cfg.max_epochs=1", "train_cfg.val_begin=2"]
    run_train(*arguments, "--pretrained", "none", "--classes", *STUFF, "--ignore-index", 0, *options)
    config, checkpoint = write_edited_checkpoint(Path("run"))
    assert_predict_matches_test_command(config, publish(checkpoint, Path("weights")).weights)


def test_interleaved_predictors_preserve_mmengine_state(data):
    checkpoints = RELEASED_CHECKPOINTS.values()
    image = min((data["coco"] / "val2017").iterdir())
    reset_mmengine_state()
    predictors, expected_results = [], []
    for checkpoint in checkpoints:
        predictors.append(Predictor(checkpoint, device="cpu"))
        expected_results.append(predictors[-1](image))
    assert list(map(type, expected_results)) == [Classification, Detections, Segmentation]

    init_default_scope("mmseg")
    streams = [predictor.predict([image] * 2, batch_size=1) for predictor in predictors]
    for index in (1, 0, 2, 0, 1, 2):
        result = next(streams[index])
        assert result.to_json() == expected_results[index].to_json()
        assert result.draw() == expected_results[index].draw()
        assert DefaultScope.get_current_instance().scope_name == "mmseg"
        assert torch.is_grad_enabled()
    assert not Visualizer._instance_dict


@pytest.fixture(scope="module")
def classifier():
    return Predictor(TINY_CLASSIFIER, device="cpu")


def test_input_types_give_equal_results(classifier):
    rgb = generate_noise_image(40, 56)
    Image.fromarray(rgb).save("plain.png")
    Image.fromarray(np.rot90(rgb)).save("turned.png", exif=create_exif(6))
    with_alpha = np.dstack([rgb, generate_noise_image(40, 56, 1)[..., 0]])
    expected = classifier("plain.png")
    equivalent_inputs = [
        Path("turned.png"),
        Image.open("turned.png"),
        Image.fromarray(with_alpha),
        rgb,
        with_alpha,
    ]
    results = [
        *classifier.predict([*equivalent_inputs, rgb.astype(np.uint16) * 257], channels="rgb", batch_size=1)
    ]
    for result in [*results, classifier(rgb[..., ::-1], channels="bgr")]:
        np.testing.assert_array_equal(result.image, rgb)
        np.testing.assert_array_equal(result.scores, expected.scores)
    assert (classifier(rgb, channels="bgr").scores != expected.scores).any()

    Image.fromarray(rgb[..., 0].astype(np.uint16) * 257).save("gray.png")
    for gray_input in ("gray.png", Image.open("gray.png"), rgb[..., 0]):
        np.testing.assert_array_equal(classifier(gray_input).image, rgb[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (generate_noise_image(8, 8), "Pass channels='rgb' or"),
        (generate_noise_image(8, 8) / 255, r"float64 of shape \(8, 8, 3\)"),
        (generate_noise_image(8, 8).transpose(2, 0, 1), r"uint8 of shape \(3, 8, 8\)"),
        (torch.zeros(8, 8, 3), "is a Tensor"),
        ("absent.jpg", "absent.jpg cannot be read"),
        (".", "is a directory"),
    ],
    ids=["no order", "floats", "channels first", "tensor", "missing", "directory"],
)
def test_predictor_rejects_invalid_input(image, message, classifier):
    with pytest.raises(UsageError, match=message):
        classifier(image)


def test_failed_image_does_not_fail_its_batch(classifier):
    def raise_on_white_image(_, inputs):
        if inputs[0].amin((1, 2, 3)).max() > 0:
            raise RuntimeError("out of memory")

    images = [
        generate_noise_image(32, 32, 0),
        np.full((32, 32, 3), 255, np.uint8),
        generate_noise_image(32, 32, 1),
        ".",
    ]
    with classifier.trained.model.backbone.register_forward_pre_hook(raise_on_white_image):
        first, failure, last, empty = classifier.predict(images, channels="rgb")
    assert isinstance(failure, Failure)
    assert failure.message == "image 1: RuntimeError: out of memory"
    assert "There are no images in ." in empty.message
    for result, image in ((first, images[0]), (last, images[2])):
        np.testing.assert_array_equal(result.scores, classifier(image, channels="rgb").scores)


def test_stream_with_reused_buffer_has_bounded_prefetch(classifier):
    frame, numbers = np.zeros((32, 32), np.uint8), itertools.count()

    def generate_frames():
        for number in numbers:
            frame[:] = number
            yield frame

    results = itertools.islice(classifier.predict(generate_frames(), batch_size=4), 40)
    assert [result.image.max() for result in results] == list(range(40))
    assert next(numbers) <= 40 + 2 * 4 + 8


def test_overlays_use_class_colors():
    shared_fields = dict(
        source="a",
        image=np.zeros((90, 120, 3), np.uint8),
        classes=("é", "b"),
        palette=((200, 0, 0), (0, 0, 200)),
    )
    masks = np.zeros((2, 90, 120), bool)
    masks[0, 10:30, 5:25] = masks[1, 60:80, 70:110] = True
    instances = InstanceData(
        bboxes=np.array([[5, 10, 25, 30], [60, 30, 115, 85]], np.float32),
        scores=np.array([0.1, 0.9]),
        labels=np.array([0, 1]),
        masks=masks,
    )
    detections = Detections.from_outputs(instances=instances, **shared_fields)
    np.testing.assert_array_equal(detections.mask(0), masks[1])
    overlay = detections.draw()
    assert [overlay.getpixel(xy) for xy in ((80, 70), (60, 70), (65, 70), (15, 27))] == [
        (0, 0, 100),
        (0, 0, 200),
        (0, 0, 0),
        (0, 0, 0),
    ]
    assert detections.draw(min_score=0).getpixel((15, 27)) == (100, 0, 0)

    overlay = Segmentation(
        labels=masks[1].astype(np.uint8), mask_values=np.array([1, 2]), **shared_fields
    ).draw()
    assert [overlay.getpixel(xy) for xy in ((71, 61), (69, 61))] == [(0, 0, 100), (100, 0, 0)]


def test_label_map_skips_the_ignore_index_of_the_training_masks():
    trained = Predictor(RELEASED_CHECKPOINTS["semantic_segmentation"], device="cpu").trained
    trained = replace(trained, classes=("a", "b", "c"), dataset_meta={})
    dataset = trained.cfg.test_dataloader.dataset
    for settings, expected in [((False, 255), [0, 1, 2]), ((False, 1), [0, 2, 3]), ((True, 255), [1, 2, 3])]:
        dataset.reduce_zero_label, dataset.void_label = settings
        assert list_mask_values(trained).tolist() == expected


def test_label_map_is_16_bit_above_256_classes():
    labels = np.array([[0, 299]], np.uint16)
    result = Segmentation(
        labels=labels,
        mask_values=np.arange(1, 301, dtype=np.uint16),
        source="a",
        image=generate_noise_image(1, 2),
        classes=(),
        palette=(),
    )
    result.label_map().save("map.png")
    assert np.asarray(Image.open("map.png")).tolist() == [[1, 300]]
