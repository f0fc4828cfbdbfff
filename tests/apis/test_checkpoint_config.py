"""Testing a checkpoint or a work directory without a config. The config in a checkpoint is untrusted."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from mmengine import load

from mlt_mm.apis import UsageError, test_model
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import format_config, read_stored_config
from mlt_mm.cli import test
from mlt_mm.config.overrides.key_paths import replace_value
from mlt_mm.config.stored_data import extract_dataset, extract_metrics

from ..helpers import ON_CPU, TINY, TOOLS, read_test_metrics, run_program, run_test
from ..released.runs import CLASSES, RELEASED, RUNS, generate_sample, save_image

RECORDED = json.loads((RELEASED / "219a5f3.json").read_text())
CLASSIFIER = RUNS["classification"]
RECIPE_CHECKPOINT = RELEASED / "format_1.pth"


def write_edited_checkpoint(source, entries, template_meta=None):
    """Write `source` to edited.pth, with the dotted keys of `entries` set in its stored config."""
    checkpoint = read_checkpoint(source)
    config = read_stored_config(checkpoint, source)
    for key, value in entries.items():
        config = replace_value(config, tuple(key.split(".")), value)
    checkpoint["meta"]["cfg"] = format_config(config)
    checkpoint["meta"]["dataset_meta"].get("template", {}).update(template_meta or {})
    torch.save(checkpoint, "edited.pth")
    return "edited.pth"


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "name",
    [
        "classification",
        pytest.param("instance_segmentation", marks=pytest.mark.slow),
        pytest.param("semantic_segmentation", marks=pytest.mark.slow),
    ],
)
def test_released_checkpoint_alone_reproduces_recorded_scores(name):
    RUNS[name].write_inputs()
    actual, expected = test_model(RUNS[name].checkpoint), RECORDED[name]["scores"]
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=0.05, nan_ok=True)


def test_checkpoint_config_preserves_changed_metric():
    CLASSIFIER.write_inputs()
    checkpoint = write_edited_checkpoint(CLASSIFIER.checkpoint, {"test_evaluator.topk": (1, len(CLASSES))})
    assert test_model(checkpoint)[f"accuracy/top{len(CLASSES)}"] == 100


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"test_dataloader.dataset.data_prefix": "curated"}, "data_prefix='curated', but the data now gives"),
        ({"test_evaluator.type": "SingleLabelMetric"}, "mlt-mm test CONFIG"),
        ({"test_evaluator.unlisted": 1}, "unlisted=1"),
    ],
)
def test_template_run_with_other_test_settings_is_rejected(entries, message):
    CLASSIFIER.write_inputs()
    with pytest.raises(UsageError, match=message):
        test_model(write_edited_checkpoint(CLASSIFIER.checkpoint, entries))


@pytest.mark.slow
def test_recipe_checkpoint_alone_scores_as_with_its_config():
    run = RUNS["amp"]
    run.write_inputs()
    Path("data").rename("moved")
    expected = test_model(run.config, run.checkpoint, data_root="moved")
    assert test_model(run.checkpoint, data_root="moved") == pytest.approx(expected, nan_ok=True)
    with pytest.raises(UsageError, match=r"(?s)tta_pipeline.*mlt-mm test CONFIG "):
        test_model(run.checkpoint, data_root="moved", tta=True)


def test_work_dir_is_tested_on_each_split_and_keeps_its_files():
    CLASSIFIER.write_inputs()
    Path("run").mkdir()
    shutil.copy(CLASSIFIER.checkpoint, "run/epoch_1.pth")
    for name in ("report.html", "classification.py"):
        Path("run", name).write_text("raise SystemExit")
    contents = {file: file.read_bytes() for file in Path("run").iterdir()}
    with pytest.raises(UsageError, match="test"):
        test_model("run", split="test")

    for seed in range(30, 36):
        image, label, _ = generate_sample(seed)
        save_image(f"data/test/{CLASSES[label]}/{seed}.png", image)
    Path("data").rename("other export")
    run_test("run", "--data-root", "other export", "--split", "test", "--out", "out.pkl")
    assert sorted(int(Path(sample["img_path"]).stem) for sample in load("out.pkl")) == [*range(30, 36)]
    assert "accuracy/top1" in read_test_metrics(Path("run/eval-test"))
    assert {file: file.read_bytes() for file in Path("run").iterdir() if file.is_file()} == contents

    Path("run/eval").symlink_to(Path("other export").absolute())
    with pytest.raises(UsageError, match="symbolic link"):
        test_model("run", data_root="other export")


@pytest.mark.parametrize("is_template", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_stored_imports_hooks_and_output_paths_are_ignored(is_template, data, monkeypatch):
    CLASSIFIER.write_inputs()
    Path("stored_module.py").write_text("open('imported', 'w').close()\nclass Hook: ...")
    monkeypatch.syspath_prepend(Path.cwd())
    component = dict(type="stored_module.Hook")
    entries = {
        "custom_imports": dict(imports=["stored_module"]),
        "custom_hooks": [component],
        "runner_type": component["type"],
        **dict.fromkeys(("test_cfg", "default_hooks.logger", "visualizer"), component),
        **dict.fromkeys(("test_dataloader.sampler", "test_dataloader.collate_fn"), component),
        **dict.fromkeys(("work_dir", "test_evaluator.collect_dir"), "stored_directory"),
    }
    source, root = (CLASSIFIER.checkpoint, "data") if is_template else (RECIPE_CHECKPOINT, data["imagenet"])
    assert "accuracy/top1" in test_model(write_edited_checkpoint(source, entries), data_root=root)
    assert not any(map(Path.exists, (Path("imported"), Path("stored_directory"))))


@pytest.mark.parametrize(
    ("entries", "template_meta", "message"),
    [
        (
            {"model.neck.type": "stored_module.Neck"},
            {},
            r"(?s)stored_module\.Neck.*mlt-mm test CONFIG edited",
        ),
        ({"test_dataloader.dataset.pipeline.1.type": "stored_module.Step"}, {}, r"stored_module\.Step"),
        ({"test_dataloader.dataset.data_root": "stored://data"}, {}, "Pass --data-root"),
        ({}, {"name": "../demo/imagenet"}, "not trained with a template"),
    ],
)
def test_stored_entry_outside_allowlist_is_rejected(entries, template_meta, message):
    with pytest.raises(UsageError, match=message):
        test_model(write_edited_checkpoint(CLASSIFIER.checkpoint, entries, template_meta))
    assert not Path("work_dirs").exists()


@pytest.mark.parametrize(
    "entry",
    [
        dict(type="stored_module.CocoDataset"),
        dict(ann_file="annotations.pkl"),
        dict(proposal_file="proposals"),
        dict(data_root="stored://data"),
        dict(data_prefix=dict(img="stored://images")),
        dict(metainfo=dict(classes="classes.txt")),
        dict(classes="classes.txt"),
    ],
    ids=str,
)
def test_stored_dataset_argument_outside_allowlist_is_rejected(entry):
    dataset = dict(type="mmdet.CocoDataset", ann_file="val.json")
    assert extract_dataset(dict(test_dataloader=dict(dataset=dataset)), "a.pth") == dataset
    with pytest.raises(UsageError, match=f"tests with {next(iter(entry))}="):
        extract_dataset(dict(test_dataloader=dict(dataset=dataset | entry)), "a.pth")


def test_stored_metric_cannot_write_files():
    metric = dict(type="CocoMetric", metric=["bbox"])
    assert extract_metrics(dict(test_evaluator=metric | dict(outfile_prefix="out")), "a.pth") == [metric]
    with pytest.raises(UsageError, match="DumpResults"):
        extract_metrics(dict(test_evaluator=[metric, dict(type="DumpResults")]), "a.pth")


def test_split_is_rejected_where_config_names_test_set(data):
    with pytest.raises(UsageError, match="--split test is for the templates"):
        test_model(TINY, RECIPE_CHECKPOINT, data_root=data["imagenet"], split="test")
    with pytest.raises(UsageError, match="--split test is for the templates"):
        fixed_prefix = {"test_dataloader.dataset.data_prefix": "val"}
        test_model(CLASSIFIER.config, CLASSIFIER.checkpoint, split="test", cfg_options=fixed_prefix)


def test_checkpoint_argument_may_follow_flags():
    arguments = test.parse_args(["config.py", "--tta", "model.pth"])
    assert (arguments["config"], arguments["checkpoint"]) == ("config.py", "model.pth")


@pytest.mark.slow
def test_dist_test_takes_work_dir_alone():
    CLASSIFIER.write_inputs()
    Path("run").mkdir()
    shutil.copy(CLASSIFIER.checkpoint, "run/epoch_1.pth")
    run_program(TOOLS / "dist_test.sh", "run", 2, **ON_CPU)
    assert read_test_metrics(Path("run/eval")) == pytest.approx(RECORDED["classification"]["scores"])
