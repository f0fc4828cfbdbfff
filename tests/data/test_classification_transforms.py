"""With the same seed, the classification transforms give mmpretrain's samples, up to rounding."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmcv import transforms as mmcv_transforms
from mmengine.config import Config
from mmengine.registry import DATASETS
from mmpretrain.datasets import transforms
from mmpretrain.datasets.transforms.auto_augment import RANDAUG_POLICIES
from PIL import Image
from scipy.stats import ks_2samp

from mlt_mm.benchmark.recipes import load_recipe
from mlt_mm.data.classification import PackInputs, RandomErasing, RandomFlip, RandomResizedCrop
from mlt_mm.data.rand_augment import RandAugment
from mlt_mm.tasks import get_task

from ..helpers import ROOT

pytestmark = pytest.mark.every_stack

# OpenCV 4 rounds the coordinates of a bicubic warp to 1/32 pixel.
WARP_TOLERANCE = 1 if int(cv2.__version__.split(".")[0]) >= 5 else 6
TOLERANCES = dict(Shear=WARP_TOLERANCE, Translate=WARP_TOLERANCE, Contrast=1, Sharpness=1, ColorTransform=1)
HPARAMS = dict(pad_val=[104, 116, 124], interpolation="bicubic")
SEEDS = st.integers(0, 2**31)
SHAPES = st.tuples(st.integers(1, 60), st.integers(1, 60))


class NestedConfigs:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, results):
        return results


def create_image(seed, shape):
    """Return noise with a random value range for each channel."""
    random = np.random.default_rng(seed)
    low, high = np.sort(random.integers(0, 256, (2, 3)), axis=0)
    return random.integers(low, high + 1, (*shape, 3)).astype(np.uint8)


def run_transform(transform, image, seed):
    """Return the output, and the next random number, which shows whether the same draws were made."""
    np.random.seed(seed)
    return transform({"img": image}), np.random.rand()


def assert_same_output(transform, stock, image, seed, tolerance=0):
    original = image.copy()
    (output, draw), (expected, expected_draw) = (run_transform(t, image, seed) for t in (transform, stock))
    assert output["img"].dtype == expected["img"].dtype
    np.testing.assert_allclose(output.pop("img").astype(float), expected.pop("img"), atol=tolerance, rtol=0)
    assert (output, draw) == (expected, expected_draw)
    np.testing.assert_array_equal(image, original)


def create_rand_augments(policies, count=1, **options):
    options = dict(magnitude_level=9, magnitude_std="inf", hparams=HPARAMS) | options
    return [cls(policies, count, **options) for cls in (RandAugment, transforms.RandAugment)]


@pytest.mark.parametrize(
    "policy",
    [
        *RANDAUG_POLICIES["timm_increasing"],
        dict(type="Shear", magnitude=2.5, pad_val=7),
        dict(type="Translate", magnitude=1.5),
        dict(type="Translate", magnitude=0.3, interpolation="nearest"),
        dict(type="SolarizeAdd", magnitude=50),
    ],
    ids=lambda policy: policy["type"],
)
def test_rand_augment_operation_matches_stock(policy):
    fast, stock = create_rand_augments([dict(policy, prob=0.9)])
    for seed, shape in enumerate([(1, 1), (1, 9), (9, 1), *[(40, 56), (33, 21)] * 8]):
        image = create_image(seed, shape)[:, :: 1 if seed % 3 else -1]  # RandomFlip returns a view
        assert_same_output(fast, stock, image, seed, TOLERANCES.get(policy["type"], 0))


@pytest.mark.parametrize("name", TOLERANCES)
def test_rand_augment_rounding_has_no_bias(name):
    pair = create_rand_augments([dict(type=name, magnitude_range=(0.1, 0.4), prob=1)])
    fast, stock = (
        np.mean([run_transform(transform, create_image(seed, (40, 40)), seed)[0]["img"] for seed in range(8)])
        for transform in pair
    )
    assert fast == pytest.approx(stock, abs=0.1)  # rounding instead of truncation would add 0.5


def test_rand_augment_leaves_other_images_to_stock_operations():
    policies = [dict(type=name, magnitude=0.3) for name in ("Shear", "Sharpness")]
    pair = create_rand_augments(policies, 2, hparams={})
    for seed in range(8):
        image = create_image(seed, (20, 30))
        assert_same_output(*pair, image.astype(np.float32), seed)
        assert_same_output(*pair, image[..., 0], seed)


@settings(max_examples=60)
@given(seed=SEEDS, shape=SHAPES, scale=SHAPES, interpolation=st.sampled_from(["bilinear", "bicubic"]))
def test_random_resized_crop_matches_pillow(seed, shape, scale, interpolation):
    image = np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
    options = dict(scale=scale, backend="pillow", interpolation=interpolation)
    np.random.seed(seed)
    stock = transforms.RandomResizedCrop(**options)
    top, left, height, width = stock.rand_crop_params(image)
    expected = Image.fromarray(image[top : top + height, left : left + width])
    for size in ((scale[1], height), scale[::-1]):  # the order of the passes depends on Pillow's version
        expected = expected.resize(size, Image.Resampling[interpolation.upper()])
    output = run_transform(RandomResizedCrop(**options), image, seed)[0]
    np.testing.assert_allclose(output["img"].astype(int), expected, atol=2, rtol=0)
    assert output["img_shape"] == (*scale, 3)


@pytest.mark.parametrize("options", [{}, dict(backend="pillow", interpolation="lanczos")])
@given(seed=SEEDS, shape=SHAPES, scale=SHAPES)
def test_random_resized_crop_with_other_filters_equals_stock(options, seed, shape, scale):
    pair = (cls(scale, **options) for cls in (RandomResizedCrop, transforms.RandomResizedCrop))
    assert_same_output(*pair, create_image(seed, shape), seed)


@pytest.mark.parametrize(
    "options", [dict(prob=0.3), dict(prob=[0.3, 0.4], direction=["vertical", "horizontal"])], ids=str
)
def test_random_flip_equals_stock(options):
    pair = RandomFlip(**options), mmcv_transforms.RandomFlip(**options)
    for seed in range(30):
        assert_same_output(*pair, create_image(seed, (4, 5)), seed)


def test_transforms_can_share_their_draws_among_images():
    rand_augment = create_rand_augments([dict(type="Invert"), dict(type="Shear", magnitude=0.3)])[0]
    steps = [RandomFlip(0.5), rand_augment]
    broadcaster = mmcv_transforms.TransformBroadcaster(
        steps, mapping=dict(img=["first", "second"]), auto_remap=True, share_random_params=True
    )
    for seed in range(12):
        np.random.seed(seed)
        output = broadcaster(dict.fromkeys(("first", "second"), create_image(seed, (20, 30))))
        np.testing.assert_array_equal(output["first"], output["second"])


@pytest.mark.parametrize("std", [(57.4, 20.0, 90.0), (1.0, 0.5, 2.0)])
def test_random_erasing_keeps_patch_and_noise_distribution(std):
    options = dict(erase_prob=1.0, mode="rand", fill_color=(103.53, 116.28, 200.0), fill_std=std)
    fast, stock = RandomErasing(**options), transforms.RandomErasing(**options)
    images, expected = (
        np.stack([run_transform(erase, np.full((99, 99, 3), -1), seed)[0]["img"] for seed in range(20)])
        for erase in (fast, stock)
    )
    np.testing.assert_array_equal(images >= 0, expected >= 0)
    noise, expected_noise = (batch[batch[..., 0] >= 0] for batch in (images, expected))
    assert ks_2samp(noise, expected_noise, method="asymp").statistic.max() < 0.015
    assert abs(np.corrcoef(np.hstack([noise[1:], noise[:-1]]).T) - np.eye(6)).max() < 0.03
    first_pixels = {tuple(image[image >= 0][:12]) for image in images}
    assert len(first_pixels) == len(images)
    np.testing.assert_array_equal(run_transform(fast, np.full((99, 99, 3), -1), 0)[0]["img"], images[0])


def test_pack_inputs_equals_stock():
    image = create_image(0, (5, 7))
    for value in (image, image[:, ::-1], image[::-1], image[..., 0], [image, image], Image.fromarray(image)):
        output, expected = (cls()({"img": value})["inputs"] for cls in (PackInputs, transforms.PackInputs))
        torch.testing.assert_close(output, expected, check_stride=True)


def test_imagenet_recipe_gives_stock_samples(data):
    cfg = load_recipe("imagenet", data["imagenet"])
    cfg.train_dataloader.dataset.pipeline[4].fill_std = 0.0  # the noise has its own test
    for loader, sample_count, tolerance in ((cfg.train_dataloader, 64, 0.1), (cfg.val_dataloader, 5, 0)):
        datasets = [
            DATASETS.build(section.dataset)
            for section in (get_task(cfg).override_components(cfg, loader), loader)
        ]
        errors = []
        for index in range(sample_count):
            items = []
            for dataset in datasets:
                np.random.seed(index)
                items.append(dataset[index % len(dataset)])
            assert items[0]["data_samples"].to_dict() == items[1]["data_samples"].to_dict()
            errors.append((items[0]["inputs"].float() - items[1]["inputs"]).abs().mean())
        assert np.mean(errors) <= tolerance
        assert max(errors) <= 10 * tolerance


@pytest.mark.parametrize(
    "name",
    ["imagenet/mlt_8xb128-300e_in1k.py", "custom/classification.py", "distill/distill_mlt_8xb64-100k.py"],
)
def test_configs_use_fast_transforms_unless_check_data_is_off(name):
    cfg = Config.fromfile(ROOT / "configs" / name)
    for check_data in (True, False):
        cfg.check_data = check_data
        pipeline = get_task(cfg).override_components(cfg, cfg.train_dataloader).dataset.pipeline
        stock_types = {step.type for step in pipeline if isinstance(step.type, str)}
        assert stock_types == (set() if check_data else {step.type for step in pipeline})


@pytest.mark.parametrize("is_recorded", [False, True])
def test_steps_of_another_library_keep_their_type(is_recorded, data):
    """`Albumentations` looks up the names of its nested steps in its own library."""
    cfg = load_recipe("imagenet", data["imagenet"])
    nested = [dict(type="RandomResizedCrop", size=(8, 8))]
    cfg.train_dataloader.dataset.pipeline.insert(2, dict(type=NestedConfigs, transforms=nested))
    if is_recorded:
        get_task(cfg).record_components(cfg)
    loader = (
        cfg.train_dataloader if is_recorded else get_task(cfg).override_components(cfg, cfg.train_dataloader)
    )
    steps = DATASETS.build(loader.dataset).pipeline.transforms
    assert type(steps[1]) is RandomResizedCrop
    assert steps[2].transforms == [dict(type="RandomResizedCrop", size=(8, 8))]
