"""The inputs, outputs and shared helpers of `Task.summarize_dataset`."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..data.files import list_subdirectories
from ..data.hold_out import HOLD_OUT_RATIO
from ..data.images import read_image_shape
from ..data.validation.problems import format_list
from ..utils.errors import UsageError

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation")}
ALL_SPLIT_NAMES = {**SPLIT_NAMES, "test": ("test", "testing")}
UNSPLIT = "unsplit"  # in place of a split's name, for data that belongs to none
_MAX_MEASURED_IMAGES = 50

Source = TypeVar("Source")  # the location of one split's files


@dataclass(frozen=True)
class TemplateRequest:
    root: Path
    splits: Sequence[str]  # 'train', 'val' or both
    classes: Sequence[str] | None
    ignore_index: int | None
    template_meta: dict[str, Any] = field(
        default_factory=dict
    )  # from a checkpoint's `dataset_meta["template"]`
    eval_split: str = "val"  # 'val' or 'test': the split that fills the evaluation set
    image_size: int | None = None  # --image-size
    class_file: str | None = None  # the file that --classes names, which may also have colors
    name: str | None = None  # the config's data_template["name"]


@dataclass(frozen=True)
class DatasetSummary:
    classes: Sequence[str]
    image_count: int  # in the first split
    values: dict[str, Any]  # the config's "auto:" values
    template_meta: dict[str, Any]  # stored in checkpoints, because testing needs it
    description: str
    metainfo: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SplitSelection(Generic[Source]):
    """The data of the training and the evaluation set, which both have the key 'train' or 'val'."""

    sources: dict[str, Source]  # a split that the job does not read may be absent
    parts: dict[str, str | None]  # the `part` argument of each dataset
    template_meta: dict[str, Any]
    description: str = ""


def get_split(name: str) -> str | None:
    """Return the split that a directory or a list called `name` holds: 'train', 'val', 'test' or None."""
    return next((split for split, names in ALL_SPLIT_NAMES.items() if name.lower() in names), None)


def find_splits(parent: Path, names: Sequence[str] | None = None) -> dict[str, str]:
    """Return the name of each split among `names`, which are by default the subdirectories of `parent`."""
    if names is None:
        names = list_subdirectories(parent) if parent.is_dir() else []
    splits: dict[str, str] = {}
    for name in names:
        if (split := get_split(name)) and splits.setdefault(split, name) != name:
            raise UsageError(f"{parent} has both {splits[split]} and {name}. Merge them, or rename one.")
    return splits


def select_splits(
    request: TemplateRequest, found: Mapping[str, Source], layout: str
) -> SplitSelection[Source]:
    """Assign the sources in `found`, keyed by split or UNSPLIT, to the datasets. Hold out a missing val."""
    is_training = "train" in request.splits
    if not is_training and list(found) == [UNSPLIT] and (name := get_split(request.root.resolve().name)):
        # --data-root is the directory of one split.
        found = {request.eval_split if name == "test" else name: found[UNSPLIT]}
    training_key = "train" if "train" in found else UNSPLIT
    if is_training and not request.template_meta:
        # Unsplit data is divided even under --no-validate, so that its checkpoints can be tested.
        holds_out = "val" not in found and ("val" in request.splits or training_key == UNSPLIT)
    else:
        holds_out = bool(request.template_meta.get("holds_out"))
    keys = {"train": training_key, "val": request.eval_split}
    parts: dict[str, str | None] = {"train": None, "val": "unseen" if holds_out else None}
    description = ""
    if request.eval_split == "val" and holds_out and is_training:
        keys["val"], parts = training_key, {"train": "train", "val": "val"}
        description = f" There is no val split, so about one image in {HOLD_OUT_RATIO} is held out for it."
    elif request.eval_split == "val" and holds_out and "val" not in found:
        # On the training data, this is the held-out part.
        keys["val"], parts["val"] = training_key, "unseen_names"
        description = " There is no val split, so every image that was not trained on is evaluated."
    elif request.eval_split == "val" and not is_training and list(found) == [UNSPLIT]:
        keys["val"] = UNSPLIT
    for split in request.splits:
        if keys[split] not in found:
            has_validation_data = "val" in found or (holds_out and training_key in found)
            is_avoidable = keys[split] == "test" and has_validation_data
            advice = " Omit --split to evaluate the validation images." if is_avoidable else ""
            raise UsageError(
                f"{request.root} has no {request.eval_split if split == 'val' else split} split; the splits "
                f"found are: {format_list(key for key in found if key != UNSPLIT)}.{advice} Under "
                f"--data-root, the layout is {layout}."
            )
    sources = {split: found[key] for split, key in keys.items() if key in found}
    return SplitSelection(sources, parts, {"holds_out": True} if holds_out else {}, description)


def estimate_image_size(
    request: TemplateRequest, directory: Path, files: Sequence[str], layout: str
) -> tuple[int, int]:
    """Return the median height and width of `files`, or of the training images if a checkpoint has them."""
    if not files:
        raise UsageError(f"{directory} has no images. Under --data-root, the layout is {layout}.")
    if "size" in request.template_meta:
        return tuple(request.template_meta["size"])
    sizes = []
    for path in (str(directory / file) for file in files[:: -(-len(files) // _MAX_MEASURED_IMAGES)]):
        # Dataset validation reports unreadable files.
        with suppress(UsageError):
            sizes.append(read_image_shape(path))
    return compute_median_size(sizes or [(224, 224)])


def compute_median_size(sizes: Sequence[Sequence[int]]) -> tuple[int, int]:
    heights, widths = zip(*sizes, strict=True)
    return statistics.median_low(heights), statistics.median_low(widths)


def round_to_stride(side: float, max_side: int) -> int:
    """Round `side` down to a multiple of the backbone's stride, between 32 and `max_side`."""
    return min(max(int(side) // 32 * 32, 32), max_side)
