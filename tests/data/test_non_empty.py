"""Rejecting datasets without any target."""

import json
from pathlib import Path

import numpy as np
import pytest
from mmengine.dataset import ConcatDataset
from mmengine.registry import init_default_scope
from PIL import Image

from mlt_mm.data.coco import CocoDataset
from mlt_mm.data.validation.non_empty import check_has_targets
from mlt_mm.utils.errors import UsageError

from ..helpers import run_train
from ..released.runs import RUNS
from .test_coco import CLASSES, create_coco_content, create_editor

UNTRAINABLE_EDITS = {
    "crowds": (create_editor("annotations", iscrowd="1"), {}),
    "ignored": (create_editor("annotations", ignore="true"), {}),
    "under one pixel": (create_editor("annotations", bbox=[4, 2, 0.5, 8]), {}),
    "two-point polygons": (create_editor("annotations", segmentation=[[4, 2, 12, 10]]), {}),
    "other classes": (create_editor("annotations", category_id=3), dict(metainfo=dict(classes=CLASSES[:2]))),
    "filtered": (lambda content: content["images"][3].update(height=30), dict(filter_cfg=dict(min_size=25))),
}


def build_dataset(content, **options):
    init_default_scope("mmdet")
    Path("a.json").write_text(json.dumps(content))
    pipeline = [dict(type="LoadAnnotations", with_mask=True)]
    defaults = dict(metainfo=dict(classes=CLASSES), data_prefix=dict(img=""))
    return CocoDataset(ann_file="a.json", pipeline=pipeline, **defaults | options)


@pytest.mark.parametrize("cause", UNTRAINABLE_EDITS)
def test_check_has_targets_rejects_coco_without_trainable_object(cause):
    edit, options = UNTRAINABLE_EDITS[cause]
    edit(content := create_coco_content())
    with pytest.raises(UsageError, match="iscrowd=object" if cause == "crowds" else "has no usable object"):
        check_has_targets(build_dataset(content, **options))


def test_check_has_targets_accepts_background_part_of_concatenation():
    background = build_dataset(create_coco_content() | dict(annotations=[]))
    with pytest.raises(UsageError):
        check_has_targets(background)
    check_has_targets(ConcatDataset([background, build_dataset(create_coco_content())]))


def test_train_rejects_crowd_only_dataset():
    run = RUNS["instance_segmentation"]
    run.write_inputs()
    create_editor("annotations", iscrowd=1)(content := json.loads(Path("data/result.json").read_text()))
    Path("data/result.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=r"train part of data/result.json has only crowd regions"):
        run_train(*run.train_arguments, "--smoke-test")


@pytest.mark.parametrize(("name", "split"), [("semantic_segmentation", "train"), ("amp", "val")])
def test_train_rejects_fully_ignored_masks(name, split):
    run = RUNS[name]
    run.write_inputs()
    for path in Path("data").glob(f"[ag]*/{split}/**/*.png"):
        Image.fromarray(np.full_like(Image.open(path), 255)).save(path)
    with pytest.raises(SystemExit, match=f"Every pixel of the . masks in .*{split}.* is the ignore index"):
        run_train(*run.train_arguments, "--smoke-test")
