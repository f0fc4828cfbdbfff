"""Evaluation with the instance segmentation template never includes training images."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from mmengine import load
from mmengine.registry import DATASETS, init_default_scope

from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import format_config, read_stored_config
from mlt_mm.tasks import get_task
from mlt_mm.utils.errors import UsageError

from ..helpers import (
    build_training_config,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    run_test,
    run_train,
)
from ..released.runs import RUNS, generate_sample, save_image

RUN = RUNS["instance_segmentation"]
ONE_EPOCH = ("--cfg-options", "train_cfg.max_epochs=1")


def write_export(root, seeds_by_name, filename="result.json", **entries):
    """Write one image and one object for each name. Equal seeds give byte copies."""
    images, annotations = [], []
    for index, (name, seed) in enumerate(seeds_by_name.items()):
        image, _, (x, y, width, height) = generate_sample(seed)
        save_image(f"{root}/images/{name}", image)
        images.append(dict(id=index, file_name=name, height=image.shape[0], width=image.shape[1]))
        polygon = [x, y, x + width, y, x + width, y + height, x, y + height]
        annotations.append(dict(image_id=index, category_id=seed % 3, segmentation=[polygon], **entries))
    categories = [dict(id=index, name=name) for index, name in enumerate(("slate", "amber", "moss"))]
    content = dict(images=images, annotations=annotations, categories=categories)
    Path(root, filename).write_text(json.dumps(content))


def make_named_seeds(seeds):
    return {f"{seed}.png": seed for seed in seeds}


def list_split_images(*options):
    cfg = build_training_config(*RUN.train_arguments, *options)
    init_default_scope("mmdet")
    loaders = (cfg.train_dataloader, cfg.test_dataloader)
    datasets = (DATASETS.build(get_task(cfg).override_components(cfg, loader.dataset)) for loader in loaders)
    return [
        {Path(dataset.get_data_info(i)["img_path"]).name for i in range(len(dataset))} for dataset in datasets
    ]


def list_evaluated_images(checkpoint, root, config=RUN.config):
    run_test(config, checkpoint, "--data-root", root, "--work-dir", "test", "--out", "out.pkl", "--overwrite")
    return {Path(sample["img_path"]).name for sample in load("out.pkl")}


def test_hold_out_keeps_copies_and_variants_in_one_split():
    sources = [
        {f"{i}.png": i, f"scan{i}.png": i, f"scan{i}_flip.png": 100 + i, f"{i}_png.rf.{i:032x}.png": 200 + i}
        for i in range(20)
    ]
    write_export("data", {name: seed for source in sources for name, seed in source.items()})
    training_names, validation_names = list_split_images()
    assert all(source.keys() <= training_names or source.keys() <= validation_names for source in sources)
    assert training_names and validation_names and not training_names & validation_names


def test_single_source_image_requires_no_validate():
    write_export("data", {"a.png": 0, "a_flip.png": 1})
    with pytest.raises(UsageError, match=r"cannot be divided.*--no-validate"):
        list_split_images()
    assert list_split_images("--no-validate")[0] == {"a.png", "a_flip.png"}


@pytest.mark.slow
def test_evaluation_after_no_validate_excludes_training_images():
    write_export("data", make_named_seeds(range(10)))
    training_names, validation_names = list_split_images()
    run_train(*RUN.train_arguments, "--work-dir", "work", "--no-validate", *ONE_EPOCH)
    checkpoint = get_last_checkpoint_path(Path("work"))
    assert list_evaluated_images(checkpoint, "data") == validation_names

    # Under its new name, each copy of a training image has a chance to move its group to val.
    write_export("data", make_named_seeds(range(10)) | {f"-{i}.png": i % 10 for i in range(0, 70, 7)})
    assert list_split_images()[1] & training_names
    dumped_config = next(Path("work").glob("*.py"))
    assert not list_evaluated_images(checkpoint, "data", dumped_config) & training_names

    write_export("split", make_named_seeds(range(12)), "instances_val.json")
    assert list_evaluated_images(checkpoint, "split") == validation_names | {"10.png", "11.png"}
    write_export("split", {name: int(name[0]) for name in training_names}, "instances_val.json")
    with pytest.raises(SystemExit, match="never includes training images"):
        list_evaluated_images(checkpoint, "split")


@pytest.fixture
def checkpoint_without_hold_out():
    """The released checkpoint, with the entries that its version wrote under --no-validate."""
    RUN.write_inputs()
    checkpoint = read_checkpoint(RUN.checkpoint)
    config = read_stored_config(checkpoint, "")
    for node in (config["train_dataloader"]["dataset"], config["test_dataloader"]["dataset"]):
        node["part"] = None
        node["metainfo"]["template"]["holds_out"] = False
    config["test_evaluator"]["part"] = None
    checkpoint["meta"].update(cfg=format_config(config), epoch_length=5)
    checkpoint["meta"]["dataset_meta"]["template"]["holds_out"] = False
    torch.save(checkpoint, "old.pth")
    Path("dumped.py").write_text(format_config(config))
    return "old.pth"


def test_released_checkpoint_without_hold_out(checkpoint_without_hold_out):
    def assert_rejected(root, message, config=RUN.config):
        with pytest.raises(SystemExit, match=f"{message}.*never includes training images"):
            list_evaluated_images(checkpoint_without_hold_out, root, config)

    with pytest.raises(UsageError, match="Resume with --no-validate"):
        build_training_config(RUN.config, "--data-root", "data", "--resume", checkpoint_without_hold_out)
    assert_rejected("data", "was trained on data/result.json", "dumped.py")
    shutil.copytree("data", "copy")
    assert_rejected("copy", "shares 10 images")
    write_export("other", {f"{index}.png": 50 + index for index in range(10)})
    assert len(list_evaluated_images(checkpoint_without_hold_out, "other")) == 10
    shutil.rmtree("data")
    assert_rejected("copy", "no longer there")


def test_resume_keeps_split_and_crowds_of_released_checkpoint():
    RUN.write_inputs()
    content = load("data/result.json")
    mask = dict(size=[48, 64], counts=[0, 48 * 64])
    brush_mask = dict(category_id=1, iscrowd=1, segmentation=mask, attributes=dict(occluded=False))
    content["annotations"] += [dict(brush_mask, image_id=image["id"]) for image in content["images"]]
    Path("data/result.json").write_text(json.dumps(content))
    run_train(*RUN.train_arguments, "--work-dir", "work", "--resume", RUN.checkpoint, "--no-validate")
    dataset_meta = read_last_checkpoint("work")["meta"]["dataset_meta"]
    assert dataset_meta["iscrowd"] == "crowd"
    released_meta = read_checkpoint(RUN.checkpoint)["meta"]["dataset_meta"]["template"]
    assert dataset_meta["template"] == {**released_meta, "name": "instance_segmentation"}


def test_validation_without_detections_scores_zero():
    write_export("data", make_named_seeds(range(4)))
    options = ["model.test_cfg.rcnn.score_thr=1.0", "default_hooks.checkpoint.save_best=coco/segm_mAP"]
    run_train(*RUN.train_arguments, "--work-dir", "work", *ONE_EPOCH, *options)
    assert read_logged_values(Path("work"), "coco/segm_mAP") == [0]
    assert list(Path("work").glob("best_*.pth"))


def test_template_dataset_can_be_concatenated():
    write_export("data", make_named_seeds(range(10)))
    write_export("extra", make_named_seeds(range(10, 13)))
    cfg = build_training_config(*RUN.train_arguments)
    first = cfg.train_dataloader.dataset
    concatenation = dict(type="ConcatDataset", datasets=[first, dict(first, data_root="extra", part=None)])
    init_default_scope("mmdet")
    dataset = DATASETS.build(get_task(cfg).override_components(cfg, concatenation))
    assert dataset.metainfo["classes"] == ("slate", "amber", "moss")
