"""Images of more than 8 bits in every command. Their 8-bit originals give the expected results."""

import json
from pathlib import Path

import cv2
import mmengine
import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image

from mlt_mm.apis import check_data as check_data_api
from mlt_mm.apis.publish import publish
from mlt_mm.cli import check_data
from mlt_mm.engine.pixel_range import MIN_LEVELS_KEY, find_image_loaders, resolve_pixel_range
from mlt_mm.predict import Predictor
from mlt_mm.utils.errors import UsageError

from ..data.tiff_files import write_tiff
from ..helpers import (
    ROOT,
    TINY,
    build_training_config,
    get_last_checkpoint_path,
    read_last_checkpoint,
    reset_mmengine_state,
    run_test,
    run_train,
    write_config,
)
from ..predict.common import generate_noise_image, read_result_json, run_predict
from .layouts import TEMPLATES

LOW, STEP = 7000, 2
THERMAL_RANGE = (LOW, LOW + 255 * STEP)
TINY_MODEL = dict(
    backbone=dict(
        arch=dict(widths=(8, 8, 16, 16), depths=(1, 1, 1, 1)), pool_sizes=((1, 2), (1,), (1,), (1,))
    ),
    neck=dict(in_channels=16),
    head=dict(in_channels=16),
)
IMAGE = "val/a/0.png"


def convert_to_thermal(pixels):
    return pixels.astype(np.uint16) * STEP + LOW


def write_class_directories(root, convert):
    for seed, name in enumerate(f"{s}/{c}/{i}.png" for s in ("train", "val") for c in "ab" for i in range(2)):
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(Path(root, name)), convert(generate_noise_image(40, 40, seed)))


def write_tiny_config(name="job.py"):
    loader = dict(num_workers=0)
    return write_config(
        TEMPLATES["imagenet"],
        name,
        model=TINY_MODEL,
        train_dataloader=loader,
        val_dataloader=loader,
        test_dataloader=loader,
        train_cfg=dict(max_epochs=2),
        default_hooks=dict(checkpoint=dict(max_keep_ckpts=2)),
        randomness=dict(seed=0),
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A directory with the datasets 8/ and 16/, and the work dirs run8/ and run16/."""
    root = tmp_path_factory.mktemp("bit_depth")
    for depth, convert in ((8, np.asarray), (16, convert_to_thermal)):
        write_class_directories(root / str(depth), convert)
        options = ["--data-root", root / str(depth), "--work-dir", root / f"run{depth}"]
        run_train(write_tiny_config(root / "job.py"), *options, "--pretrained", "none")
    return root


def assert_same_weights(first, second):
    torch.testing.assert_close(
        dict(read_last_checkpoint(first)["state_dict"]),
        dict(read_last_checkpoint(second)["state_dict"]),
        atol=0,
        rtol=0,
    )


def test_training_matches_the_8_bit_originals(runs):
    assert_same_weights(runs / "run16", runs / "run8")
    assert Config.fromfile(runs / "run16/job.py").pixel_range == THERMAL_RANGE


def test_dumped_config_scales_with_stock_runner(runs):
    init_default_scope("mmpretrain")
    dataset = DATASETS.build(Config.fromfile(runs / "run16/job.py").test_dataloader.dataset)
    expected = DATASETS.build(Config.fromfile(runs / "run8/job.py").test_dataloader.dataset)
    assert torch.equal(dataset[0]["inputs"], expected[0]["inputs"])


def test_resume_keeps_the_stored_range(runs):
    write_class_directories("changed", lambda pixels: convert_to_thermal(pixels // 2))
    options = ["--data-root", "changed", "--work-dir", "resumed", "--resume", runs / "run16/epoch_1.pth"]
    assert build_training_config(runs / "job.py", *options).pixel_range == THERMAL_RANGE
    options[1] = runs / "16"
    run_train(runs / "job.py", *options)
    assert_same_weights("resumed", runs / "run16")


def test_evaluation_with_tta_and_show_dir_matches_8_bit_originals(runs):
    for depth in (8, 16):
        options = ["--data-root", runs / str(depth), "--tta", "--out", f"{depth}.pkl", "--show-dir", depth]
        run_test(runs / "job.py", get_last_checkpoint_path(runs / f"run{depth}"), *options)
    scores, expected = (
        [sample["pred_score"] for sample in mmengine.load(f"{depth}.pkl")] for depth in (16, 8)
    )
    torch.testing.assert_close(scores, expected, atol=0, rtol=0)
    assert Path("16/a/0.png").read_bytes() == Path("8/a/0.png").read_bytes()


def test_check_data_draws_scaled_samples(runs, monkeypatch):
    monkeypatch.setattr(
        check_data_api, "draw_sample_grid", lambda dataset, *_: inputs.append(dataset[0]["inputs"]) or b""
    )
    inputs = []
    reset_mmengine_state()
    check_data.main([str(runs / "job.py"), "--data-root", str(runs / "16"), "--workers", "0"])
    assert inputs[0].max() - inputs[0].min() > 200


def test_predict_scales_files_arrays_and_pil_images(runs):
    expected = Predictor(get_last_checkpoint_path(runs / "run8"), device="cpu")(
        runs / "8" / IMAGE, attention=(20, 20)
    )
    weights = publish(str(get_last_checkpoint_path(runs / "run16")), Path("weights")).weights
    predictor, path = Predictor(weights, device="cpu"), runs / "16" / IMAGE
    loaded_image = Image.open(path)
    loaded_image.load()
    pixels = convert_to_thermal(expected.image)
    for source in (path, pixels, pixels.astype(np.float32), Image.open(path), loaded_image, expected.image):
        result = predictor(source, channels="rgb", attention=(20, 20))
        np.testing.assert_array_equal(result.scores, expected.scores)
        assert (result.draw(), result.attention.draw()) == (expected.draw(), expected.attention.draw())
    big_endian_values = pixels[..., 0].astype(">u2")
    Path("gray.pgm").write_bytes(b"P5 40 40 16383\n" + big_endian_values.tobytes())
    for image in (Image.fromarray(big_endian_values), Image.open("gray.pgm")):
        np.testing.assert_array_equal(predictor(image).image, expected.image[..., [0, 0, 0]])
    loaded_image.paste(0, (0, 0, 5, 5))
    with pytest.raises(UsageError, match="modified PIL image of a 16-bit file"):
        predictor(loaded_image)


def test_predict_with_config_keeps_the_stored_range(runs):
    predictor = Predictor(get_last_checkpoint_path(runs / "run16"), runs / "run8/job.py", "cpu")
    np.testing.assert_array_equal(predictor(runs / "16" / IMAGE).image, Image.open(runs / "8" / IMAGE))


def test_8_bit_model_requires_pixel_range_for_thermal_images(runs):
    checkpoint, path = get_last_checkpoint_path(runs / "run8"), runs / "16" / IMAGE
    with pytest.raises(SystemExit, match=r"erase its contrast.*pixel_range"):
        run_test(runs / "job.py", checkpoint, "--data-root", runs / "16")
    predictor = Predictor(checkpoint, device="cpu")
    with pytest.raises(UsageError, match=r"erase its contrast.*--pixel-range"):
        predictor(path)
    run_predict(checkpoint, path, "--pixel-range", *THERMAL_RANGE)
    # For one image, the command does not fold the weights, which changes the rounding.
    expected = [pytest.approx(entry, abs=1e-7) for entry in predictor(runs / "8" / IMAGE).top()]
    assert read_result_json("predictions/0.png")["top"] == expected


def test_released_checkpoint_still_divides_by_256(runs):
    checkpoint = ROOT / "tests/released/format_1.pth"
    assert set(Predictor(checkpoint, device="cpu")(runs / "16" / IMAGE).image.flat) == {27, 28, 29}
    write_class_directories("dataset", convert_to_thermal)
    for path in ("dataset/meta/train.txt", "dataset/meta/val.txt"):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text("a/0.png 0\n")
    assert build_training_config(TINY, "--data-root", "dataset").pixel_range == THERMAL_RANGE
    assert (
        "pixel_range"
        not in build_training_config(TINY, "--data-root", "dataset", "--resume", checkpoint).dump()
    )


def test_explicit_range_replaces_the_measurement(runs):
    options = ["--data-root", runs / "16", "--pretrained", "none", "--cfg-options", "pixel_range=0,16383"]
    cfg = build_training_config(runs / "job.py", *options)
    assert cfg.pixel_range == cfg.test_dataloader.dataset.pipeline[0].pixel_range == (0, 16383)


def write_frames(split, value_ranges):
    generator = np.random.default_rng(len(value_ranges))
    for index, (low, high) in enumerate(value_ranges):
        path = Path("dataset", split, "ab"[index % 2], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), generator.integers(low, high, (40, 40), np.uint16, endpoint=True))


@pytest.mark.parametrize(
    ("train_range", "val_range"),
    [((7000, 7400), (7450, 7700)), ((7000, 7400), (7390, 7700)), ((0, 65535), (0, 1023))],
)
def test_train_rejects_val_set_with_erased_contrast(train_range, val_range, capsys):
    write_frames("train", [train_range] * 6)
    write_frames("val", [val_range] * 4)
    config_path, message = write_tiny_config(), "Contrast is lost in 4 of 4 sampled val images"
    with pytest.raises(UsageError, match=rf"{message}.*pixel_range=0,4095"):
        build_training_config(config_path, "--data-root", "dataset", "--pretrained", "none")
    reset_mmengine_state()
    with pytest.raises(SystemExit, match="1 problem"):
        check_data.main([str(config_path), "--data-root", "dataset", "--workers", "0"])
    assert message in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*erase its contrast")
def test_outlier_frames_do_not_stop_training(capsys):
    write_frames("train", [(11000, 12000), (100, 103), *[(7000, 7400)] * 38])
    write_frames("val", [(100, 103), *[(7000, 7400)] * 3])
    config_path = write_tiny_config()
    reset_mmengine_state()
    check_data.main([str(config_path), "--data-root", "dataset", "--workers", "0"])
    assert "No problems" in capsys.readouterr().out
    run_train(config_path, "--data-root", "dataset", "--work-dir", "run", "--pretrained", "none")
    low, high = Config.fromfile("run/job.py").pixel_range
    assert 6800 <= low <= 7000 and 7400 <= high <= 7600


def test_explicit_full_range_accepts_10_bit_data():
    write_frames("train", [(0, 1023)] * 6)
    write_frames("val", [(0, 1023)] * 4)
    options = ["--data-root", "dataset", "--pretrained", "none", "--cfg-options", "pixel_range=0,65535"]
    assert (
        build_training_config(write_tiny_config(), *options)[MIN_LEVELS_KEY] == 1
    )  # half of 3.9 levels, rounded down


def test_low_contrast_input_requires_explicit_range(runs):
    write_class_directories("dataset", lambda pixels: convert_to_thermal(pixels // 64))
    checkpoint, path = get_last_checkpoint_path(runs / "run16"), Path("dataset", IMAGE)
    with pytest.raises(SystemExit, match="Contrast is lost in 4 of 4 sampled test images"):
        run_test(runs / "job.py", checkpoint, "--data-root", "dataset")
    predictor = Predictor(publish(str(checkpoint), Path("weights")).weights, device="cpu")
    for source in (path, cv2.imread(str(path), cv2.IMREAD_UNCHANGED)):
        with pytest.raises(UsageError, match=r"erase its contrast.*--pixel-range"):
            predictor(source, channels="bgr")
    assert set(Predictor(checkpoint, device="cpu", pixel_range=THERMAL_RANGE)(path).image.flat) == {
        0,
        1,
        2,
        3,
    }


def test_resolve_pixel_range_keeps_range_of_each_loader():
    loaders = [dict(type="LoadImageFromFile", pixel_range=bounds) for bounds in ((0, 1023), (0, 4095), None)]
    cfg = Config(
        dict(train_dataloader=dict(dataset=dict(datasets=[dict(pipeline=[loader]) for loader in loaders])))
    )
    resolve_pixel_range(cfg, None)
    assert [(loader["type"], loader["pixel_range"]) for loader in find_image_loaders(cfg)] == [
        ("mlt_mm.data.images.LoadImageFromFile", (0, high)) for high in (1023, 4095, 1023)
    ]


@pytest.mark.parametrize("name", ["coco", "ade20k"])
def test_dense_templates_measure_color_float_tiffs(name):
    images = [dict(id=1, file_name="0.tif", height=40, width=48)]
    annotations = [dict(id=1, image_id=1, category_id=1, segmentation=[[0, 0, 20, 0, 20, 20]])]
    for split in ("train", "val"):
        for directory in ("images", "annotations"):
            Path("dataset", directory, split).mkdir(parents=True)
        write_tiff(f"dataset/images/{split}/0.tif", generate_noise_image(40, 48).astype(np.float32) - 100)
        cv2.imwrite(f"dataset/annotations/{split}/0.png", np.eye(40, 48, dtype=np.uint16))
        content = dict(images=images, annotations=annotations, categories=[dict(id=1, name="a")])
        Path(f"dataset/annotations/instances_{split}.json").write_text(json.dumps(content))
    classes = ["--classes", "a", "b"] if name == "ade20k" else []
    cfg = build_training_config(TEMPLATES[name], "--data-root", "dataset", "--pretrained", "none", *classes)
    assert cfg.pixel_range == cfg.train_dataloader.dataset.pipeline[0].pixel_range == (-100, 155)
    assert name == "coco" or tuple(cfg.train_dataloader.dataset.metainfo.template.size) == (40, 48)


def test_export_describes_and_applies_the_range(runs):
    pytest.importorskip("onnxruntime")
    from mlt_mm.export.preprocessing import Preprocessing

    scaled, plain = (
        Preprocessing(Predictor(get_last_checkpoint_path(runs / f"run{depth}"), device="cpu").trained, "")
        for depth in (16, 8)
    )
    assert scaled.description == {**plain.description, "pixel_range": list(THERMAL_RANGE)}
    np.testing.assert_array_equal(scaled(runs / "16" / IMAGE), plain(runs / "8" / IMAGE))
