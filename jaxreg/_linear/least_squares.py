"""The direct solver: the minimum of the cost on reduced rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._numerics.arrays import dot, epsilon, nonzero_or_one, norm
from jaxreg._numerics.dense import invert_triangle, svd
from jaxreg._numerics.loops import when
from jaxreg._numerics.programs import program
from jaxreg._optim.cost import with_constant
from jaxreg._optim.reduced import Reduced, Triangle, absorb, residual_squares


class Solution(NamedTuple):
    """A fit of y − origin in the terms [1, x − origin]."""

    coef: Array  # (1 + p, series)
    root: Array  # (1 + p, 1 + p): root·rootᵀ is the (pseudo-)inverse of the cost's Hessian
    # (1 + p, 1 + p): the directions that the rows leave open, as large as they would be in root had
    # rounding alone set them. The data cannot tell terms·coef if terms·null outweighs terms·root.
    null: Array
    rss: Array  # (series,): Σ w·r²
    rank: Array  # ()
    inflation: Array  # (): the largest variance inflation factor, about the squared condition


class _Scaled(NamedTuple):
    triangle: Triangle  # with columns of unit length, or zero
    lengths: Array  # (p,): infinite for a constant column, which removes it
    noise: Array  # (p,): what rounding may have done to each column, against its length
    rounding: Array  # (p,): the length below which a column is constant


def penalised(triangle: Triangle, ridge: Array | None, penalty: Array | None) -> Triangle:
    """Add ridge·‖penalty·slopes‖² as extra rows; `penalty` (p, p) is the identity if None."""
    if ridge is None:
        return triangle
    rows = jnp.eye(len(triangle.factor), dtype=ridge.dtype) if penalty is None else penalty
    return absorb(triangle, jnp.sqrt(ridge) * rows, jnp.zeros_like(triangle.projection))


def column_noise(lengths: Array, centre: Array, weight_sum: Array) -> tuple[Array, Array, Array]:
    """The last three members of `_Scaled`, for centred columns of some lengths (p,)."""
    # Values far from zero were rounded on a coarse grid before they were centred.
    rounding = epsilon(lengths) * jnp.abs(centre) * jnp.sqrt(weight_sum)
    lengths = jnp.where(lengths > rounding, lengths, jnp.inf)
    return lengths, 32 * epsilon(lengths) + rounding / lengths / 2, rounding


def scaled_columns(reduced: Reduced, triangle: Triangle) -> _Scaled:
    centre = (reduced.origin + reduced.mean)[: reduced.width]
    found = column_noise(norm(triangle.factor, axis=0), centre, reduced.weight_sum)
    return _Scaled(triangle._replace(factor=triangle.factor / found[0]), *found)


def _assemble(
    reduced: Reduced,
    scaled: _Scaled,
    inverse: Array,
    null: Array,
    target: Array,
    rank: Array,
    intercept: bool,
) -> Solution:
    p = reduced.width
    root = inverse / scaled.lengths[:, None]
    slopes = dot(root, target)
    level = reduced.mean[p:] - dot(reduced.mean[:p], slopes)
    top = jnp.hstack(
        [intercept * lax.rsqrt(nonzero_or_one(reduced.weight_sum)), -dot(reduced.mean[:p], root)]
    )
    return Solution(
        coef=jnp.concatenate([level[None], slopes]),
        root=jnp.concatenate([top[None], with_constant(root, False)]),
        null=with_constant(jnp.concatenate([-dot(reduced.mean[None, :p], null), null]), False),
        rss=residual_squares(reduced.triangle, slopes),
        rank=jnp.where(reduced.row_count > 0, rank + intercept, 0).astype(jnp.int32),
        inflation=jnp.max(jnp.sum(inverse**2, axis=1), initial=1),
    )


def openness(blur: Array) -> Array:
    """The inverse of a length that is only rounding, with a margin; finite even if it is zero."""
    return 1 / jnp.where(blur > 0, 8 * blur, float(jnp.finfo(blur.dtype).tiny) ** 0.75)


@program("intercept")
def _full_rank(
    reduced: Reduced, ridge: Array | None, penalty: Array | None, intercept: bool
) -> tuple[Solution, _Scaled, Array]:
    scaled = scaled_columns(reduced, penalised(reduced.triangle, ridge, penalty))
    inverse = invert_triangle(scaled.triangle.factor)
    clear = jnp.sum(jnp.sqrt(jnp.sum(inverse**2, axis=1)) * scaled.noise) < 0.5
    inverse = jnp.where(clear, inverse, 0)
    rank = jnp.int32(reduced.width)
    # A ridge sets the slope of a constant column, but the data still say nothing of it.
    constant = ridge is not None and norm(reduced.triangle.factor, axis=0) <= scaled.rounding
    null = jnp.diag(jnp.where(constant, openness(scaled.rounding), 0))
    target = scaled.triangle.projection
    solution = _assemble(reduced, scaled, inverse, null, target, rank, intercept)
    return solution, scaled, ~clear & (reduced.row_count > 0)


@program("intercept")
def _least_norm(reduced: Reduced, scaled: _Scaled, intercept: bool) -> Solution:
    left, values, right = svd(scaled.triangle.factor)
    noise = dot(jnp.abs(right), scaled.noise)
    kept, lengths = values > noise, scaled.lengths[:, None]
    blur = jnp.where(jnp.isinf(lengths), scaled.rounding[:, None], lengths * noise[None])
    null = jnp.where(kept[None], 0, right.T * openness(blur))
    inverse = right.T * jnp.where(kept, 1 / nonzero_or_one(values), 0)
    target = dot(left.T, scaled.triangle.projection)
    return _assemble(reduced, scaled, inverse, null, target, jnp.sum(kept), intercept)


def solve(
    reduced: Reduced, ridge: Array | None, penalty: Array | None, intercept: bool
) -> Solution:
    """The least-squares fit; of least norm in scaled units where columns are dependent."""
    solution, scaled, doubtful = _full_rank(reduced, ridge, penalty, intercept)
    return when(doubtful, lambda: _least_norm(reduced, scaled, intercept), solution)
