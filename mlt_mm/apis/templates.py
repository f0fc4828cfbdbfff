"""Resolves the "auto:NAME" values of the templates in configs/custom from the user's dataset."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log

from ..data.importers.class_list import is_file_argument, parse_classes
from ..data.label_order import LABELS_BY_NAME_KEY
from ..data.validation.problems import format_list
from ..engine.arch import adapt_to_mlt_channels, check_image_channels, inherit_arch
from ..engine.loading import read_runner_checkpoint
from ..engine.pixel_range import resolve_pixel_range
from ..engine.timm_backbone import apply_stored_backbone
from ..tasks import get_task
from ..tasks.templates import TemplateRequest
from ..utils.config_tree import DATALOADER_KEYS, list_dataset_configs, walk_dicts
from ..utils.errors import UsageError, format_count

TEMPLATE_META_KEY = "template"  # in the metainfo of a dataset, which checkpoints store

_AUTO_PREFIX = "auto:"
_VALIDATION_COUNT = 20
_MAX_WARMUP_STEPS = 500


def resolve_template(
    cfg: Config,
    splits: Sequence[str],
    classes: Sequence[str] | None,
    ignore_index: int | None,
    *,
    total_batch: int = 1,
    image_size: int | None = None,
    eval_split: str | None = None,
    checkpoint: str | None = None,
    checkpoint_meta: Mapping[str, Any] | None = None,
) -> None:
    """Resolve the values that `cfg` takes from the data: a template's "auto:" values, and `pixel_range`.

    It also takes the backbone's size from `checkpoint`, and adapts the neck or the heads to the backbone.

    Args:
        cfg: The config, which is changed in place.
        splits: The splits that the job reads.
        classes: The value of --classes.
        ignore_index: The value of --ignore-index.
        total_batch: The effective batch size, which determines the schedule.
        image_size: The value of --image-size.
        eval_split: The value of --split.
        checkpoint: The checkpoint to test or resume. Its training settings are reused.
        checkpoint_meta: The `meta` of `checkpoint`, if the caller has already read it.
    """
    template = cfg.pop("data_template", None)
    if template is None and (classes or ignore_index is not None):
        raise UsageError(
            "--classes and --ignore-index are for the templates in configs/custom. This config states "
            "its classes itself, in each dataset's metainfo."
        )
    if image_size:
        _check_image_size_applies(cfg, template is not None)
    if eval_split:
        _check_split_applies(cfg, template is not None, eval_split)
    if checkpoint and checkpoint_meta is None:
        checkpoint_meta = read_runner_checkpoint(checkpoint)["meta"]
    if template is not None:
        request = replace(
            _create_request(cfg, splits, classes, ignore_index),
            name=template.get("name"),
            image_size=image_size,
            eval_split=eval_split or "val",
        )
        if checkpoint and checkpoint_meta is not None:
            request = _apply_checkpoint_meta(request, checkpoint_meta.get("dataset_meta") or {}, checkpoint)
            apply_stored_backbone(cfg, checkpoint_meta)
        _fill_template(cfg, template, request, total_batch)
    inherit_arch(cfg, checkpoint_meta or {})
    check_image_channels(cfg)
    adapt_to_mlt_channels(cfg)
    get_task(cfg).validate_model_config(cfg, is_new_run=checkpoint is None)
    resolve_pixel_range(cfg, {"meta": checkpoint_meta} if checkpoint else None)


def _check_image_size_applies(cfg: Config, is_template: bool) -> None:
    """Raise unless both the training and the test pipeline take their size from the template."""
    for name in filter(cfg.get, DATALOADER_KEYS):
        pipeline = [dataset.get("pipeline") for dataset in list_dataset_configs(cfg[name])]
        sizes = [step.get(key) for step in walk_dicts(pipeline) for key in ("scale", "crop_size")]
        if not (is_template and any(map(is_auto_value, sizes))):
            raise UsageError(
                "--image-size is for the templates in configs/custom, and this config sets its sizes itself. "
                "Pass --cfg-options train_dataloader.dataset.pipeline.N.scale=... for the resizing step N, "
                "and likewise its crop_size, val_dataloader and test_dataloader."
            )


def _check_split_applies(cfg: Config, is_template: bool, eval_split: str) -> None:
    """Raise unless the template selects the files of the test set: any others would ignore --split."""
    datasets = list_dataset_configs(cfg.test_dataloader)
    paths = [dataset[key] for dataset in datasets for key in ("ann_file", "data_prefix") if dataset.get(key)]
    if not (is_template and all(map(is_auto_value, paths))):
        raise UsageError(
            f"--split {eval_split} is for the templates in configs/custom, and this config names its test "
            "set itself. Omit --split, and select other data with --cfg-options "
            "test_dataloader.dataset.ann_file or data_prefix."
        )


def is_auto_value(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_AUTO_PREFIX)


def _create_request(
    cfg: Config, splits: Sequence[str], classes: Sequence[str] | None, ignore_index: int | None
) -> TemplateRequest:
    for_masks = get_task(cfg).has_label_maps
    if ignore_index is not None and not for_masks:
        raise UsageError("--ignore-index is for semantic segmentation. Omit it.")
    loaders = [cfg[name] for name in DATALOADER_KEYS]
    root = Path(list_dataset_configs(loaders[0 if "train" in splits else 2])[0]["data_root"])
    names = parse_classes(classes, for_masks=for_masks, ignore_index=ignore_index) if classes else None
    class_file = classes[0] if classes and len(classes) == 1 and is_file_argument(classes[0]) else None
    return TemplateRequest(root, splits, names, ignore_index, class_file=class_file)


def _fill_template(
    cfg: Config, template: Mapping[str, Any], request: TemplateRequest, total_batch: int
) -> None:
    summary = get_task(cfg).summarize_dataset(request)
    recorded = {"name": request.name, "image_size": request.image_size}
    template_meta = {**summary.template_meta, **{key: value for key, value in recorded.items() if value}}
    metainfo = {"classes": tuple(summary.classes), TEMPLATE_META_KEY: template_meta, **summary.metainfo}
    values = {"metainfo": metainfo, "num_classes": len(summary.classes), **summary.values}
    values |= _compute_schedule(
        cfg.train_cfg.max_epochs, template, math.ceil(summary.image_count / total_batch)
    )
    for key in list(cfg):
        cfg[key] = _replace_auto_values(cfg[key], values)
    cfg[LABELS_BY_NAME_KEY] = True
    description = f"{len(summary.classes)} classes: {format_list(summary.classes)}. {summary.description}"
    if "train" in request.splits:
        description += f" {format_count(summary.image_count, 'training image')},"
        description += f" for {format_count(values['epochs'], 'epoch')}."
    print_log(description)


def _apply_checkpoint_meta(
    request: TemplateRequest, dataset_meta: Mapping[str, Any], checkpoint: str
) -> TemplateRequest:
    """Return `request` with the settings in `dataset_meta`. Raise if an option contradicts them."""
    template_meta = dict(dataset_meta.get(TEMPLATE_META_KEY) or {})
    classes = list(dataset_meta.get("classes") or ()) or None
    for flag, requested, stored in (
        ("--classes", request.classes, classes),
        ("--image-size", request.image_size, template_meta.get("image_size")),
        (
            "--ignore-index",
            request.ignore_index,
            template_meta.get("void_label") if "train" in request.splits else None,
        ),
    ):
        if None not in (requested, stored) and requested != stored:
            raise UsageError(
                f"{checkpoint} was trained with {flag} {stored}, not {requested}. Omit the option."
            )
    ignore_index = template_meta.get("void_label") if request.ignore_index is None else request.ignore_index
    return replace(
        request,
        classes=classes or request.classes,
        ignore_index=ignore_index,
        template_meta=template_meta,
        image_size=request.image_size or template_meta.get("image_size"),
    )


def _compute_schedule(epochs: int | str, template: Mapping[str, Any], steps_per_epoch: int) -> dict[str, int]:
    steps_per_epoch = max(steps_per_epoch, 1)
    if isinstance(epochs, str):
        min_epochs, max_epochs = (math.ceil(steps / steps_per_epoch) for steps in template["steps"])
        epochs = int(min(max(template["epochs"], min_epochs), max_epochs))
    return {
        "epochs": epochs,
        "interval": math.ceil(epochs / _VALIDATION_COUNT),
        "warmup_steps": min(max(epochs * steps_per_epoch // 10, 2), _MAX_WARMUP_STEPS),
    }


def _replace_auto_values(node: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(node, dict):
        return {key: _replace_auto_values(value, values) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_replace_auto_values(value, values) for value in node)
    if is_auto_value(node):
        return values[node.removeprefix(_AUTO_PREFIX)]
    return node
