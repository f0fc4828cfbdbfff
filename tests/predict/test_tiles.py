from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.structures import InstanceData
from PIL import Image
from pycocotools import mask as coco_masks

from mlt_mm.metrics.rle import encode_mask, to_json_rle
from mlt_mm.predict import Predictor
from mlt_mm.predict.training_size import get_training_size
from mlt_mm.tasks.detection.cropped_masks import CroppedMask
from mlt_mm.tasks.detection.tile_merging import merge_detections
from mlt_mm.tasks.segmentation import tile_merging
from mlt_mm.tasks.tiling import TileGrid
from mlt_mm.tasks.trained_model import TrainedModel
from mlt_mm.utils.errors import UsageError

from .common import (
    RELEASED_CHECKPOINTS,
    TINY_CLASSIFIER,
    generate_noise_image,
    read_result_json,
    run_predict,
    write_edited_checkpoint,
)

SEGMENTOR = RELEASED_CHECKPOINTS["semantic_segmentation"]
quick_examples = settings(max_examples=25, derandomize=True, deadline=None, database=None)
grids = st.builds(
    TileGrid,
    st.tuples(st.integers(20, 150), st.integers(20, 150)),
    st.tuples(st.integers(40, 64), st.integers(40, 64)),
    st.floats(0.15, 0.5),
)


def find_box(mask):
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return [x, y, x + width, y + height]


def detect_exactly(instance_ids, has_masks):
    """Return the detections of a perfect detector, for a map of instance IDs with 0 as the background."""
    masks = [instance_ids == value for value in np.unique(instance_ids) if value]
    return InstanceData(
        bboxes=np.array([find_box(mask) for mask in masks], np.float32).reshape(-1, 4),
        scores=np.array([0.9 - 1 / (10 + mask.sum()) for mask in masks]),
        labels=np.zeros(len(masks), int),
        **({"masks": list(map(encode_mask, masks))} if has_masks else {}),
    )


def detect_in_tiles(grid, instance_ids, has_masks):
    tiles = (instance_ids[top:bottom, left:right] for left, top, right, bottom in grid.boxes)
    return merge_detections(grid, (detect_exactly(tile, has_masks) for tile in tiles))


def assert_same_instances(actual, expected):
    assert sorted(actual.bboxes.tolist()) == sorted(expected.bboxes.tolist())
    if "masks" in expected:
        assert sorted(rle["counts"] for rle in actual.masks) == sorted(
            to_json_rle(rle)["counts"] for rle in expected.masks
        )


@quick_examples
@given(grids)
def test_tiles_cover_image_with_requested_overlap(grid):
    for spans, length, tile_length in zip(
        (grid.rows, grid.columns), grid.image_shape, grid.tile_shape, strict=True
    ):
        assert (spans[0, 0], spans[-1, 1]) == (0, length)
        assert set(spans[:, 1] - spans[:, 0]) == {min(length, tile_length)}
        assert (spans[:-1, 1] - spans[1:, 0] >= grid.overlap * tile_length - 1e-6).all()
        assert (np.diff(spans[:, 0]) > 0).all()


@quick_examples
@given(grids, st.booleans())
def test_label_map_is_argmax_of_mean_logits(grid, uses_strips):
    logits = np.random.default_rng(0).integers(-99, 99, (len(grid.boxes), 3, *grid.tile_shape))
    total = np.zeros((3, *grid.image_shape))
    for (left, top, right, bottom), tile in zip(grid.boxes, logits, strict=True):
        total[:, top:bottom, left:right] += tile[:, : bottom - top, : right - left]
    with pytest.MonkeyPatch.context() as patch:
        if uses_strips:
            patch.setattr(tile_merging, "_MAX_BAND_ELEMENTS", 0)
            patch.setattr(tile_merging, "_MIN_TILES_PER_STRIP", 1)
        labels = tile_merging.merge_logits(
            grid, lambda indices: iter(torch.tensor(logits[indices])), 3, np.uint8
        )
    np.testing.assert_array_equal(labels, total.argmax(0))


def test_tiled_binary_head_uses_its_threshold():
    def keep_one_channel(config, state):
        config["model"]["decode_head"].update(num_classes=2, out_channels=1, threshold=0.4)
        state["decode_head.conv_seg.weight"] = 0 * state["decode_head.conv_seg.weight"][:1]
        state["decode_head.conv_seg.bias"] = torch.tensor([0.45]).logit()

    predictor = Predictor(write_edited_checkpoint(SEGMENTOR, keep_one_channel)[1], device="cpu", tile=True)
    assert predictor(generate_noise_image(48, 100), channels="rgb").labels.all()
    predictor.trained.model.decode_head.threshold = 0.5
    assert not predictor(generate_noise_image(48, 100), channels="rgb").labels.any()


@pytest.mark.parametrize("has_masks", [False, True])
@quick_examples
@given(grids, st.integers(0, 1000))
def test_touching_objects_of_any_size_are_detected_once_and_whole(has_masks, grid, seed):
    rng = np.random.default_rng(seed)
    rows, columns = (
        np.searchsorted(np.sort(rng.integers(0, length, 3)), np.arange(length)) for length in grid.image_shape
    )
    instance_ids = (rng.permutation(16) * (rng.random(16) < 0.7))[4 * rows[:, None] + columns]
    assert_same_instances(
        detect_in_tiles(grid, instance_ids, has_masks), detect_exactly(instance_ids, has_masks)
    )


def test_masks_separate_neighbors_with_overlapping_boxes():
    instance_ids = np.zeros((150, 170), np.uint8)
    for index in range(4):
        cv2.line(instance_ids, (5 + 9 * index, 10), (130 + 9 * index, 140), index + 1, 3)
    merged = detect_in_tiles(TileGrid(instance_ids.shape, (64, 64), 0.25), instance_ids, has_masks=True)
    assert_same_instances(merged, detect_exactly(instance_ids, has_masks=True))


@pytest.mark.parametrize("seed", [1, 7, 16, 34])
def test_slanted_neighbors_are_not_fused_without_masks(seed):
    rng, instance_ids = np.random.default_rng(seed), np.zeros((160, 200), np.uint8)
    for index in range(25):
        x, y, length, width, angle = map(int, map(rng.integers, (0, 0, 3, 3, 0), (200, 160, 45, 25, 180)))
        ellipse = cv2.ellipse(np.zeros_like(instance_ids), (x, y), (length, width), angle, 0, 360, 1, -1) > 0
        if not instance_ids[ellipse].any():
            instance_ids[ellipse] = index + 1
    merged = detect_in_tiles(TileGrid(instance_ids.shape, (48, 64), 0.5), instance_ids, has_masks=False)
    assert_same_instances(merged, detect_exactly(instance_ids, has_masks=False))


def test_misclassified_fragment_is_dropped_and_other_classes_are_retained():
    def create_instances(boxes, labels):
        return InstanceData(bboxes=np.array(boxes, float), scores=np.ones(2), labels=np.array(labels))

    grid = TileGrid((100, 160), (100, 100), 0.4)  # the tiles start at x = 0 and 60
    merged = merge_detections(
        grid,
        [
            create_instances([[90, 10, 100, 30], [70, 60, 90, 80]], [1, 2]),
            create_instances([[30, 10, 70, 30], [10, 60, 30, 80]], [0, 3]),
        ],
    )
    assert dict(zip(merged.labels.tolist(), merged.bboxes.tolist(), strict=True)) == {
        0: [90, 10, 130, 30],
        2: [70, 60, 90, 80],
        3: [70, 60, 90, 80],
    }


@quick_examples
@given(st.integers(0, 3), st.integers(0, 3), st.integers(0, 2), st.sampled_from([0, 0.5, 0.9, 1]))
def test_cropped_mask_has_rle_of_whole_image(left, top, margin, density):
    crop = np.random.default_rng(left).random((5, 4)) < density
    whole = np.pad(crop, ((top, margin), (left, margin)))
    actual = CroppedMask((left, top), encode_mask(crop)).to_image_rle(*whole.shape)
    assert actual == to_json_rle(coco_masks.encode(np.asfortranarray(whole)))


@pytest.mark.parametrize(
    ("template", "resize", "expected"),
    [
        (dict(size=(180, 240)), dict(scale=(720, 180), keep_ratio=True), (180, 240)),
        (None, dict(scale=(1333, 800), keep_ratio=True), (800, 1333)),
        (None, dict(scale=(2048, 512), keep_ratio=True), (512, 1024)),
        (None, dict(scale=(300, 400)), (400, 300)),
        (None, None, (96, 128)),
    ],
)
def test_training_size(template, resize, expected):
    cfg = Config(dict(model=dict(data_preprocessor=dict(size=(96, 128)))))
    pipeline = [dict(type="Resize", **resize)] if resize else []
    assert get_training_size(TrainedModel(None, cfg, pipeline, (), (), dict(template=template))) == expected


def create_mosaic(crops):
    return np.vstack([np.hstack(crops[:3]), np.hstack(crops[3:])])


@pytest.mark.slow
@pytest.mark.every_stack
def test_segmentor_tiles_equal_crops_and_summary_names_option(capsys):
    predictor = Predictor(SEGMENTOR, device="cpu")
    height, width = predictor.training_size
    crops = [cv2.resize(generate_noise_image(4, 4, seed), (width, height)) for seed in range(6)]
    Image.fromarray(create_mosaic(crops)).save("mosaic.png")
    Image.fromarray(create_mosaic(crops)[:, : 2 * width]).save("twice.png")
    expected = create_mosaic([np.asarray(predictor(crop, channels="rgb").label_map()) for crop in crops])

    run_predict(SEGMENTOR, "mosaic.png", "twice.png", "--out", "resized")
    assert f"mosaic.png is over twice the size of the training images ({width}×{height})" in (
        summary := capsys.readouterr().out
    )
    assert "--tile" in summary
    run_predict(SEGMENTOR, "mosaic.png", "--tile-overlap", 0, "--batch-size", 4)
    assert "--tile" not in capsys.readouterr().out
    assert (np.asarray(Image.open("predictions/mosaic.png.labels.png")) != expected).mean() < 1e-3
    assert (np.asarray(Image.open("resized/mosaic.png.labels.png")) != expected).mean() > 0.02


def test_tiles_keep_scale_of_narrow_image():
    predictor, input_shapes = Predictor(SEGMENTOR, device="cpu", tile=True), set()
    predictor.trained.model.backbone.register_forward_pre_hook(
        lambda _, inputs: input_shapes.add(inputs[0].shape[2:])
    )
    assert predictor(generate_noise_image(5, 400), channels="rgb").labels.shape == (5, 400)
    assert input_shapes == {predictor.training_size}


@pytest.mark.slow
@pytest.mark.every_stack
def test_detector_tiles_equal_crops():
    def keep_best_detections(config, _):
        config["model"]["test_cfg"]["rpn"].update(max_per_img=8)
        config["model"]["test_cfg"]["rcnn"].update(score_thr=0.0, max_per_img=3, mask_thr_binary=0.01)
        config["test_dataloader"]["dataset"]["pipeline"][1]["scale"] = (96, 64)

    _, checkpoint = write_edited_checkpoint(
        RELEASED_CHECKPOINTS["instance_segmentation"], keep_best_detections
    )
    crops = [generate_noise_image(32, 48, seed) for seed in range(6)]
    Image.fromarray(create_mosaic(crops)).save("mosaic.png")
    run_predict(checkpoint, "mosaic.png", "--tile-size", "48x32", "--tile-overlap", 0, "--min-score", 0)

    detections, expected = read_result_json("predictions/mosaic.png")["detections"], []
    for index, result in enumerate(Predictor(checkpoint, device="cpu").predict(crops, channels="rgb")):
        left, top = 48 * (index % 3), 32 * (index // 3)
        for rank, box in enumerate(result.boxes):
            mask = np.pad(result.mask(rank), ((top, 32 - top), (left, 96 - left)))
            expected.append((result.scores[rank], np.add(box, (left, top) * 2), mask))
    expected.sort(key=lambda entry: -entry[0])
    assert len(detections) == 18
    for detection, (score, box, mask) in zip(detections, expected, strict=True):
        assert [detection["score"], *detection["box"]] == pytest.approx([score, *box], abs=1e-4)
        assert mask.any()
        np.testing.assert_array_equal(coco_masks.decode(detection["mask"]), mask)
    assert Image.open("predictions/mosaic.png.overlay.jpg").size == (144, 64)


@pytest.mark.parametrize(
    ("checkpoint", "args", "message"),
    [
        (TINY_CLASSIFIER, ["--tile"], "is a classification model.*for detectors and segmentors"),
        (SEGMENTOR, ["--tile-overlap", 64], "from 0 to 0.75; got 64"),
        (SEGMENTOR, ["--tile-overlap", "nan"], "from 0 to 0.75; got nan"),
        (SEGMENTOR, ["--tile-size", "64x0"], "at least 32 pixels"),
        (SEGMENTOR, ["--tile-size", 20000], "at most 100,000,000 pixels"),
        (SEGMENTOR, ["--tile", "--attention", 1, 1], "Omit it or --tile"),
    ],
)
def test_invalid_tile_options(checkpoint, args, message):
    Image.fromarray(generate_noise_image(8, 8)).save("a.png")
    with pytest.raises(SystemExit, match=message):
        run_predict(checkpoint, "a.png", *args)
    assert not Path("predictions").exists()


def test_tile_size_must_be_integers():
    with pytest.raises(UsageError, match=r"got 64\.5"):
        Predictor(SEGMENTOR, tile_size=64.5)
