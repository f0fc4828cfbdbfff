"""The reproduce command."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

from ..checkpoint.hub import is_hub_source, pin_revision
from ..paper import find_tables
from ..paper.reproduce.checks import check_jobs
from ..paper.reproduce.jobs import ReproduceOptions, plan_jobs
from ..paper.reproduce.report import format_plan
from ..paper.reproduce.rows import MLT_SELECTOR, select_rows
from ..paper.reproduce.slurm import Cluster
from ..paper.reproduce.start import start_jobs
from ..paper.reproduce.status import get_job_statuses
from ..parsers.reproduce import parse_args
from ..utils.choices import DATASET_NAMES
from ..utils.errors import UsageError
from .arguments import parse_overrides
from .error_handling import handle_errors


@handle_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    tables = {table.name: table for name in args.table for table in find_tables(name)}
    cluster = (
        Cluster(args.slurm, args.gpus_per_node or 8, args.cpus_per_task or 5, args.sbatch or [])
        if args.slurm
        else None
    )
    jobs = plan_jobs(select_rows(list(tables.values()), args.rows or [MLT_SELECTOR]), _parse_options(args))
    statuses = get_job_statuses(jobs, on_slurm=cluster is not None and not args.dry_run)
    print(format_plan(statuses, cluster, include_commands=args.dry_run), flush=True)

    jobs_to_start = [job for job, status in statuses.items() if status.should_start]
    check_result = check_jobs(jobs_to_start, cluster, download_weights=not args.dry_run)
    errors = check_result.errors
    if check_result.deviations:
        text = "\n  ".join(["These runs would not count as reproductions:", *check_result.deviations])
        if args.trial or args.smoke_test:
            print(f"\n{text}", flush=True)
        else:
            errors.append(f"{text}\nFix these deviations, or pass --trial to accept them.")

    failures = {}
    if args.dry_run:
        print("\n\n".join(["\nFix these problems first:", *errors]) if errors else "\nAll checks passed.")
    elif errors:
        raise UsageError("\n\n".join(["No job was started.", *errors]))
    else:
        failures = start_jobs(statuses, cluster)
    if args.smoke_test and not (args.dry_run or failures):
        print(
            f"\nThe smoke tests {'are queued' if cluster else 'passed'}. They do not count as finished jobs."
        )
    print(f"\nTo see the scores of the finished jobs:\n  {_format_tables_command(args)}", flush=True)
    if failures:
        lines = [f"  {job.name}: {cause}" for job, cause in failures.items()]
        raise UsageError("\n".join(["Some jobs did not finish:", *lines, "Run the same command to resume."]))


def _parse_options(args: argparse.Namespace) -> ReproduceOptions:
    train_arguments = ["--amp"] if args.amp else []
    train_arguments += ["--cfg-options", *args.cfg_options] if args.cfg_options else []
    return ReproduceOptions(
        work_dir_root=_parse_path(args.work_dir),
        data_roots={dataset: _parse_path(path) for dataset, path in args.data_root},
        gpu_counts=_merge_counts(args.gpus),
        accumulation_steps=_merge_counts(args.accumulate),
        max_gpu_count=None if args.slurm else torch.cuda.device_count() or 1,
        pretrained=_parse_weights(args.pretrained) if args.pretrained else None,
        smoke_test=args.smoke_test,
        allow_deviations=args.trial,
        train_arguments=train_arguments,
        cfg_options=parse_overrides(args.cfg_options),
    )


def _merge_counts(entries: Sequence[tuple[str, int]]) -> dict[str, int]:
    """Return the count by dataset. An entry without a dataset is the default for all datasets."""
    counts = dict(entries)
    default = counts.pop("", None)
    return dict.fromkeys(DATASET_NAMES, default) | counts if default else counts


def _parse_weights(text: str) -> Path:
    """Pin an `hf-hub:` name, so that all jobs load one commit, and offline nodes find it in the cache."""
    return Path(pin_revision(text)) if is_hub_source(text) else _parse_path(text)


def _parse_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _format_tables_command(args: argparse.Namespace) -> str:
    table_arguments = [argument for name in dict.fromkeys(args.table) for argument in ("--table", name)]
    return shlex.join(["mlt-mm", "tables", str(Path(args.work_dir).expanduser()), *table_arguments])
