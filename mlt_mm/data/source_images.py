"""Grouping the copies and augmented variants of one source image, by file content and by name.

Time and memory are linear in the dataset. A name pattern that also matches a numbered series, such as
`photo (12).jpg` or `leaf_rot_12.jpg`, applies only if the other names do not form such a series.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .files import hash_file, normalize_unicode

DIGEST_SIZE = 8  # bytes

_ROBOFLOW_SUFFIX = re.compile(r"(_[a-z]{3,4}\.rf\.[0-9a-z]+)+$|\.rf\.[0-9a-z]+$", re.IGNORECASE)
_AUGMENTOR_NAME = re.compile(r"^.*_original_(.+?)\.\w+_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}.*")
_UPLOAD_PREFIX = re.compile(r"([0-9a-f]{8})(?:-|__)(?=.)")  # Label Studio's
_FLIP = r"(?:[hv]|horizontal|vertical)?[ _-]?flip(?:ped)?(?:[ _-]?(?:[hvxy]|lr|ud|horizontal|vertical))?"
_TRANSFORM = (
    rf"{_FLIP}|aug(?:mented|mentation)?|rot(?:ated?|ation)?|mirror(?:ed)?|blur(?:red)?|nois[ey]|gr[ae]y(?:scale)?"
    r"|bright(?:ness|er)?|dark(?:er)?|contrast|gamma|hsv|jitter|sharp(?:en(?:ed)?)?|crop(?:ped)?|zoom(?:ed)?"
    r"|(?:re)?scaled?|resized?|shift(?:ed)?|shear(?:ed)?|translated?|transposed?|orig(?:inal)?|copy|dup(?:licate)?"
)
_TRANSFORM_PREFIX = re.compile(rf"(?:copy of |(?:{_TRANSFORM})(?:[_-]?\d{{1,3}})?[_-])(?=.)", re.IGNORECASE)
# These never end an ordinary name. File managers translate "Copy".
_VARIANT_SUFFIX = re.compile(
    rf"(?<=.)[ _.-]+(?:{_FLIP}|aug(?:mented)?\d{{0,3}}|rot(?:ated?)?[_-]?(?:90|180|270)|copy(?: \d+)?)$"
    r"|(?<=.) - (?:kopie|copie|copia|cópia|kopia|копия|副本|コピー|복사본)$"
    r"|(?<=.) \((?:\w+ )?copy(?: \d+)?\)$|(?<=.)\.(?:jpe?g|png|bmp|tiff?)$",
    re.IGNORECASE,
)
_TRANSFORM_SUFFIX = re.compile(rf"(?<=.)[ _.-]+({_TRANSFORM})[ _-]*(?:\d+(?:\.\d+)?)?$", re.IGNORECASE)
_COUNTER_SUFFIX = re.compile(r"(?<=\S) ?\(\d+\)$")
_SEPARATOR = re.compile(r"[ _.-]+")

# Above these counts, one name is a generic one that unrelated images share, such as image.jpg.
_MAX_ROBOFLOW_VARIANTS = 100
_MAX_COPIES = 9
_MAX_VARIANTS = 100
_MAX_NUMBERED_COPIES = 3
_MAX_NUMBERED_WITHOUT_ORIGINAL = 3
_MIN_SOURCES_OF_A_TRANSFORM = 5


@dataclass(frozen=True)
class ImageIdentity:
    file_name: str  # relative, with "/" between directories
    digest: bytes | None = None  # from `compute_digest`
    original_name: str | None = None  # before a tool renamed it, such as Roboflow's `extra.name`


class SourceGroup(NamedTuple):
    name: str  # the source image's file name; independent of order, upload hashes and variant suffixes
    indices: list[int]


class _Suffix(NamedTuple):
    base: str  # the stem without the suffix
    category: str  # "variant", "counter", or the name of a transform


def compute_digest(path: str | Path) -> bytes | None:
    """Hash a local file's content. Return None for an unreadable file, which the image loader reports."""
    try:
        file_stat = Path(path).stat()
        return _compute_cached_digest(Path(path).absolute(), file_stat.st_size, file_stat.st_ctime_ns)
    except OSError:
        return None


@cache  # the template and each dataset hash the same files
def _compute_cached_digest(path: Path, _size: int, _change_time: int) -> bytes:
    return hash_file(path)[:DIGEST_SIZE]


def group_by_source(images: Sequence[ImageIdentity]) -> list[SourceGroup]:
    """Partition `images`. Two that share a digest or a source name are in one group, transitively."""
    names = [(index, image.file_name) for index, image in enumerate(images)]
    alias_counts = Counter(image.original_name for image in images)
    names += [
        (index, image.file_name[: image.file_name.rfind("/") + 1] + image.original_name)
        for index, image in enumerate(images)
        if image.original_name and alias_counts[image.original_name] <= _MAX_ROBOFLOW_VARIANTS
    ]
    sources = _find_source_names([normalize_unicode(name) for _, name in names])
    keys: list[tuple[int, Hashable]] = [
        (index, stem) for (index, _), (stem, _) in zip(names, sources, strict=True)
    ]
    keys += [(index, image.digest) for index, image in enumerate(images) if image.digest]
    return [
        SourceGroup(min("".join(sources[index]) for index in indices), indices)
        for indices in _find_components(len(images), keys)
    ]


def list_source_stems(images: Sequence[ImageIdentity]) -> list[str]:
    """Return the name of each image's source image, without its extension."""
    return [stem for stem, _ in _find_source_names([normalize_unicode(image.file_name) for image in images])]


def _find_source_names(file_names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the stem and the extension of each file's source image."""
    directories, stems, extensions = [], [], []
    for file_name in file_names:
        directory, _, name = file_name.rpartition("/")
        stem, dot, extension = name.rpartition(".") if "." in name else (name, "", "")
        directories.append(directory)
        stems.append(_AUGMENTOR_NAME.sub(r"\1", stem))
        extensions.append(dot + extension)
    stems = _replace_unless_generic(
        stems, [_ROBOFLOW_SUFFIX.sub("", stem) for stem in stems], _MAX_ROBOFLOW_VARIANTS
    )
    stems = _strip_transform_prefixes(_strip_suffixes(_strip_upload_prefixes(stems)))
    stems = _strip_unknown_suffixes(stems)
    paths = [f"{directory}/{stem}" for directory, stem in zip(directories, stems, strict=True)]
    max_count = min(_MAX_COPIES, len(set(paths)) - 1)  # case1/image.png, case2/image.png, and no other name
    return list(zip(_replace_unless_generic(paths, stems, max_count), extensions, strict=True))


def _replace_unless_generic(names: Sequence[str], short_names: Sequence[str], max_count: int) -> list[str]:
    """Keep the long name where more than `max_count` distinct ones have the same short form."""
    counts = Counter(dict(zip(names, short_names, strict=True)).values())
    return [
        name if counts[short_name] > max_count else short_name
        for name, short_name in zip(names, short_names, strict=True)
    ]


def _strip_upload_prefixes(stems: Sequence[str]) -> list[str]:
    prefixes = [match[1] for stem in stems if (match := _UPLOAD_PREFIX.match(stem))]
    # 2% of hashes are all digits, and so is every date or counter.
    has_hashes = 2 * sum(map(str.isdecimal, prefixes)) < len(prefixes)
    short_names = []
    for stem in stems:
        while (match := _UPLOAD_PREFIX.match(stem)) and (has_hashes or not match[1].isdecimal()):
            stem = stem[match.end() :]
        short_names.append(stem)
    return _replace_unless_generic(stems, short_names, _MAX_COPIES)


def _parse_suffixes(stem: str) -> Iterator[tuple[str, _Suffix]]:
    """Yield each successively shorter stem that ends in a candidate suffix."""
    while True:
        if match := _VARIANT_SUFFIX.search(stem):
            category = "variant"
        elif match := _COUNTER_SUFFIX.search(stem):
            category = "counter"
        elif match := _TRANSFORM_SUFFIX.search(stem):
            category = match[1].lower()
        else:
            return
        yield stem, _Suffix(stem[: match.start()], category)
        stem = stem[: match.start()]


def _strip_suffixes(stems: Sequence[str]) -> list[str]:
    originals = set(stems)
    suffixes = {stem: suffix for original in originals for stem, suffix in _parse_suffixes(original)}
    series_lengths = Counter(suffixes.values())
    source_counts = Counter(suffix.category for suffix in series_lengths)

    def is_variant_suffix(suffix: _Suffix) -> bool:
        series_length, has_original = series_lengths[suffix], suffix.base in originals
        if suffix.category == "variant" or series_length <= _MAX_NUMBERED_WITHOUT_ORIGINAL:
            return True
        if suffix.category == "counter":
            return has_original and series_length <= _MAX_COPIES
        return has_original or source_counts[suffix.category] >= _MIN_SOURCES_OF_A_TRANSFORM

    def strip_stem(stem: str) -> str:
        while stem in suffixes and is_variant_suffix(suffixes[stem]):
            stem = suffixes[stem].base
        return stem

    return list(map(strip_stem, stems))


def _strip_transform_prefixes(stems: Sequence[str]) -> list[str]:
    """Remove a transform prefix only if the original is in `stems`, because crop_0001 is an ordinary name."""
    originals = set(stems)

    def strip_stem(stem: str) -> str:
        while (match := _TRANSFORM_PREFIX.match(stem)) and stem[match.end() :] in originals:
            stem = stem[match.end() :]
        return stem

    return list(map(strip_stem, stems))


def _strip_unknown_suffixes(stems: Sequence[str]) -> list[str]:
    """Reduce BASE_SUFFIX to BASE, for any suffix, where BASE is also a stem and few stems extend it."""
    originals = set(stems)
    parts = {  # the last match, which has the longest base, wins
        stem: (stem[: match.start()], stem[match.end() :])
        for stem in originals
        for match in _SEPARATOR.finditer(stem)
        if stem[: match.start()] in originals
    }
    variant_counts = Counter(base for base, _ in parts.values())
    source_counts = Counter(suffix for _, suffix in parts.values())

    def is_variant(base: str, suffix: str) -> bool:
        # cat_7 may be the seventh cat, whereas IMG_1001_7 and cat_clahe each derive from one image.
        may_be_series = not any(map(str.isdecimal, base)) and not any(map(str.isalpha, suffix))
        if source_counts[suffix] >= _MIN_SOURCES_OF_A_TRANSFORM:
            max_count = _MAX_COPIES if may_be_series else _MAX_VARIANTS
        else:
            max_count = _MAX_NUMBERED_COPIES if may_be_series else _MAX_COPIES
        return variant_counts[base] <= min(max_count, len(originals) - 2)  # a split needs a second group

    def strip_stem(stem: str) -> str:
        while stem in parts and is_variant(*parts[stem]):
            stem = parts[stem][0]
        return stem

    return list(map(strip_stem, stems))


def _find_components(count: int, keys: Iterable[tuple[int, Hashable]]) -> list[list[int]]:
    """Return the connected components of the indices below `count`. Equal `keys` connect two indices."""
    parents = list(range(count))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_index: dict[Hashable, int] = {}
    for index, key in keys:
        parents[find_root(index)] = find_root(first_index.setdefault(key, index))
    components = defaultdict(list)
    for index in range(count):
        components[find_root(index)].append(index)
    return list(components.values())
