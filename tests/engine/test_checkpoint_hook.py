import errno
import signal
import sys
from pathlib import Path

import pytest
import torch
from mmengine.fileio import LocalBackend
from mmengine.hooks import CheckpointHook
from mmengine.registry import HOOKS

from ..helpers import (
    TINY,
    TOOLS,
    get_last_checkpoint_path,
    read_last_checkpoint,
    run_program,
    run_train,
    write_config,
)
from .helpers import mark_slow_after_first

KEEP_ONE = dict(checkpoint=dict(max_keep_ckpts=1, save_best="accuracy/top1"))
INCREASING_SCORES = dict(type="Scores", by_step=[(4, 1.0), (8, 2.0), (12, 3.0)])


@HOOKS.register_module()
class CustomCheckpointHook(CheckpointHook):
    def after_train(self, runner):
        Path("finished").touch()


def list_checkpoint_names():
    return sorted(file.name for file in Path("run").iterdir() if ".pth" in file.name)


@pytest.mark.slow
def test_sigkill_during_save_keeps_previous_checkpoint(data):
    hooks = [INCREASING_SCORES, dict(type="Fault", kind="kill_in_save", step=6)]
    job = [write_config(TINY, default_hooks=KEEP_ONE, custom_hooks=hooks), "--data-root", data["imagenet"]]
    result = run_program(sys.executable, TOOLS / "train.py", *job, "--work-dir", "run", check=False)
    assert result.returncode == -signal.SIGKILL
    assert read_last_checkpoint("run")["meta"]["iter"] == 4

    run_train(*job, "--work-dir", "run", "--resume")
    assert read_last_checkpoint("run")["meta"]["iter"] == 12
    assert list_checkpoint_names() == ["best_accuracy_top1_epoch_3.pth", "epoch_3.pth"]


# Each epoch writes its checkpoint, then the best one, then its checkpoint again with the new best score.
@pytest.mark.parametrize(
    ("failing_write", "expected_iteration", "hook"),
    mark_slow_after_first([(4, 4, "CustomCheckpointHook"), (5, 8, None), (6, 8, None)]),
)
def test_full_disk_keeps_last_and_best_checkpoints(
    failing_write, expected_iteration, hook, data, monkeypatch
):
    writes, put = [], LocalBackend.put

    def write_until_disk_is_full(backend, content, path):
        writes.append(path)
        put(backend, content[:1000] if len(writes) == failing_write else content, path)
        if len(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalBackend, "put", write_until_disk_is_full)
    job = [
        write_config(TINY, default_hooks=KEEP_ONE, custom_hooks=[INCREASING_SCORES]),
        "--data-root",
        data["imagenet"],
    ]
    job += ["--work-dir", "run", "--cfg-options", f"default_hooks.checkpoint.type={hook or 'CheckpointHook'}"]
    with pytest.raises(SystemExit, match=r"epoch_2\.pth could not be written: No space left"):
        run_train(*job)
    checkpoint = read_last_checkpoint("run")
    assert checkpoint["meta"]["iter"] == expected_iteration
    best = checkpoint["message_hub"]["runtime_info"]["best_ckpt"]
    assert torch.load(best)["meta"]["iter"] == 4

    run_train(*job, "--resume")
    assert list_checkpoint_names() == ["best_accuracy_top1_epoch_3.pth", "epoch_3.pth"]
    assert Path("finished").exists() == bool(hook)


@pytest.mark.slow
def test_resume_does_not_delete_paths_stored_in_checkpoint(data):
    job = [
        write_config(TINY, default_hooks=KEEP_ONE, custom_hooks=[INCREASING_SCORES]),
        "--data-root",
        data["imagenet"],
    ]
    run_train(TINY, *job[1:], "--work-dir", "other")
    Path("run").mkdir()
    Path("run/notes.txt").write_text("content")
    checkpoint = torch.load("other/epoch_1.pth")
    checkpoint["message_hub"]["runtime_info"].update(best_ckpt="run/notes.txt", last_ckpt="run/notes.txt")
    torch.save(checkpoint, "edited.pth")
    run_train(*job, "--work-dir", "run", "--resume", "edited.pth")
    assert Path("run/notes.txt").read_text() == "content"
    assert get_last_checkpoint_path(Path("run")).name == "epoch_3.pth"
