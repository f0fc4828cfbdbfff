"""The multiply-add counter, and the reference ablations that it counts."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mlt_mm.benchmark.ablations import build_literal_backbone, build_literal_block
from mlt_mm.benchmark.backbones import BenchmarkCase, count_flops
from mlt_mm.benchmark.flops import MultiplyAdds, count_multiply_adds, count_parameters
from mlt_mm.nn import Trunk, stage_specs

pytestmark = pytest.mark.every_stack


@pytest.mark.parametrize(("stage_index", "m"), list(enumerate([341, 341, 85, 21])))
def test_shsa_count_equals_equation_8_plus_iie(stage_index, m):
    spec, (height, width) = stage_specs()[stage_index], (19, 23)
    n, c, s = height * width, spec.width, spec.compression_ratio
    equation_8 = MultiplyAdds(2 * n * c**2 // s + (n + 2 * m) * (c // s) ** 2, 2 * n * m * c // s)
    with torch.device("meta"):
        without_iie, with_iie = (build_literal_block(replace(spec, iie=iie)).shsa for iie in (False, True))
    assert count_multiply_adds(without_iie, (1, c, height, width)) == equation_8
    expected = replace(equation_8, layers=equation_8.layers + 9 * m * c // s)
    assert count_multiply_adds(with_iie, (1, c, height, width)) == expected


@pytest.mark.parametrize(
    "attention",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: (x @ x.mT).softmax(-1) @ x,
        lambda x: torch.einsum("bhnm,bhmd->bhnd", torch.einsum("bhnd,bhmd->bhnm", x, x), x),
    ],
    ids=["sdpa", "matmul", "einsum"],
)
def test_attention_count_is_independent_of_implementation(attention):
    layer = nn.Linear(8, 16)
    count = count_multiply_adds(layer, (1, 3, 10, 8), lambda x: attention(layer(x)))
    assert count == MultiplyAdds(layers=3 * 10 * 8 * 16, attention=3 * 2 * 10 * 10 * 16)


@pytest.mark.parametrize(
    "settings", [dict(attention="mhsa", ffn="mlp"), dict(iie=False, compression_ratios=(1, 2, 2, 2))]
)
def test_literal_ablation_has_same_parameter_count_as_trunk(settings):
    specs = stage_specs(dict(depths=(1, 1, 1, 1)), **settings)
    with torch.device("meta"):
        assert count_parameters(build_literal_backbone(specs)) == count_parameters(Trunk(specs))


@pytest.mark.slow
def test_count_flops_is_linear_in_pixel_count():
    small, medium, large = (
        count_flops(BenchmarkCase((1, 256, 256 * factor), "fp32", "inference")) for factor in (1, 2, 10)
    )
    assert large - small == 9 * (medium - small) > 0


def test_count_flops_of_training_is_three_forward_passes():
    forward_flops = 2 * 3.82e9  # the folded multiply-adds of Table 3
    flops = count_flops(BenchmarkCase((1, 224, 224), "fp32", "training"))
    assert flops == pytest.approx(3 * forward_flops, rel=0.005)
