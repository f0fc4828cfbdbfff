"""Rebuilds a classifier from an exported file."""

from typing import Any

from mmpretrain.models import ClsDataPreprocessor, ClsHead, ImageClassifier, MultiLabelClsHead

from ..exported import ExportedGraph, Normalization, is_integer, is_number, is_one_of, is_optional


def build_exported_model(
    graph: ExportedGraph, normalization: Normalization, class_count: int
) -> tuple[Any, dict[str, Any]]:
    logit_count, metadata = graph.count_logits(2, class_count), graph.metadata
    # These heads have no layers: they take logits.
    if metadata.get_or_assume("multi_label", is_one_of(False, True), False, "one label is predicted"):
        head = MultiLabelClsHead(
            thr=metadata.get("threshold", is_optional(is_number(0, 1))),
            topk=metadata.get("top_k", is_optional(is_integer(1, logit_count))),
        )
    else:
        head = ClsHead()
    preprocessor = ClsDataPreprocessor(
        normalization.mean,
        normalization.std,
        normalization.pad_size_divisor,
        normalization.pad_value,
        to_rgb=normalization.is_rgb,
    )
    return ImageClassifier(graph, head=head, data_preprocessor=preprocessor), {}
