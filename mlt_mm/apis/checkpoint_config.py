"""The test config of a checkpoint that is given without one.

The stored config is untrusted. So the config starts as a shipped template, which supplies the hooks, the
visualizer and the runtime settings, and only allow-listed entries of the checkpoint are copied into it.
"""

import shlex
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..checkpoint.reading import is_remote
from ..config.allowlist import check_plain_values
from ..config.loading import read_config
from ..config.overrides.key_paths import get_children, get_value
from ..config.shipped import config_path, list_config_names
from ..config.stored_data import (
    DROPPED_KEYS,
    check_setting,
    create_untrusted_entry_error,
    extract_dataset,
    extract_metrics,
    is_local_path,
)
from ..data.paths import move_data_root
from ..tasks.pipeline import get_test_dataset
from ..trained import load_trained
from ..utils.config_tree import get_type_name
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError
from .templates import TEMPLATE_META_KEY, is_auto_value

# For the checkpoints that record no template name, by `default_scope`.
_DEFAULT_TEMPLATES = {
    "mmpretrain": "classification",
    "mmdet": "instance_segmentation",
    "mmseg": "semantic_segmentation",
}
_DATA_SETTINGS = ("exif", "iscrowd", "check_data", "allow_duplicate_images", "labels_by_name")
# `indices` selects samples of one particular dataset, as in a smoke test.
_DERIVED_KEYS = (*DROPPED_KEYS, *_DATA_SETTINGS, "type", "data_root", "indices")
_PATH_KEYS = ("ann_file", "data_prefix")
_TRAINING_KEYS = ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler")
_VALIDATION_KEYS = ("val_dataloader", "val_cfg", "val_evaluator")


def build_checkpoint_config(source: str, *, has_data_root: bool, tta: bool) -> tuple[Config, dict[str, Any]]:
    """Return the config that tests the checkpoint `source`, and the paths of the run's test set.

    Args:
        source: The path or URL of the checkpoint.
        has_data_root: Whether --data-root replaces the data root of the training run.
        tta: The value of --tta.
    """
    try:
        # mmengine's downloader has a barrier, so every rank must call it.
        stored, pipeline, dataset_meta = (
            _read_checked_entries(source)
            if is_remote(source)
            else run_on_rank_zero(lambda: _read_checked_entries(source))
        )
        if tta and stored.get("tta_pipeline"):
            raise create_untrusted_entry_error(source, "tta_pipeline", ...)
        cfg = _merge_into_template(stored, pipeline, dataset_meta, source, has_data_root)
        dataset = get_test_dataset(Config(stored))
        return cfg, {key: dataset[key] for key in _PATH_KEYS if key in dataset}
    except UsageError as error:
        if "--config" not in str(error):
            raise
        raise UsageError(
            f"{error}\nThe test command takes the config as its first argument, in place of --config:\n"
            f"  mlt-mm test CONFIG {shlex.quote(source)}"
        ) from error


def _read_checked_entries(source: str) -> tuple[dict[str, Any], list[dict[str, Any]], dict[str, Any]]:
    """Return the stored config, its test pipeline and the dataset metadata.

    `load_trained` builds the model and the pipeline under the allow-list, so they are safe to rebuild.
    """
    trained = load_trained(source, device="cpu")
    return trained.cfg.to_dict(), trained.pipeline, dict(trained.dataset_meta)


def _merge_into_template(
    stored: dict[str, Any],
    pipeline: list[dict[str, Any]],
    dataset_meta: dict[str, Any],
    source: str,
    has_data_root: bool,
) -> Config:
    template_meta, loader = dataset_meta.get(TEMPLATE_META_KEY), stored.get("test_dataloader")
    if not (isinstance(loader, dict) and pipeline):
        raise UsageError(f"The config stored in {source} has no test set. Pass one that has with --config.")
    is_template = isinstance(template_meta, dict)
    cfg = _read_template(stored["default_scope"], get_children(template_meta).get("name"), source)
    cfg.pop("data_preprocessor", None)  # `load_trained` has moved the checkpoint's into its model
    cfg.model = stored["model"]
    settings = {key: stored[key] for key in _DATA_SETTINGS if key in stored}
    check_plain_values(settings, source)
    cfg.update(settings)
    cfg.test_dataloader = {**cfg.test_dataloader, **_get_loader_settings(loader, cfg.test_dataloader)}
    if is_template:
        _copy_changed_settings(stored, cfg, source)
        dataset = cfg.test_dataloader.dataset
        cfg.test_dataloader.dataset = {**dataset, "pipeline": _merge_pipelines(pipeline, dataset.pipeline)}
        if not has_data_root:
            move_data_root(cfg, _get_data_root(stored, source))
    else:
        cfg.test_dataloader.dataset = {**extract_dataset(stored, source), "pipeline": pipeline}
        metrics = extract_metrics(stored, source)
        cfg.test_evaluator = metrics if len(metrics) > 1 else metrics[0]
        cfg.update(dict.fromkeys((*_TRAINING_KEYS, *_VALIDATION_KEYS, "data_template", "data_root")))
        cfg.default_hooks.checkpoint = None  # its interval is an "auto:" value
    return cfg


def _read_template(scope: str, name: Any, source: str) -> Config:
    full_name = f"custom/{name or _DEFAULT_TEMPLATES.get(scope)}"
    # `config_path` first, because `read_config` prefers a file of that name in the current directory.
    cfg = read_config(config_path(full_name))[0] if full_name in list_config_names() else None
    if cfg is None or cfg.default_scope != scope:
        raise UsageError(
            f"{source} was not trained with a template or a task that this mlt-mm ships. Pass its config "
            "file with --config."
        )
    return cfg


def _copy_changed_settings(stored: dict[str, Any], template: Config, source: str) -> None:
    """Apply to `template` the dataset and metric settings that the training run changed, or raise."""
    for path in (("test_dataloader", "dataset"), ("test_evaluator",)):
        node, template_node = get_value(stored, path), get_value(dict(template.items()), path)
        if not isinstance(node, dict) or get_type_name(node) != get_type_name(template_node):
            raise create_untrusted_entry_error(source, ".".join(path), node)
        for key, value in node.items():
            is_derived = key in _DERIVED_KEYS or is_auto_value(template_node.get(key))
            if not is_derived and value != template_node.get(key):
                check_setting(key, value, source)
                template_node[key] = value


def check_run_paths(cfg: Config, run_paths: dict[str, Any], source: str) -> None:
    """Raise if the resolved `cfg` tests other files than the `run_paths` of the checkpoint `source`."""
    for key, run_path in run_paths.items():
        if (path := get_test_dataset(cfg).get(key)) != run_path:
            raise UsageError(
                f"{source} was validated with {key}={run_path!r}, but the data now gives {path!r}. To test "
                "on the former, pass the run's config before the checkpoint. For the latter, pass "
                "--data-root."
            )


def _get_loader_settings(stored_loader: dict[str, Any], template_loader: dict[str, Any]) -> dict[str, int]:
    """Return the stored batch size and worker count, at most the template's, which bound the resources."""
    return {
        key: min(value, template_loader[key])
        for key, minimum in (("batch_size", 1), ("num_workers", 0))
        if type(value := stored_loader.get(key)) is int and value >= minimum
    }


def _merge_pipelines(stored: list[dict[str, Any]], template: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `stored` with the annotation loader of `template`, which suits the tested data."""
    loaders = [step for step in template if "Annotation" in get_type_name(step)]
    return [loaders[0] if loaders and "Annotation" in get_type_name(step) else step for step in stored]


def _get_data_root(stored: dict[str, Any], source: str) -> str:
    root: Any = get_test_dataset(Config(stored)).get("data_root")
    if not (root and is_local_path(root) and Path(root).expanduser().exists()):
        raise UsageError(f"{source} was trained on {root!r}, which does not exist here. Pass --data-root.")
    return root
