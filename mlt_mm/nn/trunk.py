"""A stage, and the backbone of four stages (Fig. 2)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .block import Block
from .cpu import is_eager
from .embedding import NormLayer, PatchEmbedding, PositionEncoding, Stem
from .execution import ExecutionSettings, StageExecutor
from .layers import to_channels_first, to_channels_last
from .ops import TORCH_OPS, TorchOps
from .pooling import PyramidBins
from .spec import StageSpec


class Stage(nn.Module):
    """Embedding, position encoding, blocks. Takes and returns (B, C, H, W), channels-last in memory."""

    def __init__(
        self, embedding: nn.Module, spec: StageSpec, drop_paths: Sequence[float], settings: ExecutionSettings
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.position = PositionEncoding(spec.width)
        self.bins = PyramidBins(spec.pool_sizes)
        self.blocks = nn.ModuleList(Block(spec, drop_path) for drop_path in drop_paths)
        self.executor = StageExecutor(self, spec, settings)

    def forward(self, x: Tensor, recompute: bool = False) -> Tensor:
        # Sampled here, so that neither capturing nor replaying a CUDA graph uses the random generator.
        scales = self.draw_drop_path_scales(x)
        if is_eager():
            return self.executor.run(self, x, scales, recompute)
        return self.run_blocks(self.embedding(x), scales, TORCH_OPS, recompute)

    def run_blocks(self, x: Tensor, scales: Tensor | None, ops: TorchOps, recompute: bool = False) -> Tensor:
        """Apply the position encoding and the blocks to `x`, the embedding's output."""
        x = ops.encode_position(self.position, to_channels_last(x))  # (B, H, W, C)
        bins = ops.compute_bins(self.bins, x)
        for index, block in enumerate(self.blocks):
            inputs = x, bins, None if scales is None else scales[index], ops
            # The reentrant form would lose the gradients of a block whose input is frozen.
            x = ops.to_tensor(
                checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)
            )
        return to_channels_first(x)

    def draw_drop_path_scales(self, x: Tensor) -> Tensor | None:
        """Return (blocks, 2, B) scales, each 0 or 1 / (1 - drop rate), or None if drop path is inactive."""
        rates: list[Any] = [block.drop_path if block.training else 0.0 for block in self.blocks]
        if not any(rates):
            return None
        ones = x.new_ones(2, x.shape[0], dtype=torch.promote_types(x.dtype, torch.float32))
        return torch.stack([torch.dropout(ones, rate, train=True) for rate in rates])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Stage":
        self.executor.reset()  # so that `cpu()` frees the graphs' memory at once
        return super()._apply(fn, recurse)


class Trunk(nn.Module):
    """Images (B, C, H, W) → the feature maps of the stages in `out_indices`, at strides 4, 8, 16 and 32."""

    def __init__(
        self,
        specs: Sequence[StageSpec],
        *,
        in_channels: int = 3,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        drop_path_rate: float = 0.0,
        norm_layer: NormLayer = nn.BatchNorm2d,
        with_cp: bool = False,
        backend: str = "auto",
        cuda_graphs: bool | str = "auto",
    ) -> None:
        super().__init__()
        self.execution = ExecutionSettings(backend, cuda_graphs)
        # Necks preserve their input's memory format, and compiled mmcv ops misread channels-last memory.
        self.channels_last_outputs = False
        self.out_indices = tuple(out_indices)
        self.with_cp = with_cp
        self.stages = nn.ModuleList()
        last_block = sum(spec.depth for spec in specs) - 1
        in_width, first_block = in_channels, 0
        for spec in specs:
            embedding = (PatchEmbedding if self.stages else Stem)(in_width, spec.width, norm_layer)
            drop_paths = [drop_path_rate * (first_block + i) / last_block for i in range(spec.depth)]
            self.stages.append(Stage(embedding, spec, drop_paths, self.execution))
            in_width, first_block = spec.width, first_block + spec.depth
        # Stages past the last output never run. They stay, so that every setting has the same
        # state dict, but DDP must not wait for their gradients.
        self.stages[max(self.out_indices) + 1 :].requires_grad_(False)

    def compute_feature_maps(self, x: Tensor, stage_count: int) -> list[Tensor]:
        """Return the outputs of the first `stage_count` stages, channels-last in memory."""
        feature_maps = []
        for index in range(stage_count):
            x = self.stages[index](x, self.with_cp and torch.is_grad_enabled())
            feature_maps.append(x)
        return feature_maps

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        feature_maps = self.compute_feature_maps(x, max(self.out_indices) + 1)
        if self.channels_last_outputs:
            return tuple(feature_maps[index] for index in self.out_indices)
        return tuple(feature_maps[index].contiguous() for index in self.out_indices)
