"""A dumped config gives mmengine's stock Runner the data and metrics that the run had."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from mmdet.apis import DetInferencer
from mmengine import dump, load
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope
from mmengine.runner import Runner
from mmpretrain.apis import ImageClassificationInferencer
from mmseg.apis import MMSegInferencer
from PIL import Image

from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import read_stored_config
from mlt_mm.tasks import get_task

from ..helpers import (
    DEMOS,
    TINY,
    build_training_config,
    create_exif,
    reset_mmengine_state,
    run_train,
    write_config,
)


def dump_training_config(name, root, *options):
    build_training_config(DEMOS[name], "--data-root", root, "--pretrained", "none", *options).dump(
        "dumped.py"
    )
    cfg = Config.fromfile("dumped.py")
    init_default_scope(cfg.default_scope)
    return cfg


def test_stock_runner_labels_unsorted_class_directories_by_name(data):
    classes = sorted(path.name for path in (data["imagenet"] / "train").iterdir())[::-1]
    pipeline = [dict(type="LoadImageFromFile"), dict(type="PackInputs")]
    dataset = dict(_delete_=True, type="CustomDataset", classes=classes, pipeline=pipeline)
    loaders = {
        f"{loader}_dataloader": dict(dataset=dict(data_prefix=str(data["imagenet"] / split), **dataset))
        for loader, split in dict(train="train", val="val", test="val").items()
    }
    run_train(
        write_config(TINY, train_cfg=dict(max_epochs=1), param_scheduler=None, **loaders), "--work-dir", "run"
    )
    for cfg in (
        Config.fromfile("run/job.py"),
        Config(read_stored_config(read_checkpoint("run/epoch_1.pth"), "")),
    ):
        samples = [item["data_samples"] for item in Runner.build_dataloader(cfg.test_dataloader).dataset]
        assert [classes[entry.gt_label] for entry in samples] == [
            Path(entry.img_path).parent.name for entry in samples
        ]
    reset_mmengine_state()
    (result,) = ImageClassificationInferencer("run/job.py", "run/epoch_1.pth")(samples[0].img_path)
    assert result["pred_class"] == classes[result["pred_label"]]


def test_stock_runner_scores_coco_categories_by_name(data):
    shutil.copytree(data["coco"], "own")
    content = load(ann_file := "own/annotations/instances_val2017.json")
    dump(content | dict(categories=content["categories"][::-1]), ann_file)
    cfg = dump_training_config("coco", "own")
    dataset, evaluator = (
        DATASETS.build(cfg.test_dataloader.dataset),
        Runner.build_evaluator(None, cfg.test_evaluator),
    )
    names = {category["id"]: category["name"] for category in content["categories"]}
    samples = [dataset[index]["data_samples"] for index in range(len(dataset))]
    labels = [label for sample in samples for label in sample.gt_instances.labels]
    assert [cfg.classes[label] for label in labels] == [
        names[entry["category_id"]] for entry in content["annotations"]
    ]

    evaluator.dataset_meta, evaluator.metrics[0].metrics = dataset.metainfo, ["bbox"]
    for sample in samples:
        ground_truth = sample.gt_instances
        sample.pred_instances = ground_truth.new(
            labels=ground_truth.labels,
            bboxes=ground_truth.bboxes.tensor,
            scores=ground_truth.labels * 0 + 1.0,
        )
    evaluator.process(samples)
    assert evaluator.evaluate(len(dataset))["coco/bbox_mAP"] == 1
    pipeline = DetInferencer._init_pipeline(DetInferencer.__new__(DetInferencer), cfg)
    assert pipeline(samples[0].img_path)["inputs"].shape == (3, 96, 128)


def test_stock_runner_uses_recorded_readers(data):
    root = Path(shutil.copytree(data["ade20k"], "own"))
    image_path, mask_path = (
        min(root.glob(f"{directory}/validation/*")) for directory in ("images", "annotations")
    )
    expected = DATASETS.build(dump_training_config("ade20k", root).test_dataloader.dataset)[0]
    Image.open(image_path).save(image_path, exif=create_exif(3), quality="keep")
    Image.open(mask_path).convert("RGB").save(mask_path)
    cfg = dump_training_config("ade20k", root, "--exif", "ignore")
    actual = DATASETS.build(cfg.test_dataloader.dataset)[0]
    assert (actual["inputs"].float() - expected["inputs"]).abs().mean() < 2
    np.testing.assert_array_equal(
        actual["data_samples"].gt_sem_seg.data, expected["data_samples"].gt_sem_seg.data
    )
    pipeline = MMSegInferencer._init_pipeline(MMSegInferencer.__new__(MMSegInferencer), cfg)
    assert pipeline(str(image_path))["inputs"].shape == (3, 96, 128)


@pytest.mark.parametrize("name", ["coco", "ade20k"])
def test_check_data_false_restores_the_stock_components(name, data):
    cfg = dump_training_config(name, data[name])
    task, recorded = get_task(cfg), cfg.to_dict()
    task.record_components(cfg)
    assert cfg.to_dict() == recorded
    cfg.check_data = False
    stock = dump_training_config(name, data[name], "--cfg-options", "check_data=False")
    assert "mlt_mm" not in stock.test_dataloader.dataset.type
    assert task.override_components(cfg, cfg.test_dataloader) == stock.test_dataloader
