"""Each kernel's formula, before it is cut off at u = 1."""

from dataclasses import field

import jax.numpy as jnp
from jax import Array

from jaxreg._numerics.arrays import STATIC, by_precision, pytree
from jaxreg._numerics.captured import Captured


def gaussian_underflow(like: Array) -> float:
    """The u from which a Gaussian is zero in this precision."""
    return by_precision(like, single=14, double=39)


# The compact kernels are written in v = 1 − u, so that they keep their digits near the edge.


def tricube(v: Array) -> Array:
    return (v * (3 + v * (v - 3))) ** 3  # (1 − u³)³


def epanechnikov(v: Array) -> Array:
    return v * (2 - v)  # 1 − u²


def biweight(v: Array) -> Array:
    return epanechnikov(v) ** 2


def triangular(v: Array) -> Array:
    return v


def uniform(v: Array) -> Array:
    return jnp.ones_like(v)


def gaussian(u: Array) -> Array:
    return jnp.exp(-(u**2) / 2)


# With their degrees.
_POLYNOMIALS = {
    "tricube": (tricube, 9),
    "epanechnikov": (epanechnikov, 2),
    "biweight": (biweight, 4),
    "triangular": (triangular, 1),
    "uniform": (uniform, 0),
}


@pytree
class Kernel:
    name: str = field(metadata=STATIC)
    custom: Captured | None = None

    @property
    def degree(self) -> int | None:
        return None if self.custom is not None or self.is_gaussian else _POLYNOMIALS[self.name][1]

    @property
    def is_gaussian(self) -> bool:
        return self.name == "gaussian"

    def profile(self, u: Array) -> Array:
        if self.custom is not None:
            return self.custom.elementwise(u)
        return gaussian(u) if self.is_gaussian else self.from_edge(1 - u)

    def from_edge(self, v: Array) -> Array:
        """A polynomial kernel at u = 1 − v."""
        return _POLYNOMIALS[self.name][0](v)

    def weight(self, u: Array, margin: Array | float = 0.0) -> Array:
        """The kernel at u ≥ 0, where all within the margin of 1 counts as 1."""
        if self.is_gaussian:
            return self.profile(u)
        return jnp.where(u > 1 + margin, 0, self.profile(jnp.where(u >= 1 - margin, 1, u)))


NAMED = {name: Kernel(name) for name in (*_POLYNOMIALS, "gaussian")}
