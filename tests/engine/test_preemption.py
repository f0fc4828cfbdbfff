"""Signals sent to multi-process jobs. test_resume.py covers single-process resumes."""

import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import mmengine
import pytest
import torch

from mlt_mm.engine.hooks import preemption

from ..helpers import (
    ON_CPU,
    TINY,
    TOOLS,
    find_free_port,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_concurrently,
    run_program,
    run_test,
    run_train,
    write_config,
)
from ..probes import read_records


def read_steps(*traces):
    """Return each step's learning rate and the images of all its ranks."""
    rows = zip(*map(read_records, traces), strict=True)
    return [(row[0]["lr"], sorted(image for rank in row for image in rank["images"])) for row in rows]


@pytest.mark.slow
def test_two_nodes_stop_together_and_resume_without_shared_disk(data):
    data_root = ["--data-root", data["imagenet"]]
    hooks = [dict(type="Trace"), dict(type="Fault", kind="sigterm_launcher", step=5, rank=1)]
    config = write_config(TINY, custom_hooks=hooks, train_dataloader=dict(num_workers=1))
    job = [
        TOOLS / "dist_train.sh",
        config,
        1,
        *data_root,
        "--work-dir",
        "run",
        "--resume",
        "--accumulate",
        "2",
    ]

    def run_nodes():
        env = dict(NNODES="2", PORT=find_free_port(), OMP_NUM_THREADS=str(torch.get_num_threads()), **ON_CPU)
        return run_concurrently(*[(f"node{rank}", job, dict(NODE_RANK=rank, **env)) for rank in "01"])

    statuses, outputs = run_nodes()
    assert 0 not in statuses
    assert "Total batch size: 8 = 2 ranks × 2 images × 2 accumulation steps" in outputs[0]
    assert "Stopped by SIGTERM. --resume continues from" in outputs[0]
    assert not any("error on rank" in output for output in outputs)
    assert read_last_checkpoint("node0/run")["meta"]["iter"] == 6
    statuses, outputs = run_nodes()
    assert statuses == [0, 0], outputs
    assert not list(Path("node1").rglob("*.pth"))

    run_train(write_config(TINY, custom_hooks=hooks[:1]), *data_root, "--work-dir", "single")
    assert read_steps("node0/run/trace.0", "node1/run/trace.1") == read_steps("single/trace.0")


@pytest.mark.slow
def test_slurm_job_stops_on_sigterm_and_resumes_on_one_rank(data, slurm):
    data_root = ["--data-root", data["imagenet"]]
    faults = [dict(type="Fault", kind="sigterm_workers", step=5, rank=rank) for rank in (0, 1)]
    workers = dict(num_workers=1, persistent_workers=True)
    config = write_config(
        TINY, custom_hooks=[dict(type="Trace"), *faults], train_dataloader=workers, val_dataloader=workers
    )
    result = run_program(
        TOOLS / "slurm_train.sh", "gpu", "job", config, "run", *data_root, check=False, **slurm
    )
    assert Path("srun-statuses").read_text().split() == ["143", "143"], result.stderr
    assert "Traceback" not in result.stderr
    first = read_steps("run/trace.0", "run/trace.1")
    Path("run/trace.0").unlink()

    run_train(config, *data_root, "--work-dir", "run", "--resume")
    run_train(write_config(TINY, custom_hooks=[dict(type="Trace")]), *data_root, "--work-dir", "single")
    assert len(first) == 6
    assert first + read_steps("run/trace.0") == read_steps("single/trace.0")


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_validate_saved_statistics(data):
    """Each rank has its own BatchNorm statistics, and one rank has a non-finite step."""
    data_root = ["--data-root", data["imagenet"]]
    dump = dict(type="DumpResults", out_file_path="validation.pkl")
    nan = dict(type="Fault", kind="nan", step=1, rank=1)
    entries = dict(
        randomness=dict(diff_rank_seed=True),
        val_evaluator=dict(_delete_=True, metrics=[dict(type="Accuracy"), dump]),
    )
    config = write_config(TINY, custom_hooks=[nan], **entries)
    job = [TOOLS / "dist_train.sh", config, 2, *data_root]
    run_program(*job, "--work-dir", "baseline", **ON_CPU)
    run_program(*job, "--work-dir", "resumed", "--resume", "baseline/epoch_1.pth", **ON_CPU)
    torch.testing.assert_close(
        read_last_checkpoint("resumed")["state_dict"],
        read_last_checkpoint("baseline")["state_dict"],
        rtol=0,
        atol=0,
    )
    assert {
        int(state["step"]) for state in read_last_checkpoint("resumed")["optimizer"]["state"].values()
    } == {11}

    run_test(
        TINY, get_last_checkpoint_path(Path("resumed")), *data_root, "--work-dir", "test", "--out", "test.pkl"
    )
    validated, tested = ([s["pred_score"] for s in mmengine.load(f)] for f in ("validation.pkl", "test.pkl"))
    torch.testing.assert_close(validated, tested, rtol=0, atol=1e-6)
    assert (
        read_test_metrics(Path("test"))["accuracy/top1"]
        == read_logged_values(Path("resumed"), "accuracy/top1")[-1]
    )


@pytest.mark.slow
def test_spawned_workers_survive_sigterm_at_startup_and_exit(data):
    pipeline = mmengine.Config.fromfile(TINY).to_dict()["train_dataloader"]["dataset"]["pipeline"]
    dataset = dict(pipeline=[dict(type="SignalSpawnedWorker"), *pipeline])
    config = write_config(
        TINY,
        train_dataloader=dict(num_workers=1, persistent_workers=False, dataset=dataset),
        env_cfg=dict(mp_cfg=dict(mp_start_method="spawn")),
        train_cfg=dict(max_epochs=2),
    )
    job = [config, "--data-root", data["imagenet"], "--work-dir", "run"]
    run_program(sys.executable, TOOLS / "train.py", *job, **ON_CPU)
    assert read_last_checkpoint("run")["meta"]["iter"] == 8


@pytest.mark.slow
def test_ranks_save_and_exit_when_launcher_is_killed(data):
    config = write_config(TINY, custom_hooks=[dict(type="Fault", kind="sigkill_launcher", step=5)])
    job = [config, 1, "--data-root", data["imagenet"], "--work-dir", "run"]
    run_program(TOOLS / "dist_train.sh", *job, check=False, **ON_CPU)  # returns once the pipes close
    assert read_last_checkpoint("run")["meta"]["iter"] == 6


def test_save_is_aborted_only_by_second_sigint(monkeypatch):
    """slurm_train.sh forwards SIGTERM as SIGINT, possibly long after Slurm's own SIGTERM reached the task."""

    def send_signal(number, seconds):
        monkeypatch.setattr(preemption, "time", SimpleNamespace(monotonic=lambda: seconds))
        signal.raise_signal(number)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    hook = preemption.PreemptionHook()
    try:
        with hook.handle_signals(SimpleNamespace(hooks=[])):
            hook.before_train_iter(None, 0)
            send_signal(signal.SIGTERM, 0)
            send_signal(signal.SIGINT, 10)
            assert hook.signal == signal.SIGTERM
            with pytest.raises(KeyboardInterrupt):
                send_signal(signal.SIGINT, 20)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_signal_in_config_formatter_exits_with_its_status(data, monkeypatch):
    def format_code(text, **style):
        if any(frame.name == "before_run" for frame in traceback.extract_stack()):
            signal.raise_signal(signal.SIGTERM)
        return text, False

    monkeypatch.setattr("mmengine.config.config.FormatCode", format_code)
    monkeypatch.setattr("mlt_mm.apis.process_state.cache_config_formatting", nullcontext)
    with pytest.raises(SystemExit, match=r"^143$"):
        run_train(TINY, "--data-root", data["imagenet"])


def test_preemption_hook_installs_no_handler_outside_main_thread():
    def get_handler_during_training():
        with preemption.PreemptionHook().handle_signals(SimpleNamespace(hooks=[])):
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_handler_during_training).result() == signal.getsignal(signal.SIGTERM)
