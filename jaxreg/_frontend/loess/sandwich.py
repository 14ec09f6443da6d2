"""HC errors for LOESS: each row's variance is estimated by its own squared residual.

The engines give Σ l² / w for precisions w, while a fit depends only on the product of w and the
robustness weights. So with ρ = w·r² / σ² for each row, w / ρ goes in as the precision and ρ
multiplies the robustness weight: the fit is the same, and σ²·Σ l² / w becomes Σ l²·r².
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxreg._frontend.loess.inference import Scatter
from jaxreg._frontend.loess.smoother import Smoother
from jaxreg._local.sample import LocalFits, Request, Sample
from jaxreg._numerics.arrays import epsilon, nonzero_or_one
from jaxreg._numerics.programs import program
from jaxreg._optim.selection import is_pinned
from jaxreg._optim.smooth import LEVERAGE_POWERS


@program("cov")
def _weights(sample: Sample, fits: LocalFits, found: Scatter, cov: str) -> tuple[Array, Array]:
    assert fits.leverage is not None
    used, prior = sample.weights > 0, nonzero_or_one(sample.weights)
    robust = 1 if sample.robust is None else sample.robust
    leverage = sample.weights * robust * fits.leverage
    residuals = jnp.where(used, sample.y - fits.value[:, 0], 0) / nonzero_or_one(found.sigma)
    # A row that the fit passes through shows nothing of its variance, and keeps the pooled one.
    pooled = is_pinned(leverage) | ~used
    ratios = prior * residuals**2 / jnp.where(pooled, 1, 1 - leverage) ** LEVERAGE_POWERS[cov]
    if cov == "HC1":
        ratios *= found.row_count / nonzero_or_one(found.delta1)
    ratios = jnp.where(pooled, 1, jnp.maximum(ratios, epsilon(ratios) ** 2))
    return sample.weights / ratios, robust * ratios


def weights(smoother: Smoother, found: Scatter, cov: str) -> tuple[Array, Array]:
    """(n, series) each: the prior and robustness weights that give the same fits these errors."""
    sample = replace(smoother.sample, solver=None)
    return _weights(sample, smoother.of(sample, Request(leverage=True)).at_rows(), found, cov)
