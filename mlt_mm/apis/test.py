"""Evaluation: `TestOptions` -> `resolve_config` -> `validate_config` -> mmengine's Runner."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from ..checkpoint.reading import require_checkpoint, reuse_last_read
from ..checkpoint.selection import is_work_dir, resolve_checkpoint
from ..config.default_workers import DEFAULT_WORKERS_KEY, record_default_workers
from ..config.overrides.key_paths import unflatten_options
from ..config.overrides.verification import verify_options
from ..data.validation.paths import check_data_paths
from ..engine.backend import is_compiled, set_backend
from ..engine.hooks.result_files import ImageWriterHook, LabelMapHook, VisualizationHook, build_image_index
from ..engine.inference_settings import check_inference_settings
from ..engine.launch import init_distributed
from ..engine.loading import read_runner_checkpoint
from ..engine.optim.amp import enable_amp_inference
from ..engine.run_outputs import (
    check_image_outputs,
    list_evaluator_files,
    list_evaluator_images,
    list_input_files,
)
from ..engine.runner import MLTRunner, build_runner
from ..report import EvaluationReportHook
from ..tasks import get_task
from ..utils.config_tree import as_list
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError
from ..utils.output_policy import check_directory_is_writable, check_outputs
from .checkpoint_config import build_checkpoint_config, check_run_paths
from .config import apply_common_options, get_launcher, load_config
from .metric_values import convert_metrics
from .options import ConfigSource, StrPath, TestOptions, convert_path, expand_path
from .process_state import isolate_process_state, wait_for_unused_log_directory
from .submission import set_submission
from .templates import resolve_template

_PERFORMANCE_KEYS = ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor")


class ResolvedConfig(NamedTuple):
    cfg: Config
    checkpoint: dict[str, Any]  # the content of `cfg.load_from`
    submission_files: list[Path]


def test_model(
    config: ConfigSource,
    checkpoint: StrPath | None = None,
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
    split: str | None = None,
    out: StrPath | None = None,
    show_dir: StrPath | None = None,
    tta: bool = False,
    submit: StrPath | None = None,
) -> dict[str, Any]:
    """Evaluate `checkpoint` on the config's test set, as `mlt-mm test` does, and return the metrics by name.

    The arguments that are not listed here are those of `train_model`.

    Args:
        config: As for `train_model`. If `checkpoint` is None, it is the checkpoint or work directory to test,
            and only allow-listed entries of the config in that checkpoint are used.
        checkpoint: A checkpoint of the whole model, or a work directory for its best checkpoint.
        split: For the templates: "val", which is the default, or "test".
        overwrite: Replace existing output files. Inputs are never replaced.
        out: A .pkl file for the predictions or, for a segmentor, a directory for PNG label maps.
        show_dir: A directory for a visualization of each prediction.
        tta: Use test-time augmentation.
        submit: Predict COCO test-dev or the Cityscapes test set, and write the submission to this directory.

    Raises:
        UsageError: An argument, the config, the checkpoint or the data is invalid.
    """
    options = TestOptions(**locals())
    with isolate_process_state():
        return convert_metrics(_build_test_runner(options).test())


test_model.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it from any importing module


@reuse_last_read()  # a checkpoint without a config is first read for its config
def resolve_config(options: TestOptions) -> ResolvedConfig:
    """Load the config and the checkpoint, and apply `options`."""
    cfg, checkpoint_path, run_paths = _load_config_and_select_checkpoint(options)
    if not cfg.get("test_dataloader"):
        raise UsageError(
            f"{options.config_name} has no test_dataloader. To evaluate a distilled backbone, fine-tune it."
        )
    checkpoint = read_runner_checkpoint(checkpoint_path)
    resolve_template(
        cfg,
        ["val"],
        options.class_arguments,
        options.ignore_index,
        eval_split=options.split,
        checkpoint=checkpoint_path,
        checkpoint_meta=checkpoint["meta"],
    )
    check_run_paths(cfg, run_paths, checkpoint_path)
    submission_files = set_submission(cfg, expand_path(options.submit)) if options.submit else []
    cfg.load_from, cfg.resume = checkpoint_path, False
    if options.tta:
        get_task(cfg).enable_tta(cfg)
    return ResolvedConfig(cfg, checkpoint, submission_files)


def _load_config_and_select_checkpoint(options: TestOptions) -> tuple[Config, str, dict[str, Any]]:
    """Return the config, the checkpoint, and the dataset paths that the resolved config must keep."""
    if options.checkpoint is not None:
        cfg, _ = load_config(options)
        return cfg, run_on_rank_zero(partial(_select_checkpoint, options.checkpoint)), {}
    source, overrides = options.config_name, options.overrides
    # Only rank 0 may see the checkpoint, so the process group must exist before there is a config.
    init_distributed(get_launcher(options), unflatten_options(overrides).get("env_cfg", {}))
    checkpoint_path = run_on_rank_zero(partial(_select_checkpoint, source))
    has_data_root = bool(options.data_root or overrides.get("data_root"))
    cfg, run_paths = build_checkpoint_config(checkpoint_path, has_data_root=has_data_root, tta=options.tta)
    if not (options.work_dir or overrides.get("work_dir")):
        cfg.work_dir = run_on_rank_zero(partial(_get_default_work_dir, source, options.split))
    # The stored worker count suited the machine that trained the model.
    stored_workers = {DEFAULT_WORKERS_KEY: {"test_dataloader": cfg.test_dataloader.num_workers}}
    record_default_workers(cfg, [stored_workers, apply_common_options(cfg, options)])
    selects_data = has_data_root or options.split == "test"
    selects_data = selects_data or any(key.startswith("test_dataloader.dataset") for key in overrides)
    return cfg, checkpoint_path, {} if selects_data else run_paths


def _select_checkpoint(source: StrPath) -> str:
    checkpoint_path = resolve_checkpoint(source)
    require_checkpoint(checkpoint_path)
    return checkpoint_path


def _get_default_work_dir(source: str, split: str | None) -> str:
    """Return a directory that has no training files. The stored `work_dir` is untrusted, and is not used."""
    parent = expand_path(source) if is_work_dir(source) else Path("work_dirs", Path(source).stem)
    directory = parent / (f"eval-{split}" if split else "eval")
    if directory.is_symlink():  # a downloaded work directory could redirect the outputs
        raise UsageError(f"{directory} is a symbolic link, so it is not written to. Pass --work-dir.")
    check_directory_is_writable(directory)
    return str(directory)


def validate_config(cfg: Config, meta: Mapping[str, Any], options: TestOptions) -> None:
    """Raise UsageError if `cfg` cannot evaluate the checkpoint whose metadata is `meta` as requested."""
    if options.tta:  # the checkpoint and the overrides refer to the model inside the TTA wrapper
        cfg = Config({**dict(cfg.items()), "model": cfg.model.module})
    check_data_paths(cfg, "test")
    get_task(cfg).check_test_set(cfg, {"meta": meta})
    check_inference_settings(cfg, meta, options.overrides, cfg.load_from)
    _verify_overrides(cfg, options)


def _verify_overrides(cfg: Config, options: TestOptions) -> None:
    """Accept overrides that only training uses, so that one list of `cfg_options` serves both commands."""
    overrides = options.overrides
    for key in overrides:
        if key.startswith("tta_") and not options.tta:
            raise UsageError(f"--cfg-options {key} would not take effect without --tta.")
        test_key = f"test_{key.removeprefix('val_')}"
        if key.startswith("val_") and test_key not in overrides and not key.endswith(_PERFORMANCE_KEYS):
            raise UsageError(f"--cfg-options {key} would not take effect in a test. Did you mean {test_key}?")
    verify_options(dict(cfg.items()), overrides, convert_path(options.data_root))


def _build_test_runner(options: TestOptions) -> MLTRunner:
    cfg, checkpoint, submission_files = resolve_config(options)
    validate_config(cfg, checkpoint["meta"], options)
    (cfg.get("default_hooks") or {}).pop("teacher", None)  # a training hook, incomplete without --teacher
    label_map_directory = _configure_prediction_output(cfg, options)
    output_files = [*submission_files, *list_evaluator_files(cfg.test_evaluator)]
    run_on_rank_zero(lambda: check_outputs(output_files, list_input_files(cfg), options.overwrite))

    wait_for_unused_log_directory(cfg.work_dir)
    runner = build_runner(cfg)
    runner.set_checkpoint(checkpoint)
    set_backend(runner.model, options.backend, is_mixed_precision=options.amp, is_compiled=is_compiled(cfg))
    if options.amp:
        enable_amp_inference(cfg, runner.model)
    _register_image_writers(runner, label_map_directory, options)
    runner.register_hook(EvaluationReportHook())
    return runner


def _configure_prediction_output(cfg: Config, options: TestOptions) -> Path | None:
    """Apply `options.out` to the evaluator. Return the directory for label maps if a hook must write them."""
    if not options.out:
        return None
    task, path = get_task(cfg), expand_path(options.out)
    if not options.label_map_directory:
        dump = {"type": "MLTDumpResults", "out_file_path": str(path), "collector": task.dump_metric}
        cfg.test_evaluator = [*as_list(cfg.test_evaluator), dump]
        return None
    if not task.has_label_maps:
        raise UsageError(f"--out takes a .pkl file for this task; got {path}")
    return None if task.redirect_label_maps(cfg, path) else path


def _register_image_writers(
    runner: MLTRunner, label_map_directory: Path | None, options: TestOptions
) -> None:
    dataset = runner.test_dataloader.dataset
    image_index = build_image_index(dataset) if label_map_directory or options.show_dir else {}
    hooks: list[ImageWriterHook] = []
    if label_map_directory:
        hooks.append(LabelMapHook(label_map_directory, image_index))
    if options.show_dir:
        hooks.append(VisualizationHook(expand_path(options.show_dir), image_index, get_task(runner.cfg).draw))
    output_files = list_evaluator_images(runner.cfg.test_evaluator, dataset)
    for hook in hooks:
        output_files += hook.list_outputs()
        runner.register_hook(hook)
    check_image_outputs(runner.cfg, dataset, output_files, options.overwrite)
