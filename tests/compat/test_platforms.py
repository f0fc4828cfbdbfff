import sys
from pathlib import Path

import pytest
from mmengine.device import get_device, utils

from mlt_mm.compat import find_loader, mps

from ..helpers import run_program

# The worker imports mlt_mm only through compat.spawned, as under a toolbox's own train.py.
WITHOUT_FIND_LOADER = """
import multiprocessing, pkgutil
vars(pkgutil).pop("find_loader", None)

def check_find_loader():
    from mmengine.utils.dl_utils import mmcv_full_available
    print(mmcv_full_available(), pkgutil.find_loader("json") is not None, pkgutil.find_loader("absent"))

if __name__ == "__main__":
    import mlt_mm
    check_find_loader()
    worker = multiprocessing.get_context("forkserver").Process(target=check_find_loader)
    worker.start()
    worker.join()
"""


@pytest.mark.slow
def test_find_loader_patch_applies_in_parent_and_forkserver_worker():
    Path("program.py").write_text(WITHOUT_FIND_LOADER)
    assert run_program(sys.executable, "program.py").stdout == "False True None\n" * 2


def test_find_loader_returns_none_only_for_missing_module():
    assert find_loader.find_loader("json") is not None
    assert find_loader.find_loader("absent") is None


@pytest.mark.parametrize(("detected", "expected"), [("mps", "cpu"), ("cuda", "cuda")])
def test_mps_patch_replaces_only_mps(detected, expected, monkeypatch):
    monkeypatch.setattr(utils, "DEVICE", detected)
    mps.install()
    assert get_device() == expected
