"""mmpretrain's classification datasets, with class directories matched to classes by name."""

from pathlib import Path
from typing import Any

from mmpretrain import datasets

from ..utils.errors import UsageError
from .deferred_decoding import DeferredDecodingMixin
from .files import list_files, list_subdirectories, normalize_unicode, read_numbered_lines
from .hold_out import HoldOutMixin
from .label_order import LABELS_BY_NAME_KEY
from .readers import ReaderOverrides
from .validation.non_empty import NonEmptyMixin
from .validation.problems import format_list, report_problems

LAYOUT = "train/CLASS/*.jpg and val/CLASS/*.jpg, with one directory per class, or CLASS/*.jpg alone"


class CustomDataset(
    ReaderOverrides, DeferredDecodingMixin, HoldOutMixin, NonEmptyMixin, datasets.CustomDataset
):
    """A dataset of class directories, or of the samples that `ann_file` lists.

    If no directory is named after a class, as with ImageNet's n01440764, they are matched in sorted order.
    """

    def load_data_list(self) -> list[dict[str, Any]]:
        if not self.with_label or "://" in self.img_prefix:
            return super().load_data_list()
        self._metainfo[LABELS_BY_NAME_KEY] = True
        samples = self._read_sample_list() if self.ann_file else self._find_directory_samples()
        self.min_num_classes = max((label for _, label in samples), default=0) + 1
        prefix = f"{self.img_prefix.rstrip('/')}/" if self.img_prefix else ""
        data_list = [
            {"img_path": file if file.startswith("/") else prefix + file, "gt_label": label}
            for file, label in samples
        ]
        return self.select_part(data_list, self.img_prefix)

    def read_labels(self, sample: dict[str, Any]) -> list[int]:
        return [sample["gt_label"]]

    def _find_directory_samples(self) -> list[tuple[str, int]]:
        directories = list_subdirectories(self.img_prefix) if Path(self.img_prefix).is_dir() else []
        files = {
            directory: list_files(Path(self.img_prefix, directory), self.extensions)
            for directory in directories
        }
        if not any(files.values()):
            raise UsageError(
                f"{self.img_prefix} has no class directory with an image. The layout is {LAYOUT}. "
                "For ImageNet's flat val directory, run tools/prepare_data.py."
            )
        self._metainfo.setdefault("classes", tuple(directories))
        labels = {normalize_unicode(name): label for label, name in enumerate(self.CLASSES)}
        unknown_names = [directory for directory in directories if normalize_unicode(directory) not in labels]
        if len(unknown_names) == len(directories) == len(self.CLASSES) and "template" not in self._metainfo:
            labels = {normalize_unicode(directory): label for label, directory in enumerate(directories)}
        elif unknown_names:
            report_problems(
                [
                    f"{self.img_prefix} has the directories {format_list(unknown_names)}, which match none "
                    f"of the classes {format_list(self.CLASSES)}. Rename or remove them, or change the "
                    "classes."
                ]
            )
        self.folder_to_idx = {
            name: labels[normalize_unicode(name)] for name in directories if normalize_unicode(name) in labels
        }
        if list(self.folder_to_idx.values()) != list(range(len(self.folder_to_idx))):
            self.stock_order = directories
        return [
            (f"{name}/{file}", label) for name, label in self.folder_to_idx.items() for file in files[name]
        ]

    def _read_sample_list(self) -> list[tuple[str, int]]:
        samples, problems = [], []
        class_count = len(self.CLASSES) if self.CLASSES else float("inf")
        for line_number, line in read_numbered_lines(self.ann_file):
            *file, label = line.replace("\\", "/").rsplit(maxsplit=1)
            if file and label.isdecimal() and int(label) < class_count:
                samples.append((file[0], int(label)))
            else:
                upper_bound = f" to {class_count - 1}" if self.CLASSES else ""
                problems.append(
                    f"{self.ann_file} has the line {line[:200]!r} (line {line_number}). Write FILE LABEL, "
                    f"with labels from 0{upper_bound}."
                )
        report_problems(problems)
        return samples


class ImageNet(CustomDataset, datasets.ImageNet):
    """mmpretrain's ImageNet, with the class matching and the checks of `CustomDataset`."""
