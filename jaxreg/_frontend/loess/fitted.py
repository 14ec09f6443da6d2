"""What a LOESS fit holds, and the steps from a query to an answer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxreg._frontend import (
    checks,
    ordering,
    report,
    sharding,
)
from jaxreg._frontend.data import (
    Query,
    Schema,
    read_covariates,
    read_point,
    read_query,
)
from jaxreg._frontend.labels import RowChecksums
from jaxreg._frontend.links import Link
from jaxreg._frontend.loess import (
    inference,
    interpolation,
    local,
    loss_inference,
    queries,
    sandwich,
)
from jaxreg._frontend.loess.prepare import Origins
from jaxreg._frontend.loess.queries import Answers, Call
from jaxreg._frontend.loess.smoother import Smoother
from jaxreg._frontend.placement import (
    AnyArray,
    Placement,
    fetch,
    is_traced,
    namespace,
)
from jaxreg._frontend.scaling import Scaled
from jaxreg._frontend.selection import Selection
from jaxreg._local.sample import LocalFits, Request, Sample, Squares
from jaxreg._numerics.arrays import STATIC
from jaxreg._optim import interrupts
from jaxreg._optim.losses import Family, Likelihood
from jaxreg._optim.status import Status

_REMEDIES = {
    Status.RANK_DEFICIENT: "the window has too few distinct x for every term, or its sites lie "
    "along one line, so terms were dropped, and standard errors that depend on them are NaN. Widen "
    "it, or lower the degree",
    Status.SEPARATED: "x separates y in the window, so the result is the limit, and errors "
    "are NaN. Widen the window, or lower the degree. In float32, a far outlier of x has the same "
    "effect: use float64",
    Status.NO_DATA: "the result is NaN, for one of three causes. With query=None, a row lies "
    "outside its series' range of x by more than a quarter of it: pass x as the query to "
    "extrapolate. Or the window or the series has no rows: widen the bandwidth, or use a span. Or "
    "float32 cannot resolve the window's rows: use float64",
}
_WITH_COVARIATES = {
    Status.RANK_DEFICIENT: "a covariate is constant or collinear in the window, or it has too few "
    "distinct x, so terms were dropped. Widen it, or lower the degree",
}


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """The private half of `LoessFit`: read a `Call`, ask a `Smoother`, and shape its answers."""

    _sample: Sample
    _order: Array  # (n,): the caller's row for each of the sample's
    _origins: Origins
    _selection: Selection | None
    _row_checksums: RowChecksums
    _schema: Schema = field(metadata=STATIC)
    # About the least and the most of the rows that a window holds.
    _window_shares: tuple[float, float] = field(metadata=STATIC)
    _tolerance: float = field(metadata=STATIC)
    _cov: str = field(metadata=STATIC)

    @property
    def _loss(self) -> Family | None:
        return self._sample.method.loss

    @property
    def _remedies(self) -> dict[Status, str]:
        return _REMEDIES if self._schema.covariates is None else _REMEDIES | _WITH_COVARIATES

    def _call(
        self,
        query: Any,
        method: str,
        covariates: Any = None,
        offset: Any = None,
        scale: str = "link",
        weights: Any = None,
        level: Any = None,
    ) -> Call:
        checks.unbatched(self._sample.known, method)
        sample, schema = self._sample, self._schema
        if query is None:
            query = Query(None, self._order.shape)
        elif not isinstance(query, Query):
            query = read_query(query, "query", schema)
        checks.output_size(query.shape + schema.series)
        row_arguments = {"covariates": covariates, "offset": offset, "weights": weights}
        if covariates is not None:
            covariates = read_covariates(covariates, schema, query)
        elif schema.covariates is not None and query.values is not None:
            raise ValueError(
                "This fit has covariates, so new points need theirs. Pass covariates=, or use "
                "coefficients(query)."
            )
        link = Link.of(self._loss, scale, offset, schema, query)
        is_reordered = np.False_
        if query.values is None:
            checksums = self._row_checksums
            is_reordered = queries.check_row_labels(checksums, schema, query, **row_arguments)
        others = weights, link.offset, covariates
        place = Placement.of_query(sample.y, query.values, others, (self, level))
        if query.values is None and covariates is None:
            return Call(None, query, link, place, is_reordered)
        with place.scope():
            if query.values is None:
                places = queries.own_places(sample, self._order, place)
            else:
                metric = sample.method.metric
                places = queries.places_of(query, metric, self._origins, schema, place)
            points = queries.as_engine_points(places, covariates, self._origins, place)
            return Call(points, query, link, place, is_reordered)

    def _call_for_places(self, query: Any, method: str) -> Call:
        """For coefficients and statuses, which are the same at any covariates, and so at 0."""
        own = self._schema.covariates
        zeros = None if own is None else np.zeros(() if own.flat else own.width)
        return self._call(query, method, zeros)

    def _weights_at(self, point: Any) -> np.ndarray:
        """(n, 1 or series): each of the caller's rows' weight at one point of a concrete fit."""
        query = Query(read_point(point, "point", self._schema), ())
        call = self._call_for_places(query, "local(point)")
        assert call.points is not None
        with call.place.scope():
            weights = local.weights_at(call.place.cast(self._sample), call.points[0])[0]
        return np.asarray(weights)[ordering.inverse(np.asarray(self._order))]  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_uploaded"}

    def _on_accelerator(self, known: Self | None = None) -> Self:
        """A host fit's copy there, which is made once."""
        if "_uploaded" not in vars(self):
            vars(self)["_uploaded"] = jax.device_put(known or self)
        return vars(self)["_uploaded"]  # type: ignore[no-any-return]

    def _at_work(self, place: Placement) -> tuple[Self, Placement]:
        work = place.for_work_on(len(self._order) * self._sample.y.shape[1])
        return self if work is place else self._on_accelerator(), work

    def _smoother(self, place: Placement, request: Request) -> Smoother:
        fit, work = self._at_work(place)
        sample, shares = work.cast(fit._sample), self._window_shares
        smoother = Smoother(sample, request, shares, work.host, work.traced)
        if request.squares != Squares.VARIANCE or self._cov == "classic":
            return smoother
        if self._loss:
            return smoother.of(replace(sample, method=replace(sample.method, cov=self._cov)))
        compute = partial(sandwich.weights, smoother, self._scatter(place), self._cov)
        prior, robust = self._once("sandwich", work, compute)
        return smoother.of(replace(sample, weights=prior, robust=robust))

    def _ask(
        self, call: Call, request: Request, tolerance: float = 0.0, warn: bool = True
    ) -> Answers:
        place = call.place
        smoother = self._smoother(place, request)
        if request.order and call.link.loss:
            method = replace(smoother.sample.method, mean_order=request.order)
            smoother = smoother.of(replace(smoother.sample, method=method))
        if tolerance and not place.traced:
            interpolate = partial(interpolation.at_ordered, tolerance=tolerance)
            smoother = replace(smoother, interpolate=interpolate)
        fits = self._in_order(call, smoother, self._unordered(call, smoother))
        answers = self._build_answers(call, fits, with_covariates=True)
        if warn:
            self._warn(answers, place)
        return answers

    def _build_answers(self, call: Call, fits: LocalFits, *, with_covariates: bool) -> Answers:
        """Add what the engines do not know to `fits`, which are in the caller's order."""
        if call.query.values is None:
            is_outside = queries.find_rows_outside_record(self._sample, self._order)
            if is_outside is not None:
                fits = queries.override_status(fits, is_outside, Status.NO_DATA)
        if is_traced(call.is_reordered):
            fits = queries.override_status(fits, call.is_reordered, Status.INVALID)
        return Answers(fits, queries.asked(call, self._sample, self._order, with_covariates))

    def _coefficients(self, query: Any, method: str, errors: bool) -> tuple[Call, Answers]:
        if self._schema.covariates is None:
            raise ValueError(
                "This fit has no covariates, and so no coefficients. Use predict or derivative, "
                "or fit with covariates=."
            )
        call = self._call(None, method) if query is None else self._call_for_places(query, method)
        place, sample = call.place, self._sample
        # At the rows, one pass of a plain fit gives the coefficients, their errors and sigma.
        plain = self._loss is None and sample.solver is None and sample.robust is None
        plain &= self._cov == "classic"
        at_once = query is None and plain and not self._schema.weighted and not place.traced
        squares = Squares.VARIANCE if errors or at_once else Squares.NONE

        def compute() -> LocalFits:
            smoother = self._smoother(place, Request(1, leverage=at_once, squares=squares))
            own = smoother.sample
            smoother = smoother.of(replace(own, method=replace(own.method, coefficients=True)))
            fits = self._unordered(call, smoother)
            if at_once:
                self._once("scatter", place, partial(inference.scatter_of, own, fits))
            return self._in_order(call, smoother, fits)

        with place.scope():
            fits = self._once("coefficients", place, compute) if at_once else compute()
            # The first part is the value at the query.
            parts = fits._replace(status=None, leverage=None)  # type: ignore[arg-type]
            fits = jax.tree.map(lambda a: a[:, 1:], parts)._replace(status=fits.status)
            answers = self._build_answers(call, fits, with_covariates=False)
            self._warn(answers, place)
            return call, answers

    def _unordered(self, call: Call, smoother: Smoother) -> LocalFits:
        """Those at the fit's own rows come in the sample's order."""
        uploads = call.place.host and not smoother.host
        points = jax.device_put(call.points) if uploads else call.points
        work = smoother.at_rows if points is None else partial(smoother.at, points)
        return interrupts.watched(work, self._sample.solver)

    def _in_order(self, call: Call, smoother: Smoother, fits: LocalFits) -> LocalFits:
        if call.points is None:
            fits = smoother.restore(fits, self._at_work(call.place)[0]._order)
        return fetch(fits) if call.place.host and not smoother.host else fits  # type: ignore[no-any-return]

    def _warn(self, answers: Answers, place: Placement) -> None:
        if not place.traced:
            fits, asked = answers
            counts = report.count_statuses(fits.status if asked is None else fits.status * asked)
            counts = counts * (fits.value.shape[-1] // fits.status.shape[-1])
            messages = report.describe(counts, "local fits", self._remedies)
            report.warn(messages + loss_inference.describe_unknown_stderr(answers, self._loss))

    def _values(self, answers: Answers, call: Call, order: int) -> Scaled:
        origin = call.place.cast(self._sample.y_origin)
        needless = order or (call.place.host and not origin.any())
        values = answers.fits.value if needless else answers.fits.value + origin
        return Scaled(answers.blanked(values), self._sample.y_exponent)

    def _eta(self, answers: Answers, call: Call) -> AnyArray:
        (eta,) = report.restore(predict=self._values(answers, call, 0))
        if isinstance(self._loss, Likelihood):
            xp, limit = namespace(eta), np.finfo(eta.dtype).max
            eta = xp.where(eta == limit, np.inf, xp.where(eta == -limit, -np.inf, eta))
        return self._shaped(eta, call, 0)

    def _loss_statistics(self, place: Placement) -> dict[str, Array]:
        smoother = self._smoother(place, Request())
        return self._once("loss", place, lambda: loss_inference.statistics(smoother))

    def _root_of_dispersion(self, place: Placement) -> AnyArray:
        """What the engines leave out of another loss's errors: (series,), or 1."""
        if (
            not isinstance(self._loss, Likelihood)
            or self._loss.known_dispersion
            or self._cov != "classic"
        ):
            return np.ones((), place.dtype)
        return self._loss_statistics(place)["dispersion"] ** 0.5

    def _scatter(self, place: Placement) -> inference.Scatter:
        return self._once(
            "scatter", place, lambda: inference.scatter(self._smoother(place, Request()))
        )

    def _residual_df(self, place: Placement, for_quantile: bool = False) -> Array:
        smoother, scatter = self._smoother(place, Request()), self._scatter(place)
        compute = partial(inference.residual_df, smoother, scatter, for_quantile)
        return self._once("quantile's df" if for_quantile else "df", place, compute)

    def _once[Tree](self, name: str, place: Placement, compute: Callable[[], Tree]) -> Tree:
        """Remember what takes a pass over all rows, and no query changes."""
        if place.traced:
            return compute()
        known = vars(self).setdefault("_statistics", {})
        if (name, place) not in known:
            known[name, place] = place.keep(compute())
        return known[name, place]  # type: ignore[no-any-return]

    def _stderr(self, answers: Answers, place: Placement) -> Scaled:
        squares, xp = answers.fits.squares, namespace(answers.fits.squares)
        assert squares is not None
        if self._loss:
            known = ~xp.isnan(squares)
            errors = xp.where(
                known, xp.where(known, squares, 0) * self._root_of_dispersion(place), np.nan
            )
        else:
            errors = xp.where(squares <= 0, 0, xp.sqrt(xp.where(squares <= 0, 1, squares)))
            scatter = self._scatter(place)
            errors = xp.where(scatter.delta1 > 0, errors * scatter.sigma, np.nan)
        errors = xp.where(answers.fits.estimable, errors, np.nan)
        return Scaled.spread(answers.blanked(errors), self._sample.y_exponent)

    def _shaped(self, values: AnyArray, call: Call, order: int) -> Array:
        """(m, parts, series) in the caller's shape."""
        parts = (self._schema.width,) if order and not self._schema.flat else ()
        return call.place.deliver(
            sharding.regroup(
                values.swapaxes(1, 2), (1, 1, 1), (call.query.shape, self._schema.series, parts)
            )
        )

    def _by_coefficient(self, name: str, scaled: Scaled, call: Call) -> Array:
        """(m, 1 + q, series) for scaled covariates, in the caller's units and shape."""
        spreads = self._sample.extent[self._sample.coordinates :]
        xp = namespace(spreads)
        own = xp.pad(xp.frexp(spreads)[1] - 1, (1, 0))
        exponent = scaled.exponent[None, None] - own[None, :, None]
        (values,) = report.restore(**{name: scaled._replace(exponent=exponent)})
        shapes = call.query.shape, values.shape[1:2], self._schema.series
        return call.place.deliver(sharding.regroup(values, (1, 1, 1), shapes))
