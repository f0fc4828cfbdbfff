"""An optimizer constructor with merged parameter groups and layer-wise learning rate decay."""

import logging
import math
from typing import Any

import torch
from mmengine.logging import MMLogger
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from ...models.backbone import MLT
from ...utils.errors import UsageError

_KERNEL_OPTIONS = ("fused", "foreach")


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class MLTOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """mmengine's `paramwise_cfg`, with one parameter group per distinct set of settings.

    mmengine creates one group per tensor. MLT has over 500, and torch's multi-tensor kernels
    work on one group at a time. AdamW uses its fused kernel, unless the config selects one.

    `paramwise_cfg` takes two more keys, which multiply the learning rate from mmengine's rules. Unlike
    an entry of `custom_keys`, they do not disable those rules, such as `norm_decay_mult`:
        backbone_lr_mult: Applies to every parameter of MLT.
        layer_decay_rate: Applies once per layer between a parameter of MLT and the head.
    """

    optimizer_cfg: dict[str, Any]
    base_lr: Any
    _offset_convs: set[nn.Module]

    def __call__(self, model: nn.Module) -> OptimWrapper:
        settings = self.optimizer_cfg = dict(self.optimizer_cfg)
        if settings["type"] == "AdamW" and not settings.keys() & {*_KERNEL_OPTIONS, "differentiable"}:
            settings["fused"] = all(map(_has_fused_kernel, model.parameters())) or None
        wrapper = super().__call__(model)
        wrapper.optimizer.register_load_state_dict_pre_hook(_override_kernel_options)
        return wrapper

    def add_params(self, params: list[dict], module: nn.Module, prefix: str = "", **kwargs: Any) -> None:
        if prefix:  # mmengine's recursion over the submodules calls this method
            if module in self._offset_convs:
                kwargs["is_dcn_module"] = True
            super().add_params(params, module, prefix, **kwargs)
            return

        factors = self._compute_lr_multipliers(module)
        # mmengine looks for deformable convolutions only where mmcv is compiled.
        self._offset_convs = {child for m in module.modules() if _is_deformable(m) for child in m.children()}

        logger = MMLogger.get_current_instance()
        per_tensor_groups: list[dict] = []
        logger.addFilter(_should_log_record)
        try:
            super().add_params(per_tensor_groups, module, **kwargs)
        finally:
            logger.removeFilter(_should_log_record)

        groups: dict[str, dict] = {}
        for settings in per_tensor_groups:
            tensors = settings.pop("params")
            if (factor := factors.get(tensors[0], 1)) != 1:
                settings["lr"] = settings.get("lr", self.base_lr) * factor
            groups.setdefault(repr(settings), {**settings, "params": []})["params"] += tensors
        for overrides, group in groups.items():
            logger.info(f"Parameter group of {len(group['params'])} tensors, overriding {overrides}")
        params.extend(groups.values())

    def _compute_lr_multipliers(self, model: nn.Module) -> dict[nn.Parameter, float]:
        """Return the learning rate multiplier of each MLT parameter in `model`."""
        configured_keys = [
            key for key in ("backbone_lr_mult", "layer_decay_rate") if key in self.paramwise_cfg
        ]
        if not configured_keys:
            return {}
        multiplier, decay = (self.paramwise_cfg.get(k, 1) for k in ("backbone_lr_mult", "layer_decay_rate"))
        if not (isinstance(multiplier, int | float) and 0 <= multiplier < math.inf):
            raise UsageError(f"backbone_lr_mult must be a number, at least 0; got {multiplier!r}")
        if not (isinstance(decay, int | float) and 0 < decay <= 1):
            raise UsageError(f"layer_decay_rate must be above 0 and at most 1, such as 0.9; got {decay!r}")
        if self.base_lr is None:
            raise UsageError(
                f"{configured_keys[0]} scales the optimizer's `lr`. Set it in optim_wrapper.optimizer."
            )
        backbones = [module for module in model.modules() if isinstance(module, MLT)]
        if not backbones:
            raise UsageError(
                f"paramwise_cfg's {configured_keys[0]} applies to MLT, and this model has none. For another "
                "backbone, remove it, and use custom_keys or the toolbox's own constructor."
            )
        factors = {}
        for backbone in backbones:
            for name, parameter in backbone.named_parameters():
                layer, layer_count = backbone.get_layer_depth(name)
                factors[parameter] = multiplier * decay ** (layer_count - 1 - layer)
        return factors


def _is_deformable(module: nn.Module) -> bool:
    """Compare class names, so that a classifier does not have to import mmcv's ops."""
    return any(
        base_class.__name__ in ("DeformConv2d", "ModulatedDeformConv2d")
        for base_class in type(module).__mro__
    )


def _has_fused_kernel(parameter: nn.Parameter) -> bool:
    on_cpu = parameter.is_cpu and torch.__version__ >= (2, 4)  # type: ignore[operator]
    return parameter.is_floating_point() and (parameter.is_cuda or on_cpu)


def _override_kernel_options(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Override the saved `fused` and `foreach`, which this device or loss scaler may not support."""
    kernel_options = {key: optimizer.defaults[key] for key in _KERNEL_OPTIONS if key in optimizer.defaults}
    return {**state_dict, "param_groups": [group | kernel_options for group in state_dict["param_groups"]]}


def _should_log_record(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("paramwise_options")
