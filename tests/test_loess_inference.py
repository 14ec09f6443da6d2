"""Standard errors, bands and the choice of smoothness."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from outside import load_case, loess_options, r_cases

from jaxreg import FitWarning, Select, fit_loess, reference

quiet = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")


def wave(rng, n=120):
    x = rng.uniform(0, 6, n)
    return x, np.sin(2 * x) + 0.2 * rng.normal(size=n)


def assert_rs_statistics(name):
    case = load_case(name)
    fit = fit_loess(case["X"], case["Y"], **loess_options(case))
    summary = fit.summary()
    found = summary.sigma, summary.df_resid, summary.enp, summary.trace_hat
    assert_allclose(
        found, [case[k] for k in ("residual.scale", "df", "enp", "trace.hat")], rtol=1e-8
    )
    assert_allclose(fit.stderr(case["Q"]), case["se.fit"], rtol=1e-8)


def with_cost(case):
    """Every predictor count and degree compiles anew, so the rarer ones count as slow."""
    if case.marks:
        return case
    loaded = load_case(case.values[0])
    common = loaded["X"].ndim == 1 and loaded["params"]["degree"] == 2
    return case if common else pytest.param(*case.values, marks=pytest.mark.slow)


@quiet
@pytest.mark.parametrize("name", [with_cost(case) for case in r_cases("loess")])
def test_statistics_are_rs(name):
    assert_rs_statistics(name)


def test_a_derivatives_standard_error_comes_from_its_operator(rng):
    x, y = wave(rng)
    fit = fit_loess(x, y, span=0.4)
    lengths = np.linalg.norm(reference.loess_operator(x, span=0.4, order=1), axis=1)
    assert_allclose(fit.stderr(order=1), fit.summary().sigma * lengths, rtol=1e-9)


def test_bands_cover_95_percent(rng):
    x = rng.uniform(0, 1, 120)
    truth = (1 + x - 2 * x**2)[:, None]
    fit = fit_loess(x, truth + rng.normal(size=(120, 1000)), span=0.6)
    lower, upper = fit.interval()
    assert np.mean((lower < truth) & (truth < upper)) == pytest.approx(0.95, abs=0.01)
    lower, upper = fit.interval(kind="prediction")
    new = truth + rng.normal(size=lower.shape)
    assert np.mean((lower < new) & (new < upper)) == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize("span", [0.5, 1.0])
def test_a_robust_band_does_not_pinch_at_an_outlier(span, rng):
    x = np.arange(41.0)
    y = x + rng.normal(size=41) + 25 * (x == 20)
    width = np.diff(fit_loess(x, y, span=span, robust_iters=3).interval(), axis=0)[0]
    assert width[20] == pytest.approx(width[19], rel=0.1)


def test_a_weighted_prediction_interval_needs_weights(rng):
    fit = fit_loess(*wave(rng), weights=np.full(120, 4.0))
    with pytest.raises(ValueError, match="weights="):
        fit.interval([1.0], kind="prediction")
    narrow, wide = (np.ptp(fit.interval(1.0, kind="prediction", weights=w)) for w in (4.0, 1.0))
    assert wide == pytest.approx(2 * narrow, rel=0.03)


@quiet
@pytest.mark.parametrize("span", [0.3, pytest.param(0.0023, marks=pytest.mark.slow)])
def test_degrees_of_freedom_stay_close_past_the_exact_size(span, rng):
    x, y = wave(rng, 2300)
    summary, exact = (
        fit_loess(x, y, span=span).summary(),
        reference.loess_statistics(x, y, span=span),
    )
    assert_allclose([summary.sigma, summary.enp], [exact.sigma, exact.enp], rtol=1e-8)
    assert summary.df_resid == pytest.approx(exact.df_resid, rel=0.01)


@pytest.mark.slow
def test_a_band_on_large_data_has_the_operators_width(rng):
    x, y = wave(rng, 100_000)
    fit, query = fit_loess(x, y, span=0.5, degree=1), np.linspace(0, 6, 200)
    lengths = np.linalg.norm(reference.loess_operator(x, query[::40], span=0.5, degree=1), axis=1)
    width = np.diff(fit.interval(query), axis=0)[0, ::40]
    assert_allclose(width, 2 * 1.95999 * fit.summary().sigma * lengths, rtol=1e-5)


@pytest.mark.slow
def test_series_with_their_own_gaps_have_their_own_statistics(rng):
    x, y = wave(rng)
    table = np.where(rng.uniform(size=(120, 3)) < 0.2, np.nan, y[:, None])
    bands = np.array(fit_loess(x, table, missing="drop").interval())
    for series, band in zip(table.T, bands.transpose(2, 0, 1), strict=True):
        kept = ~np.isnan(series)
        assert_allclose(band, fit_loess(x[kept], series[kept]).interval(x), atol=1e-10)


def test_a_summary_prints_and_a_fit_pickles(rng):
    fit = pickle.loads(pickle.dumps(fit_loess(*wave(rng), span=0.4)))
    assert "span 0.4, degree 2, tricube" in str(fit.summary())
    assert repr(fit) == "LoessFit(120 rows, span=0.4, degree=2, kernel='tricube')"


@pytest.mark.parametrize("criterion", ["loocv", "gcv", "aicc"])
def test_scores_follow_their_definitions(criterion, rng):
    (x, y), spans = wave(rng), [0.9, 0.01, 0.3, 0.1]
    weights = rng.uniform(0.5, 2, len(x))
    fit = fit_loess(x, y, span=Select(spans, criterion), weights=weights)

    def score(span):
        hat = reference.loess_operator(x, span=span, weights=weights)
        residuals, trace, n = y - hat @ y, np.trace(hat), len(x)
        variance = np.average(residuals**2, weights=weights)
        return {
            "loocv": np.average((residuals / (1 - np.diag(hat))) ** 2, weights=weights),
            "gcv": variance / (1 - trace / n) ** 2,
            "aicc": np.log(variance) + 1 + 2 * (trace + 1) / (n - trace - 2),
        }[criterion]

    assert_allclose(
        fit.selection.scores, [np.inf if s == 0.01 else score(s) for s in spans], rtol=1e-9
    )
    assert fit.span == fit.selection.best == 0.3


@quiet
def test_series_share_a_choice_that_an_empty_one_cannot_spoil(rng):
    x, y = wave(rng)
    table = np.c_[y, 100 * np.cos(x) + rng.normal(size=120), np.full(120, np.nan)]
    select = Select([0.1, 0.3, 0.9])
    alone = [fit_loess(x, series, span=select).selection.scores for series in table.T[:2]]
    shared = fit_loess(x, table, span=select, missing="drop").selection.scores
    assert_allclose(shared, np.sqrt(alone[0] * alone[1]), rtol=1e-9)


def test_automatic_smoothness_recovers_the_curve(rng):
    x, y = wave(rng, 250)
    for options in ({"span": "auto"}, {"bandwidth": "auto"}):
        assert np.std(fit_loess(x, y, **options).predict() - np.sin(2 * x)) < 0.07


def test_a_choice_at_an_end_is_reported():
    i = np.arange(12)
    with pytest.warns(FitWarning, match="smallest candidate"):
        fit = fit_loess(i, np.sin(i), bandwidth=Select([1.0, 2.0, 4.0]))
    assert fit.bandwidth == 1


@quiet
def test_noiseless_data_gets_a_positive_bandwidth():
    fit = fit_loess(np.arange(12), np.sin(np.arange(12)), bandwidth="auto")
    assert fit.bandwidth > 0
    assert_allclose(fit.predict(), np.sin(np.arange(12)), atol=0.2)
