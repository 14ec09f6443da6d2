"""Varying coefficients."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from outside import load_model, model_cases

from jaxreg import (
    FitWarning,
    GradientDescent,
    Select,
    Status,
    fit_linear,
    fit_loess,
    losses,
    reference,
)

slow = pytest.mark.slow
GWR = {"degree": 0, "kernel": "biweight", "span": 0.3}
SIZES = [150, pytest.param(900, marks=slow)]


def sites(n, q=2):
    rng = np.random.default_rng(n)
    x, z = rng.uniform(0, 10, (n, 2)), rng.normal(size=(n, q))
    return x, z, 100 + z[:, 0] * np.sin(x[:, 0] / 3) + rng.normal(size=n) / 2


@pytest.mark.parametrize("name", model_cases("gwr"))
def test_mgwrs_values(name):
    case = load_model(name)
    params, x, y = case["params"], np.array(case["coords"]), np.array(case["y"])
    size = {"bandwidth": params["bandwidth"]}
    fit = fit_loess(
        x,
        y,
        covariates=case["X"],
        loss={"gaussian": "squared"}.get(params["family"], params["family"]),
        offset=case["offset"],
        degree=0,
        kernel={"bisquare": "biweight"}.get(params["kernel"], params["kernel"]),
        metric="great_circle" if params["spherical"] else "euclidean",
        normalize=False,
        **size if params["fixed"] else {"span": params["bandwidth"] / len(y)},
    )
    summary = fit.summary()
    found = {
        "coef": fit.coefficients(),
        "query_coef": fit.coefficients(case["query_coords"]),
        "se": fit.coefficient_stderr() * np.sqrt(case["sigma2"] / summary.dispersion),
        "fitted": fit.predict(offset=case["offset"]),
        "trace_hat": summary.trace_hat,
        "deviance": summary.deviance,
    }
    # mgwr stretches an adaptive radius by 1e-7.
    tolerance = 1e-10 if params["fixed"] else 1e-6
    for key, values in found.items():
        assert_allclose(values, case[key], rtol=0, atol=tolerance * np.abs(case[key]).max())


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("degree", [0, 1])
def test_coefficients_errors_and_values_are_the_closed_forms(n, degree):
    x, z, y = sites(n)
    options = GWR | {"degree": degree, "covariates": z + 1000}
    fit, query, new = fit_loess(x, y, **options), x[:6].reshape(2, 3, 2) + 0.1, [1000.5, 999]
    for points in None, query:
        expected = reference.loess_coefficients(x, y, points, **options)
        assert_allclose(fit.coefficients(points), expected.coefficients, rtol=1e-8, atol=1e-9)
        assert_allclose(fit.coefficient_stderr(points), expected.stderr, rtol=1e-9)
    options["query_covariates"] = new
    assert_allclose(fit.predict(query, covariates=new), reference.loess(x, y, query, **options))
    assert_allclose(fit.predict(covariates=new), reference.loess(x, y, **options))
    expected = reference.loess_statistics(x, y, query, order=degree, **options)
    assert_allclose(fit.stderr(query, degree, covariates=new), expected.stderr)
    assert_allclose([fit.summary().sigma, fit.summary().df_resid], expected[:2])


@pytest.mark.parametrize("n", SIZES)
def test_weights_robustness_and_gaps_in_many_series(n):
    x, z, y = sites(n)
    rng = np.random.default_rng(1)
    Y, w = y[:, None, None] + rng.standard_t(2, (n, 2, 3)), rng.uniform(0.5, 2, n)
    Y[rng.random(Y.shape) < 0.05], z[7, 1] = np.nan, np.nan
    fit = fit_loess(x, Y, covariates=z, weights=w, robust_iters=1, missing="drop", **GWR)
    assert fit.coefficients().shape == (n, 3, 2, 3)
    used = np.isfinite(Y[:, 1, 2] + z[:, 1])
    expected = reference.loess_coefficients(
        x[used], Y[used, 1, 2], x[:9], covariates=z[used], weights=w[used], robust_iters=1, **GWR
    )
    assert_allclose(fit.coefficients()[:9, :, 1, 2], expected.coefficients)
    assert_allclose(fit.coefficient_stderr(x[:9])[..., 1, 2], expected.stderr)
    assert_array_equal(np.flatnonzero(np.isnan(fit.predict()[:, 0, 0])), [7])


@pytest.mark.parametrize("n", [150, pytest.param(5000, marks=slow)])
def test_a_covariate_that_is_constant_in_some_windows_spoils_nothing_else(n):
    x, z, y = sites(n)
    # Constant in the west, but for its last digit.
    z[:, 0] = np.where(x[:, 0] < 6, 0.3 + 2.0**-54 * (np.arange(n) % 2), z[:, 0])
    options, query = GWR | {"span": 0.1}, np.array([[1.0, 5], [9, 5]])
    fit = fit_loess(x, y, covariates=z, **options)
    assert_array_equal(fit.status_at(query), [Status.RANK_DEFICIENT, Status.OK])
    with pytest.warns(FitWarning, match="a covariate is constant"):
        found, errors, fitted = fit.coefficients(), fit.coefficient_stderr(), fit.predict()
    flagged = fit.status_at() != 0
    assert flagged[x[:, 0] < 2].all()
    assert_array_equal(np.isnan(found), flagged[:, None] & [False, True, False])
    # The intercept absorbs the constant covariate, so it has no standard error either.
    assert_array_equal(np.isnan(errors), flagged[:, None] & [True, True, False])
    west, east = (np.flatnonzero(side)[:3] for side in (flagged, x[:, 0] > 8))
    for rows, own in (west, z[:, 1:]), (east, z):
        expected = reference.loess(
            x, y, x[rows], covariates=own, query_covariates=own[rows], **options
        )
        assert_allclose(fitted[rows], expected)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(
    "loss",
    [
        "poisson",
        pytest.param(lambda eta, y: jnp.sqrt(1 + (eta - y) ** 2), marks=slow, id="own"),
        pytest.param("huber", marks=slow),
        pytest.param(losses.Quantile(0.7), marks=slow, id="quantile"),
    ],
)
def test_a_flat_window_gives_the_linear_fit_of_any_loss(n, loss):
    x, z, y = sites(n)
    y = np.round(y - 97) if loss == "poisson" else y
    y = np.abs(y)
    fit = fit_loess(x, y, covariates=z, loss=loss, degree=0, kernel="uniform", span=2)
    linear = fit_linear(z, y, loss=loss)
    assert_allclose(fit.coefficients(x[0]), linear.theta, atol=1e-6)
    ratios = fit.coefficient_stderr(x[0]) / linear.summary().stderr
    if isinstance(loss, losses.Quantile):
        # A linear fit keeps R's density estimate, which overstates the errors by up to a sixth.
        assert np.all((ratios > 6 / 7) & (ratios < 1))
    else:
        assert_allclose(ratios, 1, rtol=1e-5)
    assert_allclose(fit.predict(x[:3], covariates=z[:3]), linear.predict(z[:3]), atol=1e-6)


@slow
def test_a_local_likelihood_along_one_predictor():
    x, z, y = sites(600)
    options = {"covariates": z, "loss": "logistic", "degree": 1, "span": 0.5}
    found = fit_loess(x[:, 0], y > 100, **options).predict([2, 7], covariates=z[:2], scale="link")
    assert_allclose(
        found, reference.local_fit(x[:, 0], y > 100, [2, 7], query_covariates=z[:2], **options)
    )


@slow
@pytest.mark.parametrize("size", [{"span": 0.3}, {"bandwidth": 0.5}])
def test_one_predictor_on_the_summary_tree(size):
    x, z, y = sites(20_000)
    x, options = x[:, 0], size | {"degree": 1, "covariates": z + 3}
    fit = fit_loess(x, y, **options)
    options["query_covariates"] = z[:4] + 3
    rows = reference.loess_operator(x, x[:4], **options)
    assert_allclose(fit.predict()[:4], rows @ y, rtol=1e-12)
    expected = fit.summary().sigma * np.linalg.norm(rows, axis=1)
    assert_allclose(fit.stderr(x[:4], covariates=z[:4] + 3), expected)
    assert_allclose(np.sum(fit.coefficients()[:4] * np.c_[np.ones(4), z[:4] + 3], axis=1), rows @ y)


@slow
def test_many_series_share_their_windows():
    x, z, y = sites(900)
    Y = y[:, None] + np.random.default_rng(0).normal(size=(900, 9))
    fit, expected = (
        fit_loess(x, Y, covariates=z, **GWR),
        reference.loess_coefficients(x, Y[:, 8], covariates=z, **GWR),
    )
    assert_allclose(fit.coefficients()[..., 8], expected.coefficients)
    assert_allclose(fit.coefficient_stderr()[..., 8], expected.stderr)


def test_selection_scores_are_those_of_the_hat_matrix():
    x, z, y = sites(150)
    spans = [0.2, 0.5, 1.0]
    fit = fit_loess(x, y, covariates=z, **GWR | {"span": Select(spans)})
    hats = [reference.loess_operator(x, covariates=z, **GWR | {"span": span}) for span in spans]
    assert_allclose(
        fit.selection.scores, [np.mean(((y - L @ y) / (1 - np.diag(L))) ** 2) for L in hats]
    )


@slow
@pytest.mark.parametrize("n", [150, 900])
def test_descent_and_the_local_polynomial_agree_with_newton(n):
    x, z, y = sites(n)
    fit = fit_loess(x, y, covariates=z, degree=1)
    descended = fit_loess(x, y, covariates=z, degree=1, solver=GradientDescent())
    assert_allclose(descended.coefficients(x[:4]), fit.coefficients(x[:4]), atol=1e-6)
    summary = fit.local(x[0]).summary()
    assert_allclose(fit.local(x[0]).theta[:3], fit.coefficients(x[0]))
    assert_allclose(summary.stderr[:3], fit.coefficient_stderr(x[0]))


def test_names_match_covariates_and_units_do_not_matter():
    x, z, y = sites(150)
    frame = pd.DataFrame(z * [1e-200, 1e200], columns=["income", "age"])
    fit, plain = (fit_loess(x, y, covariates=each, **GWR) for each in (frame, z))
    assert_allclose(fit.predict(x, covariates=frame[["age", "income"]]), plain.predict())
    assert_allclose(fit.coefficients() * [1, 1e-200, 1e200], plain.coefficients())
    assert_allclose(fit.coefficient_stderr() * [1, 1e-200, 1e200], plain.coefficient_stderr())
    assert_allclose(fit.predict(x[:2], covariates=frame[:1]), plain.predict(x[:2], covariates=z[0]))
    assert_array_equal(pickle.loads(pickle.dumps(fit)).coefficients(), fit.coefficients())
    assert "covariates income + age" in repr(fit)
    with pytest.raises(ValueError, match="another order"):
        fit_loess(x, pd.Series(y)[::-1], covariates=frame)


@slow
@pytest.mark.parametrize("n", [150, 5000])
def test_a_fill_value_in_float32_changes_only_its_own_windows(n):
    x, z, y = (a.astype("f4") for a in sites(n))
    z[x.sum(axis=1).argmin(), 0], query = 1e30, np.float32([[9, 9], [5, 9], [1, 1]])
    found = fit_loess(x, y, covariates=z, **GWR).predict(query, covariates=[1, 1])
    expected = reference.loess(x, y, query, covariates=z, query_covariates=[1, 1], **GWR)
    assert_allclose(found, expected, atol=1e-3)


def test_errors_name_their_remedy():
    x, z, y = sites(150)
    fit, without = fit_loess(x, y, covariates=z, **GWR), fit_loess(x, y)
    for call, message in [
        (lambda: fit.predict(x), "Pass covariates="),
        (lambda: fit.predict(x, covariates=z[:5]), "one set for all"),
        (lambda: fit.predict(x, covariates=z[:, :1]), "2 covariate"),
        (lambda: without.predict(x, covariates=z), "without covariates"),
        (lambda: without.coefficients(), "no covariates"),
        (lambda: fit_loess(x, y, covariates=z[:5]), "covariates has shape"),
        (lambda: fit_loess(x, y, covariates=z + np.nan), "covariates has 300 missing"),
        (lambda: fit_loess(x, y, covariates=z, span=0.1), "18 term"),
        (lambda: fit_loess(x, y, covariates=np.tile(z, 20)), "fewer covariates"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@slow
@pytest.mark.parametrize("n", [60, 400])
def test_gradients_by_every_input(x64, n):
    x, z, y = map(jnp.asarray, sites(n))

    @jax.jit
    def coefficients(x, z, y, bandwidth):
        return fit_loess(x, y, covariates=z, degree=0, bandwidth=bandwidth).coefficients(x[:3])

    check_grads(coefficients, (x, z, y, 3.0), 1, ["rev"], atol=1e-5, rtol=1e-5, eps=1e-6)
