"""Fits by formula."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from outside import load_model, model_cases

from jaxreg import Cluster, anova, fit_formula, fit_linear

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": RNG.uniform(1, 5, 60),
        "g": np.resize(["low", "mid", "high"], 60),
        "w": RNG.uniform(0.5, 2, 60),
        "y": RNG.poisson(5, 60) + 1,
    },
    index=RNG.permutation(60) + 100,
)
DUMMIES = np.c_[FRAME.g == "low", FRAME.g == "mid"]


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
@pytest.mark.parametrize("name", model_cases("lm"))
def test_rs_values(name):
    case = load_model(name)
    frame = pd.DataFrame(case["columns"])
    for column, levels in (case["levels"] or {}).items():
        frame[column] = pd.Categorical(frame[column], levels)
    fit = fit_formula(case["formula"], frame, weights=case["weights"])
    assert_allclose(fit.predict(frame), case["fitted"], rtol=1e-9)
    assert_allclose(fit.influence(frame, weights=case["weights"]).leverage, case["hat"], rtol=1e-8)
    assert fit.rank == case["rank"]
    if None not in case["coef"]:
        assert_allclose([fit.theta, fit.summary().stderr], [case["coef"], case["se"]], rtol=1e-8)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, lambda a: a.to_dict("list")])
def test_categories_interactions_and_transformations(convert):
    logs = np.log(FRAME.x.to_numpy())[:, None]
    design = np.c_[logs, DUMMIES, logs * DUMMIES]
    sites = np.arange(60) // 6
    expected = fit_linear(design, np.log(FRAME.y), weights=FRAME.w, cov=Cluster(sites))
    frame = convert(FRAME.assign(site=sites))
    fit = fit_formula("np.log(y) ~ np.log(x) * g", frame, weights="w", cov=Cluster("site"))
    assert_allclose(fit.theta, expected.theta)
    assert fit.summary().terms[:3] == ("intercept", "np.log(x)", "g[T.low]")
    band = expected.interval(design[:2], kind="prediction", weights=FRAME.w[:2])
    assert_allclose(fit.interval(convert(FRAME[:2]), kind="prediction"), band)
    for record in FRAME.iloc[0], dict(FRAME.iloc[0]):
        assert fit.predict(record) == pytest.approx(expected.predict(design[0]))


def test_an_offset_by_name_follows_into_queries():
    fit = fit_formula("y ~ g", FRAME, loss="poisson", offset="w")
    expected = fit_linear(DUMMIES, FRAME.y, loss="poisson", offset=FRAME.w)
    assert_allclose(fit.predict(FRAME), expected.predict(DUMMIES, offset=FRAME.w))
    assert_allclose(fit.predict(FRAME, offset=0), expected.predict(DUMMIES, offset=0))
    with pytest.raises(ValueError, match="has an offset"):
        fit.predict(FRAME[["g"]])


def test_gaps_and_levels_that_only_unused_rows_have():
    frame = FRAME.assign(g=pd.Categorical(FRAME.g, ["none", "low", "mid", "high", "rare"]))
    frame = frame.astype({"y": float})
    frame.iloc[0, 1], frame.iloc[1, 0], frame.iloc[2, [1, 3]] = None, np.nan, ["rare", np.nan]
    fit, expected = (fit_formula("y ~ x + g", a, missing="drop") for a in (frame, frame[3:]))
    assert fit.summary().terms == ("intercept", "x", "g[T.mid]", "g[T.high]")
    assert_allclose(fit.theta, expected.theta)
    assert_array_equal(np.isnan(fit.influence(frame).leverage), np.arange(60) < 3)
    assert np.isnan(fit.predict(frame[:2])).all()
    with pytest.raises(ValueError, match="Column 'y' has 1 missing"):
        fit_formula("y ~ x + g", frame)


def test_the_callers_variables_and_fitted_state_survive_a_pickle():
    knot = 2.5

    def hinge(x):
        return np.maximum(x - knot, 0)

    fit = pickle.loads(pickle.dumps(fit_formula("y ~ hinge(x) + scale(w)", FRAME)))
    design = np.c_[hinge(FRAME.x), FRAME.w]
    assert_allclose(fit.predict(FRAME[:2]), fit_linear(design, FRAME.y).predict(design[:2]))


def test_intercepts_several_responses_and_the_dot():
    constant, means = fit_formula("y ~ 1", FRAME), fit_formula("y ~ 0 + g", FRAME)
    assert_allclose(constant.predict(FRAME[:2]), FRAME.y.mean())
    assert_allclose(means.theta, FRAME.groupby("g").y.mean())
    assert_allclose(anova(constant, means).p[1], fit_formula("y ~ g", FRAME).summary().f_p)
    assert_allclose(
        fit_formula("y + w ~ x", FRAME).theta, fit_linear(FRAME.x, FRAME[["y", "w"]]).theta
    )
    assert_allclose(fit_formula("y ~ .", FRAME).theta, fit_formula("y ~ x + g + w", FRAME).theta)


def test_dates_are_seconds_unless_they_are_taken_apart():
    frame = FRAME.assign(day=pd.date_range("2024-01-01", periods=60))
    fit = fit_formula("y ~ day", frame)
    assert_allclose(fit.theta, fit_linear(frame.day, frame.y).theta)
    assert_allclose(fit_formula("y ~ day", frame.assign(day=frame.day.dt.date)).theta, fit.theta)
    both = fit_formula("y ~ day + C(day.dt.month) + I(day > '2024-01-09')", frame)
    columns = {"day": frame.day, "month": frame.day.dt.month == 2, "late": frame.day > "2024-01-09"}
    assert_allclose(both.theta, fit_linear(columns, frame.y).theta)
    assert both.summary().terms[2] == "C(day.dt.month)[T.2]"
    with pytest.raises(TypeError, match="zoned date"):
        fit.predict(frame.assign(day=frame.day.dt.tz_localize("UTC")))


def test_column_types_change_no_result():
    frame = FRAME.assign(k=np.arange(60) * 2, b=FRAME.x > 3, C=FRAME.x.round(2))
    text, expected = "y ~ I(k**9 / 1e18) + g + b + C", None
    for same in (
        frame.astype({"k": float}),
        frame.astype({"k": "int8", "b": object}).assign(C=[Decimal(f"{a:.2f}") for a in frame.C]),
        frame.convert_dtypes(),
        frame.convert_dtypes(dtype_backend="pyarrow"),
    ):
        fit = fit_formula(text, same)
        expected = fit.predict(frame) if expected is None else expected
        assert_allclose(fit.predict(frame), expected)
    gap = fit.predict(
        pl.from_pandas(frame[:2]).with_columns(b=pl.Series([None, bool(frame.b.iloc[1])]))
    )
    assert_allclose(gap, [np.nan, expected[1]])


@pytest.mark.parametrize(("text", "kind"), [("y ~ k", "category"), ("y ~ C(k)", int)])
def test_levels_that_are_numbers(text, kind):
    frame = pd.DataFrame({"k": [1, 2, 3] * 2, "y": [10, 20, 50, 11, 21, 51]}).astype({"k": kind})
    fit = fit_formula(text, frame)
    assert_allclose(fit.predict({"k": [3.0, 1, np.nan]}), [50.5, 10.5, np.nan])
    with pytest.raises(ValueError, match=r"not seen: \{9\}"):
        fit.predict({"k": 9})


def test_terms_see_all_rows_and_the_callers_columns():
    frame, other = FRAME.assign(y=FRAME.y.where(np.arange(60) != 9)), FRAME.w**2
    frame.iloc[20, 0] = np.nan
    fit = fit_formula("y ~ lag(w) + other + bs(x, df=3) + I(x > 3)", frame, missing="drop")
    design = np.c_[frame.w.shift(), other, frame.x, frame.x**2, frame.x**3, frame.x > 3]
    expected = fit_linear(design, frame.y, missing="drop").predict(design)
    assert_allclose(fit.predict(frame.assign(other=other)), expected)
    assert fit_formula("y ~ x", FRAME).influence(FRAME).to_frame().index.equals(FRAME.index)
    with pytest.raises(ValueError, match="another order"):
        fit_formula("y ~ other", FRAME[::-1])


def test_errors_name_their_remedy():
    fit = fit_formula("y ~ x + g", FRAME)
    for call, message in [
        (lambda: fit.predict({"x": 1, "g": "huge"}), "not seen: {'huge'}"),
        (lambda: fit.predict({"x": 1}), r"lacks the columns \['g'\]"),
        (lambda: fit.predict(np.ones((2, 3))), "data frame"),
        (lambda: fit_formula("y ~ height", FRAME), "height"),
        (lambda: fit_formula("x + g", FRAME), "has the form"),
        (lambda: fit_formula("g ~ x", FRAME), "holds categories"),
        (lambda: fit_formula("y ~ x", FRAME, weights="n"), "lacks"),
        (lambda: fit_formula("y ~ x", FRAME, weights=FRAME.w[::-1]), "another order"),
        (lambda: fit_formula("y ~ x", FRAME, intercept=False), "0 \\+ x"),
        (lambda: fit_linear(FRAME[["x", "g"]], FRAME.y), "fit_formula"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
