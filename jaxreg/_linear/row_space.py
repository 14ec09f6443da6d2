"""Fits with more columns than rows, in O(n²p).

The slopes of least norm, and those under a ridge, lie in the span of the centred rows. So the fit
is made on the rows' n coordinates in an orthonormal basis of that span, and lifted back.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._linear.least_squares import column_noise, openness
from jaxreg._linear.rows import Rows
from jaxreg._numerics.arrays import argmax, dot, nonzero_or_one, norm
from jaxreg._numerics.dense import tall_svd
from jaxreg._numerics.programs import program


class RowSpace(NamedTuple):
    centre: Array  # (p,), in the rows' units
    raw_centre: Array  # (p,)
    unit: Array  # (p,): of each column
    directions: Array  # (p, n): orthonormal in those units, or zero
    # (p,): the data cannot tell a query whose part outside the span, times this, outweighs the rest
    openness: Array
    penalised: Array  # (): whether a ridge sets the slopes that the rows leave open
    # (p, series): slopes outside the span. They are zero, but their derivatives need not be.
    outside: Array | None = None

    def coordinates(self, centred: Array) -> Array:
        """(m, p) → (m, n)"""
        return dot(centred / self.unit, self.directions)

    def lifted(self, theta: Array) -> Array:
        """(1 + n, k) → (1 + p, k): coefficients of the coordinates as those of raw x."""
        return self.with_intercept(theta[0], dot(self.directions, theta[1:]) / self.unit[:, None])

    def with_intercept(self, level: Array | float, slopes: Array) -> Array:
        return jnp.concatenate([(level - dot(self.raw_centre, slopes))[None], slopes])

    def unexplained(self, centred: Array) -> Array:
        """(m, 1): the size of what rows (m, p) have outside the span."""
        inside = dot(self.coordinates(centred), self.directions.T) * self.unit
        return jnp.max(jnp.abs(centred - inside) * self.openness, axis=1, keepdims=True)

    def unexplained_terms(self) -> Array:
        """(1 + p, 1): the same for each raw coefficient, without a p × p matrix."""
        p, n = self.directions.shape
        leverage = jnp.sum(self.directions**2, axis=1)
        rough = jnp.sqrt(jnp.maximum(1 - leverage, 0)) * self.openness
        # Leverages sum to n at most. Only those near 1 lose their complement in rounding.
        highest = lax.top_k(leverage, min(n + 1, p))[1]
        rows = (highest[:, None] == jnp.arange(p, dtype=highest.dtype)).astype(leverage.dtype)
        slopes = rough[:, None].at[highest].set(self.unexplained(rows))
        return jnp.concatenate([self.unexplained(-self.raw_centre[None]), slopes])


def _following(directions: Array, rows: Array, inverse: Array) -> Array:
    """The directions rowsᵀ·inverse, with the derivatives that keep them in the rows' span."""
    moved = directions + dot((rows - lax.stop_gradient(rows)).T, inverse)
    for _ in range(2):  # Newton–Schulz steps, which keep them orthonormal to the third order
        moved = 1.5 * moved - dot(moved, dot(moved.T, moved)) / 2
    return moved


@program("follow", effort="usual")
def projected(
    rows: Rows, x_offset: Array, ridge: Array | None, follow: bool
) -> tuple[RowSpace, Array]:
    """The space, and the rows' coordinates (n, n). With `follow`, it has derivatives."""
    origin = jnp.zeros(rows.x.shape[1] + rows.y.shape[1], rows.y.dtype)
    terms, _, weights = rows.centred(origin)
    x, shares = terms[:, 1:], weights / nonzero_or_one(weights.sum()) * rows.intercept
    # By way of one row, a constant column is centred on exact zeros.
    anchor = x[argmax(weights)] * rows.intercept
    centre = lax.stop_gradient(anchor + dot(shares, x - anchor))
    centred = x - centre
    weighted = (centred - dot(shares, centred)) * jnp.sqrt(lax.stop_gradient(weights))[:, None]
    fixed, total = lax.stop_gradient((weighted, weights.sum()))
    lengths, noise, rounding = column_noise(norm(fixed, axis=0), centre, total)
    constant, penalised = jnp.isinf(lengths), jnp.asarray(ridge is not None and ridge > 0)
    unit = jnp.where(constant | penalised, 1, lengths)
    size = jnp.where(constant, 0, lengths / unit)
    columns = jnp.where(constant, 0, fixed / unit).T
    if ridge is None:
        left, values, right = tall_svd(columns)
    else:
        # Householder's method keeps the digits of small rows if the large ones come first.
        order = jnp.argsort(-size)
        left, values, right = tall_svd(columns[order])
        left = jnp.zeros_like(left).at[order].set(left, unique_indices=True)
    kept = values > dot(noise * size, jnp.abs(left))
    directions = jnp.where(kept & ~constant[:, None], left, 0)
    if follow:
        inverse = jnp.where(kept & penalised, right.T / nonzero_or_one(values), 0)
        directions = _following(directions, weighted, inverse)
    open_by = jnp.where(penalised, 0, openness(norm(noise, axis=0) * unit))
    open_by = jnp.where(constant, openness(rounding), open_by)
    space = RowSpace(centre, centre + x_offset, unit, directions, open_by, penalised)
    # The fit must still see which rows have a gap or a fault.
    fault = jnp.where(jnp.isinf(rows.x).any(axis=1), jnp.inf, 0)
    fault = jnp.where(jnp.isnan(rows.x).any(axis=1), jnp.nan, fault)
    return space, space.coordinates(centred) + fault[:, None].astype(x.dtype)


def with_outside(space: RowSpace, rows: Rows, theta: Array, ridge: Array) -> RowSpace:
    """For squared error's theta (1 + n, series), from ridge·slopes = Xᵀ·W·residuals.

    The span follows its rows, but cannot follow equal rows apart, or a row that gains a weight.
    """
    origin = jnp.append(space.centre, jnp.zeros_like(theta[0]))
    terms, y, weights = rows.centred(origin)
    residuals = y - theta[0] - dot(space.coordinates(terms[:, 1:]), theta[1:])
    pull = dot(terms[:, 1:].T, weights[:, None] * residuals)
    pull -= dot(space.directions, dot(space.directions.T, pull))
    pull = jnp.where(space.penalised, pull / jnp.where(space.penalised, ridge, 1), 0)
    return space._replace(outside=pull - lax.stop_gradient(pull))
