"""The installed wheel, and the lookup of shipped configs by name."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from modelindex.load_model_index import load

from mlt_mm import __version__, config_path
from mlt_mm.config.shipped import list_config_names
from mlt_mm.utils.errors import UsageError

from .helpers import DEMOS, ON_CPU, RECIPES, ROOT, TOOLS, read_logged_values


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The installation directory. The wheel is built from an sdist, which omits the most files."""
    directory = tmp_path_factory.mktemp("installed")
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("configs", "mlt_mm", "tools"):
        shutil.copytree(ROOT / name, directory / "source" / name, ignore=ignored)
    for file in filter(Path.is_file, ROOT.glob("[!.]*")):
        shutil.copy(file, directory / "source")
    sdist = "from setuptools.build_meta import build_sdist; build_sdist('..')"
    subprocess.run([sys.executable, "-c", sdist], cwd=directory / "source", check=True, capture_output=True)
    options = [
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        directory / "site",
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, *directory.glob("*.tar.gz")], check=True
    )
    shutil.rmtree(directory / "source")
    return directory / "site"


def run_command(site, *args, **env):
    env = {**os.environ, "PYTHONPATH": str(site), **ON_CPU, **env}
    command = [site / "bin/mlt-mm", *map(str, args)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_wheel_contains_all_configs_and_tools(site):
    def read_files(directory):
        paths = [path for path in directory.rglob("*.*") if "__pycache__" not in path.parts]
        return {path.relative_to(directory): path.read_bytes() for path in paths}

    assert read_files(site / "mlt_mm/.mim/configs") == read_files(ROOT / "configs")
    assert read_files(site / "mlt_mm_tools") == read_files(TOOLS)
    assert len(load(str(site / "mlt_mm/.mim")).models) == len(load(str(ROOT)).models)
    config_paths = run_command(site, "list_configs", "--paths").stdout.split()
    assert config_paths == [str(site / f"mlt_mm/.mim/configs/{name}.py") for name in list_config_names()]


@pytest.mark.slow
def test_command_runs_with_broken_dependencies(site):
    Path("cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    broken_env = dict(PYTHONPATH=f"{Path.cwd()}:{site}")
    assert run_command(site, "--version", **broken_env).stdout == f"{__version__}\n"
    assert "dist_train, doctor" in " ".join(run_command(site, **broken_env).stdout.split())
    assert run_command(site, "dist_train", **broken_env).stderr.startswith(
        "usage: mlt-mm dist_train CONFIG GPUS"
    )
    assert "invalid choice: 'trian'" in run_command(site, "trian", **broken_env).stderr
    assert (
        "opencv-python-headless" in run_command(site, "doctor", **broken_env).stdout.rpartition("Repair")[2]
    )


@pytest.mark.slow
def test_command_launches_config_by_name(site, data):
    job = ["demo/cityscapes", 1, "--data-root", data["cityscapes"], "--pretrained", "none", "--smoke-test"]
    result = run_command(site, "dist_train", *job)
    assert result.returncode == 0, result.stderr
    assert len(read_logged_values(Path("work_dirs/cityscapes/smoke-test"), "loss")) == 3


@pytest.mark.parametrize("form", ["{}", "{}.py", "coco/{}", "configs/coco/{}.py", "./configs/coco/{}.py"])
def test_config_path_accepts_name_forms(form):
    assert config_path(form.format(RECIPES["coco"].stem)) == str(RECIPES["coco"])


def test_config_names_are_unique():
    names = [Path(name).name for name in list_config_names() if not name.startswith("demo/")]
    assert len(set(names)) == len(names)
    assert config_path("demo/coco") == str(DEMOS["coco"])


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [("coco", "coco/mask-rcnn_mlt"), ("mlt_8xb16-200e_in1K", "mlt_8xb16-200e_in1k")],
)
def test_config_path_rejects_unknown_name_with_suggestion(name, suggestion):
    with pytest.raises(UsageError, match=f"Did you mean {suggestion}"):
        config_path(name)


def test_model_index_lists_recipes_without_results():
    index = load(str(ROOT))
    index.build_models_with_collections()
    directories = [*RECIPES, "more"]
    configs = {path for directory in directories for path in ROOT.glob(f"configs/{directory}/[!_]*.py")}
    assert {(model.name, ROOT / model.config) for model in index.models} == {(p.stem, p) for p in configs}
    assert all((ROOT / collection.readme).exists() for collection in index.collections)
    assert not any(model.weights or any(r.metrics for r in model.results) for model in index.models)
