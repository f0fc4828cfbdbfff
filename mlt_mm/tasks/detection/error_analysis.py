"""The errors of a detector, from the ground truth and the predictions that CocoMetric evaluated."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import hotcoco
import numpy as np
from PIL import Image

from ...data.importers.coco_values import parse_id
from ...metrics.detection import CocoEvaluation, CocoMetric
from ...utils.errors import format_count
from ..error_analysis import ClassScores, ErrorAnalysis, SampleError, compute_ratios
from ..palette import build_palette
from ..prediction import MIN_SCORE
from .drawing import draw_instances

MIN_IOU = 0.5
_AP_TITLES = {"segm": "Mask AP", "bbox": "Box AP"}
_FONT_SIZE = 12  # in pixels; a smaller one also gives box outlines of one pixel
_MAX_CAPTIONS = 20  # in one image; more would hide it


class DetectionAnalysis(ErrorAnalysis):
    """Does no work for each batch: CocoMetric already gathers every prediction on rank 0."""

    ranking_description = (
        "The most missed objects and false detections come first. A wrong class counts as both. "
        "Crowds are not drawn."
    )
    evaluation: CocoEvaluation

    def __init__(self, classes: Sequence[str], model: Any, metrics: Sequence[Any]) -> None:
        super().__init__(classes)
        for metric in metrics:
            if isinstance(metric, CocoMetric):
                metric.on_evaluated = self._set_evaluation
                self.metric = metric
                break

    def _set_evaluation(self, evaluation: CocoEvaluation) -> None:
        self.evaluation, self.metric.on_evaluated = evaluation, None

    def compute_scores(self, dataset: Any) -> ClassScores | None:
        if not (hasattr(self, "evaluation") and self.evaluation.precisions):
            return None
        api, category_ids, predictions, precisions = self.evaluation
        self.classes = [api.cats[category_id]["name"] for category_id in category_ids]
        self.labels_by_category = {category_id: label for label, category_id in enumerate(category_ids)}
        infos = map(dataset.get_data_info, range(len(dataset)))
        paths = {parse_id(info["img_id"]): str(info["img_path"]) for info in infos}
        predictions_by_image = {prediction["img_id"]: prediction for prediction in predictions}
        for image_id, prediction in predictions_by_image.items():
            self._add_image(paths[image_id], prediction)
        correct, labeled, predicted = self.count_by_class()
        columns = {
            title: _compute_average_precisions(precisions[iou_type])
            for iou_type, title in _AP_TITLES.items()
            if iou_type in precisions
        }
        columns["Precision"] = compute_ratios(correct, predicted, 1)
        columns["Recall"] = compute_ratios(correct, labeled, 1)
        description = (
            f"AP is that of the log. Precision, recall and the sections below count the detections with a "
            f"score of at least {MIN_SCORE}, matched to objects at a box IoU of at least {MIN_IOU}."
        )
        return ClassScores(columns, 1, description, "background", build_palette(len(self.classes)))

    def _list_annotations(self, image_id: Any) -> list[dict[str, Any]]:
        annotations = self.evaluation.api.imgToAnns.get(image_id, ())
        return [item for item in annotations if item["category_id"] in self.labels_by_category]

    def _add_image(self, path: str, prediction: dict[str, Any]) -> None:
        annotations, indices = self._list_annotations(prediction["img_id"]), _select_detections(prediction)
        boxes = prediction["bboxes"][indices].astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        background = len(self.classes)
        pairs = match_boxes(
            np.array([item["bbox"] for item in annotations], np.float64).reshape(-1, 4),
            np.array([self.labels_by_category[item["category_id"]] for item in annotations], int),
            np.array([item.get("iscrowd", 0) for item in annotations], bool),
            boxes,
            prediction["labels"][indices],
            background,
        )
        self.merge(Counter(pairs), [])
        object_count = sum(label != background for label, _ in pairs)
        missed_count = sum(label not in (background, predicted) for label, predicted in pairs)
        false_count = sum(predicted not in (background, label) for label, predicted in pairs)
        if self.is_among_worst(error := missed_count + false_count, path):
            label_text = f"{format_count(object_count, 'object')}, {missed_count} missed"
            prediction_text = f"{format_count(len(indices), 'detection')}, {false_count} false"
            self.merge({}, [SampleError(error, path, label_text, prediction_text, prediction)])

    def draw(self, image: np.ndarray, sample: SampleError) -> list[Image.Image]:
        api, prediction = self.evaluation.api, sample.content
        record = api.imgs[prediction["img_id"]]
        scale = max(image.shape[:2]) / max(int(record["height"]), int(record["width"]))
        palette = build_palette(len(self.classes))

        def draw_objects(
            boxes: np.ndarray, labels: list[int], captions: list[str], masks: Iterable[Any]
        ) -> Image.Image:
            resized_masks = (
                cv2.resize(hotcoco.mask.decode(rle).T, image.shape[:2], interpolation=cv2.INTER_NEAREST).T
                for rle in masks
            )
            captions = [""] * (len(captions) - _MAX_CAPTIONS) + captions[-_MAX_CAPTIONS:]
            colors = [palette[label] for label in labels]
            return draw_instances(
                image, (boxes * scale).tolist(), captions, colors, resized_masks, font_size=_FONT_SIZE
            )

        objects = [item for item in self._list_annotations(prediction["img_id"]) if not item.get("iscrowd")]
        objects.sort(key=lambda item: item["bbox"][2] * item["bbox"][3])  # the last ones get the captions
        boxes = np.array([item["bbox"] for item in objects], np.float64).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = [self.labels_by_category[item["category_id"]] for item in objects]
        has_masks = "segm" in self.evaluation.precisions
        masks = map(api.annToRLE, objects) if has_masks else ()
        ground_truth = draw_objects(boxes, labels, [self.classes[label] for label in labels], masks)

        indices = _select_detections(prediction)[::-1]  # the highest score is drawn on top
        labels, scores = prediction["labels"][indices].tolist(), prediction["scores"][indices]
        captions = [f"{self.classes[label]} {score:.2f}" for label, score in zip(labels, scores, strict=True)]
        predicted_masks = [prediction["masks"][index] for index in indices] if has_masks else []
        return [ground_truth, draw_objects(prediction["bboxes"][indices], labels, captions, predicted_masks)]


def match_boxes(
    boxes: np.ndarray,
    labels: np.ndarray,
    is_crowd: np.ndarray,
    predicted_boxes: np.ndarray,
    predicted_labels: np.ndarray,
    background: int,
) -> list[tuple[int, int]]:
    """Return a (label, predicted label) pair for each match, missed object and false detection.

    The boxes are (x, y, width, height), and the predictions are sorted by descending score. They first match
    objects of their own class, as in COCO's evaluation, where one inside a crowd of its class is ignored. The
    others then match the remaining objects of any class.
    """
    ious = np.zeros((len(predicted_boxes), len(boxes)))
    if ious.size:
        ious = hotcoco.mask.iou(predicted_boxes, boxes, is_crowd.tolist())
    is_same_class = predicted_labels[:, None] == labels
    is_unmatched, pairs = ~is_crowd, []

    def match_detection(index: int, is_candidate: np.ndarray) -> bool:
        overlaps = ious[index] * is_candidate
        if is_match := bool(overlaps.max(initial=0) >= MIN_IOU):
            is_unmatched[overlaps.argmax()] = False
            pairs.append((int(labels[overlaps.argmax()]), int(predicted_labels[index])))
        return is_match

    is_in_crowd = ((ious >= MIN_IOU) & is_same_class & is_crowd).any(axis=1)
    remaining = [
        index
        for index in range(len(ious))
        if not (match_detection(index, is_unmatched & is_same_class[index]) or is_in_crowd[index])
    ]
    for index in remaining:
        if not match_detection(index, is_unmatched):
            pairs.append((background, int(predicted_labels[index])))
    return pairs + [(label, background) for label in labels[is_unmatched].tolist()]


def _select_detections(prediction: dict[str, Any]) -> np.ndarray:
    """Return the indices of the detections that reach MIN_SCORE, by descending score."""
    order = np.argsort(-prediction["scores"], kind="stable")
    return order[prediction["scores"][order] >= MIN_SCORE]


def _compute_average_precisions(precisions: np.ndarray) -> list[float]:
    """Return each class's AP over all areas. COCO marks a class without objects with -1."""
    values = np.asarray(precisions)[:, :, :, 0, -1]
    return compute_ratios(values.clip(min=0).sum(axis=(0, 1)), (values > -1).sum(axis=(0, 1)), 1)
