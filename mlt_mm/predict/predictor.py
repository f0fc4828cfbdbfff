"""Runs a trained model over a stream of images and video frames."""

import math
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from mmengine.config import Config

from ..checkpoint.selection import resolve_checkpoint
from ..data.files import list_files
from ..engine.backend import configure_for_gpu, set_backend
from ..engine.optim.amp import enable_amp_inference
from ..nn.folding import fold_for_inference
from ..tasks import get_task
from ..tasks.prediction import Failure, Prediction
from ..trained import load_trained
from ..utils.errors import UsageError
from ..utils.heap import release_freed_memory
from .attention import check_supports_attention, compute_attention
from .inputs import (
    ChannelOrder,
    ImagePreparer,
    ImageSource,
    PreparedImage,
    TiledImage,
    count_source_pixels,
    is_directory,
)
from .memory import release_memory_between_layers
from .onnx_model import is_onnx_file, load_exported
from .threads import THREAD_COUNT, map_in_threads
from .tiling import TileSize, exceeds_size, resolve_tile_settings
from .training_size import get_training_size
from .video import Frame, read_frames
from .video_files import is_video

T = TypeVar("T")
Point = tuple[float, float]

# A GPU keeps the activations in its own memory, and needs several decoding threads to stay busy.
_MAX_PIXELS_IN_FLIGHT_ON_GPU = 100_000_000
_LARGE_INPUT_SIZE = 3 * 512 * 512  # above it, freed activations are returned to the operating system
_MIN_IMAGES_TO_FOLD = 4  # folding the weights takes as long as it saves on about three 224×224 images
_MAX_SIZE_RATIO = 2  # to the training images; a larger image is better predicted in tiles


class Predictor:
    """Runs the model of a checkpoint, a work directory or an exported ONNX file on images and videos.

    The keyword arguments are the options of tools/predict.py, and `load_trained` describes the others.
    `tile_size` is one side, or a width and a height. It implies `tile`, and so does `tile_overlap`.
    `image_count` is the total number of inputs, if known: a classifier skips folding its weights for a few.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        config: Config | str | Path | None = None,
        device: str | torch.device | None = None,
        *,
        amp: bool = False,
        backend: str | None = None,
        pixel_range: tuple[float, float] | None = None,
        tile: bool = False,
        tile_size: TileSize | None = None,
        tile_overlap: float | None = None,
        image_count: int | None = None,
    ) -> None:
        checkpoint = resolve_checkpoint(checkpoint)
        if is_onnx_file(checkpoint):
            self.trained = load_exported(checkpoint, config, device, amp=amp, backend=backend)
        else:
            self.trained = load_trained(checkpoint, config, device, fold=False)
        self._task = get_task(self.trained.cfg)
        is_on_cpu = self.trained.is_exported or self._configure_model(amp, backend).type == "cpu"
        self._prediction_type = self._task.prediction_type
        is_short_job = image_count is not None and image_count < _MIN_IMAGES_TO_FOLD
        if not self.trained.is_exported and (self._prediction_type.has_large_activations or not is_short_job):
            fold_for_inference(self.trained.model)
        self._preparer = ImagePreparer(self.trained, checkpoint, pixel_range)
        self.training_size = get_training_size(self.trained)  # height and width
        self._tile_settings = None
        if tile or tile_size is not None or tile_overlap is not None:
            self._tile_settings = resolve_tile_settings(
                self._prediction_type, self.training_size, tile_size, tile_overlap, checkpoint
            )
        self.max_pixels_in_flight = (
            self._prediction_type.max_pixels_in_flight if is_on_cpu else _MAX_PIXELS_IN_FLIGHT_ON_GPU
        )
        self._saves_memory = is_on_cpu and self._prediction_type.has_large_activations
        self._max_retained_pixels = self.max_pixels_in_flight if self._saves_memory else math.inf
        release_freed_memory()  # the memory that the checkpoint used

    def __call__(
        self, image: ImageSource, *, channels: ChannelOrder | None = None, attention: Point | None = None
    ) -> Any:
        """Return the task's `Prediction` for `image`. Raise if the image cannot be processed."""
        if is_directory(image):
            raise UsageError(
                f"{image} is a directory. Give it to `predict`, which yields a result for each image."
            )
        if is_video(image):
            raise UsageError(
                f"{image} is a video. Give it to `predict`, which yields a result for each frame."
            )
        (result,) = self.predict([image], channels=channels, attention=attention)
        if isinstance(result, Failure):
            raise result.error
        return result

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        channels: ChannelOrder | None = None,
        attention: Point | None = None,
        batch_size: int | None = None,
    ) -> Iterator[Prediction | Failure]:
        """Yield one result for each image and each video frame, in order and lazily.

        Args:
            images: Image files, video files, directories of images, arrays or PIL images.
            channels: The channel order of color arrays.
            attention: The pixel (x, y) whose attention weights to record.
            batch_size: The maximum number of images or tiles in a forward pass. A batch has only consecutive
                images of one shape, up to `max_pixels_in_flight` pixels before resizing.
        """
        batch_size = self._prediction_type.default_batch_size if batch_size is None else batch_size
        if batch_size < 1:
            raise UsageError(f"The batch size must be at least 1; got {batch_size}.")
        if attention is not None:
            self._check_attention_is_available()
            check_supports_attention(self._task, self.trained.model, self._preparer)
            x, y = map(float, attention)
            attention = x, y
        prepared = map_in_threads(
            lambda named_source: self._prepare(*named_source, channels),
            _iterate_named_sources([images] if isinstance(images, ImageSource) else images),
            prefetch_count=batch_size + THREAD_COUNT,
            count_pixels=lambda named_source: count_source_pixels(named_source[0]),
            max_pixels=self.max_pixels_in_flight,
        )
        batches = _group_into_batches(prepared, batch_size, self.max_pixels_in_flight)
        # Unlike a generator's loop variable, `map` and `chain` keep no reference to a finished batch.
        inferred = chain.from_iterable(
            map(partial(self._infer, point=attention, batch_size=batch_size), batches)
        )
        return map_in_threads(
            self._build_result,
            inferred,
            prefetch_count=1,  # masks may still be large bitmaps here
            count_pixels=lambda fields: 0 if isinstance(fields, Failure) else fields["image"].size // 3,
            max_pixels=self.max_pixels_in_flight,
        )

    def needs_tiles(self, result: Prediction | Failure) -> bool:
        """Return whether the image of `result` is over twice the training size, and could have been tiled."""
        return (
            isinstance(result, Prediction)
            and result.supports_tiles
            and self._tile_settings is None
            and self.training_size is not None
            and exceeds_size(result.image.shape[:2], self.training_size, _MAX_SIZE_RATIO)
        )

    def _configure_model(self, amp: bool, backend: str | None) -> torch.device:
        """Adapt the PyTorch model to its device, and return that device."""
        set_backend(self.trained.model, backend, is_mixed_precision=amp)
        device = next(self.trained.model.parameters()).device
        if device.type == "cuda":
            configure_for_gpu(self.trained.cfg, self.trained.model)
        if device.type == "cpu":
            self._task.reduce_activation_memory(self.trained.model)
        if amp:
            enable_amp_inference(self.trained.cfg, self.trained.model)
        return device

    def _check_attention_is_available(self) -> None:
        if self.trained.is_exported:
            raise UsageError(
                "An ONNX file does not output attention weights. Omit --attention, or predict from the "
                "checkpoint."
            )
        if self._tile_settings:
            raise UsageError("--attention describes one forward pass of a whole image. Omit it or --tile.")

    def _prepare(
        self, source: ImageSource | Frame | Failure, name: str, channels: ChannelOrder | None
    ) -> PreparedImage | TiledImage | Failure:
        if isinstance(source, Failure):
            return source
        return _try_call(
            name,
            lambda: self._preparer.prepare(
                source, name, channels, self._tile_settings, self._max_retained_pixels
            ),
        )

    def _infer(
        self, batch: list[PreparedImage] | TiledImage | Failure, point: Point | None, batch_size: int
    ) -> list[dict[str, Any] | Failure]:
        if isinstance(batch, Failure):
            return [batch]
        if isinstance(batch, TiledImage):
            return [_try_call(batch.source, partial(self._forward_tiles, batch, batch_size))]
        outputs = _try_call(batch[0].source, partial(self._forward, batch, point))
        if not isinstance(outputs, Failure):
            return [*outputs]
        # Retry one at a time: the other images may succeed, or fit in memory.
        return [outputs] if len(batch) == 1 else [self._infer([item], point, 1)[0] for item in batch]

    def _forward_tiles(self, tiled: TiledImage, batch_size: int) -> dict[str, Any]:
        def load_tiles(indices: Iterable[int]) -> Iterator[dict[str, Any]]:
            tiles = (self._preparer.prepare_tile(tiled, index) for index in indices)
            while batch := list(islice(tiles, batch_size)):
                yield _collate_batch(batch)

        with self._enter_inference(batch_size * self._preparer.prepare_tile(tiled, 0).inputs.numel()):
            task_fields = self._prediction_type.infer_tiles(self.trained, tiled.grid, load_tiles)
        return {"source": tiled.source, "image": tiled.pop_image(), "frame": tiled.frame} | task_fields

    @contextmanager
    def _enter_inference(self, input_size: int) -> Iterator[None]:
        is_large = self._saves_memory and input_size > _LARGE_INPUT_SIZE
        with (
            self.trained.scope(),
            torch.no_grad(),
            release_memory_between_layers(self.trained.model) if is_large else nullcontext(),
        ):
            yield

    def _forward(self, batch: list[PreparedImage], point: Point | None) -> list[dict[str, Any]]:
        with self._enter_inference(sum(item.inputs.numel() for item in batch)):
            attentions = [
                point and compute_attention(self._task, self.trained.model, item, point) for item in batch
            ]
            outputs = self._prediction_type.infer(self.trained, _collate_batch(batch))
        return [
            {"source": item.source, "image": item.image, "frame": item.frame, "attention": attention}
            | task_fields
            for item, attention, task_fields in zip(batch, attentions, outputs, strict=True)
        ]

    def _build_result(self, fields: dict[str, Any] | Failure) -> Prediction | Failure:
        if isinstance(fields, Failure):
            return fields
        class_fields = {"classes": self.trained.classes, "palette": self.trained.palette}
        return _try_call(
            fields["source"], partial(self._prediction_type.from_outputs, **fields, **class_fields)
        )


def _collate_batch(batch: list[PreparedImage]) -> dict[str, Any]:
    return {"inputs": [item.inputs for item in batch], "data_samples": [item.sample for item in batch]}


def _try_call(source: str, function: Callable[[], T]) -> T | Failure:
    try:
        return function()
    except Exception as error:  # one image's error must not stop the others
        traceback.clear_frames(error.__traceback__)  # or it would keep the tensors that filled the device
        return Failure(source, error)


def _iterate_named_sources(sources: Iterable[Any]) -> Iterator[tuple[ImageSource | Frame | Failure, str]]:
    for index, source in enumerate(sources):
        if is_directory(source) and (files := list_files(source)):
            yield from ((path, path) for path in (str(Path(source, file)) for file in files))
        elif is_video(source):
            name = os.fspath(source)
            try:
                yield from ((frame, name) for frame in read_frames(name))
            except Exception as error:  # one video's error must not stop the other inputs
                yield Failure(name, error), name
        elif isinstance(source, str | os.PathLike):
            yield source, os.fspath(source)
        else:  # a video reader may reuse its buffer
            yield source.copy() if isinstance(source, np.ndarray) else source, f"image {index}"


def _group_into_batches(
    items: Iterable[PreparedImage | TiledImage | Failure], batch_size: int, max_pixels: int
) -> Iterator[list[PreparedImage] | TiledImage | Failure]:
    """Batch consecutive `items` of equal shape. They are not padded: MLT would pool padding into its keys."""
    batch: list[PreparedImage] = []
    for item in items:
        if batch and (
            not isinstance(item, PreparedImage)
            or _get_shapes(item) != _get_shapes(batch[0])
            or sum(item.pixel_count for item in (*batch, item)) > max_pixels
        ):
            yield batch
            batch = []
        if isinstance(item, PreparedImage):
            batch.append(item)
            if len(batch) == batch_size or item.pixel_count > max_pixels:
                yield batch
                batch = []
        else:
            yield item
        del item  # or its image would stay in memory while the next one is decoded
    if batch:
        yield batch


def _get_shapes(item: PreparedImage) -> tuple[Any, ...]:
    """Return the shapes that must match in a batch. Some heads apply the first `img_shape` to all images."""
    return item.inputs.shape, item.sample.get("img_shape")
