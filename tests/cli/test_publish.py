"""The publish command."""

import hashlib
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from mmengine import Config

from mlt_mm import MLT
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.cli.publish import main

from ..helpers import (
    DEMOS,
    ROOT,
    TINY,
    TOOLS,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_program,
    run_test,
    run_train,
    write_config,
)

CHECKPOINT = ROOT / "tests/released/format_0.pth"


def run_publish(checkpoint, name, *flags):
    main([str(checkpoint), name, *map(str, flags)])
    (file,) = Path().glob(f"{name}-*.safetensors")
    return file


@pytest.mark.slow
@pytest.mark.parametrize("name", ["imagenet", "coco", "ade20k"])
def test_published_files_reproduce_validation_metrics(name, data, trained):
    file = run_publish(get_last_checkpoint_path(trained(name)), "out/model")
    run_test(file.with_suffix(".py"), file, "--data-root", data[name], "--work-dir", "test")
    result = read_test_metrics(Path("test"))
    assert result
    assert result == {metric: read_logged_values(trained(name), metric)[-1] for metric in result}

    torch.testing.assert_close(
        safetensors.torch.load_file(file), dict(read_last_checkpoint(trained(name))["state_dict"])
    )
    classes = read_checkpoint(file)["meta"]["dataset_meta"]["classes"]
    assert tuple(classes) == Config.fromfile(DEMOS[name]).classes
    assert str(data[name].parents[1]).encode() not in file.read_bytes() + file.with_suffix(".py").read_bytes()


def test_publish_removes_credentials_and_paths():
    backend = dict(type="WandbVisBackend", init_kwargs=dict(entity="private"))
    storage = dict(dataset=dict(backend_args=dict(key="private"), ann_file="/private/list.txt"))
    config = write_config(TINY, visualizer=dict(vis_backends=[backend]), train_dataloader=storage)
    file = run_publish(CHECKPOINT, "out", "--config", config)
    assert b"private" not in file.read_bytes() + file.with_suffix(".py").read_bytes()


@pytest.mark.slow
def test_published_hash_is_reproducible_across_processes():
    output = run_program(sys.executable, TOOLS / "publish.py", CHECKPOINT, "first.pth").stdout
    file = run_publish(CHECKPOINT, "second")
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    assert f"Weights: first-{digest[:8]}.safetensors" in output
    assert f"SHA-256: {digest}" in output


def test_published_hash_is_printed_and_verified_on_load(capsys):
    file = run_publish(CHECKPOINT, "model")
    assert f"SHA-256: {hashlib.sha256(file.read_bytes()).hexdigest()}" in capsys.readouterr().out
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match="damaged: its tensors do not have the hash"):
        read_checkpoint(file)


def test_publish_backbone_writes_config_and_ema_or_raw_weights(data):
    job = ["--data-root", data["imagenet"], "--no-validate", "--cfg-options", "train_cfg.max_epochs=1"]
    run_train(TINY, *job, "--work-dir", "plain")
    run_train(write_config(TINY, custom_hooks=[dict(type="EMAHook")]), *job, "--work-dir", "averaged")

    def load_backbone_state(file):
        settings = Config.fromfile(file.with_suffix(".py")).backbone
        assert settings.pop("type") == "MLT"
        model = MLT(**settings, init_cfg=dict(type="Pretrained", checkpoint=file))
        model.init_weights()
        assert safetensors.torch.load_file(file).keys() == model.state_dict().keys()
        return {f"backbone.{key}": value for key, value in model.state_dict().items()}

    expected = {name: read_last_checkpoint(name)["state_dict"] for name in ("plain", "averaged")}
    for work_dir, flags in [("plain", ["--weights", "raw"]), ("averaged", [])]:
        state = load_backbone_state(
            run_publish(get_last_checkpoint_path(Path("averaged")), f"out/{work_dir}", "--backbone", *flags)
        )
        torch.testing.assert_close(state, {key: expected[work_dir][key] for key in state})
    assert not torch.equal(expected["plain"]["head.fc.bias"], expected["averaged"]["head.fc.bias"])


def test_publish_rejects_invalid_input():
    state = read_checkpoint(CHECKPOINT)["state_dict"]
    torch.save(state, "bare.pth")
    torch.save({**state, "head.fc.bias": torch.tensor(torch.nan)}, "nan.pth")
    for args, message in [
        ([CHECKPOINT, "out", "--weights", "ema"], "has no ema weights"),
        (["bare.pth", "out"], "without its config.*--config"),
        (["nan.pth", "out"], r"NaN in head\.fc\.bias"),
        ([CHECKPOINT, "."], "is a directory"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_publish(*args)
    file = run_publish("bare.pth", "out", "--config", TINY)
    assert Config.fromfile(file.with_suffix(".py")).model.neck.in_channels == 16
