"""Pairing images with their VOC XML files and instance masks, in the devkit's layout or a flat one."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ...utils.errors import UsageError
from ..files import IMAGE_EXTENSIONS, is_system_file, list_files, normalize_unicode, read_numbered_lines
from ..validation.problems import report_problems
from .job_cache import cache_in_job

SUBSET_NAMES = ("train", "training", "trainval", "val", "valid", "validation", "test", "testing", "default")

_CONTAINER_DIRECTORY = re.compile(r"(jpeg|png)?images?|imgs?|annotations?|labels?|xmls?")
_SUBSET_DIRECTORY = re.compile(
    rf"(?P<subset>{'|'.join(SUBSET_NAMES)})"
    rf"([ _-]?\d{{4}}|[ _-](set|data)|[ _-](?P<container>{_CONTAINER_DIRECTORY.pattern}))?"
)
_MASK_DIRECTORY = re.compile(r"segmentationobject|instances?([_-]?(ids?|masks?))?|(ped)?masks?")
_DERIVED_DIRECTORY = re.compile(r"segmentation(class|object).+|annotationsvisualization")
_MASK_SUFFIX = re.compile(r"_(masks?|instances?|instanceids)(?=\.(png|tiff?)$)", re.IGNORECASE)


@dataclass
class SampleFiles:
    """The files that share a name, as paths relative to the dataset's directory."""

    images: list[str] = field(default_factory=list)
    xml_files: list[str] = field(default_factory=list)
    instance_masks: list[str] = field(default_factory=list)
    class_masks: list[str] = field(default_factory=list)

    def get_label_files(self, with_masks: bool) -> list[str]:
        return self.instance_masks if with_masks else self.xml_files


def find_dataset_directory(root: Path) -> Path:
    """Return the directory that has ImageSets, such as `root`/VOCdevkit/VOC2012, or else `root`."""
    for pattern in ("ImageSets", "*/ImageSets", "VOCdevkit/*/ImageSets"):
        paths = sorted(root.glob(pattern))
        paths = [path for path in paths if not any(map(is_system_file, path.relative_to(root).parts))]
        if len(paths) > 1:
            raise UsageError(
                f"{root} has several VOC datasets: {paths[0].parent} and {paths[1].parent}. Pass one of them "
                "as --data-root."
            )
        if paths:
            return paths[0].parent
    return root


def list_subsets(directory: Path, with_masks: bool) -> list[str]:
    """Return the names of the ImageSets files, or else the subset directories, with "" for none."""
    samples = group_sample_files(str(directory.absolute()), with_masks)
    keys = [key for key, files in samples.items() if files.get_label_files(with_masks)]
    image_sets = _get_image_set_directory(directory, with_masks)
    names = [name for name in list_files(image_sets, (".txt",)) if (image_sets / name).stat().st_size]
    if keys and names:
        # The devkit also has a list for each class, such as dog_train.txt.
        return [name for name in names if name[:-4].lower() in SUBSET_NAMES] or names
    return sorted(set(map(get_subset_directory, keys)))


def select_samples(directory: str, subset: str, with_masks: bool) -> tuple[list[SampleFiles], int]:
    """Return the labeled samples of `subset`, an item of `list_subsets`, and its unlabeled image count."""
    samples = group_sample_files(directory, with_masks)
    if not subset.lower().endswith(".txt"):
        selected = [files for key, files in samples.items() if get_subset_directory(key) == subset]
        labeled = [files for files in selected if files.get_label_files(with_masks)]
        return labeled, sum(bool(files.images) for files in selected) - sum(
            bool(files.images) for files in labeled
        )
    listed, problems = {}, []
    # CVAT lists an image without objects, and writes no mask for it.
    is_from_cvat = with_masks and Path(directory, "labelmap.txt").is_file()
    list_path = _get_image_set_directory(directory, with_masks) / subset
    for line_number, line in read_numbered_lines(list_path):
        key = normalize_unicode(line.replace("\\", "/"))
        files = samples.get(key, SampleFiles())
        if files.get_label_files(with_masks) or (is_from_cvat and files.images and not files.class_masks):
            listed[key] = files
        else:
            problems.append(
                f"{list_path}, line {line_number}, lists {line[:200]!r}, which has no "
                f"{'instance mask' if with_masks else 'XML file'}. Add the file, or remove the line."
            )
    report_problems(problems)
    return list(listed.values()), 0


def get_single_file(directory: str, files: Collection[str], label_path: str, kind: str) -> str:
    """Return the path of the only item of `files`, which have the name of `label_path`."""
    if not files:
        raise UsageError(f"{label_path} has no {kind} of the same name. Add the {kind}, or remove the file.")
    first, *others = files
    if others:
        raise UsageError(
            f"{directory} has both {first} and {others[0]}, and only one can be the {kind} of that name. "
            "Remove or rename the other."
        )
    return f"{directory}/{first}"


@cache_in_job
def group_sample_files(directory: str, with_masks: bool) -> dict[str, SampleFiles]:
    """Group the files by their path without the extension and without directories such as JPEGImages."""
    samples: dict[str, SampleFiles] = defaultdict(SampleFiles)
    parse_directory = cache(_parse_directory)
    for file in list_files(directory, (*IMAGE_EXTENSIONS, ".xml")):
        parent, _, name = file.rpartition("/")
        prefix, role = parse_directory(parent, with_masks)
        if role and name.lower().endswith(".xml"):
            role = "xml_files"
        elif with_masks and role in ("images", "instance_masks") and _MASK_SUFFIX.search(name):
            name, role = _MASK_SUFFIX.sub("", name), "instance_masks"
        if role:
            getattr(samples[normalize_unicode(prefix + name.rpartition(".")[0])], role).append(file)
    return dict(samples)


def _parse_directory(path: str, with_masks: bool) -> tuple[str, str | None]:
    """Return the prefix of the keys in `path`, and the field of `SampleFiles` for its images, if any."""
    prefix, role = "", "images"
    for part in filter(None, path.split("/")):
        name = part.lower()
        if _DERIVED_DIRECTORY.fullmatch(name):
            return "", None
        if name == "segmentationclass":
            role = "class_masks"
        # Among XML files, a directory named mask may be a class.
        elif name == "segmentationobject" or (with_masks and _MASK_DIRECTORY.fullmatch(name)):
            role = "instance_masks"
        elif (match := _SUBSET_DIRECTORY.fullmatch(name)) and match["container"]:
            prefix += f"{match['subset']}/"  # pairs train_images with train_annotations
        elif not _CONTAINER_DIRECTORY.fullmatch(name):
            prefix += f"{part}/"
    return prefix, role


def _get_image_set_directory(directory: str | Path, with_masks: bool) -> Path:
    return Path(directory, "ImageSets", "Segmentation" if with_masks else "Main")


def get_subset_directory(key: str) -> str:
    """Return the first directory of the relative path `key` that has a subset's name, or else ""."""
    return next((part for part in key.split("/")[:-1] if _SUBSET_DIRECTORY.fullmatch(part.lower())), "")
