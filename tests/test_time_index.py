"""The time index of `fit_stl`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from jaxreg import fit_stl

ROW_COUNT = 60
PERIOD = 7
Y = np.sin(np.arange(ROW_COUNT) * 2 * np.pi / PERIOD) + np.cos(np.arange(ROW_COUNT) ** 2)


def make_dates(freq, start="2024-02-20", **options):
    """One more date than Y has rows, with no `freq` attribute."""
    dates = pd.date_range(start, periods=ROW_COUNT + 1, freq=freq, **options)
    return pd.DatetimeIndex(dates, freq=None)


EVEN_INDEXES = {
    "days": make_dates("D"),
    "nanoseconds": make_dates("ns", unit="ns"),
    "month_ends": make_dates("ME"),
    "mid_months": make_dates("MS") + pd.Timedelta(days=14),
    "business_month_ends": make_dates("BME"),
    "quarters": make_dates("QS"),
    "years": make_dates("YS"),
    "business_days": make_dates("B"),
    "daylight_saving_days": make_dates("D", tz="Europe/London"),
    "daylight_saving_days_in_utc": make_dates("D", tz="Europe/London").tz_convert(None),
    "daylight_saving_hours": make_dates("h", "2024-10-26", tz="Europe/London"),
    "descending": make_dates("D")[::-1],
    "periods": make_dates("MS").to_period("M"),
    "time_spans": pd.to_timedelta(np.arange(ROW_COUNT + 1), "min"),
    "date_objects": pd.Index(make_dates("D").date),
    "iso_text": make_dates("D").astype(str),
    "month_first_text": make_dates("D").strftime("%m/%d/%Y"),
    "day_first_text": make_dates("MS").strftime("%d/%m/%Y"),
    "year_and_month": pd.MultiIndex.from_product(
        [range(2000, 2006), range(1, 13)], names=["Year", "Month"]
    )[: ROW_COUNT + 1],
    "integer_years": pd.Index(1900 + np.arange(ROW_COUNT + 1), name="year"),
    "decimal_years": pd.Index(np.round(2000 + np.arange(ROW_COUNT + 1) / 12, 2)),
    "integer_time": pd.Index(np.arange(ROW_COUNT + 1), name="time"),
}


@pytest.mark.parametrize("index", EVEN_INDEXES.values(), ids=EVEN_INDEXES)
def test_even_index_is_accepted_until_a_row_is_absent(index):
    assert_allclose(fit_stl(pd.Series(Y, index[:-1]), PERIOD).trend, fit_stl(Y, PERIOD).trend)
    for absent_row in 1, 30, ROW_COUNT - 1:
        with pytest.raises(ValueError, match=r"not evenly spaced.*asfreq"):
            fit_stl(pd.Series(Y, index.delete(absent_row)), PERIOD)


CONTAINERS = {
    "series": pd.Series,
    "frame": lambda y, index: pd.DataFrame({"a": y, "b": y}, index),
    "mapping": lambda y, index: {"a": pd.Series(y, index)},
    "xarray": lambda y, index: xr.DataArray(y, {"date": index}, "date"),
}
DAYS = make_dates("D")[:-1]


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize(
    ("index", "message"),
    [
        (DAYS[np.argsort(Y)], "not sorted.*sort_index"),
        (DAYS[np.arange(ROW_COUNT) // 2], "repeats 2024-02-20.*asfreq"),
        (DAYS.where(Y.max() > Y), "missing labels.*asfreq"),
    ],
    ids=["shuffled", "repeated", "nat"],
)
def test_faulty_index_is_refused(container, index, message):
    with pytest.raises(ValueError, match=message):
        fit_stl(container(Y, index), [PERIOD, 12])


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(np.argsort(Y)),
        pd.Index([f"row {row}" for row in np.argsort(Y)]),
        pd.bdate_range("2024-01-02", periods=ROW_COUNT, freq="C", holidays=["2024-01-15"]),
        pd.DatetimeIndex(
            [day for day in pd.date_range("2000", "2010", freq="MS") if day.month < 8]
        ),
    ],
    ids=["row_labels", "text", "holiday_calendar", "seven_months_a_year"],
)
def test_other_valid_indexes_are_accepted(index):
    actual = fit_stl(pd.Series(Y, index[:ROW_COUNT]), PERIOD)
    assert_allclose(actual.trend, fit_stl(Y, PERIOD).trend)


def test_leap_day_may_be_absent_only_from_an_annual_cycle():
    index = pd.date_range("2023-01-01", "2025-01-31").drop("2024-02-29")
    y = pd.Series(1.0, index)
    assert_allclose(fit_stl(y, 365, inner_iters=1).trend, 1)
    with pytest.raises(ValueError, match="from 2024-02-28"):
        fit_stl(y, PERIOD)


def test_error_names_the_holiday_and_not_a_weekend():
    index = make_dates("B", "2024-02-19").delete(12)
    with pytest.raises(ValueError, match=r"from 2024-03-05.*to 2024-03-07.*'B'"):
        fit_stl(pd.Series(Y, index), 5)
