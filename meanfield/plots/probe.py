"""A real model's measurements against depth."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from meanfield.plots import axes_or_new
from meanfield.plots.layers import _COLOURS, _NAMES

if TYPE_CHECKING:
    from meanfield.frameworks import Probe

_TICKS = 7


def plot_probe(probe: "Probe", ax: Axes | None = None) -> Axes:
    ax, blocks = axes_or_new(ax), np.arange(len(probe.names))
    for quantity, colour in _COLOURS.items():
        if (values := getattr(probe, quantity)) is not None:
            heights = np.where(np.isfinite(values) & (values > 0), values, np.nan)
            size = 3 if len(blocks) <= 50 else 1.5
            ax.plot(
                blocks, heights, "o-", color=colour, markersize=size, linewidth=1.2, label=_NAMES[quantity]
            )
    if any(np.isfinite(line.get_ydata()).any() for line in ax.lines):
        ax.set_yscale("log")
    ticks = np.unique(np.linspace(0, blocks[-1], _TICKS).round().astype(int))
    ax.set_xticks(ticks, [probe.names[i] for i in ticks], rotation=30, ha="right", fontsize=8)
    ax.set(xlabel="block", title=f"{probe.risk} risk")
    ax.legend(fontsize=8)
    return ax
