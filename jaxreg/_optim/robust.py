"""M-estimates as R's `rlm` makes them: reweighted least squares, with the scale taken anew."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._numerics.arrays import by_precision, dot, epsilon, nonzero_or_one, pytree, safe_sqrt
from jaxreg._numerics.dense import inverse
from jaxreg._numerics.loops import iterate
from jaxreg._numerics.order_statistics import quantile, quantile_shares, typical_size
from jaxreg._numerics.programs import program
from jaxreg._optim import implicit, smooth
from jaxreg._optim.cost import Problem
from jaxreg._optim.losses import Huber
from jaxreg._optim.objective import Errors, Minimum, Objective, Passes
from jaxreg._optim.status import Status, first_that_holds

_NORMAL_MAD = 0.6745
_PATIENCE = 30
_MOST_STEPS = 2000


def _sizes(problem: Problem, theta: Array | None) -> tuple[Array, Array]:
    """(rows,) each: the absolute residuals at a weight of 1, and their counts."""
    residuals = jnp.where(problem.weights != 0, problem.y - problem.eta(theta), 0)
    return jnp.abs(residuals) * jnp.sqrt(problem.precisions), problem.counts


def scale_of(objective: Passes, theta: Array | None) -> Array:
    """The median absolute residual, made consistent for normal noise."""
    sizes, counts = objective.each_row(_sizes, theta)
    return quantile(sizes, counts, 0.5, objective.axes) / _NORMAL_MAD


def at_scale(problem: Problem, scale: Array) -> Problem:
    """With each row's threshold in y's units."""
    return problem._replace(loss=problem.loss.at_scale(scale * lax.rsqrt(problem.precisions)))


def _standardised(problem: Problem, theta: Array, scale: Array) -> tuple[Array, Array, Array]:
    """(rows,) each: η − y, and the loss's two derivatives, all in units of the scale."""
    residuals = jnp.where(problem.weights != 0, problem.eta(theta) - problem.y, 0) * (1 / scale)
    unit = at_scale(problem._replace(y=jnp.zeros_like(residuals)), jnp.ones_like(scale))
    return residuals, *unit.slopes(residuals)


class _Search(NamedTuple):
    steps: Any
    theta: Array
    length: Any  # of the last step, in scales
    move: Any  # that step
    pace: Any  # the share of a step that is taken
    by_huber: Any  # whether a bisquare is still looking for its start
    trusts_newton: Any
    goes_on: Any

    def is_near(self) -> Array:
        """Reweighting finds R's minimum, and Newton's method then reaches it sooner."""
        return self.trusts_newton & (self.length < 0.01) & (self.steps < _PATIENCE)


def _weighted_sums(problem: Problem, search: _Search, scale: Array) -> tuple[Array, Array]:
    residuals, slope, curvature = _standardised(problem, search.theta, scale)
    if not isinstance(problem.loss, Huber):
        _, *first = _standardised(problem._replace(loss=Huber()), search.theta, scale)
        slope, curvature = (
            jnp.where(search.by_huber, a, b) for a, b in zip(first, (slope, curvature), strict=True)
        )
    by_curvature = search.is_near() | (residuals == 0)
    weights = jnp.where(by_curvature, curvature, slope / nonzero_or_one(residuals))
    return problem.moments(problem.weights * slope), problem.gram(problem.weights * weights)


@program()
def _advance(
    search: _Search,
    sums: tuple[Array, Array],
    penalty: Array,
    scale: Array,
    floor: Array,
    count: Array,
) -> _Search:
    inverted = inverse(sums[1] + penalty)
    move = -dot(inverted, sums[0] + dot(penalty, search.theta / scale))
    length = jnp.linalg.norm(move) * lax.rsqrt(count)
    misled = search.is_near() & ~(inverted.any() & (length < 2 * search.length))
    rounding = 8 * epsilon(scale) * jnp.linalg.norm(search.theta / scale) * lax.rsqrt(count)
    tol = by_precision(scale, single=1e-6, double=1e-11) + rounding
    # If most residuals vanish, so does the scale, and the fit stays on those rows.
    settled = ((length <= jnp.where(search.by_huber, 1e-3, 0) + tol) & ~misled) | (scale <= floor)
    # The fit and its scale may overshoot each other for ever. Shorter steps end that.
    swings = (
        (dot(move, search.move) < 0) & (length > search.length / 2) & (search.steps > _PATIENCE)
    )
    pace = jnp.where(swings, search.pace / 2, jnp.minimum(search.pace * 1.1, 1))
    return _Search(
        search.steps + 1,
        search.theta + jnp.where(misled, 0, pace * scale * move),
        jnp.where(settled, jnp.inf, length),
        move,
        pace,
        search.by_huber & ~settled,
        (search.trusts_newton & ~misled) | settled,
        (search.by_huber | ~settled) & (search.steps < _MOST_STEPS) & jnp.isfinite(length),
    )


def _least_squares(problem: Problem) -> tuple[Array, Array]:
    return problem.moments(problem.weights * problem.y), jnp.sum(problem.counts)


def _rounding(objective: Passes) -> Array:
    """A scale that is only the rounding of a typical y."""
    typical = typical_size(objective.each_row(_sizes, None)[0], objective.axes)
    return jnp.maximum(4 * epsilon(typical) * typical, jnp.finfo(typical.dtype).tiny ** 0.9)


def search(objective: Passes) -> Minimum:
    (start, count), penalty = objective.sum_rows(_least_squares), objective.penalty()
    floor = _rounding(objective)

    def step(search: _Search) -> _Search:
        scale = jnp.maximum(scale_of(objective, search.theta), floor)
        sums = objective.sum_rows(_weighted_sums, search, scale)
        return _advance(search, sums, penalty, scale, floor, nonzero_or_one(count))

    far, by_huber = np.array(np.inf, start.dtype), np.bool_(not isinstance(objective.loss, Huber))
    last = iterate(
        step,
        _Search(
            np.int32(0), start, far, 0 * start, np.ones_like(far), by_huber, np.True_, np.True_
        ),
    )
    status = first_that_holds(
        (~jnp.isfinite(last.theta.sum()), Status.DIVERGED),
        (last.steps > _MOST_STEPS, Status.MAX_STEPS),
    )
    return Minimum(last.theta, status, jnp.zeros_like(start))


@pytree
class _WithScale(implicit.Stationarity):
    """The gradient vanishes at a scale that follows θ, so the Jacobian is not symmetric."""

    shares: Array  # (rows,): of the residuals that are the median

    def _gradient(self, theta: Array) -> Array:
        objective = self.objective
        median = objective.across_devices(dot(self.shares, _sizes(objective.rows, theta)[0]))
        scale = jnp.maximum(median / _NORMAL_MAD, jnp.finfo(theta.dtype).tiny ** 0.25)
        gradient = objective.on(at_scale(objective.rows, scale)).expansion(theta).gradient
        return gradient + jnp.where(objective.unused, theta, 0)

    def linearised(self, theta: Array) -> tuple[Array, Array]:
        jacobian = jax.jacfwd(self._gradient)(theta)
        return self._gradient(theta), dot(inverse(dot(jacobian.T, jacobian)), jacobian.T)


def conditions(objective: Objective, theta: Array) -> implicit.Stationarity:
    shares = quantile_shares(*_sizes(objective.rows, theta), 0.5, objective.axes)
    return _WithScale(implicit.around(objective, theta), shares)


def _rlm_sums(problem: Problem, theta: Array, scale: Array) -> tuple[Array, ...]:
    _, slope, curvature = _standardised(problem, theta, scale)
    counts, weights = problem.counts, problem.weights
    sums = counts.sum(), dot(weights, slope**2), dot(counts, curvature), dot(counts, curvature**2)
    squares = problem.gram(weights)
    return *sums, squares, squares if problem.kernel is None else problem.gram(weights * counts)


def _hessian(problem: Problem, theta: Array, scale: Array) -> Array:
    return problem.gram(problem.weights * _standardised(problem, theta, scale)[2])


def _meat(problem: Problem, theta: Array, scale: Array, *others: Any) -> tuple[Array, Array]:
    return smooth.meat(problem, *_standardised(problem, theta, scale)[1:], *others)


def errors(objective: Passes, theta: Array, cov: str, _: Array) -> Errors:
    """Huber's, with his correction for few rows. Their unit is the scale."""
    scale = scale_of(objective, theta)
    unit, real = nonzero_or_one(scale), scale > 4 * _rounding(objective)
    if cov != "classic":
        bread = inverse(objective.sum_rows(_hessian, theta, unit) + objective.penalty())
        power = smooth.LEVERAGE_POWERS[cov]
        meat, pinned = objective.sum_rows(_meat, theta, unit, bread, power)
        return smooth.sandwich(bread, meat, scale, (pinned * power == 0) & real)
    count, squares, first, second, gram, meat = objective.sum_rows(_rlm_sums, theta, unit)
    mean = nonzero_or_one(first / nonzero_or_one(count))
    bread = inverse(mean * gram + objective.penalty())
    terms = mean * jnp.sum(bread * meat)
    variance = (second - first * mean) / nonzero_or_one(count - 1)
    correction = 1 + terms * variance / (nonzero_or_one(count) * mean**2)
    spread = safe_sqrt(squares / nonzero_or_one(count - terms)) * correction
    return smooth.sandwich(bread, spread**2 * meat, scale, (count > terms + 1e-3) & real)
