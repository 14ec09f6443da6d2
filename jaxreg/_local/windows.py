"""Sums over the rows near tiles of queries: the one loop that touches pairs of both.

Rows lie in nodes of equal length. A node is a leaf of real rows, or stands for many rows with a
few summary rows (see `chebyshev_tree`). Shapes use i for tiles, q for a tile's queries, and c for a
chunk of rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxreg._local.metrics import Metric
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import by_precision, nonzero_or_one, root_of_squares
from jaxreg._numerics.loops import dynamic_sum


def take_listed(table: Array, chosen: Array, listed: Array) -> Array:
    """table[chosen] where listed, and zero elsewhere."""
    taken = table.at[jnp.where(listed, chosen, 0)].get(mode="promise_in_bounds")
    return jnp.where(jnp.expand_dims(listed, range(listed.ndim, taken.ndim)), taken, 0)


class Nodes(NamedTuple):
    """Rows by node, or a chunk of them with (i, c) in place of (nodes, length)."""

    x: tuple[Array, ...]  # (nodes, length) for each predictor
    offset: Array | None  # (nodes, length): a summary row lies at x + offset, its node at x
    values: Any  # a pytree of (nodes, length, ...)

    def take(self, chosen: Array, listed: Array) -> Nodes:
        """The nodes chosen (i, s) as a chunk, with zero values where they are not listed."""
        values = jax.tree.map(partial(take_listed, chosen=chosen, listed=listed), self.values)
        x, offset = jax.tree.map(
            lambda a: a.at[jnp.where(listed, chosen, 0)].get(mode="promise_in_bounds"), self[:2]
        )
        return jax.tree.map(lambda a: lax.collapse(a, 1, 3), Nodes(x, offset, values))


Take = Callable[[Array, Array], Nodes]  # like `Nodes.take`


def as_leaves(x: Array, values: Any, length: int) -> Nodes:
    """Cut rows x (n, p) and their values into leaves; the filling repeats x and is zero else."""
    count = tiles.ceil_div(len(x), length)

    def cut(rows: Array) -> Array:
        return tiles.pad_rows(rows, count * length).reshape(count, length, *rows.shape[1:])

    columns = (tiles.pad_rows(column, count * length, column[-1]) for column in x.T)
    return Nodes(tuple(map(cut, columns)), None, jax.tree.map(cut, values))


class Cover(NamedTuple):
    """A list of nodes for each tile."""

    length: Array  # (i,)
    node_at: Partial  # slots (s,) → nodes (i, s), anything past the length; its arrays are (i, ...)

    @classmethod
    def of_chosen(cls, chosen: Array, nodes: Array | None = None) -> Cover:
        """The cover of the nodes that a mask (i, k) marks, among some (i, k) or among all."""
        nodes = jnp.arange(chosen.shape[1], dtype=jnp.int32) if nodes is None else nodes
        nodes, count = compacted(nodes, chosen)
        return cls(count, Partial(partial(jnp.take, axis=1, mode="clip"), nodes))

    def steps(self, chunk: int) -> Array:
        return tiles.ceil_div(jnp.max(self.length), chunk)

    def rows(self, take: Take, step: Array, chunk: int) -> Nodes:
        """One chunk of nodes for each tile, with zero values past the end of its list."""
        slots = step * chunk + jnp.arange(chunk, dtype=jnp.int32)
        return take(self.node_at(slots), slots < self.length[:, None])


def compacted(values: Array, chosen: Array) -> tuple[Array, Array]:
    """The chosen (..., k) of the values moved to the front of the last axis, and their count."""

    @partial(jnp.vectorize, signature="(k),(k)->(k),()")
    def compact(values: Array, chosen: Array) -> tuple[Array, Array]:
        places = jnp.cumsum(chosen, dtype=jnp.int32)
        targets = jnp.where(chosen, places - 1, len(chosen))
        return jnp.zeros_like(values).at[targets].set(values, mode="drop"), places[-1]

    return compact(values, chosen)


def chunk_length(shape: tuple[int, ...], per_row: int, most: int) -> int:
    """How many of (nodes, length) go in one step, if each row makes `per_row` values in all."""
    count, length = shape
    return max(min(tiles.sizes().pairs // (per_row * length), most // length, count), 1)


def sum_over[Tree](cover: Cover, take: Take, chunk: int, visit: Callable[[Nodes], Tree]) -> Tree:
    """Σ visit(rows) over the chunks of a cover."""
    return dynamic_sum(
        lambda step: visit(cover.rows(take, step, chunk)), cover.steps(chunk), compensated=True
    )


class Tile(NamedTuple):
    queries: Array  # (i, p, q)
    radius: Array  # (i, q), positive
    margin: Array  # (i, q): distances within this of 1, in radii, are at the radius

    @classmethod
    def of(cls, queries: Array, radius: Array, slack: Array, extent: Array) -> Tile:
        """A radius lost in the slack is raised to it, so that all its rows are at the radius."""
        slack = lax.stop_gradient(slack)
        usual = by_precision(slack, single=1e-15, double=1e-100)
        least = jnp.clip(usual * nonzero_or_one(extent), jnp.finfo(slack.dtype).tiny, usual)
        slack = jnp.where(slack > 0, slack, least)
        radius = jnp.where(radius > slack, radius, slack)
        return cls(queries, radius, slack / lax.stop_gradient(radius))

    def gaps(self, rows: Nodes) -> list[Array]:
        """(i, c, q) for each predictor: from the queries to the rows."""
        return [x[:, :, None] - self.queries[:, None, j] for j, x in enumerate(rows.x)]

    def lengths(self, rows: Nodes, metric: Metric) -> Array:
        """(i, c, q): the distances."""
        gaps, radius = self.gaps(rows), lax.stop_gradient(self.radius)[:, None]
        if len(gaps) == 1:
            return jnp.abs(gaps[0])
        chords = root_of_squares(sum(gap**2 for gap in gaps) * (1 / radius) ** 2) * radius
        return metric.length(chords)

    def distances(self, rows: Nodes, metric: Metric) -> Array:
        """(i, c, q), in radii. They stop at 64, past every kernel's reach."""
        u = self.lengths(rows, metric) * (1 / self.radius)[:, None]
        return jnp.where(u < 64, u, 64)
