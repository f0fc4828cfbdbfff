"""A bounded thread pool for the decoding, drawing and writing that overlap with inference."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREAD_COUNT = min(os.cpu_count() or 1, 8)  # the decoders and OpenCV release the GIL


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    prefetch_count: int,
    *,
    yield_early: bool = False,
    count_pixels: Callable[[Item], int] = lambda _: 0,
    max_pixels: int = 0,
) -> Iterator[Result]:
    """Apply `function` to `items` in order, at most `prefetch_count` items ahead of the consumer.

    `Executor.map` would consume all items at once. The pending items also total at most `max_pixels`, as
    measured by `count_pixels`. An item over that limit is processed in the caller's thread, and no other
    item is taken until its result has been read. With `yield_early`, finished results are yielded before
    the next item is taken, which suits a slow source.
    """
    pending: deque[tuple[Future[Result], int]] = deque()
    with ThreadPoolExecutor(min(prefetch_count, THREAD_COUNT)) as pool:
        for item in items:
            pixel_count = count_pixels(item)
            while pending and pixel_count + sum(count for _, count in pending) > max_pixels:
                yield pending.popleft()[0].result()
            if pixel_count > max_pixels:
                yield function(item)
            else:
                pending.append((pool.submit(function, item), pixel_count))
            del item  # or its image would stay in memory while the next one is produced
            while len(pending) > prefetch_count or (yield_early and pending and pending[0][0].done()):
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
