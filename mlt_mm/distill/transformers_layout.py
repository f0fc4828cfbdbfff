"""Conversion of DINOv2 and ViT checkpoints from the transformers library to timm's VisionTransformer."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from timm.layers import LayerNorm, SwiGLUPacked, resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import Tensor, nn

MODEL_TYPES = ("dinov2", "dinov2_with_registers", "vit")

_KEY_REPLACEMENTS = {
    r"^(dinov2|dinov2_with_registers|vit)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^layernorm": "norm",
    r"^classifier": "head",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
}
_UNUSED_PREFIXES = ("mask_token", "pooler.")


class _NoAntialiasVisionTransformer(VisionTransformer):
    """Resizes position embeddings without timm's antialiasing, which only DINOv2 with registers uses."""

    def _pos_embed(self, x: Tensor) -> Tensor:
        model: Any = self
        positions = resample_abs_pos_embed(model.pos_embed, list(x.shape[1:3]), None, 0, antialias=False)
        return torch.cat([model.cls_token.expand(len(x), -1, -1), x.flatten(1, 2) + positions], dim=1)


def build_timm_model(config: Mapping[str, Any], state: Mapping[str, Tensor], with_head: bool) -> nn.Module:
    """Build a VisionTransformer from a transformers `config` and `state` dict."""
    if config.get("hidden_act", "gelu") != "gelu":
        raise ValueError(f"its activation is {config['hidden_act']}, and only gelu is supported")
    state, is_dino = _convert_state_dict(state), config["model_type"] != "vit"
    width = config["hidden_size"]
    # DINOv2's classifier reads the class token and the patches' mean, which timm's cannot.
    class_count = len(state.get("head.bias", ())) if with_head and not is_dino else 0
    model_class: Any = VisionTransformer if "reg_token" in state else _NoAntialiasVisionTransformer
    model = model_class(
        img_size=config["image_size"],
        patch_size=config["patch_size"],
        embed_dim=width,
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=(len(state["blocks.0.mlp.fc1.bias"]) + 0.5) / width,  # timm rounds the product down
        qkv_bias=config.get("qkv_bias", True),
        init_values=1.0 if is_dino else None,
        reg_tokens=state["reg_token"].shape[1] if "reg_token" in state else 0,
        norm_layer=lambda size, **kwargs: LayerNorm(size, eps=config.get("layer_norm_eps", 1e-6), **kwargs),
        num_classes=class_count,
        no_embed_class=True,
        dynamic_img_size=True,
        **({"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU} if config.get("use_swiglu_ffn") else {}),
    )
    model.load_state_dict({key: value for key, value in state.items() if class_count or key[:5] != "head."})
    return model


def _convert_state_dict(transformers_state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `transformers_state` with timm's keys, fused QKV weights and position embedding layout."""
    state = {}
    for key, tensor in transformers_state.items():
        for old, new in _KEY_REPLACEMENTS.items():
            key = re.sub(old, new, key)
        if not key.startswith(_UNUSED_PREFIXES):
            state[key] = tensor
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    # Registers have no position embedding, so add the class token's here; timm adds only the patches'.
    state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
    state["pos_embed"] = state["pos_embed"][:, 1:]
    return state
