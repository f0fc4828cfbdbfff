"""mmseg's datasets, with images paired with masks by name, regardless of their extensions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmseg import datasets

from ..utils.errors import UsageError
from .files import IMAGE_EXTENSIONS, is_system_file, list_files, normalize_unicode, read_lines
from .hold_out import HoldOutMixin
from .label_values import DEFAULT_IGNORE_INDEX
from .mask_files import ENCODING_KEY, ZERO_AND_ONE, ColorTable
from .masks import LoadAnnotations
from .readers import ReaderOverrides
from .resized_crop import DeferredResizeMixin
from .validation.non_empty import NonEmptyMixin
from .validation.problems import report_problems
from .validation.size_limit import check_annotation_size

LAYOUT = (
    "images/train/NAME.jpg with annotations/train/NAME.png, and the same under val. docs/custom-data.md "
    "lists the others, such as Pascal VOC and NAME_mask.png"
)


class Pairing(NamedTuple):
    pairs: list[tuple[str, str]]  # the paths of an image and its mask
    problems: list[str]
    skipped_count: int  # of images without a mask


class BaseSegDataset(ReaderOverrides, HoldOutMixin, NonEmptyMixin, datasets.BaseSegDataset):
    """A dataset of images and masks. With `img_suffix=""`, every mask must also have an image.

    Args:
        void_label: The mask value to ignore. It is read as 255, and the values above it are decreased by 1.
        split_file: A file under `data_root` that lists the images to use, without their extensions.
        skips_unlabeled: Whether an image without a mask is skipped, instead of reported.
        binary_masks: Whether label 1 is stored as 255, which is then not the ignore index.
        mask_colors: For color masks, a row (red, green, blue, label) for each color.
    """

    def __init__(
        self,
        *args: Any,
        void_label: int = DEFAULT_IGNORE_INDEX,
        split_file: str | None = None,
        skips_unlabeled: bool | None = None,
        binary_masks: bool | None = None,
        mask_colors: ColorTable | None = None,
        **kwargs: Any,
    ) -> None:
        self.void_label, self.split_file, self.skips_unlabeled = void_label, split_file, skips_unlabeled
        self.binary_masks, self.mask_colors = binary_masks, mask_colors
        if kwargs.get("seg_map_suffix", "") is None:  # a template's value for the default
            del kwargs["seg_map_suffix"]
        if binary_masks or mask_colors:  # mmseg's reader would take the stored values as labels
            kwargs["readers"] = [{"type": LoadAnnotations}, *kwargs.get("readers", ())]
        super().__init__(*args, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        directories = [self.data_prefix.get(key) or "" for key in ("img_path", "seg_map_path")]
        has_sample_list = self.ann_file and not Path(self.ann_file).is_dir()
        if has_sample_list:
            check_annotation_size(self.ann_file)
        has_image_suffixes = all(
            suffix.lower().endswith(IMAGE_EXTENSIONS)
            for suffix in (self.img_suffix or ".jpg", self.seg_map_suffix)
        )
        if (
            has_sample_list
            or not has_image_suffixes
            or self.backend_args
            or any("://" in directory or not directory for directory in directories)
        ):
            # mmseg's listing includes the hidden files that macOS creates.
            return [
                sample
                for sample in super().load_data_list()
                if has_sample_list or not _is_system_sample(sample, directories[0])
            ]
        label_map = self.label_map
        if self.void_label != DEFAULT_IGNORE_INDEX:
            shifted_values = range(self.void_label + 1, DEFAULT_IGNORE_INDEX)
            label_map = {self.void_label: DEFAULT_IGNORE_INDEX} | {
                value: value - 1 for value in shifted_values
            }
        common_fields = {"label_map": label_map, "reduce_zero_label": self.reduce_zero_label}
        if self.binary_masks or self.mask_colors:
            common_fields |= {"binary_masks": self.binary_masks, "mask_colors": self.mask_colors}
        if self._metainfo.get("template", {}).get(ENCODING_KEY) == ZERO_AND_ONE:
            common_fields["zero_and_one_masks"] = True
        pairs, problems, _ = find_pairs(
            directories,
            (self.img_suffix, self.seg_map_suffix),
            Path(self.data_root or "", self.split_file) if self.split_file else None,
            skips_unlabeled=bool(self.skips_unlabeled),
        )
        report_problems(problems)
        samples = [
            {"img_path": image, "seg_map_path": mask, "seg_fields": [], **common_fields}
            for image, mask in pairs
        ]
        return self.select_part(samples, directories[0])

    def read_labels(self, sample: dict[str, Any]) -> list[int]:
        reader = LoadAnnotations()
        try:
            return list(reader.count_labels(reader({**sample, "seg_fields": []})))
        except UsageError:  # the sample check reports invalid files
            return []


class ADE20KDataset(DeferredResizeMixin, BaseSegDataset, datasets.ADE20KDataset):
    """mmseg's ADE20KDataset, with the pairing and the checks of `BaseSegDataset`."""


class CityscapesDataset(DeferredResizeMixin, BaseSegDataset, datasets.CityscapesDataset):
    """mmseg's CityscapesDataset, with the pairing and the checks of `BaseSegDataset`."""


def find_pairs(
    directories: Sequence[str], suffixes: Sequence[str], split_file: Path | None, *, skips_unlabeled: bool
) -> Pairing:
    """Pair images with masks by name. `directories` and `suffixes` are each (images, masks)."""
    (image_directory, mask_directory), (image_suffix, mask_suffix) = directories, suffixes
    masks = _group_files_by_name(mask_directory, mask_suffix)
    images = _group_files_by_name(
        image_directory, image_suffix, excluded_paths={files[0] for files in masks.values()}
    )
    if not images:
        raise UsageError(f"{image_directory} has no images named *{image_suffix}. The layout is {LAYOUT}.")
    pairs, problems, skipped_count = [], [], 0
    if split_file:
        names = dict.fromkeys(normalize_unicode(line.replace("\\", "/")) for line in read_lines(split_file))
        problems += [
            f"{split_file} lists {name!r}, which is not in {image_directory}. Add the image, or remove the "
            "line."
            for name in names
            if name not in images
        ]
        images = {name: images[name] for name in names if name in images}
    for name, (image, *other_images) in images.items():
        if other_images and not image_suffix:
            problems.append(f"{image} and {other_images[0]} would share a mask. Rename or remove one.")
        elif name in masks:
            pairs.append((image, masks[name][0]))
        elif (mask := Path(mask_directory, name + mask_suffix)).is_file():  # in a directory with two links
            pairs.append((image, str(mask)))
        elif skips_unlabeled:
            skipped_count += 1
        elif image.lower().endswith(image_suffix.lower()):
            remedy = (
                "Run tools/prepare_data.py." if "TrainIds" in mask_suffix else "Add it, or remove the image."
            )
            problems.append(f"{image} has no mask {mask}. {remedy}")
    if not (image_suffix or split_file):
        problems += [
            f"{files[0]} has no image of its name in {image_directory}. Add it, or remove the mask."
            for name, files in masks.items()
            if name not in images
        ]
    return Pairing(sorted(pairs), problems, skipped_count)


def _is_system_sample(sample: dict[str, Any], directory: str) -> bool:
    return any(map(is_system_file, Path(sample["img_path"].removeprefix(directory)).parts))


def _group_files_by_name(
    directory: str, suffix: str, excluded_paths: set[str] | None = None
) -> dict[str, list[str]]:
    """Group by name the files that end in `suffix`, or that differ from it only in their extension.

    Within a group, files that end in `suffix` come first.
    """
    stem_suffix = suffix.rpartition(".")[0]
    files_by_name: dict[str, list[str]] = {}
    for file in sorted(
        list_files(directory),
        key=lambda file: (not file.endswith(suffix), not file.lower().endswith(suffix.lower())),
    ):
        stem, path = file.rpartition(".")[0], f"{directory.rstrip('/')}/{file}"
        if stem.endswith(stem_suffix) and path not in (excluded_paths or ()):
            files_by_name.setdefault(normalize_unicode(stem.removesuffix(stem_suffix)), []).append(path)
    return files_by_name
