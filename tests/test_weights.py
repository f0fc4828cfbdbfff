from pathlib import Path

import pytest
import torch
from mmengine.model import BaseModule
from safetensors.torch import save_file

from mlt_mm import MLT

from .helpers import SMALL
from .reference import randomize_parameters


def build_pretrained_backbone(file, prefix=None, **settings):
    model = MLT(init_cfg=dict(type="Pretrained", checkpoint=file, prefix=prefix), **{**SMALL, **settings})
    model.init_weights()
    return model


def add_key_prefix(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


@pytest.mark.parametrize(
    ("stored_prefix", "prefix"),
    [("", None), ("backbone.", None), ("backbone.", "backbone"), ("module.backbone.", "backbone.")],
)
@pytest.mark.parametrize("nested", [True, False])
def test_pretrained_init_finds_backbone_prefix(stored_prefix, prefix, nested):
    source = randomize_parameters(MLT(**SMALL))
    state = add_key_prefix(stored_prefix, source) | (
        {"head.fc.weight": torch.ones(1)} if stored_prefix else {}
    )
    torch.save({"state_dict": state} if nested else state, "w.pth")
    torch.testing.assert_close(build_pretrained_backbone("w.pth", prefix).state_dict(), source.state_dict())


def test_pretrained_init_overrides_parent_init():
    source = randomize_parameters(MLT(**SMALL))
    torch.save(source.state_dict(), "w.pth")
    parent = BaseModule(init_cfg=dict(type="Constant", layer=["Linear", "Conv2d", "LayerNorm"], val=3))
    parent.backbone = MLT(init_cfg=dict(type="Pretrained", checkpoint="w.pth"), **SMALL)
    parent.init_weights()
    torch.testing.assert_close(parent.backbone.state_dict(), source.state_dict())


def test_init_cfg_applies_other_initializers():
    model = MLT(init_cfg=[dict(type="Constant", layer="Linear", val=3)], **SMALL)
    model.init_weights()
    assert (model.stages[1].blocks[0].attention.q.weight == 3).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(iie=False), "unexpected, such as stages.0.blocks.0.attention.iie.1.weight"),
        (dict(ffn="mlp"), "missing, such as stages.0.blocks.0.ffn.expand.weight"),
        (
            dict(pool_sizes=((1, 4), (1, 2), (1, 2), (1,))),
            "4 missing.*iie.4.weight.*4 unexpected.*iie.3.weight",
        ),
        (
            dict(in_channels=1),
            r"1 with a different shape.*\(4, 3, 3, 3\) in the file, \(4, 1, 3, 3\) in the model",
        ),
    ],
)
def test_pretrained_init_rejects_other_variant(settings, message):
    torch.save(MLT(**SMALL).state_dict(), "w.pth")
    with pytest.raises(ValueError, match=f"(?s)w.pth do not match.*({message})"):
        build_pretrained_backbone("w.pth", **settings)


def test_pretrained_init_rejects_other_network():
    torch.save({"state_dict": {"backbone.conv1.weight": torch.ones(1)}}, "resnet.pth")
    with pytest.raises(ValueError, match=r"resnet\.pth contains no MLT"):
        build_pretrained_backbone("resnet.pth")


@pytest.mark.parametrize("size_fraction", [0, 0.5])
def test_pretrained_init_reports_truncated_file(tmp_path, size_fraction):
    file = tmp_path / "cut.pth"
    torch.save(MLT(**SMALL).state_dict(), file)
    file.write_bytes(file.read_bytes()[: int(size_fraction * file.stat().st_size)])
    with pytest.raises(ValueError, match=r"cut\.pth (is damaged and )?cannot be read as a checkpoint"):
        build_pretrained_backbone(file)


def test_pretrained_init_requires_prefix_for_two_backbones():
    student, teacher = randomize_parameters(MLT(**SMALL)), randomize_parameters(MLT(**SMALL))
    torch.save(add_key_prefix("student.", student) | add_key_prefix("teacher.", teacher), "w.pth")
    with pytest.raises(ValueError, match=r"prefix to one of.*'student\.', 'teacher\.'"):
        build_pretrained_backbone("w.pth")
    torch.testing.assert_close(
        build_pretrained_backbone("w.pth", "teacher").state_dict(), teacher.state_dict()
    )


def test_state_dict_keys_and_shapes_are_stable():
    """Released checkpoints must keep opening: changing a key or a shape needs a migration."""
    expected = {}

    def add_layer(name, *shape, bias=True, statistics=False):
        vectors = ["bias"] * bias + ["running_mean", "running_var"] * statistics
        expected.update({f"{name}.weight": shape, **{f"{name}.{v}": shape[:1] for v in vectors}})
        expected.update({f"{name}.num_batches_tracked": ()} if statistics else {})

    for number, (out_channels, in_channels) in enumerate([(64, 3), (64, 64), (128, 64)], start=1):
        add_layer(f"stages.0.embedding.conv{number}", out_channels, in_channels, 3, 3, bias=False)
    for number in (1, 2):
        add_layer(f"stages.0.embedding.norm{number}", 64, statistics=True)
    for i, (c, depth, levels) in enumerate([(128, 2, 5), (256, 2, 5), (512, 6, 4), (1024, 2, 3)]):
        if i:
            add_layer(f"stages.{i}.embedding.conv", c, c // 2, 2, 2)
            add_layer(f"stages.{i}.embedding.norm", c, statistics=True)
        add_layer(f"stages.{i}.position.conv", c, 1, 3, 3)
        for block in (f"stages.{i}.blocks.{j}" for j in range(depth)):
            square = (128, 128)
            shapes = dict(compress=(128, c), q=square, k=square, v=square, recover=(c, 128), norm=(128,))
            shapes.update({f"iie.{2**level}": (128, 1, 3, 3) for level in range(levels)})
            for name, shape in shapes.items():
                add_layer(f"{block}.attention.{name}", *shape)
            for branch, convs in dict(point=0, conv3=1, conv5=2, pool=0).items():
                add_layer(f"{block}.ffn.{branch}.expand", c, c // 4)
                add_layer(f"{block}.ffn.{branch}.reduce", c // 4, c)
                for k in range(convs):
                    add_layer(f"{block}.ffn.{branch}.convs.{k}", c, 1, 3, 3)
            add_layer(f"{block}.norm1", c)
            add_layer(f"{block}.norm2", c)
    assert {key: tuple(value.shape) for key, value in MLT().state_dict().items()} == expected


LAYOUTS = {
    "lightning": lambda expected, other: {
        "state_dict": add_key_prefix("model.backbone.", expected),
        "epoch": 3,
    },
    "nested twice": lambda expected, other: {
        "checkpoint": {"model": {"state_dict": add_key_prefix("module.", expected)}}
    },
    "per module": lambda expected, other: {
        "backbone": expected.state_dict(),
        "head": {"weight": torch.ones(1)},
    },
    "compiled": lambda expected, other: {"model": add_key_prefix("module._orig_mod.backbone.", expected)},
    "timm's EMA": lambda expected, other: {
        "state_dict": other.state_dict(),
        "state_dict_ema": expected.state_dict(),
    },
    "DeiT's EMA": lambda expected, other: {"model": other.state_dict(), "model_ema": expected.state_dict()},
    "without EMA": lambda expected, other: {"model": expected.state_dict(), "model_ema": None},
    "torch's EMA": lambda expected, other: {
        "model": other.state_dict(),
        "model_ema": torch.optim.swa_utils.AveragedModel(expected).state_dict(),
    },
    "mmengine's EMA": lambda expected, other: {
        "state_dict": add_key_prefix("backbone.", expected),
        "ema_state_dict": {"steps": torch.tensor(9), **add_key_prefix("module.backbone.", other)},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pretrained_init_loads_and_logs_third_party_layouts(layout, capsys):
    expected, other = randomize_parameters(MLT(**SMALL)), randomize_parameters(MLT(**SMALL))
    torch.save(LAYOUTS[layout](expected, other), "w.pth")
    torch.testing.assert_close(build_pretrained_backbone("w.pth").state_dict(), expected.state_dict())
    log = capsys.readouterr().out
    assert f"loaded all {len(expected.state_dict())} tensors from w.pth" in log
    assert ("ema weights" in log) == layout.endswith("'s EMA")
    assert "raw weights" not in log  # a lone state dict may be an average


def test_pretrained_init_loads_safetensors_and_reports_truncation():
    source, file = randomize_parameters(MLT(**SMALL)), Path("w.safetensors")
    save_file({key: value.contiguous() for key, value in add_key_prefix("backbone.", source).items()}, file)
    torch.testing.assert_close(build_pretrained_backbone(file).state_dict(), source.state_dict())
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"w\.safetensors cannot be read"):
        build_pretrained_backbone(file)
