"""The exclusion of evaluation images from a list of unlabeled images."""

import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from mlt_mm.data.unlabelled import exclude_identical_files, exclude_related_images


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    return list(contents)


def test_copies_and_variants_are_excluded():
    excluded = write_files({"val/street.jpg": b"street", "val/park.jpg": b"park", "val/lake.jpg": b"lake"})
    related = {
        "extra/renamed.png": b"street",
        "extra/renamed_flip.png": b"a variant of a copy",
        "extra/park_jpg.rf.0a1b.jpg": b"augmented",
        "extra/lake (1).jpg": b"re-encoded",
    }
    unrelated = write_files({"extra/forest.jpg": b"forest", "extra/forest_flip.jpg": b"tserof"})
    assert exclude_related_images([*write_files(related), *excluded, *unrelated], excluded) == unrelated


@given(st.lists(st.binary(min_size=1, max_size=2), max_size=8), st.integers(0, 8))
def test_identical_files_match_a_direct_comparison(contents, split_index):
    with tempfile.TemporaryDirectory() as directory:
        paths = write_files({f"{directory}/{index}": content for index, content in enumerate(contents * 2)})
        remaining = exclude_identical_files(paths[split_index:], paths[:split_index])
        excluded_contents = (contents * 2)[:split_index]
        assert remaining == [path for path in paths if Path(path).read_bytes() not in excluded_contents]
