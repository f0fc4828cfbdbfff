"""A model with the config and dataset metadata that inference needs. `load_trained` creates it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope

from ..utils.drawing import Color


@dataclass(frozen=True)
class TrainedModel:
    model: Any  # the toolbox's model, in eval mode
    cfg: Config  # in a stored config, only the model and `pipeline` pass the allowlist: build nothing else
    pipeline: list[dict[str, Any]]  # the test transforms; empty if the config has no test or val dataset
    classes: tuple[str, ...]  # one name for each label; its index if the checkpoint has no name for it
    palette: tuple[Color, ...]  # one RGB color for each label
    dataset_meta: Mapping[str, Any]
    is_exported: bool = False  # if so, `model` runs an ONNX graph, and the other fields are from its metadata

    def scope(self) -> AbstractContextManager[None]:
        """Temporarily select the registries of this model's toolbox. mmengine has one scope per process."""
        return DefaultScope.overwrite_default_scope(self.cfg.default_scope)
