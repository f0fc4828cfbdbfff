"""Between log lines, the host reads nothing from the device but the previous step's flags."""

from pathlib import Path

import pytest
import torch

from mlt_mm.engine import deferred

from ..helpers import TINY, read_last_checkpoint, read_logged_values, run_train, write_config
from ..probes import read_records
from .helpers import mark_slow_after_first


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)
@pytest.mark.parametrize(
    "flags", mark_slow_after_first([[], ["--amp", "--accumulate", 2]]), ids=["plain", "amp"]
)
def test_values_are_read_only_for_log_lines(flags, device, data):
    config = write_config(
        TINY,
        custom_hooks=[dict(type="RecordHostReads")],
        default_hooks=dict(logger=dict(interval=3)),
        optim_wrapper=dict(clip_grad=dict(max_norm=5.0)),
    )
    run_train(config, "--data-root", data["imagenet"], "--work-dir", ".", "--no-validate", *flags)
    reads = read_records("host_reads")[4:8]  # the second epoch's; its third iteration logs
    assert [bool(callers) for callers in reads] == [False, False, True, False], reads
    assert len(read_logged_values(Path(), "grad_norm")) == 3


@pytest.mark.slow
def test_deferred_scalars_equal_immediate_reads(data, monkeypatch, runners):
    config = write_config(
        TINY, default_hooks=dict(logger=dict(interval=3)), randomness=dict(seed=0, deterministic=True)
    )
    histories = []
    for limit in (1000, 2, 0):
        monkeypatch.setattr(deferred, "MAX_PENDING_SCALARS", limit)
        run_train(config, "--data-root", data["imagenet"], "--work-dir", str(limit))
        stored = read_last_checkpoint(str(limit))["message_hub"]["log_scalars"]["train/loss"].data[0].tolist()
        norms = runners[-1].message_hub.get_scalar("train/grad_norm").data[0].tolist()
        histories.append((stored, norms, read_logged_values(Path(str(limit)), "loss")))
    assert [len(values) for values in histories[0]] == [12, 12, 3]
    assert histories[0] == histories[1] == histories[2]


@pytest.mark.slow
def test_delayed_stop_request_saves_one_step_later_and_resumes_exactly(data, delayed_reads):
    job = [
        "--data-root",
        data["imagenet"],
        "--cfg-options",
        "randomness.deterministic=True",
        "--resume",
        "--work-dir",
    ]
    config = write_config(TINY, custom_hooks=[dict(type="Fault", kind="sigterm", step=4)])
    with pytest.raises(SystemExit, match="143"):
        run_train(config, *job, "interrupted")
    assert read_last_checkpoint("interrupted")["meta"]["iter"] == 6
    run_train(config, *job, "interrupted")
    run_train(TINY, *job, "baseline")
    torch.testing.assert_close(
        read_last_checkpoint("interrupted")["state_dict"],
        read_last_checkpoint("baseline")["state_dict"],
        rtol=0,
        atol=0,
    )
