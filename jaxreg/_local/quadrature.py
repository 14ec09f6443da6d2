"""Local likelihood along one predictor, on a few rows that stand for a whole window.

These losses are linear in y and smooth in η. So a window's cost is a quadrature: its sum over
Chebyshev points that carry the window's Σ w and Σ w·y. Newton's method runs on those points. The
last Chebyshev coefficients of the gradient estimate the error, and doubtful fits are left to the
plain engine.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._local import resolution
from jaxreg._local.basis import Polynomial
from jaxreg._local.evaluation import Query, evaluated
from jaxreg._local.local_fit import Window
from jaxreg._local.moments import most_inflation
from jaxreg._local.sample import DOUBTFUL, Group, LocalFits, Method, Request
from jaxreg._local.windows import Nodes
from jaxreg._numerics import chebyshev
from jaxreg._numerics.arrays import by_precision, dot, epsilon, nonzero_or_one
from jaxreg._numerics.dense import inverse
from jaxreg._optim import implicit, likelihood
from jaxreg._optim.cost import Problem
from jaxreg._optim.newton import newton
from jaxreg._optim.objective import Minimum, Objective
from jaxreg._optim.status import Status

_TAIL = 10  # degrees that a kernel's own may use up on the tree
_MOST_STEPS = 20


def without_offset(group: Group, method: Method) -> Group:
    """The same fits, with a shared offset moved into y and the weights."""
    if group.offset is None:
        return group
    loss: Any = method.loss
    y, factor = loss.without_offset(group.y, jnp.where(group.prior[:, None] > 0, group.offset, 0))
    return group._replace(y=y, prior=group.prior * factor[:, 0], offset=None)


class _Rule(NamedTuple):
    """One window on its points."""

    weights: Array  # (points,), of either sign
    weighted_y: Array  # (series, points)
    squares: Array | None  # (points,): with the kernel squared
    gross: Array  # (): the sizes of all that was summed


def _rules(window: Window, centre: Array, half: Array, length: int, request: Request) -> _Rule:
    """Every member starts with (i, q)."""

    def visit(rows: Nodes, kernel: Array) -> Any:
        gaps = rows.x[0] - centre[:, None] + (0 if rows.offset is None else rows.offset)
        weight, kernel = rows.values.weight[:, None, None], kernel.swapaxes(1, 2)[:, :, None]
        y = rows.values.y_matrix().swapaxes(1, 2)[:, None]
        channels = [kernel * weight, kernel * y] + [kernel**2 * weight] * bool(request.squares)
        values = lax.collapse(jnp.concatenate(channels, axis=2), 1, 3)
        sums = chebyshev.moments(gaps * (1 / half)[:, None], length, values)
        return sums.reshape(*kernel.shape[:2], -1, length), jnp.sum(
            jnp.abs(channels[0]), axis=(2, 3)
        )

    sums, gross = window.sum(visit)
    moved, last = chebyshev.weights(sums), -1 if request.squares else None
    return _Rule(moved[:, :, 0], moved[:, :, 1:last], last and moved[:, :, -1], gross)  # type: ignore[arg-type]


def _is_well_conditioned(matrix: Array, inverted: Array) -> Array:
    inflation = jnp.diagonal(inverted) * jnp.diagonal(matrix)
    return jnp.all((inflation > 0) & (inflation < most_inflation(inflation)))


def _is_accurate(rows: Problem, theta: Array, hessian: Array, mean: Array, gross: Array) -> Array:
    """Whether the quadrature's error, and its rounding, leave θ as it is."""
    eta, inverted = rows.eta(theta), inverse(hessian)
    at_mean, at_zero = (rows._replace(y=y + 0 * eta).slopes(eta)[0] for y in (mean, 0))
    last = chebyshev.at_points(len(eta))[-_TAIL:].astype(eta.dtype)
    tail = jnp.abs(dot(at_mean, (last.T[..., None] * rows.design[:, None]).reshape(len(eta), -1)))
    sizes = dot(jnp.abs(at_mean) + jnp.abs(at_zero), jnp.abs(rows.design)) / len(eta)
    # Such degrees matter only as far as the rows are too few, or too tied, to average them out.
    moments = jnp.stack([rows.weights, rows.weights * rows.y / nonzero_or_one(mean)])
    roughness = jnp.clip(2 * len(eta) * jnp.abs(dot(moments, last.T)).max(), 1e-3, 1)
    error = tail.reshape(_TAIL, -1).max(axis=0) * roughness + epsilon(eta) * gross * sizes
    is_small = dot(jnp.abs(inverted), error) < by_precision(eta, single=3e-4, double=1e-9)
    return _is_well_conditioned(hessian, inverted) & jnp.all(is_small)


def _minimum(objective: Objective, gross: Array, plain: Array) -> Minimum:
    """For weights that sum to 1."""
    fixed, gross = lax.stop_gradient((objective, gross))
    (_, y, weights, *_), constant = fixed.rows, jnp.zeros_like(fixed.rows.design[0]).at[0].set(1)
    mean = dot(weights, y)
    # Where y is all at one end of its range, as in a stretch without events, so is the fit.
    limit = fixed.loss.link(y[0])
    at_limit = jnp.all((y == y[0]) & (weights != 0)) & jnp.isinf(limit) & plain
    # Rounding hides the y of light rows from a limit of 1, and those may be all that set a term.
    gram = fixed.rows.gram(weights)
    at_limit &= (y[0] == 0) | _is_well_conditioned(gram, inverse(gram))
    start = constant * likelihood.flat_level(fixed.loss, jnp.ones_like(mean), mean)
    most = jnp.where(at_limit | ~plain, 0, _MOST_STEPS)
    found = newton(fixed, start, jnp.full_like(mean, 16), likelihood.default_tol(y), most=most)
    sure = _is_accurate(fixed.rows, found.theta, found.here.hessian, mean, gross)
    sure &= found.here.is_stationary() & plain
    theta = implicit.follow(
        likelihood.conditions, objective, jnp.where(sure, found.theta + found.move, 0)
    )
    status = jnp.where(at_limit, int(Status.SEPARATED), jnp.where(sure, 0, DOUBTFUL))
    return Minimum(theta, status, constant * jnp.where(at_limit, jnp.sign(limit), 0))


def fit_tiles(
    window: Window,
    ends: Array,
    asked: Array,
    plain: Array,
    group: Group,
    method: Method,
    request: Request,
) -> LocalFits:
    """The fits of i·q queries. `ends` (i, 2) enclose all rows of any weight."""
    centre, half = ends.mean(axis=1), nonzero_or_one(ends[:, 1] - ends[:, 0]) / 2

    def of_tile(
        rules: _Rule, points: Array, own: Any, plain: Array, where: tuple[Array, ...]
    ) -> LocalFits:
        centre, half, middle, unit = where
        basis = Polynomial(middle, unit, method.monomials(1))
        x = chebyshev.points(method.points).astype(half.dtype) * half + (centre - middle[0])
        design = basis._replace(centre=0 * middle).columns(x[None]).T
        shared = Problem(design, x, x, loss=method.loss).with_products()
        identity = jnp.eye(design.shape[1], dtype=x.dtype)

        def of_query(rule: _Rule, point: Array, own: Array, plain: Array) -> LocalFits:
            total = lax.stop_gradient(nonzero_or_one(rule.weights.sum()))
            safe, query = nonzero_or_one(rule.weights), Query(point, basis, identity, own / total)
            kernel = None if rule.squares is None else rule.squares / safe
            weighted = shared._replace(weights=rule.weights / total, kernel=kernel)

            def of_series(weighted_y: Array) -> LocalFits:
                objective = Objective(
                    weighted._replace(y=weighted_y / safe), unused=identity[0] < 0
                )
                found = _minimum(objective, rule.gross / total, plain)
                fit = evaluated(
                    objective, found, query, group, method, request.order, int(request.squares)
                )
                # The errors were for weights that sum to 1.
                return fit._replace(squares=fit.squares * lax.rsqrt(total))  # type: ignore[operator]

            return jax.vmap(of_series, 0, -1)(rule.weighted_y)

        return jax.vmap(of_query)(rules, points.T, own, plain)

    frame, rules = window.frame, _rules(window, centre, half, method.points, request)
    if method.by_span and resolution.is_applicable(method, half):
        leverage = 1 / jnp.abs(rules.weights.sum(axis=-1))  # the least that a query can have
        plain &= ~resolution.may_depend_on_edge(leverage, group, method)
    where = centre, half, frame.centre, frame.unit
    fits = jax.vmap(of_tile)(rules, window.queries, window.kernel_at_zero, plain & asked, where)
    status = jnp.where(asked[..., None], fits.status, 0).astype(jnp.int8)
    is_full_rank = jnp.ones_like(fits.value[..., :1], bool)
    fits = fits._replace(status=status, determined=is_full_rank, estimable=is_full_rank)
    return request.of(jax.tree.map(lambda a: lax.collapse(a, 0, 2), fits))
