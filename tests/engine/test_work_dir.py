import os
from pathlib import Path

import pytest
from mmengine import Config

from mlt_mm.engine.work_dir import find_last_checkpoint, lock_work_dir

from ..helpers import TINY, read_last_checkpoint, run_train
from .helpers import lock_in_child_process, mark_slow_after_first


@pytest.mark.parametrize(
    "options",
    mark_slow_after_first(
        [[], ["default_hooks.checkpoint.out_dir=store", "default_hooks.checkpoint.filename_tmpl=e{}.ckpt"]]
    ),
)
def test_train_does_not_overwrite_checkpoints_of_other_run(options, data):
    job = [TINY, "--data-root", data["imagenet"], "--cfg-options", "train_cfg.max_epochs=1", *options]
    run_train(*job, "--work-dir", "first")
    run_train(*job, "--work-dir", "second")
    other_checkpoint = Path("second/last_checkpoint").read_text()
    original_contents = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    for flags in ([], ["--smoke-test"], ["--resume", other_checkpoint], [f"load_from={other_checkpoint}"]):
        with pytest.raises(
            SystemExit, match=r"first contains another run's checkpoints.*--resume.*--work-dir"
        ):
            run_train(*job, *flags, "--work-dir", "first")
    assert {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()} == original_contents
    run_train(*job, "--work-dir", "first", "--resume")


@pytest.mark.slow
def test_smoke_tests_and_unrelated_files_do_not_block_training(data):
    job = [TINY, "--data-root", data["imagenet"], "--work-dir", "."]
    Path("imagenet.pth").touch()
    for flags in (["--smoke-test"], ["--smoke-test"], []):
        run_train(*job, *flags)
    assert read_last_checkpoint(".")["meta"]["iter"] == 12


def test_work_dir_lock_rejects_second_job(data):
    with (
        lock_in_child_process(lock_work_dir(Config(dict(work_dir=".", resume=False)))) as pid,
        pytest.raises(SystemExit, match=rf"Another job is training in \. \(process {pid} on"),
    ):
        run_train(TINY, "--data-root", data["imagenet"], "--work-dir", ".")


@pytest.mark.parametrize("pointer", [None, "", "/gone/iter_30.pth"])
def test_find_last_checkpoint_falls_back_to_newest_file(pointer):
    for age, name in enumerate(["best_mIoU_iter_10.pth", "iter_10.pth", "iter_9.pth"]):
        Path(name).touch()
        os.utime(name, (1000 - age, 1000 - age))
    if pointer is not None:
        Path("last_checkpoint").write_text(pointer)
    assert find_last_checkpoint(Config(dict(work_dir="."))) == "iter_10.pth"


def test_find_last_checkpoint_stays_in_copied_work_dir():
    Path("epoch_1.pth").touch()
    Path("copy").mkdir()
    Path("copy/last_checkpoint").write_text(str(Path("epoch_1.pth").absolute()))
    assert find_last_checkpoint(Config(dict(work_dir="copy"))) == "copy/epoch_1.pth"
