"""The CUDA calls behind the graph cache. The CPU tests substitute a simulation of `GraphPool`."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# An eager pass must still fit beside the graphs' memory, which the allocator cannot reclaim.
_MAX_MEMORY_FRACTION = 0.4
_CAPTURE_LOCK = threading.Lock()  # torch allows one capture at a time in a process


class GraphPool:
    """Graphs that share their memory. Replaying one overwrites the tensors of the others."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle = torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], T]) -> tuple[Any, T]:
        """Record the kernels of `function` without running them. Return the graph and the result."""
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would synchronize, and empty the allocator's cache, for every input shape.
        with _CAPTURE_LOCK, torch.cuda.stream(_get_capture_stream(self._device)), _prepare_capture():
            # Other threads, such as the data loader's and NCCL's, may call CUDA meanwhile.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        return graph, result

    @staticmethod
    def create_unowned_alias(tensor: Tensor) -> Tensor:
        """Return an alias that does not own its memory, so that later captures in the pool can reuse it."""
        storage = tensor.untyped_storage()
        alias = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), tensor.device, storage.nbytes()
        )
        return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())

    @staticmethod
    def get_stream() -> Any:
        """Return the stream on which a graph would replay now, or None within another capture."""
        return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream().cuda_stream

    @staticmethod
    def has_spare_memory() -> bool:
        reserved = torch.cuda.memory_reserved()
        limit = _MAX_MEMORY_FRACTION * (torch.cuda.mem_get_info()[0] + reserved)
        # mmengine resets the peak at each log line. The allocator's cache still shows what a step needs.
        return torch.cuda.max_memory_allocated() < limit and (
            reserved < limit or reserved - get_pool_bytes() < limit
        )

    @staticmethod
    def release_cached_memory() -> None:
        with _CAPTURE_LOCK:
            torch.cuda.empty_cache()


def get_pool_bytes() -> int:
    """Return the memory of all CUDA graphs. A replay allocates nothing, so the allocator's peak omits it."""
    return sum(
        segment["total_size"] for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])
    )


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Share one stream: the allocator reuses a block only on the stream that allocated it."""
    return torch.cuda.Stream(device)


@contextmanager
def _prepare_capture() -> Iterator[None]:
    # torch.compile may free cuBLAS's cached workspaces. One allocated during a capture stays in the pool.
    torch._C._cuda_clearCublasWorkspaces()
    was_gc_enabled = gc.isenabled()
    gc.disable()  # destroying another graph would invalidate the capture
    try:
        yield
    finally:
        if was_gc_enabled:
            gc.enable()
        torch._C._cuda_clearCublasWorkspaces()
