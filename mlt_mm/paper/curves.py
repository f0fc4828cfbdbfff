"""Figure 6: MLT's training loss on the four datasets."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from ..utils.errors import UsageError
from .runs import RunValidationResult
from .table_specs import TABLES

_PANEL_TITLES = {"3": "(a) ImageNet-1K", "4": "(b) COCO", "5a": "(c) ADE20K", "5b": "(d) Cityscapes"}


def plot_loss_curves(runs: Sequence[RunValidationResult]) -> Figure:
    """Plot the valid `runs`. As in the paper, the x axis is epochs for ImageNet, and otherwise iterations."""
    figure = Figure(figsize=(14, 3.4), layout="constrained")
    for index, (name, title) in enumerate(_PANEL_TITLES.items(), start=1):
        axes, by_epoch = figure.add_subplot(1, len(_PANEL_TITLES), index), name == "3"
        axes.set(title=title, xlabel="Epoch" if by_epoch else "Iteration", ylabel="Training loss")
        (config,) = (row.config for row in TABLES[name].rows if row.label == "MLT")
        for run in runs:
            if run.config == config:
                steps = [step / (run.epoch_length or 1) if by_epoch else step for step in run.losses]
                axes.plot(
                    steps, list(run.losses.values()), linewidth=0.7, label=f"seed {run.metadata['Seed']}"
                )
        if axes.lines:
            axes.locator_params(axis="x", nbins=4)
            axes.legend(loc="upper right")
        else:
            axes.set(xticks=[], yticks=[])
            axes.text(0.5, 0.5, "not run", ha="center")
    if not any(axes.lines for axes in figure.axes):
        raise UsageError(
            "Figure 6 needs the work directory of a finished run of MLT's row in Table 3, 4 or 5."
        )
    return figure
