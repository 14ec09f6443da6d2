"""Doubtful queries under a stable plan: first in their own tiles, and then one to a tile."""

import jax.numpy as jnp
from jax import Array

from jaxreg import _jax
from jaxreg._local import fast
from jaxreg._local.index import Index
from jaxreg._local.plan import Plan
from jaxreg._local.sample import DOUBTFUL, MISPLACED, Group, LocalFits, Method, Request
from jaxreg._local.windows import compacted
from jaxreg._numerics import tiles
from jaxreg._numerics.loops import dynamic_sum


def refit(
    fits: LocalFits,
    index: Index,
    group: Group,
    queries: Array,
    method: Method,
    request: Request,
    plan: Plan,
) -> LocalFits:
    """Replace the doubtful fits at ordered queries (m, p). The work follows their count."""
    count, tile_count = len(queries), tiles.ceil_div(len(queries), plan.tile)
    # A piece is about a thirty-second of the tiles, in whole batches of eight.
    lanes = jnp.arange(plan.tile * 8 * tiles.ceil_div(tile_count, 8 * 32), dtype=jnp.int32)

    def attempt(fits: LocalFits, alone: Array) -> tuple[LocalFits, None]:
        waiting = jnp.any(fits.status == jnp.where(alone, MISPLACED, DOUBTFUL), axis=1)
        by_tile = tiles.pad_rows(waiting, tile_count * plan.tile).reshape(tile_count, -1)
        chosen = jnp.where(alone, waiting, by_tile.any(axis=1).repeat(plan.tile)[:count])
        # Padding may follow the last waiting query, and would leave its tile unsorted.
        every = jnp.arange(count, dtype=jnp.int32)
        listed, total = compacted(every, chosen & (every <= jnp.where(waiting, every, 0).max()))
        copies = jnp.where(alone, plan.tile, 1).astype(jnp.int32)
        length = len(lanes) // copies

        def piece(step: Array) -> LocalFits:
            places = step * length + lanes // copies
            rows, known = listed.take(places, mode="clip"), jnp.sum(places < total, dtype=jnp.int32)
            new = fast.fit(index, group, queries[rows], known, method, request, plan)
            return new.scattered(
                jnp.where((places < total) & (lanes % copies == 0), rows, count), count
            )

        return fits.replaced(waiting, dynamic_sum(piece, tiles.ceil_div(total, length))), None

    # One compiled loop makes both attempts. A query alone in its tile cannot end as MISPLACED.
    alone = [False, True] if plan.tile > 1 else [False]
    return _jax.scan(attempt, fits, jnp.array(alone))[0]
