import pickle
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from PIL import Image

from mlt_mm import MLT
from mlt_mm.cli import export
from mlt_mm.export import MIN_TORCH_VERSION
from mlt_mm.predict import Predictor
from mlt_mm.tasks.export import get_feature_map_axes
from mlt_mm.tasks.segmentation.export import SegmentorNetwork
from mlt_mm.trained import load_trained
from mlt_mm.utils.errors import UsageError
from mlt_mm.weights import FIRST_KEY

from ..helpers import DEMOS, SMALL, run_test, write_config
from ..predict.common import (
    RELEASED_CHECKPOINTS,
    TINY_CLASSIFIER,
    generate_noise_image,
    get_test_pipeline,
    write_edited_checkpoint,
)
from ..reference import randomize_parameters
from .examples import list_code_blocks

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.skipif(torch.__version__ < MIN_TORCH_VERSION, reason="too old to export")

from mlt_mm.export import checks, graph, modules, writing  # noqa: E402
from mlt_mm.export.network import BackboneNetwork  # noqa: E402
from mlt_mm.export.preprocessing import Preprocessing  # noqa: E402

LOAD_STEP = dict(type="LoadImageFromFile")
SEG_PACK_STEPS = [dict(type="LoadAnnotations"), dict(type="PackSegInputs")]


def run_export(*args):
    export.main(list(map(str, args)))


def get_documented_arguments(marker):
    """Return the arguments of the documented command that contains `marker`."""
    (line,) = (line for line in list_code_blocks("Export", "bash")[0].splitlines() if marker in line)
    return shlex.split(line)[2:]


def write_test_config(name, pipeline, **entries):
    return write_config(DEMOS[name], test_dataloader=dict(dataset=dict(pipeline=pipeline)), **entries)


def run_test_and_load_predictions(config_path, data_root):
    run_test(config_path, "model.pth", "--data-root", data_root, "--out", "out.pkl")
    return pickle.loads(Path("out.pkl").read_bytes())


def test_exported_classifier_matches_test_command(link_checkpoint, data):
    link_checkpoint("imagenet")
    resize = dict(type="ResizeEdge", scale=75, backend="pillow", interpolation="bicubic")
    config_path = write_test_config(
        "imagenet", [LOAD_STEP, resize, dict(type="CenterCrop", crop_size=(70, 58)), dict(type="PackInputs")]
    )
    run_export(*get_documented_arguments("model.onnx"), "--config", config_path)
    samples = run_test_and_load_predictions(config_path, data["imagenet"])
    predictor = Predictor("model.onnx")
    for sample in samples:
        result = predictor(sample["img_path"])
        assert result.top(1)[0]["name"] == Config.fromfile(config_path).classes[sample["pred_label"]]
        np.testing.assert_allclose(result.scores, sample["pred_score"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "resize", "test_cfg"),
    [
        ("ade20k", dict(scale=(400, 75), keep_ratio=True), None),
        ("cityscapes", dict(scale=(171, 110), keep_ratio=False), dict(size_divisor=32)),
    ],
)
def test_exported_segmentor_matches_test_command(name, resize, test_cfg, link_checkpoint, data):
    model = dict(data_preprocessor=dict(test_cfg=test_cfg))
    config_path = write_test_config(
        name, [LOAD_STEP, dict(type="Resize", **resize), *SEG_PACK_STEPS], model=model
    )
    run_export(link_checkpoint(name), "model.onnx", "--config", config_path)
    samples = run_test_and_load_predictions(config_path, data[name])
    predictor = Predictor("model.onnx")
    for sample in samples:
        expected = sample["pred_sem_seg"]["data"][0].numpy()
        assert len(np.unique(expected)) > 1
        assert (predictor(sample["img_path"]).labels == expected).mean() > 0.9995
    assert predictor.trained.classes == tuple(Config.fromfile(config_path).classes)
    assert predictor.trained.model.backbone.output_shapes == {"logits": ["batch", 6, "height", "width"]}


def test_backbone_and_neck_option_exports_neck_features(link_checkpoint, data, capsys):
    run_export(link_checkpoint("coco"), "model.onnx", "--backbone-and-neck")
    assert "backbone and neck" in capsys.readouterr().out
    file = next((data["coco"] / "val2017").iterdir())
    Image.open(file).resize((200, 90)).save("photo.png")  # so that it is resized and padded
    trained = load_trained("model.pth", device="cpu")
    with trained.scope():
        steps = [step for step in trained.pipeline if step["type"] != "LoadAnnotations"]
        sample = Compose(steps)(dict(img_path="photo.png", img_id=0))
    batch = trained.model.data_preprocessor({key: [value] for key, value in sample.items()})["inputs"]
    images = Preprocessing(trained, "model.pth")(Path("photo.png"))
    np.testing.assert_allclose(images, batch, atol=1e-5)
    feature_maps = map(torch.from_numpy, graph.open_session(Path("model.onnx"))(images))
    torch.testing.assert_close(tuple(feature_maps), trained.model.extract_feat(batch), atol=1e-3, rtol=1e-3)


def test_backbone_option_exports_four_feature_maps(link_checkpoint):
    link_checkpoint("imagenet")
    run_export(*get_documented_arguments("backbone.onnx"))
    assert sorted(path.name for path in Path().iterdir()) == ["backbone.onnx", "model.pth"]
    onnx.checker.check_model("backbone.onnx", full_check=True)
    images = torch.randn(2, 3, 50, 70)
    feature_maps = graph.open_session(Path("backbone.onnx"))(images.numpy())
    assert [features.shape[1:] for features in feature_maps] == [
        (32, 13, 18),
        (48, 7, 9),
        (64, 4, 5),
        (96, 2, 3),
    ]
    (last,) = load_trained("model.pth", device="cpu").model.backbone(images)
    torch.testing.assert_close(torch.from_numpy(feature_maps[-1]), last, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("iie", [True, False])
def test_folded_stages_export_with_random_weights(iie, monkeypatch):
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:3])
    # The stages fold the query at d = c, not at all, and at m < d.
    model = randomize_parameters(MLT(**SMALL, compression_ratios=(1, 4, 2, 8), iie=iie)).eval()
    traced = graph.trace(model, torch.zeros(2, 3, 40, 48), get_feature_map_axes(4))
    assert checks.verify_graph(traced, BackboneNetwork(model))[0] < 1e-4
    assert not any(node.op_type.startswith("Scatter") for node in traced.graph.node)


def test_ablation_variants_export(monkeypatch):
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:3])  # full attention is quadratic
    model = MLT(**SMALL, attention="mhsa", ffn="mlp", norm_cfg=dict(type="GN", num_groups=2)).eval()
    traced = graph.trace(model, torch.zeros(2, 3, 40, 48), get_feature_map_axes(4))
    assert checks.verify_graph(traced, BackboneNetwork(model))[0] < 1e-4


def test_int8_agrees_with_float_and_cannot_saturate(link_checkpoint, data, capsys):
    link_checkpoint("imagenet")
    Path("photos").symlink_to(data["imagenet"] / "train")
    run_export(*get_documented_arguments("--int8"), "--min-agreement", 75)
    assert re.search(r"on 24 images\n.* on 8 other images: \d+\.\d%", capsys.readouterr().out)
    trained = load_trained("model.pth", device="cpu")
    images = np.concatenate([*map(Preprocessing(trained, ""), (data["imagenet"] / "val").rglob("*/*"))])
    (logits,) = graph.open_session(Path("model-int8.onnx"))(images)
    expected = trained.model(torch.from_numpy(images)).detach().numpy()
    assert np.linalg.norm(logits - expected) < 0.1 * np.linalg.norm(expected)
    int8_graph = onnx.load("model-int8.onnx").graph
    assert not {"Conv", "Gemm", "Erf", "Gelu"} & {node.op_type for node in int8_graph.node}
    tensors = map(onnx.numpy_helper.to_array, int8_graph.initializer)
    assert 2 * 255 * max(int(abs(tensor).max()) for tensor in tensors if tensor.dtype == np.int8) < 2**15


@pytest.fixture
def existing_file():
    """An output path whose file must be unchanged after the test, with no other file beside it."""
    Path("out").mkdir()
    Path("out/model.onnx").write_text("earlier")
    yield "out/model.onnx"
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [("model.onnx", "earlier")]


@pytest.mark.parametrize(
    ("name", "message"),
    [("cityscapes", "was not written: at .* it differs from torch"), ("ade20k", "adaptive_avg_pool2d")],
)
def test_export_rejects_size_dependent_head(name, message, link_checkpoint, existing_file, monkeypatch):
    monkeypatch.setattr(modules, "_get_replacement", lambda model, module: None)
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:2])
    with pytest.raises(SystemExit, match=f"{message}.*--backbone"):
        run_export(link_checkpoint(name), existing_file, "--overwrite")


def test_export_rejects_low_int8_agreement(link_checkpoint, data, existing_file, monkeypatch):
    def negate_head_weights(traced, batches, float_weights):
        for tensor in (weight for weight in traced.graph.initializer if "head.fc" in weight.name):
            tensor.raw_data = (-onnx.numpy_helper.to_array(tensor)).tobytes()
        return traced

    monkeypatch.setattr(writing, "quantize", negate_head_weights)
    with pytest.raises(SystemExit, match=r"0\.0% \(equal labels\), which is below 90\.0%"):
        run_export(link_checkpoint("imagenet"), existing_file, "--overwrite", "--int8", data["imagenet"])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (dict(model=dict(test_cfg=dict(mode="slide", crop_size=(9, 9), stride=(9, 9)))), "sliding windows"),
        (dict(pipeline=[LOAD_STEP, dict(type="CLAHE"), *SEG_PACK_STEPS]), "cannot describe CLAHE"),
        (
            dict(model=dict(data_preprocessor=dict(test_cfg=dict(size=(9, 9))))),
            "describe SegDataPreProcessor",
        ),
    ],
)
def test_export_rejects_unsupported_config(entries, message):
    def edit_config(config, _):
        get_test_pipeline(config)[:] = entries.get("pipeline", [LOAD_STEP, *SEG_PACK_STEPS])
        config["model"] = Config._merge_a_into_b(entries.get("model", {}), config["model"])

    config_path, checkpoint = write_edited_checkpoint(
        RELEASED_CHECKPOINTS["semantic_segmentation"], edit_config
    )
    with pytest.raises(SystemExit, match=f"{message}.*--config"):
        run_export(checkpoint, "model.onnx", "--config", config_path)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["model.pth"], r"must be named NAME\.onnx"),
        (["model.onnx", "--int8", "nowhere"], "nowhere is not a directory"),
        (["model.onnx", "--int8", "."], "has 0 images"),
    ],
)
def test_export_validates_arguments_before_reading_checkpoint(args, message):
    with pytest.raises(SystemExit, match=message):
        run_export("model.pth", *args)


@pytest.mark.parametrize(
    "task",
    [pytest.param(task, marks=pytest.mark.slow) for task in ("classification", "semantic_segmentation")],
)
def test_grayscale_model_predicts_like_its_checkpoint(task, monkeypatch):
    def convert_to_grayscale(config, state):
        config["model"]["backbone"]["in_channels"] = 1
        get_test_pipeline(config)[0]["color_type"] = "grayscale"
        for section in (config, config["model"]):
            if preprocessor := section.get("data_preprocessor"):
                preprocessor.update(mean=[120.0], std=[60.0])
                preprocessor.update({key: False for key in preprocessor if key.endswith("to_rgb")})
        state[stem_key] = state[stem_key].sum(1, keepdim=True)

    stem_key = f"backbone.{FIRST_KEY}"
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:2])
    _, checkpoint = write_edited_checkpoint(RELEASED_CHECKPOINTS[task], convert_to_grayscale)
    run_export(checkpoint, "model.onnx")
    Image.fromarray(generate_noise_image(4, 5)).resize((131, 75)).save("photo.png")
    actual, expected = (Predictor(file, device="cpu")("photo.png") for file in ("model.onnx", checkpoint))
    if task == "classification":
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-6)
    else:
        assert len(np.unique(expected.labels)) > 1
        np.testing.assert_array_equal(actual.labels, expected.labels)


def test_export_rejects_other_channel_counts():
    trained = SimpleNamespace(cfg=Config(dict(model=dict(backbone=dict(in_channels=4)))))
    with pytest.raises(UsageError, match=r"rgba\.pth has in_channels=4"):
        Preprocessing(trained, "rgba.pth")


def test_export_names_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SystemExit, match="pip install onnxruntime"):
        run_export("model.pth", "model.onnx")


def test_agreement_compares_pixels_or_feature_maps():
    actual, expected = np.array([[[[2, 1]], [[0, 0]]], [[[1, -1]], [[0, 0]]]], np.float32)[:, None]
    arguments = (lambda _: [actual], lambda _: [expected], [None])
    for out_channels, agreement in ((2, 0.5), (1, 0.75)):
        model = SimpleNamespace(out_channels=out_channels, decode_head=SimpleNamespace(threshold=0.6))
        assert checks.compute_mean_agreement(*arguments, SegmentorNetwork(model)) == agreement
    assert checks.compute_mean_agreement(*arguments, BackboneNetwork(None)) == 0


@pytest.mark.parametrize(
    ("name", "task"),
    [
        pytest.param("instance_segmentation", "detection", marks=pytest.mark.slow),
        ("semantic_segmentation", "segmentation"),
    ],
)
def test_released_checkpoint_exports(name, task, monkeypatch):
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:2])
    run_export(RELEASED_CHECKPOINTS[name], "model.onnx")
    assert {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}["task"] == f'"{task}"'
    image = Image.fromarray(generate_noise_image(4, 5)).resize((131, 75))
    actual, expected = (
        Predictor(path, device="cpu")(image) for path in ("model.onnx", RELEASED_CHECKPOINTS[name])
    )
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_array_equal(actual.label_map(), expected.label_map())


def test_int8_export_reports_agreement(monkeypatch, capsys):
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:2])
    Path("photos").mkdir()
    for seed in range(4):
        Image.fromarray(generate_noise_image(32, 32, seed)).save(f"photos/{seed}.png")
    run_export(TINY_CLASSIFIER, "model.onnx", "--int8", "photos", "--min-agreement", 0)
    assert re.search(r"on 3 images\n.* on 1 other image: .*\(equal labels\)", capsys.readouterr().out)
    assert "QLinearConv" in {node.op_type for node in onnx.load("model.onnx").graph.node}
