import pytest

from mlt_mm.engine import deferred
from mlt_mm.engine.runner import MLTRunner

from ..helpers import DEMOS, get_last_checkpoint_path, run_train


@pytest.fixture(scope="session")
def classifier_checkpoint(data, tmp_path_factory):
    """The demo classifier after three steps, with a seed that no other run uses."""
    work_dir = tmp_path_factory.mktemp("classifier")
    job = [DEMOS["imagenet"], "--data-root", data["imagenet"], "--work-dir", work_dir, "--smoke-test"]
    run_train(*job, "--cfg-options", "randomness.seed=1234")
    return get_last_checkpoint_path(work_dir / "smoke-test")


@pytest.fixture
def delayed_reads(monkeypatch):
    """Delays host reads by one step, as on a GPU."""
    monkeypatch.setattr(deferred, "get_read_delay", lambda value: 1)


@pytest.fixture
def runners(monkeypatch):
    """The runners that have started training in this test."""
    started, train = [], MLTRunner.train

    def record_and_train(runner):
        started.append(runner)
        return train(runner)

    monkeypatch.setattr(MLTRunner, "train", record_and_train)
    return started
