"""Conversion of the official Cityscapes and ImageNet downloads to the configs' layouts. Only adds files."""

import io
import re
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from rich.progress import track
from torchvision.datasets import Cityscapes

from ...utils.atomic import write_atomically
from ...utils.errors import UsageError
from ..files import list_files, list_subdirectories, read_bytes, read_lines
from ..images import open_image

_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")


def build_train_id_table() -> np.ndarray:
    """Return the lookup table from Cityscapes' label ids to train ids, with 255 for classes not evaluated."""
    train_ids = {entry.id: entry.train_id for entry in Cityscapes.classes}  # id -1 is in no mask
    return np.array([train_ids[label_id] for label_id in range(max(train_ids) + 1)], np.uint8)


def prepare_cityscapes(source: Path, output_root: Path) -> str:
    """Write a train id mask under `output_root` for each label id mask under `source`. Return a summary."""
    files = list_files(source / "gtFine", ("_gtfine_labelids.png",))
    if not (files and (source / "leftImg8bit").is_dir()):
        raise UsageError(
            f"{source} needs leftImg8bit/ and gtFine/SPLIT/CITY/*_gtFine_labelIds.png. Unzip "
            "leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip there."
        )
    _link_directory(source, output_root, "leftImg8bit")
    train_ids = build_train_id_table()
    max_id = len(train_ids) - 1

    def convert_mask(file: str) -> bool:
        source_path, output_path = (
            source / "gtFine" / file,
            output_root / "gtFine" / file.replace("labelIds", "labelTrainIds"),
        )
        if output_path.exists():
            return False
        with open_image(read_bytes(source_path), str(source_path)) as image:
            label_ids = np.asarray(image)
        if label_ids.ndim != 2 or label_ids.max() > max_id:
            raise UsageError(
                f"{source_path} does not contain Cityscapes' label ids, 0 to {max_id}. Unzip it again."
            )
        Image.fromarray(train_ids[label_ids]).save(content := io.BytesIO(), "PNG")
        write_atomically(output_path, content.getvalue())
        return True

    with ThreadPoolExecutor() as executor:
        written_count = sum(track(executor.map(convert_mask, files), "Train ids", total=len(files)))
    return f"Wrote {written_count} masks of train ids; {len(files) - written_count} already existed."


def prepare_imagenet(source: Path, output_root: Path, label_file: Path | None) -> str:
    """Write meta/val.txt under `output_root` if the val directory of `source` is flat. Return a summary.

    `label_file` is the devkit or Kaggle's CSV file. If it is None, both are searched for in `source`.
    """
    images = list_files(source / "val")
    if not images:
        raise UsageError(f"{source / 'val'} has no images. Unpack ILSVRC2012_img_val.tar there.")
    for split in ("train", "val"):
        _link_directory(source, output_root, split)
    if all("/" in image for image in images):
        return "val has one directory per class, so it needs no list."
    label_file = label_file or next(_find_label_files(source), None)
    if label_file is None:
        raise UsageError(
            f"The labels of val are in {_DEVKIT}.tar.gz, or Kaggle's LOC_val_solution.csv. Put either in "
            f"{source}, or name it with --labels."
        )
    synsets = (
        _read_kaggle_synsets(label_file)
        if label_file.suffix.lower() == ".csv"
        else _read_devkit_synsets(label_file)
    )
    classes = sorted(set(synsets.values()))
    if (source / "train").is_dir() and list_subdirectories(source / "train") != classes:
        raise UsageError(
            f"{source / 'train'} does not have one directory for each of the {len(classes)} classes in "
            f"{label_file}. Unpack each class's .tar into a directory of the same name. docs/training.md "
            "has the command."
        )
    images_by_stem = {Path(image).stem: image for image in images}
    if unmatched_stems := sorted(images_by_stem.keys() ^ synsets.keys()):
        raise UsageError(
            f"{source / 'val'} and {label_file} differ in {unmatched_stems[0]}. Unpack "
            "ILSVRC2012_img_val.tar again."
        )
    synset_labels = {synset: label for label, synset in enumerate(classes)}
    lines = [f"{image} {synset_labels[synsets[stem]]}" for stem, image in images_by_stem.items()]
    output_path = output_root / "meta/val.txt"
    if not output_path.exists():
        write_atomically(output_path, "\n".join(lines) + "\n")
    elif sorted(read_lines(output_path)) != sorted(lines):
        raise UsageError(f"{output_path} exists, and differs from {label_file}. Move it, and run this again.")
    return f"{output_path} lists {len(lines)} images."


def _find_label_files(source: Path) -> Iterator[Path]:
    candidates = (source / name for name in (f"{_DEVKIT}.tar.gz", _DEVKIT, "LOC_val_solution.csv"))
    return filter(Path.exists, candidates)


def _read_kaggle_synsets(file: Path) -> dict[str, str]:
    """Map image stems to synsets. After a header, each line of `file` is `IMAGE,SYNSET x0 y0 x1 y1 ...`."""
    synsets = {}
    for line in read_lines(file)[1:] or [""]:
        if not (row := re.match(r"(ILSVRC2012_val_\d+),(n\d+)\b", line)):
            raise UsageError(
                f"{file} has the line {line!r}, where Kaggle's has ILSVRC2012_val_NUMBER,SYNSET and boxes. "
                "Download it again, and do not save it from a spreadsheet."
            )
        synsets[row[1]] = row[2]
    return synsets


def _read_devkit_synsets(devkit: Path) -> dict[str, str]:
    """Map image stems to synsets. `devkit` has its own class numbering, which meta.mat defines."""
    from scipy.io import loadmat  # mmdet and mmseg install it

    try:
        if devkit.is_dir():
            meta, ground_truth = (read_bytes(devkit / name) for name in _DEVKIT_FILES)
        else:
            with tarfile.open(devkit) as tar:
                meta, ground_truth = (tar.extractfile(f"{_DEVKIT}/{name}").read() for name in _DEVKIT_FILES)  # type: ignore[union-attr]
    except (OSError, EOFError, KeyError, tarfile.TarError) as error:
        raise UsageError(
            f"{devkit} is not a complete {_DEVKIT}.tar.gz ({error}). Download it again."
        ) from error
    table = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
    synsets = {int(row[0]): str(row[1]) for row in table}
    return {
        f"ILSVRC2012_val_{number:08d}": synsets[int(class_id)]
        for number, class_id in enumerate(ground_truth.split(), start=1)
    }


def _link_directory(source: Path, output_root: Path, name: str) -> None:
    if (source / name).exists() and not (output_root / name).exists():
        output_root.mkdir(parents=True, exist_ok=True)
        (output_root / name).symlink_to((source / name).absolute())
