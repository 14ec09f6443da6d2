"""`cov=`: which standard errors a linear fit has."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxreg._frontend import checks, conversion, labels
from jaxreg._frontend.data import Data
from jaxreg._frontend.labels import Axis
from jaxreg._frontend.placement import is_traced, padded
from jaxreg._linear.correlated import Clusters, Correlation, Lags
from jaxreg._numerics import tiles
from jaxreg._optim.losses import Family, Quantile
from jaxreg._optim.smooth import LEVERAGE_POWERS


@dataclass(frozen=True, eq=False)
class Cluster:
    """Errors that allow any correlation within groups of rows, as R's `vcovCL` gives them.

    With g groups, tests and intervals have g − 1 degrees of freedom.

    Attributes:
        groups: (n,) labels of any kind; for `fit_formula`, also a column's name.
    """

    groups: Any


@dataclass(frozen=True)
class NeweyWest:
    """Errors that allow correlation between rows up to `lags` apart, in the order given."""

    lags: int


def check(cov: Any, loss: Family | None) -> None:
    if not isinstance(cov, Cluster | NeweyWest) and not (
        isinstance(cov, str) and cov in ("classic", *LEVERAGE_POWERS)
    ):
        raise ValueError(
            "cov must be one of 'classic', 'HC0', 'HC1', 'HC2', 'HC3', Cluster(groups) or "
            f"NeweyWest(lags), not {cov!r}."
        )
    if isinstance(loss, Quantile) and cov != "classic":
        raise ValueError(
            "A quantile's errors already allow unequal variances, and have no other form. Leave "
            "cov out."
        )


def _encode_labels(groups: Any) -> np.ndarray:
    """Return (n,): each label's number from 0, or -1 if it is missing."""
    series = nw.from_native(groups, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        is_missing = series.is_null().to_numpy().copy()
        values = series.drop_nulls().to_numpy()  # a null would turn integers into floats
    else:
        array = np.ma.asarray(groups)
        is_missing = np.ma.getmaskarray(array).copy()
        values = array.compressed()
    if values.dtype == object:  # labels of several types cannot be sorted
        numbers: dict[Any, int] = {}
        values = np.array([numbers.setdefault(label, len(numbers)) for label in values], int)
        is_absent = np.array([conversion.is_missing(label) for label in numbers], bool)[values]
    else:
        is_absent = values != values
    is_missing[~is_missing] = is_absent
    codes = np.full(len(is_missing), -1, np.int32)
    codes[~is_missing] = np.unique(values[~is_absent], return_inverse=True)[1]
    return codes


def _read_clusters(groups: Any) -> Clusters:
    if is_traced(groups):
        codes = jnp.unique(groups, return_inverse=True, size=len(groups))[1].astype(jnp.int32)
        return Clusters(jnp.where(groups != groups, -1, codes), len(groups))
    host_codes = _encode_labels(groups)
    if (count := int(host_codes.max()) + 1) < 2:
        raise ValueError(f"Cluster needs at least two groups; got {count}. Use cov='HC1'.")
    # Data with similar counts of rows and clusters share one program.
    length = max(tiles.capacity(len(host_codes)), 256)
    return Clusters(padded(host_codes, length, -1), max(tiles.capacity(count), 256))


def check_missing_labels(correlation: Correlation | None) -> None:
    """Raise for a fit that is INVALID although its other data are valid."""
    if isinstance(correlation, Clusters):
        raise ValueError(
            "Cluster's groups have missing labels in rows that the fit uses. Give those rows a "
            "group, or a weight of zero."
        )


def _check_time_order(index: Any) -> None:
    """Reject a pandas index whose times neither rise nor fall, within any other levels."""
    for level in range(getattr(index, "nlevels", 0)):
        times = index.get_level_values(level)
        if times.inferred_type not in ("date", "datetime", "datetime64", "period", "timedelta64"):
            continue
        others = [k for k in range(index.nlevels) if k != level]
        series = times.to_series(index=index).dropna()
        # Levels that nearly identify a row are no panel, and would hide any order.
        is_panel = others and 2 * index.droplevel(level).nunique() <= len(index)
        runs = series.groupby(level=others) if is_panel else series
        if not (np.all(runs.is_monotonic_increasing) or np.all(runs.is_monotonic_decreasing)):
            raise ValueError(
                "NeweyWest takes the rows in the order given, but the times in their index are out "
                "of order. Sort the data with .sort_index(), or pass .to_numpy() to keep the order."
            )


def read_correlation(cov: Any, data: Data) -> Correlation | None:
    """The groups must follow the row labels of `data`, and lags the order of any times in them."""
    row_count = len(data.x)
    if isinstance(cov, NeweyWest):
        lags = checks.whole(cov.lags, "lags", 0, row_count - 1)
        for axis in data.row_axes:
            _check_time_order(axis.labels)
        return Lags(np.int32(lags), max(tiles.capacity(lags + 1), 256))  # type: ignore[arg-type]
    if not isinstance(cov, Cluster):
        return None
    groups = cov.groups
    if isinstance(groups, list | tuple):  # NumPy would turn a NaN among text into "nan"
        groups = np.fromiter(groups, object)
    if (shape := np.shape(groups)) != (row_count,):
        raise ValueError(
            f"Cluster's groups have shape {shape}. Give one label for each of {row_count} rows."
        )
    for axis in data.row_axes:
        labels.require_same_rows({data.x_name: (axis,), "groups": _get_row_axes(groups)})
    return _read_clusters(groups)


def _get_row_axes(values: Any) -> tuple[Axis, ...]:
    if labels.is_data_array(values):
        return labels.axes_of(values)
    return (Axis(labels=values.index),) if nw.dependencies.is_pandas_series(values) else ()
