"""Lets every rank draw visualizations.

Needed by: mmengine 0.10 and its toolboxes, which decorate all drawing methods with `master_only`.
"""

from contextlib import AbstractContextManager
from unittest.mock import patch

from mmengine.dist import utils


def enable_drawing_on_all_ranks() -> AbstractContextManager[object]:
    """Return a context in which `master_only` functions run on this rank. Do not log to backends in it."""
    return patch.object(utils, "is_main_process", lambda group=None: True)
