"""Sorting and medians. XLA's CPU sort is slow, so NumPy does those for concrete CPU arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._frontend.placement import (
    AnyArray,
    in_parallel,
    is_traced,
    namespace,
    padded,
    thread_count,
)
from jaxreg._numerics.loops import when
from jaxreg._numerics.programs import program
from jaxreg._numerics.tiles import LEAF, capacity, ceil_div, on_accelerator, power_of_two_at_least


def in_host_memory(values: AnyArray) -> AnyArray:
    """A concrete array on one CPU device as a NumPy view of it; any other as it is."""
    concrete = isinstance(values, jax.Array) and not is_traced(values)
    if concrete and len(values.devices()) == 1 and not on_accelerator():
        return np.asarray(values)
    return values if isinstance(values, np.ndarray) else jax.lax.stop_gradient(values)


def _packed_argsort(keys: np.ndarray) -> np.ndarray:
    """NumPy sorts values much faster than indices, so each index rides in its key's last bits."""
    mask = np.uint64(2 ** len(keys).bit_length() - 1)
    packed = np.fmin(keys, np.finfo(float).max, dtype=float)  # NaN too becomes the greatest
    bits = np.fmax(packed, np.finfo(float).min, out=packed).view(np.uint64)
    bits &= ~mask
    bits |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    # Keys that differ only in those bits may be out of order, so they are sorted again in full.
    alike = (bits[1:] ^ bits[:-1]) <= mask
    places = np.flatnonzero(np.append(alike, False) | np.append(False, alike))
    order = np.bitwise_and(bits, mask, out=bits).view(np.int64)
    unsure = order.take(places)
    order[places] = unsure.take(keys.take(unsure).argsort(kind="stable"))
    return order


def argsort(keys: AnyArray) -> AnyArray:
    """The order of keys (n,), with NaN last."""
    keys = in_host_memory(keys)
    xp = namespace(keys)
    if xp is np and len(keys) < 4096:
        return keys.argsort()
    sort: Any = _packed_argsort if xp is np else lambda k: jnp.argsort(k).astype(jnp.int32)
    return when(
        ~xp.all(keys[1:] >= keys[:-1]), lambda: sort(keys), xp.arange(len(keys), dtype="int32")
    )


def spatial_order(points: AnyArray, scale: AnyArray) -> AnyArray:
    """An order of points (n, p) that keeps neighbours together, with missing points last.

    One predictor is sorted. Several are halved again and again along the side that is longest in
    units of `scale` (p,), so that every aligned run of 2^k leaves lies in a small box.
    """
    if points.shape[1] == 1:
        return argsort(points[:, 0])
    points, scale = in_host_memory(points), in_host_memory(scale)
    xp = namespace(points, scale)
    leaves, leaf = power_of_two_at_least(ceil_div(len(points), LEAF)), LEAF
    known = padded(xp.isfinite(points).all(axis=1), leaves * leaf, False)
    columns = xp.where(known, padded(points * scale, leaves * leaf).T, np.nan)
    order, levels = xp.arange(leaves * leaf, dtype="int32"), leaves.bit_length() - 1
    most: Any = np.fmax.reduce if xp is np else jnp.nanmax
    least: Any = np.fmin.reduce if xp is np else jnp.nanmin
    for level in range(levels):
        cells = order.reshape(2**level, -1)
        values = xp.take(columns, cells, axis=1)
        longest = xp.argmax(most(values, axis=2) - least(values, axis=2), axis=0)
        keys = xp.fmin(values[longest, xp.arange(len(cells))], np.inf)
        halved = xp is np and level < levels - 1
        ranks = keys.argpartition(keys.shape[1] // 2) if halved else xp.argsort(keys, axis=1)
        order = xp.take_along_axis(cells, ranks, axis=1).reshape(-1)
    # The filling goes after the caller's own missing points, and is cut off.
    last = (~known[order]).astype("int8") + (order >= len(points)).astype("int8")
    return order[xp.argsort(last, stable=True)][: len(points)]


def _taken_on_host(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    if len(order) * math.prod(values.shape[1:]) < 2**19:
        return values.take(order, axis=0)
    taken = np.empty((len(order), *values.shape[1:]), values.dtype)
    parts = zip(*(np.array_split(a, thread_count()) for a in (order, taken)), strict=True)
    list(in_parallel(lambda part: values.take(part[0], 0, part[1], "clip"), list(parts)))
    return taken


def take_rows(values: AnyArray, order: AnyArray) -> AnyArray:
    if isinstance(values, np.ndarray) and isinstance(order, np.ndarray):
        return _taken_on_host(values, order) if values.flags.c_contiguous else values[order]
    return jnp.take(values, order, axis=0, mode="clip")


def _in_shared_length(rows: np.ndarray) -> np.ndarray:
    """With the last repeated, so that a device compiles few gathers and scatters."""
    return rows[np.minimum(np.arange(capacity(len(rows))), len(rows) - 1)]


def fetch_rows(values: AnyArray, rows: np.ndarray) -> np.ndarray:
    """Some rows of concrete values, on the host. The others do not leave an accelerator."""
    values = in_host_memory(values)
    if isinstance(values, np.ndarray):
        return values[rows]  # type: ignore[no-any-return]
    return np.asarray(take_rows(values, _in_shared_length(rows)))[: len(rows)]


def put_rows(values: AnyArray, rows: np.ndarray, new: AnyArray) -> AnyArray:
    """A copy of concrete values with some rows replaced."""
    values, new = in_host_memory(values), np.asarray(new)
    if not isinstance(values, np.ndarray):
        new = np.broadcast_to(new, (len(rows), *values.shape[1:]))
        return values.at[_in_shared_length(rows)].set(_in_shared_length(new))
    values = np.array(values)
    values[rows] = new
    return values


@program()
def _inverse_on_device(order: AnyArray) -> AnyArray:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


def inverse(order: AnyArray) -> AnyArray:
    """Where each row went."""
    if not isinstance(order, np.ndarray):
        return _inverse_on_device(order)
    places = np.empty_like(order)
    places[order] = np.arange(len(order), dtype=order.dtype)
    return places


def median(values: AnyArray, used: AnyArray) -> AnyArray:
    """(columns,): the median of the used values in each column of (n, columns), or 0."""
    if not is_traced(values, used):
        values, used = in_host_memory(values), in_host_memory(used)
    xp = namespace(values, used)
    count = xp.broadcast_to(used.sum(axis=0), values.shape[1:])
    ascending = xp.sort(xp.where(used, values, np.inf).T.copy(), axis=1)
    middle = xp.stack([xp.maximum(count - 1, 0) // 2, count // 2], axis=1)
    return xp.where(count > 0, xp.take_along_axis(ascending, middle, axis=1).mean(axis=1), 0)
