"""One query's polynomial, as the weighted linear fit that it is."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._frontend import centring, scaling, sharding
from jaxreg._frontend.conversion import PLAIN
from jaxreg._frontend.data import Schema
from jaxreg._frontend.labels import Axis
from jaxreg._frontend.linear import fitting, loss_routes, routes
from jaxreg._frontend.linear.polynomial import with_basis
from jaxreg._frontend.linear.result import LinearFit
from jaxreg._frontend.loess.coordinates import is_periodic
from jaxreg._frontend.placement import AnyArray, Placement, namespace
from jaxreg._linear import any_loss
from jaxreg._linear.any_loss import Frame
from jaxreg._linear.estimate import Estimate, Meat, Noise, Settings
from jaxreg._linear.rows import Rows
from jaxreg._local import mapped, plain, series, transects
from jaxreg._local.metrics import Metric, Sphere
from jaxreg._local.sample import Group, Sample
from jaxreg._numerics.arrays import dot, epsilon, nonzero_or_one
from jaxreg._numerics.extended import Pair
from jaxreg._numerics.orthonormal import get_rank_tolerance
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import Scaling, ldexp
from jaxreg._optim.status import Status


class WindowWeights(NamedTuple):
    weights: Array  # (n, 1 or series)
    kept: Array  # (terms − 1, 1 or series): which terms those determine
    query_shift: Array  # (dimension, 1 or series), in raw units: see `Transect`


@program(effort="usual")
def weights_at(sample: Sample, point: Array) -> WindowWeights:
    """Return the window of the point (p,)."""
    method, known = sample.method, jnp.isfinite(point).all()

    def of_group(group: Group) -> WindowWeights:
        around = mapped.neighbourhoods(group, method)(jnp.where(known, point, 0)[None])
        rows = plain.Neighbourhood._make([*(a[0] for a in around[:5]), *around[5:]])
        window = plain.window_of(rows, group, method)
        # The polynomial has every derivative, so all of its terms must be resolved.
        terms = jnp.eye(len(window.root), dtype=window.root.dtype)
        is_estimable = ~window.null.any()[None]
        has_fit = known & ~plain.is_unresolved(rows, window, method, terms, is_estimable)
        kept = (jnp.diagonal(window.root)[1:] != 0) & has_fit
        shift = jnp.zeros_like(group.basis_scale[: window.basis.monomials.predictors])
        if window.transect is not None:
            shift = window.transect.query_shift * rows.unit / group.basis_scale[:2]
        weights = window.weights * window.total * has_fit
        return WindowWeights(weights[:, None], kept[:, None], shift[:, None])

    return series.map_groups(of_group, sample, queries=1)


def _by_loss(
    fit: Estimate, rows: Rows, settings: Settings, kernel: Array, factor: Array, cov: str
) -> Estimate:
    """From the window's least-squares fit. `factor` (series,) multiplies the errors."""
    assert rows.weights is not None
    fit, most = jax.lax.stop_gradient((fit, nonzero_or_one(kernel.max())))
    fit, rows = (
        fit._replace(root=fit.root * jnp.sqrt(most)),
        replace(rows, weights=rows.weights / most),
    )
    found = any_loss.fit_series(
        rows, Frame.of(fit), replace(settings, cov=cov), kernel=kernel / most
    )
    errors = found.errors._replace(unit=found.errors.unit * factor)
    found = found._replace(errors=errors, df=jnp.full_like(found.df, any_loss.NORMAL_DF))
    return loss_routes.as_estimate(fit, found, settings)


def _compute_null_space(fit: Estimate, rows: Rows) -> Array:
    """Return (terms, terms): each dropped term less its regression on the kept terms.

    The columns are scaled as `Estimate.null` is. A point is estimable if it departs from those
    regressions by no more than the window's rows do, or than the rank tolerance.
    """
    fit, rows = jax.lax.stop_gradient((fit, rows))
    assert rows.basis is not None
    is_dropped = jnp.append(False, ~rows.basis.kept[:, 0])
    basis = replace(rows.basis, kept=jnp.ones_like(rows.basis.kept))
    origin = fit.origin[: len(basis.kept)]
    terms, _, weights = replace(rows, y=rows.y[:, :0], basis=basis).centred(origin)
    whitened = dot(terms, fit.root)
    null = jnp.diag(is_dropped).astype(terms.dtype)
    for _ in range(2):  # the second pass removes the rounding of the first
        null -= dot(fit.root, dot(whitened.T * weights[None], dot(terms, null)))
    is_site = (weights > transects.MIN_SITE_WEIGHT * weights.max())[:, None]
    residuals = jnp.where(is_site, jnp.abs(dot(terms, null)), 0).max(axis=0)
    sizes = jnp.where(is_site, jnp.abs(terms), 0).max(axis=0)
    tolerances = 3 * residuals + get_rank_tolerance(terms) * sizes
    tolerances = jnp.maximum(tolerances, 8 * epsilon(terms) * (sizes == 0))
    return null / (tolerances * jnp.sqrt(nonzero_or_one(weights.sum())))[None]


@program("separate", effort="light")
def _as_part_of_loess(
    fit: Estimate,
    rows: Rows,
    settings: Settings,
    sample: Sample,
    noise: Noise,
    shift: Array,
    separate: bool,
) -> Estimate:
    """With the LOESS's status, and its errors: var(y) is σ² over the prior weight alone."""

    def of_group(
        fit: Estimate, rows: Rows, settings: Settings, prior: Array, status: Array, noise: Noise
    ) -> Estimate:
        assert rows.basis is not None
        assert rows.weights is not None
        kept, kernel = rows.basis.kept, rows.weights / nonzero_or_one(prior)
        dropped = (fit.status == 0) & ~kept.all()
        own_status = jnp.where(dropped, int(Status.RANK_DEFICIENT), fit.status)
        null = fit.null + _compute_null_space(fit, rows)
        fit = fit._replace(status=jnp.where(status != 0, status, own_status), null=null)
        if settings.loss is not None:
            return _by_loss(fit, rows, settings, kernel, noise.sigma, sample.method.cov)
        terms = replace(rows, y=rows.y[:, :0]).centred(fit.origin[: len(kept)]).terms
        whitened = dot(terms, fit.root)
        total = dot(whitened.T * rows.weights * kernel, whitened)
        return fit._replace(meat=Meat.of(total[None], len(fit.rss)), noise=noise)

    noise = noise._replace(sigma=ldexp(noise.sigma, -shift))
    if not separate:
        noise = noise._replace(df=jax.tree.map(jnp.max, noise.df))
        return of_group(
            fit, routes.shared(rows), settings, sample.weights[:, 0], sample.status, noise
        )

    def alone(fit: Estimate, own: Any, *others: Any) -> Estimate:
        return of_group(fit, *routes.one_series(rows, settings, *own), *others)

    prior, status = (
        jnp.broadcast_to(a, a.shape[:-1] + shift.shape).T
        for a in (sample.weights, sample.status[None])
    )
    noise = noise._replace(sigma=noise.sigma[:, None])
    return jax.vmap(alone)(fit, routes.series_arguments(rows, settings), prior, status, noise)


@program()
def _chart(sample: Sample, point: Array, query_shift: Array) -> tuple[Array, Array]:
    """The rows (n, dimension) and the point, in the variables of its polynomial.

    The series share the rows, so those move by `query_shift` only if every series has one.
    """
    p = sample.coordinates
    metric = sample.method.metric.in_units(jnp.ones_like(point[:p]), sample.origin[:p])
    x, point = metric.chart(sample.x[:, :p].T, jnp.nan_to_num(point[:p]))
    shift = jnp.where(query_shift.all(axis=1), query_shift.mean(axis=1), 0)
    return x.T - shift[None], point


@program()
def _terms(sample: Sample, x: Array, point: Array) -> Array:
    """(n, terms − 1): with the predictors measured from the point, and raw covariates."""
    p = sample.coordinates
    covariates = jnp.where(jnp.isfinite(sample.x[:, p:]), sample.x[:, p:], 0)
    variables = [*(x - point[None]).T, *(covariates + sample.origin[None, p:]).T]
    exponents = sample.method.monomials(p).exponents[1:]
    return jnp.stack(
        [math.prod(map(pow, variables, row, strict=True)) for row in exponents], axis=1
    )


class _Design(NamedTuple):
    """A local fit as a polynomial of some degree in columns x + origin."""

    x: AnyArray
    origin: Pair
    epochs: AnyArray
    degree: int
    schema: Schema


def _design(
    sample: Sample, point: AnyArray, raw: AnyArray, origin: Pair, schema: Schema, query_shift: Array
) -> _Design:
    method, dtype = sample.method, sample.x.dtype
    if type(method.metric) is Metric and not method.covariates:
        return _Design(sample.x, origin, schema.epochs().astype(dtype), method.degree, schema)

    def in_columns(x: AnyArray, names: Sequence[str], degree: int) -> _Design:
        own = schema._replace(flat=False, units=PLAIN * len(names), columns=Axis(labels=names))
        zero = centring.no_origin(x, dtype)
        return _Design(x, zero, zero.high, degree, own)

    x, centre = _chart(sample, point, query_shift)
    if isinstance(method.metric, Sphere):
        found = in_columns(x, ("east", "north"), method.degree)
    else:
        # The polynomial lies about the point as it was given, whole periods and all.
        periodic = is_periodic(method.metric, len(centre))
        laps = namespace(raw, point).where(periodic, raw.astype(dtype) - point[: len(centre)], 0)
        origin = Pair(origin.high[: len(centre)] + laps, origin.low[: len(centre)])
        found = _Design(x, origin, schema.epochs().astype(dtype), method.degree, schema)
    if not method.covariates:
        return found
    names = found.schema.term_names(method.degree, intercept=False)
    found = in_columns(_terms(sample, x, centre), names, 1)
    return found._replace(schema=found.schema._replace(covariates=None))


def local_polynomial(
    sample: Sample,
    point: AnyArray,
    raw_point: AnyArray,
    x_origin: Pair,
    noise: Noise,
    schema: Schema,
    place: Placement,
) -> tuple[LinearFit, list[str]]:
    """The fit at a centred point (p,), and any sentence of warning. `noise` is (series,) each."""
    sample, noise = jax.tree.map(sharding.replicated, (sample, noise))
    weights, kept, query_shift = weights_at(sample, point)
    design = _design(sample, point, raw_point, x_origin, schema, query_shift)
    x, y, weights = place.keep((design.x, sample.y, weights))
    shift = scaling.y_exponent(scaling.range_of(y, weights > 0), place.dtype) * (
        sample.method.loss is None
    )
    y, y_origin = (scaling.ldexp(a, -shift) for a in (y, sample.y_origin))
    exponent = sample.weight_exponent
    scale = Scaling(sample.y_exponent + shift, exponent[0] if len(exponent) == 1 else exponent)
    origin = design.origin.high + design.origin.low + design.epochs
    x_offset = Pair(origin, 0 * origin)
    solver = None if sample.method.covariates else sample.solver
    settings = Settings(None, solver, x_offset, y_origin, scale, True, "LOESS", sample.method.loss)
    rows = Rows(x, y, weights, None, intercept=True, drop=False, offset=sample.offset)
    separate = weights.shape[1] > 1
    job = routes.Job(rows, settings, design.origin, Pair(y_origin, 0 * y_origin), separate, place)
    job = with_basis(job, design.degree, kept)
    squared = settings if settings.loss is None else replace(settings, loss=None, solver=None)
    fit = routes.run(fitting.task, job._replace(settings=squared))
    fit = _as_part_of_loess(fit, job.rows, settings, sample, noise, shift, separate)
    return fitting.package(fit, job, design.schema._replace(has_offset=False))
