"""Descent on one query's squared error, whose window is reduced to a few rows."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._local.basis import Polynomial
from jaxreg._local.sample import Group
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import epsilon, nonzero_or_one
from jaxreg._numerics.dense import invert_triangle
from jaxreg._numerics.scale import exponent_of, ldexp
from jaxreg._optim.reduced import Reduced, Triangle
from jaxreg._optim.reduced_descent import RawUnits, ReducedDescent
from jaxreg._optim.status import Status


def descend(
    root: Array, minimum: Array, size: Array, basis: Polynomial, group: Group
) -> tuple[Array, Array]:
    """Coefficients (terms, series) and status (series,), with no derivative.

    `root` makes the terms orthonormal, and y has the moments `minimum` (terms, series) in those.
    The cost's own weights are size² times the ones that they were made with.
    """
    raw = basis.in_raw_powers(group.basis_origin, group.basis_scale)
    root, target, size, raw, group = lax.stop_gradient((root, minimum * size, size, raw, group))
    solver, series = group.solver, target.shape[1]
    assert solver is not None
    start = shift = tiles.pad_rows(group.y_origin[None], len(root))
    if solver.init is not None:
        solver = replace(solver, init=jnp.broadcast_to(solver.init, target.shape))
        start = ldexp(solver.init, -group.scaling.y) - shift
    dropped = jnp.diag(jnp.diagonal(root) == 0)
    factor = (invert_triangle(root + dropped) - dropped) * size
    weight_sum, first = factor[0, 0] ** 2, nonzero_or_one(factor[0, 0])

    # y is taken in units of its size in this window, which a far value does not change.
    sizes = jnp.concatenate([target / first, epsilon(start) * start])
    exponent = exponent_of(jnp.max(jnp.abs(sizes), axis=0))
    target = ldexp(target, -exponent)
    scaling = group.scaling._replace(y=group.scaling.y + exponent)
    mean = jnp.concatenate([factor[0, 1:], target[0]]) / first
    # No step depends on the remainder, which only gives the units.
    triangle = Triangle(factor[1:, 1:], target[1:], jnp.full(series, weight_sum))
    reduced = Reduced(weight_sum, weight_sum, 0 * weight_sum, 0 * mean, mean, triangle)
    units = RawUnits(raw, ldexp(shift, -exponent), scaling)
    descent = ReducedDescent(solver, reduced, root / size, units, None, True)
    walks = jax.vmap(descent.walk)(jnp.arange(series))
    coef = jnp.where(walks.status == int(Status.DIVERGED), 0, ldexp(walks.point.T, exponent))
    return coef, walks.status
