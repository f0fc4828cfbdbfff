"""The parameter and multiply-add counts of the model of a shipped config, or of a user's run."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from mmengine.config import Config, ConfigDict
from mmengine.registry import MODELS
from mmengine.utils import import_modules_from_strings
from torch import nn
from torch.overrides import TorchFunctionMode

from ..benchmark.ablations import build_literal_backbone
from ..benchmark.flops import MultiplyAdds, count_multiply_adds, count_parameters
from ..checkpoint.settings import get_image_channel_count
from ..engine.backend import find_backbones
from ..nn import stage_specs
from ..tasks import get_task
from ..trained import build_model
from ..utils.errors import UsageError
from .shipped import load_shipped_config, suppress_output


@dataclass(frozen=True)
class ModelSize:
    parameter_count: int
    as_published: MultiplyAdds | None  # for MLT, the paper's Algorithms 1 to 3
    folded: MultiplyAdds | None  # for MLT only: this package's implementation, as it runs on a GPU


@cache
def compute_model_size(config: str, input_size: tuple[int, int]) -> ModelSize:
    """Count the model of the shipped `config` for one image of `input_size` (height, width)."""
    cfg = load_shipped_config(config)
    model = build_on_meta_device(cfg)
    parameter_count, multiply_adds = count_parameters(model), _count_inference(model, cfg, input_size)
    backbone_cfg = cfg["model"]["backbone"]
    if backbone_cfg["type"] != "MLT":
        return ModelSize(parameter_count, multiply_adds, None)
    settings = {key: backbone_cfg[key] for key in signature(stage_specs).parameters if key in backbone_cfg}
    with torch.device("meta"):
        model.backbone = build_literal_backbone(stage_specs(**settings))
    return ModelSize(parameter_count, _count_inference(model, cfg, input_size), multiply_adds)


def build_on_meta_device(cfg: dict[str, Any]) -> nn.Module:
    """Build `cfg["model"]` without allocating, initializing or loading its weights."""
    with _use_meta_device():
        return MODELS.build(ConfigDict({**cfg["model"], "_scope_": cfg["default_scope"]}))


def build_logged_model(cfg: dict[str, Any], source: str, *, is_trusted: bool) -> nn.Module:
    """Build the model of `cfg`, from the logs in `source`, on the meta device."""
    get_task(cfg)  # tensors that a module creates on import must not be on the meta device
    try:
        if is_trusted and cfg.get("custom_imports"):
            import_modules_from_strings(**cfg["custom_imports"])
    except ImportError as error:
        raise UsageError(
            f"The custom_imports of {source} failed ({error}). Set PYTHONPATH as for its training."
        ) from error
    try:
        with _use_meta_device():
            return build_model(Config(deepcopy(cfg)), [], source, is_trusted=is_trusted)
    except UsageError as error:
        if is_trusted:
            raise
        raise UsageError(
            f"The model of {source} cannot be built from the standard components alone. If you trust its "
            "logged config to import modules and run code, pass --trust-config."
        ) from error


def compute_logged_model_size(
    model: nn.Module, cfg: dict[str, Any], input_size: tuple[int, int]
) -> tuple[ModelSize, str | None]:
    """Count `model` as it runs: the paper has no algorithm for a variant. Also return any error's message."""
    parameter_count = count_parameters(model)
    try:
        count = _count_inference(model, cfg, input_size)
    except Exception as error:  # such as a custom module that reads a tensor's values
        return ModelSize(parameter_count, None, None), str(error).partition("\n")[0]
    counts = (None, count) if find_backbones(model) else (count, None)
    return ModelSize(parameter_count, *counts), None


def _count_inference(model: nn.Module, cfg: dict[str, Any], input_size: tuple[int, int]) -> MultiplyAdds:
    in_channels = get_image_channel_count(cfg)
    run_inference = partial(get_task(cfg).run_worst_case_inference, model)
    with suppress_output():
        return count_multiply_adds(model, (1, in_channels, *input_size), run_inference)


@contextmanager
def _use_meta_device() -> Iterator[None]:
    with suppress_output(), torch.device("meta"), _CpuLinspaceMode():
        yield


class _CpuLinspaceMode(TorchFunctionMode):
    """Runs `torch.linspace` on the CPU, because the toolboxes read drop path rates from its values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        defaults = {"device": "cpu"} if func is torch.linspace else {}
        return func(*args, **{**defaults, **(kwargs or {})})
