"""Cleveland's robustness: rows with large residuals lose their weight, pass by pass."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxreg._frontend import ordering
from jaxreg._frontend.loess import threads
from jaxreg._frontend.loess.smoother import Smoother
from jaxreg._frontend.placement import namespace
from jaxreg._local.sample import Sample
from jaxreg._numerics.arrays import by_precision, epsilon, nonzero_or_one
from jaxreg._numerics.loops import repeat
from jaxreg._numerics.programs import program


@program()
def residual_sizes(y: Array, rounded_at: Array, fitted: Array) -> Array:
    """(n, series): absolute residuals, with zero for those that are only rounding."""
    sizes = jnp.abs(y - fitted[:, 0])
    rounding = by_precision(y, single=1e-6, double=1e-12) * (jnp.abs(y) + jnp.abs(fitted[:, 0]))
    return jnp.where(sizes > rounding + 4 * epsilon(y) * jnp.abs(rounded_at), sizes, 0)


@program()
def bisquare(sizes: Array, median: Array, last: Array) -> Array:
    u = jnp.minimum(sizes / (6 * nonzero_or_one(median)), 1)
    weights = jnp.where(u <= 0.001, 1, jnp.where(u > 0.999, 0, (1 - u**2) ** 2))
    # With no scale to judge by, a series keeps its weights, and so its fit and its zero median.
    return jnp.where(median > 0, weights, last)


def reweighted(smoother: Smoother, passes: int) -> Sample:
    """The smoother's sample with the robustness weights of some passes."""
    sample = smoother.sample
    used, width = sample.weights > 0, threads.series_at_once(sample, len(sample.x))
    if smoother.host and width < sample.y.shape[1]:
        # A few series at a time take all their passes, and so stay in cache.
        robust = threads.by_series(
            lambda some: reweighted(smoother.of(some), passes).robust, sample, width
        )
        return replace(sample, robust=robust)

    def next_weights(last: Array | None) -> Array:
        fitted = smoother.of(replace(sample, robust=last)).at_rows().value
        sizes = residual_sizes(sample.y, sample.y_rounded_at, fitted)
        return bisquare(sizes, ordering.median(sizes, used), 1 if last is None else last)

    if smoother.traced or sample.y.shape[1] == 1:
        return replace(
            sample, robust=repeat(next_weights, namespace(sample.y).ones_like(sample.y), passes)
        )
    # Without weights of their own, the series share the first pass.
    return replace(sample, robust=repeat(next_weights, next_weights(None), passes - 1))
