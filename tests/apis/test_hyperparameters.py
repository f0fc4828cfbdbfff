"""--epochs, --lr, --batch-size and --image-size, and the summary at the end of training."""

import shlex
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.registry import PARAM_SCHEDULERS

from mlt_mm.apis import UsageError, test_model, train_model
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.selection import resolve_checkpoint
from mlt_mm.config.hyperparameters import set_epochs, set_learning_rate, set_total_batch_size
from mlt_mm.trained import load_trained
from mlt_mm.utils.config_tree import walk_dicts

from ..helpers import TINY, build_training_config, read_logged_values, run_train, write_config
from ..released.runs import RUNS

WARMUP = dict(type="LinearLR", start_factor=0.001, end=20, convert_to_iter_based=True)
COSINE = dict(type="CosineAnnealingLR", begin=20, end=200, T_max=180, eta_min=1e-5)
STEPS = dict(type="MultiStepLR", begin=0, end=12, milestones=[8, 11], gamma=0.1)


def create_config(epochs, *schedulers, **entries):
    return Config(
        dict(
            train_cfg=dict(max_epochs=epochs),
            param_scheduler=list(schedulers),
            optim_wrapper=dict(optimizer=dict(lr=1e-3)),
            train_dataloader=dict(batch_size=2),
            **entries,
        )
    )


def compute_learning_rates(cfg, epoch_length=10):
    """Return the learning rate of each iteration under mmengine's schedulers."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], cfg.optim_wrapper.optimizer.lr)
    defaults = dict(optimizer=optimizer, epoch_length=epoch_length, end=cfg.train_cfg.max_epochs)
    schedulers = [PARAM_SCHEDULERS.build(entry, default_args=defaults) for entry in cfg.param_scheduler]
    rates = []
    for iteration in range(1, cfg.train_cfg.max_epochs * epoch_length + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        for scheduler in schedulers:
            if not scheduler.by_epoch or iteration % epoch_length == 0:
                scheduler.step()
    return rates


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(epochs=st.integers(1, 60), lr=st.floats(1e-6, 1))
def test_scaled_schedule_peaks_at_lr_and_decays_until_last_epoch(epochs, lr):
    cfg = create_config(200, WARMUP, COSINE)
    set_epochs(cfg, epochs)
    set_learning_rate(cfg, lr)
    rates = compute_learning_rates(cfg)
    assert max(rates) == pytest.approx(lr)
    assert rates.index(max(rates)) <= max(epochs + 5, 10)  # a tenth of the run, to the nearest epoch
    assert cfg.param_scheduler[-1].eta_min == pytest.approx(lr / 100)
    decay_epochs = epochs - cfg.param_scheduler[-1].begin
    assert (cfg.param_scheduler[-1].T_max, cfg.param_scheduler[-1].end) == (decay_epochs, epochs)


@pytest.mark.parametrize(
    ("epochs", "factors"), [(1, [1]), (3, [1, 1, 0.1]), (24, [1] * 16 + [0.1] * 6 + [0.01] * 2)]
)
def test_milestones_follow_epochs(epochs, factors):
    cfg = create_config(12, STEPS)
    set_epochs(cfg, epochs)
    assert compute_learning_rates(cfg, 1) == pytest.approx([1e-3 * factor for factor in factors])


@pytest.mark.parametrize(
    ("cfg", "key"),
    [
        (create_config(12, dict(type="StepLR", step_size=4)), "param_scheduler.0"),
        (create_config(12, STEPS, dict(type="PolyLR", by_epoch=False, end=900)), "param_scheduler.1"),
        (create_config(200, dict(type="LinearLR", end=20)), "the warm-up"),
        (create_config(12, custom_hooks=[dict(type="PipelineSwitchHook", switch_epoch=9)]), "custom_hooks.0"),
    ],
)
def test_unscalable_schedule_is_rejected(cfg, key):
    with pytest.raises(UsageError, match=rf"cannot scale {key}.*train_cfg\.max_epochs"):
        set_epochs(cfg, 3)


def test_batch_size_is_total_over_ranks():
    cfg = create_config(1)
    set_total_batch_size(cfg, 12, ranks=4)
    assert cfg.train_dataloader.batch_size == 3
    with pytest.raises(UsageError, match="multiple of 4"):
        set_total_batch_size(cfg, 6, ranks=4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(epochs=0), "epochs must be a positive integer"),
        (dict(image_size=31), "image_size must be from 32 to 16384"),
        (dict(lr=float("nan")), "lr must be a positive number"),
        (dict(epochs=2, cfg_options={"train_cfg": {"max_epochs": 3}}), "--epochs would replace"),
        (dict(lr=0.1, cfg_options={"optim_wrapper.optimizer.lr": 1}), "--lr would replace"),
        (dict(batch_size=2, cfg_options={"total_batch.size": 4}), "--batch-size would replace"),
        (
            dict(image_size=64, cfg_options={"val_dataloader.dataset.pipeline.2.crop_size": 4}),
            "--image-size would replace",
        ),
        (dict(image_size=64), r"train_dataloader\.dataset\.pipeline\.N\.scale"),
        (dict(config=RUNS["amp"].config, pretrained="none", epochs=2), r"train_cfg\.max_iters=N"),
    ],
)
def test_option_without_one_meaning_is_rejected_before_writing(arguments, message):
    with pytest.raises(UsageError, match=message):
        train_model(**{"config": TINY, **arguments})
    assert not list(Path().iterdir())


def test_recipe_takes_options_with_accumulation_and_scaling(data):
    options = ["--epochs", 3, "--lr", 0.25, "--batch-size", 6, "--accumulate", 2, "--auto-scale-lr"]
    cfg = build_training_config(TINY, "--data-root", data["imagenet"], *options)
    assert (cfg.train_cfg.max_epochs, cfg.optim_wrapper.optimizer.lr) == (3, 0.25)
    assert (cfg.train_dataloader.batch_size, cfg.accumulate, cfg.auto_scale_lr.enable) == (6, 2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "run_name"),
    [
        ("classification", "classification"),
        ("object_detection", "instance_segmentation"),
        ("instance_segmentation", "instance_segmentation"),
        ("semantic_segmentation", "semantic_segmentation"),
    ],
)
def test_task_name_selects_template_that_takes_options(task, run_name):
    run = RUNS[run_name]
    run.write_inputs()
    options = ["--epochs", 7, "--lr", 0.25, "--batch-size", 3, "--image-size", 160]
    cfg = build_training_config(task, *run.train_arguments[1:], *options)
    assert Path(cfg.work_dir) == Path("work_dirs", task)
    assert (cfg.train_cfg.max_epochs, cfg.optim_wrapper.optimizer.lr) == (7, 0.25)
    assert cfg.train_dataloader.batch_size == 3
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        sizes = [
            step.get(key) for step in walk_dicts(loader.dataset.pipeline) for key in ("scale", "crop_size")
        ]
        assert any(size == 160 or (isinstance(size, tuple) and 160 in size) for size in sizes)
    assert cfg.test_dataloader.dataset.metainfo.template.name == task


@pytest.mark.slow
def test_options_reach_training_summary_test_and_resume(capsys):
    run, work_dir = RUNS["classification"], Path("my run's").absolute()
    run.write_inputs()
    options = ["--epochs", 3, "--lr", 0.01, "--batch-size", 6, "--image-size", 64]
    keep_all = ["--cfg-options", "default_hooks.checkpoint.max_keep_ckpts=3"]
    run_train(*run.train_arguments, "--work-dir", work_dir, *options, *keep_all)
    summary = dict(line.strip().split(":", 1) for line in capsys.readouterr().out.splitlines()[-4:])
    summary = {key: value.strip() for key, value in summary.items()}
    rates, scores = (read_logged_values(work_dir, key) for key in ("lr", "accuracy/top1"))
    assert len(rates) == 3 * 12 // 6
    assert rates[0] == pytest.approx(0.01 * 0.01)
    assert summary["Best score"] == f"{max(scores):.4f} accuracy/top1"
    assert summary["Checkpoint"] == resolve_checkpoint(work_dir)
    assert Path(summary["Report"]).is_file()
    assert shlex.split(summary["Next"]) == ["mlt-mm", "test", str(work_dir)]
    assert test_model(work_dir)["accuracy/top1"] == pytest.approx(max(scores))
    assert load_trained(summary["Checkpoint"]).pipeline[2]["crop_size"] == 64

    job = dict(config=run.config, data_root="data", resume=work_dir / "epoch_1.pth", work_dir="resumed")
    with pytest.raises(UsageError, match="trained with --image-size 64, not 96"):
        train_model(**job, image_size=96)
    result = train_model(**job)
    assert read_logged_values(result.work_dir, "lr") == pytest.approx(rates[2:])
    assert read_checkpoint(result.checkpoint)["meta"]["dataset_meta"]["template"]["image_size"] == 64


@pytest.mark.slow
def test_result_names_best_checkpoint_of_first_metric_and_config_for_test(data):
    hooks = dict(checkpoint=dict(save_best=["accuracy/top2", "accuracy/top1"], rule="greater"))
    config = write_config(TINY, default_hooks=hooks, val_evaluator=dict(topk=(1, 2)))
    result = train_model(config, data_root=data["imagenet"], epochs=2)
    assert result.best_checkpoint == resolve_checkpoint(result.work_dir)
    assert Path(result.best_checkpoint).name.startswith("best_accuracy_top2_")
    assert result.best_score == pytest.approx(max(read_logged_values(result.work_dir, "accuracy/top2")))
    assert shlex.split(result.next_command)[2:] == [str(result.work_dir / "job.py"), result.best_checkpoint]


def test_run_shorter_than_warmup_skips_later_phase(data):
    schedule = [
        dict(type="LinearLR", start_factor=0.2, by_epoch=False, end=5),
        dict(type="CosineAnnealingLR", by_epoch=False, begin=5),
    ]
    config = write_config(TINY, param_scheduler=schedule)
    run_train(config, "--data-root", data["imagenet"], "--work-dir", "run", "--epochs", 1, "--lr", 0.001)
    assert read_logged_values(Path("run"), "lr") == pytest.approx([0.0002, 0.0004, 0.0006, 0.0008])
    logs = "".join(path.read_text() for path in Path("run").glob("*/*.log"))
    assert "ends at iteration 4, so it never reaches CosineAnnealingLR" in logs
