"""`fit_loess`."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg._frontend import checks, labels, losses, report
from jaxreg._frontend.data import Data, read_data, require_rows
from jaxreg._frontend.linear import covariance
from jaxreg._frontend.loess import robustness, selection
from jaxreg._frontend.loess.coordinates import read_metric
from jaxreg._frontend.loess.prepare import Prepared, prepare
from jaxreg._frontend.loess.result import LoessFit
from jaxreg._frontend.loess.smoother import Smoother
from jaxreg._frontend.placement import AnyArray, fetch, is_traced, namespace
from jaxreg._frontend.selection import Selection, at_an_end
from jaxreg._frontend.settings import (
    read_bandwidth,
    read_kernel,
    read_solver,
    solver_values,
)
from jaxreg._local.metrics import Metric, Sphere
from jaxreg._local.sample import Method, Request, Sample, neighbour_count
from jaxreg._numerics import terms
from jaxreg._optim.descent import GradientDescent
from jaxreg._optim.losses import Family
from jaxreg._optim.selection import Select
from jaxreg._optim.smooth import LEVERAGE_POWERS
from jaxreg._optim.status import Status

MAX_PREDICTORS = 8
MAX_TERMS = 128
_UNKNOWN_SHARE = 0.25  # plan for wide windows, since narrow ones cost little under any plan


def _require_enough(span: AnyArray, rows: int, count: int) -> None:
    """Refuse a concrete span that holds no more of the rows than there are terms."""
    held = int(neighbour_count(rows, np.asarray(fetch(span))))
    if rows and held <= count:
        digits = 10 ** (2 - math.floor(math.log10((count + 1) / rows)))
        least = math.ceil((count + 1) * digits / rows - 1e-9) / digits
        remedy = (
            f"Use a span of at least {least:g}, or"
            if rows > count
            else "Use a bandwidth, more rows, or"
        )
        raise ValueError(
            f"A span of {float(span):g} holds {held} of the {rows} rows, but a polynomial of "
            f"{count} term(s) needs {count + 1}. {remedy} a lower degree."
        )


def _share_held(size: AnyArray, prepared: Prepared) -> float:
    """About what share of the rows a window holds. It guides the plan, and no answer."""
    by_span = prepared.sample.method.by_span
    if is_traced(size) or (not by_span and is_traced(prepared.sample.extent)):
        return _UNKNOWN_SHARE
    size = np.asarray(fetch(size), float)
    if not by_span:
        shares = 2 * size / np.maximum(fetch(prepared.sample.extent)[: len(size)], 2 * size)
        size = np.prod(np.sort(shares)[: prepared.sample.method.metric.dimension(len(size))])
    # A fit carries this as static data, so few distinct values mean few compilations of a caller's.
    return 2.0 ** round(math.log2(min(max(float(size), 1e-12), 1)))


def _read_size(value: Any, by_span: bool, data: Data, metric: Metric) -> AnyArray:
    if by_span:
        return data.place.number(checks.positive(value, "span"))
    if isinstance(metric, Sphere):
        kilometres = data.place.number(checks.positive(value, "A great-circle bandwidth"))
        return namespace(kilometres).full(3, kilometres)
    return data.place.number(read_bandwidth(value, data.schema))


def _with_size(prepared: Prepared, size: AnyArray) -> Sample:
    """The sample with its span or bandwidth; INVALID if a traced one would have been refused."""
    sample = prepared.sample
    if not is_traced(size, prepared.counts):
        if sample.method.by_span:
            _require_enough(size, int(fetch(prepared.counts).max()), sample.terms)
        return replace(sample, size=size)
    usable = selection.is_usable(sample, size, prepared.counts)
    xp = namespace(usable)
    status = xp.where(usable, sample.status, int(Status.INVALID))
    return replace(sample, size=xp.where(usable, size, 1), status=status)


def _select(
    prepared: Prepared, candidates: AnyArray | None, select: Select, data: Data
) -> tuple[Selection, tuple[float, float]]:
    """The choice, and the least and the most of the rows that the candidates' windows hold."""
    if candidates is None:
        candidates = selection.default_candidates(prepared)
        candidates = jax.lax.stop_gradient(candidates) if is_traced(candidates) else candidates
    shares = [_UNKNOWN_SHARE]
    if not is_traced(candidates):
        shares = [_share_held(size, prepared) for size in fetch(candidates)]
    held = min(shares), max(shares)
    smoother = Smoother(prepared.sample, Request(), held, data.place.host, data.place.traced)
    shape = data.schema.series if select.per_series else None
    return selection.select(smoother, candidates, prepared.counts, select.criterion, shape), held


def _check_cov(cov: Any, loss: Family | None) -> None:
    if not isinstance(cov, str):
        raise TypeError(
            f"A local fit takes cov='classic' or 'HC0' to 'HC3', not a {type(cov).__name__}."
        )
    checks.one_of(cov, "cov", ("classic", *LEVERAGE_POWERS))
    covariance.check(cov, loss)
    if loss is not None and cov == "HC1":
        raise ValueError("HC1 needs the degrees of freedom of squared error. Use HC0, HC2 or HC3.")


def _warnings(fit: LoessFit, name: str) -> list[str]:
    counts = report.count_statuses(fit._sample.status)
    remedy = "no rows are left, so its results are NaN. Check the weights and missing values"
    return report.describe(counts, "series", {Status.NO_DATA: remedy}) + at_an_end(
        fit._selection, name, ("smallest", "largest")
    )


def fit_loess(
    x: Any,
    y: Any,
    *,
    covariates: Any = None,
    loss: Any = "squared",
    span: Any = None,
    bandwidth: Any = None,
    degree: int = 2,
    kernel: Any = None,
    metric: str = "euclidean",
    period: Any = None,
    weights: Any = None,
    offset: Any = None,
    robust_iters: int = 0,
    normalize: bool = True,
    tolerance: float = 0.0,
    solver: GradientDescent | None = None,
    cov: str = "classic",
    missing: str = "raise",
) -> LoessFit:
    """Fit a polynomial around each query, with weights that fall with distance.

    Values are those of R's `loess(surface="direct")`.

    Args:
        x: (n,) or (n, p) with up to eight predictors: an array, a list or a data frame. Columns
            may be dates.
        y: (n, *series). Trailing axes are separate series that share x.
        covariates: (n,) or (n, q). The fit is then β₀(x) + Σ βⱼ(x)·zⱼ, each β a local polynomial;
            with degree 0, geographically weighted regression. They play no part in distances.
        loss: "squared", "logistic", "poisson", "gamma", one of `jaxreg.losses`, or an elementwise
            JAX function of (eta, y) with two derivatives, where eta is the local polynomial.
        span: The share of the rows in each window, "auto", or a `Select`. It is 0.75 if neither
            this nor a bandwidth is given.
        bandwidth: The window's half-width in x's units; for the Gaussian kernel, its standard
            deviation. One value, one for each predictor, "auto", or a `Select`.
            With dates, a time span.
        degree: 0 to 3 for one predictor, and 0 to 2 for several.
        kernel: A name from `jaxreg.kernels`, or a JAX function of u = distance / radius, which is
            cut off past u = 1. Tricube for a span and Gaussian for a bandwidth if None.
        metric: "euclidean", or "great_circle" for x of (longitude, latitude) in degrees. A
            bandwidth is then in kilometres, and derivatives are per kilometre east and north.
        period: After how long x repeats: one value, or one for each predictor, with None for
            those that do not. With dates, a time span.
        weights: (n,) or y's shape. Precisions; a zero deletes its row.
        offset: (n,) or y's shape. A known part of eta, such as the log of an exposure.
        robust_iters: Passes that reweight each series by its residuals; 3 is usual.
        normalize: Whether a span measures several predictors in their trimmed deviations.
        tolerance: If above 0, `predict` may interpolate between exact fits, to within this
            fraction of y's standard deviation. It takes effect for up to three predictors, with
            squared error and no covariates, period or great circles.
        solver: None for Newton's method, or a `GradientDescent` on each query's own cost.
        cov: "classic" for errors of one variance, or "HC0" to "HC3" for noise that varies with x.
        missing: "raise", or "drop" to fit each series on the rows that it has.

    Returns:
        A `LoessFit`. The local fits are computed when its methods ask for them.
    """
    if span is not None and bandwidth is not None:
        raise ValueError("Give span or bandwidth, not both: each sets the size of the windows.")
    by_span = bandwidth is None
    name, given = ("span", 0.75 if span is None else span) if by_span else ("bandwidth", bandwidth)
    select: Select | None = checks.selection(given, name)
    drop, normalize = checks.drops_missing(missing), checks.flag(normalize, "normalize")
    robust_iters = checks.whole(robust_iters, "robust_iters", 0, 1000)
    allowed = checks.nonnegative(tolerance, "tolerance")
    checks.solver(solver)
    if solver is not None and solver.batch_size is not None:
        raise ValueError("LOESS descends on whole windows, so leave batch_size out.")
    shape = read_kernel(("tricube" if by_span else "gaussian") if kernel is None else kernel)

    loss = losses.read_loss(loss, solver)
    losses.check_criterion(loss, select)
    _check_cov(cov, loss)
    if loss is not None and robust_iters:
        raise ValueError(
            "robust_iters reweights squared errors, so it does not go with another loss. Use a "
            "robust loss alone, such as losses.Bisquare()."
        )

    settings = given if select is None else select.candidates, solver_values(solver), shape, loss
    raw_y = losses.needs_raw_y(loss, solver)
    data = read_data(
        x, y, weights, "x", (settings, period), raw_y=raw_y, offset=offset, covariates=covariates
    )
    require_rows(data)
    data, loss = losses.suited(data, loss, missing)
    home, schema, p = data.place, data.schema, data.schema.width
    place = home.for_work_on(data.y.size)
    checks.limit(p, MAX_PREDICTORS, "predictors", "Use fewer, or check that x is not transposed.")
    degree = checks.whole(
        degree, "degree" if p == 1 else "With several predictors, degree", 0, 3 if p == 1 else 2
    )
    q = schema.covariates.width if schema.covariates else 0
    count = len(terms.exponents(p, degree)) * (1 + q)
    checks.limit(count, MAX_TERMS, "terms in a local fit", "Use fewer covariates, or degree=0.")

    with home.scope():
        distance = read_metric(metric, period, schema, place.dtype)
        euclidean = type(distance) is Metric
        if place is not home:
            # Coordinates are made from x in double precision, which the host always has.
            names = ["y", "weights", "offset", "covariates", *(["x"] if euclidean else [])]
            arrays = {name: getattr(data, name) for name in names}
            data = data._replace(**jax.device_put(arrays), place=place)
        size = candidates = found = None
        if select is None:
            size = _read_size(given, by_span, data, distance)
            if by_span and place.traced and not is_traced(size):
                _require_enough(size, len(data.x), count)
        elif select.candidates is not None:
            listed = [_read_size(each, by_span, data, distance) for each in select.candidates]
            candidates = namespace(*listed).stack(listed)
        descent = read_solver(solver, place, degree, schema)
        method = Method(shape, loss, degree, by_span, metric=distance, covariates=q)
        prepared = prepare(data, method, drop, normalize, None if by_span else size)
        sizes: AnyArray = None
        if select is not None:
            found, shares = _select(prepared, candidates, select, data)
            size = found.best
            if select.per_series and schema.series:
                sizes = size.reshape(-1, *found.candidates.shape[1:]).T
                size, sizes = sizes.max(axis=-1), place.keep(sizes)
        if sizes is None:
            shares = (_share_held(size, prepared),) * 2
        sample = replace(_with_size(prepared, size), solver=descent, sizes=sizes)
        if robust_iters:
            smoother = Smoother(sample, Request(), shares, place.host, place.traced)
            sample = robustness.reweighted(smoother, robust_iters)
        exact = is_traced(allowed) or p > 3 or loss or q or not euclidean or sizes is not None
        within = 0.0 if exact else float(fetch(allowed))
        checksums = labels.compute_row_checksums(data.row_axes)
        made = LoessFit(
            sample, prepared.order, prepared.origins, found, checksums, schema, shares, within, cov
        )
        fit = home.keep(made)
        if place.traced:
            # Concrete checksums let the fit's methods raise inside the same trace.
            fit = replace(fit, _row_checksums=checksums)
        if place is not home:
            fit._on_accelerator(made)
        if not place.traced:
            report.warn(_warnings(fit, name))
    return fit
