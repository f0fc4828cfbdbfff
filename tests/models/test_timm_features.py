"""`--backbone TIMM_NAME`: a timm model in place of MLT."""

from pathlib import Path

import pytest
import timm
import torch
from mmengine.registry import MODELS
from safetensors.torch import save_file

from mlt_mm.checkpoint.layouts import select_by_prefix
from mlt_mm.models.timm_features import MLTTimmBackbone
from mlt_mm.trained import load_trained
from mlt_mm.utils.errors import UsageError

from ..helpers import (
    build_training_config,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_test,
    run_train,
)
from ..templates.layouts import STUFF, write_class_directories, write_coco_export, write_image_mask_pairs

NAME = "test_resnet"  # one of timm's tiny models, whose mean and std are 0.5


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    """Replace timm's download with generated weights. Return the requested repositories."""
    repositories = []

    def generate_weights(repository, **options):
        repositories.append(repository)
        return create_classifier().state_dict()

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", generate_weights)
    return repositories


def create_classifier(name=NAME, **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return timm.create_model(name, **options).eval()


def load_file(architecture, classifier):
    save_file(classifier.state_dict(), "weights.safetensors")
    backbone = MLTTimmBackbone(
        architecture, init_cfg=dict(type="Pretrained", checkpoint="weights.safetensors")
    )
    backbone.init_weights()
    return backbone.eval()


@pytest.mark.parametrize("name", [NAME, "test_efficientnet", "test_convnext"])
def test_feature_maps_equal_those_of_the_classifier(name):
    classifier, images = create_classifier(name), torch.randn(1, 3, 64, 96)
    expected = classifier.forward_intermediates(images, 4, intermediates_only=True)
    torch.testing.assert_close(load_file(name, classifier)(images), tuple(expected))


@pytest.mark.parametrize(("name", "layers"), [(NAME, (2, 1, 1, 1)), ("resnet18", (1, 1, 1, 1))])
def test_file_of_another_depth_is_rejected(name, layers):
    with pytest.raises(UsageError, match=rf"do not match {name}.*layer1\.1"):
        load_file(name, create_classifier(name, layers=layers))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet_18", "Did you mean resnet18"),
        ("resnet18.a1", r"unknown pretrained tag.*resnet18\.a1_in1k"),
        ("hf-hub:owner/model", "has no model"),
        ("test_vit", r"strides \[16, 16, 16\], and this config needs \[32\]"),
        ("test_mambaout", "does not return NCHW feature maps"),
    ],
)
def test_unsuitable_model_fails_before_any_download(name, message, downloads):
    with pytest.raises(UsageError, match=message):
        build_training_config("classification", "--data-root", "missing", "--backbone", name)
    assert not downloads


@pytest.mark.parametrize(
    ("template", "write_dataset", "options"),
    [
        ("object_detection", lambda data: write_coco_export(data, "COCO"), []),
        ("instance_segmentation", lambda data: write_coco_export(data, "COCO"), []),
        ("semantic_segmentation", write_image_mask_pairs, ["--classes", *STUFF]),
    ],
)
def test_neck_and_normalization_follow_the_backbone(template, write_dataset, options, data, downloads):
    arguments = ["--data-root", write_dataset(data), "--backbone", NAME, "--pretrained", "none", *options]
    model = build_training_config(template, *arguments).model
    feature_maps = MODELS.build(model.backbone)(torch.zeros(2, 3, 64, 64))
    assert model.neck.in_channels == [feature_map.shape[1] for feature_map in feature_maps]
    assert model.data_preprocessor.mean == model.data_preprocessor.std == [127.5] * 3
    assert not downloads


@pytest.mark.slow
def test_backbone_downloads_only_for_a_new_run(data, downloads):
    loaders = [f"{split}_dataloader.num_workers=0" for split in ("train", "val", "test")]
    options = ["--data-root", write_class_directories(data), "--cfg-options", *loaders]
    job = ["classification", "--work-dir", "run", "--epochs", 1, "--lr", 1e-9, *options]
    run_train(*job, "--backbone", NAME)
    assert set(downloads) == {f"timm/{NAME}.r160_in1k"}
    checkpoint = read_last_checkpoint("run")
    weights = select_by_prefix("backbone.network.", checkpoint["state_dict"])
    torch.testing.assert_close(weights["conv1.0.weight"], create_classifier().conv1[0].weight)

    downloads.clear()
    run_train(*job, "--resume")
    run_train(*job, "--resume", "--backbone", NAME)
    (score,) = read_logged_values(Path("run"), "accuracy/top1")
    for name, sources in dict(
        template=["classification", get_last_checkpoint_path(Path("run"))], stored=["run"]
    ).items():
        run_test(*sources, "--work-dir", name, *options)
        assert read_test_metrics(Path(name))["accuracy/top1"] == score
    assert load_trained("run").model.data_preprocessor.std.flatten().tolist() == [127.5] * 3
    assert not downloads

    for replacement, message in (("hf-hub:owner/model", "could run code"), ("other", "has no model")):
        text = checkpoint["meta"]["cfg"].replace(f"architecture='{NAME}'", f"architecture='{replacement}'")
        torch.save({"state_dict": checkpoint["state_dict"], "meta": {"cfg": text}}, "edited.pth")
        with pytest.raises(UsageError, match=message):
            load_trained("edited.pth")
