import math
from pathlib import Path

import pytest
import torch

from ..helpers import DEMOS, TINY, read_last_checkpoint, read_logged_values, run_train, write_config
from .helpers import mark_slow_after_first, requires_cpu_scaler

pytestmark = pytest.mark.usefixtures("delayed_reads")  # other tests cover the immediate reads of a CPU


@pytest.fixture
def train(data):
    def run(*flags, kind="nan", step, steps=1, epochs=10, name="imagenet", **entries):
        base = TINY if name == "imagenet" else DEMOS[name]
        hooks = [dict(type="Fault", kind=kind, step=step, steps=steps), dict(type="EMAHook")]
        if name == "imagenet":
            entries.update(
                train_cfg=dict(max_epochs=epochs), default_hooks=dict(checkpoint=dict(max_keep_ckpts=1))
            )
        config = write_config(base, custom_hooks=hooks, **entries)
        run_train(config, "--data-root", data[name], "--work-dir", ".", "--pretrained", "none", *flags)

    return run


def is_finite(checkpoint):
    moments = [tensor for state in checkpoint["optimizer"]["state"].values() for tensor in state.values()]
    tensors = [*checkpoint["state_dict"].values(), *checkpoint["ema_state_dict"].values(), *moments]
    return all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize(
    ("kind", "flags"),
    mark_slow_after_first([("nan", []), ("nan_gradient", []), ("nan", ["--amp", "--accumulate", 2])]),
)
def test_nonfinite_steps_are_skipped_without_changing_state(kind, flags, train):
    train(*flags, kind=kind, step=4, steps=3, epochs=3)
    assert is_finite(read_last_checkpoint("."))
    assert {int(state["step"]) for state in read_last_checkpoint(".")["optimizer"]["state"].values()} == {9}


@pytest.mark.parametrize("clip_grad", mark_slow_after_first([None, dict(max_norm=5.0)]))
@pytest.mark.parametrize("fused", mark_slow_after_first([False, True]))
def test_nonfinite_gradient_is_skipped_by_fused_and_default_optimizers(fused, clip_grad, train):
    if fused and torch.__version__ < (2, 4):
        pytest.skip("no fused AdamW on a CPU")
    train(
        kind="nan_gradient",
        step=4,
        epochs=2,
        optim_wrapper=dict(optimizer=dict(fused=fused), clip_grad=clip_grad),
    )
    assert is_finite(read_last_checkpoint("."))
    assert {int(state["step"]) for state in read_last_checkpoint(".")["optimizer"]["state"].values()} == {7}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nan", "nan_gradient"])
def test_persistent_nonfinite_loss_stops_run_and_keeps_last_valid_checkpoint(kind, train):
    with pytest.raises(SystemExit, match=r"not been finite for 20 steps, at iteration 29.*epoch_2\.pth"):
        train(kind=kind, step=9, steps=99)
    assert [file.name for file in Path().glob("*.pth")] == ["epoch_2.pth"]
    assert is_finite(read_last_checkpoint("."))


@pytest.mark.parametrize("name", mark_slow_after_first(DEMOS))
def test_smoke_test_fails_on_nonfinite_loss(name, train):
    with pytest.raises(SystemExit, match=r"not been finite for 3 steps.*no checkpoint yet"):
        train("--smoke-test", name=name, step=0, steps=3)


def test_nonfinite_weights_are_not_saved(train):
    with pytest.raises(SystemExit, match=r"conv1\.weight is not finite.*epoch_1\.pth"):
        train(kind="corrupt_weights", step=7)
    assert is_finite(read_last_checkpoint("."))


@pytest.mark.slow
@requires_cpu_scaler
def test_loss_scaler_overflow_is_tolerated_unless_persistent(train):
    wrapper = dict(type="ScaledOnCPU", loss_scale=dict(init_scale=2.0**16))
    train("--smoke-test", kind="nan_gradient", step=0, steps=3, optim_wrapper=wrapper)
    assert read_last_checkpoint("smoke-test")["optimizer"]["loss_scaler"]["scale"] == 2**13
    assert all(map(math.isfinite, read_logged_values(Path("smoke-test"), "loss")))
    with pytest.raises(SystemExit, match="not been finite"):
        train(kind="nan_gradient", step=0, steps=99, epochs=15, optim_wrapper=wrapper)
    assert all(torch.isfinite(tensor).all() for tensor in read_last_checkpoint(".")["state_dict"].values())
