"""Scores for every degree from one reduction: lower degrees are its leading blocks."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._linear.accumulate import Reduction, reduce_rows
from jaxreg._linear.basis import Basis
from jaxreg._linear.estimate import Settings, raw_units
from jaxreg._linear.least_squares import penalised, scaled_columns
from jaxreg._linear.leverage import Isolated, isolated_rows
from jaxreg._linear.refine import ridge_rows
from jaxreg._linear.rows import Rows, Source
from jaxreg._numerics.arrays import dot, nonzero_or_one
from jaxreg._numerics.dense import invert_triangle
from jaxreg._numerics.loops import when
from jaxreg._numerics.programs import program
from jaxreg._optim.cost import with_constant
from jaxreg._optim.reduced import Reduced
from jaxreg._optim.selection import Tally, is_pinned, tally


@program()
def _nested(reduction: Reduction, basis: Basis, settings: Settings) -> tuple[Array, Array, Array]:
    """A triangular inverse, y's projection, and which degrees the rows determine."""
    reduced = reduction.reduced
    penalty = raw_units(reduced.origin, basis, settings)[1][:, 1:]
    scaled = scaled_columns(reduced, penalised(reduced.triangle, settings.ridge, penalty))
    factor = scaled.triangle.factor
    determined = jnp.cumprod(jnp.abs(jnp.diagonal(factor)) > 100 * scaled.noise) > 0
    inverse = invert_triangle(
        jnp.where(determined, factor, jnp.eye(len(factor), dtype=factor.dtype))
    )
    root = jnp.where(determined, inverse / scaled.lengths[:, None], 0)
    return root, scaled.triangle.projection, jnp.append(True, determined)


def _tally_block(
    block: Rows, reduced: Reduced, root: Array, projection: Array, degrees: Array
) -> tuple[Tally, Tally]:
    terms, y, weights = block.centred(reduced.origin)
    p, weights = reduced.width, weights[:, None]
    whitened = dot(terms[:, 1:] - reduced.mean[:p], root)
    y = y - reduced.mean[p:]

    def leverage(degree: Array) -> Array:
        own = dot(whitened**2, (jnp.arange(p) < degree).astype(y.dtype))[:, None]
        return weights * (own + block.intercept / nonzero_or_one(reduced.weight_sum))

    def of_degree(degree: Array) -> Tally:
        fitted = dot(whitened, jnp.where(jnp.arange(p)[:, None] < degree, projection, 0))
        return tally(y - fitted, leverage(degree), weights)

    # Leverage grows with the degree, so the lowest degree pins the rows that all do.
    excused = tally(y, 0 * weights, jnp.where(is_pinned(leverage(degrees.min())), weights, 0))
    return lax.map(of_degree, degrees), excused


@program("intercept")
def _solutions(
    reduced: Reduced, root: Array, projection: Array, degrees: Array, intercept: bool
) -> tuple[Array, Array]:
    """Each degree's `coef` and `root`, as a `Solution` has them."""
    p = reduced.width

    def of_degree(degree: Array) -> tuple[Array, Array]:
        own = jnp.where(jnp.arange(p)[None] < degree, root, 0)
        own = jnp.concatenate([-dot(reduced.mean[None, :p], own), own])
        constant = intercept * lax.rsqrt(nonzero_or_one(reduced.weight_sum))
        coef = dot(own, projection).at[0].add(reduced.mean[p:])
        return coef, with_constant(own, False).at[0, 0].set(constant)

    return jax.vmap(of_degree)(degrees)


@program()
def _unpinned(
    tallies: Tally, excused: Tally, found: Isolated, degrees: Array
) -> tuple[Tally, Tally]:
    """Score the rows that only seemed to be pinned."""
    clear = found.complement > 0
    left_out = found.residuals / nonzero_or_one(found.complement)[..., None]
    count = jnp.sum(clear, axis=1, keepdims=True, dtype=left_out.dtype)
    weight, lowest = jnp.sum(jnp.where(clear, found.weights, 0), axis=1), jnp.argmin(degrees)
    tallies = tallies._replace(
        left_out_squares=tallies.left_out_squares + jnp.sum(left_out**2, axis=1),
        pinned=tallies.pinned - count,
    )
    return tallies, excused._replace(
        row_count=excused.row_count - count[lowest], weight_sum=excused.weight_sum - weight[lowest]
    )


@program()
def _without_failures(
    tallies: Tally, determined: Array, degrees: Array, reduction: Reduction
) -> tuple[Tally, Array, Array]:
    fitted = determined[degrees]
    usable = fitted[:, None] & ~reduction.invalid
    reduced = reduction.reduced
    variance = reduced.total_squares() / nonzero_or_one(reduced.weight_sum)
    tallies = tallies._replace(weight_sum=jnp.where(usable, tallies.weight_sum, jnp.nan))
    return tallies, variance, jnp.any(usable & (tallies.pinned > 0))


def _products(block: Rows, reduced: Reduced, root: Array) -> tuple[Array, Array, Array]:
    """About the means: Σ w, Σ w·[x y], and the products of whitened x with itself and with y."""
    terms, y, weights = block.centred(reduced.origin)
    values, p = jnp.hstack([terms[:, 1:], y]) - reduced.mean, reduced.width
    whitened = jnp.hstack([dot(values[:, :p], root), values[:, p:]])
    return weights.sum(), dot(weights, values), dot(whitened[:, :p].T * weights, whitened)


def _following(
    source: Source, basis: Basis, settings: Settings, found: tuple[Reduced, Array, Array]
) -> tuple[Reduced, Array, Array]:
    """The reduction, root and projection again, with the derivatives that a QR does not give."""
    reduced, root, projection = found
    total, sums, products = source.fold(_products, reduced, root)
    p, shift = reduced.width, sums / nonzero_or_one(total) * settings.intercept
    whitened = jnp.append(dot(shift[:p], root), shift[p:])
    products -= total * whitened[:p, None] * whitened
    if settings.ridge is not None:
        penalty = dot(raw_units(reduced.origin, basis, settings)[1][:, 1:], root)
        products = products.at[:, :p].add(settings.ridge * dot(penalty.T, penalty))
    total, shift, change = (a - lax.stop_gradient(a) for a in (total, shift, products))
    # Newton steps towards the inverse Cholesky factor of I + change. Two give three derivatives.
    turn = identity = jnp.eye(p, dtype=root.dtype)
    for _ in range(2):
        miss = dot(turn.T, dot(identity + change[:, :p], turn)) - identity
        turn -= dot(turn, jnp.triu(miss) - identity * miss / 2)
    reduced = reduced._replace(weight_sum=reduced.weight_sum + total, mean=reduced.mean + shift)
    return reduced, dot(root, turn), dot(turn.T, projection + change[:, p:])


def tally_degrees(
    source: Source, basis: Basis, settings: Settings, degrees: Array, differentiable: bool = False
) -> tuple[Tally, Tally, Array]:
    """The arguments of `scores_of`, for a basis of the highest of the degrees."""
    fixed = lax.stop_gradient((source, settings)) if differentiable else (source, settings)
    reduction = reduce_rows(fixed[0])
    root, projection, determined = _nested(reduction, basis, fixed[1])
    reduced = reduction.reduced
    if differentiable:
        reduced, root, projection = _following(source, basis, settings, (reduced, root, projection))
    tallies, excused = source.fold(_tally_block, reduced, root, projection, degrees)
    tallies, variance, any_pinned = _without_failures(tallies, determined, degrees, reduction)

    def looked_at_closely() -> tuple[Tally, Tally]:
        penalty = None
        if settings.ridge is not None:
            rows = raw_units(reduced.origin, basis, settings)[1]
            penalty = ridge_rows(settings.ridge, rows, len(variance))
        coefs, roots = _solutions(reduced, root, projection, degrees, settings.intercept)
        found = isolated_rows(source, reduced.origin, coefs, roots, tallies.pinned[:, 0], penalty)
        return _unpinned(tallies, excused, found, degrees)

    return *when(any_pinned, looked_at_closely, (tallies, excused)), variance
