"""Rebuilds a trained model from an exported ONNX file.

The graph replaces the layers of a toolbox model, so preprocessing and post-processing are the toolbox's own.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

from ..data.scaling import EIGHT_BIT
from ..engine.pixel_range import MIN_LEVELS_KEY
from ..tasks import find_task_packages, get_task
from ..tasks.exported import (
    ExportedGraph,
    Metadata,
    Normalization,
    is_integer,
    is_list_of,
    is_number,
    is_one_of,
    is_optional,
)
from ..tasks.palette import build_palette
from ..tasks.trained_model import TrainedModel
from ..utils.errors import UsageError, format_install_advice
from .onnx_session import INPUT_NAME, create_session

RESIZE_LIBRARIES = {"cv2": "opencv", "pillow": "pillow"}  # by mmcv's `backend`, the name in the metadata
COLOR_TYPES = {1: "grayscale", 3: "color"}  # by channel count, the `color_type` of LoadImageFromFile

_FEATURE_TASKS = ("backbone", "backbone and neck")
_INTERPOLATIONS = {
    "opencv": ("nearest", "bilinear", "bicubic", "area", "lanczos"),
    "pillow": ("nearest", "bilinear", "bicubic", "box", "lanczos", "hamming"),
}
_MAX_SIDE = 16_384  # of an image after resizing
_MAX_PAD_MULTIPLE = 1024
_is_length = is_integer(1, 2**31)
_is_side = is_integer(1, _MAX_SIDE)
_is_size = is_list_of(_is_side, 2)
_is_finite = is_number(-torch.finfo().max, torch.finfo().max)


def is_onnx_file(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx" and not Path(path).is_dir()


def load_exported(
    path: str | Path,
    config: Any = None,
    device: str | torch.device | None = None,
    *,
    amp: bool = False,
    backend: str | None = None,
) -> TrainedModel:
    """Load the ONNX file `path`. The other arguments are `Predictor`'s, and are rejected if they are set."""
    _reject_options(path, config, device, amp, backend)
    graph = _open_graph(Path(path))
    metadata = graph.metadata
    cfg = Config({"default_scope": _find_scope(metadata), **_read_pixel_settings(metadata)})
    task = get_task(cfg)
    classes = tuple(metadata.get("classes", is_list_of(lambda name: isinstance(name, str))))
    palette = metadata.get("palette", is_optional(is_list_of(is_list_of(is_integer(0, 255), 3))))
    normalization = _read_normalization(metadata)
    loader = {"type": "LoadImageFromFile", "color_type": COLOR_TYPES[len(normalization.mean)]}
    pipeline = [loader, *_read_transforms(metadata), {"type": task.pack_transform}]
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model, dataset_meta = task.build_exported_model(graph, normalization, len(classes))
    if size := metadata.get("training_images.size", is_optional(is_list_of(_is_length, 2))):
        dataset_meta = {**dataset_meta, "template": {"size": tuple(size)}}
    palette = build_palette(len(classes), palette)
    return TrainedModel(model.eval(), cfg, pipeline, classes, palette, dataset_meta, is_exported=True)


def _reject_options(path: str | Path, config: Any, device: Any, amp: bool, backend: str | None) -> None:
    for option, is_set, reason in (
        ("--config", config is not None, "its metadata has all settings"),
        (f"--device {device}", str(device or "cpu").partition(":")[0] != "cpu", "it runs on the CPU"),
        ("--amp", amp, "its precision is fixed"),
        ("--backend", backend is not None, "it runs in ONNX Runtime"),
    ):
        if is_set:
            raise UsageError(
                f"{option} does not apply to the ONNX file {path}, because {reason}. Omit the option, or "
                "predict from the checkpoint."
            )


def _open_graph(path: Path) -> ExportedGraph:
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Check the path.")
    if find_spec("onnxruntime") is None:
        raise UsageError(f"{path} needs onnxruntime, which Python cannot find. Run: pip install onnxruntime")
    try:
        session = create_session(path)
        metadata = Metadata(str(path), session.get_modelmeta().custom_metadata_map)
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"ONNX Runtime cannot load {path} ({cause}). Export the model again.") from error
    if "mlt-mm" not in metadata.entries or [node.name for node in session.get_inputs()] != [INPUT_NAME]:
        raise UsageError(
            f"{path} was not written by `mlt-mm export`, so its preprocessing and classes are unknown. If "
            "another tool converted an exported file, it must keep the metadata and the input."
        )
    output_shapes = {node.name: node.shape for node in session.get_outputs()}
    return ExportedGraph(lambda images: session.run(None, {INPUT_NAME: images}), output_shapes, metadata)


def _find_scope(metadata: Metadata) -> str:
    """Return the toolbox of the file's task, which is named like its subpackage."""
    scopes = {package.rpartition(".")[2]: scope for scope, package in find_task_packages().items()}
    task_name = metadata.get("task", is_one_of(*scopes, *_FEATURE_TASKS))
    if task_name in _FEATURE_TASKS:
        raise UsageError(
            f"{metadata.source} contains only the {task_name}, so it outputs feature maps and no "
            "predictions. Export the checkpoint again, without --backbone or --backbone-and-neck."
        )
    if find_spec(scopes[task_name]) is None:
        raise UsageError(f"{metadata.source}: {format_install_advice(scopes[task_name])}")
    return scopes[task_name]


def _read_pixel_settings(metadata: Metadata) -> dict[str, Any]:
    """Return the config entries for images of more than 8 bits."""
    pixel_range = metadata.get(
        "preprocessing.pixel_range",
        is_optional(lambda bounds: is_list_of(_is_finite, 2)(bounds) and bounds[0] < bounds[1]),
    )
    is_8_bit = metadata.get("training_images.is_8_bit", is_one_of(None, False, True))
    min_level_count = metadata.get("training_images.min_levels", is_optional(is_integer(0, 256)))
    return {
        "pixel_range": pixel_range or (EIGHT_BIT if is_8_bit else None),
        MIN_LEVELS_KEY: min_level_count or 0,
    }


def _read_transforms(metadata: Metadata) -> list[dict[str, Any]]:
    """Return the steps of the test pipeline between loading and packing."""
    steps: list[dict[str, Any]] = []
    if resize := metadata.get("preprocessing.resize", is_optional(lambda value: isinstance(value, dict))):
        if "short_side" in resize:
            side = metadata.get("preprocessing.resize.short_side", _is_side)
            step = {"type": "mmpretrain.ResizeEdge", "scale": side}
        elif "within" in resize:
            # Only the short side limits the size: a config may give a huge long side to mean no limit.
            size = metadata.get(
                "preprocessing.resize.within",
                lambda sides: is_list_of(_is_length, 2)(sides) and _is_side(min(sides)),
            )
            step = {"type": "Resize", "scale": tuple(size[::-1]), "keep_ratio": True}
        else:
            size = metadata.get("preprocessing.resize.exactly", _is_size)
            step = {"type": "Resize", "scale": tuple(size[::-1]), "keep_ratio": False}
        library = metadata.get("preprocessing.resize.library", is_one_of(*_INTERPOLATIONS))
        method = metadata.get("preprocessing.resize.interpolation", is_one_of(*_INTERPOLATIONS[library]))
        backend = next(key for key, name in RESIZE_LIBRARIES.items() if name == library)
        steps.append({**step, "interpolation": method, "backend": backend})
    if crop_size := metadata.get("preprocessing.center_crop", is_optional(_is_size)):
        steps.append({"type": "CenterCrop", "crop_size": tuple(crop_size[::-1])})
    return steps


def _read_normalization(metadata: Metadata) -> Normalization:
    channels = metadata.get("preprocessing.channels", is_one_of("RGB", "BGR", "gray"))
    channel_count = 1 if channels == "gray" else 3
    return Normalization(
        mean=metadata.get("preprocessing.mean", is_list_of(_is_finite, channel_count)),
        std=metadata.get("preprocessing.std", is_list_of(is_number(1e-6, 1e6), channel_count)),
        is_rgb=channels == "RGB",
        pad_size_divisor=metadata.get("preprocessing.pad_to_multiple", is_integer(1, _MAX_PAD_MULTIPLE)),
        pad_value=metadata.get("preprocessing.pad_value", _is_finite),
    )
