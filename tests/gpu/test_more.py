"""The configs in configs/more, unmodified and at full size."""

import math
from pathlib import Path

import pytest

from mlt_mm.engine.optim import amp

from ..helpers import (
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_test,
    run_train,
)
from ..more import METRICS, MORE, get_dataset_name

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", MORE)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_config_trains_and_predicts(name, dtype, data, monkeypatch):
    job, work_dir = ["--data-root", data[get_dataset_name(name)], "--work-dir"], Path("smoke-test")
    options = [] if dtype == "float32" else ["--amp"]
    if dtype == "float16":
        monkeypatch.setattr(amp, "has_bfloat16", lambda *_: False)
        # A loss scale that does not overflow, so that these few steps are not skipped.
        options += ["--cfg-options", "optim_wrapper.loss_scale.init_scale=1.0"]
    elif dtype == "bfloat16" and not amp.has_bfloat16():
        pytest.skip("this GPU has no bfloat16")
    run_train(MORE[name], *job, ".", "--pretrained", "none", "--smoke-test", *options)

    assert [math.isfinite(loss) for loss in read_logged_values(work_dir, "loss")] == [True] * 3
    assert len(read_logged_values(work_dir, METRICS[name])) == 1
    assert (
        max(int(state["step"]) for state in read_last_checkpoint(work_dir)["optimizer"]["state"].values())
        >= 2
    )
    if dtype == "float32":
        # The smoke test's reduced config; no minimum score is expected.
        run_test(work_dir / MORE[name].name, get_last_checkpoint_path(work_dir), *job, "test")
        assert 0 <= read_test_metrics(Path("test"))[METRICS[name]] <= 100
    get_last_checkpoint_path(work_dir).unlink()  # hundreds of megabytes
