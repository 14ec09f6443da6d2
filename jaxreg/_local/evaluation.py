"""The value at its query of a local fit by any loss but squared error, and its error."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg import _jax
from jaxreg._local.basis import Polynomial
from jaxreg._local.sample import Group, LocalFits, Method, Squares
from jaxreg._numerics.arrays import by_precision, dot, safe_sqrt
from jaxreg._numerics.scale import ldexp
from jaxreg._optim.minimise import errors_of
from jaxreg._optim.objective import Minimum, Objective
from jaxreg._optim.status import Status


class Query(NamedTuple):
    point: Array  # (variables,), or one for each part
    basis: Polynomial
    root: Array  # (terms, terms): from the coordinates of the minimum to the basis's
    own_weight: Array  # (): the kernel at the query, as the weights have it

    def terms(self, order: Any, scale: Array) -> Array:
        """(parts, terms): what each part of a derivative of η takes of each coordinate."""
        return dot(self.basis.derivatives(self.point, order, scale)[0], self.root)


def _derivative_of_mean(theta: Array, query: Query, scale: Array, method: Method) -> Array:
    """(p,): by the chain rule, through η's Taylor series along each predictor."""
    assert method.loss is not None
    taylor = [
        dot(query.terms(k, scale), theta) / math.factorial(k) for k in range(method.mean_order + 1)
    ]

    def derivative(t: Array, order: int) -> Array:
        if not order:
            return method.loss.mean(sum(a * t**k for k, a in enumerate(taylor)))  # type: ignore[union-attr, arg-type]
        return jax.jvp(lambda t: derivative(t, order - 1), (t,), (jnp.ones_like(t),))[1]  # type: ignore[no-any-return]

    return derivative(jnp.zeros_like(taylor[0]), method.mean_order)


def evaluated(
    objective: Objective,
    found: Minimum,
    query: Query,
    group: Group,
    method: Method,
    order: Any,
    squares: Any,
) -> LocalFits:
    """One series' fit. The largest finite number stands for an infinite limit."""
    wanted = query.terms(order, group.basis_scale)
    value, rate = dot(wanted, found.theta), dot(wanted, found.escape)
    if method.mean_order:
        arguments = found.theta, query, group.basis_scale, method
        value, wanted = _derivative_of_mean(*arguments), jax.jacfwd(_derivative_of_mean)(*arguments)
    separated = found.status == int(Status.SEPARATED)
    escapes = (
        separated & (order == 0) & (jnp.abs(rate) > by_precision(rate, single=0.05, double=1e-3))
    )
    value = jnp.where(escapes, jnp.sign(rate) * jnp.finfo(rate.dtype).max, value)

    def with_errors() -> tuple[Array, Array]:
        unit_weight = ldexp(jnp.ones_like(query.own_weight), -group.scaling.weights)
        errors = errors_of(objective, found, method.cov, unit_weight)
        stderr = errors.unit * safe_sqrt(jnp.sum(dot(wanted, errors.covariance) * wanted, axis=1))
        reach = dot(wanted[0], dot(errors.bread, wanted[0])) * query.own_weight
        return jnp.where(errors.known, stderr, jnp.nan), jnp.where(
            found.status == 0, reach, jnp.inf
        )

    nothing = jnp.zeros_like(value), jnp.zeros_like(value[0])
    stderr, leverage = _jax.cond(squares != int(Squares.NONE), with_errors, nothing)
    determined = ~(separated & (order != 0))
    return LocalFits(jnp.where(determined, value, jnp.nan), found.status, None, leverage, stderr)
