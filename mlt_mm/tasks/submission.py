"""The base class of the metrics that write archives for a benchmark's evaluation server."""

import logging
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar
from zipfile import ZIP_DEFLATED, ZipFile

from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from ..utils.atomic import replace_atomically


class SubmissionMetric(BaseMetric):
    """Collects predictions and writes them to `output_directory`. It computes no scores."""

    archive_names: ClassVar[tuple[str, ...]]
    official_image_count: ClassVar[int]

    def __init__(self, output_directory: str) -> None:
        super().__init__()
        self.output_directory = Path(output_directory)

    @staticmethod
    @abstractmethod
    def select_test_split(dataset: dict[str, Any]) -> dict[str, Any]:
        """Point the config `dataset` at the test split, and return this metric's additional arguments."""

    def write_archive(self, name: str, members: Iterable[tuple[str, str | bytes]]) -> None:
        """Write the zip file `name` from `members`, which are pairs of a file name and its content."""
        path = self.output_directory / name
        with replace_atomically(path) as temporary, ZipFile(temporary, "w", ZIP_DEFLATED) as archive:
            for member_name, content in members:
                archive.writestr(member_name, content)
        print_log(f"Wrote {path}. Upload it without changes.", "current")

    def warn_if_incomplete(self, image_count: int) -> None:
        if image_count != self.official_image_count:
            print_log(
                f"This submission covers {image_count:,} images, and the server scores "
                f"{self.official_image_count:,}.",
                "current",
                level=logging.WARNING,
            )
