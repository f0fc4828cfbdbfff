"""The result of a reader of per-image label files, and its conversion to COCO's form."""

import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ...utils.errors import UsageError
from ..files import normalize_unicode
from ..images import read_exif_orientation, read_image_shape
from ..validation.problems import report_problems

# Keys that a converted dataset has in addition to COCO's.
LOCATION_KEY = "source_location"  # of an annotation: its file and line
IMAGE_DIRECTORY_KEY = "image_directory"  # the directory that each `file_name` is relative to
INFERRED_CATEGORIES_KEY = "has_inferred_categories"  # whether the categories are only the names in use
UNLABELED_COUNT_KEY = "unlabeled_count"  # the number of images that were skipped for having no label file
TRANSPOSED_KEY = "is_transposed"  # of an image: whether EXIF swaps the sides that its header gave


class ImageSize(NamedTuple):
    height: int
    width: int
    is_transposed: bool = False


@dataclass
class LabeledImage:
    path: str
    size: ImageSize
    objects: list[dict[str, Any]] = field(default_factory=list)  # COCO annotations, with `name` and no ids
    problems: list[str] = field(default_factory=list)


def read_labeled_images(
    items: Sequence[Any], read_image: Callable[[Any], LabeledImage]
) -> list[LabeledImage]:
    """Apply `read_image` to each of `items`, and report the problems of all of them together."""
    images, problems = [], []
    for item in items:
        try:
            images.append(read_image(item))
            problems += images[-1].problems
        except UsageError as error:
            problems.append(str(error))
    report_problems(problems)
    return images


def convert_to_coco(images: Sequence[LabeledImage], class_names: Sequence[str] | None) -> dict[str, Any]:
    """Return `images` in COCO's form. Without `class_names`, the categories are the sorted names in use."""
    used_names = {item["name"] for image in images for item in image.objects}
    names = sorted(used_names) if class_names is None else class_names
    category_ids = {name: id for id, name in enumerate(dict.fromkeys(names), start=1)}
    parents = {image.path.rpartition("/")[0] or "/" for image in images}
    directory = os.path.commonpath(list(parents)) if parents else "/"
    entries, annotations = [], []
    for image_id, image in enumerate(images, start=1):
        height, width, is_transposed = image.size
        file_name = image.path[len(directory) :].lstrip("/")
        entries.append(
            dict(id=image_id, file_name=file_name, height=height, width=width)
            | {TRANSPOSED_KEY: is_transposed}
        )
        for item in image.objects:
            item.update(image_id=image_id, category_id=category_ids[item.pop("name")])
        annotations += image.objects
    return {
        "info": {},
        "images": entries,
        "annotations": annotations,
        "categories": [{"id": id, "name": name} for name, id in category_ids.items()],
        IMAGE_DIRECTORY_KEY: directory,
        INFERRED_CATEGORIES_KEY: class_names is None,
    }


def create_object(name: str, location: str, **fields: Any) -> dict[str, Any]:
    """Return an annotation with COCO's `fields`, in canonical types. Errors name `location`."""
    return {
        "name": normalize_unicode(name),
        LOCATION_KEY: location,
        "iscrowd": 0,
        "segmentation": [],
        **fields,
    }


def read_header_size(path: str) -> ImageSize:
    """Return the size after the EXIF orientation, without reading the pixels of a JPEG, PNG or WebP file."""
    with suppress(Exception), Path(path).open("rb") as file:
        image = Image.open(file, formats=("JPEG", "PNG", "WEBP"))
        # A PNG's EXIF chunk may follow its pixels.
        content: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if image.format == "PNG" else b""
        if read_exif_orientation(image, content) > 4:
            return ImageSize(image.width, image.height, is_transposed=True)
        return ImageSize(image.height, image.width)
    return ImageSize(*read_image_shape(path))  # also names the cause of a failure
