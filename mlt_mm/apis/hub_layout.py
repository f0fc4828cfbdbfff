"""The files of a published directory in the Hugging Face layout, and its config.json for timm."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoint.hub import REPOSITORY_PATTERN, WEIGHTS_FILENAME
from ..checkpoint.selection import LAST_CHECKPOINT_FILENAME
from ..checkpoint.settings import build_pretrained_cfg, get_architecture_arguments, get_backbone_config
from ..utils.atomic import write_atomically
from ..utils.config_tree import get_type_name
from ..utils.errors import UsageError
from ..utils.output_policy import check_outputs
from ..weights import FIRST_KEY, extract_classifier_tensors

CONFIG_FILENAME = "config.py"
CARD_FILENAME = "README.md"
_TIMM_CONFIG_FILENAME = "config.json"


def check_hub_arguments(directory: Path, repository: str | None, license: str | None) -> None:
    if (directory / LAST_CHECKPOINT_FILENAME).exists():
        raise UsageError(
            f"{directory} is a work directory, so an upload would include its logs and checkpoints. Pass "
            "another directory."
        )
    if repository is not None and not re.fullmatch(REPOSITORY_PATTERN, repository, re.ASCII):
        raise UsageError(f"--repository must have the form OWNER/NAME; got {repository!r}")
    if license is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", license):
        raise UsageError(f"--license must be a Hugging Face identifier, such as apache-2.0; got {license!r}")


def build_timm_config(
    config: Mapping[str, Any],
    state: Mapping[str, Tensor],
    class_names: Sequence[str],
    license: str | None,
    source: str,
) -> dict[str, Any] | None:
    """Return the config.json from which timm builds the MLT in `state`, or None if the backbone is another.

    A model without the head of the MLT classifier becomes a feature extractor with `num_classes=0`.
    """
    if get_type_name(get_backbone_config(config)) != "MLT":
        return None
    tensors, arguments = extract_classifier_tensors(state, source), get_architecture_arguments(config)
    num_classes, in_channels = len(tensors.get("head.fc.bias", ())), tensors[f"backbone.{FIRST_KEY}"].shape[1]
    pretrained_cfg = build_pretrained_cfg(config, class_names, num_classes, in_channels, source)
    label_names, arch = pretrained_cfg.pop("label_names"), arguments.get("arch")
    return {
        "architecture": f"mlt_{arch}" if isinstance(arch, str) and arch != "base" else "mlt",
        "num_classes": num_classes,
        **({"label_names": label_names} if label_names else {}),
        "model_args": arguments,
        "pretrained_cfg": {
            **pretrained_cfg,
            "first_conv": f"backbone.{FIRST_KEY.removesuffix('.weight')}",
            "classifier": "head.fc",
            **({"license": license} if license else {}),
        },
    }


def write_hub_directory(
    directory: Path,
    weights: bytes,
    config_text: str,
    timm_config: Mapping[str, Any] | None,
    card_text: str,
    inputs: Iterable[str | Path],
    overwrite: bool,
) -> None:
    """Write the files under the output policy. Other files in `directory`, such as `.git`, are kept."""
    contents = {
        directory / WEIGHTS_FILENAME: weights,
        directory / CONFIG_FILENAME: config_text.encode(),
        directory / _TIMM_CONFIG_FILENAME: timm_config
        and f"{json.dumps(timm_config, indent=2, default=str)}\n".encode(),
        directory / CARD_FILENAME: card_text.encode(),
    }
    check_outputs(contents, inputs, overwrite)
    for file, content in contents.items():
        if isinstance(content, bytes):
            write_atomically(file, content)
        else:
            file.unlink(missing_ok=True)  # it would describe the replaced weights
