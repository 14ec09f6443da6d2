"""Every named loss has all that squared error has, and agrees with `reference`."""

import pickle
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import linprog

from jaxreg import (
    FitWarning,
    GradientDescent,
    Select,
    Status,
    costs,
    fit_linear,
    fit_loess,
    fit_polynomial,
    losses,
    reference,
)
from jaxreg.sklearn import LinearRegressor, LoessRegressor

slow = pytest.mark.slow
LOSSES = {
    "logistic": "logistic",
    "poisson": "poisson",
    "gamma": "gamma",
    "huber": losses.Huber(),
    "bisquare": losses.Bisquare(),
    "quantile": losses.Quantile(0.7),
}
LIKELIHOODS, KINDS = ["logistic", "poisson", "gamma"], ["poisson", "huber", "quantile"]
each_loss, each_kind = (
    pytest.mark.parametrize("name", LOSSES),
    pytest.mark.parametrize("name", KINDS),
)
GRID = np.array([0.3, 2.0, 3.9])


def draw(name, eta, rng):
    if name == "logistic":
        return 1.0 * (rng.logistic(size=eta.shape) < eta)
    if name == "poisson":
        return 1.0 * rng.poisson(np.exp(eta))
    return rng.gamma(3, np.exp(eta) / 3) if name == "gamma" else eta + rng.standard_t(3, eta.shape)


def data(name, n=200, series=()):
    """X (n, 2), y, weights and an offset."""
    rng = np.random.default_rng(0)
    X, offset = rng.uniform(0, 4, (n, 2)), rng.uniform(-0.5, 0.5, n)
    eta = np.sin(X[:, 0]) + 0.3 * X[:, 1] - 0.5 + offset
    return X, draw(name, eta + np.zeros((*series, n)), rng).T, rng.uniform(0.5, 2, n), offset


@each_loss
def test_autodiff_gives_the_closed_forms(name, x64):
    (X, y, w, offset), theta = data(name), np.array([0.2, -0.3, 0.4])
    options = {"loss": LOSSES[name], "offset": offset, "ridge": 3.0, "sigma": 0.7}

    def cost(theta):
        return costs.total(theta, X, y, w, **options)

    found = jax.jit(lambda t: (cost(t), jax.grad(cost)(t), jax.hessian(cost)(t)))(theta)
    forms = reference.total, reference.total_gradient, reference.total_hessian
    for value, form in zip(found, forms, strict=True):
        assert_allclose(value, form(theta, X, y, w, **options), rtol=1e-12, atol=1e-15)


@slow
@each_loss
def test_weights_offset_ridge_and_raw_units(name):
    X, y, w, offset = data(name)
    X, ridge = X * [1e-3, 1e4] + [5, 1.7e9], 0.0 if name == "quantile" else 1e-5
    options = {"loss": LOSSES[name], "weights": 1e3 * w, "offset": offset, "ridge": ridge}
    expected = reference.fit_linear(X - X[0], y, **options)
    fit = fit_linear(X, y, **options)
    assert_allclose(fit.coef, expected[1:], rtol=1e-8)
    assert_allclose(fit.predict(X[0], offset=0, scale="link"), expected[0], rtol=1e-8)


@slow
@each_loss
def test_float32_and_polynomials(name):
    X, y, w, _ = data(name)
    x, y, options = np.float32(X[:, 0]), np.float32(y), {"loss": LOSSES[name], "weights": w}
    fit = fit_polynomial(x, y, 3, **options)
    assert fit.theta.dtype == np.float32
    powers = np.float64(x)[:, None] ** [1, 2, 3]
    assert_allclose(fit.theta, reference.fit_linear(powers, y, **options), atol=2e-4)
    found = fit_loess(x, y, **options).predict(GRID, scale="link")
    assert_allclose(found, reference.local_fit(x, y, GRID, **options), atol=1e-4)


@slow
@each_loss
@pytest.mark.parametrize("order", "CF")
def test_host_rows_that_are_read_in_pieces(name, order):
    X, y, w, offset = data(name, 180_000)
    X, w[::7] = np.asarray(X, order=order), 0
    options = {"loss": LOSSES[name], "weights": w, "offset": offset}
    summary = fit_linear(X, y, **options).summary()
    assert_allclose(summary.theta, reference.fit_linear(X, y, **options), rtol=1e-8)
    if order == "C":
        with jax.enable_x64(True):
            resident = fit_linear(jnp.asarray(X), y, **options).summary()
        for member in ("stderr", "deviance", "null_deviance", "aic", "sigma"):
            if getattr(summary, member) is not None:
                assert_allclose(getattr(summary, member), getattr(resident, member), rtol=1e-8)


@slow
@each_kind
@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("fit", [fit_linear, fit_loess])
def test_many_series_are_each_fitted_alone(name, gaps, fit):
    X, Y, w, offset = data(name, 300, (11,))
    if gaps:
        Y[np.random.default_rng(1).uniform(size=Y.shape) < 0.1] = np.nan
    options = {"loss": LOSSES[name], "weights": w, "offset": offset, "missing": "drop"}
    together = fit(X[:, 0], Y, **options).interval(GRID, offset=0)
    for k in (0, 10):
        alone = fit(X[:, 0], Y[:, k], **options).interval(GRID, offset=0)
        assert_allclose(np.array(together)[..., k], alone, rtol=1e-8)


@slow
@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize("window", [{"span": 0.3}, {"bandwidth": 0.2, "degree": 1}])
def test_local_likelihood_on_the_tree(name, window, monkeypatch):
    X, y, w, offset = data(name, 20_000)
    options = {"loss": name, "weights": w, "offset": None if name == "logistic" else offset}
    monkeypatch.setattr("jaxreg._frontend.loess.engines.refit", None)  # no query may need it
    found = fit_loess(X[:, 0], y, **window, **options).predict(GRID, scale="link")
    assert_allclose(found, reference.local_fit(X[:, 0], y, GRID, **window, **options), atol=1e-10)


@slow
@pytest.mark.parametrize("steepness", [5, 40])
def test_a_steep_or_tied_window_is_not_left_to_a_coarse_rule(steepness, rng):
    x = rng.uniform(-2, 2, 30_000).round(1 if steepness == 5 else 9)
    y, query = draw("logistic", steepness * x, rng), np.linspace(-0.5, 0.5, 101)
    found = fit_loess(x, y, loss="logistic", degree=1).predict(query, scale="link")
    expected = reference.local_fit(x, y, query[::25], loss="logistic", degree=1)
    assert_allclose(found[::25], expected, atol=1e-9)


@slow
@pytest.mark.parametrize("name", ["huber", "bisquare", "quantile"])
@pytest.mark.parametrize("predictors", [1, 2])
def test_local_fits_of_residual_losses_on_many_rows(name, predictors):
    X, y, w, _ = data(name, 20_000)
    x, options = X[:, :predictors], {"loss": LOSSES[name], "weights": w, "span": 0.4, "degree": 1}
    found = fit_loess(x, y, **options).predict(x[:3])
    assert_allclose(found, reference.local_fit(x, y, x[:3], **options), atol=1e-8)


@slow
@each_loss
@pytest.mark.parametrize("n", [200, 1000])
def test_a_local_polynomial_has_the_loesss_value_and_errors(name, n):
    X, y, w, offset = data(name, n)
    fit = fit_loess(X[:, 0], y, loss=LOSSES[name], weights=100 * w, offset=offset)
    assert_allclose(fit.local(1.0).interval(1.0), fit.interval(1.0), rtol=1e-7)


def least_cost(X, y, tau):
    n, design = len(y), np.c_[np.ones(len(y)), X]
    prices = np.r_[np.zeros(design.shape[1]), np.full(n, tau), np.full(n, 1 - tau)]
    bounds = [(None, None)] * design.shape[1] + [(0, None)] * (2 * n)
    return linprog(prices, A_eq=np.c_[design, np.eye(n), -np.eye(n)], b_eq=y, bounds=bounds).fun


@pytest.mark.parametrize("seed", range(12))
def test_a_quantile_is_an_exact_vertex_with_ties(seed):
    rng = np.random.default_rng(seed)
    n, tau = rng.choice([8, 40, 200]), rng.choice([0.01, 0.25, 0.5, 0.9])
    X = np.r_[np.eye(3), rng.integers(0, 3, (n, 3))]
    y = [rng.integers(0, 3, n + 3), X @ [1, 2, 3], 5 * (rng.uniform(size=n + 3) < 0.2)][seed % 3]
    fit = fit_linear(X, y, loss=losses.Quantile(tau))
    r = y - fit.predict(X)
    assert np.sum(r * (tau - (r < 0))) == pytest.approx(least_cost(X, y, tau), abs=1e-11)
    assert np.linalg.matrix_rank(np.c_[np.ones(n + 3), X][np.abs(r) < 1e-12]) == 4


@slow
@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
def test_a_float32_quantile_that_is_ok_is_the_minimum(rng):
    statuses = []
    for _ in range(600):
        X, w = np.float32(rng.normal(size=(6, 3)) ** 3), np.float32(np.exp(2 * rng.normal(size=6)))
        y, loss = np.float32([1e9, *rng.normal(size=5)]), losses.Quantile(0.001)
        fit, theta = (
            each(X, y, weights=w, loss=loss) for each in (fit_linear, reference.fit_linear)
        )
        statuses.append(fit.status)
        if fit.status == Status.OK:
            assert_allclose(fit.theta, theta, atol=0.01 * np.abs(theta).max())
    assert np.count_nonzero(statuses) < 30


@slow
def test_heavy_ties_among_many_rows(rng):
    group = rng.integers(0, 3, 200_000)
    y = rng.poisson(2 + 3 * group)
    fit = fit_linear(np.eye(3)[group, 1:], y, loss=losses.Quantile(0.6))
    expected = [np.quantile(y[group == k], 0.6) for k in range(3)]
    assert_allclose(fit.predict(np.eye(3)[:, 1:]), expected, atol=1e-12)


@slow
def test_a_quantile_with_a_ridge_is_the_minimum(rng):
    X, y, w, _ = data("quantile")
    options = {"loss": LOSSES["quantile"], "ridge": 3e-28}
    theta = fit_linear(X, 1e30 * y, weights=w, **options).theta
    least = reference.total(theta, X, 1e30 * y, w, **options)
    for step in 1e24 * rng.normal(size=(50, 3)):
        assert reference.total(theta + step, X, 1e30 * y, w, **options) > least


@slow
@pytest.mark.parametrize("fit", [fit_linear, fit_loess])
def test_a_list_of_quantiles_adds_an_axis(fit):
    X, Y, _, offset = data("quantile", series=(2,))
    found = fit(X[:, 0], Y, loss=losses.Quantile([0.1, 0.7, 0.9]), offset=offset)
    alone = fit(X[:, 0], Y[:, 1], loss=losses.Quantile(0.7), offset=offset)
    assert found.predict(GRID, offset=GRID).shape == (3, 2, 3)
    assert_allclose(found.predict(GRID, offset=GRID)[:, 1, 1], alone.predict(GRID, offset=GRID))
    assert_allclose(found.stderr(GRID)[:, 1, 1], alone.stderr(GRID))


@pytest.mark.parametrize("name", ["huber", "quantile"])
def test_a_loss_of_the_residual_ignores_units_and_a_wild_value(name):
    X, y, w, _ = data(name)
    y[5], options = 1e3, {"loss": LOSSES[name], "weights": w}
    expected = fit_linear(X, y, **options).summary()
    for unit in (1e-200, 1e200):
        found = fit_linear(X, unit * np.where(y > 999, 1e36, y), **options).summary()
        assert_allclose(found.theta / unit, expected.theta, rtol=1e-9)
        assert_allclose(found.stderr / unit, expected.stderr, rtol=1e-9)


def test_a_robust_fit_of_mostly_exact_rows():
    x = np.arange(30.0)
    y = np.where(x % 10 == 3, 100, 1 + 2 * x)
    assert_allclose(fit_linear(x, y, loss="huber").theta, [1, 2], rtol=1e-12)
    assert_allclose(fit_linear(x, 0 * y, loss="huber").theta, 0)


@slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_series_that_separates_leaves_the_others_alone(dtype):
    X, y, *_ = data("logistic")
    dummy = np.arange(200) < 3
    X, quasi = np.c_[X, dummy].astype(dtype), np.where(dummy, 1, y)
    y[:3] = 0, 1, 0
    table = np.c_[X[:, 0] > 2, quasi, 0 * y, y].astype(dtype)
    with pytest.warns(FitWarning, match="SEPARATED in 3 of 4"):
        fit = fit_linear(X, table, loss="logistic")
    assert_array_equal(fit.status, [Status.SEPARATED] * 3 + [Status.OK])
    assert np.isnan(fit.summary().stderr[:, :3]).all()
    # The intercept is 6e-4 beside terms near 1, so it is only as good as their rounding.
    expected, rounding = reference.fit_linear(X, y, loss="logistic"), 2 * np.finfo(dtype).eps
    assert_allclose(fit.theta[:, 3], expected, rtol=1e-5, atol=rounding)
    assert_array_equal(fit.predict(X)[:, 0].round(3 if dtype is np.float64 else 0), table[:, 0])
    assert fit_linear(X, table[:, :2], loss="logistic", ridge=0.1).status.tolist() == [0, 0]


def test_what_is_only_nearly_separated_is_fitted():
    x = np.r_[np.arange(100.0), 1e6]
    y = np.where((x == 49) | (x > 50), 1, 0)
    fit = fit_linear(x, y, loss="logistic")
    assert_allclose(fit.theta, reference.fit_linear(x[:-1], y[:-1], loss="logistic"), rtol=1e-7)


@slow
@pytest.mark.parametrize("n", [100, 1000])
def test_a_separated_window_predicts_its_limit(n, rng):
    x = np.linspace(0, 10, n)
    y = np.select([x < 3, x > 7], [0, 1], np.arange(n) % 2)
    fit = fit_loess(x, y, loss="logistic", span=0.2, degree=1)
    assert_array_equal(fit.status_at([1, 5, 9]), [Status.SEPARATED, 0, Status.SEPARATED])
    with pytest.warns(FitWarning, match="SEPARATED in 2 of 2"):
        assert_array_equal(fit.predict([1, 9]), [0, 1])
    with pytest.warns(FitWarning, match="SEPARATED"):
        assert np.isnan(fit.stderr([1, 9])).all()
    with pytest.warns(FitWarning, match="SEPARATED"):
        assert fit_loess(x, y, loss="poisson", span=0.2, degree=1).predict(1) == 0


@slow
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_intervals_cover_where_the_model_is_true(name, rng):
    x = np.linspace(0, 4, 400)
    eta, truth = 0.4 * x - 0.5, getattr(losses, name).mean(0.4 * GRID - 0.5)
    Y = draw(name, np.repeat(eta[:, None], 2000, axis=1), rng)
    for fit in (fit_linear(x, Y, loss=name), fit_loess(x, Y, loss=name, degree=1)):
        lower, upper = fit.interval(GRID)
        covered = np.mean((np.asarray(truth) > lower.T) & (np.asarray(truth) < upper.T), axis=0)
        assert np.all((covered > 0.93) & (covered < 0.97)), covered


@slow
@pytest.mark.parametrize("name", ["huber", "bisquare", "quantile"])
def test_local_errors_of_residual_losses_match_the_scatter(name, rng):
    x = np.linspace(0, 4, 600)
    fit = fit_loess(x, x[:, None] + rng.normal(size=(600, 400)), loss=LOSSES[name], degree=1)
    ratios = fit.stderr(GRID).mean(axis=1) / fit.predict(GRID).std(axis=1)
    assert_allclose(ratios, 1, rtol=0.1)


@slow
@pytest.mark.parametrize("n", [200, 1000])
def test_the_responses_scale_follows_the_chain_rule(n):
    X, y, *_ = data("logistic", n)
    fit = fit_loess(X[:, 0], y, loss="logistic")
    eta, slope, bend = (fit.derivative(GRID, k, scale="link") for k in range(3))
    p = 1 / (1 + np.exp(-eta))
    assert_allclose(fit.derivative(GRID), p * (1 - p) * slope)
    assert_allclose(fit.derivative(GRID, 2), p * (1 - p) * (bend + (1 - 2 * p) * slope**2))
    assert_allclose(fit.stderr(GRID), p * (1 - p) * fit.stderr(GRID, scale="link"))
    assert_allclose(fit.interval(GRID), stats.logistic.cdf(fit.interval(GRID, scale="link")))
    rows = np.array([[1, 2, 4], [0, 1, 4]])  # η and its slope at 2
    by_eta = p[1] * (1 - p[1]) * np.array([(1 - 2 * p[1]) * slope[1], 1]) @ rows
    variance = by_eta @ fit.local(2.0).summary().covariance @ by_eta
    assert_allclose(fit.stderr(2.0, 1), np.sqrt(variance), rtol=1e-7)


@slow
def test_a_users_loss_with_a_falling_link():
    X, y, w, offset = data("poisson")
    loss = losses.Loss(lambda eta, y: jnp.exp(-eta) + y * eta, mean=lambda eta: jnp.exp(-eta))
    found = fit_linear(X, y, loss=loss, offset=-offset)
    named = fit_linear(X, y, loss="poisson", offset=offset, cov="HC0")
    assert_allclose(found.stderr(X, offset=-w), named.stderr(X, offset=w), rtol=1e-8)
    lower, upper = pickle.loads(pickle.dumps(found)).interval(X, offset=0)
    assert np.all((lower < named.predict(X, offset=0)) & (named.predict(X, offset=0) < upper))


def test_an_offset_with_squared_error():
    X, y, _, offset = data("huber")
    assert_allclose(
        fit_linear(X, y, offset=offset).predict(X, offset=offset),
        fit_linear(X, y - offset).predict(X) + offset,
    )
    x = X[:, 0]
    assert_allclose(fit_loess(x, y, offset=offset).predict(), fit_loess(x, y - offset).predict())


@slow
@each_loss
def test_selection_scores_are_near_true_leave_one_out(name):
    X, y, *_ = data(name, 120)
    x, loss = X[:, 0], LOSSES[name]
    score = getattr(losses, name, loss).score
    without = 1 - np.eye(120)
    tables = np.repeat(y[:, None], 120, axis=1)

    def left_out(fit):
        with jax.enable_x64(True):
            return float(score(np.diagonal(fit.predict(x, scale="link")), y).mean())

    found = fit_polynomial(x, y, Select([0, 2]), loss=loss).selection
    true = left_out(fit_polynomial(x, tables, 2, loss=loss, weights=without))
    assert found.best == 2
    assert found.scores[1] == pytest.approx(true, rel=0.03)
    found = fit_loess(x, y, bandwidth=Select([0.7, 50]), degree=1, loss=loss).selection
    true = left_out(fit_loess(x, tables, bandwidth=0.7, degree=1, loss=loss, weights=without))
    assert found.scores[0] == pytest.approx(true, rel=0.03)


@slow
@pytest.mark.parametrize("name", ["logistic", "gamma", "huber", "bisquare"])
def test_descent_reaches_the_same_minimum(name):
    X, y, w, offset = data(name)
    options = {"loss": LOSSES[name], "weights": w, "offset": offset}
    fit = fit_linear(X, y, solver=GradientDescent(), **options)
    assert fit.steps > 0
    assert_allclose(fit.theta, reference.fit_linear(X, y, **options), rtol=1e-7)


@slow
@each_kind
@pytest.mark.parametrize(("fit", "n"), [(fit_linear, 60), (fit_loess, 60), (fit_loess, 400)])
def test_gradients_of_a_band(name, fit, n, x64):
    X, y, w, offset = data(name, n)

    def band(t):
        x, ridge = X[:, 0] + t[0] * X[:, 1], {"ridge": 20 + t[3]} if fit is fit_linear else {}
        options = {"weights": w + t[2] * X[:, 0], "offset": offset + t[3] * w, **ridge}
        return (
            fit(x, y * (1 + t[1] * w), loss=LOSSES[name], **options)
            .interval(GRID, offset=0)[1]
            .sum()
        )

    zero = np.zeros(4)
    expected = [(band(h) - band(-h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    assert_allclose(jax.jit(jax.grad(band))(zero), expected, rtol=1e-4, atol=1e-6)


@slow
def test_a_batch_of_settings_and_of_bad_values():
    X, y, *_ = data("huber")
    for make, values in [(losses.Huber, [0.5, 2.0]), (losses.Quantile, [0.2, 0.6])]:
        found = jax.vmap(lambda v, make=make: fit_linear(X, y, loss=make(v)).theta)(
            jnp.array(values)
        )
        assert_allclose(found, [fit_linear(X, y, loss=make(v)).theta for v in values], atol=1e-4)
    counts = jnp.abs(jnp.stack([y, y])).at[0, 0].set(-1)
    fits = jax.vmap(lambda y: fit_linear(X, y, loss="poisson"))(counts)
    assert_array_equal(fits.status, [Status.INVALID, Status.OK])


@slow
@each_kind
def test_rows_on_a_mesh(name, x64):
    X, y, w, offset = data(name)
    rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    put = [jax.device_put(a, rows) for a in (X, y, w, offset)]
    found = fit_linear(*put[:2], loss=LOSSES[name], weights=put[2], offset=put[3]).summary()
    expected = fit_linear(X, y, loss=LOSSES[name], weights=w, offset=offset).summary()
    assert_allclose([found.theta, found.stderr], [expected.theta, expected.stderr], rtol=1e-8)


@slow
@each_kind
def test_a_loss_works_inside_a_callers_shard_map_and_under_a_transfer_guard(name):
    X, Y, *_ = data(name, 300, (4,))

    def both(y):
        fits = (fit(X[:, 0], y[0], loss=LOSSES[name]) for fit in (fit_linear, fit_loess))
        return jnp.stack([fit.predict(GRID) for fit in fits])[None]

    mesh, spec = jax.sharding.Mesh(jax.devices(), ("series",)), jax.P("series")
    found = jax.jit(jax.shard_map(both, mesh=mesh, in_specs=spec, out_specs=spec))(Y.T)
    with jax.transfer_guard("disallow"):
        expected = fit_linear(X[:, 0], Y[:, 3], loss=LOSSES[name]).predict(GRID)
    assert_allclose(found[3, 0], expected, atol=1e-4)


@slow
def test_summaries_have_what_the_loss_gives_a_meaning():
    X, y, w, _ = data("gamma", 1000)
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=1000), "dose": X[:, 0]})
    squared = fit_linear(frame, y, weights=w).summary()
    assert_allclose(squared.deviance, squared.dispersion * 997)
    assert_allclose(1 - squared.deviance / squared.null_deviance, squared.r2)
    gamma, huber = (fit_linear(frame, y, loss=loss).summary() for loss in ("gamma", "huber"))
    assert [gamma.sigma, gamma.r2, huber.deviance, huber.aic] == [None] * 4
    assert "deviance" in str(gamma)
    assert "deviance" not in str(huber)
    # A window that weighs all rows alike is the global fit.
    line = fit_linear(X[:, 0], y, loss="gamma", weights=w)
    flat = fit_loess(X[:, 0], y, loss="gamma", weights=w, bandwidth=1e6, degree=1)
    for member in ("deviance", "null_deviance", "dispersion", "df_resid"):
        assert_allclose(getattr(flat.summary(), member), getattr(line.summary(), member))
    assert_allclose(flat.stderr(GRID), line.stderr(GRID))
    assert "gamma loss" in str(flat.summary())


@slow
def test_the_estimators_take_a_loss():
    X, y, *_ = data("poisson")
    for estimator, fit in [(LinearRegressor, fit_linear), (LoessRegressor, fit_loess)]:
        found = estimator(loss="poisson").fit(X, y).predict(X)
        assert_allclose(found, fit(X, y, loss="poisson").predict(X))


T, COUNTS = np.arange(20.0), np.arange(20) % 3


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fit_linear(T, COUNTS, loss="logistic"), "first in row 2.*from 0 to 1"),
        (lambda: fit_loess(T, -COUNTS, loss="poisson"), "at least 0"),
        (lambda: fit_linear(T, COUNTS, loss="gamma"), "above 0"),
        (lambda: fit_linear(T, T, loss=losses.Quantile([0.5, 1])), "between 0 and 1"),
        (lambda: fit_linear(T, T, loss=losses.Huber(0)), "above 0"),
        (lambda: fit_linear(T, T, loss=losses.Huber), "instance"),
        (lambda: fit_linear(T, T, loss=losses.Quantile(), cov="HC3"), "Leave cov out"),
        (lambda: fit_linear(T, T, loss=losses.Quantile(), solver=GradientDescent()), "kink"),
        (lambda: fit_loess(T, T, loss="huber", span=Select(criterion="gcv")), "loocv"),
        (lambda: fit_linear(T, T, offset=T[1:]), "offset has shape"),
        (lambda: fit_linear(T, T, loss="poisson", offset=T * np.nan), "offset has 20 missing"),
        (lambda: fit_linear(T, T, offset=T).predict(T), "Pass offset="),
        (lambda: fit_linear(T, T).predict(T, scale="logit"), "scale must be"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


@slow
@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 9999), (np.float64, 1e9)])
@pytest.mark.parametrize("traced", [False, True])
def test_a_far_x_that_saturates_is_no_separation(dtype, far, traced, rng):
    x = np.append(rng.normal(size=100), far).astype(dtype)
    y = draw("logistic", x, rng).astype(dtype)
    expected = fit_linear(np.float64(x[:-1]), y[:-1], loss="logistic").summary()
    with jax.enable_x64(dtype is np.float64):
        fit = partial(fit_linear, loss="logistic")
        found = (jax.jit(fit) if traced else fit)(x, y).summary()
    assert_allclose([found.theta, found.stderr], [expected.theta, expected.stderr], atol=2e-4)


@slow
def test_counts_of_very_different_sizes_in_float32():
    x, y = np.float32([0, 0, 1, 1]), np.float32([1, 1, 2e5, 2e5])
    summary = fit_linear(x, y, loss="poisson").summary()
    assert_allclose(summary.theta, [0, np.log(2e5)], atol=1e-4)
    assert_allclose(summary.stderr, 0.5**0.5, rtol=1e-3)


@pytest.mark.parametrize("loss", [losses.Quantile(0.5), "huber"])
def test_errors_that_would_be_rounding_are_nan(loss, rng):
    y = np.where(rng.uniform(size=200) < 0.85, 0, rng.normal(size=200))
    fit = fit_linear(np.arange(200), y, loss=loss)
    with nullcontext() if loss == "huber" else pytest.warns(FitWarning, match="residuals are tied"):
        assert np.isnan(fit.summary().stderr).all()


@slow
def test_a_large_offset_changes_no_local_error():
    X, y, *_ = data("poisson", 300)
    x, y = np.float32(X[:, 0]), np.float32(y)
    near, far = (fit_loess(x, y, loss="poisson", offset=0 * x + k) for k in (0, 45))
    assert_allclose(far.stderr(GRID, scale="link"), near.stderr(GRID, scale="link"), rtol=1e-3)


@slow
def test_an_interval_across_a_links_pole_is_nan():
    X, y, *_ = data("huber")
    loss = losses.Loss(lambda eta, y: (eta - y) ** 2, mean=lambda eta: 1 / eta)
    fit = fit_linear(X[:, 0], y, loss=loss)
    assert np.isnan(fit.interval(0.01 - fit.intercept / fit.coef[0])).all()
