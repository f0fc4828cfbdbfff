from pathlib import Path

import pytest
import torch
from torch._dynamo import register_backend

from mlt_mm import MLT

from ..helpers import (
    TINY,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_test,
    run_train,
    write_config,
)

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 4), reason="older compilers break the graph")
GRAPHS = []


@register_backend
def record_graph(graph, example_inputs):
    """Replace Inductor, which needs a C++ compiler on a CPU."""
    GRAPHS.append(graph)
    return graph.forward


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    GRAPHS.clear()


@pytest.mark.slow
def test_compile_option_compiles_only_backbone_and_keeps_results_and_keys(data, monkeypatch):
    job = [write_config(TINY, train_cfg=dict(max_epochs=1)), "--data-root", data["imagenet"], "--work-dir"]
    run_train(*job, "eager")
    assert GRAPHS == []
    monkeypatch.setattr(MLT, "compile", lambda self: torch.nn.Module.compile(self, backend="record_graph"))
    run_train(*job, "compiled", "--compile")
    assert len(GRAPHS) == 2  # training and validation
    assert (
        read_last_checkpoint("compiled")["state_dict"].keys()
        == read_last_checkpoint("eager")["state_dict"].keys()
    )
    assert read_logged_values(Path("compiled"), "loss") == pytest.approx(
        read_logged_values(Path("eager"), "loss"), rel=1e-4
    )

    torch.compiler.reset()
    run_test(job[0], get_last_checkpoint_path(Path("compiled")), *job[1:], "test", "--compile")
    assert len(GRAPHS) == 3
    assert (
        read_test_metrics(Path("test"))["accuracy/top1"]
        == read_logged_values(Path("compiled"), "accuracy/top1")[-1]
    )


@pytest.mark.slow
def test_compile_needs_few_graphs_for_coco_scales():
    model = MLT(arch=dict(widths=(32, 32, 64, 64), depths=(1, 1, 1, 1)), drop_path_rate=0.1)
    model.compile(backend="record_graph", fullgraph=True)
    for short_side in range(480, 801, 64):
        for size in (
            (short_side, short_side),
            (short_side, short_side + 160),
            (short_side + 544, short_side),
        ):
            assert model(torch.zeros(1, 3, *size))[-1].shape[2:] == (size[0] // 32, size[1] // 32)
    assert len(GRAPHS) <= 3  # static sizes, then a dynamic width, then a dynamic height too


def test_compile_option_passes_config_options_to_backbone(data, monkeypatch):
    calls = []
    monkeypatch.setattr(MLT, "compile", lambda self, **options: calls.append(options))
    config = write_config(TINY, compile=dict(mode="reduce-overhead"))
    run_train(config, "--data-root", data["imagenet"], "--smoke-test")
    assert calls == [dict(mode="reduce-overhead")]
