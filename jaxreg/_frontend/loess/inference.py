"""The residual scale and the degrees of freedom of a LOESS fit, as R defines them.

L is the hat matrix of the prior weights and M = (I − L)(I − L)ᵀ; δ1 = tr M and δ2 = tr M².
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._frontend import ordering
from jaxreg._frontend.loess import operator, threads
from jaxreg._frontend.loess.robustness import residual_sizes
from jaxreg._frontend.loess.smoother import Smoother
from jaxreg._frontend.placement import namespace
from jaxreg._local import series
from jaxreg._local.sample import LocalFits, Request, Sample, Squares
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import by_precision, dot, nonzero_or_one, norm, safe_sqrt
from jaxreg._numerics.loops import dynamic_sum, when
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import exponent_of, ldexp

EXACT_ROWS = 2048  # δ2 comes from the hat matrix itself up to here
_PROBES = 64


class Scatter(NamedTuple):
    """(series,) each."""

    sigma: Array  # zero where δ1 is
    row_count: Array
    trace_hat: Array
    enp: Array
    delta1: Array  # zero if the fit passes through every row
    spread: Array  # √Σ w·(y − ȳ)²


@program()
def _pseudovalues(sample: Sample, fitted: Array, sizes: Array, median: Array) -> Array:
    """Responses whose plain residuals have the robust fit's variance."""
    assert sample.robust is not None
    used = sample.weights > 0
    slopes = safe_sqrt(sample.robust) * (1 - 5 * (sizes / (6 * nonzero_or_one(median))) ** 2)
    total = jnp.sum(jnp.where(used & (sample.robust > 0), slopes, 0), axis=0)
    mean = jnp.where(median > 0, total / jnp.maximum(used.sum(axis=0), 1).astype(total.dtype), 1)
    return jnp.where(used, fitted[:, 0] + sample.robust * (sample.y - fitted[:, 0]) / mean, 0)


@program()
def scatter_of(sample: Sample, fits: LocalFits) -> Scatter:
    assert fits.leverage is not None
    assert fits.squares is not None
    used = sample.weights > 0
    leverage = jnp.where(used, sample.weights * fits.leverage, 0)
    squares = jnp.where(used, fits.squares[:, 0], 0)
    count = jnp.sum(used, axis=0, dtype=squares.dtype)
    delta1 = jnp.sum(jnp.where(used, 1 - 2 * leverage + squares, 0), axis=0)
    delta1 = jnp.where(delta1 > by_precision(delta1, single=1e-5, double=1e-11) * count, delta1, 0)
    residuals = jnp.where(used, safe_sqrt(sample.weights) * (sample.y - fits.value[:, 0]), 0)
    sigma = norm(residuals, axis=0) / jnp.sqrt(nonzero_or_one(delta1)) * (delta1 > 0)
    mean = jnp.sum(sample.weights / nonzero_or_one(sample.weights.sum(axis=0)) * sample.y, axis=0)
    spread = norm(jnp.where(used, safe_sqrt(sample.weights) * (sample.y - mean), 0), axis=0)
    return Scatter(
        *jnp.broadcast_arrays(sigma, count, leverage.sum(0), squares.sum(0), delta1, spread)
    )


def scatter(smoother: Smoother) -> Scatter:
    """One pass over the rows, and one more if the fit is robust. No matrix is formed."""
    sample = replace(smoother.sample, solver=None)
    if sample.robust is not None:
        fitted = smoother.of(sample, Request()).at_rows().value
        sizes = residual_sizes(sample.y, sample.y_rounded_at, fitted) * safe_sqrt(sample.weights)
        y = _pseudovalues(sample, fitted, sizes, ordering.median(sizes, sample.weights > 0))
        sample = replace(sample, y=y, robust=None)
    return scatter_of(
        sample, smoother.of(sample, Request(leverage=True, squares=Squares.NORM)).at_rows()
    )


@program()
def members(found: Scatter, df: Array) -> tuple[dict[str, Array], Array]:
    """Those of a summary, whose sums of squares are over 2 to the exponent that comes with them."""
    exponent = exponent_of(found.spread)
    sigma, spread = (ldexp(a, -exponent) for a in (found.sigma, found.spread))
    return {
        "sigma": jnp.where(df > 0, found.sigma, jnp.nan),
        "df_resid": df,
        "enp": found.enp,
        "trace_hat": found.trace_hat,
        "deviance": sigma**2 * found.delta1,
        "null_deviance": spread**2,
        "dispersion": jnp.where(df > 0, sigma**2, jnp.nan),
    }, 2 * exponent


def _residuals(smoother: Smoother, y: Array) -> Array:
    """(I − L)·y, for y (n, any) and a sample of one series."""
    sample = operator.with_responses(smoother.sample, y)
    return jnp.where(sample.weights > 0, y - smoother.of(sample).at_rows().value[:, 0], 0)


@program("count")
def _unit_columns(weights: Array, count: int) -> Array:
    """(n, count): column j marks the rows in use whose number is j, modulo count."""
    used = weights > 0
    return (used & ((jnp.cumsum(used, axis=0) - 1) % count == jnp.arange(count))).astype(
        weights.dtype
    )


@program()
def _squared_norm_of_product(residuals: Array) -> Array:
    return jnp.sum(dot(residuals.T, residuals) ** 2)[None]


@program()
def _delta2_of_hat(hat: Array, weights: Array) -> Array:
    residuals = jnp.eye(len(hat), dtype=hat.dtype) - hat[..., 0]
    return _squared_norm_of_product(jnp.where(weights > 0, residuals, 0))


def _exact_delta2(smoother: Smoother) -> Array:
    weights = smoother.sample.weights
    if smoother.is_plain():
        hat = smoother.of(request=Request(squares=Squares.NORM, operator=True)).at_rows().operator
        return _delta2_of_hat(hat, weights)
    columns = _unit_columns(weights, min(len(weights), EXACT_ROWS))
    return _squared_norm_of_product(_residuals(smoother, columns))


def _probed_delta2(smoother: Smoother) -> Array:
    """Σ ‖M·z‖² over combs z with fixed signs: exact while windows are shorter than their gaps."""
    weights, together = smoother.sample.weights, 8
    used = weights > 0
    number = (jnp.cumsum(used, axis=0) - 1).astype(jnp.uint32)
    # A hash of the row's number, so that deleted rows and padding change no sign.
    mixed = (number * np.uint32(0x9E3779B1)) ^ (number >> 7)
    signs = used * (1 - 2 * ((mixed * mixed * np.uint32(0x85EBCA6B)) >> 31).astype(weights.dtype))

    def some_combs(step: Array) -> Array:
        teeth = (number % _PROBES).astype(jnp.int32) == step * together + jnp.arange(together)
        combs = jnp.where(teeth, signs, 0)
        (pulled,) = jax.vjp(partial(_residuals, smoother), combs)[1](combs)
        return jnp.sum(_residuals(smoother, pulled) ** 2)[None]

    return dynamic_sum(some_combs, _PROBES // together)


_Way = Callable[[Smoother], Array]


@program("way", "shares", effort="usual")
def _for_each_series(way: _Way, sample: Sample, shares: tuple[float, float]) -> Array:
    def of_series(one: Sample) -> Array:
        return way(Smoother(one, Request(), shares, host=False, traced=True))

    if sample.weights.shape[1] == 1 and sample.sizes is None:
        return of_series(sample)
    return series.map_series(of_series, sample, cost=tiles.sizes().values)


def _doubt_of_quantile(found: Scatter) -> Array:
    """(series,): about the most that an estimated δ2 changes a 95% t quantile, relatively."""
    xp = namespace(found.delta1)
    # δ2's estimate was within 0.3·tr L in trials, and t moves by 1.2 times that over df².
    # Only very unequal weights take the hat matrix far from symmetric, and enp above its trace.
    skew = xp.maximum(found.enp - found.trace_hat, 0)
    return 1.2 * (0.3 * found.trace_hat + skew * (2 + skew)) / xp.maximum(found.delta1, 1) ** 2


def residual_df(smoother: Smoother, found: Scatter, for_quantile: bool) -> Array:
    """(series,): δ1² / δ2. A t quantile hardly depends on it, and so mostly spares its O(n³)."""
    sample, count, delta1 = (
        replace(smoother.sample, robust=None, solver=None),
        found.row_count,
        found.delta1,
    )
    xp = namespace(delta1)

    def delta2_of(sample: Sample, way: _Way) -> Array:
        if sample.weights.shape[1] > 1 or sample.sizes is not None:
            return _for_each_series(way, sample, smoother.shares)
        first = series.first_of(sample)
        if way is _exact_delta2:
            return way(smoother.of(first))
        return _for_each_series(way, first, smoother.shares)

    def improved(delta2: Array, needed: Array, way: _Way) -> Array:
        def compute() -> Array:
            if smoother.has_sizes_to_group():
                return xp.where(
                    needed, threads.by_size(partial(delta2_of, way=way), sample), delta2
                )
            return xp.where(needed, delta2_of(sample, way), delta2)

        return when(needed.any(), compute, delta2)

    # M is nearly a projection, whose δ2 is δ1.
    delta2 = xp.maximum(delta1 - 0.15 * (count - delta1), delta1**2 / xp.maximum(count, 1))
    doubt = _doubt_of_quantile(found)
    rough = (delta1 < xp.clip(0.9 * count, EXACT_ROWS * 0.9, 2e4)) | (doubt > 1e-4)
    # Deleted rows take room in the hat matrix too, and a trace must reserve it even if unused.
    if len(sample.x) <= (2 if smoother.traced else 12) * EXACT_ROWS:
        matters = doubt > by_precision(doubt, single=3e-5, double=3e-6) if for_quantile else True
        delta2 = improved(delta2, (count <= EXACT_ROWS) & matters, _exact_delta2)
        rough &= count > EXACT_ROWS
    if len(sample.x) > EXACT_ROWS:
        delta2 = improved(delta2, rough, _probed_delta2)
    return xp.where(delta1 > 0, delta1**2 / xp.where(delta1 > 0, delta2, 1), 0)
