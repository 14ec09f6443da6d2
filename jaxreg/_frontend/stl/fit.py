"""`fit_stl`."""

import math
from dataclasses import field
from typing import Any

import numpy as np
from jax import Array

from jaxreg._frontend import checks, report, sharding
from jaxreg._frontend.labels import Axis
from jaxreg._frontend.loess.prepare import all_finite
from jaxreg._frontend.placement import (
    AnyArray,
    Placement,
    fetch,
    namespace,
)
from jaxreg._frontend.reading import Form, read_numbers
from jaxreg._frontend.stl import routes, time_index
from jaxreg._frontend.stl.settings import is_list, read_settings
from jaxreg._numerics.arrays import STATIC, pytree
from jaxreg._optim.status import Status

_MOST_IN_FLOAT32 = 2**23  # rows, whose numbers must be exact
_REMEDIES = {
    Status.NO_DATA: "some phase of the period has no value in any cycle, so the results are NaN"
}


@pytree
class Decomposition:
    """y = trend + seasonal + remainder: an immutable pytree of arrays of y's shape."""

    trend: Array
    seasonal: Array  # with a last axis of periods, if those were a list
    remainder: Array  # NaN where y is missing
    robust_weights: Array  # those of the last pass, or ones; zero where y is missing
    status: Array  # the `Status` code of each series
    period: int | tuple[int, ...] = field(metadata=STATIC)

    def __repr__(self) -> str:
        shape, status = getattr(self.trend, "shape", None), report.status_text(self.status)
        return f"Decomposition(shape={shape}, period={self.period}, {status})"


def _require_time_first(axes: tuple[Axis, ...]) -> None:
    dated = [
        axis.dimension == "time" or getattr(getattr(axis.labels, "dtype", None), "kind", "") == "M"
        for axis in axes
    ]
    if any(dated) and not dated[0] and (name := axes[dated.index(True)].dimension):
        raise ValueError(f"y needs time as its first dimension. Use .transpose({name!r}, ...).")


def _describe_unfilled_rows(results: routes.Results) -> list[str]:
    """Return a warning message if series with status OK have NaN components."""
    is_nan = namespace(results.seasonal).isnan(results.seasonal).any(axis=(0, 1))
    series_count = int(fetch((is_nan & (results.status == 0)).sum()))
    if not series_count:
        return []
    return [
        f"In {series_count:,} of {len(is_nan):,} series, trend or seasonal is NaN at rows more "
        "than one period outside the series' record, or more than two periods from both ends of "
        "a run of missing values. Trim y to the rows that have data."
    ]


def _report(results: routes.Results, y: AnyArray, *, is_alone: bool, has_missing: bool) -> None:
    """One cell's missing phase must not cost a whole cube its answer."""
    counts = report.count_statuses(results.status)
    if is_alone and counts[Status.NO_DATA] and not np.isnan(fetch(y)).all():
        raise ValueError(
            "Some phase of the period is missing in every cycle, so its seasonal value is "
            "unknown. Fill in one of its values, or drop that phase and shorten the period."
        )
    messages = report.describe(counts, "series", _REMEDIES)
    report.warn(messages + _describe_unfilled_rows(results) if has_missing else messages)


def _with_series(values: AnyArray, series: tuple[int, ...]) -> AnyArray:
    """With the last axis in the caller's shape."""
    leading = [(size,) for size in values.shape[:-1]]
    return sharding.regroup(values, [1] * values.ndim, [*leading, series])


def fit_stl(
    y: Any,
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
    missing: str = "raise",
) -> Decomposition:
    """Split evenly spaced series into a trend, a seasonal part and a remainder, by LOESS.

    Defaults are those of statsmodels' `STL` and `MSTL`. Windows are odd numbers of points; with a
    list of periods, each may be a list too.

    Args:
        y: (n, *series), with time along the first axis and at least two whole cycles. A time
            index must be sorted and evenly spaced.
        period: The rows in one cycle, or a list of several periods.
        seasonal_window: In cycles: 7 if None, or 11, 15, … from the shortest of a list of periods.
            "periodic" makes every cycle the same.
        trend_window: In rows; if None, at least 1.5·period / (1 − 1.5 / seasonal_window).
        low_pass_window: In rows; if None, the first odd number above the period.
        seasonal_degree: 1 or 0, for the smooth over the cycles.
        robust: Whether outliers lose their weight. It sets the defaults of the next two.
        inner_iters: Passes for each set of weights: 5 if None, or 2 if robust.
        outer_iters: Reweightings: none if None, or 15 if robust.
        iterate: Sweeps over a list of periods.
        missing: "raise", or "drop" to smooth the nearest values that each series has.

    Returns:
        A `Decomposition`. A series with no value at some phase is NaN, with status `NO_DATA`.
        A component is NaN more than one period outside its series' record, and more than two
        periods from both ends of a run of missing values. The trend takes the longest period.
    """
    drop, given = checks.drops_missing(missing), read_numbers(y, "y", Form())
    if not given.values.ndim or 0 in given.values.shape[1:]:
        raise ValueError(f"y has shape {given.values.shape}. Give it shape (n,) or (n, *series).")
    _require_time_first(given.axes)
    rows, *series = given.values.shape
    place = Placement.of([given.values])
    most = _MOST_IN_FLOAT32 if place.dtype == np.float32 else checks.MAX_ROWS
    checks.limit(rows, most, f"rows in {place.dtype}", "Use float64, or decompose it in parts.")
    settings = read_settings(
        rows,
        period,
        robust,
        inner_iters,
        outer_iters,
        iterate,
        seasonal_window=seasonal_window,
        trend_window=trend_window,
        low_pass_window=low_pass_window,
        seasonal_degree=seasonal_degree,
    )
    periods = tuple(season.period for season in settings.seasons)
    if given.axes:
        time_index.require_even_spacing(given.axes[0], periods)
    with place.scope():
        flat = (rows,), (math.prod(series),)
        y = sharding.regroup(place.admit(given.values), (1, len(series)), flat)
        y = y.astype(place.dtype) if y.dtype == bool else y
        has_missing = not place.traced and not all_finite(y)
        if has_missing:
            checks.raise_on_bad_values({"y": y}, None, missing)
        found = routes.run(y, settings, drop, place)
        if not place.traced:
            _report(found, y, is_alone=not series, has_missing=has_missing)
        epochs = np.array([unit.epoch for unit in given.units], place.dtype)
        found = found._replace(trend=found.trend + epochs[None]) if epochs.any() else found
        parts = routes.Results._make(_with_series(part, tuple(series)) for part in found)
        several, seasonal = is_list(period), parts.seasonal
        seasonal = namespace(seasonal).moveaxis(seasonal, 0, -1) if several else seasonal[0]
        members = parts._asdict() | {"seasonal": seasonal}
        return place.deliver(Decomposition(**members, period=periods if several else periods[0]))
