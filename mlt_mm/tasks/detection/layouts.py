"""Recognizing the format of an export with object annotations, and finding its splits."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...data.files import is_system_file, list_files
from ...data.importers import voc_layout, yolo
from ...data.importers.coco_categories import read_category_names
from ...data.importers.coco_file import CocoContent, read_coco
from ...data.importers.instance_ids import get_class_options
from ...data.importers.object_labels import IMAGE_DIRECTORY_KEY
from ...data.validation.problems import format_list
from ...utils.errors import UsageError
from ..templates import ALL_SPLIT_NAMES, TemplateRequest

LAYOUT = """Under --data-root, the layout is one of these:
  annotations/instances_train2017.json, train2017/*.jpg, and the same for val    COCO
  annotations/instances_Train.json, images/Train/*.jpg, and for Validation       CVAT
  train/_annotations.coco.json, train/*.jpg, and the same for valid              Roboflow
  result.json, images/*.jpg                                                      Label Studio
  train/labels.json, train/data/*.jpg, and the same for validation               FiftyOne
  data.yaml, which lists the images; their labels/*.txt                          YOLO
  classes.txt, images/*.jpg, labels/*.txt                                        YOLO from Label Studio
  classes.txt, *.jpg, *.txt; or obj.data, which lists the images                 YOLO from LabelImg, CVAT
  Annotations/*.xml, JPEGImages/*.jpg, ImageSets/Main/{train,val}.txt            Pascal VOC
  train/*.xml, train/*.jpg, and the same for val                                 LabelImg, Roboflow
  instances/train/*.png, images/train/*.jpg, and the same for val                instance-id masks"""
# A work directory may be in the dataset, and Label Studio's YOLO export lists `categories` in notes.json.
_OTHER_FILES = ("report.json", "notes.json")
_CONVENTIONAL_NAMES = re.compile(r"instances.*|_annotations\.coco|result")


@dataclass(frozen=True)
class Subset:
    """A part of an export, such as one COCO file or one key of data.yaml."""

    name: str  # its words tell the split
    path: Path
    source: dict[str, Any] | None = None  # the argument of `read_coco`; None for COCO JSON

    def __str__(self) -> str:
        return f"{self.path} ({self.name})" if self.source and self.name else str(self.path)

    def read_content(self) -> CocoContent:
        return read_coco(str(self.path), source=self.source)

    def find_image_directory(self, root: Path) -> str:
        """Return the directory of the images, relative to `root` unless it is outside."""
        if self.source:
            directory = Path(self.read_content()[IMAGE_DIRECTORY_KEY])
            is_inside = directory.is_relative_to(root.absolute())
            return f"{directory.relative_to(root.absolute()) if is_inside else directory}/"
        file = self.path
        is_in_annotations = file.parent.name == "annotations" and file.parent != root
        export_root = file.parents[1] if is_in_annotations else file.parent
        name = file.stem.removeprefix("instances_")
        candidates = [export_root / "images" / name, export_root / name, export_root / "images", export_root]
        directory = file.parent / "data" if _is_from_fiftyone(file) else next(filter(Path.is_dir, candidates))
        return f"{directory.relative_to(root)}/"


def find_splits(request: TemplateRequest) -> tuple[dict[str, Subset], bool]:
    """Return the subsets for "train" and "val", and whether they are one that is not a validation set."""
    subsets = _list_subsets(request)
    words = {subset.name: set(re.findall("[a-z]+", subset.name.lower())) for subset in subsets}
    train_subsets, val_subsets, test_subsets = (
        [subset for subset in subsets if words[subset.name] & {*names}] for names in ALL_SPLIT_NAMES.values()
    )
    assigned_subsets = train_subsets + val_subsets + test_subsets
    train_subsets = train_subsets or [subset for subset in subsets if subset not in assigned_subsets]
    names = format_list(subset.name or "." for subset in subsets)
    if request.eval_split == "test":
        val_subsets = test_subsets
        if len(test_subsets) != 1:
            raise UsageError(
                f"--split test needs one test split, and {request.root} has {len(test_subsets) or 'none'}; "
                f"its splits are {names}. Export a test split, or pass --split val."
            )
    if len(val_subsets) == 1 and (len(train_subsets) == 1 or "train" not in request.splits):
        return {"train": (train_subsets or val_subsets)[0], "val": val_subsets[0]}, False
    if len(train_subsets) == 1 and not val_subsets:
        return {"train": train_subsets[0], "val": train_subsets[0]}, True
    if subsets and subsets == test_subsets and "train" not in request.splits:
        raise UsageError(f"{request.root} has only a test split: {names}. Pass --split test.")
    raise UsageError(
        f"{request.root} must have one set of annotations for training, and may have one for validation; it "
        f"has {names}. {LAYOUT}"
    )


def _list_subsets(request: TemplateRequest) -> list[Subset]:
    """Return the subsets of the first format that `request.root` has."""
    root = request.root
    if not root.exists():
        raise UsageError(f"{root} does not exist. Correct --data-root. {LAYOUT}")
    if yolo.is_data_file(root):
        return _list_yolo_subsets(root)
    if root.is_file():
        raise UsageError(
            f"{root} is a file, and not a YOLO data.yaml. Pass the export's directory as --data-root."
        )
    patterns = (f"{directory}*.[jJ][sS][oO][nN]" for directory in ("", "*/", "*/annotations/"))
    files = sorted(
        file for pattern in patterns for file in root.glob(pattern) if file.name not in _OTHER_FILES
    )
    files = [file for file in files if not any(map(is_system_file, file.relative_to(root).parts))]
    known_files = [
        file for file in files if _CONVENTIONAL_NAMES.fullmatch(file.stem) or _is_from_fiftyone(file)
    ]
    coco_subsets = [Subset(str(file.relative_to(root)), file) for file in known_files or files]
    if known_files or any(map(read_category_names, files)):
        return coco_subsets
    if data_file := yolo.find_data_file(root):
        return _list_yolo_subsets(data_file)
    directory = voc_layout.find_dataset_directory(root)
    prefers_masks = request.name == "instance_segmentation"
    for with_masks in (prefers_masks, not prefers_masks):
        if names := voc_layout.list_subsets(directory, with_masks):
            source = dict(format="voc")
            if with_masks:
                source = dict(format="instance_ids", **get_class_options(directory, request.classes))
            return [Subset(name, directory, source | dict(subset=name)) for name in names]
    if names := yolo.list_subset_directories(root):
        return [Subset(name, root, dict(format="yolo_directory", subset=name)) for name in names]
    if (root / "labels").is_dir() and not list_files(root):
        raise UsageError(f"{root} has label files and no image. Export it with its images.")
    return coco_subsets  # reading them names the problem


def _list_yolo_subsets(data_file: Path) -> list[Subset]:
    return [Subset(key, data_file, dict(format="yolo", subset=key)) for key in yolo.list_subsets(data_file)]


def _is_from_fiftyone(file: Path) -> bool:
    return file.name == "labels.json" and (file.parent / "data").is_dir()
