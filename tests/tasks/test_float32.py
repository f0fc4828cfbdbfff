from types import SimpleNamespace

import pytest
import torch
from mmcv.ops import DeformConv2dPack, ModulatedDeformConv2dPack

from mlt_mm.tasks.float32 import Float32OpsHook


@pytest.mark.parametrize("conv_type", [DeformConv2dPack, ModulatedDeformConv2dPack])
def test_hook_keeps_deformable_convolution_in_float32(conv_type):
    layer, x = conv_type(4, 4, 3, padding=1), torch.randn(1, 4, 6, 6).bfloat16()
    torch.nn.init.normal_(layer.conv_offset.weight)
    expected = layer(x.float())
    Float32OpsHook().before_run(SimpleNamespace(model=layer))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x), expected, rtol=0, atol=0)
