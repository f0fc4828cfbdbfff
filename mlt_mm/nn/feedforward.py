"""The Convolutional Inception Module (Eq. 9 and 10), and the MLP of the ablation."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .layers import DepthwiseConv, Projection, to_channels_first, to_channels_last
from .spec import StageSpec

RECEPTIVE_RADIUS = 2  # the rows above and below a token that its output depends on


class MLP(nn.Module):
    """Expansion, `num_convs` 3×3 depthwise convolutions, GELU, reduction: Table 6's MLP, or a CIM branch.

    Algorithm 3 calls `expand` Conv_Upsample, and `reduce` Conv_Recover.
    """

    def __init__(self, spec: StageSpec, *, num_convs: int = 0) -> None:
        super().__init__()
        hidden_width = max(round(spec.mlp_ratio * spec.width), 1)
        self.expand = Projection(spec.width, hidden_width)
        self.convs = nn.Sequential(*(DepthwiseConv(hidden_width) for _ in range(num_convs)))
        self.act = spec.act_layer()
        self.reduce = Projection(hidden_width, spec.width)

    def forward(self, x: Tensor, recompute: bool = False) -> Tensor:
        """(B, H, W, C) → (B, H, W, mlp_ratio · C) → (B, H, W, C).

        With `recompute`, the backward pass recomputes the hidden activations: most of a block's memory.
        """
        if recompute and torch.is_grad_enabled():
            # The recomputation stops once it has `reduce`'s input.
            return checkpoint(self.forward, x, use_reentrant=False, preserve_rng_state=False)
        return self.reduce(self.act(self.convs(self.expand(x))))


class CIM(nn.Module):
    """Four branches on a quarter of the channels each, named after their receptive fields (Algorithm 3)."""

    def __init__(self, spec: StageSpec) -> None:
        super().__init__()
        branch_spec = replace(spec, width=spec.width // 4)
        self.branch_widths = [branch_spec.width] * 4
        self.point = MLP(branch_spec)
        self.conv3 = MLP(branch_spec, num_convs=1)
        self.conv5 = MLP(branch_spec, num_convs=2)
        self.pool = MLP(branch_spec)

    def forward(self, x: Tensor, recompute: bool = False) -> Tensor:
        b1, b2, b3, b4 = x.split(self.branch_widths, -1)  # Eq. 9: (B, H, W, C) → 4 × (B, H, W, C / 4)
        # Algorithm 3 pools after expanding. An average that excludes the padding commutes with an affine
        # map, so pool(expand(b4)) = expand(pool(b4)), which pools a quarter as many channels.
        b4 = to_channels_last(
            F.avg_pool2d(to_channels_first(b4), 3, stride=1, padding=1, count_include_pad=False)
        )
        branches = (self.point, b1), (self.conv3, b2), (self.conv5, b3), (self.pool, b4)
        return torch.cat([branch(part, recompute) for branch, part in branches], dim=-1)  # Eq. 10
