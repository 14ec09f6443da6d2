"""Small array operations that stay accurate and differentiable at the edges."""

from dataclasses import dataclass
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass_transform(frozen_default=True)
def pytree[T](cls: type[T]) -> type[T]:
    """Make an immutable dataclass whose fields are leaves, unless marked `STATIC`."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False, repr=False)(cls))


STATIC = {"static": True}


def dot(a: Any, b: Any) -> Array:
    """A matrix product that an accelerator may not round to fewer bits."""
    return jnp.matmul(a, b, precision="highest")


def einsum(subscripts: str, *operands: Any) -> Array:
    return jnp.einsum(subscripts, *operands, precision="highest")


def epsilon(values: Any) -> float:
    return float(jnp.finfo(values.dtype).eps)


def by_precision(values: Any, *, single: float, double: float) -> float:
    return double if values.dtype == jnp.float64 else single


def nonzero_or_one(values: Array) -> Array:
    return jnp.where(values == 0, 1, values)


def snapped(values: Array, centre: Array, grain: Array) -> Array:
    """Values within a grain of a centre moved onto it, with their derivatives unchanged."""
    noise = jnp.where(jnp.abs(values - centre) <= grain, values - centre, 0)
    return values - jax.lax.stop_gradient(noise)


def argmax(values: Array) -> Array:
    """Of a vector, by two plain reductions, which XLA runs many times as quickly as its own."""
    values = jax.lax.stop_gradient(values)
    places = (
        np.arange(len(values), dtype=values.dtype)
        if len(values) <= 4096
        else jnp.arange(len(values))
    )
    return jnp.max(jnp.where(values == jnp.max(values), places, 0)).astype(jnp.int32)


def safe_sqrt(values: Array) -> Array:
    """The square root, with value and gradient 0 at and below 0."""
    return jnp.where(values <= 0, 0, jnp.sqrt(jnp.where(values <= 0, 1, values)))


def root_of_squares(squares: Array) -> Array:
    """A distance near 1 from its square. Its even powers keep their derivatives at 0."""
    return jnp.sqrt(squares + by_precision(squares, single=1e-20, double=1e-60))


def norm(values: Array, axis: int) -> Array:
    """The Euclidean norm, in units whose squares would overflow or underflow too."""
    largest = jnp.max(jnp.abs(values), axis=axis, keepdims=True, initial=0)
    unit = jax.lax.stop_gradient(nonzero_or_one(largest))
    return safe_sqrt(jnp.sum((values / unit) ** 2, axis=axis)) * jnp.squeeze(unit, axis)
