"""Loading of checkpoints and pretrained weights into a Runner's model."""

from typing import Any

from mmengine.dist import broadcast
from mmengine.logging import print_log
from torch import nn

from ..checkpoint.format import get_meta
from ..checkpoint.layouts import extract_weights, has_mmengine_ema
from ..checkpoint.pretrained_sources import list_pretrained_inits
from ..checkpoint.reading import is_remote, read_checkpoint
from ..models.backbone import MLT
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError
from ..weights import FIRST_KEY


def read_runner_checkpoint(source: str) -> dict[str, Any]:
    """Read `source` in any supported format, and return it on every rank in mmengine's layout."""
    # mmengine's downloader has a barrier, so every rank must call it.
    return (
        _read_and_convert(source)
        if is_remote(source)
        else run_on_rank_zero(lambda: _read_and_convert(source))
    )


def _read_and_convert(source: str) -> dict[str, Any]:
    checkpoint = read_checkpoint(source)
    weights = extract_weights(checkpoint, source)
    # `Runner.resume` would execute `config`.
    meta = {key: value for key, value in get_meta(checkpoint).items() if key != "config"}
    if "message_hub" in checkpoint or has_mmengine_ema(checkpoint):
        return {**checkpoint, "meta": meta, "origin": weights.origin}
    return {"state_dict": weights.state, "meta": meta, "origin": weights.origin}


def describe_loaded_weights(model: nn.Module, checkpoint: dict[str, Any], source: str) -> str:
    """Return a log line that counts the tensors of `checkpoint` that match `model`. Raise if none does."""
    expected, state = model.state_dict(), checkpoint["state_dict"]
    matching_count = sum(key in state and state[key].shape == expected[key].shape for key in expected)
    if not matching_count:
        raise UsageError(
            f"The tensors in {source} do not match any tensor of this model. If the file contains only a "
            "backbone, pass it as --pretrained."
        )
    return f"Loaded {matching_count} of the model's {len(expected)} tensors from {checkpoint['origin']}"


def restore_pretrained_backbones(model: nn.Module) -> None:
    """Reload the pretrained weights of each MLT backbone in `model`.

    Call it after `init_weights`, in which a model may skip its backbone or reinitialize the loaded weights.
    """
    model_inits = list_pretrained_inits(getattr(model, "init_cfg", None))
    for name, backbone in model.named_modules():
        if not isinstance(backbone, MLT):
            continue
        backbone_inits = list_pretrained_inits(backbone.init_cfg)
        for init in backbone_inits:
            backbone.load_pretrained(init["checkpoint"], init.get("prefix"))
        # mmengine applies the model's `init_cfg` last, and only logs missing tensors.
        for init in model_inits:
            prefix = f"{init['prefix'].rstrip('.')}.{name}" if init.get("prefix") else name
            source = init["checkpoint"]
            if (
                not backbone_inits
                or f"{prefix}.{FIRST_KEY}" in extract_weights(read_checkpoint(source), source).state
            ):
                print_log(backbone.load_pretrained(source, prefix), "current")
        for tensor in backbone.state_dict().values() if backbone_inits or model_inits else ():
            broadcast(tensor)  # nodes may have different files under one name
