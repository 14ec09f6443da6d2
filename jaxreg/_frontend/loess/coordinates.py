"""`metric` and `period`: from the caller's x to the coordinates in which the engines work."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._frontend import centring, checks, labels, ordering
from jaxreg._frontend.conversion import PLAIN
from jaxreg._frontend.data import Schema
from jaxreg._frontend.placement import AnyArray, fetch, is_traced, namespace
from jaxreg._frontend.reading import Form, read
from jaxreg._local.metrics import EARTH_RADIUS, Metric, Periodic, Sphere
from jaxreg._numerics.extended import Pair


def _period_of_each(period: Any, schema: Schema) -> list[Any]:
    named = labels.fields(period)
    if named is not None:
        unknown = [name for name in named if name not in (schema.names or ())]
        if unknown:
            raise ValueError(
                f"period names {unknown}, but x has {schema.names or 'no named columns'}. Use the "
                "names of a frame's columns, or give a list."
            )
        return [named.get(name) for name in schema.names or ()]
    if isinstance(period, str | Mapping) or not np.iterable(period):
        return [period] * schema.width
    period = list(period)
    if len(period) != schema.width:
        raise ValueError(
            f"period has {len(period)} entries. Give one value, or one for each of the "
            f"{schema.width} predictor(s), with None for those that do not repeat."
        )
    return period


def _read_period(period: Any, kind: str) -> AnyArray:
    found = None if isinstance(period, str | bool) else read(period, "period", Form(PLAIN))
    wanted = "number" if kind == "number" else "time span"
    if found is None or found.units[0].kind != wanted or found.values.ndim:
        example = "" if wanted == "number" else ", such as np.timedelta64(24, 'h')"
        raise TypeError(f"period must be one {wanted} for a predictor of {kind}s{example}.")
    return checks.positive(found.values, "period")


def read_metric(metric: Any, period: Any, schema: Schema, dtype: np.dtype) -> Metric:
    """Concrete numbers stay in float64, so that many periods come off x exactly."""
    checks.one_of(metric, "metric", ("euclidean", "great_circle"))
    if metric == "great_circle":
        if period is not None:
            raise ValueError("Great circles already wrap around the globe, so leave period out.")
        if schema.width != 2 or any(unit.kind != "number" for unit in schema.units):
            raise ValueError(
                "metric='great_circle' needs x of shape (n, 2): longitude and latitude, in "
                "degrees. Other variables can go in as covariates."
            )
        first, second = (name.lower() for name in schema.labels())
        if re.search(r"(?<![a-z])lat(itude)?(?![a-z])", first) and re.search("lon|lng", second):
            raise ValueError(
                f"x has the columns {schema.labels()}, but the order is longitude, latitude. "
                "Swap them."
            )
        return Sphere(np.array(EARTH_RADIUS), np.zeros(3))  # type: ignore[arg-type]
    given = _period_of_each(period, schema)
    axes = tuple(j for j, each in enumerate(given) if each is not None)
    if not axes:
        return Metric()
    periods = [
        1.0 if each is None else _read_period(each, unit.kind)
        for each, unit in zip(given, schema.units, strict=True)
    ]
    if is_traced(periods):
        xp = namespace(*periods)
        return Periodic(xp.stack([xp.asarray(each, dtype) for each in periods]), axes)
    return Periodic(np.array(fetch(periods), np.float64), axes)  # type: ignore[arg-type]


def in_two_parts(metric: Metric, dtype: np.dtype) -> Pair | None:
    """The periods, with what rounding them to the dtype would lose."""
    if not isinstance(metric, Periodic):
        return None
    high, low = centring.split(metric.periods, dtype)
    return Pair(high, namespace(high).zeros_like(high) if low is None else low)


def is_periodic(metric: Metric, width: int) -> np.ndarray:
    """(width,)"""
    return np.isin(np.arange(width), metric.axes if isinstance(metric, Periodic) else ())


def _wrapped(x: AnyArray, periods: Pair, dtype: np.dtype) -> AnyArray:
    """x (n, p) less whole periods."""
    xp = namespace(x, *periods)
    if xp is np:
        return np.mod(x, periods.high.astype(float) + periods.low, dtype=float)
    (high, low), period = centring.split(x, dtype), periods.high.astype(dtype)
    rest = xp.mod(high, period)
    rest -= xp.round((high - rest) / period) * periods.low.astype(dtype)
    return xp.mod(rest if low is None else rest + low, period)


def _with_ties(phases: AnyArray, x: AnyArray, period: AnyArray) -> AnyArray:
    """Phases (n,) of x, made equal where only its rounding parts them, as in 1/12 and 13/12.

    Otherwise a window of one phase would take a slope from that rounding.
    """
    xp = namespace(phases)
    if x.dtype.kind != "f":
        x = x.astype(phases.dtype)
    fixed, size, period = (
        (phases, x, period) if xp is np else lax.stop_gradient((phases, x, period))
    )
    eps, size = float(jnp.finfo(x.dtype).eps), xp.where(xp.isfinite(size), abs(size), 0).max()
    grain = xp.minimum(
        2 * eps * xp.maximum(size.astype(phases.dtype), period), eps**0.5 * period / 4
    )
    known = xp.isfinite(fixed)
    values = xp.where(known, xp.where(fixed < period - grain, fixed, 0), 2 * period)
    order = ordering.argsort(values)
    values, place = values[order], xp.arange(len(order), dtype="int32")
    apart = xp.concatenate([place[:1] == 0, xp.diff(values) > grain, place[:1] == 0])
    running: Any = np.maximum.accumulate if xp is np else lax.cummax
    first = values[running(xp.where(apart[:-1], place, 0))]
    last = values[::-1][running(xp.where(apart[:0:-1], place, 0))][::-1]
    # A longer chain of close phases is dense data, and no tie.
    tied = xp.where(last - first <= 2 * grain, first, values)[ordering.inverse(order)]
    return xp.where(known, xp.where(known, phases, 0) - xp.where(known, fixed, 0) + tied, phases)


def of_rows(
    x: AnyArray, metric: Metric, periods: Pair | None, schema: Schema, dtype: np.dtype
) -> AnyArray:
    """`of_points` for a fit's own x."""
    found = of_points(x, metric, periods, schema, dtype)
    if periods is None:
        return found
    whole, repeats = periods.high.astype(found.dtype) + periods.low, is_periodic(metric, x.shape[1])
    columns = [_with_ties(a, x[:, j], whole[j]) if repeats[j] else a for j, a in enumerate(found.T)]
    return namespace(found).stack(columns, axis=1)


def _in_space(degrees: AnyArray) -> AnyArray:
    """(n, 3), in km, from longitudes and latitudes (n, 2)."""
    xp, (longitude, latitude) = namespace(degrees), degrees.T
    longitude = xp.radians(longitude - 360 * xp.round(longitude / 360))
    # As a sine, so that every longitude gives the very same pole.
    across = xp.sin(xp.radians(90 - xp.where(latitude < 0, -latitude, latitude)))
    parts = across * xp.cos(longitude), across * xp.sin(longitude), xp.sin(xp.radians(latitude))
    return EARTH_RADIUS * xp.stack(parts, axis=1)


def require_latitudes(x: AnyArray, what: str, metric: Metric, weights: Any = None) -> None:
    if isinstance(metric, Sphere) and not is_traced(x, weights) and len(x):
        beyond = abs(x[:, 1:]) > 90
        beyond = beyond if weights is None else beyond & (weights != 0).any(axis=1, keepdims=True)
        remedy = "Latitudes lie within ±90 degrees, and the order is longitude, latitude."
        checks.raise_if_any(beyond, what, "impossible latitude", remedy)


def of_points(
    x: AnyArray, metric: Metric, periods: Pair | None, schema: Schema, dtype: np.dtype
) -> AnyArray:
    """For (n, p). What is missing stays so, and what is impossible is infinite."""
    if type(metric) is Metric:
        return x
    xp = namespace(x, *(periods or ()))
    real = np.dtype(float) if xp is np else dtype
    finite = xp.isfinite(x)
    if periods is not None:
        repeats = finite & is_periodic(metric, schema.width)
        wrapped = _wrapped(xp.where(finite, x, 0), periods, dtype)
        wrapped = xp.where((periods.high > 0) & xp.isfinite(periods.high), wrapped, np.inf)
        return xp.where(repeats, wrapped, x.astype(real))
    degrees = xp.where(finite, x, 0).astype(real) + schema.epochs().astype(real)
    wrong = xp.isinf(x).any(axis=1, keepdims=True) | (abs(degrees[:, 1:]) > 90)
    points = xp.where(finite.all(axis=1, keepdims=True), _in_space(degrees), np.nan)
    return xp.where(wrong, np.inf, points)
