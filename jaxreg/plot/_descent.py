"""The course of a gradient descent."""

from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from jaxreg import LinearFit, reference
from jaxreg.plot._common import (
    DATA,
    FIT,
    MARK,
    Column,
    axes_or_new,
    columns_of,
    fit_scale,
    one_series,
    read_rows,
)


def _costs_by_step(fit: LinearFit) -> np.ndarray:
    """(steps + 1,), without the repeats that fill up a traced fit's history."""
    costs = getattr(fit, "history", None)
    if costs is None:
        raise ValueError(
            "This fit has no descent to draw. Fit with solver=GradientDescent(), and for LOESS "
            "take one query's descent with fit.local(point)."
        )
    return one_series(costs, len(costs))[: np.asarray(fit.steps).item() + 1]


def history(fit: LinearFit, *, ax: Axes | None = None) -> Axes:
    """The cost after each step of a descent. Calls on the same axes take different colours."""
    costs = _costs_by_step(fit)
    ax = axes_or_new(ax)
    ax.plot(costs, marker="o" if len(costs) <= 50 else "", markersize=4)
    fit_scale(ax, costs)
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set(xlabel="step", ylabel="cost")
    return ax


def path(
    fit: LinearFit,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    ridge: float = 0.0,
    terms: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """A descent's path over the contours of its cost, with a star at their lowest point.

    x, y, weights and ridge are those of the fit. `terms` are the two entries of theta to show; the
    contours are of the least cost that the other entries allow.
    """
    costs = _costs_by_step(fit)
    if fit._loss is not None or fit._schema.has_offset:
        raise ValueError("The contours are of squared error without an offset. Use plot.history.")
    steps = np.asarray(fit.path, float)[: len(costs)].reshape(len(costs), -1)
    count, slopes, shown = steps.shape[1], len(fit.coef), list(terms)
    if len(shown) != 2 or len(set(shown) & set(range(count))) != 2:
        raise ValueError(f"terms must be two different indices of theta's {count}, not {terms}.")
    x, y, weights = read_rows(fit, x, y=y, weights=np.ones(len(y)) if weights is None else weights)
    columns = columns_of(x, "x")
    if len(columns) == 1 and slopes > 1:
        name, values = columns[0].name, columns[0].seconds()
        columns += [Column(f"{name}^{k}", values**k) for k in range(2, slopes + 1)]
    intercept = count > slopes
    lowest, curvature = _bowl(columns, y, weights, intercept, ridge, shown)

    # A diverging descent soon dwarfs the bowl, so only its first steps are drawn.
    steps = steps[(costs <= 100 * costs[0]) | (np.arange(len(costs)) < 2)][:, shown]
    corners = np.vstack([steps, lowest])
    margin = 0.25 * np.where(np.ptp(corners, axis=0) > 0, np.ptp(corners, axis=0), 1)
    sides = np.linspace(corners.min(axis=0) - margin, corners.max(axis=0) + margin, 300).T
    offsets = np.stack(np.meshgrid(*sides), axis=-1) - lowest
    excess = np.sum(offsets @ curvature * offsets, axis=-1) / 2

    ax = axes_or_new(ax)
    levels = excess.max() * np.linspace(0.1, 1, 16) ** 4
    ax.contour(*sides, excess, levels, colors=DATA, linewidths=0.7, alpha=0.7)
    ax.plot(*steps.T, "o-", color=FIT, markersize=3, linewidth=1.2, label="descent")
    ax.plot(*steps[0], "o", color=FIT, markerfacecolor="white", markersize=7, label="start")
    ax.plot(*lowest, "*", color=MARK, markersize=12, label="minimum")
    names = ["intercept"] * intercept + [f"coefficient of {column.name}" for column in columns]
    for axis, term in zip((ax.xaxis, ax.yaxis), shown, strict=True):
        axis.set_label_text(names[term], parse_math=False)
    return ax


def _bowl(
    columns: list[Column], y: Any, weights: Any, intercept: bool, ridge: float, shown: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The cost's lowest point (2,) and Hessian (2, 2) in two terms, the others at their best."""
    design = np.column_stack([column.seconds() for column in columns])
    y, weights = columns_of(y, "y", 1)[0].seconds(), columns_of(weights, "weights", 1)[0].seconds()
    weights = np.where(np.isnan(design.sum(axis=1) + y + weights), 0, weights)
    settings: dict[str, Any] = {"weights": weights, "intercept": intercept, "ridge": ridge}
    theta = reference.fit_linear(design, y, **settings)
    hessian = reference.squared_error_hessian(theta, design, y, **settings)
    others = [term for term in range(len(theta)) if term not in shown]
    coupling = hessian[np.ix_(others, shown)]
    relief = coupling.T @ np.linalg.pinv(hessian[np.ix_(others, others)]) @ coupling
    return theta[shown], hessian[np.ix_(shown, shown)] - relief
