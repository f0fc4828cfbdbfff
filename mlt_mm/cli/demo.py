"""The demo command."""

import time
from collections.abc import Sequence

from tabulate import tabulate

from ..apis.demo import (
    CLASSIFIER_JOB,
    DOWNSTREAM_JOBS,
    draw_prediction_grid,
    evaluate_job,
    prepare_demo_directory,
    train_job,
)
from ..data.synthetic.datasets import write_datasets
from ..parsers.demo import parse_args
from ..utils.errors import UsageError
from .error_handling import handle_errors


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    work_dir = parse_args(argv).work_dir
    prepare_demo_directory(work_dir)
    start_time = time.monotonic()

    print(f"Generating four small datasets in {work_dir / 'data'}", flush=True)
    data_roots = write_datasets(work_dir / "data", train=320, val=40)
    jobs = [CLASSIFIER_JOB, *DOWNSTREAM_JOBS]
    rows, failures = [], []
    classifier_checkpoint = None
    for number, job in enumerate(jobs, start=1):
        print(f"\n[{number}/{len(jobs)}] {job.model}", flush=True)
        checkpoint = train_job(job, data_roots[job.dataset], work_dir, pretrained=classifier_checkpoint)
        classifier_checkpoint = classifier_checkpoint or checkpoint
        for metric, score in evaluate_job(job, data_roots[job.dataset], work_dir, checkpoint).items():
            rows.append((job.model, job.dataset, metric, float(score)))
            if not score >= job.min_scores[metric]:  # also true for NaN
                failures.append(f"{job.model}'s {metric} is below {job.min_scores[metric]}")

    table = tabulate(rows, headers=("Model", "Layout", "Metric", "%"), tablefmt="github", floatfmt=".1f")
    (work_dir / "metrics.md").write_text(table + "\n")
    elapsed_seconds = time.monotonic() - start_time
    print(f"\nScores on generated validation images, after {elapsed_seconds:.0f} s:\n\n{table}\n")
    grid_path = draw_prediction_grid(jobs, work_dir)
    print(f"Visualizations: a selection in {grid_path}, and all of them in {work_dir / 'pictures'}")
    if failures:
        raise UsageError(f"A task did not learn: {'; '.join(failures)}. See the logs in {work_dir}.")
