"""Rebuilds a trained model from its checkpoint."""

import logging
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.logging import print_log
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from .checkpoint.format import get_meta
from .checkpoint.layouts import extract_weights
from .checkpoint.reading import read_checkpoint
from .checkpoint.selection import resolve_checkpoint
from .checkpoint.stored_config import read_stored_config
from .config.allowlist import check_plain_values, enable_component_allowlist
from .config.loading import read_config
from .data.label_order import read_plain_config, resolve_dataset_meta
from .engine.arch import adapt_to_mlt_channels, inherit_arch
from .engine.config_changes import format_change
from .engine.inference_settings import find_output_changes
from .engine.pixel_range import merge_stored_pixel_range
from .nn.folding import fold_for_inference
from .tasks import find_task_packages, get_task
from .tasks.palette import build_palette
from .tasks.pipeline import get_test_dataset, get_test_pipeline
from .tasks.trained_model import TrainedModel
from .utils.config_tree import drop_execution_settings, walk_dicts
from .utils.errors import UsageError, format_install_advice
from .utils.heap import release_freed_memory
from .utils.logging import suppress_warning_logs
from .utils.skip_init import SkipRandomInit
from .weights import validate_state_dict


def load_trained(
    checkpoint: str | Path,
    config: Config | str | Path | None = None,
    device: str | torch.device | None = None,
    *,
    fold: bool = True,
) -> TrainedModel:
    """Build the model of `checkpoint` and load all of its weights, preferring the EMA weights.

    Args:
        checkpoint: A training checkpoint, a work directory for its best checkpoint, or published weights: a
            file, a directory or hf-hub:OWNER/NAME[@REVISION].
        config: A trusted config, which replaces the untrusted one stored in the checkpoint.
        device: The default is the GPU, if there is one.
        fold: Whether to apply `fold_for_inference`, which changes neither the modules nor the state dict.
    """
    source, device = resolve_checkpoint(checkpoint), _resolve_device(device)
    contents = read_checkpoint(source)
    state_dict = extract_weights(contents, source).state
    check_no_nan(state_dict, source)
    contents = {"meta": get_meta(contents)}  # frees the optimizer state before the model is allocated
    release_freed_memory()
    user_config = _read_user_config(config)
    cfg = Config(deepcopy(get_model_config(contents, source, user_config)))
    _validate_config(cfg, source)
    if config is not None:
        inherit_arch(cfg, get_meta(contents))
        adapt_to_mlt_channels(cfg)
        with suppress(SyntaxError):  # a config with class objects has no text form to compare
            _warn_about_output_changes(cfg, get_meta(contents), source)
    pipeline = get_test_pipeline(cfg)
    model = build_model(cfg, pipeline, source, is_trusted=config is not None)
    validate_state_dict(model, state_dict, source)
    model.load_state_dict(state_dict)
    dataset_meta = (
        get_dataset_meta(contents, source, user_config) or get_test_dataset(cfg).get("metainfo") or {}
    )
    classes = _get_class_names(cfg, dataset_meta)
    palette = build_palette(len(classes), dataset_meta.get("palette"))
    model.to(device).eval()
    if fold:
        fold_for_inference(model)
    return TrainedModel(model, cfg, pipeline, classes, palette, dataset_meta)


def get_model_config(checkpoint: Any, source: str, user_config: dict[str, Any] | None) -> dict[str, Any]:
    """Return `user_config`, or else the config stored in `checkpoint`. It must define a whole model."""
    config = user_config or read_stored_config(checkpoint, source)
    if "model" in config:
        return merge_stored_pixel_range(user_config, checkpoint) if user_config else config
    if user_config:
        raise UsageError(f"The config given for {source} has no `model`. Pass its training config.")
    if "backbone" in config:
        raise UsageError(f"{source} contains only a backbone, for --pretrained. Use a whole model's weights.")
    raise UsageError(f"{source} comes without its config. Pass the config file with --config.")


def get_dataset_meta(checkpoint: Any, source: str, user_config: dict[str, Any] | None) -> dict[str, Any]:
    """Return the `dataset_meta` of `checkpoint`, with `classes` in label order."""
    meta = get_meta(checkpoint)
    return resolve_dataset_meta(meta.get("dataset_meta") or {}, read_plain_config(meta), user_config, source)


def check_no_nan(state_dict: Mapping[str, torch.Tensor], source: str) -> None:
    if nan_keys := [key for key, tensor in state_dict.items() if tensor.isnan().any()]:
        raise UsageError(f"{source} has NaN in {nan_keys[0]}. Use an earlier checkpoint.")


def _warn_about_output_changes(cfg: Config, meta: Mapping[str, Any], source: str) -> None:
    """Warn about settings, such as the activation, that the shapes of the tensors do not reveal."""
    if changes := find_output_changes(cfg, meta):
        lines = "".join(f"\n  {format_change(change)}" for change in changes)
        message = f"The config differs from the one that {source} was trained with, so the outputs change:"
        print_log(message + lines, "current", logging.WARNING)


def _resolve_device(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (AssertionError, RuntimeError, ImportError) as error:  # depends on the device and the build
        cause = str(error).partition("\n")[0]
        raise UsageError(f"The device {device} cannot be used ({cause}). Try --device cpu.") from error


def _read_user_config(config: Config | str | Path | None) -> dict[str, Any] | None:
    if config is None:
        return None
    cfg = read_config(str(config))[0] if isinstance(config, str | Path) else config
    return dict(cfg.items())  # `to_dict` would turn the classes of a pure-Python config into their names


def _validate_config(cfg: Config, source: str) -> None:
    scope, supported_scopes = cfg.get("default_scope"), list(find_task_packages())
    if scope not in supported_scopes:
        raise UsageError(
            f"The config of {source} has default_scope={scope!r}. Pass a --config that sets it to "
            f"one of {', '.join(supported_scopes)}."
        )
    if find_spec(scope) is None:
        raise UsageError(f"{source}: {format_install_advice(scope)}")
    if "data_template" in cfg:
        raise UsageError(
            f"A template does not know the classes and sizes of {source}. Omit --config, or pass the "
            "resolved copy in the work directory."
        )


def build_model(cfg: Config, pipeline: list[dict[str, Any]], source: str, *, is_trusted: bool) -> Any:
    if cfg.get("data_preprocessor") is not None:  # as the Runner does
        cfg.model.setdefault("data_preprocessor", cfg.data_preprocessor)
    for node in walk_dicts(cfg.model):  # every tensor comes from the checkpoint
        node.pop("init_cfg", None)
        if "pretrained" in node:
            node["pretrained"] = None
        if not is_trusted:
            drop_execution_settings(node)
    if not is_trusted:
        check_plain_values([cfg.model, pipeline], source)
    get_task(cfg)  # imports the toolbox's models, and registers this package's components for it
    with (
        DefaultScope.overwrite_default_scope(cfg.default_scope),
        nullcontext() if is_trusted else enable_component_allowlist(source),
        warnings.catch_warnings(),
        suppress_warning_logs(),
    ):
        # Losses, annotation loaders and data preprocessors report settings that affect only training.
        warnings.filterwarnings("ignore", module=cfg.default_scope)
        try:
            if not is_trusted:
                _validate_pipeline(pipeline, cfg.default_scope)
            # A custom module may derive a tensor outside the state dict from a seeded initialization.
            with nullcontext() if is_trusted else SkipRandomInit():
                return revert_sync_batchnorm(MODELS.build(deepcopy(cfg.model)))
        except UsageError:
            raise
        except Exception as error:  # constructors can raise any exception type
            if is_trusted:
                raise
            raise UsageError(
                f"The config stored in {source} cannot be built. If it has custom components, pass its "
                f"file with --config: stored `custom_imports` are never imported.\nmmengine said: {error}"
            ) from error


def _validate_pipeline(pipeline: list[dict[str, Any]], scope: str) -> None:
    Compose(deepcopy(pipeline))
    registry = import_module(f"{scope}.registry").TRANSFORMS
    for node in walk_dicts(pipeline):  # some, such as CenterCrop's `pad_cfg`, are only built as they run
        if "type" in node and registry.get(node["type"]) is None:
            raise KeyError(f"{node['type']} is not a registered transform")


def _get_class_names(cfg: Config, dataset_meta: Mapping[str, Any]) -> tuple[str, ...]:
    names = tuple(map(str, dataset_meta.get("classes") or ()))
    class_counts = [node.get("num_classes") for node in walk_dicts(cfg.model)]
    num_classes = max((count for count in class_counts if isinstance(count, int)), default=0)
    return get_task(cfg).get_class_names(names, num_classes)
