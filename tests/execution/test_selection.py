"""The selection of the execution path, its log message, and the self-check."""

import logging
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mlt_mm import MLT
from mlt_mm.nn.execution import capture, executor, support
from mlt_mm.nn.execution.path import ExecutionPath, run_eagerly
from mlt_mm.utils.errors import UsageError

from ..helpers import SMALL
from ..reference import randomize_parameters

triton = pytest.importorskip("triton", minversion="3.6")
from mlt_mm.nn.ops import functions  # noqa: E402
from mlt_mm.nn.ops.kernels import elementwise  # noqa: E402

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# The interpreter is slow, and a GPU has compiled the kernels of the paper's first stage.
ONE_STAGE = dict(
    out_indices=0,
    **({} if ON_GPU else dict(arch=dict(widths=(8,) * 4, depths=(1,) * 4), pool_sizes=[(1, 2)] * 4)),
)
on_either_device = pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=[pytest.mark.gpu] * ON_GPU)])


@pytest.fixture
def auto_selects_triton(monkeypatch):
    """Make backend='auto' select Triton on a CPU too."""
    find_obstacle = support.find_triton_device_obstacle
    monkeypatch.setattr(support, "find_triton_device_obstacle", lambda device, _: find_obstacle(device, True))


def run_model(**settings):
    torch.manual_seed(0)
    model = randomize_parameters(MLT(**{**ONE_STAGE, "cuda_graphs": False, **settings})).to(DEVICE)
    with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
        return model(torch.randn(2, 3, 9, 9, device=DEVICE))[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(backend="cuda"), "backend must be one of 'auto', 'torch', 'triton'; got 'cuda'"),
        (dict(cuda_graphs=1), "cuda_graphs must be one of 'auto', True, False; got 1"),
    ],
)
def test_execution_settings_reject_invalid_choices(settings, message):
    with pytest.raises(ValueError, match=message):
        MLT(**settings)


def test_timm_forwards_execution_settings():
    timm = pytest.importorskip("timm")
    import mlt_mm.timm  # noqa: F401

    features = timm.create_model("mlt", features_only=True, backend="torch", cuda_graphs=False, **SMALL)
    settings = features.model.backbone.stages[0].executor.settings
    assert (settings.backend, settings.cuda_graphs) == ("torch", False)


def test_cpu_logs_its_path_once(caplog):
    model = MLT(**SMALL)
    with caplog.at_level(logging.INFO, "mlt_mm"):
        for _ in range(2):
            model(torch.randn(1, 3, 8, 8))
    assert caplog.messages == ["MLT backend: torch (the device is cpu); CUDA graphs: off (the device is cpu)"]


@pytest.mark.usefixtures("simulated_graphs", "auto_selects_triton")
def test_auto_selects_only_verified_paths(monkeypatch, caplog):
    monkeypatch.setattr("mlt_mm.nn.execution.settings.VERIFIED_SETTINGS", {"cuda_graphs"})
    with caplog.at_level(logging.INFO, "mlt_mm"):
        MLT(**SMALL)(torch.randn(2, 3, 40, 40))
    (message,) = caplog.messages
    assert message == "MLT backend: torch (backend='auto' awaits verification on a GPU); CUDA graphs: on"


def test_required_paths_raise_on_a_cpu(monkeypatch):
    monkeypatch.setattr(support, "is_interpreted", lambda: False)
    monkeypatch.setattr(
        support, "find_triton_device_obstacle", support.find_triton_device_obstacle.__wrapped__
    )
    with pytest.raises(
        UsageError, match=r"backend='triton' cannot run, as the device is cpu\. Use backend='auto'"
    ):
        MLT(backend="triton", **SMALL)(torch.randn(1, 3, 8, 8))
    with pytest.raises(UsageError, match="cuda_graphs=True cannot run, as the device is cpu"):
        MLT(cuda_graphs=True, **SMALL)(torch.randn(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("capability", "version", "reason"),
    [
        ((7, 5), "3.6.0", "T4 is older than Ampere"),
        ((8, 0), "3.5.1", "Triton 3.5.1 is older than 3.6"),
        ((8, 0), "3.10.0", None),
    ],
)
def test_gpu_and_triton_requirements(capability, version, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "T4")
    monkeypatch.setattr(triton, "__version__", version)
    assert support.find_triton_device_obstacle.__wrapped__(torch.device("cuda"), True) == reason


@on_either_device
def test_ablations_use_the_torch_operators(device, caplog):
    with caplog.at_level(logging.INFO, "mlt_mm"):
        output = run_model(backend="triton", iie=False)
    assert "torch (the ablations have no kernels)" in caplog.text
    torch.testing.assert_close(output, run_model(backend="torch", iie=False), rtol=0, atol=0)


def patch_wrong_output(monkeypatch):
    run_gate = functions.run_gate
    monkeypatch.setattr(functions, "run_gate", lambda *args: run_gate(*args).flip(1))
    return "the output differs"


def patch_wrong_gradient(monkeypatch):
    run_backward = functions.run_exchange_backward

    def scale_parameter_gradients(*args):
        grad_pooled, partials = run_backward(*args)
        return grad_pooled, partials / 2

    monkeypatch.setattr(functions, "run_exchange_backward", scale_parameter_gradients)
    return "the gradient of blocks.0.attention.iie"


def remove_compiler(monkeypatch):
    def raise_compiler_error(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(functions, "run_batch_norm_forward", raise_compiler_error)
    return "Failed to find C compiler"


@on_either_device
@pytest.mark.parametrize(
    "apply_fault",
    [
        pytest.param(patch_wrong_output, marks=pytest.mark.slow),
        pytest.param(patch_wrong_gradient, marks=pytest.mark.slow),
        remove_compiler,
    ],
)
@pytest.mark.usefixtures("auto_selects_triton", "fresh_self_check")
def test_failed_self_check_falls_back_under_auto_and_raises_otherwise(
    apply_fault, device, monkeypatch, caplog
):
    cause = apply_fault(monkeypatch)
    torch.testing.assert_close(run_model(), run_model(backend="torch"), rtol=0, atol=0)
    (warning,) = caplog.records
    assert (warning.levelname, cause in warning.message) == ("WARNING", True)
    with pytest.raises(UsageError, match=f"backend='triton' cannot run, as the self-check.*{cause}"):
        run_model(backend="triton")


@pytest.mark.usefixtures("simulated_graphs", "fresh_self_check")
def test_self_check_detects_a_graph_that_ignores_its_input(monkeypatch):
    monkeypatch.setattr(capture.GraphPool, "create_unowned_alias", staticmethod(torch.Tensor.clone))
    with pytest.raises(UsageError, match="the self-check of the CUDA graphs failed"):
        MLT(cuda_graphs=True, **SMALL)(torch.randn(2, 3, 8, 8))


@pytest.mark.slow
@on_either_device
@pytest.mark.usefixtures("fresh_self_check")
def test_self_check_preserves_rng_state_and_second_derivative_raises(device):
    run_model(backend="torch")
    expected = torch.rand(2), torch.rand(2, device=device)
    output = run_model(backend="triton").requires_grad_()
    torch.testing.assert_close((torch.rand(2), torch.rand(2, device=device)), expected)
    with pytest.raises(RuntimeError, match=r"create_graph=True\. Use backend='torch'"):
        output.sum().backward(create_graph=True)


class OperatorCounter(TorchDispatchMode):
    """Views and allocations launch nothing on a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not (function.is_view or "empty" in str(function) or "view" in str(function)):
            self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


def test_training_step_launches_few_operators(monkeypatch):
    counter, model = OperatorCounter(), MLT(drop_path_rate=0.1)
    launcher = type(elementwise._compute_gate_kernel)
    monkeypatch.setattr(launcher, "run", lambda *args, **kwargs: counter.counts.update(["triton"]))
    path = ExecutionPath(torch.bfloat16, needs_gradient=True, uses_triton=True)
    monkeypatch.setattr(
        executor.StageExecutor, "run", lambda _, stage, x, scales, __: run_eagerly(stage, x, scales, path)
    )
    with counter:
        with torch.autocast("cpu", torch.bfloat16):
            feature_maps = model(torch.randn(1, 3, 96, 96))
        torch.autograd.backward(feature_maps, [output.detach() for output in feature_maps])
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert 12 * 20 < counter.counts["triton"] < counter.counts.total() <= 700
    assert counter.counts["_to_copy"] < 30
    assert counter.counts["_local_scalar_dense"] == 0
