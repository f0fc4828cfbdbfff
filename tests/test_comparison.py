"""The configs in configs/compare differ only in what the comparison varies."""

import pytest
from mmengine import Config

from mlt_mm.checkpoint.pretrained_sources import list_pretrained_sources
from mlt_mm.utils.config_tree import walk_dicts

from .helpers import ROOT
from .test_configs import build_meta_model, count_million_parameters

CONFIG_PATHS = sorted(ROOT.glob("configs/compare/*.py"))
BACKBONE_SIZES = {
    "imagenette_mlt": 12.96,
    "imagenette_mlt-mlp": 35.79,
    "imagenette_mlt-mhsa-mlp": 48.97,
    "imagenette_resnet18": 11.18,
    "imagenette_swin-t": 27.52,
    "camvid_mlt": 12.96,
    "camvid_mlt-mlp": 35.79,
    "camvid_mlt-mlp-no-iie": 35.73,
    "camvid_resnet18": 11.18,
    "camvid_swin-t": 27.52,
}


def split_config(path):
    """Return the backbone config, and the settings that must not depend on the backbone."""
    cfg = Config.fromfile(path).to_dict()
    model = cfg["model"]
    backbone = model.pop("backbone")
    del cfg["optim_wrapper"]["optimizer"]["lr"]
    if "head" in model:  # a classifier's neck contains the final normalization of its backbone
        del model["neck"], model["head"]["in_channels"]
    else:
        del model["neck"]["in_channels"]
    return backbone, cfg


@pytest.mark.parametrize(
    "path", [path for path in CONFIG_PATHS if not path.stem.endswith("_mlt")], ids=lambda path: path.stem
)
def test_comparison_config_differs_from_mlt_only_in_backbone_and_learning_rate(path):
    dataset = path.stem.split("_")[0]
    backbone, settings = split_config(path)
    mlt_backbone, mlt_settings = split_config(path.with_stem(f"{dataset}_mlt"))
    assert backbone != mlt_backbone
    assert settings == mlt_settings


@pytest.mark.parametrize("path", CONFIG_PATHS, ids=lambda path: path.stem)
def test_comparison_backbone_has_expected_size_and_no_pretrained_weights(path):
    cfg = Config.fromfile(path)
    assert not cfg.get("load_from")
    assert list_pretrained_sources(walk_dicts(cfg.model)) == []
    backbone = build_meta_model(path).backbone
    assert count_million_parameters(backbone) == BACKBONE_SIZES[path.stem]
    assert "Pretrained" not in str(backbone.init_cfg)
