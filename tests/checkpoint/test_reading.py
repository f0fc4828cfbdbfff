import argparse
import collections
import contextlib
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.logging import HistoryBuffer

from mlt_mm import MLT
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.cli import publish

from ..helpers import ROOT, SMALL, TINY, read_last_checkpoint, run_test, run_train, write_config

CHECKPOINT = ROOT / "tests/released/format_0.pth"


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture
def unrestricted_torch_load(monkeypatch):
    """Make `torch.load` unpickle anything by default, as before torch 2.6."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


@pytest.mark.parametrize(
    "loader", ["init_cfg", "--pretrained", "--resume", "load_from", "the head's init_cfg", "test", "publish"]
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_loaders_reject_unsafe_pickle(loader, is_zip, data, unrestricted_torch_load):
    torch.save(
        {**read_checkpoint(CHECKPOINT), "x": Payload()}, "my file.pth", _use_new_zipfile_serialization=is_zip
    )
    init_cfg = dict(type="Pretrained", checkpoint="my file.pth")
    arguments = ["--data-root", data["imagenet"], "--work-dir", "run"]
    loaders = {
        "init_cfg": MLT(init_cfg=init_cfg, **SMALL).init_weights,
        "load_from": lambda: run_train(write_config(TINY, load_from="my file.pth"), *arguments),
        "the head's init_cfg": lambda: run_train(
            write_config(TINY, model=dict(head=dict(init_cfg=[init_cfg]))), *arguments
        ),
        "test": lambda: run_test(TINY, "my file.pth", *arguments),
        "publish": lambda: publish.main(["my file.pth", "out"]),
    }
    message = r"(?s)my file\.pth was not opened.*mkdir.*export MLT_TRUST_CHECKPOINT='my file\.pth'"
    with pytest.raises((SystemExit, ValueError), match=message):
        loaders.get(loader, lambda: run_train(TINY, *arguments, loader, "my file.pth"))()
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("trusted_path", "is_loaded"),
    [("files/a.pth", True), ("files", True), ("files/b.pth", False), ("", False)],
)
def test_trust_variable_covers_only_named_path(trusted_path, is_loaded, monkeypatch):
    Path("files").mkdir()
    torch.save({"x": Payload()}, "files/a.pth")
    monkeypatch.setenv("MLT_TRUST_CHECKPOINT", trusted_path)
    with contextlib.suppress(ValueError):
        read_checkpoint("files/a.pth")
    assert Path("ran").exists() == is_loaded


def test_stored_config_is_never_executed(data):
    checkpoint = read_checkpoint(CHECKPOINT)
    program = "gpu_ids = __import__('os').mkdir('ran')"
    checkpoint["meta"].update(config=program, cfg=program)
    torch.save(checkpoint, "unsafe.pth")
    run_train(TINY, "--data-root", data["imagenet"], "--work-dir", "run", "--resume", "unsafe.pth")
    with pytest.raises(SystemExit, match=r"more than plain values.*--config"):
        publish.main(["unsafe.pth", "out"])
    assert (read_last_checkpoint("run")["meta"]["iter"], Path("ran").exists()) == (12, False)


def test_read_checkpoint_rejects_torchscript():
    torch.save({}, "script.pth")
    with zipfile.ZipFile("script.pth", "a") as archive:
        archive.writestr("script/constants.pkl", pickle.dumps(()))
    with pytest.raises(ValueError, match=r"script\.pth was not opened.*TorchScript"):
        read_checkpoint("script.pth")


@pytest.mark.parametrize(
    "stream",
    [
        b"c__builtin__\ngetattr\n(cargparse\nNamespace\nV__init__\ntR.",
        b"cargparse\nNamespace\n(N(Vunsafe\nI1\ndtb.",  # sets an attribute of the class
        b"cnumpy\nndarray\n((I1\ntVO\nC\x08AAAAAAAAtR.",  # an array of pointers
        b"ctorch.storage\n_load_from_bytes\n.",
    ],
)
def test_read_checkpoint_rejects_misuse_of_allowed_types(stream):
    torch.save({}, "valid.pth")
    with zipfile.ZipFile("valid.pth") as valid, zipfile.ZipFile("unsafe.pth", "w") as unsafe:
        for name in valid.namelist():
            unsafe.writestr(name, stream if name.endswith("data.pkl") else valid.read(name))
    with pytest.raises(ValueError, match=r"(?s)unsafe\.pth (was not opened|.*(Rejected|not callable))"):
        read_checkpoint("unsafe.pth")
    assert not hasattr(argparse.Namespace, "unsafe")


@pytest.mark.parametrize("protocol", [2, 4])
def test_read_checkpoint_loads_common_training_state(protocol):
    plain = dict(
        args=argparse.Namespace(out=Path("run"), lr=0.1),
        milestones=collections.Counter([8, 11]),
        cfg=ConfigDict(size=(1, 2)),
        others=[{1}, b"\xff", range(3), np.float32(0.5), np.str_("cat"), torch.Size([2]), torch.bfloat16],
    )
    arrays = dict(
        log=HistoryBuffer([1.0, 3.0], [1, 1]),
        ids=np.eye(2),
        weight=torch.nn.Parameter(torch.ones(2).bfloat16()),
    )
    torch.save({**plain, **arrays}, "c.pth", pickle_protocol=protocol)
    loaded = read_checkpoint("c.pth")
    assert {key: loaded[key] for key in plain} == plain
    assert (loaded["log"].mean(), loaded["ids"].trace(), loaded["weight"].sum()) == (2, 2, 2)


def test_read_checkpoint_rejects_newer_format():
    torch.save({"meta": {"mlt_format": 2}}, "new.pth")
    with pytest.raises(ValueError, match=r"new\.pth has format version 2.*Upgrade"):
        read_checkpoint("new.pth")
