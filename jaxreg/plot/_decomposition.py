"""The parts of a seasonal series."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxreg import Decomposition
from jaxreg._frontend.reading import read
from jaxreg.plot._common import (
    DATA,
    FIT,
    MARK,
    Column,
    columns_of,
    draw_points,
    one_series,
    panels_or_new,
)


def decomposition(fit: Decomposition, x: Any = None, *, ax: Any = None) -> list[Axes]:
    """The data with its trend, each seasonal part, and the remainder, in panels that share time.

    x is (n,) dates or numbers, or None for row numbers. `ax` is a sequence of axes, one for each
    panel. Values that robustness rejected are marked among the data.
    """
    if not isinstance(fit, Decomposition):
        raise TypeError(f"This plot takes the result of fit_stl, not a {type(fit).__name__}.")
    rows, periods = len(fit.trend), np.atleast_1d(fit.period)
    trend, remainder, weights = (
        one_series(part, rows) for part in (fit.trend, fit.remainder, fit.robust_weights)
    )
    seasonal = np.asarray(fit.seasonal, float).reshape(rows, -1).T
    time = (
        Column("row", np.arange(float(rows)))
        if x is None
        else columns_of(read(x, "x"), "time", 1)[0]
    )
    if len(time.values) != rows:
        raise ValueError(f"x has {len(time.values)} rows, but the decomposition has {rows}.")
    count, positions = len(periods) + 2, time.positions()
    top, *middle, bottom = panels = panels_or_new(ax, (count, 1), (8, 1 + 1.6 * count))

    y = trend + seasonal.sum(axis=0) + remainder
    top.plot(positions, y, color=DATA, linewidth=0.8, label="data")
    top.plot(positions, trend, color=FIT, linewidth=2, label="trend")
    if (rejected := (weights == 0) & ~np.isnan(y)).any():
        top.plot(positions[rejected], y[rejected], "x", color=MARK, ms=4, label="rejected")
    top.set_ylabel("data and trend")
    for panel, part, period in zip(middle, seasonal, periods, strict=True):
        panel.plot(positions, part, color=FIT, linewidth=0.8)
        panel.set_ylabel(f"seasonal ({period})")
    draw_points(bottom, time, Column("remainder", remainder))
    bottom.axhline(0, color=MARK, linewidth=0.8)
    for panel in top, *middle:
        if not panel.get_shared_x_axes().joined(panel, bottom):
            panel.sharex(bottom)
        panel.tick_params(labelbottom=False)
    bottom.set_xlim(np.nanmin(positions), np.nanmax(positions))
    return panels
