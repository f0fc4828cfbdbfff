import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mlt_mm.nn.pooling import PyramidBins, pool_pyramid


@given(st.integers(1, 400), st.integers(1, 400), st.lists(st.integers(1, 20), min_size=1, max_size=5))
def test_pool_pyramid_matches_adaptive_avg_pool(height, width, sizes):
    x = torch.randn(2, height, width, 3, dtype=torch.float64)
    expected = [F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), size).flatten(2).mT for size in sizes]
    torch.testing.assert_close(pool_pyramid(x, PyramidBins(sizes)(x)), torch.cat(expected, dim=1))
