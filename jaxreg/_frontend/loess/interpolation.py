"""`tolerance`: polynomials through exact fits, wherever further exact fits bear them out.

Queries in spatial order are cut into cells. A cell gets a quartic in each predictor, through a
lattice of exact fits on its box. It is kept if the box is small against the radius, its highest
terms are small, and it agrees with exact fits at some of its own queries. Other cells are cut
further, until exact fits at their queries cost less.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._frontend import ordering, scaling
from jaxreg._frontend.loess.smoother import Smoother
from jaxreg._frontend.placement import AnyArray, fetch, namespace, padded
from jaxreg._local import neighbours
from jaxreg._local.sample import LocalFits, Request, Sample
from jaxreg._local.series import as_group
from jaxreg._local.sorted_index import SortedIndex
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import by_precision, einsum, epsilon, nonzero_or_one
from jaxreg._numerics.chebyshev import lagrange
from jaxreg._numerics.programs import program

_POINTS = np.cos(np.pi * np.arange(5) / 4)
_HIGHEST_TERM = np.array([1, -2, 2, -2, 1]) / 8  # the coefficient of T4, from the values
_CHECKS = 12
_UNIT = 64  # queries; cells are runs of whole units


class _Cells(NamedTuple):
    centre: AnyArray  # (cells, p)
    half: AnyArray  # (cells, p)
    values: AnyArray  # (cells, 5^p, series)
    slopes: AnyArray  # (cells, 1, series) or None: times the radius, the part left out of `values`


def _follows_radii(smoother: Smoother) -> bool:
    """A span's radius is rough from query to query, though the fit is smooth in the radius.

    Along one predictor exact radii are cheap, so only the smooth part need be interpolated.
    """
    method = smoother.sample.method
    return method.by_span and method.presence != "own" and smoother.sample.x.shape[1] == 1


@program()
def _interpolate(cells: _Cells, points: Array, radii: Array | None) -> Array:
    """(cells, k, series), at points (cells, k, p)."""
    t = (points - cells.centre[:, None]) * (1 / nonzero_or_one(cells.half))[:, None]
    shares = jnp.ones_like(t[:, None, :, 0])
    for j in range(t.shape[2]):
        shares = shares[:, :, None] * lagrange(t[..., j], _POINTS)[:, None]
        shares = shares.reshape(len(t), -1, t.shape[1])

    if cells.values.shape[1:] == (5, 1):
        values = sum(shares[:, k, :, None] * cells.values[:, k, None] for k in range(5))
    else:
        values = einsum("cvk,cvs->cks", shares, cells.values)
    return jnp.asarray(values if radii is None else values + radii * cells.slopes)


@program(effort="usual")
def _at_units(sample: Sample, cells: _Cells, owner: Array, points: Array) -> Array:
    """(m, 1, series), at ordered points (m, p) whose units each have a cell (m / _UNIT,)."""
    units, group, radii = points.reshape(len(owner), _UNIT, -1), as_group(sample), None
    if cells.slopes is not None:
        radii = neighbours.radii(SortedIndex.of(group), group, sample.method, units.swapaxes(1, 2))
        radii = radii[..., None]
    values = _interpolate(jax.tree.map(lambda a: a[owner], cells), units, radii)
    return values.reshape(len(points), 1, -1)


@program()
def _boxes(units: Array) -> tuple[Array, Array]:
    return units.min(axis=1), units.max(axis=1)


def _in_shared_length[Tree](by_cell: Tree) -> Tree:
    return jax.tree.map(lambda a: padded(a, max(tiles.capacity(len(a)), 256)), by_cell)


def _deviation(y: AnyArray, weights: AnyArray) -> np.ndarray:
    """(series,). y is centred, and zero on the rows that are not in use."""
    xp = namespace(y)
    # LOESS leaves y room for its sums, but not for its squares.
    exponent = scaling.y_exponent(scaling.range_of(y, None), y.dtype)
    y = scaling.ldexp(y, -exponent)
    sums = fetch(((weights > 0).sum(axis=0), y.sum(axis=0), xp.einsum("ns,ns->s", y, y)))
    mean, mean_square = (total / np.maximum(sums[0], 1) for total in sums[1:])
    deviation = np.sqrt(np.maximum(mean_square * (1 - 100 * epsilon(y)) - mean**2, 0))
    return np.ldexp(deviation, fetch(exponent))


def _try_cells(
    exact: Smoother, low: np.ndarray, high: np.ndarray, checks: np.ndarray, allowed: np.ndarray
) -> tuple[_Cells, np.ndarray]:
    """Interpolants on boxes (cells, p), and which pass at the points `checks` (cells, k, p)."""
    (count, p), sample = low.shape, exact.sample
    centre, half = low + (high - low) / 2, (high - low) / 2
    lattice = centre[:, None] + half[:, None] * np.array(
        list(product(_POINTS, repeat=p)), low.dtype
    )

    def fit_at(smoother: Smoother, points: np.ndarray) -> list[np.ndarray]:
        fits = fetch(smoother.at(points.reshape(-1, p)))
        return [a.reshape(*points.shape[:2], -1) for a in (fits.value, fits.radius, fits.status)]

    values, radii, status = fit_at(exact, np.concatenate([lattice, checks], axis=1))
    (values, checked), (radii, check_radii) = (np.split(a, [5**p], axis=1) for a in (values, radii))
    cells, smooth_part = _Cells(centre, half, values, None), values
    if _follows_radii(exact):
        wider = replace(exact, sample=replace(sample, size=fetch(sample.size) * 1.002))
        wide_values, wide_radii, _ = fit_at(wider, lattice)
        slopes = (wide_values - values) / np.where(wide_radii > radii, wide_radii - radii, np.inf)
        slopes = slopes.mean(axis=1, keepdims=True)
        smooth_part = values - slopes * radii
        cells = _Cells(centre, half, smooth_part, slopes)

    given = cells, checks, check_radii if _follows_radii(exact) else None
    found = _interpolate(*_in_shared_length(given))
    misses = np.abs(fetch(found)[:count] - checked).max(axis=1)
    grid = smooth_part.reshape(count, *[5] * p, -1)
    highest = sum(
        np.abs(np.tensordot(grid, _HIGHEST_TERM, (axis, 0))).max(axis=tuple(range(1, p)))
        for axis in range(1, p + 1)
    )
    scale = fetch(sample.scale).max(axis=1) if sample.method.by_span else 1 / fetch(sample.size)
    small = (half * (scale if p > 1 else 1)).max(axis=1)[:, None] <= radii.min(axis=1)
    good = small & (status == 0).all(axis=1) & (misses <= allowed / 4) & (highest <= allowed)
    return cells, (good | (fetch(sample.status) != 0)).all(axis=1)


def _search(
    exact: Smoother, points: AnyArray, count: int, allowed: np.ndarray
) -> tuple[_Cells, np.ndarray]:
    """The interpolants found, and for each unit of queries its own, or −1."""
    p, units = points.shape[1], tiles.ceil_div(count, _UNIT)
    low, high = (a[:units] for a in fetch(_boxes(points.reshape(-1, _UNIT, p))))
    owner = np.full(units, -1)
    found: list[_Cells] = []
    # Larger cells would not be small against their windows, or seldom pass.
    size = max(
        tiles.power_of_two_below(units * exact.shares[0] / 4),
        1,
    )
    # A lone query costs several times what one in a dense tile does.
    while size * _UNIT >= 4 * (5**p + _CHECKS) and (owner < 0).any():
        every = np.arange(0, units, size)
        open_cells = owner[every] < 0
        starts = every[open_cells]
        lengths = np.minimum(size, units - starts)[:, None] * _UNIT
        places = starts[:, None] * _UNIT + (lengths * (np.arange(_CHECKS) + 0.5) / _CHECKS).astype(
            int
        )
        boxes = (
            np.minimum.reduceat(low, every)[open_cells],
            np.maximum.reduceat(high, every)[open_cells],
        )
        cells, good = _try_cells(exact, *boxes, fetch(points[places]), allowed)
        numbers = np.full(len(every), -1)
        first = sum([len(earlier.half) for earlier in found])
        numbers[open_cells] = np.where(good, first + np.arange(len(good)), -1)
        owner = np.maximum(owner, np.repeat(numbers, size)[:units])
        found.append(cells)
        size //= 4 if p == 1 else 2
    return (jax.tree.map(lambda *parts: np.concatenate(parts), *found) if found else None), owner  # type: ignore[return-value]


def at_ordered(
    smoother: Smoother, points: AnyArray, known: AnyArray, tolerance: float
) -> LocalFits:
    """Values within tolerance·sd(y) of the exact ones, at concrete points in spatial order."""
    sample, count = smoother.sample, int(fetch(known))
    if count < 4096 or tolerance < by_precision(points, single=1e-4, double=1e-9):
        return smoother.at_ordered(points, known)
    exact = smoother.of(request=Request(radius=True)).fixed(1024)
    allowed = tolerance * _deviation(sample.y, sample.weights)
    spare = np.arange(count, count - count % -_UNIT)
    if len(spare):  # the last unit is filled up with its last query
        points = ordering.put_rows(points, spare, points[count - 1])
    cells, owner = _search(exact, points, count, allowed)
    if (owner < 0).all():
        return smoother.at_ordered(points, known)

    owner = padded(owner, len(points) // _UNIT, -1)
    values = _at_units(exact.sample, _in_shared_length(cells), owner, points)
    rest = (np.flatnonzero(owner < 0)[:, None] * _UNIT + np.arange(_UNIT)).ravel()
    rest = rest[rest < count]
    status = np.zeros((len(points), 1), np.int8) + fetch(sample.status).astype(np.int8)
    if not len(rest):
        return LocalFits(values, status)
    fits = (exact if len(rest) <= 4096 else smoother).at(ordering.take_rows(points, rest))
    status = np.broadcast_to(status, np.broadcast_shapes(status.shape, fits.status[:1].shape))
    values = ordering.put_rows(values, rest, fits.value)
    return LocalFits(values, ordering.put_rows(status, rest, fits.status))
