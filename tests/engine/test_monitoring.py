import re
import sys
from pathlib import Path

import pytest

from mlt_mm.engine.hooks.monitoring import DataWaitHook, HistoryLimitHook

from ..helpers import DEMOS, TINY, read_logged_values, run_train, write_config
from .helpers import mark_slow_after_first


def test_log_reports_batch_size_throughput_and_eta(data):
    run_train(TINY, "--data-root", data["imagenet"], "--work-dir", ".", "--accumulate", 2)
    (log,) = Path().glob("*/*.log")
    assert "Total batch size: 8 = 1 rank × 4 images × 2 accumulation steps" in log.read_text()
    assert len(re.findall(r"\(train\).*eta: \d:\d\d:\d\d.*images_per_second: \d", log.read_text())) == 12
    times = read_logged_values(Path(), "time")[:4]  # the first epoch's, before validation logs its own
    assert read_logged_values(Path(), "images_per_second")[:4] == pytest.approx([8 / time for time in times])


@pytest.mark.parametrize("name", mark_slow_after_first(DEMOS))
def test_tensorboard_receives_loss_values(name, data):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_train(
        DEMOS[name], "--data-root", data[name], "--work-dir", ".", "--pretrained", "none", "--smoke-test"
    )
    (file,) = Path().rglob("events.out.tfevents.*")
    curve = reader.EventAccumulator(str(file)).Reload().Scalars("loss")
    assert [point.value for point in curve] == pytest.approx(read_logged_values(Path("smoke-test"), "loss"))


def test_train_without_tensorboard(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    run_train(TINY, "--data-root", data["imagenet"], "--work-dir", ".")
    assert (len(read_logged_values(Path(), "loss")), list(Path().rglob("events.out.*"))) == (12, [])


@pytest.mark.parametrize(
    ("waits", "warnings"),
    mark_slow_after_first([([3, 0], ["43% of the last 4"]), ([0.01], []), ([50, 0, 0, 0], [])]),
)
def test_data_wait_warning_is_logged_once(waits, warnings, data, monkeypatch):
    monkeypatch.setattr(DataWaitHook, "window_size", 4)
    config = write_config(TINY, default_hooks=dict(timer=dict(type="ScriptedTimer", waits=waits)))
    run_train(config, "--data-root", data["imagenet"], "--work-dir", ".", "--no-validate")
    (log,) = Path().glob("*/*.log")
    assert (
        re.findall(r"waited for data for (.*) iterations.*num_workers \(now 0", log.read_text()) == warnings
    )


@pytest.mark.parametrize(
    ("window", "expected_length"), mark_slow_after_first([(7, 7), (2, 5), ("global", 12)])
)
def test_history_length_is_limited_to_log_window(window, expected_length, data, monkeypatch, runners):
    monkeypatch.setattr(HistoryLimitHook, "max_length", 5)
    custom = [dict(data_src="loss", log_name="mean", method_name="mean", window_size=window)]
    config = write_config(TINY, log_processor=dict(window_size=1, custom_cfg=custom))
    run_train(config, "--data-root", data["imagenet"], "--work-dir", ".")
    assert len(runners[-1].message_hub.get_scalar("train/loss").data[0]) == expected_length
