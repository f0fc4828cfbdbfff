import pytest
import torch
from mmcv.ops import DeformConv2dPack
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, init_default_scope

from mlt_mm import MLT
from mlt_mm.utils.errors import UsageError

from ..helpers import DEMOS, SMALL


def test_merged_groups_match_mmengine_settings():
    model = MLT(frozen_stages=1, **SMALL)
    paramwise = dict(norm_decay_mult=0.0, dwconv_decay_mult=0.5, custom_keys={"stages.2": dict(lr_mult=0.1)})
    cfg = dict(optimizer=dict(type="AdamW", lr=1.0, weight_decay=0.2), paramwise_cfg=paramwise)

    def get_settings(groups):
        return {p: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"] if p.requires_grad}

    default_groups = build_optim_wrapper(model, cfg).optimizer.param_groups
    merged_groups = build_optim_wrapper(
        model, dict(cfg, constructor="MLTOptimWrapperConstructor")
    ).optimizer.param_groups
    assert get_settings(merged_groups) == get_settings(default_groups)
    assert len(merged_groups) == len(set(get_settings(default_groups).values())) == 4


def build_adamw(model, **settings):
    cfg = dict(constructor="MLTOptimWrapperConstructor", optimizer=dict(type="AdamW", lr=0.01, **settings))
    return build_optim_wrapper(model, cfg)


@pytest.mark.skipif(torch.__version__ < (2, 4), reason="no fused kernel for a CPU")
def test_fused_adamw_matches_unfused_and_loads_its_state():
    models, wrappers = [], []
    for settings in ({}, dict(fused=False)):
        torch.manual_seed(0)
        models.append(MLT(**SMALL).double())
        wrappers.append(build_adamw(models[-1], **settings))
    for _ in range(2):
        images = torch.randn(2, 3, 40, 40, dtype=torch.float64)
        for model, wrapper in zip(models, wrappers, strict=True):
            wrapper.update_params(sum(feature_map[:, ::2].square().mean() for feature_map in model(images)))
        states = [wrapper.state_dict() for wrapper in wrappers]
        for wrapper, state in zip(wrappers, states[::-1], strict=True):
            wrapper.load_state_dict(state)
        assert [wrapper.param_groups[0]["fused"] for wrapper in wrappers] == [True, False]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def get_settings_by_name(model, paramwise, constructor="MLTOptimWrapperConstructor"):
    optimizer = dict(type="AdamW", lr=1.0, weight_decay=0.1)
    cfg = dict(constructor=constructor, optimizer=optimizer, paramwise_cfg=paramwise)
    groups = build_optim_wrapper(model, cfg).optimizer.param_groups
    settings = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    return {name: settings[p] for name, p in model.named_parameters() if p in settings}


@pytest.mark.parametrize(
    ("name", "constructor"),
    [
        ("imagenet", "LearningRateDecayOptimWrapperConstructor"),  # from mmpretrain
        ("imagenet", "MLTOptimWrapperConstructor"),
        ("coco", "MLTOptimWrapperConstructor"),
        ("ade20k", "MLTOptimWrapperConstructor"),
    ],
)
def test_layer_decay_halves_learning_rate_per_block(name, constructor):
    cfg = Config.fromfile(DEMOS[name])
    cfg.model.backbone.arch.depths = (2, 1, 11, 1)
    init_default_scope(cfg.default_scope)
    model = MODELS.build(cfg.model)
    layers = [
        ("0.embedding.", "0.position."),
        ("0.blocks.0.",),
        ("0.blocks.1.", "1.embedding.", "1.position."),
        ("1.blocks.0.", "2.embedding.", "2.position."),
        *[(f"2.blocks.{block}.",) for block in range(10)],
        ("2.blocks.10.", "3.embedding.", "3.position."),
        ("3.blocks.0.",),
    ]
    learning_rates = {
        f"backbone.stages.{p}": 0.5**distance
        for distance, prefixes in enumerate(layers[::-1], start=1)
        for p in prefixes
    }
    paramwise = dict(layer_decay_rate=0.5, norm_decay_mult=0.0, bias_decay_mult=0.0)
    assert get_settings_by_name(model, paramwise, constructor) == {
        key: (
            next((learning_rates[prefix] for prefix in learning_rates if key.startswith(prefix)), 1),
            0.1 if p.ndim > 1 else 0,
        )
        for key, p in model.named_parameters()
    }


def test_learning_rate_multipliers_combine_and_exclude_frozen_stages():
    model = torch.nn.ModuleDict(dict(trunk=MLT(frozen_stages=1, **SMALL), head=torch.nn.Linear(1, 1)))
    keys = {"stages.3": dict(lr_mult=3.0), "head": dict(lr_mult=10.0)}
    settings = get_settings_by_name(
        model, dict(layer_decay_rate=0.5, backbone_lr_mult=0.25, custom_keys=keys)
    )

    def get_learning_rates(prefix):
        return {learning_rate for key, (learning_rate, _) in settings.items() if key.startswith(prefix)}

    prefixes = "head", "trunk.stages.3.blocks", "trunk.stages.2.blocks", "trunk.stages.0"
    assert list(map(get_learning_rates, prefixes)) == [{10}, {3 / 8}, {1 / 16}, set()]


@pytest.mark.parametrize(
    ("paramwise", "message"),
    [
        (dict(layer_decay_rate=0), "above 0 and at most 1"),
        (dict(layer_decay_rate=9), "above 0 and at most 1"),
        (dict(backbone_lr_mult="0.1"), "must be a number"),
        (dict(layer_decay_rate=0.9), "applies to MLT, and this model has none"),
    ],
)
def test_constructor_rejects_invalid_multiplier(paramwise, message):
    with pytest.raises(UsageError, match=message):
        get_settings_by_name(torch.nn.Linear(1, 1), paramwise)


def test_deformable_offsets_use_dcn_offset_lr_mult():
    model = torch.nn.Sequential(DeformConv2dPack(2, 2, 3), torch.nn.Conv2d(2, 2, 1))
    settings = get_settings_by_name(model, dict(dcn_offset_lr_mult=0.1, bias_lr_mult=2.0))
    assert [learning_rate for learning_rate, _ in settings.values()] == [1, 0.1, 0.1, 1, 2]
