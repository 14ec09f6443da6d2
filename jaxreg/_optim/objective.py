"""The cost as its solvers see it: passes over rows, and what a search gives back."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._numerics.arrays import STATIC, pytree
from jaxreg._optim.cost import Expansion, Problem


class Passes:
    """J as sums over rows, wherever those lie, with the rows of any ridge.

    The functions are of (problem, *given), and are compiled by their identity.
    """

    ridge: Problem | None
    unused: Any  # (terms,): coordinates that move nothing
    axes: tuple[str, ...] = ()  # of the mesh whose devices share the rows

    @property
    def loss(self) -> Any:
        raise NotImplementedError

    @property
    def row_count(self) -> int:
        raise NotImplementedError

    def sum_rows(self, function: Callable[..., Any], *given: Any) -> Any:
        raise NotImplementedError

    def each_row(self, function: Callable[..., Any], *given: Any) -> Any:
        """The function's arrays (rows,), for all of this device's rows."""
        raise NotImplementedError

    def take(self, rows: Array) -> Problem:
        raise NotImplementedError

    def only(self, chosen: Array) -> Self:
        """With no weight on rows that are not chosen (rows,)."""
        raise NotImplementedError

    def stretched(self, matrix: Array) -> Self:
        """As a function of u, where θ = matrix·u."""
        raise NotImplementedError

    def on(self, rows: Problem) -> Objective:
        """The same ridge and coordinates, on other rows."""
        return Objective(rows, self.ridge, self.axes, self.unused)

    def sum(self, function: Callable[..., Any], *given: Any) -> Any:
        total = self.sum_rows(function, *given)
        if self.ridge is None:
            return total
        return jax.tree.map(jnp.add, total, function(self.ridge, *given))

    def penalty(self) -> Array:
        """(terms, terms): the ridge's Hessian, and 1 for each unused coordinate."""
        ones = jnp.diag(self.unused)
        return ones if self.ridge is None else ones + self.ridge.gram(self.ridge.weights)

    def expansion(self, theta: Array | None = None, tol: Any = 0.0) -> Expansion:
        """`tol` is the share of the slopes' sizes that may be left at a stationary point."""
        total: Expansion = self.sum(Problem.expansion, theta, tol)
        if self.unused is None:
            return total
        return total._replace(hessian=total.hessian + jnp.diag(self.unused))


@pytree
class Objective(Passes):
    """J on rows that are on the device."""

    rows: Problem
    ridge: Problem | None = None
    axes: tuple[str, ...] = field(default=(), metadata=STATIC)
    unused: Any = None

    @property
    def loss(self) -> Any:
        return self.rows.loss

    @property
    def row_count(self) -> int:
        return len(self.rows.y)

    def across_devices(self, sums: Any) -> Any:
        return lax.psum(sums, self.axes) if self.axes else sums

    def sum_rows(self, function: Callable[..., Any], *given: Any) -> Any:
        return self.across_devices(function(self.rows, *given))

    def each_row(self, function: Callable[..., Any], *given: Any) -> Any:
        return function(self.rows, *given)

    def take(self, rows: Array) -> Problem:
        return self.rows.take(rows)

    def only(self, chosen: Array) -> Self:
        weights = jnp.where(chosen, self.rows.weights, 0)
        return replace(self, rows=self.rows._replace(weights=weights))

    def stretched(self, matrix: Array) -> Self:
        ridge = self.ridge and self.ridge.in_coordinates(matrix)
        return replace(self, rows=self.rows.stretched(matrix), ridge=ridge)

    def in_coordinates(self, matrix: Array, origin: Array | None = None) -> Objective:
        ridge = self.ridge and self.ridge.in_coordinates(matrix, origin)
        rows = self.rows.in_coordinates(matrix, origin)
        return replace(self, rows=rows, ridge=ridge, unused=~matrix.any(axis=0))


class Minimum(NamedTuple):
    """Where a search ended."""

    theta: Array  # (terms,)
    status: Array
    escape: Array  # (terms,): the way to the minimum, if that is at infinity


class Errors(NamedTuple):
    """θ's covariance is unit²·covariance."""

    covariance: Array  # (terms, terms)
    unit: Array
    bread: Array  # (terms, terms): the inverse of the expected Hessian
    known: Array  # whether the data can tell
