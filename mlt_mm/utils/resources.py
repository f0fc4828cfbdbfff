"""The CPU cores and the memory that a process may use, under containers, Slurm and other ranks."""

import os
import shutil
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Limits:
    """The limits of one process. The processes of a host share a limit that has the same key."""

    host: str
    core_ids: frozenset[int]
    core_limits: dict[str, float]
    memory_limits: dict[str, float]  # in bytes
    shared_memory_limits: dict[str, float]


@dataclass(frozen=True)
class Resources:
    core_count: int
    memory: float  # in bytes
    shared_memory: float


def read_limits() -> Limits:
    core_ids = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    core_limits = dict(_read_cgroup_limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]))
    if slurm_cores := os.environ.get("SLURM_CPUS_ON_NODE"):  # not every cluster binds tasks to their cores
        core_limits["slurm"] = int(slurm_cores)
    memory_limits = dict(_read_cgroup_limits("memory", ["memory.max"], ["memory.limit_in_bytes"]))
    memory_limits["physical"] = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    shared_memory = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else float("inf")
    return Limits(
        socket.gethostname(), frozenset(core_ids), core_limits, memory_limits, {"free": shared_memory}
    )


def compute_resources(own: Limits, all_ranks: Sequence[Limits]) -> Resources:
    """Return the share of the rank whose limits are `own`. `all_ranks` includes it."""
    local_ranks = [limits for limits in all_ranks if limits.host == own.host]
    ranks_per_core = Counter(core_id for limits in local_ranks for core_id in limits.core_ids)

    def list_shares(field: str) -> list[float]:
        return [
            limit / sum(key in getattr(limits, field) for limits in local_ranks)
            for key, limit in getattr(own, field).items()
        ]

    cores = min([sum(1 / ranks_per_core[core_id] for core_id in own.core_ids), *list_shares("core_limits")])
    return Resources(
        max(round(cores), 1), min(list_shares("memory_limits")), min(list_shares("shared_memory_limits"))
    )


def count_cores() -> int:
    """Return the number of cores for a job that has one process."""
    limits = read_limits()
    return compute_resources(limits, [limits]).core_count


def _read_cgroup_limits(
    controller: str, v2_filenames: list[str], v1_filenames: list[str]
) -> Iterator[tuple[str, float]]:
    """Yield the directory and the limit of this process's cgroup, and of each ancestor that has a limit."""
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.is_file() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, filenames = (
            (CGROUP_ROOT / controller, v1_filenames) if controllers else (CGROUP_ROOT, v2_filenames)
        )
        group = Path(path.lstrip("/"))
        for directory in (root / name for name in (group, *group.parents)):  # a container has only the root
            with suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in version 1
                limit, *period = map(
                    int, " ".join((directory / name).read_text() for name in filenames).split()
                )
                if limit > 0:
                    yield str(directory), limit / (period[0] if period else 1)
