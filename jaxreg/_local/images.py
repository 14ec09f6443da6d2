"""Periodic predictors in the fast engine, whose tiles of queries share each row's position.

Along one predictor the rows are unrolled beforehand. Among several, a tile visits each row at the
images that its queries see, which are one unless its windows reach half way round.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._local.metrics import Metric, Periodic, Unrolled
from jaxreg._local.sample import Sample
from jaxreg._local.windows import Nodes, Take, Tile
from jaxreg._numerics.loops import dynamic_sum
from jaxreg._numerics.programs import program


def needs_unrolling(sample: Sample) -> bool:
    return isinstance(sample.method.metric, Periodic) and sample.coordinates == 1


@program(effort="usual")
def unrolled(sample: Sample) -> Sample:
    """With every row twice, from half a period before the first query to half after the last."""
    metric, known = sample.method.metric, sample.known
    assert isinstance(metric, Periodic)
    place = jnp.arange(2 * len(sample.x), dtype=jnp.int32)
    early = (sample.x[:, 0] < metric.sight(0)[1]) & (place[: len(sample.x)] < known)
    steps = early.sum(dtype=jnp.int32) + jnp.minimum(place, 2 * known - 1)
    laps = (steps >= known).astype(jnp.int32) + (steps >= 2 * known).astype(jnp.int32)
    x, y, weights, robust, offset = jax.tree.map(
        lambda a: a.take(steps - laps * known, axis=0, mode="clip"),
        (sample.x, sample.y, sample.weights, sample.robust, sample.offset),
    )
    real = (place < 2 * known)[:, None]
    return replace(
        sample,
        x=x.at[:, 0].add((laps - 1).astype(x.dtype) * metric.periods[0]),
        y=y,
        weights=jnp.where(real, weights, 0),
        robust=robust,
        offset=offset,
        known=2 * known,
        method=replace(sample.method, metric=Unrolled(metric.periods, metric.axes)),
    )


def seen_from(metric: Metric, points: Array, rows: Nodes) -> Nodes:
    """A chunk of rows, at their images nearest to each tile's point (i, p)."""
    x = tuple(metric.image(x, points[:, j, None], j) for j, x in enumerate(rows.x))
    return rows._replace(x=x)


def sum_over_images(
    metric: Metric, tile: Tile, reach: Array, take: Take, total: Callable[[Take], Array]
) -> Array:
    """Σ total(a reader of rows), over the images seen from the corners of each tile's box."""
    if not isinstance(metric, Periodic):
        return total(take)
    queries, farthest = lax.stop_gradient((tile.queries, jnp.max(reach * tile.radius, axis=1)))
    low, high = queries.min(axis=2), queries.max(axis=2)

    def from_corner(corner: Array) -> Array:
        def moved(chosen: Array, listed: Array) -> Nodes:
            rows = take(chosen, listed)
            first, last = seen_from(metric, low, rows).x, seen_from(metric, high, rows).x
            x, new = list(first), jnp.ones_like(first[0], bool)
            for bit, j in enumerate(metric.axes):
                is_high = (corner >> bit) & 1 == 1
                x[j] = jnp.where(is_high, last[j], first[j])
                new &= ~is_high | (last[j] != first[j])
            values = jax.tree.map(
                lambda a: jnp.where(jnp.expand_dims(new, range(2, a.ndim)), a, 0), rows.values
            )
            return Nodes(tuple(x), None, values)

        return total(moved)

    wide = [farthest + (high - low)[:, j] >= 0.999 * metric.sight(j)[1] for j in metric.axes]
    return dynamic_sum(from_corner, jnp.where(jnp.stack(wide).any(), 2 ** len(wide), 1))
