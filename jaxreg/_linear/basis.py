"""Polynomials in Chebyshev terms, which stay well conditioned where raw powers do not."""

from collections.abc import Callable
from dataclasses import field
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import _jax
from jaxreg._numerics import extended, terms
from jaxreg._numerics.arrays import STATIC, pytree
from jaxreg._numerics.extended import Pair


def _chebyshev[Number: (Array, Pair)](
    one: Number, t: Number, step: Callable[[Number, Number], Number], degree: int
) -> Number:
    """T0 … T_degree along a new first axis; step(Tk, Tk−1) is 2·t·Tk − Tk−1."""

    def advance(last: tuple[Number, Number], _: None) -> tuple[tuple[Number, Number], Number]:
        return (last[1], step(last[1], last[0])), last[0]

    return _jax.scan(advance, (one, t), length=degree + 1)[1]


def _pair_chebyshev(one: Pair, times_t: Callable[[Pair], Pair], degree: int) -> Pair:
    def step(current: Pair, previous: Pair) -> Pair:
        return extended.add(times_t(current).times(2), previous.times(-1))

    return _chebyshev(one, times_t(one), step, degree)


def _take(pair: Pair, *index: object) -> Pair:
    return jax.tree.map(lambda part: part[index], pair)


@pytree
class Basis:
    """Products of Chebyshev polynomials in t = (x − centre)·stretch, less the constant.

    Without an intercept, the terms of one predictor are x·T0, x·T1, … instead.
    """

    centre: Array  # (p,)
    stretch: Array  # (p,)
    kept: Any  # (terms, 1), or for each series before they part: terms that are not kept are zero
    lead: Array  # (p,): raw x at the centre
    degree: int = field(metadata=STATIC)
    intercept: bool = field(metadata=STATIC)

    @property
    def exponents(self) -> np.ndarray:
        """(1 + terms, p): the powers of raw x that theta's entries belong to."""
        return np.array(terms.exponents(self.centre.shape[-1], self.degree))

    def _orders(self) -> np.ndarray:
        return self.exponents[1:] - (not self.intercept)

    def expand(self, x: Array) -> Array:
        """(n, p) → (n, terms)"""
        t = (x - self.centre) * self.stretch
        table = _chebyshev(jnp.ones_like(t), t, lambda a, b: 2 * t * a - b, self.degree)
        factors = [table[order, :, j] for j, order in enumerate(self._orders().T)]
        columns = reduce(jnp.multiply, factors).T
        if not self.intercept:
            columns *= (x - self.centre) + self.lead
        return jnp.where(self.kept.T, columns, 0)

    def expand_precisely(self, x: Array) -> Pair:
        distance = extended.two_sum(x, jnp.broadcast_to(-self.centre, x.shape))
        t = extended.multiply(distance, Pair.of(self.stretch))
        one = Pair.of(jnp.ones_like(x))
        table = _pair_chebyshev(one, lambda a: extended.multiply(a, t), self.degree)
        factors = [_take(table, order, ..., j) for j, order in enumerate(self._orders().T)]
        columns = Pair(*(part.T for part in reduce(extended.multiply, factors)))
        if not self.intercept:
            columns = extended.multiply(columns, Pair.of(x))
        return columns.times(self.kept.T.astype(x.dtype))

    def in_powers(self, offset: Pair) -> Pair:
        """(1 + terms, 1 + terms): column j has term j's coefficients in powers of x + offset."""
        centre = _take(extended.add(offset, Pair.of(self.centre)), ..., None)
        stretch = Pair.of(self.stretch[:, None])

        def times_t(coefficients: Pair) -> Pair:
            raised = Pair(*(jnp.pad(part[:, :-1], [(0, 0), (1, 0)]) for part in coefficients))
            moved = extended.add(raised, extended.multiply(coefficients, centre.times(-1)))
            return extended.multiply(moved, stretch)

        one = jnp.zeros((len(self.centre), self.degree + 1), self.centre.dtype).at[:, 0].set(1)
        table = _pair_chebyshev(Pair.of(one), times_t, self.degree)
        if self.intercept:
            factors = [_take(table, e[None], j, e[:, None]) for j, e in enumerate(self.exponents.T)]
            high, low = reduce(extended.multiply, factors)
        else:
            high, low = (jnp.pad(part[:-1, 0, :-1].T, [(1, 0), (1, 0)]) for part in table)
        # The powers in a term that is not kept might overflow.
        kept, identity = jnp.append(False, self.kept), jnp.eye(len(high), dtype=high.dtype)
        return Pair(jnp.where(kept, high, identity), jnp.where(kept, low, 0))
