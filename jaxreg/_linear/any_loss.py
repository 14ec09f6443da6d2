"""The linear fit of any loss but squared error: whiten the columns, minimise, and take errors."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._linear.estimate import Estimate, Measures, Record, Settings
from jaxreg._linear.rows import Rows
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import dot, nonzero_or_one
from jaxreg._numerics.scale import ldexp
from jaxreg._optim import likelihood
from jaxreg._optim.cost import Problem
from jaxreg._optim.descent import Trajectory
from jaxreg._optim.losses import Likelihood, Quantile, at_levels, levels_of
from jaxreg._optim.minimise import by_descent, errors_of, left_out, minimise, minimise_again
from jaxreg._optim.objective import Errors, Minimum, Objective, Passes
from jaxreg._optim.reduced_descent import RawUnits
from jaxreg._optim.selection import Tally
from jaxreg._optim.status import Status, failed, first_that_holds

NORMAL_DF = 1e18  # a t distribution that is the normal, to rounding


class Frame(NamedTuple):
    """What the least-squares engine has found out about the columns."""

    origin: Array  # (p,)
    root: Array  # (terms, terms): makes the terms [1, design − origin] orthonormal
    matrix: Array  # (terms, terms): turns their coefficients into raw ones
    row_count: Array
    status: Array

    @classmethod
    def of(cls, fit: Estimate) -> Frame:
        return cls(
            fit.origin[: len(fit.root) - 1], fit.root, fit.raw.matrix, fit.row_count, fit.status[0]
        )


class LossFit(NamedTuple):
    """One series' fit."""

    coef: Array  # (terms,)
    theta: Array  # (terms,), for raw x
    status: Array
    steps: Array
    errors: Errors
    df: Array  # of the t distribution
    measures: Measures
    record: Record | None
    whitened: Array  # (terms,): the minimum in the frame's coordinates
    stretch: Array  # (terms, terms): from the coordinates of the errors to those
    doubtful: Array  # whether `again` may do better


def problem_of(rows: Rows, frame: Frame, loss: Any) -> Problem:
    """With y and the offset still (rows, series)."""
    design, y, weights = rows.centred(jnp.append(frame.origin, jnp.zeros_like(rows.y[0])))
    weights = jnp.where(failed(frame.status), 0, weights)
    return Problem(design, y, weights, loss=loss, offset=rows.offset)


def ridge_of(frame: Frame, settings: Settings, y_exponent: Array) -> Problem | None:
    if settings.ridge is None:
        return None
    # Alone among the losses of scaled y, the check loss does not grow as y², as the ridge does.
    ridge = ldexp(jnp.nan_to_num(settings.ridge), y_exponent * isinstance(settings.loss, Quantile))
    zeros = jnp.zeros_like(frame.origin)
    return Problem(frame.matrix[1:], zeros, zeros + ridge)


def _tally(problem: Problem, theta: Array, errors: Errors) -> Tally:
    (problem, eta), columns = problem.tamed(theta), problem.columns()
    reach = jnp.sum(dot(columns, errors.bread) * columns, axis=1)
    return left_out(problem, eta, reach, errors.unit)[1]


def described(
    objective: Passes,
    found: Minimum,
    frame: Frame,
    settings: Settings,
    walk: Trajectory | None = None,
) -> LossFit:
    """The fit at a minimum of the whitened objective."""
    loss, count, zero = objective.loss, frame.row_count, jnp.zeros_like(frame.row_count)
    unit_weight = ldexp(1 + zero, -settings.scaling.weights)
    errors = errors_of(objective, found, settings.cov, unit_weight)
    model_df = jnp.sum(~objective.unused, dtype=count.dtype)
    if objective.ridge is not None:
        model_df -= jnp.sum(errors.bread * objective.ridge.gram(objective.ridge.weights))
    df = count - model_df
    if settings.cov == "HC1":
        errors = errors._replace(covariance=errors.covariance * count / nonzero_or_one(df))
    tally = objective.sum_rows(_tally, found.theta, errors) if settings.scored else None
    measures = Measures(df, zero, zero, zero, zero, zero, zero, tally)
    if isinstance(loss, Likelihood):
        deviance, null, log = likelihood.measures(
            objective, found.theta, settings.intercept, unit_weight
        )
        dispersion = likelihood.dispersion(objective, found.theta, model_df, unit_weight)
        parameters = model_df + (not loss.known_dispersion)
        aic, bic = (price * parameters - 2 * log for price in (2, jnp.log(nonzero_or_one(count))))
        measures = Measures(df, deviance, null, dispersion, log, aic, bic, tally)
        df = NORMAL_DF + zero if loss.known_dispersion else df

    coef = dot(frame.root, found.theta) if walk is None else walk.point
    status = jnp.where(failed(frame.status) | (found.status == 0), frame.status, found.status)
    steps, record = jnp.zeros_like(status), None
    if walk is not None:
        steps, record = walk.steps, Record(walk.history, walk.path)
    doubtful = jnp.bool_(False)
    if isinstance(loss, Likelihood) and walk is None:
        bread = lax.stop_gradient(errors.bread)
        doubtful = likelihood.is_ill_conditioned(status, bread, objective.unused)
    return LossFit(
        coef=coef,
        theta=dot(frame.matrix, coef),
        status=status,
        steps=steps,
        errors=errors,
        df=df,
        measures=measures,
        record=record,
        whitened=found.theta,
        stretch=jnp.eye(len(coef), dtype=coef.dtype),
        doubtful=doubtful,
    )


def again(objective: Passes, first: LossFit, frame: Frame, settings: Settings) -> LossFit:
    """A doubtful fit, taken on in better coordinates if that reaches a minimum."""
    stretch, found = minimise_again(objective, first.whitened)
    frame = frame._replace(root=dot(frame.root, stretch))
    second = described(objective.stretched(stretch), found, frame, settings)
    second = second._replace(stretch=stretch)
    return jax.tree.map(partial(jnp.where, first.doubtful & (found.status == 0)), second, first)


def fit_series(
    rows: Rows,
    frame: Frame,
    settings: Settings,
    first: LossFit | None = None,
    kernel: Array | None = None,
) -> LossFit:
    """The fits of all series, which come first. `kernel` (n,) is a local fit's.

    Given the `first` result of this function, it does `again` those that were doubtful.
    """
    problem = problem_of(rows, frame, settings.loss)._replace(kernel=kernel)
    solver = settings.solver
    (count, terms), series = problem.design.shape, rows.y.shape[1]
    whitened = problem.in_coordinates(frame.root)
    if series >= 8 and first is None and count * terms**2 <= tiles.sizes().piece:
        whitened = whitened.with_products()

    def of_series(
        y: Array, offset: Any, init: Any, level: Any, exponent: Array, bad: Array, first: Any
    ) -> LossFit:
        own: Any = {"y": y, "offset": offset, "loss": at_levels(settings.loss, level)}
        ridge = ridge_of(frame, settings, exponent)
        moved = ridge and ridge.in_coordinates(frame.root)
        objective = Objective(whitened._replace(**own), moved, rows.axes, ~frame.root.any(axis=0))
        checked = frame._replace(
            status=first_that_holds((bad, Status.INVALID), otherwise=frame.status)
        )
        if first is not None:
            return again(objective, first, checked, settings)
        if solver is None:
            found, walk = minimise(objective), None
        else:
            cost = Objective(problem._replace(**own), ridge, rows.axes)
            raw = RawUnits(frame.matrix, None, settings.scaling)
            found, walk = by_descent(
                cost, frame.root, raw, replace(solver, init=init), solver.max_steps + 1
            )
        return described(objective, found, checked, settings, walk)

    def by_series(values: Any) -> Array | None:
        return None if values is None else jnp.broadcast_to(values, (len(values), series)).T

    faults = (rows.used_weights() != 0)[:, None] & ~jnp.isfinite(rows.y)
    bad = rows.across_devices(jnp.sum(faults, axis=0, dtype=jnp.int32)) > 0
    own = (
        *map(by_series, (problem.y, rows.offset, solver and solver.init)),
        levels_of(settings.loss),
    )
    arguments = [*own, settings.scaling.y, bad, first]
    if series == 1:
        return jax.tree.map(lambda a: a[None], of_series(*jax.tree.map(lambda a: a[0], arguments)))
    return tiles.map_in_tiles(
        of_series, arguments, cost=count * (4 if whitened.products is not None else terms)
    )
