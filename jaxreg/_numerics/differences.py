"""A slope from finite differences, for a function whose features may have any width."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SAFETY = 4.0  # how far rounding and truncation may exceed their estimates


class Slope(NamedTuple):
    value: float
    error: float
    sharp: bool  # enough to test a derivative


def finite_difference(
    f: Callable[[float], float], first: float, unit: float, limits: np.finfo, claimed: float
) -> Slope:
    """f′(0), by Richardson extrapolation at steps that grow fourfold from `first`.

    A step of 1 moves x by about its own size, and `unit` moves it by about 1. The slope can settle
    on several values, as terms round away at small steps and ripples average out at large ones.
    `claimed` only chooses among those, and ends the search early.
    """
    eps, tolerance, centre = float(limits.eps), float(limits.eps) ** 0.4, f(0.0)
    steps, changes, found = [first], [], []
    noise = float(limits.tiny)
    while steps[-1] <= 1024 * max(1.0, unit):
        changes.append((f(steps[-1]) - centre, f(-steps[-1]) - centre))
        if not np.isfinite(changes[-1]).all():
            break
        if len(changes) >= 3:
            (above, below), h = np.transpose(changes[-3:]), np.array(steps[-3:])
            odd, even = (above - below) / (2 * h), (above + below) / (2 * h)
            fine, coarse = (16 * odd[:2] - odd[1:]) / 15
            # The gap between the one-sided slopes, less its smooth part, shows noise and kinks.
            gap = even @ [256, -68, 1] / 189
            rounding = eps * np.abs(centre + np.array(changes[-3])).max()
            noise = max(noise, rounding, h[0] * abs(fine - coarse), h[0] * abs(gap))
            found.append((fine, SAFETY * noise / h[0], h[0]))
            if (
                abs(fine - claimed) - tolerance * abs(claimed)
                <= found[-1][1]
                < tolerance * abs(claimed)
            ):
                return Slope(fine, found[-1][1], True)
        steps.append(4 * steps[-1])
    if not found:
        return Slope(np.nan, np.inf, False)

    (values, errors, h), jumps = np.transpose(found), np.abs(changes).max(axis=1)
    flats, local_step = int(np.argmax(np.append(jumps[2 : len(h) + 2], 1) > 0)), min(1.0, unit) / 4
    # f may be constant over a real distance, as `floor` is, or until a change survives rounding.
    constant = flats and h[flats - 1] >= max(tolerance * local_step, 1000 * eps * unit)
    options = [Slope(0.0, errors[flats - 1], False)] if constant else []
    if 0 < flats < len(h):  # the first jump is then the size of that rounding
        errors[: flats + 2] = np.maximum(errors, SAFETY * jumps[flats + 2] / h)[: flats + 2]
    # The end of the first fall in error is the best that can be said without trusting large steps.
    ends = (h > local_step) | (errors > 2 * np.minimum.accumulate(errors))
    local = np.argmin(errors[: max(int(np.argmax(np.append(ends, True))), 1)])
    is_sharp = errors < max(1e-3, 10 * tolerance) * np.abs(values)
    sharp = [Slope(values[k], errors[k], True) for k in np.flatnonzero(is_sharp)]
    settled = [
        each
        for each in (*sharp, Slope(values[local], errors[local], bool(is_sharp[local])), *options)
        if not any(abs(s.value - each.value) <= each.error > s.error for s in sharp)
    ]
    agree = (s for s in settled if abs(s.value - claimed) <= s.error + tolerance * abs(claimed))
    return next(agree, settled[0])
