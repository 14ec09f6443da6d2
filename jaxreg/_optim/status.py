"""How a fit, or one query of it, ended."""

from enum import IntEnum

import jax.numpy as jnp
from jax import Array


class Status(IntEnum):
    """An integer code for each series or query. Compare with `==`."""

    OK = 0
    MAX_STEPS = 1
    DIVERGED = 2
    RANK_DEFICIENT = 3
    NO_DATA = 4
    INVALID = 5
    SEPARATED = 6


class FitWarning(UserWarning):
    """Some series or queries ended with a status other than `Status.OK`."""


def first_that_holds(*cases: tuple[Array, Status], otherwise: Array | int = 0) -> Array:
    status = jnp.asarray(otherwise, jnp.int32)
    for holds, code in reversed(cases):
        status = jnp.where(holds, int(code), status)
    return status


def failed(status: Array) -> Array:
    """Whether there is no number to give."""
    no_rows = (status == int(Status.NO_DATA)) | (status == int(Status.INVALID))
    return no_rows | (status == int(Status.DIVERGED))


def blank_failures(values: Array, status: Array) -> Array:
    """NaN where the status says so. The selection also keeps those entries out of gradients."""
    return jnp.where(failed(status), jnp.nan, values)
