"""`fit_linear_stream`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._frontend import checks, report
from jaxreg._frontend.data import Data, read_data
from jaxreg._frontend.linear import fitting, routes
from jaxreg._frontend.linear.checksum import Checksum, compute_fit_checksum
from jaxreg._frontend.linear.result import LinearFit
from jaxreg._frontend.placement import fetch, reduce_in_pairs
from jaxreg._linear.accumulate import Reduction, reduce_rows
from jaxreg._linear.estimate import estimate_from
from jaxreg._linear.rows import Source
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import Scaling
from jaxreg._optim.reduced import Reduced, Triangle, merge, rescaled


def _reduce_once(source: Source, *_: Any) -> Reduction:
    return reduce_rows(source, strict=True)


@program()
def _apart(reduction: Reduction) -> Reduction:
    """A reduction of series that share rows, as one reduction for each series."""
    reduced, p = reduction.reduced, reduction.reduced.width

    def one(series: jax.Array) -> Reduction:
        factor, projection, remainder = reduced.triangle
        columns = jnp.append(jnp.arange(p), p + series)
        own = reduced._replace(
            origin=reduced.origin[columns],
            mean=reduced.mean[columns],
            triangle=Triangle(factor, projection[:, series, None], remainder[series, None]),
        )
        return reduction._replace(reduced=own, invalid=reduction.invalid[series, None])

    return jax.vmap(one)(jnp.arange(len(reduction.invalid)))


def _is_separate(reduction: Reduction) -> bool:
    return reduction.invalid.ndim == 2


@program()
def _merge_each(a: Reduced, b: Reduced) -> Reduced:
    return jax.vmap(merge)(a, b)


@program()
def _rescaled(reduction: Reduction, shift: Scaling) -> Reduction:
    if not _is_separate(reduction):
        return reduction._replace(reduced=rescaled(reduction.reduced, shift))
    each = Scaling(shift.y[:, None], jnp.broadcast_to(shift.weights, shift.y.shape))
    return reduction._replace(reduced=jax.vmap(rescaled)(reduction.reduced, each))


def _is_blank(data: Data, drop: bool) -> bool:
    """Whether all rows are deleted, by their weights or by a predictor with no values."""
    if not data.place.host:
        return False
    unweighted = data.weights is not None and not data.weights.any()
    return unweighted or (drop and bool(np.isnan(np.fmax.reduce(data.x)).any()))


class _Part(NamedTuple):
    """Some chunks' reduction. Its scaling suits all chunks up to the last of them."""

    reduction: Reduction
    scaling: Scaling


class _Stream:
    """Reads chunks in the form, precision and origin of the first that has rows."""

    def __init__(self, intercept: bool, ridge: Any, missing: str) -> None:
        self.intercept, self.ridge, self.missing = intercept, ridge, missing
        self.first: Data | None = None
        self.job: routes.Job | None = None
        self.blank: Any = None
        self.checksum: Checksum | None = None

    def _read(self, chunk: Any) -> Data | None:
        if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
            raise TypeError("A chunk must be a tuple (X, y) or (X, y, weights).")
        x, y, weights = (*chunk, None)[:3]
        like = None if self.first is None else self.first.schema
        data = read_data(x, y, weights, "X", self.ridge, self.first)
        if data.place.traced:
            raise TypeError("A stream cannot be traced. Use fit_linear under JAX transformations.")
        if not len(data.x):
            return None
        checks.columns(data.schema.width)
        if like is None and self.blank is not chunk and _is_blank(data, self.missing == "drop"):
            self.blank = chunk  # its placeholders must not set the columns' kinds and epochs
            return None
        if like is not None and (data.schema.width, data.schema.series) != (
            like.width,
            like.series,
        ):
            raise ValueError(
                f"It has {data.schema.width} column(s) and series {data.schema.series}, where the "
                f"first had {like.width} and {like.series}. Give every chunk the same columns."
            )
        self.first = self.first or data._replace(x=None, y=None, weights=None)
        # Names count from the first chunk that has them.
        old, new = self.first.schema, data.schema
        schema = old._replace(
            columns=old.columns if old.names else new.columns,
            series_axes=old.series_axes or new.series_axes,
            weighted=old.weighted or new.weighted,
        )
        self.first = self.first._replace(schema=schema)
        return data._replace(place=self.first.place)

    def _reduce(self, data: Data) -> _Part:
        with data.place.scope():
            drop = self.missing == "drop"
            job = routes.prepare(data, self.intercept, drop, self.ridge, "classic", like=self.job)
            self.job = job._replace(rows=jax.tree.map(lambda _: None, job.rows), is_used=None)
            self.checksum = fetch(compute_fit_checksum(data, job, self.checksum))
            reduction = routes.run(_reduce_once, job)
            if fetch(reduction.invalid).any():
                data.raise_on_bad_values(self.missing)
        # The device may share the chunk's memory, which its owner is free to refill next.
        return _Part(jax.block_until_ready(reduction), fetch(job.settings.scaling))

    def reductions(self, chunks: Iterable[Any]) -> Iterator[_Part]:
        for index, chunk in enumerate(chunks):
            try:
                data = self._read(chunk)
                if data is not None:
                    yield self._reduce(data)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"In chunk {index} (counting from 0): {error}") from error
        if self.first is None and self.blank is not None:
            yield from self.reductions([self.blank])
        if self.first is None:
            raise ValueError("The stream has no rows. Give at least one chunk that is not empty.")

    def combine(self, earlier: _Part, later: _Part) -> _Part:
        assert self.first is not None
        a, b = earlier.reduction, later.reduction
        shift = Scaling(*map(np.subtract, earlier.scaling, later.scaling, strict=True))
        with self.first.place.scope():
            if _is_separate(a) or _is_separate(b):
                a, b = (each if _is_separate(each) else _apart(each) for each in (a, b))
            if shift.y.any() or shift.weights.any():
                a = _rescaled(a, shift)
            reduced = (_merge_each if _is_separate(a) else merge)(a.reduced, b.reduced)
            return _Part(a._replace(reduced=reduced, invalid=a.invalid | b.invalid), later.scaling)


@program()
def _estimate_each(reductions: Reduction, settings: Any) -> Any:
    def one(reduction: Reduction, own: Any) -> Any:
        return estimate_from(reduction, None, None, routes.of_one_series(settings, own))

    return jax.vmap(one)(reductions, routes.per_series(settings))


def fit_linear_stream(
    chunks: Iterable[Any],
    *,
    intercept: bool = True,
    ridge: Any = 0.0,
    missing: str = "raise",
    progress: bool | None = None,
) -> LinearFit:
    """Fit a linear model in one pass over data that need not fit in memory.

    Args:
        chunks: Tuples (X, y) or (X, y, weights), of any lengths. The first with rows sets the
            columns and the precision.
        progress: Whether to show a progress bar; if None, only on a terminal.

    The other arguments, and the result, are `fit_linear`'s.
    """
    checks.drops_missing(missing)
    stream = _Stream(
        checks.flag(intercept, "intercept"), checks.nonnegative(ridge, "ridge"), missing
    )
    shown = report.with_progress(chunks, "chunks", progress)
    total = reduce_in_pairs(stream.combine, stream.reductions(shown)).reduction
    assert stream.first is not None
    assert stream.job is not None
    job = stream.job._replace(separate=_is_separate(total))
    with job.place.scope():
        if job.separate:
            estimate = _estimate_each(total, job.settings)
        else:
            estimate = estimate_from(total, None, None, job.settings)
        return fitting.finish(estimate, job, stream.first, missing, stream.checksum)
