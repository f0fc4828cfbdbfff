"""Users' runs as extra rows, and variants of MLT, which are never a row of the paper."""

import csv
import sys
from pathlib import Path

import pytest

from mlt_mm.benchmark.flops import MultiplyAdds, count_parameters
from mlt_mm.cli import tables
from mlt_mm.paper.extra_rows import read_extra_row
from mlt_mm.paper.runs import judge
from mlt_mm.paper.settings import compare_training_settings
from mlt_mm.paper.shipped import load_shipped_config
from mlt_mm.paper.sizes import ModelSize, build_on_meta_device, compute_model_size
from mlt_mm.utils.errors import UsageError

from ..helpers import build_training_config, read_logged_values, read_test_metrics
from .conftest import CLASSIFIER, CONFIG, RECORD, SCALARS, replace_in_launch, set_image_counts

CUSTOM_MODULE = """
from mmengine.registry import MODELS
from torch import nn

@MODELS.register_module(force=True)
class LinearMixer(nn.Sequential):
    def __init__(self, spec, layer_count, reads_values=False):
        super().__init__(*(nn.Linear(spec.width, spec.width, bias=False) for _ in range(layer_count)))
        self.reads_values = reads_values

    def forward(self, x):
        return super().forward(x) * (x.max().item() if self.reads_values else 1)
"""


@pytest.fixture
def run_tables(copied_runs, monkeypatch, capsys):
    """A function that runs the command, with fixed counts for the paper's rows, and returns its output."""
    size = ModelSize(14_000_000, MultiplyAdds(3 * 10**9, 0), None)
    monkeypatch.setattr("mlt_mm.paper.tables.compute_model_size", lambda *_: size)

    def run_command(*args):
        capsys.readouterr()
        tables.main(args)
        return capsys.readouterr()

    return run_command


@pytest.fixture
def read_variant(copied_runs, monkeypatch):
    """A function that gives the last stage of the classifier's run a LinearMixer, and returns its row."""
    Path("linear_mixer.py").write_text(CUSTOM_MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "linear_mixer", raising=False)
    replace_in_launch(copied_runs / "imagenet", 1, CONFIG, "'mlt_mm',", "'linear_mixer',")

    def read_row(is_trusted=True, **arguments):
        ffn = ["cim", "cim", "cim", dict(type="LinearMixer", **arguments)]
        replace_in_launch(
            copied_runs / "imagenet", 1, CONFIG, "type='MLT'[^)]*(}])?", f"type='MLT', ffn={ffn}"
        )
        return read_extra_row("Mine", copied_runs / "imagenet", is_trusted=is_trusted)

    return read_row


@pytest.mark.parametrize(
    ("args", "expected_key"),
    [
        (["--arch", "base"], None),
        (["--cfg-options", "model.backbone.mlp_ratio=4", "model.backbone.ffn=cim"], None),
        (["--arch", "large"], "arch"),
        (["--cfg-options", "model.backbone.mlp_ratio=2"], "mlp_ratio"),
        (["--cfg-options", "model.backbone.act_cfg.type=ReLU"], "act_cfg"),
        (["--cfg-options", "model.backbone.ffn=[cim,cim,cim,mlp]"], "ffn"),
    ],
)
def test_compare_training_settings_ignores_only_default_backbone_arguments(args, expected_key, data):
    cfg = build_training_config(CLASSIFIER, "--data-root", data["imagenet"], *args).to_dict()
    keys = [message.split()[0] for message in compare_training_settings(cfg, load_shipped_config(CLASSIFIER))]
    assert keys == ([f"model.backbone.{expected_key}"] if expected_key else [])


@pytest.mark.parametrize(
    ("dataset", "launch_index", "replacement"),
    [
        ("imagenet", 0, "type='my_package.MLT'"),
        ("imagenet", 1, "type='MLT', attention=dict(type='Mine')"),
        ("coco", 0, "type='MLT', partial_load=True"),
        ("cityscapes", 1, "type='MLT', act_cfg=dict(type='ReLU')"),  # the test launch
    ],
)
def test_judge_rejects_variant_in_any_launch(copied_runs, dataset, launch_index, replacement):
    assert judge(copied_runs / dataset).scores
    replace_in_launch(copied_runs / dataset, launch_index, CONFIG, "type='MLT'", replacement)
    result = judge(copied_runs / dataset)
    assert not result.scores
    assert "model.backbone." in "\n".join(result.reasons)


def test_extra_row_has_same_counts_as_paper_row(copied_runs, original_runs, monkeypatch):
    cfg = original_runs[1][CLASSIFIER]
    monkeypatch.setattr("mlt_mm.paper.sizes.load_shipped_config", lambda name: cfg)
    monkeypatch.setattr(
        "mlt_mm.paper.sizes.build_literal_backbone", lambda _: build_on_meta_device(cfg).backbone
    )
    expected = compute_model_size.__wrapped__(CLASSIFIER, (224, 224)).folded
    size = read_extra_row("Mine", copied_runs / "imagenet").size
    assert size == ModelSize(count_parameters(build_on_meta_device(cfg)), None, expected)


def test_extra_row_counts_custom_modules_only_if_trusted(read_variant):
    with pytest.raises(UsageError, match="pass --trust-config"):
        read_variant(is_trusted=False, layer_count=1)
    assert "linear_mixer" not in sys.modules
    one, three = (read_variant(layer_count=layer_count).size for layer_count in (1, 3))
    assert three.parameter_count - one.parameter_count == 2 * 16**2
    assert three.folded.layers - one.folded.layers == 2 * 16**2 * 7**2

    row = read_variant(layer_count=1, reads_values=True)
    assert row.size == ModelSize(one.parameter_count, None, None)
    assert "cannot be counted on the meta device" in row.notes[-1]


def test_extra_row_uses_only_tests_of_its_own_checkpoints(copied_runs):
    work_dir = copied_runs / "cityscapes"
    row = read_extra_row("Mine", work_dir)
    assert (row.dataset, row.scores) == ("cityscapes", {"miou": read_test_metrics(work_dir)["mIoU"]})
    assert "The scores are from the test of iter_2.pth." in row.notes
    replace_in_launch(work_dir, 1, RECORD, "cityscapes/iter_2", "other/iter_2")
    assert read_extra_row("Mine", work_dir).scores == {}


def test_extra_row_moves_scores_of_other_dataset_to_note(copied_runs, monkeypatch):
    set_image_counts(monkeypatch, "imagenet", val=50_000)
    row = read_extra_row("Mine", copied_runs / "imagenet")
    top1 = read_logged_values(copied_runs / "imagenet", "accuracy/top1")[-1]
    assert row.scores == {}
    assert f"(Top-1 {top1:.1f}, Top-5 100.0) are not comparable" in row.notes[1]


def test_tables_command_marks_extra_row_and_escapes_label(run_tables, copied_runs):
    replace_in_launch(copied_runs / "imagenet", 1, SCALARS, r'(?<=top1": )[^,]+', "70.0")
    args = ("runs/imagenet", "--table", "6", "--extra-row", "=a|b & c", "runs/imagenet", "--format")
    stdout, stderr = run_tables(*args, "csv")
    lines = list(csv.reader(stdout.splitlines()))
    assert (lines[4][0], lines[4][-1], stderr) == ("SHSA + CIM", "", "")
    assert (lines[5][0], lines[5][-2:]) == ("'=a|b & c (not in the paper)", ["", "70.0"])
    assert "the validation at epoch 3 of 3. It differs from MLT of Table 3 in model." in lines[7][0]
    assert stdout.count("not in the paper") == 2  # Table 6b is for another dataset
    assert run_tables(*args, "markdown").out.count(r"=a\|b \& c (not in the paper)") == 2
    assert run_tables(*args, "latex").out.count(r"=a\textbar{}b \& c (not in the paper)") == 2


@pytest.mark.parametrize(
    ("work_dir", "message"), [("runs", "runs has no training log"), ("runs/imagenet", "Add --table 3")]
)
def test_tables_command_rejects_invalid_extra_row(run_tables, work_dir, message):
    with pytest.raises(SystemExit, match=message):
        run_tables("--table", "4", "--extra-row", "Mine", work_dir)
