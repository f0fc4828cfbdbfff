"""Opens an ONNX graph in ONNX Runtime, which is an optional package."""

from pathlib import Path
from typing import Any

import torch

INPUT_NAME = "images"


def create_session(graph: Path | bytes) -> Any:
    """Return an `InferenceSession` that runs `graph` on the CPU, with torch's thread count."""
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised too
    # Otherwise idle threads keep spinning, and slow down the next computation.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
