"""Submissions for the Cityscapes test set: a zip file with one PNG of label ids for each frame."""

from collections import Counter
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision.datasets import Cityscapes

from ...data.files import list_files
from ...utils.errors import UsageError
from ..submission import SubmissionMetric

_IMAGE_DIRECTORY = "leftImg8bit/test"
_IMAGE_SUFFIX = "_leftImg8bit.png"
_LABEL_IDS = {entry.name: entry.id for entry in Cityscapes.classes if not entry.ignore_in_eval}


class CityscapesSubmission(SubmissionMetric):
    """Each rank sends its PNGs to rank 0, because the ranks may not share a file system."""

    default_prefix = "cityscapes"
    archive_names = ("cityscapes_test.zip",)
    official_image_count = 1525

    @staticmethod
    def select_test_split(dataset: dict[str, Any]) -> dict[str, Any]:
        """Select only the images. The masks in gtFine/test are blank."""
        root = Path(dataset["data_root"])
        directory = root / _IMAGE_DIRECTORY
        name_counts = Counter(
            Path(file).name for file in list_files(directory) if file.endswith(_IMAGE_SUFFIX)
        )
        if not name_counts:
            raise UsageError(
                f"{directory} has no CITY/*{_IMAGE_SUFFIX}. Unzip leftImg8bit_trainvaltest.zip in {root}, or "
                "pass another --data-root."
            )
        if duplicates := [name for name, count in name_counts.items() if count > 1]:
            raise UsageError(f"{directory} has {duplicates[0]} twice, which the server rejects. Remove one.")
        dataset.update(ann_file="", img_suffix=_IMAGE_SUFFIX)
        dataset["data_prefix"] = {"img_path": _IMAGE_DIRECTORY}  # `ConfigDict.update` would keep the masks
        return {}

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        ids = np.array([_LABEL_IDS[name] for name in self.dataset_meta["classes"]], np.uint8)
        for sample in data_samples:
            labels = sample["pred_sem_seg"]["data"].long().cpu().numpy()
            if labels.max() >= len(ids):
                raise UsageError(
                    f"The model predicts label {labels.max()}, but the dataset has {len(ids)} classes. Make "
                    "num_classes and the dataset's metainfo agree."
                )
            Image.fromarray(ids[labels.reshape(labels.shape[-2:])]).save(content := BytesIO(), "PNG")
            frame_name = Path(sample["img_path"]).name.removesuffix(_IMAGE_SUFFIX)
            self.results.append((f"{frame_name}.png", content.getvalue()))

    def compute_metrics(self, results: list[tuple[str, bytes]]) -> dict[str, float]:
        self.write_archive(self.archive_names[0], results)
        self.warn_if_incomplete(len(results))
        return {}
