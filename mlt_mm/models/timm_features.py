"""A timm model with the interface of the MLT backbone, for --backbone."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

from mmengine.logging import print_log
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ..checkpoint.layouts import extract_weights, select_by_prefix
from ..checkpoint.pretrained_sources import list_pretrained_inits
from ..checkpoint.reading import read_checkpoint, use_safe_loading
from ..compat.timm_loading import intercept_state_dict_loads
from ..utils.config_tree import as_list
from ..utils.errors import UsageError
from ..weights import validate_state_dict

STRIDES = (4, 8, 16, 32)
MODEL_ADVICE = "Choose a convolutional model, such as resnet18, efficientnet_b0 or convnext_tiny."
_CHECKPOINT_PREFIX = "backbone.network."
_BLOCK_INDEX = re.compile(r"\.\d+\.")


@MODELS.register_module()
class MLTTimmBackbone(BaseModule):
    """Maps images to a tuple of NCHW feature maps of a timm model.

    Only `init_weights` downloads or reads a file. The constructor passes timm nothing but a registered
    name, so an untrusted config may build this class.

    Args:
        architecture: A name in timm's registry, without a pretrained tag.
        out_indices: The feature maps to return. As in MLT, 0 to 3 have the strides 4, 8, 16 and 32.
        norm_eval: Keep BatchNorm's running statistics fixed in training.
        pretrained: The timm name of the weights to download, such as 'resnet18.a1_in1k'.
        init_cfg: A `Pretrained` entry, which names a timm state dict or a checkpoint with this backbone.
    """

    is_init: bool

    def __init__(
        self,
        architecture: str,
        *,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        norm_eval: bool = False,
        pretrained: str | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        check_architecture(architecture)
        self.architecture, self.pretrained = architecture, pretrained
        self.out_indices, self.norm_eval = tuple(out_indices), norm_eval
        try:
            self.network = _create_network(architecture, pretrained=False)
            strides = self.network.feature_info.reduction()
        except Exception as error:  # each model family raises its own type
            raise UsageError(
                f"timm returns no feature maps for {architecture} ({error}). {MODEL_ADVICE}"
            ) from error
        self.level_by_stride = {stride: level for level, stride in enumerate(strides)}  # the deepest
        if any(STRIDES[index] not in strides for index in self.out_indices):
            raise UsageError(
                f"{architecture} has feature maps at the strides {strides}, and this config needs "
                f"{[STRIDES[index] for index in self.out_indices]}. {MODEL_ADVICE}"
            )

    @property
    def out_channels(self) -> list[int]:
        return self._select_outputs(self.network.feature_info.channels())

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._select_outputs(self.network(images)))

    def train(self, mode: bool = True) -> "MLTTimmBackbone":
        super().train(mode)
        for module in self.modules() if self.norm_eval else ():
            if isinstance(module, _BatchNorm):
                module.eval()
        return self

    def init_weights(self) -> None:
        """Load the pretrained weights, if any. The constructor has applied timm's initialization."""
        if self.is_init:
            return
        files = [str(init["checkpoint"]) for init in list_pretrained_inits(self.init_cfg)]
        if source := files[-1] if files else self.pretrained:
            state = self._read_file(source) if files else _load_timm_weights(source, source)
            validate_state_dict(self.network, state, source)
            self.network.load_state_dict(state)
            print_log(f"{self.architecture}: loaded all {len(state)} tensors from {source}", "current")
        self.is_init = True

    def _read_file(self, file: str) -> dict[str, Tensor]:
        state = extract_weights(read_checkpoint(file), file).state
        return select_by_prefix(_CHECKPOINT_PREFIX, state) or _load_timm_weights(
            self.architecture, file, state
        )

    def _select_outputs(self, levels: Sequence[Any]) -> list[Any]:
        return [levels[self.level_by_stride[STRIDES[index]]] for index in self.out_indices]


def check_architecture(architecture: str) -> None:
    """Raise unless `architecture` is in timm's registry. timm would fetch a name such as 'hf-hub:A/B'."""
    if find_spec("timm") is None:
        raise UsageError(
            f"The backbone {architecture} needs timm, which Python cannot find. Run "
            "`pip install 'mlt-mm[timm]'`."
        )
    import timm

    if architecture not in (names := timm.list_models()):
        suggestions = get_close_matches(str(architecture), names, 3)
        hint = f"Did you mean {' or '.join(suggestions)}? " if suggestions else ""
        raise UsageError(
            f"timm {timm.__version__} has no model {architecture!r}. {hint}`timm.list_models()` lists all."
        )


def _create_network(name: str, **options: Any) -> Any:
    import timm

    return timm.create_model(name, features_only=True, **options)


def _load_timm_weights(name: str, source: str, state: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Return the downloaded weights of `name`, or a classifier's `state`, with the feature network's keys."""
    import timm

    overlay = None if state is None else {"state_dict": state, "source": None}
    results: list[Any] = []
    try:
        with use_safe_loading(), intercept_state_dict_loads(results.append):
            network = _create_network(name, pretrained=True, pretrained_cfg_overlay=overlay)
    except UsageError:
        raise
    except Exception as error:  # timm, huggingface_hub and its HTTP client each have their own types
        raise UsageError(
            f"The weights {source} cannot be loaded. Pass a local file with timm's weights for this model as "
            f"--pretrained FILE, or --pretrained none.\nThe cause: {type(error).__name__}: {str(error)[:500]}"
        ) from error
    # timm drops the classifier's weights before it removes the classifier.
    classifier_names = tuple(as_list(timm.get_pretrained_cfg_value(name, "classifier")))
    keys = [key for result in results for key in result.missing_keys if not key.startswith(classifier_names)]
    if state is not None:  # ResNet-34's file has every tensor of ResNet-18, and more blocks
        keys += [key for result in results for key in result.unexpected_keys if _BLOCK_INDEX.search(key)]
    if keys:
        raise UsageError(
            f"The tensors in {source} do not match {name}: {len(keys)} missing or unexpected, such as "
            f"{keys[0]}. Pass the architecture that the file was saved from as --backbone."
        )
    return network.state_dict()
