"""A hook that makes each prediction independent of the other images in its batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...weights import unwrap_model


class GroupByShapeHook(Hook):
    """Splits validation and test batches by image shape, as MLT would pool the padding into its keys."""

    priority = "LOWEST"  # after EMA has copied the model

    def before_run(self, runner: Runner) -> None:
        model = unwrap_model(runner.model)
        for name in ("val_step", "test_step"):
            setattr(model, name, partial(_run_grouped_by_shape, getattr(model, name)))


def _run_grouped_by_shape(step: Callable[[Any], list[Any]], batch: Any) -> list[Any]:
    """Call `step` once per image shape in `batch`, and return the predictions in the original order."""
    images = batch.get("inputs") if isinstance(batch, dict) else None
    groups: dict[torch.Size, list[int]] = {}
    if isinstance(images, list | tuple) and all(map(torch.is_tensor, images)):
        for index, image in enumerate(images):
            groups.setdefault(image.shape, []).append(index)
    if len(groups) < 2:
        return step(batch)
    predictions: dict[int, Any] = {}
    for group in groups.values():
        sub_batch = {key: [values[index] for index in group] for key, values in batch.items()}
        predictions.update(zip(group, step(sub_batch), strict=True))
    return [predictions[index] for index in sorted(predictions)]
