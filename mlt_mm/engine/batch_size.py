"""Batch size resolution, which keeps a recipe's total batch size on any number of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from ..utils.errors import UsageError, format_count


@dataclass(frozen=True)
class BatchSizes:
    """The factors of the total (effective) batch size."""

    per_device: int  # the size of one micro-batch
    world_size: int
    accumulation_steps: int  # micro-batches per optimizer step

    @property
    def total(self) -> int:
        return self.per_device * self.world_size * self.accumulation_steps

    def __str__(self) -> str:
        factors = [format_count(self.world_size, "rank"), format_count(self.per_device, "image")]
        if self.accumulation_steps > 1:
            factors.append(f"{self.accumulation_steps} accumulation steps")
        return f"{self.total} = {' × '.join(factors)}"


def get_batch_sizes(cfg: Config, ranks: int) -> BatchSizes:
    """Return the batch sizes of `cfg` on `ranks` processes.

    `batch_size` counts one rank's images per iteration, and `accumulate` splits those into micro-batches.
    """
    accumulate = cfg.get("accumulate", 1)
    return BatchSizes(
        _get_loader_batch_size(cfg) // accumulate, ranks, accumulate * _get_accumulative_counts(cfg)
    )


def is_batch_size_explicit(cfg: Config, layers: Sequence[dict[str, Any]]) -> bool:
    """Return whether the user set `batch_size`, rather than inheriting it with the recipe's `total_batch`.

    `layers` are the config's files, base configs first, followed by the command-line options.
    """
    total = _get_total_batch_config(cfg)
    for layer in reversed(layers):
        layer_total = layer.get("total_batch") or {}
        if total and "gpus" in layer_total:
            return _get_loader_batch_size(cfg) * layer_total["gpus"] != layer_total.get("size", total["size"])
        if total and layer_total and "gpus" not in total:
            return False
        if "batch_size" in (layer.get("train_dataloader") or {}):
            # Without `total_batch`, a config file's batch size is the recipe's own.
            return bool(total) or layer is layers[-1]
    return False


def _get_total_batch_config(cfg: Config) -> dict[str, int]:
    """Return the validated `cfg.total_batch`, or an empty dict if it is not set."""
    total = cfg.get("total_batch") or {}
    is_valid = isinstance(total, dict) and all(type(count) is int and count > 0 for count in total.values())
    if total and not (is_valid and "size" in total):
        raise UsageError(
            f"total_batch must be like dict(size=16, gpus=8); got {total!r}. Set total_batch.size."
        )
    return total


def set_batch_size(cfg: Config, ranks: int, accumulate: int | None, explicit: bool) -> None:
    """Set `train_dataloader.batch_size` and `accumulate` for `ranks` processes.

    An `explicit` batch size is the size of one micro-batch. Otherwise `total_batch.size` is divided among the
    ranks, unless `auto_scale_lr` is enabled.
    """
    if accumulate and (_get_accumulative_counts(cfg) > 1 or "optimizer" not in cfg.optim_wrapper):
        raise UsageError("--accumulate needs one optimizer, and no accumulative_counts in the config.")
    accumulation_steps = accumulate or cfg.get("accumulate", 1)
    is_lr_scaled = (cfg.get("auto_scale_lr") or {}).get("enable")
    if explicit:
        size = _get_loader_batch_size(cfg) * accumulation_steps
        cfg.total_batch = None
    elif cfg.get("total_batch") and not is_lr_scaled:
        size = _compute_per_rank_batch_size(cfg.total_batch["size"], ranks, _get_accumulative_counts(cfg))
        # The config copy in the work directory must also run on any number of ranks.
        cfg.total_batch["gpus"] = cfg.total_batch["size"] // size
    else:
        size = _get_loader_batch_size(cfg)
    if size % accumulation_steps:
        raise UsageError(
            f"--accumulate {accumulation_steps} does not divide the per-rank batch size of {size}. Use "
            f"{_format_divisors(size)}."
        )
    if accumulation_steps > 1:
        cfg.accumulate = accumulation_steps
    else:
        cfg.pop("accumulate", None)
    if size != _get_loader_batch_size(cfg):
        cfg.train_dataloader.batch_size = size


def _compute_per_rank_batch_size(total: int, ranks: int, accumulative_counts: int) -> int:
    if total % (ranks * accumulative_counts):
        accumulation_text = (
            f" and {accumulative_counts} accumulative_counts" if accumulative_counts > 1 else ""
        )
        raise UsageError(
            f"The recipe's total batch size of {total} does not divide among {ranks} "
            f"ranks{accumulation_text}. Run on {_format_divisors(total // accumulative_counts)} GPUs; or "
            "pass --auto-scale-lr, which keeps the config's per-GPU batch size and scales the learning "
            "rate to the new total."
        )
    return total // (ranks * accumulative_counts)


def _format_divisors(number: int) -> str:
    *smaller, largest = [str(d) for d in range(1, number + 1) if number % d == 0] or ["1"]
    return f"{', '.join(smaller)} or {largest}" if smaller else largest


def _get_loader_batch_size(cfg: Config) -> int:
    loader = cfg.train_dataloader
    size = (loader.get("batch_sampler") or {}).get("batch_size") or loader.get("batch_size", 1)
    if type(size) is not int or size < 1:
        raise UsageError(f"train_dataloader.batch_size must be a positive integer; got {size!r}")
    return size


def _get_accumulative_counts(cfg: Config) -> int:
    """Return mmengine's gradient accumulation factor, with which an iteration is one micro-batch."""
    return cfg.optim_wrapper.get("accumulative_counts", 1)
