"""Maximum likelihood, with the errors and the deviances of R's `glm`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._numerics.arrays import by_precision, dot, epsilon, nonzero_or_one, safe_sqrt
from jaxreg._numerics.dense import cholesky, inverse, invert_triangle
from jaxreg._numerics.distributions import stirling_remainder
from jaxreg._numerics.loops import repeat, when
from jaxreg._numerics.programs import program
from jaxreg._optim import smooth
from jaxreg._optim.cost import Problem
from jaxreg._optim.losses import Likelihood, Logistic
from jaxreg._optim.newton import Search, newton
from jaxreg._optim.objective import Errors, Minimum, Objective, Passes
from jaxreg._optim.status import Status, first_that_holds

conditions = smooth.conditions

_MANY_ROWS = 2**16  # from here on, a search starts from the fit of a sample
_STRIDE = 16


def information(loss: Likelihood, eta: Array) -> Array:
    """Fisher's: the expected curvature. The loss is linear in y, so it is that at y's mean."""
    return Problem(eta, loss.mean(eta), eta, loss=loss).slopes(eta)[1]


def _totals(problem: Problem) -> tuple[Array, Array]:
    return jnp.sum(problem.weights), dot(problem.weights, problem.y)


def flat_level(loss: Likelihood, total: Array, y_total: Array) -> Array:
    """The η of y's mean, or 0 if that is infinite."""
    mean = y_total / nonzero_or_one(total)
    finite = jnp.isfinite(loss.link(mean))
    return loss.link(jnp.where(finite, mean, loss.mean(jnp.zeros_like(mean))))


def _flat_line(problem: Problem, level: Array) -> Array:
    return problem.moments(problem.weights * (level - problem.eta(None)))


@program()
def _limits(loss: Likelihood, total: Array, level: Array) -> tuple[Array, Array]:
    """A radius that lets η move by about 8, and the usual curvature."""
    return 8 * jnp.sqrt(total), information(loss, level)


def _from_flat_line(
    objective: Objective, tol: float | None = None, is_basis_row: Array | None = None
) -> tuple[Search, Array, tuple[Array, Array]]:
    orthonormal = objective if is_basis_row is None else objective.only(is_basis_row)
    total, y_total = orthonormal.sum_rows(_totals)
    level = flat_level(objective.loss, total, y_total)
    start, (radius, usual) = (
        orthonormal.sum_rows(_flat_line, level),
        _limits(objective.loss, total, level),
    )
    return (
        newton(objective, start, radius, tol or default_tol(start), usual),
        start,
        (radius, usual),
    )


@program(effort="most")
def _from_sample(sample: Objective) -> tuple[Array, Array, tuple[Array, Array]]:
    """A start, the inverse Hessian there (zero if the sample has no minimum), and the limits."""
    sample = sample.on(sample.rows._replace(weights=_STRIDE * sample.rows.weights))
    found, start, limits = _from_flat_line(sample, tol=1e-4)
    usable = found.here.is_stationary() & ~found.flat
    return jnp.where(usable, found.theta, start), usable * inverse(found.here.hessian), limits


def _gradient(problem: Problem, theta: Array) -> Array:
    return problem.moments(problem.weighted(problem.slopes(problem.eta(theta))[0]))


@program()
def _chord_step(theta: Array, inverted: Array, gradient: Array, radius: Array) -> Array:
    step = dot(inverted, gradient)
    return jnp.where(jnp.linalg.norm(step) < radius / 32, theta - step, theta)


def default_tol(values: Array) -> float:
    """One more step is taken after this, which squares it."""
    return by_precision(values, single=1e-6, double=1e-9)


def is_saturated(problem: Problem, theta: Array) -> Array:
    """Return (rows,): True where y is at an end of its range, and the fitted mean nearly is."""
    is_at_end = (problem.y == 0) | (problem.y == problem.loss.highest)
    return is_at_end & (jnp.abs(problem.loss.mean(problem.eta(theta)) - problem.y) < 1e-3)


def _evidence(problem: Problem, theta: Array, step: Array) -> tuple[Array, ...]:
    """Counts of the rows whose η the step still moves, and of those with y low, high and inside."""
    y, used = problem.y, problem.weights != 0
    low, high = y == 0, y == problem.loss.highest
    # The rounding of θ alone moves a far row's η, in proportion to its size.
    is_moving = jnp.abs(problem.moved(step)) > 0.25 + jnp.abs(problem.moved(theta)) / 1024
    kinds = is_moving, low, high, ~(low | high)
    return tuple(jnp.sum(kind & used, dtype=y.dtype) for kind in kinds)


@program()
def _newton_step(found: Search) -> tuple[Array, Array]:
    inverted = inverse(found.here.hessian)
    return -dot(inverted, found.here.gradient), inverted.any()


@program("penalised")
def _minimum(
    found: Search, step: Array, definite: Array, evidence: tuple[Array, ...], penalised: bool
) -> Minimum:
    # If the minimum is at infinity, every Newton step moves some row's η by 1 or more.
    (restless, low, high, inside), stationary = evidence, found.here.is_stationary()
    escapes = found.flat | (stationary & ~(definite & (restless == 0)))
    # That takes some y at an end of its range; against a ridge, all y at the same end.
    possible = (inside == 0) & (low * high == 0) if penalised else low + high > 0
    status = first_that_holds(
        (~jnp.isfinite(found.here.value), Status.DIVERGED),
        (escapes & possible, Status.SEPARATED),
        (escapes | ~stationary, Status.MAX_STEPS),
    )
    theta = found.theta + jnp.where(status == 0, step, 0)
    return Minimum(theta, status, found.theta + found.move - found.mark)


def _judged(objective: Passes, found: Search) -> Minimum:
    step, definite = _newton_step(found)
    evidence = objective.sum_rows(_evidence, found.theta, step)
    return _minimum(found, step, definite, evidence, objective.ridge is not None)


def search(objective: Passes, is_basis_row: Array | None = None) -> Minimum:
    """Return the minimum. The columns are orthonormal over `is_basis_row` (rows,), or all rows."""
    if objective.row_count < _MANY_ROWS and isinstance(objective, Objective):
        found = _from_flat_line(objective, is_basis_row=is_basis_row)[0]
    else:
        orthonormal = objective if is_basis_row is None else objective.only(is_basis_row)
        # One row from each run, at a place that follows no period of the data.
        runs = np.arange(objective.row_count // _STRIDE)
        rows = (runs * _STRIDE + runs * 0.618034 % 1 * _STRIDE).astype(np.int32)
        start, inverted, (radius, usual) = _from_sample(objective.on(orthonormal.take(rows)))  # type: ignore[arg-type]
        # Steps with the sample's Hessian gain a digit or two each, and cost a third as much.
        start = repeat(
            lambda at: _chord_step(at, inverted, orthonormal.sum(_gradient, at), radius), start, 3
        )
        found = newton(objective, start, radius, default_tol(start), usual)
    return _judged(objective, found)


def is_ill_conditioned(status: Array, bread: Array, unused: Array) -> Array:
    """Whether a search should go on in other coordinates. A far x that saturates can cause it."""
    bread = jnp.where(jnp.diag(unused), jnp.mean(jnp.diagonal(bread) * ~unused), bread)
    spread = jnp.trace(bread) * jnp.trace(inverse(bread)) / len(bread) ** 2
    stopped = (status == int(Status.SEPARATED)) | (status == int(Status.MAX_STEPS))
    return stopped | (spread > by_precision(bread, single=1e2, double=1e6))


def rewhitened(objective: Passes, theta: Array) -> tuple[Array, Minimum]:
    """Coordinates (terms, terms) in which the curvature at θ is even, and a search from there."""
    hessian, used = objective.expansion(theta).hessian, ~objective.unused
    largest = nonzero_or_one(jnp.max(jnp.diagonal(hessian) * used))
    factor = cholesky(
        hessian / largest + 64 * epsilon(theta) * jnp.eye(len(theta), dtype=theta.dtype)
    )
    factor = jnp.where(
        jnp.isfinite(factor).all() & used, factor, jnp.eye(len(theta), dtype=theta.dtype)
    )
    stretch, total = invert_triangle(factor), objective.sum_rows(_totals)[0]
    stretched = objective.stretched(stretch)
    found = newton(
        stretched, dot(factor, theta), 8 * jnp.sqrt(total), 0.0, jnp.maximum(largest, 1e-4)
    )
    return stretch, _judged(stretched, found)


def _fisher(problem: Problem, theta: Array) -> tuple[Array, Array | None]:
    """The expected Hessian; and for a local fit, the variance of the gradient too."""
    expected = problem.weighted(information(problem.loss, problem.tamed(theta)[1]))
    local = None if problem.kernel is None else problem.gram(expected * problem.kernel)
    return problem.gram(expected), local


def pearson_squares(problem: Problem, eta: Array) -> Array:
    """(rows,): the weighted squares of the Pearson residuals."""
    expected = nonzero_or_one(information(problem.loss, eta))
    return problem.weighted(problem.slopes(eta)[0] ** 2 / expected)


def _pearson(problem: Problem, theta: Array) -> tuple[Array, Array]:
    return jnp.sum(pearson_squares(*problem.tamed(theta))), jnp.sum(problem.counts)


def _meat(problem: Problem, theta: Array, bread: Array, power: int) -> tuple[Array, Array]:
    problem, eta = problem.tamed(theta)
    return smooth.meat(
        problem, problem.slopes(eta)[0], information(problem.loss, eta), bread, power
    )


def dispersion(objective: Passes, theta: Array, model_df: Array, unit_weight: Array) -> Array:
    """For the scaled weights, among which the caller's 1 is `unit_weight`."""
    if objective.loss.known_dispersion:
        return unit_weight
    squares, count = objective.sum_rows(_pearson, theta)
    return squares / jnp.where(count > model_df, count - model_df, 1)


def errors(objective: Passes, theta: Array, cov: str, unit_weight: Array) -> Errors:
    """A local fit's are locfit's; an unknown dispersion is then left to the caller."""
    fisher, local = objective.sum_rows(_fisher, theta)
    bread = inverse(fisher + objective.penalty())
    if cov != "classic":
        power = smooth.LEVERAGE_POWERS[cov]
        meat, pinned = objective.sum_rows(_meat, theta, bread, power)
        return smooth.sandwich(bread, meat, known=pinned * power == 0)
    if local is not None:
        return smooth.sandwich(
            bread, local, jnp.sqrt(unit_weight) if objective.loss.known_dispersion else 1
        )
    unit = safe_sqrt(dispersion(objective, theta, jnp.sum(bread * fisher), unit_weight))
    if objective.ridge is None:
        return Errors(bread, unit, bread, bread.any())
    return smooth.sandwich(bread, fisher, unit)


def _without_design(problem: Problem) -> tuple[Array, Array, Array | None]:
    return problem.y, problem.weights, problem.offset


@program("intercept", effort="usual")
def _null_level(constant: Objective, intercept: bool) -> Array:
    total, y_total = constant.sum_rows(_totals)
    level = flat_level(constant.loss, total, y_total) * intercept
    if constant.rows.offset is None or not intercept:
        return level
    # The deviance is least here, so this level needs no derivative.
    root = lax.rsqrt(nonzero_or_one(total)).reshape(1, 1)
    return (_from_flat_line(lax.stop_gradient(constant.in_coordinates(root)))[0].theta * root)[0, 0]


def null_level(objective: Passes, intercept: bool) -> Array:
    """(): the η, less the offset, of the model without predictors."""
    y, weights, offset = objective.each_row(_without_design)
    rows = Problem(jnp.ones((len(y), 1), y.dtype), y, weights, loss=objective.loss, offset=offset)
    return _null_level(Objective(rows, axes=objective.axes), intercept)


def _deviances(
    problem: Problem, theta: Array, level: Array, unit_weight: Array
) -> tuple[Array, ...]:
    (problem, eta), loss = problem.tamed(theta), problem.loss
    null, y = level + jnp.where(problem.weights != 0, problem.eta(None), 0), problem.y

    def sums(score: Any, saturated: Any) -> tuple[Array, ...]:
        deviances = (jnp.sum(problem.weighted(score(a, y))) for a in (eta, null))
        return (
            *deviances,
            jnp.sum(jnp.where(problem.weights != 0, saturated, 0 * y)),
            jnp.sum(problem.weights),
        )

    def in_full() -> tuple[Array, ...]:
        return sums(loss.score, loss.saturated(y, problem.weights / unit_weight))

    if not isinstance(loss, Logistic):
        return in_full()
    # A perfect fit of outcomes of 0 and 1 has no loss, which spares them a dozen logarithms.
    return when(jnp.any(y * (1 - y) != 0), in_full, sums(lambda a, y: 2 * loss(a, y), 0))


def measures(
    objective: Passes, theta: Array, intercept: bool, unit_weight: Array
) -> tuple[Array, Array, Array]:
    """The deviance and the null deviance, for the scaled weights; and the log-likelihood."""
    level = null_level(objective, intercept)
    deviance, null, saturated, total = objective.sum_rows(_deviances, theta, level, unit_weight)
    null = jnp.maximum(null, 0)
    if objective.loss.known_dispersion:
        return deviance, null, saturated - deviance / unit_weight / 2
    # As in R, the gamma's shape is the weights' sum over the deviance.
    shape = total / nonzero_or_one(deviance)
    each = jnp.log(shape) - stirling_remainder(shape) + 1 / 2
    return deviance, null, jnp.where(deviance > 0, saturated + each * total / unit_weight, jnp.inf)
