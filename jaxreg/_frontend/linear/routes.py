"""How a function of rows reaches the data: in pieces, series by series, or shard by shard."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

from jaxreg._frontend import centring, scaling, sharding
from jaxreg._frontend.data import Data
from jaxreg._frontend.linear.host_rows import from_host
from jaxreg._frontend.placement import AnyArray, Placement, fetch, in_parallel, is_traced, namespace
from jaxreg._frontend.report import with_progress
from jaxreg._linear.basis import Basis
from jaxreg._linear.estimate import Settings
from jaxreg._linear.rows import Rows, Source
from jaxreg._numerics import tiles
from jaxreg._numerics.extended import Pair
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import Scaling
from jaxreg._optim import interrupts
from jaxreg._optim.losses import Custom, Family, at_levels, levels_of

type Task[Tree] = Callable[..., Tree]  # of (source, basis, settings, *given)


class Job(NamedTuple):
    """A call's rows and settings. Its rows' weights are (n, 1) or (n, series), or None."""

    rows: Rows
    settings: Settings
    shift: Pair  # (p,): the caller's x less the rows' x
    y_shift: Pair  # (series,)
    separate: bool  # whether each series has rows of its own
    place: Placement
    y_range: scaling.Range | None = None  # of the data so far, before it was scaled
    weight_range: scaling.Range | None = None
    is_used: AnyArray | None = None  # (n, 1 or series): has a weight and its x; None for all rows


def _gaps_differ(data: Data) -> bool:
    if data.y.shape[1] == 1 or not jnp.issubdtype(data.y.dtype, jnp.floating):
        return False
    if is_traced(data.y):
        return True
    gaps = namespace(data.y).isnan(data.y)
    return bool(fetch((gaps.any(axis=1) != gaps.all(axis=1)).any()))


def _rows_in_use(x: AnyArray, weights: AnyArray | None, drop: bool) -> AnyArray | None:
    """(n, 1 or series), or None for all. Rows that are not in use may hold anything."""
    used = None if weights is None else weights > 0
    if not drop or x.dtype.kind in "iub":
        return used
    # A sum shows a row's gaps without a copy of X's size.
    with np.errstate(all="ignore"):
        sums = np.einsum("np->n", x) if isinstance(x, np.ndarray) else x.sum(axis=1)
    complete = (sums == sums)[:, None]
    return complete if used is None else used & complete


def prepare(
    data: Data,
    intercept: bool,
    drop: bool,
    ridge: AnyArray,
    cov: str,
    loss: Family | None = None,
    like: Job | None = None,
) -> Job:
    """The job for some data. A later chunk of a stream is shifted and scaled `like` the last."""
    place, epochs, y_epochs = data.place, data.schema.epochs(), data.y_epochs()
    x, y, weights, dtype = data.x, data.y, data.weights, place.dtype
    if intercept:
        x, shift = centring.narrowed(x, dtype, like and like.shift)
        y_shift = centring.no_origin(y, dtype)
        if not data.raw_y:
            y, y_shift = centring.narrowed(y, dtype, like and like.y_shift)
        x_offset = shift
        if epochs.any():
            x_offset = place.cast(centring.as_origin(epochs + shift.high + shift.low))
    else:
        # A line through the origin depends on where that is.
        x, shift = (x + epochs if epochs.any() else x), place.cast(centring.as_origin(-epochs))
        y, y_epochs = (y + y_epochs if y_epochs.any() else y), 0 * y_epochs
        x_offset, y_shift = (centring.no_origin(a, dtype) for a in (x, y))

    weight_exponent, weight_range = np.zeros(1, np.int32), scaling.Range(*np.ones((2, 1), dtype))
    if weights is None and like is not None and fetch(like.settings.scaling.weights).any():
        weights = np.ones((len(y), 1), dtype)
    if weights is not None:
        earlier = like and like.weight_range
        weights, weight_exponent, weight_range = scaling.scaled_weights(weights, dtype, earlier)
    if not place.host:
        x, y, weights = jax.tree.map(lambda a: jnp.asarray(a, dtype), (x, y, weights))
    y = y if y.dtype.kind == "f" else y.astype(dtype)
    is_used = _rows_in_use(x, weights, drop)
    y_range = scaling.range_of(y, is_used).joined(like and like.y_range)
    y_exponent = scaling.y_exponent(y_range, dtype) * (not data.raw_y)
    y_offset = y_shift.high + y_shift.low + y_epochs.astype(dtype)
    y, y_offset = (scaling.ldexp(a, -y_exponent) for a in (y, y_offset))

    own_weights = len(weight_exponent) > 1
    scale = Scaling(y_exponent, weight_exponent if own_weights else weight_exponent.reshape(()))
    penalty = _scaled_ridge(ridge, scale.weights, place)
    cov = "HC0" if cov == "classic" and isinstance(loss, Custom) else cov
    settings = Settings(penalty, None, x_offset, y_offset, scale, intercept, cov, loss)
    rows = Rows(x, y, weights, None, intercept, drop, offset=data.offset)
    separate = own_weights or (drop and _gaps_differ(data))
    return Job(rows, settings, shift, y_shift, separate, place, y_range, weight_range, is_used)


def _scaled_ridge(ridge: AnyArray, weight_exponent: AnyArray, place: Placement) -> AnyArray | None:
    if not is_traced(ridge) and float(fetch(ridge)) == 0:
        return None
    given = place.number(ridge) if is_traced(ridge) else np.float64(fetch(ridge))
    scaled = scaling.ldexp(given, -weight_exponent)
    # One that overflows would have left nothing of the slopes anyway.
    xp, most = namespace(scaled), float(np.finfo(place.dtype).max) / 16
    return xp.where(xp.isfinite(given), xp.minimum(scaled, most), np.nan).astype(place.dtype)


def per_series(settings: Settings) -> dict[str, AnyArray]:
    """The settings that differ from series to series, with the series first."""
    own = {"y_offset": settings.y_offset[:, None], "y": settings.scaling.y[:, None]}
    if settings.scaling.weights.ndim:
        own |= {"weights": settings.scaling.weights, "ridge": settings.ridge}
    if (levels := levels_of(settings.loss)) is not None:
        own["levels"] = levels[:, None]
    init = None if settings.solver is None else settings.solver.init
    return own if init is None or init.shape[1] == 1 else own | {"init": init.T[..., None]}


def of_one_series(settings: Settings, own: dict[str, AnyArray]) -> Settings:
    solver = settings.solver
    if solver is not None and "init" in own:
        solver = replace(solver, init=own["init"])
    scale = Scaling(own["y"], own.get("weights", settings.scaling.weights))
    ridge, loss = own.get("ridge", settings.ridge), at_levels(settings.loss, own.get("levels"))
    return replace(
        settings, y_offset=own["y_offset"], scaling=scale, ridge=ridge, solver=solver, loss=loss
    )


def series_arguments(rows: Rows, settings: Settings) -> list[Any]:
    """What differs from series to series, with the series first."""
    kept = None if rows.basis is None else rows.basis.kept
    own = [
        a.T if a is not None and a.shape[1] > 1 else None for a in (rows.weights, kept, rows.offset)
    ]
    return [rows.y.T, per_series(settings), *own]


def one_series(
    rows: Rows, settings: Settings, y: Any, own: Any, weights: Any, kept: Any, offset: Any
) -> tuple[Rows, Settings]:
    rows = shared(rows) if weights is None else replace(rows, weights=weights)
    if kept is not None and rows.basis is not None:
        rows = replace(rows, basis=replace(rows.basis, kept=kept[:, None]))
    offset = rows.offset if offset is None else offset[:, None]
    return replace(rows, y=y[:, None], offset=offset), of_one_series(settings, own)


def shared(rows: Rows) -> Rows:
    return rows if rows.weights is None else replace(rows, weights=rows.weights[:, 0])


def _each_series[Tree](
    rows: Rows, settings: Settings, own: list[Any], given: Any, task: Task[Tree]
) -> Tree:
    def alone(*own: Any) -> Tree:
        series, its_settings = one_series(rows, settings, *own)
        return task(series, series.basis, its_settings, *given)

    width = rows.x.shape[1] + 2
    return tiles.map_in_tiles(alone, own, cost=max(len(rows.x), width) * width)


_by_squared_error = program("task", effort="usual")(_each_series)
_by_other_loss = program("task", effort="threaded")(_each_series)


def some_at_a_time[Tree](
    fit: Callable[[np.ndarray], Tree], count: int, width: int, mapper: Any = in_parallel
) -> Tree:
    """fit(the indices of `width` series), joined along the first axis. The last series fills up."""

    def some(start: int) -> Tree:
        found = fit(np.minimum(np.arange(start, start + width), count - 1))
        return jax.tree.map(lambda a: np.asarray(a)[: count - start], found)

    starts = range(0, count, width)
    parts = with_progress(mapper(some, starts), "series", total=len(starts))
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


def _in_threads[Tree](task: Task[Tree], rows: Rows, settings: Settings, given: Any) -> Tree:
    """Many host series with rows of their own, some at a time."""
    own, count = series_arguments(rows, settings), rows.y.shape[1]
    width = min(
        tiles.power_of_two_below(tiles.sizes().piece / 4 / len(rows.x)),
        8 * tiles.ceil_div(count, 16),
    )
    # Only what the series share goes along, so that their count compiles nothing.
    first = jax.tree.map(lambda a: a[0], own)
    common = replace(rows.cut(lambda a: a[:, :1]), x=rows.x), one_series(rows, settings, *first)[1]
    fit = _by_squared_error if settings.loss is None else _by_other_loss

    def some(chosen: np.ndarray) -> Tree:
        return fit(*common, jax.tree.map(lambda a: a[chosen], own), given, task)

    return some_at_a_time(some, count, width)


@program("task", "separate", "spread", effort="usual")
def _staged[Tree](
    rows: Rows,
    settings: Settings,
    given: Any,
    task: Task[Tree],
    separate: bool,
    spread: sharding.ShardedAxis | None,
) -> Tree:
    def on_device(arrays: Any, basis: Basis | None, settings: Settings, given: Any) -> Tree:
        local = replace(arrays, basis=basis, axes=spread.axes if spread else ())
        if not separate:
            return task(shared(local), basis, settings, *given)

        return _each_series(local, settings, series_arguments(local, settings), given, task)

    if spread is not None:
        on_device = spread.map(on_device, (P(spread.axes or None), P(), P(), P()), P())
    return on_device(replace(rows, basis=None), rows.basis, settings, given)


def run[Tree](task: Task[Tree], job: Job, *given: Any) -> Tree:
    """The task's result; with a leading axis of series if they are separate.

    Concrete rows on one device take the task step by step, so that a fallback is compiled only
    if it is needed. All others take it as one program.
    """
    return interrupts.watched(partial(_run, task, job, given), job.settings.solver)  # type: ignore[no-any-return]


def _run[Tree](task: Task[Tree], job: Job, given: tuple[Any, ...]) -> Tree:
    rows, settings, place = job.rows, job.settings, job.place

    def stepwise(rows: Rows, settings: Settings) -> Tree:
        source: Source = rows
        if rows.x.size <= tiles.sizes().resident and place.for_work_on(rows.x.size) is not place:
            source = rows.cut(lambda a: jnp.asarray(a, place.dtype))
        elif place.host:
            source = from_host(rows, place.dtype)
        return task(source, rows.basis, settings, *given)

    spread = sharding.widest(*map(sharding.spread_of, (rows.x, rows.y, rows.weights)))
    if not (job.separate or place.traced or spread):
        return stepwise(shared(rows), settings)
    if place.host:
        if rows.x.size > 4 * tiles.sizes().piece or rows.y.shape[1] <= 8:
            own = series_arguments(rows, settings)
            results = [
                stepwise(*one_series(rows, settings, *jax.tree.map(lambda a, s=s: a[s], own)))
                for s in range(rows.y.shape[1])
            ]
            return jax.tree.map(lambda *parts: np.stack(parts), *results)
        return _in_threads(task, rows.cut(lambda a: np.asarray(a, place.dtype)), settings, given)
    return _staged(rows, settings, given, task, job.separate, spread)


def by_series[Tree](function: Callable[..., Tree], results: Any, separate: bool) -> Tree:
    """Apply a function whose outputs end in a series axis to the result of `run`."""
    if not separate:
        return function(results)
    return jax.tree.map(lambda a: a[..., 0, :], jax.vmap(function, out_axes=-1)(results))
