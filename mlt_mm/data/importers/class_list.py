"""Parsing class names from --classes, or from a file as labeling tools and spreadsheets write it."""

import csv
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import UsageError
from ..files import normalize_unicode, read_numbered_lines
from ..label_values import DEFAULT_IGNORE_INDEX

MAX_CLASS_LIST_BYTES = 10_000_000
_FORMAT_ADVICE = "Write one class on each line, either NAME or VALUE,NAME."
_AMBIGUOUS_HEADER = "may be a header or a class. Delete the line, or write VALUE,NAME on every line."
_DELIMITERS = "\t;,|"
_LABELME_IGNORE = "__ignore__"  # labelme gives it the value -1
VOC_IGNORED_COLOR = (224, 224, 192)  # entry 255 of the Pascal VOC color map

_FILE_NAME = re.compile(r".*\.(txt|[ct]sv|names|labels|json|ya?ml|xml|pbtxt|xlsx?)", re.IGNORECASE)
# Excel reads its delimiter from a line such as "sep=;". A row may begin with a color such as #ff0000.
_COMMENT = re.compile(r"(^\"?#(?![0-9a-fA-F]{6}\b)|\s#\s|^\"?sep=.\"?$).*")
_STRUCTURED_TEXT = re.compile(r"[\[{]\s*([\"'\[{].*)?|.*[\[{]|<\?xml.*|\w+\s*[:=]\s*[\[({].*[\"',].*")
_CVAT_LINE = re.compile(r"([^:]+):\s*(\d+\s*,\s*\d+\s*,\s*\d+)?\s*:[^:]*:[^:]*")  # name:color:parts:actions
_INTEGER = re.compile(r"[-+]?\d{1,18}([.,]0+)?")
_HEX_COLOR = re.compile(r"#[0-9a-f]{6}", re.IGNORECASE)
_RGB_COLOR = re.compile(r"[\[(]?\s*(\d{1,3})[\s,]+(\d{1,3})[\s,]+(\d{1,3})\s*[\])]?")
_NAME_HEADER = re.compile(
    r"((class|label|category)[ _]?)?names?|class(es)?|labels?|categor(y|ies)", re.IGNORECASE
)
_VALUE_HEADER = re.compile(r".*(id|idx|index|value|number|label|class)", re.IGNORECASE)
_TITLE_WORD = (
    r"(class|label|category|name|id|idx|index|value|number|pixel|list|map|file|colou?r|r ?g ?b( ?a)?)"
)
_TITLE = re.compile(
    r"(.*[\W_])?(classes|labels|categories|names)(\W.*)?|.*:|(pixel.?value|value|id|index)([,;].*)?"
    rf"|(?=.*(class|label|category|name)){_TITLE_WORD}([\W_]*{_TITLE_WORD}s?)+|(nc|count|total)\W+\d+",
    re.IGNORECASE,
)
_IGNORED_CLASS_NAME = re.compile(r"void|ignor|unlabel|unknown|undefined|no.?data|bound|border", re.IGNORECASE)


RGB = tuple[int, ...]


class Row(NamedTuple):
    line_number: int
    cells: list[str]


class Entry(NamedTuple):
    line_number: int
    value: int | None  # None in a plain list, whose names skip the ignore index
    name: str
    color: RGB | None = None


class MaskClasses(NamedTuple):
    """The content of a class list for masks."""

    source: str
    names: list[str]  # in label order
    names_by_color: dict[RGB, str | None]  # None for a color that is ignored


def read_mask_classes(path: str, ignore_index: int | None) -> MaskClasses:
    """Return the classes of the file `path`, with the colors that it gives them."""
    names = parse_classes([path], for_masks=True, ignore_index=ignore_index)
    entries = [entry for entry in _read_entries(path) if entry.color]
    names_by_color = {entry.color or (): entry.name if entry.name in names else None for entry in entries}
    # Two classes of one color cannot be told apart, so a mask with that color is invalid.
    counts = Counter(entry.color for entry in entries)
    return MaskClasses(path, names, {rgb: name for rgb, name in names_by_color.items() if counts[rgb] == 1})


def parse_classes(
    arguments: Sequence[str],
    *,
    for_masks: bool = False,
    ignore_index: int | None = None,
) -> list[str]:
    """Return the names in label order, from a file's path or from names with or without commas between them.

    With `for_masks`, the values that a file states must be the masks': from 0, skipping only `ignore_index`.
    """
    if len(arguments) == 1 and is_file_argument(arguments[0]):
        source = arguments[0]
        entries = _read_entries(source)
        if for_masks:
            entries = _select_mask_classes(entries, ignore_index, source)
        _check_names_are_unique(entries, source)
        names = [entry.name for entry in entries]
    else:
        source = "--classes"
        names = arguments[0].split(",") if len(arguments) == 1 else list(arguments)
        names = [name for name in (name.strip(" ,") for name in names) if name not in ("", _LABELME_IGNORE)]
        if path := next(filter(_FILE_NAME.fullmatch, names), None):
            raise UsageError(f"--classes takes either names or one file; got {path} among other arguments.")
        _check_names_are_unique([Entry(0, None, name) for name in names], source)
    if not names:
        raise UsageError(f"{source} names no class. Give the names, in the order of their labels.")
    return names


def is_file_argument(argument: str) -> bool:
    """Return whether the value `argument` of --classes is a path, and not class names."""
    # pathlib raises for a list of names that is too long to be a path.
    if os.path.exists(argument) and not os.path.isdir(argument):  # noqa: PTH110, PTH112
        return True
    return bool(_FILE_NAME.fullmatch(argument)) or argument.startswith(("/", "./", "../"))


def _read_entries(path: str) -> list[Entry]:
    """Return the file's classes, sorted by value."""
    if Path(path).is_file() and (size := Path(path).stat().st_size) > MAX_CLASS_LIST_BYTES:
        raise UsageError(
            f"{path} is too large: {size:,} bytes, and the limit for a class list is "
            f"{MAX_CLASS_LIST_BYTES:,}. Check that it is the right file."
        )
    lines = {}
    for number, line in read_numbered_lines(path):
        line = _COMMENT.sub("", line).strip()
        if _STRUCTURED_TEXT.fullmatch(line) or len(line) > csv.field_size_limit():
            raise _create_line_error(
                path, number, f"{line[:80]!r} is not a row of a class list. {_FORMAT_ADVICE}"
            )
        if line.strip(f'{_DELIMITERS}" '):
            lines[number] = line
    if any(map(_CVAT_LINE.fullmatch, lines.values())):
        return _parse_cvat(lines, path)
    splitters: list[Callable[[str], list[str]]] = [
        partial(_split_csv, delimiter=delimiter) for delimiter in _DELIMITERS
    ]
    for split in (*splitters, _split_at_punctuation, _split_at_spaces):
        rows = [Row(number, split(line)) for number, line in lines.items()]
        if _is_table(rows) and not (split is _split_at_spaces and _has_numbers_in_names(rows)):
            return _parse_table(rows, path)
    return _parse_plain_list(lines, path)


def _parse_cvat(lines: dict[int, str], path: str) -> list[Entry]:
    entries: list[Entry] = []
    for number, line in lines.items():
        if not (match := _CVAT_LINE.fullmatch(line)):
            raise _create_line_error(
                path, number, f"expected NAME:R,G,B:PARTS:ACTIONS as on the other lines; got {line!r}."
            )
        name, color = match[1].strip(), _find_color([match[2] or ""])
        is_voc_ignored = (name, color) == ("ignored", VOC_IGNORED_COLOR)  # as Datumaro writes it
        entries.append(Entry(number, DEFAULT_IGNORE_INDEX if is_voc_ignored else len(entries), name, color))
    return entries


def _parse_plain_list(lines: dict[int, str], path: str) -> list[Entry]:
    names = []
    for number, line in lines.items():
        delimiter = next((delimiter for delimiter in _DELIMITERS if delimiter in line), ",")
        cells = [cell for cell in _split_csv(line, delimiter) if cell and not _HEX_COLOR.fullmatch(cell)]
        # On one of several lines, a comma is part of the name, as in "tench, Tinca tinca".
        is_split = len(lines) == 1 or len(cells) == 1
        names += [(number, re.sub(r"^[-*•]\s+", "", name)) for name in (cells if is_split else [line])]
    first_number, first_name = names[0] if names else (0, "")
    if first_name == _LABELME_IGNORE:
        return [Entry(number, value, name) for value, (number, name) in enumerate(names[1:])]
    is_count = (
        [_is_integer(name) for _, name in names].count(True) == 1
        and _is_integer(first_name)
        and abs(_parse_integer(first_name) - (len(names) - 1)) <= 1 < len(names)  # with or without background
        and _parse_integer(first_name) > 0
    )
    if _NAME_HEADER.fullmatch(first_name.rstrip(":")) and first_name.lower() not in ("name", "label"):
        del names[0]
    elif is_count or _is_title(first_name):
        raise _create_line_error(path, first_number, f"{first_name!r} {_AMBIGUOUS_HEADER}")
    return [
        Entry(number, None, name, _find_color(_HEX_COLOR.findall(lines[number]))) for number, name in names
    ]


def _parse_table(rows: list[Row], path: str) -> list[Entry]:
    if _has_leading_names(rows):
        raise _create_line_error(path, rows[0].line_number, f"{rows[0].cells[0]!r} {_AMBIGUOUS_HEADER}")
    has_numbers = any(map(_is_numbered, rows))
    start = next(index for index, row in enumerate(rows) if _is_numbered(row)) if has_numbers else 1
    header = rows[start - 1].cells if start and len(rows[start - 1].cells) > 1 else []
    rows = [row for row in rows[start:] if row.cells != header]
    name_column, value_column = _select_columns(header, rows, path)
    entries: list[Entry] = []
    for number, cells in rows:
        cells_by_column = dict(enumerate(cells))
        value = str(len(entries)) if value_column is None else cells_by_column.get(value_column, "")
        if not (_INTEGER.fullmatch(value) and cells_by_column.get(name_column)):
            raise _create_line_error(
                path, number, f"expected an integer value and a name; got {cells}. {_FORMAT_ADVICE}"
            )
        other_cells = [cell for index, cell in enumerate(cells) if index not in (name_column, value_column)]
        color = _find_color(other_cells) or _find_channels(header, cells, other_cells)
        entries.append(Entry(number, _parse_integer(value), cells[name_column], color))
    entries = sorted(
        (entry for entry in entries if entry.name != _LABELME_IGNORE), key=lambda entry: entry.value or 0
    )
    for previous, entry in pairwise(entries):
        if entry.value == previous.value:
            raise _create_line_error(
                path,
                entry.line_number,
                f"the value {entry.value} is also on line {previous.line_number}. Give each value one name.",
            )
    return entries


def _find_color(cells: Sequence[str]) -> RGB | None:
    """Return the first of `cells` that is a color, as #RRGGBB or as three numbers."""
    for cell in cells:
        if _HEX_COLOR.fullmatch(cell):
            return tuple(bytes.fromhex(cell[1:]))
        if (match := _RGB_COLOR.fullmatch(cell)) and max(color := tuple(map(int, match.groups()))) < 256:
            return color
    return None


def _find_channels(header: list[str], cells: list[str], other_cells: list[str]) -> RGB | None:
    """Return the color in the columns titled R, G and B, or else in the RGB(A) numbers of `other_cells`."""
    titled = {
        title[0]: cell
        for title, cell in zip(map(str.lower, header), cells, strict=False)
        if title in ("r", "g", "b", "red", "green", "blue")
    }
    channels = [titled[key] for key in "rgb"] if len(titled) == 3 else list(filter(_is_integer, other_cells))
    return _find_color([" ".join(channels[:3])]) if len(channels) in (3, 4) else None


def _select_columns(header: list[str], rows: list[Row], path: str) -> tuple[int, int | None]:
    """Return the indices of the name and value columns. Without a value column, rows count from 0."""
    columns = [
        [row.cells[index] for row in rows if index < len(row.cells)] for index in range(len(rows[0].cells))
    ]
    titles = dict.fromkeys(range(len(columns)), "") | dict(enumerate(header[: len(columns)]))
    numeric_columns = [
        i for i, column in enumerate(columns) if 2 * sum(map(_is_integer, column)) > len(column)
    ]
    text_columns = [
        i for i, column in enumerate(columns) if i not in numeric_columns and not _HEX_COLOR.match(column[0])
    ]
    name_header_columns = [index for index, title in titles.items() if _NAME_HEADER.fullmatch(title)]
    name_header_columns.sort(key=lambda index: "name" not in titles[index].lower())
    name_columns = (
        [index for index in name_header_columns if index in text_columns]
        or text_columns
        or name_header_columns
    )
    if name_columns:
        numeric_columns = [index for index in numeric_columns if index != name_columns[0]]
        value_columns = [index for index in numeric_columns if _VALUE_HEADER.fullmatch(titles[index])]
        if not value_columns and len(numeric_columns) in (0, 3):  # at most an RGB color
            return name_columns[0], None
        has_color = (len(numeric_columns) == 4 and numeric_columns[0] == 0) or numeric_columns == [
            0,
            2,
            3,
            4,
            5,
        ]  # RGB or RGBA
        value_columns = value_columns or ([0] if has_color else numeric_columns)
        if all(columns[index] == columns[value_columns[0]] for index in value_columns):
            return name_columns[0], value_columns[0]
    raise _create_line_error(
        path,
        rows[0].line_number,
        f"the value and the name are ambiguous in {rows[0].cells}. {_FORMAT_ADVICE}",
    )


def _select_mask_classes(entries: list[Entry], ignore_index: int | None, path: str) -> list[Entry]:
    """Drop the entry of `ignore_index`, and require the other values to be consecutive."""
    is_binary = [entry.value for entry in entries] == [0, 255]
    if is_binary and ignore_index in (None, 255) and not _IGNORED_CLASS_NAME.search(entries[1].name):
        return entries
    ignored_value = DEFAULT_IGNORE_INDEX if ignore_index is None else ignore_index
    expected_values = (value for value in count() if value != ignored_value)
    selected = []
    for entry in entries:
        if (
            entry.value == ignored_value
            and ignore_index is None
            and not _IGNORED_CLASS_NAME.search(entry.name)
        ):
            raise _create_line_error(
                path,
                entry.line_number,
                f"{entry.name!r} has the value {ignored_value}, which is the ignore index. Renumber it in "
                f"the masks and in this file. If it is not a class, pass --ignore-index {ignored_value}.",
            )
        if entry.value is not None and (
            entry.value < 0 or entry.value in (ignored_value, DEFAULT_IGNORE_INDEX)
        ):
            continue
        if entry.value not in (None, expected := next(expected_values)):
            raise _create_line_error(
                path,
                entry.line_number,
                f"{entry.name!r} has the value {entry.value}, and no line has the value {expected}. Add a "
                f"class for {expected}, pass --ignore-index {expected} if it is the only value to ignore, or "
                "renumber the masks and this file from 0.",
            )
        selected.append(entry)
    return selected


def _check_names_are_unique(entries: list[Entry], source: str) -> None:
    first_entries: dict[str, Entry] = {}
    for entry in entries:
        if (first := first_entries.setdefault(normalize_unicode(entry.name), entry)) is not entry:
            lines = f", on lines {first.line_number} and {entry.line_number}" if entry.line_number else ""
            raise UsageError(f"{source} names {entry.name!r} twice{lines}. Give each class a unique name.")


def _is_table(rows: list[Row]) -> bool:
    """Return whether most `rows`, or the last two, have a number, or whether the first row is a header."""
    if len(rows) < 2:
        return False
    numbered = list(map(_is_numbered, rows))
    has_header = all(len(row.cells) > 1 for row in rows) and any(map(_NAME_HEADER.fullmatch, rows[0].cells))
    return has_header or 2 * sum(numbered) >= len(rows) or all(numbered[-2:])


def _is_title(text: str) -> bool:
    return bool(_NAME_HEADER.fullmatch(text) or _TITLE.fullmatch(text))


def _has_leading_names(rows: list[Row]) -> bool:
    """Return whether the row before the first numbered one is a name, not a header, a title or a count."""
    start = next((index for index, row in enumerate(rows) if _is_numbered(row)), 0)
    cells = rows[start - 1].cells if start else []
    return len(cells) == 1 and not (_is_title(cells[0]) or _is_integer(cells[0]))


def _has_numbers_in_names(rows: list[Row]) -> bool:
    """Return whether the numbers in `rows` are part of the class names, instead of values.

    Examples: "grade 1" and "grade 2"; "2 euro" and "50 cent"; "ball", "player 1" and "referee 2".
    """
    numbered = [row.cells for row in rows if _is_numbered(row)]
    if len(numbered) > 1 and all(len(cells) > 4 for cells in numbered):  # a value, a name and a color
        return False
    names = {tuple(cell for cell in cells if not _is_integer(cell)) for cells in numbered}
    values = [_parse_integer(cell) for cells in numbered for cell in cells if _is_integer(cell)]
    if len(numbered) < 2 or min(values) > 1 or 2 * len(names) <= len(numbered):
        return True
    if min(values) > 0 and _has_leading_names(rows) and not _is_integer(numbered[0][0]):
        return True
    return len(names) < len(numbered) and max(values) - min(values) != len(numbered) - 1


def _is_numbered(row: Row) -> bool:
    return len(row.cells) > 1 and any(map(_is_integer, row.cells))


def _is_integer(cell: str) -> bool:
    return _INTEGER.fullmatch(cell) is not None


def _parse_integer(cell: str) -> int:
    return int(re.split("[.,]", cell)[0])


def _split_csv(line: str, delimiter: str) -> list[str]:
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_at_punctuation(line: str) -> list[str]:
    """Split "1: road", "1. road", "1) road", "1 - road" and "road = 1"."""
    match = re.fullmatch(r"(-?\d+)\s*(?:[:=]|[.)-]\s)\s*(.+?),?", line)
    match = match or re.fullmatch(r"(.+?)(?:[:=]|\s-\s)\s*(-?\d+),?", line)
    return [cell.strip(" \"'") for cell in match.groups()] if match else [line]


def _split_at_spaces(line: str) -> list[str]:
    """Split off the leading integers, and the trailing ones if none leads or if they are an RGB(A) color."""
    words = line.split()
    text_indices = [index for index, word in enumerate(words) if not _is_integer(word)]
    if not text_indices:
        return words
    start, end = text_indices[0], text_indices[-1] + 1
    if start:
        end = max(end, len(words) - 4) if len(words) - end >= 3 else len(words)
    return [*words[:start], " ".join(words[start:end]).strip("\"'"), *words[end:]]


def _create_line_error(path: str, line_number: int, message: str) -> UsageError:
    return UsageError(f"{path}, line {line_number}: {message}")
