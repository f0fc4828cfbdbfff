"""Locating the images of a COCO file, and selecting those of one split."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..files import list_files, normalize_unicode
from ..hold_out import group_by_basename, hash_source_stem, select_held_out
from ..source_images import ImageIdentity, SourceGroup, compute_digest, group_by_source
from ..validation.problems import report_problems
from .coco_file import CocoContent

IMAGE_IDS_KEY = "image_ids"  # metainfo key of a dataset that has only a subset of its file's images


def locate_images(content: CocoContent, directory: str) -> dict[str, str]:
    """Map each `file_name` to a file under `directory`, dropping leading directories until one matches."""
    files = {normalize_unicode(file): file for file in list_files(directory)}
    locations = {}
    for image in content["images"]:
        name = image["file_name"]
        parts = normalize_unicode(name).split("/")
        path_suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
        is_inside = normalize_unicode(name) not in files and parts[0] and ".." not in parts
        if is_inside and os.path.isfile(f"{directory}/{name}"):  # noqa: PTH113  # Path raises for a long name
            locations[name] = name  # through a link to a directory that is listed under another name
        elif file := next((files[suffix] for suffix in path_suffixes if suffix in files), None):
            locations[name] = file
    return locations


def apply_locations(
    content: CocoContent, locations: Mapping[str, str], path: str, directory: str
) -> CocoContent:
    """Replace each `file_name` by its entry in `locations`, and report the missing and the ambiguous ones."""
    first_names: dict[str, str] = {}
    images, problems = [], []
    for image in content["images"]:
        name = image["file_name"]
        if (file := locations.get(name)) is None:
            problems.append(f"{path} lists {name!r}, which is not in {directory}. Add the file.")
        elif first_names.setdefault(file, name) != name:
            problems.append(
                f"{path} lists {name} and {first_names[file]}, and {directory} has only {file} for "
                "both. Keep the directory structure of the file names."
            )
        else:
            images.append({**image, "file_name": file})
    report_problems(problems)
    return {**content, "images": images}


def compute_image_identities(
    content: CocoContent, directory: str, locations: Mapping[str, str]
) -> list[ImageIdentity]:
    """Return the file name, content digest and original name of each image in `content`."""
    identities = []
    for image in content["images"]:
        name, extra = image["file_name"], image.get("extra")
        original_name = extra.get("name") if isinstance(extra, dict) else None  # Roboflow's
        digest = compute_digest(Path(directory, locations.get(name, name)))
        identities.append(ImageIdentity(name, digest, str(original_name) if original_name else None))
    return identities


def select_images(content: CocoContent, image_ids: Collection[Any]) -> CocoContent:
    """Return `content` with only the images in `image_ids` and their annotations."""
    selected = set(image_ids)
    return {
        **content,
        "images": [image for image in content["images"] if image["id"] in selected],
        "annotations": [
            annotation for annotation in content["annotations"] if annotation["image_id"] in selected
        ],
    }


def find_validation_ids(
    content: CocoContent,
    identities: Sequence[ImageIdentity],
    *,
    split_version: int | None,
    classes: Sequence[str] | None = None,
    training_digests: Collection[bytes] = (),
    includes_new_sources: bool = False,
) -> set[Any]:
    """Return the ids of the images that may be evaluated.

    Args:
        content: The annotation file.
        identities: One for each of its images.
        split_version: The version of the automatic split, or None if the whole file is for validation.
        classes: Both splits get objects of these classes. None means any category.
        training_digests: The digests of a checkpoint's training images, which are excluded with variants.
        includes_new_sources: Whether to add every source image whose content and name are both absent from
            `training_digests`.
    """
    image_ids = [image["id"] for image in content["images"]]
    groups = group_by_basename(identities) if split_version == 1 else group_by_source(identities)
    unseen_groups = [
        group for group in groups if all(identities[i].digest not in training_digests for i in group.indices)
    ]
    indices = {index for group in unseen_groups for index in group.indices}
    if split_version is not None:
        labeled_ids = set(image_ids) if split_version == 1 else find_labeled_ids(content, classes)
        labeled_indices = {index for index in indices if image_ids[index] in labeled_ids}
        indices = select_held_out(
            unseen_groups, labeled_indices, has_other_training_images=len(unseen_groups) < len(groups)
        )
    if includes_new_sources and training_digests:
        # A second export may re-encode the training images, and then only their names identify them.
        new_groups = (group for group in unseen_groups if _hash_source_name(group) not in training_digests)
        indices |= {index for group in new_groups for index in group.indices}
    return {image_ids[index] for index in indices}


def compute_training_digests(identities: Sequence[ImageIdentity], indices: Collection[int]) -> set[bytes]:
    """Return the digests of the content and the source name of the images at `indices` of `identities`."""
    groups = (group for group in group_by_source(identities) if any(i in indices for i in group.indices))
    return {*filter(None, (identities[index].digest for index in indices)), *map(_hash_source_name, groups)}


def _hash_source_name(group: SourceGroup) -> bytes:
    return hash_source_stem(group.name.rpartition(".")[0] or group.name)


def find_labeled_ids(content: CocoContent, classes: Sequence[str] | None) -> set[Any]:
    """Return the ids of the images that have an annotation of `classes`, or of any category for None."""
    names = set(map(normalize_unicode, classes or ()))
    category_ids = {
        category["id"]
        for category in content["categories"]
        if not names or normalize_unicode(category["name"]) in names
    }
    return {
        annotation["image_id"]
        for annotation in content["annotations"]
        if annotation["category_id"] in category_ids
    }
