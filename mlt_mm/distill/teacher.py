"""The teacher: a frozen pretrained network with its input preprocessing."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmengine.logging import print_log
from torch import Tensor
from torch.nn import functional as F

from ..utils.dist import reduce_maximum, run_on_rank_zero
from ..utils.errors import UsageError
from .sources import PretrainedNetwork, load_network

# Inputs are resized so that one ViT patch covers this many student pixels: the third stage's stride.
GRID_STRIDE = 16
# The relative depth of the ViT block that supervises each student stride. Other strides use the last block.
_RELATIVE_DEPTHS = {4: 0.25, 8: 0.5}
_PROBE_SIZE = 128


class FeatureLevel(NamedTuple):
    """One of a teacher's feature maps."""

    layer_index: int  # in the result of timm's `forward_intermediates`
    channels: int
    stride: int


class Teacher:
    """A frozen pretrained network.

    It is not a Module, so that optimizers, DDP, `train()` and checkpoints do not include its weights.

    Args:
        name: A timm name, a Hugging Face name, or a directory with such a model's files.
        weights: A file to use in place of that model's own weights.
        with_head: Keep the classifier, for `predict_probabilities`.
    """

    def __init__(self, name: str, weights: str | None = None, *, with_head: bool = False) -> None:
        self.name = f"{name} ({weights})" if weights else name
        loaded: list[PretrainedNetwork] = []

        def load() -> str:
            loaded.append(load_network(str(name), weights, with_head))
            return _compute_fingerprint(loaded[0])

        fingerprint = run_on_rank_zero(load)  # rank 0 first, so that the others reuse its download
        if reduce_maximum(not loaded and load() != fingerprint):
            raise UsageError(f"The teacher {self.name} differs between the nodes. Give each the same files.")
        self.network = loaded[0]
        self.module = self.network.module.eval().requires_grad_(False)
        self.statistics = torch.tensor([self.network.mean, self.network.std]).view(2, -1, 1, 1)
        self.identity = {"name": self.name, "sha256": fingerprint}
        print_log(
            f"Teacher: {self.name}, {sum(p.numel() for p in self.module.parameters()) / 1e6:.1f} M "
            f"parameters, mean {self.network.mean}, std {self.network.std}, fingerprint {fingerprint[:8]}",
            "current",
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Teacher":
        return self  # EMA copies the student

    def select_levels(self, strides: Sequence[int]) -> list[FeatureLevel]:
        """Return the feature level that supervises each of the student's `strides`."""
        if not hasattr(self.module, "forward_intermediates"):
            raise UsageError(f"timm returns no feature maps for the teacher {self.name}. Choose another.")
        side = self.network.size[0] if self.network.is_size_fixed else _PROBE_SIZE
        feature_maps = self._extract_intermediates(torch.zeros(1, 3, side, side), None)
        levels = [
            FeatureLevel(
                layer_index, feature_map.shape[1], 2 ** round(math.log2(side / feature_map.shape[2]))
            )
            for layer_index, feature_map in enumerate(feature_maps)
        ]
        if len({level.stride for level in levels}) == 1:
            return [
                levels[math.ceil(_RELATIVE_DEPTHS.get(stride, 1) * len(levels)) - 1] for stride in strides
            ]
        # Among the levels with the nearest stride, select the deepest.
        return [min(levels[::-1], key=lambda level: abs(math.log2(level.stride / s))) for s in strides]

    def extract_features(self, images: Tensor, levels: Sequence[FeatureLevel]) -> list[Tensor]:
        """Return the NCHW feature maps at `levels`, without class or register tokens, for RGB `images` in [0,
        1].
        """
        layer_indices = sorted({level.layer_index for level in levels})
        feature_maps = dict(
            zip(layer_indices, self._extract_intermediates(images, layer_indices), strict=True)
        )
        return [feature_maps[level.layer_index] for level in levels]

    @torch.no_grad()
    def predict_probabilities(self, images: Tensor, *, is_multi_label: bool = False) -> Tensor:
        """Return the class probabilities of RGB `images` in [0, 1]."""
        logits = self.module(self._preprocess(images, self.network.size)).float()
        return logits.sigmoid() if is_multi_label else logits.softmax(1)

    @torch.no_grad()
    def _extract_intermediates(self, images: Tensor, layer_indices: list[int] | None) -> list[Tensor]:
        size = tuple(images.shape[2:])
        if self.network.is_size_fixed:
            size = self.network.size
        elif getattr(self.module, "dynamic_img_size", False):
            patch_size = self.module.patch_embed.patch_size
            size = tuple(
                math.ceil(side / GRID_STRIDE) * length for side, length in zip(size, patch_size, strict=True)
            )
        inputs = self._preprocess(images, size)
        return self.module.forward_intermediates(inputs, layer_indices, norm=True, intermediates_only=True)

    def _preprocess(self, images: Tensor, size: Sequence[int]) -> Tensor:
        if self.statistics.device != images.device:  # the student's `to` does not move the teacher
            self.module.to(images.device)
            self.statistics = self.statistics.to(images.device)
        if tuple(size) != images.shape[2:]:
            images = F.interpolate(images, tuple(size), mode="bicubic", antialias=True)
        mean, std = self.statistics
        return (images - mean) / std


def denormalize_to_rgb(inputs: Tensor, preprocessor: Any) -> Tensor:
    """Invert mmpretrain's ClsDataPreprocessor, and return the student's `inputs` as RGB in [0, 1]."""
    pixels = inputs * preprocessor.std + preprocessor.mean if hasattr(preprocessor, "mean") else inputs
    return (pixels if preprocessor.to_rgb else pixels.flip(1)) / 255


def _compute_fingerprint(network: PretrainedNetwork) -> str:
    """Hash the normalization and the weights. A file may move, and a name may get new weights."""
    digest = hashlib.sha256(repr([*network.mean, *network.std]).encode())
    for tensor in network.module.parameters():
        digest.update(tensor.detach().float().contiguous().numpy())
    return digest.hexdigest()
