"""Selection operations that trace to standard ONNX operators, for any batch size and candidate count.

Shapes do not depend on the data: a rejected candidate stays in its tensor, with the score `REJECTED`.
"""

from typing import Any

import torch
import torchvision
from torch import Tensor

REJECTED = -1.0


def compute_sigmoid(logits: Tensor) -> Tensor:
    """ONNX Runtime's Sigmoid has an absolute error of 1e-7, which would reorder low scores."""
    return 1 / (1 + torch.exp(-logits))


def reject_unless(condition: Tensor, scores: Tensor) -> Tensor:
    return scores.masked_fill(~condition, REJECTED)


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the largest `k` of the (B, N) `scores`, or all if there are fewer, and their indices."""
    return scores.topk(torch._shape_as_tensor(scores)[1].clamp(max=k), dim=1)  # type: ignore[arg-type]


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Return the (B, K, 4) entries of the (B, N, 4) `boxes` at the (B, K) `indices`."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def apply_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_count: int) -> Tensor:
    """Return the (B, C, N) `scores` of the (B, N, 4) `boxes`, with at most `max_count` left in each row."""
    batch_indices, labels, indices = _NonMaxSuppression.apply(
        boxes, scores, float(iou_threshold), max_count
    ).unbind(1)
    selected = (batch_indices * scores.shape[1] + labels) * scores.shape[2] + indices
    flat_scores = scores.flatten()
    result = torch.full_like(flat_scores, REJECTED).scatter(0, selected, flat_scores[selected])
    return result.view_as(scores)


class _NonMaxSuppression(torch.autograd.Function):
    """ONNX's operator, which returns (batch index, class, box index) rows. torchvision's has no batch."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, iou_threshold: float, max_count: int) -> Tensor:
        rows = []
        for batch_index, label in (scores > REJECTED).any(2).nonzero().tolist():
            candidates = (scores[batch_index, label] > REJECTED).nonzero()[:, 0]
            order = torchvision.ops.nms(
                boxes[batch_index, candidates], scores[batch_index, label, candidates], iou_threshold
            )
            rows += [(batch_index, label, index) for index in candidates[order[:max_count]].tolist()]
        return torch.tensor(rows, dtype=torch.long).view(len(rows), 3)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, iou_threshold: float, max_count: int) -> Any:
        constants = (
            graph.op("Constant", value_t=torch.tensor([value]))
            for value in (max_count, iou_threshold, REJECTED / 2)
        )
        return graph.op("NonMaxSuppression", boxes, scores, *constants)
