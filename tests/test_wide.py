"""Linear fits with more columns than rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import Status, fit_linear
from jaxreg._frontend.linear import wide

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(14, 40)) + 5
Y = RNG.normal(size=14) + 100
WEIGHTS = RNG.uniform(1, 3, 14) * (np.arange(14) != 2)
# Three coefficients can be told here: the others' columns are copies, or constant.
COPIES = np.c_[X[:, :3], np.tile(X[:, 3:5], 18), np.full(14, 7)]
GRADED = X * np.r_[np.ones(7), 1e9, 1e-9, np.ones(31)]
GAPS = np.where(RNG.uniform(size=(14, 10)) < 0.1, np.nan, RNG.normal(size=(14, 10)))


def by_both_routes(work, monkeypatch):
    found = work()
    with monkeypatch.context() as patch:
        patch.setattr(wide, "suits", lambda *_: False)
        jax.clear_caches()
        expected = work()
    jax.clear_caches()
    return found, expected


def test_the_slopes_have_the_least_norm_in_scaled_units(rng):
    x, y = rng.normal(size=(50, 4000)) * rng.lognormal(size=4000), rng.normal(size=50)
    fit = fit_linear(x, y)
    slopes = np.linalg.lstsq((x - x.mean(0)) / x.std(0), y - y.mean(), rcond=1e-10)[0] / x.std(0)
    assert_allclose(fit.coef, slopes, atol=1e-12)
    assert_allclose(fit.predict(x), y, atol=1e-12)
    assert (fit.rank, fit.status) == (50, Status.RANK_DEFICIENT)
    assert max(np.size(a) for a in jax.tree.leaves((fit, fit.summary()))) <= x.size


@pytest.mark.parametrize("ridge", [None, 2.0])
def test_compiled_memory_is_of_the_order_of_x(ridge):
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((50, 20_000), (50,))]
    fit = jax.jit(lambda x, y: fit_linear(x, y, ridge=ridge or 0).theta)
    assert fit.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 12 * 4 * 10**6


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (COPIES, Y, {"cov": "HC3", "weights": WEIGHTS}),
        (GRADED, Y, {"ridge": 1.0}),
        pytest.param(X + 1e9, Y, {"intercept": False, "ridge": 1e20}, marks=pytest.mark.slow),
        pytest.param(X, GAPS, {"missing": "drop", "ridge": 1.0}, marks=pytest.mark.slow),
        pytest.param(X, Y > 100, {"loss": "logistic", "ridge": 1.0}, marks=pytest.mark.slow),
    ],
)
def test_all_results_are_those_of_the_full_problem(x, y, options, monkeypatch):
    def results():
        fit, queries = fit_linear(x, y, **options), np.r_[x[:3], x[4:6] * 1.01]
        summary = fit.summary()
        assert "estimate" in str(summary)
        members = summary.stderr, summary.df_resid, summary.covariance
        return fit.theta, fit.rank, fit.status, fit.predict(queries), fit.stderr(queries), *members

    for found, expected in zip(*by_both_routes(results, monkeypatch), strict=True):
        assert_allclose(found, expected, rtol=0, atol=1e-9 * np.nanmax(np.abs(expected)))


@pytest.mark.slow
@pytest.mark.parametrize("x", [X, np.r_[X[:1], X[:-1]]], ids=["distinct", "repeated"])
def test_a_ridge_has_the_full_problems_gradient(x, x64, monkeypatch):
    def total(x, y, weights, ridge):
        fit = fit_linear(x, y, weights=weights, ridge=ridge)
        return jnp.sum(fit.predict(X[:3] ** 1.1) ** 2) + jnp.sum(fit.theta**2)

    def gradient():
        return jax.jit(jax.grad(total, (0, 1, 2, 3)))(x, Y, WEIGHTS, 0.7)

    for found, expected in zip(*by_both_routes(gradient, monkeypatch), strict=True):
        assert_allclose(found, expected, atol=1e-9 * np.abs(expected).max())


def test_a_row_with_a_gap_is_refused_or_dropped():
    gappy = np.where(X[3, 4] == X, np.nan, X)
    with pytest.raises(ValueError, match="missing"):
        fit_linear(gappy, Y)
    fit = fit_linear(gappy, Y, missing="drop")
    assert_allclose(fit.theta, fit_linear(X, Y, weights=np.arange(14) != 3).theta, atol=1e-12)
    assert_array_equal(fit.rank, 13)
