import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg import FitWarning, Select, fit_polynomial, reference

DEGREES = [3, 0, 5, 2, 1]


@pytest.fixture
def data(rng):
    x = rng.uniform(-1, 3, 40)
    return x, 1 - x + 2 * x**2 + rng.normal(size=40), rng.uniform(0.5, 2, 40)


def powers(x, degree):
    return x[:, None] ** np.arange(degree + 1)


def brute_force(x, y, w, degree, criterion, ridge=0.0, intercept=True):
    design, n = powers(x, degree)[:, 1 - intercept :], len(x)
    penalty = ridge * np.diag(np.arange(1 - intercept, degree + 1) > 0)

    def operator(w):
        return design @ np.linalg.solve(design.T * w @ design + penalty, design.T * w)

    if criterion == "loocv":
        errors = [y[i] - operator(w * (np.arange(n) != i))[i] @ y for i in range(n)]
        return np.average(np.square(errors), weights=w)
    variance, trace = np.average((y - operator(w) @ y) ** 2, weights=w), np.trace(operator(w))
    if criterion == "gcv":
        return variance / (1 - trace / n) ** 2
    return np.log(variance) + 1 + 2 * (trace + 1) / (n - trace - 2)


@pytest.mark.parametrize("criterion", ["loocv", "gcv", "aicc"])
def test_scores_against_brute_force(data, criterion):
    x, y, w = data
    fit = fit_polynomial(x, y, Select(DEGREES, criterion), weights=w)
    expected = [brute_force(*data, degree, criterion) for degree in DEGREES]
    assert_allclose(fit.selection.scores, expected, rtol=1e-8)
    assert fit.selection.best == DEGREES[np.argmin(expected)]
    design = powers(x, fit.selection.best)
    assert_allclose(fit.theta, reference.fit_linear(design[:, 1:], y, weights=w))
    assert_allclose(fit.predict(x), design @ fit.theta)


@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_acts_on_raw_powers(data, intercept):
    x, y, w = data
    options = {"ridge": 4.0, "intercept": intercept}
    fit = fit_polynomial(x, y, Select([1, 2]), weights=w, **options)
    assert_allclose(
        fit.selection.scores, [brute_force(*data, d, "loocv", **options) for d in (1, 2)]
    )
    assert_allclose(fit.theta, reference.fit_linear(powers(x, 2)[:, 1:], y, weights=w, **options))


def test_series_share_one_degree(data):
    x, y, w = data
    Y = np.c_[y, np.where(w > 0.8, 100 * y + x, np.nan), np.full(40, np.nan)]
    with pytest.warns(FitWarning, match="NO_DATA in 1 of 3"):
        fit = fit_polynomial(x, Y, Select([1, 2]), weights=w, missing="drop")
    rows = w > 0.8
    own = [data, (x[rows], Y[rows, 1], w[rows])]
    scores = [[brute_force(*series, d, "loocv") for d in (1, 2)] for series in own]
    assert_allclose(fit.selection.scores, np.sqrt(np.prod(scores, axis=0)))
    assert_allclose(fit.theta[:, 1], fit_polynomial(*own[1][:2], 2, weights=w[rows]).theta)


@pytest.mark.slow
def test_exact_data_gets_the_lowest_degree_that_fits(data):
    x = data[0]
    assert fit_polynomial(x, 1 + x**2, "auto").selection.best == 2


@pytest.mark.slow
def test_degrees_that_interpolate_are_not_chosen():
    x, y = np.arange(5.0), np.array([0.1, 1, 3.9, 9.2, 16])
    assert_allclose(fit_polynomial(x, y, 4).predict(x), y)
    scores = fit_polynomial(x, y, Select([2, 4, 1, 5, 0])).selection.scores
    assert np.isinf(scores).tolist() == [False, True, False, True, False]


def test_best_at_the_end_warns(data):
    with pytest.warns(FitWarning, match="largest candidate"):
        fit_polynomial(*data[:2], Select([0, 1, 2]))


def test_degree_zero_is_the_mean(data):
    x, y, _ = data
    fit = fit_polynomial(x, y, 0)
    assert_allclose(fit.predict([0, 9]), y.mean())
    assert_allclose(fit.summary().stderr, [y.std(ddof=1) / 40**0.5])


def test_too_few_distinct_points():
    x = np.repeat([1.0, 2, 4], 5)
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        fit = fit_polynomial(x, x**2, 5)
    assert fit.rank == 3
    assert_allclose(fit.predict(x), x**2)


def test_dates():
    i = np.arange(30)
    days = np.datetime64("2024-03-01") + i.astype("m8[D]")
    fit = fit_polynomial(days, (i - 7.0) ** 2, 2)
    assert_allclose(fit.predict(days), (i - 7) ** 2, atol=1e-10)
    root = days[7].astype("datetime64[s]").astype(float)
    assert_allclose(fit.theta * 86400**2, [root**2, -2 * root, 1], rtol=1e-12)
    assert "x^2" in str(fit.summary())


@pytest.mark.parametrize("degree", [-1, 2.5, 1000, "best", None, Select([]), Select([1], "bic")])
def test_bad_degrees(data, degree):
    with pytest.raises((TypeError, ValueError), match=r"degree|criterion"):
        fit_polynomial(*data[:2], degree)
