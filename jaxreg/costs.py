"""The costs that the fits minimise, as JAX functions to differentiate, plot or build on.

`theta` has the intercept first, and `X` has no column of ones. As with the fits, host input is
computed in float64 and returned as NumPy.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreg._frontend import checks, losses
from jaxreg._frontend.data import Data, read_data, read_point, require_rows
from jaxreg._frontend.placement import Placement
from jaxreg._frontend.settings import read_bandwidth, read_kernel, read_theta
from jaxreg._numerics.arrays import dot, nonzero_or_one, root_of_squares
from jaxreg._numerics.scale import exponent_of, ldexp
from jaxreg._optim import robust
from jaxreg._optim.cost import Problem, with_constant
from jaxreg._optim.losses import Robust
from jaxreg._optim.reduced import without_placeholders

__all__ = ["gaussian_nll", "local_squared_error", "squared_error", "total"]


def _evaluate(
    cost: Callable[..., Array],
    theta: Any,
    data: Data,
    settings: tuple[Any, ...],
    intercept: bool = True,
    closed_over: Any = None,
) -> Array:
    """cost(theta, problem, *settings), on checked arguments in the right precision."""
    require_rows(data)
    theta = read_theta(theta, "theta", data.schema, data.schema.term_names(1, intercept))
    terms = data.schema.width + intercept
    if theta.shape != (terms,):
        raise ValueError(
            f"theta has shape {theta.shape}. Give it shape ({terms},): "
            f"{'the intercept, then ' * intercept}one entry for each column."
        )
    if data.schema.series:
        raise ValueError(
            "A cost takes one series and one quantile: give y shape (n,), or use jax.vmap for more."
        )
    if not data.place.traced:
        with data.place.scope():
            data.raise_on_bad_values(None)
    place = Placement.of((data.x, data.y), (theta, data.weights), (settings, closed_over))
    with place.scope():
        epochs = data.schema.epochs(), data.y_epochs()
        theta, x, y, x_epochs, y_epoch, *rest = (
            jnp.asarray(a, place.dtype) for a in (theta, data.x, data.y, *epochs, *settings)
        )
        # x and y stay counted from their epochs, whose share of the residual is taken first.
        level = dot(theta[int(intercept) :], x_epochs) - y_epoch[0]
        weights = jnp.ones_like(y) if data.weights is None else jnp.asarray(data.weights, y.dtype)
        x, y = (without_placeholders(a, weights) for a in (x, y))
        problem = Problem(with_constant(x) if intercept else x, y[:, 0], weights[:, 0])
        if data.raw_y:
            return place.deliver(cost(theta, problem._replace(offset=level), *rest))
        return place.deliver(cost(theta, problem._replace(y=problem.y - level), *rest))


def _reduced_by(reduction: str, rows: Problem, *others: Problem) -> list[Problem]:
    """The mean is over the weights of `rows`; any other parts are a ridge's."""
    checks.one_of(reduction, "reduction", ("mean", "sum"))
    if reduction == "sum":
        return [rows, *others]
    exponent = exponent_of(rows.weights.max())
    weight_sum = ldexp(rows.weights, -exponent).sum()
    return [
        a._replace(weights=ldexp(a.weights, -exponent), total=weight_sum) for a in (rows, *others)
    ]


def total(
    theta: Any,
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    loss: Any = "squared",
    offset: Any = None,
    intercept: bool = True,
    ridge: Any = 0.0,
    reduction: str = "mean",
    sigma: Any = 1.0,
) -> Array:
    """J = (Σ w·loss(eta, y) + ridge·‖coef‖² / 2) / Σ w; without the division if reduction is "sum".

    theta is (1 + p,), or (p,) without an intercept; X is (n,) or (n, p); y, weights and offset are
    (n,). `sigma` is the scale of a robust loss, whose fit minimises J at its summary's `sigma`.
    """
    loss, intercept = losses.read_loss(loss), checks.flag(intercept, "intercept")
    settings = checks.nonnegative(ridge, "ridge"), checks.positive(sigma, "sigma")
    data = read_data(X, y, weights, "X", loss, raw_y=loss is not None, offset=offset)
    require_rows(data)
    data, loss = losses.suited(data, loss, "raise")

    def cost(theta: Array, problem: Problem, ridge: Array, sigma: Array, *offset: Array) -> Array:
        known: Any = problem.offset
        problem = problem._replace(loss=loss, offset=known + offset[0][:, 0] if offset else known)
        problem = robust.at_scale(problem, sigma) if isinstance(loss, Robust) else problem
        slopes = jnp.eye(len(theta), dtype=theta.dtype)[int(intercept) :]
        penalty = Problem(slopes, 0 * slopes[:, 0], ridge + 0 * slopes[:, 0])
        return sum(part.cost(theta) for part in _reduced_by(reduction, problem, penalty))  # type: ignore[return-value]

    offsets = () if data.offset is None else (data.offset,)
    return _evaluate(cost, theta, data, settings + offsets, intercept, loss)


def squared_error(
    theta: Any,
    X: Any,
    y: Any,
    weights: Any = None,
    *,
    intercept: bool = True,
    ridge: Any = 0.0,
    reduction: str = "mean",
) -> Array:
    """`total` for the default loss: (Σ w·r² + ridge·‖coef‖²) / (2·Σ w), or over 2 alone."""
    return total(theta, X, y, weights, intercept=intercept, ridge=ridge, reduction=reduction)


def gaussian_nll(theta: Any, sigma: Any, X: Any, y: Any, weights: Any = None) -> Array:
    """Minus the log-likelihood of y ~ Normal(θ0 + X·coef, sigma² / w), constants included."""

    def cost(theta: Array, problem: Problem, sigma: Array) -> Array:
        live = problem.weights != 0
        log_weights = jnp.log(nonzero_or_one(problem.weights))
        log_variances = math.log(2 * math.pi) + 2 * jnp.log(sigma) - log_weights
        # In units near sigma, no square leaves the dtype's range.
        theta, y, sigma = (ldexp(a, -exponent_of(sigma)) for a in (theta, problem.y, sigma))
        misfit = problem._replace(y=y).cost(theta) / sigma**2
        return misfit + jnp.sum(jnp.where(live, log_variances, 0)) / 2

    settings = (checks.positive(sigma, "sigma"),)
    return _evaluate(cost, theta, read_data(X, y, weights, "X"), settings)


def local_squared_error(
    theta: Any,
    x: Any,
    y: Any,
    query: Any,
    bandwidth: Any,
    *,
    kernel: Any = "gaussian",
    reduction: str = "mean",
) -> Array:
    """`squared_error` of a line in raw x, with weights kernel(‖(x − query) / bandwidth‖).

    query is one point, and bandwidth one number or one for each predictor.
    """
    data, shape = read_data(x, y, None, "x"), read_kernel(kernel)
    query, bandwidth = (
        read_point(query, "query", data.schema),
        read_bandwidth(bandwidth, data.schema),
    )

    def cost(theta: Array, problem: Problem, query: Array, bandwidth: Array) -> Array:
        u = root_of_squares(jnp.sum(((problem.design[:, 1:] - query) / bandwidth) ** 2, axis=1))
        return _reduced_by(reduction, problem._replace(weights=shape.weight(u)))[0].cost(theta)

    return _evaluate(cost, theta, data, (query, bandwidth), closed_over=shape)
