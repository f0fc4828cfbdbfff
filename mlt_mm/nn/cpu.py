"""Matrix multiplications in the form that is fastest in eager mode on a CPU.

MKL does not use AVX-512 on AMD CPUs, so with AVX-512 a float32 multiplication runs as a oneDNN convolution.
Other CPUs, GPUs, compilers and exporters get plain `linear` and `bmm`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_ONEDNN_ROWS = 128  # with fewer, oneDNN's reordering of the weight costs more than it saves
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # torch < 2.3


def is_eager() -> bool:
    """Return False during compilation or tracing, whose graph must be valid for every input size."""
    return not (_is_compiling() or torch.jit.is_tracing())


def is_eager_cpu(x: Tensor) -> bool:
    return is_eager() and x.is_cpu


def uses_onednn(x: Tensor) -> bool:
    """Return whether `project` multiplies `x` in oneDNN."""
    return (
        _HAS_AVX512
        and is_eager_cpu(x)
        and x.dtype == torch.float32
        and x.shape[:-1].numel() >= _MIN_ONEDNN_ROWS
    )


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`."""
    if x.ndim > 2:  # flattened to a matrix, a slice of the channels is multiplied without a copy
        return project(x.flatten(0, -2), weight, bias).reshape(*x.shape[:-1], weight.shape[0])
    if not uses_onednn(x):
        return F.linear(x, weight, bias)
    image = x.contiguous()[None, None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2)


def project_per_image(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(B, n, i) → (B, n, o), with a weight (B, o, i) and a bias (B, o) for each image."""
    if uses_onednn(x) and len(x) == 1:
        return project(x, weight.squeeze(0), None if bias is None else bias.squeeze(0))
    weight = weight.transpose(1, 2)  # the ONNX exporter has no `mT`
    return torch.bmm(x, weight) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight)
