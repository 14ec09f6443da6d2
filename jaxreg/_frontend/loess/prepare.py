"""From the caller's data to a `Sample`: the work that all queries share."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._frontend import centring, ordering, scaling
from jaxreg._frontend.data import Data
from jaxreg._frontend.loess import coordinates
from jaxreg._frontend.placement import AnyArray, fetch, is_traced, namespace, padded
from jaxreg._local.metrics import EARTH_RADIUS, Metric, Sphere
from jaxreg._local.sample import Method, Sample
from jaxreg._numerics import tiles
from jaxreg._numerics.extended import Pair
from jaxreg._numerics.programs import program
from jaxreg._optim.status import Status

# A fill value may be 10⁴⁰ times its neighbours, so y keeps more of the dtype's range than its
# squares would allow. The few that are needed rescale it.
_HEADROOM = 9 / 16


class Origins(NamedTuple):
    """What comes off a query."""

    x: Pair  # (columns of the sample's x,)
    periods: Pair | None  # (p,)


class Prepared(NamedTuple):
    sample: Sample  # with no size yet
    order: AnyArray  # (n,): the caller's row for each of the sample's
    origins: Origins
    counts: AnyArray  # (1 or series,): rows in use


def all_finite(values: AnyArray) -> bool:
    """Known to be so; a tracer never is."""
    if isinstance(values, np.ndarray) and values.size <= 4096:
        return bool(np.count_nonzero(np.isfinite(values)) == values.size)
    if is_traced(values):
        return False
    with np.errstate(all="ignore"):
        return bool(np.isfinite(fetch(namespace(values).einsum("ns->", values))))


def _used_weights(
    data: Data, blocks: list[AnyArray], given: AnyArray | None, drop: bool
) -> tuple[AnyArray | None, AnyArray]:
    """Weights (n, 1 or series) that are zero on unusable rows, and which series are invalid.

    `blocks` are the coordinates, and any covariates.
    """
    y = data.y
    xp = namespace(*blocks, y, given)
    if not data.place.traced:
        if given is None and all(map(all_finite, [*blocks, y])):
            return None, np.zeros(1, bool)
        data.raise_on_bad_values("drop" if drop else "raise")
    weights = (
        xp.ones((len(y), 1), data.place.dtype) if given is None else given.astype(data.place.dtype)
    )
    gap, fault = xp.isnan(weights), xp.isinf(weights) | (weights < 0)
    for x in blocks:
        if not all_finite(x):
            gap |= xp.isnan(x).any(axis=1, keepdims=True)
            fault |= xp.isinf(x).any(axis=1, keepdims=True)
    invalid = xp.any((weights != 0) & (fault if drop else fault | gap), axis=0)
    if not all_finite(y):
        y_fault = xp.isinf(y) if drop else ~xp.isfinite(y)
        invalid = invalid | xp.any((weights != 0) & y_fault, axis=0)
        if drop:
            y_gap = xp.isnan(y)
            alike = not is_traced(y) and fetch((y_gap.any(axis=1) == y_gap.all(axis=1)).all())
            gap = gap | (y_gap[:, :1] if alike else y_gap)
    return xp.where(gap | fault, 0, weights), invalid


def _presence(weights: AnyArray | None, data: Data, drop: bool, by_span: bool) -> Any:
    if weights is None or (data.weights is None and not drop):
        return "all"
    if not by_span:
        return "all"  # a bandwidth counts no neighbours, so zero weights need no other care
    if is_traced(weights):
        return "shared" if weights.shape[1] == 1 else "own"
    used = weights > 0
    every, alike = fetch((used.all(), (used.any(axis=1) == used.all(axis=1)).all()))
    return "all" if every else "shared" if alike else "own"


def _is_spread_out(sample: np.ndarray) -> bool:
    """A quick test that no column of finite rows has an offset."""
    return all(0 < 2 * min(sizes) < max(sizes) for sizes in np.abs(sample).T.tolist())


def _centred_x(
    x: AnyArray, used: AnyArray | None, dtype: np.dtype, periodic: Any = False
) -> tuple[AnyArray, Pair, AnyArray]:
    """x less an origin, that origin, and how far from zero x seems to have been rounded.

    The `periodic` columns keep their zero.
    """
    x = x.astype(dtype) if x.dtype == bool else x
    if used is None and isinstance(x, np.ndarray) and _is_spread_out(x[:: len(x) // 8 + 1]):
        origin = centring.no_origin(x, dtype)
        return x.astype(dtype, copy=False), origin, origin.high
    least, most = centring.sampled_range(x, used if namespace(x) is namespace(x, used) else None)
    offset = namespace(least).where(periodic, 0, centring.common_offset(least, most))
    high, low = centring.split(offset, dtype)
    origin = centring.as_origin(high, 0 if low is None else low)
    # Rows that lie nearly as close together as floats can are meant to be distinct.
    xp = namespace(offset)
    grain, extent = 2.0**-52 * abs(high), (xp.where(offset != 0, most, 0) - offset).astype(dtype)
    exact = (extent > 2 * grain) & (extent < 128.0 * len(x) * grain)
    return centring.subtract(centring.split(x, dtype), origin), origin, xp.where(exact, 0, high)


def centred_y(
    y: AnyArray, used: AnyArray | None, dtype: np.dtype, raw: bool
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """y less an offset and scaled, the offset, and the exponent.

    Every used value has a say in the offset: one far from a window would drown that window's y.
    """
    high, low = centring.split(y, dtype)
    if raw:
        return high, np.zeros(y.shape[1], dtype), np.zeros(y.shape[1], np.int32)
    extent = scaling.range_of(high, used)
    offset = centring.common_offset(*extent)
    exponent = scaling.y_exponent(extent, dtype, _HEADROOM)
    y = (
        high
        if isinstance(offset, np.ndarray) and not np.count_nonzero(offset)
        else high - offset[None]
    )
    if low is not None:
        y = (y if isinstance(y, np.ndarray) else jax.lax.optimization_barrier(y)) + low
    return scaling.ldexp(y, -exponent), offset, exponent


@program()
def _normalising_scale(x: AnyArray, used: AnyArray, orders: AnyArray) -> AnyArray:
    """(p, 1 or series): one over each predictor's deviation, without its tenth at either end."""
    count = used.sum(axis=0)
    trimmed = (count + 9) // 10

    def deviation(values: AnyArray, chosen: AnyArray) -> AnyArray:
        total = jnp.maximum(chosen.sum(axis=0), 2).astype(x.dtype)
        # About one of the values, so that a constant column gives exactly zero.
        gaps = jnp.where(chosen, values - values[jnp.argmax(chosen, axis=0), 0], 0)
        unit = jax.lax.stop_gradient(jnp.max(jnp.abs(gaps), axis=0))
        gaps /= jnp.where(unit > 0, unit, 1)
        squares = jnp.sum(jnp.where(chosen, gaps - gaps.sum(axis=0) / total, 0) ** 2, axis=0)
        return unit * jnp.sqrt(jnp.where(unit > 0, squares, 1) / (total - 1))

    def of_predictor(values: AnyArray, order: AnyArray) -> AnyArray:
        values, chosen = values[order, None], used[order]
        rank = jnp.cumsum(chosen, axis=0)
        inner = deviation(values, chosen & (rank > trimmed) & (rank <= count - trimmed))
        spread = jnp.where(inner > 0, inner, deviation(values, chosen))
        return 1 / jnp.where(spread > 0, spread, 1)

    return jax.vmap(of_predictor, in_axes=(1, 0))(x, orders)


def _scale(x: AnyArray, used: AnyArray | None, own: bool, length: int) -> AnyArray:
    xp = namespace(x, used)
    used = xp.ones((len(x), 1), bool) if used is None else used if own else used[:, :1]
    x, used = padded(xp.where(xp.isfinite(x), x, 0), length), padded(used, length, False)
    orders = [ordering.argsort(column) for column in x.T]
    scale = _normalising_scale(x, used, namespace(*orders).stack(orders))
    return np.asarray(scale) if xp is np and not is_traced(scale) else scale


def _arranged(
    x: AnyArray,
    y: AnyArray,
    weights: AnyArray | None,
    order: AnyArray,
    p: int,
    clean: bool,
    length: int,
) -> tuple[AnyArray, ...]:
    """Rows in order and filled up to length, the count with a place, and the used rows' range."""
    xp = namespace(x, y, weights, order)
    count = len(order)
    filled = xp.concatenate([order, xp.broadcast_to(order[-1:], (length - count,))])
    x, y = (ordering.take_rows(a, filled) for a in (x, y))
    real = (xp.arange(length, dtype="int32") < count)[:, None]
    if weights is None:
        weights = real.astype(x.dtype)
    else:
        weights = ordering.take_rows(weights, filled)
        weights *= real
    if clean:
        ends = x[:: max(length - 1, 1)] if x.shape[1] == 1 else x
        return x, y, weights, xp.asarray(count, "int32"), xp.ptp(ends.T.copy(), axis=1)
    finite = xp.isfinite(x[:, :p]).all(axis=1, keepdims=True)
    known = finite[:count].sum(dtype="int32")
    x = xp.where(finite, x, xp.where(known > 0, x[xp.maximum(known - 1, 0)], 0))
    used = xp.any(weights > 0, axis=1, keepdims=True)
    extent = xp.where(used, x, -np.inf).max(axis=0) - xp.where(used, x, np.inf).min(axis=0)
    return x, xp.where((weights > 0) & xp.isfinite(y), y, 0), weights, known, xp.maximum(extent, 0)


_arranged_on_device = program("p", "clean", "length")(_arranged)


def _centred_blocks(
    data: Data, blocks: list[AnyArray], used: AnyArray | None, metric: Metric
) -> tuple[AnyArray, Pair, AnyArray]:
    """`_centred_x` of the coordinates and any covariates, side by side."""
    dtype, periodic = data.place.dtype, coordinates.is_periodic(metric, blocks[0].shape[1])
    x, origin, rounded_at = _centred_x(blocks[0], used, dtype, periodic)
    if isinstance(metric, Sphere):
        rounded_at = np.full(3, 2 * EARTH_RADIUS, dtype)
    elif periodic.any():
        least, most = scaling.range_of(centring.split(data.x, dtype).high, used)
        xp = namespace(least, rounded_at, metric.periods)  # type: ignore[attr-defined]
        size = xp.fmax(xp.fmax(abs(least), abs(most)), metric.periods)  # type: ignore[attr-defined]
        rounded_at = xp.where(periodic, size, rounded_at)
    found = x, origin, rounded_at
    if len(blocks) == 1:
        return found
    return jax.tree.map(
        lambda *parts: namespace(*parts).concatenate(parts, axis=-1),
        found,
        _centred_x(blocks[1], used, dtype),
    )


def _typical_spreads(values: AnyArray, used: AnyArray, extent: AnyArray) -> AnyArray:
    """(columns,): powers of two near the usual gap between rows, whatever any fill value."""
    xp, most = namespace(values, used), np.finfo(values.dtype).maxexp
    values, extent = (values, extent) if xp is np else jax.lax.stop_gradient((values, extent))
    gaps = xp.where(used, values, values[used[:, 0].argmax()])
    gaps = xp.nan_to_num(gaps[1:] - gaps[:-1])
    exponents = xp.frexp(gaps)[1].astype(values.dtype).sum(axis=0)
    usual = exponents / xp.maximum((gaps != 0).sum(axis=0), 1).astype(values.dtype)
    exponent = xp.maximum(usual.astype("int32"), xp.frexp(extent)[1] - (most - 4))
    return scaling.ldexp(xp.ones_like(extent), xp.clip(exponent, 4 - most, most - 4))


def prepare(
    data: Data, method: Method, drop: bool, normalize: bool, bandwidth: AnyArray | None
) -> Prepared:
    """The bandwidth (p,), if it is known, only helps to order the rows."""
    place, dtype = data.place, data.place.dtype
    if not place.host:
        data = data.with_whole_rows()
    periods, metric = coordinates.in_two_parts(method.metric, dtype), place.cast(method.metric)
    blocks = [coordinates.of_rows(data.x, metric, periods, data.schema, dtype)]
    blocks += [] if data.covariates is None else [data.covariates]
    weights, weight_exponent = None, np.zeros(1, np.int32)
    if data.weights is not None:
        weights, weight_exponent, _ = scaling.scaled_weights(data.weights, dtype)
    weights, invalid = _used_weights(data, blocks, weights, drop)
    coordinates.require_latitudes(data.x, "x", metric, data.weights)
    presence = _presence(weights, data, drop, method.by_span)
    method = replace(method, presence=presence, metric=metric)
    used = None if weights is None else weights > 0
    used_x = None if used is None else used.any(axis=1, keepdims=True)
    x, x_origin, rounded_at = _centred_blocks(data, blocks, used_x, metric)
    y, y_origin, y_exponent = centred_y(data.y, used, dtype, data.raw_y)
    count, p = blocks[0].shape
    if weights is not None:
        # A deleted row's placeholder may be infinite, or too large to square.
        largest = float(np.finfo(dtype).max) ** 0.4
        xp = namespace(x, used_x)
        x = xp.where(xp.isfinite(x) & (used_x | (abs(x) < largest)), x, np.nan)
    shared = 128 if count <= 128 else tiles.capacity(count, y.shape[1])
    length = count if place.traced else shared

    scale = np.ones((p, 1), dtype)
    periodic = coordinates.is_periodic(metric, p)
    normalize = normalize if method.by_span else bandwidth is None
    if p > 1 and normalize and not isinstance(metric, Sphere):
        scale = _scale(x[:, :p], used, method.presence == "own", length)
        if periods is not None:
            # That of an even spread round the period, which no choice of its start changes.
            even = 12**0.5 / 0.8 / periods.high[:, None]
            scale = namespace(scale, even).where(periodic[:, None], even, scale)
    order = ordering.spatial_order(x[:, :p], scale[:, 0] if bandwidth is None else 1 / bandwidth)
    arrange = _arranged if place.host else _arranged_on_device
    x, y, sorted_weights, known, extent = arrange(x, y, weights, order, p, weights is None, length)
    if periods is not None:
        xp, columns = namespace(extent, periods.high), len(extent)
        extent = xp.where(padded(periodic, columns, False), padded(periods.high, columns), extent)
    if method.covariates:
        used_rows = (sorted_weights > 0).any(axis=1, keepdims=True)
        spreads = _typical_spreads(x[:, p:], used_rows, extent[p:])
        extent = namespace(extent, spreads).concatenate([extent[:p], spreads])
    epochs = np.zeros(p) if isinstance(metric, Sphere) else data.schema.epochs()

    offset = None if data.offset is None else padded(ordering.take_rows(data.offset, order), length)

    counts = np.full(1, count, np.int32) if used is None else used.sum(axis=0, dtype="int32")
    xp = namespace(counts, invalid)
    status = xp.where(invalid, int(Status.INVALID), xp.where(counts == 0, int(Status.NO_DATA), 0))
    origin = x_origin.high + x_origin.low
    sample = Sample(
        x=x,
        y=y,
        weights=sorted_weights,
        robust=None,
        offset=offset,
        known=known,
        size=np.ones((), dtype),
        scale=scale,
        origin=origin + padded(epochs, len(origin)).astype(dtype),
        extent=extent,
        rounded_at=rounded_at,
        y_origin=scaling.ldexp(y_origin + data.y_epochs().astype(dtype), -y_exponent),
        y_rounded_at=scaling.ldexp(y_origin, -y_exponent),
        y_exponent=y_exponent,
        weight_exponent=weight_exponent,
        status=status.astype("int32"),
        solver=None,
        method=method,
    )
    return Prepared(sample, order, Origins(x_origin, periods), counts)
