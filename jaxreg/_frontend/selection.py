"""The outcome of a choice among candidates, as the user sees it."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreg._frontend import report, scaling
from jaxreg._frontend.placement import Placement, fetch
from jaxreg._numerics.arrays import pytree
from jaxreg._optim.selection import Scores


@pytree
class Selection:
    """The `candidates`, their `scores` in the same order (lower is better), and the `best`."""

    candidates: Array
    _scores: Scores
    best: Array

    @property
    def scores(self) -> Array:
        """(candidates,), then any series with a choice each; infinite where there is no fit."""
        values, exponent = self._scores
        place = Placement.of([values])
        with place.scope():
            xp: Any = np if place.host else jax.numpy
            failed = xp.isinf(values)
            finite = scaling.Scaled.spread(xp.where(failed, 0, values), exponent)
            return place.keep(xp.where(failed, np.inf, report.restore(scores=finite)[0]))

    def __repr__(self) -> str:
        return f"Selection(best={self.best}, of {len(self.candidates)} candidates)"


def at_an_end(selection: Selection | None, name: str, ends: tuple[str, ...]) -> list[str]:
    """A sentence if the best of three or more candidates is at one of these ends."""
    if selection is None or len(selection.candidates) < 3:
        return []
    candidates, best = fetch((selection.candidates, selection.best))
    extremes = {"smallest": candidates.min(axis=0), "largest": candidates.max(axis=0)}
    return [
        f"The best {name} is the {end} candidate, so a better one may lie beyond. Pass "
        "Select(candidates) with a wider range."
        for end in ends
        if np.array_equal(best, extremes[end])
    ]
