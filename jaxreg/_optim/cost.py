"""The one cost that defines every fit, and its derivatives by autodiff.

J(θ) = Σ w·loss(η, y) / total,    η = design·θ + offset
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._numerics.arrays import argmax, dot, epsilon, nonzero_or_one
from jaxreg._numerics.orthonormal import gram
from jaxreg._optim.losses import squared


class Problem(NamedTuple):
    """The arguments of J other than θ (terms,)."""

    design: Array  # (rows, terms)
    y: Array  # (rows,)
    weights: Array  # (rows,)
    total: Any = 1.0  # the data's Σ w for the mean, and 1 for the sum
    loss: Any = None  # a `Family`; `squared` if None
    offset: Array | None = None  # (rows,)
    kernel: Array | None = None  # (rows,): a local fit's factor of the weights, at most about 1
    # Two shortcuts that change no result: the true design is design·matrix, and many series
    # share the products (rows, terms²) of its columns.
    matrix: Array | None = None
    products: Array | None = None
    cancelled: Array | None = None  # (rows, terms): the sizes that were summed to make the design

    @property
    def counts(self) -> Array:
        """(rows,): how much of an observation each row is."""
        return jnp.where(self.weights != 0, 1 if self.kernel is None else self.kernel, 0 * self.y)

    @property
    def precisions(self) -> Array:
        """(rows,): the weights without the kernel; 1 on rows of no weight."""
        return nonzero_or_one(self.weights / nonzero_or_one(self.counts))

    def columns(self) -> Array:
        return self.design if self.matrix is None else dot(self.design, self.matrix)

    def moved(self, step: Array) -> Array:
        """(rows,): what a step in θ adds to η."""
        return dot(self.design, step if self.matrix is None else dot(self.matrix, step))

    def moments(self, values: Array) -> Array:
        """(terms,): Σ values·row."""
        sums = dot(values, self.design)
        return sums if self.matrix is None else dot(sums, self.matrix)

    def gram(self, values: Array) -> Array:
        """(terms, terms): Σ values·row·rowᵀ."""
        if self.products is not None:
            return dot(values, self.products).reshape(2 * self.design.shape[1:])
        sums = gram(self.design.T, values)
        return sums if self.matrix is None else dot(self.matrix.T, dot(sums, self.matrix))

    def gross(self) -> Problem:
        """With the sizes of the design's entries, whose sums bound the rounding of its own."""
        return self._replace(design=abs(self.design), matrix=jax.tree.map(abs, self.matrix))

    def with_products(self) -> Problem:
        products = self.design[:, None] * self.design[..., None]
        return self._replace(products=products.reshape(len(products), -1))

    def eta(self, theta: Array | None) -> Array:
        """(rows,); None stands for θ = 0, and spares the product."""
        eta = jnp.zeros_like(self.y) if theta is None else self.moved(theta)
        return eta if self.offset is None else eta + self.offset

    def losses(self, eta: Array) -> Array:
        return squared(eta, self.y) if self.loss is None else self.loss(eta, self.y)

    def weighted(self, values: Array) -> Array:
        """w·values / total. Other losses need not be finite on a row of no weight."""
        if self.loss is not None:
            values = jnp.where((self.weights != 0) | jnp.isfinite(values), values, 0)
        return self.weights * values / self.total

    def cost(self, theta: Array) -> Array:
        eta = self.eta(theta)
        if self.loss is not None:
            eta = jnp.where(self.weights != 0, eta, lax.stop_gradient(eta))
        return jnp.sum(self.weighted(self.losses(eta)))

    def slopes(self, eta: Array) -> tuple[Array, Array]:
        """(rows,) each: the loss's first and second derivatives by η."""
        slope = jax.grad(lambda eta: jnp.sum(self.losses(eta)))
        return jax.jvp(slope, (eta,), (jnp.ones_like(eta),))  # type: ignore[no-any-return]

    def expansion(self, theta: Array | None, tol: Any = 0.0) -> Expansion:
        # The chain rule through η is one product, where `jax.hessian` would store many.
        eta, eps = self.eta(theta), epsilon(self.y)
        values, (slope, curvature) = self.weighted(self.losses(eta)), self.slopes(eta)
        # What rounding η does to a slope. Near η = 0, y shows η's scale; past 1 it may not, since
        # a link may lie between them.
        size = jnp.abs(eta) if self.offset is None else jnp.abs(eta) + jnp.abs(self.offset)
        blur = jnp.abs(curvature) * (size + jnp.minimum(jnp.abs(self.y), 1))
        slack = self.weighted((tol + 8 * eps) * jnp.abs(slope) + 4 * eps * blur)
        allowed = self.gross().moments(jnp.abs(slack))
        if self.cancelled is not None:
            allowed += 8 * eps * dot(jnp.abs(self.weighted(slope)), self.cancelled)
        gradient, hessian = self.moments(self.weighted(slope)), self.gram(self.weighted(curvature))
        return Expansion(jnp.sum(values), gradient, hessian, jnp.sum(jnp.abs(values)), allowed)

    def tamed(self, theta: Array | None) -> tuple[Problem, Array]:
        """The problem and its η, where the heaviest row stands in for those of no weight.

        A loss that is not finite on those would otherwise put NaN into derivatives.
        """
        eta, heaviest = self.eta(theta), argmax(jnp.abs(self.weights))
        y, eta = (jnp.where(self.weights != 0, a, a[heaviest]) for a in (self.y, eta))
        return self._replace(y=y), eta

    def in_coordinates(self, matrix: Array, origin: Array | None = None) -> Problem:
        """The same cost as a function of u, where θ = origin + matrix·u."""
        offset = self.offset if origin is None else self.eta(origin)
        design = dot(self.columns(), matrix)
        return self._replace(design=design, offset=offset, matrix=None, products=None)

    def stretched(self, matrix: Array) -> Problem:
        """`in_coordinates`, for a matrix so large that the new design's rounding matters."""
        return self.in_coordinates(matrix)._replace(cancelled=dot(abs(self.columns()), abs(matrix)))

    def take(self, rows: Array) -> Problem:
        names = "design", "y", "weights", "offset", "kernel"
        own = jax.tree.map(lambda a: a[rows], {name: getattr(self, name) for name in names})
        return self._replace(**own, products=None)

    def penalised(self, ridge: Any, rows: Array) -> Problem:
        """For squared error: add ridge·‖rows·θ‖² to Σ w·r², as extra rows (k, terms)."""
        zeros = jnp.zeros(len(rows), self.y.dtype)
        return Problem(
            jnp.concatenate([self.design, rows]),
            jnp.concatenate([self.y, zeros]),
            jnp.concatenate([self.weights, zeros + ridge]),
            self.total,
        )


class Expansion(NamedTuple):
    """J to second order at some θ. Every member is a sum over rows."""

    value: Array
    gradient: Array  # (terms,)
    hessian: Array  # (terms, terms)
    gross_value: Array  # of the rows' absolute terms
    slack: Array  # (terms,): what rounding and a tolerance allow of the gradient

    def is_stationary(self) -> Array:
        """Whether the rows' slopes cancel."""
        return jnp.all(jnp.abs(self.gradient) <= self.slack)


def with_constant(columns: Array, intercept: bool = True) -> Array:
    """Put the intercept's column before (..., p). Without one it is zero, so shapes agree."""
    constant = jnp.full((*columns.shape[:-1], 1), float(intercept), columns.dtype)
    return jnp.concatenate([constant, columns], axis=-1)
