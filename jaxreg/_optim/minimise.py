"""The minimum of any loss but squared error, with its derivatives and its errors.

Each kind of loss has a module with a `search`, the `conditions` that hold at its minimum, and its
`errors`. All work in coordinates where the weighted columns are orthonormal.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._numerics.arrays import dot, nonzero_or_one
from jaxreg._optim import implicit, likelihood, quantile, robust, smooth
from jaxreg._optim.cost import Problem
from jaxreg._optim.descent import Descent, Trajectory
from jaxreg._optim.losses import Bisquare, Family, Huber, Likelihood, Quantile, Robust
from jaxreg._optim.objective import Errors, Minimum, Objective, Passes
from jaxreg._optim.reduced_descent import RawUnits
from jaxreg._optim.row_descent import descend_on_rows
from jaxreg._optim.selection import Tally, is_pinned, tally
from jaxreg._optim.status import Status


def _method(loss: Family) -> Any:
    kinds = (Likelihood, likelihood), (Robust, robust), (Quantile, quantile)
    return next((module for kind, module in kinds if isinstance(loss, kind)), smooth)


def _followed(objective: Passes, found: Minimum) -> Minimum:
    theta = jnp.where(found.status == int(Status.DIVERGED), 0, found.theta)
    if isinstance(objective, Objective):
        theta = implicit.follow(_method(objective.loss).conditions, objective, theta)
    return found._replace(theta=theta)


def _fixed(objective: Passes) -> Passes:
    return lax.stop_gradient(objective) if isinstance(objective, Objective) else objective


def minimise(objective: Passes) -> Minimum:
    return _followed(objective, _method(objective.loss).search(_fixed(objective)))


def minimise_again(objective: Passes, theta: Array) -> tuple[Array, Minimum]:
    """For a likelihood that was ill conditioned at θ: new coordinates, and the minimum in those."""
    stretch, found = likelihood.rewhitened(_fixed(objective), lax.stop_gradient(theta))
    return stretch, _followed(objective.stretched(stretch), found)


def by_descent(
    objective: Objective, root: Array, raw: RawUnits, solver: Descent, recorded: int = 0
) -> tuple[Minimum, Trajectory]:
    """For an objective that `root` has yet to whiten. The trajectory is in its own coordinates."""
    whitened = objective.in_coordinates(root)
    cost, fixed, raw, solver = lax.stop_gradient((objective, whitened, raw, solver))
    # The direct search gives a robust loss its scale, and shows a flat or infinite minimum.
    direct = _method(cost.loss).search(fixed)
    points, costs, _ = smooth.starts(fixed)
    start = points[jnp.argmax(jnp.isfinite(costs))]
    if isinstance(cost.loss, Bisquare):
        start = robust.search(fixed.on(fixed.rows._replace(loss=Huber()))).theta
    if isinstance(cost.loss, Robust):
        scale = nonzero_or_one(robust.scale_of(fixed, direct.theta))
        cost = cost.on(robust.at_scale(cost.rows, scale))
    walk, end = descend_on_rows(cost, root, raw, solver, start, direct.theta, recorded)
    status = jnp.where(direct.status == int(Status.SEPARATED), direct.status, walk.status)
    if _method(cost.loss) is smooth:
        is_unresolved = smooth.is_unresolved(fixed, direct, end, costs.min())
        status = jnp.where(is_unresolved & (status == 0), direct.status, status)
    found = _followed(whitened, Minimum(end, status, direct.escape))
    point = jnp.where(status == int(Status.DIVERGED), 0, walk.point)
    moved = dot(root, found.theta - lax.stop_gradient(found.theta))
    return found, walk._replace(point=point + moved)


def errors_of(objective: Passes, found: Minimum, cov: str, unit_weight: Array) -> Errors:
    """The caller's weight of 1 is `unit_weight` among the objective's."""
    errors: Errors = _method(objective.loss).errors(objective, found.theta, cov, unit_weight)
    return errors._replace(known=errors.known & (found.status == 0))


def left_out(problem: Problem, eta: Array, reach: Array, scale: Array) -> tuple[Array, Tally]:
    """The leverages, and the score of each row's η after a Newton step without that row.

    `reach` (rows,) is how far η follows a pull on its own row; `scale` is a robust loss's.
    """
    loss = problem.loss
    scaled = (
        robust.at_scale(problem, nonzero_or_one(scale)) if isinstance(loss, Robust) else problem
    )
    slope, curvature = scaled.slopes(eta)
    curvature = likelihood.information(loss, eta) if isinstance(loss, Likelihood) else curvature
    leverage = jnp.where(jnp.isfinite(reach), problem.weighted(curvature) * reach, 1)
    without = eta + problem.weighted(slope) * reach / (1 - leverage)
    scores = jnp.where(is_pinned(leverage), 0, problem.weighted(loss.score(without, problem.y)))
    sums = tally(jnp.zeros_like(eta), leverage, problem.weights)
    return leverage, sums._replace(left_out_squares=jnp.sum(scores))
