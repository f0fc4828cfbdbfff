"""The neck between the backbone and the classifier's linear head."""

from mmengine.registry import MODELS
from torch import Tensor, nn

from ..nn.layers import to_channels_last


@MODELS.register_module()
class MLTClsNeck(nn.Module):
    """Applies LayerNorm and global average pooling to the last feature map: (B, C, H, W) → (B, C).

    The norm is here and not in the backbone, whose tensors are thus the same in every task.
    """

    def __init__(self, in_channels: int = 1024) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(in_channels)

    def forward(self, feature_maps: tuple[Tensor, ...]) -> tuple[Tensor]:
        return (self.norm(to_channels_last(feature_maps[-1])).mean(dim=(1, 2)),)
