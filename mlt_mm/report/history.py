"""The curves of a training run, from the logs of the launches that led to its current state."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..engine.hooks.launch_record import LAUNCH_RECORD_PATH

_SCALARS_PATH = "vis_data/scalars.json"
_UNPLOTTED_KEYS = ("step", "time", "data_time")


class Launch(NamedTuple):
    log_dir: Path
    record: dict[str, Any]  # a LaunchRecord
    end_iteration: float  # the next launch resumed from here, and repeated any later iterations


def list_launches(log_dir: Path) -> list[Launch]:
    """Return the launch in `log_dir` and those that it continues through --resume, oldest first."""
    launches = [Launch(log_dir, _read_record(log_dir), float("inf"))]
    while start := launches[0].record.get("start_iteration"):
        for directory in _list_earlier_directories(launches[0]):
            record = _read_record(directory)
            # Either it saved the resumed checkpoint, or it resumed from it too and may have validated it.
            if record.get("is_training") and record["start_iteration"] <= start <= max(
                record["start_iteration"], record["checkpoint_iteration"]
            ):
                launches.insert(0, Launch(directory, record, start))
                break
        else:
            break
    return launches


def read_curves(launches: list[Launch], *, are_metrics_by_epoch: bool) -> dict[str, list[dict[str, Any]]]:
    """Return the logged values of `launches`: a list for "training" and one for "validation"."""
    training, validation = {}, {}
    for launch in launches:
        iteration = launch.record.get("start_iteration", 0)
        step_size = launch.record.get("batch_counts", {}).get("train", 0) if are_metrics_by_epoch else 1
        for entry in _read_json_lines(launch.log_dir / _SCALARS_PATH):
            if "iter" in entry:
                iteration = entry["iter"]
                rates = (value for name, value in entry.items() if name == "lr" or name.endswith(".lr"))
                training_values = {"loss": entry.get("loss"), "lr": next(rates, None)}
                if iteration <= launch.end_iteration:
                    training[iteration] = {"iteration": iteration, **training_values}
                continue
            # In a loop without epochs, the epoch is always 0.
            iteration = entry.get("step", 0) * step_size or iteration
            metrics = {name: value for name, value in entry.items() if name not in _UNPLOTTED_KEYS}
            if iteration <= launch.end_iteration:
                validation[iteration] = {"iteration": iteration, "metrics": metrics}
    return {"training": list(training.values()), "validation": list(validation.values())}


def _list_earlier_directories(launch: Launch) -> list[Path]:
    """Return the log directories that precede `launch`, newest first. Their names are timestamps."""
    # The checkpoint may come from another work directory, which may have been moved since.
    for work_dir in (Path(launch.record["loaded_checkpoint"] or "").parent, launch.log_dir.parent):
        directories = [path.parents[1] for path in work_dir.glob(f"*/{LAUNCH_RECORD_PATH}")]
        if earlier := [directory for directory in directories if directory.name < launch.log_dir.name]:
            return sorted(earlier, reverse=True)
    return []


def _read_record(log_dir: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads((log_dir / LAUNCH_RECORD_PATH).read_bytes())
    return {}


def _read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):  # a killed job may leave an incomplete line
            yield json.loads(line)
