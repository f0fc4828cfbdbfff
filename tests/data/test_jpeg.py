"""The JPEG decoder, and the deferred decoding of a crop's rows, against OpenCV and the stock pipeline."""

from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmcv.transforms import LoadImageFromFile as StockLoadImageFromFile
from mmpretrain.datasets import transforms
from PIL import Image

from mlt_mm.data import images
from mlt_mm.data.classification import RandomResizedCrop
from mlt_mm.data.images import LoadImageFromFile
from mlt_mm.data.importers.jpeg import decode_plain_jpeg
from mlt_mm.data.unlabelled import UnlabelledImages
from mlt_mm.data.validation.samples import inspect_samples
from mlt_mm.utils.errors import UsageError

from ..helpers import create_exif

pytestmark = pytest.mark.every_stack

NOISE = np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8)
SAMPLING_FACTORS = (0x111111, 0x211111, 0x121111, 0x221111, 0x411111)


def encode_image(mode="RGB", format="JPEG", **options):
    Image.fromarray(NOISE).convert(mode).save(file := BytesIO(), format, **options)
    return file.getvalue()


def decode_with_opencv(content):
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)


def create_dataset(content, *steps):
    Path("images").mkdir(exist_ok=True)
    Path("images/a.JPEG").write_bytes(content)
    return UnlabelledImages(data_root="images", pipeline=steps)


def load_sample(dataset, seed):
    np.random.seed(seed)
    return dataset[0]


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 70)),
    row_fraction=st.floats(0.01, 1),
    sampling_factor=st.sampled_from(SAMPLING_FACTORS),
    restart_interval=st.sampled_from([0, 2]),
    is_progressive=st.booleans(),
    is_gray=st.booleans(),
)
def test_decoded_rows_equal_those_of_opencv(
    shape, row_fraction, sampling_factor, restart_interval, is_progressive, is_gray
):
    options = [
        *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling_factor),
        *(cv2.IMWRITE_JPEG_RST_INTERVAL, restart_interval),
        *(cv2.IMWRITE_JPEG_PROGRESSIVE, int(is_progressive)),
    ]
    content = cv2.imencode(".jpg", NOISE[: shape[0], : shape[1], : 1 if is_gray else 3], options)[1].tobytes()
    expected, row_count = decode_with_opencv(content), int(np.ceil(row_fraction * shape[0]))
    np.testing.assert_array_equal(decode_plain_jpeg(content), expected)
    rows = decode_plain_jpeg(content, row_count)
    np.testing.assert_array_equal(rows[:row_count], expected[:row_count])
    assert len(rows) == (shape[0] if is_progressive else min(row_count + 2, shape[0]))


def test_corrupt_file_gives_the_rows_of_opencv_or_is_left_to_it():
    random, outcomes = np.random.default_rng(0), set()
    original = np.frombuffer(encode_image(quality=5), np.uint8)
    for _ in range(300):
        content = original.copy()
        content[random.integers(2, len(content) - 2)] = random.integers(256)
        rows = decode_plain_jpeg(content.tobytes(), 40)
        outcomes.add(rows is None)
        if rows is not None and (expected := decode_with_opencv(content)) is not None:
            np.testing.assert_array_equal(rows[:40], expected[:40])
    assert outcomes == {False, True}


def test_thumbnail_is_not_mistaken_for_the_frame():
    Image.new("RGB", (8, 8)).save(thumbnail := BytesIO(), "JPEG")
    content = encode_image(comment=thumbnail.getvalue())
    np.testing.assert_array_equal(decode_plain_jpeg(content, 20)[:20], decode_with_opencv(content)[:20])
    assert len(decode_plain_jpeg(content, 20)) == 22


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(encode_image(), id="plain"),
        pytest.param(encode_image("L"), id="gray"),
        pytest.param(encode_image("CMYK"), id="cmyk"),
        pytest.param(encode_image(progressive=True), id="progressive"),
        pytest.param(encode_image(format="PNG"), id="png"),
        pytest.param(encode_image() + b"trailing data", id="trailing"),
        pytest.param(encode_image()[:1500] + b"\xff\xd9", id="short-scan"),
        *(pytest.param(encode_image(exif=create_exif(tag)), id=f"exif{tag}") for tag in (1, 3, 6)),
    ],
)
def test_deferred_decoding_gives_the_stock_sample(content):
    dataset = create_dataset(content, LoadImageFromFile(), RandomResizedCrop(32))
    stock = create_dataset(content, StockLoadImageFromFile(), transforms.RandomResizedCrop(32))
    for seed in range(8):
        np.testing.assert_equal(load_sample(dataset, seed), load_sample(stock, seed))


def test_deferred_decoding_rejects_truncated_file():
    dataset = create_dataset(encode_image()[:-20], LoadImageFromFile(), RandomResizedCrop(8, (0.01, 0.01)))
    with pytest.raises(UsageError, match=r"a\.JPEG cannot be decoded"):
        dataset[0]


def test_deferred_decoding_rejects_too_many_pixels(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 90 * 70 - 1)
    with pytest.raises(UsageError, match=r"a\.JPEG has over 6,299 pixels"):
        create_dataset(encode_image(), LoadImageFromFile(), RandomResizedCrop(8))[0]


def test_decoding_error_names_the_file_in_training_and_in_validation():
    content = encode_image().replace(b"\xff\xc4\0\x1f\0\0", b"\xff\xc4\0\x1f\0\x09", 1)  # a Huffman table
    dataset = create_dataset(content, LoadImageFromFile(), RandomResizedCrop(32))
    with pytest.raises(UsageError, match=r"a\.JPEG cannot be decoded") as error:
        dataset[0]
    assert inspect_samples(dataset, [0]).problems == [str(error.value)]


def test_decoding_is_deferred_only_directly_before_the_crop(monkeypatch):
    row_counts = []

    def record_row_count(content, min_row_count=None):
        row_counts.append(min_row_count)
        return decode_plain_jpeg(content, min_row_count)

    monkeypatch.setattr(images, "decode_plain_jpeg", record_row_count)
    crop = RandomResizedCrop(32, aspect_ratio_range=(2, 2), max_attempts=0)  # rows 27 to 61
    for steps in (
        [LoadImageFromFile(), crop],
        [LoadImageFromFile(), transforms.Invert(prob=1), crop],
        [LoadImageFromFile(to_float32=True), crop],
        [LoadImageFromFile()],
    ):
        assert isinstance(create_dataset(encode_image(), *steps)[0]["img"], np.ndarray)
    assert row_counts == [62, None, None, None]
