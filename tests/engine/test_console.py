"""What a job prints: no dumps, each library warning once, and a progress bar on a terminal."""

import io
import os
import pty
import re
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
from mmengine import Config
from rich.text import Text

import mlt_mm
from mlt_mm.apis import demo
from mlt_mm.engine.repeated_warnings import deduplicate_warnings

from ..helpers import (
    ON_CPU,
    TINY,
    TOOLS,
    build_environment,
    read_last_checkpoint,
    read_logged_values,
    run_test,
    run_train,
    write_config,
)
from ..probes import append_record, read_records

DUMPS = ("System environment:", "Config:\n", "Hooks will be executed")
TERMINAL = dict(TERM="xterm", COLUMNS="100")


class TerminalBuffer(io.StringIO):
    is_closed = False

    def isatty(self):
        return True

    def write(self, text):
        if self.is_closed:
            raise OSError("Input/output error")
        return super().write(text)


@pytest.fixture
def attach_terminal(monkeypatch):
    """A function that replaces stdout. pytest restores its own stream after a fixture's setup."""

    def attach():
        for name, value in TERMINAL.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "stdout", terminal := TerminalBuffer())
        return terminal

    return attach


def get_visible_text(output):
    """Return `output` without escape sequences and without the text that a carriage return replaced."""
    return "\n".join(
        Text.from_ansi(line.rstrip("\r").rpartition("\r")[2]).plain for line in output.split("\n")
    )


def read_log(work_dir="."):
    return max(Path(work_dir).glob("*/*.log")).read_text()


def write_warning_config(**entries):
    pipeline = Config.fromfile(TINY).to_dict()["train_dataloader"]["dataset"]["pipeline"]
    dataset = dict(pipeline=[dict(type="EmitWarnings"), *pipeline])
    return write_config(TINY, train_dataloader=dict(num_workers=2, dataset=dataset), **entries)


def test_dumps_need_verbose_which_resume_ignores(data, capsys):
    config = write_config(TINY, custom_hooks=[dict(type="Fault", kind="sigterm", step=9)])
    job = [config, "--data-root", data["imagenet"], "--work-dir", ".", "--resume"]
    with pytest.raises(SystemExit, match="143"):
        run_train(*job, "--verbose")
    output = capsys.readouterr().out
    assert all(dump in output for dump in DUMPS)
    assert "verbose" not in Config.fromstring(read_last_checkpoint(".")["meta"]["cfg"], ".py")

    run_train(*job)
    output = capsys.readouterr().out
    assert [(dump in output, dump in read_log()) for dump in DUMPS] == [(False, True)] * 3
    assert re.findall(r"Epoch\(train\) (\S+) .*loss", output) == ["[3][3/4]", "[3][4/4]"]
    assert "\x1b" not in output


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_test_command_prints_dumps_only_if_verbose(flags, classifier_checkpoint, capsys):
    run_test(classifier_checkpoint, "--work-dir", ".", *flags)
    output = capsys.readouterr().out
    assert [(dump in output, dump in read_log()) for dump in DUMPS] == [(bool(flags), True)] * 3
    assert "accuracy/top1" in output


@pytest.mark.every_stack
@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_warning_of_all_workers_appears_once(start_method, data, capfd, monkeypatch):
    monkeypatch.setattr(
        warnings, "showwarning", lambda message, *_: os.write(2, f"Warning: {message}".encode())
    )
    monkeypatch.setenv("PYTHONPATH", build_environment()["PYTHONPATH"])
    config = write_warning_config(
        env_cfg=dict(mp_cfg=dict(mp_start_method=start_method)),
        train_cfg=dict(max_epochs=2 if start_method == "fork" else 1),
    )
    run_train(config, "--data-root", data["imagenet"], "--work-dir", ".", "--no-validate")
    output = "".join(capfd.readouterr())
    assert (output.count("Warning: a common warning"), output.count("a logged warning")) == (1, 1)
    assert next(Path().glob("*/warnings.txt")).read_text().count("a common warning") == 1


def test_own_warnings_are_immediate_and_deferred_ones_survive_an_error(monkeypatch):
    monkeypatch.setattr(warnings, "showwarning", lambda message, *_: append_record("shown", str(message)))
    warnings.simplefilter("always")
    with pytest.raises(ValueError, match="planted"), deduplicate_warnings():
        for _ in range(2):
            warnings.warn_explicit("library", UserWarning, pytest.__file__, 1)
            warnings.warn_explicit("own", UserWarning, mlt_mm.__file__, 1)
        raise ValueError("planted")
    warnings.warn("library", stacklevel=1)
    assert read_records("shown") == ["own", "own", "library", "library"]


def test_terminal_shows_progress_bar_without_host_reads(data, attach_terminal):
    config = write_config(
        TINY,
        custom_hooks=[dict(type="RecordHostReads")],
        default_hooks=dict(logger=dict(interval=4)),
        train_cfg=dict(max_epochs=2, val_interval=1),
        log_processor=dict(window_size=4),
    )
    terminal = attach_terminal()
    run_train(config, "--data-root", data["imagenet"], "--work-dir", ".")
    assert sys.stdout is terminal
    screen = get_visible_text(terminal.getvalue())
    first_loss, second_loss = read_logged_values(Path(), "loss")
    assert re.findall(r"^Epoch (\d/2) .* (\d/8)  loss (\S+)", screen, re.MULTILINE) == [
        ("1/2", "4/8", f"{first_loss:.4f}"),
        ("2/2", "8/8", f"{second_loss:.4f}"),
    ]
    assert (screen.count("Epoch(train)"), read_log().count("Epoch(train)")) == (0, 2)
    assert (screen.count("Epoch(val)"), screen.count("Saving checkpoint")) == (2, 2)
    assert [bool(callers) for callers in read_records("host_reads")[4:]] == [False, False, False, True]


@pytest.mark.slow
def test_training_continues_after_terminal_closes(data, attach_terminal, monkeypatch):
    terminal = attach_terminal()
    monkeypatch.setattr("tests.probes.Fault._inject", lambda *_: setattr(terminal, "is_closed", True))
    config = write_config(TINY, custom_hooks=[dict(type="Fault", kind="close", step=2)])
    mlt_mm.apis.train_model(config, data_root=data["imagenet"], work_dir=".")
    assert (read_last_checkpoint(".")["meta"]["iter"], sys.stdout) == (12, terminal)


def test_demo_shows_steps_as_progress_bar(attach_terminal):
    terminal, log_file = attach_terminal(), io.StringIO()
    lines = [f"Iter(train) [{step}/20]  eta: 0:01:{step}  loss: 0.{step}\n" for step in (10, 20)]
    demo._show_progress(lines, log_file)
    assert re.fullmatch(
        r" +Training .* \[20/20\]  loss 0.20  eta 0:01:20\n", get_visible_text(terminal.getvalue())
    )
    assert log_file.getvalue() == "".join(lines)


@pytest.mark.slow
def test_two_ranks_share_one_terminal(data):
    config = write_warning_config(custom_hooks=[dict(type="Fault", kind="sigint", step=5, rank=1)])
    command = [TOOLS / "dist_train.sh", config, "2", "--data-root", data["imagenet"], "--work-dir", "."]
    controller, terminal = pty.openpty()
    output = b""
    with subprocess.Popen(
        command, stdout=terminal, stderr=terminal, env=build_environment(**ON_CPU, **TERMINAL)
    ):
        os.close(terminal)
        with suppress(OSError):  # raised when the last process has closed the terminal
            while chunk := os.read(controller, 4096):
                output += chunk
    os.close(controller)
    screen = get_visible_text(output.decode())
    for message in ("Warning: a common warning", "a warning of rank 0", "a warning of rank 1", "Stopped by"):
        assert screen.count(message) == 1, screen
    assert re.findall(r"^Epoch \d/3 .* (\d+/12)  loss", screen, re.MULTILINE)[-1] == "6/12"
    assert output.rfind(b"\x1b[?25h") > output.rfind(b"\x1b[?25l")  # the cursor is visible
