"""Windows whose sites lie along one line or circle, which determine no term across it.

The rank rule keeps such terms where the line's curvature, or the sites' jitter, separates them
from the terms along it. Beside the line they then amplify the noise without bound.

The major axis is the predictor along which the sites spread, and the minor axis is the other.
A line or a circle, on a plane or a sphere, is minor = a + slope·major + curvature·chord², where
chord² is the squared distance from any fixed point. `detect` is the rule, and `may_be_transect`
is a necessary condition that needs only moments. Matrices have their two indices first.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._local.basis import Monomials
from jaxreg._local.metrics import Metric, Sphere
from jaxreg._numerics.arrays import dot, epsilon, nonzero_or_one
from jaxreg._numerics.loops import when
from jaxreg._numerics.orthonormal import get_rank_tolerance, gram

# Thickness, width and length are deviations: about the curve, across the sites, and along them.
_MAX_THICKNESS = 0.01  # over the length
_MAX_WIDTH = 0.25  # over the length; a wider arc spans both axes
_MAX_RESIDUAL = 0.05  # of any one site, over its distance along the curve
MIN_SITE_WEIGHT = 1e-6  # over the largest weight; lighter rows are not counted as sites
# Any two sites lie on a line, and the corners of a grid's cell lie on a circle.
_MIN_LINE_SITES = 3
_MIN_CIRCLE_SITES = 6


def is_applicable(monomials: Monomials) -> bool:
    """Return True for a polynomial in two predictors that has terms across a line."""
    return monomials.predictors == 2 and monomials.degree > 0


def get_cross_terms(monomials: Monomials, is_second_major: Array) -> Array:
    """Return a mask (terms, ...) of the terms that contain the minor axis."""
    shape = (-1,) + (1,) * is_second_major.ndim
    has_axis = np.array(monomials.exponents).T > 0
    return jnp.where(is_second_major[None], has_axis[0].reshape(shape), has_axis[1].reshape(shape))


class _Spread(NamedTuple):
    """The weighted means and covariances of the major axis, the minor axis and chord²."""

    is_second_major: Array  # (...)
    # Separate arrays of shape (...), which XLA fuses into one pass as it would not a matrix.
    means: list[Array]
    covariance: dict[tuple[int, int], Array]  # on and above the diagonal

    @classmethod
    def from_moments(cls, moments: Array, metric: Metric) -> _Spread:
        """`moments` (4, 4, ...) are the weighted products of 1, both predictors, and chord²."""
        moments = moments / nonzero_or_one(moments[:1, :1])
        means = moments[0, 1:]
        covariance = moments[1:, 1:] - means[:, None] * means[None]
        first = covariance[0, 0]
        second = covariance[1, 1]
        ratio: Any = 2
        if not isinstance(metric, Sphere):
            # Of exactly collinear predictors the first is kept, unless the line is very steep.
            is_collinear = covariance[0, 1] ** 2 >= (1 - 64 * epsilon(first)) * first * second
            ratio = jnp.where(is_collinear, 100, 2).astype(first.dtype)
        is_second_major = second > ratio * first
        swapped = 1, 0, 2

        def select(j: int, k: int) -> Array:
            return jnp.where(is_second_major, covariance[swapped[j], swapped[k]], covariance[j, k])

        return cls(
            is_second_major,
            [jnp.where(is_second_major, means[swapped[j]], means[j]) for j in range(3)],
            {(j, k): select(j, k) for j in range(3) for k in range(j, 3)},
        )

    @property
    def length(self) -> Array:
        return jnp.sqrt(jnp.abs(self.covariance[0, 0] + self.covariance[1, 1]))

    @property
    def squared_width(self) -> Array:
        """The determinant over the trace, which is about the smaller eigenvalue."""
        determinant = self.covariance[0, 0] * self.covariance[1, 1] - self.covariance[0, 1] ** 2
        return determinant / nonzero_or_one(self.length**2)

    def order_axes(self, first: Array, second: Array, squared_chord: Array) -> _Sites:
        return _Sites(
            major=jnp.where(self.is_second_major, second, first),
            minor=jnp.where(self.is_second_major, first, second),
            squared_chord=squared_chord,
        )

    def subtract_means(self, first: Array, second: Array, squared_chord: Array) -> _Sites:
        sites = self.order_axes(first, second, squared_chord)
        return _Sites._make(values - mean for values, mean in zip(sites, self.means, strict=True))

    def fit_curve(self, allow_curvature: Any, chord_noise: Any = 0.0) -> _Curve:
        """Regress the minor axis. `chord_noise` is the rounding error of chord²'s variance."""
        covariance = self.covariance
        major_variance = nonzero_or_one(covariance[0, 0])
        line_slope = covariance[0, 1] / major_variance
        chord_slope = covariance[0, 2] / major_variance
        chord_variance = jnp.abs(covariance[2, 2] - chord_slope * covariance[0, 2])
        chord_variance += chord_noise + 8 * epsilon(major_variance) * jnp.abs(covariance[2, 2])
        cross = covariance[1, 2] - chord_slope * covariance[0, 1]
        curvature = jnp.where(allow_curvature, cross / nonzero_or_one(chord_variance), 0)
        variance = covariance[1, 1] - line_slope * covariance[0, 1] - curvature * cross
        return _Curve(line_slope - curvature * chord_slope, curvature, variance)


class _Sites(NamedTuple):
    major: Array
    minor: Array
    squared_chord: Array


class _Curve(NamedTuple):
    slope: Array
    curvature: Array
    residual_variance: Array  # from the moments, so only to within eps of the minor variance

    def compute_residuals(self, sites: _Sites) -> Array:
        """Return the sites' signed distances from the curve, along the minor axis."""
        return sites.minor - self.slope * sites.major - self.curvature * sites.squared_chord

    def compute_distances(self, sites: _Sites) -> Array:
        return jnp.abs(self.compute_residuals(sites))


class Transect(NamedTuple):
    """The result of `detect` for one query."""

    dropped_terms: Array  # (terms,): all False unless the window is a transect
    is_estimable: Array  # (3,): for the value, and the first and second derivatives
    # (2,): on a sphere, where no axis comes first, the fit is taken at the curve's nearest point.
    # This moves the query's major coordinate there.
    query_shift: Array


def _count_sites(major: Array, is_site: Array) -> Array:
    """Return how many of 31 equal intervals of the major axis (n,) hold a site."""
    low = jnp.min(jnp.where(is_site, major, jnp.inf))
    high = jnp.max(jnp.where(is_site, major, -jnp.inf))
    intervals = jnp.where(is_site, (major - low) * (30.5 / nonzero_or_one(high - low)), 0)
    bits = is_site.astype(jnp.int32) << intervals.astype(jnp.int32)
    return lax.population_count(lax.reduce(bits, np.int32(0), lax.bitwise_or, (0,)))


def detect(
    x: Array,
    point: Array,
    weights: Array,
    rounding: Array,
    metric: Metric,
    monomials: Monomials,
) -> Transect:
    """Decide whether the terms across a line are dropped from one window.

    They are if the sites are thin about a curve and the query lies off it. On a sphere they
    also are if the query lies on it, provided that the width is curvature and not scatter.

    Args:
        x: (3, n): both predictors and chord², from a site and in the polynomial's unit.
        point: (3,): the query, likewise.
        weights: (n,), summing to 1.
        rounding: (): the rounding error of a coordinate, in that unit.
    """
    x = jnp.where(weights[None] > 0, x, 0)
    moments = gram(*lax.stop_gradient((jnp.vstack([jnp.ones_like(weights), x]), weights)))
    all_terms = np.ones(len(monomials.exponents), bool)
    is_candidate = may_be_transect(
        moments, lax.stop_gradient(point), 0.0, rounding, all_terms, metric, monomials
    )
    spread = _Spread.from_moments(moments, metric)
    return when(
        is_candidate,
        lambda: _apply_rule(x, point, weights, rounding, spread, metric, monomials),
        Transect(jnp.asarray(~all_terms), jnp.ones(3, bool), jnp.zeros_like(point[:2])),
    )


def _apply_rule(
    x: Array,
    point: Array,
    weights: Array,
    rounding: Array,
    spread: _Spread,
    metric: Metric,
    monomials: Monomials,
) -> Transect:
    query_offset = point - dot(x, weights)
    x, point, weights, rounding = lax.stop_gradient((x, point, weights, rounding))
    sites = spread.subtract_means(*x)
    is_site = weights > MIN_SITE_WEIGHT * jnp.max(weights)
    site_count = _count_sites(sites.major, is_site)
    curve = spread.fit_curve(allow_curvature=site_count >= _MIN_CIRCLE_SITES)

    length = spread.length
    rounding = jnp.minimum(rounding, length / 16) + get_rank_tolerance(length) * length
    distances = jnp.where(weights > 0, curve.compute_distances(sites), 0)
    thickness = jnp.sqrt(jnp.sum(weights * distances**2))
    # On a plane, the lightest site off a straight line determines the terms across it.
    is_checked = is_site if isinstance(metric, Sphere) else weights > 0
    max_distances = _MAX_RESIDUAL * (length + jnp.abs(sites.major)) + rounding
    is_transect = (
        (thickness < _MAX_THICKNESS * length + rounding)
        & (spread.squared_width <= (_MAX_WIDTH * length) ** 2)
        & ~jnp.any(is_checked & (distances > max_distances))
        & ((site_count >= _MIN_LINE_SITES) | (jnp.max(distances) <= rounding))
    )

    tolerance = 3 * jnp.max(jnp.where(is_site, distances, 0)) + rounding
    is_on_curve = curve.compute_distances(spread.subtract_means(*point)) <= tolerance
    is_bare_curve = (thickness <= rounding) | (64 * thickness**2 <= spread.squared_width)
    is_transect &= ~is_on_curve | (is_bare_curve & isinstance(metric, Sphere))

    # A derivative along the major axis is estimable only where the curve follows that axis.
    direction = curve.slope + 2 * curve.curvature * spread.order_axes(*point).major
    departures = jnp.stack([0 * length, direction * length, curve.curvature * length**2])
    is_estimable = is_on_curve & (lax.cummax(jnp.abs(departures)) <= tolerance)
    query_shift = jnp.zeros_like(point[:2])
    if isinstance(metric, Sphere):
        slope = spread.fit_curve(allow_curvature=False).slope
        factor = jnp.where(is_transect & ~is_on_curve, slope / (1 + slope**2), 0)
        curve = jax.tree.map(lambda a: jnp.where(is_transect, a, 0), curve)
        residual = curve.compute_residuals(spread.order_axes(*query_offset))
        is_major = np.array([False, True]) == spread.is_second_major
        query_shift = jnp.where(is_major, factor * residual, 0)
    return Transect(
        dropped_terms=get_cross_terms(monomials, spread.is_second_major) & is_transect,
        is_estimable=is_estimable | ~is_transect,
        query_shift=query_shift,
    )


def may_be_transect(
    moments: Array,
    point: Array,
    chord_noise: Any,
    rounding: Array,
    is_kept: Any,
    metric: Metric,
    monomials: Monomials,
) -> Array:
    """Return (...): True where `detect` might drop a term that `is_kept` (terms, ...).

    `moments` (4, 4, ...) are the weighted products of 1, both predictors and chord², and
    `point` (3, ...) has the queries' values of the last three.
    """
    spread = _Spread.from_moments(moments, metric)
    curve = spread.fit_curve(allow_curvature=True, chord_noise=chord_noise)
    length = spread.length
    variance_error = 64 * epsilon(length) * spread.covariance[1, 1]
    thickness = jnp.sqrt(jnp.maximum(curve.residual_variance - variance_error, 0))
    is_thin = thickness < 2 * _MAX_THICKNESS * length + jnp.minimum(rounding, length / 16)
    is_thin &= spread.squared_width <= (1.1 * _MAX_WIDTH * length) ** 2
    if not isinstance(metric, Sphere):
        is_thin &= curve.compute_distances(spread.subtract_means(*point)) > 2.5 * thickness
    return is_thin & jnp.any(is_kept & get_cross_terms(monomials, spread.is_second_major), axis=0)
