"""COCO's run-length encoding (RLE) of binary masks. This module does not import mmdet."""

from typing import Any

import cv2
import hotcoco
import numpy as np
import torch

from ..utils.lazy_tensor import get_lazy_source

RLE = dict[str, Any]  # `size`, and `counts` as bytes or str


def encode_mask(mask: np.ndarray) -> RLE:
    """Encode the (H, W) bool or uint8 array `mask`."""
    columns = cv2.transpose(mask.view(np.uint8))  # RLE is column-major; this is faster than numpy's copy
    return hotcoco.mask.encode(columns.T)  # type: ignore[arg-type, return-value]


def encode_region(region: np.ndarray, origin: tuple[int, int], height: int, width: int) -> RLE:
    """Encode the mask of an image that is empty outside the bool array `region`, at the (x, y) `origin`."""
    padded = np.zeros((region.shape[1], region.shape[0] + 2), bool)
    padded[:, 1:-1] = region.T
    pixels = padded.ravel()
    (edges,) = (pixels[1:] != pixels[:-1]).nonzero()
    edges += edges // padded.shape[1] * (height - padded.shape[1]) + (origin[0] * height + origin[1])
    if len(region) == height:  # a run that continues in the next column has two equal edges
        edges, edge_counts = np.unique(edges, return_counts=True)
        edges = edges[edge_counts == 1]
    bounds = np.concatenate([[0], edges, [height * width]])
    run_lengths = (bounds[1:] - bounds[:-1]).tolist()
    if run_lengths[-1] == 0:  # the last pixel is set
        run_lengths.pop()
    return hotcoco.mask.frPyObjects({"size": [height, width], "counts": run_lengths}, height, width)


def encode_sample_masks(sample: dict[str, Any]) -> dict[str, Any]:
    """Return `sample` with its predicted masks as RLE. Other metrics share `sample`, so it is not changed."""
    instances = sample["pred_instances"]
    if not torch.is_tensor(masks := instances.get("masks")):
        return sample
    if box_masks := get_lazy_source(masks):
        rles = list(map(dict, box_masks.rles))  # a copy, as each metric may modify its own
    else:
        rles = list(map(encode_mask, (masks if masks.dtype == torch.bool else masks.byte()).cpu().numpy()))
    return {**sample, "pred_instances": {**instances, "masks": rles}}


def to_json_rle(rle: RLE) -> RLE:
    """Return `rle` in the types that JSON can store."""
    counts = rle["counts"]
    return {"size": list(rle["size"]), "counts": counts.decode() if isinstance(counts, bytes) else counts}
