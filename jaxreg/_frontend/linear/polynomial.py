"""`fit_polynomial`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._frontend import checks, losses
from jaxreg._frontend.linear import fitting, routes
from jaxreg._frontend.linear.result import LinearFit
from jaxreg._frontend.placement import AnyArray, fetch, namespace
from jaxreg._frontend.selection import Selection
from jaxreg._linear.basis import Basis
from jaxreg._linear.degree import tally_degrees
from jaxreg._numerics import terms
from jaxreg._numerics.programs import program
from jaxreg._optim.descent import GradientDescent
from jaxreg._optim.selection import Select, Tally, best_of, scores_of


def with_basis(job: routes.Job, degree: int, kept: AnyArray | None = None) -> routes.Job:
    """Chebyshev terms on the range of the rows in use."""
    rows, dtype = job.rows, job.place.dtype
    xp = namespace(rows.x, rows.weights)
    x = rows.x if xp is np else jax.lax.stop_gradient(rows.x)
    used = xp.isfinite(x)
    if rows.weights is not None:
        used &= xp.any(rows.weights > 0, axis=1, keepdims=True)
    if rows.drop:
        used &= ~xp.all(xp.isnan(rows.y), axis=1, keepdims=True)
    low, high = (
        xp.where(xp.any(used, axis=0), end(xp.where(used, x, beyond), axis=0), 0).astype(dtype)
        for end, beyond in ((xp.min, np.inf), (xp.max, -np.inf))
    )
    centre, half = low / 2 + high / 2, high / 2 - low / 2
    if kept is None:
        kept = np.ones((len(terms.exponents(x.shape[1], degree)) - 1, 1), bool)
    basis = Basis(centre, 1 / xp.where(half > 0, half, 1), kept, centre, degree, rows.intercept)
    return job._replace(rows=replace(rows, basis=basis))


@program("separate", "criterion")
def _choose(
    tallies: Any, degrees: AnyArray, y_exponent: AnyArray, loss: Any, separate: bool, criterion: str
) -> Selection:
    tallies, excused, variance = routes.by_series(lambda own: own, tallies, separate)
    scores = scores_of(tallies, excused, variance, y_exponent, criterion, loss)
    return Selection(degrees, scores, best_of(degrees, scores, -degrees))


def _tally_of_loss(job: routes.Job) -> Tally:
    """A fit that leaves a term open, or that is not at a minimum, is no candidate."""
    fit = routes.run(fitting.task, job._replace(settings=replace(job.settings, scored=True)))
    assert fit.measures is not None
    tally: Any = fit.measures.tally
    weight_sum = namespace(fit.status).where(fit.status == 0, tally.weight_sum, np.nan)
    return jax.tree.map(lambda a: a.reshape(-1), tally._replace(weight_sum=weight_sum))


_tally_differentiably = partial(tally_degrees, differentiable=True)


def _select(job: routes.Job, degrees: list[int], criterion: str) -> Selection:
    candidates, highest, loss = np.array(degrees, np.int32), max(degrees), job.settings.loss
    if loss is None:
        task = _tally_differentiably if job.place.traced else tally_degrees
        tallies = routes.run(task, with_basis(job, highest), candidates)
        return _choose(tallies, candidates, job.settings.scaling.y, None, job.separate, criterion)
    if job.place.traced:
        masks = np.arange(highest)[:, None] < candidates[:, None, None]
        each = jax.lax.map(lambda kept: _tally_of_loss(with_basis(job, highest, kept)), masks)
    else:
        fits = [_tally_of_loss(with_basis(job, degree)) for degree in degrees]
        each = jax.tree.map(lambda *a: namespace(*a).stack(a), *fits)
    nothing = jax.tree.map(lambda a: namespace(a).zeros_like(a[0]), each)
    tallies = each, nothing, nothing.squares
    return _choose(tallies, candidates, job.settings.scaling.y, loss, False, criterion)


def fit_polynomial(
    x: Any,
    y: Any,
    degree: int | str | Select,
    *,
    loss: Any = "squared",
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    ridge: Any = 0.0,
    solver: GradientDescent | None = None,
    cov: Any = "classic",
    missing: str = "raise",
) -> LinearFit:
    """Fit y = θ0 + θ1·x + … + θd·x^d to one predictor.

    The solve and `predict` use Chebyshev terms, so they stay accurate where raw powers would not.
    `degree` may be "auto" (0 to 10) or a `Select`. The other arguments are `fit_linear`'s.

    Returns:
        A `LinearFit` whose theta is in powers of raw x, and whose `predict` takes raw x. A degree
        selected under a transformation leaves theta filled up with zeros to the highest candidate.
    """
    intercept, drop = checks.flag(intercept, "intercept"), checks.drops_missing(missing)
    data, loss, ridge, correlation = fitting.read_arguments(
        x, y, weights, offset, "x", loss, ridge, solver, cov, missing
    )
    if data.schema.width != 1:
        raise ValueError(
            f"fit_polynomial takes one predictor, not {data.schema.width}. For several, build "
            "the columns and use fit_linear."
        )
    select, lowest = checks.selection(degree, "degree"), int(not intercept)
    losses.check_criterion(loss, select)
    asked: Any = [degree] if select is None else select.candidates
    if asked is None:
        asked = range(lowest, max(min(10, len(data.x) - 2), lowest) + 1)
    degrees = [checks.whole(d, "degree", lowest, checks.MAX_DEGREE) for d in asked]

    with data.place.scope():
        job = routes.prepare(data, intercept, drop, ridge, "classic" if correlation else cov, loss)
        highest, kept, selection = max(degrees), None, None
        if select is not None:
            selection = _select(job, degrees, select.criterion)
            if data.place.traced:
                kept = jnp.arange(highest)[:, None] < selection.best
            else:
                highest = int(fetch(selection.best))
        job = fitting.with_solver(with_basis(job, highest, kept), solver, highest, data.schema)
        return fitting.run(job, data, missing, correlation, selection)
