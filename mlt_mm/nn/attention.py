"""Single-Head Self-Attention (Eq. 2 to 7), and the multi-head attention of the ablation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu import is_eager_cpu, project, project_per_image
from .layers import DepthwiseConv, Projection, apply_depthwise_conv, is_unmodified
from .pooling import Bins, pool_pyramid, stack_levels, unstack_levels
from .spec import StageSpec


class SHSA(nn.Module):
    """Each of the n tokens of a feature map attends to the m regions of a pooling pyramid.

    The paper's definition, with c channels, compression ratio s and d = c / s:

        Eq. 2  X' = compress(X)                           (n, c) → (n, d)
        Eq. 3  P*_j = PP_j(X'), P_j = DWC_j(P*_j) + P*_j  pooling, then `iie`, for each level j
        Eq. 4  P = norm(concat(P_1, ..., P_L))            (m, d)
        Eq. 5  Q, K, V = q(X'), k(P), v(P)
        Eq. 6  Y = softmax(Q·Kᵀ / √d)·V                   (n, d)
        Eq. 7  output = recover(Y)                        (n, c)
        Eq. 8  the cost is O(2ncd + (n + 2m)d² + 2nmd)

    This module has the same parameters and computes the same function. It reorders the matrix
    multiplications so that as few as possible run per token. The order never depends on the input size.
    If one of the reordered layers is replaced or has a hook, all are called in the paper's order.
    """

    def __init__(self, spec: StageSpec) -> None:
        super().__init__()
        attention_channels = spec.width // spec.compression_ratio
        self.compress = Projection(spec.width, attention_channels)
        # Keyed by pool size, so that loading the weights of another pyramid fails.
        self.iie = nn.ModuleDict(
            {str(size): DepthwiseConv(attention_channels) for size in spec.pool_sizes if spec.iie}
        )
        self.norm = nn.LayerNorm(attention_channels)
        self.q = Projection(attention_channels, attention_channels)
        self.k = Projection(attention_channels, attention_channels)
        self.v = Projection(attention_channels, attention_channels)
        self.recover = Projection(attention_channels, spec.width)
        self.scale = attention_channels**-0.5
        # With m < d, the n×m attention map is smaller and cheaper than the n×d queries it replaces.
        self.folds_into_regions = sum(size * size for size in spec.pool_sizes) < attention_channels

    def compute_context(self, x: Tensor, bins: Bins) -> tuple[Tensor, ...]:
        """Return the keys, values and, if folded, logit offsets with which `forward` runs on any tile of `x`.

        Unfolded keys and values are (B, m, d). Folded ones are (B, m, c), and their offsets are (B, m).
        """
        regions = self._compute_regions(x, bins)  # (B, m, d)
        keys, values = self.k(regions) * self.scale, self.v(regions)  # Eq. 5, and the 1 / √d of Eq. 6
        # A CPU materializes the attention map anyway, so there folding is also faster if d = c.
        folds = self.folds_into_regions or (is_eager_cpu(x) and keys.shape[-1] == x.shape[-1])
        if not (folds and self._can_reorder()):
            return keys, values
        # Eq. 6: (Wx + b)·k = x·(Wᵀk) + b·k, so the queries are never computed.
        # Eq. 7: each row of the attention map A sums to 1, so recover(A·V) = A·recover(V).
        weight, bias = self.fuse_query_projection()
        return project(keys, weight.T), self.recover(values), keys @ bias

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, offsets: Tensor | None = None) -> Tensor:
        """(B, H, W, c) → (B, H, W, c). The other arguments are the results of `compute_context`."""
        tokens = x.flatten(1, 2)  # (B, n, c)
        if offsets is not None:  # Eq. 2, 5 and 7 are folded into the keys and values
            return _compute_attention(tokens, keys, values, offsets).reshape(x.shape)
        if self._can_reorder():
            queries = project(tokens, *self.fuse_query_projection())  # Eq. 2 and 5: (B, n, d)
        else:
            queries = self.q(self.compress(tokens))
        if is_eager_cpu(x):  # the fused kernel has no double backward and no forward-mode derivative there
            attended = _compute_attention(queries, keys, values)
        else:
            q, k, v = (t.unsqueeze(1) for t in (queries, keys, values))  # one head
            attended = F.scaled_dot_product_attention(q, k, v, scale=1.0)  # Eq. 6
        return self.recover(attended).reshape(x.shape)  # Eq. 7

    def fuse_query_projection(self) -> tuple[Tensor, Tensor]:
        """Combine Eq. 2 and 5 into one linear layer: Q = Wq(Wc·x + bc) + bq = (Wq·Wc)x + (Wq·bc + bq)."""
        return self.q.weight @ self.compress.weight, F.linear(self.compress.bias, self.q.weight, self.q.bias)

    def _can_reorder(self) -> bool:
        return all(is_unmodified(layer, Projection) for layer in (self.compress, self.q, self.recover))

    def _compute_regions(self, x: Tensor, bins: Bins) -> Tensor:
        """Compute P: (B, H, W, c) → (B, m, d)."""
        if self._can_reorder():
            # Eq. 2 and 3: averaging commutes with an affine map, so PP(compress(X)) = compress(PP(X)),
            # and only the m regions are compressed.
            regions = self.compress(pool_pyramid(x, bins))
        else:
            regions = pool_pyramid(self.compress(x), bins)
        if self.iie:
            regions = regions + self._apply_iie(regions, bins)  # Eq. 3, second line
        return self.norm(regions)  # Eq. 4

    def _apply_iie(self, regions: Tensor, bins: Bins) -> Tensor:
        """Apply DWC_j to each level j of `regions`, (B, m, d) → (B, m, d)."""
        convs: Any = self.iie.values()
        if not all(is_unmodified(conv, DepthwiseConv) for conv in convs):
            levels = zip(convs, bins.sizes, regions.split([size**2 for size in bins.sizes], 1), strict=True)
            outputs = [conv(level.reshape(level.shape[0], size, size, -1)) for conv, size, level in levels]
            return torch.cat([output.flatten(1, 2) for output in outputs], dim=1)
        # One convolution serves all levels.
        weight = torch.cat([conv.weight.flatten() for conv in convs])
        bias = torch.cat([conv.bias for conv in convs])
        return unstack_levels(apply_depthwise_conv(stack_levels(regions, bins), weight, bias), bins)


def _compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, offsets: Tensor | None = None
) -> Tensor:
    """Compute softmax(queries·keysᵀ + offsets)·values (Eq. 6). `keys` already include the scale."""
    return project_per_image(project_per_image(queries, keys, offsets).softmax(-1), values.transpose(1, 2))


class MHSA(nn.Module):
    """Table 6(a)'s baseline: every token attends to every token, in s heads of c / s channels."""

    def __init__(self, spec: StageSpec) -> None:
        super().__init__()
        self.num_heads = spec.compression_ratio
        self.qkv = Projection(spec.width, 3 * spec.width)
        self.out = Projection(spec.width, spec.width)

    def compute_context(self, x: Tensor, bins: Bins) -> tuple[Tensor, ...]:
        """Return the keys and values, with which `forward` runs on any tile of `x`."""
        return self._project_heads(x, slice(x.shape[-1], None))

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        (queries,) = self._project_heads(x, slice(x.shape[-1]))
        heads = F.scaled_dot_product_attention(queries, keys, values)
        return self.out(heads.transpose(1, 2).reshape(x.shape))

    def _project_heads(self, x: Tensor, rows: slice) -> tuple[Tensor, ...]:
        """Apply `rows` of `qkv` to `x`, and return each projection as (B, heads, n, c / s)."""
        if is_unmodified(self.qkv, Projection):
            projected = project(x.flatten(1, 2), self.qkv.weight[rows], self.qkv.bias[rows])
        else:
            projected = self.qkv(x.flatten(1, 2))[..., rows]
        by_head = projected.unflatten(2, (-1, self.num_heads, x.shape[-1] // self.num_heads))
        return by_head.permute(2, 0, 3, 1, 4).unbind()
