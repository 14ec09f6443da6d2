"""A checksum of a fit's response and weights, by which `anova` and `influence` know its data."""

from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np

from jaxreg._frontend import scaling, sharding
from jaxreg._frontend.data import Data
from jaxreg._frontend.linear import routes
from jaxreg._frontend.placement import AnyArray, Placement, fetch, namespace
from jaxreg._numerics.arrays import by_precision

_BLOCK_SIZE = 2**16  # values of host data whose temporaries stay in cache
_MAX_MULTIPLIER = 2.0**-30  # keeps a sum of up to 2³⁰ rows from overflowing


class _Projection(NamedTuple):
    """(1 or series,) each."""

    total: AnyArray  # Σ multiplier·value
    magnitude: AnyArray  # the largest |value|, which sets the rounding of `total`


class Checksum(NamedTuple):
    """Projections of the rows in use on pseudo-random multipliers of their positions."""

    row_count: AnyArray  # (): the rows that any series uses, so dropped rows take no position
    ones: AnyArray  # (1,): the sum of the multipliers
    y: _Projection  # before any offset is subtracted
    weights: _Projection
    y_epochs: AnyArray  # (1 or series,): what y is counted from

    def matches(self, other: Checksum) -> bool:
        """Both the rounding of a projection and the effect of other data grow as √rows."""
        a, b = fetch((self, other))
        rounding = max(by_precision(each.ones, single=5e-7, double=1e-12) for each in (a, b))
        tolerance = rounding * _MAX_MULTIPLIER * float(a.row_count) ** 0.5
        shift = a.y_epochs - b.y_epochs
        y_size = np.maximum(a.y.magnitude, b.y.magnitude) + np.abs(shift)
        has_other_y = np.abs(a.y.total - b.y.total + shift * a.ones) > tolerance * y_size
        weight_size = np.maximum(a.weights.magnitude, b.weights.magnitude)
        has_other_weights = np.abs(a.weights.total - b.weights.total) > tolerance * weight_size
        return not np.any(has_other_y | has_other_weights)


class ChecksumRows(NamedTuple):
    y: AnyArray  # (n, series), as it was given
    weights: AnyArray | None  # (n, 1 or series)
    is_used: AnyArray | None  # (n, 1 or series)
    nullable: AnyArray | None = None  # (n, series): entries where this is NaN are unused too


def _compute_multipliers(positions: AnyArray, dtype: np.dtype) -> AnyArray:
    """Return pseudo-random multipliers of 16 bits, which repeat every `_BLOCK_SIZE` positions."""
    bits = (positions & np.uint32(_BLOCK_SIZE - 1)) * np.uint32(0x9E3779B1)
    integers = ((bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)).view(np.int32) >> 16
    return integers.astype(dtype) * (_MAX_MULTIPLIER / 2**15)


@cache
def _get_multiplier_table() -> np.ndarray:
    """Two periods, in float64 because NumPy does not sum products pairwise."""
    return _compute_multipliers(np.arange(2 * _BLOCK_SIZE, dtype=np.uint32), np.dtype(float))


@partial(scaling.on_either, static=("dtype",))
def _add_block(earlier: Checksum, rows: ChecksumRows, dtype: np.dtype) -> Checksum:
    xp = namespace(*rows, earlier.row_count)
    is_used = rows.is_used
    if rows.nullable is not None:
        has_y = rows.nullable == rows.nullable
        is_used = has_y if is_used is None else is_used & has_y
    if xp is np and (is_used is None or is_used.all()):
        is_used = None
        start = int(earlier.row_count) % _BLOCK_SIZE + 1
        multipliers = _get_multiplier_table()[start : start + len(rows.y)]
        row_count = earlier.row_count + np.uint32(len(rows.y))
    else:
        is_row_used = True
        positions = xp.arange(1, len(rows.y) + 1, dtype=np.uint32)
        if is_used is not None:
            is_row_used = sharding.whole_rows(is_used.any(axis=1))
            positions = xp.cumsum(is_row_used, dtype=np.uint32)
        positions += earlier.row_count
        multipliers = _compute_multipliers(positions, np.dtype(float) if xp is np else dtype)
        multipliers = xp.where(is_row_used, multipliers, 0)
        row_count = positions[-1]

    def add_values(sums: _Projection, values: AnyArray, mask: AnyArray | None) -> _Projection:
        values = values if mask is None else xp.where(mask, values, values.dtype.type(0))
        if xp is np:
            total = np.einsum("n,ns->s", multipliers, values)
        else:
            values = jax.lax.stop_gradient(values.astype(dtype))
            total = (multipliers[:, None] * values).sum(axis=0)
        magnitude = xp.maximum(sums.magnitude, abs(values).max(axis=0).astype(dtype))
        return _Projection(sums.total + total.astype(dtype), magnitude)

    ones = multipliers.sum(keepdims=True).astype(dtype)
    if rows.weights is None:
        weights = _Projection(
            earlier.weights.total + ones, xp.maximum(earlier.weights.magnitude, 1)
        )
    else:
        weights = add_values(earlier.weights, rows.weights, rows.weights > 0)
    y = add_values(earlier.y, rows.y, is_used)
    return Checksum(row_count, earlier.ones + ones, y, weights, earlier.y_epochs)


def compute_checksum(
    rows: ChecksumRows, placement: Placement, earlier: Checksum | None = None
) -> Checksum:
    """Return the checksum of `rows`, added to that of a stream's `earlier` chunks."""
    zeros = np.zeros(1, placement.dtype)
    empty = _Projection(zeros, zeros)
    total = earlier or Checksum(np.uint32(0), zeros, empty, empty, zeros)
    if not placement.host:
        return _add_block(total, rows, placement.dtype)  # type: ignore[no-any-return]
    length = max(_BLOCK_SIZE // rows.y.shape[1], 8)
    with np.errstate(all="ignore"):
        for first in range(0, len(rows.y), length):
            block = ChecksumRows._make(a if a is None else a[first : first + length] for a in rows)
            total = _add_block(total, block, placement.dtype)
    return total


def compute_fit_checksum(data: Data, job: routes.Job, earlier: Checksum | None = None) -> Checksum:
    y = data.y if data.y_with_offset is None else data.y_with_offset
    rows = ChecksumRows(y, data.weights, job.is_used, data.y if job.rows.drop else None)
    checksum = compute_checksum(rows, data.place, earlier)
    return checksum._replace(y_epochs=data.y_epochs().astype(data.place.dtype))
