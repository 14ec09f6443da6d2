"""An estimate at queries, and its statistics, as programs."""

from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._frontend import centring, sharding
from jaxreg._frontend.linear.routes import by_series
from jaxreg._linear import inference
from jaxreg._linear.basis import Basis
from jaxreg._linear.estimate import Estimate
from jaxreg._numerics.arrays import STATIC, dot, pytree
from jaxreg._numerics.extended import Pair
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import Scaling
from jaxreg._optim.cost import with_constant
from jaxreg._optim.status import blank_failures


@pytree
class Model:
    """An estimate with the way from a query to its terms. Any separate series come first."""

    estimate: Estimate
    x_origin: Pair  # (p,): taken off a query first
    design_origin: Array  # (terms − 1,): taken off its design
    basis: Basis | None
    kept: Array | None  # (terms − 1, 1 or series): which of a basis's terms were fitted
    scaling: Scaling
    intercept: bool = field(metadata=STATIC)
    separate: bool = field(metadata=STATIC)

    def at(self, function: Callable[[Estimate, Array, Array], Array], x: Pair) -> Array:
        """(m, series): function(estimate, terms, centred x) at x (m, p); NaN if one is missing."""
        known = jnp.isfinite(x.high).all(axis=1, keepdims=True)

        def of_group(group: tuple[Estimate, Pair, Array]) -> Array:
            estimate, x_origin, design_origin = group
            design = centred = jnp.where(known, centring.subtract(x, x_origin), 0)
            if self.basis is not None:
                design = self.basis.expand(centred) - design_origin
            elif estimate.space is not None:
                design = estimate.space.coordinates(centred) - design_origin
            values = function(estimate, with_constant(design, self.intercept), centred)
            return blank_failures(jnp.where(known, values, jnp.nan), estimate.status)

        groups = self.estimate, self.x_origin, self.design_origin
        return by_series(of_group, groups, self.separate)


def value(estimate: Estimate, terms: Array, centred: Array) -> Array:
    values, space = dot(terms, estimate.coef) + estimate.raw.shift[0], estimate.space
    return (
        values if space is None or space.outside is None else values + dot(centred, space.outside)
    )


@program("function", "spread")
def evaluate(function: Any, model: Model, x: Pair, spread: sharding.ShardedAxis | None) -> Array:
    def on_device(model: Model, x: Pair) -> Array:
        return model.at(function, x)

    if spread is not None:
        rows = jax.P(spread.axes or None)
        on_device = spread.map(on_device, (jax.P(), rows), rows)
    return on_device(model, x)


@program("separate")
def noise(fit: Estimate, separate: bool) -> tuple[Array, Array]:
    return by_series(inference.noise, fit, separate)


@program("separate")
def has_rounding_stderr(fit: Estimate, separate: bool) -> Array:
    return by_series(inference.has_rounding_stderr, fit, separate)


@program("intercept", "local", "separate")
def statistics(fit: Estimate, intercept: bool, local: bool, separate: bool) -> dict[str, Array]:
    return by_series(lambda one: inference.statistics(one, intercept, local), fit, separate)


@program()
def correlation(model: Model) -> Array:
    of_group = partial(inference.correlation, intercept=model.intercept)
    return by_series(of_group, model.estimate, model.separate)
