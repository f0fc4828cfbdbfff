"""Redirects `torch.jit.load`, to which `torch.load` passes a TorchScript archive without any unpickler.

Needed by: every version of torch, whenever `torch.load` is called with a custom `pickle_module`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch


def redirect_torchscript_load(load: Callable[..., Any]) -> AbstractContextManager[object]:
    """Return a context in which `torch.jit.load` calls `load`."""
    return patch.object(torch.jit, "load", load)
