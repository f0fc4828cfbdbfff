"""The geometry of the page's line charts, which are inline SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

MAX_POINT_COUNT = 400  # of one line
# The plot area, in the coordinates of the template's viewBox.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 364, 8, 188

Point = tuple[float, float]


@dataclass
class Chart:
    title: str
    lines: dict[str, list[Point]]  # by name
    x_ticks: list[tuple[float, str]]  # positions and labels
    y_ticks: list[tuple[float, str]]
    marker_x: float | None


def build_chart(
    title: str, series: Mapping[str, Sequence[Point]], x_end: float, marker_x: float | None = None
) -> Chart | None:
    """Lay out the (x, y) values of `series`, with a vertical line at `marker_x`, if there are any."""
    lines = {name: _reduce_points(np.array(points, float)) for name, points in series.items() if points}
    if not lines:
        return None
    y_values = np.concatenate([line[:, 1] for line in lines.values()])
    y_low, y_high = min(y_values.min(), 0), y_values.max()
    y_ticks = np.asarray(
        MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(y_low, y_high if y_high > y_low else 1)
    )
    x_ticks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=True).tick_values(0, x_end)

    def scale_x(x: float) -> float:
        return round(float(np.interp(x, (0, x_end), (_LEFT, _RIGHT))), 1)

    def scale_y(y: float) -> float:
        return round(float(np.interp(y, y_ticks[[0, -1]], (_BOTTOM, _TOP))), 1)

    return Chart(
        title,
        {name: [(scale_x(x), scale_y(y)) for x, y in line] for name, line in lines.items()},
        [(scale_x(x), f"{x:,.10g}") for x in x_ticks if 0 <= x <= x_end],
        [(scale_y(y), f"{y:.3g}") for y in y_ticks],
        None if marker_x is None else scale_x(marker_x),
    )


def _reduce_points(points: np.ndarray) -> np.ndarray:
    """Return at most MAX_POINT_COUNT points, each the mean of consecutive `points`."""
    groups = np.array_split(points, min(len(points), MAX_POINT_COUNT))
    return np.array([group.mean(axis=0) for group in groups])
