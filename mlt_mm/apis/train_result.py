"""The result of a training run, and the summary that the train command prints."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

from ..checkpoint.reading import is_remote
from ..engine.hooks.checkpoint import get_best_checkpoint
from ..engine.work_dir import find_last_checkpoint, get_config_copy_path
from ..utils.config_tree import as_list
from .templates import TEMPLATE_META_KEY


@dataclass(frozen=True)
class TrainResult:
    work_dir: Path  # absolute
    checkpoint: str | None  # path or URL of the last checkpoint; None if the config saves none
    metrics: dict[str, Any]  # of the last validation in this call; empty if there was none
    best_checkpoint: str | None = None  # by the first `save_best` metric; None if the run has none
    best_metric: str | None = None  # the name of that metric
    best_score: float | None = None  # over the whole run, including its attempts before a resume
    report: Path | None = None  # report.html; None if it could not be written
    next_command: str | None = None  # shell-quoted

    def format_summary(self) -> str:
        """Return the score, the checkpoint, the report and the next command, each on one line."""
        scores = [(name, value) for name, value in self.metrics.items() if isinstance(value, float)][:1]
        if self.best_metric and self.best_score is not None:
            scores = [(self.best_metric, self.best_score)]
        rows = {
            **{f"{'Best' if self.best_checkpoint else 'Last'} score": f"{v:.4f} {k}" for k, v in scores},
            "Checkpoint": self.best_checkpoint or self.checkpoint,
            "Report": self.report,
            "Next": self.next_command,
        }
        lines = [f"  {f'{title}:':<12}{value}" for title, value in rows.items() if value]
        return "\n".join(["Training is complete.", *lines])


def create_train_result(runner: Runner, metrics: dict[str, Any], report: Path | None) -> TrainResult:
    """Return the result of the finished `runner`. It reads the work directory, so call it on rank 0."""
    checkpoint = _make_absolute(find_last_checkpoint(runner.cfg))
    best_checkpoint, best_metric, best_score = _get_best(runner)
    return TrainResult(
        Path(runner.work_dir),
        checkpoint,
        metrics,
        best_checkpoint,
        best_metric,
        best_score,
        report,
        _format_next_command(runner.cfg, best_checkpoint or checkpoint),
    )


def _get_best(runner: Runner) -> tuple[str | None, str | None, float | None]:
    """Return the best checkpoint, the metric that selected it, and its score."""
    best = get_best_checkpoint(runner)
    # A run that resumes from another directory has a best score, and no file for it until it is exceeded.
    if not (best and (is_remote(best.path) or Path(best.path).is_file())):
        return None, None, None
    return _make_absolute(best.path), best.metric, best.score


def _make_absolute(checkpoint: str | None) -> str | None:
    return str(Path(checkpoint).absolute()) if checkpoint and not is_remote(checkpoint) else checkpoint


def _format_next_command(cfg: Config, checkpoint: str | None) -> str | None:
    if not checkpoint:
        return None
    if not cfg.get("test_dataloader"):  # a distilled backbone
        return shlex.join(["mlt-mm", "train", "CONFIG", "--pretrained", checkpoint])
    work_dir = Path(cfg.work_dir).absolute()
    metainfo = cfg.test_dataloader.get("dataset", {}).get("metainfo") or {}
    has_custom_code = set(as_list((cfg.get("custom_imports") or {}).get("imports"))) - {"mlt_mm"}
    if TEMPLATE_META_KEY in metainfo and not has_custom_code:
        return shlex.join(
            ["mlt-mm", "test", str(work_dir) if Path(checkpoint).parent == work_dir else checkpoint]
        )
    config_file = Path(get_config_copy_path(cfg) or cfg.filename).absolute()
    return shlex.join(["mlt-mm", "test", str(config_file), checkpoint])
