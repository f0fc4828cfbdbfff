"""The template values for a dataset with one directory for each class."""

import re
from pathlib import Path

from ...data.files import IMAGE_EXTENSIONS, list_files, list_subdirectories, normalize_unicode
from ...data.folders import LAYOUT, CustomDataset
from ...data.validation.problems import format_list, report_problems
from ...utils.errors import UsageError
from ..templates import (
    UNSPLIT,
    DatasetSummary,
    TemplateRequest,
    estimate_image_size,
    find_splits,
    get_split,
    round_to_stride,
    select_splits,
)


def summarize_dataset(request: TemplateRequest) -> DatasetSummary:
    selection = select_splits(request, _find_directories(request.root), LAYOUT)
    directories = {"train": "train", "val": "val"} | selection.sources
    directory = request.root / directories[request.splits[0]]
    files, subdirectories = list_files(directory), list_subdirectories(directory)
    size = estimate_image_size(request, directory, files, LAYOUT)
    classes = request.classes or [normalize_unicode(name) for name in subdirectories]
    if len(classes) < 2:
        raise UsageError(
            f"A classifier needs two classes or more, but {directory} has {format_list(classes)}. The layout "
            f"is {LAYOUT}."
        )
    problems = [
        f"{directory / file} is not in a class directory. Move it into one."
        for file in files
        if "/" not in file
    ]
    nonempty_classes = {normalize_unicode(file.partition("/")[0]) for file in files}
    # `files` omits a symlink to another class's directory. The duplicate check reports it.
    nonempty_classes |= {
        normalize_unicode(name)
        for name in subdirectories
        if normalize_unicode(name) not in nonempty_classes and list_files(directory / name)
    }
    if "train" in request.splits and (
        empty_classes := [name for name in classes if normalize_unicode(name) not in nonempty_classes]
    ):
        problems.append(
            f"{directory} has no images of {format_list(empty_classes)}; its directories are "
            f"{format_list(subdirectories)}. Give each class a directory of that name with images, or "
            "remove the class."
        )
    report_problems(problems)
    crop_size = request.image_size or round_to_stride(min(size), 224)
    values = {
        "train_folder": directories["train"],
        "val_folder": directories["val"],
        "train_part": selection.parts["train"],
        "val_part": selection.parts["val"],
        "extensions": IMAGE_EXTENSIONS,
        "crop": crop_size,
        "resize": crop_size * 8 // 7,
    }
    image_count = len(files)
    if part := selection.parts["train"] if "train" in request.splits else None:
        image_count = len(
            CustomDataset(data_prefix=str(directory), classes=classes, extensions=IMAGE_EXTENSIONS, part=part)
        )
    description = f"Crops of {crop_size}×{crop_size}.{selection.description}"
    return DatasetSummary(
        classes, image_count, values, {"size": size, **selection.template_meta}, description
    )


def _find_directories(root: Path) -> dict[str, str]:
    """Return each split's directory, relative to `root`."""
    names = list_subdirectories(root) if root.is_dir() else []
    splits = find_splits(root, names)
    children = {name: list_subdirectories(root / name) for name in names}
    # Among class directories, `train` is a vehicle.
    if len(splits) == len(names) or any(children[name] for name in splits.values()):
        return splits
    if len(names) == 1 and children[names[0]]:
        raise UsageError(
            f"{root} has only the directory {names[0]!r}. If that is the dataset, pass --data-root "
            f"{root / names[0]}. The layout is {LAYOUT}."
        )
    # The same subdirectories in each directory are the classes of splits with unknown names.
    has_same_children = all(children.values()) and set.intersection(*map(set, children.values()))
    if {"images", "imgs", "JPEGImages"} & set(names) or has_same_children or _are_split_names(names):
        raise UsageError(
            f"The directories of {root}, {format_list(names)}, do not look like classes. If they are splits, "
            f"name them train, val and test. If they are classes, move them into {root / 'train'}. "
            f"Under --data-root, the layout is {LAYOUT}."
        )
    return {UNSPLIT: ""}


def _are_split_names(names: list[str]) -> bool:
    """Return whether at least half of `names` mention different splits, as train_images and test1 do."""
    splits = {get_split(word) for name in names for word in re.findall(r"[A-Za-z]+", name)} - {None}
    return len(splits) >= max(2, len(names) / 2)
