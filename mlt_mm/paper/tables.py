"""Building the paper's tables, with the quoted values next to the measured ones."""

from collections.abc import Iterator, Sequence
from statistics import mean, stdev

from ..benchmark.flops import MultiplyAdds
from . import complexity
from .extra_rows import ExtraRow
from .formats import TextTable
from .runs import RunValidationResult
from .sizes import ModelSize, compute_model_size
from .table_specs import COMPLEXITY_FORMULAS, DATASETS, SWIN_FFN_PARAMETERS, Row, Table, find_tables

_EXTRA_ROW_MARK = "(not in the paper)"
_STAGE_DESCRIPTION = (
    f"the third stage at 224×224 (n = {complexity.FEATURE_MAP_SIZE**2}, c = {complexity.STAGE.width})"
)


def build_tables(
    names: Sequence[str], runs: Sequence[RunValidationResult], extra_rows: Sequence[ExtraRow] = ()
) -> Iterator[TextTable]:
    """Yield the tables that `names` select, with the scores of `runs`, which must all be valid."""
    analyses = {"2": _build_complexity_table, "fig1": _build_parameter_table, "fig4b": _build_block_table}
    for name in dict.fromkeys(names):
        if name in analyses:
            yield analyses[name]()
            continue
        for table in find_tables(name):
            yield _build_results_table(table, runs, extra_rows)
            if runs_table := _build_runs_table(table, runs):
                yield runs_table


def _build_results_table(
    table: Table, runs: Sequence[RunValidationResult], extra_rows: Sequence[ExtraRow]
) -> TextTable:
    rows = []
    labels_by_note: dict[str, list[str]] = {}
    for row in table.rows:
        size = compute_model_size(row.config, table.input_size) if row.config else None
        rows.append(_build_cells(table, row, size, [run.scores for run in runs if run.config == row.config]))
        if note := (f"quoted only, because {row.reason}" if row.reason else row.note):
            labels_by_note.setdefault(note, []).append(row.label)
    height, width = table.input_size
    conditions = f"one {height}×{width} image {DATASETS[table.dataset].flops_note}".strip()
    notes = [
        f"Multiply-adds are counted for the whole model and {conditions}.",
        *(f"{', '.join(labels)}: {note}." for note, labels in labels_by_note.items()),
    ]
    for extra_row in extra_rows:
        if extra_row.dataset == table.dataset:
            row = Row(f"{extra_row.label} {_EXTRA_ROW_MARK}", quoted={})
            rows.append(_build_cells(table, row, extra_row.size, [extra_row.scores]))
            notes.append(f"{row.label}: {' '.join(extra_row.notes)}")
    return _create_text_table(f"Table {table.name}: {table.title}", rows, notes)


def _build_cells(
    table: Table, row: Row, size: ModelSize | None, run_scores: Sequence[dict[str, float]]
) -> dict[str, str]:
    """Return the cells of `row` by column heading."""

    def format_quoted(key: str) -> str:
        return str(row.quoted.get(key, ""))

    cells = {"Model": row.label, "Params (M), quoted": format_quoted("params")}
    cells["Params (M)"] = _format_scaled(size.parameter_count, 1e6) if size else ""
    if any("flops" in table_row.quoted for table_row in table.rows):
        cells["GFLOPs, quoted"] = format_quoted("flops")
    for heading, count in {"GMACs": size and size.as_published, "Folded": size and size.folded}.items():
        cells[f"{heading}, layers"] = _format_scaled(count.layers, 1e9) if count else ""
        cells[f"{heading}, with attention"] = _format_scaled(count.total, 1e9) if count else ""
    for key in table.scores:
        heading = DATASETS[table.dataset].metrics[key].label
        cells[f"{heading}, quoted"] = format_quoted(key)
        cells[heading] = _format_scores([scores[key] for scores in run_scores if key in scores])
    return cells


def _build_runs_table(table: Table, runs: Sequence[RunValidationResult]) -> TextTable | None:
    metrics = DATASETS[table.dataset].metrics
    rows = [
        {"Model": row.label, "Work dir": str(run.work_dir), **run.metadata}
        | {metrics[key].label: _format_scores([run.scores[key]]) for key in table.scores}
        for row in table.rows
        for run in runs
        if run.config == row.config
    ]
    return _create_text_table(f"The runs in Table {table.name}", rows) if rows else None


def _build_complexity_table() -> TextTable:
    values, counts = complexity.evaluate_formulas(), complexity.count_attention_multiply_adds()
    return TextTable(
        "Table 2: Computational cost of attention",
        ["Method", "Formula, quoted", "Formula value", "Counted", "Counted, attention matmuls only"],
        [
            [name, formula, f"{values[name]:,}", f"{counts[name].total:,}", f"{counts[name].attention:,}"]
            for name, formula in COMPLEXITY_FORMULAS.items()
        ],
        [
            f"Multiply-adds in {_STAGE_DESCRIPTION}, with M = {complexity.WINDOW_SIZE}, "
            f"m = {complexity.POOLED_TOKEN_COUNT} and s = {complexity.STAGE.compression_ratio}.",
            "SHSA's formula, Equation 8, omits the 9mc/s multiply-adds of IIE's depthwise convolutions.",
        ],
    )


def _build_block_table() -> TextTable:
    def format_cells(count: MultiplyAdds, baseline: MultiplyAdds) -> list[str]:
        return [_format_scaled(count.total, 1e6), f"{count.total / baseline.total:.1%}"]

    counts = complexity.count_block_multiply_adds()
    vit = counts["MHSA + MLP"]
    return TextTable(
        "Figure 4(b): One block compared with a ViT block",
        ["Block", "Attention (M)", "Relative to MHSA", "Whole block (M)", "Relative to ViT"],
        [
            [name, *format_cells(attention, vit.attention), *format_cells(whole_block, vit.whole_block)]
            for name, (attention, whole_block) in counts.items()
        ],
        [f"Multiply-adds in {_STAGE_DESCRIPTION}, including the attention matmuls."],
    )


def _build_parameter_table() -> TextTable:
    quoted = SWIN_FFN_PARAMETERS
    rows = [["Swin-T, quoted", "", "", str(quoted["params"]), f"{quoted['percent']}%", "", ""]]
    for label, config in {"Swin-T": "swin-tiny_16xb64-300e_in1k", "MLT": "mlt_8xb16-200e_in1k"}.items():
        counts = complexity.count_parameters_by_component(config).values()
        cells = [label]
        for count in counts:
            cells += [_format_scaled(count, 1e6), f"{count / sum(counts):.1%}"]
        rows.append(cells)
    header = [
        "Classifier",
        "Attention (M)",
        "Fraction",
        "Feed-forward (M)",
        "Fraction",
        "Other (M)",
        "Fraction",
    ]
    return TextTable("Figure 1: Parameters by component", header, rows)


def _create_text_table(title: str, rows: Sequence[dict[str, str]], notes: Sequence[str] = ()) -> TextTable:
    return TextTable(title, list(rows[0]), [list(cells.values()) for cells in rows], notes)


def _format_scores(scores: Sequence[float]) -> str:
    if len(scores) > 1:
        return f"{mean(scores):.1f} ± {stdev(scores):.1f} ({len(scores)} runs)"
    return f"{scores[0]:.1f}" if scores else ""


def _format_scaled(count: int, unit: float) -> str:
    return f"{count / unit:.2f}"
