"""`plain.fit_one` under `vmap`: over all queries, or over those that `fast` has left in doubt."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg import _jax
from jaxreg._local import neighbours, plain
from jaxreg._local.neighbours import Geometry
from jaxreg._local.plain import Neighbourhood
from jaxreg._local.profiles import gaussian_underflow
from jaxreg._local.sample import Group, LocalFits, Method, Request
from jaxreg._local.windows import Cover, Tile, as_leaves, compacted
from jaxreg._numerics import tiles
from jaxreg._numerics.loops import dynamic_sum


def _cover(geometry: Geometry, group: Group, method: Method, tile: Tile) -> Cover:
    """The leaves that hold all rows of any weight, for tiles of one query."""
    gaussian = method.kernel.is_gaussian
    reach = tile.radius * (gaussian_underflow(tile.radius) if gaussian else 1 + 2 * tile.margin)
    return geometry.cover(tile.queries, reach, neighbours.leaf_length(group))


def leaves_needed(group: Group, method: Method, queries: Array) -> Array:
    """(): the most leaves of rows that any of the queries (m, p) reaches."""
    geometry = neighbours.geometry_of(group)
    tile = neighbours.tile_of(geometry, group, method, group.measured(queries)[..., None])
    return jnp.max(_cover(geometry, group, method, tile).length)


def neighbourhoods(
    group: Group, method: Method, leaves: int | None = None
) -> Callable[[Array], Neighbourhood]:
    """A function of queries (m, p). They share all rows, or each gets so many leaves of them."""
    values = group.covariates.values, group.y, group.prior, group.robust, group.offset
    compare = leaves is None and (group.x.shape[1] == 1 or len(group.x) <= tiles.PLAIN_ROWS)
    geometry: Any = None if compare else neighbours.geometry_of(group)
    nodes: Any = leaves and as_leaves(group.x, values, neighbours.leaf_length(group))

    def around(queries: Array) -> Neighbourhood:
        points = group.measured(queries)
        rows: Any = group.x.T, *values
        if compare:
            radii = neighbours.radii_by_comparison(group, method, points)
            tile = neighbours.with_margins(group, points[..., None], radii[:, None])
        else:
            tile = neighbours.tile_of(geometry, group, method, points[..., None])
        if leaves is not None:
            near = _cover(geometry, group, method, tile).rows(nodes.take, jnp.int32(0), leaves)
            rows = jnp.stack(near.x, axis=1), *near.values
        radius = tile.radius[:, 0]
        unit = jnp.where(group.extent > 0, jnp.minimum(radius, group.extent), radius)
        own = points, group.covariates.at(queries), radius, tile.margin[:, 0]
        return Neighbourhood(*own, lax.stop_gradient(unit), *rows)

    return around


def _of_tile(
    group: Group, method: Method, order: Any, squares: Any, leaves: int | None = None
) -> Callable[[Array], LocalFits]:
    around, rows = neighbourhoods(group, method, leaves), None if leaves is None else 0
    fit = partial(plain.fit_one, group=group, method=method, order=order, squares=squares)
    return lambda queries: jax.vmap(fit, (Neighbourhood.axes(rows),))(around(queries))


def _tile_length(group: Group, queries: int, leaves: int | None = None) -> int:
    rows = len(group.x) if leaves is None else leaves * neighbours.leaf_length(group)
    pairs = tiles.sizes().pairs // (2 + group.y.shape[1] // 4 + len(group.covariates.scale) // 2)
    if group.x.shape[1] > 1:  # the test for a transect holds further values of each pair
        pairs = min(pairs, tiles.sizes().values // 4)
    return min(tiles.power_of_two_below(pairs // rows), queries)


def fit_all(group: Group, method: Method, queries: Array, order: Any, squares: Any) -> LocalFits:
    """Fits at all queries (m, p), a tile at a time. `order` and `squares` may be traced."""
    (count, p), length = queries.shape, _tile_length(group, len(queries))
    of_tile = _of_tile(group, method, order, squares)
    if length == count:
        return of_tile(queries)
    tiled = tiles.pad_rows(queries, tiles.ceil_div(count, length) * length).reshape(-1, length, p)
    # A backward pass would otherwise keep the intermediates of every tile.
    fits = lax.map(jax.checkpoint(of_tile, prevent_cse=False), tiled)
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:count], fits)


class _Job(NamedTuple):
    group: Group
    method: Method
    queries: Array  # (m, p), in spatial order
    chosen: Array  # (m,)


def _fit_chosen(job: _Job, request: Request, leaves: int | None, share_ties: bool) -> LocalFits:
    """Fits at the chosen queries, and anything at the others. The work follows their count."""
    group, method, queries, first = job
    if share_ties:
        first &= jnp.append(True, jnp.any(queries[1:] != queries[:-1], axis=1) | ~first[:-1])
    ranks, length = jnp.cumsum(first, dtype=jnp.int32), _tile_length(group, len(queries), leaves)
    room = tiles.ceil_div(len(queries), length) * length
    listed = tiles.pad_rows(compacted(jnp.arange(len(queries), dtype=jnp.int32), first)[0], room)
    of_tile = _of_tile(group, method, request.order, int(request.squares), leaves)

    def tile(step: Array) -> LocalFits:
        places = step * length + jnp.arange(length, dtype=jnp.int32)
        return request.of(of_tile(queries[listed[places]])).scattered(places, room)

    packed = dynamic_sum(tile, tiles.ceil_div(ranks[-1], length))
    return jax.tree.map(lambda a: a[jnp.maximum(ranks - 1, 0)], packed)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _fit_once_each(job: _Job, request: Request, leaves: int | None) -> LocalFits:
    """Equal queries share one fit, which spares heavily tied data a quadratic cost."""
    return _fit_chosen(job, request, leaves, share_ties=True)


@partial(_fit_once_each.defjvp, symbolic_zeros=True)
@_jax.usual_settings()
def _fit_once_each_jvp(
    request: Request, leaves: int | None, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    zero = jax.custom_derivatives.SymbolicZero
    (arrays, structure), changes = jax.tree.flatten(primals[0]), jax.tree.leaves(tangents)
    moving = [k for k, change in enumerate(changes) if not isinstance(change, zero)]

    def fit(*values: Array) -> LocalFits:
        replaced = dict(zip(moving, values, strict=True))
        job = jax.tree.unflatten(structure, [replaced.get(k, a) for k, a in enumerate(arrays)])
        # Equal queries may move apart, and then each needs a derivative of its own.
        return _fit_chosen(job, request, leaves, share_ties=isinstance(tangents[0].queries, zero))

    return jax.jvp(fit, [arrays[k] for k in moving], [changes[k] for k in moving])  # type: ignore[no-any-return]


def refit(
    fits: LocalFits,
    doubtful: Array,
    group: Group,
    method: Method,
    queries: Array,
    request: Request,
    leaves: int | None,
) -> LocalFits:
    """Replace the doubtful (m,) among the fits at queries (m, p)."""
    job = _Job(group, method, queries, doubtful)
    return fits.replaced(doubtful, _fit_once_each(job, request, leaves))
