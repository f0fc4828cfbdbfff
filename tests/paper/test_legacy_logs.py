"""Parsing the log text of launches without launch.json. The lines are excerpts from version 0.3.0."""

import pytest

from mlt_mm.engine.hooks.launch_record import LaunchRecord
from mlt_mm.paper.legacy_logs import parse_legacy_log

ENVIRONMENT = """\
Runtime environment:
    seed: 1951348033
    Distributed launcher: none
    Distributed training: False
    GPU number: 1
2027/01/08 06:16:41 - mmengine - INFO - Config:
    seed=None)
"""
RESUMED_EPOCH_BASED_TRAINING = """\
2027/01/08 06:16:41 - mmengine - INFO - Total batch: 4 = 1 rank × 2 images × 2 accumulated passes
2027/01/08 06:16:41 - mmengine - INFO - resumed epoch: 1, iter: 2
2027/01/08 06:16:41 - mmengine - INFO - Checkpoints will be saved to /runs/imagenet.
2027/01/08 06:16:41 - mmengine - INFO - Epoch(train) [2][1/2]  base_lr: 2.0000e-03 lr: 2.0000e-03
2027/01/08 06:16:41 - mmengine - INFO - Saving checkpoint at 2 epochs
2027/01/08 06:16:41 - mmengine - INFO - Epoch(val) [2][1/1]    accuracy/top1: 33.3333
2027/01/08 06:16:41 - mmengine - INFO - Epoch(train) [3][2/2]  base_lr: 5.0000e-04 lr: 5.0000e-04
2027/01/08 06:16:41 - mmengine - INFO - Saving checkpoint at 3 epochs
"""
ITERATION_BASED_TRAINING = """\
2027/01/08 06:16:43 - mmengine - INFO - Checkpoints will be saved to /runs/cityscapes.
2027/01/08 06:16:43 - mmengine - INFO - Iter(train) [2/2]  base_lr: 3.0000e-03 lr: 3.0000e-03
2027/01/08 06:16:43 - mmengine - INFO - Saving checkpoint at 2 iterations
"""
TEST = """\
2027/01/08 06:16:46 - mmengine - INFO - Iter(test) [1/3]    eta: 0:00:00  time: 0.0355  data_time: 0.0069
2027/01/08 06:16:46 - mmengine - INFO - Iter(test) [3/3]    aAcc: 66.8300  mIoU: 26.1400  mAcc: 32.1400
"""


@pytest.mark.parametrize(
    ("log_text", "expected_fields"),
    [
        (
            RESUMED_EPOCH_BASED_TRAINING,
            dict(is_training=True, start_iteration=2, checkpoint_epoch=3, batch_counts=dict(train=2, val=1)),
        ),
        (ITERATION_BASED_TRAINING, dict(is_training=True, checkpoint_iteration=2)),
        (TEST, dict(is_training=False, batch_counts=dict(test=3))),
    ],
    ids=["resumed", "iteration_based", "test"],
)
def test_parse_legacy_log_reads_released_wording(log_text, expected_fields):
    expected = LaunchRecord(seed=1951348033, world_size=1, **expected_fields)
    assert parse_legacy_log(ENVIRONMENT + log_text, {}) == expected


def test_parse_legacy_log_reads_weights_from_config():
    backbone = dict(init_cfg=dict(type="Pretrained", checkpoint="backbone.pth"))
    record = parse_legacy_log("", dict(load_from="model.pth", model=dict(backbone=backbone)))
    assert (record.loaded_checkpoint, record.pretrained_weights) == ("model.pth", ["backbone.pth"])
    assert (record.seed, record.world_size) == (None, 0)
