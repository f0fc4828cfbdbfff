"""`--pretrained distill`: one job that distills the backbone and then fine-tunes it."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from PIL import Image

from mlt_mm.checkpoint.layouts import select_by_prefix
from mlt_mm.data.pairs import BaseSegDataset
from mlt_mm.distill.features import FeatureDistiller
from mlt_mm.engine.hooks.preemption import PreemptionHook

from ..distill.teachers import save_timm_teacher
from ..helpers import (
    ON_CPU,
    SMALL,
    TOOLS,
    build_training_config,
    read_last_checkpoint,
    run_program,
    run_train,
    write_config,
)
from ..templates.layouts import STUFF, TEMPLATES, write_class_directories, write_image_mask_pairs
from ..templates.test_templates import write_narrow_template

WORK_DIR, STAGE_DIR = Path("run"), Path("run/distill")
DISTILL = ("--pretrained", "distill", "--teacher", "teacher")


@pytest.fixture
def job(data):
    """The arguments of a classification job with 2 steps per stage."""
    save_timm_teacher("cnn")
    width, loader = dict(in_channels=SMALL["arch"]["widths"][-1]), dict(num_workers=0)
    config = write_config(
        TEMPLATES["imagenet"],
        model=dict(backbone=SMALL, neck=width, head=width),
        train_dataloader=loader,
        val_dataloader=loader,
        randomness=dict(seed=0),
    )
    root = write_class_directories(data)
    return [config, "--data-root", root, "--work-dir", WORK_DIR, "--epochs", 1, "--batch-size", 16, *DISTILL]


def read_backbone(work_dir):
    return select_by_prefix("backbone.", read_last_checkpoint(work_dir)["state_dict"])


def read_image_list(directory=STAGE_DIR):
    return {
        Path(path).relative_to(Path.cwd()) for path in json.loads((directory / "images.json").read_text())
    }


def write_noise_images(directory, count):
    paths = {Path(directory, f"noise{index}.png") for index in range(count)}
    Path(directory).mkdir()
    for seed, path in enumerate(sorted(paths)):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    return paths


def run_until_sigterm(monkeypatch, arguments, work_dir):
    """Run a job, and send SIGTERM during the first step of the stage that writes to `work_dir`."""

    def send_signal(hook, runner, *args, **kwargs):
        hook.is_saved = False
        if Path(runner.work_dir) == work_dir.absolute():
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(PreemptionHook, "before_train_iter", send_signal)
        run_train(*arguments)


def test_template_message_offers_distillation_and_timm_first():
    with pytest.raises(ValueError, match=r"(?s)--pretrained distill.*--backbone.*--pretrained none") as error:
        build_training_config(TEMPLATES["imagenet"])
    assert "ImageNet" not in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pretrained", "none", "--unlabeled", "."], "--unlabeled has no effect"),
        (["--pretrained", "none", "--distill-steps", 5], "--distill-steps has no effect"),
        (["--pretrained", "distill", "--unlabeled", "missing"], "missing has no image.*--unlabeled"),
        (["--pretrained", "distill", "--teacher-weights", "a.pth"], "needs the architecture"),
        (["--pretrained", "distill", "--cfg-options", "load_from=a.pth"], "loads a.pth"),
    ],
)
def test_conflicting_options_fail_before_the_data_is_read(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_training_config(TEMPLATES["imagenet"], "--data-root", "missing", *arguments)


@pytest.mark.slow
def test_fine_tuning_starts_from_the_distilled_backbone_and_no_evaluation_image_is_used(job):
    extra_images = write_noise_images("own/extra", 16)
    Path("own/test/unknown").mkdir(parents=True)
    Image.new("RGB", (64, 64), "red").save("own/test/unknown/red.png")
    for index, directory in enumerate(("own/train", "own/val", "own/test")):
        shutil.copy(next(Path(directory).glob("*/*")), f"own/extra/other{index}.jpg")
    run_train(*job, "--unlabeled", "own", "--lr", 1e-9, "--no-validate")
    assert read_image_list() == {*Path("own/train").glob("*/*"), *extra_images}
    assert read_last_checkpoint(STAGE_DIR)["meta"]["iter"] == 3  # one epoch of 48 images
    distilled, fine_tuned = read_backbone(STAGE_DIR), read_backbone(WORK_DIR)
    for key in (key for key in distilled if key.endswith(("weight", "bias"))):
        torch.testing.assert_close(fine_tuned[key], distilled[key], atol=1e-6, rtol=0)
    assert "teacher" not in read_last_checkpoint(WORK_DIR)["meta"]  # no soft labels


@pytest.mark.slow
def test_resume_continues_each_stage_and_overwrite_replaces_both(job, monkeypatch):
    run_train(*job)
    expected = read_last_checkpoint(WORK_DIR)["state_dict"]
    step_inputs, forward = [], FeatureDistiller.forward

    def record_step(model, inputs, *args, **kwargs):
        step_inputs.append(inputs)
        return forward(model, inputs, *args, **kwargs)

    monkeypatch.setattr(FeatureDistiller, "forward", record_step)
    run_until_sigterm(monkeypatch, [*job, "--overwrite"], STAGE_DIR)
    assert not list(WORK_DIR.glob("*.pth"))  # --resume would continue the replaced run
    with pytest.raises(SystemExit, match="distill contains another run's checkpoints"):
        run_train(*job)
    run_until_sigterm(monkeypatch, [*job, "--resume"], WORK_DIR)
    (WORK_DIR / "resume.pth").unlink()  # as if the job was killed before its first fine-tuning checkpoint
    (WORK_DIR / "last_checkpoint").unlink()
    run_until_sigterm(monkeypatch, [*job, "--resume"], WORK_DIR)
    shutil.rmtree("teacher")
    run_train(*job, "--resume")
    assert len(step_inputs) == 2
    torch.testing.assert_close(read_last_checkpoint(WORK_DIR)["state_dict"], expected, atol=0, rtol=0)


@pytest.mark.slow
def test_invalid_validation_set_fails_before_distillation(job):
    image = next(Path("own/train").glob("*/*"))
    shutil.copy(image, Path("own/val", image.parent.name, "copy.jpg"))
    with pytest.raises(SystemExit, match=r"copy\.jpg in val is identical"):
        run_train(*job)
    assert not STAGE_DIR.exists()


@pytest.mark.slow
def test_smoke_test_uses_the_automatic_split_and_pixel_range(data):
    save_timm_teacher("cnn")
    root = write_image_mask_pairs(data)
    for kind in ("images", "annotations"):  # no split
        shutil.rmtree(root / kind / "val")
        for file in (root / kind / "train").iterdir():
            file.rename(root / kind / file.name)
        (root / kind / "train").rmdir()
    for file in list(root.glob("images/*")):
        Image.fromarray(np.array(Image.open(file).convert("L"), np.uint16) * 16).save(
            file.with_suffix(".png")
        )
        file.unlink()
    arguments = [write_narrow_template("ade20k"), "--data-root", root, "--classes", *STUFF, *DISTILL]
    run_train(*arguments, "--work-dir", WORK_DIR, "--unlabeled", root / "images", "--smoke-test", "--amp")
    assert [path.name for path in WORK_DIR.iterdir()] == ["smoke-test"]
    stage_dir = WORK_DIR / "smoke-test/distill"
    cfg, stage_cfg = (
        Config.fromstring(read_last_checkpoint(directory / "smoke-test")["meta"]["cfg"], ".py")
        for directory in (WORK_DIR, stage_dir)
    )
    assert stage_cfg.pixel_range == cfg.pixel_range != "8-bit"
    settings = {**cfg.val_dataloader.dataset, "indices": None, "pipeline": []}
    dataset = BaseSegDataset(**{key: settings[key] for key in settings.keys() - {"type", "_scope_"}})
    held_out = {Path(dataset.get_data_info(index)["img_path"]) for index in range(len(dataset))}
    assert held_out
    assert read_image_list(stage_dir) == set(root.glob("images/*")) - held_out


@pytest.mark.slow
def test_two_ranks(job):
    extra_images = write_noise_images("extra", 2)
    config, *options = job
    run_program(TOOLS / "dist_train.sh", config, 2, *options, "--unlabeled", "extra", "--resume", **ON_CPU)
    assert read_image_list() == {*Path("own/train").glob("*/*"), *extra_images}
    stages = [read_last_checkpoint(directory)["meta"] for directory in (STAGE_DIR, WORK_DIR)]
    assert [(meta["total_batch"], meta["iter"]) for meta in stages] == [(16, 3), (16, 2)]
