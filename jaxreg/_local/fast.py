"""The fast path: a tile of queries shares its rows, and one product gives all their moments.

Normal equations about a shared centre lose digits where a window is nearly singular. Each query
gets an estimate of that loss. The doubtful ones are fitted again under a `stable` plan, and those
that are still in doubt are left to the plain engine.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._local import (
    images,
    local_fit,
    moments,
    quadrature,
    screening,
    stable,
)
from jaxreg._local.chebyshev_tree import Levels
from jaxreg._local.index import Index, levels_of, reader
from jaxreg._local.local_fit import LocalBasis, Window
from jaxreg._local.locate import Located, locate
from jaxreg._local.metrics import Sphere
from jaxreg._local.plan import Plan
from jaxreg._local.profiles import Kernel
from jaxreg._local.sample import DOUBTFUL, MISPLACED, Group, LocalFits, Method, Request, Sample
from jaxreg._local.sorted_index import SortedIndex
from jaxreg._local.windows import Nodes, Take, chunk_length, sum_over
from jaxreg._numerics import terms, tiles
from jaxreg._numerics.arrays import epsilon, nonzero_or_one
from jaxreg._optim.losses import Likelihood
from jaxreg._optim.status import Status


def serves(sample: Sample) -> bool:
    """Whether this engine has any use for the loss and the solver."""
    loss = sample.method.loss
    if not isinstance(loss, Likelihood):
        return loss is None and not (sample.solver and isinstance(sample.method.metric, Sphere))
    absorbed = sample.offset is None or loss.absorbs_offset
    return (
        sample.x.shape[1] == 1
        and sample.solver is None
        and absorbed
        and sample.method.cov == "classic"
    )


def has_second_try(sample: Sample) -> bool:
    """A stable plan needs one basis for a whole tile, which tangent planes do not have."""
    method = sample.method
    curved = isinstance(method.metric, Sphere) and method.degree > 0
    return method.loss is None and serves(sample) and not curved


def _gaussian_tails(index: Index, located: Located, frame: LocalBasis, kernel: Kernel) -> Array:
    """(i, terms, q): the most that rows out of reach could add to the diagonal, in roundings."""
    assert index.geometry is not None
    assert index.weight_sum is not None
    reach, (low, high) = located.reach, index.geometry.box()
    farthest = jnp.minimum(reach * located.tile.radius, jnp.max(high - low)) / frame.unit[:, None]
    degrees = np.sum(frame.exponents, axis=1)[:, None].astype(reach.dtype)
    sizes = frame.combined((farthest[:, None, None] + 1) ** degrees)[:, 0]
    tail = index.weight_sum * kernel.profile(reach) / epsilon(reach)
    tail = tail if located.tied is None else jnp.where(located.tied, 0, tail)
    return tail[:, None] * sizes**2


class _Batch(NamedTuple):
    """Tiles whose windows are summed together."""

    shared: Index
    group: Group
    located: Located
    method: Method
    request: Request
    levels: Levels
    chunk: int

    @property
    def take(self) -> Take:
        return reader(self.shared, self.group, self.request, self.levels)

    def basis(self) -> LocalBasis:
        located, metric, p = self.located, self.group.metric, self.group.x.shape[1]
        centre, tangents = located.centre, None
        if self.shared.centres is not None:
            centre = jnp.hstack([centre, jnp.tile(self.shared.centres, (len(centre), 1))])
        elif self.method.covariates:
            # Covariates may vary little in a window, so they too are centred on rows near it.
            cover = located.cover
            middle = jax.vmap(lambda own: own.node_at(own.length[0, None] // 2))(
                jax.tree.map(lambda a: a[:, None], cover)
            )[:, 0]
            near = lax.stop_gradient(self.take(middle, cover.length[:, None] > 0).values)
            shares = near.weight / nonzero_or_one(near.weight.sum(axis=1, keepdims=True))
            means = [jnp.sum(shares * z, axis=1, keepdims=True) for z in near.covariates]
            centre = jnp.hstack([centre, *means])
        if isinstance(metric, Sphere):
            tangents = metric.tangents(located.tile.queries.swapaxes(0, 1))
        monomials = self.method.monomials(p)._replace(predictors=p)
        return LocalBasis(centre, located.unit, monomials, self.group.covariates, tangents)

    def window(self, frame: LocalBasis, factor: Array | None = None) -> Window:
        """`factor` (i,) scales the kernel."""
        kernel, located, metric = self.method.kernel, self.located, self.group.metric

        def weights(rows: Nodes) -> Array:
            values = located.kernel_weights(kernel, rows, metric)
            return values if factor is None else values * factor[:, None, None]

        def total(visit: Callable[[Nodes, Array], Array]) -> Array:
            def over(take: Take) -> Array:
                return sum_over(located.cover, take, self.chunk, lambda a: visit(a, weights(a)))

            return images.sum_over_images(metric, located.tile, located.reach, self.take, over)

        at_zero = kernel.profile(jnp.zeros_like(located.reach))
        at_zero = at_zero if located.tied is None else jnp.where(located.tied, 1, at_zero)
        at_zero = at_zero if factor is None else at_zero * factor[:, None]
        queries = jnp.concatenate([located.tile.queries, located.covariates], axis=1)
        return Window(queries, located.tile.radius, frame, at_zero, total)

    def leader(self) -> stable.Leader:
        index, group, located, kernel = lax.stop_gradient((*self[:3], self.method.kernel))
        take, located = self._replace(shared=index, group=group).take, located.middle_query()

        def chunk(step: Array) -> tuple[Nodes, Array]:
            rows = located.cover.rows(take, step, self.chunk)
            rows = images.seen_from(group.metric, located.tile.queries[..., 0], rows)
            weights = located.kernel_weights(kernel, rows, group.metric)
            return rows, weights[..., 0] * rows.values.weight

        return stable.Leader(located.cover.steps(self.chunk), chunk, located.tile.margin[:, 0])


def _in_monomials(batch: _Batch, frame: LocalBasis) -> LocalFits:
    index, group, located, method, request, levels, _ = batch
    window = batch.window(frame)
    if located.ends is not None:
        flags = located.asked, located.served
        return quadrature.fit_tiles(window, located.ends, *flags, group, method, request)
    # Further moments cost less than an operator of many parts, and summaries have no covariates.
    squared = bool(request.squares) and (method.coefficients or index.centres is not None)
    with_y = local_fit.wants_moments_of_y(group, method)
    found = moments.of_monomials(window, with_y, bool(levels.base), squared)
    if method.kernel.is_gaussian:
        tails = _gaussian_tails(index, located, frame, method.kernel)
        found = found._replace(sizes=found.sizes + tails)
    may_be_transect = screening.screen_transects(window, found.gram, group)
    if (change := frame.to_own_terms()) is not None:
        found = found.in_terms(change)
    inverse, clear = found.inverse()
    sure = jnp.all(clear, axis=1) & located.served & ~may_be_transect
    sure &= ~screening.screen_edge_influence(window, inverse, group, method)
    status = jnp.where(sure | ~located.asked, int(Status.OK), DOUBTFUL)
    inverse = jnp.where(sure[:, None, None], inverse, 0)
    return local_fit.answer(
        window, found.gram, inverse, found.of_y, status, group, request, found.squared_gram
    )


def _in_own_basis(batch: _Batch, frame: LocalBasis) -> LocalFits:
    index, group, located, method, request, *_ = batch
    frame, basis, factor = stable.basis_for(batch.leader(), frame)
    window = batch.window(frame, factor)
    found = stable.moments(window, basis, local_fit.wants_moments_of_y(group, method))
    if method.kernel.is_gaussian and method.by_span:
        widest = frame._replace(root=jnp.abs(basis.root + basis.rest))
        tails = _gaussian_tails(index, located, widest, method.kernel)
        found = found._replace(sizes=found.sizes + tails * factor[:, None, None])
    inverse, clear = found.inverse()
    sure, full_rank = stable.has_rank_of(basis, found, clear)
    needs_direct_engine = screening.screen_stable_fits(
        window, basis, found.gram, inverse, located, index, group, method, request
    )
    sure &= located.served & ~needs_direct_engine
    queries = located.tile.queries
    apart = jnp.any(queries != located.middle_query().tile.queries, axis=1)
    skipped = (located.cover.length == 0)[:, None] & (queries[:, 0, :1] != queries[:, 0, -1:])
    status = jnp.where(located.served & (apart | skipped), MISPLACED, DOUBTFUL)
    status = jnp.where(sure, jnp.where(full_rank, 0, int(Status.RANK_DEFICIENT)), status)
    if located.empty is not None:
        status = jnp.where(located.empty, int(Status.NO_DATA), status)
    inverse = jnp.where(sure[:, None, None], inverse, 0)
    estimable = None
    if request.has_variance:
        estimable = stable.check_estimable(window, basis, located.tile, group, request.order)
    return local_fit.answer(
        window, found.gram, inverse, found.of_y, status, group, request, estimable=estimable
    )


def _chunk(levels: Levels, group: Group, method: Method, tile_count: int, plan: Plan) -> int:
    """How many nodes of each tile go in one step."""
    p = group.x.shape[1]
    own = len(method.monomials(p)._replace(predictors=p).exponents)
    products = len(terms.exponents(p, 2 * method.degree)) * math.comb(method.covariates + 2, 2)
    columns = own * (own + 3) // 2 if plan.stable else products
    columns += own * group.y.shape[1] if local_fit.wants_moments_of_y(group, method) else 0
    columns = columns if method.loss is None else method.points // 2
    per_row = tiles.ceil_div(tile_count, plan.breadth) * max(plan.tile, columns)
    # Rounding adds up within a step, and summaries, which cancel, have none to spare in float32.
    most = 128 if levels.base and group.x.dtype == jnp.float32 else 1024
    return chunk_length(levels[:2], per_row, min(max(len(group.x) // 8, 64), most))


def fit(
    index: Index,
    group: Group,
    queries: Array,
    known: Array,
    method: Method,
    request: Request,
    plan: Plan,
) -> LocalFits:
    """Fits at queries (m, columns) in spatial order, of which only the first `known` are asked."""
    group = quadrature.without_offset(group, method)
    count, p, levels = len(queries), group.x.shape[1], levels_of(group, method, request, plan)
    geometry = SortedIndex.of(group) if index.geometry is None else index.geometry
    index = index._replace(geometry=geometry)
    most = min(
        tiles.sizes().queries // (max(plan.tile, 16) * min(p, 2)) * (4 if plan.beam else 1),
        8 * tiles.sizes().values // max(plan.tile * group.y.shape[1], 1024),
    )
    if p > 1:  # every tile in flight tests so many boxes
        most = min(
            most, tiles.sizes().boxes // (8 * plan.beam.width if plan.beam else levels.leaves)
        )
    tile_count = tiles.ceil_div(count, plan.tile)
    together = min(tiles.power_of_two_below(most) * plan.breadth, tile_count)
    # A search along one predictor is light, and much quicker for many batches at once.
    batches = tiles.ceil_div(tile_count, together)
    rounds = min(tiles.ceil_div(count, tiles.sizes().located), batches) if p == 1 else batches
    shape = rounds, tiles.ceil_div(batches, rounds) * together, plan.tile
    asked = jnp.arange(math.prod(shape), dtype=jnp.int32) < known
    filled = jnp.where(
        asked[:, None], tiles.pad_rows(queries, len(asked)), queries[jnp.maximum(known - 1, 0)]
    )

    def of_batch(located: Located) -> LocalFits:
        chunk = _chunk(levels, group, method, together, plan)
        batch = _Batch(index, group, located, method, request, levels, chunk)
        return (_in_own_basis if plan.stable else _in_monomials)(batch, batch.basis())

    def of_round(points: Array, covariates: Array, asked: Array) -> LocalFits:
        points, covariates = points.swapaxes(1, 2), covariates.swapaxes(1, 2)
        located = locate(index, group, points, covariates, asked, method, levels, plan)
        return lax.map(
            of_batch,
            jax.tree.map(lambda a: a.reshape(len(a) // together, together, *a.shape[1:]), located),
        )

    own = group.measured(filled), group.covariates.at(filled), asked
    tiled = [a.reshape(*shape, *a.shape[1:]) for a in own]
    # The lists of leaves are too large to keep for a backward pass, which finds them again.
    step = of_round if p == 1 else jax.checkpoint(of_round)
    fits = lax.map(lambda each: step(*each), tiled)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[3:])[:count], fits)
