from copy import deepcopy

import pytest
from mmengine import Config

from mlt_mm.engine.config_changes import find_training_changes, parse_config_text

CONFIG = dict(
    model=dict(backbone=dict(type="MLT"), head=dict(ranges=[(0, float("inf"))])),
    train_dataloader=dict(
        dataset=dict(ann_file="/old/train.json", pipeline=[dict(type="LoadImageFromFile"), dict(type="Pack")])
    ),
    custom_hooks=[dict(type="EMAHook", momentum=0.1)],
)
PIPELINE = "train_dataloader.dataset.pipeline"


@pytest.mark.parametrize(
    ("options", "expected_keys"),
    [
        ({"model.head.ranges": [[0, float("inf")]], "model.backbone.backend": "triton"}, []),
        ({"model.head.ranges": [(0, 8)]}, ["model.head.ranges"]),
        ({"train_dataloader.dataset.ann_file": "/new/train.json"}, []),
        ({"train_dataloader.dataset.ann_file": "/old/other.json"}, ["train_dataloader.dataset.ann_file"]),
        ({f"{PIPELINE}.0.type": "mlt_mm.data.images.LoadImageFromFile", "exif": "apply"}, []),
        ({f"{PIPELINE}.1.scale": 32}, [f"{PIPELINE}.1.scale"]),
        ({PIPELINE: [dict(type="Pack")]}, [PIPELINE]),
        ({"custom_hooks": [dict(type="EmptyCacheHook"), dict(type="EMAHook", momentum=0.1)]}, []),
        ({"custom_hooks.0.momentum": 0.2}, ["hooks.EMAHook.momentum"]),
    ],
)
def test_find_training_changes_reports_only_relevant_keys(options, expected_keys):
    changed = Config(deepcopy(CONFIG))
    changed.merge_from_dict(options)
    stored, current = (parse_config_text(config.pretty_text) for config in (Config(CONFIG), changed))
    assert [change.key for change in find_training_changes(stored, current)] == expected_keys
