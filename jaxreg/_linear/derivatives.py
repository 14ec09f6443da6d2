"""An estimate's derivatives, from the condition that the cost's gradient stays zero.

No factorisation, refinement or descent is differentiated. The rule uses the estimate itself, so
it applies again for higher derivatives.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import _jax
from jaxreg._linear.estimate import Estimate, Settings, estimate
from jaxreg._linear.refine import cost_and_gradient, ridge_rows
from jaxreg._linear.rows import Rows
from jaxreg._numerics.arrays import dot, nonzero_or_one
from jaxreg._numerics.tiles import tiled_under_vmap
from jaxreg._optim.cost import Problem
from jaxreg._optim.status import failed


class _AtFixedFit(NamedTuple):
    """Sums over the rows at a fixed θ. Their tangents give dθ = −H⁻¹·d∇J."""

    gradient: Array  # (terms, series)
    curvature: Array  # rootᵀ·Hessian·root
    rss: Array
    tss: Array
    weight_sum: Array
    log_weight_sum: Array


def _ridge_problem(fit: Estimate, ridge: Array) -> Problem:
    return ridge_rows(jnp.nan_to_num(ridge), fit.raw.matrix[1:], len(fit.rss))


def _curvature(problem: Problem, root: Array) -> Array:
    whitened = dot(problem.design, root)
    return dot(whitened.T * problem.weights, whitened)


def _at_fixed_fit(fit: Estimate, rows: Rows, ridge: Array | None) -> _AtFixedFit:
    problem = Problem(*rows.centred(fit.origin))
    weights, y = problem.weights, problem.y
    cost, gradient = rows.across_devices(cost_and_gradient(problem, fit.coef))
    curvature = rows.across_devices(_curvature(problem, fit.root))
    if ridge is not None:
        gradient += cost_and_gradient(_ridge_problem(fit, ridge), fit.coef)[1]
        curvature += _curvature(_ridge_problem(fit, ridge), fit.root)
    logs = jnp.log(jnp.where(weights > 0, weights, 1))
    weight_sum, log_sum, y_sum = rows.across_devices((weights.sum(), logs.sum(), dot(weights, y)))
    y_mean = y_sum / nonzero_or_one(weight_sum) * rows.intercept
    tss = rows.across_devices(dot(weights, (y - y_mean) ** 2))
    return _AtFixedFit(gradient, curvature, 2 * cost, tss, weight_sum, log_sum)


def _no_change(leaf: Array) -> Any:
    real = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.zeros_like(leaf) if real else np.zeros(leaf.shape, jax.dtypes.float0)


@jax.custom_jvp
def differentiable_estimate(rows: Rows, settings: Settings) -> Estimate:
    cost = rows.x.size + rows.y.size
    return tiled_under_vmap(lambda r, s: estimate(r, r.basis, s), cost)(rows, settings)


@differentiable_estimate.defjvp
@_jax.usual_settings()
def _estimate_jvp(primals: Any, tangents: Any) -> tuple[Estimate, Estimate]:
    (rows, settings), (rows_change, settings_change) = primals, tangents
    fit = differentiable_estimate(rows, settings)
    _, change = jax.jvp(
        lambda *given: _at_fixed_fit(fit, *given),
        (rows, settings.ridge),
        (rows_change, settings_change.ridge),
    )
    coef = -dot(fit.root, dot(fit.root.T, jnp.where(failed(fit.status), 0, change.gradient)))
    rss = change.rss
    if settings.ridge is not None:
        # At the minimum, the residuals' gradient is the opposite of the penalty's.
        _, pull = cost_and_gradient(_ridge_problem(fit, settings.ridge), fit.coef)
        rss -= 2 * jnp.sum(pull * coef, axis=0)
    return fit, jax.tree.map(_no_change, fit)._replace(
        theta=dot(fit.raw.matrix, coef),
        coef=coef,
        root=-dot(fit.root, change.curvature) / 2,
        rss=rss,
        tss=change.tss,
        weight_sum=change.weight_sum,
        log_weight_sum=change.log_weight_sum,
        ridge=settings_change.ridge,
    )
