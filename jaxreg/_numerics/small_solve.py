"""Many tiny normal equations at once. Matrices are (i, terms, terms, q), elementwise over q."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import _jax
from jaxreg._numerics.arrays import einsum, epsilon


def product(a: Array, b: Array) -> Array:
    """(i, r, k, q) times (i, k, c, q)."""
    if a.shape[2] > 6:
        return einsum("irkq,ikcq->ircq", a, b)
    return sum(a[:, :, k, None] * b[:, None, k] for k in range(a.shape[2]))  # type: ignore[return-value]


def transpose(a: Array) -> Array:
    return a.swapaxes(1, 2)


def diagonal(a: Array) -> Array:
    return a.reshape(len(a), -1, a.shape[3])[:, :: a.shape[1] + 1]


def identity_like(a: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(a.shape[1], dtype=a.dtype)[..., None], a.shape)


class Whitening(NamedTuple):
    root: Array  # upper triangular, with rootᵀ·gram·root = I on the kept terms
    pivots: Array  # (i, terms, q): each term's squares after the earlier ones; 0 if it is dropped
    residual: Array  # the root before it is scaled: each term less its part along the earlier ones


def whiten(gram: Array, floor: Array | float = 0.0) -> Whitening:
    """Orthonormalise the terms in order, dropping those whose pivot is not above the floor."""
    terms, rounding = gram.shape[1], 16 * epsilon(gram) * diagonal(gram)
    floor = jnp.maximum(floor, jnp.finfo(gram.dtype).tiny ** 0.9) + 0 * rounding
    index = np.arange(terms)[:, None]

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        both, pivots = state  # the Gram matrix above the root, since the same columns combine
        pivot = jnp.maximum(both[:, j, j], rounding[:, j])
        kept = pivot > floor[:, j]
        # A pivot that is all rounding must not be spread over the later terms.
        trusted = (kept & (pivot > rounding[:, j]))[:, None] & (index > j)
        shares = jnp.where(trusted, both[:, j] / pivot[:, None], 0)
        both -= both[:, :, j, None] * shares[:, None]
        return both, jnp.where(index == j, jnp.where(kept, pivot, 0)[:, None], pivots)

    start = jnp.concatenate([gram, identity_like(gram)], axis=1), jnp.zeros_like(rounding)
    both, pivots = _jax.fori_loop(0, terms, eliminate, start)
    residual = both[:, terms:]
    scale = jnp.where(pivots > 0, 1 / jnp.sqrt(pivots), 0)
    return Whitening(residual * scale[:, None], pivots, residual)


@jax.custom_jvp
def invert(gram: Array) -> Array:
    """The inverse, with zeros for terms that are zero."""
    root = whiten(gram).root
    return product(root, transpose(root))


@invert.defjvp
@_jax.usual_settings()
def _invert_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # From the condition gram·inverse = I, not from the elimination.
    inverse = invert(*primals)
    return inverse, -product(inverse, product(tangents[0], inverse))
