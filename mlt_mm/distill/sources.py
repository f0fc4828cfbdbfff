"""Loading of a teacher by name or path as a timm model, with a check that no weight is missing."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoint.layouts import extract_weights
from ..checkpoint.reading import read_checkpoint, use_safe_loading
from ..compat.timm_loading import intercept_state_dict_loads
from ..utils.errors import UsageError

_DYNAMIC_SIZE_MODULES = ("vision_transformer", "deit", "eva")  # timm's modules that take `dynamic_img_size`
_CLASSIFIER_NAMES = ("head.fc", "head", "fc", "classifier")
_TEACHER_HELP = (
    "A teacher is a timm name (resnet50.a1_in1k), a Hugging Face name (facebook/dinov2-small), a directory "
    "with such a model's files, or a timm name with --teacher-weights FILE."
)
_DOWNLOAD_HELP = (
    "Check the name, and for a gated model run `hf auth login`. Without a network, run "
    "`hf download OWNER/NAME --local-dir DIR` on a machine that has one, and pass --teacher DIR."
)


@dataclass(frozen=True)
class PretrainedNetwork:
    """A pretrained model and the input that it expects."""

    module: Any
    mean: tuple[float, ...]  # for RGB values in [0, 1]
    std: tuple[float, ...]
    size: tuple[int, ...]  # the training height and width
    is_size_fixed: bool


def load_network(name: str, weights: str | None, with_head: bool) -> PretrainedNetwork:
    """Load the teacher `name`, from the file `weights` if given. `with_head` keeps its classifier."""
    if find_spec("timm") is None:
        raise UsageError("A teacher needs timm, which Python cannot find. Run `pip install 'mlt-mm[timm]'`.")
    path = Path(name).expanduser()
    if path.is_file():
        if weights or not path.with_name("config.json").is_file():
            raise UsageError(
                f"{name} does not specify its architecture. Name the architecture too, as in --teacher "
                f"resnet50.a1_in1k --teacher-weights {weights or name}"
            )
        path, weights = path.parent, str(path)
    try:
        with use_safe_loading(), _require_complete_load(weights or name):
            if path.is_dir():
                return _load_from_repository(path, weights, with_head)
            if "/" in name:
                return _load_from_repository(name.removeprefix("hf-hub:"), weights, with_head)
            return _load_from_timm(name, name, weights, with_head)
    except UsageError:
        raise
    except Exception as error:  # timm, huggingface_hub and its HTTP client each have their own types
        is_local = weights or path.is_dir()
        remedy = _TEACHER_HELP if is_local else f"{_DOWNLOAD_HELP} {_TEACHER_HELP}"
        raise UsageError(
            f"The teacher {name} cannot be loaded{f' from {weights}' if weights else ''}. {remedy}\n"
            f"The cause: {type(error).__name__}: {str(error)[:500]}"
        ) from error


def _load_from_repository(location: Path | str, weights: str | None, with_head: bool) -> PretrainedNetwork:
    """Load a model from `location`, a local directory or a Hugging Face Hub repository name."""
    from . import transformers_layout

    config = json.loads(_fetch_file(location, "config.json").read_bytes())
    if "architecture" in config:
        source = "local-dir" if isinstance(location, Path) else "hf-hub"
        return _load_from_timm(f"{source}:{location}", config["architecture"], weights, with_head)
    if config.get("model_type") not in transformers_layout.MODEL_TYPES:
        raise UsageError(
            f"The teacher {location} is a model of the type {config.get('model_type')!r}. Besides timm's "
            f"models, only these types load: {', '.join(transformers_layout.MODEL_TYPES)}. Most public "
            "backbones have a copy at huggingface.co/timm: use that."
        )
    input_config = json.loads(_fetch_file(location, "preprocessor_config.json").read_bytes())
    state = _read_state_dict(weights or str(_fetch_file(location, "model.safetensors")))
    module: Any = transformers_layout.build_timm_model(config, state, with_head)
    return PretrainedNetwork(
        module, input_config["image_mean"], input_config["image_std"], module.patch_embed.img_size, False
    )


def _load_from_timm(name: str, architecture: str, weights: str | None, with_head: bool) -> PretrainedNetwork:
    import timm

    import_module("mlt_mm.timm")  # registers MLT, whose published weights can be a teacher
    if not timm.is_model(architecture):
        raise UsageError(
            f"timm {timm.__version__} has no model {architecture}, nor is it a path. {_TEACHER_HELP}"
        )
    options: dict[str, Any] = {} if with_head else {"num_classes": 0}
    if timm.models.is_model_in_modules(architecture, _DYNAMIC_SIZE_MODULES):
        options["dynamic_img_size"] = True
    if weights:
        state = _read_state_dict(weights)
        options["pretrained_cfg_overlay"] = {"state_dict": state, "source": None}
        # The weights may be fine-tuned for another number of classes.
        if with_head and (class_count := _count_classes(state)):
            options["num_classes"] = options["pretrained_cfg_overlay"]["num_classes"] = class_count
    module: Any = timm.create_model(name, pretrained=True, **options)
    module.pretrained_cfg.pop("state_dict", None)
    input_config = module.pretrained_cfg
    is_size_fixed = input_config["fixed_input_size"] and "dynamic_img_size" not in options
    return PretrainedNetwork(
        module, input_config["mean"], input_config["std"], input_config["input_size"][1:], is_size_fixed
    )


def _count_classes(state: Mapping[str, Tensor]) -> int | None:
    return next((len(state[key]) for name in _CLASSIFIER_NAMES if (key := f"{name}.weight") in state), None)


def _fetch_file(location: Path | str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    if isinstance(location, Path):
        return location / name
    repository, _, revision = location.partition("@")
    return Path(hf_hub_download(repository, name, revision=revision or None))


def _read_state_dict(file: str) -> dict[str, Tensor]:
    return extract_weights(read_checkpoint(file), file).state


@contextmanager
def _require_complete_load(source: str) -> Iterator[None]:
    """Raise unless the body loads a complete state dict from `source`."""
    results = []

    def check_keys(result: Any) -> None:
        # ResNet-34's file has every tensor of ResNet-18, so unexpected keys are errors too.
        unexpected_keys = [key for key in result.unexpected_keys if not key.startswith(_CLASSIFIER_NAMES)]
        for problem, keys in (("missing", result.missing_keys), ("unexpected", unexpected_keys)):
            if keys:
                raise UsageError(
                    f"The tensors in {source} do not match the teacher: {len(keys)} {problem}, such as "
                    f"{keys[0]}. Name the architecture that the file was saved from."
                )
        results.append(result)

    with intercept_state_dict_loads(check_keys):
        yield
    if not results:
        raise UsageError(f"timm loaded no PyTorch weights for the teacher {source}. {_TEACHER_HELP}")
