"""The paper's tables and datasets, loaded from tables.yml."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine import load

from ..utils.errors import UsageError

PUBLISHED = "published"  # the pretrained weights that the config specifies
SCRATCH = "scratch"  # random initialization


@dataclass(frozen=True)
class Row:
    label: str
    quoted: dict[str, float]  # the values that the paper reports
    config: str | None = None  # the name of a shipped config
    reason: str | None = None  # why there is no config
    weights: str | None = None  # for a downstream task: an ImageNet config name, PUBLISHED or SCRATCH
    note: str | None = None  # how the config differs from the paper

    @property
    def pretraining_config(self) -> str | None:
        """The ImageNet config that must be trained before this row."""
        return None if self.weights in (PUBLISHED, SCRATCH) else self.weights


@dataclass(frozen=True)
class Table:
    name: str  # such as "3" or "6a"
    title: str
    dataset: str  # a key of DATASETS, and a directory in configs/
    input_size: tuple[int, int]  # the height and width at which multiply-adds are counted
    scores: tuple[str, ...]  # keys of the dataset's `metrics`
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Metric:
    label: str  # the column heading
    log_key: str
    scale: int = 1  # converts the logged value to a percentage


@dataclass(frozen=True)
class DatasetSpec:
    scope: str  # the toolbox
    image_counts: dict[str, int]  # by split
    metrics: dict[str, Metric]
    test_protocol: str
    flops_note: str = ""  # the conditions of the FLOP count, other than the input size


def _parse_table(name: str, entry: dict[str, Any]) -> Table:
    rows = tuple(Row(**row) for row in entry["rows"])
    return Table(name, entry["title"], entry["dataset"], tuple(entry["input"]), tuple(entry["scores"]), rows)


def _parse_dataset(entry: dict[str, Any]) -> DatasetSpec:
    metrics = {name: Metric(**metric) for name, metric in entry["metrics"].items()}
    return DatasetSpec(**{**entry, "metrics": metrics})


_CONTENT = load(Path(__file__).with_name("tables.yml"))
TABLES: dict[str, Table] = {name: _parse_table(name, entry) for name, entry in _CONTENT["tables"].items()}
DATASETS: dict[str, DatasetSpec] = {
    name: _parse_dataset(entry) for name, entry in _CONTENT["datasets"].items()
}
COMPLEXITY_FORMULAS: dict[str, str] = _CONTENT["complexity"]
SWIN_FFN_PARAMETERS: dict[str, float] = _CONTENT["breakdown"]


def find_tables(name: str) -> list[Table]:
    """Return the tables that `name` selects: both parts for "6", and one for "6a"."""
    tables = [table for table in TABLES.values() if name.lower() in (table.name, table.name[0])]
    if not tables:
        raise UsageError(f"The paper has no results table {name!r}. Choose from {', '.join(TABLES)}.")
    return tables


def find_row(config: str) -> tuple[Table, Row]:
    """Return the first row with `config`. Other rows with it differ only in `label` and `quoted`."""
    for table in TABLES.values():
        for row in table.rows:
            if row.config == config:
                return table, row
    raise UsageError(
        f"No row of the paper's tables uses the config {config}. `mlt-mm tables` lists the rows."
    )
