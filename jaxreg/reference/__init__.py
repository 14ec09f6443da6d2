"""The costs, their derivatives and the fits, in closed form and plain NumPy.

This package shares no code with the rest of jaxreg, which is tested against it. It works in
float64, prefers the obvious way to the fast one, and does little to check its input.

Throughout, ``X`` or ``x`` is ``(n,)`` or ``(n, p)``, ``y`` and ``weights`` are ``(n,)`` unless
stated, ``theta`` has the intercept first, and a row of zero weight is a deleted row.
"""

from jaxreg.reference._loess import (
    LoessCoefficients,
    LoessStatistics,
    loess,
    loess_coefficients,
    loess_operator,
    loess_statistics,
)
from jaxreg.reference._losses import fit_linear, local_fit, total, total_gradient, total_hessian
from jaxreg.reference._squared import (
    gaussian_nll,
    gaussian_nll_gradient,
    gaussian_nll_hessian,
    local_squared_error,
    local_squared_error_gradient,
    local_squared_error_hessian,
    squared_error,
    squared_error_gradient,
    squared_error_hessian,
)
from jaxreg.reference._stl import Components, stl

__all__ = [
    "Components",
    "LoessCoefficients",
    "LoessStatistics",
    "fit_linear",
    "gaussian_nll",
    "gaussian_nll_gradient",
    "gaussian_nll_hessian",
    "local_fit",
    "local_squared_error",
    "local_squared_error_gradient",
    "local_squared_error_hessian",
    "loess",
    "loess_coefficients",
    "loess_operator",
    "loess_statistics",
    "squared_error",
    "squared_error_gradient",
    "squared_error_hessian",
    "stl",
    "total",
    "total_gradient",
    "total_hessian",
]
