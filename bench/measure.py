"""Timing one piece of work beside its peer."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np


class Absent(Exception):
    """A peer or a device is not on this machine."""


class Timing(NamedTuple):
    seconds: float
    answer: Any = None  # ours, or the first part of its last axis; None if the peer is jaxreg


class Case(NamedTuple):
    work: str
    ours: Callable
    peer_name: str = ""
    peer: Callable | None = None  # gives the peer's `Timing`
    target: float | None = None  # the least ratio of the peer's time to ours
    error: Callable | None = None  # of our result, against `jaxreg.reference`
    budget: float | None = None  # the most seconds, where the target is a time
    once: bool = False  # only the first call counts
    allowed: float = 1e-6  # the peer's median difference from our answer, over our largest value
    comparable: Callable = np.asarray  # our result, as the peer gives it


def clock(work):
    start = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - start, result


def warm_seconds(work):
    """The median of warm calls: about a second of them, and at least three unless they are slow."""
    times = [clock(work)[0]]
    while len(times) < 200 and sum(times) < (1 if len(times) >= 3 else 4):
        times.append(clock(work)[0])
    return statistics.median(times)


def timed(work, scaled_by=1):
    """A peer's timer. One that takes many seconds has no warm-up to speak of, and runs once."""

    def timing():
        first, answer = clock(work)
        return Timing(scaled_by * (first if first > 3 else warm_seconds(work)), answer)

    return timing


def own(work):
    """A timer for jaxreg as its own peer, whose first call compiles and never counts."""

    def timing():
        clock(work)
        return Timing(warm_seconds(work))

    return timing


def _difference(case, result, answer):
    ours, answer = np.asarray(case.comparable(result)), np.asarray(answer)
    gaps = np.abs(answer - ours[..., : answer.shape[-1]])
    gaps /= np.nanmax(np.abs(ours))
    # The median, since peers treat a few nearly singular windows in their own ways.
    if not np.nanmedian(gaps) <= case.allowed:
        raise AssertionError(f"{case.peer_name} gives another answer on {case.work}")
    return float(np.nanmax(gaps))


def peak_mib():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def measure(case):
    before = peak_mib()
    first, result = clock(case.ours)
    seconds = first if case.once else warm_seconds(case.ours)
    record = {"work": case.work, "seconds": seconds, "first": first, "peer": case.peer_name}
    record |= {"target": case.target, "budget": case.budget, "peak": peak_mib()}
    record["growth"] = record["peak"] - before
    record["error"] = None if case.error is None else float(case.error(result))
    record["peer_seconds"] = record["difference"] = None
    with suppress(Absent, ImportError):
        if case.peer is not None:
            record["peer_seconds"], answer = case.peer()
            record["difference"] = None if answer is None else _difference(case, result, answer)
    return record
