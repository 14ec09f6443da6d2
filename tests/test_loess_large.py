"""The paths for large data give the answers of the closed form."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import fit_loess, reference
from jaxreg._frontend import ordering
from jaxreg._frontend.loess import engines

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")

N = 20_000
SPREADS = {
    "uniform": lambda rng, n: rng.uniform(0, 10, n),
    "lognormal": lambda rng, n: rng.lognormal(0, 1.5, n),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
    "clusters": lambda rng, n: rng.normal(rng.choice([0, 3, 500], n), 0.2),
    "ties": lambda rng, n: rng.poisson(4, n).astype(float),
    "unix time": lambda rng, n: 1.7e9 + rng.integers(0, 10**6, n),
}


def data(spread, n=N):
    rng = np.random.default_rng(1)
    x = SPREADS[spread](rng, n)
    rank = x.argsort().argsort() / n
    return x, np.sin(8 * rank) + 0.3 * rng.normal(size=n)


def assert_exact(fit, x, y, tolerance, options):
    """At rows from all over and both ends, in gaps, and outside the range."""
    rows = x.argsort()[np.r_[0:3, 3 : len(x) : len(x) // 25, -3:0]]
    low, high = float(x.min()), float(x.max())
    grid = np.linspace(low - 0.05 * (high - low), high + 0.05 * (high - low), 25).astype(x.dtype)
    found = fit.predict(np.r_[x, grid])[np.r_[rows, -25:0]]
    expected = reference.loess(x, y, np.r_[x[rows], grid], **options)
    # A far extrapolation magnifies the rounding of y itself, by the size of its operator. The
    # manual allows a further factor of 100.
    magnified = np.abs(reference.loess_operator(x, np.r_[x[rows], grid], **options)) @ np.abs(y)
    allowed = tolerance * y.std() + 100 * np.finfo(x.dtype).eps * np.nan_to_num(magnified)
    assert_allclose(found / allowed, expected / allowed, rtol=0, atol=1)


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_summaries_are_exact(spread, dtype, tolerance):
    x, y = (a.astype(dtype) for a in data(spread))
    assert_exact(fit_loess(x, y, span=0.3), x, y, tolerance, {"span": 0.3})


@pytest.mark.parametrize("spread", SPREADS)
def test_gaussian_summaries_are_exact(spread):
    x, y = data(spread)
    options = {"bandwidth": 5e4 if spread == "unix time" else 0.7, "degree": 1}
    assert_exact(fit_loess(x, y, **options), x, y, 1e-9, options)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_ordinary_data_never_leaves_the_fast_path(dtype, monkeypatch):
    monkeypatch.setattr(engines, "refit", None)
    x, y = (a.astype(dtype) for a in data("uniform"))
    assert np.isfinite(fit_loess(x, y, span=0.3).predict()).all()


@pytest.mark.slow
def test_small_windows_and_robustness_on_large_data():
    x, y = data("lognormal", 5000)
    options = {"span": 0.002, "degree": 1, "robust_iters": 1}
    assert_allclose(
        fit_loess(x, y, **options).predict(), reference.loess(x, y, **options), atol=1e-9
    )


@pytest.mark.parametrize(
    "spread",
    [
        "lognormal",
        *(pytest.param(s, marks=pytest.mark.slow) for s in ("uniform", "clusters", "ties")),
    ],
)
def test_the_tolerance_holds_at_every_query(spread):
    x, y = data(spread, 60_000)
    y += 5 * np.exp(-(((x - 3) / 0.05) ** 2))
    for span in (0.2, 0.3) if spread == "lognormal" else (0.02, 0.3):
        exact = fit_loess(x, y, span=span, degree=1).predict()
        for tolerance in (1e-2, 1e-4):
            found = fit_loess(x, y, span=span, degree=1, tolerance=tolerance).predict()
            assert np.abs(found - exact).max() <= tolerance * y.std()


def test_the_tolerance_is_put_to_use():
    x, y = data("uniform", 60_000)
    exact, loose = (fit_loess(x, y, span=0.3, degree=1, tolerance=t).predict() for t in (0, 1e-2))
    assert np.mean(exact != loose) > 0.9


def test_new_spans_and_nearby_lengths_compile_nothing():
    compiled = []

    def listener(event, seconds, **details):
        compiled.extend([details] * event.endswith("backend_compile_duration"))

    fit_loess(*data("uniform"), span=0.3).predict()
    jax.monitoring.register_event_duration_secs_listener(listener)
    for n, span in [(7000, 0.2), (12_345, 0.5), (24_000, 0.9)]:
        fit_loess(*data("uniform", n), span=span).predict()
    jax.monitoring.unregister_event_duration_listener(listener)
    assert compiled == []


@pytest.mark.parametrize("series", [1, 2, 6])
def test_a_sparse_grid_is_exact_with_weights_and_deleted_rows(series):
    x, y = data("lognormal", 90_000)
    rng = np.random.default_rng(2)
    y = y[:, None] + rng.normal(size=(len(x), series))
    weights = 1e6 * rng.integers(0, 4, len(x))
    grid = np.quantile(x, np.linspace(0, 1, 300))
    found = fit_loess(x, y, span=0.3, weights=weights).predict(grid)
    expected = reference.loess(x, y[:, -1], grid[::23], span=0.3, weights=weights)
    assert_allclose(found[::23, -1], expected, atol=1e-9)


def test_rows_that_differ_only_in_their_last_bits_are_put_in_order():
    rng = np.random.default_rng(3)
    close = rng.choice([-1.0, 0.0, 3.0], 9000) * (1 + 2.0**-52 * rng.integers(0, 10**5, 9000))
    keys = rng.permutation(np.r_[close, np.nan, np.inf, -np.inf, np.nan, -0.0, 5e-324])
    order = ordering.argsort(keys)
    assert_array_equal(np.sort(order), np.arange(len(keys)))
    assert_array_equal(keys[order], np.sort(keys))


def test_many_series_on_few_rows_share_one_operator(rng):
    x = rng.uniform(0, 10, 300)
    y, weights = rng.normal(size=(300, 2100)), rng.integers(0, 3, 300)
    queries, options = np.r_[np.linspace(-1, 11, 400), np.nan], {"span": 0.3, "weights": weights}
    fit, alone = fit_loess(x, y, **options), fit_loess(x, y[:, -1], **options)
    operator = reference.loess_operator(x, queries[:-1], **options)
    assert_allclose(fit.predict(queries)[:-1], operator @ y, atol=1e-10)
    assert_allclose(fit.stderr(queries)[:, -1], alone.stderr(queries), atol=1e-10)
    assert_allclose(fit.derivative()[:, -1], alone.derivative(), atol=1e-10)


@pytest.mark.slow
def test_robust_passes_of_many_series_are_those_of_each(rng):
    x, y = rng.uniform(0, 10, 300), rng.standard_t(2, size=(300, 300))
    options = {"span": 0.3, "degree": 1, "robust_iters": 2}
    found = fit_loess(x, y, **options).predict()
    for k in (0, 150, 299):
        assert_allclose(found[:, k], reference.loess(x, y[:, k], **options), atol=1e-9)
