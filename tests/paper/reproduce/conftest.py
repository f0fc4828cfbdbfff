"""Fakes of train.py and of the Slurm commands."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from mlt_mm.cli.reproduce import main

from ...helpers import TOOLS

# Records its arguments. The file `outcomes` maps a config name to an exit code or a signal scenario.
FAKE_TRAIN_SCRIPT = """
import json, os, signal, sys, time
from pathlib import Path

name = Path(sys.argv[1]).stem
if os.environ.get("SLURM_PROCID", "0") == "0":
    with open("calls", "a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
outcome = json.loads(Path("outcomes").read_text()).get(name, 0) if Path("outcomes").exists() else 0
if outcome == "stop the parent":
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), Path("saved").touch(), sys.exit(143)))
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(20)
if outcome == "wait for requeue":
    for _ in range(1000):
        time.sleep(0.02)
        if Path("requeued").exists():
            break
    Path("saved").touch()
    sys.exit(143)
sys.exit(outcome)
"""
# Stores each job as a line of `queue` in squeue's format, and a directory with its options and script.
FAKE_SBATCH = """#!/usr/bin/env bash
if [[ $* == *--partition=closed* ]]; then echo "sbatch: error: invalid partition" >&2; exit 1; fi
if [[ $1 == --test-only ]]; then exit; fi
mkdir -p jobs
id=$(($(ls jobs | wc -l) + 101))
mkdir jobs/$id && cat > jobs/$id/script && printf '%s\\n' "$@" > jobs/$id/options
grep -q afterok jobs/$id/options && reason=Dependency
echo "$(sed -n 's/^--job-name=//p' jobs/$id/options)|$id|PENDING|${reason:-Priority}" >> queue
echo "$id;cluster"
"""
FAKE_SLURM_COMMANDS = dict(
    sbatch=FAKE_SBATCH,
    squeue='#!/bin/sh\n[ -n "$SQUEUE_PARTITION" ] || { touch queue && cat queue; }\n',
    scancel='#!/bin/sh\nsed -i "/|$1|/s/PENDING/CANCELLED/" queue\n',
    scontrol='#!/bin/sh\n[ "$1" != requeue ] || echo "$@" > scontrol-call\n',
)


@pytest.fixture
def reproduce(data, slurm, tmp_path, monkeypatch, capsys):
    """A function that runs the command with synthetic data and the real shell scripts, and returns stdout."""
    for name, script in FAKE_SLURM_COMMANDS.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    tools = shutil.copytree(TOOLS, tmp_path / "the lab's tools")
    (tools / "train.py").write_text(FAKE_TRAIN_SCRIPT)
    for module in ("local", "slurm"):
        monkeypatch.setattr(f"mlt_mm.paper.reproduce.{module}.TOOLS", tools)
    monkeypatch.setenv("PATH", slurm["PATH"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    data_roots = [f"{name}={root}" for name, root in data.items()]

    def run_command(*args):
        main(["--data-root", *data_roots, *map(str, args)])
        return capsys.readouterr().out

    return run_command


def read_train_calls():
    """Return the arguments that train.py received, by config name, oldest first."""
    lines = Path("calls").read_text().splitlines() if Path("calls").exists() else []
    return {Path(call[0]).stem: call for call in map(json.loads, lines)}


def get_option_value(option, call):
    return call[call.index(option) + 1]
