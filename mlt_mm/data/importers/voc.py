"""Reading Pascal VOC boxes: an XML file for each image."""

from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from ...utils.errors import UsageError
from ..files import read_bytes
from ..validation.size_limit import check_annotation_size
from .coco_values import parse_flag, parse_number
from .object_labels import (
    UNLABELED_COUNT_KEY,
    ImageSize,
    LabeledImage,
    convert_to_coco,
    create_object,
    read_header_size,
    read_labeled_images,
)
from .voc_layout import SampleFiles, get_single_file, select_samples

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


class VocFile(NamedTuple):
    image_name: str
    size: ImageSize | None
    objects: list[dict[str, Any]]  # in file order, which instance masks refer to


def read_voc(path: str, *, subset: str) -> dict[str, Any]:
    """Return the boxes of `subset` of the dataset in the directory `path`, in COCO's form."""
    directory = str(Path(path).absolute())

    def read_image(files: SampleFiles) -> LabeledImage:
        xml_path = get_single_file(directory, files.xml_files, directory, "XML file")
        content = read_voc_file(xml_path)
        # <filename> is often out of date, so it only chooses among images that have the file's name.
        images = [file for file in files.images if file.rpartition("/")[2] == content.image_name]
        image_path = get_single_file(directory, images or files.images, xml_path, "image")
        size = content.size or read_header_size(image_path)
        for item in content.objects:
            left, top, width, height = item["bbox"]
            # Tools that count from 0, or that add 1 to both corners, exceed the image by a pixel.
            right, bottom = min(left + width, size.width), min(top + height, size.height)
            item["bbox"] = [max(left, 0), max(top, 0), right - max(left, 0), bottom - max(top, 0)]
        return LabeledImage(image_path, size, content.objects)

    samples, unlabeled_count = select_samples(directory, subset, with_masks=False)
    content = convert_to_coco(read_labeled_images(samples, read_image), None)
    return content | {UNLABELED_COUNT_KEY: unlabeled_count}


def read_voc_file(path: str) -> VocFile:
    """Return the content of the XML file `path`. Difficult objects are crowds: neither trained nor scored."""
    root, line_numbers = _parse_xml(path)
    if root.tag != "annotation":
        raise UsageError(
            f"{path} has the root element <{root.tag}>, and Pascal VOC has <annotation>. Export the dataset "
            "as Pascal VOC, YOLO or COCO, or move the file out of it."
        )
    objects = []
    for element in root.findall("object"):
        location = f"{path}, line {line_numbers[element]}"
        try:
            objects.append(_parse_object(element, location))
        except ValueError as error:
            raise UsageError(f"{location}: the object {error}. Fix or remove it.") from error
    return VocFile((root.findtext("filename") or "").strip(), _parse_size(root.find("size")), objects)


def _parse_xml(path: str) -> tuple[Element, dict[Element, int]]:
    """Return the root, and each element's line. Entities are rejected, as they can expand without bound."""
    builder, parser, line_numbers = TreeBuilder(), expat.ParserCreate(), {}

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        line_numbers[builder.start(tag, attributes)] = parser.CurrentLineNumber

    def reject_entity(name: str, *_: Any) -> None:
        raise ValueError(f"it declares the entity {name} at line {parser.CurrentLineNumber}")

    parser.StartElementHandler, parser.EndElementHandler = start_element, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, reject_entity
    check_annotation_size(path)
    content = read_bytes(path)
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, ValueError, LookupError) as error:  # the last two for an unsupported encoding
        raise UsageError(f"{path} cannot be read as XML ({error}). Save it again, as UTF-8.") from error
    finally:
        parser.StartElementHandler = parser.EntityDeclHandler = None  # they form a reference cycle
    return builder.close(), line_numbers


def _parse_size(element: Element | None) -> ImageSize | None:
    """Return None for a missing or invalid size. LabelImg writes 0 for images that Qt cannot identify."""
    try:
        height, width = (
            int(parse_number(None if element is None else element.findtext(tag), tag))
            for tag in ("height", "width")
        )
    except ValueError:
        return None
    return ImageSize(height, width) if min(height, width) > 0 else None


def _parse_object(element: Element, location: str) -> dict[str, Any]:
    # Only direct children count: each <part> of a person has a name and a box too.
    name, box = (element.findtext("name") or "").strip(), element.find("bndbox")
    if not name or box is None:
        raise ValueError(f"has no <{'bndbox' if name else 'name'}>")
    xmin, ymin, xmax, ymax = corners = [parse_number(box.findtext(tag), f"<{tag}>") for tag in _CORNER_TAGS]
    if xmax < xmin or ymax < ymin:
        raise ValueError(f"has the corners {corners}, whose maximum is below their minimum")
    if max(corners) <= 1 and not all(corner.is_integer() for corner in corners):
        raise ValueError(f"has the corners {corners}, in fractions of the image and not in pixels")
    is_difficult = parse_flag(
        (element.findtext("difficult") or "").strip().replace("Unspecified", ""), "<difficult>"
    )
    # Both corners are inclusive, and the top-left pixel is (1, 1).
    bbox = [xmin - 1, ymin - 1, xmax - xmin + 1, ymax - ymin + 1]
    return create_object(name, location, bbox=bbox, iscrowd=is_difficult)
