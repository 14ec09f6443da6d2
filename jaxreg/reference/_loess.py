"""LOESS by squared error, and its statistics."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxreg.reference._geometry import Geometry, Transect, detect_transect
from jaxreg.reference._rows import (
    Floats,
    Kernel,
    as_columns,
    centre,
    floats,
    kernel_weights,
    weights_or_ones,
)

# A monomial, as the predictors that it multiplies: () is 1, (0, 0) is x0², (0, 1) is x0·x1.
Term = tuple[int, ...]

_EPS = float(np.finfo(np.float64).eps)
_RANK_TOLERANCE = 1e-10
_GAUSSIAN_REACH = 12.0


def monomials(p: int, degree: int) -> list[Term]:
    return [
        term
        for power in range(degree + 1)
        for term in itertools.combinations_with_replacement(range(p), power)
    ]


def terms_of(p: int, degree: int, q: int) -> list[Term]:
    """Each monomial in p predictors, times 1 and times each of the q covariates after them."""
    return [(*term, *z) for term in monomials(p, degree) for z in [(), *zip(range(p, p + q))]]


def _term_derivative(term: Term, point: Floats, along: Term) -> float:
    """The derivative of a monomial along each of some variables in turn, at a point."""
    powers, orders = (
        np.array([each.count(j) for j in range(len(point))]) for each in (term, along)
    )
    factor = math.prod(map(math.perm, powers, orders, strict=True))
    return float(factor * np.prod(point ** np.maximum(powers - orders, 0)))


def _orthonormalise(columns: dict[Term, Floats]) -> tuple[list[Term], Floats, Floats]:
    """The terms that earlier ones do not determine, and the factors Q and R of their columns."""
    kept: list[Term] = []
    Q = np.zeros((len(columns[()]), len(columns)), order="F")
    R = np.zeros((len(columns), len(columns)))
    for term, column in columns.items():
        k = len(kept)
        along = Q[:, :k].T @ column
        rest = column - Q[:, :k] @ along
        # The second pass removes what rounding left of the earlier columns.
        again = Q[:, :k].T @ rest
        rest -= Q[:, :k] @ again
        length = np.linalg.norm(rest)
        if length > _RANK_TOLERANCE * np.linalg.norm(column):
            Q[:, k], R[:k, k], R[k, k] = rest / length, along + again, length
            kept.append(term)
    return kept, Q[:, : len(kept)], R[: len(kept), : len(kept)]


def polynomial_operator(
    x: Floats, w: Floats, point: Floats, terms: list[Term], derivatives: list[Term]
) -> Floats:
    """The rows ``(derivatives, n)`` that map y to a weighted polynomial fit's, at a point."""
    centred_x, centred_point = centre(x, w, x), centre(x, w, point)
    root = np.sqrt(w / w.max())
    kept, Q, R = _orthonormalise(
        {term: root * np.prod(centred_x[:, term], axis=1) for term in terms}
    )
    operator = np.full((len(derivatives), len(x)), np.nan)
    for row, along in zip(operator, derivatives, strict=True):
        if along not in kept:
            continue
        # The coefficients are R⁻¹·Qᵀ·(root·y), so the row is root·Q·R⁻ᵀ·basis.
        solved = np.zeros(len(kept))
        for k, term in enumerate(kept):
            basis = _term_derivative(term, centred_point, along)
            solved[k] = (basis - R[:k, k] @ solved[:k]) / R[k, k]
        row[:] = root * (Q @ solved)
    return operator


def check_estimable(
    x: Floats, w: Floats, point: Floats, terms: list[Term], derivatives: list[Term]
) -> NDArray[np.bool_]:
    """Return ``(derivatives,)``: False for those that depend on a term that the rows leave open."""
    centred_x = centre(x, w, x)
    centred_point = centre(x, w, point)
    is_rounding = np.abs(centred_point) <= 8 * _EPS * np.abs(point)
    centred_point = np.where(is_rounding & ~centred_x.any(axis=0), 0, centred_point)
    root = np.sqrt(w / w.max())
    columns = {term: root * np.prod(centred_x[:, term], axis=1) for term in terms}
    kept, Q, R = _orthonormalise(columns)

    def check_derivative(along: Term) -> bool:
        values = {term: _term_derivative(term, centred_point, along) for term in terms}
        whitened = np.linalg.solve(R.T, [values[term] for term in kept])
        # A dropped term must follow from the kept ones at the point as it does on the rows.
        return all(
            abs(values[term] - whitened @ (Q.T @ column))
            <= _RANK_TOLERANCE * np.linalg.norm(column) * np.abs(whitened).sum()
            for term, column in columns.items()
            if term not in kept
        )

    return np.array([check_derivative(along) for along in derivatives])


class LocalDesign(NamedTuple):
    """Some rows ``(k, p + q)`` and a query ``(p + q,)``, in the variables of its polynomial."""

    x: Floats
    point: Floats
    terms: list[Term]  # without those across a transect
    transect: Transect | None


def bisquare_weights(u: Floats) -> Floats:
    return np.select([u <= 0.001, u <= 0.999], [1.0, (1 - u**2) ** 2], 0.0)


def _trimmed_deviation(column: Floats) -> float:
    """The deviation without a tenth at each end; failing that the plain one; failing that 1."""
    cut = math.ceil(0.1 * len(column))
    for values in (np.sort(column)[cut : len(column) - cut], column):
        if len(values) > 1 and np.ptp(values) > 0:
            return float(np.std(values, ddof=1))
    return 1.0


@dataclass(frozen=True)
class _Smoother:
    """The rows of non-zero weight, and the settings that turn them into local fits."""

    x: Floats  # (n, p)
    z: Floats  # (n, q): the covariates
    w: Floats  # (n,)
    rounded_at: Floats  # (p,)
    geometry: Geometry
    units: Floats  # (p,): what distances are measured in; the bandwidth, if there is one
    span: float | None
    degree: int
    kernel: Kernel

    @cached_property
    def points(self) -> Floats:
        """``(n, p + q)``: the rows as queries, which have their covariates after x."""
        return np.hstack([self.x, self.z])

    @cached_property
    def terms(self) -> list[Term]:
        return terms_of(self.x.shape[1], self.degree, self.z.shape[1])

    def derivatives(self, order: int | str) -> list[Term]:
        """Along each predictor; or the value and those along each covariate."""
        if isinstance(order, str):
            return self.terms[: 1 + self.z.shape[1]]
        return [(j,) * order for j in range(self.x.shape[1] if order else 1)]

    def variables(self, points: Floats, point: Floats) -> tuple[Floats, Floats]:
        """Some points ``(k, p + q)`` and a query, in the variables of its polynomial."""
        p = self.x.shape[1]
        x, own = self.geometry.view(points[:, :p], point[:p])
        return np.hstack([x, points[:, p:]]), np.append(own, point[p:])

    def build_design(self, points: Floats, weights: Floats, point: Floats) -> LocalDesign:
        """For some points ``(k, p + q)`` of positive weights ``(k,)``, and a query."""
        p = self.x.shape[1]
        x, query = self.variables(points, point)
        terms = self.terms
        transect = None
        if p == 2 and self.degree:
            transect = detect_transect(self.geometry, points[:, :p], weights, point[:p], self.units)
        if transect is not None:
            terms = [term for term in terms if transect.minor_axis not in term]
            query[:p] += transect.query_shift
        return LocalDesign(x, query, terms, transect)

    @cached_property
    def ties(self) -> tuple[Floats, NDArray[np.intp]]:
        """The distinct points ``(k, p + q)``, and each row's place among them ``(n,)``."""
        distinct, place = np.unique(self.points, axis=0, return_inverse=True)
        return distinct, place.ravel()

    @cached_property
    def zero(self) -> Floats:
        """``(p,)``: what x was rounded against. Values that crowd their floats are exact."""
        extent, grain = np.ptp(self.x, axis=0), _EPS * np.abs(self.x).min(axis=0)
        return np.where((extent > 2 * grain) & (extent < 128 * len(self.x) * grain), self.x[0], 0)

    def radius(self, distances: Floats) -> float:
        if self.span is None:
            return 1.0
        if self.span > 1:
            return math.sqrt(self.span) * distances.max()
        neighbours = max(math.floor(len(distances) * self.span + 1e-5), 1)
        return np.partition(distances, neighbours - 1)[neighbours - 1]

    def window(self, point: Floats, robustness: Floats) -> Floats:
        """Each row's weight in the fit at a point, ``(n,)``; all zero for an empty window."""
        point = point[: self.x.shape[1]]
        distances = self.geometry.distances(self.x, point, self.units)
        radius = self.radius(distances)
        size = np.abs(point - self.zero) + self.rounded_at
        rounding = 8 * _EPS * max((size / self.units).max(), radius)
        rounding = min(rounding, radius / 1024) if radius > rounding else rounding
        at_radius = np.abs(distances - radius) <= rounding
        if self.span is not None and not np.any((distances < radius) & ~at_radius):
            u, closeness = np.ones_like(distances), at_radius.astype(np.float64)
        else:
            u = np.where(at_radius, 1.0, distances / radius)
            closeness = kernel_weights(self.kernel, u)
        for weights in (closeness * self.w * robustness, closeness * self.w):
            if np.any(weights[u <= _GAUSSIAN_REACH] > 0):
                return weights
        return np.zeros_like(distances)

    def operator(self, point: Floats, robustness: Floats, order: int | str = 0) -> Floats:
        """`polynomial_operator` for a point's window, ``(derivatives, n)``; NaN without one."""
        derivatives = self.derivatives(order)
        shape = (len(derivatives), len(self.x))
        if not (len(self.x) and np.isfinite(point).all()):
            return np.full(shape, np.nan)
        weights = self.window(point, robustness)
        # Ties are pooled, or rounding would leak their scatter into terms that light rows set.
        distinct, place = self.ties
        pooled = floats(np.bincount(place, weights))
        inside = pooled > 0
        if not inside.any():
            return np.full(shape, np.nan)
        operator = np.zeros((shape[0], len(distinct)))
        design = self.build_design(distinct[inside], pooled[inside], point)
        operator[:, inside] = polynomial_operator(
            design.x, pooled[inside], design.point, design.terms, derivatives
        )
        return operator[:, place] * (weights / np.where(inside, pooled, 1)[place])

    def compute_variances(self, point: Floats, robustness: Floats, order: int | str) -> Floats:
        """Return ``(derivatives,)``, over σ²; NaN for those that depend on a dropped term."""
        variances = self.operator(point, robustness, order) ** 2 @ (1 / self.w)
        if np.isnan(variances).all():
            return variances
        weights = self.window(point, robustness)
        inside = weights > 0
        design = self.build_design(self.points[inside], weights[inside], point)
        is_estimable = check_estimable(
            design.x, weights[inside], design.point, design.terms, self.derivatives(order)
        )
        if design.transect is not None:
            is_estimable &= design.transect.is_estimable[0 if isinstance(order, str) else order]
        return np.where(is_estimable, variances, np.nan)

    def residuals(self, y: Floats, robustness: Floats) -> Floats:
        """y minus its fit, ``(n,)``, with exact zeros for what is only rounding."""
        residuals = np.empty_like(y)
        for i, point in enumerate(self.points):
            (row,) = self.operator(point, robustness)
            residual = row @ (y[i] - y)
            rounding = 64 * _EPS * np.abs(row) @ np.abs(y)
            residuals[i] = 0.0 if abs(residual) <= rounding else residual
        return residuals

    def robustness(self, y: Floats, passes: int) -> Floats:
        """The robustness weights ``(n,)`` after so many reweightings."""
        robustness = np.ones_like(y)
        for _ in range(passes):
            sizes = np.abs(self.residuals(y, robustness))
            if np.median(sizes) == 0:
                break
            robustness = bisquare_weights(sizes / (6 * np.median(sizes)))
        return robustness


def smoother_of(
    x: ArrayLike,
    span: float | None,
    bandwidth: ArrayLike | None,
    degree: int,
    kernel: Kernel | None,
    weights: ArrayLike | None,
    normalize: bool,
    metric: str,
    period: Any,
    covariates: ArrayLike | None,
) -> tuple[_Smoother, NDArray[np.bool_]]:
    """The smoother with its defaults filled in, and which of the caller's rows it holds."""
    if span is not None and bandwidth is not None:
        raise ValueError("give span or bandwidth, not both")
    x = as_columns(x)
    w = weights_or_ones(weights, len(x))
    live = w != 0
    z = x[:, :0] if covariates is None else as_columns(covariates)
    units, geometry = np.ones(x.shape[1]), Geometry.of(x.shape[1], metric, period)
    if bandwidth is not None:
        units = units * floats(bandwidth)
    else:
        span = 0.75 if span is None else span
        if normalize and x.shape[1] > 1 and not geometry.spherical:
            units = np.array([_trimmed_deviation(column) for column in x[live].T])
            # A periodic predictor has the trimmed deviation of an even spread.
            units = np.where(np.isnan(geometry.periods), units, 0.8 * geometry.periods / 12**0.5)
    if kernel is None:
        kernel = "gaussian" if span is None else "tricube"
    rows = geometry.with_ties(x[live]), z[live], w[live], geometry.rounded_at(x[live])
    return _Smoother(*rows, geometry, units, span, degree, kernel), live


def read_queries(
    x: ArrayLike,
    query: ArrayLike | None,
    degree: int,
    order: int,
    covariates: ArrayLike | None,
    query_covariates: ArrayLike | None,
) -> tuple[Floats, tuple[int, ...]]:
    """The queries as ``(m, p + q)``, and the shape of the answer."""
    if not 0 <= order <= degree:
        raise ValueError(f"order must be from 0 to the degree, {degree}, not {order}")
    if covariates is not None and query is not None and query_covariates is None:
        raise ValueError("with covariates, a query needs query_covariates")
    x = floats(x)
    query = x if query is None else floats(query)
    if x.ndim > 1 and query.shape[-1:] != x.shape[1:]:
        raise ValueError(f"query must have shape (..., {x.shape[1]}), not {query.shape}")
    points = query.reshape(-1, math.prod(x.shape[1:]))
    if covariates is not None:
        q = as_columns(covariates).shape[1]
        z = floats(covariates if query_covariates is None else query_covariates).reshape(-1, q)
        points = np.hstack([points, np.broadcast_to(z, (len(points), q))])
    return points, query.shape if order or x.ndim == 1 else query.shape[:-1]


def loess(
    x: ArrayLike,
    y: ArrayLike,
    query: ArrayLike | None = None,
    *,
    span: float | None = None,
    bandwidth: ArrayLike | None = None,
    degree: int = 2,
    kernel: Kernel | None = None,
    weights: ArrayLike | None = None,
    robust_iters: int = 0,
    normalize: bool = True,
    order: int = 0,
    metric: str = "euclidean",
    period: Any = None,
    covariates: ArrayLike | None = None,
    query_covariates: ArrayLike | None = None,
) -> Floats:
    """The local polynomial's value at each query, or its derivative of the given order.

    The settings are those of `jaxreg.fit_loess`, for one series. ``query`` has any shape for an
    ``x`` of ``(n,)``, and is ``(..., p)`` for ``(n, p)``, where derivatives come with a last axis
    of p pure partials. An empty window gives NaN, as does the derivative of a dropped term. A
    span too small for the polynomial is not refused: it holds at least one neighbour. With
    ``covariates``, a query needs ``query_covariates``.

    Each query takes O(n) memory, and each robustness pass is a fit at every row.
    """
    smoother, live = smoother_of(
        x, span, bandwidth, degree, kernel, weights, normalize, metric, period, covariates
    )
    points, shape = read_queries(x, query, degree, order, covariates, query_covariates)
    y = floats(y)[live]
    if not len(y):
        return np.full(shape, np.nan)
    robustness = smoother.robustness(y, robust_iters)
    # A large offset in y would otherwise multiply the rounding in the operator.
    level = y[np.argmin(np.abs(y))]
    values = [smoother.operator(point, robustness, order) @ (y - level) for point in points]
    return np.reshape(values, shape) + (0.0 if order else level)


def loess_operator(
    x: ArrayLike,
    query: ArrayLike | None = None,
    *,
    span: float | None = None,
    bandwidth: ArrayLike | None = None,
    degree: int = 2,
    kernel: Kernel | None = None,
    weights: ArrayLike | None = None,
    normalize: bool = True,
    order: int = 0,
    metric: str = "euclidean",
    period: Any = None,
    covariates: ArrayLike | None = None,
    query_covariates: ArrayLike | None = None,
) -> Floats:
    """The smoother matrix L, such that ``L @ y`` is `loess` without robustness.

    Its shape is that of `loess` with a last axis of n: ``(m, n)`` for the values at m queries.
    """
    smoother, live = smoother_of(
        x, span, bandwidth, degree, kernel, weights, normalize, metric, period, covariates
    )
    points, shape = read_queries(x, query, degree, order, covariates, query_covariates)
    rows = [smoother.operator(point, np.ones_like(smoother.w), order) for point in points]
    operator = np.zeros((*shape, len(live)))
    operator[..., live] = np.reshape(rows, (*shape, len(smoother.x)))
    return operator


class LoessStatistics(NamedTuple):
    """What R calls residual.scale, df, enp, trace.hat and se.fit."""

    sigma: float
    df_resid: float
    enp: float
    trace_hat: float
    stderr: Floats


def _pseudovalues(smoother: _Smoother, y: Floats, robustness: Floats) -> Floats:
    """Stand-ins for y, ``(n,)``, whose plain residuals give the scale of a robust fit."""
    residuals = smoother.residuals(y, robustness)
    sizes = np.sqrt(smoother.w) * np.abs(residuals)
    correction = 1.0
    if np.median(sizes) > 0:
        v = sizes / (6 * np.median(sizes))
        correction = float(np.mean(np.sqrt(robustness) * (1 - 5 * v**2)))
    return y - residuals + robustness * residuals / correction


def _statistics(smoother: _Smoother, y: Floats, robustness: Floats | None) -> list[float]:
    """The numbers in `LoessStatistics`."""
    hat = np.vstack([smoother.operator(point, np.ones_like(y)) for point in smoother.points])
    to_residuals = np.eye(len(y)) - hat
    M = to_residuals @ to_residuals.T
    delta1, delta2 = np.trace(M), np.sum(M**2)
    z = y if robustness is None else _pseudovalues(smoother, y, robustness)
    sigma = np.sqrt(smoother.w @ (to_residuals @ (z - np.median(z))) ** 2 / delta1)
    return [float(each) for each in (sigma, delta1**2 / delta2, np.sum(hat**2), np.trace(hat))]


def loess_statistics(
    x: ArrayLike,
    y: ArrayLike,
    query: ArrayLike | None = None,
    *,
    span: float | None = None,
    bandwidth: ArrayLike | None = None,
    degree: int = 2,
    kernel: Kernel | None = None,
    weights: ArrayLike | None = None,
    robust_iters: int = 0,
    normalize: bool = True,
    order: int = 0,
    metric: str = "euclidean",
    period: Any = None,
    covariates: ArrayLike | None = None,
    query_covariates: ArrayLike | None = None,
) -> LoessStatistics:
    """The statistics of R's ``loess(statistics="exact")``; ``stderr`` has the shape of `loess`.

    A standard error is NaN where the fit depends on a term that its window dropped.
    This forms the ``(n, n)`` hat matrix, so it suits a few thousand rows at most.
    """
    smoother, live = smoother_of(
        x, span, bandwidth, degree, kernel, weights, normalize, metric, period, covariates
    )
    points, shape = read_queries(x, query, degree, order, covariates, query_covariates)
    y = floats(y)[live]
    if not len(y):
        return LoessStatistics(np.nan, np.nan, np.nan, np.nan, np.full(shape, np.nan))
    robustness = smoother.robustness(y, robust_iters)
    sigma, df, enp, trace = _statistics(smoother, y, robustness if robust_iters else None)
    variances = [smoother.compute_variances(point, robustness, order) for point in points]
    return LoessStatistics(sigma, df, enp, trace, sigma * np.sqrt(np.reshape(variances, shape)))


class LoessCoefficients(NamedTuple):
    """``(..., 1 + q)`` each, intercept first."""

    coefficients: Floats
    stderr: Floats


def loess_coefficients(
    x: ArrayLike,
    y: ArrayLike,
    query: ArrayLike | None = None,
    *,
    covariates: ArrayLike,
    span: float | None = None,
    bandwidth: ArrayLike | None = None,
    degree: int = 2,
    kernel: Kernel | None = None,
    weights: ArrayLike | None = None,
    robust_iters: int = 0,
    normalize: bool = True,
    metric: str = "euclidean",
    period: Any = None,
) -> LoessCoefficients:
    """Varying coefficients and their errors, with the σ of `loess_statistics`, and at its cost."""
    smoother, live = smoother_of(
        x, span, bandwidth, degree, kernel, weights, normalize, metric, period, covariates
    )
    q, y = smoother.z.shape[1], floats(y)[live]
    points, shape = read_queries(x, query, degree, 0, covariates, np.zeros(q))
    robustness = smoother.robustness(y, robust_iters)
    sigma = _statistics(smoother, y, robustness if robust_iters else None)[0]
    rows = np.array([smoother.operator(point, robustness, "coefficients") for point in points])
    variances = [smoother.compute_variances(point, robustness, "coefficients") for point in points]
    found = rows @ y, sigma * np.sqrt(variances)
    return LoessCoefficients(*(each.reshape(*shape, 1 + q) for each in found))
