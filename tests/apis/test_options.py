"""Validation of the API's arguments, and their agreement with the command-line flags."""

import inspect
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

from mlt_mm.apis import UsageError, check_dataset, test_model, train_model
from mlt_mm.apis.options import CheckDataOptions, TestOptions, TrainOptions
from mlt_mm.cli import check_data, test, train

from ..helpers import TINY


@pytest.mark.parametrize(
    ("function", "options_type", "command", "argv"),
    [
        (train_model, TrainOptions, train, ["config"]),
        (test_model, TestOptions, test, ["config", "checkpoint"]),
        (check_dataset, CheckDataOptions, check_data, ["config"]),
    ],
    ids=["train", "test", "check_data"],
)
def test_keywords_match_option_fields_and_flags(function, options_type, command, argv):
    parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: MISSING if p.default is p.empty else p.default for p in parameters}
    assert defaults == {field.name: field.default for field in fields(options_type)}
    assert defaults.keys() == command.parse_args(argv).keys()


def test_pytest_does_not_collect_test_model(request):
    assert "test_model" not in [node.name for node in request.node.parent.collect()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(config=dict(model=None)), "config must be a config name, a path or an mmengine Config"),
        (dict(config="demo/imagnet"), "Did you mean demo/imagenet"),
        (dict(accumulate=0), "accumulate must be a positive integer; got 0"),
        (dict(accumulate=True), "accumulate must be a positive integer; got True"),
        (dict(backend="cuda"), "backend must be one of 'auto', 'torch', 'triton'; got 'cuda'"),
        (dict(launcher="torchrun"), "launcher must be one of"),
        (dict(exif=True), "exif must be one of"),
        (dict(ignore_index="0"), "ignore_index must be an integer; got '0'"),
        (dict(overwrite="no"), "overwrite must be True or False; got 'no'"),
        (dict(pretrained=False), "pretrained must be a str or a Path; got False"),
        (dict(resume=1), "resume must be True, False or a path; got 1"),
        (dict(classes=[0, 1]), "classes must be a list of class names or a path"),
        (dict(cfg_options=["lr=1"]), "cfg_options must be a dict"),
        (dict(cfg_options={"a..b": 1}), r"cannot set the key 'a\.\.b' in the config"),
        (dict(cfg_options={"custom_keys": {"a.b": 1}}), r"cannot set the key 'a\.b' in custom_keys"),
        (dict(cfg_options={"train_cfg": {"max_epoch": 1}}), r"Did you mean train_cfg\.max_epochs"),
    ],
)
def test_train_model_rejects_invalid_argument_before_writing(arguments, message):
    with pytest.raises(UsageError, match=message):
        train_model(**{"config": TINY, **arguments})
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(checkpoint=None), "is a config, so a checkpoint or a work directory must follow it"),
        (dict(checkpoint=1), "checkpoint must be a str or a Path; got 1"),
        (dict(split="train"), "split must be one of 'val', 'test'; got 'train'"),
        (dict(show_dir=True), "show_dir must be a str or a Path"),
        (dict(out="maps", show_dir=Path("./maps")), "need different directories"),
        (dict(out="maps", submit="submission"), r"--out takes only a \.pkl file"),
    ],
)
def test_test_model_rejects_invalid_argument(arguments, message):
    with pytest.raises(UsageError, match=message):
        test_model(**{"config": TINY, "checkpoint": "model.pth", **arguments})


def test_overrides_are_flattened_and_copied():
    hooks = [dict(type="EMAHook")]
    cfg_options = {"model.backbone": {"with_cp": True}, "load_from": Path("a.pth"), "custom_hooks": hooks}
    overrides = TrainOptions(config=TINY, cfg_options=cfg_options).overrides
    assert overrides == {"model.backbone.with_cp": True, "load_from": "a.pth", "custom_hooks": hooks}
    assert overrides["custom_hooks"][0] is not hooks[0]
