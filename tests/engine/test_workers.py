"""The automatic number of data loader workers, and the resource limits that it is derived from."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine import Config
from torch.utils.data import DataLoader

from mlt_mm.apis.config import load_config
from mlt_mm.apis.options import RunOptions
from mlt_mm.benchmark.recipes import RECIPES
from mlt_mm.config.default_workers import has_default_workers
from mlt_mm.config.shipped import config_path, list_config_names
from mlt_mm.engine import workers
from mlt_mm.utils import resources
from mlt_mm.utils.config_tree import DATALOADER_KEYS
from mlt_mm.utils.resources import Limits, compute_resources, read_limits

from ..helpers import TINY, read_last_checkpoint, run_test, run_train, write_config

GIB = 2**30


def create_limits(core_ids, host="node", cores=None, memory=512 * GIB, shared_memory=256 * GIB):
    return Limits(host, frozenset(core_ids), cores or {}, {"physical": memory}, {"free": shared_memory})


@pytest.fixture
def set_machine(monkeypatch):
    def set_limits(core_count, **limits):
        monkeypatch.setattr(workers, "read_limits", lambda: create_limits(range(core_count), **limits))

    return set_limits


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (64, None)),
        ("0::/", {"cpu.max": "600000 100000", "memory.max": "1000"}, (6, 1000)),
        ("0::/job/task", {"job/cpu.max": "300000 100000", "job/task/cpu.max": "max 100000"}, (3, None)),
        ("0::/job/task", {"job/memory.max": "900", "job/task/memory.max": "2000"}, (64, 900)),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (64, None)),
        ("3:cpu:/docker/1", {"cpu/cpu.cfs_quota_us": "20000", "cpu/cpu.cfs_period_us": "100000"}, (1, None)),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "700"}, (64, 700)),
    ],
)
def test_cgroup_limits(membership, files, expected, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "CGROUP_ROOT", Path())
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", Path("membership"))
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    limits = replace(read_limits(), core_ids=frozenset(range(64)))
    share = compute_resources(limits, [limits])
    assert (share.core_count, share.memory) == (expected[0], expected[1] or limits.memory_limits["physical"])


def test_slurm_allocation_limits_unbound_task(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)))
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", Path("absent"))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "5")
    assert resources.count_cores() == 5


@given(st.integers(1, 8), st.integers(1, 16), st.sampled_from(["shared", "bound", "quota"]))
def test_ranks_divide_their_own_node(rank_count, cores_per_rank, layout):
    total = rank_count * cores_per_rank
    ranks = [
        {
            "shared": create_limits(range(total), host),
            "bound": create_limits(range(rank * cores_per_rank, (rank + 1) * cores_per_rank), host),
            "quota": create_limits(range(256), host, cores={"slurm": total}),
        }[layout]
        for host in ("first", "second")
        for rank in range(rank_count)
    ]
    share = compute_resources(ranks[-1], ranks)
    assert (share.core_count, share.memory * rank_count) == (cores_per_rank, pytest.approx(512 * GIB))


@pytest.mark.parametrize(
    ("device", "batch_size", "machine", "expected"),
    [
        ("cuda", 128, dict(core_count=24), "24 (limited by cores)"),
        ("cuda", 128, dict(core_count=1), "1 (limited by cores)"),
        ("cuda", 128, dict(core_count=256), "32 (limited by the default maximum)"),
        ("cuda", 2, dict(core_count=256), "8 (limited by the batch size)"),
        ("cuda", 4000, dict(core_count=24, shared_memory=99 * GIB), "2 (limited by the dataset size)"),
        ("cuda", 128, dict(core_count=24, shared_memory=GIB), "10 (limited by /dev/shm)"),
        ("cuda", 128, dict(core_count=24, shared_memory=2**26), "1 (limited by /dev/shm)"),
        ("cuda", 128, dict(core_count=24, memory=16 * GIB), "11 (limited by memory)"),
        ("cpu", 128, dict(core_count=24), "6 (limited by the model on the CPU)"),
    ],
)
def test_worker_count(device, batch_size, machine, expected, set_machine, monkeypatch):
    set_machine(**machine)
    monkeypatch.setattr(workers, "get_device", lambda: device)
    monkeypatch.setattr(workers, "_raise_open_file_limit", lambda: 65_536)
    loader_cfg = dict(num_workers=5)
    allocator = workers.WorkerAllocator(
        Config(
            dict(
                train_dataloader=loader_cfg,
                val_dataloader=loader_cfg,
                default_num_workers=dict(train_dataloader=5),
            )
        )
    )
    dataset = [torch.zeros(3, 224, 224, dtype=torch.uint8)] * 8000
    loader, random_state = DataLoader(dataset, batch_size, num_workers=1), torch.get_rng_state()
    allocator.set_worker_count(loader, "train_dataloader")
    assert str(allocator).endswith(f": train {expected}")
    assert loader.num_workers == int(expected.split()[0])
    assert torch.equal(torch.get_rng_state(), random_state)


def test_transform_with_a_cache_per_worker_keeps_its_count():
    loader = dict(num_workers=2, dataset=dict(pipeline=[dict(type="CachedMosaic")]))
    cfg = Config(dict(train_dataloader=loader, default_num_workers=dict(train_dataloader=2)))
    assert not workers.WorkerAllocator(cfg).is_automatic("train_dataloader")


def list_default_loaders(config, cfg_options=None):
    cfg, _ = load_config(RunOptions(config=config, cfg_options=cfg_options))
    return [key.removesuffix("_dataloader") for key in DATALOADER_KEYS if has_default_workers(cfg, key)]


def test_explicit_worker_count_is_unchanged_even_if_it_equals_the_default():
    recipe = RECIPES["imagenet"]
    assert list_default_loaders(write_config(recipe)) == ["train", "val", "test"]
    assert list_default_loaders(recipe, {"train_dataloader.num_workers": 5}) == ["val", "test"]
    base = write_config(recipe, "base.py", val_dataloader=dict(num_workers=5))
    assert list_default_loaders(write_config(base)) == ["train", "test"]
    Path("edit.py").write_text(f"_base_ = {str(recipe)!r}\n_base_.test_dataloader.num_workers = 3\n")
    assert list_default_loaders("edit.py") == ["train", "val"]


def test_config_copy_keeps_defaults_until_it_is_edited():
    cfg, _ = load_config(
        RunOptions(config=RECIPES["imagenet"], cfg_options={"val_dataloader.num_workers": 5})
    )
    cfg.dump("copy.py")
    assert list_default_loaders("copy.py") == ["train", "test"]
    edited = Config.fromfile("copy.py")
    edited.train_dataloader.num_workers = 7
    edited.dump("edited.py")
    assert list_default_loaders(edited) == list_default_loaders("edited.py") == ["test"]


@pytest.mark.slow
def test_shipped_configs_have_default_counts():
    fixed = []
    for name in list_config_names():
        cfg, _ = load_config(RunOptions(config=config_path(name)))
        keys = [key for key in DATALOADER_KEYS if (cfg.get(key) or {}).get("num_workers")]
        fixed += [(name, key) for key in keys if not has_default_workers(cfg, key)]
    assert fixed == []


@pytest.mark.slow
@pytest.mark.every_stack
def test_results_do_not_depend_on_the_machine(data, set_machine, capsys):
    pipeline = Config.fromfile(TINY).to_dict()["train_dataloader"]["dataset"]["pipeline"]
    entries = dict(
        train_dataloader=dict(num_workers=5),
        val_dataloader=dict(
            num_workers=5, batch_size=2, dataset=dict(pipeline=pipeline)
        ),  # with random crops
        test_dataloader=dict(num_workers=5, batch_size=2),
        default_num_workers=dict.fromkeys(DATALOADER_KEYS, 5),
        randomness=dict(seed=0, deterministic=True),
    )
    job = ["--data-root", data["imagenet"], "--resume", "--work-dir"]
    set_machine(4)
    run_train(write_config(TINY, **entries, custom_hooks=[dict(type="RecordScores")]), *job, "baseline")
    hooks = [dict(type="Fault", kind="sigterm", step=5), dict(type="RecordScores")]
    config = write_config(TINY, **entries, custom_hooks=hooks)
    set_machine(8)
    with pytest.raises(SystemExit, match="143"):
        run_train(config, *job, "moved")
    set_machine(12)
    run_train(config, *job, "moved")
    run_test("moved")

    counts = re.findall(r"Data workers.*: \w+ (\d+) [^,\n]*(?:, val (\d+))?", capsys.readouterr().out)
    assert counts == [("1", "1"), ("2", "2"), ("3", "3"), ("3", "")]
    baseline, moved = (read_last_checkpoint(name)["state_dict"] for name in ("baseline", "moved"))
    torch.testing.assert_close(moved, baseline, rtol=0, atol=0)
    assert Path("moved/scores").read_text() == Path("baseline/scores").read_text()
