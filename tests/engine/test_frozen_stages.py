from pathlib import Path

import pytest

from ..helpers import ROOT, TINY, build_training_config, read_last_checkpoint, run_train, write_config

FROZEN = ["--cfg-options", "model.backbone.frozen_stages=1"]


@pytest.mark.parametrize("flags", [[], ["--pretrained", "none"]])
def test_frozen_stages_need_weights(flags, data):
    job = [TINY, "--data-root", data["imagenet"]]
    with pytest.raises(SystemExit, match=r"frozen_stages=1 would keep those stages at random weights"):
        run_train(*job, *flags, *FROZEN)
    cfg = build_training_config(*job, "--pretrained", ROOT / "tests/released/format_1.pth", *FROZEN)
    assert cfg.model.backbone.frozen_stages == 1


def test_inherited_frozen_stages_are_unfrozen_from_scratch_and_on_resume(data):
    backbone = dict(_delete_=True, type="ResNet", depth=18, stem_channels=2, base_channels=2, frozen_stages=1)
    config = write_config(TINY, model=dict(backbone=backbone), train_cfg=dict(max_epochs=1))
    job = [config, "--data-root", data["imagenet"], "--work-dir", "run"]
    with pytest.raises(SystemExit, match="frozen_stages=1"):
        run_train(*job, "--pretrained", "none", *FROZEN)
    run_train(*job, "--pretrained", "none")
    bias = read_last_checkpoint(Path("run"))["state_dict"]["backbone.bn1.bias"]
    assert bias.abs().min() > 0  # initialized to 0
    assert build_training_config(*job, "--resume").model.backbone.frozen_stages == -1
