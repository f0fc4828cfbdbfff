"""A custom feed-forward module, which gated_mlt.py selects. See docs/backbone.md."""

from mmengine.registry import MODELS
from torch import Tensor, nn

from mlt_mm.nn import StageSpec


@MODELS.register_module()
class GatedFFN(nn.Module):
    """A gated linear unit: (B, H, W, C) → (B, H, W, C)."""

    def __init__(self, spec: StageSpec, hidden_ratio: int = 2) -> None:
        super().__init__()
        self.expand = nn.Linear(spec.width, 2 * hidden_ratio * spec.width)
        self.act = spec.act_layer()
        self.reduce = nn.Linear(hidden_ratio * spec.width, spec.width)

    def forward(self, x: Tensor) -> Tensor:
        values, gates = self.expand(x).chunk(2, dim=-1)
        return self.reduce(values * self.act(gates))
