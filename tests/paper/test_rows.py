"""The config of each row, compared with the paper's values, the metafiles and the docs."""

import re
from pathlib import Path

import pytest
from mmengine import load

from mlt_mm import config_path
from mlt_mm.benchmark.flops import count_parameters
from mlt_mm.paper import PUBLISHED, SCRATCH, TABLES, find_tables
from mlt_mm.paper.shipped import load_shipped_config
from mlt_mm.paper.sizes import build_on_meta_device
from mlt_mm.paper.table_specs import find_row
from mlt_mm.utils.errors import UsageError

from .documented import assert_documented

ROWS = [row for table in TABLES.values() for row in table.rows]
CONFIGS = sorted({row.config for row in ROWS if row.config})
# In millions. For these, the paper contradicts itself or the toolbox: see docs/reproduction.md.
DEVIATING_PARAMETER_COUNTS = {
    "mlt-mlp_8xb16-200e_in1k": 36.82,
    "fpn_mlt-mlp-no-iie_4xb2-40k_cityscapes-512x1024": 42.72,
    "fpn_r50_4xb2-80k_cityscapes-512x1024": 28.50,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_row_parameter_count_matches_paper_metafile_and_docs(name):
    (table, row), cfg, path = find_row(name), load_shipped_config(name), Path(config_path(name))
    parameter_count = count_parameters(build_on_meta_device(cfg))
    assert parameter_count / 1e6 == pytest.approx(
        DEVIATING_PARAMETER_COUNTS.get(name, row.quoted["params"]), rel=0.01
    )
    assert path.parent.name == table.dataset
    (metafile_entry,) = (
        entry for entry in load(path.with_name("metafile.yml"))["Models"] if entry["Name"] == name
    )
    assert metafile_entry["Metadata"]["Parameters"] == parameter_count
    assert_documented(f"| {row.label} | {row.quoted['params']} | {parameter_count / 1e6:.2f} |")


@pytest.mark.parametrize("name", CONFIGS)
def test_row_config_matches_its_name_and_weights(name):
    (table, row), cfg = find_row(name), load_shipped_config(name)
    gpu_count, batch_size, length, unit = re.search(r"_(\d+)xb(\d+)-(?:ms-)?(\d+)([ekx])_", name).groups()
    assert cfg["train_dataloader"]["batch_size"] == int(batch_size)
    assert cfg["total_batch"] == dict(size=int(gpu_count) * int(batch_size), gpus=int(gpu_count))
    assert cfg.get("auto_scale_lr", {}).get("base_batch_size") in (None, cfg["total_batch"]["size"])
    length_key = "max_iters" if unit == "k" else "max_epochs"
    assert cfg["train_cfg"][length_key] == int(length) * dict(e=1, k=1000, x=12)[unit]

    has_pretrained_file = bool(
        cfg["model"].get("pretrained") or "checkpoint" in (cfg["model"]["backbone"].get("init_cfg") or {})
    )
    assert has_pretrained_file == (row.weights == PUBLISHED)
    assert cfg["default_hooks"].get("pretrained", {}).get("from_scratch", False) == (row.weights == SCRATCH)
    assert (row.weights is None) == (table.dataset == "imagenet")
    assert row.pretraining_config in (None, TABLES["3"].rows[-1].config)


def test_rows_without_config_are_rest_and_vil():
    assert [row.label for row in ROWS if not row.config] == ["ResT-Lite", "ViL-Tiny-RPB", "ResT-S"]
    assert all(bool(row.config) != bool(row.reason) for row in ROWS)


def test_find_tables_selects_all_parts_by_number():
    assert [table.name for table in find_tables("6") + find_tables("7B")] == ["6a", "6b", "7b"]
    with pytest.raises(UsageError, match="Choose from 3, 4, 5a"):
        find_tables("8")
