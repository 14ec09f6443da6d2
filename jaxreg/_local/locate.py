"""Each tile's windows: their radii, the nodes that cover them, and a centre for their terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._local import (
    chebyshev_tree,
    covers,
    moments,
    neighbours,
    plain,
)
from jaxreg._local.chebyshev_tree import Levels
from jaxreg._local.index import Index
from jaxreg._local.kd_tree import KdTree
from jaxreg._local.metrics import Cyclic, Metric
from jaxreg._local.plan import Plan
from jaxreg._local.profiles import Kernel, gaussian_underflow
from jaxreg._local.sample import Group, Method
from jaxreg._local.sorted_index import Bounds, SortedIndex
from jaxreg._local.windows import Cover, Nodes, Tile
from jaxreg._numerics.arrays import by_precision


def _reach(method: Method, tile: Tile, plan: Plan) -> Array:
    """(i, q), in radii: rows from here on are left out."""
    if not method.kernel.is_gaussian:
        return 1 - tile.margin if method.kernel.degree else 1 + tile.margin
    # A window with few distinct x has terms that only far rows can set.
    if plan.stable and not method.by_span:
        return jnp.full_like(tile.margin, gaussian_underflow(tile.margin))
    return jnp.full_like(tile.margin, by_precision(tile.margin, single=7.5, double=10))


class Located(NamedTuple):
    """Tiles of queries whose windows are known."""

    tile: Tile
    covariates: Array  # (i, covariates, q): at the queries
    reach: Array  # (i, q)
    cover: Cover
    centre: Array  # (i, p)
    unit: Array  # (i,)
    asked: Array  # (i, q): False for the filling
    served: Array  # (i, q): False if the plain engine's rules apply
    tied: Array | None  # (i, q): see `plain.is_tied`
    empty: Array | None  # (i, q)
    ends: Array | None  # (i, 2): for a likelihood, an interval that holds all rows of any weight

    def kernel_weights(self, kernel: Kernel, rows: Nodes, metric: Metric) -> Array:
        """(i, c, q), for rows that have been moved to the images in question."""
        weights = moments.kernel_weights(kernel, self.tile, self.reach, rows, metric)
        if self.tied is not None:
            at_radius = self.tile.distances(rows, metric) <= self.reach[:, None]
            weights = jnp.where(self.tied[:, None], at_radius, weights)
        return metric.within_sight(self.tile.gaps(rows), weights, 0)

    def middle_query(self) -> Located:
        middle = self.reach.shape[1] // 2
        own = self.tile, self.reach, self.tied
        tile, reach, tied = jax.tree.map(lambda a: a[..., middle, None], own)
        return self._replace(tile=tile, reach=reach, tied=tied)


def _ends(geometry: SortedIndex, bounds: Bounds, tile: Tile, summarised: bool) -> Array:
    x, radius = lax.stop_gradient((geometry.x, tile.radius.max(axis=1)))
    low, high = x.take(jnp.stack([bounds.start, bounds.stop - 1]), mode="clip")
    room = chebyshev_tree.overhang(high - low, radius, x[-1] - x[0]) * summarised
    return jnp.stack([low - room, high + room], axis=1)


def locate(
    index: Index,
    group: Group,
    queries: Array,
    covariates: Array,
    asked: Array,
    method: Method,
    levels: Levels,
    plan: Plan,
) -> Located:
    geometry, kernel, length = index.geometry, method.kernel, levels.length
    assert geometry is not None
    if plan.beam:
        assert isinstance(geometry, KdTree)
        geometry, horizon = geometry.near(queries, plan.beam.width)
    tile = neighbours.tile_of(geometry, group, method, queries)
    reach, served = _reach(method, tile, plan), tile.margin < 0.01
    if plan.beam:
        served &= reach * tile.radius < horizon
    tied = empty = ends = None

    def nearest() -> Array:
        fixed = lax.stop_gradient((geometry, queries))
        return neighbours.kth_distance(*fixed, jnp.int32(1)) / tile.radius

    if not method.by_span and plan.stable:
        empty = nearest() > (plain.GAUSSIAN_SIGHT if kernel.is_gaussian else 1 + tile.margin)
        served &= ~empty
        empty &= group.robust is None  # or there may be rejected rows to fall back on
    elif plan.stable and isinstance(geometry, SortedIndex):
        tied = plain.is_tied(nearest(), tile.margin, method)
        reach = jnp.where(tied, 1 + tile.margin, reach)
    elif method.by_span and kernel.degree is None:
        # Other kernels show a window with no row strictly inside by vanishing on it.
        served &= ~plain.is_tied(nearest(), tile.margin, method)

    if isinstance(geometry, SortedIndex):
        bounds = geometry.bounds(queries, reach * tile.radius)
        if not levels.base:
            cover = bounds.leaves(length)
        elif index.partition is None or plan.stable or isinstance(group.metric, Cyclic):
            cover = covers.compact_cover(levels, index.partition, bounds)
        else:
            cover = covers.gaussian_cover(index.partition, length, bounds)
        bulk = geometry.bounds(queries, 1.5 * tile.radius) if kernel.is_gaussian else bounds
        centre = geometry.middle(queries, bulk)
        if method.loss is not None:
            ends = _ends(geometry, bounds, tile, bool(levels.base))
    else:
        cover = geometry.cover(queries, reach * tile.radius, length)
        centre = geometry.middle(queries)
    # A tile inside a long run of ties would visit them all, only to end in doubt.
    worth = jnp.any(asked & served, axis=1)
    if plan.stable and levels.base:
        # Windows that differ by a whole cluster are quicker one by one.
        worth &= (cover.length < 128 * plan.tile) | (queries[:, 0, 0] == queries[:, 0, -1])
    cover = cover._replace(length=jnp.where(worth, cover.length, 0))
    unit = neighbours.unit_of(geometry, tile)
    return Located(tile, covariates, reach, cover, centre, unit, asked, served, tied, empty, ends)
