"""Quantiles by a bracketing search. XLA runs that faster than a sort, across devices too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg import _jax
from jaxreg._numerics.arrays import dot, nonzero_or_one
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import exponent_of

Axes = tuple[str, ...]  # of the mesh whose devices share the values


def _across(reduce: Callable[..., Any], values: Any, axes: Axes) -> Any:
    return reduce(values, axes) if axes else values


class _Bracket(NamedTuple):
    low: Array
    high: Array
    before: Array  # the counts under `low`
    through: Array  # and those up to `high`
    slow: Array  # whether the last step failed to halve the counts between


@program("axes", effort="usual")
def smallest(values: Array, counts: Array, mass: Array, axes: Axes = ()) -> Array:
    """The least of the values (n,) at which their counts (n,) add up to `mass`, or the greatest."""
    values = jnp.where((counts > 0) & jnp.isfinite(values), values, jnp.nan)

    def split(under: Array, over: Array) -> tuple[Array, Array, Array]:
        return (
            _across(lax.pmax, jnp.max(jnp.where(under, values, -jnp.inf)), axes),
            _across(lax.pmin, jnp.min(jnp.where(over, values, jnp.inf)), axes),
            _across(lax.psum, jnp.sum(jnp.where(under, counts, 0)), axes),
        )

    def narrow(ends: _Bracket) -> _Bracket:
        low, high, before, through, slow = ends
        # False position, kept from the ends so that it soon lands on both sides.
        share = jnp.clip((mass - before) / nonzero_or_one(through - before), 1 / 32, 31 / 32)
        share = jnp.where(slow, 0.5, share)
        guess = low * (1 - share) + high * share
        guess = jnp.where(guess < high, jnp.maximum(guess, low), low)
        # Both ends move on to real values, so ties and far outliers take no more steps.
        below, above, reached = split(values <= guess, values > guess)
        new = jnp.where(
            reached >= mass,
            jnp.stack([low, below, before, reached]),
            jnp.stack([above, high, reached, through]),
        )
        return _Bracket(*new, ~slow & (new[3] - new[2] > (through - before) * 0.75))  # type: ignore[call-arg]

    high, low, total = split(values == values, values == values)
    first = _Bracket(low, high, 0 * total, total, total < 0)
    return _jax.while_loop(lambda ends: ends.low < ends.high, narrow, first).high


@program("axes", effort="usual")
def quantile_shares(values: Array, counts: Array, level: Any, axes: Axes = ()) -> Array:
    """(n,): the shares of the values whose sum is their quantile, as R interpolates it."""
    values, counts = lax.stop_gradient((values, counts))
    place = (_across(lax.psum, jnp.sum(counts), axes) - 1) * level
    lower = smallest(values, counts, jnp.floor(place) + 1, axes)
    later = jnp.where((values > lower) & (counts > 0), values, jnp.inf)
    upper = _across(lax.pmin, jnp.min(later), axes)
    reached, *ties = _across(
        lax.psum,
        [
            jnp.sum(jnp.where(a, counts, 0))
            for a in (values <= lower, values == lower, values == upper)
        ],
        axes,
    )
    part = jnp.where((reached == jnp.floor(place) + 1) & (ties[1] > 0), place % 1, 0)
    shares = (1 - part) / nonzero_or_one(ties[0]), part / nonzero_or_one(ties[1])
    return counts * jnp.select([values == lower, values == upper], list(shares))


def quantile(values: Array, counts: Array, level: Any, axes: Axes = ()) -> Array:
    """Of finite values (n,). It has the derivatives of the values that set it."""
    return _across(lax.psum, dot(quantile_shares(values, counts, level, axes), values), axes)


@program("axes")
def typical_size(values: Array, axes: Axes = ()) -> Array:
    """About the geometric mean of the nonzero magnitudes, which no outlier carries away."""
    values = lax.stop_gradient(values)
    exponents = exponent_of(values).astype(values.dtype)
    sums = jnp.sum(exponents), jnp.sum(values != 0, dtype=values.dtype)
    total, count = _across(jax.lax.psum, sums, axes)
    return jnp.where(count > 0, jnp.exp2(total / nonzero_or_one(count)), 0)
