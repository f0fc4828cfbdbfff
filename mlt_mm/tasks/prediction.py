"""The base class of the result for one image, and the result for an image that failed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ..utils.choices import MIN_SCORE
from ..utils.drawing import Color
from ..utils.errors import UsageError
from .attention import Attention
from .tiling import TileGrid, TileLoader
from .trained_model import TrainedModel


@dataclass(frozen=True)
class FramePosition:
    index: int  # from 0
    timestamp: float  # in seconds from the first frame


@dataclass(eq=False, kw_only=True)
class Prediction(ABC):
    task: ClassVar[str]  # the `task` entry of the JSON output
    default_batch_size: ClassVar[int] = 1
    max_pixels_in_flight: ClassVar[int] = 4_000_000  # on a CPU, the limit for each queue and each batch
    has_large_activations: ClassVar[bool] = True  # if so, CPU inference trades time for a lower peak memory
    supports_tiles: ClassVar[bool] = False  # if so, the subclass implements `infer_tiles`

    source: str  # the file path, or "image N" for the Nth input
    image: np.ndarray = field(repr=False)  # RGB, after EXIF rotation; all coordinates refer to it
    classes: tuple[str, ...] = field(repr=False)
    palette: tuple[Color, ...] = field(repr=False)
    attention: Attention | None = field(default=None, repr=False)
    frame: FramePosition | None = None  # if `source` is a video

    @property
    def pixel_count(self) -> int:
        return self.image.shape[0] * self.image.shape[1]

    @staticmethod
    @abstractmethod
    def infer(trained: TrainedModel, batch: dict[str, Any]) -> list[dict[str, Any]]:
        """Run the model on `batch`, and return each image's task-specific arguments for `from_outputs`."""

    @staticmethod
    def infer_tiles(trained: TrainedModel, grid: TileGrid, load_tiles: TileLoader) -> dict[str, Any]:
        """Run the model on the tiles of `grid`, and return the merged arguments for `from_outputs`."""
        raise NotImplementedError("A prediction type that sets supports_tiles must implement infer_tiles.")

    @classmethod
    def from_outputs(cls, **fields: Any) -> "Prediction":
        """Build the result. This runs in a worker thread, while the device processes the next batch."""
        return cls(**fields)

    @abstractmethod
    def draw(self, min_score: float = MIN_SCORE) -> Image.Image:
        """Return the image with the prediction drawn on it, without the detections below `min_score`."""

    def label_map(self) -> Image.Image | None:
        """Return the per-pixel labels as an image, or None if the task does not predict them."""
        return None

    def to_json(self) -> dict[str, Any]:
        height, width = self.image.shape[:2]
        record = {"image": self.source, "task": self.task, "width": width, "height": height}
        if self.frame:
            record = {"frame": self.frame.index, "timestamp": self.frame.timestamp} | record
        return record | ({"attention": self.attention.to_json()} if self.attention else {})

    def _describe_label(self, label: int | np.integer) -> dict[str, Any]:
        return {"label": int(label), "name": self.classes[label]}


@dataclass(frozen=True)
class Failure:
    """The result for the input `source`, whose prediction raised `error`."""

    pixel_count: ClassVar[int] = 0

    source: str
    error: Exception

    @property
    def message(self) -> str:
        if isinstance(self.error, UsageError):  # its message already names the file
            return str(self.error)
        return f"{self.source}: {type(self.error).__name__}: {self.error}"

    def to_json(self) -> dict[str, Any]:
        return {"image": self.source, "error": self.message}
