"""Chooses the number of data loader workers from the resources of the job."""

import io
import pickle
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import all_gather_object
from torch.utils.data import DataLoader

from ..config.default_workers import has_default_workers
from ..utils.config_tree import get_type_name, walk_dicts
from ..utils.errors import format_count
from ..utils.resources import Resources, compute_resources, read_limits

MAX_WORKERS = 32
MAX_WORKERS_PER_IMAGE = 4  # of a batch: a step on one or two images cannot use more
CORES_PER_WORKER_ON_CPU = 4
WORKER_MEMORY = 2**29  # an allowance in bytes, besides the prefetched batches
USABLE_FRACTION = 0.5  # of memory: the model needs some, and other samples exceed the measured one
# The idle workers of one loop need no core, but they keep their memory while the other loop runs.
_SHARES_WITH_VALIDATION = {"train_dataloader": 0.75, "val_dataloader": 0.25}
_OPEN_FILE_LIMIT = 65_536
# These keep earlier samples in each worker, so their output depends on the worker count.
_STATEFUL_TRANSFORMS = ("CachedMosaic", "CachedMixUp")


class SampleSize(NamedTuple):
    byte_count: int
    tensor_count: int  # each tensor in shared memory holds a file descriptor


class WorkerAllocator:
    """Sizes the dataloaders of one run. It does not change `cfg`, which must suit other machines too."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self._choices: list[str] = []

    @cached_property
    def resources(self) -> Resources:
        limits = read_limits()
        return compute_resources(limits, all_gather_object(limits))

    def is_automatic(self, loader_key: str) -> bool:
        types = map(get_type_name, walk_dicts(self.cfg.get(loader_key)))
        return has_default_workers(self.cfg, loader_key) and set(types).isdisjoint(_STATEFUL_TRANSFORMS)

    def set_worker_count(self, loader: DataLoader, loader_key: str) -> None:
        """Set `loader.num_workers` if it is automatic, and note the choice. Every rank must call it."""
        resources, reason = self.resources, "set in the config"
        if self.is_automatic(loader_key):
            limits = compute_demand_limits(loader, resources.core_count, is_cpu_model=get_device() == "cpu")
            if min(limits.values()) > 1:
                share = _SHARES_WITH_VALIDATION.get(loader_key, 1) if self.cfg.get("val_dataloader") else 1
                limits |= _compute_capacity_limits(loader, resources, share)
            name, count = min(limits.items(), key=lambda item: item[1])
            loader.num_workers, reason = max(count, 1), f"limited by {name}"
        self._choices.append(f"{loader_key.removesuffix('_dataloader')} {loader.num_workers} ({reason})")

    def __str__(self) -> str:
        cores = format_count(self.resources.core_count, "CPU core")
        return f"Data workers per rank, on {cores}: {', '.join(self._choices)}"


def compute_demand_limits(loader: DataLoader, core_count: int, *, is_cpu_model: bool) -> dict[str, int]:
    """Return the numbers of workers beyond which more would not help, by reason."""
    # No core is reserved for a GPU: the workers fill all cores only while the main process waits for them.
    cores = (
        {"the model on the CPU": core_count // CORES_PER_WORKER_ON_CPU}
        if is_cpu_model
        else {"cores": core_count}
    )
    return {
        **cores,
        "the batch size": MAX_WORKERS_PER_IMAGE * _get_batch_size(loader),
        "the dataset size": len(loader),
        "the default maximum": MAX_WORKERS,
    }


def _compute_capacity_limits(loader: DataLoader, resources: Resources, share: float) -> dict[str, int]:
    """Return the numbers of workers that fit in `share` of the `resources`, by reason."""
    sample = _measure_first_sample(loader)
    prefetched_samples = _get_batch_size(loader) * (loader.prefetch_factor or 1)
    prefetched_bytes = sample.byte_count * prefetched_samples
    memory = share * USABLE_FRACTION * resources.memory
    shared_memory = share * USABLE_FRACTION * min(resources.shared_memory, resources.memory)
    descriptors = share * USABLE_FRACTION * _raise_open_file_limit()
    return {
        "memory": int(memory / (WORKER_MEMORY + prefetched_bytes)),
        "/dev/shm": int(shared_memory / prefetched_bytes),
        "ulimit -n": int(descriptors / (max(sample.tensor_count, 1) * prefetched_samples)),
    }


def _get_batch_size(loader: DataLoader) -> int:
    return getattr(loader.batch_sampler, "batch_size", 1)


def _raise_open_file_limit() -> int:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS rejects values below its hard limit
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _OPEN_FILE_LIMIT)), hard_limit)
        )
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _measure_first_sample(loader: DataLoader) -> SampleSize:
    """Load one sample in a worker. Here it would draw random numbers, and start threads before a fork."""
    (size,) = DataLoader(
        loader.dataset,
        sampler=[0],
        num_workers=1,
        collate_fn=partial(_measure_batch, loader.collate_fn),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    return size


def _measure_batch(collate: Callable[[list[Any]], Any], samples: list[Any]) -> SampleSize:
    tensor_sizes, buffer = [], io.BytesIO()

    class TensorCounter(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, torch.Tensor):
                return None
            tensor_sizes.append(value.untyped_storage().nbytes())
            return len(tensor_sizes)

    TensorCounter(buffer).dump(collate(samples))
    return SampleSize(sum(tensor_sizes) + buffer.tell(), len(tensor_sizes))
