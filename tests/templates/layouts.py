"""Copying the synthetic datasets into the directory layouts of users' datasets."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from ..helpers import ROOT

TEMPLATES = {
    name: ROOT / f"configs/custom/{file}.py"
    for name, file in dict(
        imagenet="classification", coco="instance_segmentation", ade20k="semantic_segmentation"
    ).items()
}
THINGS = ("person", "car", "traffic light", "stop sign")
STUFF = ("sky", "road", "person", "car", "signboard", "traffic light")
_ADE_VALUES = (3, 7, 13, 21, 44, 137)


def write_class_directories(data):
    for split in ("train", "val"):
        shutil.copytree(data["imagenet"] / split, f"own/{split}")
    return Path("own")


def write_image_mask_pairs(data, first=0, ignore_index=None):
    """Write masks whose labels start at `first`, with a top row of `ignore_index` if it is set."""
    for split, directory in dict(train="training", val="validation").items():
        shutil.copytree(data["ade20k"] / "images" / directory, f"own/images/{split}")
        Path(f"own/annotations/{split}").mkdir(parents=True)
        for file in (data["ade20k"] / "annotations" / directory).iterdir():
            labels = np.searchsorted(_ADE_VALUES, Image.open(file)).astype(np.uint8) + first
            labels[0] = labels[0] if ignore_index is None else ignore_index
            Image.fromarray(labels).save(f"own/annotations/{split}/{file.name}")
    return Path("own")


# For train and val: the annotation file, the image directory, and the prefix of each `file_name`.
EXPORTS = {
    "COCO": [(f"annotations/instances_{split}2017.json", f"{split}2017", "") for split in ("train", "val")],
    "CVAT": [
        (f"annotations/instances_{split}.json", f"images/{split}", "") for split in ("Train", "Validation")
    ],
    "CVAT, twice": [
        (f"{split}/annotations/instances_default.json", f"{split}/images/default", "")
        for split in ("train", "val")
    ],
    "CVAT, unsplit": [("annotations/instances_default.json", "images", "")],
    "Roboflow": [(f"{split}/_annotations.coco.json", split, "") for split in ("train", "valid")],
    "Label Studio": [("result.json", "images", "..\\..\\label-studio\\media\\upload\\1\\")],
    "Label Studio, twice": [
        (f"{split}/result.json", f"{split}/images", "images/") for split in ("train", "val")
    ],
}


def write_coco_export(data, tool):
    for split, (file, directory, prefix) in zip(("train", "val"), EXPORTS[tool], strict=False):
        shutil.copytree(data["coco"] / f"{split}2017", f"own/{directory}")
        content = json.loads((data["coco"] / f"annotations/instances_{split}2017.json").read_text())
        categories = [category for category in content["categories"] if category["name"] in THINGS]
        content["categories"] = categories if split == "train" else categories[::-1]
        if tool == "Roboflow":
            grouped = [category | dict(supercategory="things") for category in content["categories"]]
            content["categories"] = [dict(id=0, name="things", supercategory="none"), *grouped]
        for image in content["images"]:
            image["file_name"] = prefix + image["file_name"]
        del content["info"]
        Path("own", file).parent.mkdir(exist_ok=True)
        Path("own", file).write_text(json.dumps(content))
    Path("own/notes.json").write_text("{}")
    return Path("own")
