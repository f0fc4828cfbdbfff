"""Class names of checkpoints that were trained on the toolboxes' stock datasets."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from mmdet.datasets import CocoDataset
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope
from mmpretrain.datasets import CustomDataset

from mlt_mm.apis.publish import publish
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import format_config, read_stored_config
from mlt_mm.data import coco
from mlt_mm.data.validation.labels import check_checkpoint_labels
from mlt_mm.trained import get_dataset_meta, load_trained
from mlt_mm.utils.errors import UsageError

from ..helpers import ROOT

CLASSES = ("slate", "amber", "teal", "moss")


def create_class_directories(names):
    for name in names:
        Path("data/train", name).mkdir(parents=True)
        Path("data/train", name, "0.jpg").touch()
    return dict(data_root="data", data_prefix="train", classes=CLASSES)


def save_stock_classifier(arguments, dataset_type="CustomDataset", classes=CLASSES):
    checkpoint = read_checkpoint(ROOT / "tests/released/format_0.pth")
    config = read_stored_config(checkpoint, "")
    for split in ("train", "val", "test"):
        config[f"{split}_dataloader"]["dataset"] = dict(type=dataset_type, **arguments)
    meta = dict(cfg=format_config(config), dataset_meta=dict(classes=classes))
    torch.save(dict(state_dict=checkpoint["state_dict"], meta=meta), "stock.pth")
    return config


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (CLASSES, ("amber", "moss", "slate", "teal")),
        (("Slate", "amber", "Teal", "moss"), ("slate", "teal", "amber", "moss")),
        (("n01", "n02", "n03", "n04"), CLASSES),
    ],
)
def test_class_order_matches_stock_dataset(directories, expected):
    arguments = create_class_directories(directories)
    save_stock_classifier(arguments)
    assert load_trained("stock.pth").classes == expected
    stock_labels = CustomDataset(**arguments).folder_to_idx
    assert [expected[stock_labels[directory]] for directory in directories] == list(CLASSES)


def test_unknown_class_order_requires_config():
    config = save_stock_classifier(create_class_directories(CLASSES))
    shutil.move("data", "moved")
    with pytest.raises(
        UsageError, match=r"stock\.pth .* sorted order of the directories in data/train.*--config"
    ):
        load_trained("stock.pth")
    assert load_trained("stock.pth", Config({**config, "labels_by_name": True})).classes == CLASSES
    config["train_dataloader"]["dataset"]["data_root"] = "moved"
    assert load_trained("stock.pth", Config(config)).classes == tuple(sorted(CLASSES))


@pytest.mark.parametrize(
    ("dataset_type", "arguments", "classes"),
    [
        ("CustomDataset", dict(ann_file="train.txt", classes=CLASSES), CLASSES),
        ("CustomDataset", dict(data_prefix="train", classes=sorted(CLASSES)), tuple(sorted(CLASSES))),
        ("ImageNet", dict(data_root="data", split="train"), CLASSES),
        ("ImageNet", dict(data_root="data", split="train", classes=CLASSES), CLASSES),
    ],
)
def test_unambiguous_checkpoint_needs_no_data(dataset_type, arguments, classes):
    save_stock_classifier(arguments, dataset_type, classes)
    assert load_trained("stock.pth").classes == classes


def test_publish_preserves_class_order():
    save_stock_classifier(create_class_directories(CLASSES))
    publication = publish("stock.pth", Path("model"))
    init_default_scope("mmpretrain")
    dataset = DATASETS.build(Config.fromfile(publication.config).test_dataloader.dataset)
    shutil.rmtree("data")
    assert load_trained(publication.weights).classes == tuple(dataset.CLASSES) == tuple(sorted(CLASSES))


def create_stock_detector(ann_file, classes):
    dataset = dict(type="CocoDataset", ann_file=str(ann_file), metainfo=dict(classes=classes))
    config = dict(train_dataloader=dict(dataset=dataset))
    return dict(meta=dict(cfg=format_config(config), dataset_meta=dict(classes=classes)))


def test_detector_class_order_matches_training_file(data):
    classes, ann_file = ("stop sign", "person", "car"), data["coco"] / "annotations/instances_train2017.json"
    stock = CocoDataset(ann_file=str(ann_file), data_prefix=dict(img=""), metainfo=dict(classes=classes))
    content = json.loads(ann_file.read_text())
    names = {category["id"]: category["name"] for category in content["categories"]}
    checkpoint = create_stock_detector(ann_file, classes)
    assert (
        get_dataset_meta(checkpoint, "", None)["classes"] == tuple(map(names.get, stock.cat_ids)) != classes
    )

    # A val file in the config's order does not show the mismatch.
    content["categories"].sort(key=lambda category: (*classes, category["name"]).index(category["name"]))
    Path("val.json").write_text(json.dumps(content))
    val = coco.CocoDataset(ann_file="val.json", data_prefix=dict(img=""), metainfo=dict(classes=classes))
    with pytest.raises(UsageError, match=r"training data of stock\.pth has the classes 'person', 'car'"):
        check_checkpoint_labels(Config(), checkpoint["meta"], val, "stock.pth")


def test_detector_requires_training_file_unless_official_coco():
    classes = ("person", "car")
    assert (
        get_dataset_meta(create_stock_detector("instances_train2017.json", classes), "", None)["classes"]
        == classes
    )
    with pytest.raises(UsageError, match=r"order of the categories in custom\.json"):
        get_dataset_meta(create_stock_detector("custom.json", classes), "stock.pth", None)
