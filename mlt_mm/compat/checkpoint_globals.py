"""Lets `torch.load(weights_only=True)` open mmengine's checkpoints, without letting a file run code.

Needed by: torch 2.6 and later, which unpickles only an allowlist of types by default, together with mmengine
0.10.7 or earlier, or with timm's loader. mmengine stores `ConfigDict`s, and `HistoryBuffer`s of numpy arrays.
Where mmengine is not installed, empty placeholder classes have those two names.
"""

from collections.abc import Callable
from importlib.util import find_spec
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch

HISTORY_STATISTICS = ("min", "max", "mean", "current")

if find_spec("mmengine"):
    from mmengine.config import ConfigDict
    from mmengine.logging import HistoryBuffer
else:
    ConfigDict = type("ConfigDict", (dict,), {"__module__": "mmengine.config.config"})
    HistoryBuffer = type(
        "HistoryBuffer",
        (),
        {"__module__": "mmengine.logging.history_buffer", **dict.fromkeys(HISTORY_STATISTICS)},
    )


def install() -> None:
    import mmengine

    # Later releases and the onedl fork can already open their own checkpoints.
    if mmengine.digit_version(mmengine.__version__)[:3] <= (0, 10, 7):
        register_safe_globals()


def register_safe_globals() -> None:
    """Add mmengine's and numpy's types to torch's allowlist. No-op before torch 2.6."""
    if torch.__version__ < "2.6":
        return
    # numpy 2 moved these two functions, and a file may use either module path.
    constructors: list[Any] = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
    safe_globals: list[Any] = [
        ConfigDict,
        HistoryBuffer,
        (get_history_statistic, "builtins.getattr"),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
        *((f, f"numpy.{core}.multiarray.{f.__name__}") for f in constructors for core in ("core", "_core")),
    ]
    torch.serialization.add_safe_globals(safe_globals)


def get_history_statistic(owner: Any, name: str) -> Callable[..., Any]:
    """Return a statistics method of `HistoryBuffer`. Replaces `getattr`, which could reach any function."""
    if owner is not HistoryBuffer or name not in HISTORY_STATISTICS:
        raise UnpicklingError(f"Rejected a checkpoint that accesses the attribute {name!r} of {owner!r}")
    return getattr(HistoryBuffer, name)
