import math
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mlt_mm import MLT
from mlt_mm.models.neck import MLTClsNeck

from ..helpers import SMALL


@pytest.mark.parametrize("toolbox", ["mmpretrain", "mmdet", "mmseg"])
def test_toolbox_registries_build_mlt(toolbox):
    assert type(import_module(f"{toolbox}.registry").MODELS.build(dict(type="MLT", **SMALL))) is MLT


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_forward_returns_four_contiguous_feature_maps(layout):
    feature_maps = MLT()(torch.randn(2, 3, 64, 96).to(memory_format=layout))
    assert type(feature_maps) is tuple
    assert [m.shape for m in feature_maps] == [
        (2, 128, 16, 24),
        (2, 256, 8, 12),
        (2, 512, 4, 6),
        (2, 1024, 2, 3),
    ]
    assert all(m.is_contiguous() for m in feature_maps)


@pytest.mark.parametrize("norm", ["BN", "SyncBN"])
@pytest.mark.parametrize("size", [(1, 1), (2, 7), (32, 32), (33, 5)])
def test_training_accepts_single_tiny_image(norm, size):
    model = MLT(in_channels=1, norm_cfg=dict(type=norm))
    feature_maps = model(torch.randn(1, 1, *size))
    assert [m.shape[2:] for m in feature_maps] == [
        tuple(math.ceil(n / s) for n in size) for s in (4, 8, 16, 32)
    ]
    sum((m * torch.randn_like(m)).sum() for m in feature_maps).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert model.stages[0].embedding.conv1.weight.grad.any()


@given(
    out_indices=st.lists(st.integers(-4, 3), min_size=1, max_size=4),
    frozen_stages=st.integers(-1, 4),
    with_cp=st.booleans(),
    norm_eval=st.booleans(),
    iie=st.booleans(),
    attention=st.sampled_from(["shsa", "mhsa"]),
    ffn=st.sampled_from(["cim", "mlp"]),
    drop_path_rate=st.sampled_from([0, 0.9]),
    norm_cfg=st.sampled_from([None, dict(type="BN", requires_grad=False), dict(type="GN", num_groups=2)]),
)
def test_backward_reaches_exactly_the_trainable_parameters(**settings):
    model = MLT(**settings, **SMALL).train()
    loss = sum(m.square().sum() for m in model(torch.randn(2, 3, 40, 40)))
    if loss.requires_grad:
        loss.backward()
    assert [name for name, p in model.named_parameters() if p.requires_grad == (p.grad is None)] == []


def test_gradient_strides_match_parameters_for_ddp():
    model = MLT(**SMALL)
    sum(m.square().sum() for m in model(torch.randn(2, 3, 64, 64))).backward()
    assert [name for name, p in model.named_parameters() if p.grad.stride() != p.stride()] == []


def test_out_indices_select_outputs_and_keep_state_dict():
    full_model, partial_model = MLT(**SMALL).eval(), MLT(out_indices=(2, 0), **SMALL).eval()
    partial_model.load_state_dict(full_model.state_dict())
    image = torch.randn(1, 3, 50, 50)
    feature_maps = full_model(image)
    torch.testing.assert_close(partial_model(image), (feature_maps[2], feature_maps[0]))


@pytest.mark.parametrize(
    ("frozen_stages", "frozen"),
    [
        (-1, ()),
        (0, ("stages.0.embedding.",)),
        (1, ("stages.0.",)),
        (3, ("stages.0.", "stages.1.", "stages.2.")),
    ],
)
def test_optimizer_step_skips_only_frozen_stages(frozen_stages, frozen):
    model = MLT(frozen_stages=frozen_stages, **SMALL).train()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    sum((m * torch.randn_like(m)).sum() for m in model(torch.randn(2, 3, 64, 64))).backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()
    for key, value in model.state_dict().items():
        if key.startswith(frozen) or not key.endswith("bias"):  # some biases have a gradient of zero
            assert torch.equal(value, before[key]) == key.startswith(frozen), key


@pytest.mark.parametrize("norm_eval", [True, False])
def test_norm_eval_freezes_statistics_but_not_weights(norm_eval):
    model = MLT(norm_eval=norm_eval, **SMALL).train()
    model(torch.randn(2, 3, 64, 64))[-1].square()[:, 0].sum().backward()
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        assert norm.running_mean.any() != norm_eval
        assert norm.weight.grad.any()


def test_drop_path_increases_with_depth_and_is_training_only():
    model = MLT(drop_path_rate=0.8, norm_eval=True, **SMALL)
    assert [b.drop_path for stage in model.stages for b in stage.blocks] == pytest.approx(
        [0, 0.2, 0.4, 0.6, 0.8]
    )
    copies = torch.randn(1, 3, 32, 32).expand(8, -1, -1, -1)
    assert model.train()(copies)[-1].std(0).max() > 1e-3
    assert model.eval()(copies)[-1].std(0).max() < 1e-5


def test_activation_checkpointing_preserves_gradients_and_saves_memory():
    def run_backward(with_cp):
        torch.manual_seed(1)
        model = MLT(with_cp=with_cp, drop_path_rate=0.5, frozen_stages=1, **SMALL)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            last = model(torch.randn(4, 3, 64, 64))[-1]
        last[:, 0].sum().backward()
        return [p.grad for p in model.parameters() if p.requires_grad], sum(sizes)

    (grads, saved_size), (expected, baseline_saved_size) = run_backward(True), run_backward(False)
    torch.testing.assert_close(grads, expected)
    assert saved_size < baseline_saved_size / 2


@pytest.mark.parametrize(
    ("settings", "millions"),
    [({}, 13.99), (dict(ffn="mlp"), 36.82), (dict(attention="mhsa", ffn="mlp"), 50.00)],
)
def test_parameter_counts_match_table_6a(settings, millions):
    classifier = nn.Sequential(MLT(**settings), MLTClsNeck(), nn.Linear(1024, 1000))
    assert round(sum(p.numel() for p in classifier.parameters()) / 1e6, 2) == millions


def test_projection_init_std():
    model = MLT()
    model.init_weights()
    for layer in (m for m in model.modules() if isinstance(m, nn.Linear)):
        assert layer.weight.std().item() == pytest.approx(0.02, rel=0.1)
        assert not layer.bias.any()


def test_neck_normalizes_tokens_before_pooling():
    x = torch.randn(2, 6, 3, 4) * 5 + 2
    expected = ((x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True, correction=0)).mean((2, 3))
    torch.testing.assert_close(MLTClsNeck(6)((None, x)), (expected,))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(arch="huge"), "'base', 'large'; got 'huge'"),
        (dict(arch=dict(dims=(1, 2, 3, 4))), "'widths', 'depths'; got 'dims'"),
        (dict(arch=dict(depths=(2, 2, 2))), "depths must be 4 positive integers"),
        (dict(arch=dict(depths=(2, 0, 2, 2))), "depths must be 4 positive integers"),
        (dict(arch=dict(widths=(30, 64, 128, 256))), "multiple of 4"),
        (dict(compression_ratios=(1, 2, 3, 8)), "of the stage's compression ratio"),
        (dict(compression_ratios=2), "compression_ratios must be 4 positive integers"),
        (dict(pool_sizes=(1, 2, 4, 8)), "4 sequences of distinct positive integers"),
        (dict(pool_sizes=((1, 1), (1,), (1,), (1,))), "distinct"),
        (dict(attention="SHSA"), "'shsa', 'mhsa'"),
        (dict(ffn="ffn"), "'cim', 'mlp'"),
        (dict(iie="false"), "True, False"),
        (dict(with_cp="no"), "True, False"),
        (dict(out_indices=(1, 2, 3, 4)), "0, 1, 2, 3; got 4"),
        (dict(out_indices=()), "stages 0 to 3"),
        (dict(frozen_stages=5), "-1, 0, 1, 2, 3, 4; got 5"),
        (dict(drop_path_rate=1.0), "below 1"),
        (dict(in_channels=0), "positive integer"),
        (dict(norm_cfg=dict(type="LN")), "'SyncBN', 'GN'; got 'LN'"),
        (dict(norm_cfg=dict(type="GN")), "needs num_groups"),
        (dict(norm_cfg="BN"), "must be a dict"),
        (dict(depth=50), "no argument depth; the valid ones are arch, in_channels.*_delete_"),
    ],
)
def test_constructor_rejects_invalid_arguments(settings, message):
    with pytest.raises(ValueError, match=message):
        MLT(**settings)


def test_drop_path_scales_are_independent_with_unit_mean():
    stage = MLT(drop_path_rate=0.2, **SMALL).stages[-1]
    first, second = stage.draw_drop_path_scales(torch.zeros(20_000, 1, 1, 1))[-1]
    assert first.unique().tolist() == [0, 1.25]
    assert [first.mean(), second.mean(), (first * second).mean()] == pytest.approx([1, 1, 1], abs=0.02)
