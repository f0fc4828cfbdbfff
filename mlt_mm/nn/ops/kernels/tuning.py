"""Tile sizes and launch options. Autotuning would lengthen start-up, and vary the results."""

from typing import Any

import triton

# The SMs of an H100. A constant keeps the order of summation the same on every GPU.
SM_COUNT = 132

# By kernel, then by the largest width that the entry serves.
CONFIGS: dict[str, dict[int, dict[str, int]]] = {
    "attention_forward": {128: dict(BLOCK_M=64, BLOCK_N=64, num_warps=4, num_stages=2)},
    "attention_query_gradient": {128: dict(BLOCK_M=64, BLOCK_N=32, num_warps=4, num_stages=3)},
    "attention_key_gradient": {128: dict(BLOCK_M=32, BLOCK_N=64, num_warps=4, num_stages=3)},
    "pool_forward": {128: dict(BLOCK_M=64, BLOCK_N=64, num_warps=4, num_stages=3)},
    "pool_backward": {128: dict(BLOCK_M=64, BLOCK_N=32, num_warps=4, num_stages=2)},
    "exchange": {128: dict(BLOCK_M=8, num_warps=4)},
    "weight_gradient": {
        32: dict(BLOCK_M=64, BLOCK_OUT=128, BLOCK_IN=32, num_warps=4, num_stages=4),
        64: dict(BLOCK_M=64, BLOCK_OUT=128, BLOCK_IN=64, num_warps=4, num_stages=4),
        1024: dict(BLOCK_M=64, BLOCK_OUT=128, BLOCK_IN=128, num_warps=8, num_stages=3),
    },
    "expand": {
        128: dict(BLOCK_M=64, BLOCK_H=128, num_warps=4),
        256: dict(BLOCK_M=64, BLOCK_H=64, num_warps=4),
    },
    "gelu_forward": {
        128: dict(BLOCK_M=64, BLOCK_H=32, num_warps=4, num_stages=3),
        256: dict(BLOCK_M=64, BLOCK_H=32, num_warps=4, num_stages=2),
    },
    "gelu_backward": {
        128: dict(BLOCK_M=32, BLOCK_H=64, num_warps=4, num_stages=3),
        256: dict(BLOCK_M=32, BLOCK_H=32, num_warps=4, num_stages=2),
    },
    "depthwise_forward": {1024: dict(BLOCK_S=4, BLOCK_C=64, COLUMNS=7, num_warps=4)},
    "depthwise_backward": {1024: dict(BLOCK_S=4, BLOCK_C=64, COLUMNS=7, num_warps=4)},
    "norm_forward": {1024: dict(TILE=2048, num_warps=4)},
    "norm_backward": {1024: dict(TILE=1024, num_warps=4)},
    "batch_norm": {1024: dict(BLOCK_M=64, BLOCK_C=64, num_warps=4)},
    "sum_partials": {1024: dict(BLOCK_M=32, BLOCK_C=64, num_warps=4)},
}

# For kernels that loop over a subset of the rows: the number of programs to aim for on each SM.
PROGRAMS_PER_SM = {
    "attention_key_gradient": 2,
    "pool_forward": 2,
    "exchange": 2,
    "weight_gradient": 1,
    "gelu_backward": 4,
    "depthwise_forward": 8,
    "depthwise_backward": 4,
    "norm_backward": 4,
    "batch_norm": 4,
}


def get_config(kernel: str, width: int = 0) -> dict[str, Any]:
    return next(config for max_width, config in CONFIGS[kernel].items() if width <= max_width)


def get_split_count(kernel: str, programs_per_split: int, row_count: int, min_rows: int) -> int:
    """Return the split count for `row_count` rows that fills the GPU, with about `min_rows` or more each."""
    split_count = SM_COUNT * PROGRAMS_PER_SM[kernel] // programs_per_split
    return max(1, min(split_count, row_count // min_rows))


def pad_width(width: int) -> int:
    """Round `width` up to a tile size: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, triton.next_power_of_2(width))
