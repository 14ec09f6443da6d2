"""How another loss reaches its rows: all at once, some series at a time, or piece by piece."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg._frontend.linear import padding, routes
from jaxreg._frontend.linear.host_rows import Padded, Pieces, from_host, rows_of
from jaxreg._frontend.linear.streamed import Reading, Streamed
from jaxreg._frontend.placement import AnyArray, fetch, in_parallel, is_traced, namespace
from jaxreg._linear import any_loss
from jaxreg._linear.any_loss import Frame, LossFit
from jaxreg._linear.estimate import Estimate, Meat, Noise, Record, Settings
from jaxreg._linear.rows import Rows, Source
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import by_precision
from jaxreg._numerics.loops import when
from jaxreg._numerics.programs import program
from jaxreg._optim.losses import Likelihood, at_levels, levels_of
from jaxreg._optim.minimise import minimise

_fit_tiny = program()(any_loss.fit_series)
_fit_small = program(effort="light")(any_loss.fit_series)
_fit_large = program(effort="threaded")(any_loss.fit_series)


def fit_resident(rows: Rows, frame: Frame, settings: Settings) -> LossFit:
    fit = _fit_tiny if rows.y.size <= 1024 else _fit_small if rows.y.size <= 8192 else _fit_large
    first = fit(rows, frame, settings)
    if not isinstance(settings.loss, Likelihood) or settings.solver is not None:
        return first
    doubtful = first.doubtful if is_traced(first) else fetch(first.doubtful)
    return when(doubtful.any(), lambda: fit(rows, frame, settings, first), first)


def _some_series(rows: Rows, settings: Settings, chosen: np.ndarray) -> tuple[Rows, Settings]:
    def own(values: Any) -> Any:
        return values if values is None or values.shape[-1] == 1 else values.take(chosen, axis=-1)

    solver = settings.solver and replace(settings.solver, init=own(settings.solver.init))
    loss = at_levels(settings.loss, own(levels_of(settings.loss)))
    scaling = settings.scaling._replace(y=own(settings.scaling.y))
    return (
        replace(rows, y=own(rows.y), offset=own(rows.offset)),
        replace(
            settings, solver=solver, loss=loss, scaling=scaling, y_offset=own(settings.y_offset)
        ),
    )


def _is_well_conditioned(root: np.ndarray) -> bool:
    scaled = root / np.abs(root).max(axis=1, keepdims=True)
    return bool(np.linalg.cond(scaled) < by_precision(root, single=5, double=100))


def _streamed(source: Pieces, frame: Frame, settings: Settings) -> LossFit:
    loss = at_levels(settings.loss, jax.tree.map(lambda a: a[0], levels_of(settings.loss)))
    unused = ~np.asarray(frame.root).any(axis=0)
    late = frame.status == 0 and _is_well_conditioned(np.asarray(frame.root)[~unused][:, ~unused])
    ridge = any_loss.ridge_of(frame, settings, settings.scaling.y[0])
    reading = jax.device_put(Reading(frame, loss, frame.root if late else None))
    objective = Streamed(source, reading, ridge and ridge.in_coordinates(frame.root), unused)
    found = any_loss.described(objective, minimise(objective), frame, settings)
    found = any_loss.again(objective, found, frame, settings) if found.doubtful else found
    return jax.tree.map(lambda a: np.asarray(a)[None], found)


def _on_host(source: Pieces, frame: Frame, settings: Settings) -> LossFit:
    rows, terms, most = source.rows, len(frame.root), tiles.sizes().piece
    count, series = rows.y.shape
    stream = count * terms > most // 2 and count > 4096 and settings.solver is None
    # Few series share their programs with other data. Many would pay too much for the padding.
    few = series <= tiles.PLAIN_SERIES
    length = max(tiles.capacity(count), 256) if few else 16 * tiles.ceil_div(count, 16)
    width = min(
        tiles.power_of_two_below(most / 4 / length), max(tiles.power_of_two_below(series / 4), 8)
    )
    width = 1 if series == 1 or stream or (few and count > 1024) else width
    shared = few and length <= 1024 and terms <= tiles.PLAIN_TERMS and settings.solver is None
    shared &= rows.basis is None or rows.x.shape[1] == 1

    def some(chosen: np.ndarray) -> LossFit:
        own, its_settings = _some_series(rows, settings, chosen)
        if stream:
            return _streamed(from_host(own, source.dtype), frame, its_settings)
        own, its_frame = Padded(own, length, source.dtype).resident(), frame
        if shared:
            own, its_settings = padding.padded_rows(own, its_settings, tiles.PLAIN_TERMS, width)
            its_frame = padding.resized_frame(frame, tiles.PLAIN_TERMS)
        return fit_resident(own, its_frame, its_settings)

    found = routes.some_at_a_time(some, series, width, map if stream else in_parallel)
    if not shared:
        return found
    return jax.tree.map(lambda a: a[(slice(None), *[slice(terms)] * (a.ndim - 1))], found)


def as_estimate(basis: Estimate, found: LossFit, settings: Settings) -> Estimate:
    """`basis` is the least-squares fit that gave the frame."""
    xp, (series, terms) = namespace(found.coef), found.coef.shape
    zeros: AnyArray = xp.zeros((terms, series), found.coef.dtype)
    shift = xp.concatenate([settings.y_offset[None], zeros[1:]])
    record = found.record and Record(*(xp.moveaxis(a, 0, -1) for a in found.record))
    square, errors = xp.zeros_like(found.errors.bread[0]), found.errors
    return basis._replace(
        theta=found.theta.T + shift,
        coef=found.coef.T,
        rss=zeros[0],
        tss=zeros[0],
        status=found.status,
        steps=found.steps,
        origin=xp.concatenate([basis.origin[: terms - 1], zeros[0]]),
        raw=basis.raw._replace(shift=shift, scaling=settings.scaling),
        descent=record,
        meat=Meat(
            errors.covariance,
            square,
            zeros,
            zeros[:, 0] != 0,
            ~errors.known,
            found.stretch,
            errors.bread,
        ),
        noise=Noise(errors.unit, found.df),
        measures=found.measures,
    )


def columns_alone(source: Source, settings: Settings) -> tuple[Source, Settings]:
    """The least-squares problem whose fit gives the frame: one series of zeros, with any gaps."""
    rows = rows_of(source)
    xp, first = namespace(rows.y), rows.y[:, :1]
    rows = replace(rows, y=xp.where(xp.isnan(first) & rows.drop, first, 0), offset=None)
    scaling, level = settings.scaling._replace(y=settings.scaling.y[:1]), settings.y_offset[:1]
    return (
        from_host(rows, source.dtype) if isinstance(source, Pieces) else rows,
        replace(
            settings,
            loss=None,
            solver=None,
            cov="classic",
            scored=False,
            scaling=scaling,
            y_offset=level,
        ),
    )


def fit(source: Source, basis: Estimate, settings: Settings) -> Estimate:
    if isinstance(source, Pieces):
        basis = jax.tree.map(np.asarray, basis)
        return as_estimate(basis, _on_host(source, Frame.of(basis), settings), settings)
    return as_estimate(basis, fit_resident(source.resident(), Frame.of(basis), settings), settings)
