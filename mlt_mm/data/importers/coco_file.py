"""Reading and validating object annotations in COCO's form, and normalizing a tool's export for mmdet."""

import io
import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from mmdet.datasets.api_wrappers import COCO
from mmengine.fileio import get_local_path
from pycocotools import mask as rle

from ...utils.errors import UsageError
from ..files import normalize_unicode, read_bytes
from ..validation.problems import format_list, report_problems
from ..validation.size_limit import check_annotation_size
from .coco_values import parse_flag, parse_id, parse_integers, parse_number, parse_numbers
from .instance_ids import read_instance_masks
from .job_cache import cache_in_job
from .object_labels import INFERRED_CATEGORIES_KEY, LOCATION_KEY
from .voc import read_voc
from .yolo import read_yolo, read_yolo_directory

CocoContent = dict[str, Any]

_REQUIRED_KEYS = {"images": ("id", "file_name", "height", "width"), "categories": ("id", "name")}
_READERS: dict[str, Callable[..., CocoContent]] = {
    "yolo": read_yolo,
    "yolo_directory": read_yolo_directory,
    "voc": read_voc,
    "instance_ids": read_instance_masks,
}


def read_coco(
    path: str, *, source: Mapping[str, Any] | None = None, backend_args: dict[str, Any] | None = None
) -> CocoContent:
    """Return the validated content, with canonical types for its ids, flags and numbers.

    Args:
        path: A COCO JSON file. With `source`, a local data.yaml, or the directory of a dataset.
        source: For another format, its name as `format`, and the keyword arguments of its reader.
        backend_args: mmengine's file backend, for a COCO JSON file.
    """
    if source:
        return _read_other_format(str(Path(path).absolute()), **dict(sorted(source.items())))
    content = _load_json(path, backend_args)
    for section, keys in _REQUIRED_KEYS.items():
        entries = content.get(section) if isinstance(content, dict) else None
        if not (entries and isinstance(entries, list)):
            raise UsageError(f"{path} has no {section}. Export the dataset in COCO's format.")
        for entry in entries:
            if missing := [key for key in keys if not isinstance(entry, dict) or entry.get(key) is None]:
                raise UsageError(f"{path}: {entry}, in {section}, has no {missing[0]}. Export it again.")
            entry["id"] = parse_id(entry["id"])
        if duplicate_ids := [
            id for id, count in Counter(entry["id"] for entry in entries).items() if count > 1
        ]:
            raise UsageError(
                f"{path}: several {section} have the id {format_list(duplicate_ids)}. Make the ids unique."
            )
    for category in content["categories"]:
        category["name"] = str(category["name"])
    for image in content["images"]:
        image["file_name"] = str(image["file_name"]).replace("\\", "/")
        try:
            image["height"], image["width"] = parse_integers([image["height"], image["width"]], "size")
        except ValueError as error:
            raise UsageError(f"{path}: {image} has a size that is not a number. Export it again.") from error
    content.setdefault("info", {})  # pycocotools 2.0.9 and 2.0.10 need it
    content["annotations"] = _select_valid_annotations(content, path, is_json=True)
    return content


@cache_in_job
def _read_other_format(path: str, *, format: str, **options: Any) -> CocoContent:
    if format not in _READERS:
        raise UsageError(f"The format of ann_source must be one of {format_list(_READERS)}; got {format!r}.")
    content = _READERS[format](path, **options)
    if not content["images"]:
        raise UsageError(
            f"{path} has no readable image for {options['subset']!r}. Export it with its images."
        )
    content["annotations"] = _select_valid_annotations(content, path, is_json=False)
    return content


def _load_json(path: str, backend_args: dict[str, Any] | None) -> Any:
    with get_local_path(path, backend_args=backend_args) as local_path:
        check_annotation_size(local_path)
        try:
            return json.loads(read_bytes(local_path))
        except UsageError:
            raise
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid JSON ({error}). Export it again.") from error
        except MemoryError as error:
            raise UsageError(
                f"{path} is too large for the available memory. Split it, or give the job more memory."
            ) from error


class _CocoIndex(COCO):
    def loadCats(self, ids: Any = ()) -> list[CocoContent]:
        """Also accept one string id. mmdet's per-class table passes one id, which pycocotools needs as an
        int.
        """
        return super().loadCats([ids] if isinstance(ids, str) else ids)


def build_coco_index(content: CocoContent) -> COCO:
    """Return mmdet's COCO API object for `content`, without reading a file."""
    index = _CocoIndex()
    index.dataset = content
    with redirect_stdout(io.StringIO()):  # it prints its progress, on every rank
        index.createIndex()
    index.img_ann_map, index.cat_img_map = index.imgToAnns, index.catToImgs
    return index


def align_categories(classes: Sequence[str], content: CocoContent, path: str) -> CocoContent:
    """Return `content` with one category per class, in the order of `classes`, from which mmdet labels."""
    names = {category["id"]: normalize_unicode(category["name"]) for category in content["categories"]}
    used_ids = {annotation["category_id"] for annotation in content["annotations"]}
    # Roboflow's unused first category may have a real one's name.
    ids = {names[id]: id for id in sorted(names, key=used_ids.__contains__)}
    missing = [name for name in classes if normalize_unicode(name) not in ids]
    unmatched_names = {names[id] for id in used_ids} - set(map(normalize_unicode, classes))
    if content.get(INFERRED_CATEGORIES_KEY):
        # Each split has only the names that it uses, so only a difference in case indicates a mistake.
        folded_names = {normalize_unicode(name).casefold() for name in missing}
        unmatched_names = {name for name in unmatched_names if name.casefold() in folded_names}
    if missing and (unmatched_names or len(missing) == len(classes)):
        report_problems(
            [
                f"{path} has no category named {format_list(missing)}, and has "
                f"{format_list(sorted(unmatched_names or ids))}, which match no class. Names must match "
                "exactly: change the classes, or the file."
            ]
        )
    first_free_id = max((id for id in names if isinstance(id, int)), default=0) + 1
    ids |= {normalize_unicode(name): id for id, name in enumerate(missing, start=first_free_id)}
    for annotation in content["annotations"]:
        annotation["category_id"] = ids[names[annotation["category_id"]]]
    return {**content, "categories": [{"id": ids[normalize_unicode(name)], "name": name} for name in classes]}


def check_has_masks(content: CocoContent, path: str, category_ids: Sequence[Any]) -> None:
    """Report the annotations of `category_ids` that have no segmentation."""
    names, selected_ids = {image["id"]: image["file_name"] for image in content["images"]}, set(category_ids)
    without_mask = [
        annotation
        for annotation in content["annotations"]
        if not annotation.get("segmentation") and annotation["category_id"] in selected_ids
    ]
    if without_mask and not any(annotation.get("segmentation") for annotation in content["annotations"]):
        raise UsageError(
            f"{path} has boxes and no masks. Train the object_detection template "
            "(configs/custom/object_detection.py), or export the dataset with polygons or masks."
        )
    if file_names := dict.fromkeys(names[annotation["image_id"]] for annotation in without_mask):
        report_problems(
            [
                f"{path}: objects in {format_list(file_names)} have a box and no mask. Add their masks, "
                "remove them, or train the object_detection template on the boxes."
            ]
        )


def _select_valid_annotations(content: CocoContent, path: str, *, is_json: bool) -> list[CocoContent]:
    images = {image["id"]: image for image in content["images"]}
    categories = {category["id"] for category in content["categories"]}
    valid_annotations: list[CocoContent] = []
    problems = []
    for annotation in content.get("annotations") or []:
        if not isinstance(annotation, dict):
            raise UsageError(
                f"{path}: {annotation!r}, in annotations, is not a JSON object. Export it again."
            )
        for key in ("image_id", "category_id"):
            annotation[key] = parse_id(annotation.get(key))
        image = images.get(annotation["image_id"])
        try:
            if image is None or annotation.get("category_id") not in categories:
                key = "category_id" if image else "image_id"
                raise ValueError(f"has the {key} {annotation.get(key)!r}, which the file does not list")
            if is_json:
                _parse_values(annotation)
            _resolve_geometry(annotation, image["height"], image["width"])
        except (ValueError, TypeError, KeyError) as error:
            cause = error if type(error) is ValueError else f"is malformed ({error!r})"
            image_suffix = f" of {image['file_name']}" if image else ""
            subject = f"{path}: annotation {annotation.get('id')}{image_suffix}"
            if not is_json:
                subject = f"{annotation[LOCATION_KEY]}: the object"
            problems.append(f"{subject} {cause}. Fix or remove it.")
        else:
            valid_annotations.append(annotation)
            annotation["id"] = len(
                valid_annotations
            )  # tools repeat ids, and pycocotools uses 0 for "no match"
    report_problems(problems)
    return valid_annotations


def _parse_values(annotation: CocoContent) -> None:
    annotation["iscrowd"] = parse_flag(annotation.get("iscrowd"), "iscrowd")
    if "ignore" in annotation:
        annotation["ignore"] = parse_flag(annotation["ignore"], "ignore")
    annotation["bbox"] = parse_numbers(annotation.get("bbox") or [], "box")
    annotation["area"] = parse_number(annotation.get("area") or 0, "area")
    mask = annotation["segmentation"] = annotation.get("segmentation") or []
    if isinstance(mask, dict):
        mask["size"] = parse_integers(mask["size"], "mask size")
        if not isinstance(mask["counts"], str):
            mask["counts"] = parse_integers(mask["counts"], "RLE counts")
    elif mask:
        polygons = mask if isinstance(mask[0], list) else [mask]
        annotation["segmentation"] = [parse_numbers(polygon, "polygon") for polygon in polygons]


def _resolve_geometry(annotation: CocoContent, height: int, width: int) -> None:
    """Derive a missing box or area from the mask. Raise for geometry that mmdet would silently misread."""
    mask = annotation["segmentation"]
    if isinstance(mask, dict):
        if mask["size"] != [height, width]:
            raise ValueError(f"has a mask of size {mask['size']}, in an image of {[height, width]}")
        if not isinstance(mask["counts"], str) and sum(mask["counts"]) != height * width:
            raise ValueError("has runs that do not add up to its image's pixels")
    elif mask:
        if any(len(polygon) % 2 for polygon in mask):
            raise ValueError("has a polygon with an odd number of coordinates")
        # pycocotools reads two points as a box. If no valid polygon remains, mmdet ignores the object.
        mask = annotation["segmentation"] = [polygon for polygon in mask if len(polygon) >= 6] or mask
    if mask and not (annotation.get("bbox") and annotation.get("area")):
        encoded = _encode_rle(mask, height, width)
        annotation["bbox"] = annotation.get("bbox") or rle.toBbox(encoded).tolist()
        annotation["area"] = annotation.get("area") or int(rle.area(encoded))
    if len(annotation.get("bbox") or ()) != 4:
        raise ValueError("has no box of four numbers")
    x, y, w, h = box = annotation["bbox"]
    # The readers of other formats check the units themselves.
    if w > 0 and h > 0 and x + w <= 1 and y + h <= 1 and min(x, y) >= 0 and LOCATION_KEY not in annotation:
        raise ValueError(f"has the box {box}, in fractions of the image and not in pixels")
    if not (w >= 0 and h >= 0 and -w <= x <= width + 1 and -h <= y <= height + 1):
        raise ValueError(f"has the box {box}, which as x, y, width and height is not in {width}×{height}")
    # Near the origin, the xywh and xyxy formats have the same values.
    if (
        mask
        and w > x
        and h > y
        and max(x, y) > 3
        and math.dist(box, _compute_mask_corners(mask, height, width)) <= 2
    ):
        raise ValueError(f"has the box {box}, which is its mask's corners and not x, y, width and height")
    if not mask and not annotation.get("area"):
        annotation["area"] = w * h


def _compute_mask_corners(mask: Any, height: int, width: int) -> tuple[float, ...]:
    if isinstance(mask, list):
        points = [value for polygon in mask for value in polygon] or [0, 0]  # a polygon may be empty
        return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])
    x, y, w, h = rle.toBbox(_encode_rle(mask, height, width))
    return x, y, x + w, y + h


def _encode_rle(mask: Any, height: int, width: int) -> CocoContent:
    if isinstance(mask, list):
        return rle.merge(rle.frPyObjects(mask, height, width))
    return mask if isinstance(mask["counts"], str) else rle.frPyObjects(mask, height, width)
