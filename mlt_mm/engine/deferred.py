"""Deferred device-to-host reads, which avoid synchronizing with the GPU at every step."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from mmengine.logging import HistoryBuffer, MessageHub
from torch import Tensor

MAX_PENDING_SCALARS = 1000  # per key; bounds the queue if nothing reads the log


def get_read_delay(value: Tensor) -> int:
    """Return the number of steps to wait before reading `value`.

    By the end of the next step, the GPU has that step's work queued and so does not idle during the read.
    """
    return 1 if value.is_cuda else 0


class DelayedReader:
    """A queue of scalars. The delay is fixed, so every rank reads a value at the same step."""

    def __init__(self) -> None:
        self._pending: deque[tuple[int, Tensor, Any]] = deque()
        self._delay = 0

    def submit(self, iteration: int, value: Tensor) -> None:
        """Start an asynchronous copy of the scalar `value` to the host."""
        copy = value.to("cpu", non_blocking=value.is_cuda)
        self._pending.append(
            (iteration, copy, torch.cuda.current_stream().record_event() if value.is_cuda else None)
        )
        self._delay = get_read_delay(value)

    def read(self, iteration: int | None = None) -> Iterator[tuple[int, float]]:
        """Yield the (iteration, value) pairs that are due at `iteration`, or all pairs if it is None."""
        while self._pending and (iteration is None or self._pending[0][0] + self._delay <= iteration):
            submitted_at, copy, event = self._pending.popleft()
            if event is not None:
                event.synchronize()
            yield submitted_at, copy.item()


class DeferredMessageHub(MessageHub):
    """Keeps logged tensors on their device until the log is read. mmengine reads each at every step."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(name, **kwargs)
        self._pending: defaultdict[str, list[tuple]] = defaultdict(list)

    def update_scalar(self, key: str, value: Any, count: int = 1, resumed: bool = True) -> None:
        # A key's first value is read at once, which keeps the order of the keys in the log.
        if (
            isinstance(value, Tensor)
            and key in self._log_scalars
            and len(self._pending[key]) < MAX_PENDING_SCALARS
        ):
            self._pending[key].append((value.detach().clone(), count, resumed))
        else:
            self.flush(key)
            super().update_scalar(key, value, count, resumed)

    def flush(self, *keys: str) -> None:
        """Read the pending values of `keys`, or of all keys."""
        for key in keys or list(self._pending):
            for update in self._pending.pop(key, ()):
                super().update_scalar(key, *update)

    @property
    def log_scalars(self) -> OrderedDict:
        self.flush()
        return self._log_scalars

    def get_scalar(self, key: str) -> HistoryBuffer:
        self.flush(key)
        return self._log_scalars[key] if key in self._log_scalars else super().get_scalar(key)

    def state_dict(self) -> dict:
        self.flush()
        return super().state_dict()


# mmengine gives each subclass its own instances, where `MessageHub.get_current_instance` would not look.
DeferredMessageHub._instance_dict = MessageHub._instance_dict


def get_histories(hub: MessageHub) -> dict[str, HistoryBuffer]:
    """Return `hub.log_scalars` without the pending tensors, which would need a synchronization."""
    return hub._log_scalars
