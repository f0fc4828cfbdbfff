"""Replaces the evaluator inside mmdet's CocoMetric.

In mmdet 3.3 and the onedl fork, `CocoMetric.compute_metrics` instantiates the module-level name `COCOeval`,
and has no argument or method that selects another class.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch


def replace_coco_eval(factory: Callable[..., Any]) -> AbstractContextManager[object]:
    """Temporarily make CocoMetric call `factory(ground_truth, detections, iou_type)` instead of COCOeval."""
    return patch("mmdet.evaluation.metrics.coco_metric.COCOeval", factory)
