"""The statistics of a linear fit, as members and as a table."""

from dataclasses import field, replace
from typing import Any

import jax
import numpy as np
from jax import Array
lazy import pandas as pd

from jaxreg._frontend import report, scaling
from jaxreg._frontend.data import Schema
from jaxreg._frontend.deviance import Deviances
from jaxreg._frontend.linear import evaluation
from jaxreg._frontend.linear.evaluation import Model
from jaxreg._frontend.placement import Placement
from jaxreg._frontend.tables import Printable, Table, as_frame, shown_series
from jaxreg._linear.correlated import Clusters
from jaxreg._numerics.arrays import STATIC, pytree
from jaxreg._optim.losses import Family, Likelihood


@pytree
class LinearSummary(Printable, Deviances):
    """R's statistics for a linear fit. Each member ends in the series' axes.

    A member that has no meaning for the loss is None. A robust loss's `sigma` is its scale. For
    logistic and Poisson fits, `t` is a z statistic, unless the covariance is clustered. Under any
    `cov` but "classic", `f` is the Wald statistic of that covariance.
    """

    theta: Array  # (terms,)
    stderr: Array  # (terms,)
    t: Array  # (terms,)
    p: Array  # (terms,), two-sided
    lower: Array  # (terms,)
    upper: Array  # (terms,)
    _correlation: Array | Model  # (terms, terms), or the wide fit that gives it
    sigma: Array
    sigma_mle: Array
    df_resid: Array
    df_test: Array  # of `p`, `f_p` and intervals: g − 1 with g clusters, and 1e18 for z tests
    r2: Array
    adj_r2: Array
    f: Array
    f_p: Array
    log_likelihood: Array
    aic: Array
    bic: Array
    count: Array
    level: Array
    _deviances: dict[str, scaling.Scaled]
    _loss: Family | None
    terms: tuple[str, ...] = field(metadata=STATIC)
    cov: str = field(metadata=STATIC)
    _has_intercept: bool = field(metadata=STATIC)
    _schema: Schema = field(metadata=STATIC)

    @property
    def confint(self) -> tuple[Array, Array]:
        return self.lower, self.upper

    @property
    def covariance(self) -> Array:
        """(terms, terms, *series). Squares may leave the dtype's range where `stderr` does not."""
        place, series = Placement.of([self.stderr]), len(self._schema.series)
        with place.scope():
            correlation = self._correlation
            if isinstance(correlation, Model):
                found = place.keep(evaluation.correlation(place.cast(correlation)))
                correlation = found.reshape(found.shape[:2] + self._schema.series)
            product = scaling.outer_product(self.stderr, correlation, -series - 1)
            return place.keep(report.restore(covariance=product)[0])

    def to_frame(self) -> pd.DataFrame:
        """The printed table, indexed by term; for several series, by series and term."""
        columns = self.theta, self.stderr, self.t, self.p, self.lower, self.upper
        return as_frame(
            self.terms, "term", dict(zip(self._header(), columns, strict=True)), self._schema
        )

    def _header(self) -> list[str]:
        loss, tail = self._loss, 50 * (1 - float(np.ravel(self.level)[0]))
        is_normal = isinstance(loss, Likelihood) and loss.known_dispersion
        statistic = "z" if is_normal and self.cov != Clusters.name else "t"
        return ["estimate", "stderr", statistic, "p", f"{tail:g}%", f"{100 - tail:g}%"]

    def _tables(self) -> list[Table]:
        shown, notes = shown_series(self._schema.series)
        tables = [self._table(index) for index in shown]
        tables[-1] = tables[-1].with_notes(*self._schema.time_notes(), *notes)
        return tables

    def _table(self, index: tuple[int, ...]) -> Table:
        entry: Any = (..., *index)
        numbers = replace(self, _loss=None, _correlation=self.level)
        s = jax.tree.map(lambda a: np.asarray(a)[entry] if a.ndim else a, numbers)
        name = f" of {self._schema.series_label(index)}" if index else ""
        errors = "" if self.cov == "classic" else f", {self.cov} standard errors"
        loss, notes = self._loss, []
        if s.sigma is not None:
            notes.append(f"sigma {s.sigma:.6g} on {s.df_resid:.8g} degrees of freedom")
        if s.r2 is not None and self.cov == "LOESS":
            notes.append(f"R² {s.r2:.6g} in the window")
        elif s.r2 is not None:
            r2_name = "R²" if self._has_intercept else "uncentred R²"
            f_name = "F" if self.cov == "classic" else "Wald F"
            notes.append(
                f"{r2_name} {s.r2:.6g}, adjusted {s.adj_r2:.6g}; {f_name} {s.f:.6g}, p {s.f_p:.3g}"
            )
        if self.cov == Clusters.name:
            df = s.df_test
            notes.append(f"{df + 1:,.0f} clusters; tests on {df:.0f} degrees of freedom")
        if isinstance(loss, Likelihood) and self.cov != "LOESS":
            notes.append(
                f"deviance {s.deviance:.6g} on {s.df_resid:.8g} degrees of freedom, "
                f"null {s.null_deviance:.6g}; dispersion {s.dispersion:.6g}"
            )
        if s.aic is not None and self.cov != "LOESS":
            notes.append(f"log-likelihood {s.log_likelihood:.6g}, AIC {s.aic:.6g}, BIC {s.bic:.6g}")
        kind = "" if loss is None else f", {loss.name} loss"
        return Table(
            f"Linear regression{name}: {s.count:,.0f} rows{kind}{errors}",
            ["", *self._header()],
            list(zip(self.terms, s.theta, s.stderr, s.t, s.p, s.lower, s.upper, strict=True)),
            notes,
        )
