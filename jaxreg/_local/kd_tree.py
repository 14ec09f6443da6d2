"""Neighbours in several predictors, found through the bounding boxes of leaves of rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._local.metrics import Metric
from jaxreg._local.sample import Group
from jaxreg._local.windows import Cover, Nodes, as_leaves
from jaxreg._numerics.arrays import epsilon

_CHILDREN = 8


class Boxes(NamedTuple):
    """Around the present rows of nodes: (p, nodes), or (p, i, nodes) if each tile has its own."""

    low: Array
    high: Array

    def squared_gaps(self, queries: Array, metric: Metric) -> tuple[Array, Array]:
        """(i, nodes) each: no row of a node is nearer to a tile's query, or farther from it."""
        queries = lax.stop_gradient(queries)
        least, most = queries.min(axis=2, keepdims=True), queries.max(axis=2, keepdims=True)
        near: Any = 0
        far: Any = 0
        for j, (low, high) in enumerate(zip(self.low, self.high, strict=True)):
            inner = jnp.maximum(jnp.maximum(low - most[:, j], least[:, j] - high), 0)
            outer = jnp.maximum(high - least[:, j], most[:, j] - low)
            inner, outer = metric.gap_range(inner, outer, j)
            near, far = near + inner**2, far + outer**2
        room = 8 * epsilon(near)
        return near * (1 - room), far * (1 + room)

    def parents(self) -> Boxes:
        p, count = self.low.shape
        spare = [(0, 0), (0, -count % _CHILDREN)]
        low, high = (jnp.pad(a, spare, mode="edge").reshape(p, -1, _CHILDREN) for a in self)
        return Boxes(low.min(axis=2), high.max(axis=2))

    def take(self, nodes: Array) -> Boxes:
        """Nodes past the end are empty."""
        low = self.low.at[:, nodes].get(mode="fill", fill_value=jnp.inf)
        return Boxes(low, self.high.at[:, nodes].get(mode="fill", fill_value=-jnp.inf))


class KdTree(NamedTuple):
    leaves: Nodes  # with values 1 for the rows that are present
    boxes: Boxes  # of the candidates, which are all leaves unless the tree is `near` some tiles
    counts: Array  # (candidates,) or (i, candidates)
    candidates: Array | None
    above: tuple[Boxes, ...]  # the upper levels, from the top down
    whole: Boxes  # (p,)
    row_count: Array
    metric: Metric

    @classmethod
    def of(cls, group: Group, length: int, beam: int) -> KdTree:
        """With leaves of some length, and the upper levels that a `beam` of so many needs."""
        present = group.is_present().astype(group.x.dtype)
        leaves = as_leaves(group.x, present, length)
        x, used = lax.stop_gradient(jnp.stack(leaves.x)), leaves.values > 0
        low, high = jnp.where(used, x, jnp.inf), jnp.where(used, x, -jnp.inf)
        levels = [Boxes(low.min(axis=2), high.max(axis=2))]
        while beam and levels[0].low.shape[1] > beam * _CHILDREN:
            levels.insert(0, levels[0].parents())
        counts = jnp.sum(used, axis=1, dtype=jnp.int32)
        rows, whole = counts.sum(dtype=jnp.int32), (levels[0].low.min(1), levels[0].high.max(1))
        box = Boxes(*group.metric.box(*(jnp.where(rows > 0, end, 0) for end in whole)))
        return cls(leaves, levels[-1], counts, None, tuple(levels[:-1]), box, rows, group.metric)

    def near(self, queries: Array, beam: int) -> tuple[KdTree, Array]:
        """Only the `beam` leaves nearest to each tile (i, p, q), by a beam search down the levels.

        No row of the others is nearer than the horizon (i, 1) that comes with them.
        """
        levels, horizon = (*self.above, self.boxes), jnp.full_like(queries[:, :1, 0], jnp.inf)
        top = jnp.arange(levels[0].low.shape[1], dtype=jnp.int32)
        nodes = jnp.broadcast_to(top, (len(queries), len(top)))
        for depth, boxes in enumerate(levels):
            if depth:
                children = nodes[..., None] * _CHILDREN + jnp.arange(_CHILDREN, dtype=jnp.int32)
                nodes = children.reshape(len(nodes), -1)
            gaps = jnp.sqrt(boxes.take(nodes).squared_gaps(queries, self.metric)[0])
            # XLA has a quick top_k only for float32, and only if no slice is merged into it.
            unit = jnp.max(self.whole.high - self.whole.low) + jnp.finfo(gaps.dtype).tiny
            keys = -jnp.minimum(gaps / unit, 1e30).astype("float32")
            closeness, best = lax.optimization_barrier(lax.top_k(keys, beam + 1))
            next_gap = -closeness[:, -1:].astype(gaps.dtype) * unit * (1 - 1e-6)
            horizon = jnp.minimum(horizon, next_gap)
            nodes = jnp.take_along_axis(nodes, best[:, :-1], axis=1)
        counts = self.counts.at[nodes].get(mode="fill", fill_value=0)
        near = self._replace(boxes=self.boxes.take(nodes), counts=counts, candidates=nodes)
        return near, self.metric.length(horizon)

    def squared_gaps(self, queries: Array) -> tuple[Array, Array]:
        return self.boxes.squared_gaps(queries, self.metric)

    def rows_in(self, chosen: Array) -> Array:
        """(..., 1): how many present rows the chosen (..., candidates) hold."""
        return jnp.sum(jnp.where(chosen, self.counts, 0), axis=-1, keepdims=True, dtype=jnp.int32)

    def box(self) -> tuple[Array, Array]:
        return self.whole

    def cover_of(self, chosen: Array) -> Cover:
        return Cover.of_chosen(chosen & (self.counts > 0), self.candidates)

    def cover(self, queries: Array, reach: Array, length: int) -> Cover:
        """The leaves within reach (i, q) of the queries (i, p, q)."""
        farthest = self.metric.chord(lax.stop_gradient(reach).max(axis=1, keepdims=True))
        return self.cover_of(self.squared_gaps(queries)[0] <= farthest**2)

    def middle(self, queries: Array) -> Array:
        """(i, p): about where a tile's weight lies."""
        return jnp.clip(lax.stop_gradient(queries).mean(axis=2), *self.whole)
