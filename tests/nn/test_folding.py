"""A folded model computes what the unfolded one does, whatever happens to it after folding."""

import copy
import io
import pickle
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mlt_mm import MLT
from mlt_mm.nn import cpu
from mlt_mm.nn.folding import SUPPORTS_FOLDING, fold_for_inference
from mlt_mm.nn.ops import folded_layers, tiled

from ..helpers import SMALL
from ..reference import build_reference_model, randomize_parameters

needs_folding = pytest.mark.skipif(not SUPPORTS_FOLDING, reason="this torch build does not fold")
# The stages fold the query at d = c, not at all, and at m < d.
SETTINGS = dict(SMALL, compression_ratios=(1, 4, 2, 8))


def build_folded_model(**overrides):
    return fold_for_inference(randomize_parameters(MLT(**SETTINGS | overrides)).eval())


def list_folded_ops(model):
    return [stage.executor.fold_cache._ops for stage in model.stages]


def assert_matches_unfolded(model, shape=(2, 3, 37, 50)):
    """Enabled gradients select the unfolded operators."""
    images = torch.randn(shape, dtype=next(model.parameters()).dtype)
    with torch.no_grad():
        actual = model(images)
    torch.testing.assert_close(actual, model(images), atol=2e-4, rtol=1e-4)


@pytest.fixture
def model():
    """A model that has cached its folded weights."""
    model = build_folded_model()
    assert_matches_unfolded(model)
    return model


@needs_folding
@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 3), st.just(3), st.integers(1, 90), st.integers(1, 40)),
    tile_size=st.sampled_from([1, 700, 2**20]),
    min_fused_tokens=st.sampled_from([1, 4096]),
    has_avx512=st.booleans(),
    ffn=st.sampled_from(["cim", "mlp"]),
    iie=st.booleans(),
)
def test_folded_model_matches_reference(shape, tile_size, min_fused_tokens, has_avx512, ffn, iie):
    torch.manual_seed(sum(shape))
    model, images = build_folded_model(ffn=ffn, iie=iie), torch.randn(shape)
    reference, _ = build_reference_model(model, **SETTINGS, ffn=ffn, iie=iie)
    with (
        patch.multiple(tiled, TILE_SIZE=tile_size, _MIN_ROWS=2),
        patch.multiple(cpu, _HAS_AVX512=has_avx512, _MIN_ONEDNN_ROWS=8),
        patch.object(folded_layers, "_MIN_FUSED_ATTENTION_TOKENS", min_fused_tokens),
        torch.no_grad(),
    ):
        actual, expected = model(images), reference.double()(images.double())
    assert all(list_folded_ops(model))
    torch.testing.assert_close(actual, tuple(expected), atol=5e-4, rtol=1e-4, check_dtype=False)


@needs_folding
@pytest.mark.parametrize("tile_size", [1, 700, 4000])
def test_tiles_of_folded_model_overlap_by_receptive_field(model, tile_size):
    images = torch.randn(3, 3, 130, 21)
    expected = model(images)
    with patch.multiple(tiled, TILE_SIZE=tile_size, _MIN_ROWS=2), torch.no_grad():
        torch.testing.assert_close(model(images), expected, atol=2e-4, rtol=1e-4)


@needs_folding
@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("norm_cfg", [dict(type="BN"), dict(type="GN", num_groups=2)], ids=str)
def test_weights_are_folded_once(norm_cfg, has_avx512, monkeypatch):
    monkeypatch.setattr(cpu, "_HAS_AVX512", has_avx512)
    model, images = build_folded_model(norm_cfg=norm_cfg), torch.randn(1, 3, 130, 130)
    with torch.inference_mode():
        expected = model(images)
    ops = list_folded_ops(model)
    with torch.no_grad():
        model(images[..., :40])
        torch.testing.assert_close(model(images), expected, atol=0, rtol=0)
    assert all(ops) and list_folded_ops(model) == ops
    assert_matches_unfolded(model)


def run_training_step(model):
    sum(output.square().mean() for output in model.train()(torch.randn(2, 3, 40, 40))).backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    model.eval()


def write_to_numpy_view(model):
    array = get_ffn(model).reduce.weight.detach().numpy()
    assert_matches_unfolded(model)
    array *= 2


def write_to_weights_shared_with_folded_model(model):
    other = build_folded_model()
    other.load_state_dict(model.state_dict(), assign=True)
    randomize_parameters(other)
    assert_matches_unfolded(other)


def get_ffn(model):
    return model.stages[1].blocks[0].ffn.conv5


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(build_folded_model().state_dict()),
    "assign": lambda m: m.load_state_dict(build_folded_model().state_dict(), assign=True),
    "training step": run_training_step,
    "write to data": lambda m: get_ffn(m).expand.weight.data[0, 1].fill_(3),
    "replace data": lambda m: setattr(get_ffn(m).reduce.bias, "data", torch.randn(4)),
    "running statistics": lambda m: m.stages[2].embedding.norm.running_mean.add_(1),
    "numpy": write_to_numpy_view,
    "shared weights": write_to_weights_shared_with_folded_model,
    "shared memory": lambda m: m.share_memory(),
    "float64": lambda m: m.double(),
    "rounding": lambda m: m.bfloat16().float(),
    "batch statistics": lambda m: m.train(),
    "attribute": lambda m: setattr(m.stages[1].embedding.norm, "eps", 2.0),
    "padding mode": lambda m: setattr(m.stages[0].embedding.conv2, "padding_mode", "replicate"),
    "replaced module": lambda m: setattr(get_ffn(m), "act", nn.ReLU()),
    "hook": lambda m: get_ffn(m).reduce.register_forward_hook(lambda _, inputs, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_folded_model_follows_change(model, change):
    CHANGES[change](model)
    assert_matches_unfolded(model)


@pytest.mark.every_stack
def test_folded_model_saves_and_copies():
    model = randomize_parameters(MLT(**SETTINGS)).eval()
    expected_state = copy.deepcopy(model.state_dict())
    assert_matches_unfolded(fold_for_inference(model))
    torch.save(model.state_dict(), buffer := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(buffer.getvalue())), expected_state, atol=0, rtol=0)
    for duplicate in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_matches_unfolded(randomize_parameters(duplicate))
        assert not SUPPORTS_FOLDING or all(list_folded_ops(duplicate))
    assert_matches_unfolded(model)


@needs_folding
def test_memory_mapped_weights_are_folded():
    torch.save(build_folded_model().state_dict(), "weights.pth")
    model = MLT(**SETTINGS).eval()
    model.load_state_dict(torch.load("weights.pth", mmap=True), assign=True)
    assert_matches_unfolded(fold_for_inference(model))
    assert all(list_folded_ops(model))


def test_autocast_and_flop_counter_see_unfolded_model(model):
    images, results = torch.randn(1, 3, 20, 20), []
    for is_grad_enabled in (False, True):
        with torch.set_grad_enabled(is_grad_enabled), torch.autocast("cpu", torch.bfloat16):
            feature_maps = model.requires_grad_(False)(images)
        with torch.set_grad_enabled(is_grad_enabled), FlopCounterMode(display=False) as counter:
            model(images)
        results.append((feature_maps, counter.get_total_flops()))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_trainable_head_takes_outputs_of_folded_model(model):
    images, scale = torch.randn(1, 3, 20, 20), torch.ones((), requires_grad=True)
    original = images.clone()
    with torch.no_grad():
        features = model(images)[0]
    (features.relu_() * scale).sum().backward()
    torch.testing.assert_close((scale.grad, images), (features.sum(), original))


@pytest.mark.parametrize("name", ["compress", "q", "recover", "iie.1"])
def test_hook_on_reordered_shsa_layer_takes_effect(model, name):
    images, expected_model = torch.randn(2, 3, 37, 50), copy.deepcopy(model)
    path = f"stages.2.blocks.0.attention.{name}"
    model.get_submodule(path).register_forward_hook(lambda _, inputs, output: 2 * output)
    with torch.no_grad():
        for parameter in expected_model.get_submodule(path).parameters():
            parameter *= 2
        torch.testing.assert_close(model(images), expected_model(images), atol=2e-4, rtol=1e-4)
