"""Submissions for COCO test-dev: one zipped JSON file of boxes, and one of masks."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...data.files import list_files
from ...data.importers.coco_file import read_coco
from ...data.importers.coco_values import parse_id
from ...data.label_order import LABELS_BY_NAME_KEY
from ...data.validation.problems import format_list
from ...metrics.rle import encode_sample_masks, to_json_rle
from ...utils.errors import UsageError, format_count
from ..submission import SubmissionMetric

_ANNOTATION_FILE = "annotations/image_info_test-dev2017.json"
_IMAGE_DIRECTORY = "test2017"
_IOU_TYPES = ("bbox", "segm")


class CocoSubmission(SubmissionMetric):
    default_prefix = "coco"
    # The server requires this pattern, with any word as the method name.
    archive_names = tuple(f"detections_test-dev2017_{iou_type}_results.zip" for iou_type in _IOU_TYPES)
    official_image_count = 20_288

    def __init__(self, output_directory: str, ann_file: str) -> None:
        super().__init__(output_directory)
        self.ann_file = ann_file
        self.category_ids: list[int] = []

    @staticmethod
    def select_test_split(dataset: dict[str, Any]) -> dict[str, Any]:
        root = Path(dataset["data_root"])
        ann_file, image_directory = root / _ANNOTATION_FILE, root / _IMAGE_DIRECTORY
        remedy = f"Unzip test2017.zip and image_info_test2017.zip in {root}, or pass another --data-root."
        if not ann_file.is_file():
            raise UsageError(f"{ann_file} is missing. {remedy}")
        # Dataset validation reads only a sample, so a missing image would stop the run hours later.
        file_names = {image["file_name"] for image in read_coco(str(ann_file))["images"]}
        if missing_names := sorted(file_names - set(list_files(image_directory))):
            raise UsageError(
                f"{image_directory} lacks {format_count(len(missing_names), 'image')} of test-dev, such as "
                f"{missing_names[0]}. {remedy}"
            )
        dataset["ann_file"], dataset["data_prefix"] = _ANNOTATION_FILE, {"img": f"{_IMAGE_DIRECTORY}/"}
        return {"ann_file": str(ann_file)}

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.category_ids = self.category_ids or self._read_category_ids()
        for sample in data_samples:
            instances = encode_sample_masks(sample)["pred_instances"]
            keys = [key for key in ("labels", "bboxes", "scores", "mask_scores") if key in instances]
            result = {key: instances[key].cpu().numpy() for key in keys}
            if (label := result["labels"].max(initial=0)) >= len(self.category_ids):
                raise UsageError(
                    f"The model predicts label {label}, but the dataset has {len(self.category_ids)} "
                    "classes. Make num_classes and the dataset's metainfo agree."
                )
            self.results.append(
                result | {"img_id": parse_id(sample["img_id"]), "masks": instances.get("masks")}
            )

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, float]:
        if not any(len(result["labels"]) for result in results):
            raise UsageError(
                "The model detected nothing, and COCO's server fails on an empty file. Test the checkpoint "
                "on the validation set, without --submit."
            )
        has_masks = any(result["masks"] for result in results)
        for iou_type, name in zip(
            _IOU_TYPES if has_masks else _IOU_TYPES[:1], self.archive_names, strict=False
        ):
            records = [record for result in results for record in self._iterate_records(result, iou_type)]
            text = json.dumps(records, separators=(",", ":"), allow_nan=False)
            self.write_archive(name, [(name.replace(".zip", ".json"), text)])
        self.warn_if_incomplete(len(results))
        return {}

    def _read_category_ids(self) -> list[int]:
        """Return the category id of each label. COCO's ids are not consecutive."""
        ids = {category["name"]: category["id"] for category in read_coco(self.ann_file)["categories"]}
        classes = self.dataset_meta["classes"]
        if unknown_names := [name for name in classes if name not in ids]:
            raise UsageError(
                f"{self.ann_file} has no category named {format_list(unknown_names)}. Submit a model that "
                "was trained on COCO's classes."
            )
        # With check_data=False, mmdet's CocoDataset numbers the classes in the file's order.
        return [
            ids[name]
            for name in (classes if self.dataset_meta.get(LABELS_BY_NAME_KEY) else ids)
            if name in classes
        ]

    def _iterate_records(self, result: dict[str, Any], iou_type: str) -> Iterator[dict[str, Any]]:
        if iou_type == "bbox":
            boxes = result["bboxes"].astype(np.float64)
            boxes[:, 2:] -= boxes[:, :2]
            key, regions, scores = "bbox", boxes.round(2).tolist(), result["scores"]
        else:
            # No box is included: the server would use its area instead of the mask's, for AP by size.
            key, scores = "segmentation", result.get("mask_scores", result["scores"])
            regions = [to_json_rle(mask) for mask in result["masks"] or ()]
        for label, region, score in zip(result["labels"], regions, scores.tolist(), strict=True):
            yield {
                "image_id": result["img_id"],
                "category_id": self.category_ids[label],
                key: region,
                "score": score,
            }
