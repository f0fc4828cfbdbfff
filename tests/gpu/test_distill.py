from pathlib import Path

import pytest

from mlt_mm.engine.optim import amp

from ..distill.teachers import save_timm_teacher, write_narrow_distiller
from ..helpers import TINY, read_logged_values, run_train

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_distillation_trains_on_gpu_in_half_precision(dtype, data, monkeypatch):
    job = ["--data-root", data["imagenet"], "--amp", "--teacher", "teacher"]
    if dtype == "float16":
        monkeypatch.setattr(amp, "has_bfloat16", lambda *_: False)
        job += ["--cfg-options", "optim_wrapper.loss_scale.init_scale=8.0"]
    elif not amp.has_bfloat16():
        pytest.skip("this GPU has no bfloat16")
    save_timm_teacher("vit")
    run_train(write_narrow_distiller(), "--work-dir", "features", *job)
    losses = read_logged_values(Path("features"), "loss")
    assert losses[-1] < 0.8 * losses[0]

    save_timm_teacher("cnn")
    run_train(TINY, "--work-dir", "labels", "--smoke-test", *job)
    assert [0 < loss < 4 for loss in read_logged_values(Path("labels/smoke-test"), "loss")] == [True] * 3
