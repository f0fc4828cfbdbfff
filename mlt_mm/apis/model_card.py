"""The README.md of published weights: a Hugging Face model card that states only what the run recorded."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from mmengine.config import ConfigDict

from ..checkpoint.hub import HUB_PREFIX
from ..checkpoint.settings import (
    get_architecture_arguments,
    get_backbone_config,
    get_center_crop,
    get_image_channel_count,
    has_custom_modules,
)
from ..engine.optim.amp import is_mixed_precision
from ..utils.config_tree import as_list, get_type_name, list_dataset_configs, walk_dicts
from ..utils.markdown import escape_markdown, escape_unprintable

# Hugging Face's task names, by `default_scope`.
_PIPELINE_TAGS = {
    "mmpretrain": "image-classification",
    "mmdet": "object-detection",
    "mmseg": "image-segmentation",
}
_BACKBONE_PIPELINE_TAG = "image-feature-extraction"
_MLT_INTRODUCTION = (
    "The backbone is based on the Mixture Lightweight Transformer (MLT) of "
    "[Zhou et al. 2023](https://doi.org/10.1016/j.compeleceng.2023.108698)."
)


@dataclass(frozen=True)
class ModelCard:
    """The contents of a card. Both configs must already be redacted."""

    config: Mapping[str, Any]  # the published config of the whole model
    training_config: Mapping[str, Any]  # the one stored in the checkpoint; empty if there is none
    meta: Mapping[str, Any]  # of the checkpoint
    is_backbone_only: bool
    class_names: Sequence[str]
    scores: Mapping[str, float]
    has_ema_weights: bool
    sha256: str
    repository: str | None
    license: str | None
    has_mlt_weights: bool = False  # true for a subclass of MLT too

    def render(self) -> str:
        sections = {
            "Usage": self._format_usage(),
            "Model": _format_table(("Property", "Value"), self._describe_model()),
            "Training": _format_table(("Setting", "Value"), self._describe_training()),
            "Scores": self._format_scores(),
            "Classes": self._format_class_names(),
        }
        parts = [
            f"---\n{yaml.safe_dump(self._build_metadata(), sort_keys=False)}---",
            f"# {escape_markdown(self._title)}",
            *[_MLT_INTRODUCTION] * self.has_mlt_weights,
            "`mlt-mm publish` generated this card from the records of the training run. The examples need "
            "the Python package mlt-mm.",
            *(f"## {heading}\n\n{text}" for heading, text in sections.items() if text),
        ]
        return "\n\n".join(parts) + "\n"

    @property
    def _is_encoder(self) -> bool:
        """Return whether the weights make no predictions, as those of a distillation do not."""
        return self.is_backbone_only or "teacher" in self.config["model"]

    @property
    def _pipeline_tag(self) -> str | None:
        scope = str(self.config.get("default_scope"))
        return _BACKBONE_PIPELINE_TAG if self._is_encoder else _PIPELINE_TAGS.get(scope)

    @property
    def _backbone_name(self) -> str:
        backbone = get_backbone_config(self.config)
        return str(backbone.get("architecture") or get_type_name(backbone))

    @property
    def _backbone_settings(self) -> dict[str, Any]:
        settings = get_architecture_arguments(self.config, has_mlt_weights=self.has_mlt_weights)
        in_channels = get_image_channel_count(self.config)
        return settings if in_channels == 3 else {**settings, "in_channels": in_channels}

    @property
    def _title(self) -> str:
        task = (self._pipeline_tag or "vision").replace("-", " ")
        return self.repository or f"{self._backbone_name} for {task}"

    def _build_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {
            "license": self.license,
            "library_name": "mlt-mm",
            "pipeline_tag": self._pipeline_tag,
            "tags": ["mlt-mm", "openmmlab", "pytorch"],
        }
        if self.scores and self._pipeline_tag and not self._is_encoder:
            result = {
                "task": {"type": self._pipeline_tag},
                # A dataset class does not identify the data that it read.
                "dataset": {"name": "The validation set of the training run", "type": "custom"},
                "metrics": [{"type": name, "value": round(value, 4)} for name, value in self.scores.items()],
            }
            metadata["model-index"] = [{"name": self._title, "results": [result]}]
        return {key: value for key, value in metadata.items() if value}

    def _format_usage(self) -> str:
        source = f"{HUB_PREFIX}{self.repository or 'OWNER/NAME'}"
        is_mlt = get_type_name(get_backbone_config(self.config)) == "MLT"
        is_custom = has_custom_modules(self.config)
        arch = self._backbone_settings.get("arch", "base")
        train = ["mlt-mm", "train", "CONFIG", "--pretrained", source]
        if isinstance(arch, str) and arch != "base":
            train += ["--arch", arch]
        predict = ["mlt-mm", "predict", source, "IMAGES", "--out", "DIR"] + ["--config", "FILE"] * is_custom
        commands = [train] if self._is_encoder else [predict, train]
        blocks = [
            _format_code("bash", list(map(shlex.join, commands))),
            "The backbone of `CONFIG` must have the settings in the next section. A local copy of this "
            f"repository can replace `{source}`.",
        ]
        if is_custom:
            blocks.append("The backbone has custom modules, whose code is not in this repository.")
        elif is_mlt:
            creation = f'model = timm.create_model("{source}", pretrained=True).eval()'
            blocks.append(_format_code("python", ["import timm", "import mlt_mm.timm", "", creation]))
        return "\n\n".join(blocks)

    def _describe_model(self) -> dict[str, Any]:
        crop = get_center_crop(self.config)
        return {
            "Model": None if self.is_backbone_only else get_type_name(self.config["model"]),
            "Backbone": self._backbone_name,
            "Backbone settings": _format_arguments(self._backbone_settings),
            "Test images": crop and "short side resized to {0}, center crop of {1}×{1}".format(*crop),
            "Weights": "exponential moving average" if self.has_ema_weights else None,
            "SHA-256 of model.safetensors": self.sha256,
        }

    def _describe_training(self) -> dict[str, Any]:
        config, meta = self.training_config, self.meta
        loop, wrapper = config.get("train_cfg") or {}, config.get("optim_wrapper") or {}
        datasets = list_dataset_configs(config.get("train_dataloader"))
        scaling = config.get("auto_scale_lr") or {}
        teachers = [node["teacher"] for node in walk_dicts(config) if isinstance(node.get("teacher"), dict)]
        return {
            "Dataset class": _format_types(datasets),
            "Initial backbone weights": self._describe_initial_weights(),
            "Teacher": next((teacher["name"] for teacher in teachers if "name" in teacher), None),
            "Epochs": f"{meta.get('epoch')} of {loop['max_epochs']}" if loop.get("max_epochs") else None,
            "Iterations": " of ".join(
                str(count) for count in (meta.get("iter"), loop.get("max_iters")) if count
            ),
            "Total batch size": meta.get("total_batch"),
            "Optimizer": _format_component(wrapper["optimizer"]) if "optimizer" in wrapper else None,
            "Learning rate factor": (
                f"total batch size / {scaling.get('base_batch_size')}" if scaling.get("enable") else None
            ),
            "Learning rate schedule": _format_types(as_list(config.get("param_scheduler"))),
            "Mixed precision": "yes" if is_mixed_precision(ConfigDict(optim_wrapper=wrapper)) else None,
            "Pipeline": _format_types(datasets[0].get("pipeline", ()) if datasets else ()),
            "Seed": meta.get("seed"),
        }

    def _describe_initial_weights(self) -> str | None:
        """Use the record of MLTPretrainedHook: a resumed run's config no longer names the weights."""
        hook = (self.training_config.get("default_hooks") or {}).get("pretrained") or {}
        if self.meta.get("from_scratch", hook.get("from_scratch")):
            return "random"
        return "pretrained" if hook and (hook.get("required", True) or "from_scratch" in hook) else None

    def _format_scores(self) -> str:
        if not self.scores:
            return "The run recorded no validation score for these weights."
        subject = "the whole model, including this backbone," if self.is_backbone_only else "these weights"
        table = _format_table(("Metric", "Score"), {name: round(v, 4) for name, v in self.scores.items()})
        return f"The run evaluated {subject} on its validation set.\n\n{table}"

    def _format_class_names(self) -> str:
        if not self.class_names:
            return ""
        # In a code block, a name cannot become a link, an emoji or HTML.
        lines = [
            f"{label}: {json.dumps(name, ensure_ascii=False)}" for label, name in enumerate(self.class_names)
        ]
        return f"<details><summary>Labels and names</summary>\n\n{_format_code('text', lines)}\n\n</details>"


def _format_code(language: str, lines: Sequence[str]) -> str:
    return "\n".join([f"```{language}", *map(escape_unprintable, lines), "```"])


def _format_table(header: tuple[str, str], rows: Mapping[str, Any]) -> str:
    """Return a Markdown table of the `rows` that have a value, or "" if none has."""
    lines = [
        f"| {escape_markdown(name)} | {escape_markdown(str(value))} |"
        for name, value in rows.items()
        if value not in (None, "")
    ]
    return "\n".join([f"| {header[0]} | {header[1]} |", "|---|---|", *lines]) if lines else ""


def _format_types(components: Sequence[Any]) -> str:
    return ", ".join(get_type_name(component) for component in components if isinstance(component, Mapping))


def _format_component(component: Mapping[str, Any]) -> str:
    arguments = {name: value for name, value in component.items() if name not in ("type", "_scope_")}
    return f"{get_type_name(component)}({_format_arguments(arguments)})"


def _format_arguments(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
