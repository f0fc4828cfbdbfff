"""The --backend option, and model settings for fast execution on a GPU."""

from mmengine.config import Config
from mmengine.model import BaseDataPreprocessor
from torch import nn

from ..nn import Trunk
from ..nn.execution import ExecutionSettings, support
from ..tasks import get_task
from ..utils.errors import UsageError


def find_backbones(model: nn.Module) -> list[Trunk]:
    """Return the MLT backbones in `model`."""
    return [module for module in model.modules() if isinstance(module, Trunk)]


def set_backend(
    model: nn.Module, backend: str | None, *, is_mixed_precision: bool, is_compiled: bool = False
) -> None:
    """Apply --backend to the MLT backbones of `model`.

    The config is not changed, because checkpoints carry it to other machines.
    """
    if backend is None:
        return
    ExecutionSettings(backend)  # raises for an unknown name
    backbones = find_backbones(model)
    if not backbones:
        raise UsageError("--backend applies to MLT, and this model has none. Remove the option.")
    if backend == "triton":
        if reason := support.find_triton_device_obstacle(next(model.parameters()).device, True):
            raise UsageError(f"--backend triton cannot run, as {reason}. Use --backend auto.")
        if not (is_mixed_precision or support.is_interpreted()):
            raise UsageError(
                "The Triton kernels run in bfloat16 or float16. Add --amp, or use --backend auto."
            )
        if is_compiled:
            raise UsageError(
                "torch.compile replaces the Triton kernels. Use --compile or --backend triton, not both."
            )
    for backbone in backbones:
        backbone.execution.backend = backend


def is_compiled(cfg: Config) -> bool:
    """Return whether `cfg.compile` enables torch.compile. An empty dict selects the default options."""
    return bool(cfg.get("compile")) or cfg.get("compile") == {}


def configure_for_gpu(cfg: Config, model: nn.Module) -> None:
    """Enable non-blocking input copies and, with the Triton backend, channels-last feature maps.

    Call it after `set_backend`.
    """
    for module in model.modules():
        if isinstance(module, BaseDataPreprocessor):
            module._non_blocking = True  # not every toolbox's preprocessor takes the argument
        backbone = getattr(module, "backbone", None)
        if isinstance(backbone, Trunk) and backbone.execution.find_opt_out("backend") is None:
            backbone.channels_last_outputs = get_task(cfg).supports_channels_last(module)
