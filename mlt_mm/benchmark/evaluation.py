"""Benchmarks of this package's post-processing and metrics against the toolboxes', on synthetic outputs."""

import json
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.evaluation import CocoMetric as StockCocoMetric
from pycocotools import mask as rle

from ..metrics.detection import CocoMetric
from .postprocessing import create_mask_workloads, create_segmentation_workloads
from .timing import Comparison, Workload, run_benchmarks

Sample = dict[str, Any]
_IMAGE_SIZE = (480, 640)
# The image size, and the range of the boxes' sides.
_MASK_CASES = [(_IMAGE_SIZE, (8, 64)), (_IMAGE_SIZE, (100, 480)), ((1024, 2048), (16, 600))]
# The class count, the input size, the image size and `test_cfg`, as for Cityscapes and ADE20K.
_SEGMENTATION_CASES: list[tuple[int, tuple[int, int], tuple[int, int], dict[str, Any]]] = [
    (19, (1024, 2048), (1024, 2048), {}),
    (19, (1024, 2048), (1024, 2048), {"mode": "slide", "crop_size": (512, 1024), "stride": (341, 683)}),
    (150, (512, 683), (375, 500), {}),
    (150, (512, 683), (960, 1280), {}),
]
_MAX_DIFFERING_FRACTION = 1e-4  # rounding decides a pixel whose two largest logits are nearly equal


def run_evaluation_benchmarks(directory: Path, image_count: int, rounds: int) -> Iterator[Comparison]:
    ground_truth, samples = generate_coco_case(np.random.default_rng(0), image_count)
    ann_file = directory / "instances.json"
    ann_file.write_text(json.dumps(ground_truth))
    workloads = [
        partial(compute_coco_metrics, metric, ann_file, samples) for metric in (CocoMetric, StockCocoMetric)
    ]
    yield _compare_workloads(f"COCO box and mask AP, {image_count:,} images", workloads, 2, warm_up=False)

    for (height, width), (low, high) in _MASK_CASES:
        title = f"pasting and encoding 100 masks of {low} to {high} pixels, {height}×{width}"
        yield _compare_workloads(title, create_mask_workloads((height, width), (low, high)), rounds)

    for class_count, input_size, (height, width), test_cfg in _SEGMENTATION_CASES:
        title = f"label map and mIoU's counts, {class_count} classes, {height}×{width}"
        yield _compare_workloads(
            f"{title}, sliding window" if test_cfg else title,
            create_segmentation_workloads(class_count, input_size, (height, width), **test_cfg),
            rounds,
            is_equal=lambda labels, expected: (labels != expected).float().mean() < _MAX_DIFFERING_FRACTION,
        )


def generate_coco_case(
    rng: np.random.Generator, image_count: int, classes: int = 80
) -> tuple[Sample, list[Sample]]:
    """Return COCO annotations with 7 objects per image on average, and samples with 40 detections each."""
    annotations: list[Sample] = []
    samples = []
    for image_id in range(1, image_count + 1):
        boxes = _generate_boxes(rng, rng.integers(15))
        labels = rng.choice(rng.integers(classes, size=3), len(boxes))
        for box, label, mask in zip(boxes, labels, _create_rle_masks(boxes), strict=True):
            is_crowd = rng.random() < 0.02
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": int(label) + 1,
                    "bbox": [*box[:2], *(box[2:] - box[:2])],
                    "segmentation": {**mask, "counts": mask["counts"].decode()}
                    if is_crowd
                    else [_create_polygon(box)],
                    "area": float(rle.area(mask)),
                    "iscrowd": int(is_crowd),
                }
            )
        # Two detections are near each object, and the others are random.
        matched_boxes, unmatched_count = np.tile(boxes, (2, 1)), 40 - 2 * len(boxes)
        matched_boxes += rng.normal(0, 0.06, matched_boxes.shape) * np.tile(
            matched_boxes[:, 2:] - matched_boxes[:, :2], 2
        )
        predicted_boxes = np.concatenate([matched_boxes, _generate_boxes(rng, unmatched_count)])
        instances = {
            "bboxes": torch.tensor(predicted_boxes, dtype=torch.float32),
            "labels": torch.tensor([*labels, *labels, *rng.integers(classes, size=unmatched_count)]),
            "scores": torch.tensor(rng.random(40).round(2), dtype=torch.float32),  # with ties
            "masks": _create_rle_masks(predicted_boxes),
        }
        samples.append({"img_id": image_id, "ori_shape": _IMAGE_SIZE, "pred_instances": instances})
    ground_truth = {
        "info": {},
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "height": _IMAGE_SIZE[0], "width": _IMAGE_SIZE[1]}
            for i in range(1, image_count + 1)
        ],
        "annotations": annotations,
        "categories": [{"id": label + 1, "name": str(label)} for label in range(classes)],
    }
    return ground_truth, samples


def compute_coco_metrics(
    metric_class: type, ann_file: Path | None, samples: list[Sample], classes: int = 80, **options: Any
) -> dict[str, float]:
    metric = metric_class(ann_file and str(ann_file), **{"metric": ["bbox", "segm"], **options})
    metric.dataset_meta = {"classes": [str(label) for label in range(classes)]}
    metric.process(None, samples)
    return metric.evaluate(len(samples))


def _compare_workloads(
    title: str,
    workloads: Sequence[Workload],
    rounds: int,
    *,
    is_equal: Callable[[Any, Any], Any] = operator.eq,
    warm_up: bool = True,
) -> Comparison:
    """Time this package's workload and the toolbox's, and check that their outputs are equal."""
    outputs = {}

    def run_workload(name: str, workload: Workload) -> None:
        outputs[name] = workload()

    named_workloads = {
        name: partial(run_workload, name, workload)
        for name, workload in zip(("ours", "stock"), workloads, strict=True)
    }
    results = run_benchmarks(named_workloads, rounds, measure_memory=False, warm_up=warm_up)
    if not is_equal(outputs["ours"], outputs["stock"]):
        raise RuntimeError(f"{title}: the two implementations returned different results: {outputs}")
    return Comparison("evaluation", title, results)


def _generate_boxes(rng: np.random.Generator, count: Any) -> np.ndarray:
    """Return `count` boxes as (x0, y0, x1, y1), which cover COCO's small, medium and large area ranges."""
    box_sizes = np.exp(rng.uniform(2.3, 5.7, (count, 1)) + rng.uniform(-0.4, 0.4, (count, 2)))
    corners = rng.random((count, 2)) * (_IMAGE_SIZE[::-1] - box_sizes)
    return np.hstack([corners, corners + box_sizes])


def _create_polygon(box: np.ndarray) -> list[float]:
    """Return the rhombus inscribed in `box`, which has half of its area."""
    x0, y0, x1, y1 = box.tolist()
    x, y = (x0 + x1) / 2, (y0 + y1) / 2
    return [x, y0, x1, y, x, y1, x0, y]


def _create_rle_masks(boxes: np.ndarray) -> list[Sample]:
    return [rle.frPyObjects([_create_polygon(box)], *_IMAGE_SIZE)[0] for box in boxes]
