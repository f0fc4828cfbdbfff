"""With the same seed, the configs' pipelines and the toolboxes' stock pipelines give the same samples."""

import pickle

import cv2
import mmcv
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmcv.transforms.utils import cache_random_params
from mmdet.structures.mask import BitmapMasks
from mmengine.registry import DATASETS

from mlt_mm.benchmark.recipes import load_recipe, use_stock_components
from mlt_mm.data.detection import Window, WindowedMasks
from mlt_mm.data.masks import _contains_any
from mlt_mm.data.resized_crop import ResizedImage
from mlt_mm.data.segmentation import PackSegInputs, RandomCrop
from mlt_mm.tasks import get_task

# Before 4.11, warpAffine rounds source coordinates to 1/32 pixel.
WARP_TOLERANCE = 1 if tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 11) else 9


def run_pipeline(cfg):
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    np.random.seed(0)
    outputs = []
    for item in (dataset[index] for index in range(16)):
        sample = pickle.loads(pickle.dumps(item["data_samples"]))
        if "gt_sem_seg" in sample:
            labels = [sample.gt_sem_seg.data]
        else:
            labels = [sample.gt_instances.bboxes.tensor, sample.gt_instances.masks.masks]
        outputs.append([item["inputs"], *labels, sample.img_shape, sample.ori_shape])
    packages = {type(step).__module__.split(".")[0] for step in dataset.pipeline.transforms}
    return outputs, np.random.rand(), packages


@pytest.mark.parametrize("name", ["coco", "ade20k", "cityscapes"])
def test_pipeline_matches_stock_outputs_and_random_draws(name, data):
    cfg = load_recipe(name, data[name])
    (*actual, actual_packages), (*expected, stock_packages) = (
        run_pipeline(cfg),
        run_pipeline(use_stock_components(cfg)),
    )
    assert actual_packages - stock_packages == {"mlt_mm"}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def build_training_config(name, data, edit_pipeline):
    cfg = load_recipe(name, data[name])
    edit_pipeline(cfg.train_dataloader.dataset.pipeline)
    stock = use_stock_components(cfg)
    cfg.train_dataloader = get_task(cfg).override_components(cfg, cfg.train_dataloader)
    return cfg, stock


@pytest.mark.parametrize("name", ["ade20k", "cityscapes"])
def test_deferred_resize_changes_only_the_rounding_of_pixels(name, data):
    # Without PhotoMetricDistortion, which amplifies differences.
    cfg, stock = build_training_config(name, data, lambda pipeline: pipeline.pop(5))
    (actual, actual_draw, _), (expected, expected_draw, _) = run_pipeline(cfg), run_pipeline(stock)
    assert actual_draw == expected_draw
    torch.testing.assert_close([row[1:] for row in actual], [row[1:] for row in expected], rtol=0, atol=0)
    errors = [
        (row[0].int() - reference[0]).abs().max() for row, reference in zip(actual, expected, strict=True)
    ]
    assert 0 < max(errors) <= WARP_TOLERANCE


def test_step_between_resize_and_crop_receives_an_array(data):
    rotation = dict(type="RandomRotate", prob=1.0, degree=10)
    cfg, stock = build_training_config("cityscapes", data, lambda pipeline: pipeline.insert(3, rotation))
    torch.testing.assert_close(run_pipeline(cfg)[:2], run_pipeline(stock)[:2], rtol=0, atol=0)


@pytest.mark.parametrize("crop_type", [RandomCrop, RandomCrop.__base__])
def test_crop_shares_its_random_parameters(crop_type):
    crop, image = crop_type(4), np.arange(3000).reshape(50, 60)
    with cache_random_params(crop):
        first, second = (crop({"img": image})["img"] for _ in range(2))
    np.testing.assert_array_equal(first, second)


SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(source_shape=SHAPES, shape=SHAPES, corner=st.tuples(st.floats(0, 0.9), st.floats(0, 0.9)), size=SHAPES)
def test_slice_of_resized_image_matches_resize_then_crop(source_shape, shape, corner, size):
    source = np.random.default_rng(0).integers(256, size=(*source_shape, 3), dtype=np.uint8)
    top, left = np.multiply(corner, shape).astype(int)
    index = np.s_[top : top + size[0], left : left + size[1], ...]
    actual, expected = ResizedImage(source, (*shape, 3))[index], mmcv.imresize(source, shape[::-1])[index]
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).max() <= WARP_TOLERANCE


@given(
    shape=SHAPES,
    channels=st.sampled_from([(), (3,), (4,)]),
    dtype=st.sampled_from([np.uint8, np.float32]),
    flipped_axes=st.sampled_from([(), (0,), (1,), (0, 1)]),
)
def test_packing_transposes_any_image(shape, channels, dtype, flipped_axes):
    image = np.flip(np.random.default_rng(0).integers(256, size=shape + channels).astype(dtype), flipped_axes)
    image = image.copy() if 1 in shape else image  # torch rejects a negative stride of length 1
    inputs = PackSegInputs()({"img": image})["inputs"]
    assert inputs.is_contiguous()
    np.testing.assert_array_equal(inputs, np.atleast_3d(image).transpose(2, 0, 1), strict=True)


@given(shape=SHAPES, selected=st.sets(st.sampled_from([0, 1, 2, 7, 253, 254, 255])), seed=st.integers(0, 9))
def test_range_check_matches_table_lookup(shape, selected, seed):
    rng = np.random.default_rng(seed)
    values = rng.choice(rng.choice([0, 1, 3, 7, 8, 254, 255], 2), shape).astype(np.uint8)
    is_selected = np.isin(np.arange(256), list(selected))
    assert _contains_any(values, is_selected) == is_selected[values].any()


def create_windowed_and_bitmap_masks(seed):
    rng = np.random.default_rng(seed)
    shapes = [(0, 0), (20, 30), *rng.integers(1, 12, (3, 2))]
    windows = [
        Window(rng.integers(21 - h), rng.integers(31 - w), rng.integers(2, size=(h, w), dtype=np.uint8))
        for h, w in shapes
    ]
    return WindowedMasks(windows, 20, 30), BitmapMasks(WindowedMasks(windows, 20, 30).masks, 20, 30)


SIZES = st.tuples(st.integers(2, 90), st.integers(2, 90))
OPERATIONS = st.one_of(
    st.tuples(st.just("resize"), SIZES),
    st.tuples(st.just("rescale"), st.sampled_from([0.7, 1.9, (80, 50)])),
    st.tuples(st.just("flip"), st.sampled_from(["horizontal", "vertical", "diagonal"])),
    st.tuples(st.just("pad"), st.just((400, 400))),
    st.tuples(st.just("crop"), st.just(np.array([0, 1, 9, 9]))),
    st.tuples(st.just("__getitem__"), st.sampled_from([0, [0, 0], slice(None, None, -1)])),
)


@pytest.mark.parametrize("is_materialized", [False, True])
@given(seed=st.integers(0, 99), operations=st.lists(OPERATIONS, min_size=1, max_size=3))
def test_windowed_masks_match_bitmap_masks(is_materialized, seed, operations):
    actual, expected = create_windowed_and_bitmap_masks(seed)
    if is_materialized:
        actual.to_ndarray()
    for name, argument in operations:
        if name != "pad" or expected.height < 400:
            actual, expected = getattr(actual, name)(argument), getattr(expected, name)(argument)
    assert (len(actual), actual.height, actual.width) == (len(expected), expected.height, expected.width)
    np.testing.assert_array_equal(actual.masks, expected.masks)


@pytest.mark.parametrize("binarize", [True, False])
def test_crop_and_resize_matches_bitmap_masks(binarize):
    boxes = np.array([[0, 0, 30, 20], [2.5, 3, 11, 17.2], [9, 1, 28, 8], [1, 1, 29, 19]], np.float32)
    actual, expected = (
        masks.crop_and_resize(boxes, (7, 7), np.array([4, 1, 1, 2]), binarize=binarize).masks
        for masks in create_windowed_and_bitmap_masks(0)
    )
    assert expected.any()
    np.testing.assert_array_equal(actual, expected)


def test_windowed_masks_keep_writes_to_array():
    modified, replaced = create_windowed_and_bitmap_masks(0)[0], create_windowed_and_bitmap_masks(0)[0]
    modified.masks[:] = 1
    replaced.masks = np.ones((2, 20, 30), np.uint8)
    assert (modified.flip().areas.sum(), replaced.flip().areas.sum()) == (5 * 600, 2 * 600)
    assert type(modified) is type(replaced) is WindowedMasks
    assert (len(replaced), len(replaced[0]), replaced.pad((21, 31)).masks.sum()) == (2, 1, 2 * 600)
    box = np.array([[0, 0, 30, 20]], np.float32)
    assert modified.crop_and_resize(box, (7, 7), np.array([0])).masks.all()
    assert len(WindowedMasks.cat([modified, replaced])) == 7


def test_windowed_masks_stay_windowed_through_training_transforms():
    masks = create_windowed_and_bitmap_masks(0)[0].rescale(1.9).flip().pad((64, 64))[[1, 2]]
    masks.crop_and_resize(np.array([[0, 0, 9, 9]], np.float32), (7, 7), np.array([0]))
    assert len(masks.windows) == 2
