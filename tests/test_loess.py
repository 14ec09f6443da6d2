"""LOESS against R, the closed forms, and the inputs that break other tools."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from outside import REFERENCE, load_case, loess_options, needs_reference, r_cases

import jaxreg
from jaxreg import FitWarning, GradientDescent, Status, fit_loess, reference

quiet = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
seeds = st.integers(0, 2**31)


def wave(seed, n=120):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 6, n)
    return x, np.sin(x) + 0.2 * rng.normal(size=n)


def assert_close(found, expected, share):
    assert_allclose(found, expected, rtol=0, atol=share * np.nanmax(np.abs(expected)))


@quiet
@pytest.mark.parametrize("name", r_cases("lo"))
def test_values_are_rs(name):
    case = load_case(name)
    fit = fit_loess(case["X"], case["Y"], **loess_options(case))
    assert_close(fit.predict(case["Q"]), case["fit"], 1e-8)
    if case.get("robust") is not None:
        assert_close(fit.robust_weights, case["robust"], 1e-8)


@needs_reference
def test_the_handbooks_example():
    case = json.loads((REFERENCE / "handbook_loess.json").read_text())
    fit = fit_loess(case["x"], case["y"], span=case["span"], degree=1)
    assert_allclose(fit.predict(), case["fitted"], rtol=5e-7)


@pytest.mark.parametrize("solver", [None, GradientDescent()])
def test_a_gaussian_line_on_a_parabola_tends_to_its_tangent(solver):
    x = np.linspace(0, 40, 1001)
    for tau in (2.0, 0.2):
        fit = fit_loess(x, x**2, bandwidth=tau, degree=1, solver=solver)
        assert fit.predict(20.0) == pytest.approx(400 + tau**2, rel=1e-10)
        assert_allclose(fit.local(20.0).theta, [tau**2 - 400, 40], rtol=1e-9)
    assert (fit.local(20.0).history is None) == (solver is None)


def test_the_local_costs_gradient_vanishes_at_the_local_fit(x64):
    x, y = wave(0)
    theta = fit_loess(x, y, bandwidth=0.5, degree=1).local(2.0).theta
    gradient = jax.grad(jaxreg.costs.local_squared_error)(jnp.asarray(theta), x, y, 2.0, 0.5)
    assert_allclose(gradient, 0, atol=1e-13)


def test_descent_reports_a_rate_that_diverges():
    solver = GradientDescent(learning_rate=5.0, standardize=False)
    fit = fit_loess(*wave(0), bandwidth=0.5, degree=1, solver=solver)
    with pytest.warns(FitWarning, match="DIVERGED"):
        assert np.isnan(fit.predict(3.0))


@quiet
@pytest.mark.parametrize(
    "options",
    [
        {"span": 0.3, "kernel": "uniform", "degree": 0},
        {"span": 0.3, "kernel": "gaussian", "degree": 1},
        {"span": 0.4, "kernel": "epanechnikov", "degree": 3},
        {"bandwidth": 0.9, "kernel": "biweight", "degree": 2},
        {"bandwidth": 0.9, "kernel": "triangular", "degree": 1},
        {"span": 0.5, "kernel": lambda u: 1 / (1 + u**2), "degree": 1},
    ],
    ids=lambda options: str(options["kernel"])[:12],
)
def test_every_kernel_and_degree(options):
    (x, y), query = wave(1), np.linspace(0, 6, 200)
    found = fit_loess(x, y, **options).predict(query)
    assert_close(found, reference.loess(x, y, query, **options), 1e-10)


def test_derivatives_are_the_local_polynomials():
    x, y = wave(2)
    fit = fit_loess(x, y, span=0.5)
    for order in (1, 2):
        assert_close(
            fit.derivative(order=order), reference.loess(x, y, span=0.5, order=order), 1e-10
        )
    with pytest.raises(ValueError, match="degree 2"):
        fit.derivative(order=3)


@given(seeds, st.sampled_from([0.0, -3.0, 1e6]), st.sampled_from([1e-30, 1.0, 1e30]))
def test_order_shift_and_units_change_nothing(seed, shift, unit):
    x, y = wave(seed)
    order = np.random.default_rng(seed).permutation(len(x))
    moved = fit_loess((x[order] + shift) * unit, y[order], span=0.4).predict()
    assert_close(moved, fit_loess(x, y, span=0.4).predict()[order], 1e-8)


@given(seeds, st.floats(0.2, 2))
def test_polynomials_of_the_degree_are_reproduced(seed, span):
    x, _ = wave(seed)
    polynomial = np.polynomial.Polynomial(np.random.default_rng(seed).normal(size=3))
    query = np.linspace(-1, 7, 120)
    assert_close(fit_loess(x, polynomial(x), span=span).predict(query), polynomial(query), 1e-10)


@given(seeds)
def test_a_zero_weight_is_a_deleted_row(seed):
    x, y = wave(seed)
    weights = np.random.default_rng(seed).integers(0, 3, len(x))
    kept, options = weights > 0, {"span": 0.5, "degree": 1, "robust_iters": 2}
    fit = fit_loess(x, np.where(kept, y, np.nan), weights=weights, **options)
    assert_close(
        fit.predict(),
        fit_loess(x[kept], y[kept], weights=weights[kept], **options).predict(x),
        1e-10,
    )


@quiet
@pytest.mark.parametrize("unit", [1, 0.3])
def test_more_ties_than_the_window_holds(unit, rng):
    x = np.repeat([1.0, 2, 3, 4], 6)
    y, order = 10 * x + np.tile([-5, -3, -1, 1, 3, 5], 4), rng.permutation(24)
    fit = fit_loess(unit * x[order], y[order], span=0.2, degree=1)
    assert_allclose(fit.predict(), 10 * x[order])
    assert_allclose(fit.predict(unit * np.array([1.5, 2.5, 3.5])), [15, 25, 35])
    assert_array_equal(fit.status_at(unit * np.array([1, 1.5])), [Status.RANK_DEFICIENT, Status.OK])
    assert np.isnan(fit.derivative(unit))
    assert fit.local(unit).status == Status.RANK_DEFICIENT
    assert_allclose(fit.local(unit).theta, [10, 0], atol=1e-12)


def test_singular_windows_in_count_data():
    x = np.log10(np.r_[[1] * 25, [2] * 15, 3:63] / 50)
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        assert_allclose(
            fit_loess(x, x + 0.1 * x**2, span=0.3).predict(), x + 0.1 * x**2, atol=1e-12
        )


def test_a_zero_median_residual_stops_the_reweighting():
    y = np.where(np.arange(30) == 12, 9.0, 0)
    fit = fit_loess(np.arange(30), y, span=0.25, degree=1, robust_iters=3)
    assert fit.predict()[12] == pytest.approx(2.584, abs=5e-4)


@quiet
def test_a_window_of_rejected_rows():
    x, y = np.arange(40), 0.01 * (-1.0) ** np.arange(40)
    y[18:22] += [5, -5, 5, -5]
    options = {"span": 0.15, "degree": 1, "robust_iters": 3}
    fit = fit_loess(x, y, **options)
    assert_close(fit.predict(), reference.loess(x, y, **options), 1e-10)
    assert_close(fit.predict(x), fit.predict(), 1e-12)


def test_robustness_survives_a_huge_placeholder():
    x, y = wave(3)
    y[7] = 1e37
    assert_allclose(fit_loess(x, y, span=0.2, robust_iters=6).predict(), np.sin(x), atol=0.5)


def test_large_offsets_and_extrapolation():
    i = np.arange(20)
    assert_allclose(fit_loess(1.7e12 + 60000 * i, 2 + 0.5 * i).predict(), 2 + 0.5 * i, rtol=1e-12)
    on_device = fit_loess(jnp.asarray(1_700_000_000 + i), jnp.asarray(2 + 0.5 * i))
    assert_allclose(on_device.predict(), 2 + 0.5 * i, rtol=1e-5)
    assert_allclose(fit_loess(i[:12], 3 * i[:12] + 1).predict([-2, 5.5, 14]), [-5, 17.5, 43])


def test_an_empty_window_is_nan():
    x = np.r_[0:10, 90:100]
    for options in ({"kernel": "tricube", "bandwidth": 3}, {"bandwidth": 3.35}):
        fit = fit_loess(x, x, degree=1, **options)
        with pytest.warns(FitWarning, match="NO_DATA in 1 of 3"):
            assert_allclose(fit.predict([5, 49.5, np.nan]), [5, np.nan, np.nan])
        assert_array_equal(fit.status_at([5, 49.5]), [Status.OK, Status.NO_DATA])
    assert fit.predict(49.0) == pytest.approx(49)


def test_a_tiny_span_is_refused_with_one_that_works():
    with pytest.raises(ValueError, match=r"at least 0\.5,"):
        fit_loess(np.arange(8), np.arange(8), span=0.3)


def test_float32_counts_neighbours_as_float64_does():
    x, y = (a.astype(np.float32) for a in wave(4, 900))
    options = {"span": 0.53, "kernel": "uniform", "degree": 0}
    found = fit_loess(x, y, **options).predict()
    assert found.dtype == np.float32
    assert_allclose(found, reference.loess(x, y, **options), atol=1e-5)


@pytest.mark.parametrize("own", ["nothing", "weights", "gaps", "robustness"])
def test_each_series_gets_the_answer_that_it_would_alone(own, rng):
    x, y = wave(5)
    cube = y[:, None, None] + rng.standard_t(3, (len(x), 2, 3))
    options = {
        "span": 0.4,
        "degree": 1,
        "missing": "drop",
        "robust_iters": 2 * (own == "robustness"),
    }
    weights = rng.uniform(0.1, 2, cube.shape) if own == "weights" else None
    if own == "gaps":
        cube[rng.uniform(size=cube.shape) < 0.2] = np.nan
    found = fit_loess(x, cube, weights=weights, **options).predict()
    assert found.shape == cube.shape
    for i, j in np.ndindex(2, 3):
        alone = fit_loess(
            x, cube[:, i, j], weights=None if weights is None else weights[:, i, j], **options
        )
        assert_close(found[:, i, j], alone.predict(), 1e-10)


def test_thousands_of_series_go_through_in_pieces(rng):
    x, _ = wave(6)
    y = rng.normal(size=(len(x), 2500))
    assert_close(
        fit_loess(x, y, span=0.3).predict(), reference.loess_operator(x, span=0.3) @ y, 1e-10
    )


def test_nearly_empty_series_leave_the_others_alone():
    x, y = wave(7, 12)
    table = np.where(np.arange(12)[:, None] < [12, 2, 1, 0], y[:, None], np.nan)
    with pytest.warns(FitWarning, match="NO_DATA in 1 of 4 series"):
        fit = fit_loess(x, table, missing="drop")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        found = fit.predict(x)
    assert_close(found[:, 0], fit_loess(x, y).predict(), 1e-12)
    assert_allclose(found[:, 2], y[0])
    assert np.isfinite(found[:, 1]).all()
    assert np.isnan(found[:, 3]).all()
    assert (fit.status_at()[:, 3] == Status.NO_DATA).all()


def test_a_missing_x_keeps_its_place():
    x, y = wave(8)
    x[[3, 50]] = np.nan
    kept = ~np.isnan(x)
    found = fit_loess(x, y, missing="drop").predict()
    assert_array_equal(np.isnan(found), ~kept)
    assert_close(found[kept], reference.loess(x[kept], y[kept]), 1e-10)


@pytest.mark.parametrize("first", [0.0, 0.13, -1.1])
@pytest.mark.parametrize(("degree", "bandwidth"), [(1, 0.1), (1, 0.05), (2, 0.35)])
def test_tied_rows_do_not_drown_the_light_rows_that_set_a_term(first, degree, bandwidth):
    # With as many distinct x as terms, the fit goes through their means, whatever the kernel.
    rng = np.random.default_rng(5)
    levels = first + 1.1 * np.arange(degree + 1)
    y, weights = rng.normal(size=(degree + 1, 7)), rng.uniform(0.2, 1, (degree + 1, 7))
    query = np.linspace(levels[0] - 0.43, levels[-1] + 0.43, 41)
    expected = np.polyval(np.polyfit(levels, np.average(y, 1, weights), degree), query)
    data = levels.repeat(7), y.ravel()
    options = {"bandwidth": bandwidth, "degree": degree, "weights": weights.ravel()}
    assert_allclose(fit_loess(*data, **options).predict(query), expected, atol=1e-9)
    assert_allclose(reference.loess(*data, query, **options), expected, atol=1e-9)
