"""Merges the detections of overlapping tiles, so that each object is reported once and whole.

NMS cannot do this: two parts of a cut object have a low IoU. Two tiles see the same pixels only in their
overlap, so their detections are compared there. The detector has already separated the objects of one tile,
so two detections of one tile are never merged.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from mmengine.structures import InstanceData

from ..tiling import TileGrid
from .cropped_masks import CroppedMask, compute_union

_BORDER_MARGIN = 0.02  # of the tile's side: a box that ends this close to a tile border counts as cut
_MIN_IOU = 0.3
_MIN_SCORE_RATIO = 0.5  # a detection with a much lower score cannot extend an object that is not cut


@dataclass(frozen=True, eq=False)
class TileDetection:
    tile_index: int
    box: np.ndarray  # in image coordinates
    score: float
    label: int
    mask: CroppedMask | None
    is_cut: bool
    is_redundant: bool  # it is cut, and another tile sees more of it


def merge_detections(grid: TileGrid, tile_instances: Iterable[InstanceData]) -> InstanceData:
    """Merge the detections of each tile of `grid`. Their masks, if any, are RLEs of the tile's size."""
    interiors, detections = _compute_interiors(grid), []
    for tile_index, instances in enumerate(tile_instances):
        has_masks = "masks" in instances
        detections.append(list(_convert_detections(grid, interiors, tile_index, instances)))
    groups = _group_detections(detections, _find_matches(grid, detections))
    # A redundant fragment is matched only so that it keeps a neighboring object out of its group.
    groups = [members for group in groups if (members := [item for item in group if not item.is_redundant])]
    parts = [_select_parts(grid, group) for group in groups]
    merged = InstanceData(
        bboxes=np.array([_compute_enclosing_box(members) for members in parts], np.float32).reshape(-1, 4),
        scores=np.array([max(member.score for member in group) for group in groups], np.float32),
        labels=np.array([group[0].label for group in groups], np.int64),
    )
    if has_masks:
        merged.cropped_masks = [_merge_masks(grid, members) for members in parts]
        merged.masks = [mask.to_image_rle(*grid.image_shape) for mask in merged.cropped_masks]
    return merged


def _compute_interiors(grid: TileGrid) -> np.ndarray:
    """Return each tile's box without a margin at the borders that are inside the image."""
    margins = np.tile(_BORDER_MARGIN * np.array(grid.tile_shape[::-1]), 2) * (1, 1, -1, -1)
    return grid.boxes + margins * (grid.boxes != (0, 0, *grid.image_shape[::-1]))


def _convert_detections(
    grid: TileGrid, interiors: np.ndarray, tile_index: int, instances: InstanceData
) -> Iterator[TileDetection]:
    """Yield the detections of one tile in image coordinates, without those in its padding."""
    tile = grid.boxes[tile_index]
    origin, neighbor_interiors = (int(tile[0]), int(tile[1])), interiors[grid.find_tiles(tile)]
    for index, box in enumerate(_clip_boxes(instances.bboxes + origin * 2, tile)):
        is_cut = not _contains_box(interiors[tile_index], box)
        is_redundant = is_cut and _contains_box(neighbor_interiors, box)
        if _compute_areas(box) > 0:
            mask = CroppedMask(origin, instances.masks[index]) if "masks" in instances else None
            yield TileDetection(
                tile_index,
                box,
                float(instances.scores[index]),
                int(instances.labels[index]),
                mask,
                is_cut,
                is_redundant,
            )


def _find_matches(
    grid: TileGrid, detections: list[list[TileDetection]]
) -> Iterator[tuple[float, TileDetection, TileDetection]]:
    """Yield the pairs from two tiles that may be one object, each after its priority."""
    for tile_index, tile in enumerate(grid.boxes):
        for other_index in grid.find_tiles(tile):
            if other_index > tile_index and detections[tile_index] and detections[other_index]:
                overlap = _clip_boxes(grid.boxes[other_index], tile)
                yield from _match_in_overlap(detections[tile_index], detections[other_index], overlap)


def _match_in_overlap(
    first: list[TileDetection], second: list[TileDetection], overlap: np.ndarray
) -> Iterator[tuple[float, TileDetection, TileDetection]]:
    boxes = _clip_boxes(np.array([detection.box for detection in first]), overlap)[:, None]
    other_boxes = _clip_boxes(np.array([detection.box for detection in second]), overlap)
    intersections = _compute_areas(_clip_boxes(boxes, other_boxes))
    unions = _compute_areas(boxes) + _compute_areas(other_boxes) - intersections
    has_same_label = np.equal.outer([item.label for item in first], [item.label for item in second])
    for row, column in np.argwhere(has_same_label & (intersections > 0)):
        detection, other, iou = first[row], second[column], intersections[row, column] / unions[row, column]
        if detection.mask and other.mask:
            pixels, other_pixels = detection.mask.decode_region(overlap), other.mask.decode_region(overlap)
            if union := np.count_nonzero(pixels | other_pixels):
                iou = np.count_nonzero(pixels & other_pixels) / union
        if iou >= _MIN_IOU:
            # A match of a few pixels, as in the corner of a tile, is weak evidence even at a high IoU.
            priority = iou**2 * intersections[row, column] ** 0.5 * min(detection.score, other.score)
            yield priority, detection, other


def _group_detections(
    detections: list[list[TileDetection]], matches: Iterable[tuple[float, TileDetection, TileDetection]]
) -> list[list[TileDetection]]:
    """Join the groups of each match by descending priority, unless they have a tile in common."""
    groups = {detection: [detection] for tile_detections in detections for detection in tile_detections}
    for _, first, second in sorted(matches, key=lambda match: -match[0]):
        joined = groups[first] + groups[second]
        if len({member.tile_index for member in joined}) == len(joined):
            groups.update(dict.fromkeys(joined, joined))
    return [group for detection, group in groups.items() if detection is group[0]]


def _select_parts(grid: TileGrid, group: list[TileDetection]) -> list[TileDetection]:
    """Return the best detection of an object, and those that continue it outside the tiles of better ones."""
    best, *others = sorted(group, key=lambda member: (member.is_cut, -member.score))
    parts = [best]
    for member in others:
        is_covered = _contains_box(grid.boxes[[part.tile_index for part in parts]], member.box)
        if not is_covered and (best.is_cut or member.score >= _MIN_SCORE_RATIO * best.score):
            parts.append(member)
    return parts


def _merge_masks(grid: TileGrid, parts: list[TileDetection]) -> CroppedMask:
    # Without the padding of a tile that is larger than the image.
    tiles = grid.boxes[[part.tile_index for part in parts]]
    return compute_union([part.mask for part in parts if part.mask], tiles)


def _compute_enclosing_box(parts: list[TileDetection]) -> np.ndarray:
    boxes = np.array([part.box for part in parts])
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _clip_boxes(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return boxes.clip(bounds[..., [0, 1, 0, 1]], bounds[..., [2, 3, 2, 3]])


def _contains_box(bounds: np.ndarray, box: np.ndarray) -> bool:
    """Return whether `box` is inside `bounds`, or inside any row of it."""
    return bool(((bounds[..., :2] <= box[:2]) & (box[2:] <= bounds[..., 2:])).all(-1).any())


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1)
