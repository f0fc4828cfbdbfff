"""Computes the attention weights of one point: its row of the attention map of Eq. 6, in every block."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..nn import Trunk
from ..nn.attention import SHSA
from ..nn.block import Block
from ..nn.pooling import Bins
from ..tasks.attention import Attention, PyramidLevel
from ..tasks.base import Task
from ..utils.errors import UsageError
from .geometry import CoordinateMap, check_transforms_are_mappable
from .inputs import ImagePreparer, PreparedImage


def check_supports_attention(task: Task, model: Any, preparer: ImagePreparer) -> None:
    backbone = getattr(model, "backbone", None)
    # A subclass of SHSA may compute other weights.
    if not isinstance(backbone, Trunk) or any(
        type(block.attention) is not SHSA for block in backbone.modules() if isinstance(block, Block)
    ):
        raise UsageError(
            "This model's backbone is not an MLT with SHSA in every block, so it has no pyramid. "
            "Omit --attention."
        )
    check_transforms_are_mappable(preparer.transforms, task.pack_transform)


def compute_attention(
    task: Task, model: Any, prepared: PreparedImage, point: tuple[float, float]
) -> Attention:
    """Return the attention of the token at `point`, an (x, y) pixel of the image of `prepared`."""
    _check_point_is_in_input(prepared, point)
    inputs = model.data_preprocessor({"inputs": [prepared.inputs], "data_samples": [prepared.sample]})[
        "inputs"
    ]
    center = prepared.coordinate_map.to_input(np.add(point, 0.5))
    start, end = task.find_input_window(model, center, inputs.shape[:1:-1])
    coordinate_map = prepared.coordinate_map.apply_crop(start)
    x, stages = inputs[..., start[1] : end[1], start[0] : end[0]], []
    for index, stage in enumerate(model.backbone.stages[: max(model.backbone.out_indices) + 1]):
        stride = 4 << index
        column, row = ((center - start) // stride).astype(int).tolist()
        x, weights, bins = _run_stage(stage, x, row, column)
        stages.append(_split_into_levels(weights, bins, stride, coordinate_map))
    return Attention(point, stages, prepared.image)


def _check_point_is_in_input(prepared: PreparedImage, point: tuple[float, float]) -> None:
    corners = prepared.coordinate_map.to_image([(0, 0), tuple(prepared.inputs.shape[:0:-1])])
    first = np.ceil(corners[0] - 0.5).astype(int)
    last = np.minimum(np.ceil(corners[1] - 0.5 - 1e-6), prepared.shape[::-1]).astype(int) - 1
    if not ((first <= point) & (point <= last)).all():
        raise UsageError(
            f"The model sees x from {first[0]} to {last[0]} and y from {first[1]} to {last[1]} of "
            f"{prepared.source}. Give --attention a point there, not {point[0]:g} {point[1]:g}."
        )


def _run_stage(stage: Any, x: Tensor, row: int, column: int) -> tuple[Tensor, np.ndarray, Bins]:
    """Return the output of `stage`, the (blocks, regions) weights of token (row, column), and the bins."""
    records: list[tuple[Tensor, Bins]] = []

    def record_weights(block: Any, arguments: tuple[Any, ...]) -> None:
        tokens, bins, *_ = arguments
        shsa, token = block.attention, tokens[0, row, column]
        keys, _, *offsets = shsa.compute_context(tokens, bins)
        # With offsets, the query's projections are folded into the keys.
        scores = (
            keys[0] @ token + offsets[0][0] if offsets else keys[0] @ shsa.q(shsa.compress(token[None]))[0]
        )
        records.append((scores.softmax(0), bins))

    hooks = [block.register_forward_pre_hook(record_weights) for block in stage.blocks]
    try:
        x = stage(x)
    finally:
        for hook in hooks:
            hook.remove()
    return x, torch.stack([weights for weights, _ in records]).cpu().numpy(), records[0][1]


def _split_into_levels(
    weights: np.ndarray, bins: Bins, stride: int, coordinate_map: CoordinateMap
) -> list[PyramidLevel]:
    spans = np.stack(
        [_compute_bin_spans(bins.columns), _compute_bin_spans(bins.rows)], axis=-1
    )  # (bin, start and end, x and y)
    by_level = zip(
        np.split(weights, np.cumsum(np.square(bins.sizes))[:-1], axis=1),
        np.split(coordinate_map.to_image(spans * stride), np.cumsum(bins.sizes)[:-1]),
        strict=True,
    )
    return [
        PyramidLevel(
            level_weights.reshape(-1, len(level_spans), len(level_spans)),
            level_spans[..., 1],
            level_spans[..., 0],
        )
        for level_weights, level_spans in by_level
    ]


def _compute_bin_spans(pooling_matrix: Tensor) -> np.ndarray:
    is_in_bin = pooling_matrix.cpu().numpy() > 0
    start = is_in_bin.argmax(1)
    return np.stack([start, start + is_in_bin.sum(1)], axis=1)
