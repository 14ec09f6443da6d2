"""`fit_linear`."""

from typing import Any

from jaxreg._frontend import checks
from jaxreg._frontend.linear import fitting, routes
from jaxreg._frontend.linear.result import LinearFit
from jaxreg._optim.descent import GradientDescent


def fit_linear(
    X: Any,
    y: Any,
    *,
    loss: Any = "squared",
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    ridge: Any = 0.0,
    solver: GradientDescent | None = None,
    cov: Any = "classic",
    missing: str = "raise",
) -> LinearFit:
    """Fit y = θ0 + θ1·x1 + … + θp·xp by least squares, or by any other loss.

    Args:
        X: (n,) or (n, p): an array, a list or a data frame. Columns may be dates.
        y: (n, *series). Trailing axes are separate series that share X.
        loss: "squared", "logistic", "poisson", "gamma", one of `jaxreg.losses`, or an elementwise
            JAX function of (eta, y) with two derivatives, where eta is the linear predictor.
        weights: (n,) or y's shape. Precisions; a zero deletes its row.
        offset: (n,) or y's shape. A known part of eta, such as the log of an exposure.
        intercept: Whether to fit θ0.
        ridge: Adds ridge·‖coef‖² / 2 to Σ w·loss; for squared error, scikit-learn's `alpha`.
        solver: None for Newton's method, which is direct for squared error, or a `GradientDescent`.
        cov: "classic" for the loss's usual errors, "HC0" to "HC3" for the sandwich, or a
            `Cluster` or `NeweyWest` for correlated rows.
        missing: "raise", or "drop" to fit each series on the rows that it has.

    Returns:
        A `LinearFit` of NumPy arrays, or of JAX arrays if any input is one.
    """
    intercept, drop = checks.flag(intercept, "intercept"), checks.drops_missing(missing)
    data, loss, ridge, correlation = fitting.read_arguments(
        X, y, weights, offset, "X", loss, ridge, solver, cov, missing
    )
    with data.place.scope():
        job = routes.prepare(data, intercept, drop, ridge, "classic" if correlation else cov, loss)
        job = fitting.with_solver(job, solver, 1, data.schema)
        return fitting.run(job, data, missing, correlation)
