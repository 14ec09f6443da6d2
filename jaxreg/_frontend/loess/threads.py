"""Concrete work on a CPU, cut into pieces of queries or of series for a pool of threads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg._frontend.ordering import fetch_rows, put_rows
from jaxreg._frontend.placement import AnyArray, in_parallel, padded, thread_count
from jaxreg._frontend.report import with_progress
from jaxreg._local import series
from jaxreg._local.plan import Plan
from jaxreg._local.sample import DOUBTFUL, LocalFits, Sample
from jaxreg._numerics import tiles

# Queries times values of y in one chunk of the direct engine, which then takes under a second.
_DIRECT_CHUNK_VALUES = 2**26
_ITERATIVE_CHUNK_VALUES = 2**20


def series_at_once(sample: Sample, queries: int) -> int:
    most = max(tiles.sizes().piece // 4 // (queries + len(sample.x)), 8)
    return sample.y.shape[1] if sample.y.shape[1] <= most else tiles.power_of_two_below(most)


def queries_at_once(
    sample: Sample, queries: int, asked: int, plan: Plan, window_fraction: float
) -> int:
    """Return a chunk length that divides the padded lengths, and is worth a call from a thread.

    `window_fraction` is the largest fraction of the rows that a span's window may hold.
    """
    if not series.is_one_group(sample) or len(sample.x) + queries <= 8192:
        return queries
    if sample.x.shape[1] > 1 or sample.method.loss:
        return 128 if asked <= 2048 else 512
    has_short_windows = sample.method.by_span and window_fraction * len(sample.x) < 200
    visits_long_windows = not plan.base and len(sample.x) > 65536 and not has_short_windows
    if (plan.sparse and plan.tile == 1) or visits_long_windows:
        return 256
    return 3072 if queries <= 65536 else 30720


def _each[Tree](piece: Callable[[int], Tree], starts: Sequence[int], what: str) -> list[Tree]:
    return list(with_progress(in_parallel(piece, starts), what, total=len(starts)))


def by_queries(
    fit: Callable[[np.ndarray, np.int32], LocalFits],
    points: np.ndarray,
    asked: int,
    length: int,
    may_give_up: bool = False,
) -> LocalFits:
    """fit(queries, how many are asked) over ordered points (m, p), joined on the host.

    With `may_give_up`, a few pieces go first. If those are mostly doubtful, the rest are marked
    as doubtful without being tried.
    """

    def piece(start: int) -> LocalFits:
        queries = padded(points[start : start + length], length)
        return fit(queries, np.int32(min(asked - start, length)))

    def untried(start: int, like: LocalFits) -> LocalFits:
        status: Any = np.zeros(like.status.shape, np.int8)
        status[: asked - start] = DOUBTFUL
        return like._replace(status=status)

    def join(*parts: np.ndarray) -> np.ndarray:
        return padded(np.concatenate(parts)[: len(points)], len(points))

    starts = range(0, asked, length)
    stride = len(starts) // thread_count()
    probes = starts[stride // 2 :: stride][: thread_count()] if may_give_up and stride > 2 else []
    found = dict(zip(probes, in_parallel(piece, probes), strict=True))
    rest = [start for start in starts if start not in found]
    if found and np.mean([np.asarray(f.status) == DOUBTFUL for f in found.values()]) > 0.7:
        found |= {start: untried(start, found[probes[0]]) for start in rest}
    else:
        found |= zip(rest, _each(piece, rest, "queries"), strict=True)
    return jax.tree.map(join, *(found[start] for start in starts))


def doubtful_pieces(
    refit: Callable[[np.ndarray, LocalFits], LocalFits],
    points: np.ndarray,
    fits: LocalFits,
    length: int,
) -> LocalFits:
    """refit(queries, their fits) on each piece of this length that has a doubtful query."""
    fits = jax.tree.map(np.array, fits)
    every = range(0, len(points), length)
    starts = [at for at in every if (fits.status[at : at + length] == DOUBTFUL).any()]

    def piece(start: int) -> None:
        own = jax.tree.map(lambda a: a[start : start + length], (points, fits))
        redone = refit(*jax.tree.map(lambda a: padded(a, length), own))
        jax.tree.map(lambda old, new: np.copyto(old, np.asarray(new)[: len(old)]), own[1], redone)

    _each(piece, starts, "hard queries")
    return fits


def is_first_of_equals(points: np.ndarray) -> np.ndarray:
    """(m,), for ordered points (m, p)."""
    return np.append(True, (np.diff(points, axis=0) != 0).any(axis=1))


def mended(
    mend: Callable[[np.ndarray, LocalFits], LocalFits],
    points: AnyArray,
    fits: LocalFits,
    doubtful: np.ndarray,
    sample: Sample,
) -> LocalFits:
    """mend(queries, their fits) on the doubtful ones alone, and once for those that are equal."""
    points = fetch_rows(points, doubtful)
    first = is_first_of_equals(points)
    points, waiting = points[first], jax.tree.map(lambda a: fetch_rows(a, doubtful[first]), fits)
    # An interrupt waits for the running chunks, in which each query may visit every row.
    length = 256
    if sample.method.loss is None:
        max_step = max(_DIRECT_CHUNK_VALUES // sample.y.size, 16)
    else:
        max_step = max(_ITERATIVE_CHUNK_VALUES // sample.y.size, 1)
    step = min(len(points) // 2 + 16, length, max_step)

    def piece(start: int) -> LocalFits:
        rows = np.arange(start, min(start + step, len(points)))
        queries = points[np.pad(rows, (0, length - len(rows)), mode="edge")]
        redone = mend(queries, jax.tree.map(lambda a: padded(a[rows], length), waiting))
        return jax.tree.map(lambda a: np.asarray(a)[: len(rows)], redone)

    def put(old: np.ndarray, *parts: np.ndarray) -> np.ndarray:
        return put_rows(old, doubtful, np.concatenate(parts)[np.cumsum(first) - 1])

    return jax.tree.map(put, fits, *_each(piece, range(0, len(points), step), "hard queries"))


def by_series[Tree](fit: Callable[[Sample], Tree], sample: Sample, width: int) -> Tree:
    """fit(a sample of `width` series) over all series, joined on the host."""
    parts, count = jax.tree.map(np.asarray, series.own_parts(sample)), sample.y.shape[1]

    def piece(start: int) -> Tree:
        first = min(start, count - width)  # the last piece overlaps the one before it
        own = jax.tree.map(lambda a: a[..., first : first + width], parts)
        return jax.tree.map(
            lambda a: np.broadcast_to(a, (*a.shape[:-1], width))[..., start - first :],
            fit(series.with_parts(sample, own)),
        )

    pieces = _each(piece, range(0, count, width), "series")
    return jax.tree.map(lambda *each: np.concatenate(each, axis=-1), *pieces)


def by_size[Tree](fit: Callable[[Sample], Tree], sample: Sample) -> Tree:
    """fit(the series that share one of `sizes`), joined on the host in their own order."""
    parts, count = jax.tree.map(np.asarray, series.own_parts(sample)), sample.y.shape[1]
    distinct, which = np.unique(parts.pop("sizes").T, axis=0, return_inverse=True)
    members = [np.flatnonzero(which.ravel() == k) for k in range(len(distinct))]

    def of_size(size: np.ndarray, own: np.ndarray) -> Tree:
        # Few counts of series mean few programs.
        width = (
            8 ** math.ceil(math.log(len(own), 8)) if len(own) <= 64 else len(own) + -len(own) % 256
        )
        chosen = np.pad(own, (0, width - len(own)), "edge")
        some = series.with_parts(sample, jax.tree.map(lambda a: a.take(chosen, axis=-1), parts))
        found = fit(replace(some, size=size.T, sizes=None))
        return jax.tree.map(
            lambda a: np.broadcast_to(a, (*a.shape[:-1], width))[..., : len(own)], found
        )

    found = map(of_size, distinct, members, strict=True)
    places = np.empty(count, int)
    places[np.concatenate(members)] = np.arange(count)
    return jax.tree.map(lambda *each: np.concatenate(each, axis=-1).take(places, axis=-1), *found)
