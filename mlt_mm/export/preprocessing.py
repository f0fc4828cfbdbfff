"""The preprocessing from an image file to the graph's input, as JSON metadata and as a function."""

from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.settings import get_image_channel_count
from ..data.scaling import EIGHT_BIT
from ..predict.inputs import ImagePreparer
from ..predict.onnx_model import COLOR_TYPES, RESIZE_LIBRARIES
from ..predict.training_size import get_training_size
from ..tasks import get_task
from ..tasks.export import PreprocessorSettings
from ..tasks.pipeline import get_builtin_type_name
from ..tasks.trained_model import TrainedModel
from ..utils.errors import UsageError


class Preprocessing:
    """Describes the built test pipeline and data preprocessor, so that their default values are included."""

    def __init__(self, trained: TrainedModel, source: str, *, is_padded: bool = True) -> None:
        """`is_padded` is false for a graph that pads its own input."""
        self.channel_count = get_image_channel_count(trained.cfg)
        if self.channel_count not in COLOR_TYPES:
            raise UsageError(
                f"The backbone of {source} has in_channels={self.channel_count}, and export supports only "
                "color and grayscale images. Predict from the checkpoint instead."
            )
        color_type = COLOR_TYPES[self.channel_count]
        task, preprocessor = get_task(trained.cfg), trained.model.data_preprocessor
        self._preparer = ImagePreparer(trained, source)
        all_steps = (self._preparer.loader, *self._preparer.transforms)
        steps = [
            step
            for step in all_steps
            if not _is_pixel_preserving(step, color_type, task.pack_transform, trained.cfg.default_scope)
        ]
        resize = _describe_resize(steps[0]) if steps else None
        steps = steps[bool(resize) :]
        crop = _describe_crop(steps[0]) if steps else None
        steps = steps[bool(crop) :]
        settings = task.get_preprocessor_settings(preprocessor)
        if steps or settings is None:
            unsupported_name = type(steps[0] if steps else preprocessor).__name__
            raise UsageError(
                f"The metadata cannot describe {unsupported_name}, as the config of {source} sets it. Pass "
                f"--config with a test pipeline that loads a {color_type} image, resizes it at most once "
                "(Resize to a scale, or ResizeEdge of the short edge) and may CenterCrop it, and with the "
                "toolbox's default data preprocessor."
            )
        settings = settings if is_padded else settings._replace(pad_size_divisor=None)
        pixel_range = getattr(self._preparer.loader, "pixel_range", None)
        self.training_images = {
            "size": get_training_size(trained),
            "is_8_bit": pixel_range == EIGHT_BIT,
            "min_levels": getattr(self._preparer.loader, "min_level_count", 0),
        }
        self.description: dict[str, Any] = {
            "pixel_range": list(pixel_range) if isinstance(pixel_range, tuple) else None,
            "resize": resize,
            "center_crop": crop,
            **_describe_normalization(preprocessor, settings, self.channel_count),
        }

    def __call__(self, file: Path) -> np.ndarray:
        """Return the (1, C, H, W) float32 input for the image `file`."""
        image = self._preparer(file, str(file), None).inputs.permute(1, 2, 0).numpy()
        spec = self.description
        image = ((image[..., ::-1] if spec["channels"] == "RGB" else image) - spec["mean"]) / spec["std"]
        padding = [(0, -side % spec["pad_to_multiple"]) for side in image.shape[:2]]
        image = np.pad(image, [*padding, (0, 0)], constant_values=spec["pad_value"])
        return np.ascontiguousarray(image.transpose(2, 0, 1)[None], np.float32)


def _is_pixel_preserving(step: Any, color_type: str, pack_transform: str, toolbox: str) -> bool:
    name = get_builtin_type_name(step, toolbox)
    if name == "LoadImageFromFile":
        return step.color_type == color_type
    return bool(name) and name == pack_transform


def _describe_resize(step: Any) -> dict[str, Any] | None:
    name = get_builtin_type_name(step)
    if name == "ResizeEdge" and step.edge == "short":
        rule = {"short_side": step.scale}
    elif name == "Resize" and step.scale:
        rule = {"within": sorted(step.scale)} if step.keep_ratio else {"exactly": list(step.scale)[::-1]}
    else:
        return None
    return {**rule, "interpolation": step.interpolation, "library": RESIZE_LIBRARIES[step.backend or "cv2"]}


def _describe_crop(step: Any) -> list[int] | None:
    is_plain_crop = get_builtin_type_name(step) == "CenterCrop" and not step.auto_pad
    return list(step.crop_size)[::-1] if is_plain_crop else None


def _describe_normalization(
    preprocessor: Any, settings: PreprocessorSettings, channel_count: int
) -> dict[str, Any]:
    mean, std = (
        np.broadcast_to(getattr(preprocessor, name, default), (channel_count, 1, 1)).flatten()
        for name, default in (("mean", 0.0), ("std", 1.0))
    )
    return {
        "channels": "gray" if channel_count == 1 else "RGB" if settings.is_rgb else "BGR",
        # Converting through `str` keeps the float32 value 123.675 from becoming 123.67500305175781.
        "mean": [float(str(value)) for value in mean],
        "std": [float(str(value)) for value in std],
        "pad_to_multiple": settings.pad_size_divisor or 1,
        "pad_value": settings.pad_value,
    }
