"""Many series on the same few rows. The fit is linear in y, so one banded matrix serves all."""

from dataclasses import replace

import numpy as np

from jaxreg._frontend.placement import AnyArray
from jaxreg._local import series
from jaxreg._local.sample import Sample

_BAND = 128  # queries that share a run of rows


def pays(sample: Sample) -> bool:
    rows, count = sample.y.shape
    return series.is_linear(sample) and rows <= 4096 and count >= 2 * rows


def with_responses(sample: Sample, y: AnyArray) -> Sample:
    """The rows and weights of a sample's first series, with another y (n, any)."""
    zeros = np.zeros(y.shape[1], y.dtype)
    return replace(
        series.first_of(sample),
        y=y,
        y_origin=zeros,
        y_rounded_at=zeros,
        y_exponent=zeros.astype(np.int32),
    )


def applied(operator: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(m, parts, series), for an operator (m, parts, n) of ordered queries and y (n, series)."""
    values = np.empty((*operator.shape[:2], y.shape[1]), y.dtype)
    for start in range(0, len(operator), _BAND):
        band = operator[start : start + _BAND].reshape(-1, len(y))
        used = np.flatnonzero(band.any(axis=0))
        rows = slice(used[0], used[-1] + 1) if len(used) else slice(0)
        np.matmul(band[:, rows], y[rows], out=values[start : start + _BAND].reshape(len(band), -1))
    return values
