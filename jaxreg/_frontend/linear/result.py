"""What a linear fit holds, and what can be asked of it."""

import math
from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreg._frontend import centring, checks, deviance, intervals, losses, report, sharding
from jaxreg._frontend.data import (
    Query,
    Schema,
    as_points,
    read_at_queries,
    read_new_weights,
    read_query,
)
from jaxreg._frontend.linear import evaluation, influence, padding
from jaxreg._frontend.linear.checksum import Checksum
from jaxreg._frontend.linear.evaluation import Model
from jaxreg._frontend.linear.influence import Influence
from jaxreg._frontend.linear.summary import LinearSummary
from jaxreg._frontend.links import Link
from jaxreg._frontend.placement import (
    AnyArray,
    Placement,
    fetch,
    in_parallel,
    is_traced,
    namespace,
    padded,
)
from jaxreg._frontend.scaling import Scaled
from jaxreg._frontend.selection import Selection
from jaxreg._linear import inference
from jaxreg._linear.estimate import Estimate, Record, record_descent
from jaxreg._linear.rows import block_length
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import STATIC, pytree
from jaxreg._optim import interrupts
from jaxreg._optim.losses import Family, Likelihood, Quantile, Robust
from jaxreg._optim.reduced_descent import ReducedDescent
from jaxreg._optim.status import Status

if TYPE_CHECKING:
    from jaxreg._frontend.formula.design import Formula

_LIMITS = "lower", "upper"
_GAUSSIAN = "sigma_mle", "r2", "adj_r2", "f", "f_p"


def _meaningless(loss: Family | None) -> tuple[str, ...]:
    """The members of a summary that a loss does not have."""
    if loss is None:
        return ()
    scale = ("sigma",) * (not isinstance(loss, Robust))
    return _GAUSSIAN + scale + ("log_likelihood", "aic", "bic") * (not isinstance(loss, Likelihood))


class Provenance(NamedTuple):
    """How a fit was made."""

    cov: str
    summed: bool  # whether a descent's cost is the sum, and not the mean
    traced: bool
    formula: Formula | None = None


@pytree
class LinearFit:
    """A linear or polynomial fit: an immutable pytree that keeps no rows.

    Attributes:
        theta: (terms, *series), with the intercept first if there is one.
        rank: (*series), the number of independent terms.
        status: (*series), a `Status` code.
        steps: (*series), the steps of a descent; 0 for the direct solver.
        selection: How a polynomial's degree was chosen, or None.
    """

    theta: Array
    rank: Array
    status: Array
    steps: Array
    selection: Selection | None
    _model: Model
    _loss: Family | None
    _checksum: Checksum | None
    _schema: Schema = field(metadata=STATIC)
    _provenance: Provenance = field(metadata=STATIC)

    def _terms(self, index: int | slice) -> Array:
        """Index theta's terms from the right, past the series, so that batches work too."""
        with self._place().scope():
            return self.theta[(..., index, *[slice(None)] * len(self._schema.series))][()]

    @property
    def intercept(self) -> Array:
        """(*series); zero for a fit without one."""
        if self._model.intercept:
            return self._terms(0)
        return namespace(self.theta).zeros_like(self._terms(0))[()]

    @property
    def coef(self) -> Array:
        """(p, *series): theta without the intercept."""
        return self._terms(slice(int(self._model.intercept), None))

    @property
    def history(self) -> Array | None:
        """(steps + 1, *series): the cost after each step; None for the direct solver."""
        return self._recorded("history")

    @property
    def path(self) -> Array | None:
        """(steps + 1, terms, *series): theta after each step; None for the direct solver."""
        return self._recorded("path")

    def predict(self, X: Any, *, offset: Any = None, scale: str = "response") -> Array:
        """(..., *series): the fitted values at X, which mirrors the fit's own, or is a frame.

        A fit with an offset needs one here too. With scale="link", they are eta itself.
        """
        query, link, place = self._query(X, "predict(X)", offset, scale, needs_offset=True)
        with place.scope():
            return link.value(self._restored("predict", self._values(query, place), query), place)

    def stderr(self, X: Any, *, offset: Any = None, scale: str = "response") -> Array:
        """(..., *series): the standard error of `predict`; NaN where the data cannot tell."""
        query, link, place = self._query(X, "stderr(X)", offset, scale)
        with place.scope():
            stderr = self._restored("stderr", self._errors(query, place), query)
            if link.loss is None:
                return stderr
            eta = self._restored("predict", self._values(query, place), query)
            return link.stderr(eta, stderr, place)

    def interval(
        self,
        X: Any,
        level: Any = 0.95,
        kind: str = "confidence",
        weights: Any = None,
        *,
        offset: Any = None,
        scale: str = "response",
    ) -> tuple[Array, Array]:
        """(lower, upper) for the fitted values at X, or with kind="prediction" for new points.

        A prediction interval on a weighted fit needs the new points' `weights`. The ends are found
        on the link's scale, so they stay within the response's range.
        """
        level = checks.level(level)
        losses.check_interval(self._loss, kind)
        if self._provenance.formula is not None and kind == "prediction":
            weights = self._provenance.formula.get_argument(X, weights, "weights")
        query, link, place = self._query(X, "interval(X)", offset, scale, weights, level, True)
        weights, series = read_new_weights(weights, kind, self._schema, query), self._schema.series
        with place.scope():
            both = place.deliver(evaluation.noise(self._filled(place), self._model.separate))
            df, sigma = (a[: math.prod(series)] for a in both)
            quantile = intervals.quantiles(level, df, place)
            noise = None if weights is None else Scaled.sigma(sigma, self._model.scaling)
            value, stderr = self._values(query, place), self._errors(query, place)
            shaped = partial(self._shaped, query=query)
            band = intervals.interval(
                value, stderr, quantile.reshape(series), noise, weights, shaped
            )
            return place.deliver(link.interval(band, place))

    def summary(self, level: Any = 0.95) -> LinearSummary:
        """Standard errors, tests, confidence intervals at `level`, and measures of the fit."""
        level = checks.level(level)
        checks.unbatched(self._marker(), "summary()")
        place, model = Placement.of([self.theta], settings=(self, level)), self._model
        with place.scope():
            self._warn_of_unknown_quantile_stderr()
            level = place.number(level)
            members: dict[str, Any] = evaluation.statistics(
                self._filled(place),
                model.intercept,
                self._provenance.cov == "LOESS",
                model.separate,
            )
            members = self._cut_to_size(place.keep(members))
            quantile = intervals.quantiles(level, members["df_test"], place)
            limits = intervals.around(members.pop("theta"), members["stderr"], quantile)
            members.update(zip(_LIMITS, limits, strict=True))
            scaled = {
                "stderr": Scaled.spread(members["stderr"], model.scaling.y),
                **{k: Scaled(members[k], model.scaling.y, members["stderr"]) for k in _LIMITS},
                **{k: Scaled.sigma(members[k], model.scaling) for k in ("sigma", "sigma_mle")},
            }
            scaled = {k: a for k, a in scaled.items() if k not in _meaningless(self._loss)}
            members |= zip(scaled, report.restore(**scaled), strict=True)
            series, degree = self._schema.series, model.basis.degree if model.basis else 1
            exponent = 2 * model.scaling.y + model.scaling.weights
            deviances = deviance.taken_from(members, self._loss, exponent, series)
            members = {name: a.reshape(a.shape[:-1] + series) for name, a in members.items()}
            members.update(dict.fromkeys(_meaningless(self._loss)))
            correlation = members.pop("correlation", model)
            summary = LinearSummary(
                **members,
                theta=place.cast(self.theta),
                level=level,
                terms=self._schema.term_names(degree, model.intercept),
                cov=self._provenance.cov,
                _has_intercept=model.intercept,
                _correlation=correlation,
                _deviances=deviances,
                _loss=self._loss,
                _schema=self._schema,
            )
            return place.keep(summary)

    def influence(
        self, X: Any, y: Any = None, weights: Any = None, *, offset: Any = None
    ) -> Influence:
        """Each row's leverage, residuals and Cook's distance, for the data of this fit.

        A formula's fit takes only its frame, and any weights or offset that were not columns.
        """
        loss, formula = self._loss, self._provenance.formula
        if loss is not None and not isinstance(loss, Likelihood):
            raise ValueError("influence needs squared error or a likelihood, which define it.")
        if formula is not None:
            X, y, weights, offset = formula.build_data(X, y, weights, offset)
        if y is None or (weights is None and self._schema.weighted):
            missing = "y" if y is None else "weights"
            raise ValueError(f"influence needs the data of this fit. Pass its {missing} too.")
        query, link, place = self._query(X, "influence(X, y)", offset, "link", needs_offset=True)
        y, weights = (
            read_at_queries(given, name, self._schema, query)
            for name, given in (("y", y), ("weights", 1.0 if weights is None else weights))
        )
        place = Placement.of((self.theta, *[query.values] * (not place.host)), (y, weights), self)
        with place.scope():
            eta = link.value(self._restored("predict", self._values(query, place), query), place)
            reach = self._shaped(self._at(inference.reach, query.values, place), query)
            rows = influence.RowValues(y, eta, weights, reach)
            index = query.axes[0].labels if query.axes else None
            return influence.of_rows(
                self.summary(), self._model.scaling, self._checksum, rows, index, place
            )

    def __repr__(self) -> str:
        shape = getattr(self.theta, "shape", None)
        theta = f"shape {shape}"
        if shape is not None and len(shape) == 1 and shape[0] <= 8 and not is_traced(self.theta):
            theta = f"[{', '.join(f'{value:.6g}' for value in np.asarray(self.theta))}]"
        return f"LinearFit(theta={theta}, status={report.status_text(self.status)})"

    def _warn_of_unknown_quantile_stderr(self) -> None:
        meat = self._model.estimate.meat
        if not isinstance(self._loss, Quantile) or meat is None or is_traced(self):
            return
        is_unknown = np.ravel(fetch(meat.unknown)) & (np.ravel(fetch(self.status)) == Status.OK)
        if is_unknown.any():
            message = (
                f"Standard errors are NaN in {is_unknown.sum():,} of {is_unknown.size:,} series: "
                "too few rows lie beyond the quantile, or too many residuals are tied, to estimate "
                "their density. Add rows, or move tau towards 0.5."
            )
            report.warn([message])

    def _place(self) -> Placement:
        return Placement.of([self.theta])

    def _marker(self) -> np.ndarray:
        """An array with the shape of the axes that `vmap` put in front."""
        return np.broadcast_to(0, self.status.shape[: self.status.ndim - len(self._schema.series)])

    def _filled(self, place: Placement) -> Estimate:
        return padding.in_shared_shape(place.cast(self._model.estimate), place.host)

    def _cut_to_size(self, members: dict[str, AnyArray]) -> dict[str, AnyArray]:
        """A summary's members without the padding, and NaN for terms that were not kept."""
        model, sizes = self._model, (slice(len(self.theta)),) * 2
        last = slice(math.prod(self._schema.series))
        members = {name: a[(*sizes[: a.ndim - 1], last)] for name, a in members.items()}
        if model.kept is None:
            return members
        xp = namespace(model.kept, members["t"])
        kept = xp.pad(model.kept, [(int(model.intercept), 0), (0, 0)], constant_values=True)
        return members | {k: xp.where(kept, members[k], np.nan) for k in ("stderr", "t", "p")}

    def _query(
        self,
        X: Any,
        method: str,
        offset: Any,
        scale: str,
        weights: Any = None,
        level: Any = None,
        needs_offset: bool = False,
    ) -> tuple[Query, Link, Placement]:
        """The query, with its values as (m, p)."""
        checks.unbatched(self._marker(), method)
        if (formula := self._provenance.formula) is not None:
            X, offset = formula.build_query(X, offset)
        query = read_query(X, "X", self._schema)
        checks.output_size(query.shape + self._schema.series)
        link = Link.of(self._loss, scale, offset, self._schema, query)
        if offset is None and self._schema.has_offset and (needs_offset or link.loss):
            raise ValueError(
                "This fit has an offset, so a query needs one. Pass offset=; 0 gives the rate."
            )
        place = Placement.of_query(self.theta, query.values, (weights, link.offset), (level, link))
        with place.scope():
            points = as_points(place.admit(query.values), query.shape, self._schema)
        return query._replace(values=points), link, place

    def _restored(self, name: str, values: Scaled, query: Query) -> AnyArray:
        return self._shaped(report.restore(**{name: values})[0], query)

    def _values(self, query: Query, place: Placement) -> Scaled:
        return Scaled(self._at(evaluation.value, query.values, place), self._model.scaling.y)

    def _errors(self, query: Query, place: Placement) -> Scaled:
        self._warn_of_unknown_quantile_stderr()
        errors = self._at(inference.fitted_errors, query.values, place)
        return Scaled.spread(errors, self._model.scaling.y)

    def _shaped(self, values: AnyArray, query: Query) -> AnyArray:
        shaped = sharding.regroup(values, (1, 1), (query.shape, self._schema.series))
        return shaped[()] if isinstance(shaped, np.ndarray) else shaped

    def _at(self, function: Any, x: AnyArray, place: Placement) -> AnyArray:
        """(m, series), in the solvers' units."""
        model = place.cast(self._model)
        if not place.host:
            checks.finite_query(x, "X")
            spread = sharding.widest(sharding.spread_of(x), sharding.mesh_of(self.theta))
            return evaluation.evaluate(function, model, centring.split(x, place.dtype), spread)

        values = np.empty((len(x), math.prod(self._schema.series)), place.dtype)
        length = block_length(x.shape[1] + values.shape[1], tiles.sizes().piece // 4, 16)
        length = min(length, tiles.capacity(len(x)))

        def fill(start: int) -> None:
            piece = x[start : start + length]
            points = centring.split(padded(piece, length), place.dtype)
            values[start : start + length] = np.asarray(
                evaluation.evaluate(function, model, points, None)
            )[: len(piece)]

        list(in_parallel(fill, range(0, len(x), length)))
        if np.isnan(values[:, 0]).any():
            checks.finite_query(x, "X")
        return values

    def _recorded(self, name: str) -> Array | None:
        """A descent's history or path. Most are replayed here, so an unread one costs nothing."""
        descent, place = self._model.estimate.descent, self._place()
        if descent is None:
            return None
        with place.scope():
            whole = self._provenance.traced or place.traced
            length = None if whole else int(fetch(self.steps.max())) + 1
            if isinstance(descent, ReducedDescent):
                most = descent.solver.max_steps + 1
                recorded = most if length is None else min(tiles.capacity(length), most)
                checks.recorded(recorded * self.theta.size)
                replay: Callable[..., Record] = partial(record_descent, recorded=recorded)
                for _ in range(self._marker().ndim + self._model.separate):
                    replay = partial(jax.lax.map, replay)
                descent = interrupts.watched(partial(replay, place.cast(descent)), descent.solver)
            history, path = place.deliver(descent)
            if self._model.separate:
                xp = namespace(history)
                history, path = (
                    xp.moveaxis(history[..., 0], -2, -1),
                    xp.moveaxis(path[..., 0], -3, -1),
                )
            y, weights = self._model.scaling
            y, weights = y[..., None, :], weights.reshape(*y.shape[:-1], 1, -1)
            if name == "history":
                scaled = Scaled.spread(
                    history[..., :length, :], 2 * y + weights * self._provenance.summed
                )
            else:
                first = int(not self._model.intercept)
                scaled = Scaled(path[..., :length, first:, :], y[..., None, :])
            (values,) = report.restore(**{name: scaled})
            return values.reshape(values.shape[:-1] + self._schema.series)
