"""Runs mmseg's confusion_matrix.py on a matrix that the caller computes.

Needed by: mmseg 1.2.2 and onedl-mmsegmentation 1.4, whose script computes cell indices in uint8, which
overflow above 16 classes, and allocates 26 GB for the figure of 150 classes. That of mmseg 1.2.2 also
applies `reduce_zero_label` twice.
"""

import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from mmengine.config import Config

_MAX_FIGURE_PIXELS = 12_000  # per side. Up to 20 classes keep the script's resolution.


def run_confusion_script(
    script: Path, compute_matrix: Callable[[Config, Path], tuple[np.ndarray, Sequence[str]]]
) -> None:
    """Use the script's parser and plot. `compute_matrix(cfg, directory)` returns counts and class names."""
    from matplotlib import pyplot

    functions, create_figure = runpy.run_path(str(script)), pyplot.subplots

    def create_bounded_figure(figsize: tuple[float, float], dpi: float) -> Any:
        return create_figure(figsize=figsize, dpi=min(dpi, _MAX_FIGURE_PIXELS / max(figsize)))

    args = functions["parse_args"]()
    cfg = Config.fromfile(args.config)
    cfg.merge_from_dict(args.cfg_options or {})
    matrix, classes = compute_matrix(cfg, Path(args.prediction_path))
    with patch.object(pyplot, "subplots", create_bounded_figure):
        functions["plot_confusion_matrix"](
            matrix, classes, args.save_dir, args.show, args.title, args.color_theme
        )
