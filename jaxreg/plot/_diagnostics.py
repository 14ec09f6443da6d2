"""Residuals, influence, and the scores of a selection."""

import warnings
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from jaxreg import FitWarning, LinearFit, LoessFit, fit_loess
from jaxreg._frontend.reading import read
from jaxreg.plot._common import (
    DATA,
    FIT,
    MARK,
    Column,
    at_covariates,
    axes_or_new,
    columns_of,
    draw_points,
    fit_scale,
    formula_of,
    one_series,
    panels_or_new,
    read_with_offset,
)


def residuals(
    fit: LinearFit | LoessFit,
    x: Any,
    y: Any = None,
    *,
    covariates: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Residuals against fitted values, for x of (n,) or (n, p) and y of (n,); or a frame."""
    x, y, offset = read_with_offset(fit, x, y, offset)
    (observed,) = columns_of(y, "y", 1)
    fitted = one_series(fit.predict(x, offset=offset, **at_covariates(covariates)), len(x.values))
    ax = axes_or_new(ax)
    draw_points(
        ax,
        Column(f"fitted {observed.name}", fitted),
        Column("residual", observed.seconds() - fitted),
    )
    ax.axhline(0, color=FIT, linewidth=1.5)
    return ax


def selection(fit: LinearFit | LoessFit, *, ax: Axes | None = None) -> Axes:
    """The score of each candidate, with the best marked. A cross on top is one with no score."""
    found = fit.selection
    if found is None:
        raise ValueError('Nothing was selected. Fit with "auto" or a Select for a setting.')
    name = "degree" if isinstance(fit, LinearFit) else "bandwidth" if fit.span is None else "span"
    scores = one_series(found.scores, len(found.candidates))
    candidates, *others = columns_of(read(found.candidates, name), name)
    positions = candidates.positions()
    misses = np.abs(np.reshape(found.candidates, (len(scores), -1)) - np.ravel(found.best))
    chosen = [np.argmin(misses.sum(axis=1))]
    if others:
        candidates = candidates._replace(name="bandwidth of the first predictor")
    order, scored = np.argsort(positions), np.isfinite(scores)

    ax = axes_or_new(ax)
    ax.plot(positions[order], scores[order], "o-", color=DATA, markersize=4, label="score")
    ax.plot(positions[chosen], scores[chosen], "o", color=FIT, markersize=9, label="best")
    if not scored.all():
        top = np.full(np.sum(~scored), 0.97)
        ax.plot(positions[~scored], top, "x", color=MARK, transform=ax.get_xaxis_transform())
    fit_scale(ax, scores)
    if name == "degree":
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    elif positions.max() > 10 * positions.min():
        ax.set_xscale("log")
        if name == "span":
            ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            ax.xaxis.set_major_formatter("{x:g}")
    candidates.label(ax.xaxis)
    ax.set_ylabel("score (lower is better)")
    return ax


def _draw_trend(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """R's `lowess`, across the points."""
    if len(np.unique(x)) > 8:
        grid = np.linspace(x.min(), x.max(), 100)
        # Tied x may leave a window short of a slope, which is no fault of the fit in question.
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            trend = fit_loess(x, y, span=2 / 3, degree=1, robust_iters=3).predict(grid)
        ax.plot(grid, trend, color=FIT, linewidth=1.5)


def _draw_cooks_contours(ax: Axes, terms: float) -> None:
    (_, most), limits = ax.get_xlim(), ax.get_ylim()
    leverage = np.linspace(0, min(most, 1), 200)[1:]
    for distance, style in (0.5, "--"), (1, ":"):
        residual = np.sqrt(distance * terms * (1 - leverage) / leverage)
        if residual.min() < np.abs(limits).max():
            ax.plot(
                leverage, residual, style, color=MARK, lw=0.8, label=f"Cook's distance {distance}"
            )
            ax.plot(leverage, -residual, style, color=MARK, lw=0.8)
    ax.set(xlim=(0, most), ylim=limits)
    if ax.get_legend_handles_labels()[1]:
        ax.legend(fontsize="small", frameon=False)


def diagnostics(
    fit: LinearFit,
    x: Any,
    y: Any = None,
    weights: Any = None,
    *,
    offset: Any = None,
    ax: Any = None,
) -> list[Axes]:
    """R's four panels for a linear fit, from the arguments of its `influence`.

    Each marks its three most extreme rows by their position, from 0. `ax` is four axes.
    """
    if not isinstance(fit, LinearFit):
        raise TypeError("These panels are for a linear fit. For a LOESS, use plot.residuals.")
    if (formula := formula_of(fit)) is not None:
        x, y, weights, offset = formula.build_data(x, y, weights, offset)
    found = fit.influence(x, y, weights, offset=offset)
    rows = np.flatnonzero(np.isfinite(one_series(found.standardized, len(found.leverage))))
    fitted, residual, standardized, leverage, cooks = (
        np.ravel(a)[rows].astype(float)
        for a in (
            fit.predict(x, offset=offset),
            found.residuals,
            found.standardized,
            found.leverage,
            found.cooks_distance,
        )
    )
    shares = (standardized.argsort().argsort() + 0.5) / len(rows)
    normal = np.fromiter(map(NormalDist().inv_cdf, shares.tolist()), float)
    by_fit, scaled = Column("fitted value", fitted), Column("standardized residual", standardized)
    contents = {
        "Residuals against fit": (by_fit, Column("residual", residual), residual),
        "Normal quantiles": (Column("normal quantile", normal), scaled, standardized),
        "Scale against fit": (
            by_fit,
            Column("√|standardized residual|", abs(standardized) ** 0.5),
            standardized,
        ),
        "Residuals against leverage": (Column("leverage", leverage), scaled, cooks),
    }
    panels = panels_or_new(ax, (2, 2), (8.5, 6.5))
    for panel, (title, (across, up, extremity)) in zip(panels, contents.items(), strict=True):
        draw_points(panel, across, up)
        panel.set_title(title)
        panel.margins(0.08)
        for k, side in zip(np.argsort(np.abs(extremity))[-3:], (1, -1, 1), strict=False):
            # On alternate sides, since extreme rows are often close together.
            style: dict[str, Any] = {
                "ha": "left" if side < 0 else "right",
                "va": "center",
                "size": "small",
            }
            place, gap = (across.values[k], up.values[k]), (-4 * side, 0)
            panel.annotate(str(rows[k]), place, gap, textcoords="offset points", **style)
        if across.values is not normal:
            _draw_trend(panel, across.values, up.values)
    for panel in panels[0], panels[3]:
        panel.axhline(0, color=MARK, linewidth=0.6)
    quartiles = zip(*(np.quantile(a, [0.25, 0.75]) for a in (normal, standardized)), strict=True)
    panels[1].axline(*quartiles, color=FIT, linewidth=1.5)
    if fit._loss is None:  # a likelihood's distance is not a function of these two
        _draw_cooks_contours(panels[3], leverage.sum())
    return panels
