"""From rows to coefficients, and all that the statistics will need."""

from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._linear import least_squares, refine
from jaxreg._linear.accumulate import Reduction, reduce_rows
from jaxreg._linear.basis import Basis
from jaxreg._linear.least_squares import Solution
from jaxreg._linear.row_space import RowSpace
from jaxreg._linear.rows import Centred, Rows, Source
from jaxreg._numerics import extended, tiles
from jaxreg._numerics.arrays import STATIC, by_precision, dot, epsilon, norm, pytree
from jaxreg._numerics.extended import Pair
from jaxreg._numerics.loops import when
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import Scaling
from jaxreg._optim.descent import Descent, draw_rows
from jaxreg._optim.losses import Family
from jaxreg._optim.reduced import Reduced, residual_squares
from jaxreg._optim.reduced_descent import RawUnits, ReducedDescent, Sampler
from jaxreg._optim.selection import Tally
from jaxreg._optim.status import Status, failed, first_that_holds


@pytree
class Settings:
    ridge: Array | None  # for the scaled weights; shaped as their exponent is
    solver: Descent | None
    x_offset: Pair  # (p,): raw x less the rows' x
    y_offset: Array  # (series,), scaled as y is
    scaling: Scaling
    intercept: bool = field(metadata=STATIC)
    cov: str = field(default="classic", metadata=STATIC)
    loss: Family | None = None
    scored: bool = field(default=False, metadata=STATIC)  # whether a selection needs its `Tally`


class Record(NamedTuple):
    history: Array  # (recorded, series)
    path: Array  # (recorded, terms, series)


class Meat(NamedTuple):
    """The covariance of coef is root·meat·rootᵀ. Rows of leverage near 1 would swamp its sum."""

    total: Array  # (1 or series, terms, terms), over the other rows
    rows: Array  # (terms, terms): those rows, whitened; then zeros
    residuals: Array  # (terms, series): theirs, with any correction for leverage
    pinned: Array  # (terms,): whether that correction is 0 / 0
    unknown: Array  # (series,): whether another loss has no errors at all
    stretch: Array | None = None  # (series, terms, terms): if given, it follows root, for `total`
    bread: Array | None = None  # (series, terms, terms): another loss's inverse Hessian, likewise
    effects: Array | None = None  # (series, terms): the whitened coefficients, for a Wald test
    rounding: Array | None = None  # (series, terms): a variance of those that is only rounding
    test_df: Array | None = None  # (series,): of tests, if it is not the residuals'

    @classmethod
    def of(cls, total: Array, series: int) -> Meat:
        """With no rows set apart."""
        terms = total.shape[-1]
        residuals = jnp.zeros((terms, series), total.dtype)
        return cls(
            total,
            jnp.zeros_like(total[0]),
            residuals,
            jnp.zeros(terms, bool),
            jnp.zeros(series, bool),
        )


class Noise(NamedTuple):
    """Another loss's or a local fit's, in place of the residuals'. The meat is for sigma = 1."""

    sigma: Array  # (series,)
    df: Array  # () or (series,): of the t distribution


class Measures(NamedTuple):
    """What another loss says of its fit: (series,) each, and zero where it has no meaning."""

    df_resid: Array
    deviance: Array  # for the scaled weights, as are the next two
    null_deviance: Array
    dispersion: Array
    log_likelihood: Array
    aic: Array
    bic: Array
    tally: Tally | None


class Estimate(NamedTuple):
    """A fit of series that share their weights. Terms are [1, design − origin], 1 + p of them."""

    theta: Array  # (terms, series), for raw x and scaled y
    coef: Array  # (terms, series), for y − level
    root: Array  # (terms, terms): see `Solution`
    null: Array  # (terms, terms): likewise
    rss: Array  # (series,)
    tss: Array  # (series,)
    weight_sum: Array  # ()
    log_weight_sum: Array  # ()
    row_count: Array  # ()
    rank: Array  # ()
    status: Array  # (series,)
    steps: Array  # (series,)
    origin: Array  # (p + series,), in the rows' units
    raw: RawUnits
    ridge: Array | None
    descent: ReducedDescent | Record | None = None  # a descent to replay, or its record
    meat: Meat | None = None
    noise: Noise | None = None
    measures: Measures | None = None
    space: RowSpace | None = None  # of a wide fit, whose other members are for its coordinates

    def raw_theta(self) -> Array:
        if self.space is None:
            return self.theta
        theta, outside = self.space.lifted(self.theta), self.space.outside
        return theta if outside is None else theta + self.space.with_intercept(0, outside)

    def raw_rows(self) -> Array:
        """(raw terms, terms): each raw coefficient as a combination of `coef`."""
        return self.raw.matrix if self.space is None else self.space.lifted(self.raw.matrix)


def raw_matrix(origin: Array, basis: Basis | None, x_offset: Pair) -> Pair:
    """(terms, terms): turns coefficients of the centred terms into raw ones."""
    shift = Pair.of(origin) if basis is not None else extended.add(Pair.of(origin), x_offset)
    identity = jnp.eye(1 + len(origin), dtype=origin.dtype)
    matrix = Pair(identity.at[0, 1:].set(-shift.high), (0 * identity).at[0, 1:].set(-shift.low))
    return matrix if basis is None else extended.matmul(basis.in_powers(x_offset), matrix)


@program()
def raw_units(origin: Array, basis: Basis | None, settings: Settings) -> tuple[RawUnits, Array]:
    """The way back to raw units, and the rows (p, terms) that a ridge penalises."""
    p = len(origin) - len(settings.y_offset)
    matrix = raw_matrix(origin[:p], basis, settings.x_offset).high
    level = origin[p:] + settings.y_offset
    penalty = matrix[1:] if basis is None else jnp.where(_kept(basis).T, matrix[1:], 0)
    return RawUnits(matrix, tiles.pad_rows(level[None], 1 + p), settings.scaling), penalty


def assemble(
    solution: Solution, raw: RawUnits, origin: Array, tss: Array, counts: Any, status: Array
) -> Estimate:
    """`counts` are those of the rows in use: their number, Σ w and Σ log w."""
    return Estimate(
        theta=dot(raw.matrix, solution.coef) + raw.shift,
        coef=solution.coef,
        root=solution.root,
        null=solution.null,
        rss=solution.rss,
        tss=tss,
        row_count=counts[0],
        weight_sum=counts[1],
        log_weight_sum=counts[2],
        rank=solution.rank,
        status=status,
        steps=jnp.zeros_like(status),
        origin=origin,
        raw=raw,
        ridge=None,
    )


def needs_more_digits(fit: Estimate, inflation: Array, basis: Basis | None) -> Array:
    """Whether the fit should be refined: in double-double, unless it is float32."""
    needed = inflation > by_precision(inflation, single=30, double=1e3)
    if basis is None or inflation.dtype == jnp.float32:
        return needed
    # Raw powers cancel heavily even where the Chebyshev terms are well conditioned.
    error = norm(dot(fit.raw.matrix, fit.root), axis=1)[:, None] * jnp.sqrt(fit.tss)
    error += jnp.abs(fit.raw.shift) + dot(jnp.abs(fit.raw.matrix), jnp.abs(fit.coef))
    return needed | jnp.any(epsilon(error) * error > 1e-13 * jnp.abs(fit.theta))


def _kept(basis: Basis) -> Array:
    return jnp.append(True, basis.kept)[:, None]


@program()
def _first_estimate(
    reduction: Reduction, solution: Solution, raw: RawUnits, basis: Basis | None, settings: Settings
) -> tuple[Estimate, Array, Array]:
    """The estimate from the reduction alone, and whether it needs a plain or a precise step."""
    reduced, ridge = reduction.reduced, settings.ridge
    terms = settings.intercept + (reduced.width if basis is None else jnp.sum(basis.kept))
    bad_ridge = False if ridge is None else ~(jnp.isfinite(ridge) & (ridge >= 0))
    status = first_that_holds(
        (reduction.invalid | bad_ridge, Status.INVALID),
        (reduced.row_count == 0, Status.NO_DATA),
        (solution.rank < terms, Status.RANK_DEFICIENT),
    )
    fit = assemble(solution, raw, reduced.origin, reduced.total_squares(), reduced[:3], status)
    null = fit.null if basis is None else jnp.where(_kept(basis), fit.null, 0)
    fit = fit._replace(null=null, ridge=ridge)
    needed = needs_more_digits(fit, solution.inflation, basis)
    if fit.theta.dtype == jnp.float32:
        return fit, reduction.blurred | needed, jnp.bool_(False)
    return fit, reduction.blurred & ~needed, needed


@program()
def _raw_precisely(coef: Pair, origin: Array, basis: Basis | None, settings: Settings) -> Array:
    p = len(coef.high) - 1
    theta = extended.matmul(raw_matrix(origin[:p], basis, settings.x_offset), coef)
    level = extended.two_sum(origin[p:], settings.y_offset)
    return extended.add(theta, Pair(*(tiles.pad_rows(a[None], 1 + p) for a in level))).high


def _sampler(rows: Rows, origin: Array, solver: Descent) -> Sampler:
    """Draws of rows in proportion to their weights; every device draws a batch of its own."""
    cumulative = jnp.cumsum(jnp.nan_to_num(jnp.maximum(rows.used_weights(), 0)))

    def draw(step: Array) -> Centred:
        chosen, weights = draw_rows(solver, step, cumulative)
        batch = replace(rows, x=rows.x[chosen], y=rows.y[chosen], weights=None).centred(origin)
        return batch._replace(weights=weights)

    return Sampler(draw, rows.across_devices)


@program("recorded", effort="looping")
def record_descent(descent_problem: ReducedDescent, recorded: int) -> Record:
    series = jnp.arange(descent_problem.raw.shift.shape[1])
    walks = lax.map(lambda index: descent_problem.walk(index, recorded), series)
    return Record(jnp.moveaxis(walks.history, 0, -1), jnp.moveaxis(walks.path, 0, -1))


def replays(solver: Any) -> bool:
    """Whether a descent can be repeated from the reduction, by a fit that also pickles."""
    return solver.batch_size is None and solver.optimizer is None


@program(effort="looping")
def _descended(
    estimate: Estimate, reduced: Reduced, rows: Rows | None, settings: Settings
) -> Estimate:
    solver = settings.solver
    assert solver is not None
    if settings.ridge is None:
        # Refinement's sum of squares is the better one, less what dependent columns leave over.
        triangle = reduced.triangle._replace(remainder=0 * estimate.rss)
        remainder = jnp.maximum(estimate.rss - residual_squares(triangle, estimate.coef[1:]), 0)
        reduced = reduced._replace(triangle=triangle._replace(remainder=remainder))
    if solver.init is not None:
        solver = replace(solver, init=jnp.broadcast_to(solver.init, estimate.coef.shape))
    descent_problem = ReducedDescent(
        solver, reduced, estimate.root, estimate.raw, settings.ridge, settings.intercept
    )
    series = jnp.arange(len(estimate.rss))
    descent: ReducedDescent | Record = descent_problem
    if replays(solver):
        walks = tiles.map_in_tiles(descent_problem.walk, [series], cost=estimate.root.size)
    else:
        sampler = None if rows is None else _sampler(rows, reduced.origin, solver)
        walks = lax.map(
            lambda index: descent_problem.walk(index, solver.max_steps + 1, sampler), series
        )
        descent = Record(jnp.moveaxis(walks.history, 0, -1), jnp.moveaxis(walks.path, 0, -1))

    stopped = (walks.status != int(Status.OK)) & ~failed(estimate.status)
    coef = jnp.where(walks.status == int(Status.DIVERGED), estimate.coef, walks.point.T)
    p = reduced.width
    off_centre = coef[0] + dot(reduced.mean[:p], coef[1:]) - reduced.mean[p:]
    rss = residual_squares(reduced.triangle, coef[1:]) + reduced.weight_sum * off_centre**2
    return estimate._replace(
        theta=dot(estimate.raw.matrix, coef) + estimate.raw.shift,
        coef=coef,
        rss=rss,
        status=jnp.where(stopped, walks.status, estimate.status),
        steps=walks.steps,
        descent=descent,
    )


def estimate_from(
    reduction: Reduction, source: Source | None, basis: Basis | None, settings: Settings
) -> Estimate:
    """Solve a reduction, going back to the `source` of its rows only if that is needed."""
    reduced, ridge = reduction.reduced, settings.ridge
    raw, penalty = raw_units(reduced.origin, basis, settings)
    slope_penalty = None if basis is None or ridge is None else penalty[:, 1:]
    solution = least_squares.solve(reduced, ridge, slope_penalty, settings.intercept)
    direct = replace(settings, solver=None)
    estimate, plain, precise = _first_estimate(reduction, solution, raw, basis, direct)
    if source is None:
        return estimate

    def refined(precise: bool) -> tuple[Array, Array, Array]:
        coef, rss = refine.refine(source, reduced.origin, solution, ridge, penalty, precise=precise)
        return _raw_precisely(coef, reduced.origin, basis, direct), coef.high, rss

    best = when(plain, partial(refined, False), (estimate.theta, estimate.coef, estimate.rss))
    if settings.solver is None and reduced.origin.dtype == jnp.float64:
        best = when(precise, partial(refined, True), best)
    estimate = estimate._replace(theta=best[0], coef=best[1], rss=best[2])
    if settings.solver is None:
        return estimate
    sampled = settings.solver.batch_size is not None
    return _descended(estimate, reduced, source.resident() if sampled else None, settings)


def estimate(source: Source, basis: Basis | None, settings: Settings) -> Estimate:
    return estimate_from(reduce_rows(source), source, basis, settings)
