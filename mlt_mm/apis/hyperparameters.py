"""--epochs, --lr, --batch-size and --image-size: their conflicts, and their record for --resume."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmengine.config import Config

from ..config.hyperparameters import find_equivalent_key, set_epochs, set_learning_rate, set_total_batch_size
from ..data.label_order import read_plain_config
from ..utils.errors import UsageError
from .options import TrainOptions

_RECORD_KEY = "train_options"  # in the config, and so in its checkpoints
_RECORDED_OPTIONS = ("epochs", "lr", "batch_size")  # `image_size` is in the template's metadata


def check_option_conflicts(options: TrainOptions) -> None:
    """Raise UsageError if one of the four options sets the same value as a key of `cfg_options`."""
    for name in (*_RECORDED_OPTIONS, "image_size"):
        if getattr(options, name) is not None and (key := find_equivalent_key(name, options.overrides)):
            raise UsageError(
                f"--{name.replace('_', '-')} would replace --cfg-options {key}. Pass only one of the two."
            )


def inherit_hyperparameters(options: TrainOptions, checkpoint_meta: Mapping[str, Any]) -> TrainOptions:
    """Return `options`, with the values of the resumed run for those that are not given in any form."""
    recorded = read_plain_config(checkpoint_meta).get(_RECORD_KEY) or {}
    inherited: dict[str, Any] = {
        name: recorded.get(name)
        for name in _RECORDED_OPTIONS
        if getattr(options, name) is None and not find_equivalent_key(name, options.overrides)
    }
    return replace(options, **inherited)


def apply_hyperparameters(cfg: Config, options: TrainOptions, ranks: int) -> None:
    """Apply --epochs, --lr and --batch-size to `cfg`, and record them in it."""
    if options.epochs:
        set_epochs(cfg, options.epochs)
    if options.lr:
        set_learning_rate(cfg, options.lr)
    if options.batch_size:
        set_total_batch_size(cfg, options.batch_size, ranks)
    cfg.pop(_RECORD_KEY, None)  # the config may be the copy from another run's work directory
    if values := {name: value for name in _RECORDED_OPTIONS if (value := getattr(options, name))}:
        cfg[_RECORD_KEY] = values
