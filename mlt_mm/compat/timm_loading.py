"""Access to the result of timm's `load_state_dict` call, for timm 1.0.

When timm builds a pretrained model without its classifier, it loads non-strictly and only logs the missing
keys, even if all are missing. It has no option that returns or rejects them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn


@contextmanager
def intercept_state_dict_loads(on_load: Callable[[Any], None]) -> Iterator[None]:
    """Make every `Module.load_state_dict` non-strict, and pass its incompatible keys to `on_load`."""
    original_load = nn.Module.load_state_dict

    def load_state_dict(module: nn.Module, state: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        incompatible_keys = original_load(module, state, strict=False)
        on_load(incompatible_keys)
        return incompatible_keys

    with patch.object(nn.Module, "load_state_dict", load_state_dict):
        yield
