"""No result depends on the units of y or of the weights, or on a value outside its window."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import (
    FitWarning,
    GradientDescent,
    Select,
    Status,
    costs,
    fit_linear,
    fit_linear_stream,
    fit_loess,
    fit_polynomial,
    reference,
)

RNG = np.random.default_rng(0)
X, NOISE, W = RNG.normal(size=(200, 6)), RNG.normal(size=200), RNG.uniform(0.5, 2, 200)
Y = np.sin(2 * X[:, 0]) + 0.3 * NOISE
DTYPES = [np.float32, np.float64]


# Each gives a fit's outputs, with the powers of y and of the weights that they scale by.
def of_linear(fit, x, w):
    s = fit.summary()
    band = fit.interval(x), fit.interval(x, kind="prediction", weights=w)
    return [
        *((a, 1, 0) for a in (fit.theta, fit.predict(x), fit.stderr(x), s.stderr, s.confint, band)),
        *((a, 0, 0) for a in (s.t, s.p, s.r2, s.adj_r2, s.f, s.f_p, s.df_resid, fit.status)),
        ((s.sigma, s.sigma_mle), 1, 0.5),
    ]


def linear(x, y, w, **options):
    return of_linear(fit_linear(x, y, weights=w, **options), x, w)


def stream(x, y, w):
    chunks = zip(*(np.split(a, [50, 120]) for a in (x, y, w)), strict=True)
    return of_linear(fit_linear_stream(chunks), x, w)


def polynomial(x, y, w):
    fit = fit_polynomial(x[:, 0], y, Select([5, 1, 12]), weights=w)
    return of_linear(fit, x[:, 0], w)


def loess(x, y, w, **options):
    fit, query = fit_loess(x[:, 0], y, weights=w, **options), x[:, 1]
    s, band = fit.summary(), fit.interval(query, kind="prediction", weights=w)
    local = fit.local(0.5)
    values = fit.predict(), fit.derivative(), fit.stderr(), band, local.theta, local.stderr(0.5)
    return [
        *((a, 1, 0) for a in values),
        *((a, 0, 0) for a in (s.df_resid, s.enp, fit.span, fit.robust_weights)),
        ((s.sigma, local.summary().sigma), 1, 0.5),
    ]


def loess_descent(x, y, w):
    fit = fit_loess(x[:, 0], y, weights=w, degree=1, solver=GradientDescent())
    return [(fit.predict(), 1, 0)]


CASES = {
    "linear": linear,
    "HC3": lambda *data: linear(*data, cov="HC3"),
    "descent": lambda *data: linear(*data, solver=GradientDescent(stop="cost", reduction="sum")),
    "stream": stream,
    "polynomial": polynomial,
    "robust": lambda *data: loess(*data, robust_iters=2),
    "selected": lambda *data: loess(*data, span=Select([0.05, 0.3, 1.0])),
    "loess descent": loess_descent,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
@given(st.floats(-1, 1), st.floats(-1, 1))
def test_powers_of_two_scale_every_output_exactly(case, dtype, of_y, of_w):
    x, y, w = (a.astype(dtype) for a in (X, Y, W))
    most = np.finfo(dtype).maxexp * 7 // 8
    b = round(of_w * most)
    a = round(np.clip(of_y * most, -most - b / 2, most - b / 2))  # so that sigma is in range
    plain, scaled = CASES[case](x, y, w), CASES[case](x, np.ldexp(y, a), np.ldexp(w, b))
    for (expected, by_y, by_w), (found, *_) in zip(plain, scaled, strict=True):
        found = np.ldexp(np.asarray(found, float), -by_y * a) / 2 ** (by_w * b)
        # An odd power of the weights has a root that is rounded.
        rounding = 8 * np.finfo(dtype).eps * np.abs(expected).max() * (b % 2)
        assert_allclose(found, expected, rtol=0, atol=rounding)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("unit", [1e-19, 1e-30, 1e25])
def test_noise_stays_noise_in_any_units(convert, unit):
    plain = fit_linear(X, NOISE).summary()
    s = fit_linear(convert(np.float32(X)), convert(np.float32(NOISE * unit))).summary()
    assert_allclose(s.p, plain.p, rtol=1e-4)
    assert_allclose(float(s.sigma) / unit, plain.sigma, rtol=1e-5)
    assert_allclose(s.log_likelihood, plain.log_likelihood - 200 * np.log(unit), rtol=1e-5)


def test_traced_fits_are_scaled_too():
    def p(y, w):
        return fit_linear(X, y, weights=w).summary().p

    found = jax.jit(jax.vmap(p))(np.outer([1e-25, 1e25], NOISE), np.outer([1e30, 1e-30], W))
    assert_allclose(found, [p(NOISE, W)] * 2, rtol=1e-4)
    gradient = jax.jit(jax.grad(lambda y: fit_linear(X, y).intercept))
    for y in (1e-25 * NOISE, 0 * NOISE, 1e25 * NOISE):
        assert_allclose(gradient(y), np.linalg.pinv(np.c_[np.ones(200), X])[0], atol=1e-8)


@pytest.mark.parametrize("fit", [fit_linear, fit_loess])
def test_each_series_has_its_own_scale(fit):
    units, weights = np.array([1e-200, 1, 1e200]), np.outer(W, [1e100, 1e-300, 1e-100])
    found = fit(X[:, 0], np.outer(Y, units), weights=weights).stderr(X[:, 1]) / units
    assert_allclose(found.T, [fit(X[:, 0], Y, weights=W).stderr(X[:, 1])] * 3, rtol=1e-10)


@pytest.mark.parametrize("weight", [np.float32(1e20), np.float32(3e38), np.float32(1e-30), 1e-60])
def test_equal_weights_of_any_size_change_no_band(weight):
    x, y = np.float32(X[:, 0]), np.float32(Y)
    found = fit_loess(x, y, weights=np.full(200, weight)).stderr()
    assert_allclose(found, fit_loess(x, y).stderr(), rtol=1e-4)


def test_a_ridge_keeps_its_meaning_beside_scaled_weights():
    weights = np.c_[W * 1e200, W * 3e200]
    found = fit_linear(X, np.c_[Y, Y], weights=weights, ridge=3e201).theta.T
    assert_allclose(found, [reference.fit_linear(X, Y, weights=W, ridge=r) for r in (30, 10)])


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_a_stream_whose_chunks_differ_in_scale(order):
    units, weights = (
        np.repeat([0, 1e-200, 3e-190, 1e-180], 50),
        W * np.repeat([1, 1, 7e30, 1e9], 50),
    )
    weights[:50] = 1
    chunks = list(zip(*(np.split(a, 4) for a in (X, Y * units, weights)), strict=True))
    chunks[0] = chunks[0][:2]
    found, whole = fit_linear_stream(chunks[order]), fit_linear(X, Y * units, weights=weights)
    for name in ("theta", "stderr", "sigma", "aic"):
        assert_allclose(*(getattr(fit.summary(), name) for fit in (found, whole)), rtol=1e-9)


@pytest.mark.parametrize("gap", ["weight", "x"])
def test_a_deleted_row_has_no_say_in_the_scale(gap):
    x, y, w = X.copy(), Y * 1e-200, W.copy()
    y[0] = 1e200
    (w if gap == "weight" else x)[0] = 0 if gap == "weight" else np.nan
    found = fit_linear(x, y, weights=w, missing="drop").summary().p
    assert_allclose(found, fit_linear(X[1:], Y[1:], weights=W[1:]).summary().p)


def test_squares_scale_too_while_they_are_in_range():
    unit, solver = 2.0**400, GradientDescent(reduction="sum")
    plain, scaled = (
        fit_polynomial(X[:, 0], Y * u, Select([1, 3]), weights=W * v, solver=solver)
        for u, v in ((1, 1), (unit, 8))
    )
    assert_array_equal(scaled.selection.scores, plain.selection.scores * unit**2)
    assert_array_equal(scaled.summary().covariance, plain.summary().covariance * unit**2)
    assert_array_equal(scaled.history, plain.history * unit**2 * 8)
    assert_array_equal(scaled.path, plain.path * unit)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_what_the_dtype_cannot_hold_is_nan_with_a_warning(unit):
    fit = fit_polynomial(X[:, 0], Y * unit, Select([1, 3]), solver=GradientDescent())
    summary = fit.summary()
    for read in (lambda: summary.covariance, lambda: fit.history, lambda: fit.selection.scores):
        with pytest.warns(FitWarning, match="beyond the range of float64"):
            assert np.isnan(read()).all()
    with pytest.warns(FitWarning, match="theta"):
        steep = fit_linear(X[:, 0] / unit, Y * unit)
    assert np.isnan(steep.theta).tolist() == [False, True]
    assert_allclose(steep.predict(1 / unit) / unit, fit_linear(X[:, 0], Y).predict(1))
    with pytest.warns(FitWarning, match="sigma"):
        assert np.isnan(fit_loess(X[:, 0], Y * unit, weights=W * unit**1.5).summary().sigma)


def test_costs_hold_in_any_units():
    theta, unit = np.arange(7.0), 1e-200
    found = costs.gaussian_nll(theta * unit, unit, X, Y * unit)
    assert_allclose(found, costs.gaussian_nll(theta, 1, X, Y) + 200 * np.log(unit))
    assert_allclose(
        costs.squared_error(theta, X, Y, W * 1e307), costs.squared_error(theta, X, Y, W)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_fill_value_stays_in_its_windows(dtype, convert):
    x = np.arange(200, dtype=dtype)
    y = np.where(x == 10, 9.96921e36, 0).astype(dtype)
    assert_array_equal(fit_loess(convert(x), convert(y), span=0.1).predict()[50:], 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [200, 6000])
@given(
    st.sampled_from([0, 1e-9, 1, 1e6]),
    st.sampled_from([0, 1e3]),
    st.sampled_from([(0, 1), (-9999, 1), (9.96921e36, 1), (-3e38, 1), (1e20, 1e-20), (5, 1e20)]),
    st.sampled_from([0.005, 0.3, 0.7]),
)
def test_a_value_outside_a_window_does_not_change_its_fit(dtype, rows, unit, level, other, share):
    x = np.linspace(0, 1, rows, dtype=dtype)
    y, far = (unit * (level + np.sin(40 * x))).astype(dtype), x[x > share + 0.1]
    spoilt, weights = np.where(x < share, other[0], y), np.where(x < share, other[1], 1)
    found = fit_loess(x, spoilt.astype(dtype), weights=weights, span=0.1).predict(far)
    rounding = (1e-5 if dtype == np.float32 else 1e-12) * np.abs(y).max()
    assert_allclose(found, fit_loess(x, y, span=0.1).predict(far), rtol=0, atol=rounding)


def test_a_fill_value_does_not_loosen_a_local_descent():
    x = np.arange(200.0)
    y, far = np.where(x == 10, 9.96921e36, np.sin(x / 9)), x[50:]
    found = fit_loess(x, y, span=0.1, solver=GradientDescent()).predict(far)
    assert_allclose(found, reference.loess(x, y, far, span=0.1), atol=1e-9)


def test_a_fill_value_under_traced_weights():
    x = np.arange(200.0)
    y = np.where(x == 10, 9.96921e36, 0)
    found = jax.jit(lambda w: fit_loess(x, y, weights=w, span=0.1).predict())(W)
    assert_array_equal(found[50:], 0)


WARM_UP = optax.sgd(optax.linear_schedule(0, 0.5, 20))


@pytest.mark.parametrize(
    ("solver", "unit"),
    [
        (GradientDescent(stop="cost"), 1e-6),
        (GradientDescent(stop="cost", learning_rate=0.3, standardize=False), 1e-6),
        (GradientDescent(stop="cost", learning_rate=0.3, standardize=False), 1e200),
        (GradientDescent(stop="cost", optimizer=WARM_UP), 1),
        (GradientDescent(stop="cost", optimizer=WARM_UP, tol=1e-16), 1),
        (GradientDescent(optimizer=WARM_UP, standardize=False), 1e-100),
    ],
)
def test_stopping_on_the_cost_ends_at_the_minimum(solver, unit):
    fit = fit_linear(X, Y * unit, solver=solver)
    assert fit.status == Status.OK
    assert_allclose(fit.theta / unit, reference.fit_linear(X, Y), atol=1e-7)


@pytest.mark.parametrize("unit", [1e-100, 1e-6, 1e100])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_given_tolerance_is_in_the_costs_own_units(unit, reduction):
    tol = 1e-4 * unit**2
    solver = GradientDescent(1e-5, stop="cost", tol=tol, reduction=reduction)
    solver = solver if reduction == "sum" else GradientDescent(0.1, stop="cost", tol=tol)
    with warnings.catch_warnings(action="error"):
        changes = -np.diff(fit_linear(X, Y * unit, weights=100 * W, solver=solver).history)
    assert changes[-1] < tol <= changes[:-1].min()
