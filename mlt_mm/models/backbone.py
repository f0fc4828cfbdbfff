"""The registered backbone: `mlt_mm.nn.Trunk` with the interface of an OpenMMLab backbone."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from mmcv.cnn import build_norm_layer
from mmengine.logging import MMLogger, print_log
from mmengine.model import BaseModule, initialize
from mmengine.registry import MODELS
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..checkpoint.pretrained_sources import is_pretrained
from ..nn import Trunk, stage_specs
from ..nn.execution.settings import LOGGER
from ..nn.spec import COMPRESSION_RATIOS, MLP_RATIO, NUM_STAGES, POOL_SIZES, check_choice
from ..utils.config_tree import as_list
from ..weights import load_backbone
from .components import create_module_factory, resolve_module_choice


# The toolboxes' registries all fall back on mmengine's, so one entry serves them all.
@MODELS.register_module()
class MLT(Trunk, BaseModule):
    """Mixture Lightweight Transformer (Zhou et al. 2023). `MLT()` is the paper's model.

    Maps images of any size to a tuple of NCHW feature maps, at strides 4, 8, 16 and 32.

    Args:
        arch: 'tiny', 'small', 'base' (the paper's) or 'large', or a dict of `widths` and `depths`.
        in_channels: Channels of the input.
        out_indices: The stages to return, in this order. Later stages are neither run nor trained.
        drop_path_rate: Stochastic depth rate of the last block. It increases linearly from 0 at the first.
        frozen_stages: As in ResNet: -1 freezes nothing, 0 the stem, and n the first n stages.
        norm_cfg: The norm of the stem and the patch embeddings: BN (the default), SyncBN or GN.
        norm_eval: Keep BatchNorm's running statistics fixed in training.
        with_cp: Recompute each block in the backward pass, to save memory.
        attention: 'shsa', 'mhsa' (Table 6a), a class or a registry config; or one of these for each stage.
            A class is called with the stage's `StageSpec`, and its module maps (B, H, W, C) to that shape.
        ffn: 'cim', 'mlp' (Table 6a), or as for `attention`.
        mlp_ratio: The expansion ratio of CIM or the MLP, or one for each stage.
        act_cfg: The activation of CIM or the MLP. The default is GELU.
        iie: Whether SHSA has its Inter-regional Information Exchange (Table 6b).
        pool_sizes: For each stage, the output sizes of its pooling pyramid (Table 7a).
        compression_ratios: For each stage, SHSA's ratio s (Table 7b), or MHSA's number of heads.
        backend: 'triton' for the fused GPU kernels, 'torch' for torch operators, or 'auto' (docs/gpu.md).
        cuda_graphs: Whether to replay each stage as a CUDA graph: True, False, or 'auto'.
        partial_load: Load only the pretrained tensors that match, and log the layers that stay random.
        init_cfg: As in mmengine. A `Pretrained` entry loads the whole backbone or raises.
    """

    is_init: bool

    def __init__(
        self,
        arch: str | Mapping[str, Sequence[int]] = "base",
        *,
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (0, 1, 2, 3),
        drop_path_rate: float = 0.0,
        frozen_stages: int = -1,
        norm_cfg: Mapping[str, Any] | None = None,
        norm_eval: bool = False,
        with_cp: bool = False,
        attention: Any = "shsa",
        ffn: Any = "cim",
        mlp_ratio: float | Sequence[float] = MLP_RATIO,
        act_cfg: Mapping[str, Any] | None = None,
        iie: bool = True,
        pool_sizes: Sequence[Sequence[int]] = POOL_SIZES,
        compression_ratios: Sequence[int] = COMPRESSION_RATIOS,
        backend: str = "auto",
        cuda_graphs: bool | str = "auto",
        partial_load: bool = False,
        init_cfg: dict | list[dict] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            valid_names = [name for name in inspect.signature(MLT).parameters if name != "unknown"]
            raise ValueError(
                f"MLT has no argument {', '.join(unknown)}; the valid ones are {', '.join(valid_names)}. "
                "If it is inherited from a base config's backbone, add `_delete_=True` to the backbone dict "
                "(and `pretrained=None` to an mmseg model)."
            )
        if type(in_channels) is not int or in_channels < 1:
            raise ValueError(f"in_channels must be a positive integer; got {in_channels!r}")
        if not isinstance(drop_path_rate, int | float) or not 0 <= drop_path_rate < 1:
            raise ValueError(f"drop_path_rate must be at least 0 and below 1; got {drop_path_rate!r}")
        check_choice("frozen_stages", frozen_stages, range(-1, NUM_STAGES + 1))
        check_choice("norm_eval", norm_eval, (True, False))
        check_choice("with_cp", with_cp, (True, False))
        check_choice("partial_load", partial_load, (True, False))
        norm = _validate_norm_cfg(norm_cfg)
        specs = stage_specs(
            arch,
            attention=resolve_module_choice("attention", attention),
            ffn=resolve_module_choice("ffn", ffn),
            mlp_ratio=mlp_ratio,
            act_layer=nn.GELU if act_cfg is None else create_module_factory("act_cfg", act_cfg),
            iie=iie,
            pool_sizes=pool_sizes,
            compression_ratios=compression_ratios,
        )
        super().__init__(
            specs,
            in_channels=in_channels,
            out_indices=normalize_out_indices(out_indices),
            drop_path_rate=drop_path_rate,
            norm_layer=lambda width: build_norm_layer(norm, width)[1],
            with_cp=with_cp,
            backend=backend,
            cuda_graphs=cuda_graphs,
        )
        self.execution.log = _log_to_runner
        self.init_cfg = init_cfg
        self.in_channels = in_channels
        self.partial_load = partial_load
        self.frozen_stages = frozen_stages
        self.norm_eval = norm_eval
        self.train()

    def init_weights(self) -> None:
        """Apply `init_cfg`. The constructor has already applied the default initialization."""
        if self.is_init:
            return
        for module in list(self.modules())[1:]:
            if isinstance(module, BaseModule) and not module.is_init:  # a custom module's own `init_cfg`
                module.init_weights()
        init_cfgs = as_list(self.init_cfg)
        initialize(self, [cfg for cfg in init_cfgs if not is_pretrained(cfg)])
        # mmengine's own loader only logs missing tensors, even if all of them are missing.
        for cfg in filter(is_pretrained, init_cfgs):
            print_log(self.load_pretrained(cfg["checkpoint"], cfg.get("prefix")), "current")
        self.is_init = True

    def load_pretrained(self, source: str, prefix: str | None = None) -> str:
        """Load the MLT in the checkpoint `source`, as `partial_load` specifies. Return a log message."""
        return load_backbone(self, source, prefix, partial=self.partial_load)

    def train(self, mode: bool = True) -> "MLT":
        super().train(mode)
        for prefix in self.frozen_prefixes:
            self.get_submodule(prefix.removesuffix(".")).requires_grad_(False).eval()
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """Return the layer index of `param_name` and the layer count, for layer-wise learning rate decay.

        The stem is layer 0, each block is one layer, and parameters outside `prefix` form the last. As in
        mmpretrain's Swin, a later stage's embedding and position encoding belong to the preceding block.
        """
        depths = [len(stage.get_submodule("blocks")) for stage in self.stages]  # type: ignore[arg-type]
        layer_count = sum(depths) + 2
        if not param_name.startswith(f"{prefix}stages."):
            return layer_count - 1, layer_count
        _, stage, part, block, *_ = param_name.removeprefix(prefix).split(".")
        return sum(depths[: int(stage)]) + (int(block) + 1 if part == "blocks" else 0), layer_count

    @property
    def frozen_prefixes(self) -> tuple[str, ...]:
        """The state dict prefixes of the modules that `frozen_stages` selects."""
        if self.frozen_stages == 0:
            return ("stages.0.embedding.",)
        return tuple(f"stages.{index}." for index in range(self.frozen_stages))


def _log_to_runner(level: int, message: str) -> None:
    """Log to the Runner's logger. Without a Runner, use `logging`: mmengine's default would always print."""
    logger = MMLogger.get_current_instance()
    (LOGGER if logger.instance_name == "mmengine" else logger).log(level, message)


def normalize_out_indices(out_indices: int | Sequence[int]) -> list[int]:
    indices = list(out_indices) if isinstance(out_indices, Sequence) else [out_indices]
    if not indices:
        raise ValueError(f"out_indices must name at least one of the stages 0 to {NUM_STAGES - 1}")
    for index in indices:
        check_choice("each of out_indices", index, range(-NUM_STAGES, NUM_STAGES))
    return [index % NUM_STAGES for index in indices]


def _validate_norm_cfg(norm_cfg: Mapping[str, Any] | None) -> dict[str, Any]:
    if norm_cfg is None:
        return {"type": "BN"}
    if not isinstance(norm_cfg, Mapping):
        raise ValueError(f"norm_cfg must be a dict, such as dict(type='SyncBN'); got {norm_cfg!r}")
    check_choice("norm_cfg's type", norm_cfg.get("type"), ("BN", "BN2d", "SyncBN", "GN"))
    if norm_cfg["type"] == "GN" and "num_groups" not in norm_cfg:
        raise ValueError("norm_cfg with type='GN' needs num_groups, such as dict(type='GN', num_groups=32)")
    # A `norm_cfg` taken from an `mmseg::` base carries a scope, which the layer would reject.
    return {key: value for key, value in norm_cfg.items() if key != "_scope_"}
