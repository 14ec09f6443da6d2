import datetime
import pickle
from decimal import Decimal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import GradientDescent, fit_linear, fit_loess

X = np.arange(20.0)
Y = X**2 % 7
GAP = X == 3
DAYS = np.datetime64("2024-03-01") + np.arange(20, dtype="m8[D]")
FRAME = {"a": X, "b": X * 7 % 11}


@pytest.fixture(params=[fit_linear, fit_loess])
def fit(request):
    return request.param


def with_gap(values, gap=None):
    return [gap if missing else value for value, missing in zip(values.tolist(), GAP, strict=True)]


NUMBERS = {
    "list": np.ndarray.tolist,
    "integers": partial(np.asarray, dtype=np.uint8),
    "half": partial(np.asarray, dtype=np.float16),
    "big-endian": partial(np.asarray, dtype=">f8"),
    "decimals": lambda a: list(map(Decimal, a)),
    "pandas": pd.Series,
    "pandas objects": partial(pd.Series, dtype=object),
    "pandas index": pd.Index,
    "polars": pl.Series,
    "xarray": xr.DataArray,
}
GAPS = {
    "None": with_gap,
    "masked": lambda a: np.ma.array(a.astype(int), mask=GAP),
    "list of masked": lambda a: list(np.ma.array(a, mask=GAP)),
    "nullable": lambda a: pd.Series(with_gap(a), dtype="Int64"),
    "nullable array": lambda a: pd.array(with_gap(a), dtype="Float32").astype("Float64"),
    "pandas objects": lambda a: pd.Series(with_gap(a, pd.NA), dtype=object),
    "polars": lambda a: pl.Series(with_gap(a)),
}
DATES = {
    "days": DAYS,
    "nanoseconds": DAYS.astype("datetime64[ns]"),
    "dates": DAYS.tolist(),
    "pandas dates": pd.Series(DAYS.tolist()),
    "polars": pl.Series(DAYS),
    "xarray": xr.DataArray(DAYS.astype("datetime64[ns]")),
}


@pytest.mark.parametrize("form", NUMBERS)
def test_numbers_in_any_container(fit, form):
    x, y = map(NUMBERS[form], (X, Y))
    found = fit(x, y).predict(x)
    assert (type(found), found.dtype) == (np.ndarray, np.float64)
    assert_allclose(found, fit(X, Y).predict(X), atol=1e-12)


def test_booleans(fit):
    found = fit(X, Y > 1, weights=~GAP).predict(X)
    assert_allclose(found, fit(X[~GAP], 1.0 * (Y > 1)[~GAP]).predict(X), atol=1e-12)


@pytest.mark.filterwarnings("ignore:.*masked element to nan")
@pytest.mark.parametrize("form", GAPS)
def test_missing_values(fit, form):
    x, y = map(GAPS[form], (X, Y))
    with pytest.raises(ValueError, match=r"y has 1 missing.*row 3"):
        fit(X, y)
    expected = np.where(GAP, np.nan, fit(X[~GAP], Y[~GAP]).predict(X))
    assert_allclose(fit(x, Y, missing="drop").predict(x), expected, atol=1e-12)


@pytest.mark.parametrize("form", DATES)
def test_dates(fit, form):
    expected = fit(X, Y).predict(X)
    assert_allclose(fit(DATES[form], Y).predict(DAYS), expected, atol=1e-11)
    assert_allclose(fit(DAYS, Y).predict(DATES[form]), expected, atol=1e-11)


def test_single_and_missing_dates(fit):
    result, expected = fit(DAYS, Y), fit(X, Y).predict(1)
    for day in (DAYS[1], datetime.date(2024, 3, 2), pd.Timestamp("2024-03-02")):
        assert_allclose(result.predict(day), expected)
    for gap in (np.datetime64("NaT", "s"), pd.NaT, [pd.NaT], [None]):
        assert np.isnan(result.predict(gap)).all()
    with pytest.raises(TypeError, match="dates"):
        result.predict(3.0)
    with pytest.raises(TypeError, match="numbers"):
        fit(X, Y).predict(DAYS)


def test_text_and_months_get_the_right_advice():
    for bandwidth, advice in [("365D", r"timedelta64\(365"), (np.timedelta64(1, "M"), "Give days")]:
        with pytest.raises((TypeError, ValueError), match=advice):
            fit_loess(DAYS, Y, bandwidth=bandwidth)
    with pytest.raises(TypeError, match="parse dates"):
        fit_linear(DAYS, Y).predict("1990-01-01")


def test_a_bandwidth_on_dates_prints_in_days():
    fit = fit_loess(DAYS, Y, bandwidth=np.timedelta64(60 * 3600 * 10**9 + 1, "ns"))
    assert "2 days, 12:00:00" in repr(fit)
    assert "2 days, 12:00:00" in str(fit.summary())


def test_nanoseconds_survive(fit):
    x = np.datetime64("2024-03-01T00:00:00.9", "ns") + np.arange(20, dtype="m8[ns]")
    assert_allclose(fit(x, Y).predict(x), fit(X, Y).predict(X), atol=1e-9)


def test_slopes_on_dates_are_per_second_from_1970():
    result = fit_linear(DAYS, DAYS.astype(float) + 1)
    assert_allclose(result.theta, [1, 1 / 86400], rtol=1e-9)
    assert "per second" in str(result.summary())
    assert_allclose(fit_linear(DAYS - DAYS[0], X).coef, [1 / 86400])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_are_matched_by_name(fit, frame):
    result, plain = fit(frame(FRAME), Y), np.c_[X, X * 7 % 11]
    query = frame({"note": ["text"] * 20, "b": X * 7 % 11, "a": X.astype(int)})
    assert_allclose(result.predict(query), fit(plain, Y).predict(plain))
    assert_allclose(result.predict(plain), result.predict(query))
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        result.predict(frame({"a": X}))
    with pytest.raises(TypeError, match=r"'note'.*text"):
        fit(query, Y)


@pytest.mark.parametrize(
    ("x", "y", "options", "cause"),
    [
        ([], [], {}, "empty"),
        (X, Y[1:], {}, "20 rows"),
        (X.reshape(20, 1, 1), Y, {}, "shape"),
        (np.ones((20, 0)), Y, {}, "no columns"),
        ([[1, 2], [3]], [1, 2], {}, "equal length"),
        (X + 1j, Y, {}, "complex"),
        (X, pd.Series(Y + 1j), {}, "complex"),
        (X.astype(str), Y, {}, "text"),
        (pd.Series(X, dtype="category"), Y, {}, "categories"),
        (X, DAYS, {}, "not times"),
        (with_gap(X, np.inf), Y, {"missing": "drop"}, "1 infinite.*row 3"),
        (X, with_gap(Y, -np.inf), {}, "y has 1 infinite"),
        (X, Y, {"weights": X - 1}, "1 negative"),
        (X, Y, {"weights": 0 * X}, "all zero"),
        (X, Y, {"weights": with_gap(X)}, "weights has 1 missing"),
        (X, Y, {"weights": X[:, None]}, "weights has shape"),
        (X, Y, {"missing": "ignore"}, "'raise', 'drop'"),
        (X, Y, {"solver": "sgd"}, "GradientDescent"),
        (X, Y, {"solver": GradientDescent(learning_rate=-1)}, "learning_rate"),
        (X, Y, {"solver": GradientDescent(init=np.ones(9))}, "init"),
        (*[np.broadcast_to(0.0, 2**31)] * 2, {}, "limit"),
        (np.broadcast_to(0.0, (20, 10**6)), Y, {}, "limit|predictors"),
    ],
)
def test_errors_name_their_cause(fit, x, y, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fit(x, y, **options)


@pytest.mark.parametrize("option", [{"ridge": -1}, {"cov": "HC4"}, {"intercept": "no"}])
def test_bad_linear_settings(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        fit_linear(X, Y, **option)


def test_bad_queries(fit):
    result = fit(X, Y, weights=X + 1)
    with pytest.raises(ValueError, match="infinite"):
        result.predict([1, np.inf])
    with pytest.raises(ValueError, match="level"):
        result.interval(X, level=95)
    with pytest.raises(ValueError, match="weights"):
        result.interval(X, kind="prediction")
    with pytest.raises(ValueError, match="limit"):
        result.predict(np.broadcast_to(0.0, 2**31))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_a_query_keeps_its_shape(fit, shape):
    result = fit(X, Y)
    assert result.predict(np.ones(shape)).shape == shape
    assert result.interval(np.ones(shape), kind="prediction")[0].shape == shape


def test_fits_and_inputs_are_independent(fit):
    arrays = X.copy(), Y.copy(), X + 1
    result = fit(*arrays[:2], weights=arrays[2])
    before = result.predict(X)
    assert_array_equal(arrays, [X, Y, X + 1])
    for array in arrays:
        array[:] = 0
    result.predict(X)[:] = 0
    assert_array_equal(result.predict(X), before)
    assert_array_equal(pickle.loads(pickle.dumps(result)).predict(X), before)
    with pytest.raises(AttributeError):
        result.selection = None


def test_members_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        fit_linear(X, Y).coef[0] = 0


def test_no_global_setting_changes(fit):
    before = dict(jax.config.values)
    fit(X, Y).predict(X)
    assert jax.config.values == before
    assert jnp.ones(1).dtype == jnp.float32
