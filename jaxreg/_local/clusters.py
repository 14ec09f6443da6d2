"""Where sorted x breaks into clusters.

A window that holds only a few tight clusters has polynomials that are small on its rows and huge
between them. Summary rows in a gap would then cancel, so no node may reach across one.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_SHARE = 32  # a cluster holds a window's rows over this or more, so a window has few breaks


class Clusters(NamedTuple):
    """The cluster of each run, where the sorted rows are cut into runs of equal length."""

    breaks_before: Array  # (runs + 1,)
    extent: Array  # (runs,): the width of each run's cluster

    def holding(self, first: Array, count: Array) -> tuple[Array, Array]:
        """Whether so many runs from the first on lie in one cluster, and its width."""
        return self.breaks_before[first + count] == self.breaks_before[first], self.extent[first]


def _breaks(low: Array, high: Array, reach: Array) -> Array:
    """The runs that are twice as wide as the `reach` runs before them together, or those after."""
    run, last = jnp.arange(len(low), dtype=jnp.int32), len(low) - 1
    following = jnp.append(low[1:], high[-1])
    before = jnp.where(run > 0, jnp.roll(high, 1) - low[jnp.maximum(run - reach, 0)], jnp.inf)
    after = jnp.where(run < last, high[jnp.minimum(run + reach, last)] - following, jnp.inf)
    return following - low > 2 * jnp.minimum(before, after)


def of_runs(x: Array, weights: Array, radius: Array) -> Clusters:
    """For sorted rows (runs, length), with a window's radius (runs,) at the middle of each run."""
    x, weights = lax.stop_gradient((x, weights))
    low, high = x[:, 0], x[:, -1]
    centre = low + (high - low) / 2
    held = jnp.searchsorted(low, centre + radius, "right") - jnp.searchsorted(high, centre - radius)
    # Rows of no weight count as ties of the last row with some, so a stretch of them is a gap.
    reached = lax.cummax(jnp.max(jnp.where(weights > 0, x, x[0, 0]), axis=1))
    begun = jnp.minimum(jnp.min(jnp.where(weights > 0, x, jnp.inf), axis=1), reached)
    broken = _breaks(begun, reached, jnp.maximum(held // _SHARE, 2))
    opens, closes = jnp.append(True, broken[:-1]), jnp.append(broken[1:], True)
    start = lax.cummax(jnp.where(opens, low, -jnp.inf))
    stop = lax.cummin(jnp.where(closes, high, jnp.inf), reverse=True)
    return Clusters(jnp.cumulative_sum(broken, dtype=jnp.int32, include_initial=True), stop - start)
