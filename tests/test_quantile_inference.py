"""The standard errors of quantile fits, and their minimum in float32."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxreg import FitWarning, Status, fit_linear, fit_loess, losses

X = np.linspace(0, 1, 250)
QUERY = [0.05, 0.3, 0.5, 0.7, 0.95]


@pytest.mark.parametrize(("tau", "expected"), [(0.5, 0), (0.25, -0.67449), (0.9, 1.28155)])
def test_local_intervals_have_nominal_coverage(rng, tau, expected):
    y = rng.normal(size=(250, 300))
    lower, upper = fit_loess(X, y, span=0.5, loss=losses.Quantile(tau)).interval(QUERY)
    assert 0.93 < np.mean((lower < expected) & (expected < upper)) < 0.975


def test_local_stderr_is_nan_with_too_few_rows_beyond_the_quantile(rng):
    fit = fit_loess(X, rng.normal(size=250), span=0.5, loss=losses.Quantile([0.01, 0.5, 0.99]))
    with pytest.warns(FitWarning, match="10 of 15 local fits: too few rows"):
        stderr = fit.stderr(QUERY)
    assert_array_equal(np.isnan(stderr), [[True, False, True]] * 5)
    assert np.isfinite(fit.predict(QUERY)).all()


@pytest.mark.filterwarnings("ignore:.*NaN:jaxreg.FitWarning")
def test_linear_stderr_is_nan_with_too_few_rows_beyond_the_quantile(rng):
    fit = fit_linear(X, rng.normal(size=250), loss=losses.Quantile([0.02, 0.1, 0.99]))
    assert_array_equal(np.isnan(fit.stderr(0.5)), [True, False, True])


def test_float32_status_ok_means_the_minimum(rng):
    trial_count = 30_000
    x = np.float32(rng.normal(size=(trial_count, 6, 3)) ** 3)
    weights = np.float32(np.exp(3 * rng.normal(size=(trial_count, 6))))
    y = np.float32(rng.normal(size=(trial_count, 6)))
    y[:, 0] = rng.choice([1, 1e3, 1e9], trial_count)
    tau = np.float32(rng.choice([0.001, 0.1, 0.99], trial_count))
    design = np.concatenate([np.ones((trial_count, 6, 1)), x], axis=2)

    def compute_cost(theta):
        residuals = y - np.matvec(design, theta)
        return np.sum(weights * residuals * (tau.astype(float)[:, None] - (residuals < 0)), axis=1)

    def fit_trial(x, y, weights, tau):
        fit = fit_linear(x, y, weights=weights, loss=losses.Quantile(tau))
        return {"theta": fit.theta, "status": fit.status}

    actual = jax.device_get(jax.jit(jax.vmap(fit_trial))(x, y, weights, tau))
    bases = itertools.combinations(range(6), 4)
    vertices = [np.linalg.solve(design[:, rows], y[:, rows, None])[..., 0] for rows in bases]
    costs = np.array([compute_cost(theta) for theta in vertices])
    expected = np.array(vertices)[costs.argmin(axis=0), np.arange(trial_count)]
    sizes = np.abs(y) + np.matvec(np.abs(design), np.abs(expected))
    rounding = 16 * np.finfo(np.float32).eps * np.sum(weights * sizes, axis=1)
    is_ok = actual["status"] == Status.OK
    excess = compute_cost(actual["theta"]) - costs.min(axis=0)
    assert is_ok.mean() > 0.99
    assert np.all((excess <= 1e-4 * costs.min(axis=0) + rounding)[is_ok])
