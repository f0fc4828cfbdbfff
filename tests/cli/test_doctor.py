import re
import sys
from importlib.metadata import requires
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mlt_mm.cli import self_check
from mlt_mm.cli.doctor import FIRST_GPU_LABEL, PINS, SELF_CHECK_MODULE, find_version_problems, parse_problem

from ..helpers import TOOLS, run_program

DEFAULT_STACK = {"torch": "2.14.1", "torchvision": "0.29.1", **PINS}
FORK_STACK = {"onedl-mmengine": "0.10.12", "onedl-mmcv": "2.3.6", "onedl-mmdetection": "3.5.1"}


def list_repairs(**changes):
    installed = {**DEFAULT_STACK, **{name.replace("_", "-"): version for name, version in changes.items()}}
    return [problem.repair for problem in find_version_problems({k: v for k, v in installed.items() if v})]


@pytest.mark.slow
def test_doctor_runs_each_op_on_valid_stack():
    output = run_program(sys.executable, TOOLS / "doctor.py").stdout
    assert re.search(rf"torch +{re.escape(torch.__version__.split('+')[0])}", output)
    assert re.findall(r"ok  (\w+) \((?:torchvision|compiled mmcv|torch)\) on cpu", output) == [
        "NMS",
        "RoIAlign",
        "MLT",
    ]
    assert output.endswith("No problem found.\n")


@pytest.mark.slow
def test_doctor_runs_when_package_import_fails():
    Path("site/torchvision-0.1.0.dist-info").mkdir(parents=True)
    Path("site/torchvision-0.1.0.dist-info/METADATA").write_text("Name: torchvision\nVersion: 0.1.0\n")
    Path("site/torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    result = run_program(
        sys.executable, TOOLS / "doctor.py", check=False, PYTHONPATH=str(Path("site").absolute())
    )
    assert (result.returncode, result.stderr) == (1, "")
    assert re.search(r"(?s)PROBLEM: .*Installed: 0\.1\.0.*Repair: .*'torchvision==0\.\d+\.\*'", result.stdout)


def test_version_check_accepts_supported_stacks():
    assert (
        list_repairs()
        == list_repairs(mmcv_lite=None, mmcv="2.1.0", torch="2.1.2.post104", torchvision="0.16.1+b88453f")
        == []
    )
    assert list(find_version_problems({"torch": "2.14.1", "torchvision": "0.29.1", **FORK_STACK})) == []


@pytest.mark.parametrize(
    ("changes", "repair"),
    [
        (dict(mmcv_lite="2.2.0"), "pip uninstall -y mmcv-lite && pip install mmcv-lite==2.1.0"),
        (dict(mmcv_lite=None, mmcv="2.2.0"), "pip uninstall -y mmcv && pip install mmcv-lite==2.1.0"),
        (
            dict(mmcv="2.1.0"),
            "uninstall -y mmengine mmcv-lite mmcv mmpretrain .* && pip install mmengine==0.10.7",
        ),
        (
            FORK_STACK,
            "uninstall -y .*onedl-mmengine.*onedl-mmcv.*onedl-mmdetection.* && pip install .*mmdet==3.3.0",
        ),
        (dict(torchvision="0.28.0"), r"pip install 'torch==2\.14\.1' 'torchvision==0\.29\.\*'"),
        (dict(torch="2.14.1+cu130", torchvision="0.29.1+cpu"), r"'torch==2\.14\.1\+cu130'"),
        (dict(mmcv_lite=None), r"pip install mmcv-lite==2\.1\.0 ftfy"),
    ],
)
def test_version_check_reports_repair(changes, repair):
    (actual,) = list_repairs(**changes)
    assert re.search(repair, actual)


@pytest.mark.parametrize(
    ("error", "repair"),
    [
        (
            "ImportError: /env/mmcv/_ext.cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN2at",
            "mmcv-lite",
        ),
        ("ModuleNotFoundError: No module named 'pkg_resources'", "setuptools<81"),
    ],
)
def test_parse_problem_maps_error_to_repair(error, repair):
    problem = parse_problem(error)
    assert (error in problem.cause, repair in problem.repair) == (True, True)


def test_parse_problem_repairs_each_missing_dependency():
    names = [re.match(r"[\w-]+", line)[0] for line in requires("mlt-mm") if "extra ==" not in line]
    for name in set(names) - {"numpy"}:  # listed only beside an old torch
        error = f"ModuleNotFoundError: No module named '{name.replace('-', '_')}'"
        assert parse_problem(error).repair == "pip install mlt-mm", name


def test_doctor_constants_match_self_check(monkeypatch, capsys):
    gpu = SimpleNamespace(name="A100", total_memory=2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    self_check.print_devices()
    assert FIRST_GPU_LABEL in capsys.readouterr().out
    assert self_check.__name__ == SELF_CHECK_MODULE


@pytest.mark.parametrize("name", ["nms", "roi_align", "backbone", "optimizer_step"])
def test_self_check_passes_on_cpu(name):
    getattr(self_check, f"check_{name}")("cpu")


def test_pins_match_mm_extra():
    assert {f"{name}=={version}" for name, version in PINS.items()} <= {
        line.split(";")[0] for line in requires("mlt-mm")
    }
