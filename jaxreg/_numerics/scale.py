"""Powers of two that keep squares in range. Multiplying by one rounds nothing."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Scaling(NamedTuple):
    """The caller's y and weights are the solvers', times two to these integer powers."""

    y: Any  # (series,)
    weights: Any  # (), or (series,) if each series has its own


def ldexp(values: Array, exponent: Any) -> Array:
    """values·2^exponent. Unlike `jnp.ldexp`, it is linear in values and compiles to little."""
    info = jnp.finfo(values.dtype)

    def power(exponent: Array) -> Array:
        biased = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
        bits = biased.astype(np.dtype(f"int{info.bits}")) << info.nmant
        return lax.bitcast_convert_type(bits, values.dtype)

    exponent = jnp.asarray(exponent)
    exponent = jnp.expand_dims(exponent, range(max(values.ndim - exponent.ndim, 0)))
    return values * power(exponent >> 1) * power(exponent - (exponent >> 1))


def exponent_of(values: Array) -> Array:
    """The e with 2^(e − 1) ≤ |value| < 2^e; 0 for zero."""
    return jnp.frexp(lax.stop_gradient(values))[1]
