"""Moving and checking the data paths of a config."""

import pytest
from mmengine import Config

from mlt_mm.data.paths import move_data_root
from mlt_mm.data.validation.paths import check_data_paths

from ..helpers import RECIPES


@pytest.mark.parametrize("name", RECIPES)
def test_move_data_root_moves_every_path(name, data):
    cfg = Config.fromfile(RECIPES[name])
    move_data_root(cfg, str(data[name]))
    assert "'data/" not in cfg.pretty_text
    check_data_paths(cfg, "train", "val", "test")


@pytest.mark.parametrize("new_root", ["/mnt/my coco", "data/coco/2017", "s3://bucket/coco"])
def test_move_data_root_moves_evaluators_and_wrapped_datasets_once(new_root):
    dataset = dict(
        type="CocoDataset", data_root="data/coco/", ann_file="a.json", data_prefix=dict(img="val/")
    )
    metric = dict(type="CocoMetric", ann_file="./data/coco/a.json", outfile_prefix="data/coco/out")
    cfg = Config(
        dict(train_dataloader=dict(dataset=dict(dataset=dict(datasets=[dataset]))), val_evaluator=[metric])
    )
    cfg.test_evaluator = cfg.val_evaluator
    move_data_root(cfg, new_root + "/")
    assert cfg.train_dataloader.dataset.dataset.datasets == [{**dataset, "data_root": new_root}]
    assert cfg.val_evaluator == cfg.test_evaluator == [{**metric, "ann_file": f"{new_root}/a.json"}]


def test_move_data_root_moves_paths_of_dataset_without_root():
    dataset = dict(
        ann_file="data/pets/train.txt", data_prefix="data/pets/images", metainfo=dict(name="data/pets")
    )
    cfg = Config(dict(data_root="data/pets", train_dataloader=dict(dataset=dataset)))
    move_data_root(cfg, "/new")
    assert cfg.train_dataloader.dataset == {
        **dataset,
        "ann_file": "/new/train.txt",
        "data_prefix": "/new/images",
    }


def test_move_data_root_rejects_several_roots():
    cfg = Config(
        dict(train_dataloader=dict(dataset=dict(datasets=[dict(data_root="a"), dict(data_root="b")])))
    )
    with pytest.raises(ValueError, match=r"reads several: \['a', 'b'\]"):
        move_data_root(cfg, "/new")


@pytest.mark.parametrize(
    ("name", "missing"),
    [("imagenet", "val"), ("coco", "annotations/instances_val2017.json"), ("cityscapes", "gtFine/val")],
)
def test_check_data_paths_names_missing_path(name, missing, tmp_path):
    cfg = Config.fromfile(RECIPES[name])
    move_data_root(cfg, str(tmp_path))
    (tmp_path / "gtFine/val").mkdir(parents=True)  # an empty directory counts as missing
    with pytest.raises(ValueError, match=f"(?s){tmp_path / missing}\n.*--data-root"):
        check_data_paths(cfg, "train", "val")
