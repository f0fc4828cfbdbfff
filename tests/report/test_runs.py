"""The reports of real training runs and tests, against their logs."""

import json
import re
import shutil
from pathlib import Path

import pytest

from mlt_mm.report import hooks
from mlt_mm.tasks.classification.error_analysis import ClassificationAnalysis

from ..helpers import (
    TINY,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_test,
    run_train,
    write_config,
)
from ..released.runs import RUNS

METRIC = "accuracy/top1"


def read_report(directory):
    return json.loads(Path(directory, "report.json").read_text(), parse_constant=pytest.fail)


def read_test_report(work_dir):
    (directory,) = Path(work_dir).glob("*/report")
    return read_report(directory)


def read_logs(work_dir):
    return "".join(file.read_text() for file in Path(work_dir).glob("*/*.log"))


@pytest.fixture
def train(data):
    def run_training(*flags, work_dir="run", **entries):
        entries = {"train_cfg": dict(max_epochs=1), **entries}
        run_train(
            write_config(TINY, **entries), "--data-root", data["imagenet"], "--work-dir", work_dir, *flags
        )

    return run_training


@pytest.mark.parametrize(
    "name",
    [
        "classification",
        *(pytest.param(f"{kind}_segmentation", marks=pytest.mark.slow) for kind in ("instance", "semantic")),
    ],
)
def test_reports_equal_the_log(name):
    run, work_dir = RUNS[name], Path("run")
    run.write_inputs()
    run_train(*run.train_arguments, "--work-dir", work_dir)
    report, (best_checkpoint,) = read_report(work_dir), work_dir.glob("best_*.pth")
    evaluation, curves = report["evaluation"], report["curves"]
    best = evaluation["best_checkpoint"]
    scores = read_logged_values(work_dir, best["metric"])
    assert [entry["metrics"][best["metric"]] for entry in curves["validation"]] == scores
    assert [entry["iteration"] / report["epoch_length"] for entry in curves["validation"]] == [1, 2]
    assert (best["filename"], evaluation["metrics"][best["metric"]]) == (best_checkpoint.name, max(scores))
    for key in ("loss", "lr"):
        assert [entry[key] for entry in curves["training"]] == read_logged_values(work_dir, key)
    page = (work_dir / "report.html").read_text()
    assert best_checkpoint.name in page
    assert page.count("<svg") == 3
    assert page.count("<img") >= len(evaluation["worst_images"]) > 0

    run_test(run.config, best_checkpoint, "--data-root", "data", "--work-dir", work_dir)
    assert (work_dir / "report.html").read_text() == page
    tested = read_test_report(work_dir)["evaluation"]
    logged = {key: value if value == value else None for key, value in read_test_metrics(work_dir).items()}
    assert tested["metrics"] == logged
    for key in ("metrics", "classes", "confusion_matrix"):
        assert tested[key] == evaluation[key]


@pytest.mark.slow
@pytest.mark.parametrize("work_dir", ["run", "elsewhere"])
def test_resumed_run_has_whole_curves_and_the_earlier_best_validation(work_dir, train):
    entries = dict(
        train_cfg=dict(max_epochs=3),
        optim_wrapper=dict(optimizer=dict(lr=0.0)),
        model=dict(backbone=dict(norm_eval=True)),  # the score is constant, so the first epoch stays the best
        default_hooks=dict(checkpoint=dict(save_best=METRIC)),
        custom_hooks=[dict(type="Fault", kind="sigterm", step=9)],
    )
    with pytest.raises(SystemExit):
        train(**entries)
    train("--resume", "run/epoch_1.pth", "--overwrite", work_dir=work_dir, **entries)  # repeats six steps
    report = read_report(work_dir)
    assert [entry["iteration"] for entry in report["curves"]["training"]] == list(range(1, 13))
    assert [entry["iteration"] for entry in report["curves"]["validation"]] == [4, 8, 12]
    losses = read_logged_values(Path("run"), "loss")[:4] + read_logged_values(Path(work_dir), "loss")[-8:]
    assert [entry["loss"] for entry in report["curves"]["training"]] == losses
    assert report["evaluation"]["best_checkpoint"]["filename"] == "best_accuracy_top1_epoch_1.pth"
    assert sum(entry["count"] for entry in report["evaluation"]["classes"]) == 5


@pytest.mark.slow
def test_rerun_replaces_only_an_unmodified_report(train):
    train()
    with pytest.raises(SystemExit):
        train("--overwrite", custom_hooks=[dict(type="Fault", kind="sigterm", step=1)])
    assert not list(Path("run").glob("report.*"))  # it described checkpoints that are now deleted
    train("--overwrite")
    first = read_report("run")
    assert [entry["iteration"] for entry in first["curves"]["training"]] == [1, 2, 3, 4]
    assert "last validation" in Path("run/report.html").read_text()
    train("--resume")  # nothing is left to train
    assert read_report("run") == first
    assert not list(Path("run").glob("*/report"))
    Path("run/report.html").write_text("notes")
    train("--resume")
    assert Path("run/report.html").read_text() == "notes"
    assert read_test_report("run") == first


@pytest.mark.parametrize(
    "target",
    [(hooks, "render_page"), pytest.param((ClassificationAnalysis, "_add_sample"), marks=pytest.mark.slow)],
    ids=["page", "counts"],
)
def test_failure_does_not_stop_training(target, train, monkeypatch):
    monkeypatch.setattr(*target, lambda *args: 1 / 0)
    train()
    assert read_last_checkpoint("run")["meta"]["iter"] == 4
    assert re.search("WARNING.*report.*ZeroDivisionError", read_logs("run"))
    evaluation = read_report("run")["evaluation"]
    assert [evaluation["metrics"][METRIC]] == read_logged_values(Path("run"), METRIC)
    assert ("classes" in evaluation) == (target[0] is hooks)


@pytest.mark.slow
def test_distillation_has_only_curves():
    RUNS["distillation"].write_inputs()
    run_train(*RUNS["distillation"].train_arguments, "--work-dir", "run")
    assert read_report("run")["evaluation"] is None
    assert Path("run/report.html").read_text().count("<svg") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--submit", "out"],
        ["--cfg-options", "test_evaluator.format_only=True", "test_evaluator.output_dir=out"],
    ],
    ids=["submit", "format_only"],
)
def test_report_without_scores(flags):
    run = RUNS["amp"]
    run.write_inputs()
    shutil.copytree("data/leftImg8bit/val", "data/leftImg8bit/test")
    run_test(run.config, run.checkpoint, "--data-root", "data", "--work-dir", "run", *flags)
    expected = dict(checkpoint=str(run.checkpoint), image_count=2, metrics={})
    assert read_test_report("run")["evaluation"] == expected
    assert "It computed no scores" in next(Path("run").rglob("report.html")).read_text()
    assert "The report" not in read_logs("run")  # the start of its warnings
