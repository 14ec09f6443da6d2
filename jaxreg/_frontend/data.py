"""The shapes of data and queries, checked once and flattened to matrices."""

import datetime
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreg._frontend import checks, labels
from jaxreg._frontend.conversion import PLAIN, Unit
from jaxreg._frontend.labels import Axis
from jaxreg._frontend.placement import AnyArray, Placement, namespace
from jaxreg._frontend.reading import Argument, Form, read, read_numbers
from jaxreg._frontend.sharding import regroup, whole_rows
from jaxreg._numerics import terms


class Schema(NamedTuple):
    """What a fit remembers of its data's form."""

    flat: bool  # x was (n,), so a query has no predictor axis
    units: tuple[Unit, ...]  # one for each predictor
    columns: Axis  # the predictors' names
    series: tuple[int, ...]
    series_axes: tuple[Axis, ...]  # one for each axis of the series, or none
    weighted: bool
    has_offset: bool = False
    covariates: Schema | None = None  # of a local fit's, as if they were its x
    letter: str = "x"  # for columns without names

    @property
    def width(self) -> int:
        return len(self.units)

    @property
    def names(self) -> tuple[Any, ...] | None:
        return self.columns.labels  # type: ignore[no-any-return]

    def labels(self) -> list[str]:
        if self.names is not None:
            return [str(name) for name in self.names]
        return [self.letter] if self.flat else [f"{self.letter}{j + 1}" for j in range(self.width)]

    def term_names(self, degree: int = 1, intercept: bool = True) -> tuple[str, ...]:
        names = self.labels()
        if degree != 1:
            names = [
                "·".join(name + f"^{k}" * (k > 1) for name, k in zip(names, row, strict=True) if k)
                for row in terms.exponents(self.width, degree)[1:]
            ]
        if self.covariates is not None:
            factors = self.covariates.labels()
            names = factors + [x + z for x in names for z in ("", *(f"·{z}" for z in factors))]
        return ("intercept",) * intercept + tuple(names)

    def series_label(self, index: tuple[int, ...]) -> str:
        axes = self.series_axes or (Axis(),) * len(index)
        names = [a.labels and str(a.labels[k]) for a, k in zip(axes, index, strict=True)]
        if not any(names):
            return f"y{list(index)}"
        return ", ".join(name or f"y[{k}]" for name, k in zip(names, index, strict=True))

    def epochs(self) -> np.ndarray:
        return np.array([unit.epoch for unit in self.units], np.float64)

    def size_texts(self, bandwidths: np.ndarray) -> list[str]:
        """Each predictor's bandwidth, as a number or as days and hours."""
        return [
            f"{size:.4g}" + " s" * (unit.kind != "number")
            if unit.kind == "number" or not 60 <= size < 1e13
            else str(datetime.timedelta(seconds=round(size))).removesuffix(", 0:00:00")
            for size, unit in zip(bandwidths.tolist(), self.units, strict=True)
        ]

    def time_notes(self) -> list[str]:
        kinds = {unit.kind for unit in self.units}
        if kinds & {"date", "zoned date"}:
            return ["Slopes on dates are per second, from 1970-01-01 UTC."]
        return ["Slopes on time spans are per second."] if "time span" in kinds else []


class Data(NamedTuple):
    """The caller's arrays, not yet copied or cast."""

    x: AnyArray  # (n, p)
    y: AnyArray  # (n, series)
    weights: AnyArray | None  # (n, 1) or (n, series)
    schema: Schema
    place: Placement
    x_name: str
    y_units: tuple[Unit, ...]
    raw_y: bool = False  # whether y must reach the loss as it was given
    offset: AnyArray | None = None  # (n, 1) or (n, series)
    covariates: AnyArray | None = None  # (n, covariates)
    row_axes: tuple[Axis, ...] = ()  # the first axis of each labelled argument
    y_with_offset: AnyArray | None = None  # y as it was given, if the offset has been subtracted

    def y_epochs(self) -> np.ndarray:
        """(1 or series,): what y is counted from."""
        return np.array([unit.epoch for unit in self.y_units])

    def with_whole_rows(self) -> Data:
        """With all rows on every device of a mesh."""
        names = "x", "y", "weights", "offset", "covariates"
        return self._replace(**{name: whole_rows(getattr(self, name)) for name in names})

    def raise_on_bad_values(self, missing: str | None) -> None:
        arrays = {self.x_name: self.x, "y": self.y}
        arrays |= {} if self.covariates is None else {"covariates": self.covariates}
        checks.raise_on_bad_values(arrays, self.weights, missing)


def _as_matrix(values: AnyArray) -> AnyArray:
    return regroup(values, (1, values.ndim - 1), (values.shape[:1], (math.prod(values.shape[1:]),)))


def as_points(values: AnyArray, shape: tuple[int, ...], schema: Schema) -> AnyArray:
    """(m, p), from the values of points of this shape."""
    groups = len(shape), values.ndim - len(shape)
    return regroup(values, groups, ((math.prod(shape),), (schema.width,)))


def _read_response(y: Any, like: Data | None) -> Argument:
    if like is None:
        return read_numbers(y, "y", Form())
    axes = like.schema.series_axes
    found = read_numbers(y, "y", Form(like.y_units, axes))
    if axes and hasattr(y, "shape") and math.prod(y.shape) > found.values.size:
        raise ValueError("y has series that the first chunk lacks. Give every chunk the same.")
    return found


def _form_of(found: Argument) -> tuple[bool, tuple[Unit, ...], Axis]:
    """Whether predictors (n,) or (n, p) are flat, their units, and their names."""
    p = math.prod(found.values.shape[1:])
    units = found.units if len(found.units) == p else found.units * p
    columns = found.axes[1] if len(found.axes) == 2 else Axis(labels=found.names)
    return found.values.ndim == 1, units, columns


def read_data(
    x: Any,
    y: Any,
    weights: Any,
    x_name: str,
    settings: Any = (),
    like: Data | None = None,
    raw_y: bool = False,
    offset: Any = None,
    covariates: Any = None,
) -> Data:
    """Read a fit's arguments. A later chunk of a stream follows the form of an earlier, `like`."""
    xs = read(x, x_name) if like is None else read_like(x, x_name, like.schema)
    ys = read_numbers(y, "y") if raw_y else _read_response(y, like)
    series_axes = ys.axes[1:] or (like.schema.series_axes if like else ())
    beside_y = {
        name: read_numbers(values, name, Form(PLAIN, series_axes))
        for name, values in (("weights", weights), ("offset", offset))
        if values is not None
    }
    beside_x = {} if covariates is None else {"covariates": read_numbers(covariates, "covariates")}
    arguments = {x_name: xs, "y": ys} | beside_y | beside_x
    labels.require_same_rows({name: found.axes for name, found in arguments.items()})
    x, y = xs.values, ys.values
    w, offset = (beside_y[k].values if k in beside_y else None for k in ("weights", "offset"))
    if x.ndim not in (1, 2):
        raise ValueError(f"{x_name} must have shape (n,) or (n, p), not {x.shape}. Reshape it.")
    n, p = x.shape[0], math.prod(x.shape[1:])
    if y.shape[:1] != (n,):
        raise ValueError(
            f"{x_name} has {n} rows but y has shape {y.shape}. Give y one entry for each row, "
            "along its first axis."
        )
    for name, (values, *_) in beside_y.items():
        if values.shape not in ((n,), y.shape):
            shapes = " or ".join(dict.fromkeys([str((n,)), str(y.shape)]))
            raise ValueError(f"{name} has shape {values.shape}. Give it shape {shapes}.")
    series = math.prod(y.shape[1:])
    if p == 0 or series == 0:
        raise ValueError(f"{x_name} {x.shape} or y {y.shape} has no columns. Give at least one.")
    checks.limit(n, checks.MAX_ROWS, "rows", "Use fit_linear_stream, or fit a sample.")

    schema = Schema(*_form_of(xs), y.shape[1:], series_axes, w is not None, offset is not None)
    z = None
    if covariates is not None:
        z = beside_x["covariates"].values
        if z.ndim not in (1, 2) or len(z) != n or not math.prod(z.shape[1:]):
            raise ValueError(f"covariates has shape {z.shape}. Give it shape ({n},) or ({n}, q).")
        own = Schema(*_form_of(beside_x["covariates"]), (), (), False, letter="z")
        schema = schema._replace(covariates=own)
    place = Placement.of((x, y, z), (w, offset), settings)
    narrowed = place.dtype == np.float32 and isinstance(y, np.ndarray) and y.dtype == float
    if narrowed and 0 < np.fmax.reduce(np.abs(y), axis=None, initial=0) < np.finfo(np.float32).tiny:
        raise ValueError("y is too small for this float32 fit. Rescale it, or enable x64.")
    with place.scope():
        x, y, w, offset, z = (
            a if a is None else _as_matrix(place.admit(a)) for a in (x, y, w, offset, z)
        )
        row_axes = tuple(argument.axes[0] for argument in arguments.values() if argument.axes)
        return Data(x, y, w, schema, place, x_name, ys.units, raw_y, offset, z, row_axes)


def require_rows(data: Data) -> None:
    if not len(data.x):
        raise ValueError(f"{data.x_name} and y are empty. Give at least one row.")


def read_by_name(values: Any, what: str, schema: Schema, units: tuple[Unit, ...]) -> Argument:
    """Read values that end in an axis of predictors, unless x was flat, matching any names."""
    if isinstance(values, Mapping) and schema.names is None:
        raise ValueError(f"{what} has names, but the fit's predictors had none. Give an array.")
    axes: tuple[Axis, ...] = (schema.columns,)
    if schema.flat and not labels.may_name(values, schema.names):
        axes = ()
    return read(values, what, Form(units, axes, row=True))


def read_like(values: Any, what: str, schema: Schema) -> Argument:
    """Read more values of a fit's predictors."""
    plain = set(schema.units) == set(PLAIN)
    found = read_by_name(values, what, schema, PLAIN if plain else schema.units)
    for j, fitted in enumerate(schema.units):
        kind = found.units[j % len(found.units)].kind
        if kind != fitted.kind and not _all_missing(found, j):
            zones = {kind, fitted.kind} == {"date", "zoned date"}
            advice = " with tz_localize, which sets or removes a time zone" * zones
            raise TypeError(
                f"{what} holds {kind}s where the fit was made on {fitted.kind}s. "
                f"Give {fitted.kind}s{advice}."
            )
    return found


def _all_missing(found: Argument, column: int) -> bool:
    values = found.values
    if not isinstance(values, np.ndarray):
        return False
    by_column = values.shape[-1:] == (len(found.units),) and len(found.units) > 1
    return bool(np.isnan(values[..., column] if by_column else values).all())


class Query(NamedTuple):
    values: AnyArray
    shape: tuple[int, ...]  # of its points
    axes: tuple[Axis, ...] = ()  # of its points, or none


def read_query(query: Any, what: str, schema: Schema) -> Query:
    found = read_like(query, what, schema)
    values = found.values
    if schema.flat:
        # A table's one column is the predictor, not an axis of points.
        shape = values.shape[:-1] if found.tabular and values.shape[-1] == 1 else values.shape
    elif values.shape[-1:] == (schema.width,):
        shape = values.shape[:-1]
    else:
        raise ValueError(
            f"{what} has shape {values.shape}, but the fit has {schema.width} "
            f"{'predictor' if schema.letter == 'x' else 'covariate'}(s). "
            f"Give it shape (..., {schema.width})."
        )
    checks.limit(math.prod(shape), checks.MAX_ROWS, "queries", "Ask for them in pieces.")
    return Query(values, shape, found.axes[: len(shape)])


def read_covariates(given: Any, schema: Schema, query: Query) -> AnyArray:
    """(m, covariates): one set for all of a query's points, or one for each."""
    if schema.covariates is None:
        raise ValueError("This fit was made without covariates. Leave them out, or fit again.")
    values, shape, axes = read_query(given, "covariates", schema.covariates)
    if math.prod(shape) > 1:
        for own, other in zip(query.axes, axes, strict=False):
            labels.require_same_rows({"query": (own,), "covariates": (other,)})
    if math.prod(shape) != 1 and shape != query.shape:
        raise ValueError(
            f"covariates are given for points of shape {shape}, but the query's are "
            f"{query.shape}. Give one set for all points, or one for each."
        )
    with Placement.of((values,)).scope():
        values = as_points(values, shape, schema.covariates)
        checks.finite_query(values, "covariates")
        return namespace(values).broadcast_to(values, (math.prod(query.shape), values.shape[1]))


def read_new_weights(weights: Any, kind: str, schema: Schema, query: Query) -> Any:
    """An interval's weights for a query's points, ready to broadcast; None if it needs none."""
    checks.one_of(kind, "kind", ("confidence", "prediction"))
    if kind == "confidence":
        return None
    if weights is None and schema.weighted:
        raise ValueError(
            "A prediction interval on a weighted fit needs the new points' precisions. "
            "Pass weights=."
        )
    values = read_at_queries(1.0 if weights is None else weights, "weights", schema, query)
    checks.in_range(values, "weights", "at least 0", lambda w: w >= 0)
    return values


def read_aligned(given: Any, what: str, schema: Schema, query: Query) -> Argument:
    """Read numbers for a query's points, with labelled axes in the order of its results."""
    shape = query.shape
    axes = query.axes[1:] or (Axis(),) * len(shape[1:])
    if getattr(given, "ndim", None) != len(shape):
        axes += schema.series_axes
    return read_numbers(given, what, Form(PLAIN, axes, row=not shape))


def read_at_queries(given: Any, what: str, schema: Schema, query: Query) -> AnyArray:
    """One number, or one for each of a query's points, ready to broadcast against its results."""
    shape = query.shape
    found = read_aligned(given, what, schema, query)
    labels.require_same_rows({"query": query.axes, what: found.axes})
    values = found.values
    if values.shape not in [(), shape, shape + schema.series, shape + schema.series[:-1]]:
        raise ValueError(f"{what} has shape {values.shape}. Give one number, or shape {shape}.")
    spare = len(shape) + len(schema.series) - values.ndim
    with Placement.of((values,)).scope():
        return values.reshape(values.shape + (1,) * spare)


def read_point(point: Any, what: str, schema: Schema) -> AnyArray:
    """(p,): a query that must be a single point."""
    values, shape, _ = read_query(point, what, schema)
    if math.prod(shape) != 1:
        raise ValueError(
            f"{what} must be one point, not shape {values.shape}. Loop, or use jax.vmap."
        )
    with Placement.of((values,)).scope():
        return values.reshape(schema.width)
