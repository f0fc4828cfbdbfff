"""MLT_IMAGE_CACHE never changes the pixels that a job reads."""

import cv2
import kornia_rs
import numpy as np
import pytest

from mlt_mm.data.images import LoadImageFromFile
from mlt_mm.data.importers import decoded_cache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MLT_IMAGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(decoded_cache, "RESERVED_BYTES", 0)
    return tmp_path / "cache"


def write_image(path, seed):
    image = np.random.default_rng(seed).integers(256, size=(12, 20, 3), dtype=np.uint8)
    cv2.imwrite(str(path), image)
    return image


def load_image(path):
    return LoadImageFromFile()({"img_path": path})["img"]


def test_later_reads_skip_decoding(tmp_path, monkeypatch):
    expected = write_image(path := tmp_path / "a.png", 0)
    load_image(path)[:] = 0
    monkeypatch.setattr(kornia_rs.io, "decode_image_png_u8", lambda *_: pytest.fail("decoded again"))
    load_image(path)[:] = 0
    np.testing.assert_array_equal(load_image(path), expected)


def test_replaced_file_is_decoded_again(tmp_path):
    for seed in range(2):
        expected = write_image(tmp_path / "a.png", seed)
        np.testing.assert_array_equal(load_image(tmp_path / "a.png"), expected)


@pytest.mark.parametrize("length", [0, 20, 500])
def test_truncated_entry_is_rewritten(tmp_path, cache_directory, length):
    expected = write_image(path := tmp_path / "a.png", 0)
    load_image(path)
    (entry,) = cache_directory.iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:length])
    np.testing.assert_array_equal(load_image(path), expected)
    assert entry.read_bytes() == content


@pytest.mark.parametrize("reason", ["would remain free", "File exists"])
def test_unwritable_cache_warns_and_decodes(tmp_path, cache_directory, monkeypatch, reason):
    expected = write_image(path := tmp_path / "a.png", 0)
    if reason == "File exists":
        cache_directory.touch()
    else:
        monkeypatch.setattr(decoded_cache, "RESERVED_BYTES", 2**62)
    with pytest.warns(UserWarning, match=f"MLT_IMAGE_CACHE=.*stores no new images: .*{reason}"):
        np.testing.assert_array_equal(load_image(path), expected)
    assert not list(tmp_path.rglob("*.npy"))
