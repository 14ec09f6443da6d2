"""Where labels exist, they are honoured or the call is refused."""

import collections
import datetime
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import (
    GradientDescent,
    Select,
    costs,
    fit_linear,
    fit_linear_stream,
    fit_loess,
    fit_polynomial,
    plot,
)
from jaxreg.sklearn import LinearRegressor

I = np.arange(20.0)  # noqa: E741
TABLE = pd.DataFrame({"a": I, "b": I * 7 % 11})
PLANE = 1 + 2 * TABLE.a - 7 * TABLE.b
SHUFFLED = pd.DataFrame({"x": [3.0, 1, 4, 2, 6, 5]}).assign(y=lambda d: 2 * d.x + 1, w=1.0)


@pytest.fixture(params=[fit_linear, fit_loess])
def fit(request):
    return request.param


@pytest.mark.parametrize(
    "call",
    [
        lambda d, s: fit_linear(s.x, d.y),
        lambda d, s: fit_linear(s[["x"]], d[["y"]]),
        lambda d, s: fit_linear(d.x.to_numpy(), d.y, weights=s.w),
        lambda d, s: fit_linear({"x": d.x, "w": s.w}, d.y.to_numpy()),
        lambda d, s: fit_linear(s.x.to_xarray(), d.y.to_xarray()),
        lambda d, s: fit_linear(s.x, d.y.to_xarray()),
        lambda d, s: fit_polynomial(s.x, d.y, 2),
        lambda d, s: fit_loess(d.x, d.y, weights=s.w),
        lambda d, s: fit_linear_stream([(d.x, d.y), (s.x, d.y)]),
        lambda d, s: costs.squared_error([0, 1], s.x, d.y),
        lambda d, s: fit_linear(d.x, d.y).interval(d.x, kind="prediction", weights=s.w),
        lambda d, s: plot.residuals(fit_linear(d.x, d.y), s.x, d.y, ax=Figure().subplots()),
    ],
)
@pytest.mark.parametrize("index", [range(6), list("uvwxyz"), [0, 0, 1, 1, 2, 2]])
def test_rows_in_another_order_are_refused(call, index):
    frame = SHUFFLED.set_axis(index)
    with pytest.raises(ValueError, match=r"another order.*\.loc"):
        call(frame, frame.sort_values("x"))


def test_an_index_as_x_is_a_label_too():
    y = pd.Series(I, pd.date_range("2020", periods=20))
    with pytest.raises(ValueError, match="another order"):
        fit_linear(y.index, y[::-1])
    y.index = pd.MultiIndex.from_product([range(5), range(10, 14)], names=["a", "b"])
    with pytest.raises(ValueError, match="another order"):
        fit_linear(y, y.swaplevel().sort_index())


def test_other_labels_pair_by_position():
    x, y = SHUFFLED.x, SHUFFLED.y
    assert_allclose(fit_linear(x.set_axis(range(1, 7)), y).theta, [1, 2])
    assert_allclose(fit_linear(pd.Index([2, 0, 3, 1, 5, 4]), y).theta, [3, 2])
    backwards = y.set_axis(y.index[::-1])
    assert_allclose(LinearRegressor().fit(x.to_frame(), backwards).coef_, [2])


Row = collections.namedtuple("Row", "b note a")
ROWS = {
    "series": pd.Series({"b": 1, "a": 0}),
    "frame's row": pd.DataFrame({"b": [1], "note": "text", "a": 0}).iloc[0],
    "dict": {"b": 1, "a": 0},
    "named tuple": Row(1, "text", 0),
    "record": np.array([(1, 0)], [("b", int), ("a", float)])[0],
    "xarray": xr.DataArray([1, 0], {"name": ["b", "a"]}),
}
TABLES = {
    "dict": dict,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "polars struct": lambda columns: pl.DataFrame(columns).to_struct(),
    "arrow table": pa.table,
    "arrow batch": pa.record_batch,
    "arrow struct": lambda columns: pa.record_batch(columns).to_struct_array(),
    "records": lambda columns: pd.DataFrame(columns).to_dict("records"),
    "named tuples": lambda columns: list(pd.DataFrame(columns).itertuples(index=False)),
    "list of series": lambda columns: [row for _, row in pd.DataFrame(columns).iterrows()],
    "structured": lambda columns: pd.DataFrame(columns).to_records(index=False),
    "xarray": lambda columns: xr.DataArray(pd.DataFrame(columns)),
    "dataset": lambda columns: pd.DataFrame(columns).to_xarray(),
}


@pytest.mark.parametrize("row", ROWS)
def test_a_labelled_row_is_matched_by_name(fit, row):
    result = fit(TABLE, PLANE)
    assert result.predict(ROWS[row]).shape == ()
    assert_allclose(result.predict(ROWS[row]), -6)


@pytest.mark.parametrize("form", TABLES)
@given(st.permutations("abc"), st.permutations("abc"))
def test_permuting_labelled_columns_changes_nothing(form, first, second):
    columns = dict(zip("abc", np.random.default_rng(0).normal(size=(3, 20)), strict=True))
    X, query = (TABLES[form]({k: columns[k] for k in order}) for order in (first, second))
    plain = np.column_stack(list(columns.values()))
    expected = fit_linear(plain, I).interval(plain)
    assert_allclose(fit_linear(X, I).interval(query), expected, rtol=1e-12)
    streamed = fit_linear_stream([(X, I), (query, I)])
    assert_allclose(streamed.predict(query), np.mean(expected, axis=0), rtol=1e-12)


def test_queries_whose_names_do_not_match_are_refused(fit):
    result = fit(TABLE, PLANE)
    for query in (pd.Series({"b": 1, "c": 0}), {"b": 1}, pa.record_batch({"b": [1], "c": [0]})):
        with pytest.raises(ValueError, match=r"lacks the columns \['a'\]"):
            result.predict(query)
    with pytest.raises(ValueError, match="repeats a name"):
        result.predict(pd.Series([1, 2, 3], ["a", "b", "a"]))
    with pytest.raises(ValueError, match="had none"):
        fit(TABLE.to_numpy(), PLANE).predict({"a": 0, "b": 1})
    assert_allclose(result.predict(pd.Series([0, 1])), -6)


def test_a_row_or_a_mapping_serves_one_predictor_too(fit):
    result = fit(TABLE.a, 2 * TABLE.a)
    assert_allclose(result.predict(pd.Series({"b": 1, "a": 3})), 6)
    assert_allclose(result.predict({"a": [3, 4]}), [6, 8])
    assert_allclose(result.predict(pd.Series({"p": 3, "q": 4})), [6, 8])


def test_a_mapping_may_hold_constants_and_tracers():
    result = fit_linear(TABLE, PLANE)
    assert_allclose(result.predict({"b": 1, "a": [0, 1]}), [-6, -4])
    assert_allclose(jax.grad(lambda b: result.predict({"b": b, "a": 0.0}))(1.0), -7, rtol=1e-6)


def test_settings_are_matched_by_name():
    y = np.sin(I)
    expected = fit_loess(TABLE, y, bandwidth=[3, 9], degree=1).predict()
    for bandwidth in ({"b": 9, "a": 3}, pd.Series({"b": 9, "a": 3}), Select([{"b": 9, "a": 3}])):
        assert_allclose(fit_loess(TABLE, y, bandwidth=bandwidth, degree=1).predict(), expected)
    with pytest.raises(ValueError, match="lacks the columns"):
        fit_loess(TABLE, y, bandwidth=pd.Series({"b": 9, "c": 3}))
    theta = pd.Series({"b": -7, "const": 1, "a": 2})
    assert costs.squared_error(theta, TABLE, PLANE) == 0
    assert_allclose(fit_linear(TABLE, y, solver=GradientDescent(init=theta)).path[0], [1, 2, -7])
    with pytest.raises(ValueError, match="the terms are"):
        costs.squared_error(theta.rename({"b": "c"}), TABLE, PLANE)


@pytest.mark.parametrize("form", ["pandas", "polars", "arrow batch", "xarray"])
def test_responses_are_matched_by_name_across_a_stream(form):
    first, second = TABLES[form]({"up": I, "down": -I}), TABLES[form]({"down": -I, "up": I})
    for chunks in ([first, second], [np.c_[I, -I], first, second]):
        assert_allclose(fit_linear_stream([(I, y) for y in chunks]).coef, [[1, -1]])
    with pytest.raises(ValueError, match=r"chunk 1.*lacks the columns"):
        fit_linear_stream([(I, first), (I, TABLES[form]({"up": I, "other": I}))])
    with pytest.raises(ValueError, match=r"chunk 1.*first chunk lacks"):
        fit_linear_stream([(I, first), (I, TABLES[form]({"up": I, "down": I, "other": I}))])


def test_weights_are_matched_to_y_by_name(fit):
    y, w = pd.DataFrame({"u": np.sin(I), "v": np.cos(I)}), pd.DataFrame({"v": I + 1, "u": 30 - I})
    result, plain = fit(I, y, weights=w), fit(I, y.to_numpy(), weights=np.c_[w.u, w.v])
    assert_allclose(result.predict(I), plain.predict(I))
    found = result.interval(I, kind="prediction", weights=w)
    assert_allclose(found, plain.interval(I, kind="prediction", weights=np.c_[w.u, w.v]))


def test_weights_follow_a_cubes_dimensions_and_coordinates(rng):
    coords = {"time": I, "lat": [10, 20], "lon": [5, 6]}
    y, w = (xr.DataArray(rng.uniform(size=(20, 2, 2)), coords) for _ in range(2))
    turned = w.transpose("time", "lon", "lat").isel(lat=[1, 0])
    expected = fit_linear(I, y.values, weights=w.values).theta
    assert_array_equal(fit_linear(y.time, y, weights=turned).theta, expected)


def test_an_xarray_must_start_with_xs_dimension(fit):
    square = xr.DataArray(np.arange(16.0).reshape(4, 4), {"time": I[:4]}, ("site", "time"))
    for x in (square.time, square.indexes["time"], square.time.to_series()):
        with pytest.raises(ValueError, match=r"transpose\('time', \.\.\.\)"):
            fit(x, square)


def test_a_query_finds_its_dimension_of_predictors():
    result = fit_linear(TABLE, PLANE)
    query = xr.DataArray([[1, 0], [0, 3]], {"name": ["b", "a"]}, ("name", "point"))
    assert_allclose(result.predict(query), [-6, 7])


HOURS = pd.date_range("2024-03-01", periods=20, freq="h", tz="Asia/Tokyo")
ZONED = {
    "index": HOURS,
    "array": HOURS.array,
    "series": pd.Series(HOURS).dt.tz_convert("America/New_York"),
    "datetimes": HOURS.to_pydatetime().tolist(),
    "polars": pl.Series(HOURS.to_pydatetime().tolist()).dt.convert_time_zone("CET"),
    "arrow": pa.array(HOURS),
    "xarray": xr.DataArray(I, {"time": HOURS}).time,
}


@pytest.mark.parametrize("form", ZONED)
def test_zoned_dates_meet_only_zoned_dates(fit, form):
    zoned, naive = ZONED[form], HOURS.tz_localize(None)
    result = fit(zoned, I)
    assert_allclose(result.predict(HOURS.tz_convert("UTC")), I, atol=1e-11)
    assert_allclose(result.predict(pd.Timestamp("2024-02-29 16:00Z")), 1)
    for query in (naive, naive[0], naive.to_numpy(), datetime.date(2024, 3, 1)):
        with pytest.raises(TypeError, match=r"holds dates.*zoned dates.*tz_localize"):
            result.predict(query)
    with pytest.raises(TypeError, match="holds zoned dates"):
        fit(naive, I).predict(zoned)
    assert np.isnan(result.predict(pd.NaT))


def test_zoned_and_naive_dates_do_not_mix():
    with pytest.raises(TypeError, match="mixes dates and zoned dates"):
        fit_linear([HOURS[0], HOURS[1].tz_localize(None)], [1, 2])
    with pytest.raises(TypeError, match=r"chunk 1.*zoned"):
        fit_linear_stream([(HOURS, I), (HOURS.tz_localize(None), I)])


def test_a_plot_shows_the_datas_zone():
    ax = plot.curve(fit_linear(HOURS, np.sin(I)), HOURS, np.sin(I), ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    ticks = dict(zip((t.get_text() for t in ax.get_xticklabels()), ax.get_xticks(), strict=True))
    assert ticks["08:00"] == pytest.approx(ax.lines[0].get_xdata()[8], abs=1e-9)
    assert "Asia/Tokyo" in ax.get_xlabel()


def test_a_plot_of_a_path_follows_the_fits_columns():
    result = fit_linear(TABLE, PLANE, solver=GradientDescent())
    for order in itertools.permutations("ab"):
        ax = plot.path(result, TABLE[list(order)], PLANE, terms=(1, 2), ax=Figure().subplots())
        assert_allclose(ax.lines[-1].get_xydata(), [[2, -7]])


def test_a_labelled_fit_passes_through_jit():
    result = fit_linear(TABLE.assign(when=HOURS + pd.to_timedelta(I**2, "D")), PLANE)
    assert_allclose(jax.jit(lambda fit: jnp.sum(fit.coef[:2]))(result), -5, rtol=1e-5)
