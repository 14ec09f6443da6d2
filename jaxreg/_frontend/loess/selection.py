"""Choosing a span or a bandwidth: one fit for each candidate, scored by its leverages."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import _jax
from jaxreg._frontend.loess import loss_inference
from jaxreg._frontend.loess.prepare import Prepared
from jaxreg._frontend.loess.smoother import Smoother
from jaxreg._frontend.placement import AnyArray, fetch, namespace
from jaxreg._frontend.report import with_progress
from jaxreg._frontend.selection import Selection
from jaxreg._local.metrics import Sphere
from jaxreg._local.sample import LocalFits, Request, Sample, Squares, neighbour_count
from jaxreg._numerics.arrays import nonzero_or_one
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import exponent_of, ldexp
from jaxreg._optim.selection import Scores, Tally, best_of, is_pinned, scores_of, tally

_DEFAULT_CANDIDATES = 20


def default_candidates(prepared: Prepared) -> AnyArray:
    """(20,) spans or (20, p) bandwidths, from windows of a few rows to all of them."""
    sample, xp = prepared.sample, namespace(prepared.counts, prepared.sample.extent)
    rows = xp.maximum(prepared.counts.max(), 1).astype(sample.x.dtype)
    least = xp.minimum(xp.maximum((2 * sample.terms + 2) / rows, rows**-0.6), 0.5)
    spans = least ** np.linspace(1, 0, _DEFAULT_CANDIDATES, dtype=sample.x.dtype)
    if sample.method.by_span:
        return spans
    extent, metric = sample.extent[: sample.coordinates], sample.method.metric
    if isinstance(metric, Sphere):
        extent = xp.broadcast_to(extent.max(), extent.shape)
    extent = xp.where(extent > 0, extent, 1)
    narrowest = (1 / 8 if sample.method.kernel.is_gaussian else 1 / 2) ** np.linspace(
        1, 0, _DEFAULT_CANDIDATES, dtype=sample.x.dtype
    )
    return (spans ** (1 / metric.dimension(len(extent))) * narrowest)[:, None] * extent


def is_usable(sample: Sample, size: AnyArray, counts: AnyArray) -> AnyArray:
    """Whether a span or bandwidth is positive, and a span enough for the longest series."""
    xp = namespace(size, counts)
    size = xp.asarray(size)
    usable = xp.all(xp.isfinite(size) & (size > 0))
    if not sample.method.by_span:
        return usable
    rows = counts.max()
    return usable & (
        (neighbour_count(rows, xp.where(usable, size, 1)) > sample.terms) | (rows == 0)
    )


@program()
def _exponent_for_squares(sample: Sample) -> Array:
    return exponent_of(jnp.max(jnp.abs(sample.y), axis=0))


@program()
def _tally(
    sample: Sample, fits: LocalFits, exponent: Array, usable: Array, pinned: Array
) -> tuple[Array, Tally]:
    assert fits.leverage is not None
    if sample.method.loss is None:
        leverage = sample.weights * fits.leverage
        residuals = (sample.y - fits.value[:, 0]) * ldexp(jnp.ones_like(sample.y[:1]), -exponent)
        sums = tally(residuals, leverage, sample.weights)
    else:
        leverage, sums = loss_inference.tallies(sample, fits)
    failed = ~usable | (sample.status != 0)
    sums = sums._replace(weight_sum=jnp.where(failed, jnp.nan, sums.weight_sum))
    return pinned & (is_pinned(leverage) | ~usable), sums


@program("criterion", "shape")
def _choose(
    sample: Sample,
    candidates: Array,
    tallies: Tally,
    pinned: Array,
    criterion: str,
    shape: tuple[int, ...] | None,
) -> Selection:
    exponent = _exponent_for_squares(sample)
    y, weights = ldexp(sample.y, -exponent), sample.weights
    excused = tally(y, jnp.zeros_like(y), jnp.where(pinned, weights, 0))
    mean_square = jnp.sum(weights * y**2, axis=0) / nonzero_or_one(weights.sum(axis=0))
    loss = sample.method.loss
    if loss is not None:
        mean_square, exponent = 0 * mean_square, 0 * exponent
    sizes = candidates.reshape(len(candidates), -1).sum(axis=1)

    def choice(sums: Any) -> tuple[Scores, Array]:
        scores = scores_of(*sums, criterion, loss)  # type: ignore[call-arg]
        return scores, best_of(candidates, scores, sizes)

    sums = tallies, excused, mean_square, sample.y_exponent + exponent
    if shape is None:
        return Selection(candidates, *choice(sums))
    scores, best = jax.vmap(choice, -2, (1, 0))(jax.tree.map(lambda a: a[..., None], sums))
    scores = jax.tree.map(lambda a: a.reshape(len(a), *shape), scores)
    return Selection(candidates, scores, best.reshape(shape + best.shape[1:]))


def select(
    smoother: Smoother,
    candidates: AnyArray,
    counts: AnyArray,
    criterion: str,
    shape: tuple[int, ...] | None,
) -> Selection:
    """Scores are those of the plain fit by the direct solver.

    `shape` is that of the series, if each gets a choice of its own.
    """
    sample = replace(smoother.sample, solver=None)
    if not smoother.traced and not smoother.is_plain():
        sample = jax.device_put(sample)
    exponent = _exponent_for_squares(sample)
    request = Request(
        leverage=True, squares=Squares.VARIANCE if sample.method.loss else Squares.NONE
    )

    def score(pinned: AnyArray, size: AnyArray) -> tuple[Array, Tally]:
        usable = is_usable(sample, size, counts)
        trial = replace(sample, size=namespace(usable).where(usable, size, 1))
        return _tally(trial, smoother.of(trial, request).at_rows(), exponent, usable, pinned)

    pinned: AnyArray = np.ones(sample.weights.shape, bool)
    if smoother.traced:
        pinned, tallies = _jax.scan(
            jax.checkpoint(score), jnp.ones_like(sample.y, bool), jnp.asarray(candidates)
        )
    else:
        each = []
        for size in with_progress(fetch(candidates), "candidates"):
            pinned, sums = score(pinned, size)
            each.append(fetch(sums))
        tallies = jax.tree.map(lambda *sums: np.stack(sums), *each)
    return _choose(sample, candidates, tallies, pinned, criterion, shape)
