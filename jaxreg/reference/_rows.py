"""Plain arrays, and their weights."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Kernel = str | Callable[[Floats], Floats]

_COMPACT_KERNELS: dict[str, Callable[[Floats], Floats]] = {
    "tricube": lambda u: (1 - u**3) ** 3,
    "epanechnikov": lambda u: 1 - u**2,
    "biweight": lambda u: (1 - u**2) ** 2,
    "triangular": lambda u: 1 - u,
    "uniform": np.ones_like,
}


def floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


def as_columns(X: ArrayLike) -> Floats:
    X = floats(X)
    return X[:, None] if X.ndim == 1 else X


def weights_or_ones(weights: ArrayLike | None, n: int) -> Floats:
    return np.ones(n) if weights is None else floats(weights)


def live_rows(
    X: ArrayLike, y: ArrayLike, weights: ArrayLike | None
) -> tuple[Floats, Floats, Floats]:
    """X as (n, p), y and the weights, without the rows of zero weight."""
    X = as_columns(X)
    w = weights_or_ones(weights, len(X))
    live = w != 0
    return X[live], floats(y)[live], w[live]


def with_ones(X: Floats) -> Floats:
    return np.column_stack([np.ones(len(X)), X])


def centre(values: Floats, w: Floats, points: Floats) -> Floats:
    """``points`` minus the weighted mean of ``values``."""
    # Going by way of a row keeps every digit of a column with a large offset, and turns a
    # constant column into exact zeros.
    anchor = values[np.argmax(w)]
    return (points - anchor) - np.average(values - anchor, axis=0, weights=w)


def kernel_weights(kernel: Kernel, u: Floats) -> Floats:
    if kernel == "gaussian":
        return np.exp(-(u**2) / 2)
    if isinstance(kernel, str):
        if kernel not in _COMPACT_KERNELS:
            known = ", ".join([*_COMPACT_KERNELS, "gaussian"])
            raise ValueError(f"unknown kernel {kernel!r}; use a function or one of {known}")
        kernel = _COMPACT_KERNELS[kernel]
    return np.where(u <= 1, kernel(np.minimum(u, 1.0)), 0.0)
