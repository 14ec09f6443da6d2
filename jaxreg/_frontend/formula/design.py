"""Encode the evaluated factors of a formula as a design matrix, and keep what a query needs."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import formulaic
import numpy as np
import pandas as pd
from formulaic.parser import types

from jaxreg._frontend.conversion import Unit
from jaxreg._frontend.formula.columns import ColumnType, Table, normalize_column, to_floats
from jaxreg._frontend.formula.factors import Factor, FactorData
from jaxreg._frontend.formula.parsing import decode_names
from jaxreg._frontend.labels import Axis
from jaxreg._frontend.reading import Argument, Form, read, read_numbers

type Evaluated = dict[Factor, FactorData]

_lock = threading.RLock()


@contextmanager
def serialize_threads() -> Iterator[None]:
    """pandas calls `warnings.catch_warnings`, which corrupts the filters if threads interleave."""
    with _lock:
        yield


class FormulaData(NamedTuple):
    """The arguments of `fit_linear`."""

    X: Argument  # (n, columns), without the intercept; NaN in incomplete rows
    y: Any
    weights: Any
    offset: Any


@dataclass(frozen=True, eq=False)
class Formula:
    """What a fit keeps of its formula: levels, the state of transforms, and no rows."""

    responses: tuple[Factor, ...]
    predictors: tuple[Factor, ...]
    terms: formulaic.SimpleFormula
    column_types: dict[str, ColumnType]
    argument_columns: dict[str, str]  # the columns that were named as `weights` or `offset`
    units: tuple[Unit, ...] | None = None  # of the design's columns

    @property
    def has_intercept(self) -> bool:
        return any(not term.degree for term in self.terms)

    def get_response_column(self) -> str | None:
        """Return the name of the column that the left side reads, if it reads just one."""
        names = list_variables(self.responses)
        return decode_names(names[0]) if len(names) == 1 else None

    def get_curve_column(self) -> str:
        """Return the name of the one number or time that the right side reads."""
        names = list_variables(self.predictors)
        is_categorical = any(factor.levels is not None for factor in self.predictors)
        if len(names) != 1 or is_categorical or self.column_types[names[0]].kind == "category":
            text = decode_names(str(self.terms), "`")
            raise ValueError(f"A curve runs along one number or date, which '{text}' does not.")
        return decode_names(names[0])

    @serialize_threads()
    def build_grid(self, frame: Any, count: int) -> Argument:
        """Return the design at `count` even steps across the range of the curve's column."""
        name = self.get_curve_column()
        column = pd.Series(normalize_column(Table(frame).resolve_argument(name, "x")))
        column = column if column.dtype.kind in "mM" else to_floats(column)
        low = column.min()
        high = column.max()
        grid = pd.Series(low + (high - low) * np.linspace(0, 1, count)).clip(low, high)
        return self.build_query({name: grid}, None)[0]

    @serialize_threads()
    def build_response(self, frame: Any) -> pd.Series | pd.DataFrame:
        table = Table(frame)
        return join_responses(self._evaluate(self.responses, table), table.index)

    @serialize_threads()
    def build_query(self, frame: Any, offset: Any) -> tuple[Argument, Any]:
        """Return the design and the offset of a query."""
        if isinstance(frame, Argument):
            return frame, offset
        table = Table(frame)
        design = self.encode(self._evaluate(self.predictors, table), table.index, True)
        if table.is_record:
            design = Argument(design.values[0], design.units)
        return design, self.get_argument(table, offset, "offset")

    @serialize_threads()
    def build_data(self, frame: Any, y: Any, weights: Any, offset: Any) -> FormulaData:
        """Return the data of the fit again. Unused rows may hold levels that it has not seen."""
        if isinstance(frame, Argument):
            return FormulaData(frame, y, weights, offset)
        table = Table(frame)
        y = self.build_response(frame) if y is None else y
        weights = self.get_argument(table, weights, "weights")
        offset = self.get_argument(table, offset, "offset")
        is_used = find_used_rows(len(table.index), y, weights, offset)
        design = self.encode(self._evaluate(self.predictors, table), table.index, is_used)
        return FormulaData(design, y, weights, offset)

    @serialize_threads()
    def get_argument(self, frame: Any, value: Any, parameter: str) -> Any:
        """Return the weights or the offset: as given, by name, or by the name that the fit had."""
        name = self.argument_columns.get(parameter) if value is None else value
        if not isinstance(name, str) or isinstance(frame, Argument):
            return value
        table = frame if isinstance(frame, Table) else Table(frame)
        is_absent = value is None and name not in table.labels.values()
        return None if is_absent else table.resolve_argument(name, parameter)

    def _evaluate(self, factors: tuple[Factor, ...], table: Table) -> Evaluated:
        names = list_variables(factors)
        if tables := [name for name in names if self.column_types[name].kind == "table"]:
            raise ValueError(
                f"The formula reads the variables {tables}, which hold the rows of the fit, and a "
                "fit keeps no rows. Put their columns in the frame, name those, and fit again."
            )
        if absent := [decode_names(name) for name in names if name not in table.labels]:
            raise ValueError(f"The frame lacks the columns {absent}, which the formula needs.")
        columns = {
            name: self.column_types[name].convert(table.get_column(name), decode_names(name))
            for name in names
        }
        evaluated = {}
        for factor in factors:
            if factor.checksum is not None and factor.checksum != factor.compute_checksum(columns):
                raise _make_dependence_error(factor)
            evaluated[factor] = data = factor.evaluate(columns, len(table.index))
            if factor.checksum is None and factor.depends_on_other_rows(columns, data):
                raise _make_dependence_error(factor)
        return evaluated

    def encode(self, evaluated: Evaluated, index: pd.Index, is_used: Any) -> Argument:
        """Return the design (n, columns). An unseen level is an error in the `is_used` rows."""
        is_complete = find_complete_rows(evaluated, len(index))
        codes = {
            factor: _encode_levels(factor, data.columns[None], is_complete & is_used)
            for factor, data in evaluated.items()
            if factor.levels is not None
        }
        context = {}
        for factor, data in evaluated.items():
            if factor in codes:
                is_complete &= codes[factor] >= 0
                # An incomplete row is encoded as the first level, and then set to NaN.
                values = pd.Series(pd.Categorical.from_codes(codes[factor].clip(0), factor.levels))
            else:
                floats = {key: to_floats(a).to_numpy(float) for key, a in data.columns.items()}
                values = floats.get(None, floats)
            context[factor.key] = formulaic.FactorValues(values, metadata=data.metadata)
        with np.errstate(invalid="ignore"):
            matrix = self.terms.get_model_matrix(
                pd.DataFrame(index=range(len(index))), context, output="numpy", na_action="ignore"
            )
        return self._to_argument(matrix, evaluated, is_complete, index)

    def _to_argument(
        self, matrix: Any, evaluated: Evaluated, is_complete: np.ndarray, index: pd.Index
    ) -> Argument:
        first = int(self.has_intercept)
        names = [_decode_column_name(name, evaluated) for name in matrix.model_spec.column_names]
        values = np.asarray(matrix, float)[:, first:]
        units = list(self.units or [Unit()] * values.shape[1])
        for factor, data in evaluated.items():
            # A main effect is counted from an epoch, as in `fit_linear`, so it keeps its digits.
            term = types.Term([types.Factor(factor.key)])
            if factor.levels is None and None in data.columns and term in self.terms:
                column = matrix.model_spec.term_indices[term][0] - first
                like = Form(self.units and (units[column],))
                exact = read(data.columns[None], f"The term {factor.name!r}", like)
                values[:, column] = exact.values
                units[column] = units[column] if self.units else exact.units[0]
        if not values.shape[1]:  # a constant is fitted as a polynomial of degree 0, in any x
            values = np.zeros((len(index), 1))
            units = [Unit()]
        values[~is_complete] = np.nan
        axes = Axis(labels=index), Axis(labels=tuple(names[first:]) or (None,))
        return Argument(values, tuple(units), axes, tabular=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # The caller's variables may be modules or lambdas, which pickle alone cannot store.
        return _load_formula, (cloudpickle.dumps(vars(self)),)


def _load_formula(state: bytes) -> Formula:
    return Formula(**cloudpickle.loads(state))


def list_variables(factors: Iterable[Factor]) -> list[str]:
    return list(dict.fromkeys(name for factor in factors for name in factor.expression.variables))


def _decode_column_name(name: str, factors: Iterable[Factor]) -> str:
    if decode_names(name) != name:
        for factor in factors:
            name = name if factor.key.isidentifier() else name.replace(factor.key, factor.name)
    return decode_names(name)


def _make_dependence_error(factor: Factor) -> ValueError:
    return ValueError(
        f"The term {factor.name!r} depends on the other rows of its frame, so it is defined only "
        "on the data of the fit. Use a transform that keeps its state, such as center or scale, "
        "or compute the statistic before fitting."
    )


def _encode_levels(factor: Factor, values: pd.Series, is_checked: np.ndarray) -> np.ndarray:
    """Return each value's index in `factor.levels`, or -1 if it is missing or unseen."""
    assert factor.levels is not None
    indices = {level: index for index, level in enumerate(factor.levels)}
    value_codes, distinct = pd.factorize(values)
    codes = np.array([*(indices.get(value, -1) for value in distinct), -1])[value_codes]
    if unseen := values[is_checked & (codes < 0)].drop_duplicates().head(20).tolist():
        shown = [int(a) if isinstance(a, float) and a.is_integer() else a for a in unseen]
        raise ValueError(
            f"{factor.name!r} has levels that the fit has not seen: {set(shown)}. Remove those "
            "rows, or fit again with them."
        )
    return codes


def find_complete_rows(evaluated: Evaluated, row_count: int) -> np.ndarray:
    masks = (data.is_missing for data in evaluated.values())
    return ~np.logical_or.reduce([np.zeros(row_count, bool), *masks])


def read_rows(values: Any, name: str, row_count: int) -> np.ndarray:
    """Return (n, 1 or series). Other shapes give ones, and `fit_linear` then rejects them."""
    array = np.ones(()) if values is None else np.asarray(read_numbers(values, name).values, float)
    return (
        array.reshape(row_count, -1) if array.shape[:1] == (row_count,) else np.ones((row_count, 1))
    )


def find_used_rows(row_count: int, y: Any, weights: Any, offset: Any) -> np.ndarray:
    """Return (n,): whether some series has a response, an offset and a positive weight."""
    is_used = ~np.isnan(read_rows(y, "y", row_count))
    for is_valid in (
        read_rows(weights, "weights", row_count) > 0,
        ~np.isnan(read_rows(offset, "offset", row_count)),
    ):
        is_per_series = is_valid.shape == is_used.shape
        is_used &= is_valid if is_per_series else is_valid.any(axis=1, keepdims=True)
    return is_used.any(axis=1)


def join_responses(evaluated: Evaluated, index: pd.Index) -> pd.Series | pd.DataFrame:
    columns = {}
    for factor, data in evaluated.items():
        if data.is_categorical:
            raise ValueError(
                f"The response {factor.name!r} holds categories. Use a number, as in I(y == 'yes')."
            )
        for key, column in data.columns.items():
            column = column if column.dtype.kind in "iu" else to_floats(column)
            name = factor.name if key is None else f"{factor.name}[{key}]"
            columns[name] = column.mask(data.is_missing)
    return pd.DataFrame(columns).set_axis(index).squeeze(axis=1)
