"""The four recipes match the settings in the paper."""

import math

import pytest
import torch
from mmengine import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, init_default_scope
from torch import nn

from mlt_mm import MLT
from mlt_mm.benchmark.flops import count_parameters
from mlt_mm.data.paths import move_data_root
from mlt_mm.engine.runner import build_runner
from mlt_mm.paper.sizes import build_on_meta_device

from .helpers import RECIPES, ROOT


def build_meta_model(path):
    cfg = Config.fromfile(path)
    init_default_scope(cfg.default_scope)
    return build_on_meta_device(cfg.to_dict())


def count_million_parameters(model):
    return round(count_parameters(model) / 1e6, 2)


@pytest.mark.parametrize(
    ("name", "expected_millions"), dict(imagenet=13.99, coco=33.36, ade20k=47.50, cityscapes=19.95).items()
)
def test_recipe_parameter_count(name, expected_millions):
    assert count_million_parameters(build_meta_model(RECIPES[name])) == expected_millions


@pytest.mark.parametrize(
    "path",
    # Building a distiller downloads its teacher, so tests/distill covers those configs.
    [p for p in ROOT.glob("configs/small/*.py") if "distill" not in p.name]
    + [*ROOT.glob("configs/*/*-slide.py")],
    ids=str,
)
def test_small_and_slide_configs_use_full_size_backbone(path):
    backbone = build_meta_model(path).backbone
    assert isinstance(backbone, MLT)
    assert count_million_parameters(backbone) == 12.96


@pytest.mark.parametrize(
    ("name", "gpu_count", "total_batch_size", "learning_rate", "weight_decay"),
    [
        ("imagenet", 8, 128, 1e-4, 0.05),
        ("coco", 8, 8, 1e-4, 0.05),
        ("ade20k", 8, 16, 5e-5, 0.01),
        ("cityscapes", 4, 8, 5e-5, 0.01),
    ],
)
def test_recipe_batch_size_and_optimizer(name, gpu_count, total_batch_size, learning_rate, weight_decay):
    cfg = Config.fromfile(RECIPES[name])
    assert (
        gpu_count * cfg.train_dataloader.batch_size == cfg.auto_scale_lr.base_batch_size == total_batch_size
    )
    model = build_meta_model(RECIPES[name])
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper).optimizer
    assert type(optimizer) is torch.optim.AdamW
    settings = {
        p: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]
    }
    assert settings == {p: (learning_rate, weight_decay if p.ndim > 1 else 0) for p in model.parameters()}
    assert len(optimizer.param_groups) == 2


@pytest.mark.parametrize(
    ("name", "max_steps", "expected_rates"),
    [
        ("imagenet", 200, {0: 1e-7, 10: 5.1e-5, 20: 1e-4, 110: 5.05e-5, 199: 1e-6}),
        pytest.param(
            "ade20k", 160_000, {750: 2.5e-5, 1500: 5e-5, 80_750: 5e-5 * 0.5**0.9}, marks=pytest.mark.slow
        ),
        ("cityscapes", 80_000, {750: 2.5e-5, 1500: 5e-5, 40_750: 5e-5 * 0.5**0.9}),
    ],
)
def test_recipe_learning_rate_schedule(name, max_steps, expected_rates, data):
    cfg = Config.fromfile(RECIPES[name])
    move_data_root(cfg, str(data[name]))
    cfg.merge_from_dict(
        {"work_dir": "w", "train_dataloader.num_workers": 0, "train_dataloader.batch_size": 1}
    )
    cfg.train_dataloader.persistent_workers = False
    runner = build_runner(cfg)
    runner.optim_wrapper = runner.build_optim_wrapper(cfg.optim_wrapper)
    schedulers = runner.build_param_scheduler(cfg.param_scheduler)
    by_epoch = name == "imagenet"
    assert (runner.max_epochs if by_epoch else runner.max_iters) == max_steps

    actual_rates = {}
    for step in range(max(expected_rates) + 1):
        actual_rates[step] = runner.optim_wrapper.get_lr()["lr"][0]
        for scheduler in schedulers:
            for _ in range(len(runner.train_dataloader) if by_epoch and not scheduler.by_epoch else 1):
                scheduler.step()
    assert {step: actual_rates[step] for step in expected_rates} == pytest.approx(expected_rates, rel=0.02)


def test_coco_recipe_is_multi_scale_1x():
    cfg = Config.fromfile(RECIPES["coco"])
    (resize,) = (step for step in cfg.train_dataloader.dataset.pipeline if "Resize" in step.type)
    assert (min(resize.scales), max(resize.scales)) == ((1333, 480), (1333, 800))
    assert (cfg.train_cfg.max_epochs, cfg.param_scheduler[1].milestones) == (12, [8, 11])
    assert cfg.model.roi_head.bbox_head.loss_bbox.type == "L1Loss"


@pytest.mark.parametrize("name", ["ade20k", "cityscapes"])
def test_segmentation_heads_use_xavier_initialization(name):
    cfg = Config.fromfile(RECIPES[name])
    init_default_scope(cfg.default_scope)
    model = MODELS.build(cfg.model)
    model.init_weights()
    convs = {key: m for key, m in model.named_modules() if isinstance(m, nn.Conv2d) and "backbone" not in key}
    assert len(convs) > 10
    for key, conv in convs.items():
        fan_sum = (conv.in_channels + conv.out_channels) * math.prod(conv.kernel_size)
        assert conv.weight.std().item() == pytest.approx(math.sqrt(2 / fan_sum), rel=0.03), key
