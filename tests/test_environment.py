"""Installations that pip accepts and that cannot run."""

import re
import runpy
import sys
from importlib.metadata import version
from pathlib import Path

import cv2
import pytest
import setuptools
import torch

from mlt_mm.cli.doctor import parse_problem
from mlt_mm.utils.environment import find_import_error, find_numpy_error

from .helpers import ROOT, TOOLS, run_program


def write_distribution(name, distribution_version):
    directory = Path(f"site/{name.replace('-', '_')}-{distribution_version}.dist-info")
    directory.mkdir(parents=True)
    (directory / "METADATA").write_text(f"Name: {name}\nVersion: {distribution_version}\n")


def test_mm_extra_installs_headless_opencv():
    """Depends on pip's installation order: opencv-python is installed too, into the same directory."""
    assert version("opencv-python")
    assert re.search(r"GUI: +NONE", cv2.getBuildInformation())


@pytest.mark.parametrize("library", ["libGL.so.1", "libgthread-2.0.so.0"])
def test_missing_gui_library_reports_one_line_repair(library):
    write_distribution("opencv-python", "4.8.1.78")
    Path("site/cv2.py").write_text(f"raise ImportError('{library}: cannot open shared object file')")
    result = run_program(sys.executable, TOOLS / "train.py", "a.py", check=False, PYTHONPATH=f"site:{ROOT}")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, library in line) == (1, True)
    assert (
        parse_problem(line).repair
        == "pip install --force-reinstall --no-deps 'opencv-python-headless==4.8.*'"
    )


def test_find_import_error_propagates_other_errors(monkeypatch):
    Path("cv2.py").write_text("raise ImportError('undefined symbol: png_init')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "cv2")
    with pytest.raises(ImportError, match="png_init"):
        find_import_error()


def test_numpy_repair_also_downgrades_opencv(monkeypatch):
    def raise_numpy_error(array):
        raise RuntimeError("Numpy is not available")

    assert find_numpy_error() is None
    monkeypatch.setattr(torch, "from_numpy", raise_numpy_error)
    repair = parse_problem(f"error: {find_numpy_error()}").repair
    assert repair.startswith("pip install --force-reinstall 'numpy<2' 'opencv-python<4.12'")


@pytest.mark.parametrize(
    ("torch_version", "is_limited"),
    [("2.1.2.post104", True), ("2.2.0+cu121", True), ("2.3.0", False), ("2.14.1", False), (None, False)],
)
def test_setup_limits_numpy_only_with_old_torch(torch_version, is_limited, monkeypatch):
    if torch_version:
        write_distribution("torch", torch_version)
    arguments = {}
    monkeypatch.setattr("site.getsitepackages", lambda: [str(Path("site").absolute())])
    monkeypatch.setattr("site.ENABLE_USER_SITE", False)
    monkeypatch.setattr(setuptools, "setup", arguments.update)
    runpy.run_path(str(ROOT / "setup.py"))
    assert ("numpy<2" in arguments["install_requires"]) == is_limited
