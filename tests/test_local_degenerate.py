"""LOESS windows that cannot determine every term, or that float32 cannot resolve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import FitWarning, Status, fit_loess, reference

slow = pytest.mark.slow
allow_fit_warnings = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
ROW_COUNTS = [200, pytest.param(4000, marks=slow)]
DTYPES = [np.float64, pytest.param(np.float32, marks=slow)]
GLOBE = {"metric": "great_circle"}


def make_constant_covariate_data(row_count, dtype):
    """Return x, y and a covariate that is 1 for x < 0.6."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=row_count)
    z = np.where(x < 0.6, 1, rng.normal(size=row_count))
    y = 1 + 5 * (z - 1) + rng.normal(size=row_count) / 5
    return x.astype(dtype), y.astype(dtype), z.astype(dtype)


@allow_fit_warnings
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_stderr_is_nan_where_a_dropped_covariate_differs(row_count, dtype):
    x, y, z = make_constant_covariate_data(row_count, dtype)
    fit = fit_loess(x, y, covariates=z, span=0.2, degree=1)
    query = np.linspace(0, 0.4, row_count, dtype=dtype)
    for covariate, expected_nan in (1, False), (2, True):
        options = {"covariates": dtype(covariate)}
        assert np.isfinite(fit.predict(query, **options)).all()
        assert_array_equal(np.isnan(fit.stderr(query, **options)), expected_nan)
        assert_array_equal(np.isnan(fit.stderr(query, 1, **options)), expected_nan)
        assert_array_equal(np.isnan(fit.interval(query, **options)), expected_nan)
    # The intercept is the fit at a covariate of 0, which the first window never sees.
    stderr = fit.coefficient_stderr(np.array([0.2, 0.9], dtype))
    assert_array_equal(np.isnan(stderr), [[True, True], [False, False]])


@allow_fit_warnings
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_stderr_is_finite_only_at_tied_x(row_count, dtype):
    x = (np.arange(row_count) % 4).astype(dtype)
    y = np.random.default_rng(0).normal(size=row_count).astype(dtype)
    query = np.arange(3001, dtype=dtype) / 1000
    stderr = fit_loess(x, y, span=0.6).stderr(query)
    assert_array_equal(query[np.isfinite(stderr)], [0, 1, 2, 3])


@allow_fit_warnings
def test_reference_and_local_polynomial_agree_on_estimability():
    x = np.arange(200) % 4 / 10
    y = np.random.default_rng(0).normal(size=200)
    fit = fit_loess(x, y, span=0.6)
    query = np.array([0, 0.05, 0.1, 0.1 + 0.2])
    expected = reference.loess_statistics(x, y, query, span=0.6).stderr
    assert_array_equal(np.isnan(expected), [False, True, False, False])
    assert_allclose(fit.stderr(query), expected)
    assert_allclose(fit.local(0.05).stderr(query[:3]), expected[:3])


@slow
@allow_fit_warnings
@pytest.mark.parametrize("loss", ["poisson", "huber"])
def test_other_losses_have_nan_stderr_off_tied_x(loss):
    x = np.arange(200) % 4 * 1.0
    y = np.random.default_rng(0).poisson(20, 200)
    stderr = fit_loess(x, y, span=0.6, loss=loss).stderr([0, 0.5, 1])
    assert_array_equal(np.isnan(stderr), [False, True, False])


@slow
def test_estimable_stderr_has_finite_gradient_under_jit(x64):
    x, y, z = make_constant_covariate_data(200, np.float64)

    def compute_stderr(x, y):
        fit = fit_loess(x, y, covariates=z, span=0.2, degree=1)
        stderr = fit.stderr(jnp.array([0.2, 0.2]), covariates=jnp.array([1.0, 2.0]))
        return stderr[0], stderr[1]

    gradients, other_stderr = jax.jit(jax.grad(compute_stderr, (0, 1), has_aux=True))(x, y)
    assert np.isnan(other_stderr)
    assert np.isfinite(gradients).all()


def make_oblique_great_circle(position):
    angle = 0.3 * position
    longitude = np.arctan2(0.6 * np.sin(angle), np.cos(angle))
    return np.degrees(np.c_[longitude, np.arcsin(0.8 * np.sin(angle))])


TRANSECTS = {
    "parallel": (lambda s: np.c_[10 * s, 45 + 0 * s], GLOBE),
    "meridian": (lambda s: np.c_[20 + 0 * s, 10 + 10 * s], GLOBE),
    "rounded great circle": (lambda s: make_oblique_great_circle(s).round(4), GLOBE),
    "rhumb line": (lambda s: np.c_[10 * s, 40 + 7 * s], GLOBE),
    "short track": (lambda s: np.c_[7 + 0.02 * s, 45 + 0.01 * s], GLOBE),
    "planar with jitter": (lambda s: np.c_[s, 2 * s + 1e-6 * np.sin(1e5 * s)], {}),
}


def make_transect_response(row_count):
    """Return positions from 0 to 1 along a line, and a y whose mean is 1.25 at position 0.5."""
    rng = np.random.default_rng(0)
    position = rng.uniform(size=row_count)
    return position, 1 + np.sin(np.pi * position) / 4 + rng.normal(size=row_count) / 20


@allow_fit_warnings
@pytest.mark.parametrize("degree", [pytest.param(1, marks=slow), 2])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_count", [200, pytest.param(1000, marks=slow)])
@pytest.mark.parametrize("name", TRANSECTS)
def test_terms_across_a_transect_are_dropped(name, row_count, dtype, degree):
    make_sites, options = TRANSECTS[name]
    options = options | {"span": 0.3, "degree": degree}
    position, y = make_transect_response(row_count)
    sites = make_sites(position)
    query = make_sites(np.array([0.5, 0.5])) + np.array([[0, 0], [-0.009, 0.009]])
    fit = fit_loess(sites.astype(dtype), y.astype(dtype), **options)
    actual = fit.predict(query.astype(dtype))
    assert_allclose(actual, 1.25, atol=0.05)
    assert_allclose(
        actual[1],
        reference.loess(sites, y, query[1], **options),
        atol=1e-9 if dtype == np.float64 else 1e-3,
    )
    assert fit.status_at(query.astype(dtype))[1] == Status.RANK_DEFICIENT
    assert_array_equal(np.isnan(fit.stderr(query.astype(dtype))), [False, True])


@allow_fit_warnings
def test_slope_across_a_parallel_is_nan_and_local_polynomial_matches():
    position, y = make_transect_response(200)
    fit = fit_loess(TRANSECTS["parallel"][0](position), y, span=0.3, **GLOBE)
    assert_array_equal(np.isnan(fit.derivative([[5, 45], [5, 45.009]])), [[False, True]] * 2)
    fit = fit_loess(TRANSECTS["short track"][0](position), y, span=0.3, **GLOBE)
    assert_allclose(fit.local([7.001, 45.014]).theta[0], fit.predict([7.001, 45.014]))


def test_thin_strip_keeps_its_slope_across():
    rng = np.random.default_rng(0)
    sites = rng.uniform(-1, 1, (200, 2)) * np.array([[5, 0.005]])
    fit = fit_loess(sites, 100 * sites[:, 1], span=0.3, **GLOBE)
    assert_allclose(fit.predict([[0, 0.004], [1, -0.002]]), [0.4, -0.2], atol=1e-6)


@allow_fit_warnings
@pytest.mark.parametrize("options", [{}, {"span": 1.5}, {"degree": 1}, {"degree": 0}], ids=str)
@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_float32_with_a_far_x_is_accurate_or_nan(row_count, options):
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(size=row_count - 1), 1e6).astype(np.float32)
    y = (np.sin(3 * x) + rng.normal(size=row_count) / 10).astype(np.float32)
    query = np.r_[0.5, np.geomspace(2, 1e5, 80), np.linspace(1e5, 1e6, 80)].astype(np.float32)
    fit = fit_loess(x, y, **options)
    actual = fit.predict(query)
    expected = reference.loess(x, y, query, **options)
    is_nan = np.isnan(actual)
    assert_array_equal(fit.status_at(query) == Status.NO_DATA, is_nan)
    assert_allclose(actual[~is_nan], expected[~is_nan], rtol=5e-3, atol=1e-3)
    if "span" not in options:
        assert not is_nan[query < 1000].any()
        assert np.isfinite(fit.predict()).all()


def test_unresolved_window_warns_and_names_float64():
    x = np.append(np.linspace(0, 1, 199), 1e6).astype(np.float32)
    with pytest.warns(FitWarning, match="float64"):
        assert np.isnan(fit_loess(x, np.sin(x)).predict(np.float32(4e5)))


@pytest.mark.parametrize("options", [{"span": 2.0}, {}], ids=str)
@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_saturated_far_x_is_not_separation(row_count, options):
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(-2, 2, row_count - 1), 1e4).astype(np.float32)
    y = (rng.uniform(size=row_count) < (1 + np.tanh(x)) / 2).astype(np.float32)
    query = np.array([-1, 0, 1, 6e3, 1e4], np.float32)
    options = options | {"loss": "logistic", "degree": 1}
    fit = fit_loess(x, y, **options)
    expected = fit_loess(x.astype(float), y.astype(float), **options)
    assert_array_equal(fit.status_at(query), Status.OK)
    assert_allclose(
        fit.predict(query, scale="link"), expected.predict(query, scale="link"), rtol=1e-3
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_neighbour_count_does_not_depend_on_optimization_level(x64, dtype):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(1000, 2)).astype(dtype)
    y = rng.normal(size=1000).astype(dtype)
    query = rng.uniform(size=(300, 2)).astype(dtype)
    options = {"span": 0.3, "degree": 0, "kernel": "uniform"}
    predict = jax.jit(
        lambda x, y, query: fit_loess(x, y, **options).predict(query),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    assert_allclose(predict(x, y, query), reference.loess(x, y, query, **options), atol=1e-6)
