"""Quantile regression on many rows, its derivatives, and its standard errors."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._numerics.arrays import by_precision, dot, epsilon, nonzero_or_one, pytree, safe_sqrt
from jaxreg._numerics.dense import inverse
from jaxreg._numerics.distributions import normal_quantile
from jaxreg._numerics.loops import iterate, when
from jaxreg._numerics.order_statistics import quantile, smallest, typical_size
from jaxreg._numerics.programs import program
from jaxreg._optim import implicit, interior_point, smooth
from jaxreg._optim.cost import Problem
from jaxreg._optim.objective import Errors, Minimum, Objective, Passes
from jaxreg._optim.status import Status, first_that_holds

_MOST_ROUNDS = 6
# A linear fit at a level within _FAR_TAIL of 0 or 1 needs this many rows beyond its quantile.
_FAR_TAIL = 0.049
_MIN_FAR_TAIL_COUNT = 15
_LOCAL_BANDWIDTH = 0.7  # of a window's density kernel, in standard deviations of the noise


def _residuals(problem: Problem, theta: Array) -> Array:
    """(rows,): zero where they are only rounding, and on rows of no weight."""
    residuals = problem.y - problem.eta(theta)
    rounding = 16 * epsilon(theta) * (jnp.abs(problem.y) + problem.gross().moved(jnp.abs(theta)))
    return jnp.where((jnp.abs(residuals) > rounding) & (problem.weights > 0), residuals, 0)


def _least_squares(problem: Problem) -> Array:
    return problem.moments(problem.weights * problem.y)


def _lengths(problem: Problem) -> tuple[Array, Array]:
    return jnp.sqrt(jnp.sum(problem.columns() ** 2, axis=1)), problem.weights > 0


Pool = tuple[Array, Array, Array]  # Σ w·row (1, terms), Σ w·y (1,) and Σ w (1,)


def _pooled(problem: Problem) -> Pool:
    weights = problem.weights
    return problem.moments(weights)[None], dot(weights, problem.y)[None], weights.sum()[None]


class _Round(NamedTuple):
    number: Any
    theta: Array
    reached: Any
    distances: Array  # (rows,): the nearest are kept as they are
    sides: Array  # (rows,): the others are pooled by these signs of their residuals
    exact: Any
    goes_on: Any


@program("size", effort="usual")
def _nearest(distances: Array, used: Array, size: int) -> tuple[Array, Array, Array]:
    """(size,) rows, which of those places are filled, and a mask (rows,) of them."""
    chosen = used & (distances <= smallest(distances, used.astype(distances.dtype), size))
    places = jnp.cumsum(chosen, dtype=jnp.int32)
    wanted = jnp.arange(1, size + 1, dtype=jnp.int32)
    rows = jnp.minimum(jnp.searchsorted(places, wanted), len(used) - 1)
    return rows, wanted <= places[-1], chosen & (places <= size)


@program()
def _joined(kept: Problem, filled: Array, pools: list[Pool], growth: Array) -> Problem:
    parts = [(kept.columns(), kept.y, jnp.where(filled, kept.weights, 0) * growth)]
    for design, y, total in pools:
        parts.append((design / nonzero_or_one(total), y / nonzero_or_one(total), total))
    design, y, weights = map(jnp.concatenate, zip(*parts, strict=True))
    return Problem(design, y, weights, loss=kept.loss)


@program(effort="usual")
def _next_round(
    last: _Round, theta: Array, reached: Array, residuals: Array, lengths: Array, pooled: Array
) -> _Round:
    first = last.number == 0
    wrong = pooled & (first | (residuals * last.sides < 0))
    distances = jnp.abs(residuals) / nonzero_or_one(lengths)
    distances = jnp.where(first, distances, jnp.where(wrong, 0, last.distances))
    sides = jnp.where(first, jnp.where(residuals < 0, -1, 1).astype(theta.dtype), last.sides)
    goes_on = wrong.any() & (last.number < _MOST_ROUNDS)
    return _Round(last.number + 1, theta, reached, distances, sides, ~wrong.any(), goes_on)


def _by_pooling(objective: Passes, start: Array, size: int) -> _Round:
    """Portnoy and Koenker's method: fit a sample, and pool the rows far above and far below it.

    The result is exact if every pooled row is still on its side. Those that are not are kept next.
    """
    lengths, used = objective.each_row(_lengths)

    def solve(last: _Round) -> _Round:
        rows, filled, kept = _nearest(last.distances, used, size)
        nothing = [(0 * start[None], 0 * start[:1], 0 * start[:1])] * 2
        pools = when(
            last.number > 0,
            lambda: [
                objective.only(~kept & (last.sides == side)).sum_rows(_pooled) for side in (1, -1)
            ],
            nothing,
        )
        growth = jnp.where(last.number == 0, used.sum() / jnp.maximum(filled.sum(), 1), 1)
        rough = (last.number == 0) & (growth > 1)
        few = _joined(objective.take(rows), filled, pools, growth.astype(start.dtype))
        theta, reached = interior_point.minimise(objective.on(few), last.theta, rough)
        residuals = objective.each_row(_residuals, theta)
        return _next_round(last, theta, reached, residuals, lengths, used & ~kept)

    # Multiples of the golden ratio spread the sample evenly, and follow no period of the data.
    shuffled = (jnp.arange(len(used), dtype=jnp.uint32) * np.uint32(0x9E3779B1)).astype(start.dtype)
    flags = np.False_, np.True_
    return iterate(solve, _Round(np.int32(0), start, np.False_, shuffled, 0 * shuffled, *flags))


def _on_one_device(objective: Objective) -> Objective:
    rows = objective.rows
    design, y, weights = lax.all_gather(rows[:3], objective.axes, tiled=True)
    return replace(objective, rows=Problem(design, y, weights, loss=rows.loss), axes=())


def search(objective: Passes) -> Minimum:
    if isinstance(objective, Objective) and objective.axes:
        objective = _on_one_device(objective)
    start, count = objective.sum_rows(_least_squares), objective.row_count

    def on_all_rows() -> tuple[Array, Array]:
        if isinstance(objective, Objective):
            return interior_point.minimise(objective, start)
        return interior_point.minimise(objective.on(objective.take(jnp.arange(count))), start)

    size = 64 * int((5 * count * len(start) ** 0.5) ** (2 / 3) / 64 + 1)
    if 5 * size > count:
        theta, reached = on_all_rows()
    else:
        last = _by_pooling(objective, start, size)
        theta, reached = when(~last.exact, on_all_rows, (last.theta, last.reached))
    return Minimum(theta, first_that_holds((~reached, Status.MAX_STEPS)), jnp.zeros_like(theta))


@pytree
class _Pinned:
    """The check loss near its minimum: a spring on rows that lie on the fit, and else linear."""

    stiffness: Array  # (rows,)
    slope: Array  # (rows,)

    def __call__(self, eta: Array, y: Array) -> Array:
        return (self.stiffness / 2 * (eta - y) + self.slope) * (eta - y)


def conditions(objective: Objective, theta: Array) -> implicit.Stationarity:
    rows, fixed = objective.rows, lax.stop_gradient(objective)
    on_fit = (_residuals(fixed.rows, theta) == 0) & (fixed.rows.weights > 0)
    weights, slope, stiffness = jnp.ones_like(rows.y), jnp.zeros_like(rows.y), 1.0
    if objective.ridge is not None:
        # Fewer rows lie on the fit, and the others pull it. The springs outweigh both by
        # 1/√eps, which balances their give against rounding.
        # No move to a vertex was made, so "on the fit" allows for the search's last gap.
        size = jnp.abs(fixed.rows.y) + dot(jnp.abs(fixed.rows.design), jnp.abs(theta))
        near = jnp.abs(fixed.rows.y - fixed.rows.eta(theta)) <= epsilon(theta) ** 0.7 * size
        on_fit = near & (fixed.rows.weights > 0)
        slope = jnp.where(on_fit, 0, rows.weighted(rows.slopes(fixed.rows.eta(theta))[0]))
        total = fixed.across_devices(fixed.rows.weights.sum())
        pull = jnp.trace(fixed.penalty()) + jnp.sqrt(total) / nonzero_or_one(jnp.linalg.norm(theta))
        stiffness = by_precision(theta, single=3e3, double=1e8) * pull * total
    model = objective.on(
        rows._replace(weights=weights, loss=_Pinned(on_fit * stiffness * weights, slope))
    )
    values, inverted = implicit.Stationarity(lax.stop_gradient(model)).linearised(theta)
    return implicit.Stationarity(implicit.around(model, theta - dot(inverted, values)))


def _scaled_residuals(problem: Problem, theta: Array | None) -> tuple[Array, Array]:
    residuals = jnp.where(problem.weights > 0, problem.y - problem.eta(theta), 0)
    return problem.precisions * residuals, problem.counts


def _compute_normal_density(z: Array) -> Array:
    return jnp.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5


def _compute_level_step(tau: Array, row_count: Array) -> Array:
    """Hall and Sheather's bandwidth h: the density is estimated between the levels tau ± h."""
    z = normal_quantile(2 * tau - 1)
    ratio = _compute_normal_density(z) ** 2 / ((2 * z**2 + 1) * row_count)
    return (1.5 * 1.959963984540054**2 * ratio) ** (1 / 3)


def _compute_normal_width(tau: Array, step: Array) -> Array:
    """The distance between the standard normal quantiles at tau ± step."""
    return normal_quantile(2 * (tau + step) - 1) - normal_quantile(2 * (tau - step) - 1)


class _DensityKernel(NamedTuple):
    """The normal kernel that estimates the residuals' density at zero. Members are scalars."""

    bandwidth: Array  # in the residuals' units
    tail_count: Array  # the expected number of rows beyond the quantile
    is_reliable: Any = True
    expected_mean: Array | None = None  # if given, the kernel's values are scaled to this mean


@program("axes", effort="usual")
def _choose_linear_kernel(
    residuals: Array, counts: Array, tau: Array, axes: tuple[str, ...]
) -> _DensityKernel:
    """The kernel of `rq`'s "ker", from `residuals` and `counts` (rows,)."""

    def total(values: Array) -> Array:
        return lax.psum(jnp.sum(values), axes) if axes else jnp.sum(values)

    levels = np.array([0.25, 0.75], residuals.dtype)
    quartiles = lax.map(lambda level: quantile(residuals, counts, level, axes), levels)
    spread = (quartiles[1] - quartiles[0]) / 1.34
    count = nonzero_or_one(total(counts))
    centred = (residuals - total(counts * residuals) / count) / nonzero_or_one(spread)
    variance = total(counts * jnp.clip(centred, -1e9, 1e9) ** 2) / nonzero_or_one(count - 1)
    tail = jnp.minimum(tau, 1 - tau)
    step = _compute_level_step(tau, count)
    step *= jnp.exp2(-jnp.maximum(jnp.ceil(jnp.log2(step / tail)), 0))
    bandwidth = _compute_normal_width(tau, step) * spread * jnp.minimum(safe_sqrt(variance), 1)
    # In a far tail with few rows, this kernel reaches the bulk and overestimates the density.
    is_reliable = (tail > _FAR_TAIL) | (tail * count > _MIN_FAR_TAIL_COUNT - 0.01)
    return _DensityKernel(bandwidth, tail * count, is_reliable)


def _choose_local_kernel(objective: Objective, theta: Array) -> _DensityKernel:
    """A kernel whose mean is calibrated by the difference quotient of the residuals' quantiles.

    At the size of a window, `rq`'s kernel is so wide that it flattens the density. Here the kernel
    only says how the density varies across the window.
    """
    tau = objective.loss.tau
    residuals, counts = _scaled_residuals(objective.rows, theta)
    row_count = nonzero_or_one(counts.sum() ** 2 / nonzero_or_one(jnp.sum(counts**2)))
    tail = jnp.minimum(tau, 1 - tau)
    step = jnp.minimum(_compute_level_step(tau, row_count), 0.9 * tail)
    # The fit forces one residual to zero for each term. Those are no sample of the noise.
    is_on_fit = (_residuals(objective.rows, theta) == 0) & (counts > 0)
    term_count = jnp.sum(~objective.unused, dtype=counts.dtype)
    forced_fraction = jnp.minimum(term_count / nonzero_or_one(is_on_fit.sum(dtype=counts.dtype)), 1)
    counts = jnp.where(is_on_fit, counts * (1 - forced_fraction), counts)
    # `quantile` rounds to whole counts, so they are made large.
    levels = jnp.stack([tau - step, tau + step])
    lower, upper = lax.map(lambda level: quantile(residuals, 1024 * counts, level), levels)
    sigma = (upper - lower) / _compute_normal_width(tau, step)
    # Intervals use the normal distribution, so this factor allows for the noise in `sigma`.
    tail_count = tail * row_count
    inflation = 1 + 1 / tail_count + 2 / tail_count**2
    density = _compute_normal_density(normal_quantile(2 * tau - 1)) / inflation
    return _DensityKernel(
        _LOCAL_BANDWIDTH * sigma, tail_count, expected_mean=_LOCAL_BANDWIDTH * density
    )


class _PowellSums(NamedTuple):
    hessian: Array  # (terms, terms), times the bandwidth
    meat: Array  # (terms, terms)
    kernel_sum: Array  # ()
    row_count: Array  # ()


def _powell_sums(problem: Problem, theta: Array, bandwidth: Array) -> _PowellSums:
    residuals, counts = _scaled_residuals(problem, theta)
    density = _compute_normal_density(jnp.clip(residuals / bandwidth, -40, 40))
    hessian = problem.gram(problem.weights * problem.precisions * density)
    return _PowellSums(
        hessian, problem.gram(problem.weights**2), dot(counts, density), counts.sum()
    )


def errors(objective: Passes, theta: Array, *_: Any) -> Errors:
    """Powell's sandwich, whose Hessian has a kernel estimate of the residuals' density.

    It is not `known` if the residuals are tied, or too few rows lie beyond the quantile.
    """
    tau = objective.loss.tau
    if isinstance(objective, Objective) and objective.rows.kernel is not None:
        kernel = _choose_local_kernel(objective, theta)
    else:
        residuals, counts = objective.each_row(_scaled_residuals, theta)
        kernel = _choose_linear_kernel(residuals, counts, tau, objective.axes)
    rounding = epsilon(theta) * typical_size(
        objective.each_row(_scaled_residuals, None)[0], objective.axes
    )
    unit = nonzero_or_one(kernel.bandwidth)
    sums = objective.sum_rows(_powell_sums, theta, unit)
    hessian = sums.hessian
    if kernel.expected_mean is not None:
        hessian *= kernel.expected_mean * sums.row_count / nonzero_or_one(sums.kernel_sum)
    bread = inverse(hessian + jnp.where(objective.unused, 1, unit) * objective.penalty())
    model_df = jnp.sum(bread * hessian)
    has_enough_rows = kernel.is_reliable & (kernel.tail_count > 2 + model_df / 2 - 0.01)
    known = has_enough_rows & (kernel.bandwidth > 4 * rounding)
    found = smooth.sandwich(bread, tau * (1 - tau) * sums.meat, unit, known)
    return found._replace(bread=unit * bread)
