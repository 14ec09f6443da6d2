"""A user's loss that is constant on a region around its minimum."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxreg import FitWarning, GradientDescent, Status, fit_linear, fit_loess

X = np.sort(np.random.default_rng(0).normal(size=40))
NOISE = np.sin(np.arange(40)[:, None] ** 2 + np.arange(4))
# The first four series have a flat minimum, and the others a single one.
EXPECTED_STATUS = np.repeat([Status.MAX_STEPS, Status.OK], 4)
SOLVERS = {"newton": None, "descent": GradientDescent(max_steps=500)}


def squared_hinge(eta, y):
    return jnp.maximum(0, 1 - eta * y) ** 2


def epsilon_insensitive(eta, y):
    return jnp.maximum(0, jnp.abs(eta - y) - 1) ** 2


LABELS = np.sign(np.hstack([X[:, None] - [-0.5, -0.2, 0.1, 0.4], NOISE + 0.1]))
VALUES = X[:, None] + np.hstack([0.99 * NOISE, 3 * NOISE])


@pytest.mark.parametrize(
    ("loss", "y", "solver"),
    [
        (squared_hinge, LABELS, "newton"),
        (squared_hinge, LABELS.astype(np.float32), "newton"),
        (squared_hinge, LABELS, "descent"),
        (epsilon_insensitive, VALUES, "newton"),
    ],
)
def test_linear_flat_minimum_ends_with_max_steps(loss, y, solver):
    with pytest.warns(FitWarning, match="MAX_STEPS in 4 of 8"):
        fit = fit_linear(X.astype(y.dtype), y, loss=loss, solver=SOLVERS[solver])
    assert_array_equal(fit.status, EXPECTED_STATUS)
    assert_array_equal(np.isnan(fit.stderr(0.0)), EXPECTED_STATUS != Status.OK)


@pytest.mark.parametrize("solver", ["newton", pytest.param("descent", marks=pytest.mark.slow)])
def test_local_flat_minimum_ends_with_max_steps(solver):
    fit = fit_loess(X, LABELS, degree=1, loss=squared_hinge, solver=SOLVERS[solver])
    assert_array_equal(fit.status_at(0.0), EXPECTED_STATUS)
    with pytest.warns(FitWarning, match="MAX_STEPS"):
        assert_array_equal(np.isnan(fit.stderr(0.0)), EXPECTED_STATUS != Status.OK)


def test_exact_fit_of_a_strictly_convex_loss_is_ok():
    y = 1 + X[:, None] * np.arange(8)
    fit = fit_linear(X, y, loss=lambda eta, y: jnp.sqrt(1 + (eta - y) ** 2))
    assert_array_equal(fit.status, Status.OK)
