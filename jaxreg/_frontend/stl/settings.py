"""STL's windows and passes: their defaults, which are statsmodels', and their checks."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxreg._frontend import checks

_MOST_PASSES = 1000
_WIDEST = 2**40


class Season(NamedTuple):
    """One period, and the windows of its three smooths, in rows."""

    period: int
    seasonal_window: int
    trend_window: int
    low_pass_window: int
    seasonal_degree: int
    periodic: bool  # whether every cycle is the same


class Settings(NamedTuple):
    seasons: tuple[Season, ...]  # in the caller's order
    inner_iters: int
    outer_iters: int
    sweeps: int


def is_list(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str)


def _for_each_period(value: Any, name: str, count: int) -> list[Any]:
    if not is_list(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"{name} has {len(value)} entries for {count} period(s). Give one, or one for each."
        )
    return list(value)


def _window(value: Any, name: str, default: float) -> int:
    if value is None:
        return math.ceil(default) | 1
    window = checks.whole(value, name, 3, _WIDEST)
    if window % 2 == 0:
        raise ValueError(
            f"{name} must be odd, so that it is centred, not {window}. Use {window + 1}."
        )
    return window


def _season(period: int, rank: int | None, rows: int, given: dict[str, Any]) -> Season:
    """`rank` is the period's place among several, from the shortest."""
    window, degree = given["seasonal_window"], given["seasonal_degree"]
    degree, periodic = checks.whole(degree, "seasonal_degree", 0, 1), isinstance(window, str)
    if periodic and window != "periodic":
        raise ValueError(f"seasonal_window must be an odd integer or 'periodic', not {window!r}.")
    if periodic:
        window, degree = 10 * rows + 1, 0
    seasonal = _window(window, "seasonal_window", 7 if rank is None else 11 + 4 * rank)
    trend = _window(given["trend_window"], "trend_window", 1.5 * period / (1 - 1.5 / seasonal))
    low_pass = _window(given["low_pass_window"], "low_pass_window", period + 1)
    return Season(period, seasonal, trend, low_pass, degree, periodic)


def read_settings(
    rows: int, period: Any, robust: Any, inner: Any, outer: Any, iterate: Any, **own: Any
) -> Settings:
    """`own` are the settings that may differ by period."""
    several = is_list(period)
    given = period if several else [period]
    periods = [checks.whole(each, "period (in rows)", 2, checks.MAX_ROWS) for each in given]
    if not periods or len(set(periods)) < len(periods):
        raise ValueError(f"period must be one or more different numbers of rows, not {periods}.")
    if rows < 2 * max(periods):
        raise ValueError(
            f"y has {rows} rows, but a period of {max(periods)} needs two whole cycles, or "
            f"{2 * max(periods)}. Use a longer series, with time along its first axis."
        )
    lists = {name: _for_each_period(value, name, len(periods)) for name, value in own.items()}
    seasons = tuple(
        _season(
            each,
            sorted(periods).index(each) if several else None,
            rows,
            {name: values[k] for name, values in lists.items()},
        )
        for k, each in enumerate(periods)
    )
    usual_inner, usual_outer = (2, 15) if checks.flag(robust, "robust") else (5, 0)
    sweeps = checks.whole(iterate, "iterate", 1, _MOST_PASSES)
    return Settings(
        seasons,
        checks.whole(usual_inner if inner is None else inner, "inner_iters", 1, _MOST_PASSES),
        checks.whole(usual_outer if outer is None else outer, "outer_iters", 0, _MOST_PASSES),
        sweeps if len(seasons) > 1 else 1,
    )
