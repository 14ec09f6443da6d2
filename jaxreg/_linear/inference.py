"""The Gaussian likelihood's view of an estimate: covariance, tests and intervals.

All is in the solvers' units, except the log-likelihood.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._linear.estimate import Estimate, Meat
from jaxreg._numerics import distributions
from jaxreg._numerics.arrays import (
    by_precision,
    dot,
    einsum,
    epsilon,
    nonzero_or_one,
    norm,
    safe_sqrt,
)
from jaxreg._numerics.dense import inverse
from jaxreg._optim.status import failed

_CANCELLATION = 32  # the rounding of a quadratic form, in epsilons of its absolute sum


def _shrinkage(fit: Estimate) -> Array:
    """(terms, terms): the share of the whitened Hessian that is the ridge's."""
    assert fit.ridge is not None
    rows = dot(fit.raw.matrix[1:], fit.root)
    return jnp.nan_to_num(fit.ridge) * dot(rows.T, rows)


def model_df(fit: Estimate) -> Array:
    """The trace of the hat matrix: the rank, less what a ridge shrinks away."""
    rank = fit.rank.astype(fit.rss.dtype)
    return rank if fit.ridge is None else rank - jnp.trace(_shrinkage(fit))


def residual_df(fit: Estimate) -> Array:
    return fit.row_count - model_df(fit) if fit.noise is None else fit.noise.df


def get_test_df(fit: Estimate) -> Array:
    """Return the degrees of freedom of tests and intervals: g − 1 with g clusters."""
    return residual_df(fit) if fit.meat is None or fit.meat.test_df is None else fit.meat.test_df


def _usable_df(fit: Estimate) -> Array:
    return jnp.where(residual_df(fit) > 0, residual_df(fit), 1)


def _sigma(fit: Estimate) -> Array:
    return safe_sqrt(fit.rss / _usable_df(fit)) if fit.noise is None else fit.noise.sigma


def _covariance(fit: Estimate, unit: Array, pairs: bool) -> tuple[Array, Array]:
    """c and s (series,) such that unit·(whitened coefficients) has the covariance s²·c.

    unit is (m, terms). c is (m, m, series) for all `pairs`, and else its diagonal (m, series).
    """
    other, out = ("n", "mns") if pairs else ("m", "ms")
    if fit.meat is None:
        meat = jnp.eye(len(fit.root), dtype=unit.dtype)
        meat = meat if fit.ridge is None else meat - _shrinkage(fit)
        return einsum(f"mi,sij,{other}j->{out}", unit, meat[None], unit), _sigma(fit)
    if fit.meat.stretch is not None:
        moved = einsum("mi,sij->smj", unit, fit.meat.stretch)
        return einsum(f"smi,sij,s{other}j->{out}", moved, fit.meat.total, moved), _sigma(fit)
    total = einsum(f"mi,sij,{other}j->{out}", unit, fit.meat.total, unit)
    along = dot(unit, fit.meat.rows.T)
    total = total + einsum(f"mk,{other}k,ks->{out}", along, along, fit.meat.residuals**2)
    return total, jnp.ones_like(fit.rss) if fit.noise is None else fit.noise.sigma


def _directions(fit: Estimate, rows: Array) -> tuple[Array, Array, Array]:
    """Of rows·root: the lengths (m, 1), the unit vectors, and where an error can be given."""
    whitened = dot(rows, fit.root)
    length = norm(whitened, axis=1)[:, None]
    unit = whitened / nonzero_or_one(length)
    known = jnp.max(jnp.abs(dot(rows, fit.null)), axis=1, keepdims=True) <= length
    if fit.meat is not None:
        # A row that the fit passes through says nothing of its own variance.
        leaning = jnp.abs(dot(unit, fit.meat.rows.T)) > by_precision(unit, single=1e-4, double=1e-9)
        known &= ~jnp.any(leaning & fit.meat.pinned[None], axis=1, keepdims=True)
        known &= ~fit.meat.unknown[None]
    return length, unit, known


def _get_rounding_floor(meat: Meat) -> Array:
    """Return (series, terms): a variance of each whitened coefficient that is only rounding."""
    variances = jnp.diagonal(meat.total, axis1=1, axis2=2)
    leakage = by_precision(variances, single=32, double=1e4) * epsilon(variances)
    floor = leakage**2 * variances.sum(axis=1, keepdims=True) + jnp.zeros_like(variances)
    return lax.stop_gradient(floor if meat.rounding is None else floor + meat.rounding)


def _is_rounding(fit: Estimate, unit: Array, variance: Array) -> Array:
    """Return (m, series): whether a `variance` of `_covariance` is zero but for its rounding."""
    if fit.meat is None:
        return jnp.zeros(variance.shape, bool)
    meat = lax.stop_gradient(fit.meat)
    deviations = safe_sqrt(jnp.diagonal(meat.total, axis1=1, axis2=2))
    subscripts = "mj,sj->ms"
    if meat.stretch is not None:
        unit = einsum("mi,sij->smj", unit, meat.stretch)
        subscripts = "smj,sj->ms"
    cancellation = _CANCELLATION * epsilon(unit) * einsum(subscripts, abs(unit), deviations) ** 2
    is_rounding = variance < cancellation + einsum(subscripts, unit**2, _get_rounding_floor(meat))
    return is_rounding if meat.test_df is None else is_rounding | (meat.test_df < 1)[None]


def _errors(fit: Estimate, length: Array, unit: Array) -> tuple[Array, Array]:
    """Return the standard errors (m, series), and where they are only rounding."""
    if fit.meat is None and fit.ridge is None:
        return length * _sigma(fit)[None], jnp.zeros((1, 1), bool)
    variance, size = _covariance(fit, unit, pairs=False)
    return length * (safe_sqrt(variance) * size[None]), _is_rounding(fit, unit, variance)


def has_rounding_stderr(fit: Estimate) -> Array:
    """Return (series,): whether some coefficient's standard error is NaN for being rounding."""
    length, unit, known = _directions(fit, fit.raw_rows())
    is_rounding = _errors(fit, length, unit)[1] & known & (length > 0)
    return is_rounding.any(axis=0) & ~failed(fit.status) & (residual_df(fit) > 0)


def _blank(values: Array, fit: Estimate, needs_df: bool = True) -> Array:
    return jnp.where(failed(fit.status) | (needs_df & (residual_df(fit) <= 0)), jnp.nan, values)


def fitted_errors(fit: Estimate, terms: Array, centred: Array) -> Array:
    """(m, series): the standard errors of terms·coef; NaN where the data cannot tell them."""
    length, unit, known = _directions(fit, terms)
    if fit.space is not None:
        known &= fit.space.unexplained(centred) <= length
    stderr, is_rounding = _errors(fit, length, unit)
    return _blank(jnp.where(known & ~is_rounding, stderr, jnp.nan), fit)


def reach(fit: Estimate, terms: Array, _: Array) -> Array:
    """(m, series): how far η follows a pull on its own row, which is xᵀ·H⁻¹·x."""
    whitened = dot(terms, fit.root)
    if fit.meat is None or fit.meat.bread is None:
        return jnp.sum(whitened**2, axis=1, keepdims=True) * jnp.ones_like(fit.rss)[None]
    moved = einsum("mi,sij->smj", whitened, fit.meat.stretch)
    return einsum("smi,sij,smj->ms", moved, fit.meat.bread, moved)


def noise(fit: Estimate) -> tuple[Array, Array]:
    """(series,) each: the degrees of freedom of tests, and the deviation of y at a weight of 1."""
    return _blank(get_test_df(fit), fit), _sigma(fit)


def correlation(fit: Estimate, intercept: bool) -> Array:
    """(terms, terms, series), of the raw coefficients."""
    unit = _directions(fit, fit.raw_rows()[int(not intercept) :])[1]
    covariance = _covariance(fit, unit, pairs=True)[0]
    spread = nonzero_or_one(safe_sqrt(jnp.diagonal(covariance).T))
    return _blank(covariance / spread[:, None] / spread[None], fit)


def _coefficient_table(fit: Estimate, first: int) -> dict[str, Array]:
    theta = fit.raw_theta()[first:]
    length, unit, known = _directions(fit, fit.raw_rows()[first:])
    if fit.space is not None:
        known &= fit.space.unexplained_terms()[first:] <= length
    stderr, is_rounding = _errors(fit, length, unit)
    known &= ~is_rounding
    table = {"stderr": stderr, "t": _ratio(theta, stderr), "theta": theta}
    return {name: jnp.where(known, values, jnp.nan) for name, values in table.items()}


class _FTest(NamedTuple):
    """The test that all slopes are zero. Each member is () or (series,)."""

    statistic: Array
    numerator_df: Array
    is_defined: Array


def _compute_wald_test(fit: Estimate, meat: Meat, effects: Array) -> _FTest:
    """Test the whitened columns after the constant, which span the estimable slopes."""
    is_tested = fit.root.any(axis=0).at[0].set(False)
    count = jnp.sum(is_tested, dtype=effects.dtype)
    covariance = meat.total + einsum("ki,kj,ks->sij", meat.rows, meat.rows, meat.residuals**2)
    identity = jnp.eye(len(is_tested), dtype=effects.dtype)
    covariance = jnp.where((is_tested[:, None] & is_tested[None])[None], covariance, identity[None])
    precision = jax.vmap(inverse)(covariance)
    effects = jnp.where(is_tested[None], effects, 0)
    statistic = einsum("si,sij,sj->s", effects, precision, effects) / nonzero_or_one(count)

    variances, precisions = (jnp.diagonal(a, axis1=1, axis2=2) for a in (covariance, precision))
    floor = _CANCELLATION * epsilon(effects) * variances + _get_rounding_floor(meat)
    is_singular = jnp.sum(jnp.where(is_tested[None], floor * precisions, 0), axis=1) > 1
    is_defined = precision.any(axis=(1, 2)) & ~is_singular & ~meat.pinned.any() & (count > 0)
    if meat.test_df is not None:
        is_defined &= count <= meat.test_df
    return _FTest(statistic, count, is_defined)


def _compute_f_test(fit: Estimate, intercept: bool) -> _FTest:
    if fit.meat is not None and fit.meat.effects is not None:
        return _compute_wald_test(fit, fit.meat, fit.meat.effects)
    slopes = model_df(fit) - intercept
    explained = jnp.maximum(fit.tss - fit.rss, 0) / nonzero_or_one(slopes)
    return _FTest(_ratio(explained, fit.rss / _usable_df(fit)), slopes, slopes > 0)


def statistics(fit: Estimate, intercept: bool, local: bool) -> dict[str, Any]:
    """The members of a summary, each with the series as its last axis."""
    n, df = nonzero_or_one(fit.row_count), _usable_df(fit)
    unexplained = _ratio(fit.rss, fit.tss)
    f_test = _compute_f_test(fit, intercept)
    log_variance = jnp.where(fit.rss > 0, jnp.log(nonzero_or_one(fit.rss) / n), -jnp.inf)
    log_variance += fit.raw.scaling.y.astype(n.dtype) * math.log(4)
    log_likelihood = (fit.log_weight_sum - n * (math.log(2 * math.pi) + 1 + log_variance)) / 2
    parameters = model_df(fit) + 1
    table = _coefficient_table(fit, int(not intercept))
    # t² is an F too, and one quadrature compiles sooner than two.
    known = ~jnp.isnan(table["t"])
    ratios = jnp.vstack([jnp.where(known, table["t"], 1) ** 2, f_test.statistic])
    tested = jnp.ones_like(ratios).at[-1].set(nonzero_or_one(f_test.numerator_df))
    test_df = get_test_df(fit)
    tails = distributions.f_tail(ratios, tested, jnp.where(test_df > 0, test_df, 1))
    with_df = table | {
        "p": jnp.where(known, tails[:-1], jnp.nan),
        "sigma": _sigma(fit),
        "adj_r2": 1 - unexplained * (n - intercept) / df,
        "f": jnp.where(f_test.is_defined, f_test.statistic, jnp.nan),
        "f_p": jnp.where(f_test.is_defined, tails[-1], jnp.nan),
    }
    without_df = {
        "count": fit.row_count,
        "sigma_mle": safe_sqrt(fit.rss / n),
        "df_resid": residual_df(fit),
        "r2": 1 - unexplained,
        "log_likelihood": log_likelihood,
        "aic": 2 * parameters - 2 * log_likelihood,
        "bic": jnp.log(n) * parameters - 2 * log_likelihood,
    }
    with_df["dispersion"] = _sigma(fit) ** 2
    without_df |= {"deviance": fit.rss, "null_deviance": fit.tss, "df_test": test_df}
    members = {name: _blank(value, fit) for name, value in with_df.items()}
    members |= {name: _blank(value, fit, needs_df=False) for name, value in without_df.items()}
    if fit.space is None:  # a wide fit's would be larger than its data, so it waits to be asked for
        members["correlation"] = correlation(fit, intercept)
    if fit.measures is not None:
        own = fit.measures._asdict().items()
        members |= {k: _blank(a, fit, needs_df=k == "dispersion") for k, a in own if k != "tally"}
    if local:  # kernel weights are not precisions, so they define no likelihood
        for name in ("adj_r2", "f", "f_p", "sigma_mle", "log_likelihood", "aic", "bic"):
            members[name] = jnp.full_like(members[name], jnp.nan)
    return members


def _ratio(a: Array, b: Array) -> Array:
    """a / b, whose gradient stays finite where b is zero."""
    at_zero = jnp.where(a == 0, jnp.nan, jnp.where(a > 0, jnp.inf, -jnp.inf))
    return jnp.where(b == 0, at_zero, a / nonzero_or_one(b))
