import numpy as np
import pytest
import torch

from mlt_mm.predict import Predictor

from ..helpers import DEMOS
from ..predict.common import assert_predict_matches_test_command, write_edited_checkpoint

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", DEMOS)
def test_gpu_predictions_match_test_tool_and_attention_matches_cpu(name, trained, monkeypatch):
    checkpoint = write_edited_checkpoint(trained(name))
    # With TF32, a batch and a single image differ in the third digit.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_predict_matches_test_command(*checkpoint, atol=1e-4)

    on_gpu, on_cpu = Predictor(checkpoint[1]), Predictor(checkpoint[1], device="cpu")
    assert next(on_gpu.trained.model.parameters()).is_cuda
    actual, expected = (
        predictor("in/2 tall.png", attention=(30, 90)).attention for predictor in (on_gpu, on_cpu)
    )
    for levels, expected_levels in zip(actual.stages, expected.stages, strict=True):
        for level, expected_level in zip(levels, expected_levels, strict=True):
            np.testing.assert_allclose(level.weights, expected_level.weights, atol=1e-3)
            np.testing.assert_array_equal(level.rows, expected_level.rows)
