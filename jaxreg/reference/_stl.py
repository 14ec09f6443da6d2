"""STL and MSTL, one weighted line at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.reference._loess import bisquare_weights, polynomial_operator
from jaxreg.reference._rows import Floats, floats


class Components(NamedTuple):
    """``(n,)`` each; ``seasonal`` is ``(n, periods)`` for a list of periods."""

    trend: Floats
    seasonal: Floats
    remainder: Floats
    robust_weights: Floats


def _smooth(y: Floats, robustness: Floats, window: int, degree: int, beyond: int = 0) -> Floats:
    """The fit at each row, and at ``beyond`` (0 or 1) past each end. y is NaN at gaps."""
    rows = np.flatnonzero(~np.isnan(y))
    terms: Any = [(), (0,)][: degree + 1]

    def at(point: int) -> float:
        distances = np.abs(rows - point)
        radius = np.sort(distances)[min(window, len(rows)) - 1] + max(window - len(rows), 0) // 2
        closeness = np.clip(1 - (distances / radius) ** 3, 0, 1) ** 3
        weights = closeness * robustness[rows]
        if not weights.any():
            if not 0 <= point < len(y):
                return at(min(max(point, 0), len(y) - 1))
            if point in rows:
                return float(y[point])
            weights = closeness
        near = rows[weights > 0]
        x, own = floats(near[:, None]), floats([point])
        return float(polynomial_operator(x, weights[weights > 0], own, terms, [()])[0] @ y[near])

    return np.array([at(point) for point in range(-beyond, len(y) + beyond)])


def _odd(least: float) -> int:
    return math.ceil(least) // 2 * 2 + 1


def _one_period(y: Floats, period: int, own: Sequence[Any], inner: int, outer: int) -> Components:
    (window, trend_window, low_pass_window, degree), n = own, len(y)
    periodic, gaps = window == "periodic", np.where(np.isnan(y), np.nan, 0)
    if periodic:
        window, degree = 10 * n + 1, 0
    trend_window = trend_window or _odd(1.5 * period / (1 - 1.5 / window))
    average = np.convolve(np.convolve(np.ones(period), np.ones(period)), np.ones(3))
    trend, seasonal, robustness = np.zeros(n), y, np.ones(n)
    for _ in range(outer + 1):
        sizes = np.abs(y - trend - seasonal)
        if np.nanmedian(sizes) > 1e-12 * np.nanmax(np.abs(y)):
            robustness = bisquare_weights(sizes / (6 * np.nanmedian(sizes)))
        for _ in range(inner):
            cycles = np.empty(n + 2 * period)
            for phase in range(period):
                own_rows = (y - trend)[phase::period], robustness[phase::period]
                cycles[phase::period] = _smooth(*own_rows, window, degree, beyond=1)
            level = np.convolve(cycles, average / average.sum(), "valid") + gaps
            level = _smooth(level, np.ones(n), low_pass_window or _odd(period + 1), 1)
            seasonal = cycles[period:-period] - level
            trend = _smooth(y - seasonal, robustness, trend_window, 1)
    if periodic:
        phases = np.arange(n) % period
        seasonal = (np.bincount(phases, seasonal) / np.bincount(phases))[phases]
    return Components(trend, seasonal, y - trend - seasonal, np.nan_to_num(robustness + gaps))


def _mask_far_rows(component: Floats, y: Floats, period: int) -> Floats:
    """NaN beyond one ``period`` from y's values, or beyond two between its first and last."""
    observed_rows = np.flatnonzero(~np.isnan(y))
    masked = component.copy()
    for row in np.flatnonzero(np.isnan(y)):
        is_interior = observed_rows[0] < row < observed_rows[-1]
        if np.abs(observed_rows - row).min() > (2 * period if is_interior else period):
            masked[row] = np.nan
    return masked


def stl(
    y: ArrayLike,
    period: Any,
    *,
    seasonal_window: Any = None,
    trend_window: Any = None,
    low_pass_window: Any = None,
    seasonal_degree: Any = 1,
    robust: bool = False,
    inner_iters: int | None = None,
    outer_iters: int | None = None,
    iterate: int = 2,
) -> Components:
    """`jaxreg.fit_stl` for one series ``(n,)``, whose NaN are gaps. It takes O(n²) time."""
    y, periods = floats(y), np.atleast_1d(period)
    inner = inner_iters or (2 if robust else 5)
    outer = 15 * robust if outer_iters is None else outer_iters
    given = seasonal_window, trend_window, low_pass_window, seasonal_degree
    seasonal = np.zeros((len(y), len(periods)))
    for _ in range(iterate if len(periods) > 1 else 1):
        for rank, k in enumerate(np.argsort(periods)):
            own = [each[k] if np.ndim(each) else each for each in given]
            own[0] = own[0] or (11 + 4 * rank if np.ndim(period) else 7)
            rest = y - np.delete(seasonal, k, axis=1).sum(axis=1)
            found = _one_period(rest, int(periods[k]), own, inner, outer)
            seasonal[:, k] = found.seasonal
    for k, each in enumerate(periods):
        seasonal[:, k] = _mask_far_rows(seasonal[:, k], y, each)
    trend = _mask_far_rows(found.trend, y, periods.max())
    return found._replace(trend=trend, seasonal=seasonal if np.ndim(period) else seasonal[:, 0])
