"""Which engine fits which queries, and in what pieces."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P

from jaxreg import _jax
from jaxreg._frontend import ordering, sharding
from jaxreg._frontend.loess import engines, operator, threads
from jaxreg._frontend.ordering import fetch_rows
from jaxreg._frontend.placement import AnyArray, beside, fetch, namespace, padded
from jaxreg._local import banded, fast, images, series
from jaxreg._local.index import Index
from jaxreg._local.plan import Plan, plan_for
from jaxreg._local.sample import LocalFits, Request, Sample
from jaxreg._numerics import tiles
from jaxreg._numerics.loops import when
from jaxreg._numerics.programs import program

_FEW_PAIRS = 2**18  # of a query and a row, which take the plain engine a few milliseconds


def _in_order(smoother: Smoother, points: AnyArray) -> LocalFits:
    """Fits at points (m, p) in any order, with anything at the missing ones."""
    sample, xp = smoother.sample, namespace(points)
    scale = sample.scale[:, 0] if sample.method.by_span else 1 / sample.size
    places = points[:, : sample.coordinates]
    order, known = ordering.spatial_order(places, scale), xp.isfinite(places).all(axis=1)
    ordered = ordering.take_rows(xp.where(known[:, None], points, 0), order)
    width = sample.y.shape[1] * (1 if sample.method.loss is None else sample.method.points)
    length = tiles.capacity(max(len(points), 257 if smoother._fixed else 17), width)
    if smoother.traced:
        length = len(points)
    elif smoother.is_plain(points):
        length = max(tiles.ceil_div(len(points), len(sample.x)), 1) * len(sample.x)
    fits = smoother.at_ordered(padded(ordered, length), known.sum(dtype="int32"))
    return smoother.restore(fits, order)


@program("request", "shares", "spread", "by_series", effort="usual")
def _sharded(
    sample: Sample,
    points: Array | None,
    request: Request,
    shares: tuple[float, float],
    spread: sharding.ShardedAxis,
    by_series: bool,
) -> LocalFits:
    """Each device fits its own series or its own queries, and nothing passes between them."""
    axes = spread.axes or None

    def on_device(shared: Sample, parts: Any, points: Array | None) -> LocalFits:
        smoother = Smoother(series.with_parts(shared, parts), request, shares, False, True)
        fits = (
            smoother.at_ordered(None, shared.known)
            if points is None
            else _in_order(smoother, points)
        )
        return jax.tree.map(
            lambda a: jnp.broadcast_to(a, a.shape[:-1] + fits.value.shape[-1:]), fits
        )

    def on_last(ndim: int) -> Any:
        return P(*[None] * (ndim - 1), axes) if by_series else P(axes)

    parts = series.own_parts(sample) if by_series else {}
    shared = series.with_parts(sample, dict.fromkeys(parts))
    in_specs = P(), {k: on_last(a.ndim) for k, a in parts.items()}, P() if by_series else P(axes)
    out_specs = LocalFits(*map(on_last, (3, 2, 3, 2, 3, 2, 3, 3)))
    return spread.map(on_device, in_specs, out_specs)(shared, parts, points)


@dataclass(frozen=True)
class Smoother:
    """Evaluates local fits at query points."""

    sample: Sample
    request: Request
    shares: tuple[float, float]  # the least and the most of the rows that a window may hold
    host: bool
    traced: bool
    interpolate: Callable[..., LocalFits] | None = None  # takes the place of `at_ordered`
    _fixed: tuple[Plan, Index | None] | None = None

    def at_rows(self) -> LocalFits:
        """Fits at the sample's own rows, in its order."""
        spread = self._spread(None)
        if spread is None:
            return self.at_ordered(None, self.sample.known)
        return _sharded(self.sample, None, self.request, self.shares, *spread)

    def at(self, points: AnyArray) -> LocalFits:
        """Fits at centred points (m, p), in their order."""
        spread = self._spread(points)
        if spread is None:
            return _in_order(self, points)
        return _sharded(self.sample, points, self.request, self.shares, *spread)

    def restore(self, fits: Any, order: AnyArray) -> Any:
        """Rows that were put in this order, back in the caller's."""
        places = ordering.inverse(order)
        return jax.tree.map(
            lambda a: ordering.take_rows(np.asarray(a) if self.host else a, places), fits
        )

    def _spread(self, points: AnyArray | None) -> tuple[sharding.ShardedAxis, bool] | None:
        if self.host:
            return None
        of_series = sharding.spread_of(self.sample.y, 1)
        widest = sharding.widest(
            sharding.spread_of(points), of_series, sharding.mesh_of(self.sample.x)
        )
        return widest and (widest, widest is of_series and widest.devices > 1)

    def is_plain(self, queries: AnyArray | None = None) -> bool:
        """Whether the plain engine is soon enough, so that its quick compilation decides."""
        rows, series = len(self.sample.x), self.sample.y.shape[1]
        few = queries is None or 0 < len(queries) <= 4 * tiles.PLAIN_ROWS
        batched = self.traced and any(map(_jax.is_mapped, jax.tree.leaves(self.sample)))
        return rows <= tiles.PLAIN_ROWS and series <= tiles.PLAIN_SERIES and few and not batched

    def has_sizes_to_group(self) -> bool:
        """Whether series have their own spans or bandwidths, and it is known which share one."""
        return self.sample.sizes is not None and self.sample.y.shape[1] > 1 and not self.traced

    def at_ordered(self, queries: AnyArray | None, known: AnyArray) -> LocalFits:
        """Fits at queries in spatial order (the rows if None), the first `known` of them asked."""
        sample, request = self.sample, self.request
        points = sample.x if queries is None else queries
        if self.interpolate is not None:
            return self.interpolate(self.of(), points, known)
        if self.has_sizes_to_group():
            fits = threads.by_size(lambda some: self.of(some).at_ordered(queries, known), sample)
            return fits if self.host else beside(fits, points, sample.y)
        if band := banded.band_of(sample, request, self.shares[1]):
            return self._in_bands(points, known, band)
        if self.is_plain(queries):
            if self.host:
                return engines.plain_on_host(sample, np.asarray(points), request)
            fit = engines.plain_for_one_request if self.traced else engines.plain_for_any_request
            return request.of(fit(sample, points, request.order, int(request.squares)))
        if images.needs_unrolling(sample):
            shares = self.shares[0], self.shares[1] / 2
            unrolled = replace(self, sample=images.unrolled(sample), shares=shares)
            return unrolled.at_ordered(points, known)
        asked = len(points) if self.traced else int(fetch(known))
        plan, index = self._fixed or (plan_for(sample, asked, self.shares), None)
        if self.traced:
            plan = plan.for_tracing(len(sample.x))
            fits, doubtful = engines.fast_fits(sample, index, queries, known, request, plan)
            return when(doubtful, lambda: self._mended_in_trace(queries, fits, plan), fits)

        def whole(part: Sample) -> LocalFits:
            fits, doubtful = engines.fast_fits(part, index, queries, known, request, plan)
            return self.of(part)._mended(points, fits, plan) if np.asarray(doubtful) else fits

        width = threads.series_at_once(sample, len(points))
        length = threads.queries_at_once(sample, len(points), asked, plan, self.shares[1])
        if tiles.on_accelerator():
            fits = whole(sample)
        elif operator.pays(sample):
            fits = self._by_operator(queries, known)
        elif width < sample.y.shape[1]:
            fits = threads.by_series(whole, sample, width)
        elif length < asked or (self._fixed and length < len(points)):
            fixed = self if self._fixed else self.fixed(asked)
            fits = fixed._in_pieces(np.asarray(points), asked, length)
        else:
            fits = whole(sample)
        return fits if self.host else beside(fits, points, sample.y)

    def _in_bands(self, points: AnyArray, known: AnyArray, band: int) -> LocalFits:
        sample, width = self.sample, threads.series_at_once(self.sample, len(points))
        if self.traced or tiles.on_accelerator() or width == sample.y.shape[1]:
            return engines.banded_fits(sample, points, known, band)
        fits = threads.by_series(
            lambda a: engines.banded_fits(a, points, known, band), sample, width
        )
        return fits if self.host else beside(fits, points, sample.y)

    def _by_operator(self, queries: AnyArray | None, known: AnyArray) -> LocalFits:
        sample, y = self.sample, np.asarray(self.sample.y)
        of_units = self.of(operator.with_responses(sample, np.eye(len(y), dtype=y.dtype)))
        fits = jax.tree.map(np.asarray, of_units.at_ordered(queries, known))
        shared = jax.tree.map(lambda a: a[..., :1], fits)
        shared = shared._replace(value=operator.applied(fits.value, y))
        if not np.asarray(sample.status).any():
            return shared
        return engines.with_series_status(shared, replace(sample, status=fetch(sample.status)))

    def _in_pieces(self, points: np.ndarray, asked: int, length: int) -> LocalFits:
        assert self._fixed is not None
        sample, request, (plan, index) = self.sample, self.request, self._fixed
        fits = threads.by_queries(
            lambda piece, known: engines.fast_fits(sample, index, piece, known, request, plan)[0],
            points,
            asked,
            length,
            may_give_up=sample.method.loss is None,
        )
        return self._mended(points, fits, plan, length)

    def _mended_in_trace(self, queries: AnyArray | None, fits: LocalFits, plan: Plan) -> LocalFits:
        sample, request = self.sample, self.request
        doubtful: Any = True
        # A trace compiles every fallback, so a small problem does without this one.
        if fast.has_second_try(sample) and len(sample.x) * len(fits.value) > 2**22:
            fits, doubtful = engines.stable_fits(
                sample, None, queries, fits, request, plan.for_second_try(sample)
            )
        return when(doubtful, lambda: engines.refit(sample, queries, fits, request, None), fits)

    def _mended(
        self, points: AnyArray, fits: LocalFits, plan: Plan, length: int | None = None
    ) -> LocalFits:
        """Doubtful fits get a second try, unless the plain engine would soon be done with them."""
        sample, method = self.sample, self.sample.method
        doubtful = engines.doubtful_among(fits)
        if not len(doubtful):
            return fits
        distinct = threads.is_first_of_equals(fetch_rows(points, doubtful)).sum()
        reach = 8 if method.kernel.is_gaussian else 1
        # The work on a query of few rows is mostly overhead. A bandwidth's rows may be any number.
        share = min(self.shares[1] * reach, 1) if method.by_span else 1
        pairs = distinct * max(len(sample.x) * share, 256)
        many = pairs * sample.y.shape[1] > max(_FEW_PAIRS, 4 * len(sample.x))
        if many and fast.has_second_try(sample):
            fits = self._stably(points, fits, plan.for_second_try(sample), length)
        elif method.loss and fast.serves(sample) and method.points < 128 and pairs > 2**20:
            return self._by_finer_quadrature(points, fits, doubtful)
        return engines.mended(sample, points, fits, self.request)

    def _stably(
        self, points: AnyArray, fits: LocalFits, plan: Plan, length: int | None
    ) -> LocalFits:
        sample, request = self.sample, self.request
        if length is None:
            return engines.stable_fits(sample, None, points, fits, request, plan)[0]
        index = engines.index_of(sample, request, plan._replace(tile=1))
        return threads.doubtful_pieces(
            lambda piece, own: engines.stable_fits(sample, index, piece, own, request, plan)[0],
            points,
            fits,
            length,
        )

    def _by_finer_quadrature(
        self, points: AnyArray, fits: LocalFits, doubtful: np.ndarray
    ) -> LocalFits:
        sample, method = self.sample, self.sample.method
        finer = self.of(replace(sample, method=replace(method, points=128)))
        queries = padded(fetch_rows(points, doubtful), tiles.capacity(len(doubtful) + 16))
        redone = finer.at_ordered(queries, np.int32(len(doubtful)))
        return jax.tree.map(
            lambda old, new: ordering.put_rows(old, doubtful, np.asarray(new)[: len(doubtful)]),
            fits,
            redone,
        )

    def fixed(self, queries: int) -> Smoother:
        """This smoother with the plan for about so many queries, and its index, built once."""
        sample, plan = jax.device_put(self.sample), plan_for(self.sample, queries, self.shares)
        index = (
            engines.index_of(sample, self.request, plan._replace(tile=1))
            if series.is_one_group(sample) and fast.serves(sample)
            else None
        )
        return replace(self, sample=sample, _fixed=(plan, index))

    def of(self, sample: Sample | None = None, request: Request | None = None) -> Smoother:
        """A smoother for another sample of the same rows, or another request."""
        return Smoother(
            sample or self.sample, request or self.request, self.shares, self.host, self.traced
        )
