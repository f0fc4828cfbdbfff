from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlt_mm.apis import train
from mlt_mm.engine.batch_size import get_batch_sizes
from mlt_mm.engine.hooks.accumulation import MicroBatchCollator

from ..helpers import (
    DEMOS,
    RECIPES,
    TINY,
    build_training_config,
    read_last_checkpoint,
    read_logged_values,
    run_train,
    write_config,
)

TOTAL_BATCH_SIZES = dict(imagenet=128, coco=8, ade20k=16, cityscapes=8)


@pytest.fixture
def resolve_batch_sizes(data, monkeypatch):
    """A function that returns the (per-device, total) batch sizes for a command line and a world size."""

    def resolve(name, ranks, *flags, config=None, device="cuda"):
        monkeypatch.setattr(train, "get_world_size", lambda: ranks)
        monkeypatch.setattr(train, "get_device", lambda: device)
        cfg = build_training_config(
            config or RECIPES[name], "--data-root", data[name], "--pretrained", "none", *flags
        )
        cfg.dump("copy.py")
        batch = get_batch_sizes(cfg, ranks)
        return batch.per_device, batch.total

    return resolve


@pytest.mark.parametrize(
    ("name", "ranks"), [("imagenet", 64), ("coco", 1), ("ade20k", 16), ("cityscapes", 2)]
)
def test_total_batch_size_is_independent_of_gpu_count(name, ranks, resolve_batch_sizes):
    assert resolve_batch_sizes(name, ranks) == (TOTAL_BATCH_SIZES[name] // ranks, TOTAL_BATCH_SIZES[name])
    assert resolve_batch_sizes(name, 4, config="copy.py") == (
        TOTAL_BATCH_SIZES[name] // 4,
        TOTAL_BATCH_SIZES[name],
    )


def test_indivisible_gpu_count_error_lists_valid_counts(resolve_batch_sizes):
    with pytest.raises(
        ValueError, match=r"16 does not divide among 6.*1, 2, 4, 8 or 16 GPUs.*--auto-scale-lr"
    ):
        resolve_batch_sizes("ade20k", 6)
    assert resolve_batch_sizes("ade20k", 6, "--auto-scale-lr") == (2, 12)


@pytest.mark.parametrize("size", [2, 3], ids=["recipe_default", "other"])
def test_explicit_batch_size_overrides_total_batch(size, resolve_batch_sizes):
    option = ["--cfg-options", f"train_dataloader.batch_size={size}"]
    assert resolve_batch_sizes("cityscapes", 1, *option) == (size, size)
    assert resolve_batch_sizes("cityscapes", 1, config="copy.py") == (size, size)
    assert resolve_batch_sizes("cityscapes", 1, *option, "--accumulate", 4) == (size, 4 * size)
    child = write_config(RECIPES["cityscapes"], train_dataloader=dict(batch_size=size))
    assert resolve_batch_sizes("cityscapes", 1, config=write_config(child, "grandchild.py")) == (size, size)


def test_batch_size_edited_in_config_copy_overrides_total_batch(resolve_batch_sizes):
    resolve_batch_sizes("cityscapes", 1)
    Path("edited.py").write_text(Path("copy.py").read_text().replace("batch_size=8,\n", "batch_size=3,\n"))
    assert resolve_batch_sizes("cityscapes", 1, config="edited.py") == (3, 3)


def test_unrelated_overrides_keep_total_batch_size(resolve_batch_sizes):
    child = write_config(
        RECIPES["cityscapes"], train_dataloader=dict(num_workers=1), val_dataloader=dict(batch_size=1)
    )
    assert resolve_batch_sizes("cityscapes", 2, config=child) == (4, 8)
    assert resolve_batch_sizes("cityscapes", 2, "--cfg-options", "total_batch.size=32") == (16, 32)
    assert resolve_batch_sizes("cityscapes", 2, "--cfg-options", "optim_wrapper.accumulative_counts=2") == (
        2,
        8,
    )
    with pytest.raises(ValueError, match=r"Set total_batch\.size"):
        resolve_batch_sizes("cityscapes", 2, "--cfg-options", "total_batch=32")


def test_toolbox_config_keeps_batch_size_without_total_batch(resolve_batch_sizes):
    toolbox_config = "mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py"
    assert resolve_batch_sizes("cityscapes", 3, config=write_config(toolbox_config)) == (2, 6)
    assert resolve_batch_sizes("cityscapes", 3, "--accumulate", 2, config=write_config(toolbox_config)) == (
        1,
        6,
    )
    assert resolve_batch_sizes(
        "cityscapes", 3, config=write_config(toolbox_config, total_batch=dict(size=12))
    ) == (4, 12)


def test_accumulate_keeps_total_batch_size(resolve_batch_sizes):
    assert resolve_batch_sizes("ade20k", 2, "--accumulate", 4) == (2, 16)
    assert resolve_batch_sizes("ade20k", 1, config="copy.py") == (4, 16)
    with pytest.raises(ValueError, match=r"--accumulate 3 does not divide.*1, 2, 4 or 8"):
        resolve_batch_sizes("ade20k", 2, "--accumulate", 3)


@pytest.mark.parametrize(
    ("ranks", "device", "flags"),
    [
        (1, "cuda", ["--accumulate", 16]),
        (1, "cuda", ["--smoke-test", "--cfg-options", "train_dataloader.batch_size=1"]),
        (16, "cpu", []),
        (16, "cuda", ["--cfg-options", "model.decode_head.norm_cfg.type=BN"]),
    ],
)
def test_upernet_rejects_single_image_without_syncbn(ranks, device, flags, resolve_batch_sizes):
    with pytest.raises(ValueError, match=r"UPerHead.*cannot train on one image.*at least 2.*SyncBN"):
        resolve_batch_sizes("ade20k", ranks, *flags, device=device)


def test_accumulation_gives_same_weights_as_full_batch(data):
    """With GroupNorm and no drop path, no sample depends on the others in its micro-batch."""
    entries = dict(
        model=dict(backbone=dict(norm_cfg=dict(type="GN", num_groups=2), drop_path_rate=0.0)),
        optim_wrapper=dict(
            optimizer=dict(_delete_=True, type="SGD", lr=0.01, momentum=0.9, weight_decay=0.01)
        ),
        custom_hooks=[dict(type="EMAHook", momentum=0.3, begin_iter=2)],
        default_hooks=dict(checkpoint=dict(interval=3)),
    )
    job = [write_config(TINY, **entries), "--data-root", data["imagenet"]]
    run_train(*job, "--work-dir", "plain")
    run_train(*job, "--work-dir", "accumulated", "--accumulate", 4)
    for key in ("lr", "iter", "loss", "grad_norm"):
        assert read_logged_values(Path("accumulated"), key) == pytest.approx(
            read_logged_values(Path("plain"), key), rel=1e-4
        )
    for part in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(
            read_last_checkpoint("accumulated")[part],
            read_last_checkpoint("plain")[part],
            atol=1e-5,
            rtol=1e-4,
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["coco", "ade20k"])
def test_accumulation_supports_detectors_and_segmentors(name, data):
    job = [DEMOS[name], "--data-root", data[name], "--pretrained", "none", "--work-dir", "."]
    run_train(*job, "--smoke-test", "--accumulate", 2)
    assert (
        max(int(state["step"]) for state in read_last_checkpoint("smoke-test")["optimizer"]["state"].values())
        == 3
    )


@given(st.integers(1, 20), st.integers(1, 8))
def test_micro_batches_have_equal_size_and_contain_every_sample(size, count):
    micro_batches = MicroBatchCollator(list, count)(list(range(size)))
    samples = [sample for part in micro_batches for sample in part]
    assert (len(micro_batches), len({len(part) for part in micro_batches})) == (count, 1)
    assert samples[:size] == list(range(size))
    assert len(samples) < size + count
