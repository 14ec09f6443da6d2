"""The sum of traced length, against the same sum written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from jaxreg._numerics.loops import dynamic_sum, when

VALUES = jnp.linspace(0.1, 1, 6)


def looped(values, count):
    return dynamic_sum(lambda i: jnp.where(i < count, jnp.sin(values[i] * values[0]), 0), count)


def written_out(values, count):
    return jnp.sum(jnp.where(jnp.arange(6) < count, jnp.sin(values * values[0]), 0))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.jacfwd, jax.hessian])
def test_it_transforms_like_the_written_sum(transform):
    counts = jnp.array([0, 3, 6])
    found, expected = (
        jax.vmap(transform(f), (None, 0))(VALUES, counts) for f in (looped, written_out)
    )
    assert_allclose(found, expected, atol=1e-6)


def test_modes_nest_in_any_order(x64):
    check_grads(
        jax.jit(lambda values: looped(values, jnp.int32(4))), (np.linspace(0.1, 1, 6),), order=2
    )


def test_compensation_stops_float32_from_drifting():
    total = dynamic_sum(lambda _: jnp.float32(0.1), jnp.int32(10**6), compensated=True)
    assert total == pytest.approx(1e5, rel=1e-7)


def test_a_gate_that_no_member_opens_does_no_work():
    def endless():
        return jax.lax.while_loop(lambda x: x > 0, lambda x: x + 1, 1.0)

    gated = jax.jit(jax.vmap(lambda x: when(x < 0, endless, x)))
    assert_allclose(gated(VALUES), VALUES)
