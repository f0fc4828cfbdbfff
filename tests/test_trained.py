import sys
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

from mlt_mm.apis.publish import publish
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import format_config, read_stored_config
from mlt_mm.models.neck import MLTClsNeck
from mlt_mm.trained import load_trained
from mlt_mm.utils.errors import UsageError

from .helpers import ROOT

RELEASED = ROOT / "tests/released"


def write_edited_checkpoint(edit_checkpoint):
    """Write a released classifier after applying `edit_checkpoint(checkpoint, config)`."""
    checkpoint = read_checkpoint(RELEASED / "format_1.pth")
    config = read_stored_config(checkpoint, "")
    edit_checkpoint(checkpoint, config)
    checkpoint["meta"]["cfg"] = format_config(config)
    torch.save({key: checkpoint[key] for key in checkpoint if key != "message_hub"}, "edited.pth")
    return "edited.pth"


@pytest.mark.parametrize("file", sorted(RELEASED.glob("format_*")), ids=lambda file: file.name)
def test_load_trained_restores_released_files(file):
    stored, trained = read_checkpoint(file), load_trained(file, device="cpu")
    torch.testing.assert_close(trained.model.state_dict(), stored["state_dict"], rtol=0, atol=0)
    assert not any(module.training for module in trained.model.modules())
    assert trained.classes == tuple(stored["meta"]["dataset_meta"]["classes"])
    assert len(set(trained.palette)) == len(trained.classes)
    assert trained.model.data_preprocessor.to_rgb
    assert DefaultScope.get_current_instance() is None


def test_load_trained_uses_ema_without_sync_bn_or_pretrained_file():
    def edit_checkpoint(checkpoint, config):
        checkpoint["state_dict_ema"] = {key: value + 1 for key, value in checkpoint["state_dict"].items()}
        config["model"]["backbone"].update(
            norm_cfg=dict(type="SyncBN"), init_cfg=dict(type="Pretrained", checkpoint="/gone/weights.pth")
        )

    model = load_trained(write_edited_checkpoint(edit_checkpoint), device="cpu").model
    torch.testing.assert_close(model.state_dict(), read_checkpoint("edited.pth")["state_dict_ema"])
    assert not any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules())


def create_conv_config(padding_mode):
    return dict(
        type="ConvModule",
        in_channels=1,
        out_channels=1,
        kernel_size=1,
        padding="x",
        padding_mode=padding_mode,
    )


@pytest.mark.parametrize(
    "component_config",
    [
        dict(type="os.mkdir", path="ran"),
        dict(type="untrusted"),
        dict(type="untrusted", in_pipeline=True),
        dict(type="CenterCrop", crop_size=8, pad_cfg=dict(type="untrusted"), in_pipeline=True),
        dict(type="untrusted.Neck"),
        dict(type="mlt_mm.data.files.os.mkdir", path="ran"),
        dict(type="mlt_mm.data.files.Path"),
        dict(type="GlobalAveragePooling", _scope_="untrusted"),
        dict(type="TIMMBackbone", model_name="none"),
        dict(type="mmdet.BertModel", name=None),
        dict(type="torchvision/ConvertImageDtype", dtype="os.mkdir('ran')", in_pipeline=True),
        dict(type="mmseg.CrossEntropyLoss", class_weight="weights.pkl"),
        dict(type="GlobalAveragePooling", nms=dict(type="exit")),
        create_conv_config("os.mkdir"),
        create_conv_config("untrusted"),
    ],
    ids=lambda component_config: component_config.get("padding_mode") or component_config["type"],
)
def test_stored_config_cannot_run_code(component_config, monkeypatch):
    Path("untrusted.py").write_text("import os; os.mkdir('ran')")
    monkeypatch.syspath_prepend(Path.cwd())

    def edit_checkpoint(_, config):
        config["custom_imports"] = dict(imports=["untrusted"])
        component = dict(component_config)
        if component.pop("in_pipeline", False):
            config["test_dataloader"]["dataset"]["pipeline"].insert(1, component)
        else:
            config["model"]["neck"] = component

    with pytest.raises(UsageError, match=r"(?s)stored in edited\.pth.*--config"):
        load_trained(write_edited_checkpoint(edit_checkpoint))
    assert not Path("ran").exists()
    assert "untrusted" not in sys.modules


def test_user_config_allows_custom_components(monkeypatch):
    Path("own_neck.py").write_text(
        "import mlt_mm.models.neck\nclass Neck(mlt_mm.models.neck.MLTClsNeck): pass"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    file = write_edited_checkpoint(lambda _, config: config["model"]["neck"].update(type="own_neck.Neck"))
    Path("own.py").write_text(read_checkpoint(file)["meta"]["cfg"])
    with pytest.raises(UsageError, match=r"type='own_neck\.Neck'"):
        load_trained(file)
    assert type(load_trained(file, "own.py").model.neck).__module__ == "own_neck"


@pytest.mark.parametrize("activation", ["GELU", "ReLU"])
def test_user_config_warns_about_other_activation(activation, monkeypatch):
    messages = []
    monkeypatch.setattr("mlt_mm.trained.print_log", lambda message, *_: messages.append(message))
    file = RELEASED / "format_1.pth"
    cfg = Config(read_stored_config(read_checkpoint(file), ""))
    cfg.model.backbone.act_cfg = dict(type=activation)
    load_trained(file, cfg, "cpu")
    assert ["backbone.act_cfg" in message for message in messages] == [True] * (activation == "ReLU")


def test_custom_module_keeps_seeded_tensors_outside_state_dict():
    class SeededNeck(MLTClsNeck):
        def __init__(self, in_channels):
            super().__init__(in_channels)
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                self.register_buffer("projection", torch.nn.Linear(4, 4).weight.detach(), persistent=False)
                self.register_buffer("offsets", torch.randn(4), persistent=False)

    file = RELEASED / "format_1.pth"
    cfg = Config(read_stored_config(read_checkpoint(file), ""))
    cfg.model.neck.type = SeededNeck
    neck = load_trained(file, cfg, "cpu").model.neck
    torch.testing.assert_close(
        dict(neck.named_buffers()), dict(SeededNeck(16).named_buffers()), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("edit_checkpoint", "message"),
    [
        (lambda file, _: file["state_dict"].pop("head.fc.bias"), "1 missing, such as head.fc.bias"),
        (lambda file, _: file["state_dict"]["head.fc.bias"].fill_(torch.nan), "NaN in head.fc.bias"),
        (lambda _, config: config.clear(), "without its config"),
        (lambda _, config: config.update(default_scope="mmpose"), "default_scope='mmpose'"),
        (lambda _, config: config.update(data_template={}), "A template does not know"),
    ],
)
def test_load_trained_rejects_invalid_checkpoint(edit_checkpoint, message):
    with pytest.raises(UsageError, match=message):
        load_trained(write_edited_checkpoint(edit_checkpoint))


def test_load_trained_rejects_backbone_only_file_and_missing_device():
    backbone = publish(str(RELEASED / "format_1.pth"), Path("mlt"), backbone=True).weights
    with pytest.raises(UsageError, match="contains only a backbone"):
        load_trained(backbone)
    with pytest.raises(UsageError, match="device cuda:99 cannot be used"):
        load_trained(RELEASED / "format_1.pth", device="cuda:99")
