"""Show the versions, devices and ops in use, and the command that repairs each problem.

This file imports only the standard library, and checks the rest in a subprocess: it has to run
where `import torch` or `import mlt_mm` fails, or crashes.
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import distributions
from typing import NamedTuple

SELF_CHECK_MODULE = "mlt_mm.cli.self_check"
FIRST_GPU_LABEL = "cuda:0"  # in that module's output
# The distributions that install each package. The default stack uses the first.
DISTRIBUTIONS_BY_PACKAGE = {
    "mmengine": ("mmengine", "mmengine-lite", "onedl-mmengine"),
    "mmcv": ("mmcv-lite", "mmcv", "mmcv-full", "onedl-mmcv"),
    "mmpretrain": ("mmpretrain", "onedl-mmpretrain"),
    "mmdet": ("mmdet", "onedl-mmdetection"),
    "mmseg": ("mmsegmentation", "onedl-mmsegmentation"),
}
PINS = {
    "mmengine": "0.10.7",
    "mmcv-lite": "2.1.0",
    "mmpretrain": "1.2.0",
    "mmdet": "3.3.0",
    "mmsegmentation": "1.2.2",
}
_OTHER_DISTRIBUTIONS = ("numpy", "setuptools", "safetensors", "tensorboard")
_MM_DISTRIBUTIONS = [name for names in DISTRIBUTIONS_BY_PACKAGE.values() for name in names]
_REPLACE_WITH_MMCV_LITE = "pip uninstall -y mmcv && pip install mmcv-lite==2.1.0"
_REPAIRS_BY_SYMPTOM = {
    r"mmcv[/.]_ext.*(undefined symbol|cannot open)|_ext\..*so:": _REPLACE_WITH_MMCV_LITE,
    r"torchvision::|custom C\+\+ ops": "pip install --force-reinstall torch torchvision",
    r"No module named 'pkg_resources'": "pip install 'setuptools<81'",
    r"No module named '(ftfy|regex)'": "pip install ftfy regex",
    r"No module named 'mlt_mm'": "pip install -e .",
    r"No module named '(safetensors|hotcoco|huggingface_hub|jinja2|kornia_rs|simplejpeg|tabulate"
    r"|torch(vision)?)'": "pip install mlt-mm",
}


class Problem(NamedTuple):
    cause: str
    repair: str


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args(argv)
    installed = _get_installed_versions()
    print(f"Python {platform.python_version()} at {sys.executable}, on {platform.platform()}\n")
    opencv_names = sorted(name for name in installed if name.startswith("opencv-"))
    for name in ("mlt-mm", "torch", "torchvision", *_MM_DISTRIBUTIONS, *opencv_names, *_OTHER_DISTRIBUTIONS):
        if name in installed:
            print(f"  {name:<32}{installed[name]}")
    print(flush=True)

    problems = list(find_version_problems(installed))
    # A version problem also makes the self-check fail, with an error that would hide the cause.
    if failure := _run_self_check():
        problems = problems or [failure]
    for problem in problems:
        print(f"\nPROBLEM: {problem.cause}\n  Repair: {problem.repair}")
    if problems:
        sys.exit(1)
    print("\nNo problem found.")


def find_version_problems(installed: Mapping[str, str]) -> Iterator[Problem]:
    present = {
        package: [name for name in names if name in installed]
        for package, names in DISTRIBUTIONS_BY_PACKAGE.items()
    }
    if conflicts := [" and ".join(names) for names in present.values() if len(names) > 1]:
        uninstall_names = " ".join(name for name in _MM_DISTRIBUTIONS if name in installed)
        requirements = " ".join(
            _format_pin(DISTRIBUTIONS_BY_PACKAGE[package][0]) for package, names in present.items() if names
        )
        yield Problem(
            f"{'; '.join(conflicts)} are installed into the same directory. Removing one would break "
            "the other, so remove all, and install one stack. This command installs the default stack.",
            f"pip uninstall -y {uninstall_names} && pip install {requirements}",
        )
    elif not (present["mmengine"] and present["mmcv"]):
        missing = [
            _format_pin(DISTRIBUTIONS_BY_PACKAGE[package][0])
            for package, names in present.items()
            if not names
        ]
        yield Problem(
            "mmengine or mmcv is missing.", f"pip install {' '.join(missing)} ftfy regex 'setuptools<81'"
        )
    elif {"mmdet", "mmsegmentation"} & installed.keys():
        (mmcv,) = present["mmcv"]
        if not (2, 0) <= _parse_major_minor(installed[mmcv]) < (2, 2):
            yield Problem(
                f"mmdet and mmseg need mmcv 2.0 or 2.1, and this is {mmcv} {installed[mmcv]}.",
                f"pip uninstall -y {mmcv} && pip install {_format_pin('mmcv-lite')}",
            )

    # torchvision 0.(N + 15) is built for torch 2.N.
    torch, torchvision = (installed.get(name, "0.0") for name in ("torch", "torchvision"))
    major, minor = _parse_major_minor(torch)
    builds = {version.partition("+")[2] for version in (torch, torchvision)}
    are_builds_mixed = len({build for build in builds if re.fullmatch(r"cpu|cu\d+|rocm[\d.]+", build)}) > 1
    if major == 2 and (_parse_major_minor(torchvision) != (0, minor + 15) or are_builds_mixed):
        yield Problem(
            f"torch {torch} needs torchvision 0.{minor + 15}, of the same build and from the same index. "
            f"Installed: {installed.get('torchvision', 'none')}.",
            f"pip uninstall -y torchvision && pip install 'torch=={torch}' 'torchvision==0.{minor + 15}.*'",
        )


def _run_self_check() -> Problem | None:
    result = subprocess.run([sys.executable, "-m", SELF_CHECK_MODULE], capture_output=True, text=True)
    print(result.stdout, end="")
    if result.returncode:
        return parse_problem(result.stderr.strip() or f"Python ended with status {result.returncode}")
    if FIRST_GPU_LABEL not in result.stdout and shutil.which("nvidia-smi"):
        print("\nThis machine has nvidia-smi, and torch sees no GPU. Check CUDA_VISIBLE_DEVICES, and that")
        print("torch is built for a CUDA version no newer than the one that nvidia-smi shows.")
    return None


def parse_problem(error_output: str) -> Problem:
    if diagnosis := re.search(r"^error: (.*) Run `(.*)`\.$", error_output, re.MULTILINE):
        return Problem(*diagnosis.groups())
    repairs = (repair for symptom, repair in _REPAIRS_BY_SYMPTOM.items() if re.search(symptom, error_output))
    last_lines = "\n    ".join(error_output.splitlines()[-6:])
    return Problem(
        f"The self-check failed:\n    {last_lines}",
        next(repairs, "install into a new environment; in a checkout, rm -r .venv && make install"),
    )


def _get_installed_versions() -> dict[str, str]:
    # Reversed, so that the first on sys.path, which is the one imported, takes precedence.
    entries = reversed([(entry.metadata["Name"], entry.version) for entry in distributions()])
    return {name.lower().replace("_", "-"): version for name, version in entries if name}


def _format_pin(name: str) -> str:
    return f"{name}=={PINS[name]}"


def _parse_major_minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
