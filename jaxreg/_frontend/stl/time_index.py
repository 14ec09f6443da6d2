"""STL counts time in rows, so a time index must agree with the row numbers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
lazy import pandas as pd

from jaxreg._frontend.labels import Axis

# How much the duration of a cycle may vary, in units of the shortest step. Calendar months and
# daylight-saving changes stay below this, and an absent row adds at least 1.
_DURATION_TOLERANCE = 0.75
_DAY = np.timedelta64(1, "D")
_TEXT_FORMATS = "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%b %d %Y", "%d %b %Y", "%b %Y"


def _parse_text_dates(index: Any) -> Any:
    """Return the most evenly spaced reading of `index` in any of `_TEXT_FORMATS`, or None."""
    readings = []
    for text_format in _TEXT_FORMATS:
        with suppress(ValueError):
            readings.append(pd.DatetimeIndex(pd.to_datetime(index, format=text_format)))
    return min(readings, key=lambda dates: np.diff(dates.asi8).std(), default=None)


def _parse_time_index(index: Any) -> Any:
    """Return `index` as dates, time spans or numbers, or None if it does not measure time."""
    names = [str(name).lower() for name in index.names]
    if names in (["year", "month"], ["year", "month", "day"]):
        with suppress(ValueError):
            parts = dict(index.set_names(names).to_frame())
            return pd.DatetimeIndex(pd.to_datetime(pd.DataFrame({"day": 1} | parts)))
    if isinstance(index, pd.MultiIndex):
        levels = (_parse_time_index(index.get_level_values(k)) for k in range(index.nlevels))
        return next((level for level in levels if level is not None and level.is_unique), None)
    if isinstance(index, pd.CategoricalIndex):
        index = pd.Index(list(index), name=index.name)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if type(index).__name__ == "CFTimeIndex":
        return index
    if index.dtype.kind == "m" or index.inferred_type == "timedelta":
        return pd.TimedeltaIndex(index)
    if index.dtype.kind == "M" or index.inferred_type in ("date", "datetime", "string"):
        for utc in (False, True):  # mixed UTC offsets need utc=True
            with suppress(ValueError):
                return pd.DatetimeIndex(pd.to_datetime(index, format="ISO8601", utc=utc))
        return _parse_text_dates(index)
    # Other integers are often the row labels of a table that was sorted or filtered.
    has_time_name = names == ["time"] or (names in (["t"], ["year"], ["day"]) and index.is_unique)
    is_time = index.dtype.kind == "f" or (index.dtype.kind in "iu" and has_time_name)
    return index if is_time else None


def _iterate_clocks(index: Any, periods: Sequence[int] = ()) -> Iterator[np.ndarray]:
    """Yield the times (n,) of `index` by each clock on which it may be evenly spaced."""
    if not isinstance(index, pd.DatetimeIndex):
        ticks = index.asi8 if hasattr(index, "asi8") else index.to_numpy()
        yield (ticks - ticks.min()).astype(float)
        return
    if index.tz is not None:
        yield from _iterate_clocks(index - index[0])
    local_times = index.tz_localize(None).to_numpy()
    days = (local_times - local_times[0]) / _DAY
    yield days
    dates = local_times.astype("datetime64[D]")
    if np.is_busday(dates).all():
        weekend_days = (dates - dates.min()) / _DAY - np.busday_count(dates.min(), dates)
        yield days - weekend_days
    is_annual = any(period % 365 == 0 for period in periods)
    if is_annual and not ((index.month == 2) & (index.day == 29)).any():
        last_february = index.year.to_numpy() - (index.month <= 2)
        yield days - (last_february // 4 - last_february // 100 + last_february // 400)


def _has_equal_cycles(times: np.ndarray, period: int) -> bool:
    """Return True if `times` (n,) is strictly monotonic, and any `period` steps last equally."""
    steps = np.diff(times) * np.sign(times[-1] - times[0])
    durations = times[period:] - times[:-period]
    return bool(np.ptp(durations) < _DURATION_TOLERANCE * steps.min())


def _describe_fault(index: Any) -> str:
    """Name the first fault of an index that is not evenly spaced, and its remedy."""
    fill_remedy = (
        "use .asfreq(freq) and missing='drop'; freq is 'B' for business days, and in xarray it is "
        ".resample(time=freq).asfreq()"
    )
    if index.hasnans:
        return f"has missing labels. Remove those rows, then {fill_remedy}"
    if not index.is_unique:
        return (
            f"repeats {index[index.duplicated()][0]}. Combine those rows with "
            f".groupby(level=0).mean(), then {fill_remedy}"
        )
    if not (index.is_monotonic_increasing or index.is_monotonic_decreasing):
        return (
            "is not sorted. Use .sort_index() (in xarray, .sortby). If rows are absent, also "
            f"{fill_remedy}"
        )
    # The last clock skips weekends, if the index does.
    *_, times = _iterate_clocks(index)
    row = int(np.abs(np.diff(times)).argmax())
    if index.dtype.kind in "iuf":
        fill_remedy = "use .reindex(labels), as .asfreq does for dates, and missing='drop'"
    return (
        f"is not evenly spaced: its longest step is from {index[row]} to {index[row + 1]}. To "
        f"insert the absent rows, {fill_remedy}"
    )


def require_even_spacing(axis: Axis, periods: Sequence[int]) -> None:
    """Raise ValueError if the labels of y's first `axis` are times that are not evenly spaced."""
    index = None if axis.labels is None or axis.is_values else _parse_time_index(axis.labels)
    if index is None:
        return
    # A frequency also covers calendars that the labels alone do not show, such as holidays.
    if isinstance(index, pd.DatetimeIndex) and index.freq is not None:
        return
    if not index.hasnans:
        for times in _iterate_clocks(index, periods):
            if all(_has_equal_cycles(times, period) for period in periods):
                return
    raise ValueError(
        f"fit_stl requires evenly spaced rows, but the index of y {_describe_fault(index)}. To "
        "ignore the index, pass y.to_numpy()."
    )
