"""The terms of a local polynomial."""

import math
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._numerics import terms


class Monomials(NamedTuple):
    """Each monomial in the predictors, times 1 and times each covariate.

    The variables are the predictors, and then the covariates. A covariate's coefficient is
    therefore the fit's first derivative along it, and the intercept is the fit where all are 0.
    """

    predictors: int
    degree: int
    covariates: int = 0
    # If set, an answer has 2 + covariates parts: the value at the query, which gives residuals,
    # the intercept, and the derivative along each scaled covariate. If not, one for each predictor.
    coefficients: bool = False

    @property
    def exponents(self) -> terms.Exponents:
        """Each term's powers, in the order in which terms are kept."""
        factors = terms.exponents(self.covariates, 1)
        return tuple(x + z for x in terms.exponents(self.predictors, self.degree) for z in factors)

    def orders(self, order: int) -> np.ndarray:
        """(parts, variables): how often each part of an answer differentiates by each variable."""
        variables = self.predictors + self.covariates
        if self.coefficients:
            return np.array([self.exponents[0], *self.exponents[: 1 + self.covariates]])
        return order * np.eye(self.predictors, variables, dtype=int)

    def points(self, point: Array, zero: Array) -> list[Array]:
        """Where each part is taken, for a query (variables, ...) and the covariates' zero."""
        each = [point] * len(self.orders(1))
        if self.coefficients:
            # The intercept.
            each[1] = point.at[self.predictors :].set(jnp.expand_dims(zero, range(1, point.ndim)))
        return each

    def by_variable(self, predictors: Array, covariates: Any = 1) -> Array:
        """(..., variables), from (..., 1 or predictors) and one value or (covariates,)."""
        ones = jnp.ones((*predictors.shape[:-1], self.covariates), predictors.dtype)
        each = jnp.broadcast_to(predictors, (*predictors.shape[:-1], self.predictors))
        return jnp.concatenate([each, ones * covariates], axis=-1)


class Polynomial(NamedTuple):
    """Monomials in t = (variables − centre) / their units, the constant first."""

    centre: Array  # (variables,)
    unit: Array  # (): of the predictors
    monomials: Monomials
    spreads: Any = 1  # (covariates,): their units

    @property
    def exponents(self) -> np.ndarray:
        """(terms, variables)"""
        return np.array(self.monomials.exponents)

    @property
    def units(self) -> Array:
        return self.monomials.by_variable(self.unit[None], self.spreads)

    def columns(self, x: Array) -> Array:
        """(variables, n) → (terms, n). Only rows of no weight are far enough to be clipped."""
        t = jnp.clip((x - self.centre[:, None]) * (1 / self.units[:, None]), -128, 128)
        factors = ([t[j] ** int(k) for j, k in enumerate(row) if k] for row in self.exponents[1:])
        return jnp.stack([jnp.ones_like(t[0]), *(reduce(jnp.multiply, each) for each in factors)])

    def derivatives(self, point: Array, order: Any, scale: Array) -> tuple[Array, Array]:
        """(parts, terms) each: the terms' derivatives by x / scale, and the term that leads.

        The point is (variables,), or one for each part. At order 0, every part has the terms'
        values. The order may be traced.
        """
        exponents, t = (
            self.exponents,
            (jnp.atleast_2d(point) - self.centre[None]) / self.units[None],
        )
        highest = int(exponents.max())
        orders = np.stack([self.monomials.orders(k) for k in range(highest + 1)])[:, :, None]
        factors = np.vectorize(math.perm)(exponents, orders).prod(axis=-1).astype(t.dtype)
        lowered, values, taken = (
            jnp.asarray(a)[order] for a in (exponents - orders, factors, orders)
        )
        scale = self.monomials.by_variable(scale[: self.monomials.predictors])
        t, stretch = t[:, None], (scale / self.units)[None, None]
        for k in range(highest):
            values *= jnp.prod(jnp.where(lowered > k, t, 1), axis=-1)
            values *= jnp.prod(jnp.where(taken > k, stretch, 1), axis=-1)
        return values, jnp.all(lowered == 0, axis=-1)

    def in_raw_powers(self, origin: Array, scale: Array) -> Array:
        """(terms, terms): column j has term j's coefficients in powers of origin + x / scale."""
        own, of = self.exponents[:, None], self.exponents[None]
        ways = np.vectorize(math.comb)(of, own).astype(self.unit.dtype)
        centre, stretch = self.centre / scale + origin, scale / self.units
        return jnp.prod(ways * (-centre) ** np.maximum(of - own, 0) * stretch**of, axis=-1)
