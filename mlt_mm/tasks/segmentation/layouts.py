"""Finding the images and masks of each split, in the directory layouts that labeling tools export."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ...data.files import list_files, list_subdirectories, normalize_unicode
from ...data.validation.problems import format_list
from ...utils.errors import UsageError
from ..templates import UNSPLIT, find_splits, get_split

VOC_MASK_DIRECTORY = "SegmentationClass"
_VOC_ROOTS = ("VOC20??", "VOCdevkit/VOC20??")
_IMAGE_DIRECTORIES = ("images", "image", "imgs", "img", "img_dir", "jpegimages")
_MASK_DIRECTORIES = ("annotations", "masks", "mask", "labels", "label", "ann_dir", VOC_MASK_DIRECTORY.lower())
_MASK_SUFFIX = re.compile(r"[ _.-](masks?|labels?|seg|segmentation|gt|annotation)$", re.IGNORECASE)
_SPLIT_DIRECTORY = re.compile(
    r"(?P<split>[a-z]+?)[ _-]?(?:images?|imgs?|(?P<masks>masks?|labels?|annot(?:ations?)?|gt))?",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r"[ _.-]")


@dataclass(frozen=True)
class PairSource:
    """The files of one split."""

    export_directory: Path  # which may have a class list
    image_directory: Path
    mask_directory: Path
    split_file: Path | None = None  # lists the images of the split, in Pascal VOC

    @property
    def skips_unlabeled(self) -> bool:
        """Whether this is a CVAT export, which has no mask for a frame without annotations."""
        return self.split_file is not None and (self.export_directory / "labelmap.txt").is_file()


def find_sources(root: Path) -> dict[str, PairSource]:
    """Return the files under `root` by split, or under the key UNSPLIT."""
    if not root.is_dir():
        return {}
    voc_roots = [
        path for pattern in _VOC_ROOTS for path in root.glob(pattern) if (path / VOC_MASK_DIRECTORY).is_dir()
    ]
    if len(voc_roots) > 1:
        raise UsageError(f"{root} has {format_list(map(str, sorted(voc_roots)))}. Pass one as --data-root.")
    root = voc_roots[0] if voc_roots else root
    source = _find_directories(root)
    if source.mask_directory.name == VOC_MASK_DIRECTORY and (sources := _find_voc_splits(source)):
        return sources
    if source.mask_directory == root and (sources := _find_sibling_directories(root)):
        return sources
    splits = find_splits(source.image_directory)
    if source.image_directory == root and splits:  # train/images, or train/NAME_mask.png
        sources = {split: _find_directories(root / name) for split, name in splits.items()}
        # Each may be a whole Pascal VOC export with one list.
        lists = {split: list(_find_voc_splits(source).values()) for split, source in sources.items()}
        return {split: lists[split][0] if len(lists[split]) == 1 else sources[split] for split in sources}
    mask_splits = splits | find_splits(source.mask_directory)
    return {
        split: PairSource(root, source.image_directory / name, source.mask_directory / mask_splits[split])
        for split, name in splits.items()
    } or {UNSPLIT: source}


def find_mask_suffix(source: PairSource) -> str:
    """Return the text that follows an image's name in the name of its mask, before the extension."""
    image_stems, mask_stems = (
        [normalize_unicode(file.rpartition(".")[0]) for file in list_files(directory)]
        for directory in (source.image_directory, source.mask_directory)
    )
    names = set(image_stems)
    counts = Counter(
        stem[match.start() :]
        for stem in mask_stems
        for match in _SEPARATOR.finditer(stem)
        if stem[: match.start()] in names
    )
    if source.image_directory == source.mask_directory:
        # Other suffixes, such as _flip, belong to images.
        return next((suffix for suffix, _ in counts.most_common() if _MASK_SUFFIX.search(suffix)), "")
    max_count = max(counts.values(), default=0)
    if sum(stem in names for stem in mask_stems) >= max_count:
        return ""
    suffixes = sorted(suffix for suffix, count in counts.items() if count == max_count)
    suffixes = list(filter(_MASK_SUFFIX.fullmatch, suffixes)) or suffixes
    if len(suffixes) > 1:
        raise UsageError(
            f"{source.mask_directory} has several masks for each image, with the suffixes "
            f"{format_list(suffixes)}. Keep one mask per image there."
        )
    return suffixes[0]


def _find_directories(parent: Path) -> PairSource:
    """Return the image and mask directories in `parent`. Without one, the files are beside each other."""
    names = list_subdirectories(parent)
    image_directory = _select_directory(
        parent, [name for name in names if name.lower() in _IMAGE_DIRECTORIES]
    )
    mask_directory = _select_directory(parent, [name for name in names if name.lower() in _MASK_DIRECTORIES])
    if mask_directory and mask_directory.name == VOC_MASK_DIRECTORY and not image_directory:
        raise UsageError(f"{parent} has {VOC_MASK_DIRECTORY}, but no JPEGImages. Export it with its images.")
    return PairSource(parent, image_directory or parent, mask_directory or image_directory or parent)


def _find_sibling_directories(root: Path) -> dict[str, PairSource]:
    """Return the splits of a layout such as train and trainannot, or train_images and train_masks."""
    image_names: dict[str, list[str]] = defaultdict(list)
    mask_names: dict[str, list[str]] = defaultdict(list)
    for name in list_subdirectories(root):
        if (match := _SPLIT_DIRECTORY.fullmatch(name)) and (split := get_split(match["split"])):
            (mask_names if match["masks"] else image_names)[split].append(name)
    mask_directories = {split: _select_directory(root, names) for split, names in mask_names.items()}
    if not any(mask_directories.values()):
        return {}
    return {
        split: PairSource(root, directory, mask_directories.get(split) or directory)
        for split, names in image_names.items()
        if (directory := _select_directory(root, names))
    }


def _select_directory(parent: Path, names: list[str]) -> Path | None:
    """Return the one of `names` that has image files. Others may have XML, JSON or text annotations."""
    names = [name for name in names if list_files(parent / name)]
    names = [name for name in names if name in ("images", "annotations")] or names
    if len(names) > 1:
        raise UsageError(f"{parent} has both {names[0]} and {names[1]}. Move one out of it.")
    return parent / names[0] if names else None


def _find_voc_splits(source: PairSource) -> dict[str, PairSource]:
    directory = source.export_directory / "ImageSets/Segmentation"
    files = {file.rpartition(".")[0]: directory / file for file in list_files(directory, (".txt",))}
    names = find_splits(directory, list(files))
    other_names = [name for name in files if not get_split(name)]  # trainval, or CVAT's default
    if "train" not in names and other_names:
        if len(other_names) > 1:
            raise UsageError(
                f"{directory} has the lists {format_list(other_names)}, and no train.txt. Add train.txt, "
                "with the names of the training images."
            )
        names[UNSPLIT] = other_names[0]
    return {split: replace(source, split_file=files[name]) for split, name in names.items()}
