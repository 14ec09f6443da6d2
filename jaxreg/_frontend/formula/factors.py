"""Evaluate one factor of a formula on all rows, and detect dependence on other rows."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.utils.cast import as_columns

from jaxreg._frontend import labels
from jaxreg._frontend.formula.columns import get_kind, normalize_column, to_floats
from jaxreg._frontend.formula.expressions import Expression
from jaxreg._frontend.formula.parsing import decode_names
from jaxreg._frontend.labels import Axis

type Columns = Mapping[str, pd.Series]


class FactorData(NamedTuple):
    """The values of a factor."""

    columns: dict[Hashable, pd.Series]  # (n,) each; a factor of one column has the key None
    is_missing: np.ndarray  # (n,)
    metadata: Any  # formulaic's, which holds any contrasts

    @property
    def is_categorical(self) -> bool:
        kinds = set(map(get_kind, self.columns.values()))
        return self.metadata.kind.value == "categorical" or bool(kinds & {"category", "text"})


@dataclass(frozen=True, eq=False)
class Factor:
    """A column or a Python expression of a formula, with what the fit learned of it."""

    key: str  # its text, with encoded names
    expression: Expression
    levels: pd.Index | None = None  # of a categorical factor, from the rows in use
    # For a factor that depends on other rows, the checksum of the columns that the fit read.
    checksum: int | None = None

    @property
    def name(self) -> str:
        return decode_names(self.key, "" if self.key.isidentifier() else "`")

    def evaluate(self, columns: Columns, row_count: int) -> FactorData:
        expression = self.expression
        try:
            values = FactorValues(expression.evaluate(expression.code, columns))
            parts = as_columns(values).__wrapped__
            operands = [expression.evaluate(code, columns) for code in expression.operands]
        except Exception as error:
            hint = " In a term, a power is **, not ^." if "^" in self.key else ""
            raise ValueError(
                f"The term {self.name!r} cannot be evaluated on this frame.{hint} "
                f"{type(error).__name__}: {decode_names(str(error))}"
            ) from error
        result = {}
        for key, part in parts.items() if isinstance(parts, dict) else [(None, parts)]:
            if np.shape(part) != (row_count,):
                raise ValueError(
                    f"The term {self.name!r} has shape {np.shape(part)}. Give it one value for "
                    f"each of the frame's {row_count} rows."
                )
            if isinstance(part, pd.Series) and not isinstance(part.index, pd.RangeIndex):
                for name in expression.variables[:1]:
                    axes = Axis(labels=getattr(columns[name], "index", None))
                    labels.require_same_rows(
                        {"frame": (axes,), self.name: (Axis(labels=part.index),)}
                    )
            column = pd.Series(part).reset_index(drop=True)
            is_marked = values.__formulaic_metadata__.kind.value == "categorical"
            result[key] = column if is_marked else pd.Series(normalize_column(column))
        is_missing = np.zeros(row_count, bool)
        for operand in *result.values(), *operands:
            if getattr(operand, "shape", None) == (row_count,):
                is_missing |= pd.Series(operand).isna().to_numpy()
        return FactorData(result, is_missing, values.__formulaic_metadata__)

    def compute_checksum(self, columns: Columns) -> int:
        variables = (
            to_floats(columns[name]).reset_index(drop=True) for name in self.expression.variables
        )
        return sum(int(pd.util.hash_pandas_object(column).sum()) for column in variables)

    def depends_on_other_rows(self, columns: Columns, data: FactorData) -> bool:
        """Return True if some row gets another value when it is evaluated apart from the rest.

        The probes are the rows where a statistic of a column would show: the ends, the extremes
        of each input and of the result, and the first missing value of each input. Lags may
        depend on other rows, so the expression is probed without them.
        """
        row_count = len(data.is_missing)
        if self.key.isidentifier() or row_count < 2:
            return False
        if (code := self.expression.code_without_lags) != self.expression.code:
            unlagged = replace(
                self, expression=replace(self.expression, code=code, operands=(), state={})
            )
            try:
                with np.errstate(all="ignore"):
                    return unlagged.depends_on_other_rows(
                        columns, unlagged.evaluate(columns, row_count)
                    )
            except ValueError:  # as for `t.diff().dt.days`
                return False
        variables = {name: columns[name] for name in self.expression.variables}
        probes = {0, row_count - 1}
        for column in map(to_floats, [*variables.values(), *list(data.columns.values())[:1]]):
            probes.add(int(column.isna().argmax()))
            if column.dtype == float and column.notna().any():
                probes |= {int(column.argmin()), int(column.argmax())}
        for row in probes:
            # The row is repeated, since a function may treat an axis of length 1 specially.
            repeated = {name: column.iloc[[row, row]] for name, column in variables.items()}
            try:
                with np.errstate(all="ignore"):
                    probe = self.evaluate(repeated, 2)
            except ValueError:
                return True
            if not _matches_first_row(data, row, probe):
                return True
        return False


def _matches_first_row(data: FactorData, row: int, probe: FactorData) -> bool:
    if data.is_missing[row] or probe.is_missing[0]:
        return bool(data.is_missing[row] == probe.is_missing[0])
    if list(data.columns) != list(probe.columns):
        return False
    for key, column in data.columns.items():
        if column.iloc[row] == probe.columns[key].iloc[0]:
            continue
        expected = to_floats(column)
        actual = to_floats(probe.columns[key])
        if expected.dtype != float or actual.dtype != float:
            return False
        rounding = 1e-12 * max(abs(expected.iloc[row]), expected.abs().median())
        if not abs(actual.iloc[0] - expected.iloc[row]) <= rounding:
            return False
    return True
