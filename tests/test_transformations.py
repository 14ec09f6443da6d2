"""Every entry point under every JAX transformation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import GradientDescent, Select, Status, fit_linear, fit_loess, fit_polynomial, reference

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
slow = pytest.mark.slow

RNG = np.random.default_rng(0)
X, Y, W = RNG.uniform(0, 3, (30, 2)), RNG.normal(size=30), RNG.uniform(0.5, 2, 30)
QUERY = RNG.uniform(0.5, 2.5, (4, 2))
DX, DY, DW, DQ = (RNG.normal(size=a.shape) for a in (X, Y, W, QUERY))


def moved(t):
    """x, y, weights and queries that all move with the first entry of t, and a setting."""
    return X + t[0] * DX, Y + t[0] * DY, W + t[0] * DW, QUERY + t[0] * DQ, 0.7 + t[1]


def linear(x, y, w, q, ridge):
    fit = fit_linear(x, y, weights=w, ridge=ridge)
    return fit.predict(q).sum() + fit.intercept


def linear_statistics(x, y, w, q, ridge):
    fit = fit_linear(x, y, weights=w, ridge=ridge, cov="HC3")
    summary = fit.summary()
    return summary.p.sum() + summary.aic + summary.r2 + fit.interval(q)[1].sum()


def descent(x, y, w, q, ridge):
    return fit_linear(x, y, weights=w, ridge=ridge, solver=GradientDescent()).coef.sum()


def polynomial(x, y, w, q, ridge):
    fit = fit_polynomial(x[:, 0], y, 3, weights=w, ridge=ridge)
    return fit.predict(q[:, 0]).sum() + fit.theta.sum()


def loess(x, y, w, q, bandwidth):
    return fit_loess(x[:, 0], y, weights=w, bandwidth=bandwidth, degree=1).predict(q[:, 0]).sum()


def loess_span(x, y, w, q, _):
    return fit_loess(x[:, 0], y, span=0.6, robust_iters=1).derivative(q[:, 0]).sum()


def loess_surface(x, y, w, q, _):
    return fit_loess(x, y, weights=w, span=0.6, degree=1).predict(q).sum()


def loess_band(x, y, w, q, bandwidth):
    return (
        fit_loess(x[:, 0], y, weights=w, bandwidth=bandwidth, degree=1).interval(q[:, 0])[1].sum()
    )


def loess_local(x, y, w, q, bandwidth):
    return fit_loess(x[:, 0], y, bandwidth=bandwidth, degree=1).local(q[0, 0]).theta.sum()


def loess_descent(x, y, w, q, bandwidth):
    fit = fit_loess(x[:, 0], y, bandwidth=bandwidth, degree=1, solver=GradientDescent())
    return fit.predict(q[:, 0]).sum()


ZERO, BATCH, STEP = np.zeros(2), np.array([[0, 0], [0.01, 0.1]]), 5e-5 * np.eye(2)


def slopes(f, t):
    """Five-point differences of the untraced function."""
    return np.array(
        [(8 * (f(t + h) - f(t - h)) - f(t + 2 * h) + f(t - 2 * h)) / 6e-4 for h in STEP]
    )


# Each gives the transformed result, and what it should be.
TRANSFORMATIONS = {
    "jit": lambda f: (jax.jit(f)(ZERO), f(ZERO)),
    "vmap": lambda f: (jax.vmap(f)(BATCH), [f(t) for t in BATCH]),
    "scan": lambda f: (jax.lax.map(f, BATCH), [f(t) for t in BATCH]),
    "grad": lambda f: (jax.grad(f)(ZERO), slopes(f, ZERO)),
    "jvp": lambda f: (
        jax.jit(lambda t: jax.jvp(f, (t,), (t + 1,))[1])(ZERO),
        slopes(f, ZERO).sum(),
    ),
    "vmap of jit of grad": lambda f: (
        jax.vmap(jax.jit(jax.grad(f)))(BATCH),
        [slopes(f, t) for t in BATCH],
    ),
    "jit of hessian": lambda f: (
        jax.jit(jax.hessian(f))(ZERO),
        slopes(lambda t: slopes(f, t), ZERO),
    ),
}
QUICK = [(linear, name) for name in ("jit", "vmap", "jit of hessian")] + [
    (polynomial, "scan"),
    (loess, "vmap of jit of grad"),
]
CROSSED = [(f, name) for f in (linear, polynomial, loess) for name in TRANSFORMATIONS] + [
    (f, name)
    for f in (
        linear_statistics,
        descent,
        loess_span,
        loess_surface,
        loess_band,
        loess_local,
        loess_descent,
    )
    for name in ("vmap of jit of grad", "jit of hessian")
]


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        pytest.param(*case, marks=() if case in QUICK else slow, id=f"{case[0].__name__}-{case[1]}")
        for case in CROSSED
    ],
)
def test_transformed_fits_agree_with_plain_ones(entry, name, x64):
    found, expected = TRANSFORMATIONS[name](lambda t: entry(*moved(t)))
    tolerance = 1e-4 if "hessian" in name else 1e-7
    assert_allclose(found, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


def test_host_fits_keep_their_digits_inside_a_float32_trace():
    x, y = 1.7e9 + np.arange(30.0), 2 + 0.5 * np.arange(30.0)
    fits = fit_linear(x, y), fit_polynomial(x, y, 2), fit_loess(x, y)
    for fit in fits:
        assert_allclose(jax.jit(lambda fit: fit.predict(x))(fit), y, rtol=1e-5)
    inside = jax.jit(
        jax.grad(lambda a: a * fit_linear(x, y).coef[0] + a * fit_loess(x, y).predict()[1])
    )
    assert jax.vmap(inside)(jnp.ones(2)) == pytest.approx(3.0)
    assert_allclose(jax.jit(lambda y: fit_linear(x, y).predict(x))(y), y, rtol=1e-5)


def test_a_batch_of_fits_has_members_but_no_methods():
    many_x, many_y = jnp.stack([X, 2 * X]), jnp.stack([Y, Y])
    fits = jax.vmap(fit_linear)(many_x, many_y)
    assert_allclose(fits.coef[1], fit_linear(2 * X, Y).coef, rtol=1e-4)
    assert fits.intercept.shape == fits.status.shape == (2,)
    with pytest.raises(ValueError, match=r"jax\.vmap\(lambda fit: fit\.predict"):
        fits.predict(X)
    assert jax.vmap(lambda fit: fit.predict(X))(fits).shape == (2, 30)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jax.vmap(fit_loess)(many_x[..., 0], many_y).predict()


def test_a_large_batch_that_needs_every_fallback_finishes(rng):
    many_x = jnp.asarray(rng.normal(size=(4000, 30, 2))).at[7, :, 1].set(1)
    status = jax.jit(jax.vmap(lambda x: fit_linear(x, Y).status))(many_x)
    assert_array_equal(status, Status.RANK_DEFICIENT * (np.arange(4000) == 7))


def test_new_values_are_not_traced_again():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def evaluate(fit, query):
        return fit.predict(query)

    for shift in (0, 5):
        assert_allclose(
            evaluate(fit_linear(X + shift, Y), QUERY + shift),
            fit_linear(X, Y).predict(QUERY),
            atol=1e-5,
        )


@pytest.mark.parametrize("fit", [fit_linear, pytest.param(fit_loess, marks=slow)])
def test_an_invalid_series_is_nan_and_adds_nothing_to_a_gradient(fit):
    table = jnp.stack([Y, Y], axis=1).at[3, 1].set(jnp.inf)

    @jax.jit
    @jax.value_and_grad
    def total(given):
        return jnp.nansum(fit(*given).predict(QUERY[:, 0]) ** 2)

    value, (by_x, by_y) = total((X[:, 0], table))
    assert value == pytest.approx(np.sum(fit(X[:, 0], Y).predict(QUERY[:, 0]) ** 2), rel=1e-4)
    assert np.isfinite(by_x).all()
    assert_array_equal(by_y[:, 1], 0)


def test_traced_settings_that_would_have_raised_are_invalid():
    def statuses(setting):
        curve = fit_loess(X[:, 0], Y, bandwidth=setting, degree=0)
        return (
            curve.status_at(1.0),
            curve.predict(1.0),
            fit_linear(X, Y, weights=W * setting).status,
        )

    loess_status, value, linear_status = jax.jit(jax.vmap(statuses))(jnp.array([0.5, -0.5]))
    assert_array_equal([loess_status, linear_status], [[Status.OK, Status.INVALID]] * 2)
    assert_array_equal(np.isnan(value), [False, True])


def test_equal_singular_values_have_a_gradient(x64):
    x, y = np.array([[1.0, 1], [1, -1], [1, 1], [1, -1]]), np.array([1.0, 2, 3, 5])
    found = jax.grad(lambda x: fit_linear(x, y, intercept=False).coef[0])(x)
    theta = reference.fit_linear(x, y, intercept=False)
    assert_allclose(
        found, (np.outer(y - x @ theta, [1, 0]) - np.outer(x[:, 0], theta)) / 4, atol=1e-14
    )


@slow
def test_gradients_are_finite_on_data_points_ties_and_deleted_rows():
    x, y, weights = np.round(X), np.where(np.arange(30) == 4, np.nan, Y), W * (np.arange(30) != 9)

    def total(x, y, weights, query):
        return (
            fit_loess(x, y, weights=weights, span=0.2, degree=1, missing="drop")
            .predict(query)
            .sum()
        )

    gradients = jax.jit(jax.grad(total, (0, 1, 2, 3)))(x, y, weights, x[:8])
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert gradients[1].sum() == pytest.approx(8, rel=1e-4)


@pytest.mark.parametrize("double", [False, True])
@slow
def test_summaries_of_large_data_are_differentiated_exactly(double, rng):
    x = rng.lognormal(size=6000).astype(np.float32).astype(float)
    y, query, turn = np.sin(x) + 0.1 * rng.normal(size=6000), np.linspace(0.2, 4, 200), np.cos(x)

    def total(x, y):
        return fit_loess(x, y, span=0.3, degree=1).predict(query).sum()

    with jax.enable_x64(double):
        by_x, by_y = jax.device_get(jax.jit(jax.grad(total, (0, 1)))(x, y))
    expected = reference.loess_operator(x, query, span=0.3, degree=1).sum(axis=0)
    assert_allclose(by_y, expected, atol=(1e-12 if double else 1e-4) * expected.max())
    along = (total(x + 1e-7 * turn, y) - total(x - 1e-7 * turn, y)) / 2e-7
    assert by_x @ turn == pytest.approx(along, rel=1e-6 if double else 1e-3)


@slow
def test_a_selection_runs_inside_a_trace():
    def choose(y):
        degree = fit_polynomial(X[:, 0], y, Select([1, 2, 5]))
        span = fit_loess(X[:, 0], y, span=Select([0.3, 0.6, 1.0]), degree=1)
        return degree.predict(QUERY[:, 0]), span.selection.scores, span.predict(QUERY[:, 0])

    y = X[:, 0] ** 2 + 0.1 * Y
    chex.assert_trees_all_close(jax.jit(choose)(y), choose(y), rtol=1e-3)


def test_an_invalid_first_series_does_not_keep_the_others_from_the_stable_path():
    x = jnp.repeat(jnp.arange(10.0), 10)
    y = jnp.stack([x.at[3].set(jnp.nan), x], axis=1)
    values = jax.jit(lambda x, y: fit_loess(x, y, span=0.08).predict())(x, y)
    assert np.isnan(values[:, 0]).all()
    assert_allclose(values[:, 1], x, atol=1e-5)


def test_host_predictors_are_normalised_inside_a_trace(x64):
    def smooth(y):
        return fit_loess(np.asarray(X)[:, :2], y, degree=1).predict(np.zeros(2))

    y = np.sin(np.arange(len(X)))
    assert_allclose(jax.jit(smooth)(y), smooth(y), rtol=1e-4)
