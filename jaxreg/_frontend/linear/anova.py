"""`anova`: tests between nested linear fits."""

from dataclasses import field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import pandas as pd

from jaxreg._frontend.data import Schema
from jaxreg._frontend.linear.result import LinearFit
from jaxreg._frontend.linear.summary import LinearSummary
from jaxreg._frontend.placement import Placement, fetch, is_traced, namespace
from jaxreg._frontend.tables import Printable, Table, as_frame, shown_series
from jaxreg._linear.any_loss import NORMAL_DF
from jaxreg._numerics.arrays import STATIC, by_precision, pytree
from jaxreg._numerics.distributions import f_tail
from jaxreg._numerics.programs import program
from jaxreg._optim.losses import Likelihood


@pytree
class Anova(Printable):
    """Each member is (fits, *series), and tests a fit against the one before; the first has NaN.

    Squared error has `rss` and `f`, and a likelihood has `chi2`. The others are None.
    """

    df_resid: Array
    deviance: Array  # for squared error, the same as rss
    df: Array  # the terms that a fit adds
    f: Array | None
    chi2: Array | None  # the fall in deviance, over the dispersion
    p: Array
    count: Array  # (*series): rows in use
    _schema: Schema = field(metadata=STATIC)

    @property
    def rss(self) -> Array | None:
        return None if self.f is None else self.deviance

    def to_frame(self) -> pd.DataFrame:
        """The printed table, indexed by fit from 1; for several series, by series and fit."""
        return as_frame(range(1, len(self.p) + 1), "fit", self._columns(), self._schema)

    def _columns(self) -> dict[str, Any]:
        own = ("deviance", "df", "chi2") if self.f is None else ("rss", "df", "f")
        return {name: getattr(self, name) for name in ("df_resid", *own, "p")}

    def _tables(self) -> list[Table]:
        (shown, notes), columns = shown_series(self._schema.series), self._columns()
        values = np.stack([np.asarray(a) for a in columns.values()], axis=-1)

        def table(index: tuple[int, ...]) -> Table:
            rows = [
                [f"fit {k}", *("" if np.isnan(a) else a for a in row)]
                for k, row in enumerate(np.moveaxis(values, 0, -2)[index], 1)
            ]
            name = f" of {self._schema.series_label(index)}" if index else ""
            kind = "deviance" if self.f is None else "variance"
            return Table(f"Analysis of {kind}{name}", ["", *columns], rows)

        *first, last = map(table, shown)
        return [*first, last.with_notes(*notes)]


@program("squared")
def _tests(df_resid: Array, deviance: Array, dispersion: Array, squared: bool) -> list[Array]:
    """The terms added, the statistic and p. As in R, the largest fit gives the dispersion."""
    largest = jnp.argmin(df_resid, axis=0, keepdims=True)
    dispersion, least_df = (jnp.take_along_axis(a, largest, 0) for a in (dispersion, df_resid))
    df, fall = -jnp.diff(df_resid, axis=0), -jnp.diff(deviance, axis=0) / dispersion
    f = fall / jnp.where(df == 0, 1, df)
    # A larger fit that is worse, by more than rounding, does not hold the smaller one.
    rounding = by_precision(f, single=1e-5, double=1e-12) * deviance[1:] / dispersion
    tested = (df != 0) & (f >= -rounding)
    noise_df = least_df if squared else jnp.full_like(least_df, NORMAL_DF)
    p = f_tail(jnp.where(tested, f, 1), jnp.where(tested, jnp.abs(df), 1), noise_df)
    statistic = jnp.maximum(f, 0) * (1 if squared else jnp.abs(df))
    found = df, *(jnp.where(tested, a, jnp.nan) for a in (statistic, p))
    return [jnp.concatenate([jnp.full_like(a[:1], jnp.nan), a]) for a in found]


def _require_comparable(fits: tuple[LinearFit, ...], summaries: list[LinearSummary]) -> None:
    first = summaries[0]
    for fit, summary in zip(fits, summaries, strict=True):
        if fit._model.estimate.ridge is not None or summary.cov != "classic":
            raise ValueError(
                "anova's tests hold for fits with no ridge and the classic errors. Fit again "
                "without ridge and cov."
            )
        if type(fit._loss) is not type(first._loss) or fit._schema.series != first._schema.series:
            raise ValueError("anova compares fits of the same series by the same loss.")
        if is_traced(summary.count, first.count):
            continue
        counts = np.ravel(fetch(summary.count))
        first_counts = np.ravel(fetch(first.count))
        if not np.array_equal(counts, first_counts, equal_nan=True):
            index = np.argmax(np.nan_to_num(counts) != np.nan_to_num(first_counts))
            raise ValueError(
                f"anova requires equal numbers of rows; got {first_counts[index]:,.0f} and "
                f"{counts[index]:,.0f}. Remove the rows that any fit drops, and fit again."
            )
        if not _has_same_data(fit, fits[0], summary, first):
            raise ValueError(
                "These fits have different rows, y or weights. Use the same ones, in one order."
            )


def _has_same_data(
    a: LinearFit, b: LinearFit, a_summary: LinearSummary, b_summary: LinearSummary
) -> bool:
    assert a._checksum is not None
    assert b._checksum is not None
    if not a._checksum.matches(b._checksum):
        return False
    if a._model.intercept != b._model.intercept or a._schema.has_offset or b._schema.has_offset:
        return True
    # The null deviance is centred, so it shows differences that a large mean of y would hide.
    tolerance = max(by_precision(fit.theta, single=1e-4, double=1e-9) for fit in (a, b))
    deviances = fetch([a_summary.null_deviance, b_summary.null_deviance])
    return np.allclose(deviances[0], deviances[1], tolerance, 0, equal_nan=True)


def anova(*fits: LinearFit) -> Anova:
    """Test each of some nested fits against the one before it, as R's `anova` does.

    Squared error gets F tests, and a likelihood χ² tests. That the fits are nested is not checked.
    """
    if len(fits) < 2 or not all(isinstance(fit, LinearFit) for fit in fits):
        raise TypeError("anova takes two or more linear fits, as in anova(small, large).")
    loss = fits[0]._loss
    if loss is not None and not isinstance(loss, Likelihood):
        raise ValueError("anova needs squared error or a likelihood, which define its tests.")
    summaries = [fit.summary() for fit in fits]
    _require_comparable(fits, summaries)
    place = Placement.of([fit.theta for fit in fits])
    with place.scope():
        xp = namespace(*(fit.theta for fit in fits))
        df_resid, deviance, dispersion = (
            xp.stack([getattr(summary, name) for summary in summaries]).astype(place.dtype)
            for name in ("df_resid", "deviance", "dispersion")
        )
        df, statistic, p = _tests(df_resid, deviance, dispersion, loss is None)
        f, chi2 = (statistic, None) if loss is None else (None, statistic)
        first = summaries[0]
        return place.keep(Anova(df_resid, deviance, df, f, chi2, p, first.count, first._schema))
