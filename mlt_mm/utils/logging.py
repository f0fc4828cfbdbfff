"""Suppression of dependencies' log messages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_warning_logs() -> Iterator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)
