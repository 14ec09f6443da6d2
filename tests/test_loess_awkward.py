"""Clustered, tied and collinear x get exact fits, and no query has to visit its whole window."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxreg import fit_loess, reference
from jaxreg._frontend.loess import engines, inference
from jaxreg._local.sample import DOUBTFUL

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
slow = pytest.mark.slow

N = 20_000
U, V, NOISE = np.random.default_rng(0).uniform(size=(3, N))
ROW = np.arange(N)
CURVES = {
    "two campaigns": U + 1000 * (ROW % 2),
    "three waves": 7 * U + 365 * (ROW % 3),
    "jittered doses": 2.0 ** (ROW % 5) + 1e-3 * U,
    "four values": ROW % 4 * 1.0,
    "mostly zero": np.where(V < 0.7, 0, U),
}
PRECISIONS = [(np.float64, 1e-9), (np.float32, 1e-4)]


@pytest.fixture
def left_over(monkeypatch):
    """Counts the distinct queries that reach the plain engine."""
    counts, mended = [], engines.mended

    def counting(sample, points, fits, request):
        doubtful = (np.asarray(fits.status) == DOUBTFUL).any(axis=1)
        counts.append(len(np.unique(points[doubtful], axis=0)))
        return mended(sample, points, fits, request)

    monkeypatch.setattr(engines, "mended", counting)
    return counts


def response(x):
    return (np.sin(3 * x.reshape(N, -1)[:, 0]) + NOISE).astype(x.dtype)


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_awkward_curves(name, dtype, tolerance, left_over):
    x = CURVES[name].astype(dtype)
    y, grid = response(x), np.linspace(x.min(), x.max(), N, dtype=dtype)
    fit = fit_loess(x, y)
    assert_allclose(fit.predict()[:30], reference.loess(x, y, x[:30]), atol=tolerance)
    expected = reference.loess(x, y, grid[::667])
    assert_allclose(fit.predict(grid)[::667], expected, atol=tolerance * np.abs(expected).max())
    assert sum(left_over) <= 20


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": 300.0},
        {"kernel": "uniform", "span": 0.6},
        {"degree": 3, "weights": np.where(V < 0.2, 0, V)},
    ],
    ids=["gaussian", "uniform", "weights"],
)
def test_clusters_under_other_settings(options, left_over):
    x = CURVES["two campaigns"]
    y = response(x)[:, None] + np.arange(6)
    found = fit_loess(x, y, **options).predict()
    assert_allclose(found[:20, 5], reference.loess(x, y[:, 5], x[:20], **options), atol=1e-8)
    assert sum(left_over) <= 20


@slow
def test_errors_and_slopes_on_clusters(left_over):
    x = CURVES["two campaigns"]
    fit, operator = fit_loess(x, response(x)), reference.loess_operator(x, x[:10])
    expected = fit.summary().sigma * np.linalg.norm(operator, axis=1)
    assert_allclose(fit.stderr()[:10], expected, rtol=1e-8)
    assert_allclose(fit_loess(x, 3 * x).derivative(), 3, rtol=1e-8)
    assert sum(left_over) <= 20


@slow
def test_gradients_on_clusters(x64):
    x = CURVES["two campaigns"][:6000]
    y, step = np.sin(3 * x) + NOISE[:6000], np.cos(7 * x)

    def total(x, y):
        return jnp.sum(fit_loess(x, y).predict()[:8])

    by_x, by_y = jax.jit(jax.grad(total, (0, 1)))(x, y)
    assert_allclose(by_y, reference.loess_operator(x, x[:8]).sum(axis=0), atol=1e-10)
    ends = [reference.loess(x + h * step, y, (x + h * step)[:8]).sum() for h in (-1e-6, 1e-6)]
    assert_allclose(np.dot(by_x, step), (ends[1] - ends[0]) / 2e-6, rtol=1e-4)


@pytest.mark.parametrize(
    "second", [ROW % 2, U + 0.14 * V, 2 * U], ids=["dummy", "correlated", "collinear"]
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [pytest.param(*PRECISIONS[0], marks=slow), PRECISIONS[1]]
)
def test_awkward_surfaces(second, dtype, tolerance, left_over):
    x = np.c_[U, second].astype(dtype)
    y = response(x)
    found = fit_loess(x, y, span=0.3).predict()
    assert_allclose(found[:20], reference.loess(x, y, x[:20], span=0.3), atol=tolerance)
    assert sum(left_over) <= 20


def test_a_band_spares_the_hat_matrix_where_it_would_change_nothing(monkeypatch):
    x = U[:2000]
    y = np.where(V[:4000].reshape(2000, 2) < 0.1, np.nan, NOISE[:4000].reshape(2000, 2))
    fit = fit_loess(x, y, span=0.3, missing="drop")
    with monkeypatch.context() as patch:
        patch.setattr(inference, "_for_each_series", None)
        lower, upper = fit.interval(x[:5])
    exact = stats.t.ppf(0.975, fit.summary().df_resid)[None] * fit.stderr(x[:5])
    assert_allclose((upper - lower) / 2, exact, rtol=3e-6)
