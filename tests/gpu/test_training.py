import math
from pathlib import Path

import pytest
import torch

from mlt_mm.engine.optim import amp

from ..helpers import (
    DEMOS,
    RECIPES,
    TINY,
    TOOLS,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_concurrently,
    run_program,
    run_test,
    run_train,
    write_config,
)

pytestmark = pytest.mark.gpu
METRICS = dict(imagenet="accuracy/top1", coco="coco/segm_mAP", ade20k="mIoU", cityscapes="mIoU")
RANKS = min(torch.cuda.device_count(), 2)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_recipe_trains_in_half_precision(name, dtype, data, monkeypatch):
    job = [RECIPES[name], "--data-root", data[name], "--pretrained", "none", "--work-dir", ".", "--amp"]
    monkeypatch.setattr("mlt_mm.nn.execution.settings.VERIFIED_SETTINGS", {"backend", "cuda_graphs"})
    if dtype == "float16":
        monkeypatch.setattr(amp, "has_bfloat16", lambda *_: False)
        # A loss scale that does not overflow, so that these few steps are not skipped.
        job += ["--cfg-options", "optim_wrapper.loss_scale.init_scale=8.0"]
    elif not amp.has_bfloat16():
        pytest.skip("this GPU has no bfloat16")
    run_train(*job, "--smoke-test")

    assert [math.isfinite(loss) for loss in read_logged_values(Path("smoke-test"), "loss")] == [True] * 3
    assert len(read_logged_values(Path("smoke-test"), METRICS[name])) == 1
    optimizer = read_last_checkpoint("smoke-test")["optimizer"]
    assert ("loss_scaler" in optimizer) == (dtype == "float16")
    assert max(int(state["step"]) for state in optimizer["state"].values()) >= 2
    (log,) = Path("smoke-test").glob("*/*.log")
    assert ("MLT backend: triton; CUDA graphs: on" in log.read_text()) == (
        torch.cuda.get_device_capability() >= (8, 0)
    )
    assert "falls back" not in log.read_text()
    get_last_checkpoint_path(Path("smoke-test")).unlink()  # hundreds of megabytes


def test_syncbn_training_matches_with_and_without_cuda_graphs(data):
    """Multi-scale, so the ranks capture at different steps. With one GPU, they share it over gloo."""
    options = [
        "train_cfg.max_epochs=1",
        "default_hooks.logger.interval=1",
        "randomness.seed=0",
        "train_dataloader.batch_size=1",
    ]
    options += [
        "model.backbone.arch.depths=[1,1,1,1]",
        "train_dataloader.num_workers=0",
        "default_hooks.checkpoint=None",
    ]
    options += [
        f"env_cfg.dist_cfg.backend={'nccl' if RANKS == 2 else 'gloo'}",
        "train_dataloader.dataset.pipeline.2.scales=[(999,192),(999,256)]",
    ]
    job = [
        TOOLS / "dist_train.sh",
        RECIPES["coco"],
        2,
        "--data-root",
        data["coco"],
        "--pretrained",
        "none",
        "--amp",
        "--no-validate",
        "--backend",
        "triton",
    ]
    commands = [
        [*job, "--work-dir", ".", "--cfg-options", *options, f"model.backbone.cuda_graphs={choice}"]
        for choice in (True, False)
    ]
    statuses, outputs = run_concurrently(("graphs", commands[0], {}), ("eager", commands[1], {}))
    assert statuses == [0, 0], outputs[0][-3000:]
    assert "MLT backend: triton; CUDA graphs: on" in outputs[0]
    losses = [read_logged_values(Path(name), "loss_rpn_cls") for name in ("graphs", "eager")]
    assert len(losses[0]) == 16
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize("name", ["coco", "ade20k"])
def test_nccl_training_with_syncbn_reports_single_process_metrics(name, data):
    """On two ranks, where there are two GPUs."""
    data_root = ["--data-root", data[name]]
    length = "train_cfg.max_epochs=4" if name == "coco" else "train_cfg.max_iters=40"
    job = [*data_root, "--pretrained", "none", "--work-dir", "run", "--cfg-options", length]
    output = run_program(
        TOOLS / "dist_train.sh", DEMOS[name], RANKS, *job, "model.backbone.with_cp=True"
    ).stdout
    assert "the ranks use gloo" not in output
    run_test(DEMOS[name], get_last_checkpoint_path(Path("run")), *data_root, "--work-dir", "test")
    result = read_test_metrics(Path("test"))
    assert result
    # cuDNN may choose other kernels in another process.
    assert result == pytest.approx(
        {metric: read_logged_values(Path("run"), metric)[-1] for metric in result}, rel=0.02, abs=0.01
    )


def test_nccl_deterministic_run_resumes_exactly_after_sigterm(data):
    settings = dict(randomness=dict(deterministic=True), train_dataloader=dict(num_workers=1))
    fault = dict(type="Fault", kind="sigterm_launcher", step=5)
    baseline_config, interrupted_config = (
        write_config(TINY, **settings),
        write_config(TINY, "interrupted.py", custom_hooks=[fault], **settings),
    )
    job = [RANKS, "--data-root", data["imagenet"], "--resume", "--work-dir"]
    run_program(TOOLS / "dist_train.sh", baseline_config, *job, "baseline")
    run_program(TOOLS / "dist_train.sh", interrupted_config, *job, "interrupted", check=False)
    assert read_last_checkpoint("interrupted")["meta"]["iter"] == (
        6 if RANKS == 1 else 7
    )  # several ranks read the request a step later
    run_program(TOOLS / "dist_train.sh", interrupted_config, *job, "interrupted")
    torch.testing.assert_close(
        read_last_checkpoint("interrupted")["state_dict"],
        read_last_checkpoint("baseline")["state_dict"],
        rtol=0,
        atol=0,
    )


def test_segmentor_is_evaluated_in_deterministic_mode(data):
    job = ["--data-root", data["cityscapes"]]
    run_train(DEMOS["cityscapes"], *job, "--pretrained", "none", "--work-dir", ".", "--smoke-test")
    job += ["--work-dir", "test", "--cfg-options", "randomness.deterministic=True"]
    run_test(DEMOS["cityscapes"], get_last_checkpoint_path(Path("smoke-test")), *job)
    assert 0 < read_test_metrics(Path("test"))["aAcc"] <= 100


def test_compiled_detector_trains_multi_scale_and_keeps_state_dict_keys(data):
    job = [RECIPES["coco"], "--data-root", data["coco"], "--work-dir"]
    shallow_options = [
        "--cfg-options",
        "model.backbone.arch.widths=[128,256,512,1024]",
        "model.backbone.arch.depths=[1,1,1,1]",
    ]
    run_train(*job, ".", "--pretrained", "none", "--amp", "--compile", "--smoke-test", *shallow_options)
    assert [math.isfinite(loss) for loss in read_logged_values(Path("smoke-test"), "loss")] == [True] * 3
    assert not [key for key in read_last_checkpoint("smoke-test")["state_dict"] if "_orig_mod" in key]
