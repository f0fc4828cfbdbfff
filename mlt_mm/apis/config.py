"""The first step of train, test and check_data: load the config and apply the options that they share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from torch import distributed

from ..compat.config_layers import Layers
from ..config.default_workers import record_default_workers
from ..config.loading import copy_config, read_config
from ..config.overrides.application import apply_options
from ..config.overrides.key_paths import unflatten_options
from ..config.overrides.schema import TaskSchema
from ..config.overrides.verification import verify_options
from ..data.paths import move_data_root
from ..engine.arch import set_arch
from ..engine.launch import init_distributed
from ..tasks import get_task
from ..utils.config_tree import DATALOADER_KEYS
from ..utils.errors import UsageError
from .options import DataOptions, RunOptions, convert_path

_ARCH_KEY = "model.backbone.arch"


def load_config(options: DataOptions) -> tuple[Config, Layers]:
    """Return the config with `options` applied, and its layers, of which the last is `cfg_options`.

    A distributed job also initializes its process group here, because the later steps run collectives.
    """
    source = options.config
    cfg, layers = copy_config(source) if isinstance(source, Config) else read_config(os.fspath(source))
    layers = [*layers, apply_common_options(cfg, options)]
    record_default_workers(cfg, layers)
    return cfg, layers


def apply_common_options(cfg: Config, options: DataOptions) -> dict[str, Any]:
    """Do the work of `load_config` on a loaded `cfg`, and return the layer of `cfg_options`."""
    overrides = options.overrides
    # `data_root` is a variable of the config file: overriding only it would silently have no effect.
    data_root_override = overrides.pop("data_root", None)
    apply_cfg_options(cfg, overrides)
    data_root = convert_path(options.data_root)
    _check_no_conflict("--data-root", data_root, "data_root", data_root_override)
    if data_root := data_root or data_root_override:
        move_data_root(cfg, str(data_root))
    if options.exif:
        cfg.exif = options.exif
    cfg.launcher = "none"
    if isinstance(options, RunOptions):
        _apply_run_options(cfg, options)
    default_work_dir = Path("work_dirs", Path(cfg.filename or "config").stem)
    cfg.work_dir = os.fspath(options.work_dir or cfg.get("work_dir") or default_work_dir)
    for loader in filter(None, map(cfg.get, DATALOADER_KEYS)):
        if loader.get("num_workers", 0) == 0:
            loader.persistent_workers = False  # DataLoader rejects True without workers
    verify_options(dict(cfg.items()), options.overrides, convert_path(options.data_root))
    init_distributed(cfg.launcher, cfg.get("env_cfg", {}))
    return unflatten_options(overrides)


def apply_cfg_options(cfg: Config, overrides: Mapping[str, Any]) -> None:
    """Set the dotted keys of `overrides` in `cfg`. Arguments of the task's components are valid keys too."""
    if overrides:
        scope = overrides.get("default_scope", cfg.get("default_scope"))
        apply_options(cfg, overrides, get_task_schema(scope))


def get_task_schema(scope: str | None) -> TaskSchema:
    """Return the schema of the task whose configs have `default_scope=scope`."""
    task = get_task(Config({"default_scope": scope}))
    return TaskSchema(task.component_overrides, task.default_data_preprocessor, task.model_setting_keys)


def _apply_run_options(cfg: Config, options: RunOptions) -> None:
    backend_key = "model.backbone.backend"
    _check_no_conflict("--backend", options.backend, backend_key, options.overrides.get(backend_key))
    if options.arch:
        if any(f"{key}.".startswith(f"{_ARCH_KEY}.") for key in options.overrides):
            raise UsageError(f"--arch would replace --cfg-options {_ARCH_KEY}. Pass only one of the two.")
        set_arch(cfg, options.arch)
    cfg.pop("verbose", None)  # the config may be the copy from another run's work directory
    if options.verbose:
        cfg.verbose = True
    if options.compile:
        cfg.compile = cfg.get("compile") or True
    cfg.launcher = get_launcher(options)


def get_launcher(options: RunOptions) -> str:
    # With launcher "none", each of torchrun's processes would run the whole job independently.
    return options.launcher or ("pytorch" if distributed.is_torchelastic_launched() else "none")


def _check_no_conflict(flag: str, flag_value: str | None, key: str, override_value: Any) -> None:
    if override_value and flag_value not in (None, str(override_value)):
        raise UsageError(f"{flag} would replace --cfg-options {key}. Pass only one of the two.")
