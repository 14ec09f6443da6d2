"""Sandwich covariances for rows whose errors are correlated: in clusters, or along time.

Each meat is Σ s·sᵀ, where s sums the rows' scores over a cluster (Liang and Zeger, 1986) or over a
moving window (Newey and West, 1987).
"""

from dataclasses import field
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreg._linear.estimate import Estimate, Meat
from jaxreg._linear.inference import residual_df
from jaxreg._linear.rows import Rows
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import STATIC, dot, epsilon, nonzero_or_one, pytree
from jaxreg._numerics.programs import program
from jaxreg._optim import robust
from jaxreg._optim.cost import Problem
from jaxreg._optim.losses import Family, Robust
from jaxreg._optim.status import Status

_ROWS_PER_PARTIAL_SUM = 1024


class ScoreProducts(NamedTuple):
    meat: Array  # (terms, terms)
    test_df: Array | None  # (): the degrees of freedom of tests, unless they are the residuals'
    is_invalid: Array  # ()


def _sum_outer_products(rows: Array) -> Array:
    """Return rowsᵀ·rows. In float32 it is summed in blocks, since one long product drifts."""
    length = max(_ROWS_PER_PARTIAL_SUM, rows.shape[1])
    if rows.dtype == jnp.float64 or len(rows) <= length:
        return dot(rows.T, rows)
    padded = tiles.pad_rows(rows, tiles.ceil_div(len(rows), length) * length)
    blocks = padded.reshape(-1, length, rows.shape[1])
    return dot(blocks.swapaxes(1, 2), blocks).sum(axis=0)


@pytree
class Clusters:
    name: ClassVar[str] = "clustered"
    codes: Array  # (n or more,): from 0, or -1 for a missing label and for padding
    capacity: int = field(metadata=STATIC)  # an upper bound on the count of clusters

    def _sum_by_cluster(self, scores: Array, codes: Array, sizes: Array) -> Array:
        """Return (capacity, terms). In float32, large clusters are summed in two stages."""
        if scores.dtype == jnp.float64 or len(scores) <= _ROWS_PER_PARTIAL_SUM:
            return jax.ops.segment_sum(scores, codes, self.capacity)
        slot_counts = sizes // _ROWS_PER_PARTIAL_SUM + 1
        slot_ends = jnp.cumsum(slot_counts)
        hashes = (jnp.arange(len(codes), dtype=jnp.uint32) * np.uint32(0x9E3779B1)) >> 1
        slots = slot_ends[codes] - 1 - hashes.astype(jnp.int32) % slot_counts[codes]
        slot_count = self.capacity + len(scores) // _ROWS_PER_PARTIAL_SUM
        partial_sums = jax.ops.segment_sum(scores, slots, slot_count)
        owners = jnp.searchsorted(slot_ends, jnp.arange(slot_count, dtype=jnp.int32), "right")
        return jax.ops.segment_sum(partial_sums, owners, self.capacity)

    def multiply_scores(
        self, scores: Array, is_used: Array, correction: ArrayLike
    ) -> ScoreProducts:
        """`scores` is (rows, terms), and `correction` is the factor for few rows."""
        codes = tiles.pad_rows(self.codes[: len(scores)], len(scores))
        is_invalid = jnp.any(is_used & (codes < 0))
        codes = jnp.maximum(codes, 0)
        sizes = jax.ops.segment_sum(is_used.astype(jnp.int32), codes, self.capacity)
        sums = self._sum_by_cluster(scores, codes, sizes)
        count = jnp.sum(sizes > 0, dtype=scores.dtype)
        meat = _sum_outer_products(sums) * correction * count / jnp.maximum(count - 1, 1)
        return ScoreProducts(meat, count - 1, is_invalid)


@pytree
class Lags:
    name: ClassVar[str] = "Newey–West"
    count: Array  # ()
    capacity: int = field(metadata=STATIC)  # an upper bound on count + 1

    def multiply_scores(self, scores: Array, is_used: Array, _: ArrayLike) -> ScoreProducts:
        """Two rows j apart share width − j of the windows, which are Bartlett's weights."""
        width = self.count + 1
        block_count = tiles.ceil_div(len(scores), self.capacity) + 2
        # Deleted rows take no position. The first block stays empty.
        positions = jnp.cumsum(is_used, dtype=jnp.int32) - 1 + self.capacity
        compact = jax.ops.segment_sum(scores, positions, block_count * self.capacity)
        # Running sums restart in each block, so that their differences keep their digits.
        running = jnp.cumsum(compact.reshape(block_count, self.capacity, -1), axis=1)
        joined = jnp.concatenate([running[:-1] - running[:-1, -1:], running[1:]], axis=1)
        earlier = lax.dynamic_slice_in_dim(joined, self.capacity - width, self.capacity, axis=1)
        sums = lax.collapse(running[1:] - earlier, 0, 2)
        meat = _sum_outer_products(sums) / width.astype(sums.dtype)
        return ScoreProducts(meat, None, jnp.bool_(False))


type Correlation = Clusters | Lags


class _SeriesInputs(NamedTuple):
    y: Array  # (n,)
    offset: Array | None  # (n,)
    coef: Array  # (terms,)
    # For a loss other than squared error: (terms, terms), from whitened scores to coefficients.
    inverse_hessian: Array | None
    scale: Array | None  # (): the unit of that loss's covariance


def _bound_rounding(scores: Array, row_count: Array, has_ridge: bool) -> Array:
    """Return (terms,): the largest meat of a combination whose sums are zero by construction.

    Such sums are parts of the cost's gradient, which vanishes only up to the solver's accuracy.
    """
    scores = lax.stop_gradient(scores)
    summation = (4 * epsilon(scores)) ** 2 * row_count * jnp.sum(scores**2, axis=0)
    return summation if has_ridge else summation + 16 * jnp.sum(scores.sum(axis=0) ** 2)


@program("has_ridge", effort="usual")
def compute_correlated_meat(
    fit: Estimate, rows: Rows, loss: Family | None, correlation: Correlation, has_ridge: bool
) -> tuple[Meat, Array]:
    """Return the covariance of the whitened coefficients, and the status (series,).

    It is the meat between two inverse Hessians, which for squared error are the identity.
    """
    terms, y, weights = rows.centred(fit.origin)
    whitened = dot(terms, fit.root)
    # R's correction for few rows is for least squares alone.
    correction = 1.0 if loss else (fit.row_count - 1) / nonzero_or_one(residual_df(fit))

    def sum_rows(values: Array) -> Array:
        """A reduction is summed pairwise, and so keeps more digits than a matrix product."""
        return jnp.sum(values[:, None] * whitened, axis=0)

    def process_series(series: _SeriesInputs) -> tuple[ScoreProducts, Array, Array]:
        problem = Problem(terms, series.y, weights, loss=loss, offset=series.offset)
        problem, eta = problem.tamed(series.coef)
        columns = whitened
        if series.scale is not None:
            columns = dot(whitened, series.inverse_hessian) / series.scale
            problem = (
                robust.at_scale(problem, series.scale) if isinstance(loss, Robust) else problem
            )
        slopes = problem.weighted(problem.slopes(eta)[0])
        if not loss and not has_ridge:
            # A Newton step removes the rounding of the coefficients from the residuals.
            slopes -= lax.stop_gradient(weights * dot(whitened, sum_rows(slopes)))
        scores = slopes[:, None] * columns
        products = correlation.multiply_scores(scores, weights > 0, correction)
        rounding = _bound_rounding(scores, fit.row_count, has_ridge)
        return products, rounding, sum_rows(weights * series.y)

    offset = None if rows.offset is None else jnp.broadcast_to(rows.offset, y.shape).T
    inputs = _SeriesInputs(y.T, offset, fit.coef.T, None, None)
    if fit.meat is not None and fit.noise is not None:
        inverse_hessian = dot(fit.meat.stretch, fit.meat.bread)
        inputs = inputs._replace(
            inverse_hessian=inverse_hessian, scale=nonzero_or_one(fit.noise.sigma)
        )
    products, rounding, effects = tiles.map_in_tiles(process_series, [inputs], cost=terms.size)
    meat = fit.meat or Meat.of(products.meat, y.shape[1])
    if not loss:
        # A fit with no residuals has standard errors of zero, as under the classic covariance.
        is_exact = fit.rss <= (64 * epsilon(y)) ** 2 * fit.tss
        rounding = jnp.where(is_exact[:, None], 0, rounding)
        meat = meat._replace(effects=effects)
    meat = meat._replace(total=products.meat, rounding=rounding, test_df=products.test_df)
    return meat, jnp.where(products.is_invalid, int(Status.INVALID), fit.status)
