"""Parsing YOLO label files, which have one normalized box or polygon on each line."""

import math
import os
from collections.abc import Sequence
from operator import mul
from typing import Any, NamedTuple

from ...utils.errors import UsageError
from ..files import read_numbered_lines
from .object_labels import (
    LOCATION_KEY,
    LabeledImage,
    create_object,
)

_RANGE_TOLERANCE = 0.01  # as in Ultralytics
_CORNER_TOLERANCE = 0.002  # of the image size
UNSUPPORTED_REMEDY = "Export the dataset with axis-aligned boxes or with polygons."


class ClassList(NamedTuple):
    path: str
    names: list[str]  # by class index


def read_label_file(image: LabeledImage, label_path: str, class_list: ClassList) -> None:
    if os.path.isfile(label_path) and not os.path.getsize(label_path):  # noqa: PTH113, PTH202
        return
    unique_rows = set()  # Ultralytics also drops repeated rows
    for line_number, line in read_numbered_lines(label_path):
        location = f"{label_path}, line {line_number}"
        try:
            row = _parse_row(line, class_list)
            if row not in unique_rows:
                geometry = _convert_geometry(row[1:], image.size.height, image.size.width)
                image.objects.append(create_object(class_list.names[int(row[0])], location, **geometry))
                unique_rows.add(row)
        except ValueError as error:
            image.problems.append(f"{location}, {error}")


def _parse_row(line: str, class_list: ClassList) -> tuple[float, ...]:
    try:
        row = tuple(map(float, line.split()))
    except ValueError:
        row = (math.nan,)
    if not all(map(math.isfinite, row)):
        raise ValueError(
            f"is {line[:80]!r}, where numbers separated by spaces are expected. Fix or remove it."
        )
    if len(row) < 5 or len(row) % 2 == 0:
        cause = "A confidence or a track id in column 6" if len(row) == 6 else "A pose label (keypoints)"
        raise ValueError(
            f"has {len(row)} values, where CLASS X Y WIDTH HEIGHT or CLASS X1 Y1 X2 Y2 X3 Y3 ... "
            + (
                "is expected. Fix or remove it."
                if len(row) < 5
                else f"is expected. {cause} is not supported."
            )
        )
    class_count = len(class_list.names)
    if not (row[0].is_integer() and 0 <= row[0] < class_count):
        raise ValueError(
            f"has the class {row[0]:g}, but the names of {class_list.path} have the indices 0 to "
            f"{class_count - 1}. Correct the line, or the names."
        )
    return row


def _convert_geometry(values: Sequence[float], height: int, width: int) -> dict[str, Any]:
    """Return the COCO fields, in pixels, of a normalized box or polygon."""
    if is_box := len(values) == 4:
        center_x, center_y, box_width, box_height = values
    else:
        xs, ys = values[::2], values[1::2]
        box_width, box_height = max(xs) - min(xs), max(ys) - min(ys)
        center_x, center_y = min(xs) + box_width / 2, min(ys) + box_height / 2
    box = (center_x, center_y, box_width, box_height)
    if min(box) < -_RANGE_TOLERANCE or max(box) > 1 + _RANGE_TOLERANCE or min(box[2:]) < 0:
        raise ValueError(
            f"has coordinates from {min(values):g} to {max(values):g}, where fractions of the image from 0 "
            "to 1 are expected. Normalize them."
            + ("" if is_box else " Pose labels (keypoints) are not supported.")
        )
    left, top = center_x - box_width / 2, center_y - box_height / 2
    fields: dict[str, Any] = {"bbox": [left * width, top * height, box_width * width, box_height * height]}
    if not is_box:
        # The shoelace formula is much faster than rasterizing the polygon.
        double_area = sum(map(mul, xs, (*ys[1:], ys[0]))) - sum(map(mul, ys, (*xs[1:], xs[0])))
        fields["area"] = round(abs(double_area) / 2 * width * height, 6)
        fields["segmentation"] = [list(map(mul, values, (width, height) * len(xs)))]
    return fields


def check_no_oriented_boxes(images: Sequence[LabeledImage], path: str) -> None:
    """Raise if every object has four corners, and most of the rotated ones are parallelograms.

    Oriented boxes have the syntax of polygons. Resizing an image turns their rectangles into parallelograms.
    """
    rotated_count, locations = 0, []
    for image in images:
        tolerance = _CORNER_TOLERANCE * max(image.size.height, image.size.width)
        for item in image.objects:
            (polygon,) = item["segmentation"] or [()]
            if len(polygon) != 8:
                return
            x1, y1, x2, y2, x3, y3, x4, y4 = polygon
            if min(abs(x2 - x1), abs(y2 - y1)) > tolerance:
                rotated_count += 1
                if math.dist((x1 + x3, y1 + y3), (x2 + x4, y2 + y4)) <= tolerance:
                    locations.append(item[LOCATION_KEY])
    if 2 * len(locations) > rotated_count:
        raise UsageError(
            f"The labels of {path} are oriented boxes (OBB), which are not supported: every object has four "
            f"corners, and {locations[0]}, is a rotated rectangle. {UNSUPPORTED_REMEDY} If they are "
            "polygons, add the line `task: segment` to data.yaml."
        )
