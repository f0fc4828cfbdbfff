"""The paper's four configs, as shipped and with the toolboxes' stock components."""

import copy
import re
from pathlib import Path

from mmengine.config import Config
from mmengine.registry import init_default_scope

from ..config.shipped import CONFIGS
from ..data.paths import move_data_root
from ..tasks.base import restore_components
from ..utils.config_tree import walk_dicts

RECIPES = {
    "imagenet": CONFIGS / "imagenet/mlt_8xb16-200e_in1k.py",
    "coco": CONFIGS / "coco/mask-rcnn_mlt_fpn_8xb1-ms-1x_coco.py",
    "ade20k": CONFIGS / "ade20k/upernet_mlt_8xb2-160k_ade20k-512x512.py",
    "cityscapes": CONFIGS / "cityscapes/fpn_mlt_4xb2-80k_cityscapes-512x1024.py",
}


def load_recipe(name: str, data_root: Path) -> Config:
    """Load the config `name` with `data_root`, and make its toolbox the default scope."""
    cfg = Config.fromfile(RECIPES[name])
    move_data_root(cfg, str(data_root))
    init_default_scope(cfg.default_scope)
    return cfg


def get_stock_type(component_type: str) -> str:
    """Return the stock type for a dotted type in `mlt_mm.data` or `mlt_mm.metrics`, and any other unchanged.

    Those classes have the names and the results of the toolbox classes that they extend.
    """
    return re.sub(r"^mlt_mm\.(data|metrics)\.\w+\.", "", component_type)


def use_stock_components(cfg: Config) -> Config:
    """Return a copy of `cfg` with the toolbox's datasets, transforms, metrics and optimizer constructor."""
    stock = copy.deepcopy(cfg)
    restore_components(list(stock.values()), ())
    for node in walk_dicts(list(stock.values())):
        if "type" in node:
            node["type"] = get_stock_type(node["type"])
    del stock.optim_wrapper["constructor"]
    return stock
