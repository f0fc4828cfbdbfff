"""Loading published weights from a directory and from `hf-hub:` names, which a mock serves."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.runner.checkpoint import CheckpointLoader

from mlt_mm import MLT
from mlt_mm.apis.publish import publish
from mlt_mm.checkpoint.layouts import select_by_prefix
from mlt_mm.checkpoint.published import serialize_safetensors
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.selection import resolve_checkpoint
from mlt_mm.cli import export, predict
from mlt_mm.trained import load_trained
from mlt_mm.utils.errors import UsageError

from ..helpers import (
    ON_CPU,
    ROOT,
    TINY,
    TOOLS,
    build_training_config,
    find_free_port,
    read_last_checkpoint,
    read_test_metrics,
    run_program,
    run_test,
    run_train,
)
from ..mock_hub import serve_mock_hub  # noqa: F401  (the `hub` fixture)
from ..released.runs import CLASSES, RUNS, generate_sample, save_image

NAME = "hf-hub:owner/model"
CHECKPOINT = ROOT / "tests/released/format_1.pth"  # of TINY
CLASSIFIER = RUNS["classification"]


def publish_directory(checkpoint=CHECKPOINT, directory="published", **options):
    publish(str(checkpoint), Path(directory), hub=True, **options)
    return directory


def assert_equal_states(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, check_device=False)


def assert_has_weights(model, checkpoint):
    assert_equal_states(model.state_dict(), read_checkpoint(checkpoint)["state_dict"])


def test_revision_selects_commit_and_only_weights_are_downloaded(hub, capsys):
    first_commit = hub.push("owner/model", publish_directory(), branch="refs/pr/1")
    main_commit = hub.push("owner/model", publish_directory(CLASSIFIER.checkpoint, "second"))
    assert resolve_checkpoint(NAME) == f"{NAME}@{main_commit}"
    assert f"Using {NAME}@{main_commit}" in capsys.readouterr().err
    assert resolve_checkpoint(f"{NAME}@refs/pr/1") == f"{NAME}@{first_commit}"

    request_count = len(hub.requests)
    assert_has_weights(load_trained(f"{NAME}@{first_commit}").model, CHECKPOINT)
    assert len(hub.requests) == request_count
    assert load_trained(NAME).classes == CLASSES
    assert hub.list_downloads() == ["model.safetensors"] * 2


def test_offline_node_uses_cache(hub, monkeypatch):
    commit = hub.push("owner/model", publish_directory())
    read_checkpoint(NAME)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert resolve_checkpoint(NAME) == f"{NAME}@{commit}"
    with pytest.raises(
        UsageError, match=r"not in the .* cache.*hf download owner/model --revision v2 --local"
    ):
        read_checkpoint(f"{NAME}@v2")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf-hub:owner/absent", "repository owner/absent does not exist.*hf auth login"),
        (f"{NAME}@v2", "owner/model has no branch, tag or commit v2"),
        (NAME, "has no model.safetensors"),
        *((f"hf-hub:{name}", "is not a name of the form") for name in ("model", "a/b/c", "../b", "a/b@", "")),
    ],
)
def test_invalid_source_is_reported_and_pickle_is_not_downloaded(hub, source, message):
    Path("repository").mkdir()
    shutil.copy(CHECKPOINT, "repository/pytorch_model.bin")
    hub.push("owner/model", "repository")
    with pytest.raises(UsageError, match=message):
        read_checkpoint(source)
    assert hub.list_downloads() == []


def test_pickle_named_as_safetensors_is_rejected_even_if_trusted(hub, monkeypatch):
    Path("repository").mkdir()
    shutil.copy(CHECKPOINT, "repository/model.safetensors")
    hub.push("owner/model", "repository")
    monkeypatch.setenv("MLT_TRUST_CHECKPOINT", str(Path.cwd()))
    for load in (read_checkpoint, CheckpointLoader.load_checkpoint):
        with pytest.raises(UsageError, match="cannot be read as a checkpoint"):
            load(NAME)


def test_work_dir_with_published_file_selects_its_checkpoint():
    publish_directory()
    assert resolve_checkpoint("published") == "published/model.safetensors"
    shutil.copy(CHECKPOINT, "published/epoch_1.pth")
    Path("published/last_checkpoint").write_text("epoch_1.pth")
    assert resolve_checkpoint("published") == "published/epoch_1.pth"


@pytest.mark.parametrize("source", [NAME, "published"])
def test_init_cfg_loads_published_backbone(hub, source):
    hub.push("owner/model", publish_directory(backbone=True))
    settings = {**Config.fromfile("published/config.py").backbone}
    del settings["type"]
    backbone = MLT(**settings, init_cfg=dict(type="Pretrained", checkpoint=source))
    backbone.init_weights()
    expected = select_by_prefix("backbone.", read_checkpoint(CHECKPOINT)["state_dict"])
    assert_equal_states(backbone.state_dict(), expected)


@pytest.mark.parametrize("key", ["load_from", "model.backbone.init_cfg.checkpoint"])
def test_config_sources_are_pinned_to_commit(hub, data, key):
    commit = hub.push("owner/model", publish_directory())
    options = [f"{key}={NAME}", *["model.backbone.init_cfg.type=Pretrained"] * (key != "load_from")]
    cfg = build_training_config(TINY, "--data-root", data["imagenet"], "--cfg-options", *options)
    assert (cfg.load_from or cfg.model.backbone.init_cfg.checkpoint) == f"{NAME}@{commit}"


def list_frozen_training_arguments(data):
    """With frozen stages, the trained backbone still equals the loaded one."""
    options = ["--cfg-options", "model.backbone.frozen_stages=4", "train_cfg.max_epochs=2"]
    return [TINY, "--data-root", data["imagenet"], "--work-dir", "work", "--no-validate", *options]


def assert_trained_from(checkpoint):
    states = (read_last_checkpoint("work")["state_dict"], read_checkpoint(checkpoint)["state_dict"])
    assert_equal_states(*(select_by_prefix("backbone.", state) for state in states))


@pytest.mark.slow
def test_run_resumes_after_branch_moved(hub, data):
    commit = hub.push("owner/model", publish_directory())
    run_train(*list_frozen_training_arguments(data), "--pretrained", NAME)
    (record,) = Path("work").glob("*/vis_data/launch.json")
    assert json.loads(record.read_text())["pretrained_weights"] == [f"{NAME}@{commit}"]

    hub.push("owner/model", publish_directory(CLASSIFIER.checkpoint, "second"))
    hub.requests.clear()
    Path("work/epoch_2.pth").unlink()
    Path("work/last_checkpoint").write_text(str(Path("work/epoch_1.pth").absolute()))
    run_train(*list_frozen_training_arguments(data), "--pretrained", NAME, "--resume")
    assert read_last_checkpoint("work")["meta"]["epoch"] == 2
    assert_trained_from(CHECKPOINT)
    assert hub.requests == []


@pytest.mark.slow
@pytest.mark.parametrize("source", [NAME, "published"])
def test_load_from_takes_published_weights(hub, data, source):
    hub.push("owner/model", publish_directory())
    run_train(*list_frozen_training_arguments(data), f"load_from={source}")
    assert_trained_from(CHECKPOINT)


@pytest.mark.slow
def test_two_ranks_resolve_and_download_once(hub, data):
    hub.push("owner/model", publish_directory())
    arguments = list_frozen_training_arguments(data)
    arguments[1:1] = ["2", "--pretrained", NAME]
    environment = dict(PORT=find_free_port(), **ON_CPU, **hub.environment)
    run_program(TOOLS / "dist_train.sh", *arguments, **environment)
    assert_trained_from(CHECKPOINT)
    assert [method for method, *_ in hub.requests] == ["HEAD", "GET"]


@pytest.mark.parametrize("source", [NAME, "published"])
def test_test_and_predict_commands_match_checkpoint(hub, source):
    hub.push("owner/model", publish_directory(CLASSIFIER.checkpoint))
    CLASSIFIER.write_inputs()
    run_test(source, "--data-root", "data")
    (work_dir,) = Path("work_dirs").glob("*/eval")
    assert read_test_metrics(work_dir) == {"accuracy/top1": pytest.approx(100 / 3)}

    for checkpoint, output_directory in ((source, "actual"), (CLASSIFIER.checkpoint, "expected")):
        predict.main([str(checkpoint), "data/val/moss/14.png", "--out", output_directory, "--no-overlays"])
    actual, expected = (next(Path(name).rglob("*.json")).read_text() for name in ("actual", "expected"))
    assert actual == expected
    assert len(list(Path("published").iterdir())) == 4  # no output would be uploaded with the weights


@pytest.mark.slow
def test_export_command_takes_hub_name(hub):
    onnx = pytest.importorskip("onnx")
    hub.push("owner/model", publish_directory(CLASSIFIER.checkpoint))
    export.main([NAME, "model.onnx"])
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    assert tuple(json.loads(metadata["classes"])) == CLASSES


@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("name", "toolbox", "loader"),
    [
        ("classification", "mmpretrain", "ImageClassificationInferencer"),
        pytest.param("instance_segmentation", "mmdet", "DetInferencer", marks=pytest.mark.slow),
        pytest.param("semantic_segmentation", "mmseg", "MMSegInferencer", marks=pytest.mark.slow),
    ],
)
def test_inferencers_get_weights_and_class_names(name, toolbox, loader):
    checkpoint = RUNS[name].checkpoint
    publish_directory(checkpoint)
    save_image("probe.png", generate_sample(0)[0])
    create_inferencer = getattr(import_module(f"{toolbox}.apis"), loader)
    for source in ("published", "published/model.safetensors"):
        inferencer = create_inferencer("published/config.py", source, device="cpu")
        assert_has_weights(inferencer.model, checkpoint)
    if toolbox == "mmpretrain":
        (result,) = inferencer("probe.png")
        assert result["pred_class"] == CLASSES[result["pred_label"]]
    else:
        inferencer("probe.png", out_dir="output")
        assert tuple(inferencer.visualizer.dataset_meta["classes"]) == CLASSES
        assert Path("output/vis/probe.png").is_file()


def test_toolbox_loader_withholds_stored_config(hub):
    """An inferencer without a config executes `cfg`, and `Runner.resume` executes `config`."""
    code = "open('executed', 'w')"
    meta = dict(cfg=code, config=code, dataset_meta=dict(classes=["cat"]))
    Path("repository").mkdir()
    Path("repository/model.safetensors").write_bytes(serialize_safetensors({"bias": torch.ones(1)}, meta))
    hub.push("owner/model", "repository")
    expected = dict(state_dict={"bias": 1}, meta=dict(dataset_meta=dict(classes=["cat"])))
    assert CheckpointLoader.load_checkpoint(NAME) == expected
    with pytest.raises(UsageError, match="more than plain values"):
        load_trained(NAME)
    assert not Path("executed").exists()
