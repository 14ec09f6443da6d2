"""The middle of a heteroscedasticity-consistent covariance (MacKinnon and White, 1985)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._linear.estimate import Estimate, Meat
from jaxreg._linear.inference import residual_df
from jaxreg._linear.leverage import Isolated, isolated_rows
from jaxreg._linear.refine import ridge_rows
from jaxreg._linear.rows import Rows, Source
from jaxreg._numerics.arrays import dot, einsum, nonzero_or_one
from jaxreg._numerics.loops import when
from jaxreg._numerics.programs import program
from jaxreg._optim.smooth import LEVERAGE_POWERS


def _is_high(leverage: Array, root: Array) -> Array:
    """Leverages sum to the count of terms at most, so no more rows than that can be this high."""
    return leverage > max(0.99, 1 - 1 / (len(root) + 1))


class _MeatSums(NamedTuple):
    total: Array  # (series, terms, terms): the meat of the rows of ordinary leverage
    high_leverage_count: Array  # ()
    effects: Array  # (series, terms)


def _sum_meat(block: Rows, origin: Array, coef: Array, root: Array, power: int) -> _MeatSums:
    terms, y, weights = block.centred(origin)
    whitened = dot(terms, root)
    weighted = weights[:, None] * whitened
    leverage = jnp.sum(weighted * whitened, axis=1)
    high = _is_high(leverage, root)
    scale = jnp.where(high, 0, 1 / jnp.where(high, 1, 1 - leverage) ** power)
    squares = scale[:, None] * jnp.where(weights[:, None] > 0, y - dot(terms, coef), 0) ** 2
    total = einsum("ns,ni,nj->sij", squares, weighted, weighted)
    return _MeatSums(total, jnp.sum(high, dtype=y.dtype), dot(y.T, weighted))


@program("cov")
def _ordinary(sums: _MeatSums, fit: Estimate, cov: str) -> tuple[Meat, Array, Array]:
    factor = fit.row_count / nonzero_or_one(residual_df(fit)) if cov == "HC1" else 1.0
    meat = Meat.of(sums.total * factor, len(sums.total))._replace(effects=sums.effects)
    return meat, jnp.asarray(factor, sums.total.dtype), sums.high_leverage_count > 0


def _ranges(block: Rows, origin: Array, root: Array) -> tuple[Array, Array]:
    """(p,) each: the range of the rows of ordinary leverage, and the reach of the others."""
    terms, _, weights = block.centred(origin)
    high = _is_high(weights * jnp.sum(dot(terms, root) ** 2, axis=1), root)
    design, ordinary = lax.stop_gradient(block.design()), ((weights > 0) & ~high)[:, None]
    most, least = (jnp.max(jnp.where(ordinary, a, -jnp.inf), axis=0) for a in (design, -design))
    reach = jnp.max(jnp.where(high[:, None], jnp.abs(lax.stop_gradient(terms[:, 1:])), 0), axis=0)
    return jnp.maximum(most + least, 0), reach


@program()
def _with_isolated(
    meat: Meat, found: Isolated, ranges: tuple[Array, Array], factor: Array, power: int
) -> Meat:
    rows, weights, residuals, complement = jax.tree.map(lambda a: a[0], found)
    inflated = residuals * jnp.sqrt(factor) / nonzero_or_one(complement)[:, None] ** (power / 2)
    pinned = (weights > 0) & (complement == 0) & (power > 0)
    # A far outlier looks like a row with a dummy of its own, but every error depends on it.
    # Pinning a full set of directions makes them all NaN.
    swamped = pinned.any() & jnp.any((ranges[0] > 0) & (ranges[0] < ranges[1] / 1024))
    rows = jnp.where(swamped, jnp.eye(len(rows), dtype=rows.dtype), rows)
    return meat._replace(rows=rows, residuals=inflated, pinned=pinned | swamped)


def with_meat(fit: Estimate, source: Source, cov: str) -> Estimate:
    if cov not in LEVERAGE_POWERS:
        return fit
    power = LEVERAGE_POWERS[cov]
    sums = source.fold(_sum_meat, fit.origin, fit.coef, fit.root, power)
    meat, factor, any_high = _ordinary(sums, fit._replace(descent=None), cov)

    def with_isolated() -> Meat:
        penalty = None
        if fit.ridge is not None:
            penalty = ridge_rows(fit.ridge, fit.raw.matrix[1:], len(fit.rss))
        fits = fit.coef[None], fit.root[None], sums.high_leverage_count[None]
        found = isolated_rows(source, fit.origin, *fits, penalty)
        ranges = source.fold(_ranges, fit.origin, fit.root)
        return _with_isolated(meat, found, ranges, factor, power)

    return fit._replace(meat=when(any_high, with_isolated, meat))
