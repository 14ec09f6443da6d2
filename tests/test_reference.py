import ast
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from outside import REFERENCE, load_case, loess_options, needs_reference, r_cases

from jaxreg import reference


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2))
    return X, np.sin(X[:, 0]) + X[:, 1] + 0.2 * rng.normal(size=40), rng.uniform(0.5, 2, 40)


def assert_matches_r(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-8 * np.abs(expected).max())


def assert_derivatives(cost, gradient, hessian, point):
    def differences(f):
        steps = 1e-5 * np.eye(len(point))
        return np.array([(f(point + step) - f(point - step)) / 2e-5 for step in steps])

    assert_allclose(gradient(point), differences(cost), rtol=1e-7)
    assert_allclose(hessian(point), differences(gradient), rtol=1e-7)


def test_imports_only_numpy_and_the_standard_library():
    files = Path(reference.__file__).parent.glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)]
    allowed = {"collections", "dataclasses", "functools", "itertools", "math", "numpy", "typing"}
    assert {
        name.split(".")[0] for name in names if not name.startswith("jaxreg.reference.")
    } <= allowed


def test_costs_by_hand():
    # The residuals are 0, 1 and -2.
    theta, x, y, w = [1, 2], [0, 1, 2], [1, 2, 7], [1, 2, 3]
    assert reference.squared_error(theta, x, y) == pytest.approx(5 / 6)
    assert reference.squared_error(theta, x, y, w, ridge=0.5) == pytest.approx(16 / 12)
    assert reference.squared_error(theta, x, y, w, ridge=0.5, reduction="sum") == 8
    assert reference.squared_error([2], x, y, intercept=False, ridge=1, reduction="sum") == 7
    nll = 1.5 * np.log(8 * np.pi) - np.log(6) / 2 + 14 / 8
    assert reference.gaussian_nll(theta, 2.0, x, y, w) == pytest.approx(nll)
    assert reference.gaussian_nll(theta, 2.0, [*x, 3], [*y, np.nan], [*w, 0]) == pytest.approx(nll)
    local = reference.local_squared_error(theta, x, y, 1.0, 2.0, reduction="sum")
    assert local == pytest.approx((1 + 4 * np.exp(-1 / 8)) / 2)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("intercept", [True, False])
def test_squared_error_derivatives(data, intercept, reduction):
    options = {"intercept": intercept, "ridge": 0.7, "reduction": reduction}
    assert_derivatives(
        lambda theta: reference.squared_error(theta, *data, **options),
        lambda theta: reference.squared_error_gradient(theta, *data, **options),
        lambda theta: reference.squared_error_hessian(theta, *data, **options),
        np.array([0.3, -1.0, 2.0])[: 2 + intercept],
    )


def test_gaussian_nll_derivatives(data):
    assert_derivatives(
        lambda v: reference.gaussian_nll(v[:-1], v[-1], *data),
        lambda v: reference.gaussian_nll_gradient(v[:-1], v[-1], *data),
        lambda v: reference.gaussian_nll_hessian(v[:-1], v[-1], *data),
        np.array([0.3, -1.0, 2.0, 1.5]),
    )


@pytest.mark.parametrize("kernel", ["gaussian", "tricube"])
def test_local_squared_error_derivatives(data, kernel):
    args = (*data[:2], [0.2, -0.1], [1.0, 2.0])
    assert_derivatives(
        lambda theta: reference.local_squared_error(theta, *args, kernel=kernel),
        lambda theta: reference.local_squared_error_gradient(theta, *args, kernel=kernel),
        lambda theta: reference.local_squared_error_hessian(theta, *args, kernel=kernel),
        np.array([0.3, -1.0, 2.0]),
    )


@pytest.mark.parametrize("name", r_cases("lm_"))
def test_fit_linear_matches_r(name):
    case = load_case(name)
    X, y, w, intercept = case["X"], case["Y"], case["W"], case["params"]["intercept"]
    theta = reference.fit_linear(X, y, weights=w, intercept=intercept)
    assert_allclose(theta, case["coef"], rtol=1e-8)
    theta = theta if intercept else np.append(0, theta)
    sigma = np.sqrt(2 * reference.squared_error(theta, X, y, w, reduction="sum") / len(y))
    assert_matches_r(-reference.gaussian_nll(theta, sigma, X, y, w), case["logLik"])


@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_fit_is_the_minimum(data, intercept):
    X, y, w = data
    theta = reference.fit_linear(X, y, weights=w, intercept=intercept, ridge=3.0)
    gradient = reference.squared_error_gradient(theta, *data, intercept=intercept, ridge=3.0)
    assert_allclose(gradient, 0, atol=1e-14)


def test_series_are_fitted_separately(data):
    X, y, w = data
    Y = y[:, None, None] + np.arange(6).reshape(2, 3)
    W = w[:, None, None] ** np.arange(6).reshape(2, 3)
    W[:, 0, 0] = 0
    theta = reference.fit_linear(X, Y, weights=W)
    assert theta.shape == (3, 2, 3)
    assert np.isnan(theta[:, 0, 0]).all()
    assert_allclose(theta[:, 1, 2], reference.fit_linear(X, y + 5, weights=w**5))


def test_dependent_columns_share_in_scaled_units():
    x = np.arange(10.0)
    theta = reference.fit_linear(np.column_stack([x, 100 * x, np.full(10, 0.1)]), 1 + 2 * x)
    assert_allclose(theta, [1, 1, 0.01, 0], atol=1e-13)


def test_large_offsets():
    i = np.arange(20.0)
    x, y = 1.7e12 + 60000 * i, 2 + 0.5 * i
    assert_allclose(reference.fit_linear(x, y)[1], 0.5 / 60000, rtol=1e-14)
    assert_allclose(reference.loess(x, y), y, rtol=1e-14)


@pytest.mark.parametrize("name", r_cases("loess_") + r_cases("lowess_"))
def test_loess_matches_r(name):
    case = load_case(name)
    fit = reference.loess(case["X"], case["Y"], case["Q"], **loess_options(case))
    assert_matches_r(fit, case["fit"])


@pytest.mark.parametrize("name", r_cases("loess_"))
def test_loess_statistics_match_r(name):
    case = load_case(name)
    statistics = reference.loess_statistics(case["X"], case["Y"], case["Q"], **loess_options(case))
    keys = ["residual.scale", "df", "enp", "trace.hat", "se.fit"]
    for value, key in zip(statistics, keys, strict=True):
        assert_matches_r(value, case[key])


@needs_reference
def test_loess_matches_the_nist_handbook():
    case = json.loads((REFERENCE / "handbook_loess.json").read_text())
    fit = reference.loess(case["x"], case["y"], span=case["span"], degree=1)
    assert_allclose(fit, case["fitted"], rtol=5e-7)


@pytest.mark.parametrize(
    ("kernel", "weights"),
    [
        ("tricube", [1, (7 / 8) ** 3, 0, 0]),
        ("epanechnikov", [1, 3 / 4, 0, 0]),
        ("biweight", [1, 9 / 16, 0, 0]),
        ("triangular", [1, 1 / 2, 0, 0]),
        ("uniform", [1, 1, 1, 0]),
        ("gaussian", np.exp([0, -1 / 8, -1 / 2, -9 / 8])),
        (lambda u: 2 - u, [2, 1.5, 1, 0]),
    ],
)
def test_kernels_by_hand(kernel, weights):
    row = reference.loess_operator([0, 1, 2, 3], 0, bandwidth=2, degree=0, kernel=kernel)
    assert_allclose(row, np.divide(weights, np.sum(weights)))


def test_local_line_minimises_the_local_cost(data):
    X, y, _ = data
    point, options = np.array([0.2, -0.1]), {"bandwidth": [1.0, 2.0], "degree": 1}
    slopes = reference.loess(X, y, point, order=1, **options)
    theta = np.append(reference.loess(X, y, point, **options) - slopes @ point, slopes)
    gradient = reference.local_squared_error_gradient(theta, X, y, point, [1.0, 2.0])
    assert_allclose(gradient, 0, atol=1e-14)


def test_derivatives_of_polynomials(data):
    X = data[0]
    a, b = X.T
    for order, expected in enumerate([a**3, 3 * a**2, 6 * a, 6]):
        assert_allclose(reference.loess(a, a**3, degree=3, order=order), expected, atol=1e-11)
    y = a**2 + 3 * a * b - 2 * b**2
    slopes = np.column_stack([2 * a + 3 * b, 3 * a - 4 * b])
    assert_allclose(reference.loess(X, y, order=1), slopes, atol=1e-11)
    assert_allclose(reference.loess(X, y, order=2), np.tile([2, -4], (40, 1)), atol=1e-11)


@pytest.mark.parametrize("order", [0, 1])
def test_operator_gives_the_fit(data, order):
    X, y, w = data
    w[::7] = 0
    operator = reference.loess_operator(X, X[:5], weights=w, order=order)
    assert_array_equal(operator[..., ::7], 0)
    assert_allclose(operator @ y, reference.loess(X, y, X[:5], weights=w, order=order))


def test_zero_weight_is_a_deleted_row(data):
    X, y, w = data
    w[:9], y[:9] = 0, np.nan
    padded, deleted = (X, y, None), (X[9:], y[9:], X)
    for function in (reference.loess, reference.loess_statistics):
        assert_array_equal(
            np.hstack(function(*padded, weights=w, robust_iters=2)),
            np.hstack(function(*deleted, weights=w[9:], robust_iters=2)),
        )
    assert np.isnan(reference.loess(X, y, weights=0 * w)).all()


@pytest.mark.parametrize("unit", [1.0, 0.3])
def test_more_ties_than_the_window_holds(unit):
    x = np.repeat([1.0, 2, 3, 4], 6)
    y = 10 * x + np.tile([-5, -3, -1, 1, 3, 5], 4)
    query = np.arange(1, 4.5, 0.5)
    assert_allclose(reference.loess(unit * x, y, unit * query, span=0.2, degree=1), 10 * query)


def test_singular_windows_in_count_data():
    x = np.log10(np.concatenate([[1] * 25, [2] * 15, np.arange(3, 63)]) / 50)
    y = x + 0.1 * x**2
    assert_allclose(reference.loess(x, y, span=0.3), y, atol=1e-13)


def test_high_degrees_and_later_predictors_are_dropped_first():
    two_places = ([0, 0, 1, 1], [1, 3, 4, 6], 3.0)
    values = [reference.loess(*two_places, bandwidth=5, order=order) for order in range(3)]
    assert_allclose(values, [11, 3, np.nan])
    x = np.arange(10.0)
    slopes = reference.loess(np.column_stack([x, 0.1 * x]), 3 * x, [4.0, 0.4], order=1)
    assert_allclose(slopes, [3, np.nan])


def test_empty_windows_and_missing_queries():
    x = np.append(np.arange(10.0), np.arange(90.0, 100))
    fit = reference.loess(x, x, [5, 50, np.nan], bandwidth=3, kernel="tricube")
    assert_allclose(fit, [5, np.nan, np.nan])
    assert_allclose(reference.loess(x, x, [20.9, 21.1], bandwidth=1, degree=1), [20.9, np.nan])


@pytest.mark.parametrize("slope", [0.0, 0.1])
def test_zero_median_residual_keeps_the_last_fit(slope):
    x = np.arange(30.0)
    fit = reference.loess(x, slope * x + 9 * (x == 12), span=0.25, degree=1, robust_iters=3)
    assert fit[12] - slope * 12 == pytest.approx(2.584, abs=5e-4)


def test_rejected_window_is_fitted_without_robustness():
    x, y = np.arange(40.0), 0.01 * (-1.0) ** np.arange(40)
    y[18:22] += [5, -5, 5, -5]
    fits = [reference.loess(x, y, span=0.15, degree=1, robust_iters=k) for k in range(4)]
    assert np.isfinite(fits).all()
    # The first pass rejects the outliers' neighbours too, which empties these two windows.
    assert_allclose(fits[1][19:21], fits[0][19:21])


def test_zero_trimmed_deviation_uses_the_plain_one():
    a, b = np.arange(40.0), np.append(np.zeros(38), [5, 7])
    X, y = np.column_stack([a, b]), np.sin(a)
    scaled = X / [a[4:-4].std(ddof=1), b.std(ddof=1)]
    assert_allclose(
        reference.loess(X, y, degree=0), reference.loess(scaled, y, degree=0, normalize=False)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"span": 0.5, "bandwidth": 1.0}, "not both"),
        ({"kernel": "cosine"}, "unknown kernel"),
        ({"degree": 1, "order": 2}, "order must be"),
        ({"query": np.zeros(4)}, "query must have shape"),
    ],
)
def test_impossible_settings(data, options, message):
    with pytest.raises(ValueError, match=message):
        reference.loess(*data[:2], **options)
