"""Renders a report as one HTML page without scripts or external files. Its size is bounded."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ..tasks.base import Task
from .charts import Chart, build_chart

MAX_MAIN_METRICS = 6
MAX_VISIBLE_CLASSES = 30  # further rows of the table are collapsed
MAX_LISTED_CLASSES = 1000  # further rows are only in the JSON file
MAX_MATRIX_SIZE = 20
MAX_LISTED_CONFUSIONS = 10


@dataclass
class Matrix:
    """The displayed part of a confusion matrix."""

    names: list[str]
    rows: list[list[int]]  # if `is_partial`, a last column sums the omitted ones
    is_partial: bool
    confusions: list[tuple[str, str, int, float]]  # label, prediction, count, and fraction of the label's row


def render_page(report: Mapping[str, Any], display: Mapping[str, Any], task: Task) -> bytes:
    """Return the page for `report`, the content of report.json. `display` has the images and captions."""
    evaluation = report["evaluation"] or {}
    classes = [entry | {"label": label} for label, entry in enumerate(evaluation.get("classes", ()))]
    classes.sort(key=_get_rank)
    page = _load_template().render(
        report=report,
        evaluation=evaluation,
        display=display,
        count_unit=task.count_unit,
        main_metrics=_list_main_metrics(evaluation.get("metrics", {}), evaluation, task),
        charts=_build_charts(report, task) if "curves" in report else [],
        visible_classes=classes[:MAX_VISIBLE_CLASSES],
        collapsed_classes=classes[MAX_VISIBLE_CLASSES:MAX_LISTED_CLASSES],
        matrix=_select_matrix(evaluation["confusion_matrix"], len(classes)) if classes else None,
    )
    return page.encode(errors="backslashreplace")  # an undecodable file name has lone surrogates


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))


def _get_rank(entry: Mapping[str, Any]) -> tuple[bool, float]:
    """Sort the classes by ascending main score, and those without labels last."""
    return not entry["count"], next(iter(entry["scores"].values())) or 0


def _list_main_metrics(metrics: Mapping[str, Any], evaluation: Mapping[str, Any], task: Task) -> list[str]:
    """Return the names of the `metrics` to highlight, starting with the one that selects the checkpoint."""
    monitored = (evaluation.get("best_checkpoint") or {}).get("metric")
    names = [name for name in metrics if name == monitored or task.is_main_metric(name)]
    return sorted(names, key=lambda name: name != monitored)[:MAX_MAIN_METRICS]


def _build_charts(report: Mapping[str, Any], task: Task) -> list[Chart]:
    evaluation, unit = report["evaluation"] or {}, report["epoch_length"] or 1
    training = report["curves"]["training"]
    validation = [entry["metrics"] | entry for entry in report["curves"]["validation"]]
    metrics = validation[-1]["metrics"] if validation else {}
    marker_x = evaluation["iteration"] / unit if evaluation.get("best_checkpoint") else None
    charts = []
    for title, entries, names, marker in (
        ("Training loss", training, ["loss"], None),
        ("Learning rate", training, ["lr"], None),
        ("Validation scores", validation, _list_main_metrics(metrics, evaluation, task), marker_x),
    ):
        series = {
            name: [
                (entry["iteration"] / unit, entry[name]) for entry in entries if entry.get(name) is not None
            ]
            for name in names
        }
        charts.append(build_chart(title, series, max(report["last_iteration"], 1) / unit, marker))
    return list(filter(None, charts))


def _select_matrix(confusion_matrix: Mapping[str, Any], class_count: int) -> Matrix:
    """Return the whole matrix if it fits, and otherwise the classes of the most frequent confusions."""
    names = confusion_matrix["names"]
    counts = Counter({(label, predicted): count for label, predicted, count in confusion_matrix["entries"]})
    row_totals: Counter[int] = Counter()
    for (label, _), count in counts.items():
        row_totals[label] += count
    confusions = [pair for pair, _ in counts.most_common() if pair[0] != pair[1]]
    by_priority = [*range(class_count, len(names)), *(label for pair in confusions for label in pair)]
    labels = sorted(list(dict.fromkeys([*by_priority, *range(class_count)]))[:MAX_MATRIX_SIZE])
    rows = [[counts[label, predicted] for predicted in labels] for label in labels]
    if is_partial := len(labels) < len(names):
        rows = [[*row, row_totals[label] - sum(row)] for label, row in zip(labels, rows, strict=True)]
    return Matrix(
        [names[label] for label in labels],
        rows,
        is_partial,
        [
            (
                names[label],
                names[predicted],
                counts[label, predicted],
                counts[label, predicted] / row_totals[label],
            )
            for label, predicted in confusions[:MAX_LISTED_CONFUSIONS]
        ],
    )
