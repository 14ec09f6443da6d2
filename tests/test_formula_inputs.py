"""Formulas whose names, types, missing values or state are easy to misread. Values are R's."""

import datetime
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import fit_formula, fit_linear

ROW = np.arange(24)
TABLE = pd.DataFrame({"x": 1 + ROW / 4, "g": np.resize(["mid", "low", "high"], 24)})
TABLE["y"] = 2 + TABLE.x / 2 + np.resize([1, 0, 3], 24) + 0.3 * np.sin((ROW + 1) ** 2)
TABLE["z"] = np.cos(ROW)
WITH_GAP = TABLE.assign(x=TABLE.x.mask(ROW == 5))
TIMES = pd.Series(pd.date_range("2024-03-01", periods=24, freq="30h", tz="Europe/Paris"))


def assert_fits_columns(fit, columns, y=TABLE.y):
    expected = fit_linear(np.column_stack(columns).astype(float), y, missing="drop")
    assert fit.summary().count == expected.summary().count
    assert_allclose(fit.theta, expected.theta, rtol=1e-8)


def test_number_is_categorical_only_inside_c():
    frame = TABLE.assign(year=2001 + ROW % 5)
    terms = fit_formula("y ~ C(year) + x:year", frame).summary().terms
    assert terms == ("intercept", *(f"C(year)[T.{k}]" for k in range(2002, 2006)), "x:year")


@pytest.mark.parametrize(
    ("formula", "unused"),
    [
        ("y ~ `age group`", "age"),
        ("y ~ center(`age group`)", "age_group"),
        ("y ~ I(g == 'low')", "low"),
        ("y ~ bs(z, df=4)", "df"),
        ("y ~ np.exp(z) + abs(z)", "np"),
        ("y ~ np.exp(z) + abs(z)", "abs"),
        ("y ~ C(g, contr.sum)", "contr"),
        ("y ~ z + age - age", "age"),
    ],
)
def test_unused_column_changes_nothing(formula, unused):
    frame = TABLE.rename(columns={"x": "age group"})
    extended = frame.assign(**{unused: np.where(ROW < 8, np.nan, 1)})
    fit = fit_formula(formula, extended, missing="drop")
    assert fit.summary().count == 24
    assert_array_equal(fit.predict(extended), fit_formula(formula, frame).predict(frame))
    if formula == "y ~ `age group`":
        assert_allclose(fit.coef, 0.56116, atol=5e-6)


def test_fit_keeps_no_rows_of_callers_variables():
    df = TABLE.assign(secret="confidential")
    weight = 1e6 + ROW**2.0
    for formula in "y ~ bs(x, df=5)", "y ~ np.log(df.x)", "y ~ weight":
        state = pickle.dumps(fit_formula(formula, df))
        assert b"confidential" not in state
        assert weight[3:6].tobytes() not in state
    with pytest.raises(ValueError, match=r"variables \['df'\]"):
        fit_formula("y ~ np.log(df.x)", df).predict(df)


def test_later_change_to_callers_variable_changes_no_prediction():
    knots = [3.0]
    fit = fit_formula("y ~ np.maximum(x, knots[0])", TABLE)
    expected = fit.predict(TABLE)
    knots[0] = 5.0
    assert_array_equal(fit.predict(TABLE), expected)


def test_callers_value_does_not_hide_a_function():
    C = center = 5
    assert_allclose(fit_formula("y ~ C(g)", TABLE).theta, [6.95010, -2.93655, -2.21391], atol=5e-6)
    assert_fits_columns(fit_formula("y ~ center(x * C)", TABLE), [C * (TABLE.x - TABLE.x.mean())])
    assert_fits_columns(fit_formula("y ~ I(x - center)", TABLE), [TABLE.x - center])


@pytest.mark.parametrize(
    "left", ["y - z", "y / x", "y**2", "y^2", "y * z", "y:z", "-y", "2:y", "y + 1", "(y + z) - x"]
)
def test_arithmetic_on_the_left_is_rejected(left):
    with pytest.raises(ValueError, match=r"inside I\("):
        fit_formula(f"{left} ~ g", TABLE)


@pytest.mark.parametrize("right", ["x + x**2", "x^2", "x * x", "z:(x**2)", "log(x)**2", "(x-1)**2"])
def test_power_of_one_term_is_rejected(right):
    with pytest.raises(ValueError, match=r"I\((x|log\(x\))\*\*2\)"):
        fit_formula(f"y ~ {right}", TABLE)


def test_power_of_a_sum_makes_interactions():
    assert fit_formula("y ~ (x + z)**2", TABLE).summary().terms == ("intercept", "x", "z", "x:z")


def test_dot_is_every_column_that_the_left_side_does_not_read():
    assert_allclose(fit_formula("scale(y) ~ .", TABLE[["x", "y"]]).coef, 0.35770, atol=5e-6)
    assert fit_formula("I((y - z).abs()) ~ .", TABLE[["x", "y", "z"]]).summary().terms[1:] == ("x",)
    for names in (2020, 1), ("Intercept", "a.b"):
        frame = TABLE[["x", "z", "y"]].set_axis([*names, "y"], axis=1)
        fit = fit_formula("y ~ .", frame)
        assert fit.summary().terms == ("intercept", *map(str, names))
        assert_allclose(fit.predict(frame), fit_formula("y ~ x + z", TABLE).predict(TABLE))
    assert fit_formula("y ~ . - a.b", frame).summary().terms == ("intercept", "Intercept")


def test_repeated_transform_keeps_its_state():
    fit = fit_formula("y ~ np.where(scale(x) > 0, scale(x), 0)", TABLE)
    assert_allclose(fit.predict(TABLE[-3:]), [6.716, 6.944, 7.172], atol=5e-4)


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I((x - x.mean()) / x.std())",
        "I(x > x.median())",
        "z.clip(upper=z.quantile(0.9))",
        "z.rank()",
        "z.cumsum()",
        "I(x.groupby(g).transform('mean'))",
        "pd.qcut(x, 3)",
        "I(lag(x) - x.mean())",
        "I(x.shift(-1) - x.max())",
        "I(z.cumsum().shift(17))",
        "I(1e-20 * (x - x.mean()))",
    ],
)
def test_term_that_depends_on_other_rows_accepts_only_the_fitted_frame(term):
    fit = fit_formula(f"y ~ {term}", TABLE, missing="drop")
    assert_allclose(fit.predict(TABLE), TABLE.y - fit.influence(TABLE).residuals)
    for query in TABLE[-1:], TABLE[-3:]:
        with pytest.raises(ValueError, match="depends on the other rows") as error:
            fit.predict(query)
        assert term in str(error.value)


def test_dependence_that_only_a_query_shows_is_rejected():
    fit = fit_formula("y ~ x.fillna(x.mean())", TABLE)
    assert_allclose(fit.predict(TABLE[:3]), fit.predict(TABLE)[:3])
    with pytest.raises(ValueError, match="depends on the other rows"):
        fit.predict(WITH_GAP[4:7])


def impute_zero(x):
    return np.where(np.isnan(x), 0, x)


def apply_imputation(x):
    return impute_zero(x.to_frame()).squeeze()


def apply_hinge(x):
    return np.where(x > 3, x - 3, 0)


@pytest.mark.parametrize(
    "term", ["x.fillna(0)", "np.nan_to_num(x)", "np.where(x.isna(), 0, x)", "impute_zero(x)"]
)
def test_term_that_fills_missing_values_keeps_its_rows(term):
    assert_fits_columns(fit_formula(f"y ~ {term}", WITH_GAP), [WITH_GAP.x.fillna(0)])


@pytest.mark.parametrize(
    ("term", "missing_rows"),
    [
        ("I(x > 3)", [5]),
        ("C(x > 3)", [5]),
        ("apply_hinge(x)", [5]),
        ("x.isin([1, 2])", [5]),
        ("I((x > 3).replace({True: 'a', False: 'b'}))", [5]),
        ("I(x > np.nanmedian(WITH_GAP.x))", [5]),
        ("I(x.rolling(20, min_periods=1).mean())", []),
        ("x.shift(20, fill_value=0)", []),
        ("x.replace(np.nan, 0)", []),
        ("apply_imputation(x)", []),
        ("cr(x, df=3, constraints='center')", [5]),
        ("scale(x)", [5]),
        ("lag(x)", [0, 6]),
        ("x.shift()", [0, 6]),
        ("I(lag(x) > 3)", [0, 6]),
        ("lag(x > 3)", [0, 6]),
        ("I(z.diff() > 0)", [0]),
        ("I(z.fillna(0) * (x > 3))", [5]),
    ],
)
def test_missing_value_propagates_to_the_rows_that_use_it(term, missing_rows):
    fit = fit_formula(f"y ~ {term}", WITH_GAP, missing="drop")
    assert fit.summary().count == 24 - len(missing_rows)
    assert_array_equal(np.flatnonzero(np.isnan(fit.predict(WITH_GAP))), missing_rows)


def test_lags_see_rows_that_are_dropped():
    assert_allclose(fit_formula("y ~ lag(x)", WITH_GAP, missing="drop").coef, 0.55501, atol=5e-6)
    fit = fit_formula("y ~ lag(y)", TABLE, missing="drop")
    assert_allclose(fit.predict({"y": [*TABLE.y, np.nan]})[-1], 5.36279, atol=5e-6)


def test_state_is_learned_before_rows_are_dropped():
    frame = TABLE.assign(z=TABLE.z.mask(ROW == 23))
    y, X = formulaic.model_matrix("y ~ bs(x, df=4) + z", frame)
    fit = fit_formula("y ~ bs(x, df=4) + z", frame, missing="drop")
    assert_allclose(fit.theta, np.linalg.lstsq(X, y)[0][:, 0])
    fit = fit_formula("y ~ center(lag(x))", TABLE, missing="drop")
    assert_allclose(fit.theta, [5.29767, 0.56744], atol=5e-6)


@pytest.mark.parametrize("step", [1, -1])
def test_baseline_level_does_not_follow_row_order(step):
    frame = pl.from_pandas(TABLE[::step]).with_columns(pl.col("g").cast(pl.Categorical))
    arrow = pa.table({"y": frame["y"], "g": pa.array(TABLE.g[::step]).dictionary_encode()})
    for data in frame, frame.to_dict(), arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype):
        assert fit_formula("y ~ g", data).summary().terms[1:] == ("g[T.low]", "g[T.mid]")
    frame = frame.with_columns(pl.col("g").cast(pl.String).cast(pl.Enum(["mid", "low", "high"])))
    for data in frame, frame.to_dict():
        assert fit_formula("y ~ g", data).summary().terms[1:] == ("g[T.low]", "g[T.high]")


def test_levels_of_unused_rows_get_no_column():
    frame = TABLE.assign(w=np.where(TABLE.g == "high", np.nan, 1))
    for argument in "weights", "offset":
        fit = fit_formula("y ~ g", frame, missing="drop", **{argument: "w"})
        assert fit.summary().terms == ("intercept", "g[T.mid]")
    assert_array_equal(np.isnan(fit.influence(frame).leverage), TABLE.g == "high")
    assert_fits_columns(fit_formula("y ~ pd.cut(x, [-1, 0, 3, 9])", TABLE), [TABLE.x > 3])
    fit = fit_formula("y ~ C(g, levels=['none', 'mid', 'low', 'high'])", TABLE)
    assert_fits_columns(fit, [TABLE.g == "low", TABLE.g == "high"])
    with pytest.raises(ValueError, match=r"levels lacks the values \['high'\]"):
        fit_formula("y ~ C(g, levels=['mid', 'low'])", TABLE)


@pytest.mark.parametrize("term", ["I(b + c)", "I(b & c)", "I(~b)", "np.where(b, 2, c)", "C(b)"])
def test_booleans_do_not_change_type_beside_a_missing_value(term):
    frame = TABLE.assign(b=ROW % 2 == 0, c=ROW % 3 == 0)
    fit = fit_formula(f"y ~ {term}", frame)
    expected = fit.predict({"b": True, "c": True})
    assert_allclose(fit.predict({"b": [True, None], "c": [True, True]}), [expected, np.nan])
    if term == "I(b + c)":
        assert_fits_columns(fit, [1 * frame.b + frame.c])


def test_query_is_read_in_the_fits_time_zone():
    frame = TABLE.assign(t=TIMES)
    fit = fit_formula("y ~ C(t.dt.hour) + t", frame)
    moved = frame.assign(t=TIMES.dt.tz_convert("Asia/Tokyo").dt.as_unit("ns"))
    assert_allclose(fit.predict(moved), fit.predict(frame))
    assert_allclose(fit.predict(pl.from_pandas(moved)), fit.predict(frame))


def test_long_integers_keep_their_digits():
    frame = TABLE.assign(k=2**60 + ROW, label=2**60 + ROW % 2)
    expected = fit_linear(frame.k, frame.y)
    fit = fit_formula("y ~ k", frame)
    assert_allclose(fit.theta, expected.theta)
    query = pl.DataFrame({"k": [2**60 + 3, None]})
    assert_allclose(fit.predict(query), [expected.predict(2**60 + 3), np.nan])
    assert_fits_columns(fit_formula("y ~ I(k - 2**60) + C(label)", frame), [ROW, ROW % 2])
    assert_allclose(fit_formula("k ~ x", frame).coef, 4)


def test_quoted_names_and_time_arithmetic():
    start = pd.Timestamp("2024-01-01", tz="Europe/Paris")
    frame = TABLE.assign(t=TIMES, s=start, **{"class": TABLE.g, "it's z": TABLE.z})
    seconds = (TIMES - start).dt.total_seconds()
    holidays = list(TIMES[:3])
    for term, columns in [
        ("C(`class`)", [TABLE.g == "low", TABLE.g == "mid"]),
        ("I(`it's z` * `it's z`)", [TABLE.z**2]),
        ("Q('z')", [TABLE.z]),
        ("exp10(z)", [10**TABLE.z]),
        ("I((t - s).dt.days)", [(TIMES - start).dt.days]),
        ("np.log(t - s)", [np.log(seconds)]),
        ("I((t - start) / 86400)", [seconds / 86400]),
        ("I((t - s) / np.timedelta64(1, 'D'))", [seconds / 86400]),
        (
            "np.where(t > TIMES[9], t, TIMES[9])",
            [seconds.clip(lower=seconds[9]) + start.timestamp()],
        ),
        ("t.astype('int64')", [seconds + start.timestamp()]),
        ("center(t)", [seconds - seconds.mean()]),
        ("t.isin(holidays)", [TIMES.isin(holidays)]),
        ("I(t.dt.date > datetime.date(2024, 3, 9))", [TIMES.dt.date > datetime.date(2024, 3, 9)]),
        ("C(pd.to_datetime(t).dt.day > 9)", [TIMES.dt.day > 9]),
    ]:
        assert_fits_columns(fit_formula(f"y ~ {term}", frame), columns)
    assert fit_formula("y ~ C(`class`)", frame).summary().terms[1] == "C(`class`)[T.low]"


def test_integers_keep_their_methods_and_do_not_overflow():
    frame = TABLE.assign(k=1000 + ROW)
    fit = fit_formula("y ~ I(k.astype(str).str[-1] == '3') + I(k & 1) + I(k**9 / 1e27)", frame)
    assert_fits_columns(fit, [ROW % 10 == 3, ROW % 2, (1 + ROW / 1000) ** 9])
    assert_allclose(fit.predict({"k": [1003.0]}), fit.predict(frame)[3])
    with pytest.raises(ValueError, match=r"a power is \*\*"):
        fit_formula("y ~ I(k^2)", frame)


def test_statistic_of_a_callers_frame_is_kept_as_a_number():
    training = TABLE.assign(secret="confidential")
    fit = fit_formula("y ~ I(x - training.x.mean())", training)
    assert_allclose(fit.predict({"x": TABLE.x.mean()}), fit.intercept)
    assert b"confidential" not in pickle.dumps(fit)


def test_series_inside_a_function_aligns_by_label():
    frame = TABLE[::-1]

    def multiply_by_z(x):
        return x * frame.z

    fit = fit_formula("y ~ multiply_by_z(x)", frame)
    assert_fits_columns(fit, [TABLE.x * TABLE.z])


def test_threads_always_reject_an_unseen_level_and_no_global_state_changes():
    filters = list(warnings.filters)
    random_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    fit = fit_formula("y ~ g + I(`a b` * `a b`)", TABLE.rename(columns={"z": "a b"}))
    fit.predict({"g": "low", "a b": 0})

    def is_rejected(level):
        try:
            fit.predict({"g": level, "a b": 0})
        except ValueError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        rejected = list(pool.map(is_rejected, ["low", "mid", "high", "new"] * 100))
    assert rejected == [False, False, False, True] * 100
    assert warnings.filters == filters
    assert pickle.dumps(np.random.get_state()) == random_state  # noqa: NPY002


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ 0 + a:b"])
def test_too_many_columns_are_rejected_before_they_are_built(formula):
    rows = np.arange(30_000)
    frame = pd.DataFrame({"id": rows, "a": rows % 150, "b": rows % 151}).astype(str).assign(y=1.0)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"limit of 20,000. Leave out '(id|a:b)'"):
            fit_formula(formula, frame)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_importing_jaxreg_loads_no_optional_library():
    code = "import sys, jaxreg; sys.exit(bool({'pandas', 'formulaic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
