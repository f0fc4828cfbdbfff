"""The --smoke-test option, which reduces a job to a few small steps."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..data.paths import EVALUATOR_OUTPUTS
from ..tasks import get_task
from ..utils.config_tree import (
    DATALOADER_KEYS,
    as_list,
    get_preprocessor_config,
    list_dataset_configs,
    walk_dicts,
)
from .batch_size import get_batch_sizes
from .work_dir import SMOKE_TEST_DIRECTORY

STEPS = 3
BATCH_SIZE = 2  # the minimum for BatchNorm in UperNet's 1×1 pooling branch
VAL_IMAGES = 4
LONGEST_SIDE = 512
_SIZE_KEYS = ("scale", "scales", "img_scale", "crop_size", "size", "stride")


def reduce_to_smoke_test(cfg: Config, ranks: int) -> None:
    """Reduce the steps, batch size and images of `cfg`. Keep the model, optimizer, transforms and metrics."""
    # A checkpoint to resume gets the resume checks, but only its weights are loaded: its step is too high.
    if cfg.resume:
        cfg.rehearse_resume_with_batch = get_batch_sizes(cfg, ranks).total
        cfg.rehearse_resume_config = cfg.pretty_text
    cfg.resume = False
    # The real work directory must not get a `last_checkpoint`, which a later --resume would use.
    cfg.work_dir = str(Path(cfg.work_dir, SMOKE_TEST_DIRECTORY))
    _redirect_evaluator_outputs(cfg)
    _reduce_schedule(cfg)
    _reduce_datasets(cfg, ranks)
    _reduce_image_sizes(cfg)


def restore_reduced_settings(reduced: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
    """Return the config that the full job would have after its model is built.

    Constructors modify the model config, and only the `reduced` model has been built.
    """
    model = reduced["model"]
    preprocessor = get_preprocessor_config(original)
    nodes = zip(walk_dicts(model.get("data_preprocessor")), walk_dicts(preprocessor), strict=False)
    for node, original_node in nodes:
        node.update({key: original_node[key] for key in _SIZE_KEYS if key in original_node})
    return {**original, "model": {**model, "test_cfg": original["model"].get("test_cfg")}}


def _redirect_evaluator_outputs(cfg: Config) -> None:
    for metric in walk_dicts(cfg.get("val_evaluator")):
        for key in filter(metric.get, EVALUATOR_OUTPUTS):
            metric[key] = str(Path(cfg.work_dir, key, Path(metric[key]).name))


def _reduce_schedule(cfg: Config) -> None:
    by_epoch = "max_epochs" in cfg.train_cfg
    length = 1 if by_epoch else STEPS
    cfg.train_cfg.update({"max_epochs" if by_epoch else "max_iters": length})
    cfg.train_cfg.update(val_begin=1, val_interval=length, dynamic_intervals=None)
    for scheduler in as_list(cfg.get("param_scheduler")):
        # `end` defaults to the end of the run, which may now precede the scheduler's `begin`.
        scheduler.setdefault("end", scheduler.get("begin", 0) + STEPS)
    hooks = cfg.setdefault("default_hooks", {})
    hooks["logger"] = {"type": "LoggerHook", **(hooks.get("logger") or {}), "interval": 1}
    # Replace the hook, which may write and delete files in an `out_dir` with real checkpoints.
    hooks["checkpoint"] = {"type": "CheckpointHook", "by_epoch": by_epoch, "interval": length}


def _reduce_datasets(cfg: Config, ranks: int) -> None:
    batch_size = BATCH_SIZE * cfg.get("accumulate", 1)
    for name, image_count in (("train_dataloader", STEPS * batch_size), ("val_dataloader", VAL_IMAGES)):
        if loader := cfg.get(name):
            loader.num_workers = min(loader.get("num_workers", 0), 1)
            for dataset in list_dataset_configs(loader):
                dataset["indices"] = image_count * ranks
    cfg.train_dataloader.batch_size = batch_size


def _reduce_image_sizes(cfg: Config) -> None:
    """Scale all sizes in pixels by one factor, so that crops, resizes and padding still agree."""
    sections = [cfg.model.get("data_preprocessor"), cfg.get("data_preprocessor"), cfg.model.get("test_cfg")]
    sections += [cfg.get(name) for name in DATALOADER_KEYS]
    size_entries = [
        (node, key)
        for node in walk_dicts(sections)
        for key in _SIZE_KEYS
        if _list_side_lengths(node.get(key))
    ]
    sides = [side for node, key in size_entries for side in _list_side_lengths(node[key]) if side > 0]
    if max(sides, default=0) > LONGEST_SIDE:
        factor = max(LONGEST_SIDE / max(sides), get_task(cfg).get_min_image_side(cfg) / min(sides))
        for node, key in size_entries:
            node[key] = _scale_size(node[key], factor)


def _list_side_lengths(size: Any) -> list[int]:
    if isinstance(size, list | tuple):
        return [side for item in size for side in _list_side_lengths(item)]
    return [size] if type(size) is int else []


def _scale_size(size: Any, factor: float) -> Any:
    if isinstance(size, list | tuple):
        return type(size)(_scale_size(item, factor) for item in size)
    # Some necks need multiples of 32.
    return min(size, max(32, round(size * factor / 32) * 32)) if type(size) is int else size
