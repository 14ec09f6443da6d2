"""Choosing among candidate settings from one fit's residuals and leverages."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg._numerics.arrays import by_precision, dot, nonzero_or_one
from jaxreg._numerics.scale import exponent_of, ldexp
from jaxreg._optim.losses import Custom, Family


@dataclass(frozen=True)
class Select:
    """Choose a span, a bandwidth or a degree from the data. "auto" is short for `Select()`.

    Args:
        candidates: The values to try; a range that suits the data if None.
        criterion: Leave-one-out error, generalised cross-validation, or corrected AIC.
        per_series: Whether each series gets its own span or bandwidth, or all share one.
    """

    candidates: Any = None
    criterion: Literal["loocv", "gcv", "aicc"] = "loocv"
    per_series: bool = False


class Scores(NamedTuple):
    """values·2^exponent, which the dtype may be unable to hold."""

    values: Array  # (candidates,)
    exponent: Array  # (candidates,)


class Tally(NamedTuple):
    """Sums over the rows for one candidate; each is (series,)."""

    row_count: Array
    weight_sum: Array
    squares: Array  # Σ w·r²
    trace: Array  # Σ h
    left_out_squares: Array  # Σ w·(r / (1 − h))² over the rows with h < 1; or another loss's score
    pinned: Array  # how many rows have h = 1


def is_pinned(leverage: Array) -> Array:
    """Whether h = 1 up to rounding: the fit passes through that row whatever its y."""
    return leverage > 1 - by_precision(leverage, single=1e-4, double=1e-9)


def tally(residuals: Array, leverage: Array, weights: Array) -> Tally:
    """Sum over rows. All are (n, series) or (n, 1), or all (n,). Deleted rows have no weight."""
    leverage, weights = jnp.broadcast_arrays(leverage, weights)
    live = weights > 0
    squares, leverage = jnp.where(live, residuals, 0) ** 2, jnp.where(live, leverage, 0)
    pinned = is_pinned(leverage)
    left_out = jnp.where(pinned, 0, weights / jnp.where(pinned, 1, 1 - leverage) ** 2)
    if weights.shape[1:] == (1,):  # XLA's product is much quicker than its sum down many columns
        sums = dot(jnp.hstack([weights, left_out]).T, squares)
    else:
        sums = jnp.stack([jnp.sum(a * squares, axis=0) for a in (weights, left_out)])
    count, total, trace, pins = (
        jnp.sum(a, axis=0, dtype=weights.dtype) for a in (live, weights, leverage, pinned)
    )
    return Tally(*jnp.broadcast_arrays(count, total, sums[0], trace, sums[1], pins))


def scores_of(
    tallies: Tally,
    excused: Tally,
    y_variance: Array,
    y_exponent: Array,
    criterion: str,
    loss: Family | None = None,
) -> Scores:
    """One score for all series, from tallies of shape (candidates, series).

    `excused` has the count and weight sum (series,) of the rows pinned at every candidate.
    Errors that are mere rounding against `y_variance` (series,) score alike. The caller's y is
    the tallies' times 2^y_exponent (series,).
    """
    n, trace = tallies.row_count, tallies.trace
    if criterion == "loocv":
        fitted = (tallies.pinned <= excused.row_count) & (n > excused.row_count)
        squares, total = tallies.left_out_squares, tallies.weight_sum - excused.weight_sum
    else:
        fitted = tallies.pinned < n if criterion == "gcv" else n - trace > 2
        squares, total = tallies.squares, tallies.weight_sum
    # A candidate that has no score must add nothing to a gradient.
    fitted &= jnp.isfinite(squares / total)
    squares, total, trace = (jnp.where(fitted, a, 1) for a in (squares, total, trace))
    scores, n = squares / total, jnp.where(fitted, n, 4)
    if criterion == "gcv":
        scores /= (1 - trace / n) ** 2
    elif criterion == "aicc":
        # The exponential of AICc, so that series combine by a geometric mean here too.
        scores *= jnp.exp(1 + 2 * (trace + 1) / (n - trace - 2))
    fitted &= jnp.isfinite(scores)
    if isinstance(loss, Custom):  # it may be negative, so series are averaged as they are
        counted = jnp.any(fitted, axis=0)
        total = jnp.sum(jnp.where(counted, jnp.where(fitted, scores, jnp.inf), 0), axis=1)
        mean = total / jnp.sum(counted, dtype=total.dtype)
        return Scores(jnp.where(counted.any(), mean, jnp.inf), jnp.zeros(len(mean), jnp.int32))
    # Logarithms of numbers near 1 keep their digits, whatever y's units.
    own = exponent_of(y_variance)
    scores, y_variance = ldexp(scores, -own), ldexp(y_variance, -own)
    rounding = by_precision(scores, single=1e-12, double=1e-27) * y_variance
    floor = jnp.maximum(rounding, jnp.finfo(scores.dtype).tiny ** 0.5)
    logs = jnp.where(fitted, jnp.log(jnp.maximum(scores, floor[None])), jnp.inf)
    counted = jnp.any(fitted, axis=0)
    count = nonzero_or_one(jnp.sum(counted, dtype=jnp.int32))
    power = 2 if loss is None else loss.equivariance
    total = jnp.sum(jnp.where(counted, own + power * y_exponent, 0), dtype=jnp.int32)
    whole, rest = jnp.divmod(total, count)
    log_total = jnp.sum(jnp.where(counted, logs, 0), axis=1) + rest.astype(logs.dtype) * math.log(2)
    mean = jnp.where(jnp.any(counted), log_total / count.astype(logs.dtype), jnp.inf)
    whole = jnp.full(len(mean), whole)
    if criterion == "aicc":
        return Scores(mean + whole.astype(mean.dtype) * math.log(2), 0 * whole)
    finite = jnp.isfinite(mean)
    return Scores(jnp.where(finite, jnp.exp(jnp.where(finite, mean, 0)), jnp.inf), whole)


def best_of(candidates: Array, scores: Scores, simplicity: Array) -> Array:
    """The candidate with the lowest score; among equals, that of the greatest `simplicity`."""
    lowest = scores.values == jnp.min(scores.values)
    return candidates[jnp.argmax(jnp.where(lowest, simplicity, -jnp.inf))]
