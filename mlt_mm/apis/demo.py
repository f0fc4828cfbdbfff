"""The demo's jobs. They run tools/train.py and tools/test.py, and print each command line."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from PIL import Image, ImageDraw

from ..config.shipped import TOOLS
from ..utils.errors import UsageError
from ..utils.output_policy import check_directory_is_writable
from ..utils.progress import ProgressBar, is_interactive_terminal

_LOG_FILENAME = "output.log"
_STEP_PATTERN = re.compile(r"\(train\) +(\[.*?\d\]) .*eta: (\d+:\d+:\d+).* loss: (\S+)")


@dataclass(frozen=True)
class DemoJob:
    dataset: str  # also the name of the config and of the work directory
    model: str
    min_scores: dict[str, float]  # in percent: far above chance, and far below those of a normal run


CLASSIFIER_JOB = DemoJob("imagenet", "Classifier", {"accuracy/top1": 70})
DOWNSTREAM_JOBS = (
    DemoJob("coco", "Mask R-CNN", {"coco/bbox_mAP": 25, "coco/segm_mAP": 25}),
    DemoJob("ade20k", "UperNet", {"mIoU": 50}),
    DemoJob("cityscapes", "Semantic FPN", {"mIoU": 50}),
)


def prepare_demo_directory(work_dir: Path) -> None:
    """Create `work_dir`, which must be empty or an earlier demo's, because the demo overwrites its files."""
    marker = work_dir / CLASSIFIER_JOB.dataset / _LOG_FILENAME
    check_directory_is_writable(work_dir)
    if not marker.is_file() and any(work_dir.glob("*")):
        raise UsageError(
            f"{work_dir} contains files that the demo did not write. Pass an empty or new --work-dir."
        )
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def train_job(job: DemoJob, data_root: Path, work_dir: Path, pretrained: Path | None) -> Path:
    """Train the model of `job`, and return the path of its last checkpoint."""
    pretrained_options = ["--pretrained", _format_path(pretrained)] if pretrained else []
    _run_tool("train", job, data_root, work_dir / job.dataset, [*pretrained_options, "--no-validate"])
    return Path((work_dir / job.dataset / "last_checkpoint").read_text())


def evaluate_job(job: DemoJob, data_root: Path, work_dir: Path, checkpoint: Path) -> dict[str, float]:
    """Test `checkpoint`, and return the metrics of `job` in percent."""
    test_directory = work_dir / job.dataset / "test"
    visualization_directory = work_dir / "pictures" / job.dataset
    _run_tool(
        "test",
        job,
        data_root,
        test_directory,
        [_format_path(checkpoint), "--show-dir", _format_path(visualization_directory)],
    )
    metrics = json.loads(max(test_directory.glob("*/*.json")).read_text())  # the names are timestamps
    # CocoMetric reports fractions, and nothing at all for a model that detects nothing.
    return {name: metrics.get(name, 0) * (100 if name.startswith("coco/") else 1) for name in job.min_scores}


def draw_prediction_grid(jobs: list[DemoJob], work_dir: Path) -> Path:
    """Save a grid with one row of visualizations for each of `jobs`, and return its path."""
    width, row_height, caption_height = 1200, 150, 24
    grid = Image.new("RGB", (width, len(jobs) * (row_height + caption_height)), "white")
    for row, job in enumerate(jobs):
        top, left = row * (row_height + caption_height), 0
        caption = (
            job.model if job is CLASSIFIER_JOB else f"{job.model}: ground truth (left) and prediction (right)"
        )
        ImageDraw.Draw(grid).text((4, top + 8), caption, fill="black")
        files = sorted((work_dir / "pictures" / job.dataset).rglob("*.png"))
        with Image.open(files[0]) as first_image:
            size = (first_image.width * row_height // first_image.height, row_height)
        for file in files[:: max(len(files) // (width // size[0]), 1)][: width // size[0]]:
            with Image.open(file) as image:
                grid.paste(image.resize((size[0] - 6, size[1])), (left, top + caption_height))
            left += size[0]
    grid.save(work_dir / "predictions.png")
    return work_dir / "predictions.png"


def _run_tool(tool: str, job: DemoJob, data_root: Path, work_dir: Path, options: list[str]) -> None:
    """Run `tool` and print its command and progress. Its full output goes to a log file in `work_dir`."""
    arguments = [
        f"demo/{job.dataset}",
        *options,
        "--overwrite",
        "--data-root",
        _format_path(data_root),
        "--work-dir",
        _format_path(work_dir),
    ]
    print(f"$ mlt-mm {tool} {shlex.join(arguments)}", flush=True)
    work_dir.mkdir(parents=True, exist_ok=True)
    log_path = work_dir / _LOG_FILENAME
    command = [sys.executable, "-u", str(TOOLS / f"{tool}.py"), *arguments]
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process,
    ):
        _show_progress(process.stdout or (), log_file)
    if process.returncode:
        log_tail = "\n".join(log_path.read_text().splitlines()[-20:])
        raise UsageError(f"mlt-mm {tool} failed. The end of its output in {log_path}:\n{log_tail}")


def _show_progress(lines: Iterable[str], log_file: TextIO) -> None:
    """Copy `lines` to `log_file`, and show the training steps that they report."""
    bar, start_time = None, time.monotonic()
    try:
        for line in lines:
            log_file.write(line)
            if not (match := _STEP_PATTERN.search(line)):
                continue
            step, eta, loss = match.groups()
            if not is_interactive_terminal():
                print(f"    step {step}  time left {eta}  loss {loss}", flush=True)
                continue
            bar = bar or ProgressBar()
            hours, minutes, seconds = map(int, eta.split(":"))
            elapsed, remaining = time.monotonic() - start_time, 3600 * hours + 60 * minutes + seconds
            bar.update("    Training", elapsed / (elapsed + remaining), [step, f"loss {loss}"], remaining)
    finally:
        if bar:
            bar.stop()


def _format_path(path: Path) -> str:
    return os.path.relpath(path) if path.resolve().is_relative_to(Path.cwd()) else str(path)
