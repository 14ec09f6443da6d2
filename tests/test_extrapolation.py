"""Results outside the range in which a series has data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import FitWarning, Status, fit_loess, fit_stl, reference

ROW_COUNT = 60
X = np.random.default_rng(0).permutation(np.arange(float(ROW_COUNT)))
Y = np.sin(X / 9) + np.cos(X**2) / 10
# The record is 20 to 42, so results reach 5.5 further.
IN_RECORD = (X >= 20) & (X <= 42)
IS_OUTSIDE = (X < 14.5) | (X > 47.5)
Y_PARTIAL = np.where(IN_RECORD, Y, np.nan)

METHODS = {
    "predict": lambda fit, query: fit.predict(query),
    "derivative": lambda fit, query: fit.derivative(query),
    "stderr": lambda fit, query: fit.stderr(query),
    "interval": lambda fit, query: fit.interval(query, kind="prediction", weights=1)[0],
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"y": Y_PARTIAL, "missing": "drop"},
        {"y": Y, "weights": IN_RECORD},
        {"y": Y_PARTIAL, "missing": "drop", "bandwidth": 8},
    ],
    ids=["missing", "zero_weight", "bandwidth"],
)
def test_loess_without_query_is_nan_outside_record(method, arguments):
    fit = fit_loess(X, **arguments)
    extrapolated = method(fit, X)
    assert np.isfinite(extrapolated).all()
    with pytest.warns(FitWarning, match=f"NO_DATA in {IS_OUTSIDE.sum()} of 60.*quarter"):
        actual = method(fit, None)
    assert_allclose(actual, np.where(IS_OUTSIDE, np.nan, extrapolated), rtol=1e-7)


def test_loess_record_is_per_series():
    fit = fit_loess(X, np.column_stack([Y, Y_PARTIAL]), missing="drop")
    expected = np.column_stack([0 * X, IS_OUTSIDE * Status.NO_DATA])
    assert_array_equal(fit.status_at(), expected)
    assert not fit.status_at(X).any()


def test_loess_with_covariates_is_nan_outside_record():
    fit = fit_loess(X, Y_PARTIAL, covariates=np.cos(X), degree=1, missing="drop")
    assert_array_equal(fit.status_at() == Status.NO_DATA, IS_OUTSIDE)
    for method in fit.coefficients, fit.coefficient_stderr, lambda: fit.predict(covariates=1.0):
        with pytest.warns(FitWarning, match="NO_DATA"):
            actual = method()
        assert_array_equal(np.isnan(actual).reshape(ROW_COUNT, -1).all(axis=1), IS_OUTSIDE)


def test_periodic_loess_fills_every_row():
    assert np.isfinite(fit_loess(X, Y_PARTIAL, period=60, missing="drop").predict()).all()


def test_traced_loess_has_finite_gradient_beside_nan_rows():
    def sum_predictions(x, y):
        predictions = fit_loess(x, y, missing="drop").predict()
        return jnp.nansum(predictions), predictions

    differentiate = jax.jit(jax.grad(sum_predictions, (0, 1), has_aux=True))
    gradients, predictions = differentiate(X, Y_PARTIAL)
    assert_array_equal(np.isnan(predictions), IS_OUTSIDE)
    assert np.isfinite(gradients).all()
    assert_allclose(gradients[1].sum(), np.sum(~IS_OUTSIDE), rtol=1e-4)


ROWS = np.arange(120)
# Values in rows 20 to 49 and 80 to 99.
SEASONAL_Y = np.where(
    ((ROWS >= 20) & (ROWS < 50)) | ((ROWS >= 80) & (ROWS < 100)),
    np.sin(ROWS * np.pi / 3) + np.cos(ROWS**2) / 10,
    np.nan,
)


def get_expected_nan_rows(period):
    is_outside = (20 - period > ROWS) | (99 + period < ROWS)
    return is_outside | ((49 + 2 * period < ROWS) & (80 - 2 * period > ROWS))


@pytest.mark.parametrize("periods", [[6], [6, 4]])
def test_stl_is_nan_far_from_data(periods):
    y = np.column_stack([SEASONAL_Y, np.cos(ROWS)])
    with pytest.warns(FitWarning, match="In 1 of 2 series.*one period outside"):
        actual = fit_stl(y, periods, missing="drop")
    assert_array_equal(actual.status, Status.OK)
    assert np.isfinite(actual.trend[:, 1]).all()
    assert_array_equal(np.isnan(actual.trend[:, 0]), get_expected_nan_rows(6))
    for index, period in enumerate(periods):
        assert_array_equal(np.isnan(actual.seasonal[:, 0, index]), get_expected_nan_rows(period))
    expected = reference.stl(SEASONAL_Y, periods)
    assert_allclose(actual.trend[:, 0], expected.trend, atol=1e-9)
    assert_allclose(actual.seasonal[:, 0], expected.seasonal, atol=1e-9)


@pytest.mark.slow
def test_traced_stl_has_finite_gradient_beside_nan_rows():
    def sum_trend(y):
        trend = fit_stl(y, 6, inner_iters=1, missing="drop").trend
        return jnp.nansum(trend), trend

    gradient, trend = jax.jit(jax.grad(sum_trend, has_aux=True))(SEASONAL_Y)
    assert_array_equal(np.isnan(trend), get_expected_nan_rows(6))
    assert_allclose(gradient.sum(), np.sum(~get_expected_nan_rows(6)), rtol=1e-3)
