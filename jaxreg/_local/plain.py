"""The definition of LOESS: weigh the rows by their distance, minimise the cost, and evaluate.

`fit_one` handles one query, and `mapped` maps it over many. It serves small data, other losses,
and the queries that `fast` doubts. It sets the rules for ties, empty windows and rank.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg import _jax
from jaxreg._local import local_descent, resolution, transects
from jaxreg._local.basis import Polynomial
from jaxreg._local.evaluation import Query, evaluated
from jaxreg._local.metrics import Metric
from jaxreg._local.null_space import NullSpace
from jaxreg._local.sample import Group, LocalFits, Method, Squares
from jaxreg._local.saturation import LocalLikelihood, Preconditioner
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import argmax, dot, epsilon, nonzero_or_one, root_of_squares
from jaxreg._numerics.orthonormal import combined, orthonormalise_columns
from jaxreg._optim import implicit, likelihood
from jaxreg._optim.cost import Problem
from jaxreg._optim.losses import Likelihood, at_levels
from jaxreg._optim.minimise import by_descent, minimise
from jaxreg._optim.newton import least_squares
from jaxreg._optim.objective import Objective
from jaxreg._optim.reduced_descent import RawUnits
from jaxreg._optim.status import Status, first_that_holds

GAUSSIAN_SIGHT = 12  # in radii: a Gaussian window with no row this near is empty


def distances(metric: Metric, x: Array, point: Array, radius: Array) -> Array:
    """(n,): in radii, from a point (p,) to x (p, n). They stop near 64, past every kernel."""
    gaps = [metric.image(x[j], point[j], j) - point[j] for j in range(len(x))]
    parts = [jnp.clip(gap * (1 / radius), -64, 64) for gap in gaps]
    chord = jnp.abs(parts[0]) if len(x) == 1 else root_of_squares(sum(a**2 for a in parts))  # type: ignore[arg-type]
    return (
        metric.length(chord, radius) if metric.laps == 1 else metric.within_sight(gaps, chord, 64)
    )


class Neighbourhood(NamedTuple):
    """A query, with rows that include all within its reach."""

    point: Array  # (p,)
    point_covariates: Array  # (covariates,)
    radius: Array  # ()
    margin: Array  # (): distances that differ from the radius by less, in radii, count as equal
    unit: Array  # (): the radius, or the extent of the data if that is less
    x: Array  # (p, n)
    covariates: Array  # (n, covariates)
    y: Array  # (n, series)
    prior: Array  # (n,): the caller's weights
    robust: Array | None  # (n,)
    offset: Array | None  # (n, 1 or series)

    @classmethod
    def axes(cls, rows: int | None) -> Neighbourhood:
        """For `vmap` over queries, whose rows are their own (0) or shared (None)."""
        return cls._make([0] * 5 + [rows] * 6)


class Window(NamedTuple):
    """The weighted rows of one query, in a basis that suits them."""

    weights: Array  # (n,), summing to 1 unless the window is empty
    total: Array  # (): what they were divided by
    own_weight: Array  # (): the kernel at the query itself
    rejected: Any  # (): whether robustness would have left no row
    basis: Polynomial
    point: Array  # (parts, variables): the query, in the basis's variables
    columns: Array  # (terms, n)
    root: Array  # (terms, terms): makes the columns orthonormal; zero for terms left open
    null: Array  # (terms, terms): see `Orthonormal.rest`; zero for terms that are excluded
    floor: Array  # (terms,): see `Orthonormal.floor`
    variables: Array  # (variables, n): of which the columns are monomials
    is_excluded: Array  # (terms,): whether a term was left out before the rank rule
    transect: transects.Transect | None  # if the polynomial can have terms across a line
    distances: Array  # (n,), in radii


def is_tied(nearest: Array, margin: Array, method: Method) -> Array:
    """If no row is strictly inside a span's radius, those at the radius count equally."""
    return (nearest >= 1 - margin) & method.by_span


def rank_noise(margin: Array, predictors: int) -> Array:
    """Predictors that are collinear but for the rounding of a large offset are still collinear."""
    return jnp.minimum(margin, 1e-3) * (predictors > 1)


def _kernel_weights(rows: Neighbourhood, u: Array, method: Method) -> tuple[Array, Array, Any]:
    """Each row's weight (n,), the kernel's value at the query, and whether all are rejected."""
    kernel, present = method.kernel, rows.prior > 0
    nearest = jnp.min(jnp.where(present, u, jnp.inf))
    tied = is_tied(nearest, rows.margin, method)
    closeness = jnp.where(tied, u <= 1 + rows.margin, kernel.weight(u, rows.margin))
    weights = jnp.where(nearest <= GAUSSIAN_SIGHT, closeness, 0) * rows.prior
    rejected: Any = False
    if rows.robust is not None:
        # If robustness rejects a whole window, it is fitted without.
        robust = weights * rows.robust
        rejected = ~jnp.any((robust > 0) & (u <= GAUSSIAN_SIGHT))
        weights = jnp.where(rejected, weights, robust)
    return weights, jnp.where(tied, 1, kernel.profile(jnp.zeros_like(nearest))), rejected


def window_of(rows: Neighbourhood, group: Group, method: Method) -> Window:
    u = distances(group.metric, rows.x, rows.point, rows.radius)
    weights, own_weight, rejected = _kernel_weights(rows, u, method)
    total = lax.stop_gradient(nonzero_or_one(jnp.sum(weights)))
    heaviest, weights = argmax(weights), weights * (1 / total)
    # About the heaviest row, its ties are exact zeros and cannot drown light rows in rounding.
    x, point = group.metric.chart(rows.x, rows.point)
    centre, typical = lax.stop_gradient((x[:, heaviest], rows.covariates[heaviest]))
    x = group.metric.tied_to(centre, x, rows.radius)
    z = [group.covariates.tied_to(j, typical[j], own) for j, own in enumerate(rows.covariates.T)]
    gaps = jnp.where(weights[:, None] > 0, jnp.abs(rows.covariates - typical), 0)
    spreads = lax.stop_gradient(nonzero_or_one(gaps.max(axis=0)))
    monomials = method.monomials(len(rows.x))
    basis = Polynomial(jnp.append(centre, typical), rows.unit, monomials, spreads)
    variables = jnp.vstack([x, *z])
    is_excluded: Any = np.zeros(len(basis.exponents), bool)
    if method.kept_terms is not None:
        is_excluded = np.arange(len(is_excluded)) >= method.kept_terms
    transect = None
    if transects.is_applicable(monomials):
        transect = _detect_transect(rows, group, basis, x, point, weights, heaviest)
        is_excluded = transect.dropped_terms
        point += transect.query_shift * rows.unit
    columns = _build_columns(basis, is_excluded, variables, basis.centre)
    point = jnp.append(point, rows.point_covariates)
    orthonormal = orthonormalise_columns(columns, weights, rank_noise(rows.margin, len(rows.x)))
    return Window(
        weights=weights,
        total=total,
        own_weight=own_weight,
        rejected=rejected,
        basis=basis,
        point=jnp.stack(monomials.points(point, group.covariates.zero)),
        columns=columns,
        root=orthonormal.root,
        null=jnp.where(is_excluded[None], 0, orthonormal.rest),
        floor=orthonormal.floor,
        variables=variables,
        is_excluded=is_excluded,
        transect=transect,
        distances=u,
    )


def _build_columns(basis: Polynomial, is_excluded: Array, variables: Array, centre: Array) -> Array:
    """Return (terms, n): the monomials of variables (variables, n) about a centre."""
    return jnp.where(is_excluded[:, None], 0, basis._replace(centre=centre).columns(variables))


def _detect_transect(
    rows: Neighbourhood,
    group: Group,
    basis: Polynomial,
    x: Array,
    point: Array,
    weights: Array,
    heaviest: Array,
) -> transects.Transect:
    """The rows x (2, n) and the query's point (2,) are in the polynomial's variables."""
    inverse_unit = 1 / basis.unit

    def build_variables(chart: Array, coordinates: Array) -> Array:
        t = [(chart[j] - basis.centre[j]) * inverse_unit for j in range(2)]
        offsets = t
        if len(coordinates) > len(chart):  # a chord of a sphere leaves the tangent plane
            offsets = [(coordinates[j] - rows.x[j, heaviest]) * inverse_unit for j in range(3)]
        return jnp.stack([*t, sum(offset**2 for offset in offsets)])

    rounding = (rows.margin * rows.radius + group.metric.get_rounding_error()) * inverse_unit
    return transects.detect(
        build_variables(x, rows.x),
        build_variables(point, rows.point),
        weights,
        lax.stop_gradient(rounding),
        group.metric,
        basis.monomials,
    )


def check_estimable(
    rows: Neighbourhood, window: Window, group: Group, method: Method, order: Any
) -> Array:
    """Return (parts,): False for each part that depends on a dropped term."""
    tolerance = rows.margin * rows.radius
    # A derivative of the mean depends on those of η of every order up to its own.
    orders = range(method.mean_order + 1) if method.mean_order else [order]
    null_space = NullSpace(window.basis, window.root, window.null)
    result = jnp.ones(len(window.point), bool)
    for each in orders:
        result &= null_space.is_estimable(window.point, each, tolerance, group)
    if window.transect is not None:
        result &= window.transect.is_estimable[0 if method.coefficients else order]
    return result


def is_unresolved(
    rows: Neighbourhood, window: Window, method: Method, at_query: Array, estimable: Array
) -> Any:
    """Return (): whether the fit depends on a cluster of rows that float32 cannot resolve.

    `at_query` (parts, terms) are the requested parts, and `estimable` (parts,) describes them.
    """
    result: Any = np.False_
    if not resolution.is_applicable(method, window.weights):
        return result
    gaps = resolution.compute_row_gaps(rows.x, rows.radius)
    edge_width = resolution.get_edge_width(method.kernel, gaps)
    is_at_edge = (jnp.abs(1 - window.distances) < edge_width) & (rows.prior > 0) & method.by_span
    design = combined(window.columns, window.root)
    if isinstance(method.loss, Likelihood):
        # The other rows may be saturated, and then any term that these set moves the fit.
        influence = jnp.sum(design**2, axis=0, keepdims=True) * window.weights[None]
    else:
        influence = jnp.abs(dot(dot(at_query, window.root), design)) * window.weights[None]
        influence /= nonzero_or_one(jnp.sum(influence, axis=1, keepdims=True))

    def compute_influence(is_included: Array) -> Array:
        return jnp.max(jnp.sum(jnp.where(is_included[None], influence, 0), axis=1))

    if method.by_span:
        depends_on_edge = compute_influence(is_at_edge) > resolution.MAX_EDGE_INFLUENCE
        result = (depends_on_edge | ~estimable.all()) & resolution.has_edge_cluster(
            window.distances, gaps, rows.prior > 0, edge_width
        )
    if len(rows.x) == 1:
        is_power = ~window.basis.exponents[:, 1:].any(axis=1) & ~window.is_excluded
        is_close = resolution.is_close(gaps) & ((window.weights > 0) | is_at_edge)
        value_terms = window.basis.derivatives(window.point, 0, jnp.ones_like(rows.point))[0][0]
        result |= resolution.has_lost_term(
            close_count=jnp.sum(is_close, dtype=jnp.int32),
            close_influence=compute_influence(is_close),
            has_dropped_power=jnp.any(is_power & (jnp.diagonal(window.root) == 0)),
            has_marginal_power=jnp.any(is_power & resolution.is_marginal(window.floor)),
            is_estimable=estimable.all(),
            leverage=jnp.sum(dot(value_terms, window.root) ** 2),
        )
    return result


def fit_one(
    rows: Neighbourhood, group: Group, method: Method, order: Any, squares: Any
) -> LocalFits:
    """The fit at one query, its derivative of some order along each predictor, or coefficients."""
    window = window_of(rows, group, method)
    at_query, leading = window.basis.derivatives(window.point, order, group.basis_scale)
    if method.loss is None:
        fits = _least_squares(rows, window, at_query, group, squares)
    else:
        fits = _any_loss(rows, window, group, method, order, squares)

    kept = jnp.diagonal(window.root) != 0
    wanted = len(kept) if method.kept_terms is None else method.kept_terms
    solved = first_that_holds((kept.sum() < wanted, Status.RANK_DEFICIENT))
    has_rows = kept[0] & ~jnp.asarray(window.rejected) if method.by_count else kept[0]
    estimable = check_estimable(rows, window, group, method, order)
    has_value = has_rows & ~is_unresolved(rows, window, method, at_query, estimable)
    status = jnp.where(
        has_value, jnp.where(fits.status != 0, fits.status, solved), int(Status.NO_DATA)
    )
    determined = jnp.any(leading & kept, axis=1, keepdims=True)
    return fits._replace(
        status=status.astype(jnp.int8),
        determined=determined,
        radius=rows.radius[None],
        estimable=estimable[:, None],
    )


def _least_squares(
    rows: Neighbourhood, window: Window, at_query: Array, group: Group, squares: Any
) -> LocalFits:
    design, wanted = combined(window.columns, window.root).T, dot(at_query, window.root)

    def of_series(y: Array) -> tuple[Array, Array]:
        cost, unused = Problem(design, y, window.weights), ~window.root.any(axis=0)
        theta, inverse = least_squares(Objective(cost, unused=unused))
        if y.dtype == jnp.float32 and len(y) > tiles.PLAIN_ROWS:
            # Long sums of tied rows round the same way. A second step, on residuals, mends that.
            rest = lax.stop_gradient(cost._replace(offset=cost.eta(theta)))
            theta += least_squares(Objective(rest, unused=unused))[0]
        return theta, inverse

    theta, inverse = jax.vmap(of_series, 1, (1, None))(rows.y)
    value, status, mix = dot(wanted, theta), jnp.zeros(1, jnp.int32), dot(wanted, inverse)
    if group.solver is not None:
        size = jnp.sqrt(window.total / window.own_weight)
        coef, status = local_descent.descend(window.root, theta, size, window.basis, group)
        # The value is the descent's; its derivative is that of the minimum.
        value = lax.stop_gradient(dot(at_query, coef) - value) + value
    leverage = jnp.sum(mix[0] * wanted[0]) * window.own_weight / window.total

    def with_operator() -> tuple[Array, Array]:
        operator = dot(mix, design.T) * window.weights  # value = operator·y
        precision = jnp.where(squares == int(Squares.VARIANCE), nonzero_or_one(rows.prior), 1)
        return jnp.sum(operator**2 / precision, axis=1, keepdims=True), operator[0, :, None]

    nothing = jnp.zeros_like(mix[:, :1]), jnp.zeros_like(rows.prior[:, None])
    sums, operator = _jax.cond(squares != int(Squares.NONE), with_operator, nothing)
    return LocalFits(value, status, None, leverage[None], sums, None, operator)


def _any_loss(
    rows: Neighbourhood, window: Window, group: Group, method: Method, order: Any, squares: Any
) -> LocalFits:
    # Far down a Gaussian's tail, a row could only make the loss overflow.
    negligible = window.weights < epsilon(window.total) ** 2
    weights = jnp.where(negligible & (rows.prior > 0), 0, window.weights)
    # The nearest row counts as one observation; but a descent's sum has a kernel of 1 at the query.
    size = 1 / nonzero_or_one(jnp.max(weights / nonzero_or_one(rows.prior)))
    if group.solver is not None and group.solver.reduction == "sum":
        size = window.total / window.own_weight
    size = lax.stop_gradient(size)
    weights, root = weights * size, window.root * lax.rsqrt(size)
    shared = Problem(
        window.columns.T, weights, weights, kernel=weights / nonzero_or_one(rows.prior)
    )
    whitened = combined(window.columns, root).T
    query = Query(window.point, window.basis, root, window.own_weight * size / window.total)

    def fit_likelihood(cost: Problem) -> LocalFits:
        problem = LocalLikelihood(
            cost=cost,
            variables=window.variables,
            build_columns=partial(_build_columns, window.basis, window.is_excluded),
            degree=method.degree + (method.covariates > 0),
            rank_noise=rank_noise(rows.margin, len(rows.x)),
        )
        minimum, preconditioner = problem.search(Preconditioner(window.basis.centre, root))
        objective = problem.build_objective(preconditioner)
        basis = window.basis._replace(centre=preconditioner.centre)
        recentred = query._replace(basis=basis, root=preconditioner.root)
        theta = jnp.where(minimum.status == int(Status.DIVERGED), 0, minimum.theta)
        minimum = minimum._replace(theta=implicit.follow(likelihood.conditions, objective, theta))
        return evaluated(objective, minimum, recentred, group, method, order, squares)

    def of_series(y: Array, offset: Array | None, init: Array | None, level: Any) -> LocalFits:
        cost = shared._replace(y=y, offset=offset, loss=at_levels(method.loss, level))
        objective = Objective(cost._replace(design=whitened), unused=~root.any(axis=0))
        if group.solver is None and isinstance(method.loss, Likelihood):
            return fit_likelihood(cost)
        if group.solver is None:
            found = minimise(objective)
        else:
            raw = RawUnits(
                window.basis.in_raw_powers(group.basis_origin, group.basis_scale),
                None,
                group.scaling,
            )
            found, _ = by_descent(Objective(cost), root, raw, replace(group.solver, init=init))
        return evaluated(objective, found, query, group, method, order, squares)

    own: Any = rows.offset, group.solver and group.solver.init
    offset, init = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(a), rows.y.shape[1])), own)
    return jax.vmap(of_series, -1, -1)(rows.y, offset, init, group.levels)
