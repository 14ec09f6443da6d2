"""Going back to the rows, for the digits that a reduction cannot give."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._linear.least_squares import Solution
from jaxreg._linear.rows import Rows, Source
from jaxreg._numerics import extended
from jaxreg._numerics.arrays import dot
from jaxreg._numerics.extended import Pair
from jaxreg._numerics.programs import program
from jaxreg._optim.cost import Problem


class _Slope(NamedTuple):
    """Σ w·r² / 2 and its gradient."""

    value: Pair  # (series,)
    gradient: Pair  # (terms, series)


def cost_and_gradient(problem: Problem, coef: Array) -> tuple[Array, Array]:
    """(series,) and (terms, series), for a problem whose y is (rows, series)."""

    def of_series(y: Array, coef: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(problem._replace(y=y).cost)(coef)

    return jax.vmap(of_series, in_axes=1, out_axes=-1)(problem.y, coef)


def ridge_rows(ridge: Array, penalty: Array, series: int) -> Problem:
    zeros = jnp.zeros((len(penalty), series), penalty.dtype)
    return Problem(penalty, zeros, jnp.full(len(penalty), ridge))


def _plain_slope(block: Rows, origin: Array, coef: Pair) -> _Slope:
    return _Slope(*map(Pair.of, cost_and_gradient(Problem(*block.centred(origin)), coef.high)))


def _precise_slope(block: Rows, origin: Array, coef: Pair) -> _Slope:
    terms, y, weights = block.centred_precisely(origin)
    residuals = extended.add(extended.matmul(terms, coef), y.times(-1))
    weighted = extended.multiply(residuals, Pair.of(weights[:, None]))
    gradient = extended.matmul(Pair(terms.high.T, terms.low.T), weighted)
    return _Slope(Pair.of(jnp.sum(weighted.high * residuals.high, axis=0) / 2), gradient)


@program()
def _add_slopes(a: _Slope, b: _Slope) -> _Slope:
    return _Slope(*map(extended.add, a, b, strict=True))


@program()
def _newton_step(
    coef: Pair, slope: _Slope, root: Array, ridge: Array | None, penalty: Array
) -> tuple[Pair, Array]:
    """The corrected coefficients and their Σ w·r²."""
    value, gradient = slope.value.high, slope.gradient.high

    def ridge_part(coef: Array) -> tuple[Array, Array]:
        if ridge is None:
            return jnp.zeros_like(value), jnp.zeros_like(gradient)
        return cost_and_gradient(ridge_rows(ridge, penalty, len(value)), coef)

    extra_value, extra_gradient = ridge_part(coef.high)
    whitened = dot(root.T, gradient + extra_gradient)
    coef = extended.add(coef, Pair.of(-dot(root, whitened)))
    rss = 2 * (value + extra_value - ridge_part(coef.high)[0]) - jnp.sum(whitened**2, axis=0)
    return coef, jnp.maximum(rss, 0)


def refine(
    source: Source,
    origin: Array,
    solution: Solution,
    ridge: Array | None,
    penalty: Array,
    *,
    precise: bool,
) -> tuple[Pair, Array]:
    """Newton steps on the rows' own gradient; in double-double if `precise`."""

    def step(coef: Pair) -> tuple[Pair, Array]:
        visit = _precise_slope if precise else _plain_slope
        slope = source.fold(visit, origin, coef, combine=_add_slopes)
        return _newton_step(coef, slope, solution.root, ridge, penalty)

    coef, rss = step(Pair.of(solution.coef))
    # A second step has the same shapes, so it costs no compilation when concrete.
    return step(coef) if precise else (coef, rss)
