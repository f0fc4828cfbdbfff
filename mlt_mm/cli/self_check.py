"""Runs each op once on each device type, and compares it with the expected result. The doctor starts it."""

import warnings
from importlib import import_module
from importlib.util import find_spec

import torch

from ..compat.compiled import has_compiled_ops
from ..models.backbone import MLT
from ..utils.logging import suppress_warning_logs


def check_nms(device: str) -> None:
    from mmcv.ops import nms

    boxes = torch.tensor([[0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30.0]], device=device)
    _, keep_indices = nms(boxes, torch.tensor([0.5, 0.9, 0.1], device=device), 0.5)
    torch.testing.assert_close(keep_indices.tolist(), [1, 2])


def check_roi_align(device: str) -> None:
    from mmcv.ops import roi_align

    ramp = torch.arange(8.0, device=device).expand(1, 1, 8, 8).clone().requires_grad_()
    pooled = roi_align(ramp, torch.tensor([[0, 2, 2, 6, 6.0]], device=device), (1, 2))
    (gradient,) = torch.autograd.grad(pooled.sum(), ramp)
    torch.testing.assert_close([*pooled.flatten().tolist(), gradient.sum().item()], [2.5, 4.5, 2.0])


def check_backbone(device: str) -> None:
    model, image = MLT().eval(), torch.randn(1, 3, 64, 64)
    expected = model.double()(image.double())[-1]
    result = model.float().to(device)(image.to(device))[-1]
    (gradient,) = torch.autograd.grad(result.square().sum(), next(model.parameters()))
    # Loose enough for TF32.
    torch.testing.assert_close(result.cpu().double(), expected, atol=0.05, rtol=0.05)
    torch.testing.assert_close(gradient.isfinite().all().item(), True)


def check_optimizer_step(device: str) -> None:
    """Build an optimizer: mmengine's constructor calls standard-library functions that new Pythons remove."""
    from mmengine.optim import build_optim_wrapper

    layer = torch.nn.Linear(1, 1).to(device)
    config = dict(optimizer=dict(type="SGD", lr=1.0), paramwise_cfg=dict(bias_lr_mult=2.0))
    expected = layer.bias.detach() - 2
    with suppress_warning_logs():
        build_optim_wrapper(layer, config).update_params(layer.bias.sum())
    torch.testing.assert_close(layer.bias.detach(), expected)


def print_devices() -> None:
    print(f"  cpu     {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        print(f"  cuda:{index}  {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}")
    backends = [name for name in ("gloo", "nccl") if torch.distributed.is_backend_available(name)]
    print(f"  Distributed backends: {', '.join(backends)}\n", flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    print_devices()
    ops = "compiled mmcv" if has_compiled_ops() else "torchvision"
    checks = {
        f"NMS ({ops})": check_nms,
        f"RoIAlign ({ops})": check_roi_align,
        "MLT (torch)": check_backbone,
        "optimizer step (mmengine)": check_optimizer_step,
    }
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for name, check in checks.items():
            check(device)
            print(f"  ok  {name} on {device}", flush=True)
    toolboxes = [f"{name}.models" for name in ("mmpretrain", "mmdet", "mmseg") if find_spec(name)]
    for module in (*toolboxes, "pkg_resources"):
        import_module(module)
        print(f"  ok  import {module}", flush=True)


if __name__ == "__main__":
    main()
