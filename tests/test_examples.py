"""The scripts in examples/, and the Python examples in docs/backbone.md and docs/tools.md."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from mmengine import Config

from .helpers import ROOT, TINY, read_logged_values


@pytest.fixture
def run_example(monkeypatch):
    """Return a function that runs a script in examples/ as `__main__`, in this process."""

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return run_script


def read_first_code_block(page_name):
    return re.search(r"```python\n(.*?)```", (ROOT / "docs" / page_name).read_text(), re.DOTALL)[1]


def test_backbone_page_example_prints_documented_shapes(capsys):
    code = read_first_code_block("backbone.md")
    exec(code, {})
    assert code.endswith(f"# {capsys.readouterr().out.splitlines()[-1]}\n")


@pytest.mark.slow
def test_python_api_page_example_trains_and_tests_best_checkpoint(data, capsys):
    shutil.copytree(data["imagenet"], "photos")
    namespace = {}
    exec(read_first_code_block("tools.md"), namespace)
    result = namespace["result"]
    assert Path(result.checkpoint).name == "epoch_2.pth"
    scores = read_logged_values(result.work_dir, "accuracy/top1")
    assert namespace["metrics"]["accuracy/top1"] == result.best_score == max(scores)
    assert f"Using the best checkpoint, {result.best_checkpoint}" in capsys.readouterr().err


def test_sweep_learning_rate_tests_best_run(run_example, data, capsys):
    learning_rates = [1e-3, 1e-2]
    arguments = ["--learning-rates", *learning_rates, "--epochs", 2, "--work-dir", "sweep"]
    run_example("sweep_learning_rate.py", TINY, data["imagenet"], *arguments)
    scores = {}
    for learning_rate in learning_rates:
        work_dir = Path(f"sweep/lr_{learning_rate}")
        assert Config.fromfile(work_dir / TINY.name).optim_wrapper.optimizer.lr == learning_rate
        scores[learning_rate] = read_logged_values(work_dir, "accuracy/top1")[-1]
    best_learning_rate = max(scores, key=scores.get)
    assert capsys.readouterr().out.endswith(
        f"Best learning rate: {best_learning_rate}, with accuracy/top1 = {scores[best_learning_rate]:.2f}\n"
    )
    assert len(list(Path("sweep/visualizations").rglob("*.png"))) == 5
