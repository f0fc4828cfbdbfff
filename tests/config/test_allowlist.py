"""The allowlist matches module paths as strings. These tests fail if a component moves out of its reach."""

import inspect
import pkgutil
from importlib import import_module

import pytest
from mmcv.transforms import BaseTransform
from mmengine.config import Config
from mmengine.registry import MODELS, TRANSFORMS

import mlt_mm.data
from mlt_mm.config.allowlist import TOOLBOXES, check_plain_values, enable_component_allowlist
from mlt_mm.tasks import get_task
from mlt_mm.utils.errors import UsageError


def list_mlt_transforms():
    modules = [
        import_module(info.name) for info in pkgutil.walk_packages(mlt_mm.data.__path__, "mlt_mm.data.")
    ]
    return {
        f"{module.__name__}.{name}": cls
        for module in modules
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, BaseTransform) and cls.__module__ == module.__name__
    }


def test_allowlist_admits_every_mlt_transform_by_import_path():
    transforms = list_mlt_transforms()
    assert "mlt_mm.data.images.LoadImageFromFile" in transforms
    check_plain_values([dict(type=path) for path in transforms], "file.pth")
    with enable_component_allowlist("file.pth"):
        assert {path: TRANSFORMS.get(path) for path in transforms} == transforms


def test_allowlist_admits_only_reviewed_mlt_models():
    """Any `mlt_mm` class in MODELS is admitted. List a new one here only if it opens no file or URL."""
    for toolbox in TOOLBOXES:
        get_task(Config({"default_scope": toolbox}))  # registers the task's components
    registries = [MODELS, *(import_module(f"{toolbox}.registry").MODELS for toolbox in TOOLBOXES)]
    components = {
        name: component
        for registry in registries
        for name, component in registry.module_dict.items()
        if component.__module__.startswith("mlt_mm")
    }
    assert components.keys() == {
        "MLT",
        "MLTClsNeck",
        "MLTBinarySegTTAModel",
        "MLTClassificationTTA",
        "MLTInstanceTTA",
        "MLTTimmBackbone",  # only `init_weights` opens files, and loading a checkpoint does not call it
    }
    with enable_component_allowlist("file.pth"):
        assert MODELS.get("MLT") is components["MLT"]


@pytest.mark.parametrize(
    "path",
    [
        "mlt_mm.data.folders.CustomDataset",
        "mlt_mm.distill.features.FeatureDistiller",
        "mlt_mm.checkpoint.unpickle.load_trusted",
        "os.mkdir",
    ],
)
def test_allowlist_resolves_no_other_import_path(path):
    expected = pkgutil.resolve_name(path)
    with enable_component_allowlist("file.pth"):
        assert MODELS.get(path) is None
    assert MODELS.get(path) is expected


@pytest.mark.parametrize(
    "module", ["mlt_mm_plugin", "other.mlt_mm", "mmpretrain.models.backbones.timm_backbone"]
)
def test_allowlist_rejects_unlisted_module(module, monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, "Unlisted", type("Unlisted", (), {"__module__": module}))
    with (
        enable_component_allowlist("file.pth"),
        pytest.raises(UsageError, match=rf"file\.pth has the component Unlisted, of {module}"),
    ):
        MODELS.get("Unlisted")
