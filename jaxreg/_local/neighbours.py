"""The radius of each query, whichever way neighbours are found."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._local.kd_tree import KdTree
from jaxreg._local.metrics import Periodic
from jaxreg._local.plan import Beam
from jaxreg._local.radius_search import kth_squared_distance
from jaxreg._local.sample import Group, Method, Sample, neighbour_count
from jaxreg._local.sorted_index import SortedIndex
from jaxreg._local.windows import Tile
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import nonzero_or_one, safe_sqrt

Geometry = SortedIndex | KdTree


def leaf_length(rows: Group | Sample, beam: Beam | None = None) -> int:
    if beam is not None:
        return beam.leaf
    return tiles.LEAF if len(rows.scale) == 1 else tiles.leaf_length(len(rows.x))


def geometry_of(group: Group, beam: Beam | None = None) -> Geometry:
    if group.x.shape[1] == 1:
        return SortedIndex.of(group)
    return KdTree.of(group, leaf_length(group, beam), beam.width if beam else 0)


def kth_distance(geometry: Geometry, queries: Array, k: Array) -> Array:
    """(i, q): from the queries (i, p, q) to their k-th nearest present row."""
    if isinstance(geometry, SortedIndex):
        return geometry.kth_distance(queries, k)
    return geometry.metric.length(safe_sqrt(kth_squared_distance(geometry, queries, k)))


def _count(group: Group, method: Method, rows: Array) -> Array:
    size, rows = lax.stop_gradient(group.size), rows // group.metric.laps
    if method.by_count:
        return jnp.clip(jnp.minimum(size, 2.0**30).astype(jnp.int32), 1, jnp.maximum(rows, 1))
    return jnp.maximum(neighbour_count(rows, size), 1)


def _widened(distance: Array, group: Group, method: Method, rows: Array) -> Array:
    """A window of more rows than there are reaches past the farthest."""
    if method.by_count:
        return distance + jnp.floor(jnp.maximum(group.size - rows.astype(distance.dtype), 0) / 2)
    return distance * jnp.sqrt(jnp.where(group.size > 1, group.size, 1))


def radii(geometry: Geometry, group: Group, method: Method, queries: Array) -> Array:
    """(i, q), for queries (i, p, q), by a search."""
    if not method.by_span:
        return jnp.broadcast_to(group.size, queries[:, 0].shape)
    rows = geometry.row_count
    return _widened(
        kth_distance(geometry, queries, _count(group, method, rows)), group, method, rows
    )


def radii_by_comparison(group: Group, method: Method, points: Array) -> Array:
    """(m,), for points (m, p), from the distances to all rows. It compiles to little."""
    if not method.by_span:
        return jnp.broadcast_to(group.size, len(points))
    metric = group.metric
    if points.shape[1] == 1 and not isinstance(metric, Periodic):
        # The k nearest are a run of the sorted rows: the one whose farther end is nearest.
        _, first, rows, *_ = SortedIndex.of(group)
        k = _count(group, method, rows)
        last = lax.dynamic_slice_in_dim(jnp.tile(first, 2), k - 1, len(first))
        ends = jnp.maximum(points - first, last - points)
        kth = jnp.min(jnp.where(jnp.arange(len(first)) <= rows - k, ends, jnp.inf), axis=1)
        return _widened(jnp.where(rows > 0, kth, 0), group, method, rows)
    present = group.is_present()
    rows = present.sum(dtype=jnp.int32)
    # The barrier keeps the products that scale the coordinates out of the distances' kernels.
    x, points = lax.optimization_barrier((group.x, points))
    squares = metric.compute_squared_distances(
        list(x.T[:, None]), list(points.T[..., None]), present[None]
    )
    fixed = lax.stop_gradient(squares)
    kth = jnp.sort(fixed, axis=1, stable=False)[:, _count(group, method, rows) - 1]
    # The radius follows the row that sets it, or the mean of the rows that tie for that.
    ties = (fixed == kth[:, None]) & jnp.isfinite(fixed)
    mean = jnp.sum(jnp.where(ties, squares, 0), axis=1) / jnp.maximum(ties.sum(axis=1), 1).astype(
        kth.dtype
    )
    return _widened(metric.length(safe_sqrt(mean)), group, method, rows)


def with_margins(group: Group, queries: Array, radius: Array) -> Tile:
    return Tile.of(queries, radius, group.slack(queries, radius), group.extent)


def tile_of(geometry: Geometry, group: Group, method: Method, queries: Array) -> Tile:
    return with_margins(group, queries, radii(geometry, group, method, queries))


def unit_of(geometry: Geometry, tile: Tile) -> Array:
    """(i,): a length against which a tile's weighted rows are neither huge nor tiny."""
    low, high = geometry.box()
    width = jnp.max(jnp.ptp(tile.queries, axis=2), axis=1)
    return lax.stop_gradient(
        nonzero_or_one(jnp.minimum(tile.radius.max(axis=1) + width, jnp.max(high - low)))
    )
