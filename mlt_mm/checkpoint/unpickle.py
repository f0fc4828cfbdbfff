"""A restricted unpickler for `torch.load` that accepts only data, and is the same on every torch version.

`weights_only=True` is not an alternative: in the torch versions that compiled mmcv supports, its allowlist
cannot be extended, so it rejects every mmengine checkpoint.
"""

import argparse
import codecs
import collections
import pathlib
import pickle
from types import ModuleType
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch

from ..compat.checkpoint_globals import HISTORY_STATISTICS, ConfigDict, HistoryBuffer, get_history_statistic
from ..compat.torch_load import original_torch_load
from ..compat.torchscript_load import redirect_torchscript_load


class UnsafePickleError(pickle.UnpicklingError):
    """The message names the rejected content of the file."""


def load_data(file: Any, map_location: Any = "cpu") -> Any:
    """Load `file`, and raise `UnsafePickleError` if it contains anything but tensors and plain data."""
    with redirect_torchscript_load(_reject_torchscript):
        return original_torch_load(file, map_location, pickle_module=_RESTRICTED_PICKLE, weights_only=False)


def load_trusted(file: Any, map_location: Any = "cpu") -> Any:
    """Load `file` without restrictions. This runs any code in it."""
    return original_torch_load(file, map_location, weights_only=False)


def _reject_torchscript(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsafePickleError("a TorchScript program")


_PLAIN_TYPES = (
    *(set, frozenset, slice, range, complex, bytes, bytearray, int, float, list, dict),
    *(collections.OrderedDict, collections.Counter, collections.defaultdict),
    *(argparse.Namespace, ConfigDict, HistoryBuffer, np.dtype, torch.Size, torch.device),
)
_ALLOWED_GLOBALS: dict[str, Any] = {
    **{f"{cls.__module__}.{cls.__name__}": cls for cls in _PLAIN_TYPES},
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    "builtins.getattr": get_history_statistic,
    **{
        f"{HistoryBuffer.__module__}.HistoryBuffer.{name}": getattr(HistoryBuffer, name)
        for name in HISTORY_STATISTICS
    },
    "_codecs.encode": codecs.encode,  # protocol 2 stores bytes as a call of this function
    "pathlib.PosixPath": pathlib.PurePosixPath,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    # With numpy's own versions of these three, a file could build an array of pointers from its bytes.
    "numpy.ndarray": None,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
}
# Python 2's names, which protocol 2 uses, and the private module paths of numpy 2 and Python 3.13.
_RENAMED_GLOBALS = {
    "__builtin__.long": "builtins.int",
    "__builtin__.xrange": "builtins.range",
    "__builtin__.": "builtins.",
    "numpy._core.": "numpy.core.",
    "pathlib._local.": "pathlib.",
}


class _RestrictedUnpickler(pickle._Unpickler):
    """The pure-Python unpickler, because the C implementation does not allow overriding an opcode."""

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        for old, new in _RENAMED_GLOBALS.items():
            path = path.replace(old, new)
        if path not in _ALLOWED_GLOBALS:
            raise UnsafePickleError(ascii(path))
        return _ALLOWED_GLOBALS[path]

    def load_build(self: Any) -> None:
        # BUILD on a class or a function would modify it for the whole process.
        if callable(self.stack[-2]):
            raise UnsafePickleError(f"a change to {self.stack[-2]!r}")
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)

    dispatch: ClassVar = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: load_build}


_RESTRICTED_PICKLE = ModuleType("data_only_pickle")
vars(_RESTRICTED_PICKLE).update(
    Unpickler=_RestrictedUnpickler, load=lambda file, **options: _RestrictedUnpickler(file, **options).load()
)
