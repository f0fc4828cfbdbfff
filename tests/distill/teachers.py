"""Tiny teacher models, saved in the file layouts of timm and transformers."""

import json
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

from ..helpers import ROOT, SMALL, write_config

MEAN, STD = (0.2, 0.5, 0.7), (0.5, 0.4, 0.1)  # different from the student's
ARCHITECTURES = dict(
    cnn=("resnet18", dict(channels=(8, 12, 16, 20), layers=(1, 1, 1, 1))),
    vit=("vit_small_patch14_reg4_dinov2", dict(embed_dim=12, depth=4, num_heads=2, init_values=1.0)),
    swin=("swin_tiny_patch4_window7_224", dict(embed_dim=6, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1))),
)


def save_timm_teacher(family, directory="teacher", classes=4):
    architecture, arguments = ARCHITECTURES[family]
    model = timm.create_model(architecture, num_classes=classes, **arguments).eval()
    pretrained_cfg = {**model.pretrained_cfg, "mean": MEAN, "std": STD, "num_classes": classes}
    config = dict(architecture=architecture, model_args=arguments, pretrained_cfg=pretrained_cfg)
    _save(directory, model.state_dict(), config=config)
    return model


def save_transformers_teacher(model_type, directory="teacher"):
    """Save a teacher whose weights follow a formula, so that transformers' outputs can be hard-coded."""
    is_vit = model_type == "vit"
    norms = ("layernorm_before", "layernorm_after") if is_vit else ("norm1", "norm2")
    mlp = ("intermediate.dense", "output.dense") if is_vit else ("mlp.fc1", "mlp.fc2")
    attention = [f"attention.{name}" for name in ("attention.query", "attention.key", "attention.value")]
    block = dict.fromkeys([*attention, "attention.output.dense"], (8, 8)) | dict.fromkeys(norms, (8,))
    block |= {mlp[0]: (32, 8), mlp[1]: (8, 32)}
    layers = {f"encoder.layer.0.{name}": shape for name, shape in block.items()}
    layers |= {"embeddings.patch_embeddings.projection": (8, 3, 14, 14), "layernorm": (8,)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes |= {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 26, 8)}
    if not is_vit:
        shapes |= {f"encoder.layer.0.layer_scale{i}.lambda1": (8,) for i in (1, 2)}
        shapes["embeddings.mask_token"] = (1, 8)
    if "registers" in model_type:
        shapes["embeddings.register_tokens"] = (1, 4, 8)
    state = {key: generate_sinusoid(shape, i) for i, (key, shape) in enumerate(sorted(shapes.items()))}
    config = dict(model_type=model_type, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    config |= dict(intermediate_size=32, image_size=70, patch_size=14, layer_norm_eps=1e-6)
    _save(directory, state, config=config, preprocessor_config=dict(image_mean=MEAN, image_std=STD))


def generate_sinusoid(shape, phase=0):
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (0.37 * steps**2 + phase).sin().float().view(shape) / max(torch.Size(shape[2:]).numel() / 8, 1)


def normalize_images(images):
    return (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def write_narrow_distiller(**entries):
    """Write a config that trains a narrow student for 8 steps."""
    return write_config(
        ROOT / "configs/small/distill_mlt_128px.py",
        model=dict(backbone=SMALL, teacher=dict(name=str(Path("teacher").absolute()))),
        param_scheduler=[dict(type="CosineAnnealingLR", by_epoch=False)],
        optim_wrapper=dict(optimizer=dict(lr=0.01)),
        train_cfg=dict(max_iters=8),
        default_hooks=dict(logger=dict(interval=1), checkpoint=dict(interval=4, max_keep_ckpts=2)),
        log_processor=dict(window_size=1),
        **entries,
    )


def _save(directory, state, **files):
    Path(directory).mkdir(exist_ok=True)
    save_file(state, Path(directory, "model.safetensors"))
    for name, content in files.items():
        Path(directory, f"{name}.json").write_text(json.dumps(content))
