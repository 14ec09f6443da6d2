"""Any number of rows, reduced to O(p²) numbers on which the cost has the same values."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._numerics.arrays import dot, nonzero_or_one
from jaxreg._numerics.dense import householder
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import Scaling, ldexp
from jaxreg._numerics.tiles import pad_rows
from jaxreg._optim.cost import Problem, with_constant


class Triangle(NamedTuple):
    """The triangular factor of [X y], less the products of one series with another."""

    factor: Array  # (p, p), upper triangular
    projection: Array  # (p, series)
    remainder: Array  # (series,): the sum of squares that X cannot explain


class Reduced(NamedTuple):
    """Weighted rows of [X y], centred on their means. Without an intercept, means are zero."""

    row_count: Array  # () rows of positive weight
    weight_sum: Array  # ()
    log_weight_sum: Array  # ()
    origin: Array  # (p + series,): near the data, so that `mean` keeps its digits
    mean: Array  # (p + series,), from the origin
    triangle: Triangle

    @property
    def width(self) -> int:
        return self.triangle.factor.shape[-1]

    def total_squares(self) -> Array:
        """(series,): y's weighted sum of squares about its mean."""
        return jnp.sum(self.triangle.projection**2, axis=0) + self.triangle.remainder

    def problem(self, series: Array, intercept: bool) -> Problem:
        """The p + 2 rows that stand for one series, in the terms [1, x − origin]."""
        p, (factor, projection, remainder) = self.width, self.triangle
        means = with_constant(self.mean[None, :p], intercept)
        design = pad_rows(jnp.concatenate([means, with_constant(factor, False)]), p + 2)
        y = jnp.hstack([self.mean[p + series], projection[:, series], jnp.sqrt(remainder[series])])
        return Problem(design, y, jnp.ones_like(y).at[0].set(self.weight_sum))


def without_placeholders(values: Array, weights: Array) -> Array:
    """Zero for what a deleted row holds that is not finite, or whose square could overflow.

    Ordinary values stay, since the derivative with respect to a zero weight needs them. values
    is (n, columns), and weights (n, 1).
    """
    harmless = jnp.abs(values) < jnp.finfo(values.dtype).max ** 0.25
    return jnp.where((weights == 0) & ~harmless, 0, values)


def triangularise(x: Array, y: Array) -> Triangle:
    """Householder QR of rows x (n, p), applied to y (n, series)."""
    p = x.shape[1]
    x, y = (pad_rows(a, max(len(a), p + 1)) for a in (x, y))
    return Triangle(*householder(x, y))


def absorb(triangle: Triangle, x: Array, y: Array) -> Triangle:
    """The triangle after further rows x (n, p) and y (n, series)."""
    grown = triangularise(
        jnp.concatenate([triangle.factor, x]), jnp.concatenate([triangle.projection, y])
    )
    return grown._replace(remainder=grown.remainder + triangle.remainder)


@program()
def merge(a: Reduced, b: Reduced) -> Reduced:
    """The reduction of a's rows and b's together."""
    # The heavier side gives the origin, so an empty or negligible one cannot blur the means.
    swap = b.weight_sum > a.weight_sum
    a, b = jax.tree.map(lambda u, v: jnp.where(swap, v, u), (a, b), (b, a))
    weight_sum = a.weight_sum + b.weight_sum
    share = b.weight_sum / nonzero_or_one(weight_sum)
    gap = (b.origin - a.origin) + (b.mean - a.mean)
    between = jnp.sqrt(a.weight_sum * share) * gap[None]
    triangle = absorb(
        a.triangle,
        jnp.concatenate([b.triangle.factor, between[:, : a.width]]),
        jnp.concatenate([b.triangle.projection, between[:, a.width :]]),
    )
    return Reduced(
        a.row_count + b.row_count,
        weight_sum,
        a.log_weight_sum + b.log_weight_sum,
        a.origin,
        a.mean + share * gap,
        triangle._replace(remainder=triangle.remainder + b.triangle.remainder),
    )


def rescaled(reduced: Reduced, shift: Scaling) -> Reduced:
    """The reduction of the same rows with y and the weights times two to these powers."""
    (factor, projection, remainder), half = reduced.triangle, shift.weights >> 1
    odd = jnp.where(shift.weights & 1 == 1, 2**0.5, 1.0)
    columns = jnp.concatenate([jnp.zeros(reduced.width, shift.y.dtype), shift.y])
    log_shift = shift.weights.astype(factor.dtype) * math.log(2)
    return Reduced(
        reduced.row_count,
        ldexp(reduced.weight_sum, shift.weights),
        reduced.log_weight_sum + reduced.row_count * log_shift,
        ldexp(reduced.origin, columns),
        ldexp(reduced.mean, columns),
        Triangle(
            ldexp(factor * odd, half),
            ldexp(projection * odd, shift.y + half),
            ldexp(remainder, 2 * shift.y + shift.weights),
        ),
    )


def residual_squares(triangle: Triangle, slopes: Array) -> Array:
    """(series,): Σ w·r² at slopes (p, series) and the best intercept for them."""
    misfit = dot(triangle.factor, slopes) - triangle.projection
    return jnp.sum(misfit**2, axis=0) + triangle.remainder
