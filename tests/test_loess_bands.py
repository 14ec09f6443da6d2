"""HC errors, bands for derivatives, a span for each series, and the gradient of a score."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxreg import Select, fit_linear, fit_loess, fit_polynomial, reference

pytestmark = pytest.mark.filterwarnings("ignore:The best")
slow = pytest.mark.slow
GRID = np.linspace(0, 6, 7)
SPANS = [0.1, 0.3, 0.9]


def data(n, series=3):
    """Noise that grows with x, on waves that shorten from series to series."""
    rng = np.random.default_rng(n)
    x = rng.uniform(0, 6, n)
    return x, np.sin(np.outer(x, np.arange(series) % 3 * 2)) + rng.normal(size=(n, series)) * x[
        :, None
    ] / 9


@pytest.mark.parametrize("n", [120, pytest.param(5000, marks=slow)])
@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3"])
def test_hc_errors_weigh_each_rows_own_residual(n, cov):
    (x, y), options = data(n, 2), {"span": 0.4, "weights": np.arange(n) % 4}
    fit, hat = fit_loess(x, y, cov=cov, **options), reference.loess_operator(x, **options)
    variances = (y - hat @ y) ** 2 / (1 - np.diag(hat)[:, None]) ** {"HC2": 1, "HC3": 2}.get(cov, 0)
    if cov == "HC1":
        used = options["weights"] > 0
        variances *= used.sum() / np.sum((np.eye(n) - hat)[used] ** 2)
    for order in 0, 1:
        rows = reference.loess_operator(x, GRID, order=order, **options)
        assert_allclose(fit.stderr(GRID, order), np.sqrt(rows**2 @ variances))
    assert_allclose(np.mean(fit.interval(GRID), axis=0), fit.predict(GRID), atol=1e-12)
    assert_allclose(fit.local(2.0).stderr(2.0), fit.stderr(2.0))


@slow
@pytest.mark.parametrize("loss", ["squared", "gamma", "huber"])
def test_a_flat_window_has_the_linear_fits_sandwich(loss):
    x, y = data(120)
    y, options = np.exp(y[:, 1]), {"loss": loss, "cov": "HC3"}
    fit = fit_loess(x, y, degree=1, kernel="uniform", span=9, **options)
    assert_allclose(fit.stderr(GRID), fit_linear(x, y, **options).stderr(GRID), rtol=1e-6)
    assert_allclose(fit.local(2.0).stderr(2.0), fit.stderr(2.0), rtol=1e-6)


def test_a_band_for_the_slope():
    x, y = data(120)
    for fit, query in (fit_loess(x, y), GRID), (fit_loess(np.c_[x, y[:, 0]], y), [[1, 0], [2, 0]]):
        slope, t = fit.derivative(query), stats.t.ppf(0.95, fit.summary().df_resid[0])
        margin = t * fit.stderr(query, 1)
        assert_allclose(
            fit.interval(query, 0.9, order=1), [slope - margin, slope + margin], atol=1e-5
        )
    with pytest.raises(ValueError, match="never observed"):
        fit.interval(query, kind="prediction", order=1)


@pytest.mark.parametrize(
    ("n", "series", "options"),
    [
        (120, 4, {}),
        pytest.param(120, 4, {"robust_iters": 1, "cov": "HC3"}, marks=slow),
        pytest.param(400, 300, {}, marks=slow),
    ],
)
def test_each_series_gets_the_fit_that_it_would_get_alone(n, series, options):
    x, y = data(n, series)
    fit = fit_loess(x, y.reshape(n, 2, -1), span=Select(SPANS, per_series=True), **options)
    assert fit.span.shape == fit.selection.scores.shape[1:] == (2, series // 2)
    assert len(np.unique(fit.span)) > 1
    for k in 0, 1, series - 2:
        alone, own = fit_loess(x, y[:, k], span=Select(SPANS), **options), divmod(k, series // 2)
        assert fit.span[own] == alone.span
        assert_allclose(fit.selection.scores[:, *own], alone.selection.scores)
        assert_allclose(np.array(fit.interval(GRID))[..., *own], alone.interval(GRID), atol=1e-6)
        assert_allclose(fit.summary().df_resid[own], alone.summary().df_resid)
    assert "a span for each series" in repr(fit) + str(fit.summary())


@slow
def test_a_bandwidth_for_each_series_in_a_trace(x64):
    x, y = data(60)

    def smooth(y):
        fit = fit_loess(x, y, bandwidth=Select([0.2, 0.6, 3.0], per_series=True), degree=1)
        return fit.bandwidth, fit.predict(GRID)

    (found, values), (expected, same) = jax.jit(smooth)(y), smooth(y)
    assert_array_equal(found, expected)
    assert_allclose(values, same)
    assert_allclose(same[:, 2], reference.loess(x, y[:, 2], GRID, bandwidth=expected[2], degree=1))


@slow
@pytest.mark.parametrize("criterion", ["loocv", "gcv", "aicc"])
def test_scores_have_their_derivatives(x64, criterion):
    x, y = map(jnp.asarray, data(60, 2))

    @jax.jit
    def scores(x, y, bandwidth):
        # The last candidates cannot be fitted, and must not spoil the others' gradients.
        local = fit_loess(x, y, bandwidth=Select([bandwidth, -bandwidth], criterion), degree=1)
        whole = fit_polynomial(
            x[:6], y[:6], Select([1, 2, 7], criterion), ridge=bandwidth, weights=1 + x[6:12]
        )
        plain = fit_polynomial(x[:6], y[:6], Select([1, 2, 7], criterion))
        return local.selection.scores[0], whole.selection.scores[:2], plain.selection.scores[:2]

    check_grads(scores, (x, y, 0.5), 1, ["rev"], atol=1e-5, rtol=1e-5, eps=1e-6)


@slow
def test_the_score_of_a_likelihood_has_its_derivative(x64):
    x, y = data(60, 2)

    @jax.jit
    def score(bandwidth):
        fit = fit_loess(x, np.exp(y), loss="poisson", bandwidth=Select([bandwidth]), degree=1)
        return fit.selection.scores[0]

    check_grads(score, (0.8,), 1, ["rev"], atol=1e-5, rtol=1e-5, eps=1e-6)
