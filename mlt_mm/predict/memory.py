"""Lowers the peak memory of CPU inference, where activations share the RAM with the decoded image."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from ..nn.trunk import Stage
from ..utils.heap import release_freed_memory


@contextmanager
def release_memory_between_layers(model: nn.Module) -> Iterator[None]:
    """Temporarily return freed memory to the operating system before each large layer of `model`."""
    with ExitStack() as stack:
        stack.callback(release_freed_memory)
        for module in _find_large_layers(model):
            stack.enter_context(module.register_forward_pre_hook(lambda *_: release_freed_memory()))
        yield


def _find_large_layers(module: nn.Module) -> Iterator[nn.Module]:
    # A hook inside a Stage would disable its folded weights and its tiling.
    if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.LayerNorm | Stage):
        yield module
    else:
        for child in module.children():
            yield from _find_large_layers(child)
