"""Inference-only forms of a stage's layers, which compute their weights once.

On a small image the operator calls take a fifth of the time, views included, so tokens stay matrices here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from ..cpu import project, project_per_image, uses_onednn
from ..feedforward import CIM
from ..layers import to_channels_first, to_channels_last
from ..pooling import Bins, pool_pyramid, stack_levels, unstack_levels

_MIN_FUSED_ATTENTION_TOKENS = 4096  # with fewer, the attention map fits in the cache


class PackedConv:
    """A convolution with its weight in oneDNN's layout and a fused activation, as torch.compile runs it."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *settings: Sequence[int] | int) -> None:
        """`settings` are the padding, the stride, the dilation and the group count."""
        # A copy, because packing requests write access, which `FoldCache` would count as a change.
        self._weight = weight.detach().clone(memory_format=torch.channels_last)
        self._bias, self._settings = bias, settings
        self._packed: tuple[Any, Tensor] = (), self._weight

    @classmethod
    def from_conv(cls, conv: Any, norm: Any) -> "PackedConv":
        weight, bias = conv.weight, conv.bias
        if norm is not None:
            weight, bias = fuse_conv_bn_weights(
                weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
        return cls(weight, bias, conv.padding, conv.stride, conv.dilation, conv.groups)

    @classmethod
    def from_depthwise(cls, *convs: Any, adds_input: bool = False) -> "PackedConv":
        """Stack `DepthwiseConv`s along the channels."""
        weight, bias = torch.cat([conv.weight for conv in convs]), torch.cat([conv.bias for conv in convs])
        weight[:, :, 1, 1] += adds_input
        return cls(weight, bias, (1, 1), (1, 1), (1, 1), len(weight))

    def __call__(self, x: Tensor, activation: str = "none", algorithm: str = "") -> Tensor:
        # A dense weight's layout depends on the input's shape, and converting between two is very slow.
        shape = x.shape if self._settings[-1] == 1 else None
        packed_shape, weight = self._packed
        if shape != packed_shape:
            weight = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *self._settings, shape)
            self._packed = shape, weight
        convolve = torch.ops.mkldnn._convolution_pointwise.default
        return convolve(x, weight, self._bias, *self._settings, activation, [], algorithm)


class FoldedLinear:
    """A linear layer on a matrix of tokens, with the weight transposed, which MKL reads faster."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._weight, self._transposed, self._bias = weight, weight.T.contiguous(), bias

    def __call__(self, x: Tensor) -> Tensor:
        if uses_onednn(x):
            return project(x, self._weight, self._bias)
        return torch.addmm(self._bias, x, self._transposed)

    def accumulate(self, output: Tensor, x: Tensor) -> None:
        """Add the result without the bias to `output`, which may be a slice of columns."""
        if uses_onednn(x):
            output += project(x, self._weight)
        else:
            output.addmm_(x, self._transposed)


class FoldedProjections(NamedTuple):
    """The weight and bias of each affine map from SHSA's normalized regions."""

    keys: tuple[Tensor, Tensor]
    values: tuple[Tensor, Tensor]
    offsets: tuple[Tensor, Tensor]
    query: Tensor | None  # None if it is folded into the keys, and `recover` into the values


def fold_projections(shsa: Any) -> FoldedProjections:
    """Compose the linear layers of `shsa`, by the identities in `SHSA.compute_context`."""
    # The last column of each matrix is the bias.
    keys, values = (torch.column_stack([layer.weight, layer.bias]) for layer in (shsa.k, shsa.v))
    keys = keys * shsa.scale
    query, query_bias = shsa.fuse_query_projection()
    offsets = query_bias[None] @ keys
    # A CPU materializes the attention map anyway, so there folding is also faster if d = c.
    if shsa.folds_into_regions or shsa.compress.in_features == shsa.compress.out_features:
        keys, values, query = query.T @ keys, shsa.recover.weight @ values, None
        values[:, -1] += shsa.recover.bias
    key_map, value_map, offset_map = ((matrix[:, :-1], matrix[:, -1]) for matrix in (keys, values, offsets))
    return FoldedProjections(key_map, value_map, offset_map, query)


class FoldedSHSA:
    """`SHSA`, with one linear layer from the normalized regions to the keys, values and offsets."""

    def __init__(self, shsa: Any) -> None:
        self._compress = FoldedLinear(shsa.compress.weight, shsa.compress.bias)
        self._iie = PackedConv.from_depthwise(*shsa.iie.values(), adds_input=True) if shsa.iie else None
        self._norm = shsa.norm.forward
        folded = fold_projections(shsa)
        self._token_layers = None
        if folded.query is not None:
            self._token_layers = folded.query, shsa.recover.weight, shsa.recover.bias
        weights, biases = zip(folded.keys, folded.values, folded.offsets, strict=True)
        self._context = FoldedLinear(torch.cat(weights), torch.cat(biases))
        self._context_widths = list(map(len, biases))

    def compute_context(self, x: Tensor, bins: Bins) -> tuple[Tensor, ...]:
        batch_size, region_count = x.shape[0], bins.pair_indices.shape[0]
        regions = self._compress(pool_pyramid(x, bins).flatten(0, 1))
        if self._iie:
            levels = to_channels_first(stack_levels(regions.view(batch_size, region_count, -1), bins))
            regions = unstack_levels(to_channels_last(self._iie(levels)), bins).flatten(0, 1)
        context = self._context(self._norm(regions)).view(batch_size, region_count, -1)
        keys, values, offsets = context.split_with_sizes(self._context_widths, -1)
        return keys, values, offsets.squeeze(-1).contiguous()

    def __call__(self, x: Tensor, keys: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
        """Return x + SHSA(x) for a tile `x`."""
        queries = tokens = x.flatten(1, 2)
        if self._token_layers:
            queries = project(tokens, self._token_layers[0])
        if x.shape[:3].numel() >= _MIN_FUSED_ATTENTION_TOKENS and not uses_onednn(x):
            q, k, v, mask = (t.unsqueeze(1) for t in (queries, keys, values, offsets.unsqueeze(1)))
            update = F.scaled_dot_product_attention(q, k, v, mask, scale=1.0).squeeze(1)
        else:
            weights = project_per_image(queries, keys, offsets)
            update = project_per_image(torch.softmax(weights, -1, out=weights), values.transpose(1, 2))
        if self._token_layers:
            update = project(update, *self._token_layers[1:])
        return update.add_(tokens).view(x.shape)


class FoldedFFN:
    """`CIM` or `MLP`. Each branch accumulates into its channels of the shortcut, so none is concatenated."""

    def __init__(self, ffn: Any) -> None:
        is_cim = isinstance(ffn, CIM)
        branches = (ffn.point, ffn.conv3, ffn.conv5, ffn.pool) if is_cim else (ffn,)
        self._branches = [_FoldedBranch(mlp, is_pooled=is_cim and mlp is ffn.pool) for mlp in branches]
        self._bias = torch.cat([mlp.reduce.bias for mlp in branches])

    def __call__(self, x: Tensor, rows: slice | None) -> Tensor:
        """Return x + FFN(x) for the images `x`, or for `rows` of the only one."""
        total = (x if rows is None else x[:, rows]) + self._bias
        parts, outputs = (t.view(-1, x.shape[-1]).chunk(len(self._branches), 1) for t in (x, total))
        for branch, part, output in zip(self._branches, parts, outputs, strict=True):
            branch.accumulate(output, part, x.shape, rows)
        return total


class _FoldedBranch:
    def __init__(self, mlp: Any, *, is_pooled: bool) -> None:
        self._expand, self._reduce = (FoldedLinear(m.weight, m.bias) for m in (mlp.expand, mlp.reduce))
        self._convs = [PackedConv.from_depthwise(conv) for conv in mlp.convs]
        self._is_pooled, self._approximate = is_pooled, mlp.act.approximate

    def accumulate(self, output: Tensor, x: Tensor, shape: torch.Size, rows: slice | None) -> None:
        """Add the result for `rows` to `output`. `x` has the tokens of a feature map of `shape`."""
        batch_size, _, width, _ = shape
        if rows is not None:  # extended by the receptive field
            radius = len(self._convs) + self._is_pooled
            first_row = max(rows.start - radius, 0)
            x = x[first_row * width : (rows.stop + radius) * width]

        def to_image(tokens: Tensor) -> Tensor:
            return to_channels_first(tokens.view(batch_size, -1, width, tokens.shape[1]))

        def to_tokens(image: Tensor) -> Tensor:
            tokens = to_channels_last(image).flatten(0, 2)
            return tokens if rows is None else tokens.narrow(0, (rows.start - first_row) * width, len(output))

        if self._is_pooled:
            x = to_tokens(F.avg_pool2d(to_image(x), 3, stride=1, padding=1, count_include_pad=False))
        hidden = self._expand(x)
        if self._convs:
            hidden = to_image(hidden)
            for conv in self._convs[:-1]:
                hidden = conv(hidden)
            hidden = to_tokens(self._convs[-1](hidden, "gelu", self._approximate))
        else:
            torch._C._nn.gelu_(hidden, approximate=self._approximate)  # type: ignore[attr-defined]
        self._reduce.accumulate(output, hidden)
