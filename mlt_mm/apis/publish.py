"""Conversion of a training checkpoint to safetensors weights and a config, for distribution."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoint.format import get_meta
from ..checkpoint.hub import WEIGHTS_FILENAME
from ..checkpoint.layouts import WeightsVariant, extract_weights, select_by_prefix
from ..checkpoint.plain import to_plain_containers
from ..checkpoint.published import SAFETENSORS_SUFFIX, serialize_safetensors
from ..checkpoint.reading import read_checkpoint
from ..checkpoint.selection import resolve_checkpoint
from ..checkpoint.stored_config import format_config, read_stored_config
from ..data.label_order import align_config_with_labels
from ..data.validation.duplicates import FINGERPRINTS_KEY
from ..trained import check_no_nan, get_dataset_meta, get_model_config
from ..utils.atomic import write_atomically
from ..utils.config_tree import get_preprocessor_config
from ..utils.errors import UsageError
from ..utils.output_policy import check_outputs
from ..weights import FIRST_KEY, find_backbone_prefix
from .hub_layout import (
    CARD_FILENAME,
    CONFIG_FILENAME,
    build_timm_config,
    check_hub_arguments,
    write_hub_directory,
)
from .model_card import ModelCard
from .recorded_scores import read_recorded_scores
from .redaction import sanitize_config, sanitize_paths


@dataclass(frozen=True)
class PublishResult:
    weights: Path
    config: Path
    sha256: str
    tensor_count: int
    origin: str
    card: Path | None = None


def publish(
    source: str,
    name: Path,
    *,
    backbone: bool = False,
    variant: WeightsVariant | None = None,
    config: dict | None = None,
    hub: bool = False,
    repository: str | None = None,
    license: str | None = None,
    overwrite: bool = False,
    other_inputs: Iterable[str | Path] = (),
) -> PublishResult:
    """Write the weights of `source` to `name`-HASH.safetensors, and its redacted config to `name`-HASH.py.

    `backbone` selects only the backbone, `variant` the EMA or raw weights, and `config` replaces the
    stored config. `source` and `other_inputs` are never replaced, even with `overwrite`.

    With `hub`, `name` is a directory that gets the Hugging Face layout. Its model card names `repository`
    and `license`.
    """
    if hub:
        check_hub_arguments(name, repository, license)
    elif repository or license:
        raise UsageError("--repository and --license are for the model card. Add --hub, or omit them.")
    elif name.is_dir():
        raise UsageError(
            f"{name} is a directory. Pass a file name prefix, such as {name / 'mlt_in1k'}, or --hub to write "
            "the Hugging Face layout."
        )
    source = resolve_checkpoint(source)
    checkpoint = read_checkpoint(source)
    weights = extract_weights(checkpoint, source, variant)
    state = (
        select_by_prefix(find_backbone_prefix(weights.state, source), weights.state)
        if backbone
        else weights.state
    )
    if not state:
        raise UsageError(f"{source} contains no tensors. Pass a .pth checkpoint from training.")
    check_no_nan(state, source)
    dataset_meta = {} if backbone else to_plain_containers(get_dataset_meta(checkpoint, source, config))
    config = to_plain_containers(get_model_config(checkpoint, source, config))
    align_config_with_labels(config, dataset_meta)
    config = sanitize_config(config)
    config_text = format_config(_extract_backbone_config(config) if backbone else config)

    meta = get_meta(checkpoint)
    public_meta = {key: meta[key] for key in ("epoch", "iter", "seed", "total_batch") if key in meta}
    if not backbone:
        public_meta[FINGERPRINTS_KEY] = meta.get(FINGERPRINTS_KEY, "")
        public_meta["dataset_meta"] = sanitize_paths(
            {key: value for key, value in dataset_meta.items() if _is_json_value(value)}
        )
    content = serialize_safetensors(state, {**public_meta, "cfg": config_text, "weights": weights.variant})
    digest = hashlib.sha256(content).hexdigest()
    inputs = [source, *other_inputs]
    if not hub:
        stem = name.stem if name.suffix in (".pth", SAFETENSORS_SUFFIX) else name.name
        weights_file = name.with_name(f"{stem}-{digest[:8]}{SAFETENSORS_SUFFIX}")
        config_file = weights_file.with_suffix(".py")
        check_outputs([weights_file, config_file], inputs, overwrite)
        write_atomically(weights_file, content)
        write_atomically(config_file, config_text)
        return PublishResult(weights_file, config_file, digest, len(state), weights.origin)

    class_names = list(map(str, dataset_meta.get("classes") or ()))
    training_config = _read_training_config(checkpoint, source)
    is_validated = weights.variant == extract_weights(checkpoint, source).variant  # EMA weights, if any
    card = ModelCard(
        config=config,
        training_config=training_config,
        meta=meta,
        is_backbone_only=backbone,
        class_names=class_names,
        scores=read_recorded_scores(checkpoint, source, training_config) if is_validated else {},
        has_ema_weights=weights.variant == "ema",
        sha256=digest,
        repository=repository,
        license=license,
        has_mlt_weights=any(key.endswith(FIRST_KEY) for key in state),
    )
    timm_config = build_timm_config(config, state, class_names, license, source)
    write_hub_directory(name, content, config_text, timm_config, card.render(), inputs, overwrite)
    return PublishResult(
        name / WEIGHTS_FILENAME,
        name / CONFIG_FILENAME,
        digest,
        len(state),
        weights.origin,
        name / CARD_FILENAME,
    )


def _read_training_config(checkpoint: Any, source: str) -> dict[str, Any]:
    """Return the redacted config that `checkpoint` was trained with, or an empty one if it is unreadable."""
    with suppress(UsageError):
        return sanitize_config(read_stored_config(checkpoint, source))
    return {}


def _extract_backbone_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the backbone's config, and the data preprocessor that normalizes its inputs."""
    preprocessor = get_preprocessor_config(config) or None
    return {"backbone": config["model"].get("backbone"), "data_preprocessor": preprocessor}


def _is_json_value(value: Any) -> bool:
    """Return whether JSON preserves `value`. Arrays and `label_map`'s integer keys become strings."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json_value(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json_value, value))
    return isinstance(value, str | int | float | None)
