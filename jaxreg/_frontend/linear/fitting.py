"""The steps that every linear entry point shares, from checked arguments to a `LinearFit`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._frontend import centring, checks, losses, report, scaling
from jaxreg._frontend.data import Data, Schema, read_data, require_rows
from jaxreg._frontend.linear import covariance, evaluation, loss_routes, padding, routes, wide
from jaxreg._frontend.linear.checksum import Checksum, compute_fit_checksum
from jaxreg._frontend.linear.evaluation import Model
from jaxreg._frontend.linear.host_rows import Padded, Pieces
from jaxreg._frontend.linear.result import LinearFit, Provenance
from jaxreg._frontend.placement import fetch, is_traced, namespace
from jaxreg._frontend.selection import Selection, at_an_end
from jaxreg._frontend.settings import read_solver, solver_values
from jaxreg._linear import plain
from jaxreg._linear.accumulate import reduce_rows
from jaxreg._linear.basis import Basis
from jaxreg._linear.correlated import Correlation, compute_correlated_meat
from jaxreg._linear.derivatives import differentiable_estimate
from jaxreg._linear.estimate import Estimate, Settings, estimate, estimate_from, replays
from jaxreg._linear.rows import Source
from jaxreg._linear.sandwich import with_meat
from jaxreg._numerics import extended, tiles
from jaxreg._numerics.arrays import dot, norm
from jaxreg._numerics.extended import Pair
from jaxreg._numerics.programs import program
from jaxreg._optim.descent import GradientDescent
from jaxreg._optim.losses import Family, Likelihood
from jaxreg._optim.reduced_descent import ReducedDescent
from jaxreg._optim.status import Status, blank_failures

_REMEDIES = {
    Status.RANK_DEFICIENT: "the columns are dependent, so the coefficients are those of least "
    "norm, and errors are NaN for what the data cannot tell. Remove a column, add rows, or "
    "set ridge",
    Status.SEPARATED: "the predictors separate y, so the minimum is at infinity. The coefficients "
    "are where the search stopped, and errors are NaN. Set ridge, or remove the columns that do "
    "it. In float32, a far outlier of x has the same effect: use float64",
    Status.NO_DATA: "no rows are left, so the result is NaN. Check the weights and missing values",
}


def read_arguments(
    x: Any,
    y: Any,
    weights: Any,
    offset: Any,
    x_name: str,
    loss: Any,
    ridge: Any,
    solver: Any,
    cov: Any,
    missing: str,
) -> tuple[Data, Family | None, Any, Correlation | None]:
    checks.solver(solver)
    ridge, loss = checks.nonnegative(ridge, "ridge"), losses.read_loss(loss, solver)
    covariance.check(cov, loss)
    settings = ridge, loss, solver_values(solver), getattr(cov, "groups", None)
    data = read_data(
        x, y, weights, x_name, settings, raw_y=losses.needs_raw_y(loss, solver), offset=offset
    )
    require_rows(data)
    checks.columns(data.schema.width)
    correlation = covariance.read_correlation(cov, data)
    if correlation is not None and not data.place.host:
        with data.place.scope():
            data = data.with_whole_rows()  # correlated rows may lie on different devices
    return *losses.suited(data, loss, missing), ridge, correlation


def with_solver(
    job: routes.Job, solver: GradientDescent | None, degree: int, schema: Schema
) -> routes.Job:
    if solver is None:
        return job
    intercept = job.settings.intercept
    if job.settings.loss is not None or not replays(solver):
        checks.recorded((solver.max_steps + 1) * (1 + degree * schema.width) * job.rows.y.shape[1])
    descent = read_solver(solver, job.place, degree, schema, intercept)
    return job._replace(settings=replace(job.settings, solver=descent))


def _by_plain_engine(source: Source, settings: Settings) -> Estimate | None:
    """The fit of small host data, unless it needs the care of the other engine."""
    if not isinstance(source, Padded) or source.length > 1024 or settings.ridge is not None:
        return None
    rows = source.resident()
    columns = rows.x.shape[1] if rows.basis is None else len(rows.basis.kept)
    shape = padding.shared_shape(1 + columns, rows.y.shape[1])
    if shape is None or (rows.basis is not None and rows.x.shape[1] > 1):
        return None
    kept = columns if rows.basis is None else np.sum(rows.basis.kept)
    series = rows.y.shape[1]
    rows, filled = padding.padded_rows(rows, replace(settings, cov="classic"), *shape)
    fit, doubtful = plain.least_squares(rows, filled, np.int32(kept))
    if np.asarray(doubtful) or kept < columns:
        return None
    return padding.resized_estimate(with_meat(fit, rows, settings.cov), 1 + columns, series)


def task(source: Source, basis: Basis | None, settings: Settings) -> Estimate:
    """The fit of series that share their weights."""
    if wide.suits(source, settings):
        return wide.fit(task, source, settings)
    if settings.loss is not None:
        columns, squared = loss_routes.columns_alone(source, settings)
        if is_traced(settings):
            columns, squared = jax.lax.stop_gradient((columns, squared))
        found = _by_plain_engine(columns, squared)
        found = found or estimate_from(reduce_rows(columns), None, basis, squared)
        return loss_routes.fit(source, found._replace(ridge=None), settings)
    if is_traced(settings):
        return with_meat(differentiable_estimate(source.resident(), settings), source, settings.cov)
    found = _by_plain_engine(source, settings) if settings.solver is None else None
    return found or with_meat(estimate(source, basis, settings), source, settings.cov)


def _correlated_task(
    source: Source, basis: Basis | None, settings: Settings, correlation: Correlation
) -> Estimate:
    if wide.suits(source, settings):
        return wide.fit(partial(_correlated_task, correlation=correlation), source, settings)
    fit = task(source, basis, replace(settings, cov="HC0" if settings.loss else "classic"))
    if isinstance(source, Pieces):  # similar row counts share one program
        length = max(tiles.capacity(len(source.rows.y), sum(fit.coef.shape)), 256)
        source = Padded(source.rows, length, source.dtype)
    meat, status = compute_correlated_meat(
        fit._replace(descent=None),
        source.resident(),
        settings.loss,
        correlation,
        has_ridge=settings.ridge is not None,
    )
    return fit._replace(meat=meat, status=status)


@program("in_powers", "separate")
def _members(
    fit: Estimate, centre: Array, shift: Pair, in_powers: bool, separate: bool
) -> tuple[list[Array], Pair]:
    """theta, its natural size, the rank, status and steps; and what to take off a query."""

    def public(fit: Estimate) -> list[Array]:
        theta, rank, root = fit.raw_theta(), fit.rank, fit.root
        held = ~jnp.isnan(theta)
        if in_powers or fit.space is not None:
            root = dot(fit.raw_rows(), root)
        if in_powers:  # raw powers of x may themselves leave the dtype's range
            held &= (jnp.diagonal(fit.raw.matrix) != 0)[:, None]
        if fit.space is not None:
            rank += jnp.where(fit.space.penalised & (rank > 0), len(theta) - len(fit.theta), 0)
        # A coefficient is accurate against the size that y's spread would give it.
        spread = jnp.sqrt(jax.lax.stop_gradient(fit.tss))[None]
        size = jnp.maximum(norm(root, axis=1)[:, None] * spread, abs(theta))
        theta, size = (
            blank_failures(a, fit.status) for a in (jnp.where(held, theta, jnp.inf), size)
        )
        return [theta, size, jnp.broadcast_to(rank, fit.status.shape), fit.status, fit.steps]

    x_origin = centring.as_origin(*extended.add(shift, Pair.of(centre)))
    return routes.by_series(public, fit, separate), jax.lax.stop_gradient(x_origin)


def package(
    fit: Estimate,
    job: routes.Job,
    schema: Schema,
    selection: Selection | None = None,
    checksum: Checksum | None = None,
) -> tuple[LinearFit, list[str]]:
    """The fit, and a sentence if its dtype cannot hold theta."""
    basis, settings, place = job.rows.basis, job.settings, job.place
    fit, count = place.keep(fit), len(settings.y_offset)
    terms, design_origin = fit.root.shape[-1], fit.origin[..., : fit.root.shape[-1] - 1]
    centre, shift = design_origin, job.shift
    if basis is not None:
        shape = centre.shape[:-1] + basis.centre.shape
        centre = namespace(centre).broadcast_to(basis.centre, shape)
    elif fit.space is not None:
        terms, centre = 1 + schema.width, fit.space.centre
    filled = padding.in_shared_shape(fit._replace(meat=None, noise=None, measures=None), place.host)
    if filled.root.shape != fit.root.shape:
        length = len(filled.root)
        centre, shift = jax.tree.map(lambda a: padding.resized(a, length), (centre, shift))
    members, x_origin = place.keep(_members(filled, centre, shift, basis is not None, job.separate))
    x_origin = Pair(*(a[..., : schema.width] for a in x_origin))
    theta, size = (a[int(not settings.intercept) : terms, :count] for a in members[:2])
    rank, status, steps = (a[:count].reshape(schema.series) for a in members[2:])
    found, sentences = scaling.restored(theta=scaling.Scaled(theta, settings.scaling.y, size))
    theta = found["theta"].reshape(theta.shape[:1] + schema.series)
    kept = None
    if basis is not None:
        # Terms that were not kept have zero coefficients, so a query needs no mask.
        kept = basis.kept
        basis = replace(basis, centre=0 * basis.centre, kept=basis.kept[:, :1] | True)
    model = Model(
        fit,
        x_origin,
        design_origin,
        basis,
        kept,
        settings.scaling,
        settings.intercept,
        job.separate,
    )
    summed = settings.solver is not None and settings.solver.reduction == "sum"
    origin = Provenance(settings.cov, summed, place.traced)
    return place.keep(
        LinearFit(
            theta, rank, status, steps, selection, model, settings.loss, checksum, schema, origin
        )
    ), sentences


def _stable_rate(fit: LinearFit) -> list[str]:
    descent = fit._model.estimate.descent
    if not isinstance(descent, ReducedDescent):
        return []
    rate = ReducedDescent.largest_stable_rate
    rate = jax.vmap(rate) if fit._model.separate else rate
    return [f"The largest stable learning rate is {fetch(rate(descent)).min():.6g}."]


def _has_rounding_stderr(fit: LinearFit) -> bool:
    flags = evaluation.has_rounding_stderr(fit._filled(fit._place()), fit._model.separate)
    return bool(fetch(flags)[: fit.status.size].any())


def warn(fit: LinearFit, sentences: list[str], remedies: dict[Status, str] = _REMEDIES) -> None:
    """One warning on all that is amiss with a concrete fit."""
    counts, meat = report.count_statuses(fit.status), fit._model.estimate.meat
    sentences = report.describe(counts, "series", remedies) + sentences
    sentences += at_an_end(fit.selection, "degree", ("largest",))
    if meat is not None and fetch(meat.pinned).any():
        sentences.append(
            f"Some rows have a leverage of 1, so {fit._provenance.cov} errors that depend on them "
            "are NaN. Remove those rows, or use cov='HC1'."
        )
    if fit._provenance.cov not in ("classic", "LOESS") and _has_rounding_stderr(fit):
        sentences.append(
            f"Some {fit._provenance.cov} standard errors are zero but for rounding, so they are "
            "NaN. The residuals say nothing of those terms: there are too few clusters for them, "
            "or their rows are fitted exactly. Use more clusters, or cov='classic'."
        )
    report.warn(sentences + (_stable_rate(fit) if counts[Status.DIVERGED] else []))


def finish(
    estimate: Estimate,
    job: routes.Job,
    data: Data,
    missing: str,
    checksum: Checksum | None,
    selection: Selection | None = None,
    correlation: Correlation | None = None,
) -> LinearFit:
    """Raise or warn on a concrete fit's status. The rows are searched only if it shows a fault."""
    fit, sentences = package(estimate, job, data.schema, selection, checksum)
    if not job.place.traced:
        counts = report.count_statuses(fit.status)
        if data.x is not None and (counts[Status.INVALID] or counts[Status.NO_DATA]):
            data.raise_on_bad_values(missing)
            if counts[Status.INVALID]:
                covariance.check_missing_labels(correlation)
        warn(fit, sentences)
    return fit


def run(
    job: routes.Job,
    data: Data,
    missing: str,
    correlation: Correlation | None,
    selection: Selection | None = None,
) -> LinearFit:
    checksum = None
    if job.settings.loss is None or isinstance(job.settings.loss, Likelihood):
        checksum = compute_fit_checksum(data, job)
    if correlation is None:
        return finish(routes.run(task, job), job, data, missing, checksum, selection)
    estimate = routes.run(_correlated_task, job, correlation)
    job = job._replace(settings=replace(job.settings, cov=correlation.name))
    return finish(estimate, job, data, missing, checksum, selection, correlation)
