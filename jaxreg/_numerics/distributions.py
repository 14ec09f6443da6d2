"""Tails and quantiles of the F and t distributions, and factorials for the likelihoods.

The tails come from quadrature of the density of log F, which needs no gamma function. So they
hold in float32 at millions of degrees of freedom, and are differentiable in those degrees too.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg import _jax

# The exp-sinh rule for a decaying function on (0, ∞).
_GRID = np.arange(-3.9, 2.2, 1 / 20)
_NODES = np.exp(np.pi / 2 * np.sinh(_GRID))
_WEIGHTS = _NODES * np.pi / 2 * np.cosh(_GRID) / 20


def _log_density(z: Array, a: Array, b: Array) -> Array:
    """Of z = log F with 2a and 2b degrees of freedom, less its value at the mode z = 0."""
    share, near = a / (a + b), jnp.minimum(z, 30)
    far = jnp.logaddexp(jnp.log1p(-share), jnp.log(share) + z)
    return a * z - (a + b) * jnp.where(z < 30, jnp.log1p(share * jnp.expm1(near)), far)


def _log_mass_beyond(z: Array, side: Any, a: Array, b: Array) -> Array:
    """The log of that density's integral from z, away from the mode."""
    share = jax.nn.sigmoid(z + jnp.log(a / b))
    steepness = jnp.abs(a - (a + b) * share) + jnp.sqrt((a + b) * share * (1 - share))
    width = lax.stop_gradient(1 / steepness)
    points = z[..., None] + (side * width)[..., None] * _NODES.astype(z.dtype)
    peak = _log_density(z, a, b)
    heights = jnp.exp(_log_density(points, a[..., None], b[..., None]) - peak[..., None])
    return peak + jnp.log(width * jnp.sum(heights * _WEIGHTS.astype(z.dtype), axis=-1))


def _log_tail(z: Array, a: Array, b: Array) -> Array:
    z, a, b = jnp.broadcast_arrays(z, a, b)
    zero, one = jnp.zeros_like(z), jnp.ones_like(z)
    starts, sides = jnp.stack([zero, zero, z]), jnp.stack([-one, one, jnp.where(z > 0, one, -one)])
    left, right, beyond = _log_mass_beyond(starts, sides, a[None], b[None])
    share = beyond - jnp.logaddexp(left, right)
    return jnp.where(z > 0, share, jnp.log1p(-jnp.exp(share)))


def f_tail(f: Array, numerator_df: Array, denominator_df: Array) -> Array:
    """P(F > f), elementwise."""
    edge = (f <= 0) | (f == jnp.inf)
    z = jnp.log(jnp.where(edge, 1, f))
    tail = jnp.exp(_log_tail(z, numerator_df / 2, denominator_df / 2))
    return jnp.where(edge, (f <= 0).astype(f.dtype), tail)


def normal_quantile(level: Array) -> Array:
    """The z with P(|Z| < z) = level; below 0, minus that of −level."""
    return 2**0.5 * lax.erf_inv(level)


@jax.custom_jvp
def t_quantile(level: Array, df: Array) -> Array:
    """The t with P(|T| ≤ t) = level, elementwise."""

    def newton(_: Array, z: Array) -> Array:
        miss, slope = jax.jvp(lambda z: _miss(z, level, df), (z,), (jnp.ones_like(z),))
        return z - miss / slope

    # The log tail is concave, so Newton's method converges from any start.
    start = 2 * jnp.log(normal_quantile(level)) + jnp.zeros_like(df)
    return jnp.exp(_jax.fori_loop(0, 8, newton, start) / 2)


def _miss(z: Array, level: Array, df: Array) -> Array:
    return _log_tail(z, jnp.full_like(df, 0.5), df / 2) - jnp.log1p(-level)


@t_quantile.defjvp
@_jax.usual_settings()
def _t_quantile_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    t = t_quantile(*primals)
    z = 2 * jnp.log(t)
    _, slope = jax.jvp(lambda z: _miss(z, *primals), (z,), (jnp.ones_like(z),))
    _, moved = jax.jvp(lambda *given: _miss(z, *given), primals, tangents)
    return t, -moved * t / (2 * slope)


def stirling_remainder(z: Array) -> Array:
    """log z! − z·log z + z for z ≥ 0, in which nothing large cancels."""
    small, positive = z < 10, jnp.where(z > 0, z, 1)
    low = jnp.where(small, positive, 1)
    high = jnp.where(small, low + 10, z)
    series: Any = np.array([-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12])
    remainder = (
        jnp.log(2 * np.pi * high) / 2 + reduce(lambda a, c: a / high**2 + c, series.tolist()) / high
    )
    # Below 10, z! is (z + 10)! over ten factors.
    factors = reduce(jnp.multiply, [(low + k) / high for k in range(1, 11)])
    shift = low * (jnp.log(high) - jnp.log(low)) - 10 - jnp.log(factors)
    return jnp.where(z > 0, remainder + jnp.where(small, shift, 0), 0)
