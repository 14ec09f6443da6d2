"""Intervals in the caller's units and shape."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxreg._frontend import report
from jaxreg._frontend.placement import AnyArray, Placement, namespace
from jaxreg._frontend.scaling import Scaled
from jaxreg._numerics.distributions import normal_quantile, t_quantile
from jaxreg._numerics.programs import program

normal_quantiles = program()(normal_quantile)


@program()
def _t_quantiles(level: AnyArray, df: AnyArray) -> AnyArray:
    return jnp.where(df > 0, t_quantile(level, jnp.where(df > 0, df, 1)), jnp.nan)


def quantiles(level: AnyArray, df: AnyArray, place: Placement) -> AnyArray:
    """Student's two-sided t for degrees of freedom of any shape; NaN where there are none."""
    return place.deliver(_t_quantiles(place.number(level), df.reshape(-1))).reshape(df.shape)


def around(centre: AnyArray, error: AnyArray, quantile: AnyArray) -> tuple[AnyArray, AnyArray]:
    """centre ± quantile·error. What is NaN stays so, and adds nothing to a gradient."""
    xp = namespace(centre, error, quantile)
    known = ~(xp.isnan(error) | xp.isnan(quantile))
    margin = xp.where(known, xp.where(known, error, 0) * xp.where(known, quantile, 0), np.nan)
    return centre - margin, centre + margin


def interval(
    value: Scaled,
    stderr: Scaled,
    quantile: AnyArray,
    sigma: Scaled | None,
    weights: AnyArray | None,
    shaped: Callable[[AnyArray], AnyArray],
) -> tuple[AnyArray, AnyArray]:
    """value ± quantile·stderr, widened by the noise `sigma` of new points with these `weights`.

    `shaped` gives a value the caller's shape, which ends in the quantile's.
    """
    noise = {} if sigma is None else {"sigma": sigma}
    centre, error, *deviation = report.restore(predict=value, stderr=stderr, **noise)
    centre, error = shaped(centre), shaped(error)
    if weights is None:
        return around(centre, error, quantile)
    xp, weighted = namespace(centre), weights > 0
    precision = namespace(weights).sqrt(namespace(weights).where(weighted, weights, 1.0))
    known = ~xp.isnan(error) & (weights >= 0)
    spread = xp.where(known, deviation[0].reshape(quantile.shape), 1) / precision.astype(
        error.dtype
    )
    error = xp.where(known, xp.hypot(xp.where(known, error, 0), spread), np.nan)
    lower, upper = around(centre, error, quantile)
    unbounded = ~weighted & ~xp.isnan(lower)
    return xp.where(unbounded, -np.inf, lower), xp.where(unbounded, np.inf, upper)
