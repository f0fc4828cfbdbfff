"""Whole detectors in ONNX: the graph, its verification, and predict from the file."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks

from mlt_mm.export import MIN_TORCH_VERSION
from mlt_mm.predict import Predictor
from mlt_mm.tasks.detection import export as detector_export
from mlt_mm.tasks.detection import onnx_heads
from mlt_mm.tasks.detection.matching import compute_detection_errors, find_shared_detections
from mlt_mm.tasks.export import OutputMismatchError
from mlt_mm.trained import load_trained
from mlt_mm.utils.errors import UsageError

from ..predict.common import generate_noise_image, read_result_json, run_predict
from .detectors import MEAN_COLOR, write_detector

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.skipif(torch.__version__ < MIN_TORCH_VERSION, reason="too old to export")

from mlt_mm.export import checks, writing  # noqa: E402


def build_network(name, **overrides):
    model = load_trained(write_detector(name, **overrides), device="cpu").model
    return detector_export.build_export_network(model, "model.pth").eval()


def create_outputs(boxes, scores, labels=None, masks=None):
    zeros = np.zeros(len(scores), int)
    outputs = [np.float32(boxes).reshape(-1, 4), np.float32(scores), np.array(labels or zeros), zeros]
    return outputs if masks is None else [*outputs, np.float32(masks)]


def write_images():
    """Write two textured images and a blank one of one shape, and a textured one of another shape."""
    Path("photos").mkdir()
    for name, size in dict(a=(150, 100), c=(150, 100), d=(61, 90)).items():
        blocks = Image.fromarray(generate_noise_image(5, 7, seed=ord(name)))
        blocks.resize(size, Image.Resampling.BICUBIC).save(f"photos/{name}.png")
    Image.new("RGB", (150, 100), MEAN_COLOR).save("photos/b.png")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("ATSS", dict(test_cfg=dict(score_thr=0.6))),
        ("RetinaNet", dict(bbox_head=dict(bbox_coder=dict(type="DeltaXYWHBBoxCoder", clip_border=False)))),
        ("FCOS", {}),
        ("FasterRCNN", dict(test_cfg=dict(rpn=dict(min_bbox_size=12), rcnn=dict(score_thr=0.3)))),
        (
            "MaskRCNN",
            dict(roi_head=dict(bbox_head=dict(reg_class_agnostic=True), mask_head=dict(class_agnostic=True))),
        ),
    ],
)
def test_batched_prediction_equals_mmdet(name, overrides):
    network, images = build_network(name, **overrides), torch.randn(2, 3, 70, 101)
    with torch.no_grad():
        actual, expected = network(images), network.compute_reference(images, {})
    assert expected[3].bincount().min() >= 5
    torch.testing.assert_close(list(actual), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ATSS", "MaskRCNN"])
def test_predict_from_onnx_equals_checkpoint(name, monkeypatch):
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:2])
    write_images()
    # Only the textured images have scores above these thresholds.
    test_cfg = dict(score_thr=0.55) if name == "ATSS" else dict(rcnn=dict(score_thr=0.3, mask_thr_binary=0.6))
    checkpoint = write_detector(name, test_cfg=test_cfg)
    writing.export_onnx(checkpoint, Path("model.onnx"))
    model = onnx.load("model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}

    run_predict(checkpoint, "photos", "--out", "torch")
    run_predict("model.onnx", "photos", "--out", "onnx", "--batch-size", 3)
    assert len(Predictor("model.onnx")("photos/b.png").scores) == 0  # a whole batch without detections
    for stem in "abcd":
        actual, expected = (read_result_json(f"{directory}/{stem}.png") for directory in ("onnx", "torch"))
        pairs = list(zip(actual.pop("detections"), expected.pop("detections"), strict=True))
        assert actual == expected
        assert bool(pairs) == (stem != "b")
        for detection, reference in pairs:
            assert detection.keys() == reference.keys()
            assert detection["name"] == reference["name"]
            assert detection["score"] == pytest.approx(reference["score"], abs=1e-4)
            assert detection["box"] == pytest.approx(reference["box"], abs=0.05)
            if name == "MaskRCNN":
                mask, reference_mask = (coco_masks.decode(item["mask"]) for item in (detection, reference))
                assert (mask != reference_mask).sum() <= 1
        overlays = [np.asarray(Image.open(f"{path}/{actual['overlay']}"), int) for path in ("onnx", "torch")]
        assert np.abs(overlays[0] - overlays[1]).mean() < 0.1


@pytest.mark.slow
def test_wrong_graph_is_rejected_although_no_score_passes_threshold(monkeypatch):
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[1:2])
    decode = onnx_heads._decode
    monkeypatch.setattr(onnx_heads, "_decode", lambda *args: decode(*args[:3], args[3] + 1))  # clips wrongly
    checkpoint = write_detector("ATSS", test_cfg=dict(score_thr=1.0))
    with pytest.raises(UsageError, match=r"\d+ of \d+ detections differ from torch.*--backbone-and-neck"):
        writing.export_onnx(checkpoint, Path("model.onnx"))
    assert not Path("model.onnx").exists()


def test_int8_detector_predicts_like_float32(link_checkpoint, data, monkeypatch, capsys):
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:2])
    checkpoint, images = link_checkpoint("coco"), data["coco"] / "train2017"
    writing.export_onnx(checkpoint, Path("model.onnx"), calibration_directory=images, min_agreement=0.7)
    assert re.search(r"on 8 other images: \d+\.\d% \(matching detections\)", capsys.readouterr().out)
    nodes = onnx.load("model.onnx").graph.node
    float_layers = {node.input[1].split(".")[-2] for node in nodes if node.op_type in ("Conv", "Gemm")}
    assert float_layers == {"rpn_cls", "rpn_reg", "fc_cls", "fc_reg", "conv_logits"}
    actual, expected = (
        [result.scores[0] for result in Predictor(path, device="cpu").predict(data["coco"] / "val2017")]
        for path in ("model.onnx", checkpoint)
    )
    np.testing.assert_allclose(actual, expected, atol=0.1)


def test_int8_agreement_is_unknown_without_detections():
    def run_graph(images):
        return create_outputs([], [])

    assert checks.compute_mean_agreement(run_graph, run_graph, [None], build_network("ATSS")) is None


@pytest.mark.parametrize(
    ("name", "overrides", "part"),
    [
        ("GFL", {}, "GFLHead"),
        ("ATSS", dict(test_cfg=dict(nms=dict(type="soft_nms"))), "soft_nms"),
        ("ATSS", dict(test_cfg=dict(min_bbox_size=4)), "min_bbox_size=4"),
        ("MaskRCNN", dict(test_cfg=dict(rcnn=dict(nms=dict(class_agnostic=True)))), "class_agnostic"),
    ],
)
def test_unsupported_detector_error_names_flag(name, overrides, part):
    with pytest.raises(UsageError, match=f"{part}.*--backbone-and-neck"):
        writing.export_onnx(write_detector(name, **overrides), Path("model.onnx"))


def test_verification_needs_detections_and_retries_near_ties(monkeypatch):
    network, graph = build_network("ATSS"), onnx.ModelProto()
    outputs, empty = create_outputs([[0, 0, 9, 9]], [0.5]), create_outputs([], [])
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[1:2])
    monkeypatch.setattr(checks, "replace_constants", lambda graph, constants: graph)

    def verify(reference, graph_results):
        results = iter(graph_results)
        monkeypatch.setattr(checks, "open_session", lambda _: lambda images: next(results))
        monkeypatch.setattr(network, "compute_reference", lambda *_: list(map(torch.tensor, reference)))
        return checks.verify_graph(graph, network)

    assert verify(outputs, [empty, outputs, outputs]) == (0, [(3, 3, 33, 97)])
    with pytest.raises(OutputMismatchError, match="1 of 1 detections differ"):
        verify(outputs, [empty] * 3)
    with pytest.raises(OutputMismatchError, match="no output to verify"):
        verify(empty, [empty] * 2)


def test_verification_allows_more_differences_among_tied_scores():
    network, boxes = build_network("ATSS"), np.arange(40).reshape(10, 4)

    def compute_error(scores, moved_count):
        actual = create_outputs(boxes + 0.5 * (np.arange(10) < moved_count)[:, None], scores)
        return network.compute_error(actual, create_outputs(boxes, scores), 40)

    assert compute_error([0.5] * 10, 3) == 0
    for scores, moved_count in (([0.5] * 10, 6), (np.linspace(0.5, 0.4, 10), 1)):
        with pytest.raises(OutputMismatchError, match=f"{moved_count} of 10"):
            compute_error(scores, moved_count)


@given(st.permutations(range(6)), st.integers(0, 6))
def test_detection_errors_ignore_order_and_count_missing_detections(order, count):
    generator = np.random.default_rng(0)
    expected = create_outputs(generator.random((6, 4)) * 50, [0.5] * 6, masks=generator.random((6, 2, 2)))
    errors = compute_detection_errors([output[order[:count]] for output in expected], expected, 50)
    assert sorted(errors) == [0] * count + [np.inf] * (6 - count)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (dict(boxes=[[1, 0, 10, 10]], scores=[0.75]), [True, True]),
        (dict(boxes=[[6, 0, 10, 10]]), [False, False]),
        (dict(scores=[0.6]), [False, False]),
        (dict(labels=[1]), [False, False]),
        (dict(masks=[[[0, 1]]]), [False, False]),
        (dict(boxes=[], scores=[], masks=np.zeros((0, 1, 2))), [False]),
        # A duplicate has no partner, and a low score does not count.
        (
            dict(boxes=[[0, 0, 10, 10]] * 3, scores=[0.8, 0.75, 0.1], masks=[[[1, 0]]] * 3),
            [True, False, True],
        ),
    ],
)
def test_int8_agreement_matches_confident_detections(changes, expected):
    reference = dict(boxes=[[0, 0, 10, 10]], scores=[0.8], masks=[[[1, 0]]])
    actual = create_outputs(**reference | changes)
    assert find_shared_detections(actual, create_outputs(**reference), 0.5) == expected
