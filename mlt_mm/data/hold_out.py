"""The automatic train/val split, and the checkpoint's record of its training images."""

import hashlib
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from mmengine.logging import print_log

from ..utils.config_tree import walk_dicts
from ..utils.errors import UsageError, format_count
from .files import normalize_unicode
from .source_images import (
    DIGEST_SIZE,
    ImageIdentity,
    SourceGroup,
    compute_digest,
    group_by_source,
    list_source_stems,
)

HOLD_OUT_RATIO = 5  # one in this many source images is held out
SPLIT_VERSION = 2  # 1 assigns each image separately, and 2 each group of `group_by_source`
TRAINING_DIGESTS_KEY = "training_digests"  # key in the metainfo of a training set, which checkpoints store


def group_by_basename(images: Sequence[ImageIdentity]) -> list[SourceGroup]:
    """Return one group per image, named by its base name, as split version 1 does."""
    names = (normalize_unicode(image.file_name).rpartition("/")[2] for image in images)
    return [SourceGroup(name, [index]) for index, name in enumerate(names)]


def select_held_out(
    groups: Sequence[SourceGroup],
    labeled_indices: Collection[int],
    *,
    has_other_training_images: bool = False,
) -> set[int]:
    """Return the validation indices, by a hash of each group's name, which is stable as the dataset grows.

    If two groups have an image in `labeled_indices`, both splits get such a group. With
    `has_other_training_images`, training has images outside `groups`, so all groups may be held out.
    """
    hashed_groups = [(_hash_group(group), group) for group in groups]
    hashes = [
        value for value, group in hashed_groups if any(index in labeled_indices for index in group.indices)
    ]
    hashes = hashes or [value for value, _ in hashed_groups] or [0]
    threshold = max(2**32 // HOLD_OUT_RATIO, min(hashes))
    if not has_other_training_images:
        threshold = min(threshold, max(hashes) - 1)
    return {index for value, group in hashed_groups if value <= threshold for index in group.indices}


def select_stratified(
    groups: Sequence[SourceGroup],
    get_labels: Callable[[int], Collection[int]],
    class_count: int,
    trained_indices: Collection[int] = frozenset(),
) -> set[int]:
    """Return the validation indices, by the hash of each group's name, adjusted for rare classes.

    Training keeps a group of every class. Subject to that, validation gets one too.

    Args:
        groups: The images, by source.
        get_labels: Returns the labels in the image of an index. It is called only until all have been seen.
        class_count: The number of labels.
        trained_indices: The images that a checkpoint was trained on, whose groups are never held out.
    """
    groups = sorted(groups, key=lambda group: (_hash_group(group), group.name))

    @cache
    def get_group_labels(rank: int) -> set[int]:
        labels = {label for index in groups[rank].indices for label in get_labels(index)}
        return {label for label in labels if label < class_count}

    def find_missing_groups(members: Iterable[int], candidates: Iterable[int]) -> set[int]:
        """Return each of `candidates` that is the first with a label that `members` lack."""
        seen_labels: set[int] = set()
        selected = set()
        for is_candidate, ranks in ((False, members), (True, candidates)):
            for rank in ranks:
                if len(seen_labels) == class_count:
                    break
                if is_candidate and get_group_labels(rank) - seen_labels:
                    selected.add(rank)
                seen_labels |= get_group_labels(rank)
        return selected

    unseen = [
        rank for rank, group in enumerate(groups) if not any(i in trained_indices for i in group.indices)
    ]
    held_out = {rank for rank in unseen if _hash_group(groups[rank]) <= 2**32 // HOLD_OUT_RATIO}
    held_out |= find_missing_groups(held_out, (rank for rank in unseen if rank not in held_out))
    training = (rank for rank in range(len(groups)) if rank not in held_out)
    held_out -= find_missing_groups(training, sorted(held_out, reverse=True))
    return {index for rank in held_out for index in groups[rank].indices}


def _hash_group(group: SourceGroup) -> int:
    return zlib.crc32(group.name.encode(errors="surrogatepass"))


def _compute_name_digests(images: Sequence[ImageIdentity]) -> list[bytes]:
    return list(map(hash_source_stem, list_source_stems(images)))


def hash_source_stem(stem: str) -> bytes:
    """Hash an image's source name, which identifies it after an export has re-encoded or resized it."""
    return hashlib.sha256(f"name:{stem}".encode(errors="surrogatepass")).digest()[:DIGEST_SIZE]


class HoldOutMixin:
    """Selects one part of a dataset that has no split. List it before the stock dataset.

    Args:
        part: 'train' or 'val' for a part of the automatic split, or None for all images. 'unseen' omits the
            images whose content is in `training_digests`, and 'unseen_names' also those whose name is.
        training_digests: The digests of the content and the names of a checkpoint's training images.
    """

    _metainfo: dict[str, Any]

    def __init__(
        self, *args: Any, part: str | None = None, training_digests: str = "", **kwargs: Any
    ) -> None:
        if part not in (None, "train", "val", "unseen", "unseen_names"):
            raise UsageError(f"part must be 'train', 'val', 'unseen', 'unseen_names' or None; got {part!r}.")
        self.part, self.training_digests = part, training_digests
        super().__init__(*args, **kwargs)

    def read_labels(self, sample: dict[str, Any]) -> Collection[int]:
        """Return the labels that occur in `sample`."""
        raise NotImplementedError

    def select_part(self, samples: list[dict[str, Any]], directory: str) -> list[dict[str, Any]]:
        """Return the `samples` of `part`, whose images are under `directory`."""
        if not (self.part and samples):
            return samples
        paths = [sample["img_path"] for sample in samples]
        images = [
            ImageIdentity(path.removeprefix(directory).lstrip("/"), compute_digest(path)) for path in paths
        ]
        groups, digests = group_by_source(images), decode_digests(self.training_digests)
        trained_indices = {index for index, image in enumerate(images) if image.digest in digests}
        if self.part == "unseen_names":
            trained_indices |= {i for i, name in enumerate(_compute_name_digests(images)) if name in digests}
        # Without digests, only the automatic split can identify the training images.
        if self.part == "unseen" or (self.part == "unseen_names" and digests):
            indices = {
                i for group in groups if trained_indices.isdisjoint(group.indices) for i in group.indices
            }
        else:
            class_count = len(self._metainfo["classes"])
            indices = select_stratified(
                groups, lambda i: self.read_labels(samples[i]), class_count, trained_indices
            )
        if self.part == "train":
            indices = set(range(len(samples))) - indices
            name_digests = _compute_name_digests(images)
            digests.update(filter(None, (images[index].digest for index in indices)))
            digests.update(name_digests[index] for index in indices)
            self._metainfo[TRAINING_DIGESTS_KEY] = encode_digests(digests)
        elif self.part != "val" and digests:
            self._report_excluded_images(directory, len(indices), len(samples))
        elif not indices:
            raise UsageError(
                f"{directory} has no image left for evaluation: each is a training image, a copy or variant "
                "of one, or needed for training as the only source of a class. A score never includes "
                "training images. Add other images, or train with --no-validate."
            )
        elif digests and len(indices) < len(samples):
            print_log(
                f"Scoring {len(indices):,} of the {format_count(len(samples), 'image')} in {directory}. The "
                "others belong to the training part.",
                "current",
            )
        return [samples[index] for index in sorted(indices)]

    def _report_excluded_images(self, directory: str, scored_count: int, image_count: int) -> None:
        reason = "training images of the checkpoint, or copies or variants of them"
        if self.part == "unseen_names":
            reason += ", by content or by file name. In a val or test split, names are not compared"
        if not scored_count:
            raise UsageError(
                f"{directory} has no image left for evaluation, because a score never includes training "
                f"images. All are {reason}."
            )
        if scored_count < image_count:
            print_log(
                f"Scoring {scored_count:,} of the {format_count(image_count, 'image')} in {directory}. The "
                f"others are {reason}.",
                "current",
            )


def apply_training_digests(
    section: Any, read_dataset_meta: Callable[[], Mapping[str, Any]], is_resume: bool
) -> None:
    """Give the checkpoint's digests to each template dataset in `section` that has a `part`."""
    for node in walk_dicts(section):
        if node.get("part") and "template" in (node.get("metainfo") or {}):
            node["training_digests"] = read_dataset_meta().get(TRAINING_DIGESTS_KEY, "")


def encode_digests(digests: Iterable[bytes]) -> str:
    """Join `digests` into one hex string, because mmengine deep-copies the metainfo at each access."""
    return b"".join(sorted(set(digests))).hex()


def decode_digests(text: str) -> set[bytes]:
    """Return the digests that `encode_digests` joined into `text`."""
    data = bytes.fromhex(text)
    return {data[start : start + DIGEST_SIZE] for start in range(0, len(data), DIGEST_SIZE)}
