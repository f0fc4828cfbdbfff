"""Validating runs, and the tables command that reports them."""

import shutil
from pathlib import Path

import pytest

from mlt_mm import config_path
from mlt_mm.benchmark.flops import MultiplyAdds
from mlt_mm.cli import tables
from mlt_mm.engine.hooks.launch_record import LAUNCH_RECORD_PATH
from mlt_mm.paper import TABLES
from mlt_mm.paper.curves import plot_loss_curves
from mlt_mm.paper.runs import judge
from mlt_mm.paper.settings import compare_evaluation_settings, compare_training_settings
from mlt_mm.paper.shipped import load_shipped_config
from mlt_mm.paper.sizes import ModelSize

from ..helpers import build_training_config, read_logged_values, read_test_metrics
from .conftest import (
    CLASSIFIER,
    CONFIG,
    DETECTOR,
    RECORD,
    REMOVE_WEIGHTS,
    SCALARS,
    SEGMENTOR,
    delete_files,
    list_log_dirs,
    replace_in_launch,
    set_image_counts,
)
from .documented import normalize_markdown

CONFIGS = dict(imagenet=CLASSIFIER, coco=DETECTOR, cityscapes=SEGMENTOR)
# Each edits launch.json, or else the equivalent config or log text.
LOAD_WHOLE_MODEL = (r'(load_from ?= ?|"loaded_checkpoint": )(None|null)', r'\1"a.pth"')
DOUBLE_WORLD_SIZE = (r'(GPU number|"world_size"): 1', r"\1: 2")
RESUME_LATER = (r'(epoch: 1, iter|"start_iteration"): 2', r"\1: 4")


def get_reasons(work_dirs, dataset):
    result = judge(work_dirs / dataset, CONFIGS[dataset])
    assert bool(result.reasons) != bool(result.scores)
    return "\n".join(result.reasons)


def test_judge_merges_resumed_launches(work_dirs):
    work_dir = work_dirs / "imagenet"
    result = judge(work_dir)
    assert (result.config, result.reasons, len(list_log_dirs(work_dir))) == (CLASSIFIER, (), 2)
    assert result.scores == {"top1": read_logged_values(work_dir, "accuracy/top1")[-1], "top5": 100}
    assert (result.metadata["Seed"], result.metadata["Total batch size"]) == ("7", "4")
    assert result.losses == dict(enumerate(read_logged_values(work_dir, "loss"), start=1))
    (line,) = plot_loss_curves([result]).axes[0].lines
    assert list(line.get_xdata()) == [0.5, 1, 1.5, 2, 2.5, 3]


@pytest.mark.parametrize("dataset", CONFIGS)
def test_judge_gives_same_result_from_log_text(copied_runs, dataset):
    expected = judge(copied_runs / dataset, CONFIGS[dataset])
    delete_files(copied_runs, LAUNCH_RECORD_PATH)
    assert expected.scores
    assert judge(copied_runs / dataset, CONFIGS[dataset]) == expected


def test_judge_accepts_old_run_resumed_with_launch_record(copied_runs):
    expected = judge(copied_runs / "imagenet")
    (list_log_dirs(copied_runs / "imagenet")[0] / LAUNCH_RECORD_PATH).unlink()
    assert judge(copied_runs / "imagenet") == expected


def test_judge_converts_coco_scores_to_percent(work_dirs):
    names = [f"{metric}_mAP{iou}" for metric in ("bbox", "segm") for iou in ("", "_50", "_75")]
    for index, name in enumerate(names, start=1):  # after two iterations, the real scores are all 0
        replace_in_launch(work_dirs / "coco", 0, SCALARS, rf'(?<="coco/{name}": )[^,]+', f"0.{index}")
    expected = dict(zip(TABLES["4"].scores, range(10, 70, 10), strict=True))
    assert judge(work_dirs / "coco", DETECTOR).scores == pytest.approx(expected)


def test_judge_uses_test_launch_without_validation(work_dirs):
    work_dir = work_dirs / "cityscapes"
    assert judge(work_dir, SEGMENTOR).scores == {"miou": read_test_metrics(work_dir)["mIoU"]}
    shutil.rmtree(list_log_dirs(work_dir)[1])
    assert "no score for iter_2.pth: run tools/test.py" in get_reasons(work_dirs, "cityscapes")


@pytest.mark.parametrize(
    ("dataset", "edit", "reason"),
    [
        ("imagenet", (0, CONFIG, "max_epochs=3", "max_epochs=2"), "max_epochs is 2, but the row uses 3"),
        ("imagenet", (1, CONFIG, "lr=0.002", "lr=0.02"), "optim_wrapper.optimizer.lr is 0.02"),
        ("imagenet", (1, CONFIG, "type='MLT'", "type='MLT', ffn='mlp'"), "model.backbone.ffn is 'mlp'"),
        ("imagenet", (0, CONFIG, "split='train'", "split='val'"), "train_dataloader.dataset.split is 'val'"),
        ("imagenet", (1, CONFIG, "split='val'", "split='train'"), "the test protocol differs"),
        ("imagenet", (0, CONFIG, "runs/imagenet'", "runs/imagenet/smoke-test'"), "is a smoke test"),
        ("imagenet", (0, CONFIG, "enable=False", "enable=True"), "auto_scale_lr changed"),
        ("imagenet", (0, CONFIG, r"\Z", "open('executed', 'w')"), "more than plain values"),
        ("imagenet", (0, RECORD, *LOAD_WHOLE_MODEL), "whole model in a.pth"),
        ("imagenet", (1, RECORD, "imagenet/epoch_1", "other/epoch_1"), "which belongs to another run"),
        ("imagenet", (1, RECORD, *DOUBLE_WORLD_SIZE), "total batch size is 8, but the row uses 4"),
        ("imagenet", (1, RECORD, *RESUME_LATER), "iterations 2 to 4 are missing"),
        ("imagenet", (1, SCALARS, r'.*top1.*"step": 3}', '{"accu'), "no score for epoch_3.pth"),
        ("coco", (0, RECORD, "epoch_3.pth", "epoch_2.pth"), f"of {CLASSIFIER}: expected epoch_3.pth"),
        ("coco", (0, RECORD, *REMOVE_WEIGHTS), "started from random weights"),
        ("cityscapes", (1, CONFIG, "mode='whole'", "mode='slide'"), "model.test_cfg.mode is 'slide'"),
        ("cityscapes", (1, RECORD, "iter_2.pth", "iter_1.pth"), "no score for iter_2.pth"),
    ],
)
def test_judge_rejects_deviating_run(work_dirs, dataset, edit, reason):
    replace_in_launch(work_dirs / dataset, *edit)
    assert reason in get_reasons(work_dirs, dataset)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ((r"Epoch\(train", "Iter(train"), "do not show the length of an epoch"),
        ((r"(?s).+", ""), "is missing or truncated"),
    ],
)
def test_judge_rejects_incomplete_log_text(copied_runs, edit, reason):
    delete_files(copied_runs, LAUNCH_RECORD_PATH)
    replace_in_launch(copied_runs / "coco", 0, ["*.log"], *edit)
    assert reason in get_reasons(copied_runs, "coco")


@pytest.mark.parametrize("text", ["", "[]", "{}"])
def test_judge_reports_invalid_launch_record(copied_runs, text):
    (list_log_dirs(copied_runs / "coco")[0] / LAUNCH_RECORD_PATH).write_text(text)
    assert "launch.json is not a valid launch record" in get_reasons(copied_runs, "coco")


@pytest.mark.parametrize(
    ("deleted_index", "reason"),
    [(0, "logs of the first 2 iterations"), (1, "unfinished, at iteration 2 of 6")],
)
def test_judge_rejects_partial_run_and_its_downstream_run(work_dirs, deleted_index, reason):
    shutil.rmtree(list_log_dirs(work_dirs / "imagenet")[deleted_index])
    assert reason in get_reasons(work_dirs, "imagenet")
    assert reason in get_reasons(work_dirs, "coco")


@pytest.mark.parametrize("dataset", ["coco", "cityscapes"])
def test_judge_counts_checkpoint_as_progress_without_logged_losses(work_dirs, dataset):
    replace_in_launch(work_dirs / dataset, 0, SCALARS, r'.*"loss".*\n', "")
    assert get_reasons(work_dirs, dataset) == ""


def test_judge_marks_pretrained_weights_without_logs(work_dirs):
    replace_in_launch(work_dirs / "coco", 0, RECORD, "runs/imagenet/epoch_3", "downloads/mlt")
    assert "mlt.pth (origin unchecked" in judge(work_dirs / "coco", DETECTOR).metadata["Pretrained weights"]


@pytest.mark.parametrize("dataset", CONFIGS)
def test_judge_rejects_dataset_of_other_size(work_dirs, dataset, monkeypatch):
    set_image_counts(monkeypatch, dataset, val=500)
    assert "the evaluation set has" in get_reasons(work_dirs, dataset)
    set_image_counts(monkeypatch, dataset, train=2975)
    assert "the training set has" in get_reasons(work_dirs, dataset)


def test_judge_checks_segmentation_dataset_without_checkpoint(copied_runs, monkeypatch):
    (copied_runs / "cityscapes/iter_2.pth").unlink()
    set_image_counts(monkeypatch, "cityscapes", train=2975)
    assert "the training set has" in get_reasons(copied_runs, "cityscapes")


@pytest.mark.parametrize(
    "name",
    ["mlt-mlp_8xb16-200e_in1k", "mask-rcnn_r18_fpn_8xb1-ms-1x_coco", "fpn_r50_4xb2-80k_cityscapes-512x1024"],
)
def test_settings_comparison_ignores_execution_options(name, data, monkeypatch):
    monkeypatch.setattr("mlt_mm.engine.optim.amp.has_bfloat16", lambda *_: True)
    data_root = data[Path(config_path(name)).parent.name]
    options = ["train_cfg.val_interval=5", "model.backbone.with_cp=True", "train_dataloader.num_workers=0"]
    cfg = build_training_config(name, "--data-root", data_root, "--amp", "--cfg-options", *options).to_dict()
    row_cfg = load_shipped_config(name)
    assert compare_training_settings(cfg, row_cfg) == []
    assert compare_evaluation_settings(cfg, row_cfg, "val") == []


def test_tables_command_averages_valid_runs_and_reports_excluded_runs(copied_runs, capsys, monkeypatch):
    # test_complexity.py checks the real counts of this table, which take seconds.
    size = ModelSize(14_000_000, MultiplyAdds(3 * 10**9, 10**9), MultiplyAdds(2 * 10**9, 10**8))
    monkeypatch.setattr("mlt_mm.paper.tables.compute_model_size", lambda *_: size)
    for name in ("seed|8", "zcopy", "short"):
        shutil.copytree(copied_runs / "imagenet", Path("more", name))
    replace_in_launch(Path("more/seed|8"), 0, RECORD, '"seed": 7', '"seed": 8')
    replace_in_launch(Path("more/short"), 0, CONFIG, "max_epochs=3", "max_epochs=2")
    for work_dir, score in [(copied_runs / "imagenet", "70.0"), (Path("more/seed|8"), "72.0")]:
        replace_in_launch(work_dir, 1, SCALARS, r'(?<=top1": )[^,]+', score)
    capsys.readouterr()
    tables.main(["runs/imagenet", "more", "--table", "6a", "--plot", "new/loss.png"])
    stdout, stderr = capsys.readouterr()
    assert stdout.startswith("### Table 6a")
    for expected in (
        "| SHSA + MLP | 36.1 | 14.00 | 3.00 | 4.00 | 2.00 | 2.10 | 71.2 |  |\n",
        "| 14.0 | 14.00 | 3.00 | 4.00 | 2.00 | 2.10 | 79.3 | 71.0 ± 1.4 (2 runs) |\n",
        r"| more/seed\|8 | 8 | 4 | float32 | none | epoch_3.pth on val, single scale, center crop | 72.0 |",
    ):
        assert normalize_markdown(expected) in normalize_markdown(stdout)
    assert f"more/short is excluded (most similar row: {CLASSIFIER}):\n  train_cfg.max_epochs is 2" in stderr
    assert "the run is a copy of runs/imagenet" in stderr
    assert Path("new/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing"], "missing is not a directory"),
        (["."], "contains no TIMESTAMP/vis_data/config.py"),
        (["--plot", "loss.txt"], "--plot expects an image file name"),
        (["--plot", "loss.png"], "Figure 6 needs the work directory of a finished run"),
    ],
)
def test_tables_command_rejects_invalid_arguments(args, message):
    with pytest.raises(SystemExit, match=message):
        tables.main(args)
