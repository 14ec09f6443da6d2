"""An ordinary first analysis of 234 rows, whose time is nearly all compilation."""

import numpy as np

from jaxreg import GradientDescent, fit_linear, fit_loess, fit_polynomial


def analysis():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(234, 14))
    x, grid = table[:, 0], np.linspace(-2, 2, 80)
    y = x + rng.normal(size=len(x))

    for columns in (x, *(table[:, :count] for count in (2, 3, 5, 6, 9, 14))):
        str(fit_linear(columns, y).summary())
    fit_linear(x, y).interval(grid)
    str(fit_linear(table[:, :5], y, cov="HC3").summary())
    for degree in range(2, 5):
        fit_polynomial(x, y, degree).predict(grid)
    history = fit_linear(table[:, :3], y, solver=GradientDescent()).history

    for predictors, responses in [
        (x, y),
        (table[:, :2], y),
        *((x, table[:, :k]) for k in (3, 5, 6)),
    ]:
        fit_loess(predictors, responses).predict()
    fit_loess(x, y).interval(grid)
    fit_loess(x, y, degree=1, robust_iters=3).predict(grid)
    fit_loess(x, y, span="auto").derivative(grid)
    fit_loess(np.round(x), y, span=0.3).predict()
    return history
