"""Reading instance masks: an image whose value is 0 in the background, and different in each object."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from ...utils.errors import UsageError
from ..images import format_size
from ..mask_files import open_mask
from .class_list import MaskClasses, read_mask_classes
from .object_labels import (
    LOCATION_KEY,
    UNLABELED_COUNT_KEY,
    ImageSize,
    LabeledImage,
    convert_to_coco,
    create_object,
    read_header_size,
    read_labeled_images,
)
from .voc import read_voc_file
from .voc_layout import SampleFiles, get_single_file, group_sample_files, select_samples

_CLASS_FILE_NAMES = ("labelmap.txt", "class_names.txt", "classes.txt")  # CVAT's, labelme's and ours
_DEFAULT_CLASS_NAME = "object"
_IDS_PER_CLASS = 1000  # as in Cityscapes and KITTI MOTS
_COLOR_OFFSET = 2**32  # keeps colors apart from indices
_WHITE = _COLOR_OFFSET + 0xFFFFFF
_VOC_VOID_VALUES = (255, _COLOR_OFFSET + 0xE0E0C0)


class Instance(NamedTuple):
    value: int
    starts: np.ndarray  # of its runs, in column-major order
    lengths: np.ndarray


def read_instance_masks(path: str, *, subset: str, class_name: str | None = None) -> dict[str, Any]:
    """Return the masks of `subset` of the dataset in the directory `path`, in COCO's form.

    `class_name` is the class of all objects, if no file states their classes.
    """
    directory = str(Path(path).absolute())
    class_file = _find_class_file(directory)
    classes = read_mask_classes(str(class_file), None) if class_file else MaskClasses("", [], {})
    class_names, class_table = classes.names, _build_class_table(classes)

    def read_image(files: SampleFiles) -> LabeledImage:
        if not files.instance_masks:
            image_path = get_single_file(directory, files.images, directory, "image")
            return LabeledImage(image_path, read_header_size(image_path))
        mask_path = get_single_file(directory, files.instance_masks, directory, "instance mask")
        image_path = get_single_file(directory, files.images, mask_path, "image")
        values = _read_values(mask_path)
        is_voc = "segmentationobject/" in files.instance_masks[0].lower()
        instances = list(_find_instances(values, _VOC_VOID_VALUES if is_voc else ()))
        if class_table and files.class_masks:
            class_path = get_single_file(directory, files.class_masks, mask_path, "class mask")
            objects = _assign_classes_by_class_mask(
                instances, values.shape, mask_path, class_path, class_table
            )
        elif files.xml_files:
            xml_path = get_single_file(directory, files.xml_files, mask_path, "XML file")
            objects = _assign_classes_by_xml(instances, values.shape, mask_path, xml_path)
        elif files.class_masks or (is_voc and len(class_names) > 1):
            raise UsageError(
                f"The objects of {mask_path} have no classes. Add its XML file, or both its class "
                f"mask and {directory}/classes.txt with the name of each value, from the background on."
            )
        else:
            objects = _assign_classes_by_value(
                instances, values.shape, mask_path, class_names or [class_name]
            )
        return LabeledImage(image_path, ImageSize(*values.shape), objects)

    samples, unlabeled_count = select_samples(directory, subset, with_masks=True)
    content = convert_to_coco(read_labeled_images(samples, read_image), None)
    if len(class_names) > 1 and content["images"] and not content["annotations"]:
        raise UsageError(
            f"{class_file} names several classes, and no mask of {subset or path} encodes a class. "
            f"Save each object as {_IDS_PER_CLASS} × class index + instance, or add SegmentationClass masks. "
            "If all objects have one class, list only that name."
        )
    return content | {UNLABELED_COUNT_KEY: unlabeled_count}


def get_class_options(directory: Path, classes: Sequence[str] | None) -> dict[str, str]:
    """Return `class_name` only if it has an effect, so that a resumed run gets the same config."""
    if not classes or len(classes) > 1 or classes[0] == _DEFAULT_CLASS_NAME or _find_class_file(directory):
        return {}
    samples = group_sample_files(str(directory.absolute()), True)
    return {} if any(files.xml_files for files in samples.values()) else {"class_name": classes[0]}


def _find_class_file(directory: str | Path) -> Path | None:
    return next(filter(Path.is_file, (Path(directory, name) for name in _CLASS_FILE_NAMES)), None)


def _build_class_table(classes: MaskClasses) -> dict[int, str]:
    """Map the values of a class mask to names: indices, and either a label map's colors or gray levels."""
    colors = {_pack_color(*color): name for color, name in classes.names_by_color.items() if name}
    gray_levels = {_pack_color(index, index, index): name for index, name in enumerate(classes.names)}
    return dict(enumerate(classes.names)) | (colors or gray_levels)


def _pack_color(red: Any, green: Any, blue: Any) -> Any:
    return _COLOR_OFFSET + (red << 16) + (green << 8) + blue


def _read_values(path: str) -> np.ndarray:
    """Return the gray values, palette indices or packed colors of the mask at `path`, as (H, W)."""
    mask = open_mask(path)
    pixels = mask.pixels * np.uint8(255) if mask.pixels.dtype == bool else mask.pixels
    if mask.is_jpeg or (pixels.dtype.kind == "f" and (pixels % 1 != 0).any()):
        cause = "is a JPEG, whose compression changes ids" if mask.is_jpeg else "has fractional values"
        raise UsageError(f"{path} {cause}. Save it as PNG, with one integer id for each object.")
    if pixels.shape[2] > 2:
        return _pack_color(*(pixels[..., channel].astype(np.int64) for channel in range(3)))
    return pixels[..., 0]


def _find_instances(values: np.ndarray, void_values: tuple[int, ...]) -> Iterator[Instance]:
    """Yield the runs of each object. One pass over the pixels serves any number of objects."""
    pixels = values.ravel(order="F")
    starts = np.concatenate([[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1])
    lengths = np.diff(starts, append=len(pixels))
    order = np.argsort(pixels[starts], kind="stable")
    unique_values, offsets = np.unique(pixels[starts[order]], return_index=True)
    for value, indices in zip(map(int, unique_values), np.split(order, offsets[1:]), strict=True):
        if value > 0 and value not in (_COLOR_OFFSET, *void_values):
            yield Instance(value, starts[indices], lengths[indices])


def _create_mask_object(name: str, instance: Instance, shape: tuple[int, ...], path: str) -> dict[str, Any]:
    boundaries = np.column_stack([instance.starts, instance.starts + instance.lengths]).ravel()
    counts = np.diff(boundaries, prepend=0, append=shape[0] * shape[1]).tolist()
    encoded = rle.frPyObjects({"size": list(shape), "counts": counts if counts[-1] else counts[:-1]}, *shape)
    return create_object(
        name,
        f"{path}, value {_format_value(instance.value)}",
        segmentation={"size": list(shape), "counts": encoded["counts"].decode()},
        bbox=rle.toBbox(encoded).tolist(),
        area=int(instance.lengths.sum()),
    )


def _format_value(value: int) -> str:
    return f"#{value - _COLOR_OFFSET:06x}" if value >= _COLOR_OFFSET else str(value)


def _assign_classes_by_class_mask(
    instances: list[Instance],
    shape: tuple[int, ...],
    path: str,
    class_path: str,
    class_table: Mapping[int, str],
) -> list[dict[str, Any]]:
    class_values = _read_values(class_path)
    if class_values.shape != shape:
        raise UsageError(
            f"{class_path} is {format_size(class_values.shape)}, but {path} is {format_size(shape)}. Export "
            "them together."
        )
    pixels, objects = class_values.ravel(order="F"), []
    for instance in instances:
        values, indices = np.unique(pixels[instance.starts + instance.lengths // 2], return_inverse=True)
        value = int(values[np.bincount(indices, instance.lengths).argmax()])
        if value not in class_table:
            raise UsageError(
                f"{class_path} has the value {_format_value(value)} inside an object, and the class list has "
                "no name for it. List every class, from the background on."
            )
        objects.append(_create_mask_object(class_table[value], instance, shape, path))
    return objects


def _assign_classes_by_xml(
    instances: list[Instance], shape: tuple[int, ...], path: str, xml_path: str
) -> list[dict[str, Any]]:
    """In the devkit, the value N marks the Nth object of the XML file."""
    xml_objects, objects = read_voc_file(xml_path).objects, []
    for instance in instances:
        if instance.value > len(xml_objects):
            raise UsageError(
                f"{path} has the value {_format_value(instance.value)}, but {xml_path} has only the "
                f"objects 1 to {len(xml_objects)}. Export the masks and the XML files together."
            )
        source = xml_objects[instance.value - 1]
        item = _create_mask_object(source["name"], instance, shape, path) | {"iscrowd": source["iscrowd"]}
        if not rle.iou([item["bbox"]], [source["bbox"]], [0]).any():
            raise UsageError(
                f"{item[LOCATION_KEY]}, is outside the box of {source[LOCATION_KEY]}. The value N must mark "
                "the Nth object of the XML file. Export the masks and the XML files together."
            )
        objects.append(item)
    return objects


def _assign_classes_by_value(
    instances: list[Instance], shape: tuple[int, ...], path: str, class_names: list[Any]
) -> list[dict[str, Any]]:
    """Give all objects the only class. With several classes, a value is 1000 × class index + instance."""
    values = [instance.value for instance in instances]
    if values in ([255], [_WHITE]):
        raise UsageError(
            f"{path} is a binary mask, which does not separate objects. Number the objects from 1, or train "
            "the semantic_segmentation template."
        )
    if len(class_names) == 1:
        is_class_coded = any(
            max(_IDS_PER_CLASS, 2 * len(values)) <= value < _COLOR_OFFSET for value in values
        )
        if is_class_coded and class_names[0] is None:
            raise UsageError(
                f"{path} has the value {max(values)}, which may be {_IDS_PER_CLASS} × class index + "
                "instance. If so, list the classes in classes.txt. If all objects have one class, name it "
                "there, or with --classes."
            )
        name = class_names[0] or _DEFAULT_CLASS_NAME
        return [_create_mask_object(name, instance, shape, path) for instance in instances]
    if max(values, default=0) >= _IDS_PER_CLASS * len(class_names):
        raise UsageError(
            f"{path} has the value {_format_value(max(values))}, but values must be {_IDS_PER_CLASS} × class "
            f"index + instance, and the class list has {len(class_names)} names. List them all, from 0."
        )
    return [
        _create_mask_object(class_names[instance.value // _IDS_PER_CLASS], instance, shape, path)
        for instance in instances
        if instance.value >= _IDS_PER_CLASS  # smaller values are regions without instances
    ]
