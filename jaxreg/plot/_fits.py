"""Curves and surfaces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from jaxreg import LinearFit, LoessFit
from jaxreg._frontend.data import read_like, read_point
from jaxreg._frontend.reading import read
from jaxreg._local.metrics import Periodic
from jaxreg._optim.losses import Quantile
from jaxreg.plot._common import (
    DATA,
    FIT,
    MARK,
    Column,
    as_query,
    at_covariates,
    axes_or_new,
    columns_of,
    draw_points,
    formula_of,
    one_series,
    read_rows,
    read_with_offset,
)


def _without_offset(y: Column, fit: LinearFit | LoessFit, offset: np.ndarray) -> Column:
    loss = fit._loss
    if loss is None or not loss.has_link:
        return Column(f"{y.name} less the offset", y.seconds() - offset)
    if not getattr(loss, "absorbs_offset", False):
        raise ValueError("With this loss, y has no value at another offset. Use plot.residuals.")
    return Column(f"{y.name} / exp(offset)", y.seconds() * np.exp(-offset))


def _along_a_grid(
    fit: LinearFit | LoessFit, x: Any, y: Any, offset: Any
) -> tuple[Column, Column, Column, Any]:
    """The data's two columns, a grid across them, and that grid as a query."""
    formula = formula_of(fit)
    if formula is not None:
        name = formula.get_curve_column()
        x = x if np.ndim(x) == 2 or isinstance(x, Mapping) else {name: x}
    read_x, y, known = read_with_offset(fit, x, y, offset)
    if formula is not None:
        read_x = read(formula.get_argument(x, name, "x"), "x")._replace(name=name)
    (across,), (up,) = columns_of(read_x, "x", 1), columns_of(y, "y", 1)
    up, grid = up if known is None else _without_offset(up, fit, known), across.grid(256)
    if formula is None:
        return across, up, grid, as_query(fit, [grid])
    return across, up, grid, formula.build_grid(x, len(grid.values))


def _draw_fan(
    ax: Axes, x: np.ndarray, curves: np.ndarray, levels: np.ndarray, color: Any, label: str | None
) -> Any:
    """Quantiles (levels, m), shaded between the outermost two and each pair within. Its colour."""
    order = np.argsort(levels)
    central = np.argmin(np.abs(levels - 0.5))
    text = f"quantiles {', '.join(f'{level:g}' for level in levels[order])}"
    color = ax.plot(x, curves[central], color=color, lw=2, label=label or text)[0].get_color()
    ax.plot(x, np.delete(curves, central, axis=0).T, color=color, lw=0.8)
    for low, high in zip(order[: len(order) // 2], order[::-1], strict=False):
        ax.fill_between(x, curves[low], curves[high], color=color, alpha=0.18, lw=0)
    return color


def curve(
    fit: LinearFit | LoessFit,
    x: Any,
    y: Any = None,
    *,
    level: float | None = 0.95,
    kind: str = "confidence",
    order: int = 0,
    color: Any = None,
    label: str | None = None,
    covariates: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The data, with the curve of a fit on one predictor and its band; or a fan of quantiles.

    x and y are (n,) or one column. `level` and `kind` are those of `interval`; a level of None
    leaves the band out. With an `order`, it is that derivative of a LOESS, without the data. The
    colour is the axes' next, unless one is given. For a formula's fit, x may be its frame.

    A weighted fit's prediction band is for new points of weight 1. A fit with an offset needs that
    of the data, which are then drawn, like the curve, at an offset of 0. A fit with `covariates`
    is drawn at one set of them.
    """
    across, up, grid, query = _along_a_grid(fit, x, y, offset)
    options, positions = at_covariates(covariates), grid.positions()
    if not order:
        options["offset"] = 0
        values: Any = fit.predict(query, **options)
    elif isinstance(fit, LoessFit):
        options["order"] = order
        values = fit.derivative(query, **options)
    else:
        raise ValueError("Only a local fit has derivatives to draw. Leave order out.")
    levels = np.ravel(fit._loss.tau) if isinstance(fit._loss, Quantile) else np.zeros(1)
    is_fan = len(np.unique(levels)) == len(levels) > 1
    values = (
        np.reshape(values, (len(positions), -1)).T if is_fan else one_series(values, len(positions))
    )
    # Users' text must not be typeset as mathematics.
    ax, label = axes_or_new(ax), label and str(label).replace("$", r"\$")
    if not order:
        color = draw_points(ax, across, up, color)
    if is_fan:
        color = _draw_fan(ax, positions, values, levels, color, label)
    else:
        color = ax.plot(positions, values, color=color, lw=2, label=label or "fit")[0].get_color()
    if level is not None and not is_fan:
        weights = np.ones(len(values)) if kind == "prediction" else None
        lower, upper = map(np.ravel, fit.interval(query, level, kind, weights, **options))
        text = None if label else f"{100 * level:g}% {kind} band"
        ax.fill_between(positions, lower, upper, color=color, alpha=0.25, lw=0, label=text)
    if order:
        what = "slope" if order == 1 else f"derivative {order}"
        per = "" if across.unit.kind == "number" else ", by seconds"
        ax.axhline(0, color=MARK, linewidth=0.8)
        across.label(ax.xaxis)
        Column(f"{what} of {up.name}{per}", values).label(ax.yaxis)
    return ax


def window(
    fit: LoessFit, x: Any, y: Any, point: Any, *, offset: Any = None, ax: Axes | None = None
) -> Axes:
    """How one value of a LOESS on one predictor is made: the rows' weights, and their polynomial.

    x and y are the fit's own. The area of each dot shows its weight at the point.
    """
    if not isinstance(fit, LoessFit) or fit._schema.covariates is not None:
        raise ValueError("Only a local fit without covariates has a window to draw.")
    across, up, grid, query = _along_a_grid(fit, x, y, offset)
    if len(across.values) != len(fit._order):
        raise ValueError(f"The fit has {len(fit._order)} rows, and x must be those.")
    (centre,) = columns_of(
        read_like(point, "point", fit._schema)._replace(
            values=read_point(point, "point", fit._schema)
        ),
        "x",
        1,
    )
    weights, values = one_series(fit._weights_at(point), len(up.values)), fit.predict(query)
    shares = weights / (weights.max() or 1)
    inside = np.flatnonzero(shares > 0.001)
    inside = inside[:: len(inside) // 2000 + 1]

    ax = axes_or_new(ax)
    draw_points(ax, across, up, "#b4c0cd")
    ax.plot(grid.positions(), one_series(values, 256), color=DATA, lw=1.5, label="fit")
    sizes = shares[inside] * np.clip(2500 / (1 + len(inside)), 8, 70)
    ax.scatter(
        across.positions()[inside],
        up.positions()[inside],
        sizes,
        MARK,
        alpha=0.6,
        lw=0,
        label="weights",
    )
    near = across._replace(values=np.append(across.values[inside], centre.values)).grid(64)
    if isinstance(fit._sample.method.metric, Periodic):  # the polynomial is for one lap
        half = fit._sample.method.metric.periods[0] / 2
        near = near._replace(
            values=np.clip(near.values, centre.values - half, centre.values + half)
        )
    polynomial = fit.local(point).predict(as_query(fit, [near]))
    ax.plot(near.positions(), np.ravel(polynomial), color=FIT, lw=2, label="local polynomial")
    ax.plot(centre.positions(), np.ravel(fit.predict(point)), "o", color=FIT, mec="white", ms=9)
    return ax


def _is_near_data(across: np.ndarray, up: np.ndarray, resolution: int) -> np.ndarray:
    """(resolution, resolution): within twice the gap that nine in ten sites have to the next."""
    known = np.isfinite(across + up)
    sites = [(a[known] - a[known].min()) / (np.ptp(a[known]) or 1) for a in (across, up)]
    cells = np.unique(np.round(48 * sites[0]) + 1j * np.round(48 * sites[1])) / 48
    gaps = np.sort(np.abs(cells[:, None] - cells), axis=1)[:, min(1, len(cells) - 1)]
    side = np.linspace(0, 1, resolution)
    nearest = [np.abs((side + 1j * height)[:, None] - cells).min(axis=1) for height in side]
    return np.array(nearest) <= max(2 * np.quantile(gaps, 0.9), 1.5 / resolution)


def surface(
    fit: LinearFit | LoessFit,
    x: Any,
    *,
    stderr: bool = False,
    resolution: int = 64,
    mask: bool = True,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Filled contours of a fit on two predictors, or of its standard error, with a colour bar.

    x is (n, 2). Its points are drawn, and set the extent of a grid with `resolution` points a side.
    With `mask`, places far from all of them stay blank, and do not stretch the colour scale. A fit
    with `covariates` is drawn at one set of them.
    """
    if formula_of(fit) is not None:
        raise ValueError("A formula's fit has no two columns to draw. Use plot.diagnostics.")
    sites = columns_of(read_rows(fit, x)[0], "x", 2)
    across, up = (column.grid(resolution) for column in sites)
    mesh = np.meshgrid(across.values, up.values)
    query = as_query(fit, [Column(None, side.ravel()) for side in mesh])
    values = (fit.stderr if stderr else fit.predict)(query, offset=0, **at_covariates(covariates))
    heights = one_series(values, resolution**2).reshape(resolution, resolution)
    if mask:
        near = _is_near_data(sites[0].values, sites[1].values, resolution)
        heights = np.where(near, heights, np.nan)
    if [name for name in getattr(x, "columns", ()) if name in (across.name, up.name)][:1] == [
        up.name
    ]:
        across, up, heights = up, across, heights.T  # the frame's own first column goes across
        sites.reverse()
    ax = axes_or_new(ax)
    style: dict[str, Any] = {"levels": 16, "cmap": "magma_r" if stderr else "viridis"}
    finite, tick_format = heights[np.isfinite(heights)], None
    if stderr and finite.size and 0 < finite.min() < finite.max() / 3:
        # Errors soar at the edges, where even steps would spend all their colours.
        style |= {"levels": np.geomspace(finite.min(), finite.max(), 17), "norm": LogNorm()}
        tick_format = "%.3g"
    filled = ax.contourf(across.positions(), up.positions(), heights, **style)
    ax.contour(filled, colors="black", linewidths=0.3, linestyles="solid", alpha=0.4)
    label = "standard error" if stderr else "fitted value"
    ax.figure.colorbar(filled, ax=ax, label=label, format=tick_format).minorticks_off()
    shown = [column.positions()[:: len(column.values) // 5000 + 1] for column in sites]
    size = float(np.clip(30 / len(shown[0]) ** 0.4, 1, 4))
    ax.plot(*shown, "o", color="black", ms=size, mew=0, alpha=0.5, label="data")
    across.label(ax.xaxis)
    up.label(ax.yaxis)
    return ax
