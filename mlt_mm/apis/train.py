"""Training: `TrainOptions` -> `resolve_config` -> `validate_config` -> mmengine's Runner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import get_world_size
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.runner import Runner

from ..checkpoint.hub import HUB_PREFIX
from ..config.overrides.key_paths import get_value
from ..config.overrides.verification import verify_options
from ..data.validation.paths import check_data_paths
from ..engine.backend import is_compiled, set_backend
from ..engine.batch_size import get_batch_sizes, is_batch_size_explicit, set_batch_size
from ..engine.loading import read_runner_checkpoint
from ..engine.optim.amp import enable_amp_training, is_mixed_precision
from ..engine.optim.schedule import check_schedule_length
from ..engine.runner import MLTRunner, build_runner
from ..engine.smoke_test import reduce_to_smoke_test
from ..engine.work_dir import check_training_outputs, lock_work_dir
from ..report import TrainingReportHook
from ..tasks import get_task
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError
from .config import load_config
from .hyperparameters import apply_hyperparameters, check_option_conflicts, inherit_hyperparameters
from .metric_values import convert_metrics
from .options import ConfigSource, StrPath, TrainOptions, convert_path
from .pretraining import create_pretraining_hooks, resolve_initial_weights
from .process_state import isolate_process_state, wait_for_unused_log_directory
from .templates import resolve_template
from .train_result import TrainResult, create_train_result


def train_model(
    config: ConfigSource,
    *,
    work_dir: StrPath | None = None,
    data_root: StrPath | None = None,
    classes: Sequence[str] | StrPath | None = None,
    ignore_index: int | None = None,
    exif: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    arch: str | None = None,
    backend: str | None = None,
    compile: bool = False,
    launcher: str | None = None,
    amp: bool = False,
    verbose: bool = False,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    backbone: str | None = None,
    pretrained: StrPath | None = None,
    partial_load: bool = False,
    unlabeled: StrPath | None = None,
    distill_steps: int | None = None,
    teacher: StrPath | None = None,
    teacher_weights: StrPath | None = None,
    resume: StrPath | bool | None = False,
    accumulate: int | None = None,
    auto_scale_lr: bool = False,
    no_validate: bool = False,
    smoke_test: bool = False,
) -> TrainResult:
    """Train a classifier, a detector or a segmentor, as `mlt-mm train` does.

    Args:
        config: The name of a task's template or of another shipped config, a config file, or a `Config`,
            which is not modified.
        work_dir: The directory for logs and checkpoints. The default is work_dirs/CONFIG_NAME.
        data_root: Replaces the root of every dataset and evaluator path.
        classes: For the templates in configs/custom: the class names, or a file that lists them.
        ignore_index: For the segmentation template: the mask value that is excluded from the loss.
        exif: "apply" or "ignore": whether the labels refer to the images after their EXIF rotation.
        cfg_options: Config overrides by dotted key, such as `{"train_cfg.max_epochs": 2}`.
        overwrite: Replace the checkpoints of an earlier run in `work_dir`.
        arch: The size of MLT: "tiny", "small", "base" or "large".
        backend: "auto", "torch" or "triton".
        compile: Run the backbone through `torch.compile`.
        launcher: "none", "pytorch", "slurm" or "mpi". The default is "pytorch" under torchrun, else "none".
        amp: Use mixed precision.
        verbose: Also print the config, the environment and the hooks, which the log file always has.
        epochs: The number of epochs. The learning rate schedule is scaled to it.
        lr: The peak learning rate.
        batch_size: The total batch size, over all GPUs and accumulation steps.
        image_size: For the templates: the longer side to which images are resized, or a classifier's crop.
        backbone: For the templates: the name of a pretrained timm model that replaces MLT.
        pretrained: The backbone's initial weights: a checkpoint, a work directory, a published directory or
            hf-hub:OWNER/NAME[@REVISION]. "distill" distills them first, and "none" leaves them random.
        partial_load: Load only the pretrained tensors that match, and log the layers that stay random.
        unlabeled: With `pretrained="distill"`: a directory of additional images to distill on.
        distill_steps: With `pretrained="distill"`: the number of distillation steps.
        teacher: The timm or Hugging Face model to distill from.
        teacher_weights: A checkpoint that replaces the teacher's pretrained weights.
        resume: A checkpoint to resume from, or True for the last checkpoint in `work_dir`, if there is one.
        accumulate: Accumulate gradients over this many micro-batches; the total batch size is unchanged.
        auto_scale_lr: Keep the per-GPU batch size, and scale the learning rate with the total batch size.
        no_validate: Do not evaluate during training.
        smoke_test: Run only a few small iterations, a validation and a checkpoint, in WORK_DIR/smoke-test.

    Raises:
        UsageError: An argument, the config or the data is invalid.
        SystemExit: SIGTERM or SIGINT stopped the training, after it saved a checkpoint to resume from.
    """
    options = TrainOptions(**locals())
    with isolate_process_state():
        result = _run_training(build_train_config(options), options)
        if not options.smoke_test:
            return result
        print_log(
            f"Smoke test passed. Its metrics are meaningless; its files are in {result.work_dir}", "current"
        )
        return replace(result, next_command=None)


def build_train_config(options: TrainOptions) -> Config:
    """Return the validated config that the Runner trains with. It writes no file."""
    cfg = resolve_config(options)
    validate_config(cfg, options)
    # These two steps come last, because they replace values that `cfg_options` may have set.
    task = get_task(cfg)
    task.record_components(cfg)
    if options.smoke_test:
        reduce_to_smoke_test(cfg, get_world_size())
        task.adapt_to_smoke_test(cfg)
    return cfg


def resolve_config(options: TrainOptions) -> Config:
    """Load the config, apply `options`, and fill in the values that depend on the data or the world size."""
    check_option_conflicts(options)
    cfg, layers = load_config(options)
    if not cfg.get("train_dataloader"):
        raise UsageError(
            f"{options.config_name} has no train_dataloader. The paper's training configs are in configs/."
        )
    resolve_initial_weights(cfg, options)
    # Before `resolve_template`, which may read the dataset for minutes.
    run_on_rank_zero(lambda: check_training_outputs(cfg, options.overwrite))
    if options.no_validate:
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    if options.auto_scale_lr:
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise UsageError(
                f"--auto-scale-lr needs auto_scale_lr=dict(base_batch_size=N) in {options.config_name}"
            )
        cfg.auto_scale_lr.enable = True
    world_size = get_world_size()
    checkpoint_meta = read_runner_checkpoint(cfg.load_from)["meta"] if cfg.resume else None
    options = inherit_hyperparameters(options, checkpoint_meta or {})
    apply_hyperparameters(cfg, options, world_size)
    is_per_device = not options.batch_size and is_batch_size_explicit(cfg, layers)
    set_batch_size(cfg, world_size, options.accumulate, is_per_device)
    resolve_template(
        cfg,
        ["train", "val"] if cfg.get("val_dataloader") else ["train"],
        options.class_arguments,
        options.ignore_index,
        total_batch=get_batch_sizes(cfg, world_size).total,
        image_size=options.image_size,
        checkpoint=cfg.load_from if cfg.resume else None,
        checkpoint_meta=checkpoint_meta,
    )
    if options.amp:
        enable_amp_training(cfg)
    if is_mixed_precision(cfg):
        get_task(cfg).adapt_to_amp(cfg)
    return cfg


def validate_config(cfg: Config, options: TrainOptions) -> None:
    """Raise UsageError if `cfg`, the result of `resolve_config(options)`, cannot train as requested."""
    check_schedule_length(cfg)
    check_data_paths(cfg, "train", "val")
    validate_batch_size(cfg, get_world_size(), on_gpus=get_device() != "cpu")
    _verify_overrides(cfg, options)


def validate_batch_size(cfg: Config, world_size: int, *, on_gpus: bool) -> None:
    """Raise UsageError if the model cannot train with the per-device batch size of `set_batch_size`."""
    uses_sync_batch_norm = on_gpus and world_size > 1
    get_task(cfg).check_batch_size(cfg, get_batch_sizes(cfg, world_size).per_device, uses_sync_batch_norm)


def _verify_overrides(cfg: Config, options: TrainOptions) -> None:
    """Raise UsageError if a step of `resolve_config` replaced a value of `cfg_options`."""
    overrides = {key: value for key, value in options.overrides.items() if not _is_exempt(key, cfg, options)}
    hooks = cfg.get("default_hooks") or {}
    if hooks.get("teacher") and "type" not in hooks["teacher"]:
        raise UsageError("default_hooks.teacher would not take effect without --teacher.")
    is_from_scratch = get_value(hooks, ("pretrained", "from_scratch")) is True and not cfg.load_from
    if is_from_scratch and overrides.get("model.backbone.norm_eval"):
        raise UsageError(
            "--cfg-options model.backbone.norm_eval=True would not take effect: with --pretrained none, "
            "BatchNorm has no running statistics to freeze, so it trains. Pass only one of the two."
        )
    epochs = overrides.get("data_template.epochs")
    if epochs and "data_template.steps" not in overrides and cfg.train_cfg.max_epochs != epochs:
        raise UsageError(
            f"--cfg-options data_template.epochs={epochs} would not take effect: the run would have "
            f"{cfg.train_cfg.max_epochs} epochs. Did you mean train_cfg.max_epochs?"
        )
    batch_sizes = get_batch_sizes(cfg, get_world_size())
    # The override is the micro-batch size, which --accumulate has multiplied.
    if overrides.get("train_dataloader.batch_size") == batch_sizes.per_device:
        del overrides["train_dataloader.batch_size"]
    derived_entries = {"accumulate": cfg.get("accumulate", 1)}
    is_total_ignored = not cfg.get("total_batch") or (cfg.get("auto_scale_lr") or {}).get("enable")
    if is_total_ignored and "total_batch.size" in overrides:
        derived_entries["total_batch"] = {"size": batch_sizes.total}
    verify_options({**dict(cfg.items()), **derived_entries}, overrides, convert_path(options.data_root))


def _is_exempt(key: str, cfg: Config, options: TrainOptions) -> bool:
    """Return whether `resolve_config` may replace the override `key` without an error."""
    # A requeued job repeats its command: the initial weights apply only until there is a checkpoint.
    is_initialization = key in ("load_from", "model.pretrained") or "init_cfg" in key.split(".")
    is_unused = (is_initialization and cfg.resume) or (key.startswith("val_") and options.no_validate)
    is_pinned = HUB_PREFIX in str(options.overrides[key])  # `pin_hub_sources` has added the commit
    return is_unused or is_pinned or key in ("resume", "total_batch.gpus")


class _LastMetricsHook(Hook):
    """Stores the metrics of the last validation, which `Runner.train` does not return."""

    def __init__(self) -> None:
        self.metrics: dict[str, Any] = {}

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        self.metrics = convert_metrics(metrics or {})


def _run_training(cfg: Config, options: TrainOptions, hooks: Sequence[Hook] = ()) -> TrainResult:
    metrics_hook, report_hook = _LastMetricsHook(), TrainingReportHook()
    with lock_work_dir(cfg):
        wait_for_unused_log_directory(cfg.work_dir)
        runner = build_runner(cfg)
        runner.overwrite = options.overwrite or options.smoke_test  # a smoke test has its own subdirectory
        set_backend(
            runner.model,
            options.backend,
            is_mixed_precision=is_mixed_precision(cfg),
            is_compiled=is_compiled(cfg),
        )
        if not (options.smoke_test or options.lr):
            _warn_about_unscaled_learning_rate(runner)
        for hook in [metrics_hook, report_hook, *hooks, *create_pretraining_hooks(cfg, options, _run_stage)]:
            runner.register_hook(hook)
        runner.train()
        return run_on_rank_zero(lambda: create_train_result(runner, metrics_hook.metrics, report_hook.path))


def _run_stage(options: TrainOptions, hooks: Sequence[Hook]) -> str | None:
    """Run a training job within another one, and return its last checkpoint."""
    with isolate_process_state():
        return _run_training(build_train_config(options), options, hooks).checkpoint


def _warn_about_unscaled_learning_rate(runner: MLTRunner) -> None:
    scaling, total_batch_size = runner.auto_scale_lr or {}, runner.batch.total
    if not scaling.get("enable") and scaling.get("base_batch_size", total_batch_size) != total_batch_size:
        runner.logger.warning(
            f"The total batch size is {total_batch_size}, but the learning rate is tuned for "
            f"auto_scale_lr.base_batch_size={scaling['base_batch_size']}. Change "
            "the batch size, or pass --lr or --auto-scale-lr."
        )
