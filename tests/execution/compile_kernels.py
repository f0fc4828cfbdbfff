"""Compiles, without a GPU, every kernel that the paper's model launches. Prints a JSON record for each.

Usage: python -m tests.execution.compile_kernels CAPABILITY DTYPE
It needs its own process, as the tests' process runs Triton's interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from mlt_mm.nn import Trunk, stage_specs
from mlt_mm.nn.execution.path import ExecutionPath, run_eagerly


def compile_instead_of_launching(capability):
    """Patch Triton to only compile, and return a dict that collects the compiled kernels."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_kernel(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_kernel
    return compiled


def run_stages(model, shape, dtype, is_training):
    x = torch.randn(shape)
    path = ExecutionPath(dtype, is_training, uses_triton=True)
    with torch.autocast("cpu", dtype), torch.set_grad_enabled(is_training):
        for stage in model.train(is_training).stages:
            x = run_eagerly(stage, x, stage.draw_drop_path_scales(x), path)
    if is_training:
        x.backward(x.detach())


def main(capability, dtype):
    compiled = compile_instead_of_launching(capability)
    torch.backends.mkldnn.enabled = False  # on some CPUs, it has no half-precision backward pass
    model = Trunk(stage_specs(dict(depths=(1, 1, 1, 1))), drop_path_rate=0.1)
    for shape in [(1, 3, 96, 100), (3, 3, 33, 17), (16, 3, 4, 4)]:
        known = set(compiled)
        for is_training in (True, False):
            run_stages(model, shape, dtype, is_training)
        for kernel in (compiled[key] for key in compiled.keys() - known):
            print(json.dumps(dict(name=kernel.name, shape=shape, shared_bytes=kernel.metadata.shared)))


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]))
