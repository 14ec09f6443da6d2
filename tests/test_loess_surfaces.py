"""LOESS in several predictors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg import Select, Status, fit_loess, reference
from jaxreg._frontend.loess import engines

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")


def lattice(side):
    return np.stack(np.meshgrid(*[np.arange(side, dtype=float)] * 2), axis=-1).reshape(-1, 2)


LAYOUTS = {
    "lattice": lambda rng: lattice(15) * [0.3, 7] + [100, 0],
    "clusters": lambda rng: rng.normal(rng.choice([0, 30], (225, 2)), 0.5),
    "collinear": lambda rng: rng.uniform(size=(225, 1)) * [1, -3] + [1e4, 2],
    "two levels": lambda rng: np.c_[rng.uniform(size=225), rng.uniform(size=225) < 0.05],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quadratics_are_reproduced_and_noise_is_smoothed_exactly(layout, rng):
    x = LAYOUTS[layout](rng)
    a, b = ((x - x.mean(axis=0)) / x.std(axis=0)).T
    y = 1 + a - 2 * b + a * b + 0.5 * a**2
    assert_allclose(fit_loess(x, y, span=0.15).predict(), y, atol=1e-9)
    if layout != "collinear":
        y, query = rng.normal(size=len(x)), x + 0.1 * rng.normal(size=x.shape)
        expected = reference.loess(x, y, query, span=0.15)
        assert_allclose(fit_loess(x, y, span=0.15).predict(query), expected, rtol=1e-9, atol=1e-9)


def test_collinear_predictors_say_so(rng):
    x = LAYOUTS["collinear"](rng)
    assert (fit_loess(x, x[:, 0], span=0.15).status_at() == Status.RANK_DEFICIENT).all()


def test_queries_keep_their_shape_and_gradients_have_an_axis_of_predictors(rng):
    x = rng.uniform(size=(225, 2)) * [1, 50]
    fit, grid = fit_loess(x, x[:, 0] ** 2 + 3 * x[:, 1], span=0.15), x[:224].reshape(14, 16, 2)
    assert fit.predict(grid).shape == (14, 16)
    assert_allclose(
        fit.derivative(grid), np.stack([2 * grid[..., 0], np.full((14, 16), 3)], -1), atol=1e-9
    )
    assert_allclose(fit.local(x[0]).theta, [0, 0, 3, 1, 0, 0], atol=1e-8)


def test_a_bandwidth_for_each_predictor_with_weights(rng):
    x, y = rng.uniform(size=(225, 2)) * [1, 50], rng.normal(size=225)
    options = {"bandwidth": [0.1, 8], "degree": 1, "weights": rng.integers(0, 3, 225)}
    assert_allclose(
        fit_loess(x, y, **options).predict(), reference.loess(x, y, **options), atol=1e-10
    )


@pytest.mark.slow
def test_series_with_gaps_are_normalised_each_by_itself(rng):
    x = rng.lognormal(size=(100, 2))
    table = np.where(rng.uniform(size=(100, 2)) < 0.3, np.nan, rng.normal(size=(100, 2)))
    found = fit_loess(x, table, degree=1, missing="drop").predict()
    for series, values in zip(table.T, found.T, strict=True):
        kept = ~np.isnan(series)
        assert_allclose(values, reference.loess(x[kept], series[kept], x, degree=1), atol=1e-10)


@pytest.mark.slow
def test_a_locally_constant_predictor_does_not_stop_a_selection(rng):
    x = np.c_[lattice(10), np.arange(100) == 0]
    fit = fit_loess(x, x[:, 0] + rng.normal(size=100), degree=1, span=Select([0.2, 0.5, 0.9]))
    assert np.isfinite(fit.selection.scores).all()
    assert np.isfinite(fit.predict()).all()


@pytest.mark.slow
def test_eight_predictors(rng):
    x, y = rng.normal(size=(250, 8)), rng.normal(size=250)
    assert_allclose(fit_loess(x, y).predict(), reference.loess(x, y), atol=1e-9)


@pytest.mark.parametrize("shape", ["smooth", "peaked", "clustered"])
def test_large_surfaces_are_exact_or_within_their_tolerance(shape, rng):
    x = rng.uniform(size=(12_000, 2))
    if shape == "clustered":
        x = rng.normal(rng.choice([0.2, 0.9], x.shape), 0.04)
    peak = 20 * np.exp(-np.sum((x - 0.5) ** 2, axis=1) / 0.001) * (shape == "peaked")
    y = np.sin(4 * x[:, 0]) * x[:, 1] + peak + 0.1 * rng.normal(size=len(x))
    exact = fit_loess(x, y, span=0.3).predict()
    assert_allclose(exact[:20], reference.loess(x, y, x[:20], span=0.3), atol=1e-10)
    loose = fit_loess(x, y, span=0.3, tolerance=0.01).predict()
    assert np.abs(loose - exact).max() <= 0.01 * y.std()


@pytest.mark.parametrize("spread", ["uniform", pytest.param("heavy", marks=pytest.mark.slow)])
def test_small_windows_search_only_the_leaves_near_them(spread, rng, monkeypatch):
    x = rng.uniform(size=(20_000, 2)) if spread == "uniform" else rng.standard_t(2, (20_000, 2))
    y, weights = rng.normal(size=len(x)), np.where(np.abs(x[:, 0] - 0.5) < 0.1, 0, 1)
    if spread == "uniform":
        monkeypatch.setattr(engines, "stable_fits", None)
        weights = None
    options = {"span": 0.002, "degree": 1, "weights": weights}
    rows = np.r_[0:100, np.abs(x).max(axis=1).argsort()[-20:]]
    found = fit_loess(x, y, **options).predict()[rows]
    assert_allclose(found, reference.loess(x, y, x[rows], **options), atol=1e-9)
