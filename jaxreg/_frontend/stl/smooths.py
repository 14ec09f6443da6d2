"""STL's filters on evenly spaced rows: LOESS with a window counted in rows, and moving averages."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg._frontend.loess.smoother import Smoother
from jaxreg._frontend.placement import AnyArray, is_traced, namespace, padded
from jaxreg._frontend.scaling import on_either
from jaxreg._local import banded
from jaxreg._local.profiles import NAMED
from jaxreg._local.sample import Method, Request, Sample
from jaxreg._numerics import tiles
from jaxreg._optim.status import Status


class Series(NamedTuple):
    """(rows, series) each."""

    y: AnyArray  # finite at the gaps too
    observed: AnyArray | None  # None if there are no gaps
    robust: AnyArray | None


def _shared_shape(data: Series) -> tuple[int, int]:
    """What concrete series are padded to, so that other lengths and periods reuse programs."""
    rows, count = data.y.shape
    if is_traced(data):
        return rows, count
    if rows * count <= 2**15:
        columns = 1 if count == 1 else max(tiles.power_of_two_at_least(count), 16)
        return max(tiles.power_of_two_at_least(rows + 2), 64), columns
    if count <= 16:
        return tiles.capacity(rows + 2), count
    step = tiles.power_of_two_at_least(count) // 8
    return rows, tiles.ceil_div(count, step) * step


def _sample(data: Series, shape: tuple[int, int], window: int, degree: int) -> Sample:
    (length, count), rows, dtype = shape, len(data.y), data.y.dtype
    data = jax.tree.map(lambda a: padded(padded(a.T, count, 1).T, length), data)
    zero: AnyArray = np.zeros(1, dtype)
    x: AnyArray = np.minimum(np.arange(length), rows - 1).astype(dtype)[:, None]
    weights: AnyArray = (
        np.arange(length)[:, None] < rows if data.observed is None else data.observed
    )
    presence: Any = "all" if data.observed is None else "own"
    return Sample(
        x=x,
        y=data.y,
        weights=weights.astype(dtype),
        robust=data.robust,
        offset=None,
        known=np.int32(rows),  # type: ignore[arg-type]
        size=dtype.type(window),
        scale=zero[:, None] + 1,
        origin=zero,
        extent=x[-1],
        rounded_at=zero,
        y_origin=zero.repeat(count),
        y_rounded_at=zero.repeat(count),
        y_exponent=np.zeros(count, np.int32),
        weight_exponent=np.zeros(1, np.int32),
        status=np.zeros(1, np.int32),
        solver=None,
        method=Method(NAMED["tricube"], None, degree, True, presence, by_count=True),
    )


def _in_segments(data: Series, length: int, window: int, degree: int, beyond: int) -> AnyArray:
    """Away from the ends all windows are alike, so overlapping segments go as many short series."""
    (rows, count), xp, overlap = data.y.shape, namespace(*data), window // 2 + 1
    step = length - 2 * overlap
    segments = tiles.ceil_div(rows - length, step) + 1
    starts = xp.minimum(xp.arange(segments) * step, rows - length)
    places = xp.arange(length)[:, None] + starts[None]
    cut = jax.tree.map(lambda a: a.take(places, axis=0).reshape(length, -1), data)
    fitted = smooth(cut, window, degree, beyond).reshape(-1, count)
    row = xp.arange(-beyond, rows + beyond)
    segment = xp.clip((row - overlap) // step, 0, segments - 1)
    return fitted.take((row + beyond - starts.take(segment)) * segments + segment, axis=0)


def smooth(data: Series, window: int, degree: int = 1, beyond: int = 0) -> AnyArray:
    """(rows + 2·beyond, series): the fit at every row, and at `beyond` (0 or 1) past each end."""
    (rows, count), traced, xp = data.y.shape, is_traced(data), namespace(*data)
    segment = max(tiles.power_of_two_at_least(4 * window), 256)
    if data.observed is None and window <= banded.WIDEST and count < 64 and rows > 16 * segment:
        return _in_segments(data, segment, window, degree, beyond)
    asked, shape = rows + 2 * beyond, _shared_shape(data)
    queries = padded(np.arange(-beyond, rows + beyond, dtype=data.y.dtype), max(shape[0], asked))
    sample, share = _sample(data, shape, window, degree), min(window / shape[0], 1)
    sample, queries = (sample, queries) if xp is np else jax.tree.map(xp.asarray, (sample, queries))
    smoother = Smoother(sample, Request(), (share, share), xp is np, traced)
    fits = smoother.at_ordered(queries[:, None], np.int32(asked))
    fitted = xp.asarray(fits.value)[:asked, 0, :count]
    if data.robust is None:
        return fitted
    # Where robustness rejects a whole window, a row keeps its value and an end copies the next.
    rejected, own = (
        xp.asarray(fits.status)[:asked, :count] == int(Status.NO_DATA),
        slice(beyond, beyond + rows),
    )
    kept = rejected[own] if data.observed is None else rejected[own] & data.observed
    inner = xp.where(kept, data.y, fitted[own])
    if not beyond:
        return inner
    ends = (xp.where(rejected[end], inner[end], fitted[end])[None] for end in (0, -1))
    return xp.concatenate([next(ends), inner, next(ends)])


def by_cycle(values: AnyArray, period: int, cycles: int) -> AnyArray:
    """(cycles, period, series), filled up with zeros."""
    return padded(values, cycles * period).reshape(cycles, period, -1)


def smooth_subseries(data: Series, period: int, window: int, degree: int) -> AnyArray:
    """(rows + 2·period, series): each phase's values smoothed over the cycles, and one further."""
    (rows, count), xp = data.y.shape, namespace(*data)
    cycles, extra = divmod(rows, period)
    stacked = jax.tree.map(lambda a: by_cycle(a, period, cycles + (extra > 0)), data)

    def of_phases(phases: slice, length: int) -> AnyArray:
        own = jax.tree.map(lambda a: a[:length, phases].reshape(length, -1), stacked)
        return smooth(own, window, degree, beyond=1).reshape(length + 2, -1, count)

    smoothed = of_phases(slice(extra, period), cycles)
    if extra:  # the first phases have one value more
        first = of_phases(slice(extra), cycles + 1)
        smoothed = xp.concatenate([first, padded(smoothed, len(first))], axis=1)
    return smoothed.reshape(-1, count)[: rows + 2 * period]


def _moving_sum(values: AnyArray, length: int) -> AnyArray:
    """By doubling, which has none of the drift of a running sum."""
    count, start, total = len(values) - length + 1, 0, 0
    for bit in range(length.bit_length()):
        # Each of the values is now the sum of 2^bit rows.
        if length >> bit & 1:
            total, start = total + values[start : start + count], start + 2**bit
        if length >> bit > 1:
            values = values[: -(2**bit)] + values[2**bit :]
            values = (
                values if isinstance(values, np.ndarray) else jax.lax.optimization_barrier(values)
            )
    return total


@partial(on_either, static=("period",))
def moving_averages(values: AnyArray, period: int) -> AnyArray:
    """(rows − 2·period, series): over a period, a period again, and three rows."""
    return _moving_sum(_moving_sum(_moving_sum(values, period), period), 3) * (1 / (3 * period**2))
