"""Comparison of a test config with the checkpoint's config, for settings that do not change tensor shapes."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from mmengine.config import Config

from ..checkpoint.settings import get_architecture_arguments
from ..config.diff import Difference, find_differences
from ..nn import stage_specs
from ..utils.config_tree import get_type_name
from ..utils.errors import UsageError
from .config_changes import format_change, parse_config_text

# Thresholds and `test_cfg` are excluded, because they are chosen at test time.
_PREPROCESSOR_KEYS = re.compile(r"data_preprocessor\.(mean|std|to_rgb|bgr_to_rgb|rgb_to_bgr)")
_HEAD_KEYS = re.compile(r".*\.(align_corners|in_index|(anchor_generator|bbox_coder)\.(?!type|_scope_)\w+)")
_STAGE_KEYS = re.compile(r"backbone\.(attention|ffn|iie|pool_sizes|compression_ratios)(\..+)?")
_ACTIVATION_KEYS = re.compile(r"backbone\.act_cfg(\..+)?")


def check_inference_settings(
    cfg: Config, meta: Mapping[str, Any], options: Iterable[str], source: str
) -> None:
    """Raise if the weights were trained with other settings. `options` are the keys of --cfg-options."""
    if changes := find_output_changes(cfg, meta, options):
        lines = "".join(f"  {format_change(change)}\n" for change in changes)
        raise UsageError(
            f"{source} was trained with other settings, so its score would be wrong:\n{lines}Test with the "
            "config in its work directory. To use other values on purpose, pass each key in --cfg-options."
        )


def find_output_changes(
    cfg: Config, meta: Mapping[str, Any], options: Iterable[str] = ()
) -> list[Difference]:
    """Return the settings of `cfg` that change the outputs and differ from training, except `options`."""
    stored = parse_config_text(meta.get("cfg") or "")
    if "model" not in stored or get_type_name(stored["model"]) != get_type_name(cfg.model):
        return []  # `validate_state_dict` reports a checkpoint of another model
    current = parse_config_text(Config(dict(cfg.items()), format_python_code=False).pretty_text)
    models = _get_model_config(stored), _get_model_config(current)
    explicit_keys = tuple(f"{key.removeprefix('model.')}." for key in options)
    return [
        change._replace(key=f"model.{change.key}" if change.key.split(".")[0] in cfg.model else change.key)
        for change in find_differences(*models)
        if _is_output_affected(change, models) and not f"{change.key}.".startswith(explicit_keys)
    ]


def _get_model_config(config: dict[str, Any]) -> dict[str, Any]:
    return {"data_preprocessor": config.get("data_preprocessor"), **config["model"]}


def _is_output_affected(change: Difference, models: tuple[dict[str, Any], ...]) -> bool:
    if _PREPROCESSOR_KEYS.fullmatch(change.key):
        return bool(change.first or change.second)  # an absent flag is False
    if _STAGE_KEYS.fullmatch(change.key):
        # A subclass may have other defaults, and `stage_specs` rejects the configs of custom modules.
        with suppress(TypeError, ValueError):
            if get_type_name(models[1]["backbone"]) == "MLT":
                return _get_stage_specs(models[0]) != _get_stage_specs(models[1])
        return True
    if _ACTIVATION_KEYS.fullmatch(change.key):
        return _get_activation(models[0]) != _get_activation(models[1])
    return bool(_HEAD_KEYS.fullmatch(change.key)) and None not in change


def _get_stage_specs(model: dict[str, Any]) -> Any:
    """Resolve the backbone arguments of `model`, so that an absent argument equals its default."""
    arguments = get_architecture_arguments(model)
    return stage_specs(**{name: value for name, value in arguments.items() if not name.endswith("_cfg")})


def _get_activation(model: dict[str, Any]) -> dict[str, Any]:
    return {**(model["backbone"].get("act_cfg") or {"type": "GELU"}), "inplace": None}
