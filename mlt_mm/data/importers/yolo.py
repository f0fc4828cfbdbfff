"""Reading YOLO boxes and polygons: a text file of normalized coordinates for each image.

A data file lists the classes and the subsets: Ultralytics' YAML file, or Darknet's obj.data. Without one, the
classes are in a class list beside or above the label files, and directories name the subsets.
"""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ...utils.errors import UsageError
from ..files import is_system_file, list_files, normalize_unicode, read_bytes, read_lines, read_numbered_lines
from ..validation.problems import report_problems
from ..validation.size_limit import check_annotation_size
from .job_cache import cache_in_job
from .object_labels import (
    UNLABELED_COUNT_KEY,
    LabeledImage,
    convert_to_coco,
    read_header_size,
    read_labeled_images,
)
from .voc_layout import get_subset_directory
from .yolo_labels import UNSUPPORTED_REMEDY, ClassList, check_no_oriented_boxes, read_label_file

_CLASSES_KEY = re.compile(rb"""^(\xef\xbb\xbf)?["']?(names|nc)["']?\s*:""", re.MULTILINE)
_SUBSET_KEYS = ("train", "training", "val", "valid", "validation", "test", "testing", "default")
_DARKNET_DATA_FILE = "obj.data"
_CLASS_FILE_NAMES = ("classes.txt", "obj.names", "_darknet.labels")  # the last is Roboflow's
_NULL_VALUES = ("", "~", "null", "None")
_ROBOFLOW_ENTRIES = ("../valid/images", "../test/images")
_MAX_CLASS_COUNT = 100_000


def find_data_file(root: Path) -> Path | None:
    """Return the dataset's data file, which is in `root` or in one of its subdirectories."""
    for pattern in ("*", "*/*"):
        paths = (
            path for suffix in ("[aA][mM][lL]", "[mM][lL]") for path in root.glob(f"{pattern}.[yY]{suffix}")
        )
        files = sorted(
            path
            for path in paths
            if not any(map(is_system_file, path.relative_to(root).parts)) and path.is_file()
        )
        files = [file for file in files if file.stem.lower() == "data"] or [
            file for file in files if _CLASSES_KEY.search(file.read_bytes())
        ]
        files = files or sorted(root.glob(pattern[:-1] + _DARKNET_DATA_FILE))
        if len(files) > 1:
            raise UsageError(
                f"{root} has several YOLO datasets: {files[0]} and {files[1]}. Pass one of these files as "
                "--data-root."
            )
        if files:
            return files[0]
    return None


def is_data_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml", ".data") and path.is_file()


def list_subsets(data_file: Path) -> list[str]:
    """Return the keys of `data_file` that list images. CVAT writes the subset names that the user chose."""
    settings = {key: value for key, value in _load_settings(data_file).items() if value not in _NULL_VALUES}
    keys = [key for key in settings if key.lower() in _SUBSET_KEYS and settings[key]] or [
        key for key, value in settings.items() if isinstance(value, str) and value.endswith(".txt")
    ]
    if "roboflow" in settings:  # it lists all three subsets, and omits the directory of an empty one
        bases = [str(data_file.parent)]
        keys = [
            key
            for key in keys
            if key == "train" or settings[key] not in _ROBOFLOW_ENTRIES or _find_path(settings[key], bases)
        ]
    # Ultralytics requires `val`, so a dataset without a split repeats `train` there.
    return [key for key in keys if key != "val" or settings[key] != settings.get("train")]


def list_subset_directories(directory: Path) -> list[str]:
    """Return the subsets of a dataset without a data file, with "" for label files outside of any."""
    label_paths = _pair_label_files(str(directory.absolute()))
    return sorted({get_subset_directory(file) for file, label_path in label_paths.items() if label_path})


def read_yolo(path: str, *, subset: str) -> dict[str, Any]:
    """Return the images that the key `subset` of the data file `path` lists, in COCO's form."""
    data_file = Path(path).absolute()
    settings = _load_settings(data_file)
    if "kpt_shape" in settings or settings.get("task") in ("pose", "obb"):
        kind = "oriented boxes (OBB)" if settings.get("task") == "obb" else "pose labels (keypoints)"
        raise UsageError(f"{path} describes {kind}, which are not supported. {UNSUPPORTED_REMEDY}")
    class_list = ClassList(path, _parse_class_names(settings, path))
    find_label_files = cache(_find_label_files)

    def read_image(image_path: str) -> LabeledImage:
        image = LabeledImage(image_path, read_header_size(image_path))
        directory, stem = _split_image_path(image_path)
        if label_path := find_label_files(directory).get(stem):
            read_label_file(image, label_path, class_list)
        return image

    images = read_labeled_images(_list_images(data_file, settings, subset), read_image)
    if settings.get("task") != "segment":
        check_no_oriented_boxes(images, path)
    return convert_to_coco(images, class_list.names)


def read_yolo_directory(path: str, *, subset: str) -> dict[str, Any]:
    """Return `subset` of the dataset in the directory `path`, which has no data file, in COCO's form."""
    root = Path(path).absolute()
    label_paths = {
        f"{root}/{file}": label_path
        for file, label_path in _pair_label_files(str(root)).items()
        if get_subset_directory(file) == subset
    }
    # No file lists the images, so one without a label file is not known to be background.
    samples = [(image, label, label.rpartition("/")[0]) for image, label in label_paths.items() if label]
    # LabelImg writes a list into each directory of labels, and their orders may differ.
    class_lists = {
        directory: _find_class_list(Path(directory), root)
        for directory in dict.fromkeys(directory for *_, directory in samples)
    }

    def read_image(sample: tuple[str, str, str]) -> LabeledImage:
        image_path, label_path, label_directory = sample
        image = LabeledImage(image_path, read_header_size(image_path))
        read_label_file(image, label_path, class_lists[label_directory])
        return image

    images = read_labeled_images(samples, read_image)
    check_no_oriented_boxes(images, path)
    content = convert_to_coco(images, [name for item in class_lists.values() for name in item.names])
    return content | {UNLABELED_COUNT_KEY: len(label_paths) - len(samples)}


@cache_in_job
def _pair_label_files(directory: str) -> dict[str, str | None]:
    """Map the relative path of each image under `directory` to its label file, or to None."""
    find_label_files, label_paths = cache(_find_label_files), {}
    for file in list_files(directory):
        parent, stem = _split_image_path(f"{directory}/{file}")
        label_paths[file] = find_label_files(parent).get(stem)
    return label_paths


def _split_image_path(path: str) -> tuple[str, str]:
    directory, _, name = path.rpartition("/")
    return directory, normalize_unicode(name.rpartition(".")[0])


def _find_class_list(label_directory: Path, root: Path) -> ClassList:
    """Return the nearest class list in `label_directory` or its ancestors, up to `root`."""
    for directory in (label_directory, *label_directory.parents):
        if path := next(filter(Path.is_file, (directory / name for name in _CLASS_FILE_NAMES)), None):
            return _read_class_list(str(path))
        if root.is_relative_to(directory):
            break
    raise UsageError(
        f"{label_directory} has YOLO label files, and {root} has no data.yaml or classes.txt that names "
        "their classes. Pass the export's data.yaml as --data-root, or add a classes.txt with one name per "
        "line, in the order of the class indices."
    )


def _read_class_list(path: str) -> ClassList:
    # `parse_classes` would read names such as "10 euro" and "5 euro" as a numbered list, and sort them.
    return ClassList(path, list(map(normalize_unicode, read_lines(path))))


def _load_darknet_settings(data_file: Path) -> dict[str, Any]:
    pairs = (line.partition("=") for line in read_lines(data_file) if line[0] not in "#;")
    settings = {key.strip(): value.strip() for key, _, value in pairs}
    names_path = _find_path(settings.get("names") or "obj.names", [str(data_file.parent)])
    if names_path is None:
        raise UsageError(
            f"{data_file} has names = {settings.get('names', '')}, which does not exist in "
            f"{data_file.parent}. Add the class list, or correct the entry."
        )
    return {**settings, "names": _read_class_list(names_path).names}


def _load_settings(data_file: Path) -> dict[str, Any]:
    if data_file.suffix.lower() == ".data":
        return _load_darknet_settings(data_file)
    check_annotation_size(data_file)
    content = read_bytes(data_file)
    try:
        # BaseLoader builds only strings, lists and dicts, so class names such as `no` and `007` stay text.
        settings = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{data_file} is not valid YAML ({cause}). Fix it, or export it again.") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{data_file} must have the keys train and names. Export it again.")
    return settings


def _parse_class_names(settings: dict[str, Any], path: str) -> list[str]:
    names, count = settings.get("names"), settings.get("nc")
    if count is not None and not (isinstance(count, str) and re.fullmatch("[0-9]{1,9}", count)):
        raise UsageError(f"{path}: nc must be the number of classes. Correct it, or remove it.")
    if names is None and count and int(count) <= _MAX_CLASS_COUNT:
        names = [f"class_{index}" for index in range(int(count))]  # as Ultralytics names them
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (names and isinstance(names, list) and all(name and isinstance(name, str) for name in names)):
        raise UsageError(
            f"{path}: names must be a list of class names, or map each class index from 0, without a gap, to "
            "a name. Correct it."
        )
    if count and int(count) != len(names):
        raise UsageError(f"{path} has nc={count} and {len(names)} names. Correct one of them.")
    return list(map(normalize_unicode, names))


def _list_images(data_file: Path, settings: dict[str, Any], subset: str) -> list[str]:
    entries = settings.get(subset)
    entries = entries if isinstance(entries, list) else [entries]
    if not all(entry and isinstance(entry, str) for entry in entries):
        raise UsageError(f"{data_file}: {subset} must be a directory, a list file, or a list of them.")
    bases = [str(data_file.parent)]
    if isinstance(dataset_root := settings.get("path"), str):
        bases.append(str(data_file.parent / dataset_root.replace("\\", "/")))
    paths, problems = set(), []
    for entry in entries:
        source = _find_path(entry, bases)
        if source is None:
            raise UsageError(
                f"{data_file} has {subset}: {entry}, which does not exist in {data_file.parent}. Add it, or "
                "correct or remove the entry."
            )
        if Path(source).is_dir():
            paths |= {f"{source}/{file}" for file in list_files(source)}
            continue
        list_bases = list(dict.fromkeys([str(Path(source).parent), *bases]))
        for line_number, line in read_numbered_lines(source):
            if image_path := _find_path(line, list_bases):
                paths.add(image_path)
            else:
                problems.append(
                    f"{source}, line {line_number}, lists {line[:200]!r}, which is not in "
                    f"{data_file.parent}. Add the image, or remove the line."
                )
    report_problems(problems)
    return sorted(paths)


def _find_path(entry: str, bases: Sequence[str]) -> str | None:
    """Return the first existing interpretation of `entry`. Strings are used because pathlib is slow."""
    for path in _iterate_candidate_paths(entry.replace("\\", "/"), bases):
        for form in (path, normalize_unicode(path)):
            if os.path.exists(form):  # noqa: PTH110
                # After a symbolic link, ".." cannot be removed as text.
                parent, separator, child = form.rpartition("/../")
                return os.path.normpath(f"{os.path.realpath(f'{parent}/..')}/{child}" if separator else form)
    return None


def _iterate_candidate_paths(entry: str, bases: Sequence[str]) -> Iterator[str]:
    if entry.startswith("/"):
        yield entry
    else:
        # Roboflow writes ../train/images for a directory next to data.yaml.
        yield from (f"{base}/{path}" for path in (entry.removeprefix("../"), entry) for base in bases)
    # The entry may begin with directories of another machine, or with CVAT's data/.
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    for start in range(1, len(parts)):
        if parts[start:] != ["images"]:  # that directory may contain every subset
            yield from ("/".join([base, *parts[start:]]) for base in bases)


def _find_label_files(image_directory: str) -> dict[str, str]:
    """Map stems to the label files: in `labels` instead of the last `images`, or else next to the images."""
    directory = Path(image_directory)
    for parent in (directory, *directory.parents):
        if parent.name.lower() == "images":
            siblings = (parent.with_name(name) for name in ("labels", "Labels"))
            if label_root := next(filter(Path.is_dir, siblings), None):
                directory = label_root / directory.relative_to(parent)
            break
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208
    return {
        normalize_unicode(name[:-4]): f"{directory}/{name}" for name in names if name[-4:].lower() == ".txt"
    }
