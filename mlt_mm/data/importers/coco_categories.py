"""Reading only the categories of a COCO file. Parsing all of COCO's training file takes gigabytes."""

import json
import mmap
import re
from contextlib import suppress
from pathlib import Path

_CATEGORIES_KEY = re.compile(rb'"categories"\s*:\s*(?=\[)')
_MAX_CATEGORIES_BYTES = 16 * 2**20


def read_category_names(ann_file: Path) -> list[str]:
    """Return the category names of `ann_file` in file order, or an empty list if it is unreadable."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if ann_file.is_file():
            with ann_file.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                start = max(match.end() for match in _CATEGORIES_KEY.finditer(content))
                text = content[start : start + _MAX_CATEGORIES_BYTES].decode(errors="replace")
            return [category["name"] for category in json.JSONDecoder().raw_decode(text)[0]]
    return []
