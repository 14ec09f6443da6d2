"""Evaluate a formula on the frame of a fit: all rows first, then the levels of the rows in use."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import formulaic
import numpy as np
import pandas as pd

from jaxreg._frontend import checks, labels
from jaxreg._frontend.formula import design
from jaxreg._frontend.formula.columns import ColumnType, Table, get_kind, normalize_column
from jaxreg._frontend.formula.design import Evaluated, Formula, FormulaData
from jaxreg._frontend.formula.expressions import Namespace, bind_expression
from jaxreg._frontend.formula.factors import Factor, FactorData
from jaxreg._frontend.formula.parsing import decode_names, expand_terms, parse_formula
from jaxreg._frontend.labels import Axis


class _Evaluator:
    """Evaluates factors on one frame, and records the type of each column that they read."""

    def __init__(self, table: Table, scope: Mapping[str, Any]) -> None:
        self.table = table
        self.namespace = Namespace(table.labels, scope, len(table.index))
        self.columns: dict[str, Any] = {}
        self.column_types: dict[str, ColumnType] = {}

    def _read_variable(self, name: str) -> Any:
        if name in self.table.labels:
            column = self.table.get_column(name)
        else:
            value = self.namespace.scope[name]
            index = value.index if isinstance(value, pd.Series | pd.DataFrame) else None
            axes = {"frame": (Axis(labels=self.table.index),), name: (Axis(labels=index),)}
            labels.require_same_rows(axes)
            if np.ndim(value) > 1:
                self.column_types[name] = ColumnType("table", None, is_float=True)
                return np.asarray(value) if index is None else value.set_axis(self.table.index)
            column = Table({name: value}).get_column(name).set_axis(self.table.index)
        is_integer = pd.api.types.infer_dtype(column) == "integer"
        column = normalize_column(column)
        is_float = column.dtype == float and not is_integer
        self.column_types[name] = ColumnType(get_kind(column), column.dtype, is_float)
        return column

    def evaluate(self, keys: Iterable[str]) -> Evaluated:
        evaluated = {}
        for key in keys:
            factor = Factor(key, bind_expression(key, self.namespace))
            for name in factor.expression.variables:
                if name not in self.columns:
                    self.columns[name] = self._read_variable(name)
            data = factor.evaluate(self.columns, len(self.table.index))
            has_table = any(self.columns[name].ndim > 1 for name in factor.expression.variables)
            if not has_table and factor.depends_on_other_rows(self.columns, data):
                factor = replace(factor, checksum=factor.compute_checksum(self.columns))
            evaluated[factor] = data
        return evaluated

    def learn_levels(self, factor: Factor, data: FactorData, is_used: np.ndarray) -> Factor:
        """Levels that only unused rows have get no column, as in R."""
        if not data.is_categorical:
            return factor
        if None not in data.columns:
            raise ValueError(f"The term {factor.name!r} has several categories. Give each a term.")
        values = data.columns[None][is_used].astype("category")
        levels = values.cat.remove_unused_categories().cat.categories
        from_floats = any(self.column_types[k].is_float for k in factor.expression.variables)
        if not from_floats and levels.dtype == float and (levels % 1 == 0).all():
            levels = pd.Index(map(int, levels))
        return replace(factor, levels=levels)


def _check_column_count(terms: formulaic.SimpleFormula, evaluated: Evaluated) -> None:
    """Reject a design that is too wide before it is built, by a lower bound on its width."""
    levels = {factor.key: len(factor.levels) for factor in evaluated if factor.levels is not None}
    widths = {factor.key: len(data.columns) for factor, data in evaluated.items()}
    full_widths = {}
    total = 0
    for term in terms:
        keys = [factor.expr for factor in term.factors if factor.expr in widths]
        full_widths[term] = math.prod(levels.get(key, 1) for key in keys)
        total += math.prod(levels[key] - 1 if key in levels else widths[key] for key in keys)
    widest = max(full_widths, key=full_widths.__getitem__)
    remedy = f"Leave out {decode_names(str(widest))!r}, or merge its levels."
    checks.limit(max(total, full_widths[widest]) - 1, checks.MAX_COLUMNS, "columns", remedy)


def _check_complete(evaluated: Evaluated, weights: Any, row_count: int) -> None:
    """Name the column or the term with missing values, which the design no longer shows."""
    has_weight = (design.read_rows(weights, "weights", row_count) != 0).any(axis=1)
    for factor, data in evaluated.items():
        name = f"{'Column' if factor.key.isidentifier() else 'The term'} {factor.name!r}"
        remedy = "Pass missing='drop' to fit the other rows."
        checks.raise_if_any((data.is_missing & has_weight)[:, None], name, "missing", remedy)


def _check_finite(evaluated: Evaluated, is_used: np.ndarray) -> None:
    remedy = "Remove those rows, or give them zero weight."
    for factor, data in evaluated.items():
        for column in (a for a in data.columns.values() if a.dtype == float):
            is_infinite = (np.isinf(column.to_numpy()) & is_used)[:, None]
            checks.raise_if_any(is_infinite, f"The term {factor.name!r}", "infinite", remedy)


def learn_formula(
    text: str, table: Table, scope: Mapping[str, Any], weights: Any, offset: Any, *, drop: bool
) -> tuple[Formula, FormulaData]:
    """Return what a fit keeps of the formula `text`, and the data to fit.

    Args:
        text: The formula.
        table: The frame.
        scope: The caller's variables.
        weights, offset: Values, a column's name, or None.
        drop: Whether a row with a missing factor is dropped, and not an error.
    """
    row_count = len(table.index)
    if not row_count or table.is_record:
        raise ValueError("The frame has no rows to fit. Give it columns of values.")
    arguments = {"weights": weights, "offset": offset}
    argument_columns = {key: name for key, name in arguments.items() if isinstance(name, str)}
    weights = table.resolve_argument(weights, "weights")
    offset = table.resolve_argument(offset, "offset")

    response_keys, right_side = parse_formula(text)
    evaluator = _Evaluator(table, scope)
    responses = evaluator.evaluate(response_keys)
    y = design.join_responses(responses, table.index)
    terms = expand_terms(right_side, (k for k in table.labels if k not in evaluator.columns))
    if not terms:
        raise ValueError(f"{text!r} has no terms. Use 'y ~ 1' for a constant.")
    factors = [a for term in terms for a in term.factors if a.eval_method.value != "literal"]
    for factor in factors:
        factor.eval_method = "lookup"  # formulaic's encoder gets the evaluated values
    predictors = evaluator.evaluate(dict.fromkeys(factor.expr for factor in factors))
    if not drop:
        # Each response may have weights of its own, and `fit_linear` then checks it.
        _check_complete((responses if y.ndim == 1 else {}) | predictors, weights, row_count)

    is_used = design.find_used_rows(row_count, y, weights, offset)
    is_used &= design.find_complete_rows(predictors, row_count)
    if not is_used.any():
        names = [factor.name for factor in responses | predictors]
        raise ValueError(f"No row has a positive weight and all of {names}. Check those values.")
    _check_finite(predictors, is_used)
    predictors = {evaluator.learn_levels(a, data, is_used): data for a, data in predictors.items()}
    _check_column_count(terms, predictors)
    formula = Formula(
        tuple(responses), tuple(predictors), terms, evaluator.column_types, argument_columns
    )
    X = formula.encode(predictors, table.index, is_used)
    return replace(formula, units=X.units), FormulaData(X, y, weights, offset)
