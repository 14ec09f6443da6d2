"""Double-double arithmetic: a number as the unevaluated sum of two floats."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._numerics.arrays import dot


class Pair(NamedTuple):
    high: Any  # a JAX array, or a NumPy one on its way to the device
    low: Any  # the same; None only for data that `split` found exact

    @classmethod
    def of(cls, values: Array) -> Pair:
        return cls(values, jnp.zeros_like(values))

    def times(self, exact: Array | float) -> Pair:
        """The product with plus or minus a power of two."""
        return Pair(self.high * exact, self.low * exact)


def two_sum(a: Array, b: Array) -> Pair:
    """a + b, and what rounding it lost."""
    # The barrier keeps XLA from folding a constant operand through the differences.
    a, b = lax.optimization_barrier((a, b))
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


def add(a: Pair, b: Pair) -> Pair:
    total = two_sum(a.high, b.high)
    return two_sum(total.high, total.low + (a.low + b.low))


def _halves(values: Array) -> tuple[Array, Array]:
    info = jnp.finfo(values.dtype)
    leading = lax.reduce_precision(values, info.nexp, (info.nmant - 1) // 2)
    return leading, values - leading


def multiply(a: Pair, b: Pair) -> Pair:
    # Only exact products are summed, so a fused multiply-add changes nothing.
    (a1, a2), (b1, b2) = _halves(a.high), _halves(b.high)
    total = two_sum(a1 * b1, a1 * b2 + a2 * b1)
    return two_sum(total.high, total.low + a2 * b2 + (a.high * b.low + a.low * b.high))


def power_of_two_above(values: Array) -> Array:
    """The least power of two above each magnitude; 1 for 0."""
    return jnp.ldexp(jnp.ones_like(values), jnp.frexp(values)[1])


def matmul(a: Pair, b: Pair) -> Pair:
    """(m, k) @ (k, n), with about 20 more bits than float64 gives.

    The leading bits of a's rows and b's columns are cut on grids so coarse that their product
    is exact in any order of summation; only the small remainder is rounded.
    """
    bits = (jnp.finfo(a.high.dtype).nmant - a.high.shape[1].bit_length()) // 2

    # Move b's row sizes into a, so that the grids follow the size of the products.
    sizes = jnp.max(jnp.abs(b.high), axis=1)
    balance = power_of_two_above(sizes)
    a, b = a.times(jnp.where(sizes > 0, balance, 0)), b.times(1 / balance[:, None])

    def cut(values: Pair, axis: int) -> tuple[Array, Array]:
        largest = jnp.max(jnp.abs(values.high), axis=axis, keepdims=True)
        grid = power_of_two_above(largest) * 2.0**-bits
        leading = jnp.round(values.high / grid) * grid
        return leading, (values.high - leading) + values.low

    (a1, a2), (b1, b2) = cut(a, 1), cut(b, 0)
    return two_sum(dot(a1, b1), dot(a1, b2) + dot(a2, b.high))
