"""Scaling images of more than 8 bits, and measuring their pixel range."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlt_mm.data.images import LoadImageFromFile, read_image_shape
from mlt_mm.data.scaling import EIGHT_BIT, check_contrast, measure_pixel_range, scale_to_uint8
from mlt_mm.utils.errors import UsageError

from ..helpers import create_exif
from .tiff_files import write_tiff

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
GRAY = RGB[..., 0]
TWELVE_BIT = GRAY.astype(np.uint16) * 16
TWELVE_BIT_RANGE = (0, 255 * 16)


def load_rgb(path, pixel_range, **options):
    image = LoadImageFromFile(pixel_range=pixel_range, **options)(dict(img_path=path))["img"]
    return image[..., ::-1] if image.ndim == 3 else image


def create_thermal_frames(count=30):
    generator = np.random.default_rng(0)
    return [generator.integers(7000, 7400, (64, 64)).astype(np.uint16) for _ in range(count)]


@pytest.mark.parametrize("sample_count", [1, 3, 4])
@pytest.mark.parametrize(
    ("dtype", "low", "step", "layout"),
    [
        ("uint16", 7000, 2, {}),
        ("uint16", 0, 16, dict(byte_order=">")),
        ("uint16", 0, 16, dict(is_planar=True)),
        ("uint16", 0, 16, dict(photometric=1)),
        ("int16", -1000, 8, {}),
        ("int32", -1000, 4000, {}),
        ("float32", -1, 0.01, {}),
        ("float32", 20, 0.1, dict(is_planar=True, byte_order=">")),
        ("float64", 0, 1e-9, {}),
    ],
)
def test_scaled_tiff_matches_8_bit_original(dtype, low, step, layout, sample_count):
    original = np.dstack([RGB, GRAY])[..., :sample_count]
    write_tiff("a.tif", (original.astype(float) * step + low).astype(dtype), **layout)
    expected = RGB if sample_count > 1 else RGB[..., [0, 0, 0]]
    np.testing.assert_array_equal(load_rgb("a.tif", (low, low + 255 * step)), expected)
    assert read_image_shape("a.tif") == (20, 30)


@pytest.mark.parametrize(
    ("name", "channels"),
    [("a.png", [0]), ("a.png", [2, 1, 0, 1]), ("a.pgm", [0]), ("a.ppm", [2, 1, 0]), ("lzw.tif", [2, 1, 0])],
)
def test_scaled_16_bit_file_matches_8_bit_original(name, channels):
    cv2.imwrite(name, RGB[..., channels].astype(np.uint16) * 16)
    expected = RGB if len(channels) > 1 else RGB[..., [0, 0, 0]]
    np.testing.assert_array_equal(load_rgb(name, TWELVE_BIT_RANGE), expected)


@pytest.mark.parametrize(
    "options", [dict(imdecode_backend="pillow"), dict(ignore_empty=True), dict(color_type="grayscale")]
)
def test_scaling_applies_under_other_loader_options(options):
    cv2.imwrite("a.png", TWELVE_BIT)
    np.testing.assert_array_equal(np.atleast_3d(load_rgb("a.png", TWELVE_BIT_RANGE, **options))[..., 0], GRAY)


def test_scaled_image_follows_its_exif_orientation():
    Image.fromarray(np.rot90(TWELVE_BIT)).save("a.png", exif=create_exif(6))
    np.testing.assert_array_equal(load_rgb("a.png", TWELVE_BIT_RANGE)[..., 0], GRAY)


def test_8_bit_image_ignores_pixel_range():
    Image.fromarray(RGB).save("a.png")
    np.testing.assert_array_equal(load_rgb("a.png", (7000, 7400)), RGB)


def test_load_image_divides_by_256_without_pixel_range():
    cv2.imwrite("a.png", TWELVE_BIT)
    np.testing.assert_array_equal(load_rgb("a.png", None)[..., 0], GRAY // 16)


@pytest.mark.parametrize(
    ("pixels", "pixel_range", "message"),
    [
        (TWELVE_BIT, EIGHT_BIT, "dividing by 256 would erase"),
        (TWELVE_BIT * 4, EIGHT_BIT, "dividing by 256 would erase"),
        (TWELVE_BIT // 8 + 29000, EIGHT_BIT, "dividing by 256 would erase"),
        (RGB.astype(np.float32), None, "float32 .* has no pixel_range"),
    ],
    ids=["12-bit", "14-bit", "thermal", "float"],
)
def test_load_image_rejects_scaling_that_erases_contrast(pixels, pixel_range, message):
    write_tiff("a.tif", pixels)
    with pytest.raises(UsageError, match=rf"a\.tif .*{message}.*--pixel-range"):
        load_rgb("a.tif", pixel_range)


@pytest.mark.parametrize(
    ("pixels", "pixel_range", "min_level_count"),
    [
        (TWELVE_BIT * 16, TWELVE_BIT_RANGE, 0),
        (GRAY.astype(np.float32) / 255, TWELVE_BIT_RANGE, 0),
        (TWELVE_BIT // 16 + 7450, (7000, 7400), 0),
        (TWELVE_BIT // 16 + 7390, (7000, 7400), 16),
        (TWELVE_BIT // 16 + 6755, (7000, 7400), 16),
        (TWELVE_BIT // 4, (0, 65535), 16),
    ],
    ids=["out of range", "normalized", "all clipped", "mostly above", "mostly below", "10-bit"],
)
def test_check_contrast_rejects_erased_contrast(pixels, pixel_range, min_level_count):
    with pytest.raises(UsageError, match=r"a\.tif has values from .*erase its contrast.*--pixel-range"):
        check_contrast(pixels, pixel_range, min_level_count, "a.tif")


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [(np.full_like(TWELVE_BIT, 257 * 3 + 1), GRAY * 0 + 3), (GRAY.astype(np.uint16) // 32 * 257, GRAY // 32)],
    ids=["constant", "dark widened 8-bit"],
)
def test_check_contrast_accepts_lossless_scaling(pixels, expected):
    loader = LoadImageFromFile(pixel_range=(0, 65535))
    loader.min_level_count = 16
    np.testing.assert_array_equal(loader.scale_pixels(pixels, "a"), expected)


def test_dataset_loader_clips_an_outlier_with_a_warning():
    cv2.imwrite("a.png", TWELVE_BIT + 11000)
    with pytest.warns(UserWarning, match=r"a\.png has values from 11"):
        assert set(load_rgb("a.png", (7000, 7400)).flat) == {255}


@pytest.mark.parametrize("original", [GRAY, GRAY // 32, GRAY * 0], ids=["full", "dark", "black"])
def test_8_bit_model_accepts_widened_8_bit_images(original):
    np.testing.assert_array_equal(scale_to_uint8(original.astype(np.uint16) * 257, EIGHT_BIT, "a"), original)


def test_non_finite_values_are_clipped():
    pixels = np.array([[np.nan, -np.inf, np.inf, -3.4e38, 2.0]], np.float32)
    assert scale_to_uint8(pixels, (0, 10), "a").tolist() == [[0, 0, 255, 0, 51]]


def test_load_image_rejects_truncated_tiff():
    write_tiff("a.tif", RGB.astype(np.float32))
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:1000])
    with pytest.raises(UsageError, match=r"a\.tif cannot be decoded"):
        load_rgb("a.tif", (0, 1))


@pytest.mark.parametrize("value", [4095, (5, 5), (0, float("inf")), "auto", ("0", "1")])
def test_load_image_rejects_invalid_pixel_range(value):
    with pytest.raises(UsageError, match="pixel_range must be two numbers"):
        LoadImageFromFile(pixel_range=value)


@given(low=st.integers(-30000, 20000), step=st.integers(1, 40), dtype=st.sampled_from(["int16", "float32"]))
def test_measured_range_restores_the_original(low, step, dtype):
    pixels = (GRAY.astype(int) * step + low).astype(dtype)
    np.testing.assert_array_equal(scale_to_uint8(pixels, measure_pixel_range([pixels]), "a"), GRAY)


def test_measured_range_keeps_brightness_comparable():
    frames = [frame + 100 * index for index, frame in enumerate(create_thermal_frames())]
    assert measure_pixel_range(frames) == (np.min(frames), np.max(frames))


@pytest.mark.parametrize("defect", ["hot pixels", "no-data border", "NaN", "one image in other units"])
def test_measured_range_limits_widening_by_outliers(defect):
    frames = [frame.astype(np.float32) if defect == "NaN" else frame for frame in create_thermal_frames()]
    for frame in frames[: 1 if defect.startswith("one") else None]:
        if defect == "hot pixels":
            frame[0, :8], frame[1, :8] = 16383, 3
        else:
            frame[:20] = {"no-data border": 0, "NaN": np.nan}.get(defect, 60000)
    low, high = measure_pixel_range(frames)
    assert low <= 7000 and high >= 7399 and high - low <= 2 * 400


def test_full_range_16_bit_data_matches_its_8_bit_copy():
    assert measure_pixel_range([GRAY.clip(10, 240).astype(np.uint16) * 257]) == (0, 65535)
