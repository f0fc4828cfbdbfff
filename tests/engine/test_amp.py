from types import SimpleNamespace

import pytest
import torch
from mmengine import Config

from mlt_mm.engine.optim import amp
from mlt_mm.engine.runner import build_runner

from ..helpers import DEMOS, build_training_config, read_logged_values
from .helpers import mark_slow_after_first


@pytest.mark.parametrize(("major", "wrapper"), [(7, "AmpOptimWrapper"), (8, "MLTBFloat16OptimWrapper")])
def test_amp_uses_scaled_float16_before_ampere(major, wrapper, monkeypatch):
    monkeypatch.setattr(amp, "get_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    cfg = Config(dict(optim_wrapper=dict(type="OptimWrapper")))
    amp.enable_amp_training(cfg)
    assert cfg.optim_wrapper.type == wrapper


def test_amp_falls_back_to_float32_on_cpu_without_bfloat16(monkeypatch, capsys):
    monkeypatch.setattr(amp, "get_device", lambda: "cpu")
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False, raising=False)
    cfg = Config(dict(optim_wrapper=dict(type="MLTBFloat16OptimWrapper")))
    amp.enable_amp_training(cfg)
    assert not amp.is_mixed_precision(cfg)
    assert "trains in float32" in capsys.readouterr().out


@pytest.mark.parametrize("name", mark_slow_after_first(DEMOS))
def test_amp_trains_in_half_precision_and_validates_in_float32(name, data, tmp_path, monkeypatch):
    monkeypatch.setattr(amp, "has_bfloat16", lambda *_: True)
    args = [DEMOS[name], "--data-root", data[name], "--pretrained", "none", "--work-dir", ".", "--amp"]
    if name == "coco":  # as with many boxes, where mmcv's NMS takes a path that is strict about dtypes
        args += ["--cfg-options", "model.train_cfg.rpn_proposal.nms.split_thr=1"]
    runner = build_runner(build_training_config(*args, "--smoke-test"))
    element_sizes, box_dtypes = set(), set()
    layer = runner.model.backbone.stages[0].blocks[0].ffn
    layer.register_forward_hook(
        lambda module, _, out: element_sizes.add((module.training, out.element_size()))
    )
    if name == "coco":
        roi_head = runner.model.roi_head
        for align in (*roi_head.bbox_roi_extractor.roi_layers, *roi_head.mask_roi_extractor.roi_layers):
            align.register_forward_pre_hook(lambda _, args: box_dtypes.add(args[1].dtype))
    runner.train()

    assert element_sizes == {(True, 2), (False, 4)}
    assert box_dtypes == ({torch.float32} if name == "coco" else set())
    losses = torch.tensor(read_logged_values(tmp_path / "smoke-test", "loss"))
    assert len(losses) == 3
    assert losses.isfinite().all()
