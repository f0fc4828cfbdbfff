"""COCO box and mask average precision (AP)."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import hotcoco
import numpy as np
from mmdet.evaluation.metrics import coco_metric
from pycocotools.cocoeval import COCOeval

from ..compat.coco_eval import replace_coco_eval
from ..data.importers.coco_crowds import resolve_crowds
from ..data.importers.coco_file import CocoContent, align_categories, build_coco_index, read_coco
from ..data.importers.coco_images import IMAGE_IDS_KEY, select_images
from ..data.importers.coco_values import parse_id
from ..data.label_order import LABELS_BY_NAME_KEY
from ..data.validation.problems import format_list
from ..utils.errors import UsageError
from .rle import encode_mask, encode_sample_masks

_ANNOTATION_KEYS = ("bbox", "area", "iscrowd", "segmentation")


class CocoEvaluation(NamedTuple):
    """The inputs and results of one evaluation."""

    api: Any  # the ground truth, as a pycocotools index
    category_ids: list[Any]  # by label
    predictions: list[dict[str, Any]]  # one for each image
    # By IoU type, each (IoU threshold, recall, label, area range, max detections).
    precisions: dict[str, np.ndarray]


class CocoMetric(coco_metric.CocoMetric):
    """Matches detections with hotcoco, directly from their arrays. mmdet writes the summary and the log.

    hotcoco accepts only integer ids, so it receives new ones. A category's id is its label, which is also
    the order that mmdet's per-class table assumes. Categories are matched to classes as in the dataset,
    and `ann_source`, `part` and `iscrowd` have the same meaning as there.
    """

    cat_ids: Any
    outfile_prefix: str | None
    on_evaluated: Callable[[CocoEvaluation], None] | None = None  # called on rank 0

    def __init__(
        self,
        ann_file: str | None = None,
        *args: Any,
        ann_source: dict[str, Any] | None = None,
        part: str | None = None,
        iscrowd: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(None, *args, **kwargs)
        self.ann_file, self.part = ann_file, part
        if ann_file is not None:
            content = read_coco(ann_file, source=ann_source, backend_args=self.backend_args)
            resolve_crowds(content, ann_file, iscrowd)
            if kwargs.get("sort_categories"):
                content["categories"].sort(key=lambda category: _get_sort_key(category["id"]))
            self._coco_api = build_coco_index(content)

    @property
    def dataset_meta(self) -> Any:
        return self._dataset_meta

    @dataset_meta.setter
    def dataset_meta(self, dataset_meta: Any) -> None:
        """Validate `ann_file`. The loop sets this when it is built, so errors appear before training."""
        self._dataset_meta = dataset_meta
        if not (self.ann_file and dataset_meta) or self.cat_ids is not None:
            return
        content = self._coco_api.dataset
        if IMAGE_IDS_KEY in dataset_meta:
            content = select_images(content, dataset_meta[IMAGE_IDS_KEY])
        elif self.part:
            raise UsageError(f"The evaluator has part={self.part!r}, and its dataset does not. Set both.")
        if dataset_meta.get(LABELS_BY_NAME_KEY):
            content = align_categories(dataset_meta["classes"], content, self.ann_file)
        if not self.format_only:
            source = f"The {self.part} part of {self.ann_file}" if self.part else self.ann_file
            _check_has_objects(content, dataset_meta["classes"], source)
        self._coco_api = build_coco_index(content)

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        # mmdet's CocoDataset does not normalize the image ids.
        samples = [
            {**encode_sample_masks(sample), "img_id": parse_id(sample["img_id"])} for sample in data_samples
        ]
        super().process(data_batch, samples)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        if self.format_only:
            return super().compute_metrics(results)
        objects = (item for ground_truth, _ in results for item in ground_truth["anns"])
        # Without `ann_file`, the results have the objects only until the first evaluation has indexed them.
        if self._coco_api is None and all(item.get("ignore_flag") for item in objects):
            raise UsageError(
                "The dataset has no object to score, apart from crowds. Use an annotated dataset."
            )
        if any(len(prediction["labels"]) for _, prediction in results):
            return self._evaluate_detections(results)
        # mmdet returns no scores without a detection, and `save_best` then raises a KeyError.
        ground_truth, prediction = results[0]
        prefix, self.outfile_prefix = self.outfile_prefix, None
        try:
            scores = self._evaluate_detections(
                [(ground_truth, _add_empty_detection(ground_truth, prediction)), *results[1:]]
            )
        finally:
            self.outfile_prefix = prefix
        if prefix is not None:
            self.results2json([prediction for _, prediction in results], prefix)
        return scores

    def _evaluate_detections(self, results: list[Any]) -> dict[str, float]:
        predictions = [prediction for _, prediction in results]
        precisions: dict[str, np.ndarray] = {}

        def create_evaluator(_annotations: Any, _detections: Any, iou_type: str) -> COCOeval:
            detections = self._build_detections(predictions, iou_type == "segm")
            return _HotcocoEvaluator(self._ground_truth, detections, iou_type, precisions)

        with replace_coco_eval(create_evaluator):
            scores = super().compute_metrics(results)
        if self.on_evaluated:
            self.on_evaluated(CocoEvaluation(self._coco_api, self.cat_ids, predictions, precisions))
        return scores

    def results2json(self, results: Sequence[dict[str, Any]], outfile_prefix: str) -> dict[str, str]:
        """Validate `results`, and write them all only if the user requested the files.

        Otherwise mmdet reads the files only to check that there is a detection, so one image is enough.
        """
        for prediction in (prediction for prediction in results if len(prediction["labels"])):
            if prediction["labels"].max() >= len(self.cat_ids):
                raise UsageError(
                    f"The model predicts label {prediction['labels'].max()}, but only {len(self.cat_ids)} of "
                    "the dataset's classes are categories in the evaluator's ann_file. Make num_classes, the "
                    "dataset's metainfo and that file agree."
                )
            if not self.format_only and prediction["img_id"] not in self._image_indices:
                raise UsageError(
                    f"The evaluator's ann_file has no image {prediction['img_id']}. Use the dataset's file."
                )
        if self.outfile_prefix is None and not self.use_mp_eval:
            results = [max(results, key=lambda prediction: len(prediction["labels"]))]
        return super().results2json(results, outfile_prefix)

    @cached_property
    def _image_indices(self) -> dict[Any, int]:
        """Each image's index in pycocotools' order, which breaks ties between scores."""
        return {image: index for index, image in enumerate(sorted(self.img_ids, key=_get_sort_key))}

    @cached_property
    def _ground_truth(self) -> hotcoco.COCO:
        api, image_indices = self._coco_api, self._image_indices
        labels = {category: label for label, category in enumerate(self.cat_ids)}
        annotations = [
            {key: item[key] for key in _ANNOTATION_KEYS if key in item}
            | {
                "id": index,
                "image_id": image_indices[item["image_id"]],
                "category_id": labels[item["category_id"]],
            }
            for index, item in enumerate(api.anns.values(), start=1)
            if item["image_id"] in image_indices and item["category_id"] in labels
        ]
        images = [
            {"id": index, **{side: int(api.imgs[image][side]) for side in ("height", "width")}}
            for image, index in image_indices.items()
        ]
        categories = [{"id": label, "name": str(label)} for label in labels.values()]
        return hotcoco.COCO({"images": images, "annotations": annotations, "categories": categories})

    def _build_detections(self, results: Sequence[dict[str, Any]], as_masks: bool) -> hotcoco.COCO:
        rows = []
        masks: list[Any] = []
        for prediction in (prediction for prediction in results if len(prediction["labels"])):
            boxes = prediction["bboxes"].astype(np.float64)
            boxes[:, 2:] -= boxes[:, :2]
            scores = prediction.get("mask_scores", prediction["scores"]) if as_masks else prediction["scores"]
            images = np.full(len(boxes), self._image_indices[prediction["img_id"]])
            rows.append(np.column_stack([images, boxes, scores, prediction["labels"]]))
            masks += prediction["masks"] if as_masks else []
        detections = self._ground_truth.load_res(np.concatenate(rows), segmentation=masks or None)
        if masks:  # `load_res` computed the areas from the boxes
            detections.update_anns(ids=np.arange(len(masks)) + 1, area=hotcoco.mask.area(masks))
        return detections


class _HotcocoEvaluator(COCOeval):
    def __init__(
        self,
        ground_truth: hotcoco.COCO,
        detections: hotcoco.COCO,
        iou_type: str,
        precisions: dict[str, np.ndarray],
    ) -> None:
        super().__init__(iouType=iou_type)
        self.precisions = precisions
        self.evaluator = hotcoco.COCOeval(ground_truth, detections, iou_type)

    def evaluate(self) -> None:
        self.params.maxDets = sorted(self.params.maxDets)
        self.params.iouThrs = np.atleast_1d(self.params.iouThrs)  # a config gives a list, or one number
        for name in ("iouThrs", "maxDets", "useCats"):
            setattr(self.evaluator.params, name, getattr(self.params, name))
        self.evaluator.evaluate()

    def accumulate(self) -> None:
        self.evaluator.accumulate()
        result: Any = self.evaluator.eval
        self.eval = result
        if self.params.useCats:  # proposals are scored without their classes
            self.precisions[self.params.iouType] = result["precision"]


def _get_sort_key(id: int | str) -> tuple[bool, int | str]:
    """Return a key that orders both integer and string ids, which one file may mix."""
    return isinstance(id, str), id


def _check_has_objects(content: CocoContent, classes: Sequence[str], source: str) -> None:
    """Raise if `content` has no non-crowd object of `classes`, because COCO's mAP would be -1."""
    category_ids = {category["id"] for category in content["categories"] if category["name"] in classes}
    crowd_flags = {item["iscrowd"] for item in content["annotations"] if item["category_id"] in category_ids}
    if crowd_flags == {1}:
        raise UsageError(
            f"{source} has no object to score, only crowd regions (iscrowd=1). If they are single objects, "
            "pass --cfg-options iscrowd=object."
        )
    if not crowd_flags:
        raise UsageError(
            f"{source} has no object to score, of the classes {format_list(classes)}. Label some; or "
            "train with --no-validate, and run tools/predict.py on unlabeled images."
        )


def _add_empty_detection(ground_truth: dict[str, Any], prediction: dict[str, Any]) -> dict[str, Any]:
    """Return `prediction` with one detection of zero area, which matches no object."""
    zero = np.zeros(1, np.float32)
    detection: dict[str, Any] = {"bboxes": np.zeros((1, 4), np.float32), "scores": zero, "mask_scores": zero}
    if "masks" in prediction:
        detection["masks"] = [encode_mask(np.zeros((ground_truth["height"], ground_truth["width"]), bool))]
    return {**prediction, **detection, "labels": np.zeros(1, np.int64)}
