"""Rejects a test on the training file, for template checkpoints that do not store their image digests."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...checkpoint.format import get_meta
from ...checkpoint.stored_config import read_stored_config
from ...data.hold_out import TRAINING_DIGESTS_KEY
from ...data.importers.coco_file import CocoContent, read_coco
from ...data.importers.coco_images import compute_image_identities, find_validation_ids, locate_images
from ...utils.config_tree import list_dataset_configs
from ...utils.errors import UsageError, format_count
from ..templates import compute_median_size

DatasetConfig = Mapping[str, Any]


def check_no_training_images(test_set: DatasetConfig, checkpoint: Any, source: str) -> None:
    """Raise if `test_set` has images that `checkpoint` was trained on, or if that cannot be ruled out."""
    meta = get_meta(checkpoint)
    dataset_meta = meta.get("dataset_meta") or {}
    template_meta = dataset_meta.get("template")
    # With digests, the dataset excludes the training images itself.
    if (
        not template_meta
        or TRAINING_DIGESTS_KEY in dataset_meta
        or (template_meta.get("holds_out") and test_set.get("part"))
    ):
        return
    config = read_stored_config(checkpoint, source)
    training_set, validation_set = (
        next(iter(list_dataset_configs(config.get(name))), {})
        for name in ("train_dataloader", "test_dataloader")
    )
    training_name, test_name = training_set.get("ann_file"), test_set.get("ann_file")
    if not (training_name and test_name) or test_name == validation_set.get("ann_file") != training_name:
        return
    # Only COCO JSON has checkpoints without digests. In other formats, all splits have one `ann_file`.
    if training_set.get("ann_source") or test_set.get("ann_source"):
        return
    training_file, test_file = _get_annotation_path(training_set), _get_annotation_path(test_set)
    if not test_file.is_file():
        return
    remedy = "A score never includes training images: give other labeled images with --data-root."
    if training_file.is_file() and training_file.samefile(test_file):
        raise UsageError(f"{source} was trained on {test_file}. {remedy}")
    content = read_coco(str(test_file))
    if training_digests := _hash_training_images(training_set):
        if overlap_count := len(training_digests & _hash_images(content, test_set)):
            raise UsageError(
                f"{test_file} shares {format_count(overlap_count, 'image')} with {training_file}, which "
                f"{source} was trained on. {remedy}"
            )
    elif test_name == training_name and _has_training_statistics(content, meta, template_meta):
        raise UsageError(
            f"{source} was trained on {training_file}, which is no longer there, and {test_file} may be that "
            "file: it has its name and image size. A score never includes training images. If these are "
            "other images, move the export into a directory named val under --data-root."
        )


def _get_annotation_path(dataset: DatasetConfig) -> Path:
    return Path(dataset.get("data_root") or "", dataset["ann_file"])


def _hash_images(content: CocoContent, dataset: DatasetConfig) -> set[bytes]:
    directory = str(Path(dataset.get("data_root") or "", (dataset.get("data_prefix") or {}).get("img", "")))
    identities = compute_image_identities(content, directory, locate_images(content, directory))
    if dataset.get("part") == "train":
        held_out_ids = find_validation_ids(content, identities, split_version=1)
        pairs = zip(content["images"], identities, strict=True)
        identities = [identity for image, identity in pairs if image["id"] not in held_out_ids]
    return {identity.digest for identity in identities if identity.digest}


def _hash_training_images(dataset: DatasetConfig) -> set[bytes]:
    """Return the digests of the images of `dataset`, or an empty set if its stored path is unreadable."""
    path = _get_annotation_path(dataset)
    try:
        return _hash_images(read_coco(str(path)), dataset) if path.is_file() else set()
    except (UsageError, OSError):
        return set()


def _has_training_statistics(
    content: CocoContent, meta: Mapping[str, Any], template_meta: Mapping[str, Any]
) -> bool:
    """Return whether `content` has the training set's median image size and at least its epoch length."""
    size = compute_median_size([sorted((image["height"], image["width"])) for image in content["images"]])
    step_count = math.ceil(len(content["images"]) / meta.get("total_batch", 1))
    return size == tuple(template_meta.get("size", size)) and step_count >= meta.get("epoch_length", 0)
