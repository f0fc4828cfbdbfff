"""CIM's projections and GELU (Eq. 9 and 10). Each branch maps Q channels to C = 4Q hidden ones, and back.

The branches are numbered 0 to 3: point, conv3, conv5, pool. The first and the last keep their hidden
activations in registers, and the backward pass recomputes them. `convolved` is (3, ..., C): the outputs of
conv3's convolution and of conv5's two. A projection's parameters are its flattened weight, then its bias.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .gelu import compute_gelu
from .reduction import allocate_partials
from .tiles import get_split_range, load_row, load_tile, store_column_sums, store_tile
from .tuning import get_config, get_split_count, pad_width


@triton.jit
def _load_expansion(
    expand: tensor, branch: tensor, hidden: tensor, channels: tensor, Q: tl.constexpr
) -> tuple:
    """Load rows `hidden` of a branch's weight, and return them with a pointer to its bias."""
    expand += branch * (4 * Q * (Q + 1))
    return load_tile(expand, hidden, 4 * Q, Q, channels, Q), expand + 4 * Q * Q


@triton.jit
def _load_branch_input(
    x: tensor,
    pooled: tensor,
    branch: tensor,
    rows: tensor,
    row_count: tensor,
    channels: tensor,
    Q: tl.constexpr,
) -> tensor:
    """Load the input of the point branch (0) or the pool branch (3)."""
    source = x if branch == 0 else pooled
    return load_tile(source, rows, row_count, tl.where(branch == 0, 4, 1) * Q, channels, Q)


@triton.jit(do_not_specialize=["row_count"])
def _expand_kernel(
    x: tensor,
    expand: tensor,
    output: tensor,
    row_count: tensor,
    Q: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Compute the hidden activations of the two branches with convolutions."""
    hidden_tile_count = (4 * Q + BLOCK_H - 1) // BLOCK_H
    hidden = tl.program_id(0) % hidden_tile_count * BLOCK_H + tl.arange(0, BLOCK_H)
    layer = tl.program_id(0) // hidden_tile_count % 2
    rows = tl.program_id(0) // (2 * hidden_tile_count) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = tl.arange(0, BLOCK_Q)
    weight, bias = _load_expansion(expand, layer + 1, hidden, channels, Q)
    inputs = load_tile(x + (layer + 1) * Q, rows, row_count, 4 * Q, channels, Q)
    values = tl.dot(inputs, tl.trans(weight)) + load_row(bias, hidden, 4 * Q)
    store_tile(
        output + layer.to(tl.int64) * row_count * (4 * Q), rows, row_count, 4 * Q, hidden, 4 * Q, values
    )


@triton.jit(do_not_specialize=["row_count"])
def _compute_gelu_reduce_kernel(
    x: tensor,
    pooled: tensor,
    convolved: tensor,
    expand: tensor,
    reduce: tensor,
    output: tensor,
    row_count: tensor,
    Q: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Compute reduce(GELU(hidden)) of one branch."""
    C: tl.constexpr = 4 * Q
    branch, rows = tl.program_id(0) % 4, tl.program_id(0) // 4 * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = tl.arange(0, BLOCK_Q)
    reduce += branch * (Q * (C + 1))
    total = tl.zeros((BLOCK_M, BLOCK_Q), tl.float32)
    if branch % 3 == 0:
        inputs = _load_branch_input(x, pooled, branch, rows, row_count, channels, Q)
        for start in range(0, C, BLOCK_H):
            hidden = start + tl.arange(0, BLOCK_H)
            weight, bias = _load_expansion(expand, branch, hidden, channels, Q)
            activation = compute_gelu(tl.dot(inputs, tl.trans(weight)) + load_row(bias, hidden, C))[0]
            total = tl.dot(
                activation.to(inputs.dtype), tl.trans(load_tile(reduce, channels, Q, C, hidden, C)), total
            )
    else:
        source = convolved + (branch - 1).to(tl.int64) * row_count * (2 * C)
        for start in range(0, C, BLOCK_H):
            hidden = start + tl.arange(0, BLOCK_H)
            values = load_tile(source, rows, row_count, C, hidden, C)
            activation = compute_gelu(values.to(tl.float32))[0]
            total = tl.dot(
                activation.to(values.dtype), tl.trans(load_tile(reduce, channels, Q, C, hidden, C)), total
            )
    store_tile(
        output + branch * Q, rows, row_count, C, channels, Q, total + load_row(reduce + Q * C, channels, Q)
    )


@triton.jit(do_not_specialize=["row_count"])
def _compute_gelu_reduce_gradient_kernel(
    grad_output: tensor,
    x: tensor,
    pooled: tensor,
    convolved: tensor,
    expand: tensor,
    reduce: tensor,
    grad_hidden: tensor,
    grad_convolved: tensor,
    partials: tensor,
    row_count: tensor,
    Q: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Compute the gradients of GELU's input and `reduce`'s weight, for a tile of a branch's hidden channels.

    One more program than there are tiles computes the gradient of `reduce`'s bias.
    """
    C: tl.constexpr = 4 * Q
    hidden, channels = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_Q)
    branch, split = tl.program_id(1), tl.program_id(2)
    grad_output += branch * Q
    partials += (split * 4 + branch) * (Q * (C + 1))
    first, end = get_split_range(split, tl.num_programs(2), row_count, BLOCK_M)
    if tl.program_id(0) * BLOCK_H >= C:
        grad_bias = tl.zeros((BLOCK_M, BLOCK_Q), tl.float32)
        for start in range(first, end, BLOCK_M):
            rows = start + tl.arange(0, BLOCK_M)
            grad_bias += load_tile(grad_output, rows, row_count, C, channels, Q).to(tl.float32)
        store_column_sums(partials + Q * C, channels, Q, grad_bias)
        return
    reduce_weight = tl.trans(load_tile(reduce + branch * (Q * (C + 1)), channels, Q, C, hidden, C))
    # Tiles are (hidden, rows), so that the activation is the left operand and stays in registers.
    total = tl.zeros((BLOCK_H, BLOCK_Q), tl.float32)
    if branch % 3 == 0:
        weight, bias_pointer = _load_expansion(expand, branch, hidden, channels, Q)
        bias = tl.trans(load_row(bias_pointer, hidden, C))
        destination = grad_hidden + branch.to(tl.int64) * row_count * C
        for start in range(first, end, BLOCK_M):
            rows = start + tl.arange(0, BLOCK_M)
            inputs = _load_branch_input(x, pooled, branch, rows, row_count, channels, Q)
            values = tl.dot(weight, tl.trans(inputs)) + bias
            total = _compute_tile_gradients(
                values, grad_output, reduce_weight, destination, total, rows, row_count, hidden, channels, Q
            )
    else:
        offset = (branch - 1).to(tl.int64) * row_count * (2 * C)
        # `tl.dot` yields the tensor cores' layout. After a plain load, Triton computes GELU in two layouts.
        identity = tl.where(hidden[:, None] == hidden[None, :], 1.0, 0.0).to(x.dtype.element_ty)
        for start in range(first, end, BLOCK_M):
            rows = start + tl.arange(0, BLOCK_M)
            values = tl.dot(identity, tl.trans(load_tile(convolved + offset, rows, row_count, C, hidden, C)))
            total = _compute_tile_gradients(
                values,
                grad_output,
                reduce_weight,
                grad_convolved + offset,
                total,
                rows,
                row_count,
                hidden,
                channels,
                Q,
            )
    store_tile(partials, channels, Q, C, hidden, C, tl.trans(total))


@triton.jit
def _compute_tile_gradients(
    values: tensor,
    grad_output: tensor,
    reduce_weight: tensor,
    destination: tensor,
    grad_weight: tensor,
    rows: tensor,
    row_count: tensor,
    hidden: tensor,
    channels: tensor,
    Q: tl.constexpr,
) -> tensor:
    """Store the gradient of `values`, and return `grad_weight` with this tile's rows added."""
    gradient = load_tile(grad_output, rows, row_count, 4 * Q, channels, Q)
    activation, derivative = compute_gelu(values)
    grad_values = (tl.dot(reduce_weight, tl.trans(gradient)) * derivative).to(gradient.dtype)
    store_tile(destination, rows, row_count, 4 * Q, hidden, 4 * Q, tl.trans(grad_values))
    return tl.dot(activation.to(gradient.dtype), gradient, grad_weight)


def _get_sizes(x: Tensor) -> tuple[int, int, int]:
    width = x.shape[-1]
    return x.numel() // width, width // 4, pad_width(width // 4)


def run_expand(x: Tensor, expand: Tensor) -> Tensor:
    """(..., C) → (2, ..., C), for conv3 and conv5."""
    output, sizes = x.new_empty(2, *x.shape), _get_sizes(x)
    config = get_config("expand", sizes[1])
    grid = (2 * triton.cdiv(sizes[0], config["BLOCK_M"]) * triton.cdiv(x.shape[-1], config["BLOCK_H"]),)
    _expand_kernel[grid](x, expand, output, *sizes, **config)
    return output


def run_gelu_forward(x: Tensor, pooled: Tensor, convolved: Tensor, expand: Tensor, reduce: Tensor) -> Tensor:
    output, sizes = torch.empty_like(x), _get_sizes(x)
    config = get_config("gelu_forward", sizes[1])
    grid = (4 * triton.cdiv(sizes[0], config["BLOCK_M"]),)
    _compute_gelu_reduce_kernel[grid](x, pooled, convolved, expand, reduce, output, *sizes, **config)
    return output


def run_gelu_backward(
    grad_output: Tensor, x: Tensor, pooled: Tensor, convolved: Tensor, expand: Tensor, reduce: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the four hidden activations and of `convolved`, and `reduce`'s partial sums.

    It writes entries 0 and 3 of the first, and 0 and 2 of the second. The convolutions write the others.
    """
    sizes, width = _get_sizes(x), x.shape[-1]
    config = get_config("gelu_backward", sizes[1])
    tile_count = triton.cdiv(width, config["BLOCK_H"]) + 1
    split_count = get_split_count("gelu_backward", 4 * tile_count, sizes[0], 256)
    outputs = (
        x.new_empty(4, *x.shape),
        torch.empty_like(convolved),
        allocate_partials(x, split_count, 4, sizes[1] * (width + 1)),
    )
    _compute_gelu_reduce_gradient_kernel[tile_count, 4, split_count](
        grad_output, x, pooled, convolved, expand, reduce, *outputs, *sizes, **config
    )
    return outputs
