"""Rebuilds a segmentor from an exported file."""

import warnings
from collections.abc import Sequence
from typing import Any

from mmengine.config import ConfigDict
from mmseg.models import EncoderDecoder, SegDataPreProcessor
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor

from ...data.label_values import MASK_VALUES_KEY
from ..exported import ExportedGraph, Normalization, is_integer, is_list_of, is_number, is_one_of


class _IdentityHead(BaseDecodeHead):
    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0]


def build_exported_model(
    graph: ExportedGraph, normalization: Normalization, class_count: int
) -> tuple[Any, dict[str, Any]]:
    logit_count, metadata = graph.count_logits(4, class_count), graph.metadata
    divisor = normalization.pad_size_divisor
    preprocessor = SegDataPreProcessor(
        normalization.mean,
        normalization.std,
        pad_val=normalization.pad_value,
        bgr_to_rgb=normalization.is_rgb,
        test_cfg={"size_divisor": divisor} if divisor > 1 else None,
    )
    head = {
        "type": _IdentityHead,
        "in_channels": 1,
        "channels": 1,
        "num_classes": logit_count,
        "align_corners": metadata.get("align_corners", is_one_of(False, True)),
        "threshold": metadata.get("threshold", is_number(0, 1)) if logit_count == 1 else None,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="mmseg")  # advice about training settings
        model = EncoderDecoder(
            {"type": lambda: graph}, head, test_cfg=ConfigDict(mode="whole"), data_preprocessor=preprocessor
        )
    mask_values = metadata.get_or_assume(
        "mask_values",
        is_list_of(is_integer(0, 2**16 - 1), class_count),
        list(range(class_count)),
        "label maps count from 0, even if the training masks did not",
    )
    return model, {MASK_VALUES_KEY: mask_values}
