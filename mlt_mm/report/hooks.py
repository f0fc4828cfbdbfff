"""The hooks that write the report of a training run and of a test."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process, master_only
from mmengine.hooks import Hook, LoggerHook
from mmengine.runner import EpochBasedTrainLoop, Runner

from ..engine.hooks.checkpoint import get_best_checkpoint
from ..engine.run_outputs import list_input_files
from ..tasks import get_task
from ..utils.atomic import write_atomically
from ..utils.errors import UsageError
from ..utils.output_policy import check_outputs, is_tracked_output, write_tracked_output
from .evaluation import EvaluationRecorder, log_failure
from .history import list_launches, read_curves
from .page import render_page

HTML_FILENAME = "report.html"
JSON_FILENAME = "report.json"
LOG_SUBDIRECTORY = "report"  # the only JSON file directly in a test's log directory is that of its metrics
_VALIDATION_PATH = "vis_data/validation.json"  # in a log directory, for the report of a resumed run


class _ReportHook(Hook):
    priority = "LOWEST"  # after the logger and the checkpoint hook
    path: Path | None = None  # on rank 0, the HTML file once it is written
    _recorder: EvaluationRecorder

    def _after_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None, mode: str = "train"
    ) -> None:
        if mode != "train":
            self._recorder.add_outputs(outputs)

    def _write_report(self, runner: Runner, report: Mapping[str, Any], directory: Path) -> None:
        """Write the JSON file first, so that it exists even if the page cannot be rendered."""
        report = _replace_nonfinite(report)
        evaluation = dict(report["evaluation"] or {})
        display = evaluation.pop("display", {})
        content = json.dumps({**report, "evaluation": evaluation or None})
        write_tracked_output(directory / JSON_FILENAME, f"{content}\n".encode())
        write_tracked_output(directory / HTML_FILENAME, render_page(report, display, get_task(runner.cfg)))
        self.path = (directory / HTML_FILENAME).absolute()


class EvaluationReportHook(_ReportHook):
    """Writes the report of a test into its log directory, which is new, so it replaces nothing."""

    def before_test_epoch(self, runner: Runner) -> None:
        self._recorder = EvaluationRecorder(runner, runner.test_loop)

    def after_test_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        self._recorder.gather()
        if not is_main_process():
            return
        with log_failure(runner, "The report was not written"):
            evaluation = {
                "checkpoint": str(runner.cfg.get("load_from")),
                **self._recorder.describe(metrics or {}),
            }
            report = {"job": "test", "config": _get_config_name(runner), "evaluation": evaluation}
            self._write_report(runner, report, Path(runner.log_dir, LOG_SUBDIRECTORY))
            runner.logger.info(f"Saved the report to {self.path}")


class TrainingReportHook(_ReportHook):
    """Writes the report of a training run into its work directory, when the run has finished.

    It describes the validation of the best checkpoint, or the last validation if there is no such checkpoint.
    """

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        """Delete an earlier run's report after the first step, when --overwrite deletes its checkpoints."""
        if runner.iter == 0 and is_main_process():
            with log_failure(runner, "The previous report was not deleted"):
                for path in filter(is_tracked_output, _list_work_dir_files(runner)):
                    path.unlink()

    def before_val_epoch(self, runner: Runner) -> None:
        self._recorder = EvaluationRecorder(runner, runner.val_loop)
        self._previous_best = _get_best_checkpoint(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        self._recorder.gather()
        if is_main_process():
            with log_failure(runner, "The report lacks this validation"):
                self._save_validation(runner, metrics or {})
        del self._recorder  # a detector's holds all predictions

    def _save_validation(self, runner: Runner, metrics: Mapping[str, Any]) -> None:
        """Describe the validation only if the report may show it, because that reads and draws images."""
        best = _get_best_checkpoint(runner)
        is_best = best != self._previous_best
        is_last = runner.iter >= runner.max_iters or getattr(runner.train_loop, "stop_training", False)
        if is_best or (is_last and not _find_validation(runner)):
            validation = {"iteration": runner.iter, "best_checkpoint": best if is_best else None}
            content = json.dumps(validation | self._recorder.describe(metrics))
            write_atomically(Path(runner.log_dir, _VALIDATION_PATH), content, fsync=False)

    @master_only
    def after_train(self, runner: Runner) -> None:
        with log_failure(runner, "The training has finished, but its report was not written"):
            loggers = [hook for hook in runner.hooks if isinstance(hook, LoggerHook)]
            are_metrics_by_epoch = bool(loggers) and loggers[0].log_metric_by_epoch
            has_epochs = isinstance(runner.train_loop, EpochBasedTrainLoop)
            launches = list_launches(Path(runner.log_dir))
            report = {
                "job": "train",
                "config": _get_config_name(runner),
                "first_iteration": launches[0].record.get("start_iteration", 0),
                "last_iteration": runner.iter,
                "epoch_length": len(runner.train_dataloader) if has_epochs else None,
                "evaluation": _find_validation(runner),
                "curves": read_curves(launches, are_metrics_by_epoch=are_metrics_by_epoch),
            }
            self._write_report(runner, report, _select_directory(runner))


def _get_best_checkpoint(runner: Runner) -> dict[str, Any] | None:
    """Return the `best_checkpoint` entry of report.json."""
    if best := get_best_checkpoint(runner):
        return {"filename": Path(best.path).name, "metric": best.metric, "score": best.score}
    return None


def _find_validation(runner: Runner) -> dict[str, Any] | None:
    """Return the saved validation of the best checkpoint, or else that of the current weights, if any."""
    validations: list[dict[str, Any]] = []
    for launch in list_launches(Path(runner.log_dir)):
        with suppress(OSError, ValueError):
            validations.insert(0, json.loads((launch.log_dir / _VALIDATION_PATH).read_bytes()))
    best = _get_best_checkpoint(runner)
    candidates = [item for item in validations if best and item["best_checkpoint"] == best]
    candidates += [
        item | {"best_checkpoint": None} for item in validations if item["iteration"] == runner.iter
    ]
    return next(iter(candidates), None)


def _list_work_dir_files(runner: Runner) -> list[Path]:
    return [Path(runner.work_dir, name) for name in (HTML_FILENAME, JSON_FILENAME)]


def _select_directory(runner: Runner) -> Path:
    """Return the work directory, unless the output policy protects a file of the report's name in it."""
    paths = _list_work_dir_files(runner)
    try:
        check_outputs(paths, list_input_files(runner.cfg), getattr(runner, "overwrite", False))
    except UsageError:
        directory = Path(runner.log_dir, LOG_SUBDIRECTORY)
        runner.logger.warning(
            f"{paths[0]} or {JSON_FILENAME} beside it is not an unmodified earlier report, so it is kept. "
            f"The report is in {directory} instead."
        )
        return directory
    return Path(runner.work_dir)


def _get_config_name(runner: Runner) -> str:
    return Path(runner.cfg.filename or runner.work_dir).stem


def _replace_nonfinite(value: Any) -> Any:
    """Return `value` with None for each NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_nonfinite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
