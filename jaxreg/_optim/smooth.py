"""A user's loss, of which nothing is known but its two derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._numerics.arrays import dot, epsilon
from jaxreg._numerics.dense import inverse
from jaxreg._optim import implicit
from jaxreg._optim.cost import Expansion, Problem
from jaxreg._optim.descent import default_tol
from jaxreg._optim.newton import newton
from jaxreg._optim.objective import Errors, Minimum, Objective, Passes
from jaxreg._optim.selection import is_pinned
from jaxreg._optim.status import Status, first_that_holds

LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


def _squares(problem: Problem, theta: Array) -> tuple[Array, Array]:
    return dot(problem.weights, problem.y**2), dot(problem.weights, problem.eta(theta) ** 2)


def _least_squares(problem: Problem) -> tuple[Array, Array]:
    residuals = problem.y - problem.eta(None)
    return problem.moments(problem.weights * residuals), dot(problem.weights, problem.y**2)


def _costs(problem: Problem, points: Array) -> Array:
    return jax.vmap(problem.cost)(points)


def starts(objective: Passes) -> tuple[Array, Array, Array]:
    """Three points (3, terms), their costs, and a radius for the first step.

    Least squares suits a loss of residuals; zero or a flat line suits one with a link.
    """
    fitted, squares = objective.sum_rows(_least_squares)
    points = jnp.stack([0 * fitted, fitted, jnp.where(jnp.arange(len(fitted)) == 0, fitted, 0)])
    costs = objective.sum(_costs, points)
    return points, jnp.where(jnp.isfinite(costs), costs, jnp.inf), 4 * jnp.sqrt(squares)


def status_at(objective: Passes, theta: Array, here: Expansion, tol: Any) -> Array:
    """A slope also vanishes at a saddle, and on the way to a minimum at infinity."""
    inverted = inverse(here.hessian)
    y_size, size = map(jnp.sqrt, objective.sum_rows(_squares, theta))
    # There the Newton step stays about as long as η is; at a minimum it is a sliver of η or of y.
    step = jnp.linalg.norm(dot(inverted, here.gradient))
    near = (step <= (1e-3 + 10 * tol) * (size + y_size / 250)) & inverted.any()
    return first_that_holds(
        (~jnp.isfinite(here.value + here.gradient.sum()), Status.DIVERGED),
        (~(near & here.is_stationary()), Status.MAX_STEPS),
    )


def _sum_probed_hessian(problem: Problem, theta: Array, step: Array) -> Array:
    """(terms, terms): the Hessian with each row's lesser curvature on the two sides of its η.

    The probes lie beyond η's uncertainty, which is the Newton `step` (terms,) and rounding.
    """
    problem, eta = problem.tamed(theta)
    size = jnp.abs(eta) + problem.gross().moved(jnp.abs(theta)) + jnp.minimum(jnp.abs(problem.y), 1)
    distance = 16 * jnp.abs(problem.moved(step)) + 8 * epsilon(eta) * size
    curvatures = jax.vmap(problem.slopes)(jnp.stack([eta - distance, eta + distance]))[1]
    return problem.gram(problem.weighted(jnp.fmin(curvatures[0], curvatures[1])))


def _is_isolated(objective: Passes, theta: Array, here: Expansion) -> Array:
    """Return False if the curvature at a stationary `theta` (terms,) ends right beside it.

    A search stops at the edge of a flat region, where the Hessian is still positive definite.
    """
    step = dot(inverse(here.hessian), here.gradient)
    probed = objective.sum_rows(_sum_probed_hessian, theta, step) + objective.penalty()
    rounding = 8 * epsilon(theta) * jnp.diag(jnp.diagonal(here.hessian))
    return inverse(probed - here.hessian / 1024 - rounding).any()


def search(objective: Passes) -> Minimum:
    points, costs, radius = starts(objective)
    found, tol = newton(objective, points[jnp.argmin(costs)], radius), default_tol(radius)
    here = objective.expansion(found.theta, 100 * tol)
    status = status_at(objective, found.theta, here, tol)
    is_flat = (status == int(Status.OK)) & ~_is_isolated(objective, found.theta, here)
    status = first_that_holds((is_flat, Status.MAX_STEPS), otherwise=status)
    return Minimum(found.theta, status, 0 * found.theta)


def is_unresolved(objective: Passes, direct: Minimum, theta: Array, start_cost: Array) -> Array:
    """Return True if `search` found no single minimum, and `theta` (terms,) has no lower cost."""
    costs = objective.sum(_costs, jnp.stack([direct.theta, theta]))
    rounding = 64 * epsilon(theta) * (jnp.abs(start_cost) + jnp.abs(costs[1]))
    return (direct.status == int(Status.MAX_STEPS)) & (costs[0] <= costs[1] + rounding)


def conditions(objective: Objective, theta: Array) -> implicit.Stationarity:
    return implicit.Stationarity(implicit.around(objective, theta))


def meat(
    problem: Problem, slope: Array, curvature: Array, bread: Array, power: Any
) -> tuple[Array, Array]:
    """Σ g·gᵀ / (1 − h)^power of the rows' gradients g, and a count of the leverages h of 1."""
    columns = problem.columns()
    leverage = problem.weighted(curvature) * jnp.sum(dot(columns, bread) * columns, axis=1)
    pinned = is_pinned(leverage)
    squares = problem.weighted(slope) ** 2 / jnp.where(pinned, 1, 1 - leverage) ** power
    return problem.gram(squares), jnp.sum(pinned, dtype=slope.dtype)


def sandwich(bread: Array, meat: Array, unit: Any = 1.0, known: Any = True) -> Errors:
    unit = jnp.asarray(unit, bread.dtype)
    return Errors(dot(bread, dot(meat, bread)), unit, bread, known & bread.any())


def _hessian(problem: Problem, theta: Array) -> Array:
    problem, eta = problem.tamed(theta)
    return problem.gram(problem.weighted(problem.slopes(eta)[1]))


def _meat(problem: Problem, theta: Array, bread: Array, power: int) -> tuple[Array, Array]:
    problem, eta = problem.tamed(theta)
    total, pinned = meat(problem, *problem.slopes(eta), bread, power)
    # A row that the fit passes through says nothing of its own variance.
    return total, pinned * ((power > 0) | (problem.kernel is not None))


def errors(objective: Passes, theta: Array, cov: str, _: Array) -> Errors:
    bread = inverse(objective.sum_rows(_hessian, theta) + objective.penalty())
    total, pinned = objective.sum_rows(_meat, theta, bread, LEVERAGE_POWERS.get(cov, 0))
    return sandwich(bread, total, known=pinned == 0)
