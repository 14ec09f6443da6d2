"""Neighbours along one predictor, where every window is a run of the sorted rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxreg import _jax
from jaxreg._local.metrics import Cyclic, Metric
from jaxreg._local.sample import Group
from jaxreg._local.windows import Cover, compacted
from jaxreg._numerics.tiles import ceil_div


def first_false(holds: Callable[[Array], Array], low: Array, high: Array | int) -> Array:
    """Elementwise, the first index in [low, high) at which a falling predicate fails, or high."""

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        stride, found = state
        further = found + stride
        return stride >> 1, jnp.where((further <= high) & holds(further - 1), further, found)

    widest = jnp.maximum(jnp.max(high - low), 1)
    return _jax.while_loop(lambda s: s[0] > 0, halve, (1 << (31 - lax.clz(widest)), low))[1]


def _at(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


class Bounds(NamedTuple):
    """Rows at which things change for a tile of sorted queries; (i,) each."""

    start: Array  # the first row that any query reaches
    all_from: Array  # the first that all reach
    before: Array  # rows under this lie to the left of all queries
    after: Array  # rows from this on lie to their right
    all_to: Array
    stop: Array

    def leaves(self, length: int) -> Cover:
        first = self.start // length
        return Cover(ceil_div(self.stop, length) - first, Partial(jnp.add, first[:, None]))


class SortedIndex(NamedTuple):
    x: Array  # (n,), sorted
    present_x: Array  # (n,): the present rows first
    row_count: Array  # (): how many those are
    known: Array  # (): rows with an x
    metric: Metric

    @classmethod
    def of(cls, group: Group) -> SortedIndex:
        x = group.x[:, 0]
        if group.present is None:
            return cls(x, x, group.known, group.known, group.metric)
        return cls(x, *compacted(x, group.present), group.known, group.metric)

    def box(self) -> tuple[Array, Array]:
        """(1,) each: the least and the greatest present x."""
        x = lax.stop_gradient(self.present_x)
        return x[:1], _at(x, self.row_count - 1)[None]

    def kth_distance(self, queries: Array, k: Array) -> Array:
        """(i, q): from sorted queries (i, 1, q) to their k-th nearest present row."""
        x, fixed = self.present_x, lax.stop_gradient(self.present_x)

        def first_neighbour(points: Array, low: Array, high: Array) -> Array:
            points = lax.stop_gradient(points)
            return first_false(
                lambda i: points - _at(fixed, i) > _at(fixed, i + k) - points,
                jnp.broadcast_to(low, points.shape),
                jnp.broadcast_to(high, points.shape),
            )

        points, last = queries[:, 0], jnp.maximum(self.row_count - k, 0)
        if points.shape[1] < 16 or len(x) <= 4096:
            first = first_neighbour(points, jnp.int32(0), last)
        else:
            # Windows move with their queries, so a tile's ends bracket all that lie between.
            ends = first_neighbour(points[:, :: points.shape[1] - 1], jnp.int32(0), last)
            first = first_neighbour(points, ends[:, :1], ends[:, 1:])
        return jnp.maximum(points - _at(x, first), _at(x, first + k - 1) - points)

    def bounds(self, queries: Array, reach: Array) -> Bounds:
        """For sorted queries (i, 1, q) that each reach so far (i, q)."""
        x, points, reach = lax.stop_gradient((self.x, queries[:, 0], reach))
        gaps = jnp.stack([-reach, reach])
        if isinstance(self.metric, Cyclic):
            gaps = jnp.clip(gaps, *self.metric.sight(0))
        edges = points[None] + gaps
        (left, right), (all_left, all_right) = edges.min(axis=2), edges.max(axis=2)
        marks = jnp.stack([left, all_left, points[:, 0], points[:, -1], right, all_right])
        inclusive = np.array([False, True, True, False, False, True])[:, None]

        def is_below(index: Array) -> Array:
            return jnp.where(inclusive, _at(x, index) <= marks, _at(x, index) < marks)

        return Bounds(*first_false(is_below, jnp.zeros(marks.shape, jnp.int32), self.known))

    def cover(self, queries: Array, reach: Array, length: int) -> Cover:
        """The leaves of some length within reach (i, q) of the queries (i, 1, q)."""
        return self.bounds(queries, reach).leaves(length)

    def middle(self, queries: Array, bounds: Bounds) -> Array:
        """(i, 1): about where a tile's weight lies, even if that is far from its queries."""
        x, point = lax.stop_gradient((self.x, queries[:, 0, queries.shape[2] // 2]))
        start, last = bounds.start, bounds.stop - 1
        own = jnp.clip(point, _at(x, start), _at(x, last))
        return ((own + _at(x, (start + last) >> 1)) / 2)[:, None]
