"""Numbers, dates and masks of any type, as real arrays with NaN for what is missing.

Dates, long integers and decimals have more digits than a float64. They are read in two parts, and
counted from an epoch near the data before they are rounded.
"""

import datetime
import math
import numbers
from collections import deque
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._frontend.placement import AnyArray, is_traced, namespace

Kind = Literal["number", "date", "zoned date", "time span"]
_SECOND = np.timedelta64(1, "s")
_LONG = 2.0**48  # from here on, float64's rounding is no longer small against whole numbers


@dataclass(frozen=True)
class Unit:
    """What a column holds. Its values count from `epoch`; times in seconds, from 1970-01-01 UTC."""

    kind: Kind = "number"
    epoch: float = 0.0
    zone: datetime.tzinfo | None = field(default=None, compare=False)


PLAIN = (Unit(),)


class Exact(NamedTuple):
    """An array of one kind, as high + low."""

    high: AnyArray
    low: AnyArray | None = None  # None if `high` is the caller's own numbers
    unit: Unit = Unit()


def not_numeric(what: str, found: Any) -> TypeError:
    return TypeError(
        f"{what} must hold real numbers or dates, but holds {found}. Convert it to floats, "
        "parse dates with np.datetime64, or use fit_formula for categories."
    )


def _leaf_types(values: list[Any] | tuple[Any, ...]) -> set[type]:
    types = set(map(type, values))
    if not any(issubclass(kind, list | tuple) for kind in types):
        return types
    nested = (item for item in values if isinstance(item, list | tuple))
    return types | _leaf_types(list(chain.from_iterable(nested)))


def _map_leaves(function: Any, values: Any) -> Any:
    nested = isinstance(values, list | tuple)
    return [_map_leaves(function, item) for item in values] if nested else function(values)


def _unmasked(item: Any) -> Any:
    return None if item is np.ma.masked else getattr(item, "_data", item)


def as_array(values: Any, what: str) -> AnyArray:
    """A JAX, NumPy or masked array. Masks and long integers inside lists survive."""
    if isinstance(values, jax.Array | np.ma.MaskedArray):
        return values
    values = list(values) if isinstance(values, deque) else values
    types = _leaf_types(values) if isinstance(values, list | tuple) else set()
    if any(hasattr(kind, "columns") for kind in types):
        raise TypeError(f"{what} is a list of tables. Concatenate them first.")
    masked = any(issubclass(kind, np.ma.MaskedArray) for kind in types)
    items = _map_leaves(_unmasked, values) if masked else values
    try:
        array = np.asarray(items)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(items)
    except ValueError as error:
        raise ValueError(f"{what} must have rows of equal length: {error}") from None
    if types - {float, list} and array.dtype == float and (long := np.abs(array) >= _LONG).any():
        objects = np.array(items, object)
        array = objects if any(isinstance(a, numbers.Integral) for a in objects[long]) else array
    return np.ma.array(array, mask=_map_leaves(np.ma.getmaskarray, values)) if masked else array


def is_missing(item: Any) -> bool:
    """Return True for None, NaN, NaT, pandas' NA and a masked entry."""
    is_null = item is None or item is np.ma.masked or type(item).__name__ == "NAType"
    return is_null or bool(item != item)


def _read_object(item: Any, what: str) -> tuple[Kind | None, Any]:
    """An object's kind, and its value as a NumPy time or a number. Both are None if missing."""
    if item is None or item is np.ma.masked or type(item).__name__ in ("NAType", "NaTType"):
        return None, None
    if isinstance(item, datetime.date | np.datetime64):
        zoned = getattr(item, "tzinfo", None) is not None
        if hasattr(item, "to_numpy"):  # a pandas time, which may have nanoseconds
            item = item.to_numpy()
        elif zoned:
            item = item.astimezone(datetime.UTC).replace(tzinfo=None)  # type: ignore[union-attr]
        return (None, None) if item != item else ("zoned date" if zoned else "date", item)
    if isinstance(item, datetime.timedelta | np.timedelta64):
        return "time span", item.to_numpy() if hasattr(item, "to_numpy") else item
    if isinstance(item, numbers.Real | Decimal | np.bool_):
        return (None, None) if item != item else ("number", item)
    raise not_numeric(what, f"{type(item).__name__} values such as {item!r:.40}")


def _rounded_off(item: Any) -> float:
    """What float(item) loses."""
    if isinstance(item, numbers.Integral):
        return float(int(item) - int(float(item)))
    if isinstance(item, Decimal | Fraction) and math.isfinite(item):
        return float(Fraction(item) - Fraction(float(item)))
    return 0.0


def _of_objects(values: np.ndarray, what: str) -> Exact:
    found = [_read_object(item, what) for item in values.flat]
    kinds, items = {kind for kind, _ in found if kind}, [item for _, item in found]
    if len(kinds) > 1:
        mixed = " and ".join(sorted(f"{kind}s" for kind in kinds))
        raise TypeError(f"{what} mixes {mixed}. Convert them to one kind.")
    if kinds <= {"number"}:
        high, low = np.array(items, float), np.array(list(map(_rounded_off, items)))
        return Exact(high.reshape(values.shape), low.reshape(values.shape) if low.any() else None)
    time = np.timedelta64 if kinds == {"time span"} else np.datetime64
    times = np.array([item if item is None else time(item) for item in items], time)
    zone = next(filter(None, (getattr(item, "tzinfo", None) for item in values.flat)), None)
    return of_times(times.reshape(values.shape), zone)


def of_times(values: np.ndarray, zone: datetime.tzinfo | None = None) -> Exact:
    """Time spans or dates as whole seconds and fractions. Dates with a `zone` are given in UTC."""
    if values.dtype.kind == "m" and np.datetime_data(values.dtype)[0] in ("M", "Y"):
        raise TypeError(
            "Months and years have no fixed length. Give days: np.timedelta64(30, 'D')."
        )
    whole = values.astype(f"{values.dtype.kind}8[s]")
    fractions = (values - whole) / _SECOND
    if values.dtype.kind == "m":
        return Exact(whole / _SECOND, fractions, Unit("time span"))
    unit = Unit("date") if zone is None else Unit("zoned date", zone=zone)
    return Exact((whole - np.datetime64(0, "s")) / _SECOND, fractions, unit)


def _sample(values: AnyArray, rows: int) -> AnyArray:
    return values[:: len(values) // rows + 1] if values.ndim else values


def _is_long(values: np.ndarray) -> bool:
    return bool(np.count_nonzero(np.abs(_sample(values, 32), dtype=float) >= _LONG))


def _of_integers(values: AnyArray) -> Exact:
    low = values & (2047 if values.dtype.itemsize == 8 else 127)
    return Exact((values - low).astype(float), low.astype(float))


def exactly(values: AnyArray, what: str, shifted: bool = False) -> Exact:
    """Read an array of one kind. `shifted` says that an epoch is about to be taken off it."""
    if isinstance(values, np.ma.MaskedArray):
        mask, values = np.ma.getmaskarray(values), values.data
        if mask.any() and values.dtype.kind in "OmM":
            values = np.where(mask, np.array(None, values.dtype), values)
        elif mask.any():
            long = values.dtype.kind in "iu" and _is_long(values[~mask])
            found = exactly(values, what, shifted or long)
            return found._replace(high=np.where(mask, np.nan, found.high))
    kind, size = values.dtype.kind, values.dtype.itemsize
    if kind == "O":
        return _of_objects(values, what)
    if kind in "mM":
        return of_times(values)
    if kind in "iu" and (shifted or (size == 8 and not is_traced(values) and _is_long(values))):
        return _of_integers(values)
    if kind == "f" and size > 8:
        with np.errstate(invalid="ignore"):
            return Exact(values.astype(float), np.nan_to_num(values - values.astype(float)))
    if kind not in "fiub" and not jnp.issubdtype(values.dtype, jnp.floating):
        raise not_numeric(what, "text" if kind in "SUT" else f"{values.dtype} values")
    return Exact(values)


def _epoch(high: np.ndarray, low: np.ndarray | None, kind: Kind) -> float:
    """Where to count a column (n,) from: its middle, if that keeps digits and loses none."""
    known = np.isfinite(high)
    if not known.any():
        return 0.0
    high, low = high[known], None if low is None else low[known]
    if kind.endswith("date"):
        return _middle(high)
    long = np.abs(high) >= _LONG
    middle = _middle(high[long] if long.any() else high)
    near = np.abs(high - middle) <= abs(middle) / 2  # so the differences are exact
    if not near.all():
        # The others would lose digits, so they must be placeholders: few, and fewer than these.
        own = high[near] - middle + (0 if low is None else low[near])
        if len(np.unique(high[~near])) >= min(len(np.unique(_sample(own, 64))), 4):
            return 0.0
    if low is not None:
        return middle if long.any() or np.any((high + low) - high != low) else 0.0
    # Floats within two roundings are a constant. Past 2⁻²⁴, two float32s can hold their offset.
    crowded = 2.0**-51 * abs(middle) < np.ptp(high[near]) < 2.0**-24 * abs(middle)
    return middle if crowded and long.any() else 0.0


def _middle(values: np.ndarray) -> float:
    distinct = np.unique(_sample(values, 64))
    return float(distinct[len(distinct) // 2])


def _has_close_values(values: np.ndarray) -> np.ndarray:
    """(columns,): a quick test, which spares thousands of series with fill values a closer look."""
    ascending = np.sort(_sample(values, 32), axis=0)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.diff(ascending, axis=0)
    return ((gaps > 0) & (gaps < 2.0**-24 * np.abs(ascending[1:]))).any(axis=0)


def own_units(exact: Exact) -> tuple[Unit, ...]:
    """One unit for each column of an array (n, ...), or one for all."""
    high, low, unit = exact
    if not high.ndim or not high.size or not isinstance(high, np.ndarray):
        return (unit,)
    if low is None and (high.dtype != np.float64 or not _is_long(high)):
        return (unit,)
    highs = high.reshape(len(high), -1).T
    if low is None:
        epochs = [
            _epoch(column, None, unit.kind) if likely else 0.0
            for column, likely in zip(highs, _has_close_values(highs.T), strict=True)
        ]
    else:
        lows = low.reshape(len(high), -1).T
        epochs = [_epoch(*column, unit.kind) for column in zip(highs, lows, strict=True)]
    return tuple(Unit(unit.kind, epoch, unit.zone) for epoch in epochs) if any(epochs) else (unit,)


def epochs_of(units: tuple[Unit, ...], shape: tuple[int, ...]) -> np.ndarray:
    """The units' epochs, ready to broadcast against an array whose last axes are their columns."""
    epochs = np.array([unit.epoch for unit in units])
    fitting = (shape[k:] for k in range(len(shape), -1, -1) if math.prod(shape[k:]) == len(units))
    columns = next(fitting, None)
    if columns is None:  # the caller is about to refuse this shape
        return np.zeros(())
    return epochs.reshape((1,) * (len(shape) - len(columns)) + columns)


def counted_from(exact: Exact, units: tuple[Unit, ...]) -> AnyArray:
    """The values less their epochs, rounded once."""
    high, low, _ = exact
    if any(unit.epoch for unit in units):
        high = high - epochs_of(units, high.shape)
    elif low is None:
        return high
    return namespace(high).asarray(high if low is None else high + low)
