"""Rows to their reduction: by one pass of products if that is accurate, and by QR if not."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._linear.rows import Rows, Source
from jaxreg._numerics.arrays import by_precision, dot, epsilon, nonzero_or_one
from jaxreg._numerics.dense import cholesky, invert_triangle
from jaxreg._numerics.loops import when
from jaxreg._numerics.programs import program
from jaxreg._numerics.tiles import ceil_div, on_accelerator, sizes
from jaxreg._optim.reduced import Reduced, Triangle, merge, triangularise

_MANY_ROWS = 2**15  # fewer take Householder less time than a second way takes to compile


class Reduction(NamedTuple):
    reduced: Reduced
    invalid: Array  # (series,): its rows held something not finite, or a negative weight
    blurred: Array  # (): some remainder is mostly rounding, and must be taken from the rows


class _Rough(NamedTuple):
    """A Cholesky factor that has lost digits, but may make the columns nearly orthonormal."""

    factor: Array
    inverse: Array
    helps: Array  # ()


class _Sums(NamedTuple):
    row_count: Array  # ()
    log_weight_sum: Array  # ()
    panels: list[Array]  # of the products of [1 X] or [1 X y] with itself, from the diagonal down
    with_y: tuple[Array, Array] | None  # [1 X]ᵀ·y and Σ y², if there are too many series for that

    def products(self, p: int) -> tuple[Array, Array]:
        """[1 X]ᵀ·[1 X y], valid above the diagonal, and Σ y² (series,)."""
        width = len(self.panels[0])
        upper = jnp.concatenate([jnp.pad(a.T, [(0, 0), (width - len(a), 0)]) for a in self.panels])
        if self.with_y is None:
            return upper[: 1 + p], jnp.diagonal(upper)[1 + p :]
        return jnp.concatenate([upper, self.with_y[0]], axis=1), self.with_y[1]


@program()
def _rough_mean(sample: Rows) -> Array:
    """(p + series,): the weighted mean of a few rows, or zero without an intercept."""
    weights = sample.used_weights()[:, None]
    values = jnp.concatenate([sample.design(), sample.y], axis=1)
    weights = jnp.where((weights > 0) & jnp.isfinite(values), weights, 0)
    shares = weights / nonzero_or_one(sample.across_devices(jnp.sum(weights, axis=0)))

    def average(values: Array) -> Array:
        return sample.across_devices(jnp.sum(jnp.where(weights > 0, shares * values, 0), axis=0))

    # The correction centres a constant on exact zeros, where rounding would look like a signal.
    mean = average(values)
    mean += average(values - mean)
    return jnp.where(jnp.isfinite(mean) & sample.intercept, mean, 0)


def _counts(block: Rows, weights: Array) -> tuple[Array, Array]:
    live = weights > 0
    count = jnp.sum(live, dtype=weights.dtype)
    if block.weights is None or block.weights.dtype == bool:
        return count, jnp.zeros_like(count)
    return count, jnp.sum(jnp.log(jnp.where(live, weights, 1)))


def _sum_products(block: Rows, origin: Array) -> _Sums:
    weights, design = block.used_weights(), block.design()
    p, root = design.shape[1], jnp.sqrt(weights)[:, None]

    def weighted(values: Array, origin: Array) -> Array:
        return jnp.where(root != 0, (values - origin) * root, 0)

    x, y = weighted(design, origin[:p]), weighted(block.y, origin[p:])
    few = y.shape[1] <= 4
    columns = jnp.concatenate([root.T, x.T, y.T][: 2 + few])
    # The block is written once, column by column, in panels that skip most of one triangle.
    step = 8 * ceil_div(len(columns), 8 * min(max(len(columns) // 33, 1), sizes().panels))
    parts = lax.optimization_barrier(
        [columns[at : at + step] for at in range(0, len(columns), step)]
    )
    panels = [jnp.concatenate([dot(b, a.T) for b in parts[j:]]) for j, a in enumerate(parts)]
    panels = lax.optimization_barrier(panels)  # or a later transpose would turn them round
    with_y = None if few else (jnp.concatenate([dot(a, y) for a in parts]), jnp.sum(y**2, axis=0))
    return _Sums(*_counts(block, weights), panels, with_y)


@program("intercept", "strict", "series")
def _factorise(
    sums: _Sums, origin: Array, series: int, intercept: bool, strict: bool
) -> tuple[Reduction, Array, _Rough]:
    """The Cholesky reduction, and whether it is too inaccurate to keep."""
    p = len(origin) - series
    products, y_squares = sums.products(p)
    finite = jnp.isfinite(products[0])
    invalid = ~(jnp.all(finite[: 1 + p]) & finite[1 + p :])
    usable = jnp.concatenate([jnp.full(1 + p, ~jnp.all(invalid)), ~invalid])
    products = jnp.where(usable & usable[0], products, 0)
    y_squares = jnp.where(invalid, 0, y_squares)

    weight_sum, first = products[0, 0], products[0, 1:]
    mean = first / nonzero_or_one(weight_sum) * intercept
    centred = products[1:, 1:] - first[:p, None] * mean
    x_squares = jnp.diagonal(products)[1:]
    factor = cholesky(centred[:, :p])
    inverse = invert_triangle(factor)
    projection = dot(inverse.T, centred[:, p:])
    remainder = y_squares - first[p:] * mean[p:] - jnp.sum(projection**2, axis=0)

    # Products lose as many digits as the variance inflation has, counted from the origin.
    inflation = jnp.sum(inverse**2, axis=1) * x_squares
    smallest = float(jnp.finfo(origin.dtype).tiny) / epsilon(origin) ** 2
    most = by_precision(origin, single=30, double=100 if strict else 1e4)
    accurate = jnp.all((inflation < most) & (x_squares > smallest))
    accurate &= jnp.all(jnp.isfinite(remainder))
    # A remainder is a difference of squares, whose size includes what the slopes cancel.
    cancelled = y_squares + dot(x_squares, dot(inverse, projection) ** 2)
    least = by_precision(origin, single=1e-2, double=1e-4 if strict else 2e-7)
    blurred = jnp.any(remainder < least * cancelled)
    accurate &= ~(blurred & strict)

    triangle = Triangle(factor, projection, jnp.maximum(remainder, 0))
    triangle = jax.tree.map(lambda a: jnp.where(accurate, a, 0), triangle)
    count = jnp.where(usable[0], sums.row_count, 0)
    reduced = Reduced(count, weight_sum, sums.log_weight_sum, origin, mean, triangle)
    helps = (inflation < by_precision(origin, single=1e4, double=1e10)) & (x_squares > smallest)
    rough = _Rough(factor, inverse, jnp.all(helps) & ~accurate & (count > _MANY_ROWS))
    return Reduction(reduced, invalid, blurred & accurate), ~accurate & (count > 0), rough


def _whitened_products(block: Rows, origin: Array, inverse: Array) -> _Sums:
    terms, y, weights = block.centred(origin)
    whitened = Rows(dot(terms[:, 1:], inverse), y, weights, None, block.intercept, False)
    return _sum_products(whitened, jnp.zeros_like(origin))


@program()
def _unwhitened(first: Reduction, second: Reduction, factor: Array) -> Reduction:
    (_, _, _, _, mean, triangle), p = second.reduced, len(factor)
    reduced = first.reduced._replace(
        origin=first.reduced.origin + first.reduced.mean,
        mean=mean.at[:p].set(dot(mean[:p], factor)),
        triangle=triangle._replace(factor=dot(triangle.factor, factor)),
    )
    return Reduction(reduced, first.invalid, second.blurred)


def _householder(block: Rows, origin: Array) -> Reduced:
    terms, y, weights = block.centred(origin)
    values, weight_sum = jnp.concatenate([terms[:, 1:], y], axis=1), jnp.sum(weights)
    mean = dot(weights / nonzero_or_one(weight_sum), values) * block.intercept
    scaled = (values - mean) * jnp.sqrt(weights)[:, None]
    # Or QR's order by columns would spread back, and XLA would transpose all of X.
    scaled = lax.optimization_barrier(scaled.reshape(-1)).reshape(scaled.shape)
    triangle = triangularise(*jnp.split(scaled, [terms.shape[1] - 1], axis=1))
    count, log_weight_sum = _counts(block, weights)
    return Reduced(count, weight_sum, log_weight_sum, origin, mean, triangle)


def reduce_rows(source: Source, *, strict: bool = False) -> Reduction:
    """`strict` is for rows that cannot be visited again: the reduction alone must be accurate."""
    sample = source.sample()
    origin = _rough_mean(sample)
    sums = source.fold(_sum_products, origin)
    shape = sample.y.shape[1], sample.intercept, strict
    first, doubtful, rough = _factorise(sums, origin, *shape)

    def mean() -> Array:
        return first.reduced.origin + first.reduced.mean

    def by_products_again() -> tuple[Reduction, Array]:  # CholeskyQR2
        sums = source.fold(_whitened_products, mean(), rough.inverse)
        second, still_doubtful, _ = _factorise(sums, origin, *shape)
        return _unwhitened(first, second, rough.factor), still_doubtful

    def by_householder() -> Reduced:
        return source.fold(_householder, mean(), combine=merge)

    reduction = first
    # Rows on a device may be traced, and compile every way. Only an accelerator repays this one.
    if not strict and (on_accelerator() or not isinstance(source, Rows)):
        reduction, doubtful = when(rough.helps, by_products_again, (first, doubtful))
    return reduction._replace(reduced=when(doubtful, by_householder, reduction.reduced))
