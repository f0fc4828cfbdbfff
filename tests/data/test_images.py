"""Loading images and masks: formats, invalid files and EXIF orientation."""

from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mlt_mm.data import images
from mlt_mm.data.images import LoadImageFromFile
from mlt_mm.data.masks import LoadAnnotations, read_mask
from mlt_mm.utils.errors import UsageError

from ..helpers import create_exif

RGB = np.dstack(np.broadcast_arrays(np.arange(48)[None] * 5, np.arange(32)[:, None] * 7, 90)).astype(np.uint8)
LABELS = (np.arange(32)[:, None] // 16 * 2 + np.arange(48) // 24).astype(np.uint8)


def load_rgb(path, exif=None, **sample):
    return LoadImageFromFile(exif=exif)(dict(img_path=path, **sample))["img"][..., ::-1]


def load_mask(path="m.png", options=None, **sample):
    sample = {"seg_map_path": path, "reduce_zero_label": False, "seg_fields": [], **sample}
    return LoadAnnotations(**options or {})(sample)["gt_seg_map"]


@pytest.mark.parametrize(
    ("mode", "name", "format"),
    [
        ("L", "a.jpg", "JPEG"),
        ("CMYK", "a.JPG", "JPEG"),
        ("RGB", "a.JPEG", "PNG"),
        ("RGBA", "a.png", "PNG"),
        ("LA", "a.png", "PNG"),
        ("P", "a.png", "PNG"),
        ("RGB", "a.webp", "WEBP"),
        ("RGB", "a.TIF", "TIFF"),
    ],
)
def test_load_image_matches_pillow(mode, name, format):
    Image.fromarray(RGB).convert(mode).save(name, format)
    np.testing.assert_allclose(load_rgb(name), np.asarray(Image.open(name).convert("RGB")), atol=3)


def test_load_image_scales_16_bits_without_clipping():
    Image.fromarray(RGB[..., 0].astype(np.uint16) * 257).save("a.png")
    np.testing.assert_array_equal(load_rgb("a.png"), RGB[..., [0, 0, 0]])


def test_load_image_accepts_trailing_jpeg_data():
    Image.fromarray(RGB).save("a.jpg")
    Path("b.jpg").write_bytes(Path("a.jpg").read_bytes() + b"a phone's video \xff\xda...")
    np.testing.assert_array_equal(load_rgb("b.jpg"), load_rgb("a.jpg"))


@given(format=st.sampled_from(["JPEG", "PNG", "BMP", "WEBP"]), fraction=st.floats(0, 0.9))
def test_load_image_rejects_truncated_or_empty_file(format, fraction):
    Image.fromarray(RGB).save(content := BytesIO(), format)
    Path("cut.jpg").write_bytes(content.getvalue()[: int(fraction * content.tell())])
    with pytest.raises(UsageError, match=r"cut\.jpg (is empty|cannot be decoded)"):
        load_rgb("cut.jpg")


def test_load_image_rejects_too_many_pixels_before_decoding(monkeypatch):
    monkeypatch.setattr(images, "_decode_to_bgr", None)
    for size in ((10_001, 10_000), (15_000, 15_000)):  # Pillow's own limit is between these sizes
        Image.new("1", size).save("huge.png", compress_level=1)
        with pytest.raises(UsageError, match=r"huge\.png has over 100,000,000 pixels"):
            load_rgb("huge.png")


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_image_applies_exif_orientation(orientation, name):
    Image.fromarray(RGB).save(name, exif=create_exif(orientation))
    np.testing.assert_allclose(load_rgb(name), ImageOps.exif_transpose(Image.open(name)), atol=2)


@pytest.mark.parametrize("task", ["instances", "semantic"])
@pytest.mark.parametrize("drawn_on", ["rotated", "stored"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_load_image_aligns_exif_orientation_with_labels(orientation, drawn_on, task):
    Image.fromarray(RGB).save("a.png", exif=create_exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open("a.png"))) if drawn_on == "rotated" else RGB
    Image.fromarray(expected[..., 0]).save("m.png")
    sample = dict(annotated_shape=expected.shape[:2]) if task == "instances" else dict(seg_map_path="m.png")
    exif = None
    if orientation == 3:  # a rotation by 180° does not change the size
        with pytest.raises(UsageError, match=r"a\.png has EXIF orientation 3.*--exif apply"):
            load_rgb("a.png", **sample)
        exif = "apply" if drawn_on == "rotated" else "ignore"
    np.testing.assert_array_equal(load_rgb("a.png", exif, **sample), expected)


def test_read_mask_applies_exif_orientation():
    Image.fromarray(RGB).save("a.png", exif=create_exif(3))
    Image.fromarray(RGB[..., 0]).save("m.png", exif=create_exif(3))
    np.testing.assert_array_equal(load_rgb("a.png", seg_map_path="m.png")[..., 0], read_mask("m.png"))


def test_load_image_rejects_size_mismatch_with_annotations():
    Image.fromarray(RGB).save("a.png")
    with pytest.raises(UsageError, match=r"a\.png is 48×32, but the annotation file says 96×64"):
        load_rgb("a.png", annotated_shape=(64, 96))


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGB", "RGBA", "I;16"])
def test_load_mask_supports_mode(mode):
    mask = Image.fromarray(LABELS.astype(np.uint16) if mode == "I;16" else LABELS)
    if mode == "P":
        mask.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0, 9, 9, 200])
    (mask if mask.mode == mode else mask.convert(mode)).save("m.png")
    np.testing.assert_array_equal(load_mask(options=dict(num_classes=4)), LABELS)


def test_load_mask_reads_one_bit_as_0_and_1():
    Image.fromarray(LABELS > 1).save("m.png")
    np.testing.assert_array_equal(load_mask(options=dict(num_classes=2)), LABELS // 2)


@pytest.mark.parametrize(
    ("pixels", "format", "message"),
    [
        (RGB, "PNG", "is a color mask"),
        (LABELS, "JPEG", "is a JPEG"),
        (LABELS.astype(np.uint16) + 256, "PNG", "contains values from 256 to 259"),
        (LABELS + 2, "PNG", "contains 4, 5, but the 4 classes have the values 0 to 3"),
        (LABELS[:16], "PNG", "is 48×16, but its image is 48×32"),
    ],
)
def test_load_mask_rejects_invalid_mask(pixels, format, message):
    Image.fromarray(pixels).save("m.png", format)
    with pytest.raises(UsageError, match=f"m.png {message}"):
        load_mask(options=dict(num_classes=4), ori_shape=(32, 48))


def test_load_mask_rejects_255_unless_ignored():
    Image.fromarray(np.array([[0, 11, 255]], np.uint8)).save("m.png")
    with pytest.raises(UsageError, match="contains 255, but"):
        load_mask(options=dict(num_classes=11, ignored=[11]))
