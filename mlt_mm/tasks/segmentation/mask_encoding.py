"""Deciding whether a dataset's masks store class indices, two classes as 0 and 255, or colors."""

import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ...data.label_values import DEFAULT_IGNORE_INDEX, to_mask_values
from ...data.mask_files import (
    BINARY,
    COLOR,
    ENCODING_KEY,
    INDEX,
    ZERO_AND_ONE,
    ColorTable,
    MaskFile,
    decode_binary,
    decode_colors,
    decode_indices,
    open_mask,
)
from ...utils.errors import UsageError
from ..templates import TemplateRequest

_BLACK_AND_WHITE = "black and white"  # 1-bit or palette images, which may be among 0/1 or 0/255 masks
_SAMPLE_COUNT = 50  # of masks that are not uniform


def select_encoding(
    request: TemplateRequest, paths: Sequence[str], colors: ColorTable, class_count: int, ignore_index: int
) -> str:
    """Return the encoding of the masks at `paths`. A resumed run keeps that of its checkpoint."""
    stored = request.template_meta.get(ENCODING_KEY)
    if stored == ZERO_AND_ONE and request.ignore_index is not None:
        if "train" in request.splits and ignore_index != DEFAULT_IGNORE_INDEX:
            raise UsageError(f"The run was started without --ignore-index {ignore_index}. Omit the option.")
        stored = INDEX
    if request.template_meta and ("train" in request.splits or not stored):
        return stored or INDEX
    is_ignore_index_free = ignore_index == DEFAULT_IGNORE_INDEX if stored else request.ignore_index is None
    may_be_binary = class_count == 2 and is_ignore_index_free
    if not (colors or may_be_binary):
        return INDEX
    examples = _classify_masks(paths, colors, ignore_index)
    if not examples:
        return stored or INDEX
    if 2 * len(examples.get(COLOR, ())) > sum(map(len, examples.values())):
        return COLOR
    if not may_be_binary or INDEX in examples:
        return INDEX
    if list(examples) == [_BLACK_AND_WHITE]:
        return stored if stored in (INDEX, ZERO_AND_ONE) else BINARY
    if BINARY not in examples:
        # The reader then rejects the 0/255 masks that are not in the sample.
        return INDEX if stored == INDEX else ZERO_AND_ONE
    binary_path = examples[BINARY][0]
    if stored == INDEX:
        if ZERO_AND_ONE in examples or _BLACK_AND_WHITE in examples:
            return INDEX
        raise UsageError(
            f"Masks such as {binary_path} have 0 and 255, and never 1, but the checkpoint was trained with "
            "255 as the ignore index. Save the second class as 1."
        )
    if ZERO_AND_ONE in examples:
        raise UsageError(
            f"{binary_path} has the values 0 and 255, and {examples[ZERO_AND_ONE][0]} has 0 and 1. If 255 "
            "is the second class, save all masks with the same values. If it is ignored, pass "
            "--ignore-index 255."
        )
    return BINARY


def _classify_masks(paths: Sequence[str], colors: ColorTable, ignore_index: int) -> dict[str, list[str]]:
    """Group a sample of `paths` by encoding. The sample is the same on every rank."""
    examples: dict[str, list[str]] = defaultdict(list)
    for path in random.Random(0).sample(paths, len(paths)):
        with suppress(UsageError):  # dataset validation reports invalid files
            mask = open_mask(path)
            if (mask.pixels != mask.pixels[0, 0]).any():
                examples[_classify_mask(mask, colors, ignore_index)].append(path)
        if sum(map(len, examples.values())) == _SAMPLE_COUNT:
            break
    return dict(examples)


def _classify_mask(mask: MaskFile, colors: ColorTable, ignore_index: int) -> str:
    if colors and not mask.is_jpeg:
        if mask.has_color_channels:
            return COLOR
        with suppress(UsageError):
            labels = decode_colors(mask, colors)
            if mask.is_black_and_white:  # the label map states which class is white
                return COLOR
            is_class = labels != DEFAULT_IGNORE_INDEX
            if (to_mask_values(labels, ignore_index) != decode_indices(mask))[is_class].any():
                return COLOR
    if mask.is_black_and_white:
        return _BLACK_AND_WHITE
    with suppress(UsageError):
        decode_binary(mask)
        return BINARY
    return ZERO_AND_ONE if np.max(decode_indices(mask)) == 1 else INDEX
