"""Selects a stage's execution path at each forward pass, and logs the choice."""

import logging
import threading
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import UsageError
from ..embedding import Stem
from ..ops import TORCH_OPS
from ..spec import StageSpec
from . import support
from .fold_cache import FoldCache
from .graph_cache import GraphCache
from .path import ExecutionPath, get_autocast_dtype, run_eagerly, run_graphed
from .self_check import find_self_check_failure
from .settings import ExecutionSettings
from .structure import StageStructure, describe_layout

_REMEDIES = {
    "backend": "backend='triton' cannot run, as {}. Use backend='auto' (--backend auto).",
    "cuda_graphs": "cuda_graphs=True cannot run, as {}. Use cuda_graphs='auto'.",
}


class StageExecutor:
    """Runs a stage. It keeps no reference to the stage, so that deleting a model frees its graphs at once."""

    fold_cache: FoldCache | None = None  # set by `fold_for_inference`

    def __init__(self, stage: Any, spec: StageSpec, settings: ExecutionSettings) -> None:
        self.spec, self.settings = spec, settings
        self._original_layout = describe_layout(stage)
        self.reset()

    def reset(self) -> None:
        self.graph_cache = GraphCache()
        self.fold_cache = self.fold_cache and FoldCache()
        self._structure: StageStructure | None = None
        self._capture_failure: str | None = None
        self._graph_lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the graphs: a copy of the stage has other tensors, so it captures its own."""
        return {name: getattr(self, name) for name in ("spec", "settings", "_original_layout", "fold_cache")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.reset()

    def run(self, stage: Any, x: Tensor, scales: Tensor | None, recompute: bool) -> Tensor:
        if hasattr(stage, "_is_replica"):  # replicas share this executor
            reason: str | None = "the model is a DataParallel replica"
        elif not (reason := support.find_tracing_obstacle(x)):
            # Threads share the graphs' buffers, and a capture substitutes the parameters.
            with self._graph_lock if x.is_cuda else nullcontext(), torch.cuda.device_of(x):
                if not (reason := self.find_customization(stage)):
                    assert self._structure is not None
                    return self._run_unmodified(stage, self._structure, x, scales, recompute)
        self._log_path(reason, reason)
        return stage.run_blocks(stage.embedding(x), scales, TORCH_OPS, recompute)

    def find_customization(self, stage: Any) -> str | None:
        """Return the reason why no fused path may replace the modules of `stage`, or None."""
        if self.spec.is_custom:
            return "a stage has custom modules"
        if self._structure is None or not self._structure.is_current():
            self._structure = StageStructure(stage, self._original_layout)
        return self._structure.find_customization()

    def _run_unmodified(
        self, stage: Any, structure: StageStructure, x: Tensor, scales: Tensor | None, recompute: bool
    ) -> Tensor:
        triton_obstacle, graph_obstacle = self._find_device_obstacles(x.device)
        if triton_obstacle and graph_obstacle:
            self._log_path(triton_obstacle, graph_obstacle)
            if self.fold_cache and scales is None and (ops := self.fold_cache.get_ops(stage, structure, x)):
                return ops.run_stage(stage, x)
            return run_eagerly(stage, x, scales, None, recompute)

        is_trainable = x.requires_grad or any(parameter.requires_grad for parameter in structure.parameters)
        path = ExecutionPath(get_autocast_dtype(x) or x.dtype, torch.is_grad_enabled() and is_trainable)
        stage_arguments = self.spec, type(stage.embedding) is Stem, structure.uses_batch_statistics, x.device
        triton_obstacle = triton_obstacle or support.find_triton_stage_obstacle(self.spec, path.dtype)
        triton_obstacle = triton_obstacle or self._report_failure(
            "backend", find_self_check_failure(*stage_arguments, path._replace(uses_triton=True))
        )
        path = path._replace(uses_triton=not triton_obstacle)
        graph_obstacle = (
            graph_obstacle or self._capture_failure or support.find_graph_context_obstacle(recompute)
        )
        graph_obstacle = graph_obstacle or self._report_failure(
            "cuda_graphs", find_self_check_failure(*stage_arguments, path._replace(uses_graphs=True))
        )
        if graph_obstacle:
            self._log_path(triton_obstacle, graph_obstacle)
            return run_eagerly(stage, x, scales, path, recompute)

        limits_memory = self.settings.cuda_graphs == "auto"
        output = run_graphed(
            stage, x, scales, path, structure, self.graph_cache, self._stop_capturing, limits_memory
        )
        self._log_path(
            triton_obstacle, "the job needs the GPU's memory" if self.graph_cache.is_memory_low else None
        )
        return output

    def _find_device_obstacles(self, device: torch.device) -> tuple[str | None, str | None]:
        triton_obstacle = support.find_triton_device_obstacle(device, self.settings.is_required("backend"))
        graph_obstacle = support.find_graph_device_obstacle(device)
        self._raise_if_required("backend", triton_obstacle)
        self._raise_if_required("cuda_graphs", graph_obstacle)
        find_opt_out = self.settings.find_opt_out
        return triton_obstacle or find_opt_out("backend"), graph_obstacle or find_opt_out("cuda_graphs")

    def _stop_capturing(self, error: Exception) -> None:
        self._capture_failure = self._report_failure("cuda_graphs", f"a capture failed ({error})")

    def _report_failure(self, setting: str, reason: str | None) -> str | None:
        if reason:
            self._raise_if_required(setting, reason)
            self.settings.log_once(f"MLT falls back to a slower path, as {reason}", logging.WARNING)
        return reason and "see the warning"

    def _raise_if_required(self, setting: str, reason: str | None) -> None:
        if reason and self.settings.is_required(setting):
            raise UsageError(_REMEDIES[setting].format(reason))

    def _log_path(self, triton_obstacle: str | None, graph_obstacle: str | None) -> None:
        backend = f"torch ({triton_obstacle})" if triton_obstacle else "triton"
        self.settings.log_once(
            f"MLT backend: {backend}; CUDA graphs: {f'off ({graph_obstacle})' if graph_obstacle else 'on'}"
        )
