"""How a stage runs: on which operators, and whether as a CUDA graph. docs/gpu.md states the rules."""

from .executor import StageExecutor
from .settings import BACKENDS, ExecutionSettings

__all__ = ["BACKENDS", "ExecutionSettings", "StageExecutor"]
