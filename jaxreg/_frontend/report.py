"""What an untraced call tells its user: one warning, and progress on a terminal."""

import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxreg._frontend import scaling
from jaxreg._frontend.placement import AnyArray, fetch, is_traced, namespace
from jaxreg._numerics.programs import program
from jaxreg._optim.status import FitWarning, Status

_REMEDIES = {
    Status.MAX_STEPS: "the search has not reached the minimum. Check that the loss has just "
    "one. For a descent, raise max_steps, or leave learning_rate and standardize at their defaults",
    Status.DIVERGED: "the cost grew or is not finite, so the result is NaN. Lower the learning "
    "rate, or check that the loss does not overflow",
    Status.INVALID: "the data or a setting was not valid, so the result is NaN",
}


def count_statuses(status: AnyArray) -> np.ndarray:
    """How often each `Status` occurs. Only these counts leave the device."""
    if isinstance(status, np.ndarray | np.generic):
        if not status.any():
            return np.array([status.size] + [0] * (len(Status) - 1))
        return np.bincount(np.ravel(status), minlength=len(Status))
    return fetch(_count_on_device(status))


@program()
def _count_on_device(status: AnyArray) -> AnyArray:
    return namespace(status).stack([(status == int(code)).sum() for code in Status])


def describe(counts: np.ndarray, what: str, remedies: Mapping[Status, str]) -> list[str]:
    remedies = {**_REMEDIES, **remedies}
    return [
        f"{code.name} in {counts[code]:,} of {counts.sum():,} {what}: {remedies[code]}."
        for code in Status
        if code != Status.OK and counts[code]
    ]


def warn(sentences: list[str]) -> None:
    """One `FitWarning`, at the caller's line."""
    if sentences:
        frame, depth = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("jaxreg."):
            frame, depth = frame.f_back, depth + 1
        warnings.warn(" ".join(sentences), FitWarning, stacklevel=depth)


def restore(**results: scaling.Scaled) -> list[AnyArray]:
    """Results in the caller's units, with a warning if their dtype cannot hold some."""
    found, sentences = scaling.restored(**results)
    warn(sentences)
    return list(found.values())


def status_text(status: Any) -> str:
    """A repr's account of some statuses."""
    if is_traced(status) or not hasattr(status, "dtype"):
        return "traced"
    counts = count_statuses(status)
    found = [(code.name, counts[code]) for code in Status if counts[code]]
    return found[0][0] if len(found) == 1 else ", ".join(f"{n} {name}" for name, n in found)


class _Bar(tqdm):
    _lock = threading.RLock()  # tqdm's own would fix the start method of `multiprocessing`
    monitor_interval = 0


def with_progress[T](
    items: Iterable[T], what: str, show: bool | None = None, total: int | None = None
) -> Iterable[T]:
    """A bar for work that takes over a second, if stderr is a terminal or `show` is set."""
    if sys.stderr is None or not (sys.stderr.isatty() if show is None else show):
        return items
    return _Bar(items, what, total, leave=bool(show), delay=0 if show else 1)
