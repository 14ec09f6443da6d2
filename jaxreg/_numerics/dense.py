"""Dense factorisations that are safe and quick under `vmap`.

On a CPU, a batched LAPACK call spreads over XLA's own threads and waits for them, so as many such
calls at once as there are cores wait for ever. Here small matrices take plain array loops, which
are also faster in a batch, and the others go to LAPACK one at a time.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg import _jax
from jaxreg._numerics.arrays import dot

_SMALL = 24


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    sequential = jax.custom_batching.sequential_vmap(function)

    @wraps(function)
    def on_this_platform(*arrays: Array) -> Any:
        return lax.platform_dependent(*arrays, cpu=sequential, default=function)

    return on_this_platform


@_one_at_a_time
def _lapack_cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False).T


@_one_at_a_time
def _lapack_inverse(factor: Array) -> Array:
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    return lax.linalg.triangular_solve(factor, identity, left_side=True, lower=False)


def cholesky(matrix: Array) -> Array:
    """The upper factor of a (p, p) matrix given above its diagonal; NaN if it has none."""
    if not 0 < len(matrix) <= _SMALL:
        return _lapack_cholesky(matrix)
    index = jnp.arange(len(matrix))

    def eliminate(j: Array, rest: Array) -> Array:
        shares = jnp.where(index > j, rest[j] / rest[j, j], 0)
        return rest - shares[:, None] * rest[j]

    rows = _jax.fori_loop(0, len(matrix), eliminate, matrix)
    return jnp.triu(rows) / jnp.sqrt(jnp.diagonal(rows))[:, None]


def invert_triangle(factor: Array) -> Array:
    """The inverse of an upper triangular (p, p) matrix."""
    if not 0 < len(factor) <= _SMALL:
        return _lapack_inverse(factor)
    index, diagonal = jnp.arange(len(factor)), jnp.diagonal(factor)

    def substitute(j: Array, inverse: Array) -> Array:
        shares = jnp.where(index > j, factor[j] / diagonal[j], 0)
        return inverse - inverse[:, j, None] * shares

    start = jnp.eye(len(factor), dtype=factor.dtype)
    return _jax.fori_loop(0, len(factor), substitute, start) / diagonal


def _sweep(j: Array, matrix: Array) -> Array:
    """One step of the sweep operator, which ends at minus the inverse; NaN at a bad pivot."""
    own, pivot = jnp.arange(len(matrix)) == j, matrix[j, j]
    row = jnp.where(own, -1, matrix[j])
    shares = row / jnp.where(pivot > 0, pivot, jnp.nan)
    return jnp.where(own | own[:, None], 0, matrix) - shares[:, None] * row


@jax.custom_jvp
def inverse(matrix: Array) -> Array:
    """The inverse of a symmetric (p, p) matrix; zero unless it is positive definite."""
    if len(matrix) > _SMALL:
        root = invert_triangle(cholesky(matrix))
        inverted = dot(root, root.T)
    else:
        inverted = -_jax.fori_loop(0, len(matrix), _sweep, matrix)
    return jnp.where(jnp.isfinite(inverted).all(), inverted, 0)


@jax.custom_jvp
def inverse_of_identity(matrix: Array, identity: Array) -> Array:
    """`inverse`, for a matrix that is known to be the identity, and so need not be computed."""
    return identity


@_jax.usual_settings()
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverted = inverse(primals[0])
    return inverted, -dot(inverted, dot(tangents[0], inverted))


inverse.defjvp(_inverse_jvp)
inverse_of_identity.defjvp(_inverse_jvp)


@_one_at_a_time
def householder(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """R (p, p), Qᵀ·y (p, series) and the squares that y has left, for x (n, p) = Q·R with n > p."""
    p = x.shape[1]
    if y.shape[1] <= p + 8:
        both = jnp.linalg.qr(jnp.concatenate([x, y], axis=1), mode="r")
        return both[:p, :p], both[:p, p:], jnp.sum(both[p:, p:] ** 2, axis=0)
    q, r = jnp.linalg.qr(x)
    rotated = dot(q.T, y)
    return r, rotated, jnp.sum((y - dot(q, rotated)) ** 2, axis=0)


@_one_at_a_time
def svd(matrix: Array) -> tuple[Array, Array, Array]:
    left, values, right = jnp.linalg.svd(matrix)
    return left, values, right


@_one_at_a_time
def tall_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin one, by way of QR."""
    q, r = jnp.linalg.qr(matrix)
    left, values, right = jnp.linalg.svd(r)
    return dot(q, left), values, right
