"""Weighted columns made orthonormal by repeated Cholesky QR, and the rule for their rank."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg import _jax
from jaxreg._numerics import small_solve, tiles
from jaxreg._numerics.arrays import by_precision, dot, epsilon, nonzero_or_one
from jaxreg._numerics.loops import dynamic_sum


def combined(columns: Array, root: Array) -> Array:
    """(terms, n): rootᵀ·columns. A few terms are summed one by one, which XLA can fuse."""
    if len(root) > 6:
        return dot(root.T, columns)
    return sum(row[:, None] * column for row, column in zip(root, columns, strict=True))  # type: ignore[return-value]


def gram(columns: Array, weights: Array) -> Array:
    """(terms, terms): the weighted products of columns (terms, n), in the form XLA is best at."""
    terms, rows = columns.shape
    if terms <= 4:
        return jnp.stack([dot(columns, column * weights) for column in columns])
    length = max(tiles.sizes().block // terms, 512)
    if rows <= length:
        return dot(columns * weights, columns.T)

    def of_block(index: Array) -> Array:
        # The last block overlaps the one before, and gives the shared rows no weight.
        start = jnp.minimum(index * length, rows - length)
        block, own = (lax.dynamic_slice_in_dim(a, start, length) for a in (columns.T, weights))
        own = jnp.where(start + jnp.arange(length) >= index * length, own, 0)
        return dot(lax.optimization_barrier(block.T * own), block)

    return dynamic_sum(of_block, tiles.ceil_div(rows, length), compensated=True)


class Orthonormal(NamedTuple):
    """Combinations of some columns, for i sets of them."""

    root: Array  # (i, terms, terms): upper triangular, and zero for the columns that are dropped
    floor: Array  # (i, terms): the squares at which a column of the root would have been dropped
    rest: Array  # (i, terms, terms): what is left of each dropped column, in units of its floor


def get_rank_tolerance(like: Array) -> float:
    """Return the fraction of a column's length that must be independent of earlier columns."""
    return by_precision(like, single=1e-5, double=1e-10)


class _Search(NamedTuple):
    found: Orthonormal
    lengths: Array  # (i, terms): of the columns as they were given
    passes: Array
    settled: Array


def orthonormalise(gram_of: Callable[[Array], Array], terms: int, noise: Array) -> Orthonormal:
    """`gram_of(root)` gives the products (i, terms, terms) of the columns that a root combines.

    A column is dropped if the earlier ones explain all but 1e-10 of it (1e-5 in float32), or all
    but its rounding, which `noise` (i,) adds to.
    """
    noise, least = noise[:, None] + 8 * epsilon(noise), jnp.finfo(noise.dtype).tiny ** 0.9
    tolerance = get_rank_tolerance(noise)

    def improve(search: _Search) -> _Search:
        root, _, rest = search.found
        products = gram_of(root)
        squares, own = (jnp.diagonal(a, axis1=1, axis2=2) for a in (products, root))
        lengths = jnp.where(search.passes == 0, jnp.sqrt(jnp.abs(squares)), search.lengths)
        rounding = noise * jnp.sum(jnp.abs(root) * lengths[..., None], axis=1)
        floor = jnp.maximum((tolerance * own * lengths + rounding) ** 2, least)
        whitening = small_solve.whiten(products[..., None], floor[..., None])
        step, pivots, residual = (a[..., 0] for a in whitening)

        def after(step: Array) -> Array:
            return jnp.sum(root[..., None] * step[:, None], axis=2)

        kept = pivots > 0
        rest += jnp.where(
            (~kept & (own != 0))[:, None], after(residual) * lax.rsqrt(floor)[:, None], 0
        )
        found = Orthonormal(
            jnp.where(kept[..., None], after(step), 0), floor / nonzero_or_one(pivots), rest
        )
        # One Gram matrix resolves only half the digits, so a poor one is formed again.
        clear = pivots > squares / 32
        return _Search(found, lengths, search.passes + 1, jnp.all(clear | (squares == 0)))

    identity = jnp.broadcast_to(jnp.eye(terms, dtype=noise.dtype), (len(noise), terms, terms))
    start = Orthonormal(identity, identity[:, 0], jnp.zeros_like(identity))
    first = _Search(start, identity[:, 0], jnp.int32(0), jnp.bool_(False))
    return _jax.while_loop(lambda s: ~s.settled & (s.passes < 7), improve, first).found


def orthonormalise_columns(columns: Array, weights: Array, noise: Any = 0.0) -> Orthonormal:
    """`orthonormalise` one set of columns (terms, n), with no leading axis and no derivative."""
    columns, weights, noise = lax.stop_gradient(
        (columns, weights, jnp.full(1, noise, columns.dtype))
    )
    found = orthonormalise(
        lambda root: gram(combined(columns, root[0]), weights)[None], len(columns), noise
    )
    return Orthonormal(found.root[0], found.floor[0], found.rest[0])


def orthonormalising_root(columns: Array, weights: Array, noise: Any = 0.0) -> Array:
    """(terms, terms), for columns (terms, n). No fit depends on it, so it has no derivative."""
    return orthonormalise_columns(columns, weights, noise).root
