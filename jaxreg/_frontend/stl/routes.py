"""STL of the caller's series: their units and gaps, and where and in what pieces it runs."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, P

from jaxreg._frontend import report, scaling, sharding
from jaxreg._frontend.loess.prepare import all_finite, centred_y
from jaxreg._frontend.placement import (
    AnyArray,
    Placement,
    beside,
    fetch,
    in_parallel,
    is_traced,
    namespace,
)
from jaxreg._frontend.stl import passes, smooths
from jaxreg._frontend.stl.passes import Components
from jaxreg._frontend.stl.settings import Settings
from jaxreg._numerics import tiles
from jaxreg._numerics.programs import program
from jaxreg._optim.status import Status


class Results(NamedTuple):
    """The series run along the last axis of each."""

    trend: AnyArray
    seasonal: AnyArray  # (periods, n, series)
    remainder: AnyArray
    robust_weights: AnyArray
    status: AnyArray


def _has_every_phase(observed: AnyArray, settings: Settings) -> AnyArray:
    """(series,)"""
    periods = [season.period for season in settings.seasons]
    cycles = [smooths.by_cycle(observed, p, tiles.ceil_div(len(observed), p)) for p in periods]
    return namespace(observed).stack([a.any(axis=0).all(axis=0) for a in cycles]).all(axis=0)


def _measure_gap_distances(observed: AnyArray) -> AnyArray:
    """(n, series): rows to the nearest `observed` row; half of that between two such rows."""
    xp = namespace(observed)
    row_count = len(observed)
    rows = xp.arange(row_count, dtype="int32")[:, None]
    cumulative_max: Any = np.maximum.accumulate if xp is np else partial(jax.lax.cummax, axis=0)

    def count_rows_since(mask: AnyArray) -> AnyArray:
        return rows - cumulative_max(xp.where(mask, rows, -row_count))

    since_previous = count_rows_since(observed)
    until_next = count_rows_since(observed[::-1])[::-1]
    distances = xp.minimum(since_previous, until_next)
    is_interior = xp.maximum(since_previous, until_next) < row_count
    return xp.where(is_interior, (distances + 1) // 2, distances)


def _decomposed(
    y: AnyArray, settings: Settings, drop: bool, dtype: np.dtype, operator: Components | None = None
) -> Results:
    """For y (n, series), as the caller gave it."""
    xp, finite = namespace(y), None
    status = xp.zeros(y.shape[1], "int32")
    if not all_finite(y):
        finite = xp.isfinite(y)
        invalid = xp.any(xp.isinf(y) if drop else ~finite, axis=0)
        status = xp.where(_has_every_phase(finite, settings), status, int(Status.NO_DATA))
        status = xp.where(invalid, int(Status.INVALID), status)
        y = xp.where(finite, y, 0)
    y, origin, exponent = centred_y(y, finite, dtype, raw=False)
    observed = None
    if finite is not None:
        # A series with no fit counts as complete, so that it does not slow the others.
        y, observed = xp.where(finite, y, 0), finite | (status != 0)[None]
        observed = observed if drop and (is_traced(y) or not observed.all()) else None
    rounded_at = scaling.ldexp(origin, -exponent)
    if operator is not None and observed is None:
        trend, each, robust = jax.tree.map(lambda matrix: matrix @ y, operator)
    else:
        data = smooths.Series(y, observed, None)
        trend, each, robust = passes.decompose(data, rounded_at, settings)
    remainder = y - trend - sum(each[1:], each[0])
    robust = xp.ones_like(y) if robust is None else robust
    trend, seasonal, remainder = (
        scaling.ldexp(a, exponent) for a in (trend + rounded_at[None], xp.stack(each), remainder)
    )
    if finite is not None:
        fitted = (status == 0)[None]
        trend, seasonal = xp.where(fitted, trend, np.nan), xp.where(fitted[None], seasonal, np.nan)
        remainder = xp.where(fitted & finite, remainder, np.nan)
        robust = xp.where(fitted & finite, robust, 0)
    if observed is not None:
        # Each smooth extrapolates a line, whose error grows without bound away from the data.
        distances = _measure_gap_distances(observed)
        periods = np.array([season.period for season in settings.seasons], np.int32)
        trend = xp.where(distances <= periods.max(), trend, np.nan)
        seasonal = xp.where(distances[None] <= periods[:, None, None], seasonal, np.nan)
    return Results(trend, seasonal, remainder, robust, status)


@program("settings", "drop", "dtype", "spread", effort="usual")
def _as_one_program(
    y: Array, settings: Settings, drop: bool, dtype: np.dtype, spread: sharding.ShardedAxis | None
) -> Results:
    """On a mesh, each device takes its own series, and nothing passes between them."""
    if spread is None:
        return _decomposed(y, settings, drop, dtype)
    specs = Results(*(P(*[None] * (ndim - 1), spread.axes or None) for ndim in (2, 3, 2, 2, 1)))
    return spread.map(lambda own: _decomposed(own, settings, drop, dtype), (specs.trend,), specs)(y)  # type: ignore[no-any-return]


def _operator(shape: tuple[int, ...], settings: Settings, dtype: np.dtype) -> Components | None:
    """Without robustness, STL is linear. Its matrices (n, n) serve many short series sooner."""
    rows, count = shape
    passes_made = settings.inner_iters * settings.sweeps * len(settings.seasons)
    # A pass takes about as long as a product with 300 rows, and the identity is `rows` more series.
    if settings.outer_iters or count < 4 * rows or rows > min(300 * passes_made, 2048):
        return None
    found = _in_pieces(np.eye(rows, dtype=dtype), settings, False, dtype)
    return Components(found.trend, tuple(found.seasonal), None)


def _in_pieces(y: np.ndarray, settings: Settings, drop: bool, dtype: np.dtype) -> Results:
    """A few series at a time take all their passes, and so stay in cache."""
    rows, count = y.shape
    width = tiles.power_of_two_below(max(tiles.sizes().values // rows, 8))
    if count <= width:
        return _decomposed(y, settings, drop, dtype)
    operator = _operator(y.shape, settings, dtype)
    shapes = (rows,), (len(settings.seasons), rows), (rows,), (rows,)
    found = Results._make(
        [*(np.empty((*s, count), dtype) for s in shapes), np.empty(count, np.int32)]
    )

    def piece(chosen: np.ndarray) -> None:
        run = chosen[-1] - chosen[0] == len(chosen) - 1
        columns = slice(chosen[0], chosen[-1] + 1) if run else chosen
        own = np.ascontiguousarray(y[:, columns])
        if len(chosen) < width:
            own = np.pad(own, [(0, 0), (0, width - len(chosen))], "edge")
        parts = _decomposed(own, settings, drop, dtype, operator)
        for whole, part in zip(found, parts, strict=True):
            whole[..., columns] = part[..., : len(chosen)]

    # Series with gaps take longer, and keep to themselves.
    missing = np.isnan(y).sum(axis=0) if drop else np.zeros(count)
    gaps = (missing > 0) & (missing < rows)
    groups = np.flatnonzero(~gaps), np.flatnonzero(gaps)
    pieces = [group[at : at + width] for group in groups for at in range(0, len(group), width)]
    list(report.with_progress(in_parallel(piece, pieces), "series", total=len(pieces)))
    return found


def run(y: AnyArray, settings: Settings, drop: bool, place: Placement) -> Results:
    spread = sharding.spread_of(y, 1)
    if place.traced or spread is not None:
        drop = drop and not all_finite(y)
        return _as_one_program(sharding.whole_rows(y), settings, drop, place.dtype, spread)
    if tiles.on_accelerator() and not place.for_work_on(y.size).host:
        found = _decomposed(jax.device_put(y), settings, drop, place.dtype)
        return fetch(found) if place.host else found  # type: ignore[no-any-return]
    found = _in_pieces(np.asarray(y), settings, drop, place.dtype)
    return found if place.host else beside(found, y)
