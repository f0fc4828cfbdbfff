"""A graphed backbone behaves as an eager one: with simulated graphs on a CPU, and real ones on a GPU."""

import copy
import gc
import logging
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from mlt_mm import MLT
from mlt_mm.nn.block import Block
from mlt_mm.nn.execution import capture, graph_cache, replay, structure
from mlt_mm.utils.errors import UsageError

from ..helpers import SMALL
from ..reference import randomize_parameters

# The paper's widths, whose kernels the other GPU tests compile too.
SHALLOW = dict(arch=dict(depths=(2, 1, 1, 1)))
ON_GPU = [
    pytest.param(("cuda", backend), marks=pytest.mark.gpu, id=backend) for backend in ("triton", "torch")
]


def mark_slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture(params=[pytest.param(("cpu", "torch"), id="simulated"), *ON_GPU])
def platform(request, monkeypatch):
    device, backend = request.param
    if device == "cpu":
        request.getfixturevalue("simulated_graphs")
    replays, replay_forward = [], replay.CapturedSegment.replay_forward

    def count_replay(captured, inputs):
        if threading.current_thread() is threading.main_thread():  # not the self-check's
            replays.append(inputs[0].shape)
        return replay_forward(captured, inputs)

    monkeypatch.setattr(replay.CapturedSegment, "replay_forward", count_replay)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def build_model(**settings):
        torch.manual_seed(0)
        settings = {**(SMALL if device == "cpu" else SHALLOW), "out_indices": (0, 1), **settings}
        return randomize_parameters(MLT(backend=backend, **{"drop_path_rate": 0.4, **settings})).to(device)

    return SimpleNamespace(
        device=device,
        backend=backend,
        build_model=build_model,
        replays=replays,
        generate_images=lambda *size: torch.randn(3, 3, *(size or (21, 30)), device=device),
        # With its cache, autocast would sum the gradients of two passes in bfloat16.
        autocast=lambda dtype=torch.bfloat16: torch.autocast(
            device, dtype, enabled=device == "cuda", cache_enabled=False
        ),
    )


def assert_matches_eager(platform, run_scenario, replay_count, **settings):
    """Compare what `run_scenario` returns, and the model's final state and gradients. Two stages run."""
    results = []
    for cuda_graphs in (False, True):
        model = platform.build_model(cuda_graphs=cuda_graphs, **settings)
        returned = run_scenario(model)
        results.append((returned, model.state_dict(), [p.grad for p in model.parameters()]))
    # The backward pass of torch's fused attention uses atomics.
    tolerance = 2e-2 if (platform.device, platform.backend) == ("cuda", "torch") else 1e-6
    expected, actual = (torch.utils._pytree.tree_leaves(result) for result in results)
    for value, expected_value in zip(actual, expected, strict=True):
        if expected_value is None:
            assert value is None
        else:
            error = (value.double() - expected_value.double()).norm()
            assert error <= tolerance * (expected_value.double().norm() + 1)
    assert len(platform.replays) == replay_count


def compute_loss(feature_maps):
    return sum(
        (x.float() * torch.arange(x.numel(), device=x.device).sin().view(x.shape)).mean()
        for x in feature_maps
    )


def train_step(platform, model, *size):
    with platform.autocast():
        feature_maps = model(platform.generate_images(*size))
    compute_loss(feature_maps).backward()
    return feature_maps


def train_steps(platform, model, count=3):
    return [train_step(platform, model) for _ in range(count)]


def test_replay_tracks_optimizer_updates_and_rng_state(platform):
    def run_scenario(model):
        optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.05), []
        for _ in range(4):
            optimizer.zero_grad()
            outputs.append(train_step(platform, model))
            optimizer.step()
        return outputs, torch.rand(3), torch.rand(3, device=platform.device)

    assert_matches_eager(platform, run_scenario, replay_count=6)


def test_gradients_and_outputs_do_not_alias_static_buffers(platform):
    def run_scenario(model):
        model.channels_last_outputs = True  # no copy for the layout
        train_steps(platform, model, 2)
        model.zero_grad()
        return train_steps(platform, model)

    assert_matches_eager(platform, run_scenario, replay_count=8)


def test_two_forward_passes_before_one_backward(platform):
    def run_scenario(model):
        for _ in range(3):
            with platform.autocast():
                feature_maps = model(platform.generate_images()) + model(platform.generate_images())
                with torch.no_grad():
                    model(platform.generate_images())
            compute_loss(feature_maps).backward()
        return feature_maps

    assert_matches_eager(platform, run_scenario, replay_count=6)


def test_deterministic_mode_does_not_fill_the_static_inputs(platform):
    torch.use_deterministic_algorithms(True)
    assert_matches_eager(platform, lambda model: train_steps(platform, model), replay_count=4)


def test_dropped_outputs_release_the_graph(platform):
    def run_scenario(model):
        with platform.autocast():
            return [model(platform.generate_images())[1].detach() for _ in range(4)]

    assert_matches_eager(platform, run_scenario, replay_count=6)


def test_second_backward_after_retain_graph(platform):
    def run_scenario(model):
        train_step(platform, model)
        model.stages[0].position.conv.weight.register_hook(lambda gradient: 2 * gradient)
        with platform.autocast():
            feature_maps = model(platform.generate_images())
        compute_loss(feature_maps).backward(retain_graph=True)
        train_step(platform, model)
        compute_loss(feature_maps[:1]).backward()

    assert_matches_eager(platform, run_scenario, replay_count=4)


def test_second_derivative_matches_eager(simulated_graphs):
    gradients = []
    for cuda_graphs in (False, True):
        torch.manual_seed(0)
        model = randomize_parameters(MLT(cuda_graphs=cuda_graphs, out_indices=0, **SMALL))
        for x in torch.randn(2, 2, 3, 9, 9).unbind():
            (slope,) = torch.autograd.grad(compute_loss(model(x.requires_grad_())), x, create_graph=True)
            slope.square().sum().backward()
        gradients.append([p.grad for p in model.parameters() if p.ndim > 1])
    assert model.stages[0].executor.graph_cache.graphs
    torch.testing.assert_close(*gradients)


def test_mode_switch_before_the_backward_pass(platform):
    def run_scenario(model):
        train_step(platform, model)
        with platform.autocast():
            loss = compute_loss(model(platform.generate_images()))
            with torch.no_grad():
                outputs = [model.eval()(platform.generate_images()) for _ in range(5)]
        loss.backward(retain_graph=True)
        if model.execution.cuda_graphs:
            with pytest.raises(RuntimeError, match=r"switched between train\(\) and eval\(\)"):
                loss.backward()
        return outputs

    assert_matches_eager(platform, run_scenario, replay_count=6)


def assign_weights(model):
    model.load_state_dict({key: value + value // 2 for key, value in model.state_dict().items()}, assign=True)


def replace_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.9


def freeze_layer(model):
    model.zero_grad()
    for stage in model.stages:
        stage.blocks[0].ffn.requires_grad_(False)


def set_attributes(model):
    for stage in model.stages:
        stage.blocks[0].norm1.eps = stage.blocks[0].attention.scale = 0.5


def convert_dtype(model):
    model.double().float()


@pytest.mark.parametrize(
    "modify",
    [assign_weights, *mark_slow(replace_data, freeze_layer, set_attributes, convert_dtype, MLT.eval)],
)
def test_changed_state_is_captured_again(modify, platform):
    def run_scenario(model):
        train_steps(platform, model, 5)
        modify(model)
        return train_steps(platform, model)

    assert_matches_eager(platform, run_scenario, replay_count=12)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_model_copies_capture_separate_graphs(clone, platform):
    def run_scenario(model):
        train_steps(platform, model)
        other = clone(model)
        with torch.no_grad():
            other.stages[0].position.conv.weight.mul_(3)
        return train_steps(platform, other), train_step(platform, model)

    assert_matches_eager(platform, run_scenario, replay_count=10)


@pytest.mark.parametrize(
    "settings",
    [
        dict(frozen_stages=0),
        dict(frozen_stages=1),
        dict(norm_eval=True),
        dict(norm_cfg=dict(type="GN", num_groups=2)),
        dict(ffn="mlp", attention="mhsa"),
    ],
    ids=str,
)
def test_replay_matches_eager_for_model_settings(settings, platform):
    assert_matches_eager(platform, lambda model: train_steps(platform, model), replay_count=4, **settings)


def test_grad_modes_and_autocast_dtypes_have_separate_graphs(platform):
    def run_scenario(model):
        outputs = []
        for _ in range(3):
            for mode in (torch.inference_mode, torch.no_grad):
                for dtype in (torch.bfloat16, torch.float16):
                    with mode(), torch.autocast(platform.device, dtype):
                        outputs.append(model.eval()(platform.generate_images()))
            x = platform.generate_images().requires_grad_()
            with platform.autocast():
                compute_loss(model(x)).backward()
            outputs.append(x.grad)
            with torch.no_grad():
                model.stages[0].embedding.conv1.weight.mul_(1.5)
        return outputs

    assert_matches_eager(platform, run_scenario, replay_count=24)


def test_synchronized_batch_norm_stays_outside_the_graph(platform, monkeypatch):
    monkeypatch.setattr(structure, "is_synchronized", lambda norm: True)
    assert_matches_eager(platform, lambda model: train_steps(platform, model), replay_count=4)
    assert platform.replays[0][2:] == (6, 8)  # the stem's output


class ScaledBlock(Block):
    def forward(self, x, *args):
        return super().forward(x, *args) * torch.rand(()).item()


def add_hook(block):
    block.ffn.point.register_forward_hook(lambda module, inputs, output: output * torch.rand(()).item())


def use_subclass(block):
    block.__class__ = ScaledBlock


def replace_module(block):
    block.norm2 = nn.Sequential(block.norm2, nn.Dropout(0.5))


def replace_forward(block):
    block.norm2.forward = lambda x: x * torch.rand(()).item()


def apply_weight_norm(block):
    nn.utils.parametrizations.weight_norm(block.attention.q)


@pytest.mark.parametrize(
    "customize", [add_hook, *mark_slow(use_subclass, replace_module, replace_forward, apply_weight_norm)]
)
def test_customized_stage_runs_its_modules(customize, platform):
    def run_scenario(model):
        train_steps(platform, model, 2)
        customize(model.stages[1].blocks[0])
        return train_steps(platform, model)

    assert_matches_eager(platform, run_scenario, replay_count=5)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_external_checkpointing_matches_eager(use_reentrant, platform):
    def run_scenario(model):
        for _ in range(3):
            with platform.autocast():
                feature_maps = checkpoint(
                    model, platform.generate_images().requires_grad_(), use_reentrant=use_reentrant
                )
            compute_loss(feature_maps).backward()
        return feature_maps

    assert_matches_eager(platform, run_scenario, replay_count=8 if use_reentrant else 0)


def test_activation_checkpointing_runs_eagerly(platform):
    assert_matches_eager(platform, lambda model: train_steps(platform, model), replay_count=0, with_cp=True)


def test_anomaly_detection_and_data_parallel_replicas_run_eagerly(platform):
    def run_scenario(model):
        with torch.autograd.detect_anomaly():
            train_steps(platform, model, 2)
        model.stages = nn.ModuleList(stage._replicate_for_data_parallel() for stage in model.stages)
        return train_steps(platform, model, 2)

    assert_matches_eager(platform, run_scenario, replay_count=0)


@pytest.fixture
def process_group(platform):
    distributed.init_process_group(
        "gloo" if platform.device == "cpu" else "nccl", store=distributed.HashStore(), rank=0, world_size=1
    )
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_ddp_reduces_each_step_once(platform):
    def run_scenario(model):
        wrapped, calls = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), []

        def scale_gradients(state, bucket):
            calls.append(bucket.is_last())
            future = torch.futures.Future()
            future.set_result(bucket.buffer().mul_(0.5))
            return future

        wrapped.register_comm_hook(None, scale_gradients)
        with wrapped.no_sync():
            train_steps(platform, wrapped, 2)
        outputs = train_steps(platform, wrapped)
        assert sum(calls) == 3
        return outputs

    assert_matches_eager(platform, run_scenario, replay_count=8)


@pytest.mark.usefixtures("process_group")
def test_fsdp_runs_the_modules(platform):
    from torch.distributed.fsdp import fully_shard

    mesh, outputs = distributed.init_device_mesh(platform.device, (1,)), []
    for cuda_graphs in (False, True):
        model = fully_shard(platform.build_model(cuda_graphs=cuda_graphs), mesh=mesh)
        outputs.append(train_steps(platform, model))
    torch.testing.assert_close(*outputs)
    assert platform.replays == []


@pytest.mark.slow
def test_tracing_and_functional_calls_bypass_graphs(platform):
    def run_scenario(model):
        x = platform.generate_images()
        with torch.no_grad():
            outputs = [model.eval()(x) for _ in range(2)]
            doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
            outputs += [torch.func.functional_call(model, doubled, x) for _ in range(2)]
            outputs.append(torch.jit.trace(model, x, check_trace=False)(-x))
            outputs.append(torch.compile(model, backend="eager", fullgraph=True)(-x))
        return outputs, torch.func.jvp(model, (x,), (x,)) if platform.device == "cpu" else None

    assert_matches_eager(platform, run_scenario, replay_count=2)


@pytest.mark.slow
def test_graph_cache_size_is_bounded(platform, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_GRAPH_COUNT", 3)
    monkeypatch.setattr(graph_cache, "MAX_COUNTED_SHAPES", 8)
    repeated = [(40, 40), (16, 24), (24, 16), (8, 32), (16, 16)]

    def run_scenario(model):
        sizes = repeated * 3 + [(8, 8 + 8 * index) for index in range(20)] + repeated
        outputs = [train_step(platform, model, *size) for size in sizes]
        cache = model.stages[0].executor.graph_cache
        assert len(cache.graphs) <= 3
        assert len(cache._use_counts) <= 8
        return outputs

    assert_matches_eager(platform, run_scenario, replay_count=18)


def test_frequent_state_changes_stop_captures(platform):
    def run_scenario(model):
        for _ in range(4):
            replace_data(model)
            train_steps(platform, model, 2)

    assert_matches_eager(platform, run_scenario, replay_count=2)


def test_deleting_a_model_frees_its_graphs_without_garbage_collection(platform):
    model = platform.build_model(cuda_graphs=True)
    train_steps(platform, model)
    references = [weakref.ref(graph) for graph in model.stages[0].executor.graph_cache.graphs.values()]
    gc.disable()
    try:
        del model
        assert [reference() for reference in references] == [None]
    finally:
        gc.enable()


def test_low_memory_discards_graphs(platform, monkeypatch):
    model = platform.build_model()
    train_steps(platform, model)
    monkeypatch.setattr(capture.GraphPool, "has_spare_memory", staticmethod(lambda: False))
    train_step(platform, model, 16, 16)
    train_steps(platform, model)
    assert (len(platform.replays), model.stages[0].executor.graph_cache.graphs) == (4, {})


def test_failed_capture_falls_back_under_auto_and_raises_otherwise(platform, monkeypatch, caplog):
    train_step(platform, platform.build_model())  # the self-check passes

    def run_out_of_memory(tensors):
        raise torch.OutOfMemoryError("simulated")

    monkeypatch.setattr(replay, "_flatten_dense_tensors", run_out_of_memory)
    with caplog.at_level(logging.WARNING, "mlt_mm"):
        outputs = [
            train_steps(platform, platform.build_model(cuda_graphs=choice))[-1] for choice in ("auto", False)
        ]
    torch.testing.assert_close(*outputs)
    assert [record.message for record in caplog.records] == [
        "MLT falls back to a slower path, as a capture failed (simulated)"
    ]
    with pytest.raises(UsageError, match="cuda_graphs=True cannot run, as a capture failed"):
        train_steps(platform, platform.build_model(cuda_graphs=True))


@pytest.mark.gpu
def test_replay_is_thread_safe():
    model = randomize_parameters(MLT(cuda_graphs=True, **SHALLOW)).cuda().eval()
    batches = torch.randn(24, 1, 3, 64, 64, device="cuda").unbind()

    def predict(x):
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            return model(x)

    with ThreadPoolExecutor(4) as executor:
        torch.testing.assert_close(list(executor.map(predict, batches)), list(map(predict, batches)))


@pytest.mark.gpu
def test_multi_scale_memory_stays_near_that_of_the_largest_shape():
    def measure_pool_bytes(sizes):
        model = MLT(cuda_graphs=True, norm_eval=True, **SHALLOW).cuda()
        for size in sizes:
            with torch.autocast("cuda", torch.bfloat16):
                compute_loss(model(torch.randn(1, 3, *size, device="cuda"))).backward()
        torch.cuda.empty_cache()
        return capture.get_pool_bytes()

    gc.collect()
    sizes = [(short, long) for short in range(480, 801, 64) for long in range(832, 1345, 128)]
    shuffled = [sizes[index % len(sizes)] for index in torch.randperm(4 * len(sizes))]
    assert measure_pool_bytes(shuffled) < 1.5 * measure_pool_bytes([(800, 1344)] * 2)
