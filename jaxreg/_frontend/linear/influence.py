"""How much each row moves a linear fit, by R's measures."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import pandas as pd

from jaxreg._frontend import scaling
from jaxreg._frontend.data import Schema
from jaxreg._frontend.linear.checksum import Checksum, ChecksumRows, compute_checksum
from jaxreg._frontend.linear.summary import LinearSummary
from jaxreg._frontend.placement import AnyArray, Placement, fetch, is_traced, namespace, padded
from jaxreg._frontend.tables import as_frame
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import STATIC, by_precision, nonzero_or_one, norm, pytree, safe_sqrt
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import Scaling
from jaxreg._optim.cost import Problem
from jaxreg._optim.likelihood import information, pearson_squares
from jaxreg._optim.losses import Likelihood
from jaxreg._optim.selection import is_pinned

MEMBERS = "leverage", "residuals", "standardized", "studentized", "cooks_distance"


@dataclass(frozen=True, eq=False)
class _RowLabels:
    index: Any  # compared by identity, as JAX cannot hash a pandas index


@pytree
class Influence:
    """Each member has y's shape. A row with a gap, or of no weight, is NaN in all."""

    leverage: Array  # the diagonal of the hat matrix
    residuals: Array  # y less the fitted value
    standardized: Array  # over its standard error; for a likelihood, the deviance residual
    studentized: Array  # the same, with sigma estimated without the row
    cooks_distance: Array
    _labels: _RowLabels = field(metadata=STATIC)
    _schema: Schema = field(metadata=STATIC)

    def to_frame(self) -> pd.DataFrame:
        """Indexed as the data were, or by row number; for several series, by series and row."""
        columns = {name: getattr(self, name) for name in MEMBERS}
        index = range(len(self.leverage)) if self._labels.index is None else self._labels.index
        return as_frame(index, "row", columns, self._schema)

    def __repr__(self) -> str:
        return f"Influence(shape={getattr(self.leverage, 'shape', None)}: {', '.join(MEMBERS)})"


class RowValues(NamedTuple):
    """What is known of each row."""

    y: AnyArray
    eta: AnyArray
    weights: AnyArray
    reach: AnyArray  # xᵀ·H⁻¹·x for the Hessian H; times the working weight, it is the leverage


class _RowSums(NamedTuple):
    """(series,) each. Norms are weighted, and in units of the fit's sigma."""

    leverage: Array
    residual_norm: Array
    response_norm: Array


@program()
def _measures(
    rows: RowValues, sigma: Array, df: Array, count: Array, loss: Likelihood | None
) -> list[Any]:
    """Return the members (n, series), then `_RowSums`. sigma, df and count are (1, series)."""
    used = (rows.weights > 0) & jnp.isfinite(rows.y + rows.eta)
    y, eta, weights, reach = (jnp.where(used, a, 1) for a in rows)
    residuals = y - (eta if loss is None else loss.mean(eta))
    curvature: Any = 1 if loss is None else information(loss, eta)
    leverage = jnp.minimum(weights * curvature * reach, 1)
    deviance = pearson = residuals / sigma * jnp.sqrt(weights)
    if loss is not None:
        deviance = jnp.sign(residuals) * safe_sqrt(weights * loss.score(eta, y)) / sigma
        pearson = (
            jnp.sign(residuals)
            * safe_sqrt(pearson_squares(Problem(eta, y, weights, loss=loss), eta))
            / sigma
        )
    # A row that the fit passes through has no residual to judge.
    judged = used & ~is_pinned(leverage)
    rest = jnp.where(judged, 1 - leverage, 1)
    standardized = deviance / jnp.sqrt(rest)
    studentized = jnp.sign(deviance) * safe_sqrt(deviance**2 + leverage * pearson**2 / rest)
    if loss is None or not loss.known_dispersion:
        others = jnp.sum(jnp.where(used, deviance**2, 0), axis=0, keepdims=True) - standardized**2
        studentized /= safe_sqrt(jnp.where(judged, others, 1) / jnp.where(df > 1, df - 1, jnp.nan))
    cooks = (pearson / rest) ** 2 * leverage / nonzero_or_one(count - df)
    return [
        *(jnp.where(used, a, jnp.nan) for a in (leverage, residuals)),
        *(jnp.where(judged, a, jnp.nan) for a in (standardized, studentized, cooks)),
        _RowSums(
            leverage=jnp.sum(jnp.where(used, leverage, 0), axis=0),
            residual_norm=norm(jnp.where(used, deviance, 0), axis=0),
            response_norm=norm(jnp.where(used, jnp.sqrt(weights) * y / sigma, 0), axis=0),
        ),
    ]


def _check_same_data(
    sums: _RowSums, summary: LinearSummary, sigma: np.ndarray, *, has_same_checksum: bool
) -> None:
    """Raise unless the rows reproduce the fit's deviance and the trace of its hat matrix.

    With the fit's checksum, only X or the offset can differ, and the tolerance allows for
    ill-conditioned columns. Without it, the rows must be the fit's in another order.
    """
    count = np.ravel(fetch(summary.count))
    df = np.ravel(fetch(summary.df_resid))
    precision = max(by_precision(a, single=1e-5, double=1e-9) for a in (df, sums.leverage))
    tolerance = 1e-3 if has_same_checksum else precision
    with np.errstate(all="ignore"):
        if summary._loss is None:
            expected = np.sqrt(df)
            rounding = precision * sums.response_norm  # all that an exact fit's residuals hold
        else:
            expected = np.sqrt(np.ravel(fetch(summary.deviance))) / sigma
            rounding = np.sqrt(precision * count) / sigma
        error = np.abs(sums.residual_norm - expected)
        differs = error > tolerance * expected + rounding * has_same_checksum
        # A leverage is meaningless where the fit has no standard errors.
        has_stderr = np.isfinite(fetch(summary.stderr)).reshape(-1, len(df)).any(axis=0)
        differs |= has_stderr & (np.abs(sums.leverage - (count - df)) > 0.01 + precision * count)
    if (differs & (sums.leverage > 0)).any():
        raise ValueError(
            "These rows do not reproduce the fit's residuals and leverages. Give influence the X, "
            "y, weights and offset of the fit, in its order."
        )


def of_rows(
    summary: LinearSummary,
    scale: Scaling,
    checksum: Checksum | None,
    rows: RowValues,
    index: Any,
    place: Placement,
) -> Influence:
    """From rows that broadcast to η's shape, with their pandas index if they have one."""
    schema, shape, xp = summary._schema, rows.eta.shape, namespace(*rows)
    series = math.prod(schema.series)
    y, eta, weights, reach = (
        xp.broadcast_to(a, shape).reshape(-1, series).astype(place.dtype) for a in rows
    )
    sigma = summary.sigma if summary._loss is None else summary.dispersion**0.5  # type: ignore[operator]
    sigma, df, count = (a.reshape(series) for a in (sigma, summary.df_resid, summary.count))
    if not is_traced(y, eta, weights, count):
        found = fetch(((weights > 0) & xp.isfinite(y + eta)).sum(axis=0))
        if (wrong := (found != fetch(count)) & (found > 0)).any():
            raise ValueError(
                f"The fit was made on {fetch(count)[wrong][0]:,.0f} rows, but these are "
                f"{found[wrong][0]:,}. Give influence the data of the fit."
            )
    length = max(tiles.capacity(len(y), series), 256) if place.host else len(y)
    reach = scaling.ldexp(reach, -scale.weights)
    rows = RowValues._make(padded(a, length) for a in (y, eta, weights, reach))
    members = _measures(rows, sigma[None], df[None], count[None], summary._loss)
    *members, sums = place.deliver(members)
    if checksum is not None and not is_traced(sums):
        is_used = (weights > 0) & xp.isfinite(y + eta)
        actual = compute_checksum(ChecksumRows(y, weights, is_used), place)
        _check_same_data(
            fetch(sums), summary, fetch(sigma), has_same_checksum=checksum.matches(actual)
        )
    leverage, residuals, standardized, studentized, cooks = (
        a[: len(y)].reshape(shape) for a in members
    )
    return Influence(
        leverage, residuals, standardized, studentized, cooks, _RowLabels(index), schema
    )
