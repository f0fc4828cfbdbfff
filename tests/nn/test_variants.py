"""The sizes, and the custom modules, expansion ratios and activations of a stage."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.model import BaseModule
from mmengine.registry import MODELS, DefaultScope
from torch import nn

from mlt_mm import MLT
from mlt_mm.export.modules import make_exportable
from mlt_mm.nn import CIM, MHSA, MLP, SHSA, stage_specs
from mlt_mm.nn.execution import executor, support
from mlt_mm.nn.folding import fold_for_inference
from mlt_mm.nn.layers import Projection
from mlt_mm.nn.ops import TORCH_OPS, tiled
from mlt_mm.nn.spec import ARCHS

from ..helpers import SMALL
from ..reference import randomize_parameters


@MODELS.register_module(force=True)
class GlobalMixer(BaseModule):
    """Its output depends on the whole feature map, so tiles would change it."""

    def __init__(self, spec, gain=1.0, init_cfg=None):
        super().__init__(init_cfg)
        self.linear, self.gain = nn.Linear(spec.width, spec.width), gain

    def forward(self, x):
        return self.gain * self.linear(x - x.mean((1, 2), keepdim=True))


class TanhProjection(Projection):
    def forward(self, x):
        return super().forward(x).tanh()


class NegatedSHSA(SHSA):
    def forward(self, *inputs):
        return -super().forward(*inputs)


class NonlinearSHSA(SHSA):
    def __init__(self, spec):
        super().__init__(spec)
        self.recover = TanhProjection(self.recover.in_features, spec.width)


class CenteredCIM(CIM):
    def forward(self, x):
        return super().forward(x - x.mean((1, 2), keepdim=True))


class NonlinearMLP(MLP):
    def __init__(self, spec):
        super().__init__(spec)
        self.expand = TanhProjection(spec.width, self.expand.out_features)


CUSTOM_SETTINGS = {
    "attention config": dict(attention=dict(type="GlobalMixer", gain=2.0)),
    "ffn class": dict(ffn=GlobalMixer),
    "SHSA subclass": dict(attention=NegatedSHSA),
    "SHSA layer": dict(attention=NonlinearSHSA),
    "CIM subclass": dict(ffn=CenteredCIM),
    "MLP layer": dict(ffn=NonlinearMLP),
    "activation": dict(act_cfg=dict(type="ReLU")),
    "GELU argument": dict(act_cfg=dict(type="GELU", approximate="tanh")),
}


def call_modules(model, x):
    """Return the last feature map of `model`, from calling each module once on the whole input."""
    for stage in model.stages:
        x = stage.run_blocks(stage.embedding(x), None, TORCH_OPS)
    return x


@pytest.mark.parametrize(("arch", "minimum", "maximum"), [("tiny", 3, 4), ("small", 7, 8), ("large", 25, 29)])
def test_sizes_have_documented_parameter_counts_and_triton_kernels(arch, minimum, maximum):
    timm = pytest.importorskip("timm")
    import mlt_mm.timm  # noqa: F401

    with torch.device("meta"):
        model, features = MLT(arch), timm.create_model(f"mlt_{arch}", features_only=True)
    assert minimum < sum(parameter.numel() for parameter in model.parameters()) / 1e6 < maximum
    assert features.model.backbone.state_dict().keys() == model.state_dict().keys()
    assert tuple(features.feature_info.channels()) == ARCHS[arch]["widths"]
    for spec in stage_specs(arch):
        assert support.find_triton_stage_obstacle(spec, torch.float16) is None
        assert spec.width // 4 % 16 == spec.width // spec.compression_ratio % 16 == 0


def test_modules_are_selected_per_stage():
    attention = ["shsa", "mhsa", dict(type="GlobalMixer", gain=3.0), f"{__name__}.NegatedSHSA"]
    model = MLT(
        **SMALL, attention=attention, ffn=("mlp", "cim", "cim", GlobalMixer), mlp_ratio=(1, 2.5, 4, 4)
    )
    blocks = [stage.blocks[0] for stage in model.stages]
    assert [type(block.attention) for block in blocks] == [SHSA, MHSA, GlobalMixer, NegatedSHSA]
    assert [type(block.ffn) for block in blocks] == [MLP, CIM, CIM, GlobalMixer]
    assert (blocks[2].attention.gain, blocks[3].ffn.gain) == (3.0, 1.0)
    assert (blocks[0].ffn.expand.out_features, blocks[1].ffn.conv3.expand.out_features) == (8, 10)
    x = torch.randn(2, 3, 40, 40)
    output = model(x)[-1]
    output.sin().sum().backward()
    assert blocks[2].attention.linear.weight.grad.any()
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(duplicate(x)[-1], output)


def test_pure_python_config_and_its_copy_select_classes(tmp_path):
    (tmp_path / "job.py").write_text(
        f"from {__name__} import GlobalMixer\n"
        f"backbone = dict(type='MLT', ffn=['cim', GlobalMixer, dict(type=GlobalMixer), 'mlp'], **{SMALL})\n"
    )
    Config.fromfile("job.py").dump("copy.py")
    for path in ("job.py", "copy.py"):
        stages = MODELS.build(Config.fromfile(path).backbone).stages
        assert [type(stage.blocks[0].ffn) for stage in stages] == [CIM, GlobalMixer, GlobalMixer, MLP]


def test_module_is_found_in_default_scope(monkeypatch):
    registry = pytest.importorskip("mmseg.registry").MODELS
    monkeypatch.setitem(registry.module_dict, "ScopedMixer", GlobalMixer)
    with DefaultScope.overwrite_default_scope("mmseg"):
        assert type(MLT(**SMALL, ffn=dict(type="ScopedMixer")).stages[0].blocks[0].ffn) is GlobalMixer


def test_custom_module_applies_its_init_cfg():
    model = MLT(**SMALL, ffn=dict(type="GlobalMixer", init_cfg=dict(type="Constant", layer="Linear", val=2)))
    model.init_weights()
    assert (model.stages[1].blocks[0].ffn.linear.weight == 2).all()


def test_activation_replaces_gelu():
    model = MLT(**SMALL, ffn="mlp", act_cfg=dict(type="LeakyReLU", negative_slope=0.3))
    mlp, x = randomize_parameters(model).stages[0].blocks[0].ffn, torch.randn(1, 2, 2, 8)
    torch.testing.assert_close(mlp(x), mlp.reduce(F.leaky_relu(mlp.expand(x), 0.3)))
    assert not MLT(**SMALL, act_cfg=dict(type="GELU")).stages[0].executor.spec.is_custom


@pytest.mark.parametrize(
    "settings", [*CUSTOM_SETTINGS.values(), dict(mlp_ratio=1.5)], ids=[*CUSTOM_SETTINGS, "mlp_ratio"]
)
def test_cpu_paths_and_export_compute_custom_modules(settings, monkeypatch):
    monkeypatch.setattr(tiled, "TILE_SIZE", 256)
    model, x = randomize_parameters(MLT(**SMALL, **settings)).eval(), torch.randn(1, 3, 96, 40)
    with torch.no_grad():
        expected = call_modules(model, x)
        for variant in (model, make_exportable(model), fold_for_inference(copy.deepcopy(model))):
            torch.testing.assert_close(variant(x)[-1], expected, atol=2e-5, rtol=1e-5)


def test_shsa_calls_replaced_layer_on_each_token():
    stage = randomize_parameters(MLT(**SMALL, attention=NonlinearSHSA)).stages[3]  # it would fold `recover`
    stage.bins, x = type(stage.bins)((2,)), torch.randn(1, 4, 4, 32)
    shsa = stage.blocks[0].attention
    shsa.iie.clear()
    pooled = F.adaptive_avg_pool2d(shsa.compress(x).permute(0, 3, 1, 2), 2)
    regions = shsa.norm(pooled.flatten(2).mT)
    queries = shsa.q(shsa.compress(x)).flatten(1, 2)
    expected = shsa.recover(F.scaled_dot_product_attention(queries, shsa.k(regions), shsa.v(regions)))
    torch.testing.assert_close(shsa(x, *shsa.compute_context(x, stage.bins(x))), expected.view(x.shape))


@pytest.mark.parametrize("settings", CUSTOM_SETTINGS.values(), ids=CUSTOM_SETTINGS)
def test_custom_stage_uses_neither_triton_nor_graphs(settings, monkeypatch):
    monkeypatch.setattr(executor.StageExecutor, "_find_device_obstacles", lambda *_: (None, None))
    model, messages = MLT(**SMALL, **settings, backend="triton", cuda_graphs=True), []
    model.execution.log = lambda level, message: messages.append(message)
    model(torch.randn(2, 3, 8, 8))
    reason = "a stage has custom modules"
    assert messages == [f"MLT backend: torch ({reason}); CUDA graphs: off ({reason})"]


def test_triton_requires_default_mlp_ratio():
    specs = stage_specs(mlp_ratio=(4.0, 2, 4, 4))
    obstacles = [support.find_triton_stage_obstacle(spec, torch.float16) for spec in specs[:2]]
    assert obstacles == [None, "the kernels need mlp_ratio=4"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(attention=["shsa"] * 3), "attention must be one value, or 4 values"),
        (dict(ffn=dict(type="Unregistered")), "ffn must be a dict whose type .*Unregistered.*custom_imports"),
        (dict(ffn=dict(gain=2)), "ffn must be a dict whose type"),
        (dict(ffn=nn.Identity()), r"'cim', 'mlp'; got Identity\(\)"),
        (dict(mlp_ratio=0), "mlp_ratio must be a positive number"),
        (dict(mlp_ratio=(4, 4, 4, "4")), "mlp_ratio must be a positive number"),
        (dict(act_cfg="ReLU"), "act_cfg must be a dict"),
    ],
)
def test_constructor_rejects_invalid_variants(settings, message):
    with pytest.raises(ValueError, match=message):
        MLT(**settings)
