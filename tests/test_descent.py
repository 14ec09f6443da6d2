import json
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from outside import REFERENCE, load_table, needs_reference

from jaxreg import FitWarning, GradientDescent, Status, fit_linear, fit_loess, reference
from jaxreg._numerics import programs
from jaxreg._optim import cost

x, y = np.arange(1.0, 5), np.array([4.0, 6, 10, 15])
AREA = np.linspace(500, 3000, 40)


def textbook(rate, **options):
    solver = GradientDescent(learning_rate=rate, init=[1, 3], standardize=False, **options)
    return fit_linear(x, y, solver=solver)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_textbook_steps(reduction):
    fit, path = textbook(0.05, reduction=reduction), [np.array([1.0, 3])]
    for _ in range(fit.steps):
        gradient = reference.squared_error_gradient(path[-1], x, y, reduction=reduction)
        path.append(path[-1] - 0.05 * gradient)
    assert_allclose(fit.path, path, atol=1e-12)
    history = [reference.squared_error(theta, x, y, reduction=reduction) for theta in path]
    assert_allclose(fit.history, history, rtol=1e-12)
    assert_allclose(fit.theta, [-0.5, 3.7], rtol=1e-9)


def test_stopping_on_the_cost():
    changes = -np.diff(textbook(0.05, stop="cost", tol=1e-4).history)
    assert changes[-1] < 1e-4 <= changes[:-1].min()


def test_too_few_steps_are_reported():
    with pytest.warns(FitWarning, match="MAX_STEPS"):
        fit = textbook(1e-5)
    assert (fit.status, fit.steps) == (Status.MAX_STEPS, 10_000)
    assert_allclose(fit.theta, fit.path[-1])


@pytest.mark.parametrize("factor", [1.0001, 1.1, 1e6])
def test_divergence_names_the_stable_rate(factor):
    stable = 2 / np.linalg.eigvalsh(reference.squared_error_hessian([0, 0], x, y))[-1]
    with pytest.warns(FitWarning, match=f"DIVERGED.*{stable:.6g}"):
        fit = textbook(factor * stable)
    assert np.isnan([*fit.theta, fit.predict(1)]).all()
    assert fit.history[0] == pytest.approx(0.625)
    assert fit.history[-1] > fit.history[0]


@pytest.mark.parametrize("unit", [1, 1e-12, 1e12])
def test_raw_units_need_no_tuning(unit):
    fit = fit_linear(AREA / unit, (0.2 * AREA + 30) * unit, solver=GradientDescent())
    assert_allclose(fit.theta, [30 * unit, 0.2 * unit**2], rtol=1e-9)
    assert_allclose(fit.path[[0, -1]], [[0, 0], fit.theta])


def test_y_whose_squares_underflow():
    assert_allclose(fit_linear(x, 1e-200 * y, solver=GradientDescent()).coef, [3.7e-200])


def test_constant_y():
    fit = fit_linear(AREA, np.full(40, 1e9 / 7), solver=GradientDescent())
    assert_allclose(fit.predict(AREA), 1e9 / 7, rtol=1e-12)


@needs_reference
@pytest.mark.parametrize("name", ["portland", "boston", "Longley"])
@pytest.mark.slow
def test_real_data(name):
    if name == "Longley":
        case = json.loads((REFERENCE / "nist" / "Longley.json").read_text())
        table = np.c_[case["x"], case["y"]]
    else:
        table = load_table(name).to_numpy(float)
    data = table[:, :-1], table[:, -1]
    fit = fit_linear(*data, solver=GradientDescent())
    assert_allclose(fit.theta, fit_linear(*data).theta, rtol=1e-6)
    if name == "portland":
        assert_allclose(fit.theta, [89.60, 0.1392, -8.738], rtol=1e-4)


@pytest.mark.parametrize(
    "solver",
    [GradientDescent(), GradientDescent(batch_size=4), GradientDescent(optimizer=optax.adam(0.1))],
    ids=["conjugate", "batches", "optax"],
)
def test_solvers_reach_the_direct_answer_and_pickle(rng, solver):
    X = rng.normal(size=(60, 3)) * [1, 100, 0.1] + 50
    data = X, X @ [1, 0.01, -3] + rng.normal(size=60)
    options = {"weights": rng.uniform(size=60), "ridge": 7.0}
    fit, direct = fit_linear(*data, **options, solver=solver), fit_linear(*data, **options)
    assert_allclose(fit.theta, direct.theta, rtol=1e-8)
    assert_allclose(fit.summary().stderr, direct.summary().stderr, rtol=1e-8)
    assert_allclose(fit.history[-1], reference.squared_error(fit.theta, *data, **options))
    assert_array_equal(pickle.loads(pickle.dumps(fit)).path, fit.path)


@pytest.mark.filterwarnings("ignore:MAX_STEPS:jaxreg.FitWarning")
@pytest.mark.parametrize("gap", [1e-5, 1e-7])
@pytest.mark.parametrize("seed", range(4))
def test_nearly_dependent_columns_are_fitted_to_rounding(seed, gap):
    values = np.random.default_rng(seed).normal(size=(200, 4))
    X, y = values[:, :3] @ [[1, 1, 1], [0, gap, 0], [0, 0, 1]], values.sum(axis=1)
    fit = fit_linear(X, y, solver=GradientDescent())
    assert_allclose(fit.predict(X), fit_linear(X, y).predict(X), rtol=0, atol=1e-14 / gap)


@pytest.mark.parametrize("columns", [3, 8])
def test_coefficients_as_right_as_gradients_allow_are_ok(columns, rng):
    turn = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
    X = rng.normal(size=(200, columns)) * np.geomspace(1, 1e-5, columns) @ turn
    y = X.sum(axis=1) + rng.normal(size=200)
    fit, direct = fit_linear(X, y, solver=GradientDescent()), fit_linear(X, y)
    assert fit.status == Status.OK
    assert_allclose(fit.theta, direct.theta, atol=1e-6 * np.abs(direct.theta).max())


def test_dependent_columns():
    X = np.c_[AREA, 3 * AREA + 1, np.sin(AREA)]
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        fit, direct = (fit_linear(X, AREA**0.5, solver=s) for s in (GradientDescent(), None))
    assert_allclose(fit.theta, direct.theta, rtol=1e-8)
    assert_allclose(fit.summary().sigma, direct.summary().sigma, rtol=1e-8)


@pytest.mark.parametrize("gap", [1.0, np.nan])
@pytest.mark.slow
def test_series(gap):
    Y = np.c_[y, [gap, 2, 0, 7]]
    fit = fit_linear(x, Y, solver=GradientDescent(), missing="drop")
    assert_allclose(fit.theta, fit_linear(x, Y, missing="drop").theta)
    assert fit.history.shape == (fit.steps.max() + 1, 2)
    assert_allclose(fit.path[-1], fit.theta)


def test_float32():
    years = jnp.arange(1990.0, 2025)
    fit = fit_linear(years, 5 + 0.3 * (years - 1990), solver=GradientDescent())
    assert fit.history.dtype == jnp.float32
    assert_allclose(fit.theta, [-592, 0.3], rtol=1e-5)


def test_the_textbooks_sampled_steps_each_follow_one_row():
    with pytest.warns(FitWarning, match="MAX_STEPS"):
        path = textbook(0.05, batch_size=1, variance_reduction=False, max_steps=300).path
    design = np.c_[np.ones(4), x]
    possible = -0.05 * (path[:-1] @ design.T - y)[..., None] * design
    misses = np.abs(possible - np.diff(path, axis=0)[:, None]).max(axis=2)
    assert_allclose(misses.min(axis=1), 0, atol=1e-12)
    assert set(misses.argmin(axis=1)) == {0, 1, 2, 3}


@pytest.mark.parametrize("solver", [None, GradientDescent()])
def test_default_fits_follow_the_one_cost(solver, monkeypatch):
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    monkeypatch.setattr(cost, "squared", lambda eta, y: (eta - 3 * y) ** 2 / 2)
    centred = AREA - AREA.mean()
    assert_allclose(fit_linear(centred, centred, solver=solver).coef, [3])
    if solver is None:
        assert_allclose(fit_loess(centred, centred).derivative(0.0), 3)
