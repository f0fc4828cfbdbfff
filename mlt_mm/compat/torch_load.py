"""Redirects `torch.load`, which mmengine, the toolboxes and timm call without a choice of unpickler.

Needed by: every version. Before torch 2.6, `torch.load` runs any code in a file by default, and from 2.6 a
caller or an environment variable can still disable `weights_only`. No version verifies checksums.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch

original_torch_load = torch.load


def redirect_torch_load(load: Callable[..., Any]) -> AbstractContextManager[object]:
    """Return a context in which `torch.load` calls `load`, which may call `original_torch_load`."""
    return patch.object(torch, "load", load)
