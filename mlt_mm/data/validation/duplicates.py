"""Finding byte-identical images that are in both train and val, or that have different labels."""

import os
import re
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine.config import Config
from mmengine.logging import print_log
from PIL import Image

from ..files import hash_file
from ..labels import get_class_labels, get_metainfo, list_leaf_datasets
from .problems import report_problems

ALLOW_DUPLICATES_KEY = "allow_duplicate_images"
FINGERPRINTS_KEY = "training_images"  # in a checkpoint's meta
MAX_FINGERPRINTS = 20_000
TIMEOUT_SECONDS = 5.0
# The official benchmarks contain duplicates, and their published scores include them.
MAX_BENCHMARK_FRACTION = 0.05
_BENCHMARK_FILE_STEM = re.compile(r"n\d{8}_\d+|ILSVRC2012_val_\d{8}|0{6}\d{6}|ADE_(train|val)_\d{8}")
_BLOCK_BYTES = 4096
_OVERRIDE_ADVICE = f"If that is intended, pass --cfg-options {ALLOW_DUPLICATES_KEY}=True."


class Sample(NamedTuple):
    split: str
    path: str
    class_labels: frozenset[int] | None  # None unless the task is classification
    is_benchmark: bool


class Duplicate(NamedTuple):
    sample: Sample
    original: Sample  # in train if `sample` is leaked, else in the same split with other labels


def check_duplicates(
    cfg: Config, train: Any, val: Any, *, seed: int = 0, is_exhaustive: bool = False
) -> None:
    """Report val images that are also in train, and images with conflicting labels. `val` may be None.

    Unless `is_exhaustive`, it visits the samples in random order for at most TIMEOUT_SECONDS.
    """
    if cfg.get(ALLOW_DUPLICATES_KEY):
        return
    leaves = _list_leaves(train=train, val=val)
    deadline = time.monotonic() + (float("inf") if is_exhaustive else TIMEOUT_SECONDS)
    groups = _group_identical_files(_iterate_samples(leaves, seed, deadline))
    duplicates = [duplicate for group in groups for duplicate in _find_duplicates(group)]

    split_sizes: Counter[str] = Counter()
    for split, leaf in leaves:
        split_sizes[split] += len(leaf)
    official_duplicates = set(filter(_is_benchmark_duplicate, duplicates))
    counts = Counter(duplicate.sample.split for duplicate in official_duplicates)
    if counts and all(counts[split] <= MAX_BENCHMARK_FRACTION * split_sizes[split] for split in counts):
        message = (
            f"Found {len(official_duplicates)} duplicate images of a public benchmark; its official split "
            "is kept."
        )
        print_log(message)
        duplicates = [duplicate for duplicate in duplicates if duplicate not in official_duplicates]
    classes = get_metainfo(train).get("classes") or ()
    report_problems(
        sorted(_describe_duplicate(duplicate, dict(enumerate(classes))) for duplicate in duplicates)
    )


def hash_training_images(dataset: Any) -> str:
    """Return the sizes and hashes of the images, for a checkpoint. A large dataset gives a random sample."""
    samples = _iterate_samples(_list_leaves(train=dataset), 0, time.monotonic() + TIMEOUT_SECONDS)
    fingerprints = set()
    for sample in islice(samples, MAX_FINGERPRINTS):
        with suppress(OSError):  # remote, or unreadable, which the readers report
            fingerprints.add(_compute_fingerprint(sample.path))
    return " ".join(sorted(fingerprints))


def check_no_training_copies(cfg: Config, dataset: Any, meta: Mapping[str, Any], source: str) -> None:
    """Report the test images whose fingerprints are in the `meta` of the checkpoint `source`."""
    fingerprints = set(str(meta.get(FINGERPRINTS_KEY) or "").split())
    if not fingerprints or cfg.get(ALLOW_DUPLICATES_KEY):
        return
    sizes = {fingerprint.partition(":")[0] for fingerprint in fingerprints}
    copies = []
    for sample in _iterate_samples(_list_leaves(val=dataset), 0, time.monotonic() + TIMEOUT_SECONDS):
        with suppress(OSError):
            if str(_get_size(sample.path)) in sizes and _compute_fingerprint(sample.path) in fingerprints:
                copies.append(sample)
    if len(copies) <= MAX_BENCHMARK_FRACTION * len(dataset):
        copies = [sample for sample in copies if not sample.is_benchmark]
    report_problems(
        sorted(
            f"{source} was trained on an image identical to {sample.path}, which would inflate the score. "
            f"Remove it from the test set. {_OVERRIDE_ADVICE}"
            for sample in copies
            if sample.class_labels is not None or not _is_blank(sample.path)
        )
    )


def _compute_fingerprint(path: str) -> str:
    return f"{_get_size(path)}:{hash_file(path)[:8].hex()}"


def _list_leaves(**datasets: Any) -> list[tuple[str, Any]]:
    return [
        (split, leaf)
        for split, dataset in datasets.items()
        for leaf in list_leaf_datasets(dataset)
        if hasattr(leaf, "get_data_info")
    ]


def _iterate_samples(leaves: list[tuple[str, Any]], seed: int, deadline: float) -> Iterator[Sample]:
    """Yield samples until `deadline`, shuffled across splits so that a timeout leaves each partly covered."""
    offsets = np.cumsum([0, *(len(leaf) for _, leaf in leaves)])
    indices = np.random.default_rng(seed).permutation(offsets[-1])
    is_benchmark = [_has_benchmark_classes(leaf) for _, leaf in leaves]
    for index, leaf_index in zip(indices, np.searchsorted(offsets, indices, "right") - 1, strict=True):
        if time.monotonic() > deadline:
            return
        split, leaf = leaves[leaf_index]
        info = leaf.get_data_info(int(index - offsets[leaf_index]))
        if isinstance(path := info.get("img_path"), str | Path):
            labels = get_class_labels(info)
            stem = str(path).rpartition("/")[2].partition(".")[0]
            is_official = is_benchmark[leaf_index] or _BENCHMARK_FILE_STEM.fullmatch(stem) is not None
            yield Sample(split, str(path), None if labels is None else frozenset(labels), is_official)


def _has_benchmark_classes(leaf: Any) -> bool:
    """Return whether `leaf` has the classes that its toolbox defines for it, such as ImageNet's 1,000."""
    classes = tuple(getattr(leaf, "METAINFO", {}).get("classes") or ())
    return bool(classes) and classes == tuple(get_metainfo(leaf).get("classes") or ())


def _group_identical_files(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Compare sizes, then one block, then whole files: a file is read only as far as it matches another."""
    key_functions = (_get_size, _hash_middle_block, hash_file)
    # Indexed by the keys computed so far. A sample stays pending until another has the same partial key.
    pending: dict[tuple[Hashable, ...], Sample | None] = {}
    groups: dict[tuple[Hashable, ...], list[Sample]] = {}

    def insert_sample(sample: Sample, prefix: tuple[Hashable, ...]) -> None:
        try:
            key = (*prefix, key_functions[len(prefix)](sample.path))
        except OSError:  # remote, or unreadable, which the readers report
            groups.setdefault((sample.path,), []).append(sample)
            return
        if len(key) == len(key_functions):
            groups.setdefault(key, []).append(sample)
        elif key not in pending:
            pending[key] = sample
        else:
            for candidate in filter(None, (pending[key], sample)):
                insert_sample(candidate, key)
            pending[key] = None

    for sample in samples:
        insert_sample(sample, ())
    # Empty files are reported by the readers.
    return [group for key, group in groups.items() if len(group) > 1 and key[0] != 0]


def _get_size(path: str) -> int:
    return os.stat(path).st_size  # noqa: PTH116


def _hash_middle_block(path: str) -> int:
    with Path(path).open("rb", buffering=0) as file:
        file.seek(os.fstat(file.fileno()).st_size // 2)
        return hash(file.read(_BLOCK_BYTES))


def _find_duplicates(group: list[Sample]) -> list[Duplicate]:
    # The first sample in train, or in val if train has none.
    original = min(group, key=lambda sample: (sample.split, sample.path, sorted(sample.class_labels or ())))
    duplicates = [
        Duplicate(sample, original)
        for sample in group
        if (sample.split, sample.class_labels) != (original.split, original.class_labels)
    ]
    return [] if duplicates and original.class_labels is None and _is_blank(original.path) else duplicates


def _is_benchmark_duplicate(duplicate: Duplicate) -> bool:
    """Return whether `duplicate` may be official. A benchmark's file names differ; a copy keeps its name."""
    sample, original = duplicate
    return (
        sample.is_benchmark and original.is_benchmark and Path(sample.path).name != Path(original.path).name
    )


def _is_blank(path: str) -> bool:
    """Return whether the image at `path` is all black, all white or all no-data.

    Tiling a large scene produces such images in every split, and they leak no information.
    """
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        image.draft(None, (1, 1))  # decodes a JPEG at an eighth of its size
        pixels = np.asarray(image)
        if pixels.itemsize > 1:  # any constant, including NaN, may be the no-data value
            return len(np.unique(pixels)) == 1
        return bool((pixels == 0).all() or (pixels == 255).all())
    return False


def _describe_duplicate(duplicate: Duplicate, class_names: Mapping[int, str]) -> str:
    sample, original = duplicate
    if sample.split != original.split:
        source = "also in train" if sample.path == original.path else f"identical to {original.path} in train"
        return (
            f"{sample.path} in val is {source}, so it would inflate the score. Remove it from one split. "
            f"{_OVERRIDE_ADVICE}"
        )
    names, original_names = (
        [class_names.get(label, label) for label in sorted(image.class_labels or ())] for image in duplicate
    )
    return (
        f"{sample.path} has the classes {names}, and the identical {original.path} has {original_names}. "
        f"Remove the wrong one. {_OVERRIDE_ADVICE}"
    )
