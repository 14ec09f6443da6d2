"""What can be asked of a LOESS fit."""

from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxreg._frontend import (
    checks,
    intervals,
    losses,
    report,
)
from jaxreg._frontend.data import (
    Query,
    read_new_weights,
    read_point,
)
from jaxreg._frontend.linear import fitting
from jaxreg._frontend.linear.result import LinearFit
from jaxreg._frontend.loess import inference
from jaxreg._frontend.loess.fitted import Fitted
from jaxreg._frontend.loess.local import local_polynomial
from jaxreg._frontend.loess.summary import LoessSummary, settings_text, size_text, summarise
from jaxreg._frontend.placement import (
    AnyArray,
    Placement,
    is_traced,
    namespace,
    padded,
)
from jaxreg._frontend.scaling import Scaled
from jaxreg._frontend.selection import Selection
from jaxreg._linear.estimate import Noise
from jaxreg._local.metrics import Sphere
from jaxreg._local.sample import Request, Squares
from jaxreg._numerics.arrays import pytree
from jaxreg._optim.status import Status


@pytree
class LoessFit(Fitted):
    """A local regression: an immutable pytree that holds the data, ready for any query.

    A query mirrors x: any shape for (n,), and (..., p) for (n, p). None means x itself, in the
    caller's order. Results have the queries' shape, followed by the series'. With
    covariates, a query needs those too: one set for all its points, or one for each.

    With no query and one predictor that has no period, a row outside a series' range of x by more
    than a quarter of that range is NaN, with status `NO_DATA`. An explicit query extrapolates.
    """

    @property
    def span(self) -> Array | None:
        """The share of the rows in each window, or one for each series; None with a bandwidth."""
        return self._size if self._sample.method.by_span else None

    @property
    def bandwidth(self) -> Array | None:
        """One value, or (p,) for Euclidean x (n, p); a time span for dates. None with a span."""
        return None if self._sample.method.by_span else self._as_given(self._size)

    @property
    def selection(self) -> Selection | None:
        """How the span or the bandwidth was chosen, or None."""
        found = self._selection
        if found is None or self._sample.method.by_span:
            return found
        return Selection(
            self._as_given(found.candidates), found._scores, self._as_given(found.best)
        )

    @property
    def robust_weights(self) -> Array:
        """y's shape: the weights of the last robust pass, or ones; zero on deleted rows."""
        sample, place = self._sample, Placement.of([self._sample.y])
        with place.scope():
            xp = namespace(sample.y)
            weights = (sample.weights > 0) * (
                xp.ones_like(sample.y) if sample.robust is None else sample.robust
            )
            weights = xp.take_along_axis(weights, xp.argsort(self._order)[..., None], axis=-2)
            return weights.reshape(weights.shape[:-1] + self._schema.series)

    def predict(
        self,
        query: Any = None,
        *,
        covariates: Any = None,
        offset: Any = None,
        scale: str = "response",
    ) -> Array:
        """The local polynomial's value at each query, plus any `offset`, through the inverse link.

        With scale="link", it is eta itself. Without an offset, a Poisson fit gives the rate.
        """
        call = self._call(query, "predict(query)", covariates, offset, scale)
        with call.place.scope():
            answers = self._ask(call, Request(), self._tolerance)
            return call.link.value(self._eta(answers, call), call.place)

    def derivative(
        self, query: Any = None, order: int = 1, *, covariates: Any = None, scale: str = "response"
    ) -> Array:
        """The derivative of the local fit, with a last axis of p if x was (n, p).

        This holds the window still. `jax.grad` of `predict` also moves it, and so differs.
        """
        order = self._checked_order(order)
        if not order:
            return self.predict(query, covariates=covariates, scale=scale)
        call = self._call(query, "derivative(query)", covariates, None, scale)
        with call.place.scope():
            answers = self._ask(call, Request(order))
            (values,) = report.restore(derivative=self._values(answers, call, order))
            return self._shaped(values, call, order)

    def stderr(
        self,
        query: Any = None,
        order: int = 0,
        *,
        covariates: Any = None,
        offset: Any = None,
        scale: str = "response",
    ) -> Array:
        """The standard error of `predict`, or of `derivative` of some order."""
        order = self._checked_order(order, offset)
        call = self._call(query, "stderr(query)", covariates, offset, scale)
        with call.place.scope():
            answers = self._ask(call, Request(order, squares=Squares.VARIANCE))
            (errors,) = report.restore(stderr=self._stderr(answers, call.place))
            errors = self._shaped(errors, call, order)
            if order or call.link.loss is None:
                return errors
            return call.link.stderr(self._eta(answers, call), errors, call.place)

    def interval(
        self,
        query: Any = None,
        level: Any = 0.95,
        kind: str = "confidence",
        weights: Any = None,
        *,
        order: int = 0,
        covariates: Any = None,
        offset: Any = None,
        scale: str = "response",
    ) -> tuple[Array, Array]:
        """(lower, upper) for the smooth at each query, or with kind="prediction" for new points.

        A prediction interval on a weighted fit needs the new points' `weights`. The band is
        pointwise, and does not allow for the smoother's bias. Its ends are found on the link's
        scale, so they stay within the response's range. With an `order`, it is the band of that
        `derivative`, and is symmetric about it.
        """
        level = checks.level(level)
        losses.check_interval(self._loss, kind)
        order = self._checked_order(order, offset)
        if order and kind == "prediction":
            raise ValueError("A derivative is never observed, so it has only kind='confidence'.")
        call = self._call(query, "interval(query)", covariates, offset, scale, weights, level)
        weights, place = read_new_weights(weights, kind, self._schema, call.query), call.place
        with place.scope():
            answers = self._ask(call, Request(order, squares=Squares.VARIANCE))
            if self._loss:
                quantile = intervals.normal_quantiles(place.number(level))
            else:
                df = self._residual_df(place, for_quantile=True)
                quantile = intervals.quantiles(level, df, place).reshape(self._schema.series)
            noise = None
            if weights is not None:
                noise = Scaled.sigma(self._scatter(place).sigma, self._sample.scaling)
            stderr = self._stderr(answers, place)
            if self._cov != "classic" and self._sample.robust is not None:
                # A window that robustness rejects would fall back on the estimated precisions.
                answers = self._ask(call, Request(order), warn=False)
            value, shaped = (
                self._values(answers, call, order),
                partial(self._shaped, call=call, order=order),
            )
            quantile = place.deliver(
                quantile[..., None] if order and not self._schema.flat else quantile
            )
            band = intervals.interval(value, stderr, quantile, noise, weights, shaped)
            return place.deliver(band if order else call.link.interval(band, place))

    def coefficients(self, query: Any = None) -> Array:
        """(..., 1 + q, *series): the intercept and each covariate's coefficient, in eta.

        A covariate that a window does not determine, such as one that is constant there, is left
        out of that fit, and its coefficient is NaN.
        """
        call, answers = self._coefficients(query, "coefficients(query)", errors=False)
        with call.place.scope():
            origin = call.place.cast(self._sample.y_origin)
            values = answers.fits.value + padded(origin[None], answers.fits.value.shape[1])[None]
            scaled = Scaled(answers.blanked(values), self._sample.y_exponent)
            return self._by_coefficient("coefficients", scaled, call)

    def coefficient_stderr(self, query: Any = None) -> Array:
        """The standard errors of `coefficients`."""
        call, answers = self._coefficients(query, "coefficient_stderr(query)", errors=True)
        with call.place.scope():
            errors = self._stderr(answers, call.place)
            return self._by_coefficient("coefficient_stderr", errors, call)

    def status_at(self, query: Any = None) -> Array:
        """The `Status` code of each query and series. It emits no warning."""
        call = self._call_for_places(query, "status_at(query)")
        with call.place.scope():
            fits, asked = self._ask(call, Request(), warn=False)
            xp = namespace(fits.status)
            status = (
                fits.status
                if asked is None
                else xp.where(
                    asked | (fits.status == int(Status.INVALID)), fits.status, int(Status.NO_DATA)
                )
            )
            return self._shaped(
                xp.broadcast_to(status[:, None], fits.value.shape).astype("int32"), call, 0
            )

    def local(self, point: Any) -> LinearFit:
        """One query's polynomial in raw x: the linear fit with that query's kernel weights.

        Its errors, sigma and degrees of freedom are this LOESS's own. With great circles, x is
        in kilometres east and north of the point. With covariates, it is a linear fit on all
        terms, whose x is measured from the point.
        """
        query = Query(read_point(point, "point", self._schema), ())
        call = self._call_for_places(query, "local(point)")
        with call.place.scope():
            sample, origin = call.place.cast((self._sample, self._origins.x))
            if self._cov != "classic":
                sample = self._smoother(call.place, Request(squares=Squares.VARIANCE)).sample
                sample = call.place.keep(sample)
            assert call.points is not None
            if self._loss:
                noise = Noise(self._root_of_dispersion(call.place), None)  # type: ignore[arg-type]
            else:
                noise = Noise(self._scatter(call.place).sigma, self._residual_df(call.place))
            fit, sentences = local_polynomial(
                sample, call.points[0], query.values, origin, noise, self._schema, call.place
            )
            if not call.place.traced:
                fitting.warn(fit, sentences, self._remedies)
            return fit

    def summary(self) -> LoessSummary:
        """The residual scale and the degrees of freedom."""
        place, sample = self._call(None, "summary()").place, self._sample
        with place.scope():
            if self._loss:
                return summarise(sample, self._loss_statistics(place), 0, self._schema, place)
            members = inference.members(self._scatter(place), self._residual_df(place))
            return summarise(sample, *place.keep(members), self._schema, place)

    def __repr__(self) -> str:
        sample, method = self._sample, self._sample.method
        if is_traced(self) or getattr(sample.known, "shape", None) != ():
            return "LoessFit(traced or batched)"
        size = size_text(
            None if sample.sizes is not None else sample.size, method, self._schema, "="
        )
        series = f", series={self._schema.series}" if self._schema.series else ""
        return (
            f"LoessFit({len(self._order):,} rows{series}, {size}, degree={method.degree}, "
            f"kernel={method.kernel.name!r}{settings_text(method, self._schema)})"
        )

    @property
    def _size(self) -> Array:
        found = self._selection
        return self._sample.size if found is None or self._sample.sizes is None else found.best  # type: ignore[no-any-return]

    def _as_given(self, bandwidths: AnyArray) -> AnyArray:
        with Placement.of([bandwidths]).scope():
            single = self._schema.flat or isinstance(self._sample.method.metric, Sphere)
            values = bandwidths[..., 0] if single else bandwidths
        if isinstance(bandwidths, np.ndarray) and all(
            u.kind != "number" for u in self._schema.units
        ):
            unit, ticks = ("ns", 1e9) if values.max() < 1e9 else ("us", 1e6)
            values = np.round(values * ticks).astype(f"timedelta64[{unit}]")
            coarser = (values.astype(f"timedelta64[{unit}]") for unit in ("D", "h", "m", "s"))
            values = next((whole for whole in coarser if np.all(whole == values)), values)
        return values[()] if isinstance(values, np.ndarray) else values

    def _checked_order(self, order: Any, offset: Any = None) -> int:
        degree = self._sample.method.degree
        order = checks.whole(order, f"order (of a fit of degree {degree})", 0, degree)
        if order and offset is not None:
            raise ValueError("A derivative is that of the fit without an offset. Leave offset out.")
        return order  # type: ignore[no-any-return]
