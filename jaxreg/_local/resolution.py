"""Windows that float32 cannot resolve, because distinct rows are very close against the radius.

Distances are rounded to eps radii. A cluster of rows that is only some hundreds of roundings deep
at the radius therefore gets wrong weights, and one inside the window may lose a term to the rank
rule. A fit that depends on such a cluster has no value, and the status NO_DATA.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._local.profiles import Kernel
from jaxreg._local.sample import Group, Method
from jaxreg._local.sorted_index import SortedIndex
from jaxreg._local.windows import Tile
from jaxreg._numerics.arrays import epsilon

MAX_EDGE_INFLUENCE = 0.25  # the fraction of a fit that may come from a cluster at the radius
_MIN_CLUSTER_SIZE = 3  # distinct rows
_MAX_CLUSTER_GAP = 1e-4  # in radii, for a cluster that costs a term


def is_applicable(method: Method, values: Array) -> bool:
    """Return True for float32 `values`, unless the rows are evenly spaced, as STL's are."""
    return values.dtype == jnp.float32 and not method.by_count


def get_edge_width(kernel: Kernel, like: Array) -> Array:
    """Return (): the distance from the radius, in radii, within which weights are inaccurate.

    A kernel that vanishes at the radius has a relative error of about eps over that distance.
    For any other, only the rounding of the radius itself is in question.
    """
    vanishes = kernel.profile(jnp.ones((), like.dtype)) == 0
    return jnp.where(vanishes, 1024, 8).astype(like.dtype) * epsilon(like)


def compute_row_gaps(x: Array, radius: Array) -> Array:
    """Return (n,): the distance in radii from each row of x (p, n) to the row before it."""
    return jnp.max(jnp.abs(x - jnp.roll(x, 1, axis=1)), axis=0) * (1 / radius)


def _is_isolated(edge_count: Array, wider_count: Array) -> Array:
    """Evenly spread rows have twice as many in twice the edge's width, and a cluster does not."""
    return (edge_count >= _MIN_CLUSTER_SIZE - 1) & (4 * edge_count > 3 * wider_count)


def has_edge_cluster(u: Array, gaps: Array, is_present: Array, edge_width: Array) -> Array:
    """Return (): whether the rows at distances u (n,) have an isolated cluster at the radius."""
    is_close = is_present & (gaps > 0) & (gaps < 4 * edge_width)
    edge_count, wider_count = (
        jnp.sum(is_close & (jnp.abs(1 - u) < width), dtype=jnp.int32)
        for width in (edge_width, 2 * edge_width)
    )
    return _is_isolated(edge_count, wider_count)


def is_close(gaps: Array) -> Array:
    """Return True for the `compute_row_gaps` of distinct rows that may cost a term."""
    return (gaps > 0) & (gaps < _MAX_CLUSTER_GAP)


def is_marginal(floor: Array) -> Array:
    """Return True for kept terms within 10 times the rank tolerance; see `Orthonormal.floor`."""
    return floor > 1e-2


def has_lost_term(
    *,
    close_count: Array,
    close_influence: Array,
    has_dropped_power: Array,
    has_marginal_power: Array,
    is_estimable: Array,
    leverage: Array,
) -> Array:
    """Return (): whether a fit in one predictor needs a power that a cluster cannot resolve.

    A few close rows may be ties that were rounded apart, and leave an estimable query accurate.
    A marginal power has two or three digits, which matters only to a query of high `leverage`.
    """
    is_affected = jnp.where(
        is_estimable,
        (close_count >= 8) & (close_influence > 1e-3),
        close_count >= _MIN_CLUSTER_SIZE - 1,
    )
    return is_affected & (has_dropped_power | (has_marginal_power & (leverage > 100)))


def may_depend_on_edge(leverage: Array, group: Group, method: Method) -> Array:
    """Return True where rows at the radius could have `MAX_EDGE_INFLUENCE`.

    By Cauchy and Schwarz, their influence squared is at most their total weight times the
    query's `leverage`. The window is a span's.
    """
    kernel = method.kernel
    prior_total = jnp.minimum(group.size, 1) * jnp.sum(group.prior)
    edge_width = get_edge_width(kernel, leverage)
    max_weight = jnp.minimum(jnp.abs(kernel.profile(1 - edge_width)), 2 * edge_width)
    return ~(leverage * max_weight * prior_total < MAX_EDGE_INFLUENCE**2)


class DistinctCounts(NamedTuple):
    """Counts of distinct x around the queries of some tiles; (i, q) each."""

    window_count: Array  # of any weight, or at the radius
    has_edge_cluster: Array


def count_distinct_rows(
    index: SortedIndex, tile: Tile, reach: Array, kernel: Kernel
) -> DistinctCounts:
    """Count by binary searches, deleted rows too. The kernel ends at `reach` (i, q) radii."""
    x = lax.stop_gradient(index.x)
    is_new = jnp.append(True, x[1:] != x[:-1])
    ranks = jnp.cumulative_sum(is_new, dtype=jnp.int32, include_initial=True)
    radii = jnp.array([-2, -1, 1, 2], x.dtype) * get_edge_width(kernel, x) + 1
    radii = jnp.broadcast_to(radii[:, None, None], (4, *reach.shape))
    offsets = jnp.concatenate([radii, jnp.maximum(radii[2], reach)[None]]) * tile.radius[None]
    points = tile.queries[None, :, 0]
    marks = lax.stop_gradient(jnp.stack([points - offsets, points + offsets]))
    left, right = ranks[jnp.searchsorted(x, marks)]
    counts = right - left  # (5, i, q): within each of the radii
    # The first row of a cluster follows no close row, and either side may have a cluster.
    is_isolated = _is_isolated(counts[2] - counts[1] - 1, counts[3] - counts[0] - 2)
    return DistinctCounts(counts[4], is_isolated)
