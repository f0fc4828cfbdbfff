"""Lets the toolboxes' browse_dataset.py scripts draw.

Needed by: mmpretrain 1.2, whose script passes `cfg.visualizer` to a constructor with the `_scope_` key that a
`mmpretrain::` base adds, and omits an argument that current matplotlib requires; and mmseg 1.2.2, whose
scripts draw on an array with a layout that OpenCV rejects.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np


def patch_visualizer(toolbox: str) -> AbstractContextManager[Any]:
    if toolbox == "mmpretrain":
        return _accept_script_arguments()
    return _draw_on_contiguous_image() if toolbox == "mmseg" else nullcontext()


@contextmanager
def _accept_script_arguments() -> Iterator[None]:
    from matplotlib._tight_bbox import adjust_bbox
    from mmpretrain.visualization import UniversalVisualizer

    initialize = UniversalVisualizer.__init__

    def initialize_without_scope(self: Any, *args: Any, _scope_: str | None = None, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)

    def adjust_without_renderer(
        figure: Any, bbox: Any, renderer: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return adjust_bbox(figure, bbox, renderer, *args, **kwargs)

    with (
        patch.object(UniversalVisualizer, "__init__", initialize_without_scope),
        patch("matplotlib._tight_bbox.adjust_bbox", adjust_without_renderer),
    ):
        yield


def _draw_on_contiguous_image() -> AbstractContextManager[Any]:
    from mmseg.visualization import SegLocalVisualizer

    draw = SegLocalVisualizer._draw_sem_seg

    def draw_contiguous(self: Any, image: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        return draw(self, np.ascontiguousarray(image), *args, **kwargs)

    return patch.object(SegLocalVisualizer, "_draw_sem_seg", draw_contiguous)
