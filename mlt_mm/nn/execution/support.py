"""What the fast paths require of the installation, the device, the architecture and the calling context.

Each function returns the reason why a path cannot run, or None.
"""

import os
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.torch_version import TorchVersion

from ..spec import MLP_RATIO, StageSpec
from . import capture

# The oldest versions that have run on a GPU.
MIN_TORCH, MIN_TRITON = "2.11", "3.6"
# The kernels hold whole rows of these widths in registers.
MAX_WIDTH, MAX_ATTENTION_WIDTH = 1024, 128


def is_interpreted() -> bool:
    """Return whether Triton runs kernels in Python, on any device. It is for tests, and very slow."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def find_tracing_obstacle(x: Tensor) -> str | None:
    """Detect the contexts that must intercept every operator."""
    if type(x) is not Tensor or x.is_meta or not x.numel():
        return "the input is not a plain tensor with values"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation is active"
    return None


def find_graph_device_obstacle(device: torch.device) -> str | None:
    return _find_cuda_obstacle(device.type == capture.GraphPool.device_type, device)


def find_graph_context_obstacle(recompute: bool) -> str | None:
    # Checkpointing needs its second forward pass to save the same tensors as its first.
    if recompute or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return "activation checkpointing or offloading is on"
    if torch.is_anomaly_enabled() or torch._C._len_torch_dispatch_stack():
        return "anomaly detection or a dispatch mode is on"
    if capture.GraphPool.get_stream() is None:
        return "the caller is capturing its own graph"
    return None


@cache
def find_triton_device_obstacle(device: torch.device, is_requested: bool) -> str | None:
    if reason := _find_cuda_obstacle(device.type == "cuda" or (is_requested and is_interpreted()), device):
        return reason
    if is_interpreted() and not is_requested:
        return "TRITON_INTERPRET is set"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than Ampere"
    if find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    if TorchVersion(triton.__version__) < MIN_TRITON:
        return f"Triton {triton.__version__} is older than {MIN_TRITON}"
    return None


def find_triton_stage_obstacle(spec: StageSpec, dtype: torch.dtype) -> str | None:
    # The interpreter has no bfloat16 arithmetic.
    if dtype not in (torch.float16, torch.float32 if is_interpreted() else torch.bfloat16):
        return f"the kernels do not run in {str(dtype).removeprefix('torch.')}"
    if (spec.attention, spec.ffn, spec.iie) != ("shsa", "cim", True):
        return "the ablations have no kernels"
    if spec.mlp_ratio != MLP_RATIO:
        return f"the kernels need mlp_ratio={MLP_RATIO}"
    if spec.width > MAX_WIDTH or spec.width // spec.compression_ratio > MAX_ATTENTION_WIDTH:
        return (
            f"a stage is wider than {MAX_WIDTH} channels, or its attention wider than {MAX_ATTENTION_WIDTH}"
        )
    return None


def _find_cuda_obstacle(is_cuda: bool, device: torch.device) -> str | None:
    if not is_cuda:
        return f"the device is {device.type}"
    if torch.version.hip:
        return "ROCm is not supported"
    return _find_version_obstacle()


@cache
def _find_version_obstacle() -> str | None:
    return f"torch {torch.__version__} is older than {MIN_TORCH}" if torch.__version__ < MIN_TORCH else None
