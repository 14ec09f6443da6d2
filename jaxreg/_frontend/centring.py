"""Origins that survive float32: large offsets come off before anything is rounded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._frontend.placement import AnyArray, fetch, is_traced, namespace
from jaxreg._numerics.extended import Pair


def loses_digits(values: AnyArray, dtype: np.dtype) -> bool:
    """Whether a cast to dtype could round these values."""
    if dtype == np.float32:
        return bool(values.dtype != dtype and values.dtype.itemsize >= 4)
    return is_traced(values) and values.dtype in (np.int64, np.uint64)  # others have had an epoch


def split(values: AnyArray, dtype: np.dtype) -> Pair:
    """The values in dtype, with what the cast rounds off as a low part (None if nothing)."""
    if not loses_digits(values, dtype):
        return Pair(values.astype(dtype) if values.dtype != dtype else values, None)
    if jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize == dtype.itemsize:
        low = values & (255 if dtype == np.float32 else 2047)
        return Pair((values - low).astype(dtype), low.astype(dtype))
    with np.errstate(invalid="ignore", over="ignore"):
        high = values.astype(dtype)
        low = values - high.astype(values.dtype)
    return Pair(high, namespace(low).nan_to_num(low).astype(dtype))


def subtract(values: Pair, origin: Pair) -> AnyArray:
    """values − origin, high parts first."""
    difference = values.high - origin.high
    if isinstance(difference, jax.Array):
        # Without the barrier XLA merges constant origins, and rounds their sum.
        difference = jax.lax.optimization_barrier(difference)
    return difference + (-origin.low if values.low is None else values.low - origin.low)


def as_origin(high: AnyArray, low: Any = 0) -> Pair:
    """high + low, cut again so that rounding both parts to float32 still leaves 48 bits."""
    xp = namespace(high, low)
    mantissa, exponent = xp.frexp(high)
    leading = xp.ldexp(xp.trunc(mantissa * 2**24), exponent - 24)
    return Pair(leading, (high - leading) + low)


def _extreme(end: int, values: AnyArray, usable: AnyArray) -> AnyArray:
    """The least (end 0) or the greatest usable value of each column."""
    limits = (jnp.iinfo if values.dtype.kind in "iu" else jnp.finfo)(values.dtype)
    reduce, initial = (values.max, limits.min) if end else (values.min, limits.max)
    return reduce(axis=0, where=usable, initial=values.dtype.type(initial))


def common_offset(least: AnyArray, most: AnyArray) -> AnyArray:
    """The least value if all are within a factor of two, so that differences are exact; else 0."""
    xp = namespace(least)
    near = xp.where(least > 0, most * 0.5 <= least, least * 0.5 >= most)
    return xp.where(near & (least <= most) & xp.isfinite(least), least, 0)


def sampled_range(values: AnyArray, used: AnyArray | None = None) -> tuple[AnyArray, AnyArray]:
    """(columns,) each: the extremes of a sample of the used rows. Zeros may be placeholders."""
    xp = namespace(values, used)
    stride = -(-len(values) // max(2**12 // values.shape[1], 16))
    sample = xp.asarray(values[::stride])
    sample = jax.lax.stop_gradient(sample) if xp is jnp else sample
    usable = xp.isfinite(sample) & (sample != 0)
    if used is not None:
        usable &= used[::stride]
    return _extreme(0, sample, usable), _extreme(1, sample, usable)


def no_origin(values: AnyArray, dtype: np.dtype) -> Pair:
    zero = np.zeros(values.shape[1], dtype)
    return Pair(zero, zero)


def narrowed(values: AnyArray, dtype: np.dtype, origin: Pair | None) -> tuple[AnyArray, Pair]:
    """(n, columns) values less an origin if casting them to dtype would round, and that origin."""
    if not loses_digits(values, dtype) and (origin is None or not np.any(fetch(origin))):
        return values, no_origin(values, dtype)
    origin = origin or split(common_offset(*sampled_range(values)), dtype)
    return subtract(split(values, dtype), origin), origin
