"""The data of a LOESS fit, and the questions that can be put to it."""

import math
from collections.abc import Callable
from dataclasses import field
from enum import IntEnum
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._local.basis import Monomials
from jaxreg._local.metrics import Metric
from jaxreg._local.profiles import Kernel
from jaxreg._numerics import terms
from jaxreg._numerics.arrays import STATIC, epsilon, pytree, snapped
from jaxreg._numerics.scale import Scaling
from jaxreg._optim.descent import Descent
from jaxreg._optim.losses import Family


@pytree
class Method:
    kernel: Kernel
    loss: Family | None  # squared error if None
    degree: int = field(metadata=STATIC)
    by_span: bool = field(metadata=STATIC)
    # Which rows with a known x count as neighbours: all, the same for every series, or its own.
    presence: Literal["all", "shared", "own"] = field(default="all", metadata=STATIC)
    # If not 0, the order of a derivative that is wanted of the mean, and not of η.
    mean_order: int = field(default=0, metadata=STATIC)
    points: int = field(default=64, metadata=STATIC)  # of a likelihood's quadrature
    kept_terms: Any = None  # (): later terms are left out, so that lower degrees share a program
    # STL's rules: the span is a number of rows, and a window whose rows are all rejected says so.
    by_count: bool = field(default=False, metadata=STATIC)
    cov: str = field(default="classic", metadata=STATIC)  # of another loss's errors
    metric: Metric = field(default_factory=Metric)
    covariates: int = field(default=0, metadata=STATIC)
    coefficients: bool = field(default=False, metadata=STATIC)  # see `Monomials`

    def monomials(self, coordinates: int) -> Monomials:
        dimension = self.metric.dimension(coordinates)
        return Monomials(dimension, self.degree, self.covariates, self.coefficients)


@pytree
class Sample:
    """Centred rows in spatial order. Those without an x, and the padding, come last.

    y and the weights are scaled. Deleted rows have zero weight and finite values.
    A last axis of 1 is shared by all series. Queries have the same columns as x.
    """

    x: Array  # (n, p + covariates): the coordinates in which distances are measured come first
    y: Array  # (n, series)
    weights: Array  # (n, 1 or series)
    robust: Array | None  # (n, series)
    offset: Array | None  # (n, 1 or series)
    known: Array  # (): rows with an x
    size: Any  # the span (), or the bandwidths (p,)
    scale: Any  # (p, 1 or series): a span measures distances in x·scale
    origin: Array  # (columns of x,): raw x less this x
    extent: Array  # (columns of x,): the used rows' range; a covariate's typical spread
    rounded_at: Array  # (columns of x,): how far from zero x was when it was last rounded
    y_origin: Any  # (series,)
    y_rounded_at: Any  # (series,): as `rounded_at`
    y_exponent: Any  # (series,)
    weight_exponent: Any  # (1 or series,)
    status: Any  # (1 or series,): OK, or why the series has no fit at all
    solver: Descent | None
    method: Method
    sizes: Any = None  # (*size.shape, series): each series' own, which take the place of `size`

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.y_exponent, self.weight_exponent)

    @property
    def coordinates(self) -> int:
        return self.x.shape[-1] - self.method.covariates

    @property
    def terms(self) -> int:
        return len(self.method.monomials(self.coordinates).exponents)


class Squares(IntEnum):
    """A sum over the smoother's row l, whose product with y is the fit."""

    NONE = 0
    VARIANCE = 1  # Σ l²/w; for another loss, the standard error itself
    NORM = 2  # Σ l²


class LocalFits(NamedTuple):
    """The fits at m queries. A value has one part; derivatives and coefficients have several."""

    value: Array  # (m, parts, series), less y's origin; zero where there is none
    status: Array  # (m, 1 or series)
    determined: Array | None = None  # (m, parts, 1 or series): whether a derivative's term was kept
    leverage: Array | None = None  # (m, 1 or series): that of a row of weight 1 at the query
    squares: Array | None = None  # (m, parts, 1 or series)
    radius: Array | None = None  # (m, 1 or series)
    operator: Array | None = None  # (m, n, 1 or series): l itself
    # (m, parts, 1 or series), with the variance: False if the part depends on a dropped term
    estimable: Array | None = None

    def scattered(self, places: Array, length: int) -> LocalFits:
        """These fits as numbers at some places (m,) among zeros, less any past the end."""

        def scatter(values: Array) -> Array:
            values = values.astype(jnp.int8) if values.dtype == bool else values
            zeros = jnp.zeros((length, *values.shape[1:]), values.dtype)
            return zeros.at[places].add(values, mode="drop")

        return jax.tree.map(scatter, self)  # type: ignore[no-any-return]

    def replaced(self, chosen: Array, others: LocalFits) -> LocalFits:
        """With the others in the chosen (m,) places."""

        def merge(old: Array, new: Array) -> Array:
            return jnp.where(
                jnp.expand_dims(chosen, range(1, old.ndim)), new.astype(old.dtype), old
            )

        return jax.tree.map(merge, self, others)  # type: ignore[no-any-return]


class Request(NamedTuple):
    """Which members of `LocalFits` to compute."""

    order: int = 0  # of the derivative
    leverage: bool = False
    squares: Squares = Squares.NONE
    radius: bool = False
    operator: bool = False  # only with squares, and only from the plain engine on all rows

    @property
    def has_variance(self) -> bool:
        return self.squares == Squares.VARIANCE

    def of(self, fits: LocalFits, convert: Callable[[Any], Any] = lambda a: a) -> LocalFits:
        """These members alone, converted, of fits that have all, and every part."""
        parts = slice(None if self.order else 1)

        def select(values: Array | None, is_requested: Any, by_part: bool = False) -> Any:
            if not is_requested:
                return None
            return convert(values)[:, parts] if by_part else convert(values)

        return LocalFits(
            value=select(fits.value, True, by_part=True),
            status=select(fits.status, True),
            determined=select(fits.determined, self.order),
            leverage=select(fits.leverage, self.leverage),
            squares=select(fits.squares, self.squares, by_part=True),
            radius=select(fits.radius, self.radius),
            operator=select(fits.operator, self.operator),
            estimable=select(fits.estimable, self.has_variance, by_part=True),
        )


# Up to this many series are summed with the moments. More share one pass with the operator.
FEW_SERIES = 4
DOUBTFUL = -1  # the status of a query that waits for a second try, or the plain engine
MISPLACED = -2  # of one that its tile's basis does not suit, and that waits for a tile of its own


class StoredRows(NamedTuple):
    """Some rows of a group as they are stored, in any shape."""

    prior: Array
    robust: Array | None
    y: Array  # with a further axis if there are several series
    covariates: tuple[Array, ...]


class Channels(NamedTuple):
    """What is summed over a window. Without `covariates`, it is linear and can be summarised."""

    weight: Array  # (n,)
    weighted_y: Array | tuple[Array, ...]  # (n, series), or (n,) for each of a few series
    square: Array | None  # (n,): the weight of l's squares
    covariates: tuple[Array, ...]  # (n,) each
    # In their place, the channels times each monomial in them, by its powers.
    products: dict[tuple[int, ...], Channels] | None = None

    def multiplied_out(self, centres: Array) -> Channels:
        """With the products of covariates less their centres that normal equations need."""
        gaps = [z - centres[j] for j, z in enumerate(self.covariates)]
        plain, products = self._replace(covariates=()), {}
        for powers in terms.exponents(len(gaps), 2)[1:]:
            factor = math.prod(gap**k for gap, k in zip(gaps, powers, strict=True) if k)
            own = plain if sum(powers) == 1 else plain._replace(weighted_y=())
            products[powers] = jax.tree.map(partial(jnp.multiply, factor), own)
        return plain._replace(products=products)

    def times(self, powers: tuple[int, ...]) -> Channels:
        """Those that hold these powers of the covariates, if they are multiplied out."""
        return self.products[powers] if self.products and any(powers) else self

    def each_y(self) -> tuple[Array, ...]:
        y = self.weighted_y
        return y if isinstance(y, tuple) else jnp.unstack(y, axis=-1)

    def y_matrix(self) -> Array:
        few = isinstance(self.weighted_y, tuple)
        return jnp.stack(self.weighted_y, axis=-1) if few else jnp.asarray(self.weighted_y)


class Covariates(NamedTuple):
    """In units of their typical spread. A fit without any has arrays of no columns."""

    values: Array  # (n, covariates)
    scale: Array  # (covariates,)
    zero: Array  # (covariates,): where the raw ones are 0
    rounded_at: Array  # (covariates,)

    @classmethod
    def of(cls, centred: Array, origin: Array, spread: Array, rounded_at: Array) -> Covariates:
        scale = 1 / jax.lax.stop_gradient(spread)
        unscaled = cls(centred, scale, -origin * scale, rounded_at * scale)
        return unscaled._replace(values=unscaled.at(centred))

    def at(self, points: Array) -> Array:
        """(m, covariates), from the last columns of centred points; zero where missing."""
        own = points[:, points.shape[1] - len(self.scale) :]
        return jnp.where(jnp.isfinite(own), own, 0) * self.scale[None]

    def tied_to(self, index: int, centre: Array, values: Array) -> Array:
        """One covariate's values, equal to a centre where they differ from it only by rounding.

        Otherwise one that is constant in a window would seem to vary, with a huge coefficient.
        """
        return snapped(values, centre, self.get_rounding_error(centre, index))

    def get_rounding_error(self, centre: Array, index: int | slice = slice(None)) -> Array:
        """Return how far rounding may move the covariates at `index` from a `centre`."""
        raw_error = 8 * 2.0**-52 * jnp.abs(centre + self.rounded_at[index])
        return raw_error + 4 * epsilon(centre) * jnp.abs(centre)


class Group(NamedTuple):
    """Series that share their weights, in the units in which distances are measured."""

    x: Array  # (n, p)
    covariates: Covariates
    metric: Metric
    y: Array  # (n, series)
    prior: Array  # (n,)
    robust: Array | None  # (n,)
    offset: Array | None  # (n, 1 or series)
    levels: Array | None  # (series,): of a quantile
    present: Array | None  # (n,); if None, the first `known` rows
    known: Array
    size: Array  # (): the span, or the radius
    scale: Array  # (p,)
    # (variables,) each: the polynomial's variables are (raw ones − basis_origin)·basis_scale
    basis_origin: Array
    basis_scale: Array
    extent: Array  # (): the largest range of any predictor
    rounded_at: Array  # (p,)
    y_origin: Array  # (series,)
    scaling: Scaling
    solver: Descent | None

    def measured(self, points: Array) -> Array:
        """(m, p): centred points in this group's units; a single predictor keeps its own."""
        points = points[:, : len(self.scale)]
        return points if points.shape[1] == 1 else points * self.scale

    def is_present(self) -> Array:
        return jnp.arange(len(self.x)) < self.known if self.present is None else self.present

    def rows(self, robust: bool = True) -> StoredRows:
        # XLA would copy a whole y to read parts of it, if its last axis had length 1.
        y = self.y[:, 0] if self.y.shape[1] == 1 else self.y
        covariates = tuple(jnp.where(self.prior > 0, z, 0) for z in self.covariates.values.T)
        return StoredRows(self.prior, self.robust if robust else None, y, covariates)

    def channels(self, request: Request, rows: StoredRows) -> Channels:
        factor: Any = 1 if rows.robust is None else rows.robust
        weight = rows.prior * factor
        square = (None, weight * factor, weight**2)[request.squares]
        if self.y.shape[1] > FEW_SERIES:
            return Channels(weight, weight[..., None] * rows.y, square, rows.covariates)
        each_y = jnp.unstack(rows.y.reshape(*weight.shape, -1), axis=-1)
        return Channels(weight, tuple(weight * y for y in each_y), square, rows.covariates)

    def slack(self, queries: Array, radius: Array) -> Array:
        """How close to the radius (tiles, q) counts as at it, for queries (tiles, p, q)."""
        raw = jnp.max(jnp.abs(queries + self.rounded_at[:, None]), axis=1)
        slack = 8 * 2.0**-52 * jnp.maximum(raw, radius)
        # A window that is wider than rounding must not lose much of its width to it.
        slack = jnp.where(radius > slack, jnp.minimum(slack, radius / 1024), slack)
        if radius.dtype == jnp.float64:
            return slack
        centred = jnp.maximum(jnp.max(jnp.abs(queries), axis=1), radius)
        return slack + jnp.minimum(2 * epsilon(radius) * centred, radius / 1024)


def neighbour_count(rows: Any, span: Any) -> Any:
    """How many of some rows a span holds, as R counts them, with room for span's rounding."""
    xp = span.__array_namespace__() if isinstance(span, Array) else np
    held = xp.floor(xp.asarray(rows, span.dtype) * span * (1 + epsilon(span)) + 1e-5)
    return xp.minimum(xp.minimum(held, 2.0**30).astype("int32"), rows)
