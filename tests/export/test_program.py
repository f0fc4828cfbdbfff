from pathlib import Path

import pytest
import torch

from ..predict.common import TINY_CLASSIFIER
from .examples import run_example


@pytest.mark.skipif(torch.__version__ < "2.6", reason="has no Dim.DYNAMIC")
@pytest.mark.slow
def test_torch_export_supports_dynamic_shapes():
    Path("model.pth").symlink_to(TINY_CLASSIFIER)
    example = run_example("torch.export.export")
    exported = example["program"].module()
    for shape in (1, 3, 33, 33), (3, 3, 64, 129), (1, 3, 301, 47):
        images = torch.randn(shape)
        torch.testing.assert_close(exported(images), example["backbone"](images), atol=1e-4, rtol=1e-4)
