"""The k-th distance in a tree: counting passes narrow a bracket, each over a ring of leaves."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg import _jax
from jaxreg._local.kd_tree import KdTree
from jaxreg._local.metrics import Metric
from jaxreg._local.windows import Cover, Nodes, chunk_length, sum_over
from jaxreg._numerics.arrays import epsilon, nonzero_or_one

_LANES, _SLICES = 16, 8
_NEARBY_ROWS = 24  # about how many rows a ring holds on either side of a split


def _squared_distances(metric: Metric, rows: Nodes, queries: Array) -> Array:
    """(i, c, q); infinite for rows that are not present."""
    return metric.compute_squared_distances(
        [x[:, :, None] for x in rows.x],
        [queries[:, None, j] for j in range(len(rows.x))],
        rows.values[:, :, None] > 0,
    )


def _leaf_bounds(tree: KdTree, near: Array, far: Array, k: Array) -> tuple[Array, Array]:
    """(i, 1) each: bounds on a tile's k-th squared distances, from the boxes alone."""
    gaps = jnp.stack([near, far])
    high = jnp.max(jnp.where(tree.counts > 0, gaps, 0), axis=2, keepdims=True)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        split = jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), high / 64)
        enough = tree.rows_in(gaps <= split) >= k
        return jnp.where(enough, low, split), jnp.where(enough, split, high)

    low, high = _jax.fori_loop(0, 9, halve, (jnp.zeros_like(high), high))
    return low[0], high[1]


def _nth_least(values: Array, n: Array) -> Array:
    """(i, q): of values (i, lanes, q), the greatest with at most n others below it."""
    below = sum(jnp.where(values[:, j, None] < values, 1.0, 0.0) for j in range(values.shape[1]))
    return jnp.max(jnp.where(below <= n[:, None], values, -jnp.inf), axis=1)


def _chunk(tree: KdTree) -> int:
    return chunk_length(tree.leaves.values.shape, 1, _LANES * _SLICES)


class _Bracket(NamedTuple):
    """The k-th squared distance is from low to high; (i, q) each."""

    low: Array
    high: Array
    below_low: Array  # rows under low
    up_to_high: Array
    split: Array  # the last distance tried
    up_to_split: Array
    guess: Array  # the next to try
    stalled: Array  # whether the last try was hardly better than the one before it


class _Ring(NamedTuple):
    """The leaves that may hold rows close to a tile's splits."""

    leaves: Cover
    inner: Array  # (i, 1): how many rows lie in the leaves within it
    floor: Array  # (i, 1): none of those is farther
    ceiling: Array  # (i, 1): no row of the leaves beyond it is nearer


def _ring(tree: KdTree, queries: Array, b: _Bracket, whole: Array) -> _Ring:
    """For the open brackets' next splits alone, or for any split that they may need if `whole`."""
    is_open = b.low < b.high
    stand_in = jnp.take_along_axis(queries, jnp.argmax(is_open, axis=1)[:, None, None], axis=2)
    near, far = tree.squared_gaps(jnp.where(is_open[:, None], queries, stand_in))
    room = (b.high - b.low) * _NEARBY_ROWS / jnp.maximum(b.up_to_high - b.below_low, 1)
    room = jnp.where(whole, jnp.inf, room)
    low = jnp.where(is_open, jnp.maximum(b.guess - room, b.low), jnp.inf).min(axis=1, keepdims=True)
    high = jnp.where(is_open, jnp.minimum(b.guess + room, b.high), 0).max(axis=1, keepdims=True)
    inner, outer = far < low, (near > high) | (tree.counts == 0)
    return _Ring(
        tree.cover_of(~inner & ~outer),
        tree.rows_in(inner),
        jnp.where(inner, far, 0).max(axis=1, keepdims=True),
        jnp.where(outer, near, jnp.inf).min(axis=1, keepdims=True),
    )


def _survey(tree: KdTree, ring: Cover, queries: Array, split: Array) -> tuple[Array, Array, Array]:
    """A ring's rows up to the split, and (i, lanes, q) each lane's distances on either side."""
    chunk = _chunk(tree)

    def visit(step: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, under, over = found
        rows = ring.rows(tree.leaves.take, step, chunk)
        # Elementwise steps on slices fuse, where a reduction would store every distance.
        for part in range(_SLICES):
            some = jax.tree.map(lambda a, k=part: jnp.split(a, _SLICES, axis=1)[k], rows)
            squares = _squared_distances(tree.metric, some, queries)
            inside = squares <= split[:, None]
            count += jnp.where(inside, 1, 0).astype(count.dtype)
            under = jnp.where(inside & (squares > under), squares, under)
            over = jnp.where(~inside & (squares < over), squares, over)
        return count, under, over

    lanes = jnp.zeros_like(split)[:, None].repeat(
        chunk * tree.leaves.values.shape[1] // _SLICES, axis=1
    )
    count, under, over = _jax.fori_loop(
        jnp.int32(0), ring.steps(chunk), visit, (lanes, lanes, lanes + jnp.inf)
    )
    return count.astype(jnp.int32).sum(axis=1, dtype=jnp.int32), under, over


def _aimed(b: _Bracket, k: Array, power: float) -> _Bracket:
    """With a guess inside. Counts grow about as the volume does; where not, halving makes sure."""
    inside = jnp.maximum(b.up_to_high - b.below_low, 1)
    share = jnp.where(b.stalled, 0.5, (k - b.below_low - 0.5) / inside).astype(b.low.dtype)
    ratio = (b.low / nonzero_or_one(b.high)) ** power
    split = b.high * (ratio + share * (1 - ratio)) ** (1 / power)
    split = jnp.where((split >= b.low) & (split < b.high), split, b.low)
    usable = ~b.stalled & (b.guess >= b.low) & (b.guess < b.high)
    return b._replace(guess=jnp.where(usable, b.guess, split))


def _narrow(tree: KdTree, ring: _Ring, queries: Array, k: Array, b: _Bracket) -> _Bracket:
    """One counting pass."""
    power, split = tree.metric.dimension(queries.shape[1]) / 2, b.guess
    count, unders, overs = _survey(tree, ring.leaves, queries, split)
    count += ring.inner
    enough, under, over = count >= k, unders.max(axis=1), overs.min(axis=1)
    low = jnp.where(enough, b.low, jnp.minimum(over, ring.ceiling))
    high = jnp.where(enough, jnp.maximum(under, ring.floor), b.high)
    low = jnp.where((count == k) & (under >= ring.floor), under, low)
    high = jnp.where((count == k - 1) & (over <= ring.ceiling), over, high)
    below_low = jnp.where(enough, b.below_low, count)
    up_to_high = jnp.where(enough, count, b.up_to_high)

    # A few rows between the split and the answer are mostly in lanes of their own.
    # Past that, the secant through the last two tries does better.
    between = jnp.where(enough, count - k, k - count - 1)
    seen = jnp.abs(_nth_least(jnp.where(enough[:, None], -unders, overs), between))
    growth = (1 - (b.split / split) ** power) * (k - count) / (count - b.up_to_split)
    guess = jnp.where(between < overs.shape[1] // 2, seen, split * (1 + growth) ** (1 / power))
    stalled = ~b.stalled & (between > jnp.maximum(0.9 * jnp.abs(b.up_to_split - k), 16))
    stalled &= up_to_high - below_low > (b.up_to_high - b.below_low) // 2
    new = _Bracket(low, high, below_low, up_to_high, split, count, guess, stalled)
    return jax.tree.map(partial(jnp.where, b.low < b.high), _aimed(new, k, power), b)


@jax.custom_jvp
def kth_squared_distance(tree: KdTree, queries: Array, k: Array) -> Array:
    """(i, q), for queries (i, p, q)."""
    near, far = tree.squared_gaps(queries)
    low, high = _leaf_bounds(tree, near, far, k)
    inner, total = tree.rows_in(far < low), tree.rows_in(near <= high)
    # A new ring for each pass costs a test of every leaf, which few pairs would not repay.
    keep_ring = (tree.candidates is not None) | (
        jnp.max(total - inner) < 16 * tree.counts.shape[-1] // max(queries.shape[2], 4)
    )

    def is_open(b: _Bracket) -> Array:
        return jnp.any(b.low < b.high)

    def on_new_ring(b: _Bracket) -> _Bracket:
        ring = _ring(tree, queries, b, keep_ring)
        return _jax.while_loop(
            lambda state: state[0] & is_open(state[1]),
            lambda state: (keep_ring, _narrow(tree, ring, queries, k, state[1])),
            (jnp.asarray(True), b),
        )[1]

    zeros, high = jnp.zeros_like(queries[:, 0]), jnp.where(total >= k, high, 0)
    first = low, high, inner, total, zeros, jnp.int32(0), zeros + jnp.nan, False
    aimed = _aimed(
        _Bracket(*jnp.broadcast_arrays(*first)), k, tree.metric.dimension(queries.shape[1]) / 2
    )
    return _jax.while_loop(is_open, on_new_ring, aimed).high


@kth_squared_distance.defjvp
@_jax.usual_settings()
def _kth_squared_distance_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The radius follows the row that sets it, or the mean of the rows that tie for that."""
    (tree, queries, k), (tree_change, queries_change, _) = primals, tangents
    found = kth_squared_distance(tree, queries, k)
    fixed = lax.stop_gradient(found)
    near, far = tree.squared_gaps(queries)
    ring = tree.cover_of(
        (far >= fixed.min(axis=1, keepdims=True)) & (near <= fixed.max(axis=1, keepdims=True))
    )

    def at_radius(x: tuple[Array, ...], queries: Array, metric: Metric) -> Array:
        def visit(rows: Nodes) -> tuple[Array, Array]:
            squares = _squared_distances(metric, rows, queries)
            ties = jnp.abs(squares - fixed[:, None]) <= 4 * epsilon(fixed) * fixed[:, None]
            return jnp.sum(jnp.where(ties, squares, 0), axis=1), jnp.sum(
                ties, axis=1, dtype=jnp.int32
            )

        total, count = sum_over(ring, tree.leaves._replace(x=x).take, _chunk(tree), visit)
        return total / jnp.maximum(count, 1).astype(total.dtype)

    changes = tree_change.leaves.x, queries_change, tree_change.metric
    return found, jax.jvp(at_radius, (tree.leaves.x, queries, tree.metric), changes)[1]
