"""Local likelihood with far rows that are saturated: y at an end of its range, and fitted so.

Such rows have no curvature, yet they dominate a basis that is orthonormal under the window's
weights. The other rows' curvature is then lost in rounding, and the fit looks separated. So the
search is repeated in a basis that is centred on, and orthonormal over, the unsaturated rows.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg import _jax
from jaxreg._numerics.arrays import argmax, by_precision
from jaxreg._numerics.loops import when
from jaxreg._numerics.orthonormal import combined, orthonormalising_root
from jaxreg._optim import likelihood
from jaxreg._optim.cost import Problem
from jaxreg._optim.objective import Minimum, Objective
from jaxreg._optim.status import Status

_MAX_SEARCHES = 3
_MIN_RANGE_RATIO = 16  # of all rows' range to the unsaturated rows', in some variable


class Preconditioner(NamedTuple):
    centre: Array  # (variables,): of the monomials
    root: Array  # (terms, terms): from the coordinates of the minimum to those monomials


class Solution(NamedTuple):
    minimum: Minimum
    preconditioner: Preconditioner


class _State(NamedTuple):
    best: Solution
    preconditioner: Preconditioner  # of the next search
    is_basis_row: Array  # (n,): the rows over which it is orthonormal
    search_count: Array
    should_continue: Array


class LocalLikelihood(NamedTuple):
    """One series in one window."""

    cost: Problem  # its design is not used
    variables: Array  # (variables, n)
    build_columns: Callable[[Array, Array], Array]  # (variables, centre) → (terms, n)
    degree: int
    rank_noise: Array

    def build_objective(self, preconditioner: Preconditioner) -> Objective:
        columns = self.build_columns(self.variables, preconditioner.centre)
        design = combined(columns, preconditioner.root).T
        return Objective(self.cost._replace(design=design), unused=~preconditioner.root.any(axis=0))

    def _build_preconditioner(self, is_basis_row: Array) -> Preconditioner:
        weights = jnp.where(is_basis_row, self.cost.weights, 0)
        centre = self.variables[:, argmax(weights)]
        columns = self.build_columns(self.variables, centre)
        total = jnp.maximum(jnp.sum(weights), jnp.finfo(weights.dtype).tiny)
        root = orthonormalising_root(columns, weights / total, self.rank_noise)
        return Preconditioner(centre, root * lax.rsqrt(total))

    def _compute_ranges(self, is_included: Array) -> Array:
        """Return (variables,): the ranges over the included rows (n,); -inf if there are none."""
        high = jnp.max(jnp.where(is_included[None], self.variables, -jnp.inf), axis=1)
        return high - jnp.min(jnp.where(is_included[None], self.variables, jnp.inf), axis=1)

    def _search_once(self, state: _State) -> _State:
        objective = self.build_objective(state.preconditioner)
        minimum = likelihood.search(objective, state.is_basis_row)
        has_converged = minimum.status == int(Status.OK)
        is_accepted = has_converged | (state.search_count == 0)
        solution = Solution(minimum, state.preconditioner)
        best = jax.tree.map(partial(jnp.where, is_accepted), solution, state.best)

        is_unsaturated = state.is_basis_row & ~likelihood.is_saturated(
            objective.rows, minimum.theta
        )
        # A search that converged has still lost digits, by the square of its terms' range ratio.
        max_ratio = by_precision(minimum.theta, single=30, double=3e4) ** (1 / max(self.degree, 1))
        ratio = jnp.where(has_converged, max(max_ratio, _MIN_RANGE_RATIO), _MIN_RANGE_RATIO)
        ranges = self._compute_ranges(is_unsaturated)
        is_far = self._compute_ranges(state.is_basis_row) > ratio.astype(ranges.dtype) * ranges
        should_retry = jnp.any(is_far & (ranges > 0)) & (state.search_count + 1 < _MAX_SEARCHES)
        following = when(
            should_retry, partial(self._build_preconditioner, is_unsaturated), state.preconditioner
        )
        # A term that only saturated rows determine is separated, in any basis.
        has_same_rank = jnp.all(following.root.any(axis=0) == ~objective.unused)
        return _State(
            best, following, is_unsaturated, state.search_count + 1, should_retry & has_same_rank
        )

    def search(self, preconditioner: Preconditioner) -> Solution:
        """Return the minimum, with no derivative, starting in the window's own basis."""
        fixed = self._replace(
            cost=lax.stop_gradient(self.cost), variables=lax.stop_gradient(self.variables)
        )
        zeros = jnp.zeros_like(preconditioner.root[0])
        initial = _State(
            best=Solution(Minimum(zeros, jnp.int32(0), zeros), preconditioner),
            preconditioner=preconditioner,
            is_basis_row=self.cost.weights != 0,
            search_count=jnp.int32(0),
            should_continue=jnp.bool_(True),
        )
        final: _State = _jax.while_loop(
            lambda state: state.should_continue, fixed._search_once, initial
        )
        return final.best
