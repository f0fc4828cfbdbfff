"""--arch, the channels that follow the backbone, subclasses of MLT, and partial loading."""

from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS

from mlt_mm import MLT, config_path
from mlt_mm.apis import test_model
from mlt_mm.config.loading import read_config
from mlt_mm.engine.arch import adapt_to_mlt_channels, set_arch, set_input_channels
from mlt_mm.nn.spec import ARCHS
from mlt_mm.utils.config_tree import as_list
from mlt_mm.utils.errors import UsageError
from mlt_mm.weights import FIRST_KEY, load_backbone

from ..distill.teachers import save_timm_teacher
from ..helpers import (
    ROOT,
    SMALL,
    TINY,
    build_training_config,
    read_last_checkpoint,
    run_train,
    write_config,
)
from ..reference import randomize_parameters
from ..templates.layouts import STUFF, TEMPLATES, write_class_directories, write_image_mask_pairs

TINY_WIDTHS = list(ARCHS["tiny"]["widths"])
RECIPES = sorted(
    path.stem
    for pattern in ("imagenet/mlt_*", "coco/*_mlt_*", "ade20k/*_mlt_*", "cityscapes/*_mlt_*", "more/*_mlt_*")
    for path in (ROOT / "configs").glob(f"{pattern}.py")
)
NO_WORKERS = {f"{split}_dataloader": dict(num_workers=0) for split in ("train", "val", "test")}


@MODELS.register_module(force=True)
class DoubledMLT(MLT):
    """Has one more parameter, and twice the output channels."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return tuple(torch.cat([output, self.gain * output], 1) for output in super().forward(x))


@MODELS.register_module(force=True)
class StageSelectingNeck(torch.nn.Module):
    """Reads the pooled feature maps `stages`: separately if `in_channels` is a list, else concatenated."""

    def __init__(self, in_channels, stages):
        super().__init__()
        self.stages = stages
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, 2) for width in as_list(in_channels))

    def forward(self, feature_maps):
        inputs = [feature_maps[stage].mean((2, 3)) for stage in self.stages]
        inputs = [torch.cat(inputs, 1)] if len(self.layers) == 1 else inputs
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]


def save_backbone(path="weights.pth", **settings):
    state = randomize_parameters(MLT(**settings)).state_dict()
    torch.save(state, path)
    return state


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_recipe_consumes_feature_maps_of_other_size(name):
    cfg = read_config(config_path(name))[0]
    unchanged = cfg.model.to_dict()
    adapt_to_mlt_channels(cfg)
    assert cfg.model.to_dict() == unchanged
    set_arch(cfg, "tiny")
    adapt_to_mlt_channels(cfg)
    channels = [TINY_WIDTHS[index] for index in cfg.model.backbone.get("out_indices", range(4))]
    consumers = ["neck", "head"] if "neck" in cfg.model else ["decode_head", "auxiliary_head"]
    for module in filter(None, map(cfg.model.get, consumers)):
        is_single = isinstance(module.in_channels, int)
        assert module.in_channels == (channels[module.get("in_index", -1)] if is_single else channels)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (dict(neck=[dict(in_channels=[1] * 4), dict(in_channels=1)]), {"neck": [[8, 16, 24, 32], 1]}),
        (dict(neck=dict(in_channels=1), head=dict(in_channels=1)), {"neck": [32], "head": [1]}),
        (dict(neck=dict(type="GlobalAveragePooling"), head=dict(in_channels=1)), {"head": [32]}),
        (dict(decode_head=dict(in_channels=[1, 1], in_index=[3, 1])), {"decode_head": [[32, 16]]}),
        (dict(auxiliary_head=[dict(in_channels=32, in_index=2)]), {"auxiliary_head": [24]}),
        (dict(neck=dict(type="MLTClsNeck", in_channels=8)), {"neck": [32]}),
        (dict(neck=dict(type="LinearNeck", in_channels=32 * 49)), {"neck": [32 * 49]}),
        (dict(neck=dict(type="YOLOV3Neck", in_channels=[1] * 4)), {"neck": [[32, 24, 16, 8]]}),
    ],
)
def test_channel_adaptation_changes_only_direct_consumers(model, expected):
    cfg = Config(dict(model=model))
    set_input_channels(cfg, [8, 16, 24, 32])
    for key, values in expected.items():
        modules = cfg.model[key] if isinstance(cfg.model[key], list) else [cfg.model[key]]
        assert [module.in_channels for module in modules] == values


@pytest.mark.parametrize(
    ("arch", "stages", "stated", "expected"),
    [
        ("base", [2, 3], 1536, 1536),
        ("base", [3, 2, 1, 0], [1024, 512, 256, 128], [1024, 512, 256, 128]),
        ("tiny", [3, 3], 1024, 1024),
        ("tiny", [1], 128, 128),
        ("tiny", [1], 256, 128),
        ("tiny", [3], 2048, 512),
        ("tiny", [3, 1], [1024, 256], [512, 128]),
        ("tiny", [2, 3], 1536, 1536),  # no candidate runs, so the model reports the stated value
    ],
)
def test_custom_neck_changes_only_if_stated_channels_fail(arch, stages, stated, expected):
    neck = dict(type="StageSelectingNeck", in_channels=stated, stages=stages)
    cfg = Config(dict(model=dict(backbone=dict(type="MLT", arch=arch), neck=neck)))
    adapt_to_mlt_channels(cfg)
    assert cfg.model.neck.in_channels == expected


def test_custom_model_keeps_stated_channels():
    class SiameseModel(torch.nn.Module):
        """Would concatenate the feature maps of two images."""

    neck = dict(type="MLTClsNeck", in_channels=2048)
    cfg = Config(dict(model=dict(type=SiameseModel, backbone=dict(type="MLT"), neck=neck)))
    adapt_to_mlt_channels(cfg)
    assert cfg.model.neck.in_channels == 2048


def test_channels_follow_cfg_options(data):
    options = ["--cfg-options", "model.backbone.arch.widths=[8,8,16,40]"]
    cfg = build_training_config(TINY, "--data-root", data["imagenet"], *options)
    assert cfg.model.neck.in_channels == cfg.model.head.in_channels == 40


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TINY, "--arch", "tiny", "--cfg-options", "model.backbone.arch=small"], "--arch would replace"),
        ([TINY, "--arch", "tiny", "--cfg-options", "model.neck.in_channels=7"], "width sets it to 512"),
        ([TEMPLATES["imagenet"], "--arch", "tiny", "--backbone", "resnet18"], "--backbone replaces"),
        (["imagenette_resnet18", "--arch", "tiny"], "this config's backbone is ResNet"),
        (
            [TINY, "--cfg-options", "model.backbone.in_channels=4"],
            "in_channels is 4, and .*mean has 3 values",
        ),
        ([TINY, "--partial-load"], "no effect without --pretrained FILE"),
        (["imagenette_resnet18", "--partial-load"], "the backbone is neither"),
    ],
)
def test_options_reject_conflicts(arguments, message, data):
    with pytest.raises(UsageError, match=message):
        build_training_config(*arguments, "--data-root", data["imagenet"])


@pytest.mark.slow
def test_arch_is_distilled_resumed_and_tested(data):
    save_timm_teacher("cnn")
    config = write_config(TEMPLATES["ade20k"], **NO_WORKERS)
    root = write_image_mask_pairs(data)
    job = [config, "--data-root", root, "--work-dir", "run", "--image-size", 64, "--epochs", 1]
    job += ["--batch-size", 16, "--classes", *STUFF]
    run_train(*job, "--arch", "tiny", "--pretrained", "distill", "--teacher", "teacher", "--distill-steps", 2)
    for work_dir in ("run/distill", "run"):
        assert len(read_last_checkpoint(work_dir)["state_dict"][f"backbone.{FIRST_KEY}"]) == 32
    resumed = build_training_config(*job, "--resume")
    assert (resumed.model.backbone.arch, resumed.model.neck.in_channels) == ("tiny", TINY_WIDTHS)
    assert test_model(config, "run", data_root=root) == test_model("run")
    with pytest.raises(UsageError, match=r"arch='tiny' \(--arch tiny\), and this model has arch='small'"):
        test_model(config, "run", data_root=root, arch="small")


@pytest.mark.parametrize("partial", [False, True])
def test_weights_of_other_size_name_their_arch(partial):
    save_backbone(arch="tiny")
    with pytest.raises(
        UsageError, match=r"arch='tiny' \(--arch tiny\), and this model has arch=\{'widths"
    ) as error:
        load_backbone(MLT(**SMALL), "weights.pth", partial=partial)
    assert "--partial-load" not in str(error.value)


def test_partial_load_lists_exactly_the_unloaded_layers():
    stored = save_backbone(**SMALL)
    settings = dict(**SMALL, attention=["shsa", "mhsa", "shsa", "shsa"], mlp_ratio=(4, 4, 4, 2))
    model = DoubledMLT(**settings, partial_load=True)
    initial = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(UsageError, match="--partial-load"):
        MLT(**settings).load_pretrained("weights.pth")
    modules = "stages.1.blocks.0.attention, stages.3.blocks.0.ffn"
    assert model.load_pretrained("weights.pth").splitlines()[1:] == [
        f"  Randomly initialized: gain, {modules}",
        f"  Unused in the file: {modules}",
    ]
    for key, value in model.state_dict().items():
        assert torch.equal(
            value, (initial if key.startswith(("gain", *modules.split(", "))) else stored)[key]
        )


@pytest.mark.parametrize("in_channels", [1, 2, 3, 4, 7])
def test_partial_load_adapts_stem_as_timm_does(in_channels):
    adapt_input_conv = pytest.importorskip("timm.models").adapt_input_conv
    expected = adapt_input_conv(in_channels, save_backbone(**SMALL)[FIRST_KEY])
    model = MLT(**SMALL, in_channels=in_channels)
    message = load_backbone(model, "weights.pth", partial=True)
    torch.testing.assert_close(model.state_dict()[FIRST_KEY], expected)
    assert "Randomly" not in message
    assert ("Adapted from 3" in message) == (in_channels != 3)


def test_partial_load_rejects_frozen_random_layers():
    save_backbone(**SMALL)
    settings = dict(**SMALL, ffn=["cim", "mlp", "cim", "cim"], partial_load=True)
    MLT(**settings, frozen_stages=1).load_pretrained("weights.pth")
    with pytest.raises(UsageError, match=r"frozen_stages=2 would keep stages\.1\.blocks\.0\.ffn at random"):
        MLT(**settings, frozen_stages=2).load_pretrained("weights.pth")


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [["--pretrained", "weights.pth"], ["--cfg-options", "load_from=weights.pth"]]
)
def test_subclass_trains_from_pretrained_weights(source, data):
    backbone = dict(type="DoubledMLT", **SMALL, compression_ratios=(1, 2, 4, 8))
    stored = {f"backbone.{key}": value for key, value in save_backbone(**SMALL).items()}
    torch.save(stored, "weights.pth")
    config = write_config(
        TINY,
        model=dict(backbone=dict(backbone, mlp_ratio=(4, 4, 4, 2))),
        optim_wrapper=dict(optimizer=dict(lr=0.0)),
    )
    job = [config, "--data-root", data["imagenet"], "--work-dir", "run", "--epochs", 1, *source]
    with pytest.raises(SystemExit, match=r"(?s)1 missing, such as gain.*--partial-load"):
        run_train(*job)
    run_train(*job, "--partial-load")
    state = read_last_checkpoint("run")["state_dict"]
    assert state["head.fc.weight"].shape[1] == 2 * SMALL["arch"]["widths"][-1]
    assert torch.equal(state[f"backbone.{FIRST_KEY}"], stored[f"backbone.{FIRST_KEY}"])
    assert not state["backbone.stages.3.blocks.0.ffn.point.reduce.bias"].any()
    logs = "".join(path.read_text() for path in Path("run").glob("*/*.log"))
    assert "Randomly initialized: gain, stages.3.blocks.0.ffn\n" in logs


@pytest.mark.slow
def test_variant_example_trains_predicts_and_exports(data, monkeypatch):
    pytest.importorskip("onnxruntime")
    from mlt_mm.cli import export
    from mlt_mm.predict import Predictor

    monkeypatch.syspath_prepend(ROOT / "examples/variant")
    save_backbone(arch="tiny")
    root, config = write_class_directories(data), "run/gated_mlt.py"
    job = [ROOT / "examples/variant/gated_mlt.py", "--data-root", root, "--work-dir", "run", "--epochs", 1]
    job += ["--image-size", 64, "--batch-size", 16, "--pretrained", "weights.pth", "--partial-load"]
    run_train(*job, "--cfg-options", *(f"{loader}.num_workers=0" for loader in NO_WORKERS))
    with pytest.raises(UsageError, match="--config"):
        Predictor("run")
    predictor = Predictor("run", config=config)
    assert type(predictor.trained.model.backbone.stages[3].blocks[0].ffn).__name__ == "GatedFFN"
    export.main(["run", "gated.onnx", "--config", config])
    image = next(path for path in Path(root).rglob("*.*") if path.is_file())
    torch.testing.assert_close(
        Predictor("gated.onnx")(image).scores, predictor(image).scores, atol=1e-4, rtol=0
    )
