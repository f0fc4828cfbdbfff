import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from mmengine import Config, ConfigDict

from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.data.folders import ImageNet

from ..helpers import (
    DEMOS,
    TINY,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    run_train,
    write_config,
)
from ..probes import read_records
from .helpers import mark_slow_after_first, requires_cpu_scaler

EPOCHS = dict(train_cfg=dict(max_epochs=2), default_hooks=dict(checkpoint=dict(interval=1)))
ITERATIONS = dict(
    train_cfg=dict(max_iters=8, val_interval=4), default_hooks=dict(checkpoint=dict(interval=4))
)
SCHEDULE = Config.fromfile(TINY).to_dict()["param_scheduler"]
TASKS = dict(
    imagenet=(TINY, EPOCHS, "accuracy/top1"),
    coco=(DEMOS["coco"], EPOCHS, "auto"),
    ade20k=(DEMOS["ade20k"], ITERATIONS, "mIoU"),
    cityscapes=(DEMOS["cityscapes"], ITERATIONS, "mIoU"),
)


@pytest.fixture
def train(data):
    """A function that trains a task for 8 steps, validating after 4 and 8, and returns the step trace."""

    def run(work_dir, *flags, name="imagenet", hooks=(), loader=None, **entries):
        base, length, metric = TASKS[name]
        pipeline = Config.fromfile(base).to_dict()["train_dataloader"]["dataset"]["pipeline"]
        dataset = dict(pipeline=[dict(type="RecordReads"), *pipeline])
        dataset.update({} if name == "imagenet" else dict(indices=16 if name == "coco" else 10))
        config = write_config(
            base,
            **{**length, "param_scheduler": SCHEDULE, **entries},
            train_dataloader={"dataset": dataset, **(loader or {})},
            custom_hooks=[dict(type="Trace"), *hooks],
        )
        options = [f"default_hooks.checkpoint.save_best={metric}", "model.backbone.drop_path_rate=0.3"]
        job = ["--data-root", data[name], "--work-dir", work_dir, "--pretrained", "none"]
        Path("reads").write_text("")
        run_train(config, *job, *flags, "--cfg-options", *options)
        return read_records(Path(work_dir, "trace.0"))

    return run


@pytest.fixture(scope="module")
def baseline_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("resume") / "baseline"


@pytest.fixture
def baseline_trace(train, baseline_directory):
    """The trace of an uninterrupted default run, which is trained once and linked as `baseline`."""
    if not baseline_directory.exists():
        train(baseline_directory)
    Path("baseline").symlink_to(baseline_directory)
    return read_records("baseline/trace.0")


def run_until_interrupted(train, *args, hooks=(), step=5, kind="sigterm", in_validation=False, **kwargs):
    fault = dict(type="Fault", kind=kind, step=step, in_validation=in_validation)
    with pytest.raises((SystemExit, ValueError), match=r"^143$|planted"):
        train(*args, hooks=[*hooks, fault], **kwargs)


def assert_same_state(first, second):
    first, second = read_last_checkpoint(first), read_last_checkpoint(second)
    for part in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(first.get(part), second.get(part), rtol=0, atol=0)
    torch.testing.assert_close(first["optimizer"]["state"], second["optimizer"]["state"], rtol=0, atol=0)
    assert first["optimizer"].get("loss_scaler") == second["optimizer"].get("loss_scaler")
    assert first["param_schedulers"] == second["param_schedulers"]
    scores = [checkpoint["message_hub"]["runtime_info"].get("best_score") for checkpoint in (first, second)]
    assert scores[0] == scores[1]


@pytest.mark.parametrize(
    ("name", "workers"),
    mark_slow_after_first([*((name, 0) for name in TASKS), ("imagenet", 2), ("cityscapes", 2)]),
)
def test_resume_equals_uninterrupted_run_and_reads_no_skipped_sample(name, workers, train):
    hooks = [dict(type="EMAHook", momentum=0.3)]
    job = dict(name=name, hooks=hooks, randomness=dict(seed=3, deterministic=True))
    baseline_trace = train("baseline", **job)
    job["loader"] = dict(num_workers=workers, persistent_workers=True)
    run_until_interrupted(train, "interrupted", **job)
    assert (
        get_last_checkpoint_path(Path("interrupted")).name,
        read_last_checkpoint("interrupted")["meta"]["iter"],
    ) == ("resume.pth", 6)
    # With no seed in the config, as in the recipes, it must come from the checkpoint.
    job["randomness"]["seed"] = None
    assert train("interrupted", "--resume", **job) == baseline_trace

    assert len(baseline_trace) == 8
    assert_same_state("baseline", "interrupted")
    assert not Path("interrupted/resume.pth").exists()
    expected_images = [image for step in baseline_trace[6:] for image in step["images"]]
    prefetched = (
        2 * workers * len(baseline_trace[0]["images"]) if "max_iters" in TASKS[name][1]["train_cfg"] else 0
    )
    assert len(expected_images) <= len(read_records("reads")) <= len(expected_images) + prefetched
    assert set(expected_images) <= set(read_records("reads"))


@pytest.mark.slow
@pytest.mark.every_stack
@pytest.mark.parametrize("step", [3, 4, 7])
def test_resume_at_epoch_boundary_equals_uninterrupted_run(step, train, baseline_trace):
    run_until_interrupted(train, "interrupted", step=step)
    assert train("interrupted", "--resume") == baseline_trace
    assert_same_state("baseline", "interrupted")
    assert read_logged_values(Path("interrupted"), "accuracy/top1") == read_logged_values(
        Path("baseline"), "accuracy/top1"
    )


@pytest.mark.parametrize("kind", mark_slow_after_first(["sigterm", "raise"]))
def test_resume_repeats_interrupted_validation_and_keeps_best_score(kind, train):
    hooks = [dict(type="Scores", by_step=[(4, 90.0), (8, 10.0)]), dict(type="EMAHook", momentum=0.3)]
    # No scheduled checkpoint is due before that validation.
    job = dict(hooks=hooks, default_hooks=dict(checkpoint=dict(interval=2)))
    train("baseline", **job)
    run_until_interrupted(train, "interrupted", step=3, kind=kind, in_validation=True, **job)
    assert read_logged_values(Path("interrupted"), "accuracy/top1") == []
    train("interrupted", "--resume", **job)

    assert_same_state("baseline", "interrupted")
    assert read_last_checkpoint("interrupted")["message_hub"]["runtime_info"]["best_score"] == 90
    assert [file.name for file in Path("interrupted").glob("best*")] == ["best_accuracy_top1_epoch_1.pth"]


@pytest.mark.slow
def test_resume_does_not_repeat_finished_validation(train):
    hooks = [dict(type="Scores", by_step=[(4, 90.0), (8, 10.0)])]
    train("run", hooks=hooks)
    train("run", "--resume", hooks=hooks)
    assert read_logged_values(Path("run"), "accuracy/top1") == [90, 10]


@pytest.mark.slow
def test_resume_in_copied_work_dir_keeps_original_best_checkpoint(train):
    hooks = [dict(type="Scores", by_step=[(4, 10.0), (8, 90.0)])]
    run_until_interrupted(train, "first", hooks=hooks)
    shutil.copytree("first", "copy")
    train("copy", "--resume", hooks=hooks)
    assert [file.name[-11:] for file in Path("first").glob("best*")] == ["epoch_1.pth"]
    assert [file.name[-11:] for file in Path("copy").glob("best*")] == ["epoch_2.pth"]


@pytest.mark.slow
@requires_cpu_scaler
def test_resume_restores_loss_scale(train):
    wrapper = dict(type="ScaledOnCPU", loss_scale=dict(init_scale=4.0, growth_interval=4))
    train("baseline", optim_wrapper=wrapper)
    run_until_interrupted(train, "interrupted", optim_wrapper=wrapper)
    train("interrupted", "--resume", optim_wrapper=wrapper)
    assert_same_state("baseline", "interrupted")
    assert read_last_checkpoint("interrupted")["optimizer"]["loss_scaler"]["scale"] == 16


@pytest.mark.slow
def test_sigterm_waits_for_accumulative_counts_step(train):
    job = dict(optim_wrapper=dict(accumulative_counts=2), loader=dict(batch_size=8))
    train("baseline", **job)
    run_until_interrupted(train, "interrupted", step=4, **job)
    assert read_last_checkpoint("interrupted")["meta"]["iter"] == 6
    train("interrupted", "--resume", **job)
    assert_same_state("baseline", "interrupted")


@pytest.mark.slow
def test_resume_late_in_long_run_reads_only_remaining_samples(train):
    job = dict(name="cityscapes", train_cfg=dict(max_iters=160_000, val_interval=10**6))
    run_until_interrupted(train, "run", step=1, **job)
    checkpoint = read_last_checkpoint("run")
    checkpoint["meta"]["iter"] = 159_998
    torch.save(checkpoint, "run/resume.pth")
    last_steps = train("run", "--resume", "--no-validate", **job)[2:]
    assert [step["step"] for step in last_steps] == [159_998, 159_999]
    assert read_records("reads") == [image for step in last_steps for image in step["images"]]


@pytest.mark.slow
def test_resume_with_accumulation_keeps_learning_rates_and_images(train, baseline_trace):
    run_until_interrupted(train, "interrupted")
    assert train("interrupted", "--resume", "--accumulate", "4") == baseline_trace


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    mark_slow_after_first(
        [
            ([], dict(loader=dict(batch_size=4)), "total batch size of 8, and this run's is 4"),
            (["--smoke-test"], dict(loader=dict(batch_size=4)), "total batch size of 8, and this run's is 4"),
            ([], dict(hooks=[]), "trained with an EMAHook"),
            ([], dict(optim_wrapper=dict(accumulative_counts=2)), "same optim_wrapper.accumulative_counts"),
            (
                [],
                dict(loader=dict(dataset=dict(indices=16))),
                "dataset.indices: not set in the checkpoint, 16 now",
            ),
            (["run/best_accuracy_top1_epoch_1.pth"], {}, "no training state"),
        ]
    ),
)
def test_resume_rejects_incompatible_run(flags, changes, message, train):
    job = dict(hooks=[dict(type="EMAHook")])
    run_until_interrupted(train, "run", **job)
    config = Path("run/job.py").read_text()
    with pytest.raises(SystemExit, match=message):
        train("run", "--resume", *flags, **{**job, **changes})
    assert read_checkpoint("run/resume.pth")["meta"]["iter"] == 6
    assert Path("run/job.py").read_text() == config


def test_resume_rejects_changed_training_settings(train):
    run_until_interrupted(train, "run")
    schedule = [SCHEDULE[0], {**SCHEDULE[1], "eta_min": 1e-5}]
    changes = dict(
        randomness=dict(seed=99),
        optim_wrapper=dict(optimizer=dict(lr=0.5, betas=(0.5, 0.9))),
        param_scheduler=schedule,
        data_preprocessor=dict(to_rgb=False),
        model=dict(backbone=dict(norm_eval=True)),
        loader=dict(sampler=dict(shuffle=False)),
    )
    for flags in ([], ["--smoke-test"]):
        with pytest.raises(SystemExit, match="other settings") as error:
            train("run", "--resume", *flags, **changes)
        keys = re.findall(r"^  (\S+): .* in the checkpoint", str(error.value), re.MULTILINE)
        assert {key.removeprefix("model.") for key in keys} == {
            "randomness.seed",
            "optim_wrapper.optimizer.lr",
            "optim_wrapper.optimizer.betas",
            "param_scheduler.1.eta_min",
            "data_preprocessor.to_rgb",
            "backbone.norm_eval",
            "train_dataloader.sampler.shuffle",
        }
    assert read_last_checkpoint("run")["meta"]["iter"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["imagenet", "coco", "cityscapes"])
def test_resume_accepts_moved_data_and_execution_settings(name, train, data, monkeypatch):
    run_until_interrupted(train, "run", name=name, step=6)
    monkeypatch.setitem(data, name, shutil.copytree(data[name], Path("moved").absolute()))
    changes = dict(name=name, model=dict(backbone=dict(with_cp=True)), log_level="WARNING")
    train("run", "--resume", "--smoke-test", **changes)
    train("run", "--resume", "--no-validate", **changes)
    assert read_last_checkpoint("run")["meta"]["iter"] == 8


@pytest.mark.slow
def test_resume_rejects_changed_epoch_length(train, data, monkeypatch):
    run_until_interrupted(train, "run")
    monkeypatch.setitem(data, "imagenet", shutil.copytree(data["imagenet"], Path("smaller").absolute()))
    labels = Path("smaller/meta/train.txt")
    for line in labels.read_text().splitlines()[16:]:
        Path("smaller/train", line.split()[0]).unlink()
    labels.write_text("".join(labels.read_text().splitlines(keepends=True)[:16]))
    with pytest.raises(SystemExit, match="does not match this run's epochs of 2 steps"):
        train("run", "--resume", train_cfg=dict(max_epochs=4))


@pytest.mark.slow
def test_changed_validation_resets_best_score(train):
    hooks = [dict(type="Scores", by_step=[(4, 90.0), (8, 10.0)])]
    run_until_interrupted(train, "run", hooks=hooks)
    train("run", "--resume", hooks=hooks, val_dataloader=dict(dataset=dict(indices=2)))
    assert read_last_checkpoint("run")["message_hub"]["runtime_info"]["best_score"] == 10
    assert sorted(file.name[-11:] for file in Path("run").glob("best*")) == ["epoch_1.pth", "epoch_2.pth"]


@pytest.mark.slow
def test_early_stopping_survives_resume(train):
    def configure(patience):
        hook = dict(type="EarlyStoppingHook", monitor="accuracy/top1", patience=patience, min_delta=1000)
        return dict(hooks=[hook], train_cfg=dict(max_epochs=9, val_interval=1))

    run_until_interrupted(train, "run", step=9, **configure(2))
    for patience, expected_epoch in (2, 3), (2, 3), (3, 4):
        train("run", "--resume", **configure(patience))
        assert get_last_checkpoint_path(Path("run")).name == f"epoch_{expected_epoch}.pth"


@pytest.mark.slow
def test_sigint_saves_resumable_checkpoint(train, baseline_trace):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(SystemExit, match=r"^130$"):
        train("interrupted", hooks=[dict(type="Fault", kind="sigint", step=5)])
    signal.signal(signal.SIGINT, previous)
    assert read_last_checkpoint("interrupted")["meta"]["iter"] == 6
    assert train("interrupted", "--resume") == baseline_trace


@pytest.mark.parametrize("site", ["north", pytest.param("south", marks=pytest.mark.slow)])
def test_resume_warns_only_about_changed_metainfo(site, train, monkeypatch):
    metainfo = dict(source=ConfigDict(site="north"))  # a template's metainfo also has a ConfigDict
    monkeypatch.setattr(ImageNet, "METAINFO", {**ImageNet.METAINFO, **metainfo})
    run_until_interrupted(train, "run", step=7)
    metainfo["source"].site = site
    train("run", "--resume", "--no-validate")
    log = max(Path("run").glob("*/*.log")).read_text()
    assert "resumed epoch" in log
    assert ("The dataset metainfo from the resumed checkpoint is different" in log) == (site != "north")
