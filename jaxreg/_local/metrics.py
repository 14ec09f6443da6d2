"""How far apart two points are: on a plane, around a period, or over a sphere.

Neighbours are searched for by straight distances between coordinates. A metric says which image of
a row a query sees, how long the way to it is, and in which coordinates the local polynomial lies.
"""

import math
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._numerics.arrays import STATIC, by_precision, epsilon, nonzero_or_one, pytree, snapped

EARTH_RADIUS = 6371.0  # km


@pytree
class Metric:
    """Euclidean distance, from which the others differ in a few methods each."""

    laps: ClassVar[int] = 1  # how many times the rows hold each observation

    def dimension(self, coordinates: int) -> int:
        """How many variables a local polynomial has."""
        return coordinates

    def in_units(self, scale: Array, origin: Array) -> Self:
        """For coordinates (raw x − origin)·scale; (p,) each."""
        return self

    def image(self, x: Array, point: Array, axis: int) -> Array:
        """Where a point sees x, along one axis."""
        return x

    def compute_squared_distances(
        self, x: Sequence[Array], points: Sequence[Array], is_present: Array
    ) -> Array:
        """Return squared chords between coordinates that broadcast; inf where not `is_present`.

        XLA recomputes this expression in each kernel that uses it, and may contract a product and
        a sum into a fused multiply-add in only some of them. The selection between the two
        operations prevents that, so all kernels get identical bits and may compare them.
        """
        limit = jnp.finfo(x[0].dtype).max
        total = jnp.where(is_present, 0, jnp.inf).astype(x[0].dtype)
        for axis, (values, point) in enumerate(zip(x, points, strict=True)):
            square = (self.image(values, point, axis) - point) ** 2
            total = total + jnp.where(square < limit, square, limit)
        return total

    def gap_range(self, near: Array, far: Array, axis: int) -> tuple[Array, Array]:
        """Bounds on the gaps to images, from those on the gaps between coordinates."""
        return near, far

    def box(self, low: Array, high: Array) -> tuple[Array, Array]:
        """(p,) each: a box around the images of the rows in another."""
        return low, high

    def within_sight(self, gaps: Sequence[Array], values: Array, otherwise: Any) -> Array:
        """The values, where the gaps along each axis lead to a row's nearest image."""
        return values

    def length(self, chord: Array, unit: Any = 1) -> Array:
        """The distance between points a straight `chord` apart, both in some unit."""
        return chord

    def chord(self, length: Array) -> Array:
        """The inverse of `length`, rounded up."""
        return length

    def chart(self, x: Array, point: Array) -> tuple[Array, Array]:
        """Rows (p, n) and a point (p,), in the variables of that point's polynomial."""
        return x, point

    def tied_to(self, centre: Array, x: Array, radius: Array) -> Array:
        """Rows (dimension, n) of a chart, less any spread about a centre that the chart made up."""
        return x

    def get_rounding_error(self) -> Any:
        """Return the rounding error that the metric's own coordinates add to a chart's."""
        return 0.0


@pytree
class Cyclic(Metric):
    """Some predictors repeat. A query sees the half period before it and the half after."""

    periods: Array  # (p,), with 1 for the predictors that have none
    axes: tuple[int, ...] = field(metadata=STATIC)  # those that have one

    def in_units(self, scale: Array, origin: Array) -> Self:
        return replace(self, periods=self.periods * scale)

    def sight(self, axis: int) -> tuple[Array, Array]:
        """The range of gaps. A row that is opposite, but for rounding, lies before the query."""
        period = lax.stop_gradient(self.periods[axis])
        rounding = by_precision(period, single=1e-6, double=1e-10)
        return period * (-0.5 - rounding), period * (0.5 - rounding)

    def within_sight(self, gaps: Sequence[Array], values: Array, otherwise: Any) -> Array:
        for axis in self.axes:
            before, after = self.sight(axis)
            values = jnp.where((gaps[axis] >= before) & (gaps[axis] < after), values, otherwise)
        return values


@pytree
class Periodic(Cyclic):
    """Rows and queries lie between 0 and the period."""

    def image(self, x: Array, point: Array, axis: int) -> Array:
        if axis not in self.axes:
            return x
        period, (before, after) = self.periods[axis], self.sight(axis)
        return jnp.where(
            x - point >= after, x - period, jnp.where(x - point < before, x + period, x)
        )

    def gap_range(self, near: Array, far: Array, axis: int) -> tuple[Array, Array]:
        if axis not in self.axes:
            return near, far
        period = lax.stop_gradient(self.periods[axis])
        rounding = 4 * epsilon(period) * period
        around = jnp.maximum(jnp.minimum(near, period - far) - rounding, 0)
        farthest = jnp.minimum(jnp.minimum(far, period - near), -self.sight(axis)[0]) + rounding
        # An empty box stays infinitely far.
        return jnp.where(near < jnp.inf, around, near), jnp.where(near < jnp.inf, farthest, far)

    def box(self, low: Array, high: Array) -> tuple[Array, Array]:
        periods = lax.stop_gradient(self.periods)
        room = jnp.where(np.isin(np.arange(len(low)), self.axes), periods, 0)
        return low - room, high + room

    def chart(self, x: Array, point: Array) -> tuple[Array, Array]:
        return jnp.stack([self.image(x[j], point[j], j) for j in range(len(x))]), point


@pytree
class Unrolled(Cyclic):
    """One periodic predictor, whose rows are laid out twice so that every window is a run."""

    laps: ClassVar[int] = 2


# asin(s) / s as a series in s², which reaches double precision up to s = 1/2.
_ARCSINE_SERIES = [math.comb(2 * k, k) / 4**k / (2 * k + 1) for k in range(24)]


def _arcsine(s: Array) -> Array:
    """For s ≥ 0, with all that rounds to 1 counted as 1. XLA's own is not vectorised on a CPU."""
    small, opposite = s <= 0.5, s >= 1 - 8 * epsilon(s)
    # asin(s) = π/2 − 2·asin(√((1 − s) / 2))
    reduced = jnp.where(small, s, jnp.sqrt(jnp.where(small | opposite, 1, 1 - s) / 2))
    series: Any = 0
    for coefficient in _ARCSINE_SERIES[int(by_precision(s, single=10, double=23)) :: -1]:
        series = series * reduced**2 + coefficient
    angle = reduced * series
    return jnp.where(small, angle, math.pi / 2 - jnp.where(opposite, 0, 2 * angle))


@pytree
class Sphere(Metric):
    """Rows and queries are points in space. A polynomial lies on its query's tangent plane."""

    radius: Array  # ()
    centre: Array  # (3,)

    def dimension(self, coordinates: int) -> int:
        return 2

    def in_units(self, scale: Array, origin: Array) -> Self:
        return replace(self, radius=self.radius * scale[0], centre=(self.centre - origin) * scale)

    def length(self, chord: Array, unit: Any = 1) -> Array:
        diameter = 2 * self.radius / unit
        return diameter * _arcsine(chord * (1 / diameter))

    def chord(self, length: Array) -> Array:
        diameter = 2 * lax.stop_gradient(self.radius)
        angle = length / diameter
        chord = diameter * jnp.sin(jnp.minimum(angle, math.pi / 2))
        return chord * (1 + 16 * epsilon(chord))

    def tangents(self, points: Array) -> Array:
        """(2, 3, ...): east and north at points (3, ...). A pole has those of longitude 0."""
        x, y, z = ((points[j] - self.centre[j]) / self.radius for j in range(3))
        at_pole = x**2 + y**2 == 0
        inverse = lax.rsqrt(nonzero_or_one(x**2 + y**2))
        east = jnp.stack(
            [-y * inverse * ~at_pole, jnp.where(at_pole, 1, x * inverse), -y * z * at_pole]
        )
        return jnp.stack([east, jnp.cross(jnp.stack([x, y, z]), east, axis=0)])

    def chart(self, x: Array, point: Array) -> tuple[Array, Array]:
        tangents = self.tangents(point)
        flat = sum(tangents[:, j, None] * (x[j] - point[j]) for j in range(3))
        return flat, jnp.zeros_like(point[:2])  # type: ignore[return-value]

    def tied_to(self, centre: Array, x: Array, radius: Array) -> Array:
        # Sites on the query's meridian lie east and west of it by their rounding.
        return snapped(x, centre[:, None], jnp.minimum(self.get_rounding_error(), radius / 256))

    def get_rounding_error(self) -> Array:
        return 8 * epsilon(self.radius) * self.radius
