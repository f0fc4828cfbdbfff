"""Detecting images that are in both splits, or in two classes."""

import hashlib
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from mmengine.config import Config
from mmengine.dataset import ConcatDataset
from mmpretrain import datasets
from PIL import Image

from mlt_mm.apis.publish import publish
from mlt_mm.cli import check_data
from mlt_mm.data.pairs import BaseSegDataset
from mlt_mm.data.source_images import compute_digest
from mlt_mm.data.validation import duplicates
from mlt_mm.data.validation.duplicates import check_duplicates, hash_training_images
from mlt_mm.data.validation.problems import collect_problems
from mlt_mm.utils.errors import UsageError

from ..helpers import DEMOS, ROOT, SMALL, TINY, run_test, run_train, write_config

# Serialization ends with a garbage collection, which would dominate these tests.
CustomDataset = partial(datasets.CustomDataset, serialize_data=False)
ImageNet = partial(datasets.ImageNet, serialize_data=False)


def create_split(split, count, name_format="{split}{index}.jpg"):
    """Create files of one size that differ only in their last bytes, which needs a full comparison."""
    paths = [Path(split, "ab"[i % 2], name_format.format(split=split, index=i)) for i in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(str(path).encode().rjust(20_000))
    return paths


def list_problems(train=None, val=None, **config):
    with collect_problems() as problems:
        check_duplicates(Config(config), train or CustomDataset("train"), val or CustomDataset("val"))
    return problems


@pytest.mark.parametrize(
    "duplicate", [shutil.copy, lambda source, target: target.symlink_to(source.absolute())]
)
def test_check_duplicates_reports_copy_or_link(duplicate):
    train, _ = create_split("train", 100), create_split("val", 100)
    assert list_problems() == []
    duplicate(train[0], Path("train/a/same_class.jpg"))
    assert list_problems() == []
    duplicate(train[1], Path("val/b/leaked.jpg"))
    duplicate(train[2], Path("train/b/conflict.jpg"))
    conflict, leak = list_problems()
    assert conflict.startswith(
        f"train/b/conflict.jpg has the classes ['b'], and the identical {train[2]} has ['a']"
    )
    assert leak.startswith(f"val/b/leaked.jpg in val is identical to {train[1]} in train")
    assert list_problems(allow_duplicate_images=True) == []


def test_check_duplicates_reports_shared_path_inside_wrappers():
    create_split("train", 2), create_split("val", 2)
    problems = list_problems(train=ConcatDataset([CustomDataset("train"), CustomDataset("val")]))
    assert [problem.partition(",")[0] for problem in problems] == [
        "val/a/val0.jpg in val is also in train",
        "val/b/val1.jpg in val is also in train",
    ]


@pytest.mark.parametrize("recognized_by", ["file names", "classes"])
@pytest.mark.parametrize(("copy_count", "problem_count"), [(2, 0), (20, 20)])
def test_check_duplicates_tolerates_few_in_public_benchmark(recognized_by, copy_count, problem_count):
    has_names = recognized_by == "file names"
    train = create_split("train", 100, "n01440764_{index}.JPEG" if has_names else "t{index}.jpg")
    val = create_split("val", 100, "ILSVRC2012_val_{index:08}.JPEG" if has_names else "{index}.jpg")
    for source, target in zip(train[:copy_count], val, strict=False):
        shutil.copy(source, target)
    for split, paths in dict(train=train, val=val).items():
        Path(f"{split}.txt").write_text("".join(f"{path} 0\n" for path in paths))
    dataset_class = CustomDataset if has_names else ImageNet
    splits = [dataset_class(ann_file=f"{split}.txt") for split in ("train", "val")]
    assert len(list_problems(*splits)) == problem_count


@pytest.mark.parametrize(("value", "problem_count"), [(0, 0), (255, 0), (90, 1)])
def test_check_duplicates_ignores_blank_tiles(value, problem_count):
    Path("tiles").mkdir()
    Image.fromarray(np.full((8, 8, 3), value, np.uint8)).save("tiles/0.jpg")
    Image.new("L", (8, 8)).save("tiles/0.png")
    tiles = BaseSegDataset(
        data_prefix=dict(img_path="tiles", seg_map_path="tiles"), metainfo=dict(classes="ab")
    )
    assert len(list_problems(tiles, tiles)) == problem_count


def test_check_duplicates_ignores_timeout_if_exhaustive(monkeypatch):
    monkeypatch.setattr(duplicates, "TIMEOUT_SECONDS", -1)
    create_split("train", 2)
    dataset = CustomDataset("train")
    check_duplicates(Config(), dataset, dataset)
    with pytest.raises(UsageError, match="2 problems"):
        check_duplicates(Config(), dataset, dataset, is_exhaustive=True)


@pytest.mark.parametrize(
    ("name", "train_pattern", "val_pattern"),
    [
        ("imagenet", "train/*/*", "val/*/*"),
        ("coco", "train2017/*", "val2017/*"),
        ("ade20k", "images/training/*", "images/validation/*"),
    ],
)
def test_check_data_reports_leaked_image(name, train_pattern, val_pattern, data, capsys):
    root = Path(shutil.copytree(data[name], "dataset"))
    source, target = min(root.glob(train_pattern)), min(root.glob(val_pattern))
    shutil.copy(source, target)
    with pytest.raises(SystemExit, match="1 problem"):
        check_data.main([str(DEMOS[name]), "--data-root", "dataset", "--workers", "0"])
    assert f"{target} in val is identical to {source} in train" in capsys.readouterr().out


def test_stored_digests_are_sha256_prefixes():
    Path("train/a").mkdir(parents=True)
    Path("train/a/0.jpg").write_bytes(b"a" * 2_500_000)  # several blocks
    expected = hashlib.sha256(b"a" * 2_500_000).digest()[:8]
    assert compute_digest("train/a/0.jpg") == expected
    assert hash_training_images(CustomDataset("train")) == f"2500000:{expected.hex()}"


def test_train_rejects_leaked_image_before_first_step(data):
    root = Path(shutil.copytree(data["imagenet"], "dataset"))
    shutil.copy(min(root.glob("train/*/*")), min(root.glob("val/*/*")))
    with pytest.raises(SystemExit, match="in val is identical to"):
        run_train(TINY, "--data-root", root, "--work-dir", "run")
    assert list(Path("run").glob("*.pth")) == []


def test_evaluation_rejects_training_copies_after_no_validate():
    pixels = np.random.default_rng(0).integers(0, 255, (6, 32, 32, 3), np.uint8)
    for index, split in enumerate(["train"] * 4 + ["val"] * 2):
        Path("data", split, "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index]).save(Path("data", split, "ab"[index % 2], f"{index}.png"))
    model = dict(backbone=SMALL, neck=dict(in_channels=32), head=dict(in_channels=32))
    loaders = {f"{split}_dataloader": dict(num_workers=0) for split in ("train", "test")}
    template = ROOT / "configs/custom/classification.py"
    config = write_config(template, model=model, train_cfg=dict(max_epochs=2), **loaders)
    run_train(config, "--data-root", "data", "--work-dir", "run", "--pretrained", "none", "--no-validate")
    run_test(config, "run/epoch_2.pth", "--data-root", "data")
    shutil.copytree("data/val", "other/val")
    shutil.copy("data/train/a/0.png", "other/val/a/copy.png")
    shutil.rmtree("data")
    for checkpoint in "run/epoch_2.pth", publish("run/epoch_2.pth", Path("public")).weights:
        with pytest.raises(SystemExit, match=r"trained on an image identical to other/val/a/copy\.png"):
            run_test(config, checkpoint, "--data-root", "other")
    run_test(config, checkpoint, "--data-root", "other", "--cfg-options", "allow_duplicate_images=True")


@pytest.mark.parametrize(("name", "value"), [("a.png", np.uint16(65535)), ("a.tif", np.float32("nan"))])
def test_is_blank_detects_constant_high_bit_depth_tile(name, value):
    pixels = np.full((8, 8), value)
    Image.fromarray(pixels).save(name)
    assert duplicates._is_blank(name)
    pixels[0, 0] = 1
    Image.fromarray(pixels).save(name)
    assert not duplicates._is_blank(name)
