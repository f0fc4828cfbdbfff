"""The initial weights of a training job: --pretrained, --backbone, and the distillation stage."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from mmengine.config import Config
from mmengine.dist import barrier
from mmengine.hooks import Hook

from ..checkpoint.hub import is_hub_source
from ..checkpoint.layouts import select_by_prefix
from ..checkpoint.selection import resolve_checkpoint
from ..config.default_workers import DEFAULT_WORKERS_KEY, has_default_workers
from ..config.loading import read_config
from ..config.shipped import config_path
from ..data.images import read_image_shape
from ..data.unlabelled import list_image_paths
from ..engine.distillation import set_teacher
from ..engine.hooks.pretrained import MLTPretrainedHook
from ..engine.hub_sources import pin_hub_sources
from ..engine.loading import read_runner_checkpoint
from ..engine.pretrained import (
    check_pretrained_weights,
    prepare_for_distilled_weights,
    resolve_frozen_stages,
    set_partial_load,
    set_pretrained,
    set_resume,
)
from ..engine.runner import MLTRunner
from ..engine.timm_backbone import adapt_channels, set_timm_backbone
from ..engine.work_dir import check_training_outputs, delete_checkpoints
from ..tasks.templates import compute_median_size, round_to_stride
from ..utils.atomic import write_atomically
from ..utils.config_tree import get_preprocessor_config
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError, format_count
from ..weights import unwrap_model
from .distillation_images import list_evaluation_configs, list_training_images, select_unlabeled_images
from .options import TrainOptions, convert_path, expand_path

DISTILL = "distill"  # the value of --pretrained, and the stage's subdirectory in the work directory
IMAGE_LIST_FILENAME = "images.json"
_BASE_CONFIG = "distill_mlt_8xb64-100k"
_CROP_AREA_RANGE = (0.2, 1.0)
_MIN_CROP_SIDE = 64  # BatchNorm needs more than one position at stride 32
_MAX_MEASURED_IMAGES = 50

# Runs a nested training job with additional hooks, and returns its last checkpoint.
StageFunction: TypeAlias = Callable[[TrainOptions, Sequence[Hook]], str | None]


def resolve_initial_weights(cfg: Config, options: TrainOptions) -> None:
    """Apply the options that select the backbone and its weights, and check them before any data is read."""
    set_resume(cfg, options.resume_source)
    if options.backbone is not None:
        if options.arch:
            raise UsageError(
                "--arch selects a size of MLT, which --backbone replaces. Pass only one of the two."
            )
        set_timm_backbone(cfg, options.backbone)
    if _is_distilling(options) and not cfg.resume:
        _check_distillation(cfg, options)
    else:
        _resolve_existing_weights(cfg, options)
    if options.partial_load:
        set_partial_load(cfg)
    if options.backbone is not None:
        adapt_channels(cfg)


def create_pretraining_hooks(cfg: Config, options: TrainOptions, run_stage: StageFunction) -> list[Hook]:
    """Return the hook that distills the backbone, unless fine-tuning already has a checkpoint to resume."""
    return (
        [DistillationStageHook(options, run_stage)] if _is_distilling(options) and not cfg.load_from else []
    )


class DistillationStageHook(Hook):
    """Distills the backbone in a nested job, just before the first fine-tuning step.

    At that point the fine-tuning job has built and checked its model, datasets, optimizer and outputs.
    """

    priority = "HIGHEST"  # before any hook copies the weights or starts a timer

    def __init__(self, options: TrainOptions, run_stage: StageFunction) -> None:
        self.options, self.run_stage = options, run_stage

    def before_train(self, runner: MLTRunner) -> None:
        options = self.options
        stage_options = TrainOptions(
            config=_build_stage_config(runner, options),
            work_dir=Path(runner.cfg.work_dir, DISTILL),
            overwrite=runner.overwrite,
            resume=options.resume_source == "auto" and not options.smoke_test,
            launcher=runner.launcher,
            accumulate=runner.batch.accumulation_steps,
            teacher=options.teacher,
            teacher_weights=options.teacher_weights,
            amp=options.amp,
            backend=options.backend,
            compile=options.compile,
            smoke_test=options.smoke_test,
            verbose=options.verbose,
        )
        hooks = [_DeleteCheckpointsHook(runner.cfg)] if runner.overwrite else []
        checkpoint = str(self.run_stage(stage_options, hooks))
        # Rank 0 broadcasts the file, so the other nodes need no access to the work directory.
        state = select_by_prefix("backbone.", read_runner_checkpoint(checkpoint)["state_dict"])
        unwrap_model(runner.model).backbone.load_state_dict(state)
        for hook in runner.hooks:
            if isinstance(hook, MLTPretrainedHook):
                hook.required = False
        runner.logger.info(f"Stage 2 of 2: fine-tuning from the backbone in {checkpoint}")


class _DeleteCheckpointsHook(Hook):
    """Deletes the replaced run's fine-tuning checkpoints, which --resume would prefer to this stage's."""

    priority = "HIGHEST"

    def __init__(self, cfg: Config) -> None:
        self.cfg, self.has_deleted = cfg, False

    def after_train_iter(self, runner: MLTRunner, *args: Any, **kwargs: Any) -> None:
        if not self.has_deleted:
            self.has_deleted = True
            delete_checkpoints(self.cfg)


def _is_distilling(options: TrainOptions) -> bool:
    return isinstance(options.pretrained, str) and options.pretrained.lower() == DISTILL


def _resolve_existing_weights(cfg: Config, options: TrainOptions) -> None:
    # A resumed run may repeat its whole command, or omit --pretrained.
    for flag, value in (("--unlabeled", options.unlabeled), ("--distill-steps", options.distill_steps)):
        if value is not None and not _is_distilling(options):
            raise UsageError(f"{flag} has no effect without --pretrained distill. Add that, or omit {flag}.")
    source = convert_path(options.pretrained)
    if source is not None and not _is_distilling(options):
        is_unused = source.lower() == "none" or cfg.resume
        set_pretrained(cfg, source if is_unused or is_hub_source(source) else resolve_checkpoint(source))
    pin_hub_sources(cfg)
    check_pretrained_weights(cfg)
    resolve_frozen_stages(cfg, is_explicit="model.backbone.frozen_stages" in options.overrides)
    if not _is_distilling(options):
        set_teacher(cfg, convert_path(options.teacher), convert_path(options.teacher_weights))


def _check_distillation(cfg: Config, options: TrainOptions) -> None:
    prepare_for_distilled_weights(cfg)
    stage_cfg = _read_base_config()
    set_teacher(stage_cfg, convert_path(options.teacher), convert_path(options.teacher_weights))
    if (directory := options.unlabeled) is not None:
        run_on_rank_zero(lambda: len(list_image_paths(expand_path(directory), "--unlabeled")))
    stage_cfg.work_dir = str(Path(cfg.work_dir, DISTILL))
    set_resume(stage_cfg, options.resume_source)
    run_on_rank_zero(lambda: check_training_outputs(stage_cfg, options.overwrite))


def _read_base_config() -> Config:
    return read_config(config_path(_BASE_CONFIG))[0]


def _build_stage_config(runner: MLTRunner, options: TrainOptions) -> Config:
    """Return the distillation config for the backbone, the images and the batch size of `runner`."""
    cfg, stage_cfg = runner.cfg, _read_base_config()
    training_images = list_training_images(runner.train_dataloader.dataset)
    images = training_images + _list_extra_images(runner, options)
    # As many epochs as fine-tuning has, but over all images.
    default_steps = math.ceil(runner.max_iters * len(images) / len(training_images))
    steps = options.distill_steps or min(default_steps, stage_cfg.train_cfg.max_iters)
    _set_schedule(stage_cfg, steps)
    _set_student(stage_cfg, cfg)

    crop = stage_cfg.train_dataloader.dataset.pipeline[1]
    short_side = run_on_rank_zero(lambda: _measure_short_side(training_images, options.image_size))
    crop.scale = round_to_stride(max(short_side, _MIN_CROP_SIDE), crop.scale)
    crop.crop_ratio_range = _CROP_AREA_RANGE
    image_list = Path(cfg.work_dir, DISTILL, IMAGE_LIST_FILENAME).absolute()
    write_atomically(image_list, json.dumps(images, indent=0))  # every rank: nodes may not share files
    barrier()  # rank 0 deletes partial files when it locks the directory
    # With `indices`, --resume rejects a changed number of images.
    stage_cfg.train_dataloader.dataset.update(data_root=None, ann_file=str(image_list), indices=len(images))
    stage_cfg.train_dataloader.update(
        batch_size=runner.batch.total // runner.world_size, num_workers=runner.train_dataloader.num_workers
    )
    default_workers = (
        stage_cfg.train_dataloader.num_workers if has_default_workers(cfg, "train_dataloader") else 0
    )
    stage_cfg[DEFAULT_WORKERS_KEY] = {"train_dataloader": default_workers}
    stage_cfg.total_batch = {"size": runner.batch.total, "gpus": runner.world_size}
    stage_cfg.auto_scale_lr.base_batch_size = runner.batch.total
    stage_cfg.update({key: cfg[key] for key in ("randomness", "env_cfg", "check_data") if key in cfg})
    if isinstance(cfg.get("pixel_range"), tuple):
        stage_cfg.pixel_range = cfg.pixel_range
    runner.logger.info(
        f"Stage 1 of 2: distillation on {format_count(len(images), 'image')} for "
        f"{format_count(steps, 'step')}, with crops of {crop.scale}×{crop.scale}."
    )
    # Without a file name, the config is not compared with the shipped file, and its copy is config.py.
    return Config(stage_cfg.to_dict())


def _list_extra_images(runner: MLTRunner, options: TrainOptions) -> list[str]:
    if (directory := options.unlabeled) is None:
        return []
    evaluation_configs = list_evaluation_configs(options, runner.train_dataloader.dataset)
    return run_on_rank_zero(lambda: select_unlabeled_images(directory, runner, evaluation_configs))


def _set_schedule(stage_cfg: Config, steps: int) -> None:
    stage_cfg.train_cfg.max_iters = steps
    warmup, checkpoint_hook = stage_cfg.param_scheduler[0], stage_cfg.default_hooks.checkpoint
    warmup.end = min(max(steps // 10, 2), warmup.end)
    checkpoint_hook.update(interval=min(math.ceil(steps / 4), checkpoint_hook.interval), max_keep_ckpts=1)
    stage_cfg.default_hooks.logger.interval = min(steps, 20)


def _set_student(stage_cfg: Config, cfg: Config) -> None:
    """Copy the backbone and the input normalization of `cfg`. All stages train and are supervised."""
    excluded_keys = ("out_indices", "frozen_stages", "norm_eval", "partial_load")
    stage_cfg.model.backbone = {
        key: value for key, value in cfg.model.backbone.items() if key not in excluded_keys
    }
    stage_cfg.model.backbone._scope_ = cfg.default_scope  # custom classes may be in that toolbox's registry
    preprocessor = get_preprocessor_config(cfg)
    stage_cfg.data_preprocessor = {
        "mean": preprocessor.get("mean"),
        "std": preprocessor.get("std"),
        "to_rgb": any(map(preprocessor.get, ("to_rgb", "bgr_to_rgb", "rgb_to_bgr"))),
    }


def _measure_short_side(paths: Sequence[str], long_side: int | None) -> int:
    """Return the short side of the median image, after it is resized to `long_side` if that is set."""
    sizes = []
    for path in paths[:: math.ceil(len(paths) / _MAX_MEASURED_IMAGES)]:
        with suppress(UsageError):  # the image loader reports an unreadable file
            sizes.append(read_image_shape(path))
    size = compute_median_size(sizes or [(224, 224)])
    return min(size) * (long_side or max(size)) // max(size)
