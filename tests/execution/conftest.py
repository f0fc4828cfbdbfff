import pytest

from mlt_mm.nn.execution import capture, self_check, settings

from .simulated_graphs import SimulatedPool


@pytest.fixture(autouse=True)
def auto_selects_fast_paths(monkeypatch):
    monkeypatch.setattr(settings, "VERIFIED_SETTINGS", {"backend", "cuda_graphs"})


@pytest.fixture
def simulated_graphs(monkeypatch):
    monkeypatch.setattr(capture, "GraphPool", SimulatedPool)


@pytest.fixture
def fresh_self_check():
    self_check.find_self_check_failure.cache_clear()
    yield
    self_check.find_self_check_failure.cache_clear()
