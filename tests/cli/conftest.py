"""Setup for the tests of the run command."""

import sys

import pytest

from mlt_mm.cli import run

from ..helpers import build_training_config, reset_mmengine_state
from ..released.runs import RUNS


@pytest.fixture
def run_script(monkeypatch, capsys):
    """A function that runs the command in this process, and returns its standard output."""
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("multiprocessing.set_forkserver_preload", lambda names: None)
    monkeypatch.setenv("LOCAL_RANK", "0")  # train.py and test.py set it

    def run_command(*args):
        reset_mmengine_state()
        capsys.readouterr()
        run.main(list(map(str, args)))
        return capsys.readouterr().out

    return run_command


def write_released_config(name):
    """Write the data and the config of a released run, and return its checkpoint."""
    RUNS[name].write_inputs()
    build_training_config(*RUNS[name].train_arguments, "--work-dir", "run").dump("job.py")
    return RUNS[name].checkpoint
