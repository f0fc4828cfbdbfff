"""Grouping the copies and variants of a source image, and the automatic train/val split."""

from pathlib import Path
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlt_mm.data.hold_out import group_by_basename, select_held_out
from mlt_mm.data.source_images import ImageIdentity, compute_digest, group_by_source

VARIANT_PATTERNS = [
    "{}.jpg",
    "{}.PNG",
    "augmented/{}.jpg",
    "{} (1).jpg",
    "{}(2).jpg",
    "{} - Copy.jpg",
    "{} - Copy (2).jpg",
    "{} - Kopie.jpg",
    "{} copy 2.jpg",
    "{} (copy).jpg",
    "Copy of {}.jpg",
    "0a1b2c3d-{}.jpg",
    "upload/1/ffee0011-{}_flip.jpg",
    "{}_jpg.rf.0123456789abcdef0123456789abcdef.jpg",
    "{}_png.rf.fedcba9876543210fedcba9876543210_jpg.rf.0123456789abcdef0123456789abcdef.jpg",
    "{}_aug1.jpg",
    "{}_aug_12.jpg",
    "{}.jpg_aug0.jpg",
    "{}_hflip.jpg",
    "{}-flipped.jpg",
    "{}_flip_lr_rot90.jpg",
    "{}_rot-15.jpg",
    "{}_rotated_270.jpg",
    "{}_blur_1.5.jpg",
    "flipped_{}.jpg",
    "{}_GaussianBlur.jpg",
    "{}_RandomBrightnessContrast.jpg",
    "{}_elastic_flip.jpg",
    "{}_r90.jpg",
    "{}_0.jpg",
    "{}-edited.jpg",
    "{} 2.jpg",
    "images_original_{}.jpg_0b1c2d3e-1111-2222-3333-444455556666.jpg",
]
SERIES_PATTERNS = [
    "{}.jpg",
    "IMG_{:04}.jpg",
    "clip_1_{}.jpg",
    "photo ({}).jpg",
    "leaf_rot_{}.jpg",
    "crop_{}.jpg",
    "aug_{}.jpg",
    "15_aug_{}.jpg",
    "202401{:02}-camera.jpg",
    "case{}/image.png",
    "abcdef{:02}-image.jpg",
    "image{}_jpg.rf.0123abcd.jpg",
]


def group_names(names):
    return sorted(group.indices for group in group_by_source([ImageIdentity(name) for name in names]))


@pytest.mark.parametrize("pattern", VARIANT_PATTERNS)
def test_variant_is_grouped_with_its_original(pattern):
    names = [
        name_pattern.format(f"img_{index}") for index in range(3) for name_pattern in ("{}.jpg", pattern)
    ]
    assert group_names(names) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    "pattern", ["{}_aug{}.jpg", "{}_aug_{}.jpg", "{}_jpg.rf.{:032x}.jpg", "{}_rot{}.jpg"]
)
def test_variants_are_grouped_without_their_original(pattern):
    names = [pattern.format(f"img_{source}", variant) for source in range(6) for variant in range(20)]
    assert group_names(names) == [list(range(start, start + 20)) for start in range(0, 120, 20)]


@pytest.mark.parametrize("pattern", SERIES_PATTERNS)
@pytest.mark.parametrize("count", [12, 80])
def test_numbered_series_is_not_grouped(pattern, count):
    assert len(group_names([pattern.format(index) for index in range(count)])) == count


@pytest.mark.parametrize(
    "suffixes", [["_GaussianBlur", "_clahe", "_clahe_r90"], [f"_{i}" for i in range(20)]]
)
def test_unknown_suffixes_are_grouped_with_their_original(suffixes):
    names = [f"IMG_{1001 + source}{suffix}.jpg" for source in range(15) for suffix in ("", *suffixes)]
    size = len(suffixes) + 1
    assert group_names(names) == [list(range(start, start + size)) for start in range(0, len(names), size)]


@pytest.mark.parametrize(
    ("bases", "count"), [(["img"], 500), (["img"], 3), (["cam1"], 40), (["cat", "dog"], 8), ("abcdef", 30)]
)
def test_numbered_series_with_base_name_is_not_grouped(bases, count):
    names = [f"{base}{suffix}.jpg" for base in bases for suffix in ("", *(f"_{i}" for i in range(count)))]
    assert len(group_names(names)) == len(names)


def test_variants_of_numbered_series_are_grouped():
    names = [f"photo ({index}){suffix}.jpg" for index in range(20) for suffix in ("", "_flip")]
    assert group_names([*names, "photo.jpg"]) == [*([i, i + 1] for i in range(0, 40, 2)), [40]]


def test_generic_roboflow_name_is_not_grouped():
    images = [ImageIdentity(f"image_jpg.rf.{UUID(int=i).hex}.jpg", None, "image.jpg") for i in range(200)]
    assert len(group_by_source(images)) == 200


def test_content_and_names_are_linked_transitively():
    contents = {"a.jpg": b"1", "b.jpg": b"1", "b_flip.jpg": b"2", "c.jpg": b"3", "d.jpg": b"4"}
    for name, content in contents.items():
        Path(name).write_bytes(content)
    images = [ImageIdentity(name, compute_digest(name)) for name in (*contents, "missing.jpg", "absent.jpg")]
    images.append(ImageIdentity("renamed.jpg", None, "c.jpg"))
    assert sorted(group.indices for group in group_by_source(images)) == [[0, 1, 2], [3, 7], [4], [5], [6]]


@given(count=st.integers(2, 200))
def test_select_held_out_matches_version_1_and_is_stable_under_growth(count):
    def select_validation_indices(image_count, group=group_by_source):
        images = [ImageIdentity(f"{index}.png") for index in range(image_count)]
        return select_held_out(group(images), range(image_count))

    held_out, held_out_after_growth = select_validation_indices(count), select_validation_indices(1000)
    assert 0 < len(held_out) < count
    assert held_out == select_validation_indices(count, group_by_basename)
    assert held_out_after_growth & set(range(count)) <= held_out
    assert 170 < len(held_out_after_growth) < 230


@given(labeled_indices=st.sets(st.integers(0, 39), min_size=2, max_size=4))
def test_select_held_out_gives_both_splits_labeled_image(labeled_indices):
    held_out = select_held_out(
        group_by_source([ImageIdentity(f"{i}.png") for i in range(40)]), labeled_indices
    )
    assert labeled_indices & held_out and labeled_indices - held_out
