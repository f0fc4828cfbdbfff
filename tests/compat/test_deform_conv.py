"""mmcv's deformable convolutions, with the fallback extension or compiled mmcv."""

import pytest
import torch
import torch.nn.functional as F
from mmcv import ops

from .test_mmcv_ext import fallback_only

GEOMETRY = dict(stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)


def generate_operands(modulated, dtype=torch.float64):
    """Return x, offset, (mask,) weight, (bias) for a 3×2 kernel and two groups of offsets."""
    shapes = [(2, 4, 5, 4), (2, 24, 3, 6), (2, 12, 3, 6), (6, 2, 3, 2), (6,)]
    selected_shapes = shapes if modulated else [shapes[0], shapes[1], shapes[3]]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in selected_shapes]


def apply_deform_conv(*tensors):
    function = ops.modulated_deform_conv2d if len(tensors) == 5 else ops.deform_conv2d
    return function(*tensors, *GEOMETRY.values(), 2)


@pytest.mark.parametrize("modulated", [False, True])
def test_integer_offsets_match_conv_of_shifted_image(modulated):
    x, offset, *others = (tensor.detach() for tensor in generate_operands(modulated))
    offset[:, 0::2], offset[:, 1::2] = 1, -2
    shifted = F.pad(x, (4, 0, 0, 2))  # the padding, moved by the offsets
    settings = {**GEOMETRY, "padding": 0}
    if modulated:
        mask, weight, bias = others
        mask[:, :6], mask[:, 6:] = 0.5, 2
        expected = F.conv2d(shifted * x.new_tensor([0.5, 0.5, 2, 2])[:, None, None], weight, bias, **settings)
    else:
        expected = F.conv2d(shifted, *others, **settings)
    torch.testing.assert_close(apply_deform_conv(x, offset, *others), expected)


@pytest.mark.parametrize("modulated", [False, True])
def test_deform_conv_passes_gradcheck(modulated):
    assert torch.autograd.gradcheck(apply_deform_conv, generate_operands(modulated), fast_mode=True)


def test_weight_only_gradient_passes_gradcheck():
    x, offset, weight = generate_operands(modulated=False)
    assert torch.autograd.gradcheck(
        lambda w: apply_deform_conv(x.detach(), offset.detach(), w), weight, fast_mode=True
    )


@fallback_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer_class", [ops.DeformConv2dPack, ops.ModulatedDeformConv2dPack])
def test_deform_conv_layers_train_under_autocast(layer_class, dtype):
    layer, x = layer_class(4, 6, 3, padding=1, bias=False), torch.randn(2, 4, 7, 6, requires_grad=True)
    torch.nn.init.uniform_(layer.conv_offset.bias, 0.2, 0.8)  # avoid the non-differentiable points

    def run(enabled):
        with torch.autocast("cpu", dtype, enabled=enabled):
            output = layer(x)
        return output, *torch.autograd.grad(output.float().square().sum(), [x, *layer.parameters()])

    results = run(enabled=True)
    assert results[0].dtype == dtype
    for result, expected in zip(results, run(enabled=False), strict=True):
        assert (result - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


def test_deform_conv_rejects_wrong_offset_group_count():
    with pytest.raises(RuntimeError, match="offset"):
        ops.DeformConv2d(4, 4, 3, padding=1, deform_groups=2)(torch.ones(1, 4, 5, 5), torch.ones(1, 18, 5, 5))
