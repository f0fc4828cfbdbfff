"""Selects the log messages that the console shows. The log file gets all of them."""

import logging
import re

from mmengine.logging import MMLogger

from .repeated_warnings import get_console_handler, share_warnings

_DUMP_PATTERN = re.compile(
    r"\n-+\nSystem environment:|Config:\n|Hooks will be executed"
    r"|paramwise_options -- |Parameter group of |Param groups = |set param "  # optimizer constructors
)


def configure_console(logger: MMLogger, log_directory: str, *, is_verbose: bool) -> None:
    share_warnings(logger, log_directory, is_verbose=is_verbose)
    if not is_verbose:
        get_console_handler(logger).addFilter(_is_not_dump)


def _is_not_dump(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or not _DUMP_PATTERN.match(record.getMessage())
