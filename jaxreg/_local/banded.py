"""The fast path for short windows along one predictor, on series with the same neighbours.

The kernel times a power of x is then a banded matrix that all series share, whatever their
weights, and a matrix product gives their moments. Doubtful fits go to the plain engine one by one.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._local import mapped, moments, neighbours, plain, series
from jaxreg._local.metrics import Metric
from jaxreg._local.plain import Neighbourhood
from jaxreg._local.sample import DOUBTFUL, Group, LocalFits, Request, Sample
from jaxreg._local.sorted_index import SortedIndex
from jaxreg._local.windows import Nodes, Tile, compacted
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import dot, nonzero_or_one
from jaxreg._numerics.loops import dynamic_sum
from jaxreg._optim.status import Status

WIDEST = 512  # rows in a window
_REFITTED_AT_ONCE = 64


def band_of(sample: Sample, request: Request, share: float) -> int | None:
    """About how many rows a window holds, if this path suits the sample; at least, `by_count`."""
    method, (rows, count) = sample.method, sample.y.shape
    on_a_line = sample.x.shape[1] == 1 and type(method.metric) is Metric
    squared = method.loss is None and sample.solver is None and request == Request()
    shared = method.by_span and method.presence != "own" and method.kernel.degree
    shared = shared and sample.sizes is None
    window = max(min(round(share * rows), rows), 1)
    # Few series gain nothing but a small program, which STL's many short smooths are glad of.
    if method.by_count:
        pays = rows * window <= 2**20 or count >= 8
    else:
        pays = count >= 16 and rows <= 4096 and not series.is_one_group(sample)
    suits = on_a_line and squared and shared and window <= WIDEST
    return tiles.ceil_div(window, 8) * 8 if suits and pays else None


def _intercept(powers: list[Array], of_y: list[Array]) -> tuple[Array, Array]:
    """The value and its status, by Gaussian elimination from the highest term down."""
    gram = [powers[j : j + len(of_y)] for j in range(len(of_y))]
    sure, most = powers[0] > 0, moments.most_inflation(powers[0])
    for k in reversed(range(len(of_y))):
        pivot = gram[k][k]
        # A power is exactly zero if all weight lies at the query, and it then drops out.
        sure &= pivot * most >= powers[2 * k]
        inverse = jnp.where(sure, 1 / nonzero_or_one(jnp.where(sure, pivot, 1)), 0)
        for j in range(k):
            share = gram[j][k] * inverse
            gram[j] = [a - share * b for a, b in zip(gram[j], gram[k], strict=True)]
            of_y[j] = of_y[j] - share * of_y[k]
    status = jnp.where(powers[-1] > 0, 0, int(Status.RANK_DEFICIENT))
    return of_y[0] * inverse, jnp.where(sure, status, DOUBTFUL).astype(jnp.int8)


def _shared(sample: Sample) -> Group:
    return series.as_group(series.first_of(sample))


def fit(sample: Sample, queries: Array, known: Array, band: int) -> LocalFits:
    """Values at sorted queries (m, 1), of which only the first `known` are asked."""
    group, method, count = _shared(sample), sample.method, len(queries)
    length, geometry = 8 if band <= 16 else 16, SortedIndex.of(group)
    places = jnp.arange(tiles.ceil_div(count, length) * length, dtype=jnp.int32)
    tiled = queries[jnp.clip(places, 0, known - 1)].reshape(-1, 1, length)
    windows = neighbours.tile_of(geometry, group, method, tiled)
    bounds = geometry.bounds(tiled, (1 - windows.margin) * windows.radius)
    chunk = min(band + length, len(sample.x))
    weights = sample.weights if sample.robust is None else sample.weights * sample.robust
    weighted_y, terms = weights * sample.y, method.degree + 1

    def of_tile(tile: Tile, start: Array, stop: Array) -> tuple[Array, Array]:
        def sums(step: Array) -> tuple[Array, Array]:
            rows = start + step * chunk + jnp.arange(chunk, dtype=jnp.int32)
            x, w, y = (a.take(rows, axis=0, mode="clip") for a in (sample.x, weights, weighted_y))
            one, near = jax.tree.map(lambda a: a[None], tile), Nodes((x.T,), None, None)
            kernel = moments.kernel_weights(method.kernel, one, 1 - one.margin, near, group.metric)
            kernel = jnp.where((rows < stop)[None], kernel[0].T, 0)
            t = jnp.clip((x.T - tile.queries.T) / tile.radius[:, None], -1, 1)
            band = jnp.concatenate([kernel * t**k for k in range(2 * terms - 1)])
            return dot(band, w), dot(band[: terms * length], y)

        # Evenly spaced rows always fit in one chunk.
        steps = tiles.ceil_div(stop - start, chunk)
        powers, of_y = sums(jnp.int32(0)) if method.by_count else dynamic_sum(sums, steps)
        return _intercept(jnp.split(powers, 2 * terms - 1), jnp.split(of_y, terms))

    cost = 3 * terms * length * (chunk + sample.y.shape[1])
    found = tiles.map_in_tiles(of_tile, [windows, bounds.start, bounds.stop], cost=cost)
    value, status = (a.reshape(len(places), -1)[:count] for a in found)
    return LocalFits(value[:, None], jnp.where((places[:count] < known)[:, None], status, 0))


def refit(sample: Sample, queries: Array, fits: LocalFits, band: int) -> LocalFits:
    """Replace the doubtful fits. The work follows the count of such pairs of query and series."""
    group, method, (rows, count) = _shared(sample), sample.method, sample.y.shape
    leaves = band // tiles.LEAF + 2 if method.by_count and rows > 4 * band + 64 else None
    numbered = group._replace(y=jnp.arange(rows, dtype=jnp.int32), robust=None)
    around = mapped.neighbourhoods(numbered, method, leaves)
    doubtful = jnp.broadcast_to(fits.status == DOUBTFUL, (len(queries), count)).ravel()
    listed, total = compacted(jnp.arange(doubtful.size, dtype=jnp.int32), doubtful)
    fit_one = partial(plain.fit_one, group=group, method=method, order=0, squares=0)

    def of_pair(near: Neighbourhood, own: Array) -> tuple[Array, Array]:
        y, prior, robust = jax.tree.map(
            lambda a: a[near.y, jnp.minimum(own, a.shape[1] - 1)],
            (sample.y, sample.weights, sample.robust),
        )
        prior = jnp.where(near.prior > 0, prior, 0)
        found = fit_one(near._replace(y=y[:, None], prior=prior, robust=robust))
        return found.value[0, 0], found.status[0]

    def some(step: Array) -> LocalFits:
        places = step * _REFITTED_AT_ONCE + jnp.arange(_REFITTED_AT_ONCE, dtype=jnp.int32)
        pairs, axes = listed.take(places, mode="clip"), Neighbourhood.axes(leaves and 0)
        found = jax.vmap(of_pair, (axes, 0))(around(queries[pairs // count]), pairs % count)
        return LocalFits(*found).scattered(
            jnp.where(places < total, pairs, len(listed)), len(listed)
        )

    value, status = dynamic_sum(some, tiles.ceil_div(total, _REFITTED_AT_ONCE))[:2]
    chosen, value, status = (a.reshape(-1, count) for a in (doubtful, value, status))
    return LocalFits(
        jnp.where(chosen[:, None], value[:, None], fits.value),
        jnp.where(chosen, status, fits.status),
    )
