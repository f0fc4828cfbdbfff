"""Wraps timm's `load_checkpoint`, which reads the `checkpoint_path` argument of `timm.create_model`.

Needed by: timm 1.1 and later (all supported versions). A model has no hook to read that file itself.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import timm.models
from torch import nn


def install(model_type: type[nn.Module], guard: Callable[[str], AbstractContextManager[object]]) -> None:
    """Run `load_checkpoint` inside `guard(checkpoint_path)` for models that contain a `model_type`."""
    original_load_checkpoint = timm.models.load_checkpoint

    @wraps(original_load_checkpoint)
    def load_checkpoint(model: nn.Module, checkpoint_path: str, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(module, model_type) for module in model.modules()):
            return original_load_checkpoint(model, checkpoint_path, *args, **kwargs)
        with guard(checkpoint_path):
            return original_load_checkpoint(model, checkpoint_path, *args, **kwargs)

    for namespace in (timm.models, timm.models._factory):  # the public name, and the one `create_model` uses
        vars(namespace)["load_checkpoint"] = load_checkpoint
