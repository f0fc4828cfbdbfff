"""A user's run as an extra row of the results tables. Its settings may differ from the paper's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..utils.errors import UsageError
from .launches import Launch, read_launches
from .runs import check_evaluation_set, find_most_similar_config, is_checkpoint_from_run, select_last_run
from .settings import list_different_keys
from .shipped import load_shipped_config
from .sizes import ModelSize, build_logged_model, compute_logged_model_size
from .table_specs import DATASETS, find_row

_MAX_LISTED_KEYS = 6


@dataclass(frozen=True)
class ExtraRow:
    label: str
    dataset: str  # a key of DATASETS
    size: ModelSize
    scores: dict[str, float]  # in percent; empty unless they are from the dataset's validation set
    notes: tuple[str, ...]  # sentences


def read_extra_row(label: str, work_dir: Path, *, is_trusted: bool = False) -> ExtraRow:
    """Describe the last run in `work_dir`. Only a trusted config may import and build custom modules."""
    launches = read_launches(work_dir)
    if not (training_launches := select_last_run(launches)):
        raise UsageError(
            f"--extra-row {label!r}: {work_dir} has no training log. Pass one run's work directory."
        )
    cfg = training_launches[-1].cfg
    if (scope := cfg.get("default_scope")) not in [dataset.scope for dataset in DATASETS.values()]:
        raise UsageError(f"--extra-row {label!r}: no table is for default_scope={scope!r}, of {work_dir}.")
    table, row = find_row(config := find_most_similar_config(cfg))
    model = build_logged_model(cfg, str(work_dir), is_trusted=is_trusted)
    size, count_error = compute_logged_model_size(model, cfg, table.input_size)

    first_record = training_launches[0].record
    weights = first_record.loaded_checkpoint or next(iter(first_record.pretrained_weights), "random")
    notes = [f"The run is {work_dir}, whose initial weights were {weights}."]
    scores: dict[str, float] = {}
    scored_launches = _list_scored_launches(launches, training_launches, work_dir, table.dataset)
    if launch := next(scored_launches, None):
        scores, score_note = _read_scores(launch, table.dataset)
        notes.append(score_note)
    else:
        notes.append("It has no score yet: run tools/test.py on its checkpoint with this --work-dir.")
    if keys := list_different_keys(training_launches, launch, load_shipped_config(config)):
        if len(keys) > _MAX_LISTED_KEYS:
            keys[_MAX_LISTED_KEYS:] = [f"and {len(keys) - _MAX_LISTED_KEYS} more settings"]
        notes.append(f"It differs from {row.label} of Table {table.name} in {', '.join(keys)}.")
    if count_error:
        notes.append(f"Its multiply-adds cannot be counted on the meta device ({count_error}).")
    return ExtraRow(label, table.dataset, size, scores, tuple(notes))


def _list_scored_launches(
    launches: Sequence[Launch], training_launches: Sequence[Launch], work_dir: Path, dataset_name: str
) -> Iterator[Launch]:
    """Yield the launches that logged scores for the weights of `training_launches`, newest first."""
    for launch in reversed(launches[launches.index(training_launches[0]) :]):
        has_own_weights = launch.has_trained or is_checkpoint_from_run(launch, work_dir)
        if has_own_weights and launch.list_scores(DATASETS[dataset_name].metrics):
            yield launch


def _read_scores(launch: Launch, dataset_name: str) -> tuple[dict[str, float], str]:
    """Return the last scores of `launch` if they are comparable with the table's, and a note on them."""
    metrics = DATASETS[dataset_name].metrics
    step, scores = launch.list_scores(metrics)[-1]
    if launch.has_trained:
        source = f"the validation at {_describe_step(launch, step)}"
    else:
        source = f"the test of {Path(launch.record.loaded_checkpoint or '').name}"
    if mismatch := check_evaluation_set(launch, dataset_name):
        values = ", ".join(f"{metrics[name].label} {score:.1f}" for name, score in scores.items())
        return {}, f"The scores of {source} ({values}) are not comparable: {mismatch}."
    return scores, f"The scores are from {source}."


def _describe_step(launch: Launch, step: int | None) -> str:
    train_cfg, logger_cfg = launch.cfg["train_cfg"], launch.logger_cfg
    if train_cfg.get("max_epochs") and logger_cfg.get("log_metric_by_epoch", True):
        return f"epoch {step} of {train_cfg['max_epochs']}"
    return f"iteration {step}" + (f" of {train_cfg['max_iters']}" if train_cfg.get("max_iters") else "")
