"""Which nodes of the Chebyshev tree make up the windows of a tile of queries."""

from functools import partial
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxreg._local.chebyshev_tree import Levels, Partition
from jaxreg._local.sorted_index import Bounds
from jaxreg._local.windows import Cover
from jaxreg._numerics.tiles import ceil_div


def gaussian_cover(partition: Partition, length: int, bounds: Bounds) -> Cover:
    rows = bounds.start, bounds.stop - 1
    first, last = (partition.place_of_leaf.take(row // length, mode="clip") for row in rows)
    return Cover(
        jnp.where(bounds.stop > bounds.start, last - first + 1, 0),
        Partial(lambda at, slots: partition.nodes.take(at + slots, mode="clip"), first[:, None]),
    )


def _tree_runs(levels: Levels, start: Array, stop: Array) -> tuple[Array, Array]:
    """(i, 2·levels) each: the nodes that tile lowest nodes start to stop, and which are used."""
    shifts = np.arange(len(levels.counts), dtype=np.int32)
    low, high = -(-start[:, None] >> shifts), stop[:, None] >> shifts
    nodes = jnp.hstack([low, high - 1]) + np.tile(levels.starts, 2)
    return nodes, (jnp.hstack([low, high]) & 1 == 1) & jnp.tile(low < high, 2)


def _listed_then_runs(listed: Partial, ends: Array, shifts: Array, slots: Array) -> Array:
    """Nodes from a list up to the first of the ends (i, runs), and then run by run."""
    nodes = listed(slots)
    for run in range(ends.shape[1]):
        nodes = jnp.where(slots >= ends[:, run, None], slots + shifts[:, run, None], nodes)
    return nodes


def _in_parts(table: Array, shifts: Array, ends: Array, slots: Array) -> Array:
    """Runs of a table, one after another: run k ends at the slot ends[:, k]."""
    run = jnp.sum(slots[:, None] >= ends[:, None, :-1], axis=2, dtype=jnp.int32)
    return table.take(slots + jnp.take_along_axis(shifts, run, axis=1), mode="clip")


def _split(levels: Levels, partition: Partition, nodes: Array, used: Array) -> Cover:
    """The used nodes (i, k), each in its parts if the partition divides it."""
    level, first = levels.level_and_first_leaf(nodes)
    ends = first, first + (levels.base << level) - 1
    start, last = (partition.place_of_leaf.take(leaf, mode="clip") for leaf in ends)
    counts = jnp.where(used, last - start + 1, 0)
    table = jnp.append(partition.nodes, jnp.arange(levels.starts[-1] + 1, dtype=jnp.int32))
    start, stops = jnp.where(counts == 1, levels.leaves + nodes, start), jnp.cumsum(counts, axis=1)
    return Cover(stops[:, -1], Partial(partial(_in_parts, table), start - stops + counts, stops))


def compact_cover(levels: Levels, partition: Partition | None, bounds: Bounds) -> Cover:
    """Summaries where all queries of a tile see rows from one side, and leaves around them."""
    (start, all_from, before, after, all_to, stop), rows = bounds, levels.base * levels.length
    first, last = start // levels.length, ceil_div(stop, levels.length)

    def core(start: Array, stop: Array, if_empty: Array) -> tuple[Array, Array, Array, Array]:
        low, high = ceil_div(start, rows), stop // rows
        ends = (jnp.where(low < high, end * levels.base, if_empty) for end in (low, high))
        return *ends, *_tree_runs(levels, low, high)  # type: ignore[return-value]

    a, b, left_nodes, left_used = core(all_from, jnp.minimum(before, all_to), first)
    c, d, right_nodes, right_used = core(
        jnp.maximum(jnp.maximum(after, before), all_from), all_to, last
    )
    nodes, used = jnp.hstack([left_nodes, right_nodes]), jnp.hstack([left_used, right_used])
    listed = (
        Cover.of_chosen(used, nodes)
        if partition is None
        else _split(levels, partition, nodes, used)
    )
    ends = list(accumulate([listed.length, a - first, c - b, last - d]))
    run_from = jnp.stack(ends[:3], axis=1)
    shifts = jnp.stack([first, b, d], axis=1) - run_from
    return Cover(ends[3], Partial(_listed_then_runs, listed.node_at, run_from, shifts))
