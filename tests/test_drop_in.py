"""The examples in docs/drop-in.md and examples/drop_in, on every OpenMMLab stack."""

import json
import math
import re
import shutil
import sys
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from mmengine import Config, load
from mmengine.registry import MODELS, init_default_scope

from mlt_mm import MLT
from mlt_mm.compat.compiled import has_compiled_ops
from mlt_mm.data.paths import move_data_root
from mlt_mm.engine import smoke_test
from mlt_mm.tasks import get_task
from mlt_mm.utils.config_tree import walk_dicts

from .helpers import (
    DEMOS,
    ON_CPU,
    RECIPES,
    ROOT,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    run_program,
    run_test,
    run_train,
)

pytestmark = pytest.mark.every_stack

EXAMPLE_DIRECTORY = ROOT / "examples/drop_in"
EXAMPLE_TOOLBOXES = {"classifier": "mmpretrain", "mask-rcnn": "mmdet", "upernet": "mmseg", "fpn": "mmseg"}
PAGE_TEXT = (ROOT / "docs/drop-in.md").read_text()
# The code blocks whose first line is a comment with a file name, by that name.
PAGE_EXAMPLES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE_TEXT, re.DOTALL))
SHALLOW_ARCH = dict(depths=(1, 1, 1, 1))


def get_toolbox_root(name):
    """Return the directory with the configs and tools of the toolbox that the example `name` is for."""
    return Path(import_module(EXAMPLE_TOOLBOXES[name]).__file__).parent / ".mim"


def load_example_config(name):
    """Load the example `name` from configs/mlt in a simulated toolbox checkout, with a shallow backbone."""
    Path("configs/mlt").mkdir(parents=True)
    for directory in (get_toolbox_root(name) / "configs").iterdir():
        Path("configs", directory.name).symlink_to(directory)
    cfg = Config.fromfile(shutil.copy(EXAMPLE_DIRECTORY / f"{name}.py", "configs/mlt"))
    cfg.model.backbone.arch = SHALLOW_ARCH
    for node in walk_dicts(cfg.model):
        for key in node.keys() & {"num", "max_per_img", "channels"}:
            node[key] = 8
    return cfg


def assert_three_finite_losses(work_dir):
    assert [math.isfinite(loss) for loss in read_logged_values(work_dir, "loss")] == [True] * 3


def test_page_shows_example_config_verbatim():
    assert f"```python\n{(EXAMPLE_DIRECTORY / 'mask-rcnn.py').read_text()}```" in PAGE_TEXT


@pytest.mark.parametrize("path", sorted(EXAMPLE_DIRECTORY.glob("*.py")), ids=lambda path: path.stem)
def test_example_config_runs_forward_pass(path):
    cfg = load_example_config(path.stem)
    init_default_scope(cfg.default_scope)
    model = MODELS.build(cfg.model).eval()
    assert isinstance(model.backbone, MLT)
    with torch.no_grad():
        features = model.extract_feat(torch.randn(1, 3, 64, 64))
        # These heads read the backbone's channels. The head of Mask R-CNN reads only the neck's.
        for name in ("head", "decode_head", "auxiliary_head"):
            if head := getattr(model, name, None):
                assert head(features).shape[1] == cfg.model[name].num_classes
    assert all(feature.isfinite().all() for feature in features)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dataset", "metric"),
    [
        ("classifier", "imagenet", "accuracy/top1"),
        ("mask-rcnn", "coco", "coco/segm_mAP"),
        ("upernet", "ade20k", "mIoU"),
        ("fpn", "cityscapes", "mIoU"),
    ],
)
def test_toolbox_script_trains_example_config(name, dataset, metric, data, monkeypatch):
    monkeypatch.setattr(smoke_test, "LONGEST_SIDE", 128)
    initial_weights = MLT(SHALLOW_ARCH).state_dict()
    torch.save(initial_weights, "mlt.pth")
    cfg = load_example_config(name)
    move_data_root(cfg, str(data[dataset]))
    cfg.merge_from_dict({"work_dir": ".", "resume": False})
    smoke_test.reduce_to_smoke_test(cfg, 1)
    get_task(cfg).adapt_to_smoke_test(cfg)
    cfg.val_dataloader.update(num_workers=0, persistent_workers=False)
    if cfg.default_scope == "mmdet":  # a spawned worker must import mlt_mm before mmdet imports the ops
        cfg.env_cfg.mp_cfg.mp_start_method = "spawn"
    cfg.dump("job.py")
    assert "mlt_mm." not in Path("job.py").read_text()

    run_program(sys.executable, get_toolbox_root(name) / "tools/train.py", "job.py", **ON_CPU)
    work_dir = Path("smoke-test")
    assert_three_finite_losses(work_dir)
    assert len(read_logged_values(work_dir, metric)) == 1
    if name != "classifier":  # the other examples load mlt.pth, and three steps change it only slightly
        key = "stages.0.embedding.conv1.weight"
        trained_weight = read_last_checkpoint(work_dir)["state_dict"][f"backbone.{key}"]
        assert 0 < (trained_weight - initial_weights[key]).abs().max() < 1e-3


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "imagenet" else [pytest.mark.slow]) for name in DEMOS]
)
def test_commands_train_and_test_demo_config(name, data):
    data_arguments = ["--data-root", data[name]]
    run_train(DEMOS[name], *data_arguments, "--work-dir", ".", "--pretrained", "none", "--smoke-test")
    assert_three_finite_losses(Path("smoke-test"))
    checkpoint = get_last_checkpoint_path(Path("smoke-test"))
    run_test(DEMOS[name], checkpoint, *data_arguments, "--work-dir", "test", "--out", "out.pkl")
    assert len(load("out.pkl")) == 5


def test_config_inherits_shipped_config():
    Path("my_config.py").write_text(PAGE_EXAMPLES["my_config.py"])
    expected = Config.fromfile(RECIPES["coco"])
    expected.model.backbone.with_cp = True
    assert Config.fromfile("my_config.py").to_dict() == expected.to_dict()


def test_mmpretrain_model_zoo_lists_and_loads_mlt(capsys):
    namespace = {}
    exec(PAGE_EXAMPLES["zoo.py"], namespace)
    assert PAGE_EXAMPLES["zoo.py"].endswith(f"# {capsys.readouterr().out.splitlines()[-1]}\n")
    assert namespace["list_models"]("mlt_8xb16", task="Image Classification") == [namespace["name"]]
    model = namespace["model"]
    torch.save({"state_dict": model.state_dict()}, "weights.pth")
    loaded_model = namespace["get_model"](namespace["name"], pretrained="weights.pth")
    image = torch.randn(1, 3, 32, 32)
    assert torch.equal(loaded_model.extract_feat(image)[0], model.extract_feat(image)[0])


# Prints the names of the module attributes, registry entries and global settings that the import changes.
LIST_IMPORT_CHANGES = """
import json, multiprocessing, os, random, signal, sys, warnings
import cv2, numpy, torch, torchvision, PIL.Image, mmcv.cnn, mmengine.runner
try:
    import mmcv.ops, mmdet.apis, mmdet.models, mmseg.apis, mmseg.models
except ImportError:
    import mmcv.transforms
from mmengine.registry import Registry

def capture_state(modules):
    state = {f"os.environ.{key}": value for key, value in os.environ.items()}
    for module in modules:
        for name, value in list(vars(module).items()):
            path = f"{module.__name__}.{name}"
            if isinstance(value, Registry):
                state |= {f"registry.{key}": id(entry) for key, entry in value.module_dict.items()}
            elif type(value) is dict and name.isupper():
                state |= {f"{path}.{key}": id(entry) for key, entry in value.items()}
            elif isinstance(value, type):
                state |= {f"{path}.{key}": id(entry) for key, entry in vars(value).items() if key[1:2] != "_"}
            if not isinstance(value, type(sys)) and not name.startswith("__"):
                state[path] = id(value)
    return state | {
        "meta_path": list(sys.meta_path),
        "safe_globals": len(getattr(torch.serialization, "get_safe_globals", list)()),
        "process_config": list(multiprocessing.current_process()._config),
        "ops": id(sys.modules.get("mmcv._ext")),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "threads": (torch.get_num_threads(), cv2.getNumThreads()),
    }

libraries = ("mmengine", "mmcv", "mmdet", "mmseg", "mmpretrain", "PIL.Image", "torch.nn", "torch.serial")
modules = [torch, *(module for name, module in sys.modules.items() if name.startswith(libraries))]
before = capture_state(modules)
import mlt_mm
after = capture_state(modules)
print(json.dumps([key for key in before | after if before.get(key) != after.get(key)]))
"""


@pytest.mark.slow
def test_import_changes_only_mlt_registry_entries_and_documented_patches():
    changes = set(json.loads(run_program(sys.executable, "-c", LIST_IMPORT_CHANGES).stdout.splitlines()[-1]))
    registry_entries = {key for key in changes if key.startswith("registry.MLT")}
    assert "registry.MLT" in registry_entries
    patches = {
        re.sub(r".*(MODULE2PACKAGE|PKG2PROJECT).*", "bases", key) for key in changes - registry_entries
    }
    patches = {re.sub(r".*CheckpointLoader.*", "loader", key) for key in patches}
    expected = {"process_config", "loader"}
    if not has_compiled_ops():
        expected.add("ops")
    if any(distributions(name="onedl-mmengine")):
        expected.add("bases")
    elif torch.__version__ >= "2.6":
        expected.add("safe_globals")
    assert patches == expected
