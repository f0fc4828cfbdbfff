"""The --pretrained and --resume options, and checks that a run has the initial weights that it needs."""

from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log

from ..checkpoint.pretrained_sources import (
    drop_pretrained_inits,
    drop_pretrained_sources,
    list_backbone_configs,
    list_pretrained_inits,
)
from ..checkpoint.reading import require_checkpoint
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError
from .arch import has_mlt_backbone
from .config_changes import parse_config_text
from .loading import read_runner_checkpoint
from .timm_backbone import is_timm_backbone
from .work_dir import find_last_checkpoint

MISSING_WEIGHTS_MESSAGE = """This recipe starts from ImageNet weights, and none are published for MLT. Either
  train them:         tools/dist_train.sh configs/imagenet/mlt_8xb16-200e_in1k.py 8
  and pass the file:  --pretrained work_dirs/mlt_8xb16-200e_in1k/epoch_200.pth
or distill them from a public model first (docs/checkpoints.md):  --pretrained distill
or start from random weights, and expect a lower score than the paper's:  --pretrained none
A toolbox's own train.py accepts the same choices through --cfg-options:
  model.backbone.init_cfg.type=Pretrained model.backbone.init_cfg.checkpoint=FILE
  default_hooks.pretrained.from_scratch=True"""
_TEMPLATE_WEIGHTS_MESSAGE = """No pretrained weights are published for MLT. Add one of these options:
  --pretrained distill   distill MLT from a public model on your training images, then fine-tune it;
                         --unlabeled DIR adds images without labels
  --backbone resnet18    fine-tune a pretrained timm model instead of MLT
  --pretrained FILE      load the MLT backbone of a checkpoint, a work directory or hf-hub:OWNER/NAME
  --pretrained none      start from random weights
docs/custom-data.md compares them."""


def set_pretrained(cfg: Config, source: str) -> None:
    """Apply `--pretrained FILE|none`."""
    if source.lower() == "none":
        _drop_backbone_weights(cfg)
        _ensure_hook_config(cfg)["from_scratch"] = True
    elif not _is_supported(cfg):
        raise UsageError(
            f"--pretrained FILE loads an MLT backbone, and this config's is {cfg.model.backbone.type}. "
            "Set model.backbone.init_cfg instead."
        )
    else:
        drop_pretrained_sources(cfg.model.backbone)
        cfg.model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": source}
        _ensure_hook_config(cfg)["from_scratch"] = False


def set_partial_load(cfg: Config) -> None:
    """Apply --partial-load, after the options that select the weights."""
    if not has_mlt_backbone(cfg):
        raise UsageError(
            "--partial-load is for MLT and its subclasses, and the backbone is neither. Omit it."
        )
    if not list_weight_sources(cfg):
        raise UsageError("--partial-load has no effect without --pretrained FILE. Add that, or omit it.")
    cfg.model.backbone.partial_load = True


def prepare_for_distilled_weights(cfg: Config) -> None:
    """Remove the backbone's other weights, for `--pretrained distill`. Raise if `cfg` cannot use it."""
    if "teacher" in cfg.model:
        raise UsageError("This config already distills a backbone. Omit --pretrained distill.")
    if not _is_supported(cfg):
        raise UsageError(
            "--pretrained distill trains MLT or the model of --backbone, and this config's model.backbone "
            "is neither. Omit the option."
        )
    _drop_backbone_weights(cfg)
    if sources := list_weight_sources(cfg):
        raise UsageError(
            f"The config loads {sources[0]}, and --pretrained distill would replace its backbone. Remove "
            "load_from and model.init_cfg, or omit the option."
        )
    _ensure_hook_config(cfg)["from_scratch"] = False


def set_resume(cfg: Config, source: str | None) -> None:
    """Apply `--resume [FILE]` or `cfg.resume`, so that `cfg.load_from` names the checkpoint on every rank.

    If there is no checkpoint to resume yet, `cfg.load_from` is unchanged.
    """
    if source is None and cfg.get("resume"):
        source = cfg.get("load_from") or "auto"
    checkpoint = run_on_rank_zero(lambda: find_last_checkpoint(cfg)) if source == "auto" else source
    cfg.resume = checkpoint is not None
    cfg.load_from = checkpoint or cfg.get("load_from")


def check_pretrained_weights(cfg: Config) -> None:
    """Raise if required pretrained weights are missing, without waiting for the datasets to load."""
    if cfg.resume:
        # mmengine initializes the weights before it resumes, and the pretrained files may no longer exist.
        _drop_backbone_weights(cfg)
        drop_pretrained_inits(cfg.model)
    hook = _ensure_hook_config(cfg)
    if hook.get("required", True) and not hook.get("from_scratch") and not list_weight_sources(cfg):
        raise UsageError(_TEMPLATE_WEIGHTS_MESSAGE if "data_template" in cfg else MISSING_WEIGHTS_MESSAGE)
    for source in list_init_checkpoints(cfg):
        require_checkpoint(source)
    if cfg.load_from:
        run_on_rank_zero(lambda: require_checkpoint(str(cfg.load_from)))


def resolve_frozen_stages(cfg: Config, is_explicit: bool) -> None:
    """Unfreeze or reject frozen stages that would keep random weights.

    `is_explicit` is whether --cfg-options sets `frozen_stages`.
    """
    backbone = cfg.model.get("backbone") or {}
    frozen_stages = backbone.get("frozen_stages")
    if not isinstance(frozen_stages, int) or frozen_stages < 0:
        return
    # The toolboxes' configs freeze the first stage, because they expect downloaded pretrained weights.
    is_inherited = not is_explicit and not has_mlt_backbone(cfg)
    if cfg.resume:
        meta = read_runner_checkpoint(cfg.load_from)["meta"] if is_inherited else {}
        stored = parse_config_text(meta.get("cfg") or "").get("model", {}).get("backbone", {})
        if meta.get("from_scratch") and stored.get("frozen_stages") == -1:
            backbone["frozen_stages"] = -1
    elif is_inherited and _ensure_hook_config(cfg).get("from_scratch") and not list_weight_sources(cfg):
        backbone["frozen_stages"] = -1
        print_log("The backbone starts from random weights, so none of its stages is frozen.")
    elif has_mlt_backbone(cfg) or _ensure_hook_config(cfg).get("from_scratch"):
        check_frozen_stages_have_weights(cfg)


def check_frozen_stages_have_weights(cfg: Config) -> None:
    """Raise if `cfg` freezes backbone stages and loads no weights."""
    frozen_stages = cfg.model.backbone.get("frozen_stages", -1)
    if frozen_stages >= 0 and not list_weight_sources(cfg):
        raise UsageError(
            f"model.backbone.frozen_stages={frozen_stages} would keep those stages at random weights, as "
            "this run loads none. Pass --pretrained FILE, or --cfg-options model.backbone.frozen_stages=-1."
        )


def _is_supported(cfg: Config) -> bool:
    return is_timm_backbone(cfg.model.get("backbone") or {}) or has_mlt_backbone(cfg)


def _ensure_hook_config(cfg: Config) -> dict[str, Any]:
    """Return the config of MLTPretrainedHook, adding one with `required=False` if `cfg` has none."""
    if not cfg.get("default_hooks", {}).get("pretrained"):
        cfg.merge_from_dict({"default_hooks.pretrained": {"type": "MLTPretrainedHook", "required": False}})
    return cfg.default_hooks.pretrained


def list_weight_sources(cfg: Config) -> list[str]:
    """Return every source that can give the backbone its weights, including `load_from` and --resume."""
    model_checkpoint = cfg.get("load_from") or (cfg.get("resume") and find_last_checkpoint(cfg))
    backbone = cfg.model.get("backbone") or {}
    timm_name = is_timm_backbone(backbone) and backbone.get("pretrained")
    return list_init_checkpoints(cfg) + [str(source) for source in (timm_name, model_checkpoint) if source]


def list_init_checkpoints(cfg: Config) -> list[str]:
    """Return the files that the `init_cfg` of the model or of its backbone loads."""
    return [
        str(entry["checkpoint"])
        for module_cfg in list_backbone_configs(cfg.model)
        for entry in list_pretrained_inits(module_cfg.get("init_cfg"))
        if entry.get("checkpoint")
    ]


def _drop_backbone_weights(cfg: Config) -> None:
    drop_pretrained_sources(cfg.model.get("backbone", {}))
    if cfg.model.get("pretrained"):  # mmseg's deprecated argument
        cfg.model.pretrained = None
