"""Where rows lie as seen from a query: on a plane, around periods, or on the globe."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxreg.reference._rows import Floats

_EARTH_RADIUS = 6371.0


@dataclass(frozen=True)
class Geometry:
    periods: Floats  # (p,): NaN for a predictor that does not repeat
    spherical: bool

    @classmethod
    def of(cls, p: int, metric: str, period: Any) -> Geometry:
        if metric not in ("euclidean", "great_circle"):
            raise ValueError(f"metric must be 'euclidean' or 'great_circle', not {metric!r}")
        return cls(np.broadcast_to(np.array(period, float), p), metric == "great_circle")

    def with_ties(self, x: Floats) -> Floats:
        """x ``(n, p)``, with phases that differ only by its rounding made one."""
        x = x.copy()
        for column, period in zip(x.T, self.periods, strict=True):
            if not np.isnan(period) and len(x):
                grain = 2 * np.finfo(float).eps * max(np.abs(column).max(), period)
                phases = np.where(column % period < period - grain, column % period, 0)
                distinct = np.unique(phases)
                leading = distinct[np.diff(distinct, prepend=-np.inf) > grain]
                column[:] = leading[np.searchsorted(leading, phases, side="right") - 1]
        return x

    def view(self, x: Floats, point: Floats) -> tuple[Floats, Floats]:
        """Rows ``(n, p)`` and a point ``(p,)`` in the variables of that point's polynomial."""
        if self.spherical:
            east, north, _ = _east_north_up(x, point)
            return _EARTH_RADIUS * np.column_stack([east, north]), np.zeros(2)
        # A row that is half a period away counts as before the point.
        laps = np.floor((x - point) / self.periods + 0.5 + 1e-10)
        return x - np.nan_to_num(laps * self.periods), point

    def distances(self, x: Floats, point: Floats, units: Floats) -> Floats:
        """``(n,)``"""
        if self.spherical:
            east, north, up = _east_north_up(x, point)
            return _EARTH_RADIUS / units[0] * np.arctan2(np.hypot(east, north), up)
        return np.linalg.norm((self.view(x, point)[0] - point) / units, axis=1)

    def rounded_at(self, x: Floats) -> Floats:
        """``(p,)``: the size of numbers whose rounding is in a distance, besides the query's."""
        if self.spherical:
            return np.full(2, 3 * _EARTH_RADIUS)
        return np.nan_to_num(np.maximum(np.abs(x).max(axis=0, initial=0), self.periods))


class Transect(NamedTuple):
    """A window whose terms across a line are dropped."""

    minor_axis: int  # the predictor whose terms those are
    query_shift: Floats  # (2,): on the globe, to the nearest point of the line
    is_estimable: list[bool]  # for the value, and the first and second derivatives


def detect_transect(
    geometry: Geometry, x: Floats, weights: Floats, point: Floats, units: Floats
) -> Transect | None:
    """Return None unless the sites ``(n, 2)`` lie along a line or an arc, and the point beside it.

    On the globe, a point on the line counts too, if the sites' width is curvature and not scatter.
    """
    weights = weights / weights.sum()
    heaviest = weights.argmax()
    # The point is the last row.
    t = np.vstack(geometry.view(x, point)) / units
    rounding = 8 * np.finfo(float).eps * ((np.abs(point) + geometry.rounded_at(x)) / units).max()
    t -= t[heaviest]
    squared_chords = np.sum(t**2, axis=1)
    if geometry.spherical:
        heights = _EARTH_RADIUS / units[0] * np.append(_east_north_up(x, point)[2], 1)
        squared_chords += (heights - heights[heaviest]) ** 2
    variables = np.column_stack([t, squared_chords])
    variables -= weights @ variables[:-1]
    covariance = (variables[:-1, :2].T * weights) @ variables[:-1, :2]
    length = np.sqrt(np.trace(covariance))
    if length == 0:
        return None
    squared_width = np.linalg.det(covariance / length)
    first, second = np.diagonal(covariance)
    is_collinear = covariance[0, 1] ** 2 >= (1 - 64 * np.finfo(float).eps) * first * second
    major_axis = int(second > (100 if is_collinear and not geometry.spherical else 2) * first)
    major = variables[:, major_axis]
    minor = variables[:, 1 - major_axis]

    is_site = weights > 1e-6 * weights.max()
    positions = major[:-1][is_site] - major[:-1][is_site].min()
    site_count = len(np.unique(np.floor(30.5 * positions / (positions.max() or 1))))
    regressors = np.column_stack([major / length, variables[:, 2] / length**2 * (site_count >= 6)])
    root = np.sqrt(weights)
    coefficients = np.linalg.lstsq(regressors[:-1] * root[:, None], minor[:-1] * root, 1e-7)[0]
    residuals = minor - regressors @ coefficients
    distances = np.abs(residuals[:-1])
    thickness = np.sqrt(weights @ distances**2)
    rounding = min(rounding, length / 16) + 1e-10 * length
    is_outlier = distances > 0.05 * (length + np.abs(major[:-1])) + rounding
    if (
        thickness >= 0.01 * length + rounding
        or squared_width > (0.25 * length) ** 2
        or np.any(is_outlier & is_site if geometry.spherical else is_outlier)
        or (site_count < 3 and distances.max() > rounding)
    ):
        return None
    tolerance = 3 * distances[is_site].max() + rounding
    is_on_curve = abs(residuals[-1]) <= tolerance
    is_bare_curve = thickness <= rounding or 64 * thickness**2 <= squared_width
    if is_on_curve and not (geometry.spherical and is_bare_curve):
        return None
    query_shift = np.zeros(2)
    if geometry.spherical and not is_on_curve:
        slope = covariance[0, 1] / covariance[major_axis, major_axis]
        query_shift[major_axis] = slope / (1 + slope**2) * residuals[-1] * units[major_axis]
    direction = coefficients[0] + 2 * coefficients[1] * t[-1, major_axis] / length
    departures = np.maximum.accumulate(np.abs([0, direction, coefficients[1]]))
    return Transect(1 - major_axis, query_shift, list(is_on_curve & (departures <= tolerance)))


def _east_north_up(x: Floats, point: Floats) -> tuple[Floats, Floats, Floats]:
    """The rows' unit vectors in a point's own axes. A pole has those of longitude 0."""
    turn = np.radians(x[:, 0] - (point[0] if abs(point[1]) < 90 else 0))
    own, rise = np.radians(point[1]), np.radians(x[:, 1] - point[1])
    across = np.sin(np.radians(90 - np.abs(x[:, 1])))
    bend = 2 * across * np.sin(turn / 2) ** 2
    return (
        across * np.sin(turn),
        np.sin(rise) + bend * np.sin(own),
        np.cos(rise) - bend * np.cos(own),
    )
