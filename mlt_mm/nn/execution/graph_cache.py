"""A stage's CUDA graphs, one pair for each input shape, in one memory pool."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from . import capture
from .replay import CapturedSegment, PendingBackward, Replay, Segment

# Further shapes run eagerly. Evicting would make multi-scale training capture indefinitely.
MAX_GRAPH_COUNT = 128
MAX_COUNTED_SHAPES = 4096
MIN_REPLAYS_PER_CAPTURE = 4  # to amortize the cost of a capture


class CaptureError(Exception):
    """A capture failed. `__cause__` is the original error."""


class GraphCache:
    _capacity: int  # the number of elements in the largest input that the pool has captured
    _get_pending: Callable[[], PendingBackward | None]

    def __init__(self) -> None:
        self.graphs: dict[Hashable, CapturedSegment] = {}
        self.is_memory_low = False
        self._use_counts: Counter[Hashable] = Counter()
        self._required_uses = 2
        self._state: Any = None
        self._discard_graphs()

    def replay(
        self,
        segment: Segment,
        inputs: Sequence[Tensor],
        key: Hashable,
        needs_gradient: bool,
        limits_memory: bool,
    ) -> Tensor | None:
        """Return the segment's output, or None if this call must run eagerly.

        `key` covers all that the captured kernels depend on, apart from the stage's structure.
        """
        state = segment.structure, capture.GraphPool.get_stream()
        if state != self._state:
            if self._replay_count < MIN_REPLAYS_PER_CAPTURE * len(self.graphs):
                self._required_uses *= 2  # the caller may change the state at every step
            self._state = state
            self._use_counts.clear()
            self._discard_graphs()
        if self._get_pending():
            return None
        captured = self.graphs.get(key) or self._capture_if_repeated(
            segment, inputs, key, needs_gradient, limits_memory
        )
        if captured is None:
            return None
        self._replay_count += 1
        if not needs_gradient:
            return captured.replay_forward(inputs)
        pending = PendingBackward(captured)
        self._get_pending = weakref.ref(pending)  # a pass whose outputs are dropped never runs backward
        return Replay.apply(pending, segment, tuple(inputs[1:]), inputs[0], *captured.trainable)

    def _capture_if_repeated(
        self,
        segment: Segment,
        inputs: Sequence[Tensor],
        key: Hashable,
        needs_gradient: bool,
        limits_memory: bool,
    ) -> CapturedSegment | None:
        self.is_memory_low = limits_memory and not capture.GraphPool.has_spare_memory()
        if self.is_memory_low:
            self._discard_graphs()
        if self.is_memory_low or len(self._use_counts) >= MAX_COUNTED_SHAPES:
            self._use_counts.clear()
        self._use_counts[key] += not self.is_memory_low
        if self._use_counts[key] < self._required_uses:
            return None
        x = inputs[0]
        if x.numel() > self._capacity:
            # A pool's blocks serve only smaller requests, so it stays compact if its largest shape is first.
            self._discard_graphs()
            self._pool, self._capacity = capture.GraphPool(x.device), x.numel()
        if len(self.graphs) >= MAX_GRAPH_COUNT:
            return None
        try:
            self.graphs[key] = CapturedSegment(segment, inputs, self._pool, needs_gradient)
        except RuntimeError as error:
            self._discard_graphs()
            raise CaptureError(str(error)) from error
        return self.graphs[key]

    def _discard_graphs(self) -> None:
        """Drop all graphs. A pending backward pass keeps its own graphs, and with them the old pool."""
        had_graphs, self.graphs = bool(self.graphs), {}
        self._capacity = self._replay_count = 0
        self._get_pending = lambda: None
        if had_graphs:
            capture.GraphPool.release_cached_memory()
