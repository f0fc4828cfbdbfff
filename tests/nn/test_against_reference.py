"""Outputs and gradients equal those of the paper's algorithms, written out literally, in float64."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlt_mm import MLT
from mlt_mm.nn import cpu
from mlt_mm.nn.ops import tiled

from ..helpers import SMALL
from ..reference import build_reference_model, randomize_parameters


def assert_matches_reference(shape, *, training=True, with_cp=False, folds=None, device="cpu", **settings):
    model = randomize_parameters(MLT(with_cp=with_cp, **settings).double()).train(training)
    if folds is not None:
        for stage in model.stages:
            for block in stage.blocks:
                block.attention.folds_into_regions = folds
    reference, pairs = build_reference_model(model, **settings)
    image = torch.randn(shape, dtype=torch.float64, requires_grad=True)

    feature_maps = [m.cpu() for m in model.to(device)(image.to(device))]
    expected = reference(image)
    torch.testing.assert_close(feature_maps, list(expected), rtol=1e-7, atol=1e-7)

    directions = [torch.randn(m.shape, dtype=m.dtype) for m in feature_maps]
    parameters, reference_parameters = zip(*pairs, strict=True)
    grads = torch.autograd.grad(feature_maps, [image, *parameters], directions)
    expected_grads = torch.autograd.grad(expected, [image, *reference_parameters], directions)
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        torch.testing.assert_close(grad.cpu().flatten(), expected_grad.flatten(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("folds", [True, False])
def test_small_model_matches_reference(folds, batch_size):
    assert_matches_reference((batch_size, 3, 70, 45), folds=folds, **SMALL)


@pytest.mark.parametrize("settings", [dict(attention="mhsa"), dict(ffn="mlp", iie=False)], ids=str)
def test_small_ablation_matches_reference(settings):
    assert_matches_reference((2, 3, 70, 45), with_cp=True, **settings, **SMALL)


def test_small_tiled_model_matches_reference():
    with patch.multiple(tiled, TILE_SIZE=700, _MIN_ROWS=2):
        assert_matches_reference((3, 3, 90, 21), **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_default_model_matches_reference(training):
    assert_matches_reference((2, 3, 70, 45), training=training)


def test_default_model_folds_attention_in_last_two_stages():
    assert [stage.blocks[0].attention.folds_into_regions for stage in MLT().stages] == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("folds", [True, False])
@given(batch_size=st.integers(1, 3), height=st.integers(1, 90), width=st.integers(1, 90))
def test_folded_and_unfolded_attention_match_reference(folds, batch_size, height, width):
    torch.manual_seed(height * width)
    assert_matches_reference((batch_size, 3, height, width), training=False, folds=folds, **SMALL)


@pytest.mark.slow
@given(
    attention=st.sampled_from(["shsa", "mhsa"]),
    ffn=st.sampled_from(["cim", "mlp"]),
    iie=st.booleans(),
    with_cp=st.booleans(),
    ratios=st.tuples(*[st.sampled_from([1, 2, 4])] * 4),
    pools=st.tuples(*[st.lists(st.integers(1, 7), min_size=1, max_size=3, unique=True)] * 4),
    size=st.tuples(st.integers(33, 80), st.integers(1, 80)),
)
def test_ablation_settings_match_reference(attention, ffn, iie, with_cp, ratios, pools, size):
    torch.manual_seed(sum(size))
    assert_matches_reference(
        (2, 3, *size),
        arch=dict(widths=(16, 16, 24, 32), depths=(1, 2, 1, 1)),
        attention=attention,
        ffn=ffn,
        iie=iie,
        with_cp=with_cp,
        compression_ratios=ratios,
        pool_sizes=pools,
    )


@pytest.mark.slow
@given(
    shape=st.tuples(st.integers(1, 3), st.just(3), st.integers(33, 150), st.integers(1, 40)),
    tile_size=st.sampled_from([1, 700, 3000]),
    attention=st.sampled_from(["shsa", "mhsa"]),
    with_cp=st.booleans(),
)
def test_tiled_ops_match_reference(shape, tile_size, attention, with_cp):
    torch.manual_seed(sum(shape))
    with patch.multiple(tiled, TILE_SIZE=tile_size, _MIN_ROWS=2):
        assert_matches_reference(shape, attention=attention, with_cp=with_cp, **SMALL)


@pytest.mark.parametrize(
    "settings", [pytest.param(SMALL, id="small"), pytest.param({}, id="default", marks=pytest.mark.slow)]
)
def test_compiled_path_matches_reference(settings, monkeypatch):
    monkeypatch.setattr(cpu, "_is_compiling", lambda: True)
    assert_matches_reference((2, 3, 70, 44), **settings)


def test_drop_path_is_independent_of_tiling():
    model = randomize_parameters(MLT(drop_path_rate=0.7, **SMALL).double())
    images, results = torch.randn(5, 3, 90, 20, dtype=torch.float64), []
    for tile_size in (tiled.TILE_SIZE, 1, 2500):
        torch.manual_seed(1)
        with patch.object(tiled, "TILE_SIZE", tile_size):
            results.append(model(images))
    torch.testing.assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize("has_avx512", [True, False])
def test_float32_gradients_stay_near_float64(has_avx512, monkeypatch):
    """Only float32 matrix multiplications use oneDNN."""
    monkeypatch.setattr(cpu, "_HAS_AVX512", has_avx512)
    model, image, gradients = randomize_parameters(MLT(**SMALL)).eval(), torch.randn(1, 3, 97, 131), []
    for dtype in (torch.float32, torch.float64):
        feature_maps = model.to(dtype)(image.to(dtype))
        parameter_gradients = torch.autograd.grad(
            sum(m[:, ::2].square().sum() for m in feature_maps), list(model.parameters())
        )
        gradients.append(torch.cat([gradient.flatten().double() for gradient in parameter_gradients]))
    assert (gradients[0] - gradients[1]).norm() / gradients[1].norm() < 1e-4


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [(1, 9), (9, 1), (20, 20), (5, 70), (70, 5), (64, 64)])
def test_single_image_gradient_matches_finite_differences(size, training):
    """Independent of the reference: at batch 1, layouts are ambiguous and some kernels misread them."""
    model = randomize_parameters(MLT(**SMALL).double()).train(training)
    image = torch.randn(1, *size, 3, dtype=torch.float64).permute(0, 3, 1, 2).requires_grad_()
    assert torch.autograd.gradcheck(model, image, eps=1e-7, fast_mode=True)


@pytest.mark.gpu
def test_default_model_matches_reference_on_gpu():
    assert_matches_reference((2, 3, 70, 45), device="cuda")


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-4),
        pytest.param("cpu", torch.bfloat16, 0.08, marks=pytest.mark.slow),
        pytest.param("cuda", torch.bfloat16, 0.08, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, 0.02, marks=pytest.mark.gpu),
    ],
)
def test_lower_precision_outputs_stay_near_float64(device, dtype, tolerance):
    model = MLT().eval()
    image = torch.randn(1, 3, 97, 131)
    expected = build_reference_model(model.double())[0](image.double())
    with torch.autocast(device, torch.bfloat16 if dtype == torch.float32 else dtype, dtype != torch.float32):
        feature_maps = model.float().to(device)(image.to(device))
        with torch.no_grad():  # as inference runs
            feature_maps += model(image.to(device))
    for actual, expected_map in zip(feature_maps, [*expected] * 2, strict=True):
        assert (actual.cpu() - expected_map).norm() / expected_map.norm() < tolerance
