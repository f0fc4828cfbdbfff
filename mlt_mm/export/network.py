"""Selects the part of a trained model that is exported."""

from typing import Any, Literal

from torch import Tensor

from ..models.backbone import MLT
from ..models.timm_features import MODEL_ADVICE, MLTTimmBackbone
from ..tasks import get_task
from ..tasks.export import ExportNetwork
from ..tasks.trained_model import TrainedModel
from ..utils.errors import UsageError

Part = Literal["backbone", "backbone and neck"]


class BackboneNetwork(ExportNetwork):
    task = "backbone"

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.model(images)


class BackboneAndNeckNetwork(ExportNetwork):
    task = "backbone and neck"

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        feature_maps = tuple(self.model.extract_feat(images))
        if any(features.ndim != 4 for features in feature_maps):
            raise ValueError("its neck does not output feature maps")
        return feature_maps

    def get_metadata(self, trained: TrainedModel) -> dict[str, Any]:
        return {"classes": trained.classes}


def build_export_network(trained: TrainedModel, source: str, part: Part | None) -> ExportNetwork:
    """Return `part` of `trained`, or else the whole model."""
    model = trained.model
    if not isinstance(getattr(model, "backbone", None), MLT | MLTTimmBackbone):
        raise UsageError(
            f"The backbone of {source} is neither MLT nor a timm model from `train --backbone`. MMDeploy "
            "exports other OpenMMLab models."
        )
    if part == "backbone":
        # The config may request only the last feature map.
        model.backbone.out_indices = tuple(range(max(model.backbone.out_indices) + 1))
        return BackboneNetwork(model.backbone)
    return (
        BackboneAndNeckNetwork(model) if part else get_task(trained.cfg).build_export_network(model, source)
    )


def get_advice(network: ExportNetwork) -> str:
    """Return the remedy for a `network` that cannot be traced, or whose graph fails the verification."""
    advice = [] if isinstance(network, BackboneNetwork) else [network.partial_export_advice]
    if any(isinstance(module, MLTTimmBackbone) for module in network.modules()):
        advice.append(
            "A timm backbone exports only if it runs at dynamic image sizes, which those with window "
            f"attention or position embeddings usually do not. {MODEL_ADVICE}"
        )
    return " ".join(advice)
