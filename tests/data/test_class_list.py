"""Parsing class lists in the formats that labeling tools, spreadsheets and users write."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlt_mm.data.importers.class_list import MAX_CLASS_LIST_BYTES, parse_classes
from mlt_mm.utils.errors import UsageError

NAMES = ["background", "stop sign", "tile"]
ROBOFLOW = "Pixel Value, Class\n0, background\n1, stop sign\n2, tile"
LABELME = "__ignore__\nbackground\nstop sign\ntile\n"
CVAT = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nstop sign:250,50,83:pole,plate:\ntile:::\n"


def parse_text(text, for_masks=True, ignore_index=None):
    Path("list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse_classes(["list.txt"], for_masks=for_masks, ignore_index=ignore_index)


@pytest.mark.parametrize(
    "text",
    [
        ROBOFLOW,
        LABELME,
        CVAT,
        "\ufeffbackground\r\n\r\nstop sign \r\ntile\r\n",
        "# classes\nbackground\nstop sign  # red\ntile",
        "Class Name\nbackground\nstop sign\ntile",
        "classes:\n  - background\n  - stop sign\n  - tile",
        '"background",\n"stop sign",\n"tile"',
        "background, stop sign,tile\n",
        "background;stop sign;tile",
        "id name\n0 background\n1 stop sign\n2 tile",
        "2: tile\n0: background\n1: stop sign",
        "0. background\n1. stop sign\n2. tile",
        "background = 0\nstop sign = 1\ntile = 2",
        "background 0\nstop sign 1\ntile 2",
        "-1\t__ignore__\n0\tbackground\n1\tstop sign\n2\ttile\n255\tvoid",
        "sep=;\r\nMy dataset;;\r\n;;\r\nWert;Klasse;\r\n"
        '0,00;background;\r\n1,00;"stop sign";\r\n2,00;tile;\r\n;;',
        ",name,id,pixels\n0,background,0,900\n1,stop sign,1,20\n2,tile,2,7",
        "name,r,g,b\nbackground,0,0,0\nstop sign,255,0,0\ntile,0,0,1",
        "# Color table\n0 background 0 0 0 0\n1 stop sign 221 130 101 255\n2 tile 9 9 9 255",
        "0 background 0 0 0\n2 tile 9 9 9\n1 stop sign 221 130 101",
        "class list\n0 background\n1 stop sign\n2 tile",
        "3\n0,background\n1,stop sign\n2,tile",
        "0 0 0 background\n255 0 0 stop sign\n0 0 1 tile",
        "color,name\n#000000,background\n#ff0000,stop sign\n#0000ff,tile",
    ],
)
def test_parse_classes_supports_format(text):
    assert parse_text(text) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["grade 0", "grade 1", "grade 2"],
        ["background", "grade 1", "grade 2"],
        ["background", "type 1", "type 2", "stage 1", "stage 2", "stage 3"],
        ["1 euro", "2 euro", "50 cent"],
        ["cat", "dog", "Player 1", "Goalkeeper 2"],
        ["ball", "Player 1", "Goalkeeper 2"],
        ["class A", "class B"],
        ["name tag", "map"],
        ["747", "A320"],
        ["2", "3", "4"],
        ["2 wheeler", "4 door"],
        ["tench, Tinca tinca", "person, individual"],
        ["0", "1", "5"],
        ["background", "3-seater", "1.5 litre", "<unk>", "C#", "16:9"],
    ],
    ids=str,
)
def test_parse_classes_preserves_numbers_and_commas_in_names(names):
    assert parse_text("\n".join(names)) == names


@given(st.permutations(range(5)), st.sampled_from([",", ";", "\t", " ", ": "]), st.booleans())
def test_parse_classes_sorts_by_value(values, delimiter, is_name_first):
    names = ["sky", "road", "stop sign", "café", "tile"]
    rows = [[str(value), names[value]][:: -1 if is_name_first else 1] for value in values]
    assert parse_text("\n".join(map(delimiter.join, rows))) == names


@pytest.mark.parametrize("text", [ROBOFLOW, LABELME, CVAT])
@pytest.mark.parametrize("ignore_index", [0, 1])
def test_parse_classes_drops_ignore_index_entry(text, ignore_index):
    assert parse_text(text, ignore_index=ignore_index) == NAMES[:ignore_index] + NAMES[ignore_index + 1 :]


def test_parse_classes_accepts_value_gaps_without_masks():
    assert parse_text("90,tile\n1,background\n13,stop sign", for_masks=False) == NAMES
    slicer_table = "9 tile 7 7 7 255\n2 background 221 130 101 255\n4 stop sign 8 8 8 255"
    assert parse_text(slicer_table, for_masks=False) == NAMES
    assert parse_text("1,background\n2,stop sign\n3,tile", ignore_index=0) == NAMES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 background\n2 tile", "line 1: 'background' has the value 1.*--ignore-index 0"),
        ("id,name\n0,background\n1,road\n5,tile", "line 4: 'tile' has the value 5.*value 2"),
        ("0,background\n1,road\n255,tile", "line 3: 'tile' has the value 255"),
        ("0,background\n1,road\n1,tile", "line 3: the value 1 is also on line 2"),
        ("0,background\nroad\n2,tile", "line 2: expected an integer value and a name"),
        ("0,background\n1,\n2,tile", "line 2: expected an integer value and a name"),
        ("name,id,trainId\nroad,7,0\nsky,23,1", "line 2: the value and the name are ambiguous"),
        ("name\nbackground\ntile", "line 1: 'name' may be a header or a class"),
        ("class list\nbackground\ntile", "line 1: 'class list' may be a header"),
        ("LabelMap\nbackground\ntile", "line 1: 'LabelMap' may be a header"),
        ("2\nbackground\ntile", "line 1: '2' may be a header"),
        ("nc: 2\nbackground\ntile", "line 1: 'nc: 2' may be a header"),
        ("cat\ndog\n0,bird\n1,fish", "line 1: 'cat' may be a header"),
        ("cat\ndog\nPlayer 0\nGoalkeeper 1", "line 1: 'cat' may be a header"),
        ("Pixel Value\n0\n1", "line 1: 'Pixel Value' may be a header"),
        ("background:0,0,0::\ntile", "line 2: expected NAME:R,G,B"),
        ('["background", "tile"]', "line 1: .* is not a row of a class list"),
        ("tile\n\ntile", "names 'tile' twice, on lines 1 and 3"),
        ("# nothing", "names no class"),
        ("background\ncafé".encode("cp1252"), "not UTF-8 text, at line 2"),
        ("background\ntile".encode("utf-16-le"), "not UTF-8 text"),
    ],
)
def test_parse_classes_rejects_ambiguous_list_with_line_number(text, message):
    with pytest.raises(UsageError, match=f"^list.txt.*{message}"):
        parse_text(text)


@pytest.mark.parametrize("arguments", [["_classes.csv"], ["data/obj.names"], ["./labels"], ["sky", "a.txt"]])
def test_parse_classes_rejects_missing_file(arguments):
    with pytest.raises(UsageError, match=arguments[-1]):
        parse_classes(arguments)


def test_parse_classes_rejects_oversized_file():
    with Path("list.txt").open("wb") as file:
        file.truncate(MAX_CLASS_LIST_BYTES + 1)
    with pytest.raises(UsageError, match=r"list\.txt is too large"):
        parse_classes(["list.txt"])
