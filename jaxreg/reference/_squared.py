"""Squared error: its costs, their derivatives, and the linear fit."""

import math

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.reference._rows import (
    Floats,
    Kernel,
    as_columns,
    centre,
    floats,
    kernel_weights,
    live_rows,
    weights_or_ones,
    with_ones,
)


def _quadratic(
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None,
    intercept: bool,
    ridge: float,
    reduction: str,
) -> tuple[Floats, Floats, Floats, Floats]:
    """A, y, w and λ such that the cost is (Σ w·(Aθ − y)² + Σ λ·θ²) / 2."""
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    A, y, w = live_rows(X, y, weights)
    penalty = np.full(A.shape[1], float(ridge))
    if intercept:
        A, penalty = with_ones(A), np.append(0.0, penalty)
    divisor = w.sum() if reduction == "mean" else 1.0
    return A, y, w / divisor, penalty / divisor


def squared_error(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    intercept: bool = True,
    ridge: float = 0.0,
    reduction: str = "mean",
) -> float:
    """(Σ w·r² + ridge·‖coef‖²) / (2·Σ w), or the same over 2 with ``reduction="sum"``."""
    A, y, w, penalty = _quadratic(X, y, weights, intercept, ridge, reduction)
    theta = floats(theta)
    return float(w @ (A @ theta - y) ** 2 + penalty @ theta**2) / 2


def squared_error_gradient(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    intercept: bool = True,
    ridge: float = 0.0,
    reduction: str = "mean",
) -> Floats:
    """The gradient of `squared_error`, ``(k,)`` for a ``theta`` of ``(k,)``."""
    A, y, w, penalty = _quadratic(X, y, weights, intercept, ridge, reduction)
    theta = floats(theta)
    return A.T @ (w * (A @ theta - y)) + penalty * theta


def squared_error_hessian(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    intercept: bool = True,
    ridge: float = 0.0,
    reduction: str = "mean",
) -> Floats:
    """The Hessian of `squared_error`, ``(k, k)``. It is the same at every ``theta``."""
    A, _, w, penalty = _quadratic(X, y, weights, intercept, ridge, reduction)
    return A.T @ (w[:, None] * A) + np.diag(penalty)


def gaussian_nll(
    theta: ArrayLike, sigma: float, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> float:
    """Minus the log-likelihood of normal errors of variance sigma² / w, constants included."""
    X, y, w = live_rows(X, y, weights)
    residuals = with_ones(X) @ floats(theta) - y
    variances = sigma**2 / w
    return float(np.sum(np.log(2 * np.pi * variances) + residuals**2 / variances)) / 2


def gaussian_nll_gradient(
    theta: ArrayLike, sigma: float, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Floats:
    """The gradient of `gaussian_nll` over the vector (theta..., sigma), ``(p + 2,)``."""
    X, y, w = live_rows(X, y, weights)
    A = with_ones(X)
    residuals = A @ floats(theta) - y
    by_theta = A.T @ (w * residuals) / sigma**2
    by_sigma = len(y) / sigma - w @ residuals**2 / sigma**3
    return np.append(by_theta, by_sigma)


def gaussian_nll_hessian(
    theta: ArrayLike, sigma: float, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Floats:
    """The Hessian of `gaussian_nll` over the vector (theta..., sigma), ``(p + 2, p + 2)``."""
    X, y, w = live_rows(X, y, weights)
    A = with_ones(X)
    residuals = A @ floats(theta) - y
    hessian = np.empty((A.shape[1] + 1, A.shape[1] + 1))
    hessian[:-1, :-1] = A.T @ (w[:, None] * A) / sigma**2
    hessian[:-1, -1] = hessian[-1, :-1] = -2 * A.T @ (w * residuals) / sigma**3
    hessian[-1, -1] = 3 * w @ residuals**2 / sigma**4 - len(y) / sigma**2
    return hessian


def _local_weights(x: ArrayLike, query: ArrayLike, bandwidth: ArrayLike, kernel: Kernel) -> Floats:
    u = np.linalg.norm((as_columns(x) - floats(query)) / floats(bandwidth), axis=1)
    return kernel_weights(kernel, u)


def local_squared_error(
    theta: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    query: ArrayLike,
    bandwidth: ArrayLike,
    *,
    kernel: Kernel = "gaussian",
    reduction: str = "mean",
) -> float:
    """`squared_error` of a line in raw x, with kernel weights around one point.

    ``query`` and ``bandwidth`` are numbers or ``(p,)``.
    """
    weights = _local_weights(x, query, bandwidth, kernel)
    return squared_error(theta, x, y, weights, reduction=reduction)


def local_squared_error_gradient(
    theta: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    query: ArrayLike,
    bandwidth: ArrayLike,
    *,
    kernel: Kernel = "gaussian",
    reduction: str = "mean",
) -> Floats:
    """The gradient of `local_squared_error` over ``theta``, ``(p + 1,)``."""
    weights = _local_weights(x, query, bandwidth, kernel)
    return squared_error_gradient(theta, x, y, weights, reduction=reduction)


def local_squared_error_hessian(
    theta: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    query: ArrayLike,
    bandwidth: ArrayLike,
    *,
    kernel: Kernel = "gaussian",
    reduction: str = "mean",
) -> Floats:
    """The Hessian of `local_squared_error` over ``theta``, ``(p + 1, p + 1)``."""
    weights = _local_weights(x, query, bandwidth, kernel)
    return squared_error_hessian(theta, x, y, weights, reduction=reduction)


def least_squares(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    intercept: bool = True,
    ridge: float = 0.0,
) -> Floats:
    """`fit_linear` for squared error."""
    X, y = as_columns(X), floats(y)
    w = weights_or_ones(weights, len(X))
    theta = np.empty((X.shape[1] + intercept, *y.shape[1:]))
    for series in np.ndindex(y.shape[1:]):
        rows = live_rows(X, y[:, *series], w if w.ndim == 1 else w[:, *series])
        theta[:, *series] = _fit_series(*rows, intercept, ridge) if rows[1].size else np.nan
    return theta


def _fit_series(X: Floats, y: Floats, w: Floats, intercept: bool, ridge: float) -> Floats:
    p = X.shape[1]
    centred_X, centred_y = (centre(X, w, X), centre(y, w, y)) if intercept else (X, y)
    design = np.vstack([np.sqrt(w)[:, None] * centred_X, math.sqrt(ridge) * np.eye(p)])
    target = np.append(np.sqrt(w) * centred_y, np.zeros(p))
    scale = np.linalg.norm(design, axis=0)
    scale[scale == 0] = 1.0
    coef = np.linalg.lstsq(design / scale, target)[0] / scale
    return np.append(np.average(y - X @ coef, weights=w), coef) if intercept else coef
