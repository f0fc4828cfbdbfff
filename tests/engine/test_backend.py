"""--backend, --amp in inference, and channels-last heads."""

from pathlib import Path

import mmengine
import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.registry import MODELS, init_default_scope

from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.cli import predict
from mlt_mm.engine.backend import configure_for_gpu
from mlt_mm.engine.optim import amp
from mlt_mm.nn.execution import support
from mlt_mm.predict import Predictor
from mlt_mm.trained import load_trained

from ..helpers import (
    DEMOS,
    ROOT,
    TINY,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_test,
    run_train,
    write_config,
)

requires_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
parametrize_device = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)


def build_demo_model(name):
    cfg = Config.fromfile(DEMOS[name])
    init_default_scope(cfg.default_scope)
    return cfg, MODELS.build(cfg.model).eval()


def read_log(work_dir):
    (log,) = Path(work_dir).glob("*/*.log")
    return log.read_text()


@pytest.mark.slow
@requires_interpreter
def test_backends_train_alike_and_share_checkpoints(data, capsys):
    pytest.importorskip("triton", minversion="3.6")
    one_stage = dict(backbone=dict(out_indices=(0,)), neck=dict(in_channels=8), head=dict(in_channels=8))
    loader = dict(batch_size=2, dataset=dict(indices=2))
    config = write_config(
        TINY, model=one_stage, train_dataloader=loader, train_cfg=dict(max_epochs=2), param_scheduler=None
    )
    job = [config, "--data-root", data["imagenet"], "--no-validate", "--work-dir"]
    for backend in ("triton", "torch"):
        run_train(*job, backend, "--backend", backend)
        assert f"MLT backend: {backend}" in read_log(backend)
    for key in ("loss", "grad_norm"):
        assert read_logged_values(Path("triton"), key) == pytest.approx(
            read_logged_values(Path("torch"), key), rel=1e-3
        )
    assert (
        read_last_checkpoint("triton")["state_dict"].keys()
        == read_last_checkpoint("torch")["state_dict"].keys()
    )
    assert "backend='triton'" not in read_last_checkpoint("triton")["meta"]["cfg"]

    image = next(data["imagenet"].rglob("*.JPEG"))
    capsys.readouterr()
    predict.main([str(get_last_checkpoint_path(Path("torch"))), str(image), "--backend", "triton"])
    assert "MLT backend: triton" in capsys.readouterr().err


def test_load_trained_ignores_stored_execution_settings():
    checkpoint = read_checkpoint(ROOT / "tests/released/format_1.pth")
    checkpoint["meta"]["cfg"] = checkpoint["meta"]["cfg"].replace(
        "type='MLT'", "backend='triton', cuda_graphs=True, type='MLT'"
    )
    assert "cuda_graphs" in checkpoint["meta"]["cfg"]
    torch.save(checkpoint, "gpu.pth")
    execution = load_trained("gpu.pth", device="cpu").model.backbone.execution
    assert (execution.backend, execution.cuda_graphs) == ("auto", "auto")


@pytest.mark.parametrize(
    ("obstacle", "flags", "message"),
    [
        ("the device is cpu", [], "--backend triton cannot run, as the device is cpu"),
        (None, [], "Add --amp"),
        (None, ["--amp", "--compile"], "not both"),
        (None, [], "this model has none"),
    ],
)
def test_backend_option_rejects_unusable_backend(obstacle, flags, message, data, monkeypatch):
    monkeypatch.setattr(support, "is_interpreted", lambda: False)
    monkeypatch.setattr(support, "find_triton_device_obstacle", lambda *_: obstacle)
    monkeypatch.setattr(amp, "has_bfloat16", lambda *_: True)
    resnet_model = dict(backbone=dict(_delete_=True, type="ResNet", depth=18))
    config = write_config(TINY, model=resnet_model) if "none" in message else TINY
    with pytest.raises(SystemExit, match=message):
        run_train(config, "--data-root", data["imagenet"], "--backend", "triton", *flags)


@parametrize_device
@pytest.mark.parametrize("name", DEMOS)
def test_amp_inference_is_close_to_float32(name, device, trained, data, monkeypatch):
    monkeypatch.setattr(amp, "has_bfloat16", lambda *_: True)
    checkpoint = get_last_checkpoint_path(trained(name))
    job = [DEMOS[name], checkpoint, "--data-root", data[name], "--work-dir"]
    run_test(*job, "float32")
    run_test(*job, "amp", "--amp", "--out", "amp.pkl")
    tolerance = 0.1 if name == "coco" else 2  # AP is a fraction, and the others are percentages
    assert read_test_metrics(Path("amp")) == pytest.approx(read_test_metrics(Path("float32")), abs=tolerance)
    leaves = torch.utils._pytree.tree_leaves(mmengine.load("amp.pkl"))
    assert {x.dtype for x in leaves if torch.is_tensor(x) and x.is_floating_point()} <= {torch.float32}

    predictor, dtypes = Predictor(checkpoint, amp=True), []
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    predictor.trained.model.backbone.stages[0].embedding.register_forward_hook(
        lambda *args: dtypes.append(args[2].dtype)
    )
    assert predictor(image, channels="rgb").to_json()
    assert dtypes == [torch.bfloat16]


@pytest.mark.parametrize("name", DEMOS)
def test_channels_last_is_used_only_for_known_segmentation_heads(name):
    (cfg, model), x = build_demo_model(name), torch.randn(2, 3, 64, 96)
    is_segmentor = name in ("ade20k", "cityscapes")
    expected = is_segmentor and model(x)
    model.backbone.execution.backend = "triton"
    configure_for_gpu(cfg, model)
    model.backbone.execution.backend = "torch"
    assert model.data_preprocessor._non_blocking
    assert model.backbone(x)[0].is_contiguous() != is_segmentor
    if is_segmentor:
        torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)


def test_channels_last_is_not_used_for_head_with_compiled_op():
    from mmcv.ops import DeformConv2dPack

    cfg, model = build_demo_model("ade20k")
    model.decode_head.bottleneck.conv = DeformConv2dPack(4, 4, 3)
    model.backbone.execution.backend = "triton"
    configure_for_gpu(cfg, model)
    assert not model.backbone.channels_last_outputs
