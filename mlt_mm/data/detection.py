"""Instance masks for mmdet that store a window around each object instead of a full-size bitmap."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import mmcv
import numpy as np
import torch
from mmcv.ops import roi_align
from mmdet.datasets import transforms
from mmdet.structures.mask import BitmapMasks

from .memory_layout import PlanarPacking


class Window(NamedTuple):
    top: int
    left: int
    pixels: np.ndarray  # the mask is zero outside this array


class WindowedMasks(BitmapMasks):
    """BitmapMasks with identical results, whose common operations process only each object's window.

    An instance stores either `windows` or full-size bitmaps. Accessing `masks` converts it to bitmaps and
    sets `windows` to None, because the caller may write to the array. From then on, every operation uses the
    implementation of BitmapMasks.
    """

    cat, random = BitmapMasks.cat, BitmapMasks.random  # class methods that must construct a BitmapMasks

    def __init__(self, windows: Sequence[Window], height: int, width: int) -> None:
        self.windows: Sequence[Window] | None = windows
        self.height, self.width = height, width

    @property
    def masks(self) -> np.ndarray:
        if self.windows is not None:
            self.masks = _paste_windows(self.windows, self.height, self.width)
        return self._bitmaps

    @masks.setter
    def masks(self, masks: np.ndarray) -> None:
        self._bitmaps, self.windows = masks, None

    def __len__(self) -> int:
        return len(self._bitmaps if self.windows is None else self.windows)

    def __getitem__(self, index: Any) -> BitmapMasks:
        if self.windows is None:
            return super().__getitem__(index)
        indices = np.arange(len(self))[index].reshape(-1)
        return WindowedMasks([self.windows[i] for i in indices], self.height, self.width)

    def rescale(self, scale: Any, interpolation: str = "nearest") -> BitmapMasks:
        return self.resize(mmcv.rescale_size((self.width, self.height), scale)[::-1], interpolation)

    def resize(self, out_shape: Sequence[int], interpolation: str = "nearest") -> BitmapMasks:
        if self.windows is None or interpolation != "nearest":
            return super().resize(out_shape, interpolation)
        rows = _compute_nearest_indices(self.height, out_shape[0])
        columns = _compute_nearest_indices(self.width, out_shape[1])
        windows = []
        for top, left, pixels in self.windows:
            y0, y1 = np.searchsorted(rows, [top, top + pixels.shape[0]])
            x0, x1 = np.searchsorted(columns, [left, left + pixels.shape[1]])
            windows.append(Window(y0, x0, pixels.take(columns[x0:x1] - left, 1).take(rows[y0:y1] - top, 0)))
        return WindowedMasks(windows, *out_shape)

    def flip(self, flip_direction: str = "horizontal") -> BitmapMasks:
        if self.windows is None or flip_direction != "horizontal":
            return super().flip(flip_direction)
        windows = [
            Window(top, self.width - left - pixels.shape[1], pixels[:, ::-1])
            for top, left, pixels in self.windows
        ]
        return WindowedMasks(windows, self.height, self.width)

    def pad(self, out_shape: Sequence[int], pad_val: int = 0) -> BitmapMasks:
        if self.windows is None or pad_val or out_shape[0] < self.height or out_shape[1] < self.width:
            return super().pad(out_shape, pad_val)
        return WindowedMasks(self.windows, *out_shape)

    def crop_and_resize(
        self,
        bboxes: Any,
        out_shape: tuple[int, int],
        inds: Any,
        device: Any = "cpu",
        interpolation: str = "bilinear",
        binarize: bool = True,
    ) -> BitmapMasks:
        """Compute the mask head's targets, with one float bitmap per object. mmdet copies one per box."""
        if self.windows is None:
            return super().crop_and_resize(bboxes, out_shape, inds, device, interpolation, binarize)
        if not (len(self) and len(bboxes)):
            return BitmapMasks([], *out_shape)
        boxes = torch.as_tensor(bboxes, device=device)
        object_indices, batch_indices = torch.as_tensor(inds).unique(return_inverse=True)
        bitmaps = _paste_windows([self.windows[i] for i in object_indices.tolist()], self.height, self.width)
        masks = torch.from_numpy(bitmaps).to(device).to(boxes.dtype)
        rois = torch.cat([batch_indices.to(boxes)[:, None], boxes], dim=1)
        targets = roi_align(masks[:, None], rois, out_shape, 1.0, 0, "avg", True).squeeze(1)
        return BitmapMasks((targets >= 0.5 if binarize else targets).cpu().numpy(), *out_shape)


class LoadAnnotations(transforms.LoadAnnotations):
    """mmdet's LoadAnnotations, which loads the masks as `WindowedMasks`."""

    def _load_masks(self, results: dict[str, Any]) -> None:
        if not self.poly2mask:
            super()._load_masks(results)
            return
        shape = tuple(results["ori_shape"])
        windows = []
        for annotation in self._process_masks(results):
            mask = self._poly2mask(annotation, *shape)
            top, left, height, width = cv2.boundingRect(mask.T)  # pycocotools' arrays are column-major
            windows.append(Window(top, left, mask[top : top + height, left : left + width].copy()))
        results["gt_masks"] = WindowedMasks(windows, *shape)


class PackDetInputs(PlanarPacking, transforms.PackDetInputs):
    """mmdet's PackDetInputs, with a faster transposition."""


def _paste_windows(windows: Sequence[Window], height: int, width: int) -> np.ndarray:
    """Return the full-size bitmaps of `windows`, with shape (N, height, width)."""
    masks = np.zeros((len(windows), height, width), np.uint8)
    for mask, (top, left, pixels) in zip(masks, windows, strict=True):
        mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return masks


def _compute_nearest_indices(length: int, new_length: int) -> np.ndarray:
    """Return the source index of each pixel in a nearest-neighbor resize, with OpenCV's rounding."""
    indices = np.arange(length, dtype=np.float32)[None]
    return mmcv.imresize(indices, (new_length, 1), interpolation="nearest")[0].astype(np.intp)
