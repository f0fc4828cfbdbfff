"""Restricts what a config stored in a checkpoint can build, because that config is untrusted input.

A registry imports and calls any dotted name, and components pass their arguments on to registries, `eval`
and downloaders. So a stored config may contain only numbers and plain words, and only allowlisted types.
"""

import re
from contextlib import AbstractContextManager
from typing import Any

from mmcv.transforms import BaseTransform
from mmengine.utils import get_object_from_string

from ..compat.registry_lookup import patch_registry_lookups
from ..utils.choices import TOOLBOXES
from ..utils.errors import UsageError

# Without a dot, slash or bracket, a string cannot be an import path, a file path, a URL or a call.
_PLAIN_WORDS = re.compile(r"[\w -]*")
_MLT_TRANSFORM_PATH = re.compile(r"mlt_mm\.data\.\w+\.\w+")
_TYPE_NAME = re.compile(rf"(({'|'.join(TOOLBOXES)})\.)?\w+|{_MLT_TRANSFORM_PATH.pattern}")
_NMS_TYPES = ("nms", "soft_nms")  # mmcv passes the name to `eval`

_ALLOWED_MODULES = re.compile(
    r"""(
        mlt_mm | torch\.nn | mmengine\.(model|utils\.dl_utils\.parrots_wrapper)
      | mmcv\.(cnn\.bricks|ops|transforms)
      | mm(pretrain|det|seg)\.(datasets\.transforms|models\.(backbones|necks|losses))
      | mmpretrain\.models\.(classifiers\.image|heads|utils\.(data_preprocessor|batch_augments|norm))
      | mmdet\.models\.(detectors|data_preprocessors|layers|(dense|roi|seg)_heads)
      | mmdet\.models\.task_modules\.(assigners|coders|prior_generators|samplers)
      | mmseg\.(models\.(segmentors|data_preprocessor|decode_heads|assigners)|structures\.sampler)
    )(\.|$)""",
    re.VERBOSE,
)
# The allowed modules that download, open other configs or weights, or build components at run time.
_DENIED_MODULES = re.compile(
    r"\.(timm_backbone|vpd|vqa_head|san_head|glip|grounding_dino|atss_vlfusion_head|lad|kd_one_stage"
    r"|text_transformers|auto_augment)$"
)


def check_plain_values(node: Any, source: str, key: str = "") -> None:
    """Raise unless `node`, the value of `key` in the config of `source`, has only numbers and plain words."""
    if isinstance(node, dict):
        if "nms" in key and node.get("type", "nms") not in _NMS_TYPES:
            raise _create_rejection_error(source, f"{key}={node!r}")
        for name, value in node.items():
            check_plain_values(name, source, key)
            check_plain_values(value, source, str(name))
    elif isinstance(node, list | tuple):
        for value in node:
            check_plain_values(value, source, key)
    elif not _is_plain_value(key, node):
        raise _create_rejection_error(source, f"{key}={node!r}")


def enable_component_allowlist(source: str) -> AbstractContextManager[None]:
    """Return a context in which registries reject components outside the allowlist, naming `source`.

    Checking `type` keys is not enough: other keys reach a registry too, such as ConvModule's `padding_mode`.
    """

    def check_component(name: str, component: Any) -> None:
        module = getattr(component, "__module__", "")
        if not _ALLOWED_MODULES.match(module) or _DENIED_MODULES.search(module):
            raise _create_rejection_error(source, f"the component {name}, of {module}")

    return patch_registry_lookups(check_component, _resolve_mlt_transform)


def _is_plain_value(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return value is None or isinstance(value, int | float)
    if key == "_scope_":  # mmengine imports the scope's `registry` module
        return value in (*TOOLBOXES, "mmengine")
    return bool((_TYPE_NAME if key == "type" else _PLAIN_WORDS).fullmatch(value))


def _resolve_mlt_transform(import_path: str) -> type | None:
    target = get_object_from_string(import_path) if _MLT_TRANSFORM_PATH.fullmatch(import_path) else None
    return target if isinstance(target, type) and issubclass(target, BaseTransform) else None


def _create_rejection_error(source: str, entry: str) -> UsageError:
    return UsageError(
        f"The config stored in {source} has {entry}, which could run code or open other files, so it is not "
        "built. Pass a config file that you trust with --config."
    )
