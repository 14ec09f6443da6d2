"""The losses. Each is stated once, as a function of η and y, and autodiff gives the rest."""

import math
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._numerics.arrays import nonzero_or_one, pytree
from jaxreg._numerics.captured import Captured
from jaxreg._numerics.distributions import stirling_remainder


def squared(eta: Array, y: Array) -> Array:
    """The default loss."""
    return (eta - y) ** 2 / 2


class Family:
    """Any other loss, as a pytree. All methods work elementwise."""

    name: ClassVar[str]
    # For a loss of the residual alone: its score grows as this power of y's unit. Otherwise 0.
    equivariance: ClassVar[int] = 0

    def __call__(self, eta: Array, y: Array) -> Array:
        raise NotImplementedError

    @property
    def has_link(self) -> bool:
        return False

    def mean(self, eta: Array) -> Array:
        """The inverse link."""
        return eta

    def score(self, eta: Array, y: Array) -> Array:
        """What selection counts against a prediction."""
        return self(eta, y)

    def __repr__(self) -> str:
        given = ", ".join(f"{f.name}={getattr(self, f.name)}" for f in fields(self))  # type: ignore[arg-type]
        return f"{type(self).__name__}({given})"


@pytree
class Custom(Family):
    name: ClassVar[str] = "custom"
    function: Captured
    inverse_link: Captured | None

    def __call__(self, eta: Array, y: Array) -> Array:
        return self.function.elementwise(eta, y)

    @property
    def has_link(self) -> bool:
        return self.inverse_link is not None

    def mean(self, eta: Array) -> Array:
        return eta if self.inverse_link is None else self.inverse_link.elementwise(eta)


class Likelihood(Family):
    """An exponential family's minus log density, less its terms in y alone. It is linear in y."""

    domain: ClassVar[str]
    highest: ClassVar[float] = math.inf  # of y
    known_dispersion: ClassVar[bool] = True
    absorbs_offset: ClassVar[bool] = True

    @property
    def has_link(self) -> bool:
        return True

    def allows(self, y: Any) -> Any:
        raise NotImplementedError

    def link(self, mean: Array) -> Array:
        return jnp.log(mean)

    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def score(self, eta: Array, y: Array) -> Array:
        """The unit deviance: twice the loss's excess over its least value, without cancellation."""
        raise NotImplementedError

    def saturated(self, y: Array, weights: Array) -> Array:
        """The log density where the mean is y, at a dispersion of 1."""
        raise NotImplementedError

    def without_offset(self, y: Array, offset: Array) -> tuple[Array, Array]:
        """y, and a factor for its weight, that give the same fit with no offset."""
        raise NotImplementedError


def _x_log_x(x: Array) -> Array:
    return x * jnp.log(nonzero_or_one(x))


@pytree
class Logistic(Likelihood):
    name: ClassVar[str] = "logistic"
    highest: ClassVar[float] = 1.0
    absorbs_offset: ClassVar[bool] = False
    domain: ClassVar[str] = (
        "from 0 to 1. For counts of successes, give proportions, with the trials as weights"
    )

    def __call__(self, eta: Array, y: Array) -> Array:
        # log(1 + e^η) − y·η, in a form that keeps its digits in both tails.
        high = eta > 0
        return jnp.log1p(jnp.exp(jnp.where(high, -eta, eta))) + jnp.where(high, 1 - y, -y) * eta

    def allows(self, y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def link(self, mean: Array) -> Array:
        return jnp.log(mean / (1 - mean))

    def mean(self, eta: Array) -> Array:
        return jax.nn.sigmoid(eta)

    def score(self, eta: Array, y: Array) -> Array:
        return 2 * (self(eta, y) + _x_log_x(y) + _x_log_x(1 - y))

    def saturated(self, y: Array, weights: Array) -> Array:
        trials, successes, failures = (stirling_remainder(weights * a) for a in (1, y, 1 - y))
        return trials - successes - failures


@pytree
class Poisson(Likelihood):
    name: ClassVar[str] = "poisson"
    domain: ClassVar[str] = "at least 0"

    def __call__(self, eta: Array, y: Array) -> Array:
        return jnp.exp(eta) - y * eta

    def allows(self, y: Any) -> Any:
        return y >= 0

    def score(self, eta: Array, y: Array) -> Array:
        gap = eta - jnp.log(nonzero_or_one(y))
        return 2 * jnp.where(y > 0, y * (jnp.expm1(gap) - gap), jnp.exp(eta))

    def saturated(self, y: Array, weights: Array) -> Array:
        return -weights * stirling_remainder(y)

    def without_offset(self, y: Array, offset: Array) -> tuple[Array, Array]:
        return y * jnp.exp(-offset), jnp.exp(offset)


@pytree
class Gamma(Likelihood):
    name: ClassVar[str] = "gamma"
    domain: ClassVar[str] = "above 0"
    known_dispersion: ClassVar[bool] = False

    def __call__(self, eta: Array, y: Array) -> Array:
        return y * jnp.exp(-eta) + eta

    def allows(self, y: Any) -> Any:
        return y > 0

    def score(self, eta: Array, y: Array) -> Array:
        gap = jnp.log(y) - eta
        return 2 * (jnp.expm1(gap) - gap)

    def saturated(self, y: Array, weights: Array) -> Array:
        return -weights * (1 + jnp.log(y))

    def without_offset(self, y: Array, offset: Array) -> tuple[Array, Array]:
        return y * jnp.exp(-offset), jnp.ones_like(offset)


class Robust(Family):
    """A loss that is squared error for small residuals. `k` is in units of their scale."""

    equivariance: ClassVar[int] = 1
    k: Any

    def at_scale(self, scale: Array) -> Self:
        return replace(self, k=self.k * scale)  # type: ignore[type-var]

    def score(self, eta: Array, y: Array) -> Array:
        # The loss itself depends on each candidate's own scale, and so compares none.
        return jnp.abs(eta - y)


@pytree
class Huber(Robust):
    """Squared error up to `k` scales, and absolute error beyond, as in R's `rlm`."""

    name: ClassVar[str] = "Huber"
    k: Any = 1.345

    def __call__(self, eta: Array, y: Array) -> Array:
        r = eta - y
        return jnp.where(jnp.abs(r) <= self.k, r**2 / 2, self.k * (jnp.abs(r) - self.k / 2))


@pytree
class Bisquare(Robust):
    """Tukey's loss, which ignores residuals beyond `k` scales. It starts from Huber's fit."""

    name: ClassVar[str] = "bisquare"
    k: Any = 4.685

    def __call__(self, eta: Array, y: Array) -> Array:
        r = jnp.where(jnp.abs(eta - y) < self.k, eta - y, self.k)
        u = (r * (1 / self.k)) ** 2
        return r**2 / 2 * (1 - u + u**2 / 3)


@pytree
class Quantile(Family):
    """The check loss, whose minimum is the `tau` quantile. A list adds a last axis of series."""

    name: ClassVar[str] = "quantile"
    equivariance: ClassVar[int] = 1
    tau: Any = 0.5

    def __call__(self, eta: Array, y: Array) -> Array:
        return (y - eta) * jnp.where(y < eta, self.tau - 1, self.tau)


def levels_of(loss: Family | None) -> Any:
    """(series,): the quantiles, which are the one setting of a loss that differs by series."""
    return loss.tau if isinstance(loss, Quantile) else None


def at_levels(loss: Any, levels: Any) -> Any:
    return loss if levels is None else Quantile(levels)
