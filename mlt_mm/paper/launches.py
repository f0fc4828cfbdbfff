"""Reading the log directories of a work directory. Their configs are parsed and never executed."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..checkpoint.stored_config import parse_config
from ..engine.hooks.launch_record import LAUNCH_RECORD_PATH, LaunchRecord
from ..utils.errors import UsageError
from .legacy_logs import parse_legacy_log
from .table_specs import Metric

_CONFIG_PATH = "vis_data/config.py"
_WORK_DIR_HINT = "Pass the work directory of a run, or a directory that contains several."


@dataclass(frozen=True)
class Launch:
    """One invocation of the train or test command. Each creates its own log directory."""

    log_dir: Path
    cfg: dict[str, Any]
    record: LaunchRecord
    scalars: list[dict[str, Any]]  # the logged losses and metrics, oldest first

    @property
    def has_trained(self) -> bool:
        """False for a test, and for a training job that failed before its training loop started."""
        return self.record.is_training or bool(self.losses)

    @property
    def losses(self) -> dict[int, float]:
        """The training loss by iteration."""
        return {entry["step"]: entry["loss"] for entry in self.scalars if "loss" in entry}

    @property
    def total_batch_size(self) -> int:
        return self.record.world_size * self.get_batch_size("train")

    @property
    def evaluation_split(self) -> str:
        return "val" if self.has_trained else "test"

    @property
    def logger_cfg(self) -> dict[str, Any]:
        return (self.cfg.get("default_hooks") or {}).get("logger") or {}

    def list_scores(self, metrics: Mapping[str, Metric]) -> list[tuple[int | None, dict[str, float]]]:
        """Return the step of each evaluation, oldest first, with its finite `metrics` in percent."""
        evaluations = []
        for entry in self.scalars:
            scores = {
                name: value * metric.scale
                for name, metric in metrics.items()
                if isinstance(value := entry.get(metric.log_key), int | float) and math.isfinite(value)
            }
            if scores:
                evaluations.append((entry.get("step"), scores))
        return evaluations

    def get_batch_size(self, split: str) -> int:
        """Return the batch size of one rank."""
        return (self.cfg.get(f"{split}_dataloader") or {}).get("batch_size", 1)


def find_work_dirs(path: Path) -> list[Path]:
    """Return the work directories among `path` and its subdirectories, to a depth of two."""
    if not path.is_dir():
        raise UsageError(f"{path} is not a directory. {_WORK_DIR_HINT}")
    work_dirs = {
        file.parents[2] for depth in range(3) for file in path.glob(f"{'*/' * depth}*/{_CONFIG_PATH}")
    }
    if not work_dirs:
        raise UsageError(f"{path} contains no TIMESTAMP/{_CONFIG_PATH}. {_WORK_DIR_HINT}")
    return sorted(work_dirs)


def read_launches(work_dir: Path) -> list[Launch]:
    """Return the launches in `work_dir`, oldest first. Raises UsageError if a file is unreadable."""
    return [_read_launch(file.parents[1]) for file in sorted(work_dir.glob(f"*/{_CONFIG_PATH}"))]


def _read_launch(log_dir: Path) -> Launch:
    cfg = parse_config(_read_text(log_dir / _CONFIG_PATH), str(log_dir / _CONFIG_PATH))
    if (log_dir / LAUNCH_RECORD_PATH).exists():
        record = _read_record(log_dir / LAUNCH_RECORD_PATH)
    else:
        record = parse_legacy_log(_read_text(log_dir / f"{log_dir.name}.log"), cfg)
    return Launch(log_dir, cfg, record, _read_scalars(log_dir))


def _read_record(path: Path) -> LaunchRecord:
    """Read `path`, ignoring any keys that a later version adds."""
    text = _read_text(path)
    try:
        values = json.loads(text)
        return LaunchRecord(**{field.name: values[field.name] for field in fields(LaunchRecord)})
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is not a valid launch record ({type(error).__name__}: {error}). "
            "Delete it to read the .log file instead."
        ) from error


def _read_scalars(log_dir: Path) -> list[dict[str, Any]]:
    entries = []
    # Training writes the first file, and a test writes the second.
    for path in (log_dir / "vis_data/scalars.json", log_dir / f"{log_dir.name}.json"):
        for line in _read_text(path).splitlines():
            with suppress(ValueError):  # a killed job may leave an incomplete line
                entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict)]


def _read_text(path: Path) -> str:
    """Return the contents of `path`, or an empty string if it does not exist."""
    try:
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from error
