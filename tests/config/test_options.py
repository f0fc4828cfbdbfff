"""Each key of --cfg-options takes effect or is an error."""

import re
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest
import torch

from mlt_mm.apis.config import apply_cfg_options, get_task_schema
from mlt_mm.cli import check_data
from mlt_mm.config.loading import read_config
from mlt_mm.config.overrides.key_paths import get_value, iterate_entries
from mlt_mm.config.overrides.schema import ConfigSchema
from mlt_mm.utils.errors import UsageError

from ..helpers import build_training_config, read_last_checkpoint, run_test, run_train, write_config
from ..released.runs import RUNS

pytestmark = pytest.mark.every_stack

CLASSIFIER, DETECTOR, SEGMENTOR = (RUNS[name] for name in ("classification", "instance_segmentation", "amp"))


@cache
def read_cached_config(path):
    return read_config(str(path))[0]


def parse_options(*arguments):
    return check_data.parse_args(["config", "--cfg-options", *arguments])["cfg_options"]


def apply_to_config(run, *arguments):
    cfg = deepcopy(read_cached_config(run.config))
    apply_cfg_options(cfg, parse_options(*arguments))
    return cfg


@pytest.mark.parametrize(
    ("run", "option", "expected_key"),
    [
        (CLASSIFIER, "lr=0.1", "optim_wrapper.optimizer.lr"),
        (CLASSIFIER, "max_epochs=1", "train_cfg.max_epochs"),
        (CLASSIFIER, "load_form=X", "load_from"),
        (DETECTOR, "model.roi_head.test_cfg.max_per_img=1", "model.test_cfg.rcnn.max_per_img"),
        (CLASSIFIER, "optim_wrapper.clip_grad.maxnorm=1", "optim_wrapper.clip_grad.max_norm"),
        (CLASSIFIER, "seed=1", "randomness.seed"),
        (CLASSIFIER, "train_dataloader.shuffle=False", "train_dataloader.sampler.shuffle"),
        (CLASSIFIER, "amp=True", "--amp"),
        (CLASSIFIER, "train_dataloder.batch_size=2", "train_dataloader.batch_size"),
        (CLASSIFIER, "train_pipeline.1.scale=32", "train_dataloader.dataset.pipeline.1.scale"),
        (CLASSIFIER, "env_cfg.cudnn_benchmak=True", "env_cfg.cudnn_benchmark"),
        (CLASSIFIER, "total_batch.sise=8", "total_batch.size"),
        (CLASSIFIER, "auto_scale_lr.enabled=True", "auto_scale_lr.enable"),
        (CLASSIFIER, "data_template.epoch=3", "data_template.epochs"),
        (CLASSIFIER, "train_cfg.max_iters=3", "train_cfg.max_epochs"),
        (CLASSIFIER, "default_hooks.chekpoint.interval=3", "default_hooks.checkpoint.interval"),
        (CLASSIFIER, "default_hooks.checkpoint.max_keep=3", "default_hooks.checkpoint.max_keep_ckpts"),
        (CLASSIFIER, "model.backbone.drop_path=0.2", "model.backbone.drop_path_rate"),
        (CLASSIFIER, "model.data_preprocessor.to_rgb=False", "data_preprocessor.to_rgb"),
        (
            CLASSIFIER,
            "optim_wrapper.paramwise_cfg.layer_decay=1",
            "optim_wrapper.paramwise_cfg.layer_decay_rate",
        ),
        (DETECTOR, "model.test_cfg.score_thr=0.5", "model.test_cfg.rcnn.score_thr"),
        (DETECTOR, "model.test_cfg.rcnn.score_thresh=0.5", "model.test_cfg.rcnn.score_thr"),
        (DETECTOR, "model.test_cfg.rcnn.iou_threshold=0.5", "model.test_cfg.rcnn.nms.iou_threshold"),
        (DETECTOR, "model.train_cfg.rcnn.sampler.nun=8", "model.train_cfg.rcnn.sampler.num"),
        (SEGMENTOR, "crop_size=32,32", "train_dataloader.dataset.pipeline.3.crop_size"),
        (SEGMENTOR, "optimizer.lr=0.1", "optim_wrapper.optimizer.lr"),
        (SEGMENTOR, "data_preprocessor.size=32,32", "model.data_preprocessor.size"),
        (SEGMENTOR, "val_evaluator.iou_metric=mDice", "val_evaluator.iou_metrics"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_unread_key_is_rejected_with_suggestion(run, option, expected_key):
    with pytest.raises(UsageError, match=rf"Did you mean {re.escape(expected_key)}(\?| or)"):
        apply_to_config(run, option)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("param_scheduler.5.end=3", r"list of 1 item, and 5 is not a valid index.*0 \(PolyLR\)"),
        ("param_scheduler.end=3", "end is not a valid index"),
        ("val_evaluator.0.prefix=a", "val_evaluator is not a list"),
        ("train_cfg.max_iters.x=3", "train_cfg.max_iters is 4, not a dict"),
        ("env_cfg.cudnn_benchmark=no", "expected True or False"),
        ("model.test_cfg.stride=8,8", "only with model.test_cfg.mode=slide"),
        ("data_template.epochs=3", "not a template"),
    ],
)
def test_invalid_path_or_value_is_rejected(option, message):
    with pytest.raises(UsageError, match=message):
        apply_to_config(SEGMENTOR, option)


@pytest.mark.parametrize(
    ("run", "options"),
    [
        (CLASSIFIER, "optim_wrapper.optimizer.eps=1e-6 randomness.deterministic=True train_cfg.val_begin=2"),
        (CLASSIFIER, "custom_hooks.0.type=EMAHook custom_hooks.0.momentum=0.1 custom_hooks.0.priority=LOW"),
        (CLASSIFIER, "model.backbone.arch.widths.3=32 model.backbone.ffn=mlp model.backbone.with_cp=True"),
        (CLASSIFIER, "optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult=0.1"),
        (CLASSIFIER, "model.train_cfg.augments.type=Mixup model.train_cfg.augments.alpha=1"),
        (CLASSIFIER, "default_hooks.teacher.weight=0.8 train_dataloader.dataset.pipeline.0.exif=apply"),
        (DETECTOR, "model.train_cfg.rpn_proposal.nms.split_thr=1 val_evaluator.outfile_prefix=a"),
        (SEGMENTOR, "model.test_cfg.stride=8,8 model.test_cfg.crop_size=32,32 model.test_cfg.mode=slide"),
        (SEGMENTOR, "optim_wrapper.clip_grad.max_norm=1 optim_wrapper.loss_scale.init_scale=8"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_valid_new_keys_are_set(run, options):
    config = apply_to_config(run, *options.split()).to_dict()
    expected = parse_options(*options.split())
    assert {key: get_value(config, key.split(".")) for key in expected} == expected


@pytest.mark.parametrize("run", [CLASSIFIER, DETECTOR, SEGMENTOR], ids=lambda run: run.name)
def test_schema_accepts_every_key_of_shipped_configs(run):
    cfg = read_cached_config(run.config)
    config, rejected = cfg.to_dict(), set()
    schema = ConfigSchema(config, get_task_schema(cfg.default_scope))
    top_level_keys = schema.get_valid_keys(()).names
    for path, node in iterate_entries(config):
        if path[0] in top_level_keys and isinstance(node, dict):
            keys = schema.get_valid_keys(path)
            rejected |= node.keys() - keys.names if keys.is_complete else set()
    assert rejected <= {"_scope_", "debug"}  # mmdet's configs set `debug`, and nothing reads it


def test_delete_key_applies_first_and_shared_dicts_stay_separate():
    prefix = "optim_wrapper.optimizer"
    options = [
        f"{prefix}.type=SGD",
        f"{prefix}._delete_=True",
        f"{prefix}.lr=1",
        "val_dataloader.batch_size=7",
    ]
    cfg = apply_to_config(SEGMENTOR, *options)
    assert cfg.optim_wrapper.optimizer == dict(type="SGD", lr=1)
    assert (cfg.val_dataloader.batch_size, cfg.test_dataloader.batch_size) == (7, 1)


def test_pure_python_config_accepts_options():
    Path("pure.py").write_text(
        "from torch.optim import SGD\noptim_wrapper = dict(optimizer=dict(type=SGD))\n"
    )
    cfg = read_config("pure.py")[0]
    apply_cfg_options(cfg, {"optim_wrapper.optimizer.momentum": 0.9})
    assert cfg.optim_wrapper.optimizer == dict(type=torch.optim.SGD, momentum=0.9)
    with pytest.raises(UsageError, match=r"Did you mean optim_wrapper\.optimizer\.nesterov"):
        apply_cfg_options(cfg, {"optim_wrapper.optimizer.nestrov": True})


def test_top_level_key_read_by_user_module_is_accepted(monkeypatch):
    Path("user_hook.py").write_text("def read_flag(runner):\n    return runner.cfg.get('user_flag')\n")
    monkeypatch.syspath_prepend(".")
    assert apply_to_config(CLASSIFIER, "user_flag=3", "custom_imports.imports=[user_hook]").user_flag == 3


def test_parser_accumulates_repeated_flag_and_preserves_spaces():
    options = parse_options("a=1", "b=my dir", "--cfg-options", "a=2", "c=[traffic light, (1, 2)]")
    assert options == dict(a=2, b="my dir", c=["traffic light", (1, 2)])


@pytest.mark.parametrize("argument", ["a", "=1", "a..b=1", "a=[1,(2]", "a=dict(b=1)", "a=[{'b': 1}]"])
def test_malformed_argument_is_rejected(argument, capsys):
    with pytest.raises(SystemExit):
        parse_options(argument)
    assert repr(argument) in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "test", "check_data"])
def test_commands_report_all_invalid_options_before_writing(command):
    arguments = [CLASSIFIER.checkpoint] if command == "test" else []
    main = dict(train=run_train, test=run_test).get(command, lambda *args: check_data.main([*map(str, args)]))
    with pytest.raises(SystemExit, match=r"(?s)optim_wrapper\.optimizer\.lr\?.*load_from\?"):
        main(CLASSIFIER.config, *arguments, "--cfg-options", "lr=1", "load_form=X")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("launcher=pytorch", "--launcher sets it"),
        ("work_dir=a --work-dir b", "--work-dir sets it"),
        ("data_root=other", "--data-root would replace"),
        ("model.backbone.backend=triton --backend torch", "--backend would replace"),
        (
            "model.backbone.init_cfg.type=Pretrained model.backbone.init_cfg.checkpoint=a",
            "--pretrained removes",
        ),
        ("model.backbone.norm_eval=True", "with --pretrained none"),
        ("total_batch.size=8 train_dataloader.batch_size=2", "total_batch.size=8: .* sets it to 2"),
        ("data_template.epochs=5", r"Did you mean train_cfg\.max_epochs"),
        ("default_hooks.teacher.weight=0.8", "without --teacher"),
    ],
)
def test_train_rejects_replaced_option(arguments, message):
    CLASSIFIER.write_inputs()
    with pytest.raises(UsageError, match=message):
        build_training_config(*CLASSIFIER.train_arguments, "--cfg-options", *arguments.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("val_evaluator.topk=2", r"Did you mean test_evaluator\.topk"),
        ("load_from=other.pth", "the checkpoint argument sets it"),
        ("tta_model.type=AverageClsScoreTTA", "without --tta"),
    ],
)
def test_test_command_rejects_unused_option(arguments, message):
    CLASSIFIER.write_inputs()
    with pytest.raises(SystemExit, match=message):
        run_test(CLASSIFIER.config, CLASSIFIER.checkpoint, "--data-root", "data", "--cfg-options", arguments)


def test_same_options_apply_to_train_resume_and_test():
    CLASSIFIER.write_inputs()
    config = write_config(CLASSIFIER.config, train_cfg=dict(max_epochs=1))
    options = [
        "--data-root",
        "data",
        "--cfg-options",
        "optim_wrapper.optimizer.eps=0.001",
        "pixel_range=0,255",
    ]
    options += ["train_dataloader.batch_size=2", "val_dataloader.num_workers=0", "work_dir=my run"]
    for _ in range(2):
        run_train(config, "--pretrained", "none", "--accumulate", 2, "--resume", *options)
    checkpoint = read_last_checkpoint("my run")
    assert {group["eps"] for group in checkpoint["optimizer"]["param_groups"]} == {0.001}
    assert checkpoint["meta"]["total_batch"] == 4
    run_test(config, "my run/epoch_1.pth", "--tta", *options)
