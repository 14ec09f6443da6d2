"""Influence, tests between fits, errors for correlated rows, and frames."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from outside import load_model, model_cases
from scipy import stats

from jaxreg import Cluster, NeweyWest, anova, fit_linear, fit_linear_stream, fit_polynomial

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
X, W, GROUPS = RNG.normal(size=(60, 3)), RNG.uniform(0.5, 2, 60), np.arange(60) % 7
Y = 3 + X[:, 0] + RNG.normal(size=7)[GROUPS] + RNG.normal(size=60)
COUNTS = np.round(np.abs(Y))


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
@pytest.mark.parametrize("name", model_cases("lm"))
def test_rs_values(name):
    case = load_model(name)
    X, y, w = np.array(case["X"], float), case["y"], case["weights"]
    found = fit_linear(X, y, weights=w).influence(X, y, w)
    names = {"leverage": "hat", "standardized": "rstandard", "studentized": "rstudent"}
    for ours, theirs in (names | {"cooks_distance": "cooks"}).items():
        assert_allclose(getattr(found, ours), case[theirs], rtol=1e-8)
    assert_allclose(y - found.residuals, case["fitted"], rtol=1e-9)
    covs = {"cluster": Cluster(case["cluster"]), "newey_west": NeweyWest(case["params"]["lag"])}
    for key, cov in covs.items():
        if expected := case[f"cov_{key}"]:
            assert_allclose(
                fit_linear(X, y, weights=w, cov=cov).summary().covariance, expected, 1e-8
            )
    if expected := case["anova"]:
        table = anova(*(fit_linear(X[:, :k], y, weights=w) for k in expected["n_columns"]))
        for ours, theirs in (
            ("df_resid", "df_residual"),
            ("rss", "rss"),
            ("f", "f"),
            ("p", "p_value"),
        ):
            assert_allclose(getattr(table, ours), np.array(expected[theirs], float), rtol=1e-8)


def test_influence_is_that_of_leaving_each_row_out():
    Ys, w = np.c_[Y, 1e150 * Y[::-1]], np.where(np.arange(60) == 4, 0, 1e30 * W)
    Ys[9, 1] = np.nan
    fit = fit_linear(X, Ys, weights=w, missing="drop")
    found = fit.influence(X, Ys, w)
    assert_array_equal(np.argwhere(np.isnan(found.leverage)), [[4, 0], [4, 1], [9, 1]])
    assert_allclose(np.nansum(found.leverage, axis=0), 4)
    without = fit_linear(X[1:], Ys[1:], weights=w[1:], missing="drop")
    error = np.hypot(without.stderr(X[0]), without.summary().sigma / np.sqrt(w[0]))
    assert_allclose(found.studentized[0], (Ys[0] - without.predict(X[0])) / error)
    moved = (fit.predict(X) - without.predict(X)) / fit.summary().sigma
    assert_allclose(found.cooks_distance[0], np.nansum(w[:, None] * moved**2 + 0 * Ys, axis=0) / 4)
    assert found.to_frame().loc[("y[1]", 0), "studentized"] == found.studentized[0, 1]


def test_a_row_that_the_fit_passes_through_is_not_judged():
    design = np.c_[X, np.arange(60) == 0]
    found = fit_linear(design, Y).influence(design, Y)
    assert found.leverage[0] == pytest.approx(1)
    assert_array_equal(np.flatnonzero(np.isnan(found.cooks_distance)), [0])


@pytest.mark.parametrize("cov", ["classic", pytest.param("HC3", marks=slow)])
def test_a_poisson_fits_influence(cov):
    offset = np.log(W)
    fit = fit_linear(X, COUNTS, loss="poisson", offset=offset, weights=5 * W, cov=cov)
    found, mean = fit.influence(X, COUNTS, 5 * W, offset=offset), fit.predict(X, offset=offset)
    h = np.sum(np.linalg.qr(np.c_[np.ones(60), X] * np.sqrt(W * mean)[:, None])[0] ** 2, axis=1)
    pearson = 5 * W * (COUNTS - mean) ** 2 / mean
    assert_allclose(found.leverage, h)
    assert_allclose(np.sum(found.standardized**2 * (1 - h)), fit.summary().deviance)
    assert_allclose(found.studentized**2, found.standardized**2 * (1 - h) + h * pearson / (1 - h))
    assert_allclose(found.cooks_distance, pearson * h / (1 - h) ** 2 / 4)


def test_anova_of_likelihoods_and_in_either_order():
    small, large = (fit_linear(X[:, :k], COUNTS, loss="poisson") for k in (1, 3))
    table, fall = anova(small, large), small.summary().deviance - large.summary().deviance
    assert (table.f, table.rss) == (None, None)
    assert_allclose([table.chi2[1], table.p[1]], [fall, stats.chi2.sf(fall, 2)])
    assert_allclose(anova(large, small).p, table.p)
    assert list(table.to_frame()) == str(table).splitlines()[1].split()
    flat, line = (fit_polynomial(X[:, 0], np.c_[Y, COUNTS], degree) for degree in (0, 1))
    assert_allclose(anova(flat, line).p[1], line.summary().f_p)


@pytest.mark.parametrize(
    "loss",
    [
        "squared",
        "poisson",
        *(
            pytest.param(each, marks=slow)
            for each in ("gamma", "huber", lambda eta, y: jnp.sqrt(1 + (eta - y) ** 2))
        ),
    ],
)
def test_no_correlation_gives_hc0_for_every_loss(loss):
    options = {"loss": loss, "weights": 100 * W, "ridge": 300.0, "offset": W / 3}
    y = np.c_[COUNTS, COUNTS[::-1]] + 1
    expected, lagged, alone = (
        fit_linear(X, y, cov=cov, **options).summary()
        for cov in ("HC0", NeweyWest(0), Cluster(np.arange(60)))
    )
    assert_allclose(lagged.covariance, expected.covariance)
    factor = 60 / (expected.df_resid if loss == "squared" else 59)
    assert_allclose(alone.covariance, expected.covariance * factor)


def test_correlated_errors_by_their_definition_and_with_deleted_rows():
    design = np.c_[np.ones(60), X]
    scores = np.linalg.pinv(design) * (Y - design @ np.linalg.lstsq(design, Y)[0])
    apart = np.abs(np.arange(60) - np.arange(60)[:, None])
    for cov, pairs in (
        (Cluster(GROUPS), (apart % 7 == 0) * 7 / 6 * 59 / 56),
        (NeweyWest(5), np.maximum(1 - apart / 6, 0)),
    ):
        assert_allclose(fit_linear(X, Y, cov=cov).summary().covariance, scores @ pairs @ scores.T)
    kept = GROUPS != 2
    for cov, own in (Cluster(GROUPS), Cluster(GROUPS[kept])), (NeweyWest(5), NeweyWest(5)):
        found = fit_linear(X, np.c_[Y, np.where(kept, Y, np.nan)], cov=cov, missing="drop")
        assert_allclose(found.stderr(X)[:, 1], fit_linear(X[kept], Y[kept], cov=own).stderr(X))


def test_groups_may_be_labels_of_any_kind():
    names, expected = np.array(list("abcdefg"))[GROUPS], fit_linear(X, Y, cov=Cluster(GROUPS))
    for groups in list(names), pd.Series(names, dtype="category"), pl.Series(names), 2**60 + GROUPS:
        assert_allclose(fit_linear(X, Y, cov=Cluster(groups)).stderr(X), expected.stderr(X))
    assert "clustered standard errors" in str(expected.summary())


@slow
def test_under_transformations_and_on_a_mesh(x64):
    def results(X, y, groups):
        fit, plain = fit_linear(X, y, cov=Cluster(groups)), fit_linear(X, y)
        test = anova(fit_linear(X[:, :1], y), plain).p[1]
        return fit.summary().stderr.sum() + plain.influence(X, y).cooks_distance[0] + test

    assert_allclose(jax.jit(results)(X, Y, GROUPS), results(X, Y, GROUPS))
    gradient, step = jax.jit(jax.grad(results, 1))(X, Y, GROUPS), 1e-6 * W
    assert_allclose(
        2 * gradient @ step, results(X, Y + step, GROUPS) - results(X, Y - step, GROUPS), 1e-6
    )
    rows = jax.NamedSharding(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu")), jax.P("d"))
    for cov in Cluster(GROUPS), NeweyWest(3):
        found = fit_linear(*jax.device_put((X, Y), rows), cov=cov).summary().stderr
        assert_allclose(found, fit_linear(X, Y, cov=cov).summary().stderr)


def test_a_summarys_frame_is_its_table():
    summary = fit_linear(pd.DataFrame(X, columns=list("abc")), Y).summary(0.9)
    frame = summary.to_frame()
    assert list(frame) == str(summary).splitlines()[1].split()
    assert list(frame.index) == ["intercept", "a", "b", "c"]
    assert_array_equal(frame["95%"], summary.upper)
    several = fit_linear(X, pd.DataFrame({"u": COUNTS, "v": Y})).summary().to_frame()
    assert_allclose(several.loc["v", "p"], summary.p)


@pytest.mark.parametrize("options", [{"offset": W}, {"intercept": False}, {}], ids=str)
def test_anova_rejects_fits_on_other_data(options):
    large = fit_linear(X, Y)
    assert anova(fit_linear(X[:, :1], Y, **options), large).df[1] >= 2
    edited = Y + 1e-6 * (np.arange(60) == 7)
    for y, weights in (Y + 1, None), (Y[::-1], None), (edited, None), (Y, W / W.mean()):
        with pytest.raises(ValueError, match="different rows, y or weights"):
            anova(fit_linear(X[:, :1], y, weights=weights, **options), large)


def test_float32_fits_of_many_rows_reject_another_y():
    x, y, other = np.random.default_rng(0).normal(1000, 1, (3, 100_000)).astype("float32")
    fit = fit_linear(x, y)
    assert anova(fit_polynomial(jnp.asarray(x), jnp.asarray(y), 0), fit).df[1] == 1
    assert_allclose(fit.influence(x, y).leverage.sum(), 2, rtol=1e-3)
    for changed in other, y[::-1]:
        with pytest.raises(ValueError, match="different rows, y or weights"):
            anova(fit_polynomial(x, changed, 0), fit)
    with pytest.raises(ValueError, match="do not reproduce"):
        fit.influence(x, other)


def test_influence_accepts_exact_and_ill_conditioned_fits():
    design = np.c_[X[:, :2], X[:, 0] + 1e-11 * X[:, 2]]
    assert_allclose(fit_linear(design, Y).influence(design, Y).leverage.sum(), 4, rtol=1e-3)
    for loss, y in ("squared", 1 + X[:, 0]), ("gamma", np.exp(X[:, 0])):
        assert_allclose(fit_linear(X, y, loss=loss).influence(X, y).residuals, 0, atol=1e-9)


def test_anova_compares_the_rows_in_use():
    def fit_without(row, width):
        design = np.where(np.arange(60)[:, None] == row, np.nan, X)
        return fit_linear(design[:, :width], Y, missing="drop", intercept=width > 1)

    expected = anova(fit_without(0, 1), fit_without(0, 3)).p
    chunks = [(X[1:20], Y[1:20]), (X[20:], Y[20:])]
    for large in (
        fit_linear(X[1:], Y[1:]),
        fit_linear(X, np.r_[np.inf, Y[1:]], weights=np.arange(60) > 0),
        fit_linear(jnp.asarray(X[1:]), jnp.asarray(Y[1:])),
        fit_linear_stream(chunks),
    ):
        assert_allclose(anova(fit_without(0, 1), large).p, expected, rtol=1e-3)
    with pytest.raises(ValueError, match="different rows"):
        anova(fit_without(1, 1), fit_without(0, 3))


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_influence_rejects_other_data(loss):
    fit = fit_linear(X, COUNTS, loss=loss, weights=W, offset=W / 9)
    reversed_rows = fit.influence(X[::-1], COUNTS[::-1], W[::-1], offset=W[::-1] / 9)
    assert_allclose(reversed_rows.leverage.sum(), 4)
    data = {"X": X, "y": COUNTS, "weights": W, "offset": W / 9}
    for change in {"y": COUNTS[::-1]}, {"weights": 3 * W}, {"X": X + 1}, {"offset": 0}:
        with pytest.raises(ValueError, match="do not reproduce"):
            fit.influence(**data | change)


def test_errors_name_their_remedy():
    fit, shuffled = fit_linear(X, Y, weights=W), pd.Series(GROUPS)[::-1]
    for call, message in [
        (lambda: fit.influence(X, Y), "Pass its weights"),
        (lambda: fit.influence(X[:9], Y[:9], W[:9]), "made on 60 rows"),
        (lambda: anova(fit), "two or more"),
        (lambda: anova(fit, fit_linear(X, Y)), "y or weights"),
        (lambda: anova(fit, fit_linear(X, Y, intercept=False)), "y or weights"),
        (lambda: anova(fit, fit_linear(X[1:], Y[1:])), "numbers of rows"),
        (lambda: anova(fit, fit_linear(X, Y, cov="HC1")), "classic errors"),
        (lambda: fit_linear(X, Y, cov=Cluster(GROUPS[1:])), "one label for each"),
        (lambda: fit_linear(X, Y, cov=Cluster(0 * GROUPS)), "two groups"),
        (lambda: fit_linear(X, Y, cov=Cluster([None, *GROUPS[1:]])), "missing labels"),
        (lambda: fit_linear(X, pd.Series(Y), cov=Cluster(shuffled)), "another order"),
        (lambda: fit_linear(X, Y, cov=NeweyWest(60)), "from 0 to 59"),
        (lambda: fit_linear(X, Y, cov="cluster"), r"Cluster\(groups\)"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
