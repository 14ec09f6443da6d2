"""Gradient descent on real rows, for any loss but squared error."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._numerics.arrays import dot, nonzero_or_one, safe_sqrt
from jaxreg._numerics.dense import invert_triangle
from jaxreg._numerics.scale import ldexp
from jaxreg._optim import smooth
from jaxreg._optim.descent import (
    Descent,
    Trajectory,
    default_tol,
    descend,
    draw_rows,
    sampling_rate,
    standardising,
    stop_rule,
)
from jaxreg._optim.losses import Robust
from jaxreg._optim.newton import newton
from jaxreg._optim.objective import Objective
from jaxreg._optim.reduced_descent import RawUnits
from jaxreg._optim.status import Status


def _standard_coordinates(objective: Objective, varies: Array) -> tuple[Array, Array]:
    rows = objective.rows
    total, sums = objective.across_devices((rows.weights.sum(), dot(rows.weights, rows.design)))
    mean = jnp.where(sums[0] != 0, sums[1:] / nonzero_or_one(total), 0)
    squares = objective.across_devices(dot(rows.weights, (rows.design[:, 1:] - mean) ** 2))
    if objective.ridge is not None:
        squares += dot(objective.ridge.weights, objective.ridge.design[:, 1:] ** 2)
    return standardising(mean, safe_sqrt(squares / nonzero_or_one(total)), varies)


def _cost_across_devices(objective: Objective, total: Array) -> Callable[[Array], Array]:
    """J, whose `jax.grad` is the sum of the devices' own."""

    def derivatives(theta: Array) -> tuple[Array, Array]:
        value, gradient = objective.sum(lambda part: jax.value_and_grad(part.cost)(theta))
        return value / total, gradient / total

    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        value, gradient = derivatives(*primals)
        return value, dot(gradient, *tangents)

    cost = jax.custom_jvp(lambda theta: derivatives(theta)[0])
    cost.defjvp(jvp)
    return cost


def descend_on_rows(
    objective: Objective,
    root: Array,
    raw: RawUnits,
    solver: Descent,
    start: Array,
    minimum: Array,
    recorded: int,
) -> tuple[Trajectory, Array]:
    """The descent, and its end in the coordinates of `root`, which `start` and `minimum` are in.

    The design's first column is the constant. A solver's `init` is (terms,).
    """
    radius = 4 * jnp.sqrt(objective.sum_rows(lambda rows: dot(rows.weights, rows.y**2)))
    start, cumulative = dot(root, start), jnp.cumsum(objective.rows.weights)
    rows, varies = objective.rows, root[1:].any(axis=1)
    weight_sum = nonzero_or_one(objective.across_devices(rows.weights.sum()))
    by_mean = solver.reduction == "mean" or solver.chooses_steps
    total = weight_sum if by_mean else ldexp(jnp.ones_like(weight_sum), -raw.scaling.weights)
    squares = replace(objective, rows=rows._replace(loss=None)).expansion().hessian
    from_raw = invert_triangle(raw.matrix)
    forward, backward = jnp.where(jnp.append(True, varies)[:, None], from_raw, 0), raw.matrix
    if solver.standardize:
        forward, backward = _standard_coordinates(objective, varies)
    if solver.chooses_steps and solver.batch_size is not None:
        # Noisy steps allow no line search, so their length must suit the sharpest row.
        forward = root * jnp.sqrt(total)
        backward = dot(forward.T, squares) / total
        curvature = jnp.where(
            rows.weights > 0, rows.slopes(rows.eta(dot(root, minimum)))[1], 0
        ).max()
        sharpest = jax.lax.pmax(curvature, objective.axes) if objective.axes else curvature
        solver = replace(solver, learning_rate=sampling_rate(solver, len(root)) / sharpest)
    moved, whitened = objective.in_coordinates(forward), objective.in_coordinates(root)
    to_whitened = dot(root.T, dot(squares, forward))

    def line_search(point: Array, _: Array, direction: Array) -> Array:
        along = moved.in_coordinates(direction[:, None], point)
        length = jnp.sqrt(along.sum(lambda part: dot(part.weights, part.design[:, 0] ** 2)))
        unit = 1 / nonzero_or_one(length)
        along = along.in_coordinates(unit.reshape(1, 1))
        return newton(along, jnp.zeros(1, unit.dtype), radius).theta[0] * unit

    def batch_gradient(step: Array, point: Array) -> Array:
        chosen, weights = draw_rows(solver, step, cumulative)
        batch = moved.rows.take(chosen)
        if isinstance(batch.loss, Robust):
            batch = batch._replace(loss=jax.tree.map(lambda k: k[chosen], batch.loss))
        sampled = moved.on(batch._replace(weights=weights))
        return sampled.sum(lambda part: jax.grad(part.cost)(point)) / total  # type: ignore[no-any-return]

    def at_minimum(point: Array, _: Array, tol: Any) -> Array:
        return whitened.expansion(dot(to_whitened, point), tol).is_stationary() & (tol > 0)

    factor = 1 if solver.reduction == "mean" else total
    exponent = 0 if solver.reduction == "mean" else raw.scaling.weights
    walk = descend(
        solver,
        _cost_across_devices(moved, total),
        dot(backward, start if solver.init is None else dot(from_raw, solver.init)),
        stop_rule(solver, default_tol(root), at_minimum, lambda J: ldexp(J * factor, exponent)),
        line_search=line_search,
        batch_gradient=batch_gradient,
        recorded=recorded,
    )
    path = dot(walk.path, dot(raw.matrix, forward).T)
    end = dot(to_whitened, walk.point)
    tol = default_tol(root) if solver.tol is None else solver.tol
    judged = smooth.status_at(whitened, end, whitened.expansion(end, 100 * tol), tol)
    asked_for_less = solver.tol is not None and solver.stop == "cost"
    unproved = (judged == int(Status.DIVERGED)) | ((walk.status == 0) & (not asked_for_less))
    status = jnp.where(unproved, judged, walk.status)
    return Trajectory(
        dot(forward, walk.point), walk.steps, status, walk.history * factor, path
    ), end
