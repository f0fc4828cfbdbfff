import io
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mmengine.runner.checkpoint import CheckpointLoader

from mlt_mm.apis.publish import publish
from mlt_mm.checkpoint.reading import read_checkpoint, use_safe_loading
from mlt_mm.trained import load_trained

from ..helpers import run_test, run_train
from ..released.runs import RUNS

RUN = RUNS["classification"]
CONTENT = {"weight": torch.arange(9.0), "empty": torch.zeros(0), "meta": {"classes": ("cat", "dog")}}


def write_damaged_copy(source, target):
    """Flip one bit of a weight, which `torch.load` does not notice."""
    content = bytearray(Path(source).read_bytes())
    content[content.index(read_checkpoint(source)["state_dict"]["head.fc.weight"].numpy().tobytes())] ^= 1
    Path(target).write_bytes(content)
    return str(target)


def create_timm_model(**options):
    import_module("mlt_mm.timm")
    return import_module("timm").create_model("mlt", **options)


def load_stream(file):
    with use_safe_loading():  # as mmengine's loaders for object stores do
        return torch.load(io.BytesIO(Path(file).read_bytes()))


READERS = {
    "--pretrained": lambda file: run_train(*RUN.train_arguments, "--pretrained", file),
    "--resume": lambda file: run_train(*RUN.train_arguments, "--resume", file),
    "load_from": lambda file: run_train(*RUN.train_arguments, "--cfg-options", f"load_from={file}"),
    "--teacher-weights": lambda file: run_train(
        *RUN.train_arguments, "--teacher", "resnet18", "--teacher-weights", file
    ),
    "test": lambda file: run_test(RUN.config, file, "--data-root", "data"),
    "load_trained": load_trained,
    "publish": lambda file: publish(file, Path("out")),
    "timm checkpoint_path": lambda file: create_timm_model(checkpoint_path=file),
    "timm overlay": lambda file: create_timm_model(pretrained=True, pretrained_cfg_overlay=dict(file=file)),
    "mmengine": CheckpointLoader.load_checkpoint,
    "stream": load_stream,
}


@pytest.mark.parametrize("reader", READERS)
def test_readers_reject_failing_crc(reader, monkeypatch):
    monkeypatch.setenv("MLT_TRUST_CHECKPOINT", ".")  # trust does not skip the check
    RUN.write_inputs()
    with pytest.raises((SystemExit, ValueError), match=r"(bad\.pth|downloaded file) is damaged.*CRC-32"):
        READERS[reader](write_damaged_copy(RUN.checkpoint, "bad.pth"))


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_flipped_bit_is_rejected_or_has_no_effect(data):
    torch.save(CONTENT, "file.pth")
    content = bytearray(Path("file.pth").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    Path("file.pth").write_bytes(content)
    try:
        loaded = read_checkpoint("file.pth")
    except ValueError as error:
        assert "file.pth" in str(error)
    else:
        assert repr(loaded) == repr(CONTENT)


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="torch always writes CRCs")
def test_archive_saved_without_crcs_loads():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(CONTENT, "file.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert repr(read_checkpoint("file.pth")) == repr(CONTENT)


def test_damaged_published_weights_are_rejected():
    weights = publish(str(RUN.checkpoint), Path("out")).weights
    with pytest.raises(ValueError, match="damaged: its tensors"):
        create_timm_model(checkpoint_path=write_damaged_copy(weights, "bad.safetensors"))
    weights.write_bytes(weights.read_bytes().replace(b"123.675", b"133.675"))
    with pytest.raises(ValueError, match="damaged: its header"):
        read_checkpoint(weights)
