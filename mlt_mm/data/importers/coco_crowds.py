"""Distinguishing COCO's crowd regions from single objects that CVAT exports with `iscrowd: 1`.

CVAT's exporter, Datumaro, sets `iscrowd` to whether the segmentation is RLE, which it is for every brush
mask. In COCO, the flag marks a region that is neither trained on nor evaluated.
"""

from collections import Counter
from typing import Any

from ...utils.errors import UsageError
from ..validation.problems import format_list, report_problems
from .coco_file import CocoContent
from .coco_values import parse_flag

ISCROWD_CHOICES = ("auto", "object", "crowd")
_DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]
_CROWD_ATTRIBUTES = ("iscrowd", "is_crowd", "crowd")
_MIN_AMBIGUOUS_COUNT = 5  # fewer crowds can be a category's majority by chance


def resolve_crowds(content: CocoContent, path: str, iscrowd: str) -> None:
    """Clear `iscrowd` in place on the annotations that are single objects."""
    if iscrowd not in ISCROWD_CHOICES:
        raise UsageError(f"iscrowd must be one of {format_list(ISCROWD_CHOICES)}; got {iscrowd!r}.")
    annotations = content["annotations"]
    if iscrowd == "object":
        _clear_flags(annotations)
    elif iscrowd == "auto":
        cvat_annotations = [annotation for annotation in annotations if _is_from_cvat(annotation)]
        if _is_flag_implied_by_format(cvat_annotations):
            _clear_flags(
                [annotation for annotation in cvat_annotations if not _has_crowd_attribute(annotation)]
            )
        other_annotations = [annotation for annotation in annotations if not _is_from_cvat(annotation)]
        if _is_flag_implied_by_format(other_annotations) and _is_ambiguous(
            other_annotations, content.get("licenses")
        ):
            report_problems(
                [
                    f"{path} has iscrowd=1 on all of its RLE masks, which may be single objects (as CVAT "
                    "writes brush masks) or crowd regions (as in COCO). Pass --cfg-options iscrowd=object to "
                    "train on them and evaluate them, or iscrowd=crowd to ignore them."
                ]
            )


def _clear_flags(annotations: list[CocoContent]) -> None:
    for annotation in annotations:
        annotation["iscrowd"] = 0


def _get_attributes(annotation: CocoContent) -> dict[str, Any]:
    attributes = annotation.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _is_from_cvat(annotation: CocoContent) -> bool:
    """Return whether `annotation` has the attribute `occluded`, which CVAT gives to every shape."""
    return "occluded" in _get_attributes(annotation)


def _has_crowd_attribute(annotation: CocoContent) -> bool:
    """Return whether a user-defined CVAT attribute marks `annotation` as a crowd."""
    attributes = _get_attributes(annotation)
    try:
        return any(parse_flag(attributes.get(key), key) for key in _CROWD_ATTRIBUTES)
    except ValueError:  # free text, such as "dense"
        return False


def _is_flag_implied_by_format(annotations: list[CocoContent]) -> bool:
    """Return whether `iscrowd` is set on exactly the RLE masks. If not, the exporter set it deliberately."""
    with_masks = (
        annotation for annotation in annotations if annotation.get("segmentation") or annotation["iscrowd"]
    )
    return all(
        annotation["iscrowd"] == isinstance(annotation.get("segmentation"), dict) for annotation in with_masks
    )


def _is_ambiguous(annotations: list[CocoContent], licenses: Any) -> bool:
    """Return whether Datumaro wrote the file, or crowds are a category's majority. In COCO, they are 1%."""
    crowds = [annotation for annotation in annotations if annotation["iscrowd"]]
    if crowds and (licenses == _DATUMARO_LICENSES or any(map(_get_attributes, crowds))):
        return True
    totals = Counter(annotation["category_id"] for annotation in annotations)
    return any(
        count >= _MIN_AMBIGUOUS_COUNT and 2 * count > totals[category_id]
        for category_id, count in Counter(annotation["category_id"] for annotation in crowds).items()
    )
