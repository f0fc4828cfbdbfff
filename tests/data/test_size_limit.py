"""The size limit of annotation files."""

import json
from pathlib import Path

import pytest
from mmengine.registry import init_default_scope

from mlt_mm.data.coco import CocoDataset
from mlt_mm.data.files import read_lines
from mlt_mm.data.importers.coco_file import read_coco
from mlt_mm.data.validation.size_limit import LIMIT_VARIABLE
from mlt_mm.metrics.detection import CocoMetric
from mlt_mm.utils.errors import UsageError

from ..helpers import build_training_config
from ..templates.layouts import TEMPLATES
from .test_coco import create_coco_content

READERS = {
    "dataset": lambda: CocoDataset(ann_file="result.json"),
    "metric": lambda: CocoMetric("result.json"),
    "template": lambda: build_training_config(TEMPLATES["coco"], "--data-root", ".", "--pretrained", "none"),
    "list file": lambda: read_lines("result.json"),
}


@pytest.mark.parametrize("reader", READERS)
def test_reader_rejects_oversized_file(reader):
    init_default_scope("mmdet")
    with Path("result.json").open("wb") as file:
        file.truncate(2_100_000_000)  # sparse
    with pytest.raises(UsageError, match=f"result.json is too large: 2.10 GB.* 2 GB.*{LIMIT_VARIABLE}"):
        READERS[reader]()
    Path("result.json").unlink()


def test_environment_variable_sets_the_limit(monkeypatch):
    Path("a.json").write_text(json.dumps(create_coco_content()))
    monkeypatch.setenv(LIMIT_VARIABLE, "1e-7")
    with pytest.raises(UsageError, match="too large"):
        read_coco("a.json")
    monkeypatch.setenv(LIMIT_VARIABLE, "1e-5")
    assert len(read_coco("a.json")["images"]) == 4
