from pathlib import Path

import pytest
from mmengine import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from mlt_mm.checkpoint import reading

from ..helpers import DEMOS, TINY, get_last_checkpoint_path, read_last_checkpoint, run_test, run_train


@pytest.mark.slow
def test_train_and_test_do_not_overwrite_config_or_config_copy(data):
    text = f"_base_ = {str(DEMOS['imagenet'])!r}\ntrain_cfg = dict(max_epochs=11, val_interval=11)\n"
    Path("user.py").write_text(text)
    data_root = ["--data-root", data["imagenet"]]
    run_train("user.py", *data_root, "--work-dir", ".")
    run_train("user.py", *data_root, "--work-dir", "run")
    copy = Path("run/user.py").read_text()
    for config, work_dir in [("user.py", "."), ("user.py", "run"), ("run/user.py", "run")]:
        run_test(config, get_last_checkpoint_path(Path("run")), *data_root, "--work-dir", work_dir, "--tta")

    assert (Path("user.py").read_text(), Path("run/user.py").read_text()) == (text, copy)
    assert Config.fromfile("run/user.py").train_dataloader.dataset.data_root == str(data["imagenet"])


@RUNNERS.register_module()
class CustomRunner(Runner):
    def train(self):
        Path("custom_runner_ran").touch()
        return super().train()


def test_custom_runner_type_inherits_mlt_runner(data):
    job = [TINY, "--data-root", data["imagenet"], "--cfg-options"]
    run_train(*job, "runner_type=CustomRunner", "train_cfg.max_epochs=1", "--work-dir", "run")
    assert (Path("custom_runner_ran").exists(), read_last_checkpoint("run")["meta"]["total_batch"]) == (
        True,
        8,
    )
    with pytest.raises(SystemExit, match="subclass of mmengine's Runner"):
        run_train(*job, "runner_type=FlexibleRunner")


@pytest.mark.slow
def test_checkpoint_without_config_is_read_once(classifier_checkpoint, monkeypatch):
    paths = []
    monkeypatch.setattr(reading, "verify_checksums", lambda path, name: paths.append(path))
    run_test(classifier_checkpoint.parent, "--work-dir", ".")
    assert paths == [classifier_checkpoint]
