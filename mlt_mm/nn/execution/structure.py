"""Detects the changes to a stage that fused kernels or a captured graph would ignore.

The checks run at every forward pass, over hundreds of modules. Each is one call that loops in C: loops in
Python would take longer than the GPU needs for a small batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..ops.reference import is_batch_norm, is_synchronized

_HOOK_TYPES = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_OVERRIDING_ATTRIBUTES = ("forward", "_compiled_call_impl", "_is_fsdp_managed_module")
_get_global_hooks = attrgetter(*(f"_global_{hook_type}" for hook_type in _HOOK_TYPES))


def describe_layout(stage: Any) -> list[tuple]:
    """List the type and parameter shapes of each module. An embedding's norms and input width may vary."""
    layout: list[tuple] = []
    for name, module in stage.named_modules(remove_duplicate=False):
        if name.startswith("embedding"):
            layout += [] if name.startswith("embedding.norm") else [(name, type(module))]
        elif name:
            layout.append((name, type(module), [p.shape for p in module.parameters(recurse=False)]))
    return layout


class StageStructure:
    """A snapshot of a stage's modules and tensors. It holds no reference to the stage, so forms no cycle."""

    def __init__(self, stage: Any, original_layout: list[tuple]) -> None:
        modules = self._modules = list(stage.modules())[1:]
        self._types = list(map(type, modules))
        self._dicts = [stage._modules, *map(vars, modules)]
        self._dicts += [members for m in modules for members in (m._modules, m._parameters) if members]
        self._dict_copies = list(map(dict, self._dicts))
        self._hook_dicts = [
            getattr(module, f"_{hook_type}") for module in modules for hook_type in _HOOK_TYPES
        ]
        self._parameter_slots, self.parameters = _list_slots(modules, "_parameters")
        self._buffer_slots, self._buffers = _list_slots(modules, "_buffers")
        self.tensors = self.parameters + self._buffers
        # `modules` lists the embedding first.
        self.embedding_parameter_count = len(_list_slots(stage.embedding.modules(), "_parameters")[1])
        self._embedding_buffers = list(stage.embedding.buffers())
        self._norms = [module for name, module in stage.embedding.named_children() if name.startswith("norm")]
        self.uses_batch_statistics = any(norm.training for norm in self._norms)
        self._addresses: list[int] = []
        self._is_original = (
            describe_layout(stage) == original_layout
            # FSDP, `functional_call` and tensor subclasses substitute other tensors.
            and all(type(parameter) is nn.Parameter for parameter in self.parameters)
            and not any(vars(module).get(name) for module in modules for name in _OVERRIDING_ATTRIBUTES)
        )

    def is_current(self) -> bool:
        """Return False once a module's class, attribute or tensor is replaced, or a tensor is moved."""
        if self._addresses and self._addresses != self._get_addresses():
            return False
        try:
            # Equality tests identity first. A replaced parameter is compared elementwise, which raises.
            if self._dicts != self._dict_copies:
                return False
        except (RuntimeError, ValueError):
            return False
        buffers = [container.get(name) for container, name in self._buffer_slots]
        return list(map(type, self._modules)) == self._types and all(map(is_, buffers, self._buffers))

    def record_addresses(self) -> None:
        """Make `is_current` also compare the tensors' addresses, on which only CUDA graphs depend."""
        self._addresses = self._addresses or self._get_addresses()

    def find_customization(self) -> str | None:
        """Return the reason why each of the stage's modules must be called, or None."""
        if not self._is_original:
            return "a stage has replaced modules, methods or parameters"
        return "a module has hooks" if any(_get_global_hooks(torch_module)) or any(self._hook_dicts) else None

    def can_capture_embedding(self) -> bool:
        """Return False if a norm may run a collective: ranks capture at different times."""
        return all(
            type(norm) is nn.GroupNorm or (is_batch_norm(norm) and not is_synchronized(norm))
            for norm in self._norms
        )

    @contextmanager
    def replace_parameters(self, aliases: list[Tensor]) -> Iterator[None]:
        """Use `aliases` temporarily, so that a backward pass skips DDP's and the user's parameter hooks."""
        self._assign(aliases)
        try:
            yield
        finally:
            self._assign(self.parameters)

    @contextmanager
    def restore_statistics_on_exit(self) -> Iterator[None]:
        """Undo the updates that an extra forward pass makes to BatchNorm's running statistics."""
        saved = [buffer.clone() for buffer in self._embedding_buffers]
        try:
            yield
        finally:
            for buffer, value in zip(self._embedding_buffers, saved, strict=True):
                buffer.data.copy_(value)  # an earlier pass may have saved it, and checks its version

    def _get_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.tensors))

    def _assign(self, parameters: list[Tensor]) -> None:
        for (container, name), parameter in zip(self._parameter_slots, parameters, strict=True):
            container[name] = parameter


def _list_slots(modules: Any, attribute: str) -> tuple[list[tuple[dict, str]], list[Tensor]]:
    """Return each tensor's dict and key, and the tensors."""
    containers = [getattr(module, attribute) for module in modules]
    slots = [
        (container, name)
        for container in containers
        for name, tensor in container.items()
        if tensor is not None
    ]
    return slots, [container[name] for container, name in slots]
