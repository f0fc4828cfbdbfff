import copy
import pickle
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from mmengine import Config
from mmengine.dataset import Compose
from mmengine.registry import MODELS, init_default_scope
from PIL import Image
from timm.models import group_parameters
from timm.optim import create_optimizer_v2
from torch.testing import assert_close

import mlt_mm.timm  # noqa: F401
from mlt_mm import MLT
from mlt_mm.apis.publish import publish
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import format_config, read_stored_config

from .checkpoint.test_reading import Payload
from .helpers import (
    RECIPES,
    ROOT,
    SMALL,
    TINY,
    get_last_checkpoint_path,
    run_program,
    run_train,
    write_config,
)

RELEASED_CHECKPOINT = ROOT / "tests/released/format_1.pth"
IMAGES = torch.randn(2, 3, 40, 56, generator=torch.Generator().manual_seed(0))
FIRST_WEIGHT_KEY = "backbone.stages.0.embedding.conv1.weight"


def create_small_model(**options):
    return timm.create_model("mlt", **{**SMALL, **options}).eval()


def create_pretrained_model(file, **options):
    return timm.create_model("mlt", pretrained=True, pretrained_cfg_overlay=dict(file=file), **options).eval()


def build_mm_backbone(file, **settings):
    backbone = MLT(**(settings or SMALL), init_cfg=dict(type="Pretrained", checkpoint=file))
    backbone.init_weights()
    return backbone.eval()


def build_mm_classifier(config, state):
    init_default_scope("mmpretrain")
    classifier = MODELS.build(config["model"])
    classifier.load_state_dict(state)
    return classifier.eval()


def compute_gradients(model):
    torch.manual_seed(1)
    model.zero_grad()
    outputs = model.train()(IMAGES)
    sum(output.sin().sum() for output in outputs).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.fixture
def model():
    """A small classifier with perturbed weights and statistics, also saved as timm.pth."""
    model = create_small_model(num_classes=5)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 10)
    torch.save(model.state_dict(), "timm.pth")
    return model


WITHOUT_MM = """
import sys
sys.modules.update(dict.fromkeys(["mmengine", "mmcv", "mmpretrain", "mmdet", "mmseg"]))
{examples}
images, settings, files = torch.load("job.pth")
logits = []
for file in files:
    variants = [dict(pretrained=True, pretrained_cfg_overlay=dict(file=file))]
    variants.append(dict(checkpoint_path=file, num_classes=4, **settings))
    logits += [timm.create_model("mlt", **options).eval()(images) for options in variants]
errors = []
for file in ("unsafe.pth", "scheme://file.pth"):
    try:
        load_backbone(trunk, file)
    except ValueError as error:
        errors.append(str(error))
torch.save((logits, errors), "results.pth")
"""


@pytest.mark.slow
def test_docs_examples_run_without_mm_and_match_mmpretrain_logits(data):
    config = write_config(
        TINY, custom_hooks=[dict(type="EMAHook", momentum=0.3)], train_cfg=dict(max_epochs=1)
    )
    run_train(config, "--data-root", data["imagenet"], "--work-dir", "run")
    checkpoint = read_checkpoint(shutil.copy(get_last_checkpoint_path(Path("run")), "classifier.pth"))
    averaged = checkpoint["state_dict"]
    assert not averaged[FIRST_WEIGHT_KEY].equal(checkpoint["ema_state_dict"][f"module.{FIRST_WEIGHT_KEY}"])
    stored = read_stored_config(checkpoint, "")
    settings = {key: stored["model"]["backbone"][key] for key in ("arch", "pool_sizes", "compression_ratios")}
    files = ["classifier.pth", str(publish("classifier.pth", Path("published")).weights)]
    torch.save((IMAGES, settings, files), "job.pth")
    torch.save({**checkpoint, "x": Payload()}, "unsafe.pth")

    section = (ROOT / "docs/backbone.md").read_text().partition("\n## Use MLT with timm\n")[2]
    examples = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert len(examples) == 4
    if not find_spec("segmentation_models_pytorch"):
        examples = [example for example in examples if "smp" not in example]
    result = run_program(sys.executable, "-c", WITHOUT_MM.format(examples="\n".join(examples)))
    assert result.stdout.strip() in checkpoint["meta"]["dataset_meta"]["classes"]
    logits, (unsafe_error, remote_error) = torch.load("results.pth")
    assert_close(logits, [build_mm_classifier(stored, averaged)(IMAGES)] * 4)
    assert "unsafe.pth was not opened" in unsafe_error and not Path("ran").exists()
    assert "Download the file" in remote_error


def test_default_model_matches_imagenet_config():
    recipe = Config.fromfile(RECIPES["imagenet"])
    model = timm.create_model("mlt", device="meta")
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(13.99e6, abs=5e3)
    names = ["mlt", "mlt_large", "mlt_small", "mlt_tiny"]
    assert timm.list_models("mlt*") == names and not timm.list_models("mlt*", pretrained=True)
    assert timm.list_models(module="timm") == names
    cfg = model.pretrained_cfg
    assert model.get_submodule(cfg["classifier"]) is model.get_classifier()
    assert model.get_submodule(cfg["first_conv"]).in_channels == 3
    assert (
        create_small_model().forward_features(torch.zeros(1, *cfg["input_size"])).shape[2:]
        == cfg["pool_size"]
    )

    image = Image.fromarray(np.random.RandomState(0).randint(256, size=(300, 375, 3), dtype=np.uint8))
    image.save("image.png")
    init_default_scope("mmpretrain")
    packed = Compose(recipe.test_dataloader.dataset.pipeline)(dict(img_path="image.png"))
    preprocessor = MODELS.build(dict(type="ClsDataPreprocessor", **recipe.data_preprocessor))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_close(transform(image), preprocessor(dict(inputs=packed["inputs"][None]))["inputs"][0])


def test_gradients_match_mmpretrain_classifier():
    model = create_pretrained_model(RELEASED_CHECKPOINT, drop_path_rate=0.2)
    reference = build_mm_classifier(
        read_stored_config(read_checkpoint(RELEASED_CHECKPOINT), ""), model.state_dict()
    )
    assert_close(compute_gradients(model), compute_gradients(reference), atol=1e-5, rtol=1e-3)


def test_head_supports_pre_logits_no_pooling_and_reset(model):
    features, fc = model.forward_features(IMAGES), model.get_classifier()
    pooled = features.mean((2, 3))
    assert (model.num_features, model.head_hidden_size, features.shape[1]) == (32, 32, 32)
    assert_close(model.forward_head(features, pre_logits=True), pooled)
    assert_close(model(IMAGES), fc(pooled))
    assert_close(
        create_pretrained_model("timm.pth", global_pool="", **SMALL)(IMAGES).mean((2, 3)), fc(pooled)
    )
    assert_close(
        create_pretrained_model("timm.pth", global_pool="", num_classes=0, **SMALL)(IMAGES), features
    )
    dropped = (
        create_pretrained_model("timm.pth", drop_rate=0.5, **SMALL)
        .train()
        .forward_head(features, pre_logits=True)
    )
    assert set((dropped / pooled).round().flatten().tolist()) == {0, 2}
    for pool, expected in {None: pooled, "max": features.amax((2, 3)), "": features}.items():
        model.reset_classifier(0, pool)
        assert_close(model(IMAGES), expected)
    model.double().reset_classifier(7, "catavgmax")
    assert (model.num_classes, model.head_hidden_size, model(IMAGES.double()).shape) == (7, 64, (2, 7))


def test_forward_intermediates_matches_backbone(model):
    feature_maps, features = list(build_mm_backbone("timm.pth")(IMAGES)), model.forward_features(IMAGES)
    assert_close(model.forward_intermediates(IMAGES), (features, feature_maps), check_stride=True)
    assert_close(model.forward_intermediates(IMAGES, 2, norm=True), (features, [feature_maps[2], features]))
    assert_close(model.forward_intermediates(IMAGES, [1, 0]), (features, [feature_maps[1], feature_maps[0]]))
    assert_close(
        model.forward_intermediates(IMAGES, [-3], norm=True, stop_early=True),
        (feature_maps[1], [feature_maps[1]]),
    )
    assert model.prune_intermediate_layers([0, -2]) == [0, 2]
    assert_close(model(IMAGES), feature_maps[2])
    assert model.num_features == 24 and None not in compute_gradients(model).values()


@pytest.mark.parametrize("feature_cls", [None, "getter", "hook", "fx"])
def test_features_only_matches_feature_info(feature_cls, model):
    encoder = create_pretrained_model(
        "timm.pth", features_only=True, out_indices=(0, 2), feature_cls=feature_cls, **SMALL
    )
    assert (encoder.feature_info.channels(), encoder.feature_info.reduction()) == ([8, 24], [4, 16])
    assert_close(encoder(IMAGES), list(build_mm_backbone("timm.pth")(IMAGES)[::2]))


@pytest.mark.parametrize("features_only", [False, True])
def test_grad_checkpointing_recomputes_blocks_with_same_gradients(features_only):
    model, forward_calls = create_small_model(features_only=features_only, drop_path_rate=0.5), []
    block = next(module for name, module in model.named_modules() if name.endswith("blocks.1"))
    block.register_forward_pre_hook(lambda *_: forward_calls.append(1))
    expected = compute_gradients(model)
    model.set_grad_checkpointing()
    assert_close(compute_gradients(model), expected)
    assert len(forward_calls) == 1 + 2 and None not in expected.values()


def test_layer_decay_scales_each_block(model):
    groups = create_optimizer_v2(model, "adamw", lr=1, weight_decay=0.05, layer_decay=0.5).param_groups
    scales = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    parts = ["0.embedding", "0.position", "0.blocks.0", "0.blocks.1", "1", "2", "3"]
    modules = [*map(model.backbone.stages.get_submodule, parts), model.neck, model.head]
    actual = [{scales[parameter] for parameter in module.parameters()} for module in modules]
    assert actual == [{0.5**depth} for depth in (6, 5, 5, 4, 3, 2, 1, 1, 0)]
    encoder = create_small_model(features_only=True)
    assert len(group_parameters(encoder, encoder.group_matcher(coarse=True))) == 1 + 4


def test_copy_trace_and_hub_directory_preserve_outputs():
    model = create_pretrained_model(RELEASED_CHECKPOINT)
    timm.models.save_for_hf(model, "hub", safe_serialization=True)
    copies = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.jit.trace(model, IMAGES[:1, :, :32], check_trace=False),
        timm.create_model("local-dir:hub", pretrained=True).eval(),
    ]
    assert_close([other(IMAGES) for other in copies], [model(IMAGES)] * 4)
    assert "state_dict" not in model.pretrained_cfg


def test_meta_device_model_works_after_load_or_init(model):
    with torch.device("meta"):
        assigned = create_small_model(num_classes=5)
    assigned.load_state_dict(model.state_dict(), assign=True)
    loaded, initialized = (
        create_small_model(num_classes=5, device="meta").to_empty(device="cpu") for _ in range(2)
    )
    for tensor in (*loaded.buffers(), *initialized.buffers(), *initialized.parameters()):
        tensor.data.fill_(99)
    loaded.load_state_dict(model.state_dict())
    assert_close([assigned(IMAGES), loaded(IMAGES)], [model(IMAGES)] * 2)
    initialized.init_weights()
    fresh = create_small_model(num_classes=5)
    assert_close(list(initialized.buffers()), list(fresh.buffers()))
    stds = [torch.cat([p.flatten() for p in other.parameters()]).std() for other in (initialized, fresh)]
    assert_close(*stds, rtol=0.03, atol=0)


def test_pretrained_weights_adapt_to_in_chans_and_num_classes(model):
    gray = IMAGES[:, :1]
    adapted = create_pretrained_model("timm.pth", in_chans=1, num_classes=3, **SMALL)
    assert_close(
        adapted.forward_features(gray), model.forward_features(gray.expand_as(IMAGES)), atol=1e-4, rtol=0
    )
    assert adapted(gray).shape == (2, 3)
    torch.save(dict(state_dict=model.state_dict(), state_dict_ema=adapted.state_dict()), "gray.pth")
    assert_close(create_pretrained_model("gray.pth", **SMALL)(gray), adapted(gray))


@pytest.mark.parametrize("prefix", ["", "backbone.", "encoder.model.model.backbone."])
def test_backbone_loads_from_other_model_without_its_head(prefix, model):
    state = {prefix + key: value for key, value in model.backbone.state_dict().items()}
    head = {f"head.{key}": value for key, value in model.head.state_dict().items()}  # with no neck before it
    torch.save(dict(state_dict=state | (head if prefix else {})), "other.pth")
    feature_maps = list(model.backbone(IMAGES))
    for headless in (
        create_pretrained_model("other.pth", **SMALL),
        create_small_model(checkpoint_path="other.pth", num_classes=0),
    ):
        assert headless.num_classes == 0
        assert_close(headless.forward_intermediates(IMAGES, intermediates_only=True), feature_maps)
    assert_close(
        create_small_model(checkpoint_path="other.pth", features_only=True, out_indices=(1,))(IMAGES),
        feature_maps[1:2],
    )
    with pytest.raises(ValueError, match=r"without the classifier's neck and head\. Pass num_classes=0"):
        create_small_model(checkpoint_path="other.pth", num_classes=5)
    missing = create_small_model(num_classes=5).load_state_dict(state, strict=False).missing_keys
    assert {key.split(".")[0] for key in missing} == {"neck", "head"}


def test_stored_config_supplies_settings_and_preprocessing():
    settings = dict(SMALL, attention="mhsa", compression_ratios=(2, 2, 2, 2))
    settings["norm_cfg"] = dict(type="GN", num_groups=2, eps=0.1)
    backbone = MLT(**settings).eval()
    pipeline = [dict(type="ResizeEdge", scale=80), dict(type="CenterCrop", crop_size=64)]
    config = dict(
        model=dict(backbone=dict(type="MLT", **settings)),
        data_preprocessor=dict(mean=[51, 102, 153], std=[255] * 3),
        test_dataloader=dict(dataset=dict(pipeline=pipeline)),
    )
    torch.save(dict(state_dict=backbone.state_dict(), meta=dict(cfg=format_config(config))), "own.pth")
    with pytest.warns(UserWarning, match="BGR"):
        encoder = create_pretrained_model(publish("own.pth", Path("own")).weights, features_only=True)
    assert_close(encoder(IMAGES), list(backbone(IMAGES)))
    actual = timm.data.resolve_model_data_config(encoder)
    assert (actual["mean"], actual["input_size"], actual["crop_pct"]) == ((0.2, 0.4, 0.6), (3, 64, 64), 0.8)


@pytest.mark.parametrize("options", [dict(num_classes=3), dict(features_only=True)])
def test_create_model_rejects_missing_backbone_tensor(options, model):
    state = model.state_dict()
    del state["backbone.stages.2.blocks.0.norm1.bias"]
    torch.save(state, "incomplete.pth")
    with pytest.raises(ValueError, match=r"incomplete\.pth do not match this model:\n  1 missing"):
        create_pretrained_model("incomplete.pth", **options, **SMALL)
    with pytest.raises(ValueError, match="1 missing"):
        create_small_model(checkpoint_path="incomplete.pth", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(pretrained=True), r"No pretrained weights are published.*file=FILE"),
        (dict(pretrained=True, pretrained_cfg_overlay=dict(file="none.pth")), "no checkpoint file at none"),
        (dict(output_stride=16), "output_stride must be 32"),
        (dict(scriptable=True), "use torch.jit.trace"),
        (dict(features_only=True, feature_cls="dict"), "feature_cls must be"),
        (dict(features_only=True, out_indices=()), "at least one stage"),
        (dict(in_chans=0), "in_chans must be"),
        (dict(num_classes=-1), "num_classes must be"),
        (dict(drop_path_rate=1.0), "drop_path_rate must be"),
    ],
)
def test_create_model_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        create_small_model(**options)


def test_create_model_warns_about_unused_file():
    with pytest.warns(UserWarning, match="not loaded without pretrained=True"):
        create_small_model(pretrained_cfg_overlay=dict(file=RELEASED_CHECKPOINT))


def test_smp_encoder_trains_and_loads_into_mm_backbone(model):
    smp = pytest.importorskip("segmentation_models_pytorch")
    weights = dict(encoder_weights=True, pretrained_cfg_overlay=dict(file="timm.pth"))
    segmentor = smp.Unet("tu-mlt", decoder_channels=(8,) * 5, classes=2, **weights, **SMALL)
    assert_close(segmentor.eval().encoder(IMAGES)[2:], list(model.backbone(IMAGES)))
    assert None not in compute_gradients(segmentor).values()
    torch.optim.SGD(segmentor.parameters(), lr=0.01).step()
    torch.save(segmentor.state_dict(), "smp.pth")
    trained = list(build_mm_backbone("smp.pth")(IMAGES))
    assert_close(segmentor.eval().encoder(IMAGES)[2:], trained)
    assert not trained[0].allclose(model.backbone(IMAGES)[0])
