"""The paper's analyses that need no training: Table 2, Figure 4(b) and Figure 1."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from ..benchmark.ablations import build_literal_block
from ..benchmark.flops import MultiplyAdds, count_multiply_adds, count_parameters
from ..nn import stage_specs
from ..nn.block import Block
from ..nn.pooling import PyramidBins
from .shipped import load_shipped_config, suppress_output
from .sizes import build_on_meta_device

# Figure 4(b) uses the third stage at an input size of 224×224.
STAGE = stage_specs()[2]
FEATURE_MAP_SIZE = 14
WINDOW_SIZE = 7
POOLED_TOKEN_COUNT = sum(size**2 for size in STAGE.pool_sizes)
_NCHW_SHAPE = (1, STAGE.width, FEATURE_MAP_SIZE, FEATURE_MAP_SIZE)


class BlockMultiplyAdds(NamedTuple):
    attention: MultiplyAdds
    whole_block: MultiplyAdds


def evaluate_formulas() -> dict[str, int]:
    """Return the values of Table 2's formulas, in the paper's notation. SHSA's formula is Equation 8."""
    n, c, m = FEATURE_MAP_SIZE**2, STAGE.width, POOLED_TOKEN_COUNT
    d = c // STAGE.compression_ratio
    return {
        "MHSA": 4 * n * c**2 + 2 * n**2 * c,
        "W-MHSA": 4 * n * c**2 + 2 * WINDOW_SIZE**2 * n * c,
        "SHSA": 2 * n * c * d + (n + 2 * m) * d**2 + 2 * n * m * d,
    }


def count_attention_multiply_adds() -> dict[str, MultiplyAdds]:
    """Count the modules that Table 2 describes. W-MHSA is mmpretrain's implementation."""
    with suppress_output():
        from mmpretrain.models.utils import ShiftWindowMSA

    window_mhsa = ShiftWindowMSA(STAGE.width, STAGE.compression_ratio, WINDOW_SIZE)
    run_window_mhsa = partial(window_mhsa, hw_shape=(FEATURE_MAP_SIZE, FEATURE_MAP_SIZE))
    with torch.device("meta"):
        mhsa, shsa = (build_literal_block(replace(STAGE, attention=name)).shsa for name in ("mhsa", "shsa"))
    return {
        "MHSA": count_multiply_adds(mhsa, _NCHW_SHAPE),
        "W-MHSA": count_multiply_adds(window_mhsa, (1, FEATURE_MAP_SIZE**2, STAGE.width), run_window_mhsa),
        "SHSA": count_multiply_adds(shsa, _NCHW_SHAPE),
    }


def count_block_multiply_adds() -> dict[str, BlockMultiplyAdds]:
    """Count the blocks of Figure 4(b), and this package's folded block."""
    specs = {"MHSA + MLP": replace(STAGE, attention="mhsa", ffn="mlp"), "SHSA + CIM": STAGE}
    with torch.device("meta"):
        blocks = {name: build_literal_block(spec) for name, spec in specs.items()}
        folded_block, bins = Block(STAGE, 0.0), PyramidBins(STAGE.pool_sizes)
    counts = {
        name: BlockMultiplyAdds(
            count_multiply_adds(block.shsa, _NCHW_SHAPE), count_multiply_adds(block, _NCHW_SHAPE)
        )
        for name, block in blocks.items()
    }
    attention, nhwc_shape = folded_block.attention, (1, FEATURE_MAP_SIZE, FEATURE_MAP_SIZE, STAGE.width)
    counts["SHSA + CIM, folded"] = BlockMultiplyAdds(
        count_multiply_adds(
            attention, nhwc_shape, lambda x: attention(x, *attention.compute_context(x, bins(x)))
        ),
        count_multiply_adds(folded_block, nhwc_shape, lambda x: folded_block(x, bins(x))),
    )
    return counts


def count_parameters_by_component(config: str) -> dict[str, int]:
    """Count a classifier's parameters in attention, feed-forward networks and other layers (Figure 1)."""
    model = build_on_meta_device(load_shipped_config(config))
    attention = _count_submodule_parameters(model, ".attn", ".attention")
    ffn = _count_submodule_parameters(model, ".ffn")
    return {"attention": attention, "ffn": ffn, "other": count_parameters(model) - attention - ffn}


def _count_submodule_parameters(model: nn.Module, *suffixes: str) -> int:
    return sum(count_parameters(module) for name, module in model.named_modules() if name.endswith(suffixes))
