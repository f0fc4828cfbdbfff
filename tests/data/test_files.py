"""Listing and reading the files of a dataset."""

import os
from pathlib import Path

import pytest

from mlt_mm.data.files import list_files, list_subdirectories, read_lines
from mlt_mm.utils.errors import UsageError


def test_list_files_rejects_unreadable_directory(monkeypatch):
    def mock_scandir(path, original_scandir=os.scandir):
        if Path(path).name in ("lost+found", "locked"):  # file permissions do not apply to root
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    Path("photos/lost+found").mkdir(parents=True)
    Path("photos/a.jpg").touch()
    monkeypatch.setattr(os, "scandir", mock_scandir)
    assert (list_files("photos"), list_files("nowhere")) == (["a.jpg"], [])
    Path("photos/locked").mkdir()
    with pytest.raises(UsageError, match="photos/locked cannot be read: Permission denied"):
        list_files("photos")


def create_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize("link", ["train/cat/link", "train/link"])
@pytest.mark.parametrize("target", [".", "..", "../.."])
def test_list_files_skips_link_to_ancestor(link, target):
    create_files("data/train/cat/a.jpg", "data/train/dog/b.jpg", "data/val/cat/c.jpg")
    Path("data", link).symlink_to(target)
    assert list_files("data/train") == ["cat/a.jpg", "dog/b.jpg"]
    assert list_files("data/train/cat") == ["a.jpg"]
    assert list_subdirectories("data/train") == ["cat", "dog"]


def test_list_files_lists_linked_directory_once_by_real_path():
    create_files("photos/real/a.jpg", "disk/more/b.jpg", "disk/other/c.jpg")
    links = {
        "photos/alias": "real",
        "photos/external": "../disk/more",
        "photos/external_again": "../disk/more",
        "disk/more/up": "..",
        "disk/more/back": "../../photos",
        "root": "photos",
    }
    for link, target in links.items():
        Path(link).symlink_to(target)
    assert list_files("photos") == list_files("root") == ["external/b.jpg", "real/a.jpg"]
    assert list_subdirectories("photos") == ["alias", "external", "external_again", "real"]


def test_read_lines_rejects_oversized_file():
    with Path("train.txt").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(UsageError, match=r"train\.txt is too large"):
        read_lines("train.txt")
