"""The run command, on the scripts of the installed toolboxes."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
import torch
from matplotlib import pyplot
from mmengine import load
from mmengine.analysis import FlopAnalyzer, print_helper

from mlt_mm import MLT
from mlt_mm.benchmark.flops import count_multiply_adds
from mlt_mm.cli import run
from mlt_mm.compat.flop_counter import count_all_matmuls
from mlt_mm.utils.toolbox_scripts import find_script, find_script_directory

from ..helpers import (
    DEMOS,
    ON_CPU,
    SMALL,
    TINY,
    TOOLS,
    build_training_config,
    find_free_port,
    read_logged_values,
    read_test_metrics,
    run_program,
    run_test,
)
from .conftest import write_released_config

MATMUL_OPS = ("conv", "linear", "matmul", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")


def write_job_config(name, data):
    """Write the config that the train command saves for the demo `name`, without pretrained weights."""
    weights = [] if name == "imagenet" else ["--pretrained", "none"]
    base = TINY if name == "imagenet" else DEMOS[name]
    build_training_config(base, "--data-root", data[name], "--work-dir", "run", *weights).dump("job.py")
    return "job.py"


def sum_matmuls(analyzer, module_name=""):
    return sum(analyzer.by_operator(module_name)[name] for name in MATMUL_OPS)


def test_command_lists_scripts_without_importing_torch():
    result = run_program(sys.executable, "-X", "importtime", TOOLS / "run.py", "mmpretrain")
    assert {"analysis_tools/get_flops.py", "dist_train.sh", "train.py"} <= set(result.stdout.splitlines())
    assert "analysis_tools/utils.py" not in result.stdout
    assert "argparse" in result.stderr and "torch" not in result.stderr


@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("toolbox", "name", "expected"),
    [
        ("mmdet", "test", "test.py"),
        ("mmdet", "browse_dataset", "analysis_tools/browse_dataset.py"),
        ("mmdet", "mot/browse_dataset.py", "analysis_tools/mot/browse_dataset.py"),
        ("mmseg", "./tools/misc/browse_dataset.py", "misc/browse_dataset.py"),
        ("mmseg", "dist_test", "dist_test.sh"),
    ],
)
def test_find_script_resolves_name(toolbox, name, expected):
    assert find_script(toolbox, name) == find_script_directory(toolbox) / expected


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["mmseg", "browse_dataset"], "Pass analysis_tools/browse_dataset.py or misc/browse_dataset.py"),
        (["mmdet", "get_flop"], "has no script 'get_flop'. Did you mean get_flops?"),
        (["mmdet", "../../version.py"], "has no script"),
        (["mmseg", "--shape", "32"], "SCRIPT must come before --shape"),
        (["mmseg", "confusion_matrix"], "required: config, prediction_path, save_dir"),
        (["mmseg", "print_config"], "print_config.py: error: the following arguments are required: config"),
    ],
)
def test_command_rejects_invalid_arguments(args, message, run_script, capsys, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)  # from Python 3.14, argparse reads it
    with pytest.raises(SystemExit, match="2"):
        run_script(*args)
    assert message in capsys.readouterr().err


def test_template_is_rejected_with_remedy(run_script):
    with pytest.raises(SystemExit, match=r"classification is a template.*WORK_DIR/classification\.py"):
        run_script("mmpretrain", "get_flops", "classification")
    assert "auto:" in run_script("mmpretrain", "print_config", "classification")


def test_directory_is_not_replaced_by_shipped_config(run_script):
    Path(name := "mlt_8xb128-300e_in1k").mkdir()
    with pytest.raises(OSError, match=name):
        run_script("mmpretrain", "print_config", name)


def test_script_imports_siblings_and_sets_exit_status(run_script, monkeypatch, capsys):
    directory = Path("package/.mim/tools/misc").absolute()
    directory.mkdir(parents=True)
    (directory / "sibling_module.py").write_text("STATUS = 7")
    (directory / "job.py").write_text(
        "import sys, sibling_module\n"
        "if __name__ == '__main__':\n"
        "    print(sys.argv[1:])\n"
        "    sys.exit(sibling_module.STATUS)\n"
    )
    spec = importlib.util.spec_from_file_location("mmseg", Path("package/__init__.py").absolute())
    monkeypatch.setattr("mlt_mm.utils.toolbox_scripts.find_spec", lambda name: spec)
    with pytest.raises(SystemExit, match="7"):
        run_script("--local-rank=1", "mmseg", "job", "a b", "--help", "--local-rank", "2")
    assert capsys.readouterr().out == "['a b', '--help', '--local-rank', '2']\n"


@pytest.mark.parametrize("attention", ["shsa", "mhsa"])
def test_mmengine_counts_same_matmuls_as_torch(attention):
    backbone, shape = MLT(attention=attention, out_indices=(0, 1), **SMALL).eval(), (2, 3, 40, 56)
    with count_all_matmuls():
        actual = sum_matmuls(FlopAnalyzer(backbone, torch.randn(shape)))
    # torch does not count the product of a matrix and a vector, which the folded attention has.
    assert actual == pytest.approx(count_multiply_adds(backbone, shape).total, rel=1e-3)


@pytest.mark.slow
@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("toolbox", "name", "args"),
    [
        ("mmpretrain", "imagenet", ["--shape", 96, 128]),
        ("mmdet", "coco", ["--num-images", 1]),
        ("mmseg", "ade20k", ["--shape", 96, 128]),
    ],
)
def test_get_flops_counts_attention(toolbox, name, args, run_script, data, monkeypatch):
    analyzers = []

    def create_analyzer(*args):
        analyzers.append(FlopAnalyzer(*args))
        return analyzers[-1]

    monkeypatch.setattr(print_helper, "FlopAnalyzer", create_analyzer)
    output = run_script(toolbox, "get_flops", write_job_config(name, data), *args)
    (analyzer,) = analyzers
    assert f"Flops: {print_helper._format_size(analyzer.total())}" in output
    expected = count_multiply_adds(analyzer._model.backbone, (1, 3, 96, 128))
    assert abs(sum_matmuls(analyzer, "backbone") - expected.total) < 0.01 * expected.attention


@pytest.mark.slow
@pytest.mark.parametrize("toolbox", ["mmpretrain", "mmdet", "mmseg"])
def test_print_config_accepts_shipped_name(toolbox, run_script):
    assert "type='MLT'" in run_script(toolbox, "print_config", "demo/ade20k")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("toolbox", "script", "name", "args"),
    [
        ("mmpretrain", "browse_dataset", "imagenet", ["--show-number", 2]),
        ("mmdet", "browse_dataset", "coco", ["--cfg-options", "train_dataloader.dataset.indices=2"]),
        (
            "mmseg",
            "analysis_tools/browse_dataset",
            "ade20k",
            ["--cfg-options", "train_dataloader.dataset.indices=2"],
        ),
    ],
)
def test_browse_dataset_writes_images(toolbox, script, name, args, run_script, data):
    run_script(toolbox, script, write_job_config(name, data), "--not-show", "--output-dir", "out", *args)
    assert len(list(Path("out").iterdir())) == 2


@pytest.mark.slow
def test_mmpretrain_scripts_train_test_and_analyze(run_script, data):
    config = write_job_config("imagenet", data)
    run_script("mmpretrain", "train", config, "--no-pin-memory")
    run_script("mmpretrain", "test", config, "run/epoch_3.pth", "--work-dir", "test", "--out", "out.pkl")
    accuracy = read_logged_values(Path("run"), "accuracy/top1")[-1]
    assert read_test_metrics(Path("test")) == {"accuracy/top1": accuracy}
    run_script("mmpretrain", "confusion_matrix", config, "out.pkl", "--out", "matrix.pkl")
    assert 100 * load("matrix.pkl").trace() / 5 == pytest.approx(accuracy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("toolbox", "args"), [("mmpretrain", ["plot_curve"]), ("mmdet", ["plot_curve"]), ("mmseg", [])]
)
def test_analyze_logs_plots_loss(toolbox, args, run_script):
    pytest.importorskip("seaborn")
    pyplot.close("all")
    Path("log.json").write_text(
        "".join(f'{{"loss": {1 / step}, "epoch": 1, "iter": {step}, "step": {step}}}\n' for step in (1, 2))
    )
    with pyplot.rc_context():
        run_script(toolbox, "analyze_logs", *args, "log.json", "--keys", "loss", "--out", "loss.png")
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_mmdet_test_with_spawned_worker_matches_test_command(run_script):
    checkpoint = write_released_config("instance_segmentation")
    run_test("job.py", checkpoint, "--work-dir", "expected")
    options = ["env_cfg.mp_cfg.mp_start_method=spawn", "test_dataloader.num_workers=1"]
    arguments = ["job.py", checkpoint, "--work-dir", "actual", "--out", "out.pkl", "--cfg-options", *options]
    run_program(sys.executable, TOOLS / "run.py", "mmdet", "test", *arguments, **ON_CPU)
    assert read_test_metrics(Path("actual")) == read_test_metrics(Path("expected"))
    run_script("mmdet", "confusion_matrix", "job.py", "out.pkl", ".")
    assert Path("confusion_matrix.png").is_file()


@pytest.mark.slow
def test_distributed_shell_script_matches_test_command():
    checkpoint = write_released_config("semantic_segmentation")
    run_test("job.py", checkpoint, "--work-dir", "expected")
    arguments = ["job.py", checkpoint, 2, "--work-dir", "actual"]
    environment = dict(PORT=find_free_port(), **ON_CPU)
    run_program(sys.executable, TOOLS / "run.py", "mmseg", "dist_test", *arguments, **environment)
    assert read_test_metrics(Path("actual")) == pytest.approx(read_test_metrics(Path("expected")), abs=0.02)


def test_slurm_script_starts_toolbox_script_by_run_command(monkeypatch):
    calls = []
    monkeypatch.setattr("os.execvp", lambda file, args: calls.append(args) or sys.exit())
    with pytest.raises(SystemExit):
        run.main(["mmseg", "slurm_train", "gpu", "name", "job.py", "--amp"])
    Path("srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    Path("srun").chmod(0o755)
    search_path = f"{Path.cwd()}:{Path(shutil.which('bash')).parent}"
    assert run_program(*calls[0], PATH=search_path).stdout.splitlines()[-8:] == [
        *(sys.executable, "-u", str(TOOLS / "run.py"), "mmseg", "train.py"),
        *("job.py", "--launcher=slurm", "--amp"),
    ]
