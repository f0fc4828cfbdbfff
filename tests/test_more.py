"""Training and testing the configs in configs/more."""

import copy
import math
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmengine import load
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import HOOKS, MODELS, init_default_scope
from mmengine.runner import Runner
from torch.nn.modules.batchnorm import _BatchNorm

from mlt_mm import MLT
from mlt_mm.data.paths import move_data_root
from mlt_mm.engine.optim import amp
from mlt_mm.tasks import get_task
from mlt_mm.utils.config_tree import walk_dicts

from .compat.test_cuda_branches import (
    collect_graph_node_names,
    collect_graph_nodes,
    simulate_cuda,
    use_fallback_extension,
)
from .helpers import (
    SMALL,
    build_training_config,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_test,
    run_train,
)
from .more import METRICS, MORE, create_narrow_config, get_dataset_name
from .test_configs import build_meta_model


def build_model(cfg):
    init_default_scope(cfg.default_scope)
    return MODELS.build(cfg.model)


def predict_label_maps(cfg, data_root, state_dict):
    """Predict the first two test images by calling the model directly."""
    move_data_root(cfg, str(data_root))
    cfg.test_dataloader.dataset.indices = 2
    model = revert_sync_batchnorm(build_model(cfg)).eval()
    model.load_state_dict(state_dict)
    with torch.no_grad():
        batches = [model.test_step(batch) for batch in Runner.build_dataloader(cfg.test_dataloader)]
    return [sample.pred_sem_seg.data for batch in batches for sample in batch]


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE)
def test_config_trains_resumes_with_amp_and_predicts(name, data, monkeypatch):
    cfg, pretrained_weights = create_narrow_config(name), MLT(**SMALL).state_dict()
    torch.save(pretrained_weights, "pretrained.pth")
    cfg.train_dataloader.dataset.indices = 2  # one iteration per epoch
    cfg.total_batch = dict(size=2, gpus=1)
    length_key = "max_epochs" if "max_epochs" in cfg.train_cfg else "max_iters"
    cfg.train_cfg[length_key] = 1
    cfg.dump("job.py")
    arguments = ["job.py", "--data-root", data[get_dataset_name(name)], "--work-dir"]
    with pytest.raises(SystemExit, match="starts from ImageNet weights"):
        run_train(*arguments, "run")

    run_train(*arguments, "run", "--pretrained", "pretrained.pth", "--no-validate")
    checkpoint = read_last_checkpoint("run")
    weights = {
        key: checkpoint["state_dict"][f"backbone.{key}"] for key in pretrained_weights if "weight" in key
    }
    torch.testing.assert_close(weights, {key: pretrained_weights[key] for key in weights}, rtol=0, atol=2e-4)
    # Adam's first moment is zero only for parameters that received no gradient.
    moments = [state["exp_avg"] for state in checkpoint["optimizer"]["state"].values()]
    assert all(moment.isfinite().all() for moment in moments)
    assert sum(bool(moment.any()) for moment in moments) > 0.85 * len(moments)

    monkeypatch.setattr(amp, "has_bfloat16", lambda *_: True)
    run_train(
        *arguments, "run", "--resume", "--amp", "--no-validate", "--cfg-options", f"train_cfg.{length_key}=2"
    )
    assert {int(state["step"]) for state in read_last_checkpoint("run")["optimizer"]["state"].values()} == {2}

    run_train(*arguments, "run", "--resume", "--smoke-test")
    assert [math.isfinite(loss) for loss in read_logged_values(Path("run/smoke-test"), "loss")] == [True] * 3

    two_images = ["--cfg-options", "test_dataloader.dataset.indices=2"]
    run_test(
        arguments[0],
        get_last_checkpoint_path(Path("run")),
        *arguments[1:],
        "test",
        "--out",
        "out.pkl",
        *two_images,
    )
    assert METRICS[name] in read_test_metrics(Path("test"))
    samples = pickle.loads(Path("out.pkl").read_bytes())
    assert len(samples) == 2
    if get_dataset_name(name) == "ade20k":
        expected = predict_label_maps(cfg, data["ade20k"], read_last_checkpoint("run")["state_dict"])
        assert [label_map.shape for label_map in expected] == [(1, 96, 128)] * 2
        for sample, label_map in zip(samples, expected, strict=True):
            assert torch.equal(sample["pred_sem_seg"]["data"].long(), label_map)
    else:
        for sample in samples:
            instances = sample["pred_instances"]
            assert instances["bboxes"].shape == (10, 4)
            assert 0 <= instances["bboxes"].min() < instances["bboxes"].max() <= 128
            assert 0 < instances["scores"].min() < instances["scores"].max() < 1


@pytest.mark.parametrize(
    ("name", "backbone_lr", "head_lr", "decay", "norm_decay"),
    [
        ("retinanet", 1e-4, 1e-4, 0.05, 0),
        ("cascade-mask-rcnn", 1e-4, 1e-4, 0.05, 0),
        ("dino-4scale", 1e-5, 1e-4, 1e-4, 1e-4),
        ("segformer", 6e-5, 6e-4, 0.01, 0),
        ("mask2former", 1e-5, 1e-4, 0.05, 0),
    ],
)
def test_optimizer_parameter_groups(name, backbone_lr, head_lr, decay, norm_decay):
    cfg = Config.fromfile(MORE[name])
    assert 8 * cfg.train_dataloader.batch_size == cfg.total_batch.size == cfg.auto_scale_lr.base_batch_size
    model = build_meta_model(MORE[name])
    metadata = {m["Name"]: m["Metadata"] for m in load(MORE[name].with_name("metafile.yml"))["Models"]}
    assert metadata[MORE[name].stem]["Parameters"] == sum(p.numel() for p in model.parameters())
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    learning_rates, decays = (
        {p: g[key] for g in groups for p in g["params"]} for key in ("lr", "weight_decay")
    )
    for key, parameter in model.named_parameters():
        assert learning_rates[parameter] == pytest.approx(
            backbone_lr if key.startswith("backbone.") else head_lr
        )
        if parameter.ndim > 1:
            is_embedding = name == "mask2former" and ("query_" in key or "level_embed" in key)
            assert decays[parameter] == (0 if is_embedding else decay), key
    norms = [m for m in model.backbone.modules() if isinstance(m, _BatchNorm | torch.nn.LayerNorm)]
    assert {decays[p] for norm in norms for p in norm.parameters()} == {norm_decay}


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("retinanet", {"SigmoidFocalLoss"}),
        pytest.param("dino-4scale", {"SigmoidFocalLoss", "MultiScaleDeformableAttn"}, marks=pytest.mark.slow),
        pytest.param("mask2former", {"MultiScaleDeformableAttn"}, marks=pytest.mark.slow),
    ],
)
def test_cuda_ops_match_cpu_and_use_float32_with_amp(name, ops, data, monkeypatch):
    use_fallback_extension(monkeypatch)
    cfg = create_narrow_config(name)
    move_data_root(cfg, str(data[get_dataset_name(name)]))
    model = build_model(cfg)
    batch = model.data_preprocessor(next(iter(Runner.build_dataloader(cfg.train_dataloader, seed=0))), True)

    def compute_loss():
        torch.manual_seed(0)
        return model.parse_losses(model(**copy.deepcopy(batch), mode="loss"))[0]

    def compute_gradient(loss):
        return loss, torch.autograd.grad(loss, model.backbone.stages[0].embedding.conv1.weight)

    expected = compute_gradient(compute_loss())
    with simulate_cuda():
        result = compute_loss()
    assert {f"{op}FunctionBackward" for op in ops} <= collect_graph_node_names(result)
    torch.testing.assert_close(compute_gradient(result), expected, rtol=1e-3, atol=1e-3)

    # Compiled mmcv does not support bfloat16, and sampling positions need more than its 8 bits of precision.
    get_task(cfg).adapt_to_amp(cfg)
    for hook in cfg.custom_hooks:
        HOOKS.build(hook).before_run(SimpleNamespace(model=model))
    with torch.autocast("cpu", torch.bfloat16), simulate_cuda():
        result = compute_loss()
    calls = [
        node for node in collect_graph_nodes(result) if node.name().removesuffix("FunctionBackward") in ops
    ]
    assert {t.dtype for node in calls for t in node.saved_tensors if t.is_floating_point()} == {torch.float32}
    assert result.item() == pytest.approx(expected[0].item(), rel=0.1)


def test_smoke_test_keeps_one_feature_per_dino_query(data):
    cfg = build_training_config(
        MORE["dino-4scale"], "--data-root", data["coco"], "--pretrained", "none", "--smoke-test"
    )
    sizes = [size for node in walk_dicts(cfg.train_dataloader) for size in node.get("scales", ())]
    assert cfg.model.num_queries <= (min(map(min, sizes)) // 8) ** 2 < 2 * cfg.model.num_queries


def test_tta_flips_cascade_masks_back(data):
    cfg = create_narrow_config("cascade-mask-rcnn")
    move_data_root(cfg, str(data["coco"]))
    get_task(cfg).enable_tta(cfg)
    cfg.model.update(max_per_img=20, nms=dict(type="nms", iou_threshold=1.0))
    model = build_model(cfg).eval()
    batch = next(iter(Runner.build_dataloader(cfg.test_dataloader)))
    mirrored = copy.deepcopy({key: views[1] for key, views in batch.items()})
    mirrored["data_samples"][0].set_metainfo(dict(flip=False))
    with torch.no_grad():
        single_view, merged = (
            m.test_step(b)[0].pred_instances for m, b in [(model.module, mirrored), (model, batch)]
        )
    best = single_view[int(single_view.scores.argmax())]
    assert best.masks.any()
    assert (merged.masks == best.masks.flip(2)).flatten(1).all(1).any()


def test_tta_uses_dino_max_per_img():
    cfg = Config.fromfile(MORE["dino-4scale"])
    get_task(cfg).enable_tta(cfg)
    assert cfg.model.max_per_img == 300
