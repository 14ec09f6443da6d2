"""The moments of tiles of windows, and how far their normal equations can be trusted."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._local import local_fit
from jaxreg._local.local_fit import Window
from jaxreg._local.metrics import Metric
from jaxreg._local.profiles import Kernel
from jaxreg._local.sample import Channels
from jaxreg._local.windows import Nodes, Tile
from jaxreg._numerics import small_solve
from jaxreg._numerics.arrays import by_precision, einsum, safe_sqrt
from jaxreg._numerics.terms import Exponents


def most_inflation(like: Array) -> float:
    """The factor by which normal equations may magnify rounding, in this precision."""
    return by_precision(like, single=150, double=1e5)


class Moments(NamedTuple):
    gram: Array  # (i, terms, terms, q)
    sizes: Array  # (i, terms, q): of what was summed for the diagonal
    of_y: Array | None  # (i, terms, series, q)
    squared_gram: Array | None = None  # with the squared kernel, and the weights of l's squares

    def inverse(self) -> tuple[Array, Array]:
        """The Gram matrix's, and (i, terms, q) the terms that lose few digits in it."""
        inverse = small_solve.invert(self.gram)
        inflation = small_solve.diagonal(inverse) * self.sizes
        return inverse, (inflation > 0) & (inflation < most_inflation(inflation))

    def in_terms(self, change: Array) -> Moments:
        """Those of other terms, each a column of `change` (i, terms, other terms, q)."""
        across = small_solve.transpose(change)
        gram, squared = jax.tree.map(
            lambda a: small_solve.product(across, small_solve.product(a, change)),
            (self.gram, self.squared_gram),
        )
        lengths = jnp.sum(jnp.abs(change) * safe_sqrt(self.sizes)[:, :, None], axis=1)
        of_y = None if self.of_y is None else small_solve.product(across, self.of_y)
        return Moments(gram, lax.stop_gradient(lengths) ** 2, of_y, squared)


def kernel_weights(kernel: Kernel, tile: Tile, reach: Array, rows: Nodes, metric: Metric) -> Array:
    """(i, c, q). A summary row takes the formula of its node's side, even past the window."""
    inverse = (1 / tile.radius)[:, None]
    if kernel.is_gaussian and rows.offset is not None:
        return kernel.profile(
            jnp.clip((tile.gaps(rows)[0] + rows.offset[..., None]) * inverse, -64, 64)
        )
    if kernel.degree is None:
        return kernel.weight(tile.distances(rows, metric), tile.margin[:, None])
    # The distance from the edge is exact where it is small, and the weights most sensitive.
    depth = tile.radius[:, None] - tile.lengths(rows, metric)
    inside = depth > ((1 - reach) * tile.radius)[:, None]
    if rows.offset is not None:
        outward = jnp.where(rows.x[0] > tile.queries[:, :1, 0], rows.offset, -rows.offset)
        depth -= outward[..., None]
    v = depth * inverse
    # All but the uniform kernel vanish at 0, so one selection both cuts them off and guards them.
    return kernel.from_edge(jnp.where(inside, v, 0)) if kernel.degree else inside.astype(v.dtype)


def by_term(sums: Array, count: int) -> Array:
    """(i, series·terms, q) → (i, terms, series, q)"""
    return sums.reshape(len(sums), -1, count, sums.shape[-1]).swapaxes(1, 2)


def of_monomials(window: Window, with_y: bool, summarised: bool, squared: bool) -> Moments:
    """A product of two monomials is another, so the Gram matrix has few distinct sums."""
    own = window.frame.exponents
    products = {tuple(np.add(a, b).tolist()) for a in own for b in own}
    doubled = tuple(sorted(products, key=lambda row: (-sum(row), row), reverse=True))
    place = {row: k for k, row in enumerate(doubled)}
    pairs = np.array([[place[tuple(np.add(a, b))] for b in own] for a in own])

    def visit(rows: Nodes, kernel: Array) -> Array:
        t, values = window.frame.coordinates(rows), rows.values

        def columns(*wanted: tuple[Callable[[Channels], Any], Exponents]) -> Array:
            """(i, all, c): each channel times each of its monomials."""
            keys = [(k, row[len(t) :]) for k, (_, powers) in enumerate(wanted) for row in powers]
            distinct = list(dict.fromkeys(keys))
            channels = [wanted[k][0](values.times(rest)) for k, rest in distinct]
            powers = local_fit.monomials(t, [row[: len(t)] for _, each in wanted for row in each])
            return powers * local_fit.pick(channels, list(map(distinct.index, keys)))

        wanted: list[Any] = [(attrgetter("weight"), doubled)]
        if summarised:
            # Summary weights have both signs, and may cancel.
            wanted.append((lambda a: jnp.abs(a.weight), [doubled[k] for k in np.diagonal(pairs)]))
        if with_y and isinstance(values.weighted_y, tuple):
            wanted += [(lambda a, k=k: a.weighted_y[k], own) for k in range(len(values.weighted_y))]
        sums = einsum("imc,icq->imq", columns(*wanted), kernel)
        if with_y and not isinstance(values.weighted_y, tuple):
            weighted = (
                window.frame.at_rows(rows)[:, None] * values.weighted_y.swapaxes(1, 2)[:, :, None]
            )
            of_y = einsum("imc,icq->imq", lax.collapse(weighted, 1, 3), kernel)
            sums = jnp.concatenate([sums, of_y], axis=1)
        if not squared:
            return sums
        of_squares = einsum("imc,icq->imq", columns((attrgetter("square"), doubled)), kernel**2)
        return jnp.concatenate([sums, of_squares], axis=1)

    sums, squared_gram = window.sum(visit), None
    if squared:
        sums, squared_gram = sums[:, : -len(doubled)], sums[:, -len(doubled) :][:, pairs]
    plain, gross, of_y = jnp.split(
        sums, [len(doubled), len(doubled) + summarised * len(own)], axis=1
    )
    gram, sizes = plain[:, pairs], jnp.abs(plain[:, np.diagonal(pairs)])
    sizes = jnp.maximum(sizes, jnp.abs(gross)) if summarised else sizes
    return Moments(gram, sizes, by_term(of_y, len(own)) if with_y else None, squared_gram)
