"""Paths and functions that the tests share: running commands, writing configs and reading results."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer
from PIL import Image

from mlt_mm.apis.options import TrainOptions
from mlt_mm.apis.train import build_train_config
from mlt_mm.benchmark.recipes import RECIPES
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.cli import test, train

ROOT = Path(__file__).resolve().parents[1]
DEMOS = {name: ROOT / f"configs/demo/{name}.py" for name in RECIPES}
TINY = ROOT / "tests/configs/tiny.py"
TOOLS = ROOT / "tools"
ON_CPU = dict(CUDA_VISIBLE_DEVICES="")
SMALL = dict(
    arch=dict(widths=(8, 16, 24, 32), depths=(2, 1, 1, 1)), pool_sizes=((1, 3), (1, 2), (1, 2), (1,))
)


def reset_mmengine_state():
    """Clear mmengine's named global instances, which a later Runner would otherwise reuse."""
    for manager in (DefaultScope, MessageHub, MMLogger, Visualizer, *Visualizer.__subclasses__()):
        manager._instance_dict.clear()


def run_train(*args):
    train.main([str(arg) for arg in args])


def run_test(*args):
    test.main([str(arg) for arg in args])


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def build_environment(**env):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": path, **env}


def run_program(*args, check=True, **env):
    command = list(map(str, args))
    result = subprocess.run(
        command, env=build_environment(**env), capture_output=True, text=True, timeout=400
    )
    if check:
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def run_concurrently(*jobs):
    """Run `jobs`, each (directory, command, environment). Return their exit statuses and outputs."""
    processes = []
    try:
        for directory, command, env in jobs:
            Path(directory).mkdir(exist_ok=True)
            with Path(directory, "output").open("w") as output_file:
                options = dict(
                    cwd=directory, env=build_environment(**env), stdout=output_file, stderr=output_file
                )
                processes.append(subprocess.Popen(list(map(str, command)), **options))
        statuses = [process.wait(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return statuses, [Path(directory, "output").read_text() for directory, _, _ in jobs]


def write_config(base, name="job.py", **entries):
    """Write a config that inherits `base`. `entries` may use the types that tests/probes.py registers."""
    entries = {"_base_": str(base), "custom_imports": dict(imports=["mlt_mm", "tests.probes"]), **entries}
    Path(name).write_text("".join(f"{key} = {value!r}\n" for key, value in entries.items()))
    return Path(name).absolute()


def build_training_config(*args):
    """Return the config that train would run with the command-line arguments `args`."""
    return build_train_config(TrainOptions(**train.parse_args(list(map(str, args)))))


def read_last_checkpoint(work_dir):
    return read_checkpoint(get_last_checkpoint_path(Path(work_dir)))


def get_last_checkpoint_path(work_dir):
    return Path((work_dir / "last_checkpoint").read_text())


def read_logged_values(work_dir, key):
    """Return the values that the training runs in `work_dir` logged under `key`."""
    lines = [
        line
        for file in sorted(work_dir.glob("*/vis_data/scalars.json"))
        for line in file.read_text().splitlines()
    ]
    return [record[key] for record in map(json.loads, lines) if key in record]


def read_test_metrics(work_dir):
    """Return the metrics of the only test run in `work_dir`, without its timings."""
    (file,) = work_dir.glob("[0-9]*/[0-9]*.json")
    return {name: value for name, value in json.loads(file.read_text()).items() if "time" not in name}


def create_exif(tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    return exif
