"""The checkpoint that a work directory stands for."""

import os
from pathlib import Path

import pytest
import torch

from mlt_mm.checkpoint.selection import resolve_checkpoint
from mlt_mm.utils.errors import UsageError


def write_work_dir(names, last=None, **runtime_info):
    """Write a run that was moved from /old, and whose later files have earlier modification times."""
    Path("run").mkdir()
    state = {key: value and f"/old/{value}" for key, value in runtime_info.items()}
    for index, name in enumerate(names):
        torch.save({"message_hub": {"runtime_info": state}}, f"run/{name}")
        os.utime(f"run/{name}", (0, 1000 - index))
    if last:
        Path("run/last_checkpoint").write_text(f"/old/{last}")


@pytest.mark.parametrize(
    ("names", "last", "runtime_info", "expected"),
    [
        (["epoch_9.pth", "epoch_10.pth"], None, {}, "epoch_10.pth"),
        (["epoch_9.pth", "epoch_10.pth"], "epoch_9.pth", {}, "epoch_9.pth"),
        (["epoch_9.pth", "epoch_10.pth"], "deleted.pth", {}, "epoch_10.pth"),
        (["iter_9.pth", "resume.pth"], None, {}, "resume.pth"),
        (["best_a_epoch_1.pth"], "deleted.pth", {}, "best_a_epoch_1.pth"),
        # The metric changed at a resume, which keeps the best checkpoint of the earlier one.
        (
            ["best_a_epoch_1.pth", "best_b_epoch_2.pth", "best_c_epoch_1.pth", "epoch_3.pth"],
            "epoch_3.pth",
            dict(best_ckpt="best_b_epoch_2.pth"),
            "best_b_epoch_2.pth",
        ),
        (["best_a_epoch_1.pth", "epoch_3.pth"], "epoch_3.pth", dict(best_ckpt=None), "epoch_3.pth"),
        (
            ["best_z_epoch_1.pth", "best_a_epoch_2.pth", "epoch_3.pth"],
            "epoch_3.pth",
            dict(best_ckpt_z="best_z_epoch_1.pth", best_ckpt_a="best_a_epoch_2.pth"),
            "best_z_epoch_1.pth",
        ),
    ],
)
def test_work_dir_resolves_to_current_best_or_last(names, last, runtime_info, expected, capsys):
    write_work_dir(names, last, **runtime_info)
    assert resolve_checkpoint(Path("run")) == f"run/{expected}"
    kind = "best" if expected.startswith("best") else "last"
    assert capsys.readouterr().err == f"Using the {kind} checkpoint, run/{expected}\n"


@pytest.mark.parametrize("source", ["model.pth", "https://example.invalid/a//b.pth", ""])
def test_other_sources_are_unchanged(source):
    assert resolve_checkpoint(source) == source


def test_pointer_cannot_select_file_outside_directory():
    write_work_dir([])
    torch.save({}, "other.pth")
    Path("run/last_checkpoint").write_text(str(Path("other.pth").absolute()))
    with pytest.raises(UsageError, match="run contains no checkpoint"):
        resolve_checkpoint("run")


def test_several_best_files_without_record_are_rejected():
    write_work_dir(["best_a_epoch_1.pth", "best_b_epoch_2.pth"])
    with pytest.raises(UsageError, match=r"several best.*best_a_epoch_1\.pth, best_b_epoch_2\.pth"):
        resolve_checkpoint("run")
