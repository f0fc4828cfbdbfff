"""The template values for object annotations, in any of the formats that `layouts` recognizes."""

from typing import Any

from ...data.files import normalize_unicode
from ...data.hold_out import HOLD_OUT_RATIO, SPLIT_VERSION
from ...data.importers.coco_file import CocoContent
from ...data.importers.coco_images import (
    compute_image_identities,
    find_labeled_ids,
    find_validation_ids,
    locate_images,
    select_images,
)
from ...data.importers.object_labels import INFERRED_CATEGORIES_KEY, UNLABELED_COUNT_KEY
from ...data.labels import generate_color
from ...data.validation.problems import format_list, report_problems
from ...utils.errors import UsageError, format_count
from ..templates import DatasetSummary, TemplateRequest, compute_median_size
from .layouts import Subset, find_splits

_SHORT_SIDE_RANGE = (320, 800)  # below the minimum, objects are smaller than the smallest anchors
_LABEL_FILE_ADVICE = " A label file must have its image's stem, as labels/a.txt has for images/a.jpg."


def summarize_dataset(request: TemplateRequest) -> DatasetSummary:
    files, is_single_file = find_splits(request)
    first_split = request.splits[0]
    content = files[first_split].read_content()
    # A checkpoint's metadata is reused unchanged, so that its train/val split stays the same.
    template_meta = dict(request.template_meta)
    if not template_meta and first_split == "train":
        template_meta = {"split_version": SPLIT_VERSION, "single_file": is_single_file}
    has_hold_out = False
    if is_single_file:
        content, has_hold_out = _apply_hold_out(request, files[first_split], content, template_meta)
    is_training = "train" in request.splits
    parts = {"train": "train", "val": "val" if is_training else "unseen_names"} if has_hold_out else {}
    if not content["annotations"]:
        split_name = request.eval_split if first_split == "val" else first_split
        raise UsageError(
            f"{files[first_split]} has no valid objects for {split_name}. Label some, and export them again."
            + (_LABEL_FILE_ADVICE if files[first_split].source else "")
        )
    names = _list_class_names(content)
    classes = request.classes or names
    if first_split == "train" and (
        unknown_names := [name for name in classes if normalize_unicode(name) not in names]
    ):
        report_problems(
            [
                f"{files[first_split]} has no category named {format_list(unknown_names)}; it has "
                f"{format_list(names)}. Change --classes."
            ]
        )

    size = request.template_meta.get("size") or compute_median_size(
        [sorted((image["height"], image["width"])) for image in content["images"]]
    )
    short_side = min(max(size[0], _SHORT_SIDE_RANGE[0]), _SHORT_SIDE_RANGE[1])
    scale, description = (short_side * 5 // 3, short_side), f"Short sides of {short_side}."
    if long_side := request.image_size:
        scale, description = (long_side, long_side), f"Long sides of {long_side}."
    values: dict[str, Any] = {"scale": scale, "val_path": str(files["val"].path)}
    for split, file in files.items():
        values[f"{split}_file"] = str(file.path.relative_to(request.root))
        values[f"{split}_source"] = file.source
        # Except in COCO JSON, finding the directory reads the split. Only the path checks need it.
        is_known = split in request.splits or not file.source
        values[f"{split}_images"] = {"img": file.find_image_directory(request.root) if is_known else ""}
        values[f"{split}_part"] = parts.get(split)
    description += _describe_images_without_objects(content) if files[first_split].source else ""
    if content.get(INFERRED_CATEGORIES_KEY) and "val" in request.splits:
        val_names = set(_list_class_names(files["val"].read_content()))
        if unscored_names := sorted(val_names - set(map(normalize_unicode, classes))):
            description += f" Not scored, as the model has no such class: {format_list(unscored_names)}."
    if has_hold_out and is_training:
        description += f" {files['val']} has no split, so about one image in {HOLD_OUT_RATIO}"
        description += " is held out for validation."
    template_meta |= {"size": tuple(size), "holds_out": has_hold_out}
    # mmdet's default palette has only 80 colors.
    palette = [tuple(int(255 * value) for value in generate_color(label)) for label in range(len(classes))]
    return DatasetSummary(
        classes, len(content["images"]), values, template_meta, description, {"palette": palette}
    )


def _apply_hold_out(
    request: TemplateRequest, file: Subset, content: CocoContent, template_meta: dict[str, Any]
) -> tuple[CocoContent, bool]:
    """Return the content for the job's first split, and whether `file` is divided.

    A new run divides it even under --no-validate, so that its checkpoints can be tested.
    """
    is_training = "train" in request.splits
    is_new_run = is_training and not request.template_meta
    if not (is_new_run or template_meta.get("holds_out")):
        if is_training and "val" in request.splits:
            raise UsageError(
                f"The checkpoint was trained with no images held out, and {file} is the only annotation "
                "file, so validation would score training images. Resume with --no-validate."
            )
        return content, False
    if not is_training:
        return content, True
    directory = str(request.root / file.find_image_directory(request.root))
    locations = {} if file.source else locate_images(content, directory)
    identities = compute_image_identities(content, directory, locations)
    validation_ids = find_validation_ids(
        content, identities, split_version=template_meta.get("split_version", 1), classes=request.classes
    )
    labeled_ids = find_labeled_ids(content, request.classes)
    if is_new_run and not labeled_ids & validation_ids:
        if labeled_ids and "val" in request.splits:
            raise UsageError(
                f"{file} cannot be divided into train and val: all its objects are in one image, or in "
                "copies and variants of one. Label more images, add a validation file, or pass --no-validate."
            )
        return content, False
    return select_images(content, {image["id"] for image in content["images"]} - validation_ids), True


def _describe_images_without_objects(content: CocoContent) -> str:
    """Count them, because label files that are missing or misnamed have no other symptom."""
    description = ""
    if background_count := len(content["images"]) - len(find_labeled_ids(content, None)):
        description += f" {format_count(background_count, 'background image')}, without objects."
    if unlabeled_count := content.get(UNLABELED_COUNT_KEY):
        description += f" Skipped {format_count(unlabeled_count, 'image')} without a label file."
    return description


def _list_class_names(content: CocoContent) -> list[str]:
    """Return the category names, without the unused parent category that Roboflow adds."""
    used_ids = {annotation["category_id"] for annotation in content["annotations"]}
    parents = (
        (str(category.get("supercategory") or ""), category["name"]) for category in content["categories"]
    )
    groups = {parent for parent, name in parents if parent and parent != name}
    categories = [
        category
        for category in content["categories"]
        if category["id"] in used_ids or category["name"] not in groups
    ]
    return list(dict.fromkeys(normalize_unicode(category["name"]) for category in categories))
