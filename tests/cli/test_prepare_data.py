"""The prepare_data command."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from mlt_mm.cli.prepare_data import main

from ..helpers import TINY, run_train

SYNSETS = ["n09835506", "n04285008", "n06874185", "n06794110"]  # in the devkit's order
VAL_CLASS_IDS = [2, 1, 4, 4, 3]


def read_file_states(directory):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in Path(directory).rglob("*.*")}


@pytest.mark.parametrize("out", ["own", "elsewhere"])
def test_prepare_cityscapes_adds_train_ids_idempotently(out):
    for directory in ("leftImg8bit/val/ulm", "gtFine/val/ulm"):
        Path("own", directory).mkdir(parents=True)
    Image.fromarray(np.arange(34, dtype=np.uint8)[None]).save("own/gtFine/val/ulm/ulm_0_gtFine_labelIds.png")
    before = read_file_states("own")
    main(["cityscapes", "own", "--out", out])
    ids = np.array(Image.open(f"{out}/gtFine/val/ulm/ulm_0_gtFine_labelTrainIds.png"))[0]
    # Unlabeled, road, parking, building, pole, pole group, sky, caravan, bicycle.
    assert ids[[0, 7, 9, 11, 17, 18, 23, 29, 33]].tolist() == [255, 0, 255, 2, 5, 255, 10, 255, 18]
    assert ids[ids < 255].tolist() == list(range(19))
    assert before.items() <= read_file_states("own").items() and Path(out, "leftImg8bit/val/ulm").is_dir()
    after_first_run = read_file_states(out)
    main(["cityscapes", "own", "--out", out])
    assert read_file_states(out) == after_first_run


@pytest.fixture
def imagenet_download(data):
    shutil.copytree(data["imagenet"] / "train", "own/train")
    Path("own/val").mkdir()
    for number in range(1, 6):
        Image.new("RGB", (64, 64), (40 * number, 0, 0)).save(f"own/val/ILSVRC2012_val_{number:08d}.JPEG")


def write_devkit():
    directory = Path("ILSVRC2012_devkit_t12/data")
    directory.mkdir(parents=True)
    rows = [(id, synset, "words") for id, synset in enumerate([*SYNSETS, "n00001740"], start=1)]
    savemat(
        directory / "meta.mat",
        dict(synsets=np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O")])),
    )
    (directory / "ILSVRC2012_validation_ground_truth.txt").write_text(
        "".join(f"{id}\n" for id in VAL_CLASS_IDS)
    )
    with tarfile.open("own/ILSVRC2012_devkit_t12.tar.gz", "w:gz") as tar:
        tar.add(directory.parent)


def write_kaggle_labels():
    rows = [
        f"ILSVRC2012_val_{n:08d},{SYNSETS[id - 1]} 1 2 3 4 " for n, id in enumerate(VAL_CLASS_IDS, start=1)
    ]
    Path("own/LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows[::-1]]))


@pytest.mark.parametrize("write_labels", [write_devkit, write_kaggle_labels])
def test_prepare_imagenet_writes_val_annotation_file(write_labels, imagenet_download):
    job = [TINY, "--data-root", "own", "--smoke-test"]
    with pytest.raises(SystemExit, match=r"own/val has no class directory.*prepare_data"):
        run_train(*job)
    write_labels()
    before = read_file_states("own")
    main(["imagenet", "own"])
    main(["imagenet", "own"])
    labels = [int(line.split()[1]) for line in Path("own/meta/val.txt").read_text().splitlines()]
    assert labels == [0, 3, 1, 1, 2]
    assert before.items() <= read_file_states("own").items()
    run_train(*job)


@pytest.mark.parametrize(
    ("corrupt_download", "message"),
    [
        (lambda: Path("own/ILSVRC2012_devkit_t12.tar.gz").unlink(), "The labels of val are in"),
        (lambda: Path("own/ILSVRC2012_devkit_t12.tar.gz").write_text("x"), "Download it again"),
        (lambda: Path("own/val/ILSVRC2012_val_00000002.JPEG").unlink(), "differ in ILSVRC2012_val_00000002"),
        (lambda: shutil.rmtree("own/train/n04285008"), "one directory for each of the 4 classes"),
        (
            lambda: Path("own/meta").mkdir() or Path("own/meta/val.txt").write_text("other 0"),
            "exists, and differs",
        ),
    ],
)
def test_prepare_imagenet_rejects_incomplete_download_without_writing(
    corrupt_download, message, imagenet_download
):
    write_devkit()
    corrupt_download()
    before = read_file_states("own")
    with pytest.raises(SystemExit, match=message):
        main(["imagenet", "own"])
    assert read_file_states("own") == before


def test_prepare_imagenet_reports_semicolon_separated_labels(imagenet_download):
    write_kaggle_labels()
    Path("labels.CSV").write_text(Path("own/LOC_val_solution.csv").read_text().replace(",", ";"))
    with pytest.raises(SystemExit, match=r"labels\.CSV has the line 'ILSVRC2012_val_00000005;n06874185"):
        main(["imagenet", "own", "--labels", "labels.CSV"])
