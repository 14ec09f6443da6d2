"""Small fits on the host share their programs, by way of zero columns and series."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg._linear.any_loss import Frame
from jaxreg._linear.estimate import Estimate, Settings
from jaxreg._linear.rows import Rows
from jaxreg._numerics import tiles


def resized(values: Any, *shape: int) -> Any:
    """Values cut, or filled up with zeros, to a shape."""
    values = np.asarray(values)
    common = tuple(map(slice, map(min, values.shape, shape, strict=True)))
    result = np.zeros(shape, values.dtype)
    result[common] = values[common]
    return result


def shared_shape(terms: int, series: int) -> tuple[int, int] | None:
    """The counts to fill up to, or None if these are too large to share a program."""
    if terms > tiles.PLAIN_TERMS or series > tiles.PLAIN_SERIES:
        return None
    return tiles.PLAIN_TERMS, 1 if series == 1 else tiles.PLAIN_SERIES


def padded_rows(rows: Rows, settings: Settings, terms: int, series: int) -> tuple[Rows, Settings]:
    x, basis, x_offset = rows.x, rows.basis, settings.x_offset
    if basis is None:
        x, x_offset = (
            resized(x, len(x), terms - 1),
            jax.tree.map(lambda a: resized(a, terms - 1), x_offset),
        )
    else:
        basis = replace(basis, kept=resized(basis.kept, terms - 1, 1), degree=terms - 1)
    scaling = settings.scaling._replace(y=resized(settings.scaling.y, series))
    y_offset = resized(settings.y_offset, series)
    return (
        replace(rows, x=x, y=resized(rows.y, len(x), series), basis=basis),
        replace(settings, x_offset=x_offset, y_offset=y_offset, scaling=scaling),
    )


def resized_frame(frame: Frame, terms: int) -> Frame:
    root, matrix = (resized(a, terms, terms) for a in (frame.root, frame.matrix))
    return frame._replace(origin=resized(frame.origin, terms - 1), root=root, matrix=matrix)


def resized_estimate(fit: Estimate, terms: int, series: int) -> Estimate:
    """An estimate, less any descent, with other counts of terms and series."""
    fit, p = jax.tree.map(np.asarray, fit._replace(descent=None)), len(fit.root) - 1
    square, table = (terms, terms), (terms, series)
    raw, meat = fit.raw, fit.meat
    if meat is not None:
        each = series, *square
        shapes: tuple[tuple[int, ...], ...] = each, square, table, (terms,), (series,), each, each
        shapes += (series, terms), (series, terms), (series,)
        meat = meat._make(
            a if a is None else resized(a, *shape) for a, shape in zip(meat, shapes, strict=True)
        )
    scaling = raw.scaling._replace(y=resized(raw.scaling.y, series))
    return fit._replace(
        **{name: resized(getattr(fit, name), *table) for name in ("theta", "coef")},
        **{name: resized(getattr(fit, name), *square) for name in ("root", "null")},
        **{name: resized(getattr(fit, name), series) for name in ("rss", "tss", "status", "steps")},
        origin=np.append(resized(fit.origin[:p], terms - 1), resized(fit.origin[p:], series)),
        raw=raw._make([resized(raw.matrix, *square), resized(raw.shift, *table), scaling]),
        meat=meat,
        noise=jax.tree.map(lambda a: resized(a, series), fit.noise),
        measures=jax.tree.map(lambda a: resized(a, series), fit.measures),
    )


def in_shared_shape(fit: Estimate, host: bool) -> Estimate:
    """The estimate filled up if that is worth it. Results must be cut to size again."""
    plain = host and fit.root.ndim == 2 and (fit.noise is None or fit.measures is not None)
    shape = shared_shape(*fit.coef.shape) if plain and fit.space is None else None
    return fit._replace(descent=None) if shape is None else resized_estimate(fit, *shape)
