"""The loaders of torch, timm and the toolboxes open this package's checkpoints."""

import pickletools
import zipfile
from collections import Counter, OrderedDict
from importlib import import_module
from pathlib import Path

import pytest
import torch
from mmengine import ConfigDict

from mlt_mm.checkpoint.plain import to_plain_containers
from mlt_mm.checkpoint.reading import read_checkpoint

from ..helpers import run_train
from ..released.runs import CLASSES, RUNS, generate_sample, save_image

pytestmark = pytest.mark.every_stack


def list_pickled_globals(file):
    with zipfile.ZipFile(file) as archive:
        (pickle_name,) = [name for name in archive.namelist() if name.endswith("data.pkl")]
        operations = pickletools.genops(archive.read(pickle_name))
    return {argument.split()[1] for opcode, argument, _ in operations if opcode.name == "GLOBAL"}


def assert_has_weights(model, checkpoint):
    expected = dict(read_checkpoint(checkpoint)["state_dict"])
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    ("name", "toolbox", "loader"),
    [
        ("classification", "mmpretrain", "ImageClassificationInferencer"),
        ("classification", "mmpretrain", "init_model"),
        pytest.param("instance_segmentation", "mmdet", "DetInferencer", marks=pytest.mark.slow),
        ("instance_segmentation", "mmdet", "init_detector"),
        pytest.param("semantic_segmentation", "mmseg", "MMSegInferencer", marks=pytest.mark.slow),
        ("semantic_segmentation", "mmseg", "init_model"),
    ],
)
def test_toolboxes_load_released_template_checkpoints(name, toolbox, loader):
    checkpoint = str(RUNS[name].checkpoint)
    assert "ConfigDict" in list_pickled_globals(checkpoint)
    Path("config.py").write_text(read_checkpoint(checkpoint)["meta"]["cfg"])
    model = getattr(import_module(f"{toolbox}.apis"), loader)("config.py", checkpoint, device="cpu")
    if loader.endswith("Inferencer"):
        save_image("probe.png", generate_sample(0)[0])
        assert model("probe.png")
        model = model.model
    assert_has_weights(model, checkpoint)
    dataset_meta = model._dataset_meta if toolbox == "mmpretrain" else model.dataset_meta
    assert tuple(dataset_meta["classes"]) == CLASSES


def test_timm_checkpoint_path_loads_released_template_checkpoint():
    timm = pytest.importorskip("timm")
    import_module("mlt_mm.timm")
    checkpoint = RUNS["classification"].checkpoint
    settings = dict(arch=dict(widths=(8, 8, 16, 16), depths=(1,) * 4), pool_sizes=((1, 2), (1,), (1,), (1,)))
    assert_has_weights(
        timm.create_model("mlt", checkpoint_path=checkpoint, num_classes=3, **settings), checkpoint
    )


@pytest.mark.parametrize("is_resumed", [False, True])
def test_new_checkpoints_contain_only_plain_containers(is_resumed):
    run = RUNS["classification"]
    run.write_inputs()
    run_train(*run.train_arguments, "--work-dir", "work", *(["--resume", run.checkpoint] * is_resumed))
    files = sorted(Path("work").glob("*.pth"))
    assert len(files) == 3 or is_resumed  # two epochs and the best
    assert files and not any("ConfigDict" in list_pickled_globals(file) for file in files)


def test_conversion_keeps_state_dict_metadata_and_counters():
    state = OrderedDict(weight=torch.ones(1))
    state._metadata = {"": {"version": 2}}
    nested = [(ConfigDict(size=dict(file=Path("a"))),)]
    converted = to_plain_containers(dict(state=state, milestones=Counter([8]), nested=nested))
    assert converted["state"]._metadata == state._metadata and converted["state"]["weight"] is state["weight"]
    assert converted["milestones"][9] == 0
    assert repr(converted["nested"]) == "[({'size': {'file': 'a'}},)]"
    assert type(converted["nested"][0][0]["size"]) is dict and type(nested[0][0]) is ConfigDict
