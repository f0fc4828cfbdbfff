"""The sample check that runs before training finds the readers of each task's pipeline."""

import shutil
from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image

from mlt_mm.data.images import LoadImageFromFile
from mlt_mm.data.paths import move_data_root
from mlt_mm.data.validation import samples
from mlt_mm.data.validation.samples import check_random_samples, inspect_samples
from mlt_mm.tasks import get_task
from mlt_mm.utils.errors import UsageError

from ..helpers import DEMOS


@pytest.fixture(autouse=True)
def no_timeout(monkeypatch):
    monkeypatch.setattr(samples, "TIMEOUT_SECONDS", float("inf"))


def build_val_dataset(name, data):
    """Build the val set of the demo config `name` on a copy of its data, as the runner does."""
    cfg = Config.fromfile(DEMOS[name])
    move_data_root(cfg, shutil.copytree(data[name], "dataset"))
    init_default_scope(cfg.default_scope)
    return DATASETS.build(get_task(cfg).override_components(cfg, cfg.val_dataloader.dataset))


@pytest.mark.parametrize(
    ("name", "path_key"),
    [
        ("imagenet", "img_path"),
        ("coco", "img_path"),
        ("ade20k", "img_path"),
        ("ade20k", "seg_map_path"),
        ("cityscapes", "seg_map_path"),
    ],
)
def test_check_sample_reports_corrupt_file(name, path_key, data):
    dataset = build_val_dataset(name, data)
    check_random_samples(dataset, is_training_set=False, seed=0)
    path = dataset.get_data_info(-1)[path_key]
    Path(path).write_text("not an image")
    with pytest.raises(UsageError, match=f"{path} cannot be decoded"):
        check_random_samples(dataset, is_training_set=False, seed=0)


def test_check_sample_runs_reader_from_another_module(data):
    class UserReader(LoadImageFromFile):
        pass

    dataset = build_val_dataset("imagenet", data)
    dataset.pipeline.transforms[0] = UserReader()
    Path(dataset.get_data_info(0)["img_path"]).write_bytes(b"")
    with pytest.raises(UsageError, match="is empty"):
        check_random_samples(dataset, is_training_set=False, seed=0)


@pytest.mark.parametrize("name", ["imagenet", "coco", "cityscapes"])
def test_inspect_samples_counts_images_objects_or_pixels(name, data):
    dataset = build_val_dataset(name, data)
    info = dataset.get_data_info(0)
    width, height = Image.open(info["img_path"]).size
    expected_total = dict(imagenet=1, coco=len(info.get("instances", ())), cityscapes=width * height)[name]
    result = inspect_samples(dataset, [0], get_task(Config.fromfile(DEMOS[name])).count_labels)
    assert result.label_counts.total() == expected_total > 0
