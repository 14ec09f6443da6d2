"""Which values of a local polynomial its window determines, when terms were dropped."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._local.basis import Polynomial
from jaxreg._local.sample import Group
from jaxreg._numerics.arrays import dot


class NullSpace(NamedTuple):
    """The polynomials that vanish on one window's rows."""

    basis: Polynomial
    root: Array  # (terms, terms): see `Orthonormal.root`
    null: Array  # (terms, terms): see `Orthonormal.rest`

    def is_estimable(self, points: Array, order: Any, tolerance: Array, group: Group) -> Array:
        """Return (parts,): whether each part of a derivative is free of the dropped terms.

        As in a linear fit, it is if the null polynomials, in units of the rank tolerance, are no
        larger there than the orthonormal ones.

        Args:
            points: (parts, variables): where each part is taken.
            order: of the derivative; it may be traced.
            tolerance: (): the rounding error of the query's predictors.
        """
        centre = self.basis.centre
        predictor_count = self.basis.monomials.predictors
        covariate_errors = group.covariates.get_rounding_error(centre[predictor_count:])
        errors = jnp.append(jnp.full(predictor_count, tolerance), covariate_errors)
        # A variable that is constant in the window has a column of zeros, and so no tolerance.
        exponents = self.basis.exponents
        is_linear = (exponents == 1) & (exponents.sum(axis=1, keepdims=True) == 1)
        is_dropped = jnp.any(is_linear & (jnp.diagonal(self.root) == 0)[:, None], axis=0)
        is_at_centre = is_dropped[None] & (jnp.abs(points - centre[None]) <= errors[None])
        points = jnp.where(is_at_centre, centre[None], points)
        terms = lax.stop_gradient(self.basis.derivatives(points, order, group.basis_scale)[0])
        null_sizes = jnp.max(jnp.abs(dot(terms, self.null)), axis=1)
        is_small = null_sizes <= jnp.sum(jnp.abs(dot(terms, self.root)), axis=1)
        return is_small | ~self.null.any()
