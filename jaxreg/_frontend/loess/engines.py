"""The two engines as programs on a sample, and their drivers for host data."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._frontend.loess import threads
from jaxreg._frontend.placement import AnyArray, is_traced, namespace, padded
from jaxreg._local import banded, fast, mapped, neighbours, second_try, series
from jaxreg._local.index import Index, index_of_group
from jaxreg._local.plan import Plan
from jaxreg._local.sample import DOUBTFUL, Group, LocalFits, Method, Request, Sample, Squares
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import dot
from jaxreg._numerics.loops import when
from jaxreg._numerics.programs import program
from jaxreg._optim.losses import Likelihood


def with_series_status(fits: LocalFits, sample: Sample) -> LocalFits:
    """Series that have no fit say why, and never wait for the plain engine."""
    xp, own = namespace(fits.status), sample.status.astype("int8")
    return fits._replace(status=xp.where(own != 0, own, fits.status))


def _by_group(
    fit: Callable[..., LocalFits], sample: Sample, queries: AnyArray, *given: Any
) -> LocalFits:
    """fit(group, its share of `given`) for all series, each with its own status."""
    return with_series_status(series.map_groups(fit, sample, *given, queries=len(queries)), sample)


@program("request", "plan", effort="usual")
def index_of(sample: Sample, request: Request, plan: Plan) -> Index:
    return index_of_group(series.as_group(sample), sample.method, request, plan)


def _all_doubtful(
    count: int, known: Array, group: Group, method: Method, request: Request
) -> LocalFits:
    parts = len(method.monomials(group.x.shape[1]).orders(request.order))
    zeros = jnp.zeros((count, parts, group.y.shape[1]), group.y.dtype)
    status = jnp.where((jnp.arange(count) < known)[:, None], DOUBTFUL, zeros[:, 0].astype(jnp.int8))
    fits = LocalFits(zeros, status, zeros != 0, zeros[:, 0], zeros, estimable=zeros != 0)
    return request.of(fits)


def _fast_fits(
    sample: Sample,
    index: Index | None,
    queries: Array | None,
    known: Array,
    request: Request,
    plan: Plan,
) -> tuple[LocalFits, Array]:
    points = sample.x if queries is None else queries

    def of_group(group: Group) -> LocalFits:
        if not fast.serves(sample):
            return _all_doubtful(len(points), known, group, sample.method, request)
        own = index_of_group(group, sample.method, request, plan) if index is None else index
        return fast.fit(own, group, points, known, sample.method, request, plan)

    fits = _by_group(of_group, sample, points)
    return fits, jnp.any(fits.status == DOUBTFUL)


_fast_curve = program("request", "plan", effort="usual")(_fast_fits)
_fast_surface = program("request", "plan", effort="most")(_fast_fits)
_fast_likelihood = program("request", "plan", effort="threaded")(_fast_fits)


def fast_fits(sample: Sample, *others: Any) -> tuple[LocalFits, Array]:
    curve = _fast_likelihood if sample.method.loss else _fast_curve
    return (curve if sample.x.shape[1] == 1 else _fast_surface)(sample, *others)


@program("band", effort="threaded")
def _banded_fits(
    sample: Sample, queries: Array, known: Array, band: int
) -> tuple[LocalFits, Array]:
    fits = banded.fit(sample, queries, known, band)
    status = jnp.broadcast_to(fits.status, fits.value[:, 0].shape)
    fits = with_series_status(fits._replace(status=status), sample)
    return fits, jnp.any(fits.status == DOUBTFUL)


_banded_refit = program("band", effort="light")(banded.refit)


def banded_fits(sample: Sample, queries: AnyArray, known: AnyArray, band: int) -> LocalFits:
    fits, doubtful = _banded_fits(sample, queries, known, band)
    # Three or more evenly spaced rows of equal weight leave no doubt, so a trace needs no fallback.
    if (
        is_traced(doubtful)
        and sample.method.by_count
        and sample.robust is None
        and len(sample.x) > 2
    ):
        return fits
    return when(doubtful, lambda: _banded_refit(sample, queries, fits, band), fits)


def _stable_fits(
    sample: Sample,
    index: Index | None,
    queries: Array | None,
    fits: LocalFits,
    request: Request,
    plan: Plan,
) -> tuple[LocalFits, Array]:
    points = sample.x if queries is None else queries

    def of_group(group: Group, fits: LocalFits) -> LocalFits:
        own = index_of_group(group, sample.method, request, plan) if index is None else index
        return second_try.refit(fits, own, group, points, sample.method, request, plan)

    fits = _by_group(of_group, sample, points, fits)
    return fits, jnp.any(fits.status == DOUBTFUL)


_stable_curve = program("request", "plan", effort="usual")(_stable_fits)
_stable_surface = program("request", "plan", effort="most")(_stable_fits)


def stable_fits(sample: Sample, *others: Any) -> tuple[LocalFits, Array]:
    return (_stable_curve if sample.x.shape[1] == 1 else _stable_surface)(sample, *others)


@program("request", "leaves", effort="usual")
def refit(
    sample: Sample, queries: Array | None, fits: LocalFits, request: Request, leaves: int | None
) -> LocalFits:
    points = sample.x if queries is None else queries

    def of_group(group: Group, fits: LocalFits) -> LocalFits:
        doubtful = jnp.any(fits.status == DOUBTFUL, axis=1)
        return mapped.refit(fits, doubtful, group, sample.method, points, request, leaves)

    return _by_group(of_group, sample, points, fits)


@program(effort="usual")
def _leaves_needed(sample: Sample, queries: Array) -> Array:
    def of_group(group: Group) -> Array:
        return mapped.leaves_needed(group, sample.method, queries)[None]

    return jnp.max(series.map_groups(of_group, sample, queries=len(queries)))


def _plain(sample: Sample, queries: Array, order: Any, squares: Any) -> LocalFits:
    def of_group(group: Group) -> LocalFits:
        return mapped.fit_all(group, sample.method, queries, order, squares)

    return _by_group(of_group, sample, queries)


# With the order and the squares as arguments, one program serves every request.
plain_for_any_request = program(effort="light")(_plain)
_plain_for_any_order = program("squares", effort="light")(_plain)
plain_for_one_request = program("order", "squares", effort="usual")(_plain)


@program()
def _smoothed(operator: Array, y: Array) -> Array:
    return dot(operator[..., 0], y)[:, None]


def _in_shared_form(sample: Sample) -> Sample:
    """With robustness weights, and a line as a parabola that lacks its last term."""
    method = sample.method
    # The smallest fits are run in long loops, where spare work would cost more than compiling.
    if method.loss is not None or sample.solver is not None or len(sample.x) < tiles.PLAIN_ROWS:
        return sample
    if sample.x.shape[1] == 1 and method.degree <= 2:
        method = replace(method, degree=2, kept_terms=np.int32(sample.terms))
    robust: Any = np.ones_like(sample.y) if sample.robust is None else sample.robust
    return replace(sample, method=method, robust=robust)


def plain_on_host(sample: Sample, points: np.ndarray, request: Request) -> LocalFits:
    """One program, for one series, serves most fits. Further series share its operator."""
    count = sample.y.shape[1]
    if count > 1 and not (
        series.is_linear(sample) and (request.order == 0 or sample.x.shape[1] == 1)
    ):
        return threads.by_series(lambda one: plain_on_host(one, points, request), sample, 1)
    first = _in_shared_form(series.first_of(sample) if count > 1 else sample)
    order, squares = np.int32(request.order), request.squares or (count > 1) * Squares.NORM
    fit, squares = plain_for_any_request, np.int32(squares)  # type: ignore[assignment]
    if sample.method.loss and not isinstance(sample.method.loss, Likelihood):
        fit, squares = _plain_for_any_order, int(squares)  # their errors take long to compile

    def piece(queries: np.ndarray, _: Any) -> LocalFits:
        fits: Any = fit(first, queries, order, squares)
        if count > 1:
            y = padded(sample.y.T, tiles.PLAIN_SERIES).T
            fits = fits._replace(value=np.asarray(_smoothed(fits.operator, y))[..., :count])
            fits = with_series_status(fits._replace(status=np.asarray(fits.status)), sample)
        return request.of(fits, np.asarray)

    if len(points) == len(sample.x):
        return piece(points, None)
    return threads.by_queries(piece, points, len(points), len(sample.x))


def doubtful_among(fits: LocalFits) -> np.ndarray:
    """The numbers of the queries that any series doubts, for concrete fits."""
    return np.flatnonzero((np.asarray(fits.status) == DOUBTFUL).any(axis=1))


def mended(sample: Sample, points: AnyArray, fits: LocalFits, request: Request) -> LocalFits:
    """Concrete fits, with the plain engine's in place of the doubtful ones."""
    rows, leaf = len(sample.x), neighbours.leaf_length(sample)

    def mend(queries: np.ndarray, fits: LocalFits) -> LocalFits:
        leaves = None
        if rows > 4 * tiles.PLAIN_ROWS:
            # Powers make few programs. Near the whole, gathering rows would gain nothing.
            needed = int(_leaves_needed(sample, queries))
            base = 4 if sample.method.loss is None else 2
            leaves = base ** math.ceil(math.log(max(needed, 8), base))
            leaves = leaves if 2 * leaves * leaf <= rows else None
        return refit(sample, queries, fits, request, leaves)

    doubtful = doubtful_among(fits)
    return threads.mended(mend, points, fits, doubtful, sample) if len(doubtful) else fits
