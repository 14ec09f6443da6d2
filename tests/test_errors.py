"""Standard errors where leverage is near 1, where the data cannot tell, and of a local fit."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import FitWarning, Select, fit_linear, fit_linear_stream, fit_loess, fit_polynomial

RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(40, 2)), RNG.normal(size=40), RNG.uniform(0.5, 2, 40)
RAMP = 1 + np.arange(12) / 2 + RNG.normal(size=12)


def exactly(values):
    return np.vectorize(Fraction, [object])(np.asarray(values, float))


def exact_fit(design, y, w, ridge=0):
    """(XᵀWX + ridge)⁻¹·XᵀW, the residuals and the leverages, in rational arithmetic."""
    design, y, w = map(exactly, (design, y, w))
    terms = design.shape[1]
    gram = design.T * w @ design + exactly(ridge * np.diag(np.arange(terms) > 0))
    rows = np.c_[gram, design.T * w]
    for j in range(terms):
        rows[j] /= rows[j, j]
        rows -= np.outer(np.where(np.arange(terms) == j, 0, rows[:, j]), rows[j])
    operator = rows[:, terms:]
    return operator, y - design @ (operator @ y), np.sum(design * operator.T, axis=1)


def exact_errors(x, y, w, cov, ridge=0, query=None):
    design = np.c_[np.ones(len(y)), x]
    operator, residuals, leverage = exact_fit(design, y, w, ridge)
    operator = operator if query is None else exactly(np.c_[np.ones(len(query)), query]) @ operator
    power, factor = {"HC2": 1, "HC3": 2}.get(cov, 0), len(y) / (len(y) - design.shape[1])
    variances = operator**2 @ (residuals**2 / (1 - leverage) ** power)
    return np.sqrt(variances.astype(float) * (factor if cov == "HC1" else 1))


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3"])
@pytest.mark.parametrize(
    ("dtype", "far", "rtol"),
    [(float, 99, 1e-12), (float, 999999, 1e-9), (float, 1e10, 1e-5), ("f4", 9999, 1e-3)],
)
def test_leverage_near_one(cov, dtype, far, rtol):
    x, y = np.r_[0:11, far].astype(dtype), RAMP.astype(dtype)
    fit = fit_linear(x, y, cov=cov)
    assert_allclose(fit.summary().stderr, exact_errors(x, y, np.ones(12), cov), rtol=rtol)
    assert_allclose(fit.stderr([20.0]), exact_errors(x, y, np.ones(12), cov, 0, [20]), rtol=rtol)


@pytest.mark.parametrize("ridge", [0, 3.0])
def test_several_such_rows_with_weights_series_and_a_ridge(ridge):
    x, table = X.copy(), np.c_[Y, Y**2]
    x[3, 0], x[30, 1] = 1e7, -1e6
    found = fit_linear(x, table, weights=W, ridge=ridge, cov="HC3").summary().stderr
    assert_allclose(found.T, [exact_errors(x, y, W, "HC3", ridge) for y in table.T], rtol=1e-7)


def test_such_a_row_among_very_many(rng):
    x, y = rng.normal(size=(2, 300_000))
    x[123_456] = 1e10
    others = np.arange(len(x)) != 123_456
    fit = fit_linear(x, y, cov="HC3")
    moved = fit.coef - fit_linear(x[others], y[others]).coef  # HC3 is the jackknife's sum
    assert_allclose(fit.summary().stderr[1], np.abs(moved), rtol=1e-6)


def test_such_a_row_has_a_gradient(x64):
    x = np.r_[0:11, 999999.0]
    found = jax.jit(jax.grad(lambda y: fit_linear(x, y, cov="HC3").summary().stderr[1]))(RAMP)
    errors = [exact_errors(x, RAMP + h * np.eye(12)[2], np.ones(12), "HC3")[1] for h in (1e-5, 0)]
    assert found[2] == pytest.approx((errors[0] - errors[1]) / 1e-5, rel=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_row_with_its_own_column_says_nothing_of_its_variance(dtype):
    x, y = np.c_[X, np.arange(40) == 0].astype(dtype), Y.astype(dtype)
    with pytest.warns(FitWarning, match="leverage of 1"):
        fit = fit_linear(x, y, cov="HC3")
    others = exact_errors(x[1:, :2], y[1:], np.ones(39), "HC3")
    assert_allclose(fit.summary().stderr, [*others, np.nan], rtol=1e-4)
    assert_array_equal(np.isnan(fit.stderr(x)), x[:, 2])


@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 1e8), (np.float64, 1e37)])
def test_a_leverage_that_the_dtype_cannot_tell_from_one(dtype, far):
    with pytest.warns(FitWarning, match="leverage of 1"):
        fit = fit_linear(np.r_[0:11, far].astype(dtype), RAMP.astype(dtype), cov="HC3")
    assert np.isnan(fit.summary().stderr).all()


def test_leave_one_out_scores_at_a_leverage_near_one():
    x = np.r_[0:11, 999999.0]
    y = RAMP + (x > 11) * x / 2
    fit = fit_polynomial(x, y, Select([0, 1]))
    fits = [exact_fit(x[:, None] ** np.arange(d + 1), y, np.ones(12)) for d in (0, 1)]
    expected = [float(np.mean((r / (1 - h)) ** 2)) for _, r, h in fits]
    assert_allclose(fit.selection.scores, expected, rtol=1e-7)
    assert fit.selection.best == 1


def deficient(*data, fit=fit_linear, **options):
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        return fit(*data, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("way", ["classic", "HC3", "stream"])
def test_an_unseen_dummy_has_no_error(dtype, way):
    x, y = np.c_[X, np.zeros(40)].astype(dtype), Y.astype(dtype)
    cov = "classic" if way == "stream" else way
    fit = (
        deficient([(x, y)], fit=fit_linear_stream) if way == "stream" else deficient(x, y, cov=cov)
    )
    s, plain = fit.summary(), fit_linear(X, Y, cov=cov)
    assert_allclose(s.stderr, [*plain.summary().stderr, np.nan], rtol=1e-4)
    assert np.isnan([s.t[3], s.p[3], *np.array(s.confint)[:, 3], *s.covariance[3]]).all()
    assert_allclose(s.covariance[:3, :3], plain.summary().covariance, atol=1e-6)
    query = np.array([[1, 2, 0], [1, 2, 1], [1, 2, 1e-9]])
    assert_allclose(fit.stderr(query), [plain.stderr([1, 2]), np.nan, np.nan], rtol=1e-4)
    assert np.isnan(fit.interval(query[1], kind="prediction")).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shift", [0, 0.1, 1000])
def test_dependent_columns_keep_the_errors_that_the_data_can_tell(dtype, shift):
    group = np.arange(40) % 3 == 0
    x = (np.c_[X[:, 0], group, ~group, np.full(40, 0.7)] + shift).astype(dtype)
    fit, plain = deficient(x, Y.astype(dtype), weights=W), fit_linear(x[:, :2], Y, weights=W)
    expected = [np.nan, plain.summary().stderr[1], np.nan, np.nan, np.nan]
    assert_allclose(fit.summary().stderr, expected, rtol=1e-3)
    assert_allclose(fit.stderr(x), plain.stderr(x[:, :2]), rtol=1e-3)
    assert np.isnan(fit.stderr(x[0] + np.eye(4, dtype=dtype)[1:])).all()


def test_a_polynomial_on_too_few_points_has_errors_only_at_them():
    x = np.tile([1.0, 2, 4, 5], 10)
    errors = deficient(x, Y, 5, fit=fit_polynomial).stderr([1, 2, 3, 4])
    assert_array_equal(np.isnan(errors), [False, False, True, False])


def test_a_ridge_does_not_make_an_unseen_dummy_known():
    stderr = fit_linear(np.c_[X, np.zeros(40)], Y, ridge=1.0).summary().stderr
    assert_allclose(stderr, [*fit_linear(X, Y, ridge=1.0).summary().stderr, np.nan])


def test_a_constant_column_in_a_float32_trace():
    x = np.c_[X[:, 0], np.full(40, 0.1)]
    found = jax.jit(lambda y: fit_linear(x, y).stderr(x))(Y)
    assert_allclose(found, fit_linear(X[:, 0], Y).stderr(X[:, 0]), rtol=1e-4)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (X[:, 0], Y, {"degree": 1}),
        (X[:, 0], Y, {"bandwidth": 0.5, "weights": W}),
        (X[:, 0], np.c_[Y, W], {"robust_iters": 2}),
        (X[:, 0], np.c_[Y, np.where(W > 1.7, np.nan, W)], {"missing": "drop"}),
        (X, np.c_[Y, W], {"degree": 1}),
    ],
    ids=["line", "weights", "robust series", "gaps", "surface"],
)
def test_a_local_fit_has_the_loesss_own_errors(x, y, options):
    fit, point = fit_loess(x, y, **options), x[3] + 0.1
    local, whole = fit.local(point), fit.summary()
    assert_allclose(local.stderr(point), fit.stderr(point), rtol=1e-10)
    for kind in ("confidence", "prediction"):
        band = {"kind": kind, "weights": 2.0}
        assert_allclose(local.interval(point, **band), fit.interval(point, **band), rtol=1e-10)
    s = local.summary()
    assert_allclose([s.sigma, s.df_resid], [whole.sigma, whole.df_resid])
    assert np.isnan([s.f, s.aic, s.log_likelihood]).all()
    assert "AIC" not in str(s)
    if options.get("degree") == 1:
        assert_allclose(s.stderr[1:].T.ravel(), fit.stderr(point, 1).ravel(), rtol=1e-10)


def test_a_dropped_local_term_has_no_error():
    fit = fit_loess(np.arange(40) % 4, Y, span=0.2, degree=1)
    local = deficient(1.0, fit=fit.local)
    with pytest.warns(FitWarning):
        assert_allclose(local.summary().stderr, [fit.stderr(1.0), np.nan])
