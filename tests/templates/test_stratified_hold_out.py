"""The automatic split of class directories and of image/mask pairs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine import load
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope

from mlt_mm.apis.templates import resolve_template
from mlt_mm.data.hold_out import select_stratified
from mlt_mm.data.source_images import SourceGroup
from mlt_mm.tasks import get_task
from mlt_mm.tasks.classification.template import summarize_dataset
from mlt_mm.tasks.templates import TemplateRequest
from mlt_mm.utils.errors import UsageError

from ..helpers import build_training_config, get_last_checkpoint_path, run_test, run_train
from ..released.runs import RUNS
from .test_mask_exports import save_file
from .test_templates import load_samples

TASKS = ("classification", "semantic_segmentation")
CLASSES = ("bus", "car", "train")


def write_samples(task, root, seeds_by_name):
    """Write an image for each name. Equal seeds give byte copies, and only seed 0 has the class `train`."""
    for name, seed in seeds_by_name.items():
        image = np.random.default_rng(seed).integers(0, 255, (32, 32, 3), np.uint8)
        label = seed % 2 if seed else 2
        if task == "classification":
            save_file(f"{root}/{CLASSES[label]}/{name}.png", image)
        else:
            save_file(f"{root}/{name}.png", image)
            save_file(f"{root}/{name}_mask.png", np.full((32, 32), label, np.uint8))
    save_file(f"{root}/classes.txt", "\n".join(CLASSES))


def list_arguments(task, root):
    return [RUNS[task].config, "--data-root", root, "--pretrained", "none"]


def list_split_names(task, root):
    cfg = build_training_config(*list_arguments(task, root))
    return [{Path(sample.img_path).stem for sample in load_samples(cfg, split)} for split in ("train", "val")]


@settings(max_examples=60)
@given(st.lists(st.sets(st.integers(0, 4), min_size=1, max_size=2), max_size=30), st.integers(0, 999))
def test_every_class_trains_and_split_is_reproduced_from_training_images(labels, prefix):
    groups = [SourceGroup(f"{prefix}{index}.jpg", [index]) for index in range(len(labels))]
    held_out = select_stratified(groups, labels.__getitem__, 5)
    training = set(range(len(labels))) - held_out
    assert set().union(*(labels[index] for index in training)) == set().union(*labels)
    assert select_stratified(groups[::-1], labels.__getitem__, 5, training) == held_out


@settings(max_examples=60)
@given(st.lists(st.integers(0, 4), max_size=30))
def test_class_with_two_sources_is_in_both_splits(labels):
    groups = [SourceGroup(f"{index}.jpg", [index]) for index in range(len(labels))]
    held_out = select_stratified(groups, lambda index: [labels[index]], 5)
    assert {labels[index] for index in held_out} == {label for label in labels if labels.count(label) > 1}


def test_large_dataset_holds_out_a_fifth_and_reads_few_labels():
    groups, reads = [SourceGroup(f"{index}.jpg", [index]) for index in range(5000)], []
    held_out = select_stratified(groups, lambda index: reads.append(index) or [index % 3], 3)
    assert 900 < len(held_out) < 1100 and len(reads) < 50


@pytest.mark.parametrize("task", TASKS)
def test_copies_and_variants_stay_in_one_split_after_a_move(task):
    sources = [{f"photo{i}": i, f"scan{i}": i, f"scan{i}_flip": i and 100 + i} for i in range(12)]
    write_samples(task, "own", {name: seed for source in sources for name, seed in source.items()})
    training_names, validation_names = list_split_names(task, "own")
    assert all(source.keys() <= training_names or source.keys() <= validation_names for source in sources)
    assert "photo0" in training_names and validation_names and not training_names & validation_names
    Path("moved").mkdir()
    shutil.move("own", "moved/train")
    shutil.copy("moved/train/classes.txt", "moved")
    assert list_split_names(task, "moved") == [training_names, validation_names]


@pytest.mark.parametrize("task", TASKS)
def test_unsplit_directory_is_evaluated_without_training_images(task):
    def list_evaluated_names(root):
        cfg = Config.fromfile(RUNS[task].config)
        cfg.test_dataloader.dataset.data_root = root
        meta = dict(dataset_meta=dataset_meta)
        resolve_template(cfg, ["val"], None, None, checkpoint="a.pth", checkpoint_meta=meta)
        get_task(cfg).apply_checkpoint(cfg.test_dataloader, lambda: dataset_meta, False)
        return {Path(sample.img_path).stem for sample in load_samples(cfg, "test")}

    seeds = {f"photo{seed}": seed for seed in range(12)}
    write_samples(task, "own", seeds)
    training_names, validation_names = list_split_names(task, "own")
    cfg = build_training_config(*list_arguments(task, "own"))
    init_default_scope(cfg.default_scope)
    dataset_meta = DATASETS.build(cfg.train_dataloader.dataset).metainfo
    assert list_evaluated_names("own") == validation_names

    new_seeds = {f"scan{seed}": seed for seed in range(20, 32)}
    write_samples(task, "new", new_seeds | dict(renamed=0, photo0_flip=40))
    assert list_evaluated_names("new") == new_seeds.keys()

    # A re-encoded image has other bytes, so only its name identifies it.
    write_samples(task, "reencoded", {name: 100 + seed for name, seed in seeds.items()})
    assert list_evaluated_names("reencoded") == validation_names
    write_samples(task, "same_names", {name: 100 + seeds[name] for name in training_names})
    with pytest.raises(UsageError, match=r"no image left for evaluation.*by file name"):
        list_evaluated_names("same_names")
    shutil.copytree("same_names", "split/val")
    assert list_evaluated_names("split") == training_names


def test_one_source_per_class_cannot_be_divided():
    write_samples("classification", "own", dict(a=0, b=1, c=2))
    with pytest.raises(UsageError, match=r"no image left for evaluation.*--no-validate"):
        list_split_names("classification", "own")


def test_split_directories_with_unknown_names_are_not_classes():
    for name in ("seg_train", "seg_test"):
        write_samples("classification", f"own/{name}", dict(a=0, b=1))
    with pytest.raises(UsageError, match="'seg_test', 'seg_train', do not look like classes"):
        list_split_names("classification", "own")


def test_flat_split_directories_and_single_directory_are_not_classes():
    for name in ("train", "test1"):
        save_file(f"own/pets/{name}/{name}.png", np.zeros((32, 32), np.uint8))
    with pytest.raises(UsageError, match="pass --data-root own/pets"):
        summarize_dataset(TemplateRequest(Path("own"), ["train"], None, None))
    with pytest.raises(UsageError, match="'test1', 'train', do not look like classes"):
        summarize_dataset(TemplateRequest(Path("own/pets"), ["train"], None, None))


def test_default_work_directory_is_not_a_class():
    write_samples("classification", "own", dict(a=1, b=2))
    save_file("own/work_dirs/classification/samples.jpg", np.zeros((32, 32, 3), np.uint8))
    assert summarize_dataset(TemplateRequest(Path("own"), ["val"], None, None)).classes == ["bus", "car"]


def test_test_split_never_falls_back_to_hold_out():
    write_samples("classification", "own/train", dict(a=0, b=1))
    request = TemplateRequest(Path("own"), ["val"], CLASSES, None, dict(holds_out=True), eval_split="test")
    with pytest.raises(
        UsageError, match=r"own has no test split; the splits found are: 'train'. Omit --split"
    ):
        summarize_dataset(request)
    write_samples("classification", "own/Test", dict(c=2))
    assert summarize_dataset(request).values["val_folder"] == "Test"


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_resumed_checkpoint_is_never_scored_on_training_images(task):
    def list_evaluated_names(root):
        arguments = ["--data-root", root, "--work-dir", "test", "--out", "out.pkl", "--overwrite"]
        run_test(RUNS[task].config, get_last_checkpoint_path(Path("work")), *arguments)
        return {Path(sample["img_path"]).stem for sample in load("out.pkl")}

    seeds = {f"photo{seed}": seed for seed in range(12)}
    write_samples(task, "own", seeds)
    training_names, validation_names = list_split_names(task, "own")
    options = ["--work-dir", "work", "--cfg-options", "train_cfg.max_epochs=2"]
    run_train(*list_arguments(task, "own"), *options, "default_hooks.checkpoint.max_keep_ckpts=2")
    shutil.move("own", "moved")
    Path("work/epoch_2.pth").unlink()
    run_train(*list_arguments(task, "moved"), "--resume", "work/epoch_1.pth", *options)
    assert list_evaluated_names("moved") == validation_names

    # Under its new name, each copy of a training image has a chance to move its group to val.
    write_samples(task, "moved", {f"copy{seeds[name]}x": seeds[name] for name in training_names})
    assert list_split_names(task, "moved")[1] & training_names
    assert list_evaluated_names("moved") == validation_names
    write_samples(task, "other/val", seeds | dict(new=99))
    assert list_evaluated_names("other") == validation_names | {"new"}
