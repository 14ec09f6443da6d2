"""STL (Cleveland et al., 1990), and MSTL (Bandara et al., 2021) for several periods."""

from typing import Any, NamedTuple

from jaxreg._frontend import ordering
from jaxreg._frontend.loess.robustness import bisquare, residual_sizes
from jaxreg._frontend.placement import AnyArray, namespace
from jaxreg._frontend.stl import smooths
from jaxreg._frontend.stl.settings import Season, Settings
from jaxreg._frontend.stl.smooths import Series
from jaxreg._numerics import tiles
from jaxreg._numerics.loops import repeat


class Components(NamedTuple):
    """(rows, series) each."""

    trend: AnyArray
    seasonal: Any  # a tuple of them, for several periods
    robust: AnyArray | None  # the weights that they were made with


def _inner_passes(data: Series, trend: AnyArray, season: Season, passes: int) -> Components:
    period = season.period

    def improve(last: Components) -> Components:
        detrended = data._replace(y=data.y - last.trend)
        cycles = smooths.smooth_subseries(
            detrended, period, season.seasonal_window, season.seasonal_degree
        )
        # What the cycles have in common over a whole period is trend, and is taken out again.
        level = Series(smooths.moving_averages(cycles, period), data.observed, None)
        seasonal = cycles[period:-period] - smooths.smooth(level, season.low_pass_window)
        trend = smooths.smooth(data._replace(y=data.y - seasonal), season.trend_window)
        return Components(trend, seasonal, None)

    return repeat(improve, Components(trend, data.y, None), passes)


def _averaged_by_phase(seasonal: AnyArray, period: int) -> AnyArray:
    xp, rows, cycles = namespace(seasonal), len(seasonal), tiles.ceil_div(len(seasonal), period)
    total, count = (
        smooths.by_cycle(a, period, cycles).sum(axis=0) for a in (seasonal, xp.ones_like(seasonal))
    )
    return xp.tile(total / count, (cycles, 1))[:rows]


def _of_one_period(
    data: Series, rounded_at: AnyArray, season: Season, settings: Settings
) -> Components:
    xp = namespace(data.y)
    used = xp.ones_like(data.y[:, :1], bool) if data.observed is None else data.observed

    def fitted(trend: AnyArray, robust: AnyArray | None) -> Components:
        found = _inner_passes(data._replace(robust=robust), trend, season, settings.inner_iters)
        return found._replace(robust=robust)

    def reweighted(last: Components) -> Components:
        sizes = residual_sizes(data.y, rounded_at, (last.trend + last.seasonal)[:, None])
        robust = bisquare(sizes, ordering.median(sizes, used), last.robust)
        return fitted(last.trend, xp.asarray(robust))

    zeros = xp.zeros_like(data.y)
    if settings.outer_iters:
        # With no residuals, the first round has weights of 1, and is the same program as the rest.
        start = Components(zeros, data.y, zeros + 1)
        found = repeat(reweighted, start, settings.outer_iters + 1)
    else:
        found = fitted(zeros, None)
    if season.periodic:
        return found._replace(seasonal=_averaged_by_phase(found.seasonal, season.period))
    return found


def decompose(data: Series, rounded_at: AnyArray, settings: Settings) -> Components:
    """Each period in turn, from the shortest, gets an STL of what the others leave."""
    seasons = settings.seasons
    if len(seasons) == 1:
        found = _of_one_period(data, rounded_at, seasons[0], settings)
        return found._replace(seasonal=(found.seasonal,))

    def sweep(last: Components) -> Components:
        each = list(last.seasonal)
        for k in sorted(range(len(seasons)), key=seasons.__getitem__):
            rest = data._replace(y=data.y - sum(each[:k] + each[k + 1 :]))
            found = _of_one_period(rest, rounded_at, seasons[k], settings)
            each[k] = found.seasonal
        return found._replace(seasonal=tuple(each))

    zeros = 0 * data.y
    start = Components(zeros, (zeros,) * len(seasons), zeros if settings.outer_iters else None)
    return repeat(sweep, start, settings.sweeps)
