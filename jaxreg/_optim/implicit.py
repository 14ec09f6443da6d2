"""The derivatives of a minimum, without differentiating the search."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg import _jax
from jaxreg._numerics.arrays import dot, pytree
from jaxreg._numerics.dense import inverse
from jaxreg._optim.objective import Objective


@pytree
class Stationarity:
    """Equations that hold at θ = 0: here, that J's gradient vanishes."""

    objective: Objective

    def linearised(self, theta: Array) -> tuple[Array, Array]:
        """The equations' values, and the inverse of their Jacobian."""
        here = self.objective.expansion(theta)
        return here.gradient, inverse(here.hessian)


def around(objective: Objective, theta: Array) -> Objective:
    """The objective with theta moved to zero."""
    theta = lax.stop_gradient(theta)
    rows = objective.rows._replace(offset=objective.rows.eta(theta))
    ridge = objective.ridge and objective.ridge._replace(offset=objective.ridge.eta(theta))
    assert rows.offset is not None
    # Where the loss is not finite, the heaviest row stands in, or zero weights would meet NaN.
    fixed = lax.stop_gradient(rows)
    usable = jnp.isfinite(fixed.losses(fixed.eta(None)) + sum(fixed.slopes(fixed.eta(None))))
    heaviest = jnp.argmax(jnp.where(usable, fixed.weights, -1))
    y, offset = (
        jnp.where(usable, a, lax.stop_gradient(a)[heaviest]) for a in (rows.y, rows.offset)
    )
    rows = rows._replace(y=y, offset=offset, weights=jnp.where(usable, rows.weights, 0))
    return replace(objective, rows=rows, ridge=ridge)


@jax.custom_jvp
def _root(equations: Stationarity, zero: Array) -> Array:
    # JAX drops the rule from a loop that it has differentiated once. Two Newton steps from the
    # root have its first three derivatives too.
    def newton_step(_: Array, theta: Array) -> Array:
        values, inverted = equations.linearised(theta)
        return theta - dot(inverted, values)

    theta = _jax.fori_loop(0, 2, newton_step, zero)
    return theta - lax.stop_gradient(theta)


@_root.defjvp
@_jax.usual_settings()
def _root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # ∇J stays zero, so dθ = −H⁻¹·d∇J (the implicit function theorem). The rule uses its own
    # result, and so applies again for higher orders.
    theta = _root(*primals)
    (_, inverted), (change, _) = jax.jvp(lambda e: e.linearised(theta), primals[:1], tangents[:1])
    return theta, -dot(inverted, change)


Conditions = Callable[[Objective, Array], Stationarity]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def follow(conditions: Conditions, objective: Objective, theta: Array) -> Array:
    """`theta` (terms,), which is the objective's minimum; but it moves as that does."""
    return theta


@follow.defjvp
@_jax.usual_settings()
def _follow_jvp(conditions: Conditions, primals: Any, tangents: Any) -> Any:
    theta = lax.stop_gradient(primals[1])

    def minimum(objective: Objective) -> Array:
        return theta + _root(conditions(objective, theta), 0 * theta)

    return jax.jvp(minimum, primals[:1], tangents[:1])
