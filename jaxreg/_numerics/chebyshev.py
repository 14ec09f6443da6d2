"""Weights on Chebyshev points that give every polynomial the same sum as many rows do."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._numerics.arrays import dot, einsum

_FEW = 32  # points, up to which the Lagrange polynomials are cheap enough


def points(length: int) -> np.ndarray:
    return np.cos(np.pi * (np.arange(length) + 0.5) / length)


def at_points(length: int) -> np.ndarray:
    """(degrees, points): the Chebyshev polynomials, scaled to give a function's coefficients."""
    return 2 / length * np.cos(np.arange(length)[:, None] * np.arccos(points(length)))


def lagrange(t: Array, nodes: np.ndarray) -> Array:
    """(..., r) → (..., nodes, r): the Lagrange polynomials of the nodes."""
    others = np.array([np.delete(nodes, j) for j in range(len(nodes))])
    values = jnp.asarray(1 / np.prod(nodes[:, None] - others, axis=1), t.dtype)[:, None]
    for column in others.T.astype(t.dtype):
        values = values * (t[..., None, :] - column[:, None])
    return values


def _recurrence(t: Array, degree: int) -> list[Array]:
    values = [jnp.ones_like(t), t]
    for k in range(2, degree + 1):
        values.append(2 * values[k // 2] * values[k - k // 2] - values[k % 2])
    return values


def moments(t: Array, length: int, values: Array) -> Array:
    """(..., k, length): the sums of values (..., k, r) times a basis at t (..., r), for `weights`.

    The basis is the products T(8a)·T(b), which cost far less than Lagrange's polynomials.
    """
    *fine, eighth = _recurrence(jnp.clip(t, -1.001, 1.001), 8)
    coarse, low = (jnp.stack(a, axis=-2) for a in (_recurrence(eighth, length // 8 - 1), fine))
    *batch, count, rows = values.shape
    if count < 8:
        left, right = values[..., None, :] * coarse[..., None, :, :], low
    else:
        left, right = values, coarse[..., None, :] * low[..., None, :, :]
    left, right = (a.reshape(*batch, -1, rows) for a in (left, right))
    return einsum("...ar,...br->...ab", left, right).reshape(*batch, count, length)


@cache
def _from_products(length: int) -> np.ndarray:
    angles, (a, b) = np.arccos(points(length)), np.divmod(np.arange(length)[:, None], 8)
    return np.linalg.inv(np.cos(8 * a * angles) * np.cos(b * angles))


def weights(sums: Array) -> Array:
    """(..., length): the points' weights, from the `moments`."""
    return dot(sums, _from_products(sums.shape[-1]).T.astype(sums.dtype))


def summarised(t: Array, length: int, values: Any) -> Any:
    """A pytree of values (r, ...) at t (r,), moved on to the points: (length, ...)."""
    if length <= _FEW:
        return jax.tree.map(partial(dot, lagrange(t, points(length))), values)
    leaves, structure = jax.tree.flatten(values)
    rows = [a.reshape(len(t), -1).T for a in leaves]
    moved = weights(moments(t, length, jnp.concatenate(rows)))
    parts = jnp.split(moved, np.cumsum([len(a) for a in rows[:-1]]))
    shaped = [new.T.reshape(length, *old.shape[1:]) for new, old in zip(parts, leaves, strict=True)]
    return jax.tree.unflatten(structure, shaped)
