"""Arrays, lists, frames and records, as plain arrays with their units and labels."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxreg._frontend import conversion, labels
from jaxreg._frontend.conversion import PLAIN, Exact, Unit
from jaxreg._frontend.labels import Axis
from jaxreg._frontend.placement import AnyArray, is_traced, namespace


class Argument(NamedTuple):
    """An array as it was read."""

    values: AnyArray
    units: tuple[Unit, ...] = PLAIN  # one for each column, or one for all
    axes: tuple[Axis, ...] = ()  # one for each axis, or none if it had no labels
    name: Any = None  # of a series
    tabular: bool = False  # whether its last axis is a table's columns

    @property
    def names(self) -> tuple[Any, ...] | None:
        if self.tabular or len(self.axes) == 2:
            return self.axes[-1].labels  # type: ignore[no-any-return]
        return None if self.name in (None, "") else (self.name,)


class Form(NamedTuple):
    """What an argument is read against. With no units, it is counted from epochs of its own."""

    units: tuple[Unit, ...] | None = None
    axes: tuple[Axis, ...] = ()  # that it must end in
    row: bool = False  # whether a labelled vector is one row, and not a column

    @property
    def names(self) -> tuple[Any, ...] | None:
        return self.axes[-1].labels if self.axes else None

    @property
    def shifted(self) -> bool:
        return any(unit.epoch for unit in self.units or ())

    def of_column(self, j: int) -> Form:
        return Form(self.units and (self.units[j % len(self.units)],))


def _finished(exact: Exact, like: Form) -> Argument:
    if like.units is None:
        units = conversion.own_units(exact)
    elif like.units == PLAIN:
        units = (exact.unit,)
    else:
        units = tuple(replace(exact.unit, epoch=unit.epoch) for unit in like.units)
    return Argument(conversion.counted_from(exact, units), units)


def _read_array(values: Any, what: str, like: Form) -> Argument:
    values = conversion.as_array(values, what)
    if isinstance(values, jax.Array) and not is_traced(values):
        if not like.shifted and values.dtype not in (np.int64, np.uint64):
            return _finished(conversion.exactly(values, what), like)
        # The device may be unable to hold these digits, so the epoch comes off on the host.
        found = _read_array(np.asarray(values), what, like)
        if not any(unit.epoch for unit in found.units):
            return Argument(values)
        return found._replace(values=jax.device_put(found.values, values.sharding))
    width = values.shape[-1] if values.ndim else 0
    if values.dtype == object and width > 1:  # each column may be of another kind
        own_columns = values.ndim == 2 if like.units is None else len(like.units) == width
        if own_columns:
            columns = [_read_array(values[..., j], what, like.of_column(j)) for j in range(width)]
            return _joined(columns)
    return _finished(conversion.exactly(values, what, like.shifted), like)


def _joined(columns: list[Argument]) -> Argument:
    arrays = [column.values for column in columns]
    xp = namespace(*arrays)
    values = xp.moveaxis(xp.stack(xp.broadcast_arrays(*arrays)), 0, -1)
    return Argument(values, tuple(column.units[0] for column in columns))


def _read_columns(table: Mapping[Any, Any], what: str, like: Form) -> Argument:
    """The named columns of any table or record, in the order that `like` names them."""
    names = like.names or tuple(table)
    labels.require_names(tuple(table), names, what)
    if not names:
        raise ValueError(f"{what} has no columns. Give at least one.")
    whats = [f"Column {name!r} of {what}" for name in names]
    columns = {
        whats[j]: read(table[name], whats[j], like.of_column(j)) for j, name in enumerate(names)
    }
    fullest = max(columns, key=lambda each: len(columns[each].axes))
    for each, column in columns.items():
        labels.require_same_rows({fullest: columns[fullest].axes, each: column.axes})
    shapes = {column.values.shape for column in columns.values()} - {()}
    if len(shapes) > 1:
        raise ValueError(f"The columns of {what} have shapes {sorted(shapes)}. Give them one.")
    if not shapes and not like.row:
        raise TypeError(f"{what} has one value for each name. Give it as an array or a Series.")
    joined = _joined(list(columns.values()))
    rows = columns[fullest].axes or (Axis(),) * (joined.values.ndim - 1)
    return joined._replace(axes=(*rows, Axis(labels=names)), tabular=True)


def _read_series(series: nw.Series[Any], what: str, like: Form) -> Argument:
    dtype, native = series.dtype, series.to_native()
    if isinstance(dtype, nw.Struct):
        columns = {
            field.name: series.struct.field(field.name).to_native() for field in dtype.fields
        }
        return _read_columns(columns, what, like)
    if series.implementation.is_pandas() and native.dtype == object:
        values = native.to_numpy()  # its type cannot be told from its first rows
    elif dtype in (nw.String, nw.Categorical, nw.Enum, nw.Unknown) and series.is_null().all():
        values = np.full(len(series), np.nan)
    elif dtype in (nw.String, nw.Categorical, nw.Enum):
        raise conversion.not_numeric(what, "text or categories")
    elif isinstance(dtype, nw.Datetime) and dtype.time_zone and not series.is_null().all():
        in_utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        zone = series.drop_nulls().head(1).to_list()[0].tzinfo
        return _finished(conversion.of_times(in_utc, zone), like)
    elif dtype in (nw.Int64, nw.UInt64):
        values = np.ma.array(series.fill_null(0).to_numpy(), mask=series.is_null().to_numpy())
    elif (dtype.is_numeric() or dtype == nw.Boolean) and dtype != nw.Float32:
        values = series.cast(nw.Float64).to_numpy()
        if dtype in (nw.Decimal, nw.Int128, nw.UInt128) and (like.shifted or _crowded(values)):
            values = np.array(series.to_list(), object)
    else:
        values = series.to_numpy()
    return _read_array(values, what, like)


def _crowded(values: np.ndarray) -> bool:
    """Whether rounding to float64 may have blurred the differences between values.

    It has not if they spread over a thousandth of their size, which leaves them 13 digits.
    """
    known = values[np.isfinite(values) & (values != 0)]
    return bool(len(known) and np.ptp(known) < 2.0**-10 * abs(known[0]))


def _read_frame(frame: nw.DataFrame[Any], what: str, like: Form) -> Argument:
    names, native = tuple(frame.columns), frame.to_native()
    if frame.implementation.is_pandas() and like.names in (None, names):
        dtypes = set(native.dtypes)
        if len(dtypes) == 1 and dtypes <= {np.dtype(np.float32), np.dtype(np.float64)}:
            found = _read_array(native.to_numpy(), what, like)  # a view: no second copy of X
            axes = Axis(labels=native.index), Axis(labels=names)
            return found._replace(axes=axes, tabular=True)
    return _read_columns({name: frame.get_column(name).to_native() for name in names}, what, like)


def _records(values: Any, like: Form) -> Mapping[Any, Any] | None:
    """The columns of a record, or of a list of records."""
    vector = nw.dependencies.is_pandas_series(values) or labels.is_data_array(values)
    is_row = like.row and like.names is not None
    found = None if (vector or isinstance(values, tuple)) and not is_row else labels.fields(values)
    if found is not None or not isinstance(values, list | tuple) or not values:
        return found
    only_points = like.row and not like.axes  # a query of a flat predictor with no name
    if only_points or (first := labels.fields(values[0])) is None:
        return None
    records = [labels.fields(record) or {} for record in values]
    for record in records:
        labels.require_names(tuple(record), like.names or tuple(first), "A record")
    return {name: [record[name] for record in records] for name in like.names or first}


def _as_table(values: Any) -> Any:
    """A narwhals frame or series, for anything that is one or is a part of one."""
    pandas, arrow = nw.dependencies.get_pandas(), nw.dependencies.get_pyarrow()
    if pandas and isinstance(values, pandas.Index | pandas.api.extensions.ExtensionArray):
        values = pandas.Series(values).rename(None)
    elif arrow and isinstance(values, arrow.RecordBatch):
        values = arrow.table(values)
    elif arrow and isinstance(values, arrow.Array | arrow.Scalar):
        values = arrow.chunked_array([values]) if hasattr(values, "__len__") else values.as_py()
    return nw.from_native(values, pass_through=True, allow_series=True)


def read(values: Any, what: str, like: Form = Form()) -> Argument:  # noqa: B008
    """Read an argument, following the units and the labels of the form `like`."""
    if isinstance(values, Argument):
        return values
    plain = isinstance(values, np.ndarray) and not values.dtype.names
    if plain or isinstance(values, jax.Array | numbers.Number):
        return _read_array(values, what, like)
    if (record := _records(values, like)) is not None:
        return _read_columns(record, what, like)
    if labels.is_data_array(values):
        if like.axes and values.ndim >= len(like.axes) + (not like.row):
            values = labels.aligned(values, like.axes, what)
        found = read(values.data, what, Form(like.units))
        return found._replace(axes=labels.axes_of(values))
    table = _as_table(values)
    if isinstance(table, nw.LazyFrame):
        raise TypeError(f"{what} is a lazy frame. Collect it first.")
    if isinstance(table, nw.DataFrame):
        return _read_frame(table, what, like)
    if not isinstance(table, nw.Series):
        return _read_array(table, what, like)
    found = _read_series(table, what, like)
    if found.tabular:
        return found
    is_index = nw.dependencies.is_pandas_index(values)
    rows = Axis(None, values if is_index else nw.maybe_get_index(table), is_index)
    return found._replace(axes=(rows,), name=table.name)


def read_numbers(values: Any, what: str, like: Form = Form(PLAIN)) -> Argument:  # noqa: B008
    found = read(values, what, like)
    if found.units != PLAIN and any(unit.kind != "number" for unit in found.units):
        raise TypeError(f"{what} must hold numbers, not times. Convert it, for example to seconds.")
    return found
