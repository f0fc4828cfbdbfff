"""The MLT classifier and feature extractor, with the interface of a timm model."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from timm.layers import ClassifierHead, LayerNorm2d, get_act_layer
from timm.models._features import FeatureGetterNet, feature_take_indices
from torch import Tensor, nn

from ..nn import Trunk, stage_specs
from ..nn.embedding import NormLayer
from ..nn.layers import to_channels_first, to_channels_last
from ..nn.pooling import PyramidBins
from ..nn.spec import check_choice
from .loading import remap_state_dict

Indices = int | Sequence[int] | None


class MLTClassifier(nn.Module):
    """Mixture Lightweight Transformer (Zhou et al. 2023), with the state dict of the mmpretrain classifier.

    `settings` are the arguments of `stage_specs`. `backend` and `cuda_graphs` are as in `mlt_mm.MLT`. The
    other arguments have their usual meaning in timm.
    """

    def __init__(
        self,
        *,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        output_stride: int = 32,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        norm_layer: NormLayer = nn.BatchNorm2d,
        backend: str = "auto",
        cuda_graphs: bool | str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if type(in_chans) is not int or in_chans < 1:
            raise ValueError(f"in_chans must be a positive integer; got {in_chans!r}")
        if not 0 <= drop_path_rate < 1:
            raise ValueError(f"drop_path_rate must be at least 0 and below 1; got {drop_path_rate!r}")
        if output_stride != 32:
            raise ValueError(
                f"MLT cannot be dilated, so output_stride must be 32; got {output_stride!r}. "
                "Use a decoder that takes a feature pyramid, such as FPN, UPerNet or Unet."
            )
        if isinstance(settings.get("act_layer"), str):
            settings["act_layer"] = get_act_layer(settings["act_layer"])
        specs = stage_specs(**settings)
        self.in_chans, self.num_classes, self.drop_rate = in_chans, num_classes, drop_rate
        self.num_features = specs[-1].width
        self.feature_info: list[dict[str, Any]] = [
            {"num_chs": spec.width, "reduction": 4 << index, "module": f"backbone.stages.{index}"}
            for index, spec in enumerate(specs)
        ]
        with torch.device(device or torch.empty(0).device):
            self.backbone = Trunk(
                specs,
                in_channels=in_chans,
                drop_path_rate=drop_path_rate,
                norm_layer=norm_layer,
                backend=backend,
                cuda_graphs=cuda_graphs,
            )
            # As in MLTClsNeck, eps is torch's default, not timm's.
            self.neck = nn.Sequential(OrderedDict(norm=LayerNorm2d(self.num_features, eps=1e-5)))
            self.head = ClassifierHead(self.num_features, 0, global_pool, drop_rate)
        self.to(dtype=dtype)
        self.reset_classifier(num_classes)
        self.register_load_state_dict_post_hook(_restore_buffers)

    def forward_features(self, x: Tensor) -> Tensor:
        return self.neck(self.backbone.compute_feature_maps(x, len(self.backbone.stages))[-1])

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if pre_logits or not self.head.global_pool.is_identity():
            return self.head(x, pre_logits=pre_logits)
        # Without pooling, timm's head would apply `fc` along the width instead of the channels.
        return to_channels_first(self.head.fc(to_channels_last(self.head.drop(x))))

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: Indices = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Return the feature maps of the stages in `indices`. `norm` applies only to the last stage."""
        check_choice("output_fmt", getattr(output_fmt, "value", output_fmt), ("NCHW",))
        stage_count = len(self.backbone.stages)
        stage_indices, last_index = _resolve_stage_indices(stage_count, indices)
        feature_maps = self.backbone.compute_feature_maps(
            x, last_index + 1 if stop_early or intermediates_only else stage_count
        )
        last_features = feature_maps[-1]
        if len(feature_maps) == stage_count and (norm or not intermediates_only):
            last_features = self.neck(last_features)
        if norm:
            feature_maps[-1] = last_features
        intermediates = [feature_maps[index].contiguous() for index in stage_indices]  # as Trunk returns them
        return intermediates if intermediates_only else (last_features, intermediates)

    def prune_intermediate_layers(
        self, indices: Indices = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the layers that the stages in `indices` do not need. Return the non-negative indices."""
        stage_indices, last_index = _resolve_stage_indices(len(self.backbone.stages), indices)
        removes_stages = last_index + 1 < len(self.backbone.stages)  # the norm and head need the last stage
        self.backbone.stages = self.backbone.stages[: last_index + 1]
        self.backbone.out_indices = tuple(range(last_index + 1))
        self.num_features = self.feature_info[last_index]["num_chs"]
        if prune_norm or removes_stages:
            self.neck = nn.Sequential()
        if prune_head or removes_stages:
            self.reset_classifier(0, "")
        return stage_indices

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(
        self, num_classes: int, global_pool: str | None = None, reset_other: bool = False
    ) -> None:
        """Replace the classifier. `reset_other` is ignored, because this head has no hidden layers."""
        if num_classes < 0:
            raise ValueError(f"num_classes must be positive, or 0 for no classifier; got {num_classes!r}")
        parameter = next(self.parameters())
        self.head.reset(
            num_classes,
            global_pool,
            in_features=self.num_features,
            device=parameter.device,
            dtype=parameter.dtype,
        )
        _init_linear(self.head.fc)
        self.num_classes, self.head_hidden_size = num_classes, self.head.num_features

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        stages = r"^(?:model\.)?backbone\.stages"  # `model` in MLTFeatures
        blocks: list[tuple[str, tuple[int] | None]] = [
            (rf"{stages}\.(\d+)\.(?:embedding|position)", (0,)),  # with the stage's first block
            (rf"{stages}\.(\d+)\.blocks\.(\d+)", None),
        ]
        if coarse:
            blocks = [(rf"{stages}\.(\d+)", None)]
        norm = (r"^(?:model\.)?neck", (99999,))  # timm's marker for "same group as the previous one"
        return {"stem": rf"{stages}\.0\.embedding", "blocks": [*blocks, norm]}

    def no_weight_decay(self) -> set[str]:
        """Return no names: timm's optimizers already exempt norms and biases from weight decay."""
        return set()

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.backbone.with_cp = enable

    def init_weights(self) -> None:
        """Reinitialize all weights, for example after `to_empty`."""
        for module in self.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
            _init_linear(module)
        self.init_non_persistent_buffers()

    def init_non_persistent_buffers(self) -> None:
        """Recompute the pooling indices, which a model built on the meta device lacks even after loading."""
        device = next(self.parameters()).device
        for bins in self.modules():
            if isinstance(bins, PyramidBins):
                for name, values in PyramidBins(bins.sizes).to(device).named_buffers():
                    buffer = bins.get_buffer(name)
                    setattr(bins, name, buffer.copy_(values) if buffer.device == device else values)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load `state_dict`, which may come from another task or wrapper, as with `checkpoint_path`."""
        return super().load_state_dict(remap_state_dict(state_dict, self, "", strict), strict, assign)


class MLTFeatures(FeatureGetterNet):
    """The model for `features_only=True`: timm's wrapper, with checkpoint loading and parameter groups."""

    model: MLTClassifier

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return self.model.group_matcher(coarse)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        return super().load_state_dict(
            remap_state_dict(state_dict, self.model, "model.", strict), strict, assign
        )


def _resolve_stage_indices(stage_count: int, indices: Any) -> tuple[list[int], int]:
    if isinstance(indices, Sequence) and not indices:
        raise ValueError(
            f"The indices must select at least one stage; got {indices!r}. "
            "In segmentation_models.pytorch, encoder_depth starts at 2."
        )
    return feature_take_indices(stage_count, indices)


def _init_linear(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        if module.bias is not None:  # a custom module may have none
            nn.init.zeros_(module.bias)


def _restore_buffers(model: MLTClassifier, incompatible_keys: Any) -> None:
    model.init_non_persistent_buffers()
