"""Adaptations of a config's test pipeline, for prediction, export, submission and test-time augmentation."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from mmengine.config import Config

from ..utils.config_tree import get_type_name, list_dataset_configs, walk_dicts

_BUILTIN_PACKAGES = ("mmcv", "mmdet", "mmpretrain", "mmseg", "mlt_mm")


def get_test_dataset(cfg: Config) -> dict[str, Any]:
    """Return the config of the first test dataset, or else of the first validation dataset, or else {}."""
    datasets = list_dataset_configs(cfg.get("test_dataloader") or cfg.get("val_dataloader"))
    return datasets[0] if datasets else {}


def get_test_pipeline(cfg: Config) -> list[dict[str, Any]]:
    """Return a copy of the test pipeline that reads local files, whatever storage the training used."""
    pipeline = deepcopy(list(get_test_dataset(cfg).get("pipeline") or cfg.get("test_pipeline") or ()))
    for step in walk_dicts(pipeline):
        step.pop("backend_args", None)
        step.pop("file_client_args", None)
    return pipeline


def remove_annotation_loaders(pipeline: Sequence[Any]) -> list[Any]:
    """Return `pipeline` without the steps that load annotations, including those in nested `transforms`."""
    steps: list[Any] = []
    for step in pipeline:
        if isinstance(step, list):
            # These are TestTimeAug's alternatives. An empty list of them would produce no view at all.
            if alternatives := remove_annotation_loaders(step):
                steps.append(alternatives)
        elif isinstance(step.get("transforms"), list | tuple):
            steps.append({**step, "transforms": remove_annotation_loaders(step["transforms"])})
        elif "Annotation" not in get_type_name(step):
            steps.append(step)
    return steps


def add_flip_augmentation(pipeline: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `pipeline` with a TestTimeAug step that yields the image and its horizontal flip."""
    *transforms, pack_step = pipeline
    if "meta_keys" in pack_step:
        pack_step = {**pack_step, "meta_keys": (*pack_step["meta_keys"], "flip", "flip_direction")}
    flips = [{"type": "RandomFlip", "prob": probability} for probability in (0.0, 1.0)]
    return [*transforms, {"type": "TestTimeAug", "transforms": [flips, [pack_step]]}]


def get_builtin_type_name(component: Any, *toolboxes: str) -> str:
    """Return the class name of `component` if a known package or one of `toolboxes` defines it, else "".

    A user's class may do something else under a well-known name.
    """
    component_type = type(component)
    is_builtin = component_type.__module__.partition(".")[0] in (*_BUILTIN_PACKAGES, *toolboxes)
    return component_type.__name__ if is_builtin else ""
