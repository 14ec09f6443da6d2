"""Seeded properties of formula fits, on random formulas and frames."""

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxreg import fit_formula
from jaxreg._frontend.formula.columns import Table
from jaxreg._frontend.formula.learning import learn_formula

ROW_COUNT = 200
NUMERIC_FACTORS = [
    *("x", "z", "year", "flag", "`a b`", "np.log(x)", "I(z**2)", "I(x * `a b`)", "{x + z}"),
    *("center(z)", "scale(x)", "bs(x, df=4)", "poly(z, 2)", "I(z > 0)", "I(g == 'low')"),
]
CATEGORICAL_FACTORS = ["g", "h", "C(year)", "C(g, contr.sum)", "C(h, contr.treatment('u'))"]
FACTORS = st.sampled_from(NUMERIC_FACTORS + CATEGORICAL_FACTORS)
SEEDS = st.integers(0, 2**16)


@st.composite
def draw_formula(draw):
    pairs = st.lists(FACTORS, min_size=1, max_size=2, unique=True)
    terms = st.builds(str.join, st.sampled_from(":*/"), pairs)
    right = " + ".join(draw(st.lists(terms, min_size=1, max_size=3)))
    return f"{draw(st.sampled_from(['y', 'np.log(y)']))} ~ {draw(st.sampled_from('01'))} + {right}"


def make_frame(seed):
    rng = np.random.default_rng(seed)
    columns = {
        "x": rng.uniform(1, 5, ROW_COUNT),
        "z": rng.normal(size=ROW_COUNT),
        "a b": np.where(rng.random(ROW_COUNT) < 0.05, np.nan, rng.normal(size=ROW_COUNT)),
        "year": rng.integers(1, 4, ROW_COUNT),
        "flag": rng.random(ROW_COUNT) < 0.5,
        "g": rng.choice(["low", "mid", "high"], ROW_COUNT),
        "h": rng.choice(["u", "t", None], ROW_COUNT, p=[0.5, 0.45, 0.05]),
        "y": np.where(rng.random(ROW_COUNT) < 0.05, np.nan, rng.uniform(1, 2, ROW_COUNT)),
    }
    return pd.DataFrame(columns)


def fit_with_ridge(formula, frame):
    """The ridge makes every coefficient unique, even where random terms are collinear."""
    return fit_formula(formula, frame, missing="drop", ridge=1.0)


@settings(max_examples=100)
@given(draw_formula(), SEEDS)
def test_design_equals_formulaics(formula, seed):
    frame = make_frame(seed)
    expected = formulaic.model_matrix(formula, frame).rhs
    learned, data = learn_formula(formula, Table(frame), {}, None, None, drop=True)
    expected = expected.drop(columns="Intercept", errors="ignore")
    is_complete = ~np.isnan(data.X.values).any(axis=1) & data.y.notna()
    assert data.X.names == tuple(expected.columns)
    assert list(frame.index[is_complete]) == list(expected.index)
    assert_allclose(data.X.values[is_complete], expected.to_numpy(float), atol=1e-12)
    query = learned.build_query(frame[7:12], None)[0]
    assert_allclose(query.values, data.X.values[7:12], atol=1e-12)


@settings(max_examples=8)
@given(draw_formula(), SEEDS)
def test_unused_columns_row_order_and_library_change_no_fit(formula, seed):
    frame = make_frame(seed)
    expected = fit_with_ridge(formula, frame)
    unused = dict.fromkeys(["a", "b", "a_b", "df", "low", "np", "C", "log", "contr"], np.nan)
    shuffled = frame.sample(frac=1, random_state=seed)
    polars = pl.from_pandas(shuffled).with_columns(pl.col("g", "h").cast(pl.Categorical))
    for variant in (
        frame.assign(**unused),
        shuffled,
        shuffled.convert_dtypes(),
        shuffled.convert_dtypes(dtype_backend="pyarrow"),
        polars,
        polars.to_dict(),
        pa.Table.from_pandas(shuffled),
        frame.to_dict("list"),
    ):
        fit = fit_with_ridge(formula, variant)
        assert fit.summary().terms == expected.summary().terms
        assert_allclose(fit.theta, expected.theta, atol=1e-9)
        assert_allclose(fit.predict(frame), expected.predict(frame), atol=1e-9)
