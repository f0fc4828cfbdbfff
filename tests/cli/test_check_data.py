"""tools/check_data.py, and the same checks before and during training."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import dump, load
from PIL import Image

from mlt_mm.apis import check_data as check_data_api
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.cli import check_data
from mlt_mm.data.validation import samples

from ..helpers import (
    DEMOS,
    RECIPES,
    TINY,
    get_last_checkpoint_path,
    read_test_metrics,
    run_test,
    run_train,
    write_config,
)
from ..templates.layouts import (
    STUFF,
    TEMPLATES,
    THINGS,
    write_class_directories,
    write_coco_export,
    write_image_mask_pairs,
)


def run_check_data(config, root, *options):
    check_data.main([str(arg) for arg in (config, "--data-root", root, "--work-dir", ".", *options)])


def copy_cityscapes_without_val_train_ids(data):
    shutil.copytree(data["cityscapes"], "own")
    for file in Path("own").glob("gtFine/val/*/*"):
        file.rename(str(file).replace("TrainIds", "Ids"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_check_data_reports_class_counts_and_writes_sample_grid(name, data, capsys):
    root = dict(
        imagenet=write_class_directories,
        coco=lambda d: write_coco_export(d, "CVAT"),
        ade20k=write_image_mask_pairs,
    )[name](data)
    classes = ["--classes", "$sky$", *STUFF[1:]] if name == "ade20k" else []
    run_check_data(TEMPLATES[name], root, *classes)
    if name == "imagenet":
        row = "n04285008 +8 +25.0% +2 +40.0%"
    elif name == "coco":
        objects = load(root / "annotations/instances_Train.json")["annotations"]
        row = f"{THINGS[0]} +{sum(item['category_id'] == 1 for item in objects)} "
    else:
        row = (
            f"road +{sum((np.array(Image.open(f)) == 1).sum() for f in root.glob('annotations/train/*')):,} "
        )
    assert re.search(row, capsys.readouterr().out)
    assert np.array(Image.open("samples.jpg")).std() > 30


def test_check_data_lists_all_problems(data, capsys):
    root = write_image_mask_pairs(data)
    images, masks = (sorted(root.glob(f"{name}/*/*")) for name in ("images", "annotations"))
    images[0].write_bytes(b"")
    Image.new("RGB", (128, 96), "red").save(masks[0])
    images[1].write_bytes(images[1].read_bytes()[:900])
    masks[2].unlink()
    images[3].unlink()
    shutil.copy(images[4], images[4].with_suffix(".png"))
    Image.new("L", (64, 48)).save(masks[30])
    Image.new("L", (128, 96), 9).save(masks[-1])
    with pytest.raises(SystemExit, match="8 problems"):
        run_check_data(TEMPLATES["ade20k"], root, "--classes", *STUFF, "--workers", 2)
    output = capsys.readouterr().out
    for file, cause in [
        (images[0], "is empty"),
        (masks[0], "is a color mask"),
        (images[1], "cannot be decoded"),
        (images[2], "has no mask"),
        (masks[3], "has no image"),
        (images[4], "and"),
        (masks[30], "is 64×48"),
        (masks[-1], "contains 9"),
    ]:
        assert f"\n{file} {cause}" in output


def test_check_data_lists_cause_of_no_valid_objects(data, capsys):
    content = load(file := write_coco_export(data, "Label Studio") / "result.json")
    for annotation in content["annotations"]:
        annotation["bbox"][0] = "seven"
    dump(content, file)
    with pytest.raises(SystemExit, match="has no valid objects"):
        run_check_data(TEMPLATES["coco"], "own")
    assert capsys.readouterr().out.count("has 'seven' in its box") == len(content["annotations"])


def test_check_data_lists_cause_of_no_class_directories(data, capsys):
    with pytest.raises(SystemExit, match="problems, listed above"):
        run_check_data(RECIPES["imagenet"], write_class_directories(data))
    assert re.search(
        r"own/train has the directories .*\n.*own/train gives no usable", capsys.readouterr().out
    )


def test_check_data_lists_cause_of_no_masks(data, capsys):
    copy_cityscapes_without_val_train_ids(data)
    with pytest.raises(SystemExit, match="problems, listed above"):
        run_check_data(DEMOS["cityscapes"], "own")
    assert re.search(r"prepare_data.py.\n.*leftImg8bit/val gives no usable", capsys.readouterr().out)


def test_train_reports_filter_that_removes_all_images(data):
    options = "--pretrained", "none", "--cfg-options", "train_dataloader.dataset.filter_cfg.min_size=999"
    with pytest.raises(
        SystemExit, match=r"train2017.json has \d+ images, and filter_cfg=.*999.* leaves none"
    ):
        run_train(DEMOS["coco"], "--data-root", data["coco"], *options)


def test_train_rejects_0_and_255_masks_with_three_classes(data):
    for file in write_image_mask_pairs(data).glob("annotations/*/*"):
        Image.open(file).point(lambda label: 255 * (label > 1)).save(file)
    with pytest.raises(SystemExit, match=r"own/annotations/train .* 0 and 255 masks"):
        run_train(TEMPLATES["ade20k"], "--data-root", "own", "--pretrained", "none", "--classes", "a,b,c")


def test_check_data_rejects_zero_based_masks_with_ignore_index_0(data, capsys):
    with pytest.raises(SystemExit, match="1 problem"):
        run_check_data(
            TEMPLATES["ade20k"], write_image_mask_pairs(data), "--classes", *STUFF, "--ignore-index", 0
        )
    expected = "have the values 0 to 5, but 6 classes with ignore_index=0 also need the value 6"
    assert expected in capsys.readouterr().out


def test_train_rejects_cityscapes_without_train_ids(data):
    copy_cityscapes_without_val_train_ids(data)
    with pytest.raises(
        SystemExit, match=r"toytown_000000_000019_gtFine_labelTrainIds.png. Run tools/prepare_data"
    ):
        run_train(DEMOS["cityscapes"], "--data-root", "own", "--pretrained", "none")


@pytest.mark.parametrize(("sample_count", "split"), [(500, "val"), (0, "train")])
def test_train_reports_corrupt_file_at_startup_or_on_load(sample_count, split, data, monkeypatch):
    monkeypatch.setattr(samples, "MAX_SAMPLE_COUNT", sample_count)
    shutil.copytree(data["imagenet"], "own")
    (file := next(Path("own", split).glob("*/*"))).write_text("<html>Not found</html>")
    with pytest.raises(SystemExit, match=f"^error: {file} cannot be decoded"):
        run_train(
            TINY, "--data-root", "own", "--work-dir", ".", "--cfg-options", "train_dataloader.num_workers=1"
        )
    assert list(Path().glob("*.pth")) == []


def test_sample_check_stops_at_timeout(data, monkeypatch):
    reads, inspect_samples = [], samples.inspect_samples
    monkeypatch.setattr(samples, "TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(
        samples,
        "inspect_samples",
        lambda leaf, indices: reads.append(indices) or inspect_samples(leaf, indices),
    )
    run_train(TINY, "--data-root", data["imagenet"], "--work-dir", ".", "--smoke-test")
    assert len(reads) == 2  # one image of each split


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("a.JPEG 4", [], "has the line 'a.JPEG 4'.*from 0 to 3"),
        ("", ["model.head.num_classes=3"], "labels up to 3, and the model's num_classes is 3"),
    ],
)
def test_train_rejects_labels_beyond_num_classes(line, options, message, data):
    shutil.copytree(data["imagenet"], "own")
    with Path("own/meta/train.txt").open("a") as file:
        file.write(f"\n{line}\n")
    with pytest.raises(SystemExit, match=message):
        run_train(TINY, "--data-root", "own", "--cfg-options", "work_dir=w", *options)


def test_train_rejects_different_class_directories_in_val(data):
    shutil.rmtree(write_class_directories(data) / "val/n04285008")
    pipeline = [dict(type="LoadImageFromFile"), dict(type="PackInputs")]
    loaders = {
        f"{split}_dataloader": dict(
            dataset=dict(_delete_=True, type="CustomDataset", data_prefix=f"own/{split}", pipeline=pipeline)
        )
        for split in ("train", "val")
    }
    with pytest.raises(SystemExit, match=r"train has the classes 'n04285008'.* and val 'n06794110'"):
        run_train(write_config(TINY, **loaders))


@pytest.mark.slow
def test_stock_checkpoint_is_rejected_for_other_label_order(data, trained):
    checkpoint = get_last_checkpoint_path(trained("coco"))
    run_test(DEMOS["coco"], checkpoint, "--data-root", data["coco"], "--work-dir", "before")
    shutil.copytree(data["coco"], "own")
    content = load(file := "own/annotations/instances_val2017.json")
    dump(content | dict(categories=content["categories"][::-1]), file)
    run_test(DEMOS["coco"], checkpoint, "--data-root", "own", "--work-dir", "after")
    assert read_test_metrics(Path("after")) == read_test_metrics(Path("before")) != {}

    torch.save(dict(state_dict=read_checkpoint(checkpoint)["state_dict"]), "stock.pth")
    with pytest.raises(SystemExit, match="'stop sign', 'traffic light', 'car', 'person', is not that of"):
        run_test(DEMOS["coco"], "stock.pth", "--data-root", "own")
    run_test(
        DEMOS["coco"],
        "stock.pth",
        "--data-root",
        "own",
        "--work-dir",
        "by_name",
        "--cfg-options",
        "labels_by_name=True",
    )
    assert read_test_metrics(Path("by_name")) == read_test_metrics(Path("before"))


def test_sample_grid_replaces_only_tracked_output(data, monkeypatch):
    contents = iter([b"first", b"second", b"third"])
    monkeypatch.setattr(check_data_api, "draw_sample_grid", lambda *_: next(contents))
    grid, photo = Path("samples.jpg"), Path("photo.jpg")
    options = [f"{split}_dataloader.dataset.serialize_data=False" for split in ("train", "val")]  # faster
    job = TINY, data["imagenet"], "--workers", 0, "--cfg-options", *options
    run_check_data(*job)
    run_check_data(*job)
    assert grid.read_bytes() == b"second"

    grid.rename(photo)
    grid.symlink_to(photo)
    with pytest.raises(SystemExit, match=r"samples\.jpg already exists"):
        run_check_data(*job)
    run_check_data(*job, "--overwrite")
    assert (grid.read_bytes(), photo.read_bytes()) == (b"third", b"second")

    grid.unlink()
    grid.symlink_to(min(data["imagenet"].glob("val/*/*")))
    with pytest.raises(SystemExit, match=r"samples\.jpg is an input"):
        run_check_data(*job, "--overwrite")
