"""From the caller's queries to the engines' points, and from their fits to answers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg._frontend import centring, checks, labels, ordering, scaling
from jaxreg._frontend.data import Query, Schema, as_points, read_aligned, read_query
from jaxreg._frontend.links import Link
from jaxreg._frontend.loess import coordinates
from jaxreg._frontend.loess.prepare import Origins
from jaxreg._frontend.placement import AnyArray, Placement, fetch, is_traced, namespace
from jaxreg._local.metrics import Metric
from jaxreg._local.sample import LocalFits, Sample
from jaxreg._numerics.extended import Pair
from jaxreg._optim.status import Status, failed

# How far a series is extrapolated with no query, as a fraction of the range of its own x.
_MAX_EXTRAPOLATION = 0.25


class Call(NamedTuple):
    """A method's queries."""

    points: AnyArray | None  # (m, columns of the sample's x); None for the fit's own rows
    query: Query
    link: Link
    place: Placement
    is_reordered: AnyArray = np.False_  # (): traced result of `check_row_labels`


class Answers(NamedTuple):
    fits: LocalFits  # in the caller's order
    asked: AnyArray | None  # (m, 1): False at missing queries; None if there are none

    def blanked(self, values: AnyArray) -> AnyArray:
        """Values (m, parts, series), with NaN where there is no answer."""
        xp, fits = namespace(values, self.fits.status), self.fits
        if xp is np and self.asked is None and not fits.status.any():
            return values
        blank = failed(fits.status) if self.asked is None else failed(fits.status) | ~self.asked
        blank = blank[:, None] if fits.determined is None else blank[:, None] | ~fits.determined
        return xp.where(blank, np.nan, values)


def _centred(values: AnyArray, origins: Origins, columns: slice, place: Placement) -> AnyArray:
    origin = Pair(*(part[columns] for part in place.cast(origins.x)))
    return centring.subtract(centring.split(values, place.dtype), origin)


def places_of(
    query: Query, metric: Metric, origins: Origins, schema: Schema, place: Placement
) -> AnyArray:
    """(m, p): a query's centred coordinates."""
    values = as_points(place.admit(query.values), query.shape, schema)
    checks.finite_query(values, "query")
    coordinates.require_latitudes(values, "query", metric)
    values = coordinates.of_points(values, metric, origins.periods, schema, place.dtype)
    return _centred(values, origins, slice(values.shape[1]), place)


def own_places(sample: Sample, order: AnyArray, place: Placement) -> AnyArray:
    """(n, p): the centred coordinates of the caller's rows."""
    rank = ordering.inverse(order)
    places = ordering.take_rows(place.cast(sample.x), rank)[:, : sample.coordinates]
    return namespace(places).where((rank < sample.known)[:, None], places, np.nan)


def as_engine_points(places: AnyArray, covariates: Any, origins: Origins, place: Placement) -> Any:
    """Centred coordinates (m, p), with any raw covariates (m, q) centred beside them."""
    if covariates is not None:
        own = _centred(place.admit(covariates), origins, slice(places.shape[1], None), place)
        places = namespace(places, own).hstack([places, own])
    return places if place.host else jnp.asarray(places)


def asked(call: Call, sample: Sample, order: AnyArray, with_covariates: bool) -> AnyArray | None:
    """(m, 1): which queries have no missing value; None if all are known to have none."""
    if call.points is not None:
        whole = namespace(call.points).isfinite(call.points).all(axis=1, keepdims=True)
        return None if call.place.host and whole.all() else whole
    if with_covariates and sample.method.covariates:
        rank = ordering.inverse(order)
        whole = namespace(sample.x).isfinite(sample.x).all(axis=1)
        return (ordering.take_rows(whole, rank) & (rank < sample.known))[:, None]
    if is_traced(sample.known) or fetch(sample.known) < len(order):
        return (ordering.inverse(order) < sample.known)[:, None]
    return None


def check_row_labels(
    checksums: labels.RowChecksums, schema: Schema, query: Query, **arguments: Any
) -> AnyArray:
    """Apply `labels.check_row_order` to `arguments` that pair with the fit's own rows."""
    is_reordered = np.False_
    for name, values in arguments.items():
        if values is None:
            continue
        if name == "covariates" and schema.covariates is not None:
            axes = read_query(values, name, schema.covariates).axes
        else:
            axes = read_aligned(values, name, schema, query).axes
        if axes:
            is_reordered = is_reordered | labels.check_row_order(checksums, axes[0], name)
    return is_reordered


@scaling.on_either
def _is_beyond_range(x: AnyArray, weights: AnyArray, known: AnyArray) -> AnyArray:
    """(n, 1 or series): whether sorted x (n, 1 + q) is too far from the rows that have weight."""
    xp = namespace(x, weights, known)
    x = x[:, :1]
    extent = scaling.range_of(xp.where(weights > 0, x, np.nan), None)
    margin = _MAX_EXTRAPOLATION * extent.most - _MAX_EXTRAPOLATION * extent.least
    is_beyond = (x < (extent.least - margin)[None]) | (x > (extent.most + margin)[None])
    return is_beyond & (xp.arange(len(x), dtype="int32") < known)[:, None]


def find_rows_outside_record(sample: Sample, order: AnyArray) -> AnyArray | None:
    """(n, 1 or series), in the caller's order: rows that a series is not extrapolated to.

    None if there are known to be none. Only one predictor with no period has such a limit.
    """
    method = sample.method
    has_all_rows = method.by_span and method.presence == "all"
    if has_all_rows or sample.coordinates > 1 or type(method.metric) is not Metric:
        return None
    if namespace(sample.weights, sample.known) is np:
        end_rows = sample.weights[[0, max(int(sample.known) - 1, 0)]]
        if end_rows.all():
            return None
    is_outside = _is_beyond_range(sample.x, sample.weights, sample.known)
    if not is_traced(is_outside) and not fetch(is_outside.any()):
        return None
    return ordering.take_rows(is_outside, ordering.inverse(order))


def override_status(fits: LocalFits, mask: AnyArray, status: Status) -> LocalFits:
    """Set `status` where `mask`, () or (m, 1 or series), is True, except for invalid series."""
    is_valid = fits.status != int(Status.INVALID)
    xp = namespace(fits.status, mask)
    return fits._replace(status=xp.where(mask & is_valid, int(status), fits.status))
