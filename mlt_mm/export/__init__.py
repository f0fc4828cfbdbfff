"""ONNX export of trained models. The submodules import the optional onnx packages; this module does not."""

from importlib.util import find_spec

import torch

from ..utils.errors import UsageError

MIN_TORCH_VERSION = "2.5"


def require_onnx() -> None:
    if missing := [package for package in ("onnx", "onnxruntime") if find_spec(package) is None]:
        raise UsageError(f"Python cannot find {' and '.join(missing)}. Run: pip install {' '.join(missing)}")
    if torch.__version__ < MIN_TORCH_VERSION:
        raise UsageError(
            f"Exporting to ONNX needs torch {MIN_TORCH_VERSION} or later; this is {torch.__version__}. "
            "Export in a newer environment, which reads the same checkpoints."
        )
