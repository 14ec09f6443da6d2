"""Residuals and 1 − h at rows whose leverage h is so near 1 that subtraction loses them.

Let m be such a row's column of I − H. As I − H is a projection, 1 − h = mᵀ·m, and the row's
residual is mᵀ·r. Neither sum cancels. Shapes use b for fits of the same rows, and k for the rows.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._linear.rows import Rows, Source
from jaxreg._numerics.arrays import dot, epsilon
from jaxreg._numerics.programs import program
from jaxreg._numerics.tiles import pad_rows
from jaxreg._optim.cost import Problem


class Isolated(NamedTuple):
    """The rows of highest leverage, in falling order; there are at most as many as terms."""

    whitened: Array  # (b, k, terms): √w·terms·root, or zero past the last row
    weights: Array  # (b, k)
    residuals: Array  # (b, k, series): √w·r
    complement: Array  # (b, k): 1 − h; zero if the fit passes through the row, up to rounding


def _highest(whitened: Array, weights: Array) -> tuple[Array, Array]:
    count = whitened.shape[1]
    whitened, weights = (pad_rows(a, max(len(a), count)) for a in (whitened, weights))
    chosen = lax.top_k(lax.stop_gradient(jnp.sum(whitened**2, axis=1)), count)[1]
    return whitened[chosen], weights[chosen]


def _highest_of_block(block: Rows, origin: Array, roots: Array) -> tuple[Array, Array]:
    terms, _, weights = block.centred(origin)
    weighted = _root_of(weights) * terms
    return jax.vmap(lambda root: _highest(dot(weighted, root), weights))(roots)


@program()
def _highest_of_both(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    return jax.vmap(_highest)(*(jnp.concatenate(pair, axis=1) for pair in zip(a, b, strict=True)))


def _root_of(weights: Array) -> Array:
    live = weights > 0
    return jnp.where(live, jnp.sqrt(jnp.where(live, weights, 1)), 0)[:, None]


class _Sums(NamedTuple):
    squares: Array  # (k,): mᵀ·m
    rounding: Array  # (k,): the same of the terms that cancel in m
    residuals: Array  # (k, series): mᵀ·r
    m_left: Array  # (terms, k): what rounding left of m along the whitened columns
    r_left: Array  # (terms, series): the same of r


@partial(jax.vmap, in_axes=(None, 0, 0, 0))
def _sums(rows: Problem, coef: Array, root: Array, isolated: Array) -> _Sums:
    terms, y = (_root_of(rows.weights) * a for a in (rows.design, rows.y))
    whitened, r = dot(terms, root), y - dot(terms, coef)
    hat = dot(whitened, isolated.T)
    m = (hat > 0.5).astype(hat.dtype) - hat  # only the row itself has an entry near 1
    gross = dot(jnp.abs(terms), dot(jnp.abs(root), jnp.abs(isolated.T)))
    squares, rounding = (jnp.sum(a**2, axis=0) for a in (m, lax.stop_gradient(gross)))
    return _Sums(squares, rounding, dot(m.T, r), dot(whitened.T, m), dot(whitened.T, r))


def _sums_of_block(block: Rows, origin: Array, *fits: Array) -> _Sums:
    return _sums(Problem(*block.centred(origin)), *fits)


@program()
def _finished(
    sums: _Sums,
    penalty: Problem | None,
    coefs: Array,
    roots: Array,
    rows: tuple[Array, Array],
    counts: Array,
) -> Isolated:
    if penalty is not None:
        sums = jax.tree.map(jnp.add, sums, _sums(penalty, coefs, roots, rows[0]))
    left = jnp.sum(sums.m_left**2, axis=1)
    complement = sums.squares - left
    residuals = sums.residuals - dot(sums.m_left.swapaxes(1, 2), sums.r_left)
    listed = jnp.arange(roots.shape[1], dtype=counts.dtype)[None] < counts[:, None]
    clear = listed & (complement > (16 * epsilon(left)) ** 2 * sums.rounding + left / 1024)
    return Isolated(
        jnp.where(listed[..., None], rows[0], 0),
        jnp.where(listed, rows[1], 0),
        jnp.where(clear[..., None], residuals, 0),
        jnp.where(clear, complement, 0),
    )


def isolated_rows(
    source: Source,
    origin: Array,
    coefs: Array,
    roots: Array,
    counts: Array,
    penalty: Problem | None,
) -> Isolated:
    """The `counts` (b,) rows of highest leverage in fits with coefs (b, terms, series).

    Each of the roots (b, terms, terms) is a `Solution`'s. `penalty` has a ridge's rows.
    """
    rows = source.fold(_highest_of_block, origin, roots, combine=_highest_of_both)
    sums = source.fold(_sums_of_block, origin, coefs, roots, rows[0])
    return _finished(sums, penalty, coefs, roots, rows, counts)
