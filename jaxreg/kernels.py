"""LOESS kernels, as functions of u = distance / radius.

Each is 1 at u = 0. All but the Gaussian are zero for |u| > 1.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreg._local.profiles import NAMED

__all__ = ["biweight", "epanechnikov", "gaussian", "triangular", "tricube", "uniform"]


def _weight(name: str, u: ArrayLike) -> Array:
    return NAMED[name].weight(jnp.abs(jnp.asarray(u) * 1.0))


def tricube(u: ArrayLike) -> Array:
    """(1 − |u|³)³"""
    return _weight("tricube", u)


def epanechnikov(u: ArrayLike) -> Array:
    """1 − u²"""
    return _weight("epanechnikov", u)


def biweight(u: ArrayLike) -> Array:
    """(1 − u²)²"""
    return _weight("biweight", u)


def triangular(u: ArrayLike) -> Array:
    """1 − |u|"""
    return _weight("triangular", u)


def uniform(u: ArrayLike) -> Array:
    """1"""
    return _weight("uniform", u)


def gaussian(u: ArrayLike) -> Array:
    """exp(−u² / 2)"""
    return _weight("gaussian", u)
