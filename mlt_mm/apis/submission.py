"""Implements --submit: predictions for a test set that only an evaluation server can score."""

from copy import deepcopy
from pathlib import Path

from mmengine.config import Config

from ..tasks import get_task
from ..tasks.base import get_import_path
from ..tasks.pipeline import remove_annotation_loaders
from ..utils.config_tree import get_type_name, list_dataset_configs
from ..utils.errors import UsageError


def set_submission(cfg: Config, output_directory: Path) -> list[Path]:
    """Make `cfg` predict the test split and write archives to `output_directory`. Return their paths."""
    cfg.test_dataloader = deepcopy(cfg.get("test_dataloader"))  # it may share its dict with val_dataloader
    datasets = list_dataset_configs(cfg.test_dataloader)
    dataset_types = " and ".join(map(get_type_name, datasets))
    metric_types = get_task(cfg).submission_metrics
    if dataset_types not in metric_types:
        raise UsageError(
            f"This config tests on {dataset_types or 'nothing'}, but for its task --submit supports "
            f"{' or '.join(metric_types) or 'no dataset'}. Use --out to save the predictions."
        )
    (dataset,), metric_type = datasets, metric_types[dataset_types]
    if not dataset.get("data_root"):
        raise UsageError("--submit finds the test set under the dataset's data_root. Set it in the config.")
    arguments = {"output_directory": str(output_directory), **metric_type.select_test_split(dataset)}
    dataset.update(test_mode=True, pipeline=remove_annotation_loaders(dataset["pipeline"]))
    if cfg.get("tta_pipeline"):
        cfg.tta_pipeline = remove_annotation_loaders(cfg.tta_pipeline)
    cfg.test_evaluator = {"type": get_import_path(metric_type), **arguments}
    return [output_directory / name for name in metric_type.archive_names]
