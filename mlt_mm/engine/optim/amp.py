"""Automatic mixed precision (--amp) for training and inference."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.logging import print_log
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS, OPTIM_WRAPPERS
from torch import nn

from ...tasks import get_task
from ...tasks.base import to_float32
from ...utils.errors import UsageError

_WRAPPER_TYPES = ("OptimWrapper", "AmpOptimWrapper", "MLTBFloat16OptimWrapper")


@OPTIM_WRAPPERS.register_module()
class MLTBFloat16OptimWrapper(OptimWrapper):
    """Autocasts to bfloat16, which needs no loss scaling. `AmpOptimWrapper` does not support a CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast(get_device(), torch.bfloat16):
            yield


def enable_amp_training(cfg: Config) -> None:
    """Select bfloat16 if the device supports it, else float16 with loss scaling, or float32 on a CPU."""
    wrapper = cfg.optim_wrapper.get("type", "OptimWrapper")
    if wrapper not in _WRAPPER_TYPES:
        raise UsageError(f"--amp would replace this config's {wrapper}. Set the precision in the config.")
    # Keep the config's float16 settings. A bfloat16 wrapper may come from another machine, so recheck it.
    if wrapper == "AmpOptimWrapper":
        return
    if has_bfloat16():
        cfg.optim_wrapper.type = "MLTBFloat16OptimWrapper"
    elif get_device() == "cpu":
        print_log("This CPU has no fast bfloat16, so --amp trains in float32.")
        cfg.optim_wrapper.type = "OptimWrapper"
    else:
        cfg.optim_wrapper.type = "AmpOptimWrapper"


def is_mixed_precision(cfg: Config) -> bool:
    """Return whether the optimizer wrapper of `cfg` trains in float16 or bfloat16."""
    return cfg.optim_wrapper.get("type") in _WRAPPER_TYPES[1:]


def enable_amp_inference(cfg: Config, model: nn.Module) -> None:
    """Autocast the backbone, the neck and the heads. Each returns float32, for decoding and metrics."""
    device, task = next(model.parameters()).device, get_task(cfg)
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float16
    if dtype == torch.float16 and device.type == "cpu":
        print_log("This CPU has no fast bfloat16, so --amp runs in float32.")
        return
    for hook_type in task.float32_hooks:
        HOOKS.build({"type": hook_type}).before_run(SimpleNamespace(model=model))
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in ("backbone", "neck") or isinstance(module, task.mixed_precision_heads):
            module.forward = partial(_run_in_autocast, module.forward, device.type, dtype)


def _run_in_autocast(
    forward: Callable[..., Any], device_type: str, dtype: torch.dtype, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device_type, dtype):
        return to_float32(forward(*args, **kwargs))


def has_bfloat16(device: torch.device | None = None) -> bool:
    """Return whether `device` has native bfloat16 kernels."""
    device_type = device.type if device else get_device()
    if device_type == "cuda":
        # `is_bf16_supported()` is also True before Ampere, where bfloat16 is only emulated.
        return torch.cuda.get_device_properties(device or torch.cuda.current_device()).major >= 8
    # Without oneDNN's kernels, a step in bfloat16 takes over ten times as long as in float32.
    has_onednn = device_type == "cpu" and torch.backends.mkldnn.is_available()
    return has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported()
