"""A loss written in one line gives linear and local fits, errors and gradients."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

from jaxreg import FitWarning, GradientDescent, Status, fit_linear, fit_loess, fit_polynomial

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(200, 3)) * [1, 30, 0.1] + [0, 500, 2], RNG.uniform(0.5, 2, 200)
Y = 1 + X @ [2, 0.1, -5] + RNG.standard_cauchy(200)
T = RNG.uniform(0, 6, 200)
CURVE, QUERY = np.sin(T) + 0.3 * RNG.standard_cauchy(200), np.array([0.0, 1.3, 3.1, 6.2])
SOLVERS = pytest.mark.parametrize("solver", [None, GradientDescent()], ids=["newton", "descent"])


def pseudo_huber(eta, y):
    return jnp.sqrt(1 + (eta - y) ** 2)


def logistic(eta, y):
    return jax.nn.softplus(eta) - y * eta


def poisson(eta, y):
    return jnp.exp(eta) - y * eta


# Each loss with its first and second derivatives, by hand.
BY_HAND = {
    pseudo_huber: lambda e, y: (s := np.hypot(1, e - y), (e - y) / s, s**-3),
    logistic: lambda e, y: (np.logaddexp(0, e) - y * e, (p := 1 / (1 + np.exp(-e))) - y, p - p * p),
    poisson: lambda e, y: (np.exp(e) - y * e, np.exp(e) - y, np.exp(e)),
}


def scipys(loss, columns, y, w=1.0, ridge=0.0):
    """SciPy's minimum, and its sandwich covariance."""
    design = np.c_[np.ones(len(y)), columns]
    q, r = np.linalg.qr(design)
    to_theta = np.linalg.inv(r)
    penalty = ridge * to_theta[1:].T @ to_theta[1:]

    def parts(u):
        value, slope, curvature = (w * a for a in BY_HAND[loss](q @ u, y))
        hessian = q.T * curvature @ q + penalty
        return value.sum() + u @ penalty @ u / 2, q.T @ slope + penalty @ u, hessian, slope

    start = q.sum(axis=0) * (np.log(y.mean()) if loss is poisson else 0)
    u = minimize(
        lambda u: parts(u)[:2], start, jac=True, hess=lambda u: parts(u)[2], method="trust-exact"
    ).x
    for _ in range(3):  # SciPy stops where the cost no longer changes
        u -= np.linalg.solve(parts(u)[2], parts(u)[1])
    pulls = to_theta @ np.linalg.solve(parts(u)[2], q.T * parts(u)[3])
    return to_theta @ u, pulls @ pulls.T


def scipys_local(loss, x, y, point, span, degree=2, w=1.0):
    distance = np.abs(x - point)
    u = np.minimum(distance / np.sort(distance)[int(span * len(x)) - 1], 1)
    columns, weights = (x - point)[:, None] ** np.arange(1, degree + 1), w * (1 - u**3) ** 3
    return scipys(loss, columns[u < 1], y[u < 1], weights[u < 1])


@SOLVERS
@pytest.mark.parametrize("ridge", [0.0, 3.0])
def test_a_linear_fit_is_scipys_minimum(solver, ridge):
    fit = fit_linear(X, Y, loss=pseudo_huber, weights=W, ridge=ridge, solver=solver)
    theta, covariance = scipys(pseudo_huber, X, Y, W, ridge)
    assert_allclose(fit.theta, theta, rtol=1e-8)
    assert_allclose(fit.summary().covariance, covariance, rtol=1e-7)
    assert_allclose(fit.predict(X), theta[0] + X @ theta[1:], rtol=1e-9)
    if solver is not None:
        assert_allclose(fit.path[[0, -1]], [np.zeros(4), theta], atol=1e-7)
        assert fit.history[0] == pytest.approx(np.average(np.hypot(1, Y), weights=W))
        assert np.all(np.diff(fit.history) < 1e-12)


@SOLVERS
def test_a_local_fit_is_scipys_minimum(solver):
    fit = fit_loess(T, CURVE, loss=pseudo_huber, span=0.4, weights=W, solver=solver)
    thetas, covariances = zip(
        *(scipys_local(pseudo_huber, T, CURVE, point, 0.4, w=W) for point in QUERY), strict=True
    )
    for order in (0, 1):
        errors = np.sqrt(np.array(covariances)[:, order, order])
        assert_allclose(fit.derivative(QUERY, order), np.array(thetas)[:, order], atol=1e-8)
        assert_allclose(fit.stderr(QUERY, order), errors, rtol=1e-7)
    assert_allclose(np.diff(fit.interval(QUERY), axis=0)[0], 2 * 1.959964 * fit.stderr(QUERY))
    local = fit.local(QUERY[1])
    assert_allclose(local.predict(QUERY[1]), thetas[1][0], atol=1e-8)
    assert_allclose(local.stderr(QUERY[1]), fit.stderr(QUERY[1]), rtol=1e-7)


@pytest.mark.parametrize("span", [0.01, 0.6])
def test_a_local_fit_on_many_rows(span, rng):
    x = rng.uniform(0, 6, 6000)
    y = rng.poisson(np.exp(1 + np.sin(x)))
    expected = [scipys_local(poisson, x, y, point, span, 1)[0][0] for point in QUERY]
    assert_allclose(fit_loess(x, y, loss=poisson, span=span, degree=1).predict(QUERY), expected)


@SOLVERS
def test_squared_error_as_a_users_loss_is_the_default_fit(solver):
    options = {"loss": lambda eta, y: (eta - y) ** 2, "weights": W, "solver": solver}
    for cov in ("HC0", "HC3"):
        found, default = fit_linear(X, Y, cov=cov, **options), fit_linear(X, Y, weights=W, cov=cov)
        assert_allclose(found.theta, default.theta, rtol=1e-8)
        assert_allclose(found.summary().p, default.summary().p, rtol=1e-7)
    found, default = fit_polynomial(T, CURVE, 3, **options), fit_polynomial(T, CURVE, 3, weights=W)
    assert_allclose(found.theta, default.theta, rtol=1e-8)
    assert_allclose(
        fit_loess(T, CURVE, **options).predict(),
        fit_loess(T, CURVE, weights=W).predict(),
        atol=1e-9,
    )


@pytest.mark.parametrize("mean", [0.05, 1e6])
def test_a_link_needs_no_start(mean, rng):
    y = rng.poisson(mean * np.exp(X[:, 0]))
    assert_allclose(fit_linear(X, y, loss=poisson).theta, scipys(poisson, X, y)[0], rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_newton_needs_no_tuning_in_any_units(unit):
    found = fit_linear(
        X / unit, Y * unit, loss=lambda e, y: unit * pseudo_huber(e / unit, y / unit)
    )
    assert_allclose(found.coef / unit**2, scipys(pseudo_huber, X, Y)[0][1:], rtol=1e-8)


def test_a_loss_that_is_nearly_a_kink_or_not_convex():
    wild = np.where(np.arange(200) == 5, 1e12, 1e4 * Y)
    design = np.c_[np.ones(200), X]
    residuals = fit_linear(X, wild, loss=pseudo_huber).predict(X) - wild
    assert_allclose(residuals / np.hypot(1, residuals) @ design / design.sum(axis=0), 0, atol=1e-8)
    residuals = fit_linear(X, Y, loss=lambda eta, y: jnp.log1p((eta - y) ** 2)).predict(X) - Y
    assert_allclose(residuals / (1 + residuals**2) @ design, 0, atol=1e-7)
    assert np.median(np.abs(residuals)) < 1.5


def test_float32():
    fit = fit_linear(np.float32(X), np.float32(Y), loss=pseudo_huber)
    assert fit.theta.dtype == np.float32
    assert_allclose(fit.theta, scipys(pseudo_huber, X, Y)[0], rtol=1e-3)
    found = fit_loess(np.float32(T), np.float32(CURVE), loss=pseudo_huber).predict()
    assert_allclose(found, fit_loess(T, CURVE, loss=pseudo_huber).predict(), atol=1e-4)


@pytest.mark.parametrize("fit", [fit_linear, fit_loess])
def test_series_with_gaps_and_a_loss_that_is_not_finite_there(fit):
    def gamma(eta, y):
        return y * jnp.exp(-eta) + eta - jnp.log(y)

    table = np.where(RNG.uniform(size=(200, 2)) < 0.2, np.nan, RNG.gamma(2, size=(200, 2)))
    together = fit(T, table, loss=gamma, missing="drop")
    for k, y in enumerate(table.T):
        alone = fit(T[y > 0], y[y > 0], loss=gamma)
        assert_allclose(
            np.array(together.interval(QUERY))[..., k], alone.interval(QUERY), rtol=1e-8
        )


def test_a_minimum_at_infinity_is_not_ok():
    table = np.c_[T > 3, RNG.uniform(size=200) < 0.5]
    with pytest.warns(FitWarning, match="MAX_STEPS in 1 of 2"):
        fit = fit_linear(T, table, loss=logistic)
    assert_array_equal(fit.status, [Status.MAX_STEPS, Status.OK])
    assert_allclose(fit.theta[:, 1], scipys(logistic, T, table[:, 1])[0])
    with pytest.warns(FitWarning, match="DIVERGED.*not finite"):
        assert np.isnan(fit_linear(T, CURVE, loss=lambda eta, y: jnp.log(eta * y)).theta).all()


def test_a_tolerance_does_not_excuse_a_minimum_at_infinity():
    with pytest.warns(FitWarning, match="MAX_STEPS"):
        fit = fit_linear(T, T > 3, loss=logistic, solver=GradientDescent(tol=1e-6))
    assert np.isnan(fit.summary().stderr).all()


@pytest.mark.parametrize("seed", [1, 4])
def test_far_rows_of_a_gaussian_window_do_not_end_the_search(seed):
    x, y = np.linspace(0, 10, 60), np.random.default_rng(seed).poisson(5, 60)
    found = fit_loess(x, y, loss=poisson, bandwidth=0.4).predict()
    near = x < 4.6
    expected = scipys(poisson, np.c_[x, x**2][near], y[near], np.exp(-((x[near] / 0.4) ** 2) / 2))
    assert found[0] == pytest.approx(expected[0][0], rel=1e-6)


def test_a_window_that_is_fitted_exactly_has_no_error():
    x = np.arange(30.0)
    assert np.isnan(fit_loess(x, np.sin(x), loss=pseudo_huber, span=5 / 30).stderr(3))


def test_a_changed_derivative_rule_is_never_stale():
    for shift in (0.5, 0.0):
        loss = jax.custom_jvp(lambda eta, y: (eta - y) ** 2 / 2)
        loss.defjvp(lambda p, t, f=loss, d=shift: (f(*p), (p[0] - p[1] - d) * (t[0] - t[1])))
        assert_allclose(fit_linear(T, Y, loss=loss).theta, fit_linear(T, Y + shift).theta)


def test_dependent_columns():
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        fit = fit_linear(np.c_[X, X[:, 0]], Y, loss=pseudo_huber)
    theta, covariance = scipys(pseudo_huber, X, Y)
    assert_allclose(fit.theta, [theta[0], theta[1] / 2, *theta[2:], theta[1] / 2])
    assert_allclose(fit.summary().stderr[:4], np.sqrt(np.diag(covariance)) * [1, np.nan, 1, 1])


@pytest.mark.parametrize(
    "solver",
    [
        GradientDescent(learning_rate=1.0),
        GradientDescent(batch_size=16),
        GradientDescent(optimizer=optax.lbfgs(), tol=1e-8),
    ],
    ids=["rate", "batches", "optax"],
)
def test_every_descent_follows_the_loss(solver):
    fit = fit_linear(X, Y, loss=pseudo_huber, solver=solver)
    assert_allclose(fit.theta, scipys(pseudo_huber, X, Y)[0], rtol=1e-6)


@pytest.mark.parametrize("fit", [fit_linear, fit_loess])
@pytest.mark.slow
def test_derivatives_by_the_data_and_by_what_the_loss_closes_over(fit, x64):
    def band(t):
        def loss(eta, y):
            return jnp.sqrt((1 + t[0]) ** 2 + (eta - y) ** 2.0)

        x, y, w = T[:40] + t[1] * W[:40], CURVE[:40] * (1 + t[1]), W[:40] + t[1]
        return fit(x, y, weights=w, loss=loss).interval(QUERY[1:3])[1].sum()

    def slopes(f, t):
        return np.array([(f(t + h) - f(t - h)) / 2e-4 for h in 1e-4 * np.eye(2)])

    zero = np.zeros(2)
    gradient = jax.jit(jax.grad(band))
    assert_allclose(gradient(zero), slopes(band, zero), rtol=1e-5)
    in_a_loop = jax.jit(jax.hessian(lambda t: jax.lax.map(band, t[None])[0]))
    assert_allclose(in_a_loop(zero), slopes(gradient, zero), rtol=1e-4)


@pytest.mark.parametrize("fit", [fit_linear, fit_loess])
@pytest.mark.slow
def test_a_batch_of_losses(fit):
    def value(k):
        return fit(T, CURVE, loss=lambda eta, y: jnp.hypot(k, eta - y)).predict(QUERY)

    assert_allclose(jax.vmap(value)(jnp.array([0.5, 2])), [value(0.5), value(2.0)], atol=1e-4)


def test_members_that_assume_squared_error_are_absent():
    linear = fit_linear(X, Y, loss=pseudo_huber).summary()
    curve = fit_loess(T, CURVE, loss=lambda eta, y: pseudo_huber(eta, y), span=0.4, weights=W)
    assert [linear.sigma, linear.r2, linear.aic, curve.summary().sigma] == [None] * 4
    assert "sigma" not in str(linear) + str(curve.summary())
    assert_array_equal(pickle.loads(pickle.dumps(curve)).predict(), curve.predict())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fit_linear(T, Y, loss="hinge"), "loss, if text"),
        (lambda: fit_linear(T, Y, loss=3), "JAX function"),
        (lambda: fit_linear(T, Y, loss=lambda eta: eta), r"\(eta, y\)"),
        (lambda: fit_linear(T, Y, loss=lambda eta, y: np.cosh(eta - y)), "jax.numpy"),
        (lambda: fit_linear(T, Y, loss=lambda eta, y: eta if eta > y else y), "jnp.where"),
        (lambda: fit_linear(T, Y, loss=lambda eta, y: W * eta), "one number"),
        (lambda: fit_linear(T, Y, loss=lambda eta, y: (eta - y) ** 2 / y.var()), "combines rows"),
        (lambda: fit_linear(T, Y, loss=logistic).interval(T, kind="prediction"), "scatter"),
        (lambda: fit_loess(T, Y, loss=logistic, robust_iters=1), "robust loss"),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
def test_what_has_no_meaning_is_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
