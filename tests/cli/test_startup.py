"""The work that predict skips at start-up and at exit, which must not change its results."""

import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

from mlt_mm.predict import Predictor
from mlt_mm.trained import load_trained
from mlt_mm.utils.skip_init import SkipRandomInit

from ..helpers import ON_CPU, TOOLS, run_program
from ..predict.common import RELEASED_CHECKPOINTS, TINY_CLASSIFIER, generate_noise_image, read_result_json


@pytest.mark.slow
@pytest.mark.every_stack
def test_predict_script_skips_imports_and_keeps_output():
    Image.fromarray(generate_noise_image(40, 56)).save("a.png")
    # An exit handler that is registered after the command's own, like those of the libraries.
    Path("probe.py").write_text(f"""
import atexit, runpy, sys
sys.path[0] = {str(TOOLS)!r}
runpy.run_path({str(TOOLS / "predict.py")!r}, run_name="__main__")
atexit.register(print, "imported:", *{{"mmdet", "mmseg", "scipy", "mlt_mm.apis"}} & sys.modules.keys())
""")
    result = run_program(sys.executable, "probe.py", TINY_CLASSIFIER, "a.png", PYTHONUNBUFFERED="", **ON_CPU)
    assert result.stdout.endswith("Results for 1 of 1 image are in predictions\nimported:\n")
    expected = Predictor(TINY_CLASSIFIER, device="cpu")("a.png").scores
    top = read_result_json("predictions/a.png")["top"]
    assert [entry["score"] for entry in top] == pytest.approx([expected[entry["label"]] for entry in top])


@pytest.mark.slow
def test_predict_script_keeps_failure_status():
    Path("a.png").write_text("not an image")
    result = run_program(
        sys.executable, TOOLS / "predict.py", TINY_CLASSIFIER, "a.png", check=False, **ON_CPU
    )
    assert result.returncode == 3


@pytest.mark.slow
def test_import_defers_dynamo_until_torchvision_uses_it():
    program = """
import builtins, sys
original_import = builtins.__import__
import mlt_mm
print(builtins.__import__ is original_import, "torch._dynamo" in sys.modules)
deferred = sys.modules["torchvision.ops.roi_align"].is_compile_supported
print(deferred("cpu"), deferred("meta"))
from torch._dynamo.utils import is_compile_supported
print(is_compile_supported("cpu"), is_compile_supported("meta"))
"""
    state, results, expected = run_program(sys.executable, "-c", program).stdout.splitlines()
    assert (state, results) == ("True False", expected)


def test_skip_random_init_changes_only_parameters():
    torch.manual_seed(0)
    expected = torch.empty(5).normal_()
    torch.manual_seed(0)
    with SkipRandomInit():
        layers = nn.Sequential(nn.Linear(3, 4), nn.Conv2d(2, 2, 3), nn.Embedding(2, 2))
        nn.init.trunc_normal_(layers[0].weight, std=0.02)
        buffer = torch.empty(5).normal_()
    assert max(parameter.abs().max() for parameter in layers.parameters()) < 1e-6
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize(
    ("task", "image_count", "is_folded"),
    [
        ("classification", 1, False),
        ("classification", 4, True),
        ("classification", None, True),
        ("semantic_segmentation", 1, True),
    ],
)
def test_predictor_folds_unless_classifier_has_few_images(task, image_count, is_folded):
    model = Predictor(RELEASED_CHECKPOINTS[task], device="cpu", image_count=image_count).trained.model
    assert {stage.executor.fold_cache is not None for stage in model.backbone.stages} == {is_folded}


def test_folded_model_fine_tunes_and_saves_like_unfolded_model():
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    results = []
    for fold in (False, True):
        model = load_trained(TINY_CLASSIFIER, device="cpu", fold=fold).model
        with torch.no_grad():
            logits_before = model(images)
        torch.manual_seed(0)
        model.train()(images).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        with torch.no_grad():
            logits_after = model.eval()(images)
        assert not torch.allclose(logits_before, logits_after, atol=1e-3)
        results.append((logits_before, logits_after, model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
