"""The SH-Transformer block (Eq. 1)."""

from typing import Any

from torch import Tensor, nn

from .attention import MHSA, SHSA
from .feedforward import CIM, MLP
from .ops import TORCH_OPS, FeatureMap, TorchOps
from .spec import ModuleChoice, StageSpec

_BUILTIN_CLASSES: dict[str, Any] = {"shsa": SHSA, "mhsa": MHSA, "cim": CIM, "mlp": MLP}


class Block(nn.Module):
    """A post-norm transformer block.

    Eq. 1:  X_att = LayerNorm(X + SHSA(X))
            X_ffn = LayerNorm(X_att + CIM(X_att))
    """

    def __init__(self, spec: StageSpec, drop_path: float) -> None:
        super().__init__()
        self.attention = _build_module(spec.attention, spec)
        self.norm1 = nn.LayerNorm(spec.width)
        self.ffn = _build_module(spec.ffn, spec)
        self.norm2 = nn.LayerNorm(spec.width)
        self.drop_path = drop_path

    def forward(
        self, x: Tensor, bins: Any, scales: Tensor | None = None, ops: TorchOps = TORCH_OPS
    ) -> FeatureMap:
        """(B, H, W, C) → (B, H, W, C). `scales` is (2, B): the drop-path scale of each update and image."""
        attention_scales, ffn_scales = (None, None) if scales is None else scales.unbind()
        shortcut, update = ops.apply_attention(self.attention, x, bins)  # X, SHSA(X)
        x = ops.add_norm(self.norm1, shortcut, update, attention_scales)  # X_att
        shortcut, update = ops.apply_ffn(self.ffn, x)  # X_att, CIM(X_att)
        return ops.add_norm(self.norm2, shortcut, update, ffn_scales)  # X_ffn


def _build_module(choice: ModuleChoice, spec: StageSpec) -> Any:
    return (_BUILTIN_CLASSES[choice] if isinstance(choice, str) else choice)(spec)
