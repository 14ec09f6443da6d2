"""`fit_formula`."""

import sys
from dataclasses import replace
from typing import Any

from jaxreg._frontend import checks
from jaxreg._frontend.linear.covariance import Cluster
from jaxreg._frontend.linear.fit import fit_linear
from jaxreg._frontend.linear.polynomial import fit_polynomial
from jaxreg._frontend.linear.result import LinearFit
lazy from jaxreg._frontend.formula.columns import Table
lazy from jaxreg._frontend.formula.design import serialize_threads
lazy from jaxreg._frontend.formula.learning import learn_formula


def fit_formula(
    formula: str,
    frame: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    cov: Any = "classic",
    missing: str = "raise",
    **options: Any,
) -> LinearFit:
    """A linear fit of categories, interactions and transformations, written as in R.

    A formula is code: it runs with the caller's variables, so never take one from a stranger.
    It needs the `formula` extra.

    Args:
        formula: Such as "np.log(price) ~ np.log(carat) * cut", in formulaic's grammar.
        frame: A pandas, Polars or Arrow table, or a mapping of columns.
        weights, offset: As for `fit_linear`, or a column's name.
        cov: As for `fit_linear`; a `Cluster` may name a column.
        missing: "raise", or "drop" to fit the rows in which no term is missing.
        **options: `loss`, `ridge` or `solver`, as for `fit_linear`.

    Returns:
        A `LinearFit` whose methods take frames.
    """
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ x', not {type(formula).__name__}.")
    if "intercept" in options:
        raise TypeError("The formula sets the intercept: write 'y ~ 0 + x' to have none.")
    drop = checks.drops_missing(missing)
    caller = sys._getframe(1)
    scope = caller.f_globals | dict(caller.f_locals)
    with serialize_threads():
        table = Table(frame)
        if isinstance(cov, Cluster):
            cov = Cluster(table.resolve_argument(cov.groups, "groups"))
        learned, data = learn_formula(formula, table, scope, weights, offset, drop=drop)
    options |= {"weights": data.weights, "offset": data.offset, "cov": cov, "missing": missing}
    if data.X.names != (None,):
        fit = fit_linear(data.X, data.y, intercept=learned.has_intercept, **options)
    else:
        fit = fit_polynomial(data.X, data.y, 0, **options)
    return replace(fit, _provenance=fit._provenance._replace(formula=learned))
