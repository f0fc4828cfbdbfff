import re
import sys
from importlib.metadata import requires

import pytest

from .helpers import RECIPES, run_program


def hide_packages(*packages):
    """Return a Python statement after which `packages` cannot be imported."""
    return f"import sys; sys.modules.update(dict.fromkeys({packages}));"


def test_base_install_requires_no_mm_package():
    base = [re.match(r"[\w-]+", line)[0] for line in requires("mlt-mm") if "extra ==" not in line]
    # numpy is listed after a build beside torch 2.1, such as the classic stack's.
    assert [name for name in base if name != "numpy"] == [
        "torch",
        "torchvision",
        "safetensors",
        "huggingface_hub",
        "hotcoco",
        "kornia-rs",
        "simplejpeg",
        "tabulate",
        "jinja2",
    ]


def test_import_without_mm_runs_network_and_reports_missing_packages():
    program = hide_packages("mmengine", "mmcv") + (
        "import torch; from mlt_mm.nn import Trunk, stage_specs;"
        "print(tuple(Trunk(stage_specs())(torch.zeros(2, 3, 8, 8))[0].shape));"
        "from mlt_mm import MLT"
    )
    result = run_program(sys.executable, "-c", program, check=False)
    assert result.stdout == "(2, 128, 2, 2)\n"
    assert re.search(
        r"ImportError: mlt-mm needs mmengine and mmcv.*pip install 'mlt-mm\[mm\]'", result.stderr
    )


@pytest.mark.slow
def test_train_without_pkg_resources_reports_setuptools_pin():
    program = hide_packages("pkg_resources") + "from mlt_mm.cli.train import main; main()"
    result = run_program(sys.executable, "-c", program, RECIPES["coco"], check=False)
    assert result.stderr.endswith("pip install 'setuptools<81'\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "toolbox"), dict(imagenet="mmpretrain", coco="mmdet", cityscapes="mmseg").items()
)
def test_config_registers_backbone_and_needs_one_toolbox(name, toolbox):
    """The other toolboxes are hidden, because they import each other when installed."""
    program = f"""{hide_packages(*{"mmpretrain", "mmdet", "mmseg"} - {toolbox})}
from mmengine import Config
from mmengine.dataset import Compose
from mmengine.registry import METRICS, MODELS, init_default_scope
cfg = Config.fromfile({str(RECIPES[name])!r})
init_default_scope(cfg.default_scope)
backbone = MODELS.build(cfg.model).backbone
import mlt_mm.apis, mlt_mm.cli.train, mlt_mm.predict, mlt_mm.tasks
mlt_mm.tasks.get_task(cfg), Compose(cfg.train_dataloader.dataset.pipeline)
METRICS.get(cfg.val_evaluator.type)
print(type(backbone).__name__)
"""
    assert run_program(sys.executable, "-c", program).stdout.endswith("MLT\n")
