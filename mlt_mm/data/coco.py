"""mmdet's CocoDataset, with a validated annotation file and categories matched to classes by name."""

from typing import Any

from mmdet import datasets
from mmdet.datasets.api_wrappers import COCO
from mmengine.logging import print_log

from ..utils.errors import UsageError, format_count
from .hold_out import SPLIT_VERSION, TRAINING_DIGESTS_KEY, decode_digests, encode_digests
from .importers.coco_crowds import resolve_crowds
from .importers.coco_file import CocoContent, align_categories, build_coco_index, check_has_masks, read_coco
from .importers.coco_images import (
    IMAGE_IDS_KEY,
    apply_locations,
    compute_image_identities,
    compute_training_digests,
    find_validation_ids,
    locate_images,
    select_images,
)
from .importers.object_labels import IMAGE_DIRECTORY_KEY, TRANSPOSED_KEY
from .label_order import LABELS_BY_NAME_KEY
from .readers import ReaderOverrides
from .validation.non_empty import NonEmptyMixin
from .validation.problems import format_list


class CocoDataset(ReaderOverrides, NonEmptyMixin, datasets.CocoDataset):
    """A dataset in COCO's format. It accepts mmdet's arguments and the following ones.

    Args:
        ann_source: The `source` of `read_coco`, if `ann_file` is not COCO JSON. Its reader finds the
            images, so `data_prefix` has no effect.
        part: 'train' or 'val', to select one part of the automatic split of a single annotation file.
            'unseen_names' adds to 'val' the images that are new to the checkpoint.
        finds_images: Whether a `file_name` may begin with directories of the labeling tool's machine.
        iscrowd: The meaning of `iscrowd: 1`: 'object', 'crowd', or 'auto' to infer it from the file.
        training_digests: The digests of the checkpoint's training images, which are excluded from evaluation.
    """

    metric_checks_targets = True

    def __init__(
        self,
        *args: Any,
        ann_source: dict[str, Any] | None = None,
        part: str | None = None,
        finds_images: bool = False,
        iscrowd: str = "auto",
        training_digests: str = "",
        **kwargs: Any,
    ) -> None:
        self.ann_source, self.part = ann_source, part
        self.finds_images = finds_images and not ann_source
        self.iscrowd, self.training_digests = iscrowd, training_digests
        super().__init__(*args, **kwargs)

    def COCOAPI(self, local_path: str) -> COCO:  # mmdet calls this to read the annotation file
        content, classes = read_coco(local_path, source=self.ann_source), self.metainfo["classes"]
        if self.ann_source:
            self.ann_file: str = self.ann_file.removesuffix("/.")  # for messages, if it is `data_root`
            self.data_prefix["img"] = content[IMAGE_DIRECTORY_KEY]
            self._check_exif_option(content)
        resolve_crowds(content, self.ann_file, self.iscrowd)
        category_names = [
            category["name"] for category in content["categories"] if category["name"] in classes
        ]
        if not self.ann_source and category_names != list(classes[: len(category_names)]):
            self.stock_order = category_names
        self._metainfo.update({LABELS_BY_NAME_KEY: True, "iscrowd": self.iscrowd})
        directory = self.data_prefix.get("img", "")
        locations = locate_images(content, directory) if self.finds_images else {}
        content = align_categories(classes, self._select_split(content, directory, locations), self.ann_file)
        category_ids = [category["id"] for category in content["categories"]]
        if self._is_loading_masks():
            check_has_masks(content, self.ann_file, category_ids)
        if self.finds_images:
            content = apply_locations(content, locations, self.ann_file, directory)
        used_ids = {annotation["category_id"] for annotation in content["annotations"]}
        used_labels = (label for label, category_id in enumerate(category_ids) if category_id in used_ids)
        self.min_num_classes = max(used_labels, default=0) + 1
        return build_coco_index(content)

    def parse_data_info(self, raw_data_info: dict[str, Any]) -> dict[str, Any]:
        info = super().parse_data_info(raw_data_info)
        return {**info, "annotated_shape": (info["height"], info["width"])}

    def describe_missing_targets(self, samples: list[dict[str, Any]]) -> str | None:
        instances = (instance for sample in samples for instance in sample["instances"])
        if any(map(self._is_trainable, instances)):
            return None
        prefix = f"The {self.part} part of " if self.part else ""
        if any(instance["ignore_flag"] for sample in samples for instance in sample["instances"]):
            return (
                f"{prefix}{self.ann_file} has only crowd regions (iscrowd=1), which are neither trained on "
                "nor evaluated. If they are single objects, pass --cfg-options iscrowd=object."
            )
        return (
            f"{prefix}{self.ann_file} has no usable object of the config's classes. Objects with ignore=1, a "
            "side under one pixel or a polygon of under three points, and images that filter_cfg removes, do "
            "not count. Label some objects, or change the classes."
        )

    def _check_exif_option(self, content: CocoContent) -> None:
        """Reject exif='ignore' for labels that state no image size, and so refer to the rotated image."""
        if any(getattr(step, "exif", None) == "ignore" for step in self.pipeline.transforms) and (
            names := [image["file_name"] for image in content["images"] if image.get(TRANSPOSED_KEY)]
        ):
            raise UsageError(
                f"The labels of {self.ann_file} state no image size, so they refer to the images after their "
                f"EXIF rotation, which {format_list(names, 3)} have. Pass --exif apply, or remove the "
                "orientation from the images."
            )

    def _is_loading_masks(self) -> bool:
        return any(getattr(step, "with_mask", False) for step in self.pipeline.transforms)

    def _is_trainable(self, instance: dict[str, Any]) -> bool:
        mask = instance.get("mask", [])
        has_mask = isinstance(mask, dict) or any(len(polygon) >= 6 for polygon in mask)
        return not instance["ignore_flag"] and (has_mask or not self._is_loading_masks())

    def _select_split(self, content: CocoContent, directory: str, locations: dict[str, str]) -> CocoContent:
        """Return this split's part of `content`, and record it in the metainfo for checkpoint and metric."""
        template_meta = self._metainfo.get("template")
        is_training = self.part == "train" or not (self.part or self.test_mode)
        if not (
            self.part
            or self.training_digests
            or (is_training and template_meta and template_meta.get("single_file"))
        ):
            return content
        identities = compute_image_identities(content, directory, locations)
        digests = decode_digests(self.training_digests)
        # The metadata that a template stored under split version 1 has no `split_version` key.
        version = SPLIT_VERSION if template_meta is None else template_meta.get("split_version", 1)
        validation_ids = set()
        if self.part or not is_training:
            validation_ids = find_validation_ids(
                content,
                identities,
                split_version=version if self.part else None,
                classes=self._metainfo["classes"],
                training_digests=digests,
                includes_new_sources=self.part == "unseen_names",
            )
        image_ids = [image["id"] for image in content["images"]]
        if is_training:
            if version > 1:
                indices = {index for index, id in enumerate(image_ids) if id not in validation_ids}
                digests |= compute_training_digests(identities, indices)
                self._metainfo[TRAINING_DIGESTS_KEY] = encode_digests(digests)
            return select_images(content, set(image_ids) - validation_ids)
        if digests and not validation_ids:
            raise UsageError(
                f"{self.ann_file} has no validation image that the checkpoint was not trained on, and a "
                "score never includes training images. Pass other images with --data-root, or train with "
                "--no-validate."
            )
        if not self.part and (excluded_count := len(image_ids) - len(validation_ids)):
            print_log(
                f"Excluded {format_count(excluded_count, 'image')} of {self.ann_file} from the score: the "
                "checkpoint was trained on them, or on their copies or variants.",
                "current",
            )
        if self.part == "unseen_names":
            print_log(
                f"Scoring {len(validation_ids):,} of the {format_count(len(image_ids), 'image')} in "
                f"{self.ann_file}. Training images are excluded, by their content or their name.",
                "current",
            )
        self._metainfo[IMAGE_IDS_KEY] = frozenset(validation_ids)
        return select_images(content, validation_ids)
