"""Read the columns of any frame as pandas Series whose behaviour depends on their dtype alone."""

import datetime
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from jaxreg._frontend.formula.parsing import decode_names, encode_name
from jaxreg._frontend.reading import read

_INTEGER_UFUNCS = np.add, np.subtract, np.floor_divide, np.remainder, np.equal, np.not_equal
_LOGICAL_UFUNCS = np.bitwise_and, np.bitwise_or, np.invert
_NUMBER_TYPES = Real, datetime.datetime, datetime.timedelta


class ExactColumn(np.lib.mixins.NDArrayOperatorsMixin, pd.Series):
    """Times, booleans or integers: exact under pandas' methods, float64 in other arithmetic.

    A time becomes its seconds from 1970. So `t.dt.hour`, `t - s` and `np.log(t)` all work, a sum
    of booleans counts them, and no product overflows.
    """

    @property
    def _constructor(self) -> type[ExactColumn]:
        return ExactColumn

    def astype(self, dtype: Any, *args: Any, **options: Any) -> pd.Series:
        if self.dtype.kind in "mM" and pd.api.types.pandas_dtype(dtype).kind in "iuf":
            return to_floats(self).astype(dtype)  # seconds, whatever the column's resolution
        return super().astype(dtype, *args, **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        is_index = self.dtype.kind == "b" or self.dtype == np.int32  # such as `t.dt.month`
        return np.array(self.array if is_index and not self.hasnans else to_floats(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        kinds = {getattr(value, "dtype", np.dtype(type(value))).kind for value in inputs}
        is_exact = (
            ufunc in _LOGICAL_UFUNCS
            or (ufunc is np.bitwise_xor and kinds == {"b"})
            or (ufunc in _INTEGER_UFUNCS and kinds == {"i"})
            or (ufunc.nin == 2 and ufunc is not np.multiply and kinds.isdisjoint("biuf"))
        )
        convert = pd.Series if is_exact else to_floats
        operands = [convert(a) if isinstance(a, ExactColumn) else a for a in inputs]
        options.pop("out", None)  # an in-place operator rebinds its name instead
        result = getattr(ufunc, method)(*operands, **options)
        return ExactColumn(result) if isinstance(result, pd.Series) else result


def to_floats(column: pd.Series) -> pd.Series:
    """Return numbers and times as float64, with NaN for missing values; other dtypes unchanged."""
    column = pd.Series(column)
    if column.dtype.kind in "mM":
        seconds = read(column, "A column")
        return pd.Series(seconds.values + seconds.units[0].epoch, column.index)
    if get_kind(column) != "number":
        return column
    return pd.Series(column.to_numpy(float, na_value=np.nan), column.index, copy=False)


def get_kind(column: pd.Series) -> str:
    """Return "number", "date", "zoned date", "time span", "category" or "text"."""
    match pd.api.types.infer_dtype(pd.Series(column)):
        case "boolean" | "integer" | "floating" | "mixed-integer-float" | "decimal" | "empty":
            return "number"
        case "datetime64":
            return "date" if getattr(column.dtype, "tz", None) is None else "zoned date"
        case "timedelta64":
            return "time span"
        case "categorical":
            return "category"
    return "text"


def normalize_column(column: pd.Series) -> pd.Series:
    """Return `column` in a dtype that does not depend on its library or its missing values."""
    match pd.api.types.infer_dtype(column):
        case "date" | "datetime" | "datetime64":
            return ExactColumn(column if column.dtype.kind == "M" else pd.to_datetime(column))
        case "timedelta" | "timedelta64":
            return ExactColumn(pd.to_timedelta(column))
        case "boolean":
            return ExactColumn(column.astype("boolean"))
        case "integer" if to_floats(column).abs().max() >= 2**53:
            return ExactColumn(column.astype("Int64" if column.max() < 2**63 else "UInt64"))
        case "integer" if not column.hasnans:
            return ExactColumn(column.astype(np.int64))
        case "string":
            return column.astype("str")
        case "mixed" | "mixed-integer" if all(
            isinstance(a, _NUMBER_TYPES) for a in column.dropna()
        ):
            # As from np.where(t > t0, t, t0), in which t is already seconds.
            seconds = {a: to_floats(pd.Series([a]))[0] for a in column if not isinstance(a, Real)}
            return column.map(lambda a: seconds.get(a, a)).astype(float)
    return to_floats(column)


def _to_pandas(values: Any) -> Any:
    """Convert a Polars or Arrow column. Only ordered categories have an order of their own."""
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(values, pd.Series) and isinstance(values.dtype, pd.ArrowDtype):
        return _to_pandas(pa.array(values)).set_axis(values.index)
    if isinstance(series, nw.Series) and not isinstance(values, pd.Series):
        values = series.to_arrow()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    column = values.to_pandas(integer_object_nulls=True)
    is_unordered = pa.types.is_dictionary(values.type) and not values.type.ordered
    return column.astype(object).astype("category") if is_unordered else column


class ColumnType(NamedTuple):
    """What a fit keeps of a column, so that a query's column can be given the same dtype."""

    kind: str
    dtype: Any
    is_float: bool  # as it was given; levels that are computed from integers print as integers

    def convert(self, column: pd.Series, name: str) -> pd.Series:
        if self.kind == "category":
            levels = pd.Index(column.dropna().unique(), object).difference(self.dtype.categories)
            categories = [*self.dtype.categories, *levels]
            return column.astype(pd.CategoricalDtype(categories, self.dtype.ordered))
        if column.isna().all():
            dtype = float if self.dtype == np.int64 else self.dtype
            return normalize_column(pd.Series(None, column.index, dtype))
        column = normalize_column(column.astype(object) if column.dtype == "category" else column)
        if (kind := get_kind(column)) != self.kind:
            raise TypeError(
                f"Column {name!r} holds {kind} values, but the fit's held {self.kind} values. "
                "Convert it."
            )
        if self.dtype == np.int64 and column.dtype == float and (column % 1 == 0).all():
            return (
                normalize_column(column.astype(np.int64)) if column.abs().max() < 2**53 else column
            )
        return column.dt.tz_convert(self.dtype.tz) if kind == "zoned date" else column


class Table:
    """A frame, a mapping of columns or one record. A column is converted only when it is read."""

    def __init__(self, frame: Any) -> None:
        self.is_record = False
        if isinstance(frame, pd.Series | Mapping):
            columns = {name: _to_pandas(values) for name, values in frame.items()}
            self.is_record = not any(map(np.ndim, columns.values()))
            if self.is_record:  # NumPy and JAX scalars may be arrays of no dimensions
                columns = {
                    k: [np.asarray(a)[()] if hasattr(a, "shape") else a] for k, a in columns.items()
                }
            frame = pd.DataFrame(columns)
        if isinstance(frame, pd.DataFrame):
            self.index = frame.index
        else:
            native = frame
            frame = nw.from_native(frame, eager_only=True, pass_through=True)
            if not isinstance(frame, nw.DataFrame):
                raise TypeError(
                    "A formula reads its variables from a data frame or a mapping; got "
                    f"{type(native).__name__}. Use pd.DataFrame(...), or collect a lazy frame."
                )
            self.index = pd.RangeIndex(len(frame))
        self._frame = frame
        # The label of each column, by the identifier that stands for it in a formula.
        self.labels = {encode_name(str(label)): label for label in frame.columns}

    def get_column(self, identifier: str) -> pd.Series:
        """Return a column in its own dtype, with the frame's index."""
        column = self._frame[self.labels[identifier]]
        if isinstance(column, pd.DataFrame):
            raise ValueError(f"The frame repeats the name {decode_names(identifier)!r}. Rename it.")
        return _to_pandas(nw.to_native(column, pass_through=True))

    def resolve_argument(self, value: Any, parameter: str) -> Any:
        """Return `value`, or the column that it names, with the frame's index."""
        if not isinstance(value, str):
            return value
        if encode_name(value) not in self.labels:
            raise ValueError(f"{parameter} names the column {value!r}, which the frame lacks.")
        column = self.get_column(encode_name(value))
        return column.iloc[0] if self.is_record else column
