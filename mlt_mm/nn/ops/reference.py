"""The operators in plain torch. They call the modules, so hooks, subclasses and tracing all work."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm

# A (B, H, W, C) tensor, or an implementation's own representation of one, which `to_tensor` converts.
FeatureMap = Any


class TorchOps:
    """`apply_attention` and `apply_ffn` return the residual connection's shortcut along with their update.

    An implementation can then tile both in the same way, or accumulate both gradients in one kernel.
    """

    def convolve(self, conv: nn.Module, norm: nn.Module | None, x: Tensor, *, relu: bool = False) -> Tensor:
        """Apply an embedding's `conv` to (B, C, H, W), and then `normalize` unless `norm` is None."""
        return conv(x) if norm is None else self.normalize(norm, conv(x), relu=relu)

    def normalize(self, norm: nn.Module, x: Tensor, *, relu: bool = False) -> Tensor:
        """Apply an embedding's `norm`, and optionally a ReLU, to (B, C, H, W)."""
        # With one value per channel, batch statistics are undefined, so use the running statistics.
        if (
            isinstance(norm, _BatchNorm)
            and norm.training
            and x.numel() == x.shape[1]
            and not is_synchronized(norm)
        ):
            x = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
        else:
            x = norm(x)
        return x.relu_() if relu else x

    def encode_position(self, position: Any, x: Tensor) -> Tensor:
        return position(x)

    def compute_bins(self, pyramid: Any, x: Tensor) -> Any:
        """Return what `apply_attention` needs to pool feature maps of this size."""
        return pyramid(x)

    def apply_attention(self, attention: Any, x: Tensor, bins: Any) -> tuple[FeatureMap, FeatureMap]:
        context = attention.compute_context(x, bins) if hasattr(attention, "compute_context") else ()
        return x, attention(x, *context)

    def apply_ffn(self, ffn: Any, x: FeatureMap) -> tuple[FeatureMap, FeatureMap]:
        return x, ffn(x)

    def add_norm(
        self, norm: Any, shortcut: FeatureMap, update: FeatureMap, scales: Tensor | None
    ) -> FeatureMap:
        """Compute norm(shortcut + scales · update), with one drop-path scale for each image."""
        if scales is None:
            return norm(shortcut + update)
        return norm(torch.addcmul(shortcut, update, scales.to(shortcut.dtype)[:, None, None, None]))

    def to_tensor(self, x: FeatureMap) -> Tensor:
        return x


TORCH_OPS = TorchOps()


def is_synchronized(norm: nn.Module) -> bool:
    """Return whether the forward pass of `norm` runs a collective."""
    return (
        isinstance(norm, nn.SyncBatchNorm)
        and norm.training
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


def is_batch_norm(norm: nn.Module) -> bool:
    """Return whether `norm` behaves as torch's BatchNorm, with exponential running statistics."""
    return (
        type(norm).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
        and norm.running_mean is not None
        and norm.momentum is not None
    )
