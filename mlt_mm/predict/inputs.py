"""Loads a file, an array or a PIL image, and applies the model's test pipeline to it."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from io import BytesIO
from itertools import zip_longest
from os import PathLike
from typing import Any, Literal

import cv2
import numpy as np
from PIL import Image, ImageOps

from ..data.files import read_bytes
from ..data.images import (
    LoadImageFromFile,
    apply_exif_orientation,
    convert_to_bgr,
    decode_high_bit_depth,
    read_exif_orientation,
    read_image_shape,
    wrap_decoding_errors,
)
from ..data.scaling import PixelRange
from ..engine.pixel_range import MIN_LEVELS_KEY
from ..tasks.pipeline import remove_annotation_loaders
from ..tasks.prediction import FramePosition
from ..tasks.tiling import TileGrid
from ..tasks.trained_model import TrainedModel
from ..utils.errors import UsageError
from .geometry import CoordinateMap
from .resizing import apply_transform
from .tiling import TileSettings, crop_tile
from .video import Frame

ImageSource = str | PathLike | np.ndarray | Image.Image
ChannelOrder = Literal["rgb", "bgr"]


@dataclass(frozen=True)
class PreparedImage:
    source: str
    shape: tuple[int, int]  # height and width, after EXIF rotation
    load_image: Callable[[], np.ndarray]
    inputs: Any
    sample: Any
    coordinate_map: CoordinateMap
    frame: FramePosition | None = None

    @property
    def pixel_count(self) -> int:
        return self.shape[0] * self.shape[1]

    @cached_property
    def image(self) -> np.ndarray:
        """The RGB image, for visualization."""
        return self.load_image()


@dataclass
class TiledImage:
    """An image that is larger than a tile. The test pipeline runs on each tile when it is needed."""

    source: str
    pixels: np.ndarray  # the output of the loader
    grid: TileGrid
    frame: FramePosition | None

    def pop_image(self) -> np.ndarray:
        """Return the RGB image, and free `pixels`, which would stay in memory while the result is drawn."""
        image = _convert_to_rgb8(self.pixels)
        del self.pixels
        return image


class ImagePreparer:
    """The test pipeline without its annotation loaders. `pixel_range` overrides the config's value."""

    def __init__(self, trained: TrainedModel, checkpoint: str, pixel_range: PixelRange = None) -> None:
        steps = remove_annotation_loaders(deepcopy(trained.pipeline))
        if len(steps) < 2:
            raise UsageError(
                f"The config of {checkpoint} has no test pipeline. Pass a --config that has one."
            )
        registry = import_module(f"{trained.cfg.default_scope}.registry").TRANSFORMS
        with trained.scope():
            self.loader, *self.transforms = map(registry.build, steps)
        if issubclass(LoadImageFromFile, type(self.loader)):  # this subclass also detects truncated files
            settings = {key: value for key, value in steps[0].items() if key not in ("type", "_scope_")}
            settings["ignore_empty"] = False
            stored_range = settings.get("pixel_range") or trained.cfg.get("pixel_range")
            settings["pixel_range"] = pixel_range or stored_range
            self.loader = LoadImageFromFile(**settings)
            self.loader.min_level_count = 0 if pixel_range else trained.cfg.get(MIN_LEVELS_KEY, 0)
        if pixel_range and not (type(self.loader) is LoadImageFromFile and self.loader.converts_to_uint8):
            raise UsageError(
                f"The test pipeline of {checkpoint} does not convert images to 8 bits with "
                "LoadImageFromFile, so pixel_range would have no effect. Omit it."
            )

    def __call__(self, source: ImageSource, name: str, channels: ChannelOrder | None) -> PreparedImage:
        return self._apply_transforms(self._load(source, name, channels), name)

    def prepare(
        self,
        source: ImageSource | Frame,
        name: str,
        channels: ChannelOrder | None,
        tile_settings: TileSettings | None,
        max_retained_pixels: float,
    ) -> PreparedImage | TiledImage:
        """Prepare `source`. A file over `max_retained_pixels` is decoded again when its `image` is read."""
        frame = None
        if isinstance(source, Frame):
            frame, channels, source = source.position, "bgr", source.pixels
        results = self._load(source, name, channels)
        shape = results["img"].shape[:2]
        if tile_settings and (grid := tile_settings.create_grid(shape)):
            return TiledImage(name, results["img"], grid, frame)
        decodes_again = isinstance(source, str | PathLike) and math.prod(shape) > max_retained_pixels
        return self._apply_transforms(results, name, frame, decodes_again=decodes_again)

    def prepare_tile(self, tiled: TiledImage, index: int) -> PreparedImage:
        tile = crop_tile(tiled.pixels, tiled.grid.boxes[index], tiled.grid.tile_shape)
        return self._apply_transforms(_create_results(tile), tiled.source)

    def _load(self, source: ImageSource, name: str, channels: ChannelOrder | None) -> dict[str, Any]:
        if not isinstance(source, str | PathLike):
            return self._load_from_memory(source, name, channels)
        if is_directory(source):  # a directory with images was already expanded to its files
            raise UsageError(f"There are no images in {name} or its subdirectories. Check the path.")
        return self.loader({"img_path": name})

    def _apply_transforms(
        self,
        results: dict[str, Any],
        name: str,
        frame: FramePosition | None = None,
        *,
        decodes_again: bool = False,
    ) -> PreparedImage:
        shape, coordinate_map = results["img"].shape[:2], CoordinateMap()
        if decodes_again:
            load_image = partial(self._read_rgb, name)
        else:
            load_image = partial(np.asarray, _convert_to_rgb8(results["img"]))
        for transform, next_transform in zip_longest(self.transforms, self.transforms[1:]):
            results, coordinate_map = apply_transform(
                transform, next_transform, results, coordinate_map, name
            )
        return PreparedImage(
            name, shape, load_image, results["inputs"], results["data_samples"], coordinate_map, frame
        )

    def _read_rgb(self, path: str) -> np.ndarray:
        return _convert_to_rgb8(self.loader({"img_path": path})["img"])

    def _load_from_memory(self, source: Any, name: str, channels: ChannelOrder | None) -> dict[str, Any]:
        if type(self.loader) is not LoadImageFromFile or self.loader.color_type != "color":
            raise UsageError(f"{name}: this model has a custom image loader. Give it a path.")
        image = _convert_source_to_bgr(source, name, channels, self.loader)
        return _create_results(image.astype(np.float32) if self.loader.to_float32 else image)


def _create_results(image: np.ndarray) -> dict[str, Any]:
    """Return what the loader would return for a file with the pixels of `image`."""
    return {"img": image, "img_path": None, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}


def is_directory(source: Any) -> bool:
    return isinstance(source, str | PathLike) and os.path.isdir(source)  # noqa: PTH112  (it never raises)


def count_source_pixels(source: Any) -> int:
    """Return the pixel count without decoding, or 0 for an input that is going to fail."""
    with suppress(Exception):
        source = source.pixels if isinstance(source, Frame) else source
        if isinstance(source, str | PathLike):
            shape = read_image_shape(os.fspath(source))
        else:
            shape = source.size if isinstance(source, Image.Image) else source.shape[:2]
        return shape[0] * shape[1]
    return 0


def _convert_source_to_bgr(
    source: Any, name: str, channels: ChannelOrder | None, loader: LoadImageFromFile
) -> np.ndarray:
    """Convert the array or PIL image `source` as `loader` would a file: to 8-bit BGR without alpha."""
    if isinstance(source, Image.Image):
        with wrap_decoding_errors(name):
            source, channels = (
                _convert_pil_image(source, name, restores_bit_depth=bool(loader.pixel_range)),
                "rgb",
            )
    if not isinstance(source, np.ndarray):
        raise UsageError(f"{name} is a {type(source).__name__}. Give a path, a numpy array or a PIL image.")
    is_image = source.ndim == 2 or (source.ndim == 3 and source.shape[2] in (1, 3, 4))
    if not (is_image and source.size and source.dtype.kind in "uif"):
        raise UsageError(
            f"{name} is {source.dtype} of shape {source.shape}. Give integer or float pixels, as (H, W), "
            "(H, W, 3) or (H, W, 4)."
        )
    pixels = loader.scale_pixels(np.atleast_3d(source)[..., :3], name)
    if pixels.shape[2] == 1:
        return convert_to_bgr(pixels)
    if channels not in ("rgb", "bgr"):
        raise UsageError(f"{name} is an array. Pass channels='rgb' or, if OpenCV read it, channels='bgr'.")
    return np.ascontiguousarray(pixels[..., ::-1] if channels == "rgb" else pixels)


def _convert_pil_image(image: Image.Image, name: str, *, restores_bit_depth: bool) -> np.ndarray:
    """Return the grayscale or RGB pixels of `image`, after EXIF rotation."""
    has_high_bit_depth = image.mode[0] in "IF"
    # Pillow keeps only the high byte of 16-bit color, and rescales a PGM, so their files are read again.
    if restores_bit_depth and image.format in (("PPM",) if has_high_bit_depth else ("PNG", "TIFF", "PPM")):
        content = _read_pil_source(image)
        if content and (pixels := decode_high_bit_depth(content, name)) is not None:
            original = Image.open(BytesIO(content))
            if not np.array_equal(np.asarray(original), np.asarray(image)):
                raise UsageError(
                    f"{name} is a modified PIL image of a 16-bit file whose values Pillow does not keep. "
                    "Pass the path, or an array from cv2.imread(path, cv2.IMREAD_UNCHANGED)."
                )
            return apply_exif_orientation(
                np.atleast_3d(pixels)[..., ::-1], read_exif_orientation(original, content)
            )
    upright: Any = ImageOps.exif_transpose(image)
    return np.asarray(upright if has_high_bit_depth else upright.convert("RGB"))  # `convert` would clip


def _read_pil_source(image: Any) -> bytes | None:
    """Return the content of the file that `image` was opened from, if it is still available."""
    with suppress(UsageError, OSError, ValueError):
        if file := getattr(image, "fp", None):
            file.seek(0)
            return file.read()
        if filename := getattr(image, "filename", None):
            return read_bytes(filename)
    return None


def _convert_to_rgb8(loaded: np.ndarray) -> np.ndarray:
    """Convert a loader's output, which may have any dtype and channel count, to 8-bit RGB."""
    pixels = np.atleast_3d(loaded)
    if pixels.dtype != np.uint8:
        pixels = (pixels.clip(0) * (255 / max(pixels.max(), 255))).astype(np.uint8)
    if pixels.shape[2] < 3:
        return pixels[..., :1].repeat(3, axis=2)
    return cv2.cvtColor(pixels[..., :3], cv2.COLOR_BGR2RGB)
