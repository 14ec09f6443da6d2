"""Masks, long integers and object columns give the results of clean arrays."""

from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from jaxreg import costs, fit_linear, fit_linear_stream, fit_loess, fit_polynomial
from jaxreg.sklearn import LinearRegressor

I = np.arange(40)  # noqa: E741
WAVE = np.sin(I / 6)
GAP = np.isin(I, [3, 7])
FITS = {
    "linear": fit_linear,
    "polynomial": lambda x, y, **options: fit_polynomial(x, y, 3, **options),
    "loess": lambda x, y, **options: fit_loess(x, y, span=0.4, **options),
}


@pytest.fixture(params=FITS)
def fit(request):
    return FITS[request.param]


def masked(values, filling=10**18):
    mask = np.broadcast_to(GAP.reshape(-1, *[1] * (values.ndim - 1)), values.shape)
    return np.ma.array(np.where(mask, filling, values), mask=mask)


@pytest.mark.parametrize(
    "nest",
    [
        lambda y: list(masked(y[:, None], 1e20)),
        lambda y: tuple(masked(y[:, None].astype(int))),
        lambda y: [[row] for row in masked(y[:, None])],
        lambda y: [list(row) for row in masked(y[:, None])],
        lambda y: [row if row.mask.any() else row.tolist() for row in masked(y[:, None])],
    ],
)
def test_masks_inside_lists(nest):
    y = nest(3.0 + 2 * I)
    assert_allclose(fit_linear(I, y, missing="drop").coef.ravel(), [2])
    with pytest.raises(ValueError, match="y has 2 missing"):
        fit_linear(I, y)


def test_masks_inside_lists_in_every_argument(fit):
    expected = fit(I[~GAP], WAVE[~GAP]).predict(I)
    x, w = list(masked(I[:, None])), list(masked(np.ones((40, 1))))
    assert_allclose(fit(x, WAVE, missing="drop").predict(x), np.where(GAP, np.nan, expected))
    assert_allclose(fit(I, WAVE[:, None], weights=w, missing="drop").predict(I)[:, 0], expected)
    days = list(
        masked(np.datetime64("2024", "ns") + I[:, None].astype("m8[D]"), np.datetime64(0, "ns"))
    )
    assert_allclose(fit(days, WAVE, missing="drop").predict(days)[~GAP], expected[~GAP])


LONG = 1750000000000000001 + 100 * I
LONG_FORMS = {
    "int64": LONG,
    "negative": LONG - 2 * LONG[0],
    "uint64": LONG.astype(np.uint64) + np.uint64(2**63),
    "microseconds": 1750000000000001 + I,
    "list": LONG.tolist(),
    "past 64 bits": [10**25 + 100 * k for k in I.tolist()],
    "decimals": [Decimal(k).scaleb(-9) for k in LONG.tolist()],
    "arrow decimals": pa.array([Decimal(k).scaleb(-9) for k in LONG.tolist()]),
    "time spans": LONG.astype("m8[ns]"),
    "pandas": pd.Series(LONG),
    "nullable": pd.Series(LONG, dtype="Int64"),
    "polars": pl.DataFrame({"t": LONG}),
    "arrow": pa.array(LONG),
    "arrow table": pa.table({"t": LONG}),
    "exact floats": 1.75e18 + 256 * I,
    "exact fractions": 2.0**40 + 2.0**-12 * I,
    "negative floats": pd.Series(-1.75e18 + 256 * I),
}


@pytest.mark.parametrize("form", LONG_FORMS)
def test_a_large_offset_loses_nothing(fit, form):
    x = LONG_FORMS[form]
    assert_allclose(fit(x, WAVE).interval(x), fit(I, WAVE).interval(I), atol=1e-8)


def test_the_first_value_on_long_integers():
    assert fit_loess(LONG, WAVE, span=0.4).predict()[0] == pytest.approx(-0.02429, abs=5e-6)


@pytest.mark.parametrize(
    "x",
    [
        masked(LONG, 0),
        masked(LONG).tolist(),
        masked(LONG).astype(object).filled(np.nan).tolist(),
        pd.Series(masked(LONG).tolist(), dtype="Int64"),
        pl.Series(masked(LONG).tolist()),
        pa.array(masked(LONG).tolist()),
    ],
)
def test_long_integers_with_gaps(fit, x):
    expected = np.where(GAP, np.nan, fit(I[~GAP], WAVE[~GAP]).predict(I))
    assert_allclose(fit(x, WAVE, missing="drop").predict(x), expected, atol=1e-10)


def test_long_integers_beside_a_placeholder(fit):
    found = fit(np.where(GAP, -1, LONG), WAVE, weights=~GAP).predict(LONG)
    assert_allclose(found, fit(I[~GAP], WAVE[~GAP]).predict(I), atol=1e-10)


def test_long_integers_among_many_placeholders():
    x, y = np.r_[[0] * 90, np.iinfo(int).min, LONG], np.r_[[np.nan] * 91, I]
    assert_allclose(fit_linear(x, y, missing="drop").coef, [0.01])
    assert_allclose(fit_linear_stream([(0 * I, I, 0 * I), (LONG, I)]).coef, [0.01])


def test_costs_keep_the_digits_of_long_integers():
    assert costs.squared_error([0, 1], LONG, LONG + 3) == 4.5
    found = costs.local_squared_error([0, 0], LONG, WAVE, int(LONG[3]), 300)
    assert found == pytest.approx(costs.local_squared_error([0, 0], 100 * I, WAVE, 300, 300))


def test_the_estimators_keep_masks_and_long_integers():
    assert_allclose(LinearRegressor(missing="drop").fit(I[:, None], masked(2.0 * I)).coef_, [2])
    for X in (LONG[:, None], pd.DataFrame({"t": LONG, "a": WAVE})):
        assert_allclose(LinearRegressor().fit(X, I, sample_weight=2.0).predict(X), I, atol=1e-9)


def test_a_y_that_float32_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="too small"):
        fit_linear(jnp.asarray(I, "float32"), 1e-60 * WAVE)


def test_long_integers_beside_other_columns_and_in_a_stream():
    frame, plain = pd.DataFrame({"t": LONG, "a": np.cos(I)}), np.c_[100 * I, np.cos(I)]
    streamed = fit_linear_stream([(frame[:1], WAVE[:1]), (frame[1:], WAVE[1:])])
    assert_allclose(streamed.coef, fit_linear(plain, WAVE).coef)
    assert_allclose(fit_loess(frame, WAVE).predict(frame), fit_loess(plain, WAVE).predict())


def test_long_integers_as_the_response(fit):
    y = 7 * I**2 % 23
    assert_allclose(fit(I, y + LONG[0]).stderr(I), fit(I, y).stderr(I))
    assert_allclose(fit(I, y + LONG[0]).predict(I), float(LONG[0]), rtol=1e-15)


def test_an_integer_query_of_exact_floats(fit):
    found = fit(1.75e18 + 256 * I, WAVE).predict(LONG)
    assert_allclose(found, fit(256 * I, WAVE).predict(1 + 100 * I), atol=1e-10)


@pytest.mark.parametrize("x", [LONG, 1.75e18 + 256 * I], ids=["integers", "floats"])
def test_a_large_offset_in_jax_arrays(x, x64):
    found = fit_loess(jnp.asarray(x), jnp.asarray(WAVE), span=0.4).predict(jnp.asarray(x))
    assert_allclose(found, fit_loess(I, WAVE, span=0.4).predict(), atol=1e-10)


@pytest.mark.parametrize("x", [LONG, 1.75e18 + 256 * I], ids=["integers", "floats"])
def test_a_large_offset_in_a_float32_trace(x):
    found = jax.jit(lambda y: fit_linear(x, y).predict(x))(WAVE)
    assert_allclose(found, fit_linear(I, WAVE).predict(I), atol=1e-5)


def test_traced_long_integers(x64):
    found = jax.jit(lambda x: fit_linear(x, WAVE).predict(x))(LONG)
    assert_allclose(found, fit_linear(I, WAVE).predict(I), atol=1e-10)


def test_exact_float32_with_a_large_offset(fit):
    x = np.float32(2**24 + 2 * I)
    assert_allclose(fit(x, np.float32(WAVE)).predict(x), fit(I, WAVE).predict(I), atol=1e-5)


def test_distances_that_differ_only_by_rounding_are_still_ties():
    level = I // 10
    found = fit_loess(1.7e9 + 0.1 * level, level, span=0.2, degree=0).predict(1.7e9 + 0.15)
    assert found == pytest.approx(1.5)


def test_ties_at_zero_in_tiny_units():
    x = np.float32(I // 10 * 1e-20)
    assert fit_loess(x, np.float32(I), span=0.2, degree=0).predict(0) == pytest.approx(4.5)


@pytest.mark.parametrize("wrap", [pd.Series, pd.DataFrame])
def test_an_object_column_that_starts_with_gaps(wrap):
    x = wrap([None] * 100 + [Decimal(k) for k in range(40)], dtype=object)
    assert_allclose(fit_linear(x, np.arange(140), missing="drop").theta, [100, 1])
    with pytest.raises(TypeError, match="str values"):
        fit_linear(wrap([1.0] * 139 + ["n/a"], dtype=object), np.arange(140))


@pytest.mark.parametrize(
    "empty",
    [
        pd.DataFrame(columns=["x", "y"]),
        pl.DataFrame(schema=["x", "y"]),
        pd.DataFrame({"x": [None], "y": [None]}),
        pl.DataFrame({"x": [None], "y": [None]}),
    ],
)
@pytest.mark.parametrize("x", [I, I.astype("M8[s]")], ids=["numbers", "dates"])
def test_a_chunk_with_no_values(empty, x):
    full = pd.DataFrame({"x": x, "y": 1 + 2 * I})
    for order in ([full, empty], [empty, full]):
        chunks = [(chunk[["x"]], chunk["y"]) for chunk in order]
        assert_allclose(fit_linear_stream(chunks, missing="drop").theta, [1, 2])
