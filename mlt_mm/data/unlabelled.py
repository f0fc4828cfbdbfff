"""A dataset of unlabeled images, for distillation, and the selection of its files."""

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset

from ..utils.errors import UsageError
from .deferred_decoding import DeferredDecodingMixin
from .files import IMAGE_EXTENSIONS, list_files, read_bytes
from .source_images import ImageIdentity, compute_digest, group_by_source


class UnlabelledImages(DeferredDecodingMixin, BaseDataset):
    """The images in `ann_file`, a JSON list of paths, or else every image under `data_root`."""

    def load_data_list(self) -> list[dict[str, Any]]:
        if self.ann_file:
            return [{"img_path": path} for path in json.loads(read_bytes(self.ann_file))]
        return [{"img_path": path} for path in list_image_paths(self.data_root, "--data-root")]


def list_image_paths(directory: str | Path, flag: str) -> list[str]:
    """Return the paths of the images under `directory`, the value of `flag`. Raise if there is none."""
    files = list_files(directory)
    if not files:
        raise UsageError(
            f"{directory} has no image, at any depth. Set {flag} to a local directory with "
            f"files that end in {', '.join(IMAGE_EXTENSIONS[:8])}."
        )
    return [f"{directory}/{file}" for file in files]


def exclude_identical_files(paths: Sequence[str], excluded_paths: Collection[str]) -> list[str]:
    """Return the `paths` whose content differs from that of every file in `excluded_paths`."""
    # Only files of equal size are hashed, so a large directory is not read.
    common_sizes = set(map(_get_size, paths)) & set(map(_get_size, excluded_paths))
    digests = {compute_digest(path) for path in excluded_paths if _get_size(path) in common_sizes} - {None}
    return [
        path for path in paths if _get_size(path) not in common_sizes or compute_digest(path) not in digests
    ]


def exclude_related_images(paths: Sequence[str], excluded_paths: Collection[str]) -> list[str]:
    """Return the `paths` that are no copy or variant of an image in `excluded_paths`, by content or name."""
    distinct_paths = set(exclude_identical_files(paths, excluded_paths))
    all_paths = sorted({*paths, *excluded_paths})
    distinct_paths.difference_update(excluded_paths)
    groups = group_by_source([ImageIdentity(path) for path in all_paths])
    related_paths = ({all_paths[index] for index in group.indices} for group in groups)
    return sorted(path for group in related_paths if group <= distinct_paths for path in group)


def _get_size(path: str) -> int | None:
    with suppress(OSError):  # remote, or unreadable, which the image loader reports
        return os.stat(path).st_size  # noqa: PTH116
    return None
