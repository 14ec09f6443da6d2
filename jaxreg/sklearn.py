"""The fits as scikit-learn estimators, for pipelines and grid searches.

Input follows scikit-learn's rules: X is (n, p), y is (n,) or (n, targets), and results are NumPy
arrays. X may hold dates and time spans, as in the fitting functions. Intervals, summaries and the
rest are on the underlying fit, `fit_`.
"""

from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxreg import GradientDescent, LinearFit, LoessFit, fit_linear, fit_loess
from jaxreg._frontend.conversion import PLAIN, as_array
from jaxreg._frontend.data import read_like
from jaxreg._frontend.labels import Axis
from jaxreg._frontend.reading import Argument, Form, read, read_numbers

__all__ = ["LinearRegressor", "LoessRegressor"]


class _Input(NamedTuple):
    """An argument as scikit-learn validates it, and as jaxreg reads it."""

    numeric: Any  # (n,) or (n, columns), with NaN for masked entries
    columns: list[Any] | None = None  # (n,) each; None if `numeric` has the exact values


def _read_column(column: Any, name: str) -> _Input:
    """Read (n,) values. Like scikit-learn, this takes categories and text that hold numbers."""
    with suppress(TypeError):
        return _Input(read(column, name).values, [column])
    column = np.asarray(column)
    has_times = any(isinstance(item, np.datetime64 | np.timedelta64) for item in column)
    if column.dtype.kind in "OSUT" and not has_times:
        column = column.astype(float)
    return _Input(read(column, name).values, [column])


def _read_input(values: Any, name: str) -> _Input:
    """Keep the columns of `values` from scikit-learn, which drops time units, digits and masks."""
    table = nw.from_native(values, pass_through=True, eager_only=True, allow_series=True)
    if isinstance(table, nw.Series):
        return _Input(values) if table.dtype.is_float() else _read_column(values, name)
    if isinstance(table, nw.DataFrame):
        if all(dtype.is_float() for dtype in table.schema.dtypes()):
            return _Input(values)
        columns = [column.to_native() for column in table.iter_columns()]
    else:
        array = as_array(values, name)
        is_masked = np.ma.is_masked(array)
        if array.ndim not in (1, 2) or not array.size:
            return _Input(values)
        if array.dtype.kind not in ("mMOiu" if is_masked else "mMO"):
            return _Input(np.where(array.mask, np.nan, array.data) if is_masked else values)
        if array.ndim == 1:
            return _read_column(array, name)
        columns = list(array.T)
    inputs = [_read_column(column, name) for column in columns]
    numeric = np.column_stack([each.numeric for each in inputs])
    return _Input(numeric, [each.columns[0] for each in inputs if each.columns])


def _validate_numbers(values: Any, name: str, rules: dict[str, Any]) -> Any:
    """Validate y or the weights, (n,) or (n, targets), and return them with all their digits."""
    numeric, columns = _read_input(values, name)
    checked = check_array(numeric, input_name=name, ensure_2d=False, **rules)
    if columns is None:
        return checked
    arguments = [read_numbers(column, name, Form()) for column in columns]
    if all(argument.units == PLAIN for argument in arguments):
        return checked
    tables = (nw.from_native(column, pass_through=True, allow_series=True) for column in columns)
    items = [
        table.to_list() if isinstance(table, nw.Series) else table.tolist() for table in tables
    ]
    return np.array(items, object).T.reshape(checked.shape)


class _Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """The input rules and the prediction that both estimators share."""

    fit_: LinearFit | LoessFit
    missing: str

    def predict(self, X: Any) -> np.ndarray:
        """(m,) or (m, targets) for X of (m, p). With missing="drop", a row with NaN gives NaN."""
        check_is_fitted(self)
        query = self._validate_features(X, reset=False)
        if isinstance(query, dict):
            schema = self.fit_._schema
            query = read_like(query, "X", schema._replace(columns=Axis(labels=tuple(query))))
        return np.array(self.fit_.predict(query))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "drop"
        return tags

    def _rules(self) -> dict[str, Any]:
        finite = "allow-nan" if self.missing == "drop" else True
        return {"dtype": [np.float64, np.float32, np.int64, np.uint64], "ensure_all_finite": finite}

    def _validate_features(self, X: Any, *, reset: bool, min_rows: int = 1) -> Any:
        """Validate X (n, p). Return an array, or its exact columns by their position."""
        rules = self._rules() | {"ensure_min_samples": min_rows}
        numeric, columns = _read_input(X, "X")
        if columns is None or numeric.ndim != 2:
            return validate_data(self, numeric, reset=reset, **rules)
        validate_data(self, X, reset=reset, skip_check_array=True)
        check_array(numeric, input_name="X", estimator=self, **rules)
        return dict(enumerate(columns))

    def _validated(
        self, X: Any, y: Any, weights: Any, least_rows: int = 1
    ) -> tuple[Argument, Any, np.ndarray | None]:
        """X (n, p), y and the weights, checked. X keeps its feature names, but no row labels."""
        if y is None:
            validate_data(self, X, y)  # raises scikit-learn's own message
        features = read(self._validate_features(X, reset=True, min_rows=least_rows), "X")
        names = getattr(self, "feature_names_in_", None)
        axes = () if names is None else (Axis(), Axis(labels=tuple(names)))
        features = features._replace(axes=axes, tabular=bool(axes))
        y = _validate_numbers(y, "y", self._rules())
        if weights is not None:
            weights = np.full(len(y), weights) if isinstance(weights, Real) else weights
            weights = _validate_numbers(weights, "sample_weight", self._rules())
            if not weights.any():
                raise ValueError("Every sample_weight is zero. Give some rows a positive weight.")
        return features, y, weights


class LinearRegressor(_Regressor):
    """Linear regression by `jaxreg.fit_linear`, whose settings these are.

    `fit_intercept` is its `intercept`, and `ridge` is scikit-learn's `alpha`.

    Attributes:
        coef_: (p,), or (targets, p) if y was (n, targets).
        intercept_: A number, or (targets,).
        fit_: The `LinearFit`.
    """

    fit_: LinearFit

    def __init__(
        self,
        *,
        loss: Any = "squared",
        fit_intercept: bool = True,
        ridge: float = 0.0,
        solver: GradientDescent | None = None,
        cov: str = "classic",
        missing: str = "raise",
    ) -> None:
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.ridge = ridge
        self.solver = solver
        self.cov = cov
        self.missing = missing

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X (n, p) and y (n,) or (n, targets), with precisions (n,) as weights."""
        X, y, weights = self._validated(X, y, sample_weight)
        settings = self.get_params(deep=False)
        intercept = settings.pop("fit_intercept")
        self.fit_ = fit_linear(X, y, weights=weights, intercept=intercept, **settings)
        self.coef_ = np.array(self.fit_.coef).T
        self.intercept_ = np.array(self.fit_.intercept)[()]
        return self


class LoessRegressor(_Regressor):
    """Local regression on up to eight features by `jaxreg.fit_loess`, whose settings these are.

    A span counts rows whatever their weights, so a weight of 2 equals a repeated row only with a
    bandwidth.

    Attributes:
        fit_: The `LoessFit`.
    """

    fit_: LoessFit

    def __init__(
        self,
        *,
        loss: Any = "squared",
        span: Any = None,
        bandwidth: Any = None,
        degree: int = 2,
        kernel: Any = None,
        metric: str = "euclidean",
        period: Any = None,
        robust_iters: int = 0,
        normalize: bool = True,
        tolerance: float = 0.0,
        solver: GradientDescent | None = None,
        missing: str = "raise",
    ) -> None:
        self.loss = loss
        self.span = span
        self.bandwidth = bandwidth
        self.degree = degree
        self.kernel = kernel
        self.metric = metric
        self.period = period
        self.robust_iters = robust_iters
        self.normalize = normalize
        self.tolerance = tolerance
        self.solver = solver
        self.missing = missing

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X (n, p) and y (n,) or (n, targets), with precisions (n,) as weights."""
        X, y, weights = self._validated(X, y, sample_weight, least_rows=2)
        self.fit_ = fit_loess(X, y, weights=weights, **self.get_params(deep=False))
        return self
