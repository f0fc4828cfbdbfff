"""The template values for a dataset of images and masks with matching file names."""

from pathlib import Path
from typing import Any

from mmseg.datasets import ADE20KDataset, PascalVOCDataset

from ...data.files import list_files, normalize_unicode
from ...data.importers.class_list import VOC_IGNORED_COLOR, MaskClasses, read_mask_classes
from ...data.label_values import DEFAULT_IGNORE_INDEX, MASK_VALUES_KEY
from ...data.mask_files import BINARY, COLOR, ENCODING_KEY, INDEX, ZERO_AND_ONE, ColorTable
from ...data.pairs import LAYOUT, BaseSegDataset, Pairing, find_pairs
from ...data.validation.labels import check_same_labels
from ...data.validation.problems import report_problems
from ...utils.errors import UsageError, format_count
from ..palette import get_label_color
from ..templates import DatasetSummary, TemplateRequest, estimate_image_size, round_to_stride, select_splits
from .layouts import PairSource, find_mask_suffix, find_sources
from .mask_encoding import select_encoding

_MAX_SHORT_SIDE = 1024
_MAX_CROP_SIDE = 512
_CLASS_FILE_NAMES = (
    *("classes.txt", "labelmap.txt", "_classes.csv"),
    *("class_names.txt", "class_dict.csv", "label_colors.txt"),
)
_BINARY_CLASSES = ("background", "foreground")


def summarize_dataset(request: TemplateRequest) -> DatasetSummary:
    root, first_split = request.root, request.splits[0]
    selection = select_splits(request, find_sources(root), LAYOUT)
    sources = {
        split: PairSource(root, root / "images" / split, root / "annotations" / split)
        for split in ("train", "val")
    } | selection.sources
    suffixes = {split: f"{find_mask_suffix(source)}.png" for split, source in sources.items()}
    pairing = _find_pairs(sources[first_split], suffixes[first_split])
    size = estimate_image_size(request, Path(), [image for image, _ in pairing.pairs], LAYOUT)

    class_lists = {split: _read_class_list(request, source) for split, source in sources.items()}
    names, ignore_index = _resolve_classes_and_ignore_index(request, class_lists[first_split])
    classes = names or list(_BINARY_CLASSES)
    colors = {split: _build_color_table(request, class_lists[split], classes) for split in sources}
    masks = [mask for _, mask in pairing.pairs]
    encoding = select_encoding(request, masks, colors[first_split], len(classes), ignore_index)
    if not names and encoding != BINARY:
        raise UsageError(
            "Masks do not name their classes. List the names in the order of the mask values, with --classes "
            f"NAME ... or one on each line of {root / 'classes.txt'}. Color masks need a label map, such as "
            "labelmap.txt with lines NAME:R,G,B::."
        )
    if encoding != COLOR:
        for class_list in filter(None, (class_lists[split] for split in request.splits)):
            check_same_labels(
                {"classes": classes},
                {"classes": class_list.names},
                ("The model", class_list.source),
                "Export the masks with the model's classes, or correct --classes.",
            )

    # Colors are decoded to labels, which skip no value.
    skipped_value = DEFAULT_IGNORE_INDEX if encoding == COLOR else ignore_index
    values, description = _compute_sizes(size, request.image_size)
    values |= {
        # For 0, use mmseg's own option, so that its saved predictions have the mask values.
        "reduce_zero_label": skipped_value == 0,
        "void_label": skipped_value or DEFAULT_IGNORE_INDEX,
        "binary_masks": encoding == BINARY or None,
    }
    # An unused argument is None, which a resumed run's config comparison treats as not set.
    for split, source in sources.items():
        values |= {
            f"{split}_folders": {
                "img_path": _make_relative(source.image_directory, root),
                "seg_map_path": _make_relative(source.mask_directory, root),
            },
            f"{split}_mask_suffix": None if suffixes[split] == ".png" else suffixes[split],
            f"{split}_split_file": source.split_file and _make_relative(source.split_file, root),
            f"{split}_skips_unlabeled": source.skips_unlabeled or None,
            f"{split}_mask_colors": (colors[split] or colors[first_split]) if encoding == COLOR else None,
            f"{split}_part": selection.parts[split],
        }

    # A stored ignore index is the default of --ignore-index, which would turn off the check of 0/1 masks.
    void_label = None if encoding == ZERO_AND_ONE else ignore_index
    template_meta = {"size": size, "void_label": void_label, **selection.template_meta}
    if ENCODING_KEY in request.template_meta or not request.template_meta:
        template_meta[ENCODING_KEY] = encoding
    metainfo: dict[str, Any] = {}
    if encoding == COLOR:
        template_meta["mask_colors"] = colors[first_split]
        colors_by_label = {label: color for *color, label in colors[first_split]}
        metainfo["palette"] = [
            list(colors_by_label.get(i) or get_label_color(i)) for i in range(len(classes))
        ]
    elif encoding == BINARY:
        metainfo[MASK_VALUES_KEY] = [0, 255]
    encoding_description = {
        INDEX: f"The ignore index is {ignore_index}.",
        ZERO_AND_ONE: "The masks have 0 and 1.",
        BINARY: f"The masks have 0 and 255, so 255 is the class {classes[1]!r} and no pixel is ignored.",
        COLOR: "The masks are read by color.",
    }[encoding]
    description = f"{encoding_description} {description}{selection.description}"
    if pairing.skipped_count:
        description += f" Skipping {format_count(pairing.skipped_count, 'image')} without a mask."
    is_divided = first_split == "train" and selection.parts["train"]
    image_count = _count_training_images(root, classes, values) if is_divided else len(pairing.pairs)
    return DatasetSummary(classes, image_count, values, template_meta, description, metainfo)


def _find_pairs(source: PairSource, mask_suffix: str) -> Pairing:
    directories = [str(source.image_directory), str(source.mask_directory)]
    files = list_files(source.image_directory)
    has_repeated_stems = len({file.rpartition(".")[0] for file in files}) < len(files)
    if source.image_directory == source.mask_directory and mask_suffix == ".png" and not has_repeated_stems:
        raise UsageError(
            f"{directories[0]} has no pairs of an image and a mask. Under --data-root, the layout is "
            f"{LAYOUT}. For polygons in COCO JSON or YOLO files, train instance_segmentation."
        )
    pairing = find_pairs(
        directories, ("", mask_suffix), source.split_file, skips_unlabeled=source.skips_unlabeled
    )
    if not pairing.pairs:  # otherwise the dataset reports the problems
        report_problems(pairing.problems)
        raise UsageError(
            f"No image of {source.split_file or directories[0]} has a mask. The layout is {LAYOUT}."
        )
    return pairing


def _make_relative(path: Path, root: Path) -> str:
    return "/".join(path.relative_to(root).parts)


def _compute_sizes(size: tuple[int, int], image_size: int | None) -> tuple[dict[str, Any], str]:
    """Return the values `scale` and `crop` for images of the median `size`, and their description."""
    scale_factor = image_size / max(size) if image_size else min(_MAX_SHORT_SIDE / min(size), 1)
    short_side, long_side = (round(side * scale_factor) for side in sorted(size))
    scale = (image_size, image_size) if image_size else (max(4 * short_side, long_side), short_side)
    crop_size = tuple(round_to_stride(side * scale_factor + 1e-6, _MAX_CROP_SIDE) for side in size)
    description = f"Long sides of {image_size}" if image_size else f"Short sides of {short_side}"
    return {"scale": scale, "crop": crop_size}, f"{description}, and crops of {crop_size[1]}×{crop_size[0]}."


def _count_training_images(root: Path, classes: list[str], values: dict[str, Any]) -> int:
    dataset = BaseSegDataset(
        data_root=str(root),
        data_prefix=values["train_folders"],
        metainfo={"classes": classes},
        img_suffix="",
        seg_map_suffix=values["train_mask_suffix"],
        **{key: values[key] for key in ("reduce_zero_label", "void_label", "binary_masks")},
        **{key: values[f"train_{key}"] for key in ("split_file", "skips_unlabeled", "mask_colors", "part")},
    )
    return len(dataset)


def _read_class_list(request: TemplateRequest, source: PairSource) -> MaskClasses | None:
    """Return the classes of --classes FILE, or else those that the export states for `source`."""
    if request.class_file:
        return read_mask_classes(request.class_file, request.ignore_index)
    if request.template_meta and ENCODING_KEY not in request.template_meta:  # trained without class lists
        return None
    paths = (
        directory / name
        for directory in (source.export_directory, request.root)
        for name in _CLASS_FILE_NAMES
    )
    if path := next(filter(Path.exists, paths), None):
        try:
            class_list = read_mask_classes(str(path), request.ignore_index)
        except UsageError:
            if not request.classes:
                raise
            return None
        # --classes overrides a hand-written list, and an exported one is checked against it.
        is_overridden = request.classes and path.name == "classes.txt" and not class_list.names_by_color
        return None if is_overridden else class_list
    names = list(PascalVOCDataset.METAINFO["classes"])
    if source.split_file and list(request.classes or names) == names:
        names_by_color = dict(zip(map(tuple, PascalVOCDataset.METAINFO["palette"]), names, strict=True))
        return MaskClasses("Pascal VOC", names, {**names_by_color, VOC_IGNORED_COLOR: None})
    return None


def _build_color_table(
    request: TemplateRequest, class_list: MaskClasses | None, classes: list[str]
) -> ColorTable:
    """Match the colors of `class_list` to `classes` by name. The default is the checkpoint's table."""
    labels: dict[str | None, int] = {normalize_unicode(name): label for label, name in enumerate(classes)}
    labels[None] = DEFAULT_IGNORE_INDEX
    if not (class_list and class_list.names_by_color):
        return request.template_meta.get("mask_colors", [])
    keys = {color: name and normalize_unicode(name) for color, name in class_list.names_by_color.items()}
    return [[*color, labels[key]] for color, key in keys.items() if key in labels]


def _resolve_classes_and_ignore_index(
    request: TemplateRequest, class_list: MaskClasses | None
) -> tuple[list[str], int]:
    """Return the class names, which are empty if nothing states them, and the mask value to ignore."""
    classes, ignore_index = request.classes or (class_list.names if class_list else []), DEFAULT_IGNORE_INDEX
    if not classes and (request.root / "objectInfo150.txt").exists():
        classes, ignore_index = ADE20KDataset.METAINFO["classes"], 0
    ignore_index = ignore_index if request.ignore_index is None else request.ignore_index
    if classes and not (
        2 <= len(classes) < DEFAULT_IGNORE_INDEX and 0 <= ignore_index <= DEFAULT_IGNORE_INDEX
    ):
        raise UsageError(
            f"Give 2 to {DEFAULT_IGNORE_INDEX - 1} classes, including the background, and an --ignore-index "
            f"from 0 to {DEFAULT_IGNORE_INDEX}; got {len(classes)} and {ignore_index}."
        )
    return list(classes), ignore_index
