"""--help and usage errors, which must not wait for torch."""

import shutil
import sys
from pathlib import Path

import pytest

from mlt_mm.benchmark.backbones import DTYPES
from mlt_mm.benchmark.baselines import BASELINES
from mlt_mm.benchmark.recipes import RECIPES
from mlt_mm.nn.spec import ARCHS
from mlt_mm.paper.formats import FORMATTERS
from mlt_mm.paper.table_specs import DATASETS, TABLES
from mlt_mm.utils import choices

from ..helpers import TOOLS, run_program

SCRIPTS = sorted(file.name for file in TOOLS.glob("[!_]*") if file.suffix in (".py", ".sh"))
MLT_MM = [sys.executable, "-c", f"import sys; sys.path[0] = {str(TOOLS)!r}; import _command; _command.main()"]


@pytest.fixture(autouse=True)
def break_heavy_imports(monkeypatch, tmp_path):
    for name in ("torch", "mmengine", "numpy", "cv2"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def run_script(script, *arguments, **env):
    interpreter = sys.executable if script.endswith(".py") else "bash"
    return run_program(interpreter, TOOLS / script, *arguments, check=False, **env)


def test_valid_arguments_import_torch():
    """The other tests rely on this import failing."""
    result = run_script("list_configs.py")
    assert (result.returncode, result.stderr.endswith(" was imported\n")) == (1, True)


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_and_unknown_option_import_no_torch(script):
    result = run_program(*MLT_MM, Path(script).stem, "--help")
    assert result.stdout.startswith(f"usage: mlt-mm {Path(script).stem} ")
    result = run_script(script, "--no-such-option")
    assert (result.returncode, result.stderr[:6]) == (2, "usage:")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train.py config.py --cfg-options lr 1", "expected KEY=VALUE"),
        ("train.py config.py --cfg-options lr=1 --arch huge", "invalid choice: 'huge'"),
        ("test.py config.py", "a checkpoint or a work directory must follow it"),
        ("dist_train.sh config.py 2 --epochs 0", "expected a positive integer"),
        ("dist_test.sh config.py 2", "a checkpoint or a work directory must follow it"),
        ("slurm_train.sh gpu job config.py run --typo", "unrecognized arguments: --typo"),
        ("slurm_test.sh gpu job run --split train", "invalid choice: 'train'"),
    ],
)
def test_usage_error_precedes_torch_and_launch(command, message):
    result = run_script(*command.split())
    assert (result.returncode, result.stderr.count(message)) == (2, 1)


def test_launcher_help_lists_tool_options():
    result = run_script("slurm_train.sh", "gpu", "job", "config.py", "--help")
    assert result.returncode == 0
    assert "PARTITION JOB_NAME" in result.stdout and "--epochs" in result.stdout


def test_slurm_launcher_needs_no_python_on_login_node():
    Path("srun").write_text('#!/bin/sh\necho "$@"\n')
    Path("srun").chmod(0o755)
    path = f"{Path.cwd()}:{Path(shutil.which('setsid')).parent}:/bin"
    result = run_script("slurm_train.sh", "gpu", "job", "config.py", PYTHON="/image/python", PATH=path)
    assert result.returncode == 0
    assert f"/image/python -u {TOOLS}/train.py config.py" in result.stdout


@pytest.mark.parametrize(
    ("names", "table"),
    [
        (choices.ARCH_NAMES, ARCHS),
        (choices.BASELINE_NAMES, BASELINES),
        (choices.DATASET_NAMES, DATASETS),
        (choices.DATASET_NAMES, RECIPES),
        (choices.PRECISIONS, DTYPES),
        (choices.RESULT_TABLE_NAMES, TABLES),
        (choices.TABLE_FORMATS, FORMATTERS),
    ],
)
def test_choices_match_table_keys(names, table):
    assert names == tuple(table)
