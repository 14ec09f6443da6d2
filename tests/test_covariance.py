"""Tests and intervals under clustered, Newey–West and HC covariances."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxreg import Cluster, FitWarning, NeweyWest, Status, fit_formula, fit_linear, fit_polynomial

RNG = np.random.default_rng(0)
GROUPS = np.arange(80) % 8
X = RNG.normal(size=(80, 3)) + RNG.normal(size=(8, 3))[GROUPS]
Y = RNG.normal(size=80) + RNG.normal(size=8)[GROUPS]
COUNTS = np.round(np.abs(3 * Y))
WEIGHTS = RNG.uniform(0.5, 2, 80)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_clustered_tests_have_one_degree_of_freedom_fewer_than_clusters(loss):
    y = np.c_[COUNTS, np.where(GROUPS < 2, np.nan, COUNTS)]
    fit = fit_linear(X, y, loss=loss, cov=Cluster(GROUPS), missing="drop")
    summary = fit.summary()
    assert_array_equal(summary.df_test, [7, 5])
    assert_array_equal(summary.df_resid, [76, 56])
    assert_allclose(summary.p, 2 * stats.t.sf(np.abs(summary.t), [7, 5]))
    quantiles = stats.t.ppf(0.975, [7, 5])
    assert_allclose(summary.upper, summary.theta + quantiles * summary.stderr)
    query = {"X": X[:2], "scale": "link"}
    assert_allclose(
        fit.interval(**query)[1], fit.predict(**query) + quantiles * fit.stderr(**query)
    )
    assert "8 clusters; tests on 7 degrees of freedom" in str(summary)
    assert "t" in summary.to_frame()


def test_clustered_tests_keep_their_size_on_noise():
    rng = np.random.default_rng(1)
    y = rng.normal(size=(80, 2000)) + rng.normal(size=(8, 2000))[GROUPS]
    treated = 1.0 * (GROUPS < 4)
    summary = fit_linear(treated, y, cov=Cluster(GROUPS)).summary()
    assert 0.04 < np.mean(summary.f_p < 0.05) < 0.09
    assert 0.91 < np.mean((summary.lower[1] < 0) & (summary.upper[1] > 0)) < 0.96


@pytest.mark.parametrize("cov", ["HC0", "HC3", Cluster(GROUPS), NeweyWest(4)], ids=str)
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"weights": WEIGHTS, "ridge": 5.0}])
def test_f_is_the_wald_statistic_of_the_covariance(cov, options):
    fit = fit_linear(X, Y, cov=cov, **options)
    summary = fit.summary()
    expected = fit.coef @ np.linalg.solve(summary.covariance[-3:, -3:], fit.coef) / 3
    assert_allclose(summary.f, expected)
    assert_allclose(summary.f_p, stats.f.sf(expected, 3, summary.df_test))
    assert "Wald F" in str(summary)


def test_wald_f_tests_the_estimable_slopes():
    expected = fit_linear(X, Y, cov=Cluster(GROUPS)).summary()
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        fit = fit_linear(np.c_[X, X[:, 0] - X[:, 1], np.ones(80)], Y, cov=Cluster(GROUPS))
    assert_allclose([fit.summary().f, fit.summary().f_p], [expected.f, expected.f_p])
    powers = fit_linear(X[:, :1] ** np.arange(1, 4), Y, cov="HC1").summary()
    assert_allclose(fit_polynomial(X[:, 0], Y, 3, cov="HC1").summary().f, powers.f)


def test_wald_f_is_nan_where_the_covariance_is_singular():
    summary = fit_linear(X, Y, cov=Cluster(GROUPS % 3)).summary()
    assert np.isnan([summary.f, summary.f_p]).all()
    assert np.isfinite(summary.stderr).all()
    with_dummies = np.c_[X[:, 0], GROUPS == 1, GROUPS == 2, GROUPS == 3]
    assert np.isnan(fit_linear(with_dummies, Y, cov=Cluster(GROUPS % 4)).summary().f)


@pytest.mark.parametrize(
    ("dtype", "loss"), [("float64", "squared"), ("float32", "squared"), ("float64", "poisson")]
)
@pytest.mark.parametrize("cluster_count", [2, 4])
def test_standard_error_that_is_zero_by_construction_is_nan(dtype, loss, cluster_count):
    groups = GROUPS % cluster_count
    dummies = (groups[:, None] == np.arange(1, cluster_count)).astype(dtype)
    with pytest.warns(FitWarning, match="zero but for rounding"):
        fit = fit_linear(
            dummies, (COUNTS + 1000 * groups).astype(dtype), loss=loss, cov=Cluster(groups)
        )
    summary = fit.summary()
    assert fit.status == Status.OK
    assert np.isnan([summary.stderr, summary.t, summary.p, summary.lower]).all()
    assert np.isnan(fit.interval(dummies)).all()
    assert loss != "squared" or np.isnan(summary.f_p)


def test_only_the_combinations_without_variance_are_nan():
    frame = pd.DataFrame({"y": Y, "arm": np.minimum(GROUPS, 2), "site": GROUPS})
    with pytest.warns(FitWarning, match="zero but for rounding"):
        fit = fit_formula("y ~ C(arm)", frame, cov=Cluster("site"))
    assert_array_equal(np.isnan(fit.summary().stderr), [True, True, False])
    frame["y"] = frame.y.mask(frame.arm == 1, 0.1)
    with pytest.warns(FitWarning, match="zero but for rounding"):
        fit = fit_formula("y ~ 0 + C(arm)", frame, cov="HC1")
    assert_array_equal(np.isnan(fit.summary().p), [False, True, False])


def test_one_cluster_in_use_gives_nan_with_a_warning():
    with pytest.warns(FitWarning, match="too few clusters"):
        fit = fit_linear(X, Y, weights=GROUPS == 0, cov=Cluster(GROUPS))
    assert np.isnan(fit.summary().stderr).all()


def test_missing_cluster_label_is_accepted_only_on_an_unused_row():
    expected = fit_linear(X[1:], Y[1:], cov=Cluster(GROUPS[1:])).summary().stderr
    is_first = np.arange(80) == 0
    names = list(np.array(list("abcdefgh"))[GROUPS[1:]])
    for groups in (
        np.where(is_first, np.nan, GROUPS),
        [np.nan, *names],
        [pd.NA, *names],
        [None, *zip(names, names, strict=True)],
        pd.Series([None, *names], dtype="category"),
        pl.Series([None, *(2**60 + GROUPS[1:]).tolist()]),
        pl.Series(np.where(is_first, np.nan, GROUPS)),
        np.ma.array(GROUPS, mask=is_first),
        np.where(is_first, np.datetime64("NaT", "D"), GROUPS.astype("datetime64[D]")),
    ):
        dropped = fit_linear(X, np.where(is_first, np.nan, Y), cov=Cluster(groups), missing="drop")
        assert_allclose(dropped.summary().stderr, expected)
        weighted = fit_linear(X, Y, weights=~is_first, cov=Cluster(groups))
        assert_allclose(weighted.summary().stderr, expected)
        with pytest.raises(ValueError, match="missing labels"):
            fit_linear(X, Y, cov=Cluster(groups))


def test_traced_missing_cluster_label_is_invalid():
    @jax.jit
    def fit_clusters(groups, weights):
        return fit_linear(X[:, 0], Y, weights=weights, cov=Cluster(groups))

    groups = jnp.asarray(GROUPS, float).at[0].set(jnp.nan)
    fit = fit_clusters(groups, jnp.ones(80))
    assert fit.status == Status.INVALID
    assert np.isnan(fit.theta).all()
    assert fit_clusters(groups, jnp.ones(80).at[0].set(0)).status == Status.OK


@pytest.mark.parametrize("kind", ["cluster", "lags"])
def test_float32_sums_of_many_scores_keep_their_digits(kind):
    rng = np.random.default_rng(0)
    groups = np.arange(4_000_000) // 500_000
    x = groups < 4
    y = rng.normal(size=len(groups)) + rng.normal(size=8)[groups] > 0
    cov = Cluster(groups) if kind == "cluster" else NeweyWest(20)
    actual = fit_linear(x.astype("float32"), y.astype("float32"), cov=cov).summary()
    assert_allclose(actual.stderr, fit_linear(x, y, cov=cov).summary().stderr, rtol=1e-4)


def test_newey_west_rejects_an_index_of_shuffled_times():
    dates = pd.date_range("2024-01-01", periods=80)
    expected = fit_linear(X, Y, cov=NeweyWest(4)).summary().stderr
    order = RNG.permutation(80)
    panel = pd.MultiIndex.from_product([["b", "a"], dates[:40]])
    unique_levels = pd.MultiIndex.from_arrays([dates, Y])
    for index in dates, dates.to_period(), pd.Index(dates.date), dates[::-1], panel, unique_levels:
        y = pd.Series(Y, index)
        assert_allclose(fit_linear(X, y, cov=NeweyWest(4)).summary().stderr, expected)
        with pytest.raises(ValueError, match="sort_index"):
            fit_linear(X[order], y.iloc[order], cov=NeweyWest(4))
    with pytest.raises(ValueError, match="sort_index"):
        fit_linear(X, xr.DataArray(Y, {"time": dates[order]}), cov=NeweyWest(4))
    with pytest.raises(ValueError, match="sort_index"):
        fit_formula("y ~ 1", pd.DataFrame({"y": Y}, dates[order]), cov=NeweyWest(4))


def test_other_row_counts_and_lags_compile_nothing(compilations):
    fit_linear(X, Y, cov=Cluster(GROUPS))
    fit_linear(X, Y, cov=NeweyWest(4))
    compilations.clear()
    fit_linear(X[5:], Y[5:], cov=Cluster(GROUPS[5:] % 6))
    fit_linear(X[5:], Y[5:], cov=NeweyWest(9))
    assert not compilations


def test_summary_without_an_intercept_says_uncentred():
    frame = pd.DataFrame({"y": Y + 10, "g": GROUPS.astype(str)})
    summary = fit_formula("y ~ 0 + g", frame).summary()
    assert_allclose(summary.r2, 1 - summary.deviance / np.sum(frame.y**2))
    assert "uncentred R²" in str(summary)
    assert "uncentred" not in str(fit_formula("y ~ g", frame).summary())


def test_offsets_and_weights_match_r_on_equivalent_data():
    """R 4.2.2 on y − offset, without the rows of zero weight, and on rows times √w."""
    row = np.arange(24)
    x = 1 + row / 4
    y = 2 + x / 2 + np.resize([1, 0, 3], 24) + 0.3 * np.sin((row + 1) ** 2)
    weights = 1 + row % 4
    assert_allclose(fit_linear(x, y, offset=np.cos(row)).summary().r2, 0.37881772)
    fit = fit_linear(x, y, weights=np.where(row % 4, weights, 0), cov="HC3")
    assert_allclose(fit.summary().stderr, [0.89290334, 0.21595042])
    fit = fit_linear(x, np.where(row == 2, 12, y), weights=weights, loss="huber", cov="HC0")
    assert_allclose(fit.summary().stderr, [0.76289294, 0.17586255])
