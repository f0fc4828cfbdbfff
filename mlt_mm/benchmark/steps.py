"""Benchmarks of complete training and test steps of the four recipes, on one preloaded batch."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.evaluator import Evaluator
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import HOOKS, MODELS
from mmengine.runner import Runner

from ..engine.optim.amp import enable_amp_training
from ..tasks import get_task
from ..utils.choices import SWIN
from ..utils.config_tree import as_list, walk_dicts
from .baselines import build_baseline
from .literal import LiteralMLT
from .recipes import load_recipe, use_stock_components
from .timing import Comparison, Workload, run_benchmarks


def run_step_benchmarks(
    data_roots: Mapping[str, Path],
    precisions: Sequence[str],
    modes: Sequence[str],
    rounds: int,
    execution: Mapping[str, Any],
) -> Iterator[Comparison]:
    for name, data_root in data_roots.items():
        cfg = load_recipe(name, data_root)
        cfg.model.backbone.update(execution)
        configs = {"MLT": cfg, "literal": use_stock_components(cfg), SWIN: use_stock_components(cfg)}
        for precision in precisions if "training" in modes else ():
            workloads = {
                backbone_name: _create_training_workload(copy.deepcopy(config), backbone_name, precision)
                for backbone_name, config in configs.items()
            }
            yield Comparison("steps", f"{name}, training, {precision}", run_benchmarks(workloads, rounds))
        if "inference" in modes:  # in float32, which is the default of the test command
            workloads = {
                backbone_name: _create_test_workload(copy.deepcopy(config), backbone_name)
                for backbone_name, config in configs.items()
            }
            yield Comparison("steps", f"{name}, test, fp32", run_benchmarks(workloads, rounds))


def _create_training_workload(cfg: Config, backbone_name: str, precision: str) -> Workload:
    if precision == "bf16":
        enable_amp_training(cfg)
        get_task(cfg).adapt_to_amp(cfg)
    model, (batch, _) = _build_model(cfg, backbone_name).train(), _load_first_batch(cfg.train_dataloader)
    for hook in as_list(cfg.get("custom_hooks")):
        HOOKS.build(hook).before_run(SimpleNamespace(model=model))
    cfg.optim_wrapper.optimizer.lr = 0.0  # otherwise the proposals, and so the cost, change between calls
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
    return lambda: model.train_step(copy.deepcopy(batch), optimizer)


def _create_test_workload(cfg: Config, backbone_name: str) -> Workload:
    """Return a test step that includes the metric's processing of the batch."""
    for node in walk_dicts(cfg.model.get("test_cfg")):
        if "score_thr" in node:
            node["score_thr"] = 0.0  # otherwise an untrained detector has no masks to paste
    model, (batch, metainfo) = _build_model(cfg, backbone_name).eval(), _load_first_batch(cfg.test_dataloader)
    evaluator = Evaluator(cfg.test_evaluator)
    evaluator.dataset_meta = metainfo
    return torch.no_grad()(lambda: evaluator.process(model.test_step(copy.deepcopy(batch))))


def _load_first_batch(dataloader_cfg: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    dataloader = Runner.build_dataloader(
        {**dataloader_cfg, "num_workers": 0, "persistent_workers": False}, seed=0
    )
    np.random.seed(0)
    return next(iter(dataloader)), dataloader.dataset.metainfo


def _build_model(cfg: Config, backbone_name: str) -> BaseModel:
    cfg.model.setdefault("data_preprocessor", cfg.get("data_preprocessor"))
    cfg.model.backbone.update(drop_path_rate=0.0, norm_eval=False)  # as in the other two backbones
    if backbone_name == SWIN:
        _adapt_heads_to_swin(cfg)
    torch.manual_seed(0)
    model = MODELS.build(cfg.model)
    if backbone_name != "MLT":
        model.backbone = build_baseline(SWIN, "mm", ()) if backbone_name == SWIN else LiteralMLT()
    return revert_sync_batchnorm(model).to(get_device())


def _adapt_heads_to_swin(cfg: Config) -> None:
    for node in walk_dicts(cfg.model):
        in_channels = node.get("in_channels")
        if in_channels == [128, 256, 512, 1024]:
            node["in_channels"] = [96, 192, 384, 768]
        elif in_channels in (512, 1024):
            node["in_channels"] = in_channels * 3 // 4
