"""Makes mmengine's FLOP counter, which the toolboxes' get_flops.py use, count every matrix multiplication.

Needed by: mmengine 0.10 and its onedl fork. They skip `scaled_dot_product_attention` and `baddbmm`, and
ignore the batch dimensions of a `matmul` that only its second operand has. The get_flops.py of mmseg 1.2.2
also passes both `input_shape` and `inputs`, which mmengine 0.10.7 rejects.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any
from unittest.mock import patch

from mmengine import analysis
from mmengine.analysis import complexity_analysis, jit_analysis, print_helper
from mmengine.analysis.jit_handles import get_shape
from torch import nn

from ..nn.attention import MHSA, SHSA


@contextmanager
def count_all_matmuls() -> Iterator[None]:
    handles = {
        "aten::matmul": _count_matmul,
        "aten::baddbmm": lambda inputs, outputs: _count_matmul(inputs[1:], outputs),
        "aten::scaled_dot_product_attention": _count_attention,
    }
    with (
        patch.dict(complexity_analysis._DEFAULT_SUPPORTED_FLOP_OPS, handles),
        patch.object(jit_analysis, "_named_modules_without_dup", _list_hooked_modules),
        patch.object(analysis, "get_model_complexity_info", _get_model_complexity_info),
    ):
        yield


def _list_hooked_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Omit the layers of MLT's attention, because the counter's hooks on them would prevent folding."""
    attentions = [module for module in model.modules() if isinstance(module, SHSA | MHSA)]
    layers = {layer for attention in attentions for layer in attention.modules() if layer is not attention}
    return [(name, module) for name, module in model.named_modules() if module not in layers]


def _count_matmul(inputs: list[Any], outputs: list[Any]) -> int:
    return prod(get_shape(outputs[0])) * get_shape(inputs[0])[-1]


def _count_attention(inputs: list[Any], outputs: list[Any]) -> int:
    *_, key_count, key_channels = get_shape(inputs[1])
    *query_shape, value_channels = get_shape(outputs[0])
    return prod(query_shape) * key_count * (key_channels + value_channels)  # Q·Kᵀ and A·V


def _get_model_complexity_info(
    model: Any, input_shape: Any = None, inputs: Any = None, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    input_shape = input_shape if inputs is None else None
    return print_helper.get_model_complexity_info(model, input_shape, inputs, *args, **kwargs)
