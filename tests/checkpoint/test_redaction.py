"""Redaction of private paths and names in published checkpoints."""

import shutil
from pathlib import Path

import pytest
import torch
from mmengine import Config

from mlt_mm.apis.publish import publish
from mlt_mm.apis.redaction import sanitize_config
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import format_config, read_stored_config
from mlt_mm.cli.publish import main

from ..helpers import read_test_metrics, run_test
from ..released.runs import RUNS
from .test_released_runs import RECORDED


@pytest.mark.parametrize(
    "path", ["/secret/x", "secret/x", "../secret/x", "~/secret/x", "data/secret/x", "s3://secret/x?k=secret"]
)
def test_publish_removes_paths_from_config_and_meta(path):
    checkpoint = read_checkpoint(RUNS["teacher"].checkpoint)
    config = read_stored_config(checkpoint, "")
    config["default_hooks"]["teacher"]["teacher"] = dict(name=path, weights="secret.pth")
    config["train_dataloader"]["dataset"].update(data_root="data/own", ann_file="../secret/x", classes=path)
    config["val_dataloader"]["dataset"].update(data_root="data/own", metainfo=dict(source=path))
    config["test_dataloader"]["dataset"].update(data_root=None, data_prefix=dict(img_path=path))
    config["val_evaluator"].update(ann_file=path)
    config.update(helper=[(path,)], load_from=path, work_dir="secret")
    config["model"].update(pretrained=path)
    checkpoint["meta"].update(cfg=format_config(config), teacher=dict(name=path))
    checkpoint["meta"]["dataset_meta"].update(files=[path], nested=dict(file=Path(path)))
    torch.save(checkpoint, "secret.pth")
    result = publish("secret.pth", Path("out"))
    assert b"secret" not in result.weights.read_bytes() + result.config.read_bytes()


def test_sanitize_config_preserves_layout_class_names_and_metric_names():
    def create_config(root, prefix):
        dataset = dict(
            data_root=root,
            ann_file="annotations/val.json",
            data_prefix=dict(img="images/val/", seg=prefix),
            metainfo=dict(classes=("cat/dog", "/m/01g317")),
        )
        return dict(
            test_dataloader=dict(dataset=dict(type="RepeatDataset", dataset=dataset)),
            test_evaluator=dict(ann_file=f"{root}/annotations/val.json"),
            hooks=[dict(save_best=["coco/segm_mAP"]), dict(monitor="accuracy/top1")],
        )

    assert sanitize_config(create_config("/own", "/own/masks/val")) == create_config("data", "masks/val")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("facebook/dinov2-small", "facebook/dinov2-small"),
        ("resnet50.a1_in1k", "resnet50.a1_in1k"),
        ("client_model", "PRIVATE_TEACHER"),
        ("client/model", "PRIVATE_TEACHER"),
    ],
)
def test_sanitize_config_preserves_only_public_teacher_names(name, expected):
    config = sanitize_config(dict(model=dict(teacher=dict(name=name, weights=None))))
    assert config["model"]["teacher"] == dict(name=expected)


@pytest.mark.parametrize("name", ["teacher", "instance_segmentation", "semantic_segmentation"])
def test_published_files_reproduce_recorded_scores(name):
    run = RUNS[name]
    run.write_dataset()
    result = publish(str(run.checkpoint), Path("out"))
    run_test(result.config, result.weights, "--work-dir", "test")
    actual, expected = read_test_metrics(Path("test")), RECORDED[name]["scores"]
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=0.05, nan_ok=True)
    assert Config.fromfile(result.config).test_dataloader.dataset.data_root == "data"


def test_publish_preserves_unknown_dataset_meta_keys():
    checkpoint = read_checkpoint(RUNS["classification"].checkpoint)
    checkpoint["meta"]["dataset_meta"].update(scaling=dict(range=(0, 4095)), label_map={1: 0})
    torch.save(checkpoint, "edited.pth")
    dataset_meta = read_checkpoint(publish("edited.pth", Path("out")).weights)["meta"]["dataset_meta"]
    assert dataset_meta["scaling"] == dict(range=[0, 4095]) and "label_map" not in dataset_meta


def test_publish_follows_output_policy():
    source = shutil.copy(RUNS["classification"].checkpoint, "source.pth")
    result = publish(source, Path("out"))
    result.weights.unlink()
    result.config.write_text("edited = True")
    with pytest.raises(SystemExit, match=r"out-\w+\.py already exists.*--overwrite"):
        main([source, "out"])
    assert result.config.read_text() == "edited = True" and not result.weights.exists()
    main([source, "out", "--overwrite"])
    assert "model" in Config.fromfile(result.config)
    result.weights.unlink()
    result.weights.symlink_to(source)
    with pytest.raises(SystemExit, match="is an input"):
        main([source, "out", "--overwrite"])
