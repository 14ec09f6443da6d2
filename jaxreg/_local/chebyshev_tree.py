"""Exact LOESS along one predictor, without visiting every row of every window.

On either side of a query, a compact kernel times a power of x is a polynomial in x. Its sum over
any run of rows equals its sum over a few summary rows at Chebyshev points, whose weights are the
rows' sums of the Lagrange polynomials. A binary tree holds such summaries, so a window is
O(log n) nodes, plus real rows where it is cut and around the query. The Gaussian is as good as a
polynomial on nodes that are narrow against its bandwidth.

Unlike sums of powers, these need no shifting and do not cancel, so they hold in float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg import _jax
from jaxreg._local import clusters
from jaxreg._local.sample import Channels, Method, Request
from jaxreg._local.windows import Nodes, take_listed
from jaxreg._numerics import chebyshev, tiles
from jaxreg._numerics.arrays import nonzero_or_one


def node_length(method: Method, request: Request) -> int:
    """How many summary rows make all the sums exact."""
    if method.loss is not None:
        return method.points
    if method.kernel.degree is None:
        return 32 if request.squares else 20
    needed = method.kernel.degree * (2 if request.squares else 1) + 2 * method.degree + 1
    return next(length for length in (8, 12, 16, 20, 24, 32) if length >= needed)


class Levels(NamedTuple):
    """The tree's shape. Nodes are numbered with the leaves first, and then level by level."""

    leaves: int
    length: int
    base: int  # leaves under a node of the lowest level

    @property
    def counts(self) -> np.ndarray:
        lowest = self.leaves // self.base
        return lowest >> np.arange(lowest.bit_length(), dtype=np.int32)

    @property
    def starts(self) -> np.ndarray:
        return (self.leaves + np.cumsum(self.counts) - self.counts).astype(np.int32)

    def level_and_first_leaf(self, nodes: Array | None = None) -> tuple[Array, Array]:
        """Of some summary nodes, or of all."""
        if nodes is None:
            nodes = jnp.arange(self.counts.sum(), dtype=jnp.int32) + self.leaves
        level = jnp.sum(nodes[..., None] >= self.starts[1:], axis=-1, dtype=jnp.int32)
        return level, (nodes - jnp.asarray(self.starts)[level]) * (self.base << level)


class Ranges(NamedTuple):
    """A node's rows lie at centre + half·(the Chebyshev points − shift); (nodes,) each."""

    centre: Array
    half: Array
    shift: Array | None = None


class Summaries(NamedTuple):
    ranges: Ranges
    values: Channels  # (nodes, length, ...)

    def nodes(self) -> Nodes:
        (centre, half, shift), shape = self.ranges, self.values.weight.shape
        t: Any = chebyshev.points(shape[-1]).astype(half.dtype)
        offset = half[..., None] * (t if shift is None else t - shift[..., None])
        return Nodes((jnp.broadcast_to(centre[..., None], shape),), offset, self.values)

    def among(self, real: Nodes, chosen: Array, listed: Array) -> Nodes:
        """A chunk of leaves, with summaries in the slots (i, s) where `chosen` is not negative."""
        listed &= chosen >= 0
        taken = jax.tree.map(partial(take_listed, chosen=chosen, listed=listed), self)
        own = jax.tree.map(lambda a: lax.collapse(a, 1, 3), taken.nodes())
        x = jnp.where(listed.repeat(self.values.weight.shape[1], axis=1), own.x[0], real.x[0])
        return Nodes((x,), own.offset, jax.tree.map(jnp.add, real.values, own.values))

    def after(self, leaves: Nodes) -> Nodes:
        """One table of all nodes, which is quicker to read than two."""
        leaves = leaves._replace(offset=jnp.zeros_like(leaves.x[0]))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), leaves, self.nodes())


def _summarise[Tree](
    children: Tree, as_nodes: Callable[[Tree], Nodes], length: int, ranges: Ranges
) -> Channels:
    """The values of one node on each range, for each equal run of children."""

    def of_node(children: Tree, own: Ranges) -> Channels:
        rows = jax.tree.map(lambda a: lax.collapse(a, 0, 2), as_nodes(children))
        gap = rows.x[0] - own.centre + (0 if rows.offset is None else rows.offset)
        t = gap * (1 / nonzero_or_one(own.half))
        if own.shift is not None:
            # A node across a break is not read, but must stay finite.
            t = jnp.clip(t + own.shift, -1, 1)
        return chebyshev.summarised(t, length, rows.values)  # type: ignore[no-any-return]

    runs = jax.tree.map(lambda a: a.reshape(len(ranges.centre), -1, *a.shape[1:]), children)
    cost = length * min(length, 32) * jax.tree.leaves(runs)[0].shape[1]
    return tiles.map_in_tiles(of_node, [runs, ranges], cost=cost)


def _head[Tree](tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda a: a[:count], tree)


def _upper_levels(below: Summaries, levels: Levels, ranges: Ranges) -> list[Channels]:
    """Levels from the second on. Narrow ones share a loop, which wastes less than it compiles."""
    built: list[Channels] = []
    counts, starts = levels.counts[1:].tolist(), (levels.starts[1:] - levels.leaves).tolist()
    while counts:
        width = counts[0]
        together = 1 if width > 8192 else 3 if width > 256 else len(counts)
        places = np.array(starts[:together])[:, None] + np.arange(width)
        inside = np.arange(width) < np.array(counts[:together])[:, None]

        def climb(children: Summaries, where: Any) -> tuple[Summaries, Channels]:
            own, inside = where
            wide = own._replace(half=jnp.where(inside, own.half, jnp.inf))
            values = _summarise(children, Summaries.nodes, levels.length, wide)
            parents = Summaries(own, values)
            return jax.tree.map(lambda a: tiles.pad_rows(a, 2 * len(a)), parents), values

        where = jax.tree.map(partial(jnp.take, indices=places, mode="clip"), ranges), inside
        below, stacked = _jax.scan(climb, _head(below, 2 * width), where)
        for index, count in enumerate(counts[:together]):
            built.append(jax.tree.map(lambda a, i=index, n=count: a[i, :n], stacked))
        counts, starts = counts[together:], starts[together:]
    return built


class Partition(NamedTuple):
    """The widest nodes that may stand for their rows, from left to right."""

    nodes: Array  # (leaves,)
    place_of_leaf: Array  # (leaves,): where in that list a leaf's rows are


def _partition(levels: Levels, allowed: Array) -> Partition:
    leaf = jnp.arange(levels.leaves, dtype=jnp.int32)
    counts, starts = jnp.asarray(levels.counts), jnp.asarray(levels.starts)

    def climb(level: Array, owner: Array) -> Array:
        index = (leaf // levels.base) >> level
        node = starts[level] + index
        usable = (index < counts[level]) & allowed.take(node - levels.leaves, mode="clip")
        return jnp.where(usable, node, owner)

    owner = _jax.fori_loop(jnp.int32(0), jnp.int32(len(counts)), climb, leaf)
    places = jnp.cumsum(owner != jnp.append(-1, owner[:-1]), dtype=jnp.int32) - 1
    return Partition(jnp.zeros_like(owner).at[places].set(owner), places)


def build(
    leaves: Nodes,
    weighted: Callable[[Nodes], Nodes],
    levels: Levels,
    method: Method,
    radius_at: Callable[[Array], Array],
    stable: bool,
) -> tuple[Summaries, Partition | None]:
    """`weighted` gives leaves their `Channels`, and `radius_at` the radius at (nodes,) points.

    A `stable` tree keeps each node within one cluster of x.
    """
    x, lowest = lax.stop_gradient(leaves.x[0]), int(levels.counts[0])
    children, (level, first) = _head(leaves, lowest * levels.base), levels.level_and_first_leaf()
    low, high = x[first, 0], x[first + (levels.base << level) - 1, -1]
    centre, width = low + (high - low) / 2, high - low
    radius = lax.stop_gradient(radius_at(centre))
    room, shift, allowed = x[-1, -1] - x[0, 0], None, None
    if stable:
        weights = weighted(children).values.weight.reshape(lowest, -1)
        found = clusters.of_runs(children.x[0].reshape(lowest, -1), weights, radius[:lowest])
        allowed, extent = found.holding(first // levels.base, 1 << level)
        # Ties fall on one of the points, which then has all their weight, and nothing cancels.
        middle = float(chebyshev.points(levels.length)[levels.length // 2])
        room, shift = jnp.where(extent > 0, extent, room), (extent == 0).astype(x.dtype) * middle
    # Derivatives by x are differences between summary rows, so those must not crowd together.
    # This much room also keeps a node's points inside its parent's.
    ranges = Ranges(centre, width * (17 / 32) + jnp.minimum(radius, room) / 16, shift)

    below = _head(ranges, lowest)
    values = _summarise(children, weighted, levels.length, below)
    upper = _upper_levels(Summaries(below, values), levels, ranges)
    table = Summaries(ranges, jax.tree.map(lambda *a: jnp.concatenate(a), values, *upper))
    if method.kernel.is_gaussian:
        # Under a span, queries that see a node may have a smaller radius than it has itself.
        # The stable path looks far down the tails, which are steep.
        narrow = width <= radius * (0.3 if method.by_span or stable else 1.25)
        allowed = narrow if allowed is None else narrow & allowed
    return table, None if allowed is None else _partition(levels, allowed)


def overhang(width: Array, radius: Array, extent: Array) -> Array:
    """The most that summary rows lie outside a window of some width and radius."""
    return width / 32 + jnp.minimum(2 * radius, extent) / 16
