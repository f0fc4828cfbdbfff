"""tests/released has a file of each format, written by the version that used it. They must always load."""

from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config

from mlt_mm import MLT
from mlt_mm.checkpoint.format import FORMAT_VERSION

from ..helpers import ROOT, TINY, read_last_checkpoint, read_logged_values, run_train

RELEASED = ROOT / "tests/released"
# The norms of the last feature map's first three channels, for a fixed image.
OUTPUTS = {"format_0": [1.173458, 2.534583, 1.208781], "format_1": [1.122814, 1.129093, 1.816308]}


@pytest.mark.parametrize("file", sorted(RELEASED.glob("format_*")), ids=lambda file: file.name)
def test_released_weights_reproduce_recorded_outputs(file):
    settings = {key: value for key, value in Config.fromfile(TINY).model.backbone.items() if key != "type"}
    model = MLT(**settings, init_cfg=dict(type="Pretrained", checkpoint=file)).eval()
    model.init_weights()
    (last,) = model(torch.arange(3 * 40 * 56.0).sin().reshape(1, 3, 40, 56))
    assert last[0, :3].flatten(1).norm(dim=1).tolist() == pytest.approx(OUTPUTS[file.name[:8]], rel=1e-4)


@pytest.mark.parametrize("version", range(FORMAT_VERSION + 1))
def test_released_checkpoint_resumes_schedule_and_optimizer(version, data):
    arguments = [TINY, "--data-root", data["imagenet"], "--resume", RELEASED / f"format_{version}.pth"]
    with pytest.raises(SystemExit, match="total batch size of 8, and this run's is 16"):
        run_train(*arguments, "--cfg-options", "train_dataloader.batch_size=16")
    run_train(*arguments, "--work-dir", "run")
    assert read_logged_values(Path("run"), "lr")[0] == pytest.approx(1.9397e-3, rel=1e-4)
    assert {int(state["step"]) for state in read_last_checkpoint("run")["optimizer"]["state"].values()} == {
        12
    }
    assert read_last_checkpoint("run")["meta"]["mlt_format"] == FORMAT_VERSION


def test_default_model_reproduces_recorded_outputs():
    """The same keys must keep the same meaning. numpy guarantees this generator's stream."""
    random, model = np.random.RandomState(0), MLT().double().eval()
    for key, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():
            values = random.standard_normal(tensor.shape) / np.sqrt(tensor[0].numel())
            tensor.copy_(torch.from_numpy(np.abs(values) + 0.5 if key.endswith("running_var") else values))
    feature_maps = model(torch.from_numpy(random.standard_normal((1, 3, 70, 45))))
    assert [stage[0, :, -1, 0].sum().item() for stage in feature_maps] == pytest.approx(
        [1.9670679, 11.415709, 3.1771212, -15.3923037], rel=1e-6
    )
