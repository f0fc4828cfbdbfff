"""The mapping between image coordinates and the coordinates of the network's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..utils.errors import UsageError

_RESIZE_TRANSFORMS = ("Resize", "ResizeEdge", "ResizeShortestEdge", "ResizeToMultiple", "FixScaleResize")
# Pad adds pixels only at the right and the bottom.
_POSITION_PRESERVING_TRANSFORMS = ("Pad", "Normalize", "Rerange", "CLAHE")


@dataclass(frozen=True)
class CoordinateMap:
    """input = image × scale − offset, for (x, y) coordinates in which pixel i spans i to i + 1."""

    scale: Any = (1.0, 1.0)
    offset: Any = (0.0, 0.0)

    def to_input(self, xy: Any) -> np.ndarray:
        return np.multiply(xy, self.scale) - self.offset

    def to_image(self, xy: Any) -> np.ndarray:
        return np.add(xy, self.offset) / self.scale

    def apply_crop(self, top_left: Any) -> "CoordinateMap":
        return CoordinateMap(self.scale, np.add(self.offset, top_left))

    def apply_transform(
        self, transform: Any, old_shape: Sequence[int], new_shape: Sequence[int]
    ) -> "CoordinateMap":
        """Return the map after `transform`, which changed the image from `old_shape` to `new_shape`."""
        old_size, new_size = np.array(old_shape[1::-1]), np.array(new_shape[1::-1])
        name = type(transform).__name__
        if name in _RESIZE_TRANSFORMS:
            return CoordinateMap(self.scale * new_size / old_size, self.offset * new_size / old_size)
        if name == "CenterCrop":
            return self.apply_crop(np.maximum(np.round((old_size - new_size) / 2), 0))
        return self


def check_transforms_are_mappable(transforms: Sequence[Any], pack_transform: str) -> None:
    """Raise unless CoordinateMap supports all `transforms`. `pack_transform` names the task's last step."""
    for name in (type(transform).__name__ for transform in transforms):
        if name not in (*_RESIZE_TRANSFORMS, "CenterCrop", *_POSITION_PRESERVING_TRANSFORMS, pack_transform):
            raise UsageError(
                f"--attention cannot map a point through {name}. Pass a --config whose test pipeline only "
                "resizes, pads and center-crops."
            )
